//! Creates blocks with the driver.

use super::allocator::Pager;
use crate::addr::VAddr;
use crate::backend::Adopted;
use crate::error::{Error, ErrorKind, Result};
use crate::headroom::Headroom;
use crate::pool::{Arena, BlockSize, ChunkId};
use crate::schedule::{CopyQueues, Marker};
use crate::sync::MutexGuard;

/// Which empty blocks to release. Spent blocks, which were adopted or unpooled, always go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Which {
    Spent,
    /// With all free pages.
    All,
}

/// The right to create and release blocks. One thread has it at a time, so two never grow for one
/// shortage, and a block on its way out is never mistaken for a shortage.
pub(crate) struct Growth<'a> {
    pub pager: &'a Pager,
    pub copy_queues: MutexGuard<'a, CopyQueues>,
    /// The driver's error, if it had no memory for a block that the budget allowed.
    pub refusal: Option<Error>,
    /// Work that has kept free pages from being released.
    pub busy: Vec<Marker>,
}

impl<'a> Growth<'a> {
    fn new(pager: &'a Pager, copy_queues: MutexGuard<'a, CopyQueues>) -> Self {
        Self { pager, copy_queues, refusal: None, busy: Vec::new() }
    }

    /// Creates a block, and takes `padded_bytes` there. `None` if the budget or the driver has no memory.
    /// A block of the usual size that the driver refuses is tried again at the exact size.
    pub fn add_block(
        &mut self,
        padded_bytes: u64,
        arena: Arena,
        size: BlockSize,
    ) -> Result<Option<ChunkId>> {
        let Pager { heap, scheduler, backend, .. } = self.pager;
        let Some(plan) = heap.plan_block(padded_bytes, size) else { return Ok(None) };
        let created =
            self.reserve_tables().and_then(|_headroom| backend.create_buffer(plan.len_bytes));
        match created.inspect_err(|_| heap.cancel_plan()) {
            Ok(buffer) => {
                let start = buffer.handle().0;
                let block = scheduler.session().add_block(buffer, plan.len_bytes);
                let chunk = heap.add_block((block, start), plan, arena, padded_bytes);
                heap.note_peak();
                Ok(Some(chunk))
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.refusal = Some(error);
                match heap.limits().plan(padded_bytes, BlockSize::Exact, u64::MAX) {
                    Some(exact) if size != BlockSize::Exact && exact != plan => {
                        self.add_block(padded_bytes, arena, BlockSize::Exact)
                    }
                    _ => Ok(None),
                }
            }
            Err(error) => Err(error),
        }
    }

    /// Grows the tables for one more block. Hold the result while the driver makes the block.
    pub fn reserve_tables(&self) -> Result<Headroom> {
        let headroom = Headroom::hold()?;
        let block = self.pager.scheduler.session().reserve_block(&headroom)?;
        self.pager.heap.reserve_block(&headroom, block).map(|()| headroom)
    }
}

impl Pager {
    pub(crate) fn growth(&self) -> Growth<'_> {
        Growth::new(self, self.growth.0.lock())
    }

    pub(crate) fn try_growth(&self) -> Option<Growth<'_>> {
        self.growth.0.try_lock().map(|copy_queues| Growth::new(self, copy_queues))
    }

    /// Gives an address to the caller's memory.
    pub fn adopt(&self, memory: Adopted) -> Result<VAddr> {
        let (start, len_bytes) = (memory.buffer.handle().0, memory.range.end - memory.range.start);
        let mut growth = self.growth();
        // Memory that was adopted and freed may be coming back.
        growth.release_empty_blocks(Which::Spent);
        growth.reserve_tables()?;
        // Two names for one byte would not be ordered against each other.
        let is_new = !self.heap.has_real_memory_in(&memory.range);
        let block = is_new.then(|| self.scheduler.session().add_adopted_block(memory)).flatten();
        self.heap.adopt(
            block.ok_or_else(|| Error::invalid("some of it already has an address"))?,
            start,
            len_bytes,
        )
    }
}
