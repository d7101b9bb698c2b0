//! Host memory that a transfer can own.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use bytemuck::Pod;

use super::device::Device;
use crate::addr::bytes_of;
use crate::backend::HostMemory;
use crate::backend::host_block::{HostBlock, no_host_memory};
use crate::error::{Error, ErrorKind, Result};
use crate::fork::ProcessBound;

/// A slice of host memory for [`write_async`](crate::Stream::write_async) and
/// [`read_async`](crate::Stream::read_async). The buffer works with any device, and may outlive the device that made
/// it.
pub struct HostBuffer<T> {
    /// Kept by `memory`, aligned, and initialised for `capacity` elements, which are this buffer's alone.
    pub(super) elements: *mut T,
    len: usize,
    capacity: usize,
    page_locked: bool,
    pub(super) memory: ProcessBound<Arc<dyn HostMemory>>,
}

// SAFETY: the buffer owns its elements as a `Box<[T]>` would, and `HostMemory` is `Send`.
unsafe impl<T: Send> Send for HostBuffer<T> {}
// SAFETY: a shared reference gives only `&[T]`.
unsafe impl<T: Sync> Sync for HostBuffer<T> {}

impl Device {
    /// Allocates `len` zeroed elements on the host, page-locked where the driver offers that. The elements are aligned
    /// to at least 64 bytes.
    ///
    /// # Errors
    ///
    /// `OutOfMemory` if the host has no room.
    pub fn host_buffer<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        self.check_process()?;
        // Buffers that were dropped in several transfers wait for this.
        self.0.scheduler.tidy_all();
        let (len_bytes, alignment) = (bytes_of::<T>(len), align_of::<T>().max(64));
        // With room to align it by hand, since drivers promise little.
        let size = isize::try_from(len_bytes.saturating_add(alignment as u64));
        let size = size.map_err(|_| no_host_memory(len_bytes))? as usize;
        let locked = match (len_bytes > 0).then(|| self.0.backend.create_host_memory(size)) {
            Some(Ok(memory)) => memory,
            // Page-locked memory is scarce, and ordinary memory is only slower.
            Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
            _ => None,
        };
        let page_locked = locked.is_some();
        let memory = match locked {
            Some(memory) => {
                // SAFETY: the backend vouches for `size` bytes, which nothing else uses yet.
                unsafe { memory.as_mut_ptr().write_bytes(0, size) };
                memory
            }
            None => Box::new(HostBlock::new(len_bytes, alignment)?),
        };
        let start = memory.as_mut_ptr();
        let elements = start.wrapping_add(start.addr().wrapping_neg() % alignment).cast();
        Ok(HostBuffer {
            elements,
            len,
            capacity: len,
            page_locked,
            memory: ProcessBound::new(memory.into()),
        })
    }
}

impl<T> HostBuffer<T> {
    /// Shortens the slice, and so the next transfers, or restores it. Nothing moves or is cleared.
    ///
    /// # Errors
    ///
    /// `InvalidInput` beyond the length that it was made with.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity {
            return Err(Error::invalid(format!(
                "the host buffer holds {} elements, not {len}",
                self.capacity
            )));
        }
        self.len = len;
        Ok(())
    }

    /// Keeps the first `at` elements, and returns the rest as a buffer of its own, so that the two can be in transfers at
    /// once. Nothing moves, and the memory is released with its last part.
    ///
    /// # Errors
    ///
    /// `InvalidInput` beyond the length.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        // SAFETY: this buffer gives those elements up.
        let rest = unsafe { self.share(at..self.len.max(at)) }?;
        (self.len, self.capacity) = (at, at);
        Ok(rest)
    }

    /// Another buffer of some of the same `elements`.
    ///
    /// # Errors
    ///
    /// `InvalidInput` beyond the length.
    ///
    /// # Safety
    ///
    /// While one buffer or its transfer writes an element, no other that has the element is dereferenced or in a transfer.
    #[doc(hidden)]
    pub unsafe fn share(&self, elements: Range<usize>) -> Result<Self> {
        if elements.start > elements.end || elements.end > self.len {
            return Err(Error::invalid(format!(
                "the host buffer holds {} elements, and so not {elements:?}",
                self.len
            )));
        }
        let (start, len) = (self.elements.wrapping_add(elements.start), elements.len());
        Ok(Self {
            elements: start,
            len,
            capacity: len,
            page_locked: self.page_locked,
            memory: self.memory.clone(),
        })
    }

    /// Whether the driver provided the memory, as page-locked memory that it can transfer directly.
    pub fn is_page_locked(&self) -> bool {
        self.page_locked
    }
}

impl<T> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: see `elements`. A transfer takes the buffer by value, so no transfer is using it.
        unsafe { std::slice::from_raw_parts(self.elements, self.len) }
    }
}

impl<T> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` makes this the only reference.
        unsafe { std::slice::from_raw_parts_mut(self.elements, self.len) }
    }
}

impl<T> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { len, page_locked, .. } = self;
        f.debug_struct("HostBuffer").field("len", len).field("page_locked", page_locked).finish()
    }
}
