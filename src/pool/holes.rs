//! The pages of real pointers that have no memory, because they are new or have been released.

use std::ops::Range;

use rangemap::RangeSet;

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
    pub fn within(&self, addresses: Range<u64>) -> impl Iterator<Item = Range<u64>> {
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

    /// The parts of `addresses` that have memory.
    pub fn between<'a>(&'a self, addresses: &'a Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.addresses.gaps(addresses)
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
