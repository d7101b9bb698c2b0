//! Compiles the portable subset of OpenCL C.
//!
//! The user's kernels become device functions, behind the built-ins of `opencl.cuh`. Each kernel
//! that is asked for gets a module with one entry, which stops the threads outside the grid, turns
//! offsets into pointers to local memory, and calls it.

use std::fmt::Write;
use std::sync::Arc;

use vaddr_clc::{Dialect, Headers, KernelOutline, Options, Unit, Variables};

use super::context::Context;
use super::launch::Signature;
use super::module::Module;
use super::nvrtc::{Compiled, Settings};
use super::{ptx, signature};
use crate::backend::program_scope::ProgramScope;
use crate::backend::{Function, Program};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{Analysis, Declared, Param, ParamKind};

const BUILT_INS: &str = include_str!("opencl.cuh");
const MACROS: &str = include_str!("opencl_macros.cuh");

/// The macros that C++ for OpenCL adds to [`MACROS`].
const CPP_MACROS: &str = "#define __OPENCL_CPP_VERSION__ 100\n#define __CL_CPP_VERSION_1_0__ 100\n\
                          #define __generic\n#define generic\n";

const ENTRY: &str = "vaddr_entry";

pub(super) struct Portable {
    compiler: Compiler,
    /// The user's source, with `__shared__` added to its variables in local memory.
    source: String,
    /// The source as it was read, with its options.
    original: (Arc<str>, String),
    unit: Arc<Unit>,
    kernels: Vec<KernelOutline>,
    headers: Headers,
    scope: ProgramScope,
}

struct Compiler {
    context: Arc<Context>,
    definitions: String,
    settings: Settings,
}

/// Translates an OpenCL build option for NVRTC, or drops one that it does not need. Others pass unchanged.
fn translate_option(option: String) -> Result<Option<String>> {
    Ok(match option.as_str() {
        "-cl-fast-relaxed-math" => Some("--use_fast_math".into()),
        "-cl-denorms-are-zero" => Some("--ftz=true".into()),
        "-cl-single-precision-constant" => {
            return Err(Error::unsupported(format!("CUDA has nothing like {option}")));
        }
        "-Werror" | "-g" => None,
        _ if option.starts_with("-cl-") => None,
        _ => Some(option),
    })
}

impl Compiler {
    fn new(context: Arc<Context>, options: &str) -> Result<Self> {
        let Options { macros, others, is_cpp, .. } = Options::parse(options);
        let mut options = vec!["-default-device".to_owned()];
        for option in others {
            options.extend(translate_option(option)?);
        }
        let definitions =
            format!("{}{}", if is_cpp { CPP_MACROS } else { "" }, vaddr_clc::definitions(&macros));
        let settings = Settings { architecture: context.facts.architecture, options, cache: None };
        Ok(Self { context, definitions, settings })
    }

    /// `after` follows the user's code, so it cannot rely on any name that a user might define.
    fn compile(&self, source: &str, after: &str, names: &[&str]) -> Result<Compiled> {
        let (prelude, definitions) = (signature::PRELUDE, &self.definitions);
        let text = format!(
            "{prelude}{BUILT_INS}namespace vaddr_cl {{ namespace vaddr_user {{\n\
             {MACROS}{definitions}#line 1\n{source}\n\n}} }}\n#undef global\n{after}"
        );
        Compiled::new(&text, &self.settings, names)
    }

    /// The names of the probes in the `#if` branches that are taken.
    fn taken_branches(&self, directives: &str, probes: &str) -> Result<Vec<String>> {
        let after = format!("#undef __kernel\n#define __kernel extern \"C\" __global__\n{probes}");
        let ptx = self.compile(directives, &after, &[])?.ptx;
        Ok(ptx::entries(&String::from_utf8_lossy(&ptx))
            .into_iter()
            .map(|entry| entry.name)
            .collect())
    }

    /// Returns the source's own compile error if it has one, since that is the likelier cause of `otherwise`.
    fn compile_error_or(&self, source: &str, otherwise: Error) -> Error {
        self.compile(source, "", &[]).err().unwrap_or(otherwise)
    }
}

impl Portable {
    pub fn new(context: Arc<Context>, source: &str, options: &str) -> Result<Self> {
        let mut compiler = Compiler::new(context, options)?;
        let (source, headers) =
            vaddr_clc::with_includes(source, options, &|directives, probes| match compiler
                .taken_branches(directives, probes)
            {
                Err(error) if error.kind() == ErrorKind::Build => Ok(None),
                taken => taken.map(Some),
            })?;
        // The headers are in the text by now.
        compiler.settings.cache = if let Some(cache) = &compiler.context.cache
            && vaddr_clc::is_self_contained(&source, options)
        {
            Some((cache.clone(), String::new()))
        } else {
            None
        };
        let taken = match vaddr_clc::directives_with_probes(&source) {
            Some((directives, probes)) => compiler.taken_branches(&directives, &probes)?,
            None => Vec::new(),
        };
        let unit = Unit::new(&source, options, &taken);
        let unit =
            unit.and_then(|unit| unit.check_complete().map(|()| unit)).map_err(|obstacle| {
                let reason =
                    format!("for CUDA all macros and files must be followed, but {obstacle}");
                compiler.compile_error_or(&source, Error::unsupported(reason))
            })?;
        let in_directive =
            vaddr_clc::words(&source).windows(2).any(|pair| pair == ["FP_CONTRACT", "OFF"]);
        if in_directive || unit.forbids_contraction() {
            compiler.settings.options.push("--fmad=false".into());
        }
        Ok(Self {
            source: unit.for_cuda(&source, &compiler.definitions)?,
            kernels: unit.kernels(),
            headers,
            scope: ProgramScope::new(unit.variables()),
            compiler,
            original: (source.into(), options.to_owned()),
            unit: unit.into(),
        })
    }
}

/// The entry for a kernel, and the name of its signature.
fn entry(kernel: &KernelOutline) -> (String, String) {
    let (mut params, mut args) = (String::new(), Vec::new());
    for (index, param) in kernel.params.iter().enumerate() {
        let (name, declared) =
            (format!("vaddr_{index}"), format!("vaddr_param<{index}, vaddr_kernel>"));
        if param.is_local {
            let _ = write!(params, ", vaddr_offset {name}");
            args.push(format!("({declared})(vaddr_local + {name})"));
        } else {
            let _ = write!(params, ", {declared} {name}");
            args.push(name);
        }
    }
    let (name, args) = (&kernel.name, args.join(", "));
    let required = kernel.required_group.as_deref().unwrap_or("0, 0, 0");
    // Otherwise the kernel might get too many registers for that many threads.
    let bounds = kernel
        .required_group
        .as_ref()
        .map(|sizes| format!("__launch_bounds__(vaddr_product({sizes}))"));
    let bounds = bounds.unwrap_or_default();
    // In the user's namespace, since the required size may name their constants.
    let code = format!(
        "namespace vaddr_cl {{ namespace vaddr_user {{
           typedef decltype(&{name}) vaddr_kernel;
           typedef decltype(vaddr_describe<{required}>(&{name})) vaddr_facts;
           extern \"C\" __global__ void {bounds} {ENTRY}(vaddr_range vaddr_grid{params}) {{
             if (vaddr_enter(vaddr_grid)) vaddr_user::{name}({args});
           }}
         }} }}\n"
    );
    let expanded = [name.as_str(), required];
    (
        vaddr_clc::append("", expanded, &code),
        "vaddr_signature<vaddr_cl::vaddr_user::vaddr_facts>".into(),
    )
}

impl Program for Portable {
    fn function(&self, name: &str) -> Result<Box<dyn Function>> {
        let Some(kernel) = self.kernels.iter().find(|kernel| kernel.name == name) else {
            let missing = Error::no_such_kernel(self.kernels.iter().map(|kernel| &kernel.name));
            return Err(self.compiler.compile_error_or(&self.source, missing));
        };
        let (code, described) = entry(kernel);
        let compiled = self.compiler.compile(&self.source, &code, &[&described]);
        // Compiling the source alone gives a log that is free of errors from the generated entry.
        let compiled =
            compiled.map_err(|error| self.compiler.compile_error_or(&self.source, error))?;
        let numbers = signature::numbers(&compiled, &described)?;
        let (required, kinds) = numbers.split_first_chunk::<3>().expect("`entry` gave three");
        let params = kernel.params.iter().zip(kinds).map(|(param, &number)| {
            if param.is_local {
                Param::new(&param.declaration, ParamKind::Local)
            } else {
                signature::param_of(number, Some(&param.declaration))
            }
        });
        let params = Vec::from_iter(params);
        let required = (!required.contains(&0)).then(|| required.map(|size| size as usize));
        let read = vaddr_clc::Analysis::new(
            self.unit.clone(),
            name,
            Dialect { address_bits: 64, is_cuda: true },
        );
        let (source, options) = &self.original;
        let mut analysis = Box::new(Analysis::of(read, (source.clone(), options), &params, |_| {
            Declared::default()
        }));
        analysis.required_group = required;
        let signature =
            Signature::Portable { params, required, uses_groups: kernel.uses_groups, analysis };
        self.scope.admit(name, Some("on CUDA each kernel of OpenCL C is built by itself"))?;
        Module::load(self.compiler.context.clone(), compiled.image()?)?.function(ENTRY, signature)
    }

    fn is_current(&self) -> bool {
        self.headers.are_unchanged()
    }

    fn has_variables(&self) -> bool {
        self.scope.variables == Variables::Mutable
    }
}
