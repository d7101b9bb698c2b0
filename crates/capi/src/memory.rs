//! Allocating, adopting, naming and freeing memory.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use vaddr::{External, RawHandle, Request, VAddr};

use crate::device::{device_of, vaddr_device};
use crate::status::{array, file_path, guard, optional_text, produce, text};
use crate::stream::{count, stream_of, vaddr_stream};
use crate::vaddr_t;

/// A whole allocation.
#[repr(C)]
pub struct vaddr_range {
    pub base: vaddr_t,
    pub size: u64,
}

fn request(bytes: u64, alignment: u64) -> Request<'static> {
    Request::bytes(bytes).aligned(alignment.max(1))
}

/// Allocates memory with unspecified contents. 0 bytes get a unique address too. With spill=on a large allocation
/// is paged by parts, and so may exceed the device.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_malloc(
    device: Option<&vaddr_device>,
    bytes: u64,
    out: Option<&mut MaybeUninit<vaddr_t>>,
) -> c_int {
    vaddr_malloc_aligned(device, bytes, 0, out)
}

/// `alignment` is a power of two up to 512 KiB, or 0 for the device's.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_malloc_aligned(
    device: Option<&vaddr_device>,
    bytes: u64,
    alignment: u64,
    out: Option<&mut MaybeUninit<vaddr_t>>,
) -> c_int {
    produce(out, || Ok(device_of(device)?.allocate_raw(request(bytes, alignment))?.get()))
}

/// Like vaddr_malloc_aligned, for memory that this stream will use first. The call can at once reuse memory that
/// the stream has freed, even while work on that is queued. Any stream may use the memory.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_stream_malloc(
    stream: Option<&vaddr_stream>,
    bytes: u64,
    alignment: u64,
    out: Option<&mut MaybeUninit<vaddr_t>>,
) -> c_int {
    produce(out, || Ok(stream_of(stream)?.allocate_raw(request(bytes, alignment))?.get()))
}

/// Reserves up to 2 TiB of addresses with no storage, until vaddr_free. They read as zero, and get storage as calls
/// use them. Transfers, fills and copies can have any size. A kernel's pointer needs its stated extent, or else
/// the bytes that the kernel's source shows it to touch, or else the whole range.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_reserve(
    device: Option<&vaddr_device>,
    bytes: u64,
    out: Option<&mut MaybeUninit<vaddr_t>>,
) -> c_int {
    produce(out, || Ok(device_of(device)?.reserve_raw(bytes)?.get()))
}

/// Like vaddr_reserve, for a range that starts with these bytes of a file, at any offset. Writes never reach the file. A part
/// is read when a call first uses it, and with `spill=on` an unwritten part is dropped and read again. With real pointers all
/// of it is read at once. If the file is shortened or changed, each call that has to read it gives VADDR_ERROR_IO.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_map_file(
    device: Option<&vaddr_device>,
    path: *const c_char,
    offset: u64,
    bytes: u64,
    out: Option<&mut MaybeUninit<vaddr_t>>,
) -> c_int {
    produce(out, || {
        // SAFETY: the header's rules for strings apply.
        let path = unsafe { file_path(path) }?;
        Ok(device_of(device)?.map_file_raw(path, offset, bytes)?.get())
    })
}

/// Declares a part of a reserved range to be one region, which must overlap no other. A region does not limit what a
/// kernel can reach, except that with the real pointers of the CPU and CUDA, a pointer with no extent and an unknown
/// footprint commits only its region's pages. `label` is for errors and reports. It is copied, and may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_set_region(
    device: Option<&vaddr_device>,
    addr: vaddr_t,
    bytes: u64,
    label: *const c_char,
) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the string.
        let label = unsafe { optional_text(label) };
        device_of(device)?.set_region(VAddr::new(addr), count(bytes)?, label.as_deref())
    })
}

/// Releases the storage of a part of a reserved range, which then reads as zero again. The call is ordered as a write.
/// With real pointers it waits for the earlier work on those bytes, and releases whole pages only.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_discard(stream: Option<&vaddr_stream>, addr: vaddr_t, bytes: u64) -> c_int {
    guard(|| stream_of(stream)?.discard(VAddr::new(addr), count(bytes)?))
}

/// Gives the caller's cl_mem an address, and holds a reference until it is freed and its queued
/// work has ended. Use the cl_mem itself only under a pin, while no stream has work on it, or on
/// the queue of the one stream that has. Earlier work on it must have finished, or be on a queue
/// that is already adopted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_adopt_cl_mem(
    device: Option<&vaddr_device>,
    buffer: *mut c_void,
    out: Option<&mut MaybeUninit<vaddr_t>>,
) -> c_int {
    produce(out, || {
        // SAFETY: the caller vouches for the buffer.
        Ok(unsafe { device_of(device)?.adopt(External::ClMem(RawHandle::from_ptr(buffer))) }?.get())
    })
}

/// Gives the caller's host memory an address on a CPU device; the address is `start` itself. Keep
/// the memory until the address is freed and the streams that used it are synced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_adopt_host(
    device: Option<&vaddr_device>,
    start: *mut c_void,
    bytes: u64,
    out: Option<&mut MaybeUninit<vaddr_t>>,
) -> c_int {
    produce(out, || {
        let memory = External::Host {
            start: start.cast(),
            len_bytes: array(start.cast::<u8>(), bytes, "start")?.len(),
        };
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { device_of(device)?.adopt(memory) }?.get())
    })
}

/// Makes the caller's device memory known to a CUDA device, which then checks and orders its use; the
/// address is `start` itself. Keep the memory until the address is freed and the streams that used it
/// are synced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_adopt_cuda(
    device: Option<&vaddr_device>,
    start: vaddr_t,
    bytes: u64,
    out: Option<&mut MaybeUninit<vaddr_t>>,
) -> c_int {
    let memory = External::Cuda { start: VAddr::new(start), len_bytes: bytes };
    // SAFETY: the caller vouches for the memory.
    produce(out, || Ok(unsafe { device_of(device)?.adopt(memory) }?.get()))
}

/// Frees allocated, reserved or adopted memory by its start; 0 does nothing. Never waits, and queued work
/// is not affected.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_free(device: Option<&vaddr_device>, addr: vaddr_t) -> c_int {
    guard(|| device_of(device)?.free(VAddr::new(addr)))
}

/// The allocation that holds `addr`, or ends at it. Lock-free for a good pseudo-pointer.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_range_of(
    device: Option<&vaddr_device>,
    addr: vaddr_t,
    out: Option<&mut MaybeUninit<vaddr_range>>,
) -> c_int {
    produce(out, || {
        let found = device_of(device)?.resolve(VAddr::new(addr))?;
        Ok(vaddr_range { base: found.base.get(), size: found.len_bytes })
    })
}

/// Names the allocation that holds `addr`, for error messages. The text is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_set_label(
    device: Option<&vaddr_device>,
    addr: vaddr_t,
    label: *const c_char,
) -> c_int {
    // SAFETY: the caller vouches for the string.
    guard(|| device_of(device)?.set_label(VAddr::new(addr), &unsafe { text(label, "label") }?))
}

/// Hints that the allocation at `addr` will be used soon, and waits for no queued work. If it is spilled and can
/// be made to fit, it starts to come back, at the latest in the stream's next sync. In a reserved range the hint is
/// for the region at `addr`, or else for the segment there.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_prefetch(stream: Option<&vaddr_stream>, addr: vaddr_t) -> c_int {
    guard(|| stream_of(stream)?.prefetch(VAddr::new(addr)))
}

/// Gives the bytes from `origin` to `addr`. Unlike a subtraction, it fails with VADDR_ERROR_OUT_OF_BOUNDS if they
/// lie in different allocations.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_offset_from(
    device: Option<&vaddr_device>,
    addr: vaddr_t,
    origin: vaddr_t,
    out: Option<&mut MaybeUninit<i64>>,
) -> c_int {
    produce(out, || device_of(device)?.offset_from(VAddr::new(addr), VAddr::new(origin)))
}
