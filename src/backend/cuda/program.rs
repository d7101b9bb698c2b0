//! Tells the three kinds of source apart, and loads CUDA C and PTX.

use std::sync::Arc;

use vaddr_clc::{Headers, Options, Unit, Variables};

use super::context::Context;
use super::launch::Signature;
use super::module::Module;
use super::nvrtc::{Compiled, Settings};
use super::portable::Portable;
use super::{ptx, signature};
use crate::backend::program_scope::ProgramScope;
use crate::backend::{Function, Program};
use crate::error::{Error, ErrorKind, Result};

pub(super) fn compile(
    context: Arc<Context>,
    source: &str,
    options: &str,
) -> Result<Box<dyn Program>> {
    let source = vaddr_clc::cleaned(source)?;
    let (flattened, headers) =
        vaddr_clc::with_includes(source, options, &|_, _| Ok::<_, Error>(None))?;
    let words = vaddr_clc::words(&flattened);
    if ptx::is_ptx(&words) {
        if !options.trim().is_empty() {
            return Err(Error::invalid("PTX takes no options"));
        }
        // A parameter has `.ptr .global`, and an instruction has a name before the dot.
        let has_variables = source.lines().any(|line| {
            let mut words = line
                .split_whitespace()
                .skip_while(|word| matches!(*word, ".visible" | ".weak" | ".common"));
            words.next() == Some(".global")
        });
        let module = Module::load(context, format!("{source}\0").as_bytes())?;
        return Ok(Box::new(Ptx { module, entries: ptx::entries(source), has_variables }));
    }
    if words.iter().any(|word| word == "__global__") {
        return Ok(Box::new(CudaC::new(context, source, (flattened, headers), options)?));
    }
    Ok(Box::new(Portable::new(context, source, options)?))
}

struct Ptx {
    module: Arc<Module>,
    entries: Vec<ptx::Entry>,
    has_variables: bool,
}

impl Program for Ptx {
    fn function(&self, name: &str) -> Result<Box<dyn Function>> {
        let entry = self.entries.iter().find(|entry| entry.name == name);
        let entry = entry
            .ok_or_else(|| Error::no_such_kernel(self.entries.iter().map(|entry| &entry.name)))?;
        let sizes = entry.sizes.clone();
        let sizes =
            sizes.ok_or_else(|| Error::unsupported("one of its parameters has no plain size"))?;
        self.module.clone().function(name, Signature::Ptx(sizes))
    }

    fn has_variables(&self) -> bool {
        self.has_variables
    }
}

/// The kernels of one source share a module, and so its `__device__` variables.
struct CudaC {
    module: Arc<Module>,
    text: String,
    settings: Settings,
    headers: Headers,
    scope: ProgramScope,
}

impl CudaC {
    fn new(
        context: Arc<Context>,
        source: &str,
        (flattened, headers): (String, Headers),
        options: &str,
    ) -> Result<Self> {
        let branches =
            vaddr_clc::likely_branches(&flattened, "-D__CUDACC__ -D__CUDACC_RTC__", options);
        let unit = Unit::new(&flattened, options, &branches);
        let scope = ProgramScope::new(unit.map_or(Variables::None, |unit| unit.variables()));
        let cache = if context.cache.is_some() && vaddr_clc::is_self_contained(&flattened, options)
        {
            context.cache.clone()
        } else {
            None
        };
        let Options { macros, include_folders, others, .. } = Options::parse(options);
        // As lines rather than options, the user's macros leave the prelude alone.
        let text =
            format!("{}{}#line 1\n{source}\n", signature::PRELUDE, vaddr_clc::definitions(&macros));
        let folders = include_folders.iter().map(|folder| format!("-I{}", folder.display()));
        let settings = Settings {
            architecture: context.facts.architecture,
            options: folders.chain(["-I.".to_owned()]).chain(others).collect(),
            cache: cache.map(|cache| (cache, flattened)),
        };
        let module = Module::load(context, Compiled::new(&text, &settings, &[])?.image()?)?;
        Ok(Self { module, text, settings, headers, scope })
    }
}

impl Program for CudaC {
    /// `name` is as C++ spells it: `scale`, `ops::scale` or `scale<float>`.
    fn function(&self, name: &str) -> Result<Box<dyn Function>> {
        let (context, described) = (&self.module.context, signature::expression(name, ""));
        let names = [name, &described];
        // NVRTC reads the headers again. If they have changed, its result does not belong under their old key.
        let mut settings = self.settings.clone();
        settings.cache.take_if(|_| !self.is_current());
        let compiled = Compiled::new(&self.text, &settings, &names).map_err(|error| match error
            .kind()
        {
            ErrorKind::Build => error.context("the source has no one kernel of that name; with it"),
            _ => error,
        })?;
        let numbers = signature::numbers(&compiled, &described)?;
        let params = numbers.into_iter().map(|number| signature::param_of(number, None));
        let symbol = compiled.lowered_name(name);
        let module = match self.module.find(symbol)? {
            Some(_) => self.scope.admit(name, None).map(|()| self.module.clone())?,
            // A template's instance exists only once it is mentioned by name.
            None => {
                let apart =
                    "it is an instance of a template that the source does not instantiate itself";
                self.scope.admit(name, Some(apart))?;
                Module::load(context.clone(), compiled.image()?)?
            }
        };
        module.function(symbol, Signature::CudaC(params.collect()))
    }

    fn is_current(&self) -> bool {
        // With a header that cannot be watched, the kernels must still share one module.
        self.headers.are_unchanged() || self.has_variables() && !self.headers.are_known()
    }

    fn has_variables(&self) -> bool {
        self.scope.variables == Variables::Mutable
    }
}
