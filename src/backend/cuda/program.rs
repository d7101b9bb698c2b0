//! Tells the three kinds of source apart, and loads CUDA C and PTX.

use std::sync::Arc;

use super::context::Context;
use super::launch::Signature;
use super::module::Module;
use super::nvrtc::{Compiled, Settings};
use super::portable::Portable;
use super::{ptx, signature};
use crate::backend::{Function, Program};
use crate::error::{Error, ErrorKind, Result};
use crate::source::{self, Options, no_such_kernel};

pub(super) fn compile(
    context: Arc<Context>,
    source: &str,
    options: &str,
) -> Result<Box<dyn Program>> {
    let source = source::cleaned(source)?;
    let flattened = flatten(source, options)?;
    let words = source::words(&flattened);
    if ptx::is_ptx(&words) {
        if !options.trim().is_empty() {
            return Err(Error::invalid("PTX takes no options"));
        }
        let module = Module::load(context, format!("{source}\0").as_bytes())?;
        return Ok(Box::new(Ptx { module, entries: ptx::entries(source) }));
    }
    if words.iter().any(|word| word == "__global__") {
        return Ok(Box::new(CudaC::new(context, source, flattened, options)?));
    }
    Ok(Box::new(Portable::new(context, source, options)?))
}

struct Ptx {
    module: Arc<Module>,
    entries: Vec<ptx::Entry>,
}

impl Program for Ptx {
    fn function(&self, name: &str) -> Result<Box<dyn Function>> {
        let entry = self.entries.iter().find(|entry| entry.name == name);
        let entry =
            entry.ok_or_else(|| no_such_kernel(self.entries.iter().map(|entry| &entry.name)))?;
        let sizes = entry.sizes.clone();
        let sizes =
            sizes.ok_or_else(|| Error::unsupported("one of its parameters has no plain size"))?;
        self.module.clone().function(name, Signature::Ptx(sizes))
    }
}

/// The kernels of one source share a module, and so its `__device__` variables.
struct CudaC {
    module: Arc<Module>,
    text: String,
    settings: Settings,
    /// As the user gave them.
    source: String,
    options: String,
}

fn flatten(source: &str, options: &str) -> Result<String> {
    source::with_includes(source, options, &|_, _| Ok(None))
}

impl CudaC {
    fn new(context: Arc<Context>, source: &str, flattened: String, options: &str) -> Result<Self> {
        let cache =
            context.cache.clone().filter(|_| source::is_self_contained(&flattened, options));
        let Options { macros, include_folders, others, .. } = Options::parse(options);
        // As lines rather than options, the user's macros leave the prelude alone.
        let text =
            format!("{}{}#line 1\n{source}\n", signature::PRELUDE, source::definitions(&macros));
        let folders = include_folders.iter().map(|folder| format!("-I{}", folder.display()));
        let settings = Settings {
            architecture: context.facts.architecture,
            options: folders.chain(["-I.".to_owned()]).chain(others).collect(),
            cache: cache.map(|cache| (cache, flattened)),
        };
        let module = Module::load(context, Compiled::new(&text, &settings, &[])?.image()?)?;
        Ok(Self { module, text, settings, source: source.into(), options: options.into() })
    }
}

impl Program for CudaC {
    /// `name` is as C++ spells it: `scale`, `ops::scale` or `scale<float>`.
    fn function(&self, name: &str) -> Result<Box<dyn Function>> {
        let (context, described) = (&self.module.context, signature::expression(name, ""));
        let names = [name, &described];
        // NVRTC reads the headers again. If they have changed, its result does not belong under their old key.
        let mut settings = self.settings.clone();
        settings.cache.take_if(|(_, before)| {
            flatten(&self.source, &self.options).ok().as_ref() != Some(before)
        });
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
            Some(_) => self.module.clone(),
            // Only naming a template's instance creates it.
            None => Module::load(context.clone(), compiled.image()?)?,
        };
        module.function(symbol, Signature::CudaC(params.collect()))
    }
}
