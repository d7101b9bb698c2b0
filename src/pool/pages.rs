//! Counts the pages of real pointers against the budget, alike in shared blocks and in those of reserved ranges.

use std::ops::Range;

use super::blocks::Pool;
use crate::space::BufferId;

impl Pool {
    /// The parts of some real addresses that have no memory.
    pub fn holes_in(&self, addresses: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.holes.within(addresses.clone())
    }

    /// The parts of some real addresses that have memory.
    pub fn committed_in<'a>(
        &'a self,
        addresses: &'a Range<u64>,
    ) -> impl Iterator<Item = Range<u64>> {
        self.holes.between(addresses)
    }

    /// Keeps budget for the pages that the driver is about to commit, as [`Self::plan`] does for a block.
    pub fn plan_pages(&mut self, len_bytes: u64) -> bool {
        let fits = len_bytes <= self.limits.budget_bytes() - self.reserved_bytes;
        self.planned_bytes = if fits { len_bytes } else { 0 };
        fits
    }

    /// Counts the holes among some whole `pages` of a block as having memory.
    pub fn note_pages_committed(&mut self, id: BufferId, pages: Range<u64>) {
        let len_bytes = self.holes.missing(&pages);
        self.blocks[id.0 as usize].counted_bytes += len_bytes;
        self.reserved_bytes += len_bytes;
        // Below the highest peak, pages are committed with no call of `note_peak`.
        self.recent_peak_bytes =
            self.recent_peak_bytes.max(self.reserved_bytes.min(self.peak_reserved_bytes));
        self.holes.remove(pages);
    }

    /// Counts some whole `pages` of a block as holes.
    pub fn note_pages_released(&mut self, id: BufferId, pages: Range<u64>) {
        let len_bytes = pages.end - pages.start - self.holes.missing(&pages);
        self.blocks[id.0 as usize].counted_bytes -= len_bytes;
        self.reserved_bytes -= len_bytes;
        self.holes.add(pages);
    }
}
