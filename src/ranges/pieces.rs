//! Says how some addresses of a reserved range lie in its storage, and divides transfers to suit that.

use std::ops::Range;

use crate::backend::SparseBuffer;
use crate::heap::{Heap, overlap};
use crate::space::{BufferId, Mapping};

/// A part of a transfer that one command can carry out.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub len_bytes: u64,
    /// Whether it has no storage, and so reads as zero.
    pub is_gap: bool,
}

impl Heap {
    /// The parts of `addresses` that have no storage.
    pub fn gaps(&self, range: &Mapping, addresses: &Range<u64>) -> Vec<Range<u64>> {
        self.lock().ranges.get(range).map_or(Vec::new(), |range| range.gaps(addresses))
    }

    /// The bases of the segments that have some of `addresses`.
    pub fn segments_in(&self, addresses: &Range<u64>) -> Vec<u64> {
        let ranges = &self.lock().ranges;
        ranges
            .segments_in(addresses)
            .into_iter()
            .map(|id| ranges.segments[id].mapping.base)
            .collect()
    }

    /// Where the resident ones among some `addresses` of an allocation are, as bytes of blocks.
    pub fn places(
        &self,
        allocation: &Mapping,
        addresses: &Range<u64>,
    ) -> Vec<(BufferId, Range<u64>)> {
        let ranges = &self.lock().ranges;
        let segments =
            ranges.segments_in(addresses).into_iter().map(|id| ranges.segments[id].mapping);
        let current = self.table.get(allocation.base, allocation.record);
        let whole = current.filter(|it| it.buffer != BufferId::RESERVED);
        let resident = segments.chain(whole).filter(|it| it.buffer != BufferId::SPILLED);
        let parts = resident.map(|it| it.part(&overlap(&it.addresses(), addresses)));
        parts.map(|it| (it.buffer, it.offset..it.offset + it.len_bytes)).collect()
    }

    /// The addresses of the region that holds `addr`, if any does.
    pub fn region_at(&self, addr: u64) -> Option<Range<u64>> {
        Some(self.lock().ranges.around(addr)?.regions.get_key_value(&addr)?.0.clone())
    }

    /// Divides `addresses` where their storage changes. With `is_written`, a gap is divided into the segments that it
    /// is to get.
    pub fn pieces(&self, range: &Mapping, addresses: &Range<u64>, is_written: bool) -> Vec<Piece> {
        let (state, mut pieces, mut at) = (self.lock(), Vec::new(), addresses.start);
        let is_whole = |buffer: &dyn SparseBuffer| is_written || buffer.is_readable();
        let range =
            state.ranges.get(range).filter(|it| !it.buffer.as_deref().is_some_and(is_whole));
        while at < addresses.end {
            let rest = at..addresses.end;
            let stored = match range {
                None => Some(&rest),
                Some(range) if range.buffer.is_some() => range.pages.overlapping(&rest).next(),
                Some(range) => range.segments.overlapping(&rest).next().map(|it| it.0),
            };
            let stored = stored.map_or(rest.end..rest.end, |stored| overlap(stored, &rest));
            let end = match range {
                _ if stored.start == at => stored.end,
                Some(range) if is_written => {
                    let (limits, end) = (&self.limits, stored.start.min(range.boundary_after(at)));
                    let whole_bytes = match limits.spills {
                        true if range.regions.contains_key(&at) => limits.budget_bytes / 2,
                        true => limits.segment_bytes(),
                        false => u64::MAX,
                    };
                    let next =
                        (at + 1 - range.mapping.base).next_multiple_of(limits.segment_bytes());
                    let fits =
                        end - at + limits.padding(at) <= whole_bytes.min(limits.largest_bytes());
                    if fits { end } else { end.min(range.mapping.base + next) }
                }
                _ => stored.start,
            };
            pieces.push(Piece { len_bytes: end - at, is_gap: stored.start != at });
            at = end;
        }
        pieces
    }
}
