//! Zeroed, aligned host memory whose allocation can fail without aborting.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

use crate::backend::{Buffer, HostMemory, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::pages;

pub(crate) struct HostBlock {
    allocation: NonNull<u8>,
    layout: Layout,
    padding: usize,
}

// SAFETY: the block owns its memory as a `Box` would, and hands out only raw pointers.
unsafe impl Send for HostBlock {}
// SAFETY: as above.
unsafe impl Sync for HostBlock {}

impl HostBlock {
    /// The `alignment` bytes after the block belong to it too, so that no other block starts there.
    pub fn new(len_bytes: u64, alignment: usize) -> Result<Self> {
        // Aligned by hand: an over-aligned request would be zeroed page by page instead of lazily.
        let size = usize::try_from(len_bytes).ok().and_then(|len| len.checked_add(2 * alignment));
        let layout = size.and_then(|size| Layout::from_size_align(size, 1).ok());
        let block = layout.and_then(|layout| {
            // SAFETY: the size is at least `alignment`, which is not zero.
            let allocation = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
            let padding = allocation.addr().get().wrapping_neg() % alignment;
            Some(Self { allocation, layout, padding })
        });
        block.ok_or_else(|| no_host_memory(len_bytes))
    }
}

pub(crate) fn no_host_memory(len_bytes: u64) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("the host cannot allocate {len_bytes} bytes"))
}

impl HostMemory for HostBlock {
    fn as_mut_ptr(&self) -> *mut u8 {
        self.allocation.as_ptr().wrapping_add(self.padding)
    }
}

impl Buffer for HostBlock {
    fn handle(&self) -> RawHandle {
        RawHandle::from_ptr(self.as_mut_ptr())
    }

    unsafe fn release_pages(&self, addresses: Range<u64>) -> Result<()> {
        // SAFETY: the caller vouches that they are unused pages of this block, which is private memory.
        unsafe { release_host_pages(addresses) }
    }
}

/// # Safety
///
/// As [`pages::release`].
pub(super) unsafe fn release_host_pages(addresses: Range<u64>) -> Result<()> {
    let [start, end] = [addresses.start, addresses.end].map(|it| RawHandle(it).as_ptr().cast());
    // SAFETY: the caller's promises are passed on.
    let released = unsafe { pages::release(start..end) };
    released
        .map_err(|error| Error::new(ErrorKind::Driver, format!("cannot release pages: {error}")))
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: the memory was allocated with this layout in `new`.
        unsafe { alloc::dealloc(self.allocation.as_ptr(), self.layout) }
    }
}
