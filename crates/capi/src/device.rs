//! Opening devices, and asking about them.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use vaddr::{Addressing, Device, KernelSupport, Properties, RawHandle};

use crate::status::{c_string, guard, optional_text, produce, release, required, text};

/// A device with its own address space and pool.
pub struct vaddr_device {
    pub(crate) device: Device,
    pub(crate) texts: Texts,
}

/// A device's strings as C wants them.
pub(crate) struct Texts {
    pub spec: CString,
    pub name: CString,
    pub driver: CString,
}

impl Texts {
    pub fn new(spec: &str, properties: &Properties) -> Self {
        Self {
            spec: c_string(spec),
            name: c_string(&properties.name),
            driver: c_string(&properties.driver),
        }
    }
}

pub(crate) fn addressing_of(properties: &Properties) -> u32 {
    match properties.addressing {
        Addressing::Real => VADDR_ADDRESSING_REAL,
        _ => VADDR_ADDRESSING_PSEUDO,
    }
}

pub(crate) fn kernels_of(properties: &Properties) -> u32 {
    match properties.kernels {
        KernelSupport::OpenClC => VADDR_KERNELS_OPENCL_C,
        KernelSupport::Host => VADDR_KERNELS_HOST,
        KernelSupport::Cuda => VADDR_KERNELS_CUDA,
        _ => VADDR_KERNELS_NONE,
    }
}

/// Addresses are real pointers.
pub const VADDR_ADDRESSING_REAL: u32 = 0;
/// Addresses are pseudo-pointers into opaque buffers.
pub const VADDR_ADDRESSING_PSEUDO: u32 = 1;

/// The device runs no kernels.
pub const VADDR_KERNELS_NONE: u32 = 0;
/// Kernels come from vaddr_kernel_create.
pub const VADDR_KERNELS_OPENCL_C: u32 = 1;
/// Kernels come from vaddr_kernel_create_host.
pub const VADDR_KERNELS_HOST: u32 = 2;
/// Kernels come from vaddr_kernel_create: a subset of OpenCL C, CUDA C or PTX.
pub const VADDR_KERNELS_CUDA: u32 = 3;

/// The fixed facts of a device.
#[repr(C)]
pub struct vaddr_properties {
    /// Valid until the device handle is closed.
    pub name: *const c_char,
    /// The cl_context or CUcontext, or NULL. No reference is taken for the caller.
    pub raw_context: *mut c_void,
    /// The cl_device_id, or the CUdevice as a pointer, or NULL.
    pub raw_device: *mut c_void,
    /// One of VADDR_ADDRESSING_*.
    pub addressing: u32,
    /// One of VADDR_KERNELS_*.
    pub kernels: u32,
    /// The alignment of every allocation.
    pub alignment: u64,
    /// The largest allocation.
    pub max_buffer_bytes: u64,
    pub reserved: [u64; 8],
}

/// A device's counts at one moment.
#[repr(C)]
pub struct vaddr_stats {
    pub live_allocations: u64,
    /// As requested.
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    /// Held from the driver.
    pub reserved_bytes: u64,
    pub peak_reserved_bytes: u64,
    pub budget_bytes: u64,
    /// Adopted memory, which the other counts leave out.
    pub adopted_bytes: u64,
    pub driver_allocations: u64,
    pub driver_frees: u64,
    /// The bytes so far that compaction has moved, that were spilled to the host, and that were restored.
    pub moved_bytes: u64,
    pub spilled_bytes: u64,
    pub restored_bytes: u64,
    /// The part of live_bytes that is not on the device now, but in the host's memory or in a file.
    pub absent_bytes: u64,
    /// The host's memory for spilled bytes and for copies of unchanged restored memory, and the host memory through which
    /// queued copies and fills reach the device.
    pub host_bytes: u64,
    /// How often a call has used spilled memory that was not yet on its way back, and memory that was.
    pub demand_misses: u64,
    pub prefetch_hits: u64,
    /// How long calls have been blocked while room was made or memory moved, with the kernels that the moves waited for.
    pub wait_nanos: u64,
    /// How long streams have stood idle, waiting for memory. It is measured only with the option `trace`.
    pub idle_nanos: u64,
    /// The parts of absent_bytes that lie in the folder of the option `spill-dir`, and in mapped files.
    pub folder_bytes: u64,
    pub mapped_bytes: u64,
    /// The space that the device holds in that folder, used or not.
    pub disk_bytes: u64,
    /// The bytes so far that were written to that folder, and that were read from it and from mapped files.
    pub file_written_bytes: u64,
    pub file_read_bytes: u64,
    pub reserved: [u64; 1],
}

fn handle(spec: &str, device: Device) -> Box<vaddr_device> {
    Box::new(vaddr_device { texts: Texts::new(spec, device.properties()), device })
}

#[inline]
pub(crate) fn device_of(device: Option<&vaddr_device>) -> vaddr::Result<&Device> {
    let device = &required(device, "device")?.device;
    device.check_process().map(|()| device)
}

/// Opens KIND[:INDEX][,option=value]..., such as "cpu" or "opencl:0,budget=2GiB".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_device_open(
    spec: *const c_char,
    out: Option<&mut MaybeUninit<Box<vaddr_device>>>,
) -> c_int {
    produce(out, || {
        // SAFETY: the caller vouches for the string.
        let spec = unsafe { text(spec, "spec") }?;
        Device::open(&spec).map(|device| handle(&spec, device))
    })
}

/// Opens a device on the caller's cl_context and cl_device_id, and holds a reference to each until
/// it closes. `options` are a spec's, or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_device_adopt_opencl(
    context: *mut c_void,
    device: *mut c_void,
    options: *const c_char,
    out: Option<&mut MaybeUninit<Box<vaddr_device>>>,
) -> c_int {
    let [context, device] = [context, device].map(RawHandle::from_ptr);
    produce(out, || {
        // SAFETY: the caller vouches for the string and for both handles.
        unsafe {
            Device::adopt_opencl(context, device, &optional_text(options).unwrap_or_default())
        }
        .map(|device| handle("", device))
    })
}

/// Releases the handle. The device closes once its streams, kernels, events and pins are released
/// too; that last release waits for queued work, and frees the remaining allocations.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_close(device: Option<Box<vaddr_device>>) -> c_int {
    guard(|| device.map_or(Ok(()), |handle| handle.device.check_process()))
}

/// The device's name, limits and raw handles.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_properties(
    device: Option<&vaddr_device>,
    out: Option<&mut MaybeUninit<vaddr_properties>>,
) -> c_int {
    produce(out, || {
        let vaddr_device { device, texts } = required(device, "device")?;
        let properties = device.properties();
        Ok(vaddr_properties {
            name: texts.name.as_ptr(),
            raw_context: properties.raw_context.as_ptr(),
            raw_device: properties.raw_device.as_ptr(),
            addressing: addressing_of(properties),
            kernels: kernels_of(properties),
            alignment: properties.alignment,
            max_buffer_bytes: properties.max_buffer_bytes,
            reserved: [0; 8],
        })
    })
}

/// The current counts.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_stats(
    device: Option<&vaddr_device>,
    out: Option<&mut MaybeUninit<vaddr_stats>>,
) -> c_int {
    produce(out, || {
        let stats = device_of(device)?.stats();
        Ok(vaddr_stats {
            live_allocations: stats.live_allocations,
            live_bytes: stats.live_bytes,
            peak_live_bytes: stats.peak_live_bytes,
            reserved_bytes: stats.reserved_bytes,
            peak_reserved_bytes: stats.peak_reserved_bytes,
            budget_bytes: stats.budget_bytes,
            adopted_bytes: stats.adopted_bytes,
            driver_allocations: stats.driver_allocations,
            driver_frees: stats.driver_frees,
            moved_bytes: stats.moved_bytes,
            spilled_bytes: stats.spilled_bytes,
            restored_bytes: stats.restored_bytes,
            absent_bytes: stats.absent_bytes,
            host_bytes: stats.host_bytes,
            demand_misses: stats.demand_misses,
            prefetch_hits: stats.prefetch_hits,
            wait_nanos: stats.wait_nanos,
            idle_nanos: stats.idle_nanos,
            folder_bytes: stats.folder_bytes,
            mapped_bytes: stats.mapped_bytes,
            disk_bytes: stats.disk_bytes,
            file_written_bytes: stats.file_written_bytes,
            file_read_bytes: stats.file_read_bytes,
            reserved: [0; 1],
        })
    })
}

/// Waits for the work of all its streams, destroyed ones too, and reports the first failure of one of them.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_sync(device: Option<&vaddr_device>) -> c_int {
    guard(|| device_of(device)?.sync())
}

/// Sets the peaks of `vaddr_device_stats` to the current counts.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_reset_peaks(device: Option<&vaddr_device>) -> c_int {
    guard(|| device_of(device).map(|device| device.reset_peaks()))
}

/// Gives every empty block back to the driver, waiting for its queued work. Small parts of ranges are first moved together.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_trim(device: Option<&vaddr_device>) -> c_int {
    guard(|| device_of(device)?.trim())
}

/// Moves at most `most_bytes` out of sparse blocks, and gives those back with all empty ones. Addresses
/// stay valid. `out` gets the bytes moved. The call waits for the queued work on those blocks.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_compact(
    device: Option<&vaddr_device>,
    most_bytes: u64,
    out: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    produce(out, || device_of(device)?.compact(most_bytes))
}

/// Changes the most that the device holds from the driver. For a lower budget the call releases idle memory, compacts
/// and, with spill=on, spills. If what cannot leave does not fit, it fails and the old budget stays.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_set_budget(
    device: Option<&vaddr_device>,
    budget_bytes: u64,
) -> c_int {
    guard(|| device_of(device)?.set_budget(budget_bytes))
}

/// Where the device's memory is, as JSON. Release it with vaddr_string_destroy.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_report(
    device: Option<&vaddr_device>,
    out: Option<&mut MaybeUninit<*mut c_char>>,
) -> c_int {
    produce(out, || Ok(c_string(&device_of(device)?.report().to_json()).into_raw()))
}

/// Releases an unchanged string from vaddr_device_report, or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_string_destroy(string: *mut c_char) -> c_int {
    // SAFETY: the caller vouches that it came from `into_raw`.
    release((!string.is_null()).then(|| Box::new(unsafe { CString::from_raw(string) })))
}
