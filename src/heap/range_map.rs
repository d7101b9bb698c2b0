//! Reserved ranges: allocations that have addresses, and get storage for the parts that calls use.
//!
//! With pseudo-pointers that storage is in segments. With real pointers it is the pages of one sparse buffer.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rangemap::{RangeMap, RangeSet};
use slab::Slab;

use crate::addr::VAddr;
use crate::error::AllocationName;
use crate::pool::Pool;
use crate::space::{BufferId, Mapping, Table};
use crate::sync::Arc;

pub(crate) type SegmentId = usize;

/// A run of a range's bytes that lies in one chunk. It has a record of its own, and is pinned, moved and spilled as an
/// allocation is. `ranges/segments.rs` has the rules.
#[derive(Clone)]
pub(crate) struct Segment {
    /// Its place, as the table has that of an allocation.
    pub mapping: Mapping,
    /// From this address on it reads as zero, whatever its chunk or its copy on the host holds.
    pub zero_from: u64,
    /// Whether it was cut off from another so that the two could be spilled separately.
    pub is_cut: bool,
    /// If a merge has undone such a cut: it is not cut again until the device has restored this many bytes in all.
    pub whole_until: u64,
}

/// A region holds its start, so that the map does not join neighbours of one label.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Region {
    pub start: u64,
    pub label: Option<Arc<str>>,
}

/// The facts of a [`Sparse`](crate::backend::Sparse) buffer.
#[derive(Clone, Copy)]
pub(crate) struct PageTraits {
    pub page_bytes: u64,
    pub is_readable: bool,
}

pub(crate) struct Reserved {
    pub mapping: Mapping,
    pub regions: RangeMap<u64, Region>,
    pub segments: RangeMap<u64, SegmentId>,
    /// The addresses that merges have joined, and the size of the merges that met an earlier one's bytes.
    pub merged: RangeSet<u64>,
    pub remerged_bytes: u64,
    /// The windows that users' calls have had merged, each with its start so that neighbours stay apart.
    pub needed_whole: RangeMap<u64, u64>,
    /// Only with real pointers, and then there are no segments. The pool knows which pages are committed.
    pub page_traits: Option<PageTraits>,
}

#[derive(Default)]
pub(crate) struct Ranges {
    /// By base.
    pub all: BTreeMap<u64, Reserved>,
    pub segments: Slab<Segment>,
    /// The segments that were given slack to grow into.
    pub growing: BTreeSet<SegmentId>,
    /// The addresses that the holder of the growth lock is merging, or whose pages it is releasing. Other calls on them wait.
    pub changing: Range<u64>,
    /// The start and the end of each run of a segment that is pinned, and how often it is.
    pub pins: BTreeMap<(u64, u64), u64>,
}

pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

pub(crate) fn overlaps(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

pub(crate) fn len_of(addresses: &Range<u64>) -> u64 {
    addresses.end - addresses.start
}

impl Segment {
    /// A segment that reads as zero.
    pub fn zeroed(mapping: Mapping) -> Self {
        let zero_from = mapping.base;
        Self { mapping, zero_from, is_cut: false, whole_until: 0 }
    }
}

impl Reserved {
    pub fn new(mapping: Mapping, page_traits: Option<PageTraits>) -> Self {
        let (regions, segments, merged, needed_whole) = Default::default();
        Self { mapping, regions, segments, merged, remerged_bytes: 0, needed_whole, page_traits }
    }

    /// The addresses that can have storage. An empty range has a byte, for a kernel to point at.
    pub fn extent(&self) -> Range<u64> {
        self.mapping.base..self.mapping.base + self.mapping.len_bytes.max(1)
    }

    /// The parts of `addresses` that have no storage.
    pub fn gaps(&self, pool: &Pool, addresses: &Range<u64>) -> Vec<Range<u64>> {
        match self.page_traits {
            Some(_) => pool.holes_in(addresses).collect(),
            None => self.segments.gaps(addresses).collect(),
        }
    }

    /// The first segment or run of committed pages that has some of `addresses`, cut down to those.
    pub fn first_storage(&self, pool: &Pool, addresses: &Range<u64>) -> Option<Range<u64>> {
        match self.page_traits {
            Some(_) => pool.committed_in(addresses).next(),
            None => self.segments.overlapping(addresses).next().map(|it| overlap(it.0, addresses)),
        }
    }

    /// The region that holds `addr`, as errors name it.
    pub fn region_at(&self, addr: u64) -> Option<AllocationName> {
        let (addresses, region) = self.regions.get_key_value(&addr)?;
        let (base, label) = (VAddr::new(addresses.start), region.label.clone());
        Some(AllocationName { base, len_bytes: len_of(addresses), label })
    }

    /// The first address after `addr` at which a region or the range starts or ends.
    pub fn boundary_after(&self, addr: u64) -> u64 {
        let rest = addr..self.mapping.addresses().end.max(addr + 1);
        match self.regions.overlapping(&rest).next() {
            Some((region, _)) if region.start > addr => region.start,
            Some((region, _)) => region.end,
            None => rest.end,
        }
    }
}

impl Ranges {
    /// `None` once the range of this mapping has been freed.
    #[inline]
    pub fn get(&self, range: &Mapping) -> Option<&Reserved> {
        self.all.get(&range.base).filter(|it| it.mapping.generation == range.generation)
    }

    /// The range that holds `addr`, if any does.
    pub fn around(&self, addr: u64) -> Option<&Reserved> {
        self.all.range(..=addr).next_back().map(|it| it.1).filter(|it| it.mapping.covers(addr, 0))
    }

    /// `addr` must lie in a live range.
    pub fn around_mut(&mut self, addr: u64) -> &mut Reserved {
        self.all.range_mut(..=addr).next_back().expect("the range is live").1
    }

    /// The segment that holds `addr`, or else ends at it.
    #[inline]
    pub fn segment_at(&self, addr: u64) -> Option<SegmentId> {
        let segments = &self.around(addr)?.segments;
        segments.get(&addr).or_else(|| segments.get(&(addr - 1))).copied()
    }

    /// The segments that have some of `addresses`, in order.
    pub fn segments_in(&self, addresses: &Range<u64>) -> Vec<SegmentId> {
        let range = self.around(addresses.start).into_iter();
        range.flat_map(|it| it.segments.overlapping(addresses).map(|(_, &id)| id)).collect()
    }

    /// The bases of the same segments.
    pub fn bases_in(&self, addresses: &Range<u64>) -> Vec<u64> {
        self.segments_in(addresses).into_iter().map(|id| self.segments[id].mapping.base).collect()
    }

    /// The storage of the byte at `addr`: its allocation, or in a reserved range its segment.
    #[inline]
    pub fn storage_at(&self, table: &Table, addr: u64) -> Option<Mapping> {
        match table.lookup(addr)? {
            Mapping { buffer: BufferId::RESERVED, .. } => {
                self.segment_at(addr).map(|id| self.segments[id].mapping)
            }
            mapping => Some(mapping),
        }
    }

    /// The live allocation or segment that starts at `base`.
    #[inline]
    pub fn storage_of(&self, table: &Table, base: u64) -> Option<Mapping> {
        self.storage_at(table, base).filter(|mapping| mapping.base == base)
    }
}
