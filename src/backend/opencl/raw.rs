//! Owned OpenCL handles, and driver codes as errors.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};

use super::cl::{
    self, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, CL_OUT_OF_RESOURCES,
};
use crate::error::{Error, ErrorKind, Result};

pub(super) fn driver_error(call: &'static str, code: i32, otherwise: ErrorKind) -> Error {
    let kind = match code {
        CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY => ErrorKind::OutOfMemory,
        // From any other call this code usually reports a kernel's fault.
        CL_OUT_OF_RESOURCES if call == "clCreateBuffer" => ErrorKind::OutOfMemory,
        _ => otherwise,
    };
    Error::driver(kind, call, code, cl::name_of(code))
}

pub(super) trait DriverResult<T> {
    /// Names the driver function in its error.
    fn called(self, call: &'static str) -> Result<T>;
}

impl<T> DriverResult<T> for Result<T, i32> {
    #[inline]
    fn called(self, call: &'static str) -> Result<T> {
        self.map_err(|code| driver_error(call, code, ErrorKind::Driver))
    }
}

/// A `cl_device_id`. Those that were discovered stay for the life of the process.
#[derive(Clone, Copy)]
pub(super) struct DeviceHandle(pub *mut c_void);

// SAFETY: OpenCL calls on a device are thread-safe.
unsafe impl Send for DeviceHandle {}
// SAFETY: as above.
unsafe impl Sync for DeviceHandle {}

/// Counts releases of buffers. While it stands still, equal handles are the same buffer.
static BUFFER_EPOCH: AtomicU64 = AtomicU64::new(0);

pub(super) fn buffer_epoch() -> u64 {
    // Relaxed: whoever holds a handle that was reused got it after the release that counted.
    BUFFER_EPOCH.load(Ordering::Relaxed)
}

/// # Safety
///
/// The caller owns a reference to `buffer`.
unsafe fn release_buffer(buffer: *mut c_void) -> Result<(), i32> {
    BUFFER_EPOCH.fetch_add(1, Ordering::Relaxed);
    // SAFETY: the caller's promise is passed on.
    unsafe { cl::release_mem_object(buffer) }
}

macro_rules! owned_handles {
    ($($name:ident => $release:path,)*) => {$(
        /// One reference to a driver object.
        pub(super) struct $name(pub *mut c_void);

        // SAFETY: OpenCL is thread-safe except for a kernel's arguments, and those are set only
        // during a submission, which one thread at a time makes.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}

        impl Drop for $name {
            #[inline]
            fn drop(&mut self) {
                // SAFETY: this owns one reference. If the release fails, nothing more can be done.
                let _ = unsafe { $release(self.0) };
            }
        }
    )*};
}

owned_handles! {
    ClContext => cl::release_context,
    ClDevice => cl::release_device,
    ClQueue => cl::release_command_queue,
    ClMem => release_buffer,
    ClEvent => cl::release_event,
    ClProgram => cl::release_program,
    ClKernel => cl::release_kernel,
}

impl ClKernel {
    pub fn group_info<T: cl::Info>(&self, device: DeviceHandle, what: u32) -> Result<T> {
        cl::get_kernel_work_group_info(self.0, device.0, what).called("clGetKernelWorkGroupInfo")
    }

    /// # Safety
    ///
    /// No other thread uses the kernel, and a parameter that is a handle gets a valid one.
    #[inline]
    pub unsafe fn set_arg<T: ?Sized>(&self, index: usize, value: &T) -> Result<()> {
        let (len_bytes, value) = (size_of_val(value), std::ptr::from_ref(value).cast());
        // SAFETY: `value` has `len_bytes`, and the caller vouches for the rest.
        unsafe { cl::set_kernel_arg(self.0, index as u32, len_bytes, value) }
            .called("clSetKernelArg")
    }
}
