//! Describes the heap as plain data, for the paging policy, reports and errors.

use std::collections::BTreeMap;
use std::ops::Range;

use super::labels::Share;
use super::location::Traffic;
use super::range_map::{Reserved, overlap};
use super::record::Record;
use super::state::{Heap, State};
use crate::addr::VAddr;
use crate::error::Result;
use crate::headroom::check_room;
use crate::space::{BufferId, Mapping, Origin};
use crate::sync::Arc;

/// The heap's counts at one moment. `Stats` explains them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub live_allocations: u64,
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    pub reserved_bytes: u64,
    pub peak_reserved_bytes: u64,
    pub budget_bytes: u64,
    pub adopted_bytes: u64,
    pub pinned_bytes: u64,
    pub blocks_added: u64,
    pub blocks_released: u64,
    pub traffic: Traffic,
    pub prefetch_hits: u64,
    pub absent_bytes: u64,
    pub host_bytes: u64,
    pub host_budget_bytes: u64,
}

impl Counts {
    pub fn resident_bytes(&self) -> u64 {
        self.live_bytes - self.absent_bytes
    }

    /// How far the budget would be passed with `padded_bytes` more, however well all were packed.
    pub fn shortage(&self, padded_bytes: u64) -> u64 {
        self.resident_bytes().saturating_add(padded_bytes).saturating_sub(self.budget_bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occupancy {
    Free,
    Movable,
    /// Pinned, or on its way somewhere.
    Fixed,
}

/// The size of a chunk, and what is in it. A block is a list of these.
pub(crate) type Extent = (u64, Occupancy);

/// A label, or none, and what it holds.
pub(crate) type LabelShare = (Option<Arc<str>>, Share);

pub(crate) struct LiveAllocation {
    pub mapping: Mapping,
    pub label: Option<Arc<str>>,
    pub is_pinned: bool,
    pub is_adopted: bool,
    /// Only a reserved range has these.
    pub storage: Vec<Mapping>,
    pub regions: Vec<(Range<u64>, Option<Arc<str>>)>,
}

/// The pool's live allocations that share a label, or have none.
#[derive(Default)]
pub(crate) struct LabelTotal {
    pub label: Option<Arc<str>>,
    pub allocations: u64,
    pub live_bytes: u64,
    pub absent_bytes: u64,
    pub largest_bytes: u64,
}

/// All of the heap at one moment.
#[derive(Default)]
pub(crate) struct Inventory {
    pub counts: Counts,
    pub largest_gap_bytes: u64,
    pub labels: Vec<LabelTotal>,
    /// Each with its size, and what it takes of the budget.
    pub blocks: Vec<(BufferId, u64, u64)>,
    pub allocations: Vec<LiveAllocation>,
}

impl State {
    fn counts(&mut self) -> Counts {
        let peak_reserved_bytes = self.pool.note_peak();
        let Self { pool, residency, .. } = self;
        Counts {
            live_allocations: self.live_allocations,
            live_bytes: self.live_bytes,
            peak_live_bytes: self.peak_live_bytes,
            reserved_bytes: pool.reserved_bytes,
            peak_reserved_bytes,
            budget_bytes: pool.limits.budget_bytes,
            adopted_bytes: self.adopted_bytes,
            pinned_bytes: self.pinned_bytes,
            blocks_added: pool.blocks_added,
            blocks_released: pool.blocks_released,
            traffic: residency.traffic,
            prefetch_hits: residency.forecast.as_ref().map_or(0, |it| it.prefetch_hits),
            absent_bytes: residency.absent_bytes,
            host_bytes: residency.host_bytes,
            host_budget_bytes: residency.host_budget_bytes,
        }
    }

    fn label_of(&self, mapping: &Mapping, record: &Record) -> Option<Arc<str>> {
        record.labelled.then(|| self.observers.labels.of_live(mapping.record)).flatten()
    }

    /// The segments or the runs of pages that have some of `addresses`, cut down to those.
    fn storage_in(&self, range: &Reserved, addresses: &Range<u64>) -> Vec<Mapping> {
        let segments =
            range.segments.overlapping(addresses).map(|(_, &id)| self.ranges.segments[id].mapping);
        let pages = range.pages.overlapping(addresses).map(|pages| range.mapping.part(pages));
        segments.chain(pages).map(|it| it.part(&overlap(&it.addresses(), addresses))).collect()
    }

    /// One for each labelled region, and one for the rest of each range.
    fn range_totals(&self) -> Vec<LabelTotal> {
        let mut totals = Vec::new();
        for range in self.ranges.all.values() {
            let total = |label, addresses: &Range<u64>| {
                let storage = self.storage_in(range, addresses);
                let spilled = storage.iter().filter(|it| it.buffer == BufferId::SPILLED);
                let live_bytes = storage.iter().map(|it| it.len_bytes).sum();
                let absent_bytes = spilled.map(|it| it.len_bytes).sum();
                LabelTotal {
                    label,
                    allocations: 1,
                    live_bytes,
                    absent_bytes,
                    largest_bytes: live_bytes,
                }
            };
            let mut rest =
                total(self.observers.labels.of_live(range.mapping.record), &range.extent());
            for (addresses, region) in range.regions.iter().filter(|it| it.1.label.is_some()) {
                let region = total(region.label.clone(), addresses);
                rest.live_bytes -= region.live_bytes;
                rest.absent_bytes -= region.absent_bytes;
                totals.push(region);
            }
            totals.push(LabelTotal { largest_bytes: rest.live_bytes, ..rest });
        }
        totals
    }
}

impl Heap {
    pub fn counts(&self) -> Counts {
        self.lock_settled().counts()
    }

    /// The pool's own blocks, with their sizes. It fails if the host has no memory to plan a move among them.
    pub fn blocks(&self) -> Result<Vec<(BufferId, u64)>> {
        // A plan keeps three lists of blocks, and each may have doubled.
        const PLAN_BYTES_PER_BLOCK: usize = 256;
        let state = self.lock();
        check_room(state.pool.blocks().count() * PLAN_BYTES_PER_BLOCK)?;
        Ok(state.pool.blocks().collect())
    }

    /// A block's chunks in order. There are none once it has been taken out of the pool.
    pub fn extents(&self, block: BufferId) -> Vec<Extent> {
        let state = self.lock();
        let mut extents = Vec::new();
        for chunk_info in state.pool.chunks_of(block) {
            match state.movable(&self.table, &chunk_info) {
                // In a block that cannot be shared, what a segment has lost stays in its chunk.
                Some(it) if it.origin == Origin::SEGMENT && !self.limits.share_blocks => {
                    let padded_bytes =
                        self.limits.padded(it.len_bytes + self.limits.padding(it.base), 1);
                    let used_bytes = self.limits.block_for(padded_bytes).min(chunk_info.len_bytes);
                    extents.extend([
                        (used_bytes, Occupancy::Movable),
                        (chunk_info.len_bytes - used_bytes, Occupancy::Free),
                    ]);
                }
                Some(_) => extents.push((chunk_info.len_bytes, Occupancy::Movable)),
                None if chunk_info.owner.is_none() => {
                    extents.push((chunk_info.len_bytes, Occupancy::Free))
                }
                None => extents.push((chunk_info.len_bytes, Occupancy::Fixed)),
            }
        }
        extents
    }

    /// Whether some free chunk holds `len_bytes`.
    pub fn has_gap(&self, len_bytes: u64) -> bool {
        self.lock().pool.has_gap(len_bytes)
    }

    /// Whether guard bytes lie around the allocation. Adopted memory and sparse buffers have none.
    pub fn is_guarded(&self, base: u64) -> bool {
        let found = self.with_mapping(VAddr::new(base), 0, |state, mapping| {
            let is_sparse = mapping.is_reserved() && mapping.buffer != BufferId::RESERVED;
            Ok(!state.records[mapping.record].is_adopted() && !is_sparse)
        });
        found.unwrap_or(false)
    }

    /// The counts, and the `most` labels with the most bytes. Unlabelled memory counts as one.
    pub fn usage(&self, most: usize) -> (Counts, Vec<LabelShare>) {
        let mut state = self.lock_settled();
        let (counts, labels) = (state.counts(), &state.observers.labels);
        let mut unlabelled = Share {
            allocations: counts.live_allocations
                - labels.total.allocations
                - state.ranges.all.len() as u64,
            live_bytes: counts.live_bytes - labels.total.live_bytes,
        };
        let mut shares = BTreeMap::from_iter(
            labels.shares().take(most).map(|(label, share)| (Some(label), share)),
        );
        for LabelTotal { label, live_bytes, .. } in
            state.range_totals().into_iter().filter(|it| it.live_bytes > 0)
        {
            unlabelled.live_bytes -= live_bytes;
            let share = shares.entry(label).or_default();
            (share.allocations, share.live_bytes) =
                (share.allocations + 1, share.live_bytes + live_bytes);
        }
        if unlabelled.allocations > 0 {
            let share = shares.entry(None).or_default();
            share.allocations += unlabelled.allocations;
            share.live_bytes += unlabelled.live_bytes;
        }
        let mut shares = Vec::from_iter(shares);
        shares.sort_by_key(|(_, share)| std::cmp::Reverse(share.live_bytes));
        shares.truncate(most);
        (counts, shares)
    }

    pub fn inventory(&self) -> Inventory {
        let mut state = self.lock_settled();
        let allocation = |mapping: Mapping| {
            let (record, range) = (&state.records[mapping.record], state.ranges.get(&mapping));
            let storage = range.map_or(Vec::new(), |it| state.storage_in(it, &it.extent()));
            let regions = range.into_iter().flat_map(|it| it.regions.iter());
            let is_pinned =
                storage.iter().chain([&mapping]).any(|it| state.records[it.record].pins > 0);
            LiveAllocation {
                mapping,
                label: state.label_of(&mapping, record),
                is_pinned,
                is_adopted: record.is_adopted(),
                storage,
                regions: regions
                    .map(|(addresses, it)| (addresses.clone(), it.label.clone()))
                    .collect(),
            }
        };
        let allocations =
            state.space.mappings(&self.table, &state.records).map(allocation).collect();
        Inventory {
            counts: state.counts(),
            largest_gap_bytes: state.pool.largest_fit(),
            labels: self.label_totals(&state),
            blocks: state
                .pool
                .blocks()
                .map(|(id, len_bytes)| (id, len_bytes, state.pool.counted_bytes(id)))
                .collect(),
            allocations,
        }
    }

    fn label_totals(&self, state: &State) -> Vec<LabelTotal> {
        let mut totals = BTreeMap::<_, LabelTotal>::new();
        let mut add = |one: LabelTotal| {
            let total = totals.entry(one.label).or_default();
            total.allocations += 1;
            total.live_bytes += one.live_bytes;
            total.absent_bytes += one.absent_bytes;
            total.largest_bytes = total.largest_bytes.max(one.live_bytes);
        };
        self.for_each_mapping(state, |mapping, record| {
            if !record.is_adopted() && mapping.origin != Origin::SEGMENT {
                let (label, live_bytes) = (state.label_of(&mapping, record), mapping.len_bytes);
                let absent_bytes = if mapping.buffer == BufferId::SPILLED { live_bytes } else { 0 };
                add(LabelTotal { label, live_bytes, absent_bytes, ..LabelTotal::default() });
            }
        });
        state.range_totals().into_iter().for_each(add);
        let mut totals: Vec<_> =
            totals.into_iter().map(|(label, total)| LabelTotal { label, ..total }).collect();
        totals.sort_by_key(|total| std::cmp::Reverse(total.live_bytes));
        totals
    }

    /// Visits every live allocation, and in place of a reserved range its segments.
    pub(crate) fn for_each_mapping(&self, state: &State, mut visit: impl FnMut(Mapping, &Record)) {
        let whole =
            state.space.mappings(&self.table, &state.records).filter(|it| !it.is_reserved());
        for mapping in whole.chain(state.ranges.segments.iter().map(|(_, it)| it.mapping)) {
            visit(mapping, &state.records[mapping.record]);
        }
    }
}
