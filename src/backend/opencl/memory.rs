//! Device buffers, and page-locked host memory.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use super::cl::{
    self, CL_FALSE, CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_READ_WRITE,
    CL_OUT_OF_RESOURCES, cl_mem_flags, enqueue_map_buffer, enqueue_unmap_mem_object,
    enqueue_write_buffer, flush,
};
use super::context::Context;
use super::raw::{ClEvent, ClMem, DriverResult, driver_error};
use crate::backend::{Buffer, HostMemory, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::pages;

/// A smaller buffer may not hold a single aligned huge page.
const HUGE_PAGES_FROM_BYTES: usize = 4 << 20;

impl Context {
    pub fn create_buffer(&self, flags: cl_mem_flags, len_bytes: usize) -> Result<ClMem> {
        // SAFETY: no host pointer is passed.
        let buffer = unsafe { cl::create_buffer(self.handle.0, flags, len_bytes, ptr::null_mut()) };
        buffer.map(ClMem).called("clCreateBuffer")
    }

    /// Drivers allocate at first use, where PoCL aborts on a shortage and others fail some later
    /// call. So a CPU device is asked for host memory, and any other is made to use the buffer.
    pub fn create_committed_buffer(&self, len_bytes: usize) -> Result<ClMem> {
        if self.facts.properties.is_cpu {
            let buffer =
                self.create_buffer(CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, len_bytes)?;
            if len_bytes >= HUGE_PAGES_FROM_BYTES {
                // Paging fills new buffers all the time, and a fault for each small page takes longer than the copy.
                let start = self.map(&buffer, len_bytes)?;
                pages::prefer_huge(start.as_ptr().cast(), len_bytes);
                self.unmap(&buffer, start)?.complete("clEnqueueUnmapMemObject")?;
            }
            return Ok(buffer);
        }
        let buffer = self.create_buffer(CL_MEM_READ_WRITE, len_bytes)?;
        // A fill is a kernel on some GPUs, and would wait for those of every queue.
        static ZERO: u8 = 0;
        let zero = ptr::from_ref(&ZERO).cast();
        // SAFETY: the buffer has at least one byte, and the source lasts for ever.
        let first_use = unsafe {
            enqueue_write_buffer(
                self.service.lock().0,
                buffer.0,
                CL_FALSE,
                0,
                1,
                zero,
                0,
                ptr::null(),
            )
        };
        let queued = first_use.map(ClEvent).called("clEnqueueWriteBuffer");
        queued.and_then(|write| write.complete("clEnqueueWriteBuffer")).map_err(as_shortage)?;
        Ok(buffer)
    }

    /// Maps all of a buffer that has `len_bytes`, and waits for that.
    fn map(&self, buffer: &ClMem, len_bytes: usize) -> Result<RawHandle> {
        let (access, mut mapping) = (CL_MAP_READ | CL_MAP_WRITE, ptr::null_mut());
        // SAFETY: the range is the whole buffer, and the pointer is not used before the wait.
        let start = unsafe {
            enqueue_map_buffer(self.service.lock().0, buffer.0, access, len_bytes, &mut mapping)
        };
        let start = RawHandle::from_ptr(start.called("clEnqueueMapBuffer").map_err(as_shortage)?);
        let mapped = ClEvent(mapping).complete("clEnqueueMapBuffer").map_err(as_shortage);
        mapped.map(|()| start).inspect_err(|_| drop(self.unmap(buffer, start)))
    }

    /// Ends a mapping from [`Self::map`], which nothing uses any more.
    fn unmap(&self, buffer: &ClMem, start: RawHandle) -> Result<ClEvent> {
        let service = self.service.lock();
        // SAFETY: this is the pointer that the map returned.
        let unmapped = unsafe {
            enqueue_unmap_mem_object(service.0, buffer.0, start.as_ptr(), 0, ptr::null())
        };
        // A wait for the event, or the buffer's release, flushes too.
        let _ = flush(service.0);
        unmapped.map(ClEvent).called("clEnqueueUnmapMemObject")
    }
}

/// From the first command on a new buffer, `CL_OUT_OF_RESOURCES` means that there is no memory for it.
/// Intel's GPU driver reports a shortage so.
pub(super) fn as_shortage(error: Error) -> Error {
    match error.driver_call() {
        Some((call, code @ CL_OUT_OF_RESOURCES)) => {
            driver_error(call, code, ErrorKind::OutOfMemory)
        }
        _ => error,
    }
}

/// # Safety
///
/// `buffer` is live and no sub-buffer itself. `bytes` lie in it, and start at a multiple of the alignment.
pub(super) unsafe fn sub_buffer(buffer: RawHandle, bytes: Range<u64>) -> Result<ClMem> {
    let (region, kind) = (
        [bytes.start as usize, (bytes.end - bytes.start) as usize],
        cl::CL_BUFFER_CREATE_TYPE_REGION,
    );
    // SAFETY: `region` has the layout of `cl_buffer_region`, and the caller vouches for the rest.
    let created =
        unsafe { cl::create_sub_buffer(buffer.as_ptr(), 0, kind, region.as_ptr().cast()) };
    created.map(ClMem).called("clCreateSubBuffer")
}

pub(super) fn buffer_info<T: cl::Info>(buffer: RawHandle, what: u32) -> Result<T> {
    cl::get_mem_object_info(buffer.as_ptr(), what).called("clGetMemObjectInfo")
}

/// The buffer that `buffer` is a part of, or else itself, and where it starts there.
pub(super) fn root_of(buffer: RawHandle) -> Result<(RawHandle, u64)> {
    Ok(match buffer_info::<usize>(buffer, cl::CL_MEM_ASSOCIATED_MEMOBJECT)? {
        0 => (buffer, 0),
        parent => {
            (RawHandle(parent as u64), buffer_info::<usize>(buffer, cl::CL_MEM_OFFSET)? as u64)
        }
    })
}

impl Buffer for ClMem {
    fn handle(&self) -> RawHandle {
        RawHandle::from_ptr(self.0)
    }
}

/// A buffer that stays mapped and is never given to a command: OpenCL's way to page-locked memory.
pub(super) struct Mapped {
    start: RawHandle,
    buffer: ClMem,
    context: Arc<Context>,
}

impl Mapped {
    pub fn new(context: Arc<Context>, len_bytes: usize) -> Result<Self> {
        let buffer = context.create_buffer(CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, len_bytes)?;
        Ok(Self { start: context.map(&buffer, len_bytes)?, buffer, context })
    }
}

impl HostMemory for Mapped {
    fn as_mut_ptr(&self) -> *mut u8 {
        self.start.as_ptr().cast()
    }

    /// It is the driver's memory, which Rust cannot see as undefined.
    fn is_initialised(&self) -> bool {
        true
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // The buffer is released next, whether or not this succeeds.
        drop(self.context.unmap(&self.buffer, self.start));
    }
}
