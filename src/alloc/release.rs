//! Gives idle blocks and pages back to the driver.

use std::ops::Range;

use super::allocator::Allocator;
use super::growth::Growth;
use crate::error::Result;
use crate::headroom::ENTRIES_PER_CHECK;
use crate::heap::{State, len_of};
use crate::pages;
use crate::pool::{Arena, IdlePages, Taken};
use crate::schedule::{Index, Marker, Session};
use crate::space::BufferId;

/// Which empty blocks to release. Spent blocks, which were adopted or unpooled, always go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Which {
    Spent,
    /// Every empty block, and all free pages.
    All,
}

impl State {
    /// Takes a block out of the pool. It counts as reserved until its buffer has been released.
    fn give_up(&mut self, block: BufferId) {
        let start = self.pool.give_up(block);
        self.space.remove_buffer(block, start);
    }
}

impl Growth<'_> {
    /// Retires empty blocks, and releases the retired blocks whose work has ended.
    pub fn release_empty_blocks(&mut self, which: Which) {
        while self.release_batch(self.allocator.scheduler.session(), which) {}
        if which == Which::All {
            self.busy.clear();
            self.release_idle_pages(u64::MAX);
        }
    }

    /// Returns whether more may be left. Batches keep the lists short on a host that has no memory.
    fn release_batch(&self, mut session: Session<'_>, which: Which) -> bool {
        if which == Which::All {
            session.end_quarantine();
        }
        let mut state = self.allocator.heap.lock();
        let empty = state.pool.take_empty_blocks(which == Which::All);
        empty.iter().for_each(|&block| state.give_up(block));
        drop(state);
        let is_whole_batch = empty.len() >= ENTRIES_PER_CHECK;
        self.retire(session, empty, which == Which::All);
        is_whole_batch
    }

    fn retire(&self, mut session: Session<'_>, blocks: Vec<BufferId>, thorough: bool) {
        let idle = session.retire(blocks, thorough);
        drop(session);
        let mut is_trim_due = false;
        for (block, buffer) in idle {
            drop(buffer);
            let mut state = self.allocator.heap.lock();
            let reserved_bytes = state.pool.reserved_bytes;
            state.pool.note_released(block);
            let released_bytes = reserved_bytes - state.pool.reserved_bytes;
            is_trim_due |= state.residency.note_released(released_bytes);
        }
        if is_trim_due {
            pages::trim_heap();
        }
    }

    /// Releases `wanted_bytes` of the memory that has been idle longest, if there is that much.
    pub(super) fn shed(&mut self, wanted_bytes: u64, arena: Arena) {
        let Allocator { heap, scheduler, .. } = self.allocator;
        let mut steps = heap.lock().pool.idle_steps().0;
        let mut shed_bytes = 0;
        while shed_bytes < wanted_bytes {
            let mut state = heap.lock();
            let oldest = state.pool.take_oldest_empty(&mut steps, wanted_bytes - shed_bytes);
            let Some((chunk, counted_bytes)) = oldest else { break };
            let Taken { block, bytes, .. } = state.pool.taken(chunk);
            let owner = state.pool.arena_of(block);
            drop(state);
            let mut session = scheduler.session();
            // A busy block frees nothing yet, and its own stream can go on using it.
            if owner != arena && session.is_busy(block, &bytes, None) {
                heap.lock().pool.release(chunk);
            } else {
                heap.lock().give_up(block);
                self.retire(session, vec![block], false);
                shed_bytes += counted_bytes;
            }
        }
        shed_bytes += self.release_idle_pages(wanted_bytes.saturating_sub(shed_bytes));
        if shed_bytes > 0 {
            heap.lock().pool.note_shed();
        }
    }

    /// Releases up to `wanted_bytes` of the free pages that no work uses, and returns how much.
    fn release_idle_pages(&mut self, wanted_bytes: u64) -> u64 {
        let heap = &self.allocator.heap;
        let mut steps = 0..heap.lock().pool.idle_steps().1;
        let mut released_bytes = 0;
        while released_bytes < wanted_bytes && steps.next().is_some() {
            let chunks = heap.lock().pool.take_idle_pages();
            for mut idle in chunks {
                if released_bytes < wanted_bytes && self.has_no_work(&idle) {
                    released_bytes += self.release_runs(&mut idle, wanted_bytes - released_bytes);
                }
                heap.lock().pool.return_idle_pages(&idle);
            }
        }
        released_bytes
    }

    /// A call that decoded an address here before it was freed has been queued by now (O1), and no other can.
    fn has_no_work(&mut self, idle: &IdlePages) -> bool {
        let mut session = self.allocator.scheduler.session();
        session.add_written(idle.block, idle.bytes.clone());
        // If the driver fails to answer, the work counts as unfinished.
        let Ok(obstacles) = session.obstacles() else { return false };
        let is_idle = obstacles.is_empty();
        self.busy.extend(obstacles);
        is_idle
    }

    /// Releases pages from the end of a chunk, since allocations take its start. Returns their size.
    fn release_runs(&self, idle: &mut IdlePages, wanted_bytes: u64) -> u64 {
        let page_bytes = self.allocator.heap.limits.page_bytes.unwrap_or(1);
        let mut released_bytes = 0;
        while released_bytes < wanted_bytes
            && let Some(run) = idle.runs.last_mut()
        {
            let len_bytes =
                (wanted_bytes - released_bytes).min(len_of(run)).next_multiple_of(page_bytes);
            // SAFETY: they are whole pages in a chunk that this thread has taken, and no work uses them.
            if unsafe { self.release_pages(idle.block, run.end - len_bytes..run.end) }.is_err() {
                break;
            }
            run.end -= len_bytes;
            released_bytes += len_bytes;
            idle.runs.pop_if(|run| run.is_empty());
        }
        released_bytes
    }

    /// Gives the memory of some pages back to the driver.
    ///
    /// # Safety
    ///
    /// `pages` are whole pages of `block`, which is in the pool, and nothing uses them.
    pub unsafe fn release_pages(&self, block: BufferId, pages: Range<u64>) -> Result<()> {
        let buffer = self.allocator.scheduler.session().share_buffer(block);
        // SAFETY: the caller's promises are passed on.
        unsafe { buffer.release_pages(pages.clone()) }?;
        self.allocator.heap.lock().pool.note_pages_released(block, pages);
        Ok(())
    }
}

impl Allocator {
    /// Releases adopted and unpooled blocks that have been freed, unless that would mean waiting.
    pub fn release_spent_blocks(&self) {
        if let Some(mut growth) = self.try_growth()
            && let Some(session) = self.scheduler.try_session()
            && (session.has_retired_blocks() || self.heap.lock().pool.has_spent_blocks())
            && growth.release_batch(session, Which::Spent)
        {
            growth.release_empty_blocks(Which::Spent);
        }
    }

    /// Waits for some of the work up to `cutoff` that keeps retired blocks. Returns whether there was any.
    pub(super) fn await_retired_block(&self, cutoff: Index) -> Result<bool> {
        let obstacle = self.scheduler.session().retirement_obstacle(cutoff)?;
        obstacle.map_or(Ok(false), |marker| self.scheduler.await_marker(&marker).map(|()| true))
    }

    pub fn await_markers(&self, markers: &[Marker]) -> Result<()> {
        markers.iter().try_for_each(|marker| self.scheduler.await_marker(marker))
    }

    /// Releases all idle memory, and returns the work that has kept free pages.
    fn release_all(&self) -> Vec<Marker> {
        let mut growth = self.growth();
        let mut state = self.heap.lock();
        state.cool_caches(&self.heap);
        state.release_slack();
        drop(state);
        growth.release_empty_blocks(Which::All);
        growth.busy
    }

    pub fn trim_idle(&self) {
        self.release_all();
        self.heap.lock_settled().shrink_tables(&self.heap.table);
        self.scheduler.tidy_all();
    }

    pub fn trim(&self) -> Result<()> {
        let busy = self.release_all();
        // Work that other threads submit from here on cannot keep this going.
        let cutoff = self.scheduler.now();
        self.await_markers(&busy)?;
        while self.await_retired_block(cutoff)? {}
        // The host's memory goes once its transfers have completed. A transfer that has failed has lost nothing.
        let fences =
            Vec::from_iter(self.scheduler.session().transfers().map(|it| it.1.fence.clone()));
        fences.iter().try_for_each(|fence| fence.wait())?;
        self.trim_idle();
        self.heap.check_invariants();
        Ok(())
    }
}
