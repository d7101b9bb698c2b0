//! Creates blocks with the driver, and releases empty ones.

use super::pager::{DEVICE_ARENA, Pager, timeline_of};
use crate::addr::VAddr;
use crate::backend::Adopted;
use crate::error::{Error, ErrorKind, Result};
use crate::headroom::{ENTRIES_PER_CHECK, Headroom};
use crate::pool::{Arena, BlockSize, ChunkId};
use crate::schedule::{Index, Session, Timeline};
use crate::sync::MutexGuard;

/// Which empty blocks to release. Spent blocks, which were adopted or unpooled, always go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Which {
    Spent,
    /// Those of an arena that they were too small for, and those of dropped streams.
    UnwantedBy(Arena),
    All,
}

/// The right to create and release blocks. One thread has it at a time, so two never grow for one
/// shortage, and a block on its way out is never mistaken for a shortage.
pub(super) struct Growth<'a> {
    pub pager: &'a Pager,
    pub move_timeline: MutexGuard<'a, Option<Timeline>>,
    /// The driver's error, if it had no memory for a block that the budget allowed.
    pub refusal: Option<Error>,
}

impl Growth<'_> {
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
        match self.reserve_tables(arena).and_then(|_headroom| backend.create_buffer(plan.len_bytes))
        {
            Ok(buffer) => {
                let start = buffer.handle().0;
                let block = scheduler.session().add_block(buffer, plan.len_bytes);
                Ok(Some(heap.add_block((block, start), plan, arena, padded_bytes)))
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.refusal = Some(error);
                match heap.plan_block(padded_bytes, BlockSize::Exact) {
                    Some(exact) if size == BlockSize::Usual && exact != plan => {
                        self.add_block(padded_bytes, arena, BlockSize::Exact)
                    }
                    _ => Ok(None),
                }
            }
            Err(error) => Err(error),
        }
    }

    /// Grows the tables for one more block. Hold the result while the driver makes the block.
    fn reserve_tables(&self, arena: Arena) -> Result<Headroom> {
        let headroom = Headroom::hold()?;
        let block = self.pager.scheduler.session().reserve_block(&headroom)?;
        self.pager.heap.reserve_block(&headroom, block, arena).map(|()| headroom)
    }

    /// Retires empty blocks, and releases the retired blocks whose work has ended.
    pub fn release_empty_blocks(&self, which: Which) {
        while self.release_batch(self.pager.scheduler.session(), which) {}
    }

    /// Returns whether more may be left. Batches keep the lists short on a host that has no memory.
    fn release_batch(&self, mut session: Session<'_>, which: Which) -> bool {
        let heap = &self.pager.heap;
        if which == Which::All {
            session.end_quarantine();
        }
        // Other streams keep their empty blocks: taking them would make two streams that allocate in turn
        // call the driver every time.
        let is_chosen = |arena| match which {
            Which::UnwantedBy(own) if arena != own => {
                timeline_of(arena).is_some_and(|it| !session.has_stream(it))
            }
            _ => true,
        };
        let empty = heap.take_empty_blocks((which != Which::Spent).then_some(&is_chosen));
        let is_whole_batch = empty.len() >= ENTRIES_PER_CHECK;
        let idle = session.retire(empty, which == Which::All);
        drop(session);
        for (buffer, len_bytes) in idle {
            drop(buffer);
            heap.note_released(len_bytes);
        }
        is_whole_batch
    }
}

impl Pager {
    pub(super) fn growth(&self) -> Growth<'_> {
        Growth { pager: self, move_timeline: self.growth.0.lock(), refusal: None }
    }

    /// Releases adopted and unpooled blocks that have been freed, unless that would mean waiting.
    pub fn release_spent_blocks(&self) {
        if let Some(move_timeline) = self.growth.0.try_lock()
            && let Some(session) = self.scheduler.try_session()
            && (session.has_retired_blocks() || self.heap.has_spent_blocks())
        {
            let growth = Growth { pager: self, move_timeline, refusal: None };
            if growth.release_batch(session, Which::Spent) {
                growth.release_empty_blocks(Which::Spent);
            }
        }
    }

    /// Waits for some of the work up to `cutoff` that keeps retired blocks. Returns whether there was any.
    pub(super) fn await_retired_block(&self, cutoff: Index) -> Result<bool> {
        let obstacle = self.scheduler.session().retirement_obstacle(cutoff)?;
        obstacle.map_or(Ok(false), |marker| self.scheduler.await_marker(&marker).map(|()| true))
    }

    pub fn trim_idle(&self) {
        self.growth().release_empty_blocks(Which::All);
        self.scheduler.tidy_all();
    }

    pub fn trim(&self) -> Result<()> {
        self.trim_idle();
        // Work that other threads submit from here on cannot keep this going.
        let cutoff = self.scheduler.now();
        while self.await_retired_block(cutoff)? {}
        self.growth().release_empty_blocks(Which::Spent);
        self.scheduler.tidy_all();
        self.heap.check_invariants();
        Ok(())
    }

    /// Gives an address to the caller's memory.
    pub fn adopt(&self, memory: Adopted) -> Result<VAddr> {
        let (start, len_bytes) = (memory.buffer.handle().0, memory.range.end - memory.range.start);
        let growth = self.growth();
        // Memory that was adopted and freed may be coming back.
        growth.release_empty_blocks(Which::Spent);
        growth.reserve_tables(DEVICE_ARENA)?;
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
