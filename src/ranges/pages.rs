//! Reserved ranges of real pointers: creates their buffers, and commits and releases their pages.

use std::ops::Range;

use rangemap::RangeSet;

use crate::alloc::{Growth, Pager, Which, out_of_memory};
use crate::backend::{Buffer, RawHandle, SparseBuffer};
use crate::error::{ErrorKind, Result};
use crate::heap::{Grant, Holder, len_of};
use crate::schedule::Session;
use crate::space::Mapping;
use crate::sync::Arc;

/// The block's share of a sparse buffer, which outlasts the range's.
struct Shared(Arc<dyn SparseBuffer>);

impl Buffer for Shared {
    fn handle(&self) -> RawHandle {
        self.0.handle()
    }
}

impl Pager {
    pub(crate) fn reserve_sparse(&self, len_bytes: u64, holder: Holder) -> Result<Grant> {
        let mut growth = self.growth();
        // Ranges that were freed may still have all the addresses.
        growth.release_empty_blocks(Which::Spent);
        let headroom = growth.reserve_tables()?;
        let with_gap = len_bytes.max(1).next_multiple_of(self.heap.limits().alignment)
            + self.heap.limits().alignment;
        let buffer: Arc<dyn SparseBuffer> = self.backend.create_sparse_buffer(with_gap)?.into();
        drop(headroom);
        let block =
            self.scheduler.session().add_block(Box::new(Shared(buffer.clone())), len_bytes.max(1));
        self.heap.reserve(len_bytes, holder, Some((block, buffer)))
    }

    /// Gives memory to the pages under some `runs` of real addresses, which are in order, or else to none.
    pub(crate) fn commit_pages(&self, range: &Mapping, runs: &[Range<u64>]) -> Result<()> {
        let mut committed = self.growth().commit_pages(range, runs);
        if committed.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            self.waiting(|| self.trim())?;
            committed = self.growth().commit_pages(range, runs);
        }
        self.heap.flush_log();
        committed
    }

    /// Waits for the work on some real addresses, and takes the memory of their whole pages. `zero` gets the parts
    /// that keep theirs, in the session in which the others lose it.
    pub fn release_pages(
        &self,
        range: &Mapping,
        addresses: &Range<u64>,
        zero: impl FnOnce(&mut Session<'_>, Vec<Range<u64>>) -> Result<()>,
    ) -> Result<()> {
        let bytes = addresses.start - range.base..addresses.end - range.base;
        let (growth, buffer, mut session) = loop {
            let growth = self.growth();
            let Some(buffer) = self.heap.sparse_buffer(range) else { return Ok(()) };
            let mut session = self.scheduler.session();
            session.add_written(range.buffer, bytes.clone());
            if !session.is_admitted(false) {
                drop((buffer, growth));
                session.await_admission();
                continue;
            }
            let obstacles = session.obstacles()?;
            if obstacles.is_empty() {
                break (growth, buffer, session);
            }
            drop((session, buffer, growth));
            self.waiting(|| self.await_markers(&obstacles))?;
        };
        let page_bytes = buffer.page_bytes();
        let end = match addresses.end == range.addresses().end {
            true => addresses.end.next_multiple_of(page_bytes),
            false => addresses.end / page_bytes * page_bytes,
        };
        let mut pages = RangeSet::from_iter(
            Some(addresses.start.next_multiple_of(page_bytes)..end).filter(|it| !it.is_empty()),
        );
        for pinned in session.pinned_bytes() {
            let [start, end] = [pinned.start, pinned.end].map(|it| range.base + it);
            pages.remove(start / page_bytes * page_bytes..end.next_multiple_of(page_bytes));
        }
        // The host may have written a page that no call has named.
        let stored =
            |kept| if buffer.is_readable() { vec![kept] } else { self.heap.pages_in(range, &kept) };
        zero(&mut session, pages.gaps(addresses).flat_map(stored).collect())?;
        let taken_bytes = self.heap.take_pages(range, addresses, &pages);
        drop(session);
        for pages in pages {
            // SAFETY: they are whole pages of the buffer. Their work has ended, and a call that names them now waits for
            // the growth lock.
            unsafe { buffer.release(pages) };
        }
        self.heap.note_pages_released(range, taken_bytes);
        drop((buffer, growth));
        Ok(())
    }
}

impl Growth<'_> {
    /// The block cannot be released meanwhile, even if its range is freed.
    fn commit_pages(&mut self, range: &Mapping, runs: &[Range<u64>]) -> Result<()> {
        let heap = &self.pager.heap;
        let Some(buffer) = heap.sparse_buffer(range) else { return Ok(()) };
        let page_bytes = buffer.page_bytes();
        let pages_of = |run: &Range<u64>| {
            run.start / page_bytes * page_bytes..run.end.next_multiple_of(page_bytes)
        };
        let pages = RangeSet::from_iter(runs.iter().map(pages_of));
        let gaps = Vec::from_iter(pages.iter().flat_map(|pages| heap.gaps(range, pages)));
        let new_bytes: u64 = gaps.iter().map(len_of).sum();
        let short = |refusal| {
            let (counts, need) =
                (heap.counts(), heap.describe(range, &(runs[0].start..runs[runs.len() - 1].end)));
            let short_bytes =
                (counts.reserved_bytes + new_bytes).saturating_sub(counts.budget_bytes);
            out_of_memory(
                heap,
                &format!("{need}, need {new_bytes} bytes of pages"),
                short_bytes,
                refusal,
            )
        };
        if !heap.plan_pages(new_bytes) {
            return Err(short(None));
        }
        for (done, gap) in gaps.iter().enumerate() {
            // SAFETY: they are whole pages of the buffer that have no memory, and only the growth lock changes that.
            if let Err(error) = unsafe { buffer.commit(gap.clone()) } {
                // SAFETY: no call has been told of them.
                gaps[..done].iter().for_each(|gap| unsafe { buffer.release(gap.clone()) });
                heap.cancel_plan();
                return Err(if error.kind() == ErrorKind::OutOfMemory {
                    short(Some(error))
                } else {
                    error
                });
            }
        }
        gaps.iter().for_each(|gap| heap.note_committed(range, gap));
        heap.note_peak();
        Ok(())
    }
}
