//! Loads the driver once, and turns its results into errors.

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, *};

use crate::error::{Error, ErrorKind, Result};

/// Calls a driver function, in an `unsafe` block of the caller's, and checks its result.
macro_rules! cu {
    ($function:ident($($arg:expr),* $(,)?)) => {
        $crate::backend::cuda::driver::check(
            stringify!($function),
            ($crate::backend::cuda::driver::functions().$function)($($arg),*),
        )
    };
}

/// CUDA 11.4, the oldest that cudarc has bindings for.
const MIN_VERSION: i32 = 11040;

/// Lists the functions that the backend needs, and has the compiler check their parameters against cudarc's.
macro_rules! driver_functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        functions! { $($name($($parameter),*) -> c_int;)* }
        $(const _: unsafe fn($($parameter),*) -> CUresult = sys::$name;)*
    };
}

driver_functions! {
    cuCtxEnablePeerAccess(CUcontext, c_uint);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxSynchronize();
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventQuery(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuInit(c_uint);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void,
        *mut *mut c_void);
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, c_ulonglong);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemCreate(*mut CUmemGenericAllocationHandle, usize, *const CUmemAllocationProp, c_ulonglong);
    cuMemFreeHost(*mut c_void);
    cuMemFree_v2(CUdeviceptr);
    cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, c_ulonglong);
    cuMemRelease(CUmemGenericAllocationHandle);
    cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
    cuMemUnmap(CUdeviceptr, usize);
    cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
    cuMemsetD16Async(CUdeviceptr, c_ushort, usize, CUstream);
    cuMemsetD2D32Async(CUdeviceptr, usize, c_uint, usize, usize, CUstream);
    cuMemsetD32Async(CUdeviceptr, c_uint, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleLoadDataEx(*mut CUmodule, *const c_void, c_uint, *mut CUjit_option, *mut *mut c_void);
    cuModuleUnload(CUmodule);
    cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

#[inline]
pub(super) fn functions() -> &'static Functions {
    FUNCTIONS.get().expect("the driver has been loaded")
}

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
    let too_old = |missing| Error::no_device(format!("the CUDA driver is too old: no {missing}"));
    let (mut version, mut devices) = (0, 0);
    // The version is checked before the functions, since it is the clearer reason.
    // SAFETY: the library is present, and that is the type in `cuda.h`. The call writes one integer.
    unsafe {
        const CALL: &str = "cuDriverGetVersion";
        let get = look_up::<unsafe extern "C" fn(*mut c_int) -> c_int>(CALL);
        check(CALL, get.map_err(|_| too_old(CALL))?(&mut version))?;
    }
    if version < MIN_VERSION {
        let (found, needed) = (name_version(version), name_version(MIN_VERSION));
        return refuse(format!("the driver is too old: it has {found}, and {needed} is needed"));
    }
    // SAFETY: the library is present, and is never unloaded.
    let found = Functions::find(unsafe { sys::culib() }).map_err(too_old)?;
    FUNCTIONS.get_or_init(|| found);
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
pub(super) unsafe fn elapsed_millis(start: CUevent, end: CUevent) -> Result<f32> {
    const CALL: &str = "cuEventElapsedTime";
    type Call = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> c_int;
    let mut millis = 0.0;
    // SAFETY: that is the function's type in `cuda.h`. The call writes one number, and the caller vouches for the rest.
    unsafe { check(CALL, look_up::<Call>(CALL)?(&mut millis, start, end)).map(|()| millis) }
}

#[inline]
pub(super) fn check(call: &'static str, result: c_int) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS as c_int { Ok(()) } else { Err(describe(call, result)) }
}

/// Whether a call failed with exactly this result.
pub(super) fn is(error: &Error, result: CUresult) -> bool {
    error.driver_call().is_some_and(|(_, code)| code == result as i32)
}

#[cold]
fn describe(call: &'static str, failure: c_int) -> Error {
    type GetName = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    let mut name = ptr::null();
    // SAFETY: that is its type in `cuda.h`, and on success the driver leaves a static string.
    let name = unsafe {
        let named =
            look_up::<GetName>("cuGetErrorName").is_ok_and(|get| get(failure, &mut name) == 0);
        (named && !name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
    };
    let kind = kind_of(failure);
    let error = Error::driver(kind, call, failure, name.as_deref().unwrap_or("an error"));
    match kind {
        ErrorKind::Execution => error.context("the CUDA context is lost until the process ends"),
        _ => error,
    }
}

/// `Execution` stands for the results after which the context runs nothing more. A test checks them
/// against `cuda.h`.
fn kind_of(failure: c_int) -> ErrorKind {
    use CUresult::*;
    let fatal = [
        CUDA_ERROR_DEINITIALIZED,
        CUDA_ERROR_CONTEXT_IS_DESTROYED,
        CUDA_ERROR_ECC_UNCORRECTABLE,
        CUDA_ERROR_NVLINK_UNCORRECTABLE,
        CUDA_ERROR_CONTAINED,
        CUDA_ERROR_ILLEGAL_ADDRESS,
        CUDA_ERROR_LAUNCH_TIMEOUT,
        CUDA_ERROR_ASSERT,
        CUDA_ERROR_HARDWARE_STACK_ERROR,
        CUDA_ERROR_ILLEGAL_INSTRUCTION,
        CUDA_ERROR_MISALIGNED_ADDRESS,
        CUDA_ERROR_INVALID_ADDRESS_SPACE,
        CUDA_ERROR_INVALID_PC,
        CUDA_ERROR_LAUNCH_FAILED,
        CUDA_ERROR_TENSOR_MEMORY_LEAK,
        CUDA_ERROR_MPS_CLIENT_TERMINATED,
        CUDA_ERROR_EXTERNAL_DEVICE,
    ];
    if failure == CUDA_ERROR_OUT_OF_MEMORY as c_int {
        ErrorKind::OutOfMemory
    } else if fatal.iter().any(|&known| known as c_int == failure) {
        ErrorKind::Execution
    } else {
        ErrorKind::Driver
    }
}
