//! Loads the driver once, and turns its results into errors.

use std::ffi::CStr;
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};

use crate::error::{Error, ErrorKind, Result};

/// Calls a driver function, in an `unsafe` block of the caller's, and checks its result.
macro_rules! cu {
    ($function:ident($($arg:expr),* $(,)?)) => {
        $crate::backend::cuda::driver::check(
            stringify!($function),
            cudarc::driver::sys::$function($($arg),*),
        )
    };
}

/// CUDA 11.4, the oldest that cudarc has bindings for.
const MIN_VERSION: i32 = 11040;

/// Every function that the backend calls. cudarc panics on one that is missing, so each is looked up
/// first. A test checks this list against the source.
const FUNCTIONS: &str = "cuCtxEnablePeerAccess cuCtxGetCurrent cuCtxPopCurrent_v2 \
    cuCtxPushCurrent_v2 cuCtxSynchronize cuDeviceCanAccessPeer cuDeviceGet cuDeviceGetAttribute \
    cuDeviceGetCount cuDeviceGetName cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain \
    cuDeviceTotalMem_v2 cuEventCreate cuEventDestroy_v2 cuEventQuery cuEventRecord \
    cuEventSynchronize cuFuncGetAttribute cuFuncSetAttribute cuInit cuLaunchKernel cuMemAlloc_v2 \
    cuMemFree_v2 cuMemFreeHost cuMemHostAlloc cuMemcpyDtoDAsync_v2 cuMemcpyDtoHAsync_v2 \
    cuMemcpyHtoDAsync_v2 cuMemcpyPeerAsync cuMemsetD16Async cuMemsetD2D32Async cuMemsetD32Async \
    cuMemsetD8Async cuModuleGetFunction cuModuleLoadDataEx cuModuleUnload cuPointerGetAttributes \
    cuMemAddressFree cuMemAddressReserve cuMemCreate cuMemGetAllocationGranularity cuMemMap \
    cuMemRelease cuMemSetAccess cuMemUnmap cuMemcpy2DAsync_v2 \
    cuStreamCreate cuStreamDestroy_v2 cuStreamGetCtx cuStreamSynchronize cuStreamWaitEvent";

/// The functions that tell how old a driver is.
const FIRST_FUNCTIONS: &str = "cuDriverGetVersion cuGetErrorName";

#[derive(Clone, Copy)]
pub(super) struct Driver {
    /// The driver's CUDA version, such as `12040` for 12.4.
    version: i32,
    /// The number of devices, which is at least one.
    pub devices: i32,
}

impl Driver {
    pub fn major(self) -> i32 {
        self.version / 1000
    }

    pub fn name(self) -> String {
        name_version(self.version)
    }
}

fn name_version(version: i32) -> String {
    format!("CUDA {}.{}", version / 1000, version % 1000 / 10)
}

pub(super) fn load() -> Result<Driver> {
    static LOADED: OnceLock<Result<Driver>> = OnceLock::new();
    let absent = |error: Error| Error::no_device(error.to_string());
    LOADED.get_or_init(|| start().map_err(absent)).clone()
}

fn start() -> Result<Driver> {
    let refuse = |reason: String| Err(Error::no_device(reason));
    if cfg!(not(target_pointer_width = "64")) {
        return refuse("CUDA needs a 64-bit program".into());
    }
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        // cudarc does not say why, so the usual name is tried again.
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        let why = crate::backend::shared_library::open(name).err().unwrap_or_default();
        return refuse(format!("no CUDA driver is installed, or it does not load: {why}"));
    }
    let require = |functions: &str| {
        // SAFETY: the library is present, and a symbol's address is not used.
        let is_missing = |name: &&str| unsafe { sys::culib().get::<*const ()>(*name).is_err() };
        functions.split_whitespace().find(is_missing).map_or(Ok(()), |name| {
            Err(Error::no_device(format!("the CUDA driver is too old: no {name}")))
        })
    };
    require(FIRST_FUNCTIONS)?;
    let (mut version, mut devices) = (0, 0);
    // SAFETY: it writes one integer.
    unsafe { cu!(cuDriverGetVersion(&mut version)) }?;
    if version < MIN_VERSION {
        let (found, needed) = (name_version(version), name_version(MIN_VERSION));
        return refuse(format!("the driver is too old: it has {found}, and {needed} is needed"));
    }
    require(FUNCTIONS)?;
    // SAFETY: the flags must be 0, and the count is one integer.
    unsafe {
        cu!(cuInit(0)).map_err(|error| error.context("the CUDA driver does not start"))?;
        cu!(cuDeviceGetCount(&mut devices))?;
    }
    if devices < 1 {
        return refuse("the CUDA driver has no device".into());
    }
    Ok(Driver { version, devices })
}

/// Finds a function that the backend can do without.
///
/// # Safety
///
/// The driver has been loaded, and `F` is the function's type.
pub(super) unsafe fn look_up<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let found = unsafe { sys::culib().get::<F>(name) };
    found
        .map(|function| *function)
        .map_err(|_| Error::unsupported(format!("the driver has no {name}")))
}

/// cudarc binds only a later version of this call, which drivers before 12.8 lack.
///
/// # Safety
///
/// Both events are live, and the driver has been loaded.
pub(super) unsafe fn elapsed_millis(start: sys::CUevent, end: sys::CUevent) -> Result<f32> {
    const CALL: &str = "cuEventElapsedTime";
    type Call = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
    let mut millis = 0.0;
    // SAFETY: that is its type in `cuda.h`. It writes one number, and the caller vouches for the rest.
    unsafe { check(CALL, look_up::<Call>(CALL)?(&mut millis, start, end)).map(|()| millis) }
}

#[inline]
pub(super) fn check(call: &'static str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        failure => Err(describe(call, failure)),
    }
}

/// Whether a call failed with exactly this result.
pub(super) fn is(error: &Error, result: CUresult) -> bool {
    error.driver_call().is_some_and(|(_, code)| code == result as i32)
}

#[cold]
fn describe(call: &'static str, failure: CUresult) -> Error {
    let mut name = ptr::null();
    // SAFETY: on success the driver leaves a static string.
    let name = unsafe {
        let named = sys::cuGetErrorName(failure, &mut name) == CUresult::CUDA_SUCCESS;
        (named && !name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
    };
    let kind = kind_of(failure);
    let error = Error::driver(kind, call, failure as i32, name.as_deref().unwrap_or("an error"));
    match kind {
        ErrorKind::Execution => error.context("the CUDA context is lost until the process ends"),
        _ => error,
    }
}

/// `Execution` stands for the results after which the context runs nothing more. A test checks them
/// against `cuda.h`.
fn kind_of(failure: CUresult) -> ErrorKind {
    use CUresult::*;
    match failure {
        CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        CUDA_ERROR_DEINITIALIZED
        | CUDA_ERROR_CONTEXT_IS_DESTROYED
        | CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_NVLINK_UNCORRECTABLE
        | CUDA_ERROR_CONTAINED
        | CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_LAUNCH_FAILED
        | CUDA_ERROR_TENSOR_MEMORY_LEAK
        | CUDA_ERROR_MPS_CLIENT_TERMINATED
        | CUDA_ERROR_EXTERNAL_DEVICE => ErrorKind::Execution,
        _ => ErrorKind::Driver,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_function_that_is_called_is_looked_up_first() {
        let files = [
            include_str!("context.rs"),
            include_str!("driver.rs"),
            include_str!("launch.rs"),
            include_str!("memory.rs"),
            include_str!("module.rs"),
            include_str!("queue.rs"),
            include_str!("sparse.rs"),
        ];
        let calls = files.iter().flat_map(|file| file.split("cu!(").skip(1));
        let name = |rest: &str| rest.trim_start().split(['(', '"']).next().unwrap().to_owned();
        let mut called: BTreeSet<_> = calls.map(name).filter(|name| !name.is_empty()).collect();
        called.insert("cuGetErrorName".into());
        let listed = FUNCTIONS.split_whitespace().chain(FIRST_FUNCTIONS.split_whitespace());
        assert_eq!(called, listed.map(str::to_owned).collect());
    }
}
