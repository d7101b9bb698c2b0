//! The functions that only a dmabuf device supports.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;

use vaddr::{External, dmabuf};

use crate::device::{device_of, vaddr_device};
use crate::status::produce;
use crate::vaddr_t;

/// Gives the whole buffer behind a descriptor an address on a dmabuf device, which keeps a duplicate until
/// the address is freed. The file must not shrink. To export a range, make a job of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_adopt_descriptor(
    device: Option<&vaddr_device>,
    fd: c_int,
    out: Option<&mut MaybeUninit<vaddr_t>>,
) -> c_int {
    // SAFETY: the caller vouches for the descriptor.
    produce(out, || Ok(unsafe { device_of(device)?.adopt(External::Descriptor(fd)) }?.get()))
}

/// Creates a zeroed buffer from a dmabuf device's source, outside its pool and budget. Close it yourself.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_dmabuf_create(
    device: Option<&vaddr_device>,
    bytes: u64,
    out: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    produce(out, || Ok(dmabuf::create(device_of(device)?, bytes)?.into_raw_fd()))
}
