//! With `pointers=real`: which blocks of shared virtual memory there are, and how kernels learn of them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{RwLock, RwLockReadGuard};

use super::cl::{CL_KERNEL_EXEC_INFO_SVM_PTRS, set_kernel_exec_info};
use super::raw::{ClKernel, DriverResult};
use crate::backend::{Place, RawHandle};
use crate::error::Result;

/// The pages of a reserved range. Each must be zeroed before its first use, which waits for the driver.
pub(super) const PAGE_BYTES: u64 = 64 << 10;

/// The bytes that a block may need beyond its size: its gap, the rest of its last page, and room to align it by hand.
pub(super) const SLACK_BYTES: u64 = 3 * PAGE_BYTES;

#[derive(Default)]
pub(super) struct Svm(RwLock<Blocks>);

#[derive(Default)]
pub(super) struct Blocks {
    /// By address, each with the place of that address in its `cl_mem`. Memory that is adopted again before its last
    /// block has gone has several, of which the last is the live one.
    places: BTreeMap<u64, Vec<Place>>,
    changes: u64,
}

#[inline]
pub(super) fn address(place: Place) -> *mut std::ffi::c_void {
    RawHandle(place.buffer.0 + place.offset).as_ptr()
}

impl Svm {
    pub fn add(&self, start: RawHandle, place: Place) {
        let mut blocks = self.0.write();
        blocks.places.entry(start.0).or_default().push(place);
        blocks.changes += 1;
    }

    pub fn remove(&self, start: RawHandle, place: Place) {
        let mut blocks = self.0.write();
        let places = blocks.places.get_mut(&start.0).expect("it was added");
        places.remove(places.iter().position(|it| *it == place).expect("it was added"));
        if places.is_empty() {
            blocks.places.remove(&start.0);
        }
        blocks.changes += 1;
    }

    /// The same byte in its block's `cl_mem`.
    pub fn in_buffer(&self, place: Place) -> Place {
        let start = *self.0.read().places[&place.buffer.0].last().expect("empty lists are removed");
        Place { offset: start.offset + place.offset, ..start }
    }

    /// Lets a kernel follow pointers into any block, as on CUDA. The result keeps the blocks until the launch is queued.
    /// `told` is the kernel's own count of the changes that it knows. Relaxed: one thread at a time submits.
    ///
    /// # Safety
    ///
    /// No other thread uses the kernel.
    #[inline]
    pub unsafe fn expose(
        &self,
        kernel: &ClKernel,
        told: &AtomicU64,
    ) -> Result<RwLockReadGuard<'_, Blocks>> {
        let blocks = self.0.read();
        if told.load(Relaxed) != blocks.changes {
            let starts: Vec<usize> = blocks.places.keys().map(|&start| start as usize).collect();
            let (len_bytes, list) = (size_of_val(&starts[..]), starts.as_ptr().cast());
            // SAFETY: the addresses lie in live blocks, and the caller vouches for the kernel.
            let set = unsafe {
                set_kernel_exec_info(kernel.0, CL_KERNEL_EXEC_INFO_SVM_PTRS, len_bytes, list)
            };
            // Some drivers refuse an empty list.
            if !starts.is_empty() {
                set.called("clSetKernelExecInfo")?;
            }
            told.store(blocks.changes, Relaxed);
        }
        Ok(blocks)
    }
}
