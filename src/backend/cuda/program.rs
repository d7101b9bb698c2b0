//! Tells the three kinds of source apart, and loads CUDA C and PTX.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUjit_option, CUresult};

use super::context::Context;
use super::launch::{CudaFunction, Signature};
use super::nvrtc::Compiled;
use super::portable::Portable;
use super::{driver, ptx, signature};
use crate::backend::{Function, Program, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::source::{self, Options, no_such_kernel};

pub(super) fn compile(
    context: Arc<Context>,
    source: &str,
    options: &str,
) -> Result<Box<dyn Program>> {
    let source = source::cleaned(source)?;
    let words = source::words(&source::with_includes(source, options, &|_, _| Ok(None))?);
    if ptx::is_ptx(&words) {
        if !options.trim().is_empty() {
            return Err(Error::invalid("PTX takes no options"));
        }
        let module = Module::load(context, format!("{source}\0").as_bytes())?;
        return Ok(Box::new(Ptx { module, entries: ptx::entries(source) }));
    }
    if words.iter().any(|word| word == "__global__") {
        return Ok(Box::new(CudaC::new(context, source, options)?));
    }
    Ok(Box::new(Portable::new(context, source, options)?))
}

pub(super) struct Module {
    handle: RawHandle,
    pub context: Arc<Context>,
}

impl Module {
    /// `image` is NVRTC's cubin, or PTX that ends in a NUL.
    pub fn load(context: Arc<Context>, image: &[u8]) -> Result<Arc<Self>> {
        use CUjit_option::*;
        let (mut handle, mut log) = (ptr::null_mut(), vec![0u8; 16 << 10]);
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values: [*mut c_void; 2] =
            [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len())];
        let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: the image says where it ends, and the log has the size that is given.
        let loaded = context.run(|| unsafe {
            cu!(cuModuleLoadDataEx(&mut handle, image.as_ptr().cast(), 2, options, values))
        });
        loaded.map_err(|error| Self::explain(error, &context, &log))?;
        Ok(Arc::new(Self { handle: RawHandle::from_ptr(handle), context }))
    }

    fn explain(error: Error, context: &Context, log: &[u8]) -> Error {
        use CUresult::*;
        let is_any = |results: [CUresult; 2]| results.iter().any(|&one| driver::is(&error, one));
        let cause = if is_any([CUDA_ERROR_INVALID_PTX, CUDA_ERROR_NO_BINARY_FOR_GPU]) {
            "refused the code"
        } else if is_any([CUDA_ERROR_UNSUPPORTED_PTX_VERSION, CUDA_ERROR_INVALID_IMAGE]) {
            "refused the code, which may be from a newer NVRTC or toolkit"
        } else {
            return error;
        };
        let log = String::from_utf8_lossy(log.split(|&byte| byte == 0).next().unwrap_or_default());
        let driver = &context.facts.properties.driver;
        Error::new(
            ErrorKind::Build,
            format!("the driver ({driver}) {cause}: {error}\n{log}").trim_end(),
        )
    }

    fn find(&self, symbol: &str) -> Result<Option<CUfunction>> {
        let Ok(symbol) = CString::new(symbol) else { return Ok(None) };
        let (module, mut function) = (self.handle.as_ptr().cast(), ptr::null_mut());
        // SAFETY: the module is live, and it writes one handle.
        let found = || unsafe { cu!(cuModuleGetFunction(&mut function, module, symbol.as_ptr())) };
        match self.context.run(found) {
            Err(error) if driver::is(&error, CUresult::CUDA_ERROR_NOT_FOUND) => Ok(None),
            found => found.map(|()| Some(function)),
        }
    }

    pub fn function(
        self: Arc<Self>,
        symbol: &str,
        signature: Signature,
    ) -> Result<Box<dyn Function>> {
        let missing = || Error::new(ErrorKind::Build, "that is no kernel, or is only declared");
        let handle = self.find(symbol)?.ok_or_else(missing)?;
        Ok(Box::new(CudaFunction::new(self, handle, signature)?))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // Launches may still be queued, and the driver does not promise to wait for them.
        self.context.finish();
        // SAFETY: it is ours, and idle. Nobody is left to hear of a failure.
        let _ = self.context.run(|| unsafe { cu!(cuModuleUnload(self.handle.as_ptr().cast())) });
    }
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
    options: Vec<String>,
}

impl CudaC {
    fn new(context: Arc<Context>, source: &str, options: &str) -> Result<Self> {
        let Options { macros, include_folders, others, .. } = Options::parse(options);
        // As lines rather than options, the user's macros leave the prelude alone.
        let text =
            format!("{}{}#line 1\n{source}\n", signature::PRELUDE, source::definitions(&macros));
        let folders = include_folders.iter().map(|folder| format!("-I{}", folder.display()));
        let options: Vec<String> = folders.chain(["-I.".to_owned()]).chain(others).collect();
        let image = Compiled::new(&text, context.facts.architecture, &options, &[])?.image()?;
        Ok(Self { module: Module::load(context, &image)?, text, options })
    }
}

impl Program for CudaC {
    /// `name` is as C++ spells it: `scale`, `ops::scale` or `scale<float>`.
    fn function(&self, name: &str) -> Result<Box<dyn Function>> {
        let (context, described) = (&self.module.context, signature::expression(name, ""));
        let names = [name, &described];
        let compiled = Compiled::new(&self.text, context.facts.architecture, &self.options, &names)
            .map_err(|error| match error.kind() {
                ErrorKind::Build => {
                    error.context("the source has no one kernel of that name; with it")
                }
                _ => error,
            })?;
        let numbers = signature::numbers(&compiled, &described)?;
        let params = numbers.into_iter().map(|number| signature::param_of(number, None));
        let symbol = compiled.lowered_name(name)?;
        let module = match self.module.find(&symbol)? {
            Some(_) => self.module.clone(),
            // Only naming a template's instance creates it.
            None => Module::load(context.clone(), &compiled.image()?)?,
        };
        module.function(&symbol, Signature::CudaC(params.collect()))
    }
}
