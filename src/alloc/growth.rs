//! Creates blocks with the driver.

use super::allocator::Allocator;
use crate::backend::Buffer;
use crate::error::{Error, ErrorKind, Result};
use crate::headroom::Headroom;
use crate::pool::{Arena, BlockSize, ChunkId, Limits};
use crate::schedule::{CopyQueues, Marker};
use crate::sync::MutexGuard;
use crate::trace::Cause;

/// The right to create and release blocks and pages. One thread has it at a time, so two never grow for one shortage,
/// and a block on its way out is never mistaken for a shortage.
pub(crate) struct Growth<'a> {
    pub allocator: &'a Allocator,
    pub copy_queues: MutexGuard<'a, CopyQueues>,
    /// The driver's error, if it had no memory for a block that the budget allowed.
    pub refusal: Option<Error>,
    /// Work that has kept free pages from being released.
    pub busy: Vec<Marker>,
}

/// The first address of a buffer's block. An opaque buffer's handle is no address, so its block starts at 0.
pub(super) fn block_start(buffer: &dyn Buffer, limits: &Limits) -> u64 {
    if limits.has_real_pointers { buffer.handle().0 } else { 0 }
}

impl Allocator {
    pub fn growth(&self) -> Growth<'_> {
        Growth::new(self, self.growth.0.lock())
    }

    pub fn try_growth(&self) -> Option<Growth<'_>> {
        self.growth.0.try_lock().map(|copy_queues| Growth::new(self, copy_queues))
    }
}

impl<'a> Growth<'a> {
    fn new(allocator: &'a Allocator, copy_queues: MutexGuard<'a, CopyQueues>) -> Self {
        Self { allocator, copy_queues, refusal: None, busy: Vec::new() }
    }

    /// Creates a block, and takes `padded_bytes` there. `None` if the budget or the driver has no memory.
    /// A block of the usual size that the driver refuses is tried again at the exact size.
    pub fn add_block(
        &mut self,
        padded_bytes: u64,
        arena: Arena,
        size: BlockSize,
    ) -> Result<Option<ChunkId>> {
        let Allocator { heap, scheduler, .. } = self.allocator;
        let Some(plan) = heap.lock().pool.plan(padded_bytes, size) else { return Ok(None) };
        // A device that has spilled creates buffers because it has given others up.
        let cause = if heap.trace.is_some() && heap.lock().pool.has_spilled {
            Cause::Paging
        } else {
            Cause::NewBuffer
        };
        let _wait = heap.wait(cause);
        let created = self
            .reserve_tables()
            .and_then(|_headroom| scheduler.backend.create_buffer(plan.len_bytes));
        match created.inspect_err(|_| heap.lock().pool.planned_bytes = 0) {
            Ok(buffer) => {
                let start = block_start(&*buffer, &heap.limits);
                let block = scheduler.session().add_block(buffer, plan.len_bytes);
                let mut state = heap.lock();
                state.space.add_buffer(
                    start..start + plan.len_bytes + heap.limits.alignment,
                    block,
                    None,
                );
                let chunk = state.pool.add_block((block, start), plan, arena, padded_bytes);
                state.pool.note_peak();
                Ok(Some(chunk))
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.refusal = Some(error);
                match heap.limits.plan(padded_bytes, BlockSize::Exact, u64::MAX) {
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
        let Allocator { heap, scheduler, .. } = self.allocator;
        let headroom = Headroom::hold()?;
        let block = scheduler.session().reserve_block(&headroom)?;
        let mut state = heap.lock();
        state.grow_tables(&heap.table, &headroom)?;
        state.pool.reserve_block(&headroom, block).map(|()| headroom)
    }
}
