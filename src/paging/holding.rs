//! The allocations that a mover holds (M2). Holding one and changing its place take a session (M1).

use std::ops::Range;

use super::mover::Mover;
use crate::heap::{Heap, Location, Record, State};
use crate::pool::{ChunkId, ChunkInfo};
use crate::schedule::Session;
use crate::space::{BufferId, Mapping, Origin, Table};

/// An allocation or a segment that is being moved.
pub(crate) struct Held<'a> {
    heap: &'a Heap,
    pub mapping: Mapping,
    pub padded_bytes: u64,
    /// Whether it has bytes that are worth copying.
    pub is_written: bool,
}

impl<'a> Held<'a> {
    pub fn new(heap: &'a Heap, state: &mut State, mut mapping: Mapping) -> Self {
        if mapping.origin.cache() != 0 {
            state.take_over(heap, mapping.base, mapping.record, mapping.origin.cache());
            mapping.origin = Origin::HEAP;
        }
        let record = &mut state.records[mapping.record];
        record.is_held = true;
        let len_bytes = mapping.len_bytes + heap.limits.padding(mapping.base);
        let padded_bytes = heap.limits.padded(len_bytes, 1 << record.alignment_bits);
        let is_written = record.location().is_written() && mapping.len_bytes > 0;
        Self { heap, mapping, padded_bytes, is_written }
    }

    /// `None` once the allocation has been freed.
    pub fn location(&self, state: &State) -> Option<Location> {
        let record = &state.records[self.mapping.record];
        record.is_live().then_some(record.location())
    }

    /// Whether the allocation is live, and has a chunk. Only a failed arrival takes that from a held one (M4).
    pub fn has_chunk(&self, state: &State) -> bool {
        self.location(state).is_some_and(|location| !location.is_spilled())
    }

    /// Gives the allocation `chunk`, at the location that `change` makes of its present one (M3). If the allocation has been
    /// freed, so is the chunk.
    pub fn place(
        &self,
        _: &Session<'_>,
        state: &mut State,
        chunk: ChunkId,
        change: impl FnOnce(Location) -> Location,
    ) {
        match self.location(state) {
            Some(location) => {
                state.move_to(&self.heap.table, &self.mapping, change(location), None)
            }
            None => state.pool.release(chunk),
        }
    }

    /// Frees the allocation's chunk, unless its bytes are not known to be on the host (M3). Returns whether it is gone from
    /// the device.
    pub fn leave_device(&self, _: &Session<'_>) -> bool {
        let mut state = self.heap.lock();
        let Some(location) = self.location(&state).filter(|it| !it.is_spilled()) else {
            return true;
        };
        let is_safe = !self.is_written || location.has_complete_copy();
        if is_safe {
            state.spill(&self.heap.table, &self.mapping);
        }
        is_safe
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let mut state = self.heap.lock();
        state.records[self.mapping.record].is_held = false;
        state.remove_if_unused(self.mapping.record);
    }
}

impl State {
    /// The allocation in a chunk, unless the chunk is free or must stay where it is.
    pub(super) fn movable(&self, table: &Table, info: &ChunkInfo) -> Option<Mapping> {
        let mapping = self.ranges.storage_at(table, info.owner?)?;
        let record = &self.records[mapping.record];
        (record.location().chunk() == Some(info.chunk) && !record.is_fixed()).then_some(mapping)
    }

    /// Holds the allocations that have some `bytes` of a block, or none if one of them cannot move.
    pub(super) fn hold_all_in<'a>(
        &mut self,
        heap: &'a Heap,
        block: BufferId,
        bytes: &Range<u64>,
    ) -> Option<Vec<Held<'a>>> {
        let used = self.pool.chunks_in(block, bytes).filter(|it| it.owner.is_some());
        let mappings: Vec<_> =
            used.map(|it| self.movable(&heap.table, &it)).collect::<Option<_>>()?;
        Some(mappings.into_iter().map(|it| Held::new(heap, self, it)).collect())
    }
}

impl<'a> Mover<'a> {
    /// Holds an allocation whose bytes are only on the host. `None` if it has been freed or overwritten since the caller
    /// looked, in which case it may even be pinned.
    pub fn hold_absent(&self, base: u64) -> Option<Held<'a>> {
        self.hold_if(base, |record| record.location().is_absent())
    }

    /// Holds a resident allocation that can move.
    pub fn hold_resident(&self, base: u64) -> Option<Held<'a>> {
        self.hold_if(base, |record| !record.location().is_spilled() && !record.is_fixed())
    }

    fn hold_if(&self, base: u64, is_wanted: impl FnOnce(&Record) -> bool) -> Option<Held<'a>> {
        self.between_calls(|state| {
            let mapping = state.ranges.storage_of(&self.heap.table, base)?;
            is_wanted(&state.records[mapping.record]).then(|| Held::new(self.heap, state, mapping))
        })
    }
}
