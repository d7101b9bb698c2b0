//! Counts the pages of a range of real pointers. The caller has the growth lock, and calls the driver.

use std::ops::Range;

use rangemap::RangeSet;

use crate::backend::SparseBuffer;
use crate::heap::{Heap, State, len_of, overlap};
use crate::space::Mapping;
use crate::sync::Arc;

impl State {
    /// Changes the live bytes of a range for pages that it gains or loses. Its last page may be partly outside it.
    fn count_pages(
        &mut self,
        heap: &Heap,
        range: &Mapping,
        pages: &Range<u64>,
        change: fn(u64, u64) -> u64,
    ) {
        let old_bytes = self.records[range.record].len_bytes;
        let len_bytes = change(old_bytes, len_of(&overlap(pages, &range.addresses())));
        self.set_len(heap, range.record, len_bytes);
        self.observers.resized(Some((range.base, old_bytes)), Some((range.base, len_bytes)));
    }
}

impl Heap {
    /// `None` with pseudo-pointers, or once the range has been freed.
    pub fn sparse_buffer(&self, range: &Mapping) -> Option<Arc<dyn SparseBuffer>> {
        self.lock().ranges.get(range)?.buffer.clone()
    }

    /// Keeps budget for new pages, if it has that much, until [`Self::cancel_plan`].
    pub fn plan_pages(&self, len_bytes: u64) -> bool {
        self.lock().pool.plan_pages(len_bytes)
    }

    pub fn note_committed(&self, range: &Mapping, pages: &Range<u64>) {
        let mut state = self.lock();
        state.pool.add_pages(range.buffer, len_of(pages));
        if state.ranges.get(range).is_some() {
            state.ranges.around_mut(range.base).pages.insert(pages.clone());
            state.count_pages(self, range, pages, u64::wrapping_add);
        }
    }

    /// The parts of `addresses` that have memory.
    pub fn pages_in(&self, range: &Mapping, addresses: &Range<u64>) -> Vec<Range<u64>> {
        let state = self.lock();
        let pages =
            state.ranges.get(range).into_iter().flat_map(|it| it.pages.overlapping(addresses));
        pages.map(|pages| overlap(pages, addresses)).collect()
    }

    /// Makes the `pages` among `addresses` count as having no memory, under the schedule lock. Returns the bytes of those
    /// that had some. Until [`Self::note_pages_released`] they are reserved, and calls on them wait.
    pub fn take_pages(
        &self,
        range: &Mapping,
        addresses: &Range<u64>,
        pages: &RangeSet<u64>,
    ) -> u64 {
        let taken = Vec::from_iter(pages.iter().flat_map(|pages| self.pages_in(range, pages)));
        let mut state = self.lock();
        if state.ranges.get(range).is_none() {
            return 0;
        }
        state.ranges.changing = addresses.clone();
        for pages in &taken {
            state.ranges.around_mut(range.base).pages.remove(pages.clone());
            state.count_pages(self, range, pages, u64::wrapping_sub);
        }
        taken.iter().map(len_of).sum()
    }

    pub fn note_pages_released(&self, range: &Mapping, len_bytes: u64) {
        let mut state = self.lock();
        state.ranges.changing = 0..0;
        state.pool.remove_pages(range.buffer, len_bytes);
    }
}
