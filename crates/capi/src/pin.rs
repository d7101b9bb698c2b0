//! Lends raw handles to foreign code.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use vaddr::{Pinned, VAddr};

use crate::kernel::access_mode;
use crate::status::{produce, release, required};
use crate::stream::{count, stream_of, vaddr_stream};
use crate::vaddr_t;

/// Keeps a range in place, and orders the foreign work on it.
pub struct vaddr_pin(Pinned);

/// Where a pinned range is. The handles are good until the pin is destroyed.
#[repr(C)]
pub struct vaddr_place {
    /// The cl_mem; on the CPU, a host pointer.
    pub buffer: *mut c_void,
    /// The pinned address's distance from the start of `buffer`, in bytes.
    pub offset: u64,
    /// The cl_command_queue to enqueue on; NULL on the CPU.
    pub queue: *mut c_void,
}

/// Pins a range for VADDR_ARG_READ, VADDR_ARG_WRITE or VADDR_ARG_READ_WRITE. Work that is enqueued
/// on the place's queue until the pin is destroyed is ordered like vaddr's own. On the CPU, sync the
/// stream before you dereference.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_pin_create(
    stream: Option<&vaddr_stream>,
    addr: vaddr_t,
    bytes: u64,
    access: u32,
    out: Option<&mut MaybeUninit<Box<vaddr_pin>>>,
) -> c_int {
    produce(out, || {
        let access = access_mode(access)?;
        Ok(Box::new(vaddr_pin(stream_of(stream)?.pin(VAddr::new(addr), count(bytes)?, access)?)))
    })
}

/// The pinned range's buffer, offset and queue.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_pin_place(
    pin: Option<&vaddr_pin>,
    out: Option<&mut MaybeUninit<vaddr_place>>,
) -> c_int {
    produce(out, || {
        let pinned = &required(pin, "pin")?.0;
        Ok(vaddr_place {
            buffer: pinned.buffer().as_ptr(),
            offset: pinned.offset(),
            queue: pinned.queue().as_ptr(),
        })
    })
}

/// Ends the pin. The foreign work must have been enqueued, and need not have finished.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_pin_destroy(pin: Option<Box<vaddr_pin>>) -> c_int {
    release(pin)
}
