//! Commits and releases the pages of a range of real pointers. Both take the growth lock, so the range's block stays
//! meanwhile, even if the range is freed.

use std::ops::Range;

use rangemap::RangeSet;

use super::reserve::describe_bytes;
use super::zeroing::zero_uses;
use crate::alloc::{Allocator, Growth, out_of_memory};
use crate::error::{ErrorKind, Result};
use crate::heap::{Counts, Heap, PageTraits, State, len_of, overlap};
use crate::schedule::{Timeline, Use};
use crate::space::Mapping;

impl State {
    /// Brings a range's live bytes up to date, after some `pages` that held `old_bytes` of it were committed or
    /// released. Its last page may lie partly outside it.
    fn recount_pages(&mut self, heap: &Heap, range: &Mapping, pages: &Range<u64>, old_bytes: u64) {
        if self.ranges.get(range).is_none() {
            return;
        }
        let old_total = self.records[range.record].len_bytes;
        let total = old_total - old_bytes + self.committed_bytes(range, pages);
        self.set_len(heap, range.record, total);
        self.observers.resized(Some((range.base, old_total)), Some((range.base, total)));
    }

    fn committed_bytes(&self, range: &Mapping, pages: &Range<u64>) -> u64 {
        self.pool.committed_in(pages).map(|run| len_of(&overlap(&run, &range.addresses()))).sum()
    }
}

/// `None` once the range has been freed.
fn page_traits(heap: &Heap, range: &Mapping) -> Option<PageTraits> {
    heap.lock().ranges.get(range)?.page_traits
}

/// Gives memory to the pages under some `runs` of real addresses, which are in order, or else to none.
pub(super) fn commit_pages(
    allocator: &Allocator,
    range: &Mapping,
    runs: &[Range<u64>],
) -> Result<()> {
    let mut committed = try_to_commit(&allocator.growth(), range, runs);
    if committed.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
        allocator.waiting(|| allocator.trim())?;
        committed = try_to_commit(&allocator.growth(), range, runs);
    }
    allocator.heap.flush_outputs();
    committed
}

fn try_to_commit(growth: &Growth<'_>, range: &Mapping, runs: &[Range<u64>]) -> Result<()> {
    let Allocator { heap, scheduler, .. } = growth.allocator;
    let Some(PageTraits { page_bytes, .. }) = page_traits(heap, range) else { return Ok(()) };
    let pages_of = |run: &Range<u64>| {
        run.start / page_bytes * page_bytes..run.end.next_multiple_of(page_bytes)
    };
    let pages = RangeSet::from_iter(runs.iter().map(pages_of));
    let mut state = heap.lock();
    let holes = Vec::from_iter(pages.iter().flat_map(|pages| state.pool.holes_in(pages)));
    let new_bytes: u64 = holes.iter().map(len_of).sum();
    let fits = state.pool.plan_pages(new_bytes);
    drop(state);
    let shortage = |refusal| {
        let need = describe_bytes(heap, range, &(runs[0].start..runs[runs.len() - 1].end));
        let Counts { reserved_bytes, budget_bytes, .. } = heap.counts();
        let short_bytes = (reserved_bytes + new_bytes).saturating_sub(budget_bytes);
        out_of_memory(
            heap,
            &format!("{need}, need {new_bytes} bytes of pages"),
            short_bytes,
            refusal,
        )
    };
    if !fits {
        return Err(shortage(None));
    }
    let buffer = scheduler.session().share_buffer(range.buffer);
    for (done, hole) in holes.iter().enumerate() {
        // SAFETY: they are whole pages of the buffer that have no memory, and only the growth lock changes that.
        if let Err(error) = unsafe { buffer.commit_pages(hole.clone()) } {
            // SAFETY: no call has been told of them.
            holes[..done].iter().for_each(|hole| _ = unsafe { buffer.release_pages(hole.clone()) });
            heap.lock().pool.planned_bytes = 0;
            return Err(if error.kind() == ErrorKind::OutOfMemory {
                shortage(Some(error))
            } else {
                error
            });
        }
    }
    let mut state = heap.lock();
    state.pool.planned_bytes = 0;
    for hole in &holes {
        state.pool.note_pages_committed(range.buffer, hole.clone());
        state.recount_pages(heap, range, hole, 0);
    }
    state.pool.note_peak();
    Ok(())
}

/// Waits for the work on some real addresses, and releases their whole pages. The parts that keep their memory are zeroed.
pub(super) fn discard_pages(
    allocator: &Allocator,
    timeline: &Timeline,
    range: &Mapping,
    addresses: &Range<u64>,
) -> Result<()> {
    let Allocator { heap, scheduler, .. } = allocator;
    let bytes = addresses.start - range.base..addresses.end - range.base;
    let (growth, PageTraits { page_bytes, is_readable }, mut session) = loop {
        let growth = allocator.growth();
        let Some(traits) = page_traits(heap, range) else { return Ok(()) };
        let mut session = scheduler.session();
        session.add_written(range.buffer, bytes.clone());
        if !session.is_admitted(false) {
            drop(growth);
            session.await_admission();
            continue;
        }
        let obstacles = session.obstacles()?;
        if obstacles.is_empty() {
            break (growth, traits, session);
        }
        drop((session, growth));
        allocator.waiting(|| allocator.await_markers(&obstacles))?;
    };
    let end = if addresses.end == range.addresses().end {
        addresses.end.next_multiple_of(page_bytes)
    } else {
        addresses.end / page_bytes * page_bytes
    };
    let mut pages = RangeSet::from_iter(
        Some(addresses.start.next_multiple_of(page_bytes)..end).filter(|it| !it.is_empty()),
    );
    for pinned in session.pinned_bytes() {
        let [start, end] = [pinned.start, pinned.end].map(|it| range.base + it);
        pages.remove(start / page_bytes * page_bytes..end.next_multiple_of(page_bytes));
    }
    session.clear();
    for kept in pages.gaps(addresses) {
        // The host may have written a readable page that no call has used.
        let stored =
            if is_readable { vec![kept] } else { heap.lock().pool.committed_in(&kept).collect() };
        stored.iter().for_each(|stored| session.add_use(Use::of_written_part(*range, stored)));
    }
    session.add_written(range.buffer, bytes);
    zero_uses(&mut session, timeline, range, addresses)?;
    let mut state = heap.lock();
    state.ranges.changing = addresses.clone();
    state.pool.note_peak();
    drop((state, session));
    let released = pages.iter().try_for_each(|pages| {
        let old_bytes = heap.lock().committed_bytes(range, pages);
        // SAFETY: they are whole pages of the block. Their work has ended, and a call that uses them now waits for the growth
        // lock.
        unsafe { growth.release_pages(range.buffer, pages.clone()) }?;
        if old_bytes > 0 {
            heap.lock().recount_pages(heap, range, pages, old_bytes);
        }
        Ok(())
    });
    heap.lock().ranges.changing = 0..0;
    released
}
