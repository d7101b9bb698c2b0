//! Says how some addresses of a reserved range lie in its storage, and divides transfers to suit that.

use std::ops::Range;

use crate::heap::{Heap, PageTraits, Reserved, overlap};
use crate::pool::Limits;
use crate::space::{BufferId, Mapping};

/// A run of addresses with one storage, or with none, which one command can therefore transfer.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub len_bytes: u64,
    /// Whether it has no storage, and so reads as zero.
    pub is_gap: bool,
}

/// The parts of `addresses` that have no storage.
pub(crate) fn gaps_in(heap: &Heap, range: &Mapping, addresses: &Range<u64>) -> Vec<Range<u64>> {
    let state = heap.lock();
    state.ranges.get(range).map_or(Vec::new(), |range| range.gaps(&state.pool, addresses))
}

/// Whether some addresses of a range lie in one segment that stays on the device, so that one command surely reaches them.
#[inline]
pub(crate) fn is_settled_piece(heap: &Heap, addresses: &Range<u64>) -> bool {
    if heap.limits.spills {
        return false;
    }
    let state = heap.lock();
    let segment =
        state.ranges.segment_at(addresses.start).map(|id| state.ranges.segments[id].mapping);
    state.residency.mapped_bytes == 0
        && segment
            .is_some_and(|it| it.buffer != BufferId::SPILLED && addresses.end <= it.addresses().end)
}

/// The places of the resident ones among some `addresses` of an allocation, as bytes of blocks.
pub(crate) fn places_of(
    heap: &Heap,
    allocation: &Mapping,
    addresses: &Range<u64>,
) -> Vec<(BufferId, Range<u64>)> {
    let ranges = &heap.lock().ranges;
    let segments = ranges.segments_in(addresses).into_iter().map(|id| ranges.segments[id].mapping);
    let current = heap.table.get(allocation.base, allocation.record);
    let whole = current.filter(|it| it.buffer != BufferId::RESERVED);
    let resident = segments.chain(whole).filter(|it| it.buffer != BufferId::SPILLED);
    let parts = resident.map(|it| it.part(&overlap(&it.addresses(), addresses)));
    parts.map(|it| (it.buffer, it.offset..it.offset + it.len_bytes)).collect()
}

/// Divides `addresses` where their storage changes. With `is_written`, a gap is divided into the segments that it is to get.
pub(crate) fn pieces_of(
    heap: &Heap,
    range: &Mapping,
    addresses: &Range<u64>,
    is_written: bool,
) -> Vec<Piece> {
    let state = heap.lock();
    let is_whole = |traits: PageTraits| is_written || traits.is_readable;
    let range = state.ranges.get(range).filter(|it| !it.page_traits.is_some_and(is_whole));
    let (mut pieces, mut at) = (Vec::new(), addresses.start);
    while at < addresses.end {
        let rest = at..addresses.end;
        let stored =
            range.map_or(Some(rest.clone()), |range| range.first_storage(&state.pool, &rest));
        let stored = stored.unwrap_or(rest.end..rest.end);
        let is_mapped = || {
            let id = state.ranges.segment_at(at).filter(|_| state.residency.mapped_bytes > 0);
            id.is_some_and(|id| state.is_only_mapped(state.ranges.segments[id].mapping.record))
        };
        let end = match range {
            // A mapped file starts as one segment, which no buffer need hold.
            Some(range) if stored.start == at && is_mapped() => {
                new_segment_end(range, stored.clone(), &heap.limits)
            }
            _ if stored.start == at => stored.end,
            Some(range) if is_written => new_segment_end(range, at..stored.start, &heap.limits),
            _ => stored.start,
        };
        pieces.push(Piece { len_bytes: end - at, is_gap: stored.start != at });
        at = end;
    }
    pieces
}

/// The end of the first segment that a written `gap` is to get.
fn new_segment_end(range: &Reserved, gap: Range<u64>, limits: &Limits) -> u64 {
    let end = gap.end.min(range.boundary_after(gap.start));
    let whole_bytes = if !limits.spills {
        u64::MAX
    } else if range.regions.contains_key(&gap.start) {
        limits.budget_bytes() / 2
    } else {
        limits.segment_bytes()
    };
    if end - gap.start + limits.padding(gap.start) <= whole_bytes.min(limits.largest_bytes()) {
        return end;
    }
    let base = range.mapping.base;
    end.min(base + (gap.start + 1 - base).next_multiple_of(limits.segment_bytes()))
}

/// The places at which some addresses of a range are best divided, so that no bytes have to be merged.
#[derive(Default)]
pub(crate) struct Seams {
    /// The ends of segments.
    pub ends: Vec<u64>,
    /// The runs that other calls need in one buffer.
    pub whole: Vec<Range<u64>>,
}

pub(crate) fn seams_in(heap: &Heap, addresses: &Range<u64>) -> Seams {
    let state = heap.lock();
    let Some(range) = state.ranges.around(addresses.start) else { return Seams::default() };
    let whole =
        Vec::from_iter(range.needed_whole.overlapping(addresses).map(|(run, _)| run.clone()));
    let runs = range.segments.overlapping(addresses).map(|(run, _)| run).chain(&whole);
    let ends =
        runs.flat_map(|run| [run.start, run.end]).filter(|end| addresses.contains(end)).collect();
    Seams { ends, whole: whole.iter().map(|run| overlap(run, addresses)).collect() }
}
