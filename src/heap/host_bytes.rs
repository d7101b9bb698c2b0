//! Spilled bytes on the host. They can be divided without a copy, and each part gives its memory back by itself.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::backend::HostMemory;
use crate::backend::host_block::HostBlock;
use crate::error::Result;
use crate::pages;
use crate::sync::Arc;

pub(crate) struct HostBytes {
    block: Arc<HostBlock>,
    bytes: Range<usize>,
    /// Whether its parts now own these bytes. Relaxed: only `drop` reads it, which the last reference orders.
    is_divided: AtomicBool,
}

impl HostBytes {
    pub fn new(len_bytes: u64) -> Result<Arc<Self>> {
        let block = Arc::new(HostBlock::new(len_bytes, 1)?);
        pages::prefer_huge(block.as_mut_ptr(), len_bytes as usize);
        Ok(Arc::new(Self { block, bytes: 0..len_bytes as usize, is_divided: false.into() }))
    }

    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.block.as_mut_ptr().wrapping_add(self.bytes.start)
    }

    /// The bytes before `at`, and the rest. No move may use the whole from here on.
    pub fn divide(&self, at: u64) -> [Arc<Self>; 2] {
        self.is_divided.store(true, Ordering::Relaxed);
        let middle = self.bytes.start + at as usize;
        [self.bytes.start..middle, middle..self.bytes.end].map(|bytes| {
            Arc::new(Self { block: self.block.clone(), bytes, is_divided: false.into() })
        })
    }
}

impl Drop for HostBytes {
    fn drop(&mut self) {
        let is_part = !*self.is_divided.get_mut() && Arc::strong_count(&self.block) > 1;
        let (true, Some(page_bytes)) = (is_part, pages::page_bytes()) else { return };
        let (first, page_bytes) = (self.as_mut_ptr(), page_bytes as usize);
        let padding = first.align_offset(page_bytes);
        let len_bytes = self.bytes.len().saturating_sub(padding) / page_bytes * page_bytes;
        let start = first.wrapping_add(padding);
        if len_bytes > 0 {
            // SAFETY: the pages lie within this part, which nothing reads any more. If they stay, they go with the block.
            let _ = unsafe { pages::release(start..start.wrapping_add(len_bytes)) };
        }
    }
}
