//! Device memory, page-locked host memory, and the caller's own device pointers.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CU_MEMHOSTALLOC_PORTABLE, CUmemorytype, CUpointer_attribute};

use super::context::{ALIGNMENT, Context};
use crate::addr::VAddr;
use crate::backend::{Adopted, Buffer, HostMemory, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::assert_may_wait;

pub(super) struct DeviceMemory {
    start: u64,
    context: Arc<Context>,
}

impl DeviceMemory {
    /// The driver packs allocations end to end, so the gap is allocated too.
    pub fn new(context: Arc<Context>, len_bytes: u64) -> Result<Self> {
        let (mut start, with_gap) = (0, (len_bytes + ALIGNMENT) as usize);
        // SAFETY: the call writes one address.
        context.run(|| unsafe { cu!(cuMemAlloc_v2(&mut start, with_gap)) })?;
        Ok(Self { start, context })
    }
}

impl Buffer for DeviceMemory {
    fn handle(&self) -> RawHandle {
        RawHandle(self.start)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // Releasing memory waits for the whole context.
        assert_may_wait();
        let start = self.start;
        // SAFETY: the memory is ours, and its work has ended.
        self.context.release(move || unsafe { cu!(cuMemFree_v2(start)) });
    }
}

pub(super) struct PageLocked {
    start: RawHandle,
    context: Arc<Context>,
}

impl PageLocked {
    pub fn new(context: Arc<Context>, len_bytes: usize) -> Result<Self> {
        let mut start = ptr::null_mut();
        // SAFETY: the call writes one pointer. Portable memory counts as locked for every device.
        context.run(|| unsafe {
            cu!(cuMemHostAlloc(&mut start, len_bytes, CU_MEMHOSTALLOC_PORTABLE))
        })?;
        Ok(Self { start: RawHandle::from_ptr(start), context })
    }
}

impl HostMemory for PageLocked {
    fn as_mut_ptr(&self) -> *mut u8 {
        self.start.as_ptr().cast()
    }

    /// It is the driver's memory, which Rust cannot see as undefined.
    fn is_initialised(&self) -> bool {
        true
    }
}

impl Drop for PageLocked {
    fn drop(&mut self) {
        // Releasing memory waits for the whole context.
        assert_may_wait();
        let start = self.start;
        // SAFETY: the memory is ours, and its work has ended.
        self.context.release(move || unsafe { cu!(cuMemFreeHost(start.as_ptr())) });
    }
}

/// Asks the driver whether the range lies in one allocation of this device.
pub(super) fn adopt(context: &Context, start: VAddr, len_bytes: u64) -> Result<Adopted> {
    use CUpointer_attribute::*;
    let not_memory =
        || Error::invalid(format!("{len_bytes} bytes at {start} are no device memory"));
    if len_bytes == 0 || start.is_null() {
        return Err(not_memory());
    }
    let end = start.checked_add(len_bytes).ok_or_else(not_memory)?.get();

    let (mut kind, mut index, mut base, mut size) = (0u32, 0i32, 0u64, 0usize);
    let mut asked = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut answers: [*mut c_void; 4] = [
        (&raw mut kind).cast(),
        (&raw mut index).cast(),
        (&raw mut base).cast(),
        (&raw mut size).cast(),
    ];
    // SAFETY: each answer has its attribute's type. An unknown address leaves them all zero.
    context.run(|| unsafe {
        cu!(cuPointerGetAttributes(4, asked.as_mut_ptr(), answers.as_mut_ptr(), start.get()))
    })?;
    if kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 {
        return Err(not_memory());
    }
    if index != context.facts.index {
        return Err(Error::new(ErrorKind::Foreign, format!("{start} is memory of cuda:{index}")));
    }
    if end > base + size as u64 {
        let message = format!(
            "{len_bytes} bytes at {start} overrun the driver's allocation of {size} bytes at {base:#x}"
        );
        return Err(Error::new(ErrorKind::OutOfBounds, message));
    }
    Ok(Adopted::borrowed(start.get()..end))
}
