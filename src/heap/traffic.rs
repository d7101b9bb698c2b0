//! Counts the bytes that paging moves, in all and for each label.

use std::ops::Range;

use smallvec::SmallVec;

use super::placement::Direction;
use super::range_map::{len_of, overlap};
use super::state::State;
use crate::space::Table;
use crate::sync::Arc;

/// A program may make up labels for ever. Those beyond this many count as no label.
const MOST_LABELS: usize = 1 << 14;

type Label = Option<Arc<str>>;

impl State {
    /// The label of the allocation that has `addr`.
    pub fn label_at(&self, table: &Table, addr: u64) -> Label {
        self.observers.labels.of_live(table.lookup(addr)?.record)
    }

    /// The labelled regions among some addresses of one allocation, and then the rest, each with its bytes.
    pub fn labelled_parts(
        &self,
        table: &Table,
        addresses: &Range<u64>,
    ) -> SmallVec<[(Label, u64); 1]> {
        let range = self.ranges.around(addresses.start).filter(|_| !addresses.is_empty());
        let regions = range.into_iter().flat_map(|it| it.regions.overlapping(addresses));
        let mut parts: SmallVec<[_; 1]> = regions
            .filter(|(_, region)| region.label.is_some())
            .map(|(run, region)| (region.label.clone(), len_of(&overlap(run, addresses))))
            .collect();
        let rest_bytes = len_of(addresses) - parts.iter().map(|part| part.1).sum::<u64>();
        if rest_bytes > 0 || parts.is_empty() {
            parts.push((self.label_at(table, addresses.start), rest_bytes));
        }
        parts
    }

    pub fn note_paged(&mut self, table: &Table, direction: Direction, addresses: &Range<u64>) {
        let traffic = &mut self.residency.traffic;
        match direction {
            Direction::ToHost => traffic.spilled_bytes += len_of(addresses),
            Direction::ToDevice => traffic.restored_bytes += len_of(addresses),
        }
        for (label, len_bytes) in self.labelled_parts(table, addresses) {
            let moved = &mut self.residency.paged_by_label;
            let has_room = moved.len() < MOST_LABELS || moved.contains_key(&label);
            moved.entry(if has_room { label } else { None }).or_default()[direction as usize] +=
                len_bytes;
        }
    }
}
