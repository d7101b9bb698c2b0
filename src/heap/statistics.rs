//! Describes the heap as plain data, for the paging policy, reports and errors.

use std::collections::BTreeMap;
use std::ops::Range;

use super::labels::Share;
use super::location::Location;
use super::range_map::{Reserved, overlap};
use super::record::Record;
use super::residency::{PagedByLabel, Traffic};
use super::state::{Heap, State};
use crate::addr::VAddr;
use crate::space::{BufferId, Mapping, Origin, Table};
use crate::sync::Arc;

/// The heap's counts at one moment. `Stats` explains them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub live_allocations: u64,
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    pub unstored_bytes: u64,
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
    pub folder_bytes: u64,
    pub mapped_bytes: u64,
    pub disk_bytes: u64,
    /// The live bytes that need room on the device or the host. The rest can be read from mapped files.
    pub owned_bytes: u64,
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

/// A label, or none, and the memory that has it.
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
    pub paged_by_label: PagedByLabel,
    /// Each with its size, and its part of the budget.
    pub blocks: Vec<(BufferId, u64, u64)>,
    pub allocations: Vec<LiveAllocation>,
}

impl State {
    fn counts(&mut self, heap: &Heap) -> Counts {
        self.pool.note_peak();
        let Self { pool, residency, .. } = self;
        Counts {
            live_allocations: self.live_allocations,
            live_bytes: self.live_bytes,
            peak_live_bytes: self.peak_live_bytes,
            unstored_bytes: self.unstored_bytes,
            reserved_bytes: pool.reserved_bytes,
            peak_reserved_bytes: pool.recent_peak_bytes,
            budget_bytes: pool.limits.budget_bytes(),
            adopted_bytes: self.adopted_bytes,
            pinned_bytes: self.pinned_bytes,
            blocks_added: pool.blocks_added,
            blocks_released: pool.blocks_released,
            traffic: residency.traffic,
            prefetch_hits: residency.forecast.as_ref().map_or(0, |it| it.prefetch_hits),
            absent_bytes: residency.absent_bytes,
            host_bytes: heap.host_pool.usage().held_bytes
                + residency.ring.as_ref().map_or(0, |it| it.len_bytes),
            host_budget_bytes: residency.host_budget_bytes,
            folder_bytes: residency.folder_bytes,
            mapped_bytes: residency.mapped_bytes,
            disk_bytes: residency.folder.as_ref().map_or(0, |it| it.disk_bytes()),
            owned_bytes: self.live_bytes
                - if pool.limits.spills { residency.clean_bytes } else { residency.mapped_bytes },
        }
    }

    fn label_of(&self, mapping: &Mapping, record: &Record) -> Option<Arc<str>> {
        record.is_labelled.then(|| self.observers.labels.of_live(mapping.record)).flatten()
    }

    /// The segments or the runs of pages that have some of `addresses`, cut down to those.
    fn storage_in(&self, range: &Reserved, addresses: &Range<u64>) -> Vec<Mapping> {
        let segments =
            range.segments.overlapping(addresses).map(|(_, &id)| self.ranges.segments[id].mapping);
        let pages = range.page_traits.into_iter().flat_map(|_| self.pool.committed_in(addresses));
        let pages = pages.map(|pages| range.mapping.part(&pages));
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
            if range.mapping.origin == Origin::BY_PARTS {
                rest.absent_bytes += range.mapping.len_bytes - rest.live_bytes;
                rest.live_bytes = range.mapping.len_bytes;
            }
            totals.push(LabelTotal { largest_bytes: rest.live_bytes, ..rest });
        }
        totals
    }

    fn label_totals(&self, table: &Table) -> Vec<LabelTotal> {
        let mut totals = BTreeMap::<_, LabelTotal>::new();
        let mut add = |one: LabelTotal| {
            let total = totals.entry(one.label).or_default();
            total.allocations += 1;
            total.live_bytes += one.live_bytes;
            total.absent_bytes += one.absent_bytes;
            total.largest_bytes = total.largest_bytes.max(one.live_bytes);
        };
        self.for_each_mapping(table, |mapping, record| {
            if !record.is_adopted() && mapping.origin != Origin::SEGMENT {
                let (label, live_bytes) = (self.label_of(&mapping, record), mapping.len_bytes);
                let absent_bytes = if mapping.buffer == BufferId::SPILLED { live_bytes } else { 0 };
                add(LabelTotal { label, live_bytes, absent_bytes, ..LabelTotal::default() });
            }
        });
        self.range_totals().into_iter().for_each(add);
        let mut totals: Vec<_> =
            totals.into_iter().map(|(label, total)| LabelTotal { label, ..total }).collect();
        totals.sort_by_key(|total| std::cmp::Reverse(total.live_bytes));
        totals
    }

    /// Visits every live allocation, and in place of a reserved range its segments.
    pub fn for_each_mapping(&self, table: &Table, mut visit: impl FnMut(Mapping, &Record)) {
        let whole = self.space.mappings(table, &self.records).filter(|it| !it.is_reserved());
        for mapping in whole.chain(self.ranges.segments.iter().map(|(_, it)| it.mapping)) {
            visit(mapping, &self.records[mapping.record]);
        }
    }
}

impl Heap {
    pub fn counts(&self) -> Counts {
        self.lock_settled().counts(self)
    }

    pub fn reset_peaks(&self) {
        let mut state = self.lock_settled();
        state.pool.note_peak();
        state.earlier_peak_bytes = state.most_live_bytes();
        state.peak_live_bytes = state.live_bytes + state.unstored_bytes;
        state.pool.recent_peak_bytes = state.pool.reserved_bytes;
    }

    /// Whether guard bytes lie around the allocation. Adopted memory and sparse buffers have none.
    pub fn is_guarded(&self, base: u64) -> bool {
        let found = self.with_mapping(VAddr::new(base), 0, |state, mapping| {
            let location = state.records[mapping.record].location;
            Ok(!matches!(location, Location::Adopted { .. } | Location::Pages { .. }))
        });
        found.unwrap_or(false)
    }

    /// The counts, and the `most` labels with the most bytes. Unlabelled memory counts as one.
    pub fn usage(&self, most: usize) -> (Counts, Vec<LabelShare>) {
        let mut state = self.lock_settled();
        let (counts, labels) = (state.counts(self), &state.observers.labels);
        let mut unlabelled = Share {
            allocations: counts.live_allocations
                - labels.total.allocations
                - state.ranges.all.len() as u64,
            live_bytes: counts.live_bytes + counts.unstored_bytes - labels.total.live_bytes,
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
            counts: state.counts(self),
            largest_gap_bytes: state.pool.largest_fit(),
            labels: state.label_totals(&self.table),
            paged_by_label: state.residency.paged_by_label.clone(),
            blocks: state
                .pool
                .blocks()
                .map(|(id, len_bytes)| (id, len_bytes, state.pool.counted_bytes(id)))
                .collect(),
            allocations,
        }
    }
}
