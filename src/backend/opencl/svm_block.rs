//! A block of shared virtual memory. Commands name it by address, and a `cl_mem` over the same bytes serves foreign code.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use super::cl::{self, CL_MEM_READ_WRITE, CL_MEM_USE_HOST_PTR, enqueue_svm_mem_fill};
use super::commands::PART_BYTES;
use super::context::Context;
use super::memory::{as_shortage, buffer_info};
use super::raw::{ClEvent, ClMem, DriverResult};
use super::svm::PAGE_BYTES;
use crate::backend::{Adopted, Buffer, Place, RawHandle};
use crate::error::{Error, ErrorKind, Result};

pub(super) struct SvmBlock {
    start: RawHandle,
    in_buffer: Place,
    /// The buffer comes before the memory under it, so that it is released first.
    _buffer: ClMem,
    memory: Memory,
}

struct Memory {
    /// Null if it is the caller's.
    allocation: RawHandle,
    context: Arc<Context>,
}

impl SvmBlock {
    pub fn new(context: &Arc<Context>, len_bytes: u64) -> Result<Self> {
        let alignment = context.facts.properties.alignment;
        let block = Self::allocate(context, len_bytes + alignment, alignment)?;
        if !context.facts.properties.is_cpu {
            // Drivers allocate at first use, and a shortage must be this call's error.
            block.zero(block.start.0..block.start.0 + 1)?;
        }
        Ok(block)
    }

    /// OpenCL cannot reserve addresses alone, so all of it is allocated. A CPU's pages still cost nothing until they are touched.
    pub fn sparse(context: &Arc<Context>, len_bytes: u64) -> Result<Self> {
        let most_bytes = context.facts.properties.max_buffer_bytes;
        if len_bytes > most_bytes + context.facts.properties.alignment {
            let message = format!(
                "with `pointers=real` a range is one buffer, and so has at most {most_bytes} bytes"
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Self::allocate(context, len_bytes.next_multiple_of(PAGE_BYTES), PAGE_BYTES)
    }

    fn allocate(context: &Arc<Context>, len_bytes: u64, alignment: u64) -> Result<Self> {
        // A driver need not align to more than its widest type.
        let (handle, size) = (context.handle.0, (len_bytes + alignment) as usize);
        // SAFETY: the context is live.
        let allocation = unsafe { cl::svm_alloc(handle, CL_MEM_READ_WRITE, size) };
        let allocation = allocation.map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("clSVMAlloc has no {size} bytes"))
        })?;
        let memory =
            Memory { allocation: RawHandle::from_ptr(allocation), context: context.clone() };
        // SAFETY: the memory has that size, and is freed after the buffer.
        let buffer = unsafe {
            cl::create_buffer(handle, CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR, size, allocation)
        };
        let start = memory.allocation.0.next_multiple_of(alignment);
        Ok(Self::entered(
            RawHandle(start),
            start - memory.allocation.0,
            ClMem(buffer.called("clCreateBuffer")?),
            memory,
        ))
    }

    fn entered(start: RawHandle, offset: u64, buffer: ClMem, memory: Memory) -> Self {
        let in_buffer = Place { buffer: RawHandle::from_ptr(buffer.0), offset };
        memory.context.svm.iter().for_each(|svm| svm.add(start, in_buffer));
        Self { start, in_buffer, _buffer: buffer, memory }
    }

    /// Gives a buffer over the caller's own SVM the address of that memory.
    pub fn adopt(context: &Arc<Context>, buffer: ClMem, len_bytes: u64) -> Result<Adopted> {
        let handle = buffer.handle();
        if buffer_info::<u32>(handle, cl::CL_MEM_USES_SVM_POINTER)? == cl::CL_FALSE {
            return Err(Error::unsupported(
                "with `pointers=real` a cl_mem needs an address, so it must be made over memory from clSVMAlloc",
            ));
        }
        let start = buffer_info::<usize>(handle, cl::CL_MEM_HOST_PTR)? as u64;
        let block = Self::entered(
            RawHandle(start),
            0,
            buffer,
            Memory { allocation: RawHandle(0), context: context.clone() },
        );
        Ok(Adopted::new(Box::new(block), RawHandle(0), start..start + len_bytes))
    }

    fn zero(&self, addresses: Range<u64>) -> Result<()> {
        const CALL: &str = "clEnqueueSVMMemFill";
        for start in addresses.clone().step_by(PART_BYTES as usize) {
            let (len, zero) = (
                (addresses.end - start).min(PART_BYTES) as usize,
                ptr::from_ref(&0u8).cast::<c_void>(),
            );
            // SAFETY: the bytes are this block's and unused, and the driver copies the pattern at once.
            let queued = unsafe {
                let service = self.memory.context.service.lock();
                enqueue_svm_mem_fill(
                    service.0,
                    RawHandle(start).as_ptr(),
                    zero,
                    1,
                    len,
                    0,
                    ptr::null(),
                )
            };
            queued
                .map(ClEvent)
                .called(CALL)
                .and_then(|fill| fill.complete(CALL))
                .map_err(as_shortage)?;
        }
        Ok(())
    }
}

impl Buffer for SvmBlock {
    fn handle(&self) -> RawHandle {
        self.start
    }

    unsafe fn commit_pages(&self, addresses: Range<u64>) -> Result<()> {
        self.zero(addresses)
    }

    /// OpenCL has no call for it. The pages are zeroed when they are committed again.
    unsafe fn release_pages(&self, _: Range<u64>) -> Result<()> {
        Ok(())
    }
}

impl Drop for SvmBlock {
    fn drop(&mut self) {
        self.memory.context.svm.iter().for_each(|svm| svm.remove(self.start, self.in_buffer));
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.allocation.0 != 0 {
            // SAFETY: the memory is ours, and a buffer is dropped only once its work has ended.
            let _ = unsafe { cl::svm_free(self.context.handle.0, self.allocation.as_ptr()) };
        }
    }
}
