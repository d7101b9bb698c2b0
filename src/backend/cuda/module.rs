//! A module: compiled code that the driver has loaded.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUjit_option, CUresult};

use super::context::Context;
use super::driver;
use crate::backend::RawHandle;
use crate::error::{Error, ErrorKind, Result};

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

    pub fn find(&self, symbol: &str) -> Result<Option<CUfunction>> {
        let Ok(symbol) = CString::new(symbol) else { return Ok(None) };
        let (module, mut function) = (self.handle.as_ptr().cast(), ptr::null_mut());
        // SAFETY: the module is live, and it writes one handle.
        let found = || unsafe { cu!(cuModuleGetFunction(&mut function, module, symbol.as_ptr())) };
        match self.context.run(found) {
            Err(error) if driver::is(&error, CUresult::CUDA_ERROR_NOT_FOUND) => Ok(None),
            found => found.map(|()| Some(function)),
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let handle = self.handle;
        // SAFETY: we own the module, and it is idle after the wait, even one that fails.
        self.context.release(move || unsafe {
            // Launches may still be queued, and the driver does not promise to wait for them.
            let _ = cu!(cuCtxSynchronize());
            cu!(cuModuleUnload(handle.as_ptr().cast()))
        });
    }
}
