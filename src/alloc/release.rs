//! Gives idle blocks and pages back to the driver.

use std::ops::Range;

use super::allocator::Pager;
use super::growth::{Growth, Which};
use crate::error::Result;
use crate::headroom::ENTRIES_PER_CHECK;
use crate::pool::{Arena, IdlePages};
use crate::schedule::{Index, Marker, Session};
use crate::space::BufferId;

impl Growth<'_> {
    /// Retires empty blocks, and releases the retired blocks whose work has ended.
    pub fn release_empty_blocks(&mut self, which: Which) {
        while self.release_batch(self.pager.scheduler.session(), which) {}
        if which == Which::All {
            self.busy.clear();
            self.release_pages(u64::MAX);
        }
    }

    /// Returns whether more may be left. Batches keep the lists short on a host that has no memory.
    fn release_batch(&self, mut session: Session<'_>, which: Which) -> bool {
        if which == Which::All {
            session.end_quarantine();
        }
        let empty = self.pager.heap.take_empty_blocks(which == Which::All);
        let is_whole_batch = empty.len() >= ENTRIES_PER_CHECK;
        self.retire(session, empty, which == Which::All);
        is_whole_batch
    }

    fn retire(&self, mut session: Session<'_>, blocks: Vec<BufferId>, thorough: bool) {
        let idle = session.retire(blocks, thorough);
        drop(session);
        for (block, buffer) in idle {
            drop(buffer);
            self.pager.heap.note_released(block);
        }
    }

    /// Releases `wanted_bytes` of the memory that has been idle longest, if there is that much.
    pub fn shed(&mut self, wanted_bytes: u64, arena: Arena) {
        let Pager { heap, scheduler, .. } = self.pager;
        let (mut steps, mut shed_bytes) = (heap.idle_steps().0, 0);
        while shed_bytes < wanted_bytes
            && let Some((taken, counted_bytes, owner)) =
                heap.take_oldest_empty(&mut steps, wanted_bytes - shed_bytes)
        {
            let mut session = scheduler.session();
            // A busy block frees nothing yet, and its own stream can go on using it.
            if owner != arena && session.is_busy(taken.block, &taken.bytes, None) {
                heap.release_chunk(taken.chunk);
            } else {
                heap.give_up(taken.block);
                self.retire(session, vec![taken.block], false);
                shed_bytes += counted_bytes;
            }
        }
        shed_bytes += self.release_pages(wanted_bytes.saturating_sub(shed_bytes));
        if shed_bytes > 0 {
            heap.note_shed();
        }
    }

    /// Releases up to `wanted_bytes` of the free pages that no work uses, and returns how much.
    fn release_pages(&mut self, wanted_bytes: u64) -> u64 {
        let (heap, mut released_bytes) = (&self.pager.heap, 0);
        for _ in 0..heap.idle_steps().1 {
            if released_bytes >= wanted_bytes {
                break;
            }
            for mut idle in heap.take_idle_pages() {
                let is_wanted = released_bytes < wanted_bytes && self.has_no_work(&idle);
                let released = match is_wanted {
                    true => self.release_runs(&mut idle.runs, wanted_bytes - released_bytes),
                    false => Vec::new(),
                };
                released_bytes += released.iter().map(|pages| pages.end - pages.start).sum::<u64>();
                heap.return_idle_pages(&idle, released);
            }
        }
        released_bytes
    }

    /// A call that decoded an address here before it was freed has been queued by now (O1), and no other can.
    fn has_no_work(&mut self, idle: &IdlePages) -> bool {
        let mut session = self.pager.scheduler.session();
        session.add_written(idle.block, idle.bytes.clone());
        // If the driver fails to answer, the work counts as unfinished.
        let Ok(obstacles) = session.obstacles() else { return false };
        let is_idle = obstacles.is_empty();
        self.busy.extend(obstacles);
        is_idle
    }

    /// Takes pages from the end of `runs`, since allocations take the start of a chunk.
    fn release_runs(&self, runs: &mut Vec<Range<u64>>, mut wanted_bytes: u64) -> Vec<Range<u64>> {
        let (page_bytes, mut released) =
            (self.pager.heap.limits().page_bytes.unwrap_or(1), Vec::new());
        while wanted_bytes > 0
            && let Some(run) = runs.last_mut()
        {
            let len_bytes = wanted_bytes.min(run.end - run.start).next_multiple_of(page_bytes);
            let pages = run.end - len_bytes..run.end;
            // SAFETY: they are whole pages in a chunk that this thread has taken, and no work uses them.
            if unsafe { self.pager.backend.release_pages(pages.clone()) }.is_err() {
                break;
            }
            (run.end, wanted_bytes) = (pages.start, wanted_bytes.saturating_sub(len_bytes));
            runs.pop_if(|run| run.is_empty());
            released.push(pages);
        }
        released
    }
}

impl Pager {
    /// Releases adopted and unpooled blocks that have been freed, unless that would mean waiting.
    pub fn release_spent_blocks(&self) {
        if let Some(mut growth) = self.try_growth()
            && let Some(session) = self.scheduler.try_session()
            && (session.has_retired_blocks() || self.heap.has_spent_blocks())
            && growth.release_batch(session, Which::Spent)
        {
            growth.release_empty_blocks(Which::Spent);
        }
    }

    /// Waits for some of the work up to `cutoff` that keeps retired blocks. Returns whether there was any.
    pub(crate) fn await_retired_block(&self, cutoff: Index) -> Result<bool> {
        let obstacle = self.scheduler.session().retirement_obstacle(cutoff)?;
        obstacle.map_or(Ok(false), |marker| self.scheduler.await_marker(&marker).map(|()| true))
    }

    pub(crate) fn await_markers(&self, markers: &[Marker]) -> Result<()> {
        markers.iter().try_for_each(|marker| self.scheduler.await_marker(marker))
    }

    /// Returns the work that has kept free pages.
    fn release_all(&self) -> Vec<Marker> {
        let mut growth = self.growth();
        self.heap.cool_caches();
        self.heap.release_spares();
        growth.release_empty_blocks(Which::All);
        growth.busy
    }

    pub fn trim_idle(&self) {
        self.release_all();
        self.heap.shrink_tables();
        self.scheduler.tidy_all();
    }

    pub fn trim(&self) -> Result<()> {
        let busy = self.release_all();
        // Work that other threads submit from here on cannot keep this going.
        let cutoff = self.scheduler.now();
        self.await_markers(&busy)?;
        while self.await_retired_block(cutoff)? {}
        // The host's memory goes once its moves have landed. One that has failed has lost nothing.
        let completions =
            Vec::from_iter(self.scheduler.session().transfers().map(|it| it.1.fence.clone()));
        completions.iter().try_for_each(|fence| fence.wait())?;
        self.trim_idle();
        self.heap.check_invariants();
        Ok(())
    }
}
