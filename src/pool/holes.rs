//! The pages of real pointers that have no memory, because they are new or have been released. Shared blocks and the
//! blocks of reserved ranges count their pages in the same way.

use std::ops::Range;

use rangemap::RangeSet;

use super::blocks::Pool;
use crate::space::BufferId;

pub(super) struct Holes {
    page_bytes: u64,
    addresses: RangeSet<u64>,
}

impl Holes {
    pub fn new(page_bytes: u64) -> Self {
        Self { page_bytes, addresses: RangeSet::new() }
    }

    /// The pages that lie wholly in `addresses`. The range may be empty.
    pub fn pages_in(&self, addresses: Range<u64>) -> Range<u64> {
        let start = addresses.start.next_multiple_of(self.page_bytes);
        start..(addresses.end & !(self.page_bytes - 1)).max(start)
    }

    /// The pages that `addresses` touch.
    pub fn pages_under(&self, addresses: Range<u64>) -> Range<u64> {
        addresses.start & !(self.page_bytes - 1)..addresses.end.next_multiple_of(self.page_bytes)
    }

    /// The parts of `addresses` that have no memory.
    fn within(&self, addresses: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = addresses;
        self.addresses
            .overlapping(addresses)
            .map(move |hole| hole.start.max(start)..hole.end.min(end))
    }

    /// How much of `pages` has no memory.
    pub fn missing(&self, pages: &Range<u64>) -> u64 {
        self.within(pages.clone()).map(|hole| hole.end - hole.start).sum()
    }

    /// How far `addresses` can be used if at most `room_bytes` are committed.
    pub fn reach(&self, addresses: Range<u64>, mut room_bytes: u64) -> u64 {
        for hole in self.addresses.overlapping(&addresses) {
            let start = hole.start.max(addresses.start & !(self.page_bytes - 1));
            match room_bytes.checked_sub(hole.end - start) {
                Some(left_bytes) => room_bytes = left_bytes,
                None => {
                    return (start + (room_bytes & !(self.page_bytes - 1)))
                        .clamp(addresses.start, addresses.end);
                }
            }
        }
        addresses.end
    }

    pub fn add(&mut self, pages: Range<u64>) {
        if !pages.is_empty() {
            self.addresses.insert(pages);
        }
    }

    pub fn remove(&mut self, pages: Range<u64>) {
        if !pages.is_empty() {
            self.addresses.remove(pages);
        }
    }
}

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
        self.holes.addresses.gaps(addresses)
    }

    /// Keeps budget for the pages that the driver is about to commit, as [`Self::plan`] does for a block.
    pub fn plan_pages(&mut self, len_bytes: u64) -> bool {
        let fits = len_bytes <= self.limits.budget_bytes - self.reserved_bytes;
        self.planned_bytes = if fits { len_bytes } else { 0 };
        fits
    }

    /// Counts the holes among some whole `pages` of a block as having memory.
    pub fn note_pages_committed(&mut self, id: BufferId, pages: Range<u64>) {
        let len_bytes = self.holes.missing(&pages);
        self.blocks[id.0 as usize].counted_bytes += len_bytes;
        self.reserved_bytes += len_bytes;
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
