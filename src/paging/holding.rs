//! Changes where an allocation's bytes are, under an address that stays. It copies no bytes itself.
//!
//! - M1: a place changes only under the schedule lock, so what was decoded under it stays true.
//! - M2: an allocation that is being moved is [`Held`]. If it is freed meanwhile, its
//!   chunk and its host copy last until the move has ended.
//! - M3: bytes give up their old place only once they are known to have arrived in the new one.
//! - M4: an allocation that comes back from the host has its place at once, and commands are ordered behind its
//!   arrival. Until that has landed it is not pinned or moved, so that a failure can send it back.

use std::ops::Range;

use crate::forecast::Stage;
use crate::heap::{Contents, Heap, Holder, NO_CHUNK, State, Storage, Traffic};
use crate::pool::{Arena, ChunkId, ChunkInfo, Search};
use crate::space::{BufferId, Mapping, Origin, Table};

/// An allocation that is being moved (M2).
pub(crate) struct Held<'a> {
    heap: &'a Heap,
    pub mapping: Mapping,
    pub padded_bytes: u64,
    /// If not, it has no bytes worth copying.
    pub is_written: bool,
    /// Whether it has a chunk, but its bytes are on the host.
    pub is_due: bool,
}

impl Held<'_> {
    pub fn is_live(&self) -> bool {
        self.heap.lock().is_live(self)
    }

    /// Whether it is still where it was when it was taken hold of. Only a failed arrival changes that (M4).
    pub fn is_in_place(&self) -> bool {
        let state = self.heap.lock();
        state.is_live(self) && state.records[self.mapping.record].chunk != NO_CHUNK
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let mut state = self.heap.lock();
        state.records[self.mapping.record].storage = Storage::Pooled;
        state.remove_if_unused(self.mapping.record);
    }
}

impl State {
    /// The allocation in a chunk_info, unless the chunk_info is free or must stay where it is.
    pub fn movable(&self, table: &Table, chunk_info: &ChunkInfo) -> Option<Mapping> {
        let mapping = self.ranges.storage_at(table, chunk_info.owner?)?;
        let record = &self.records[mapping.record];
        (record.chunk == chunk_info.chunk && !record.is_fixed()).then_some(mapping)
    }

    pub fn hold<'a>(&mut self, heap: &'a Heap, mut mapping: Mapping) -> Held<'a> {
        if mapping.origin.cache() != 0 {
            self.take_over(heap, mapping.base, mapping.record, mapping.origin.cache());
            mapping.origin = Origin::HEAP;
        }
        let record = &mut self.records[mapping.record];
        record.storage = Storage::Moving;
        let padded_bytes = heap.limits.padded(
            mapping.len_bytes + heap.limits.padding(mapping.base),
            1 << record.alignment_bits,
        );
        let is_written = record.contents != Contents::Unwritten && mapping.len_bytes > 0;
        Held { heap, mapping, padded_bytes, is_written, is_due: record.contents == Contents::Due }
    }

    pub fn is_live(&self, held: &Held<'_>) -> bool {
        self.records[held.mapping.record].holder != Holder::Pins
    }

    /// Gives a live allocation another chunk, and frees its old one.
    pub fn place(&mut self, table: &Table, mapping: &Mapping, chunk: ChunkId, is_due: bool) {
        self.pool.set_owner(chunk, mapping.base);
        let (old, usage) = self.change(mapping.record, |record| {
            if record.contents != Contents::Unwritten {
                record.contents = if is_due { Contents::Due } else { Contents::Written };
            }
            (std::mem::replace(&mut record.chunk, chunk), record.usage)
        });
        if old == NO_CHUNK {
            self.residency.absent_bytes -= mapping.len_bytes;
            self.residency.set_stage(usage, Stage::Resident);
        } else {
            self.pool.release(old);
        }
        self.republish(table, mapping);
    }

    fn republish(&mut self, table: &Table, mapping: &Mapping) {
        match self.ranges.segment_at(mapping.base) {
            Some(id) => self.ranges.segments[id].mapping = *mapping,
            None => self.space.republish(table, mapping),
        }
    }

    /// Frees the chunk of a live allocation whose bytes are on the host.
    pub fn spill(&mut self, table: &Table, mapping: &Mapping) {
        self.residency.absent_bytes += mapping.len_bytes;
        self.pool.has_spilled = true;
        let (old, usage) = self.change(mapping.record, |record| {
            if record.contents == Contents::Due {
                record.contents = Contents::Written;
            }
            (std::mem::replace(&mut record.chunk, NO_CHUNK), record.usage)
        });
        self.residency.set_stage(usage, Stage::Spilled);
        self.pool.release(old);
        self.republish(table, &Mapping { buffer: BufferId::SPILLED, offset: 0, ..*mapping });
    }

    /// Closes the pool for as long as a device that does not spill has allocations on the host.
    pub fn note_stranded(&mut self) {
        self.residency.has_stranded = !self.residency.spills() && self.residency.absent_bytes > 0;
        self.pool.is_closed |= self.residency.has_stranded;
    }
}

impl Heap {
    /// Closes the pool, so that other threads cannot take the space that the moves free.
    pub fn begin_moves(&self) {
        let mut state = self.lock();
        state.pool.is_closed = true;
        state.take_over_all(self);
    }

    /// Returns whether calls must check from now on that their operands are resident.
    pub fn end_moves(&self) -> bool {
        let mut state = self.lock();
        state.pool.is_closed = false;
        state.note_stranded();
        state.drop_copies_beyond_budget();
        state.residency.spills() || state.residency.host_bytes > 0
    }

    /// The bases of the allocations that a failed compaction has left on the host, if one has.
    pub fn stranded(&self) -> Option<Vec<u64>> {
        let (state, mut bases) = (self.lock(), Vec::new());
        state.residency.has_stranded.then(|| {
            self.for_each_mapping(&state, |mapping, _| {
                bases.extend((mapping.buffer == BufferId::SPILLED).then_some(mapping.base));
            });
            bases
        })
    }

    /// Holds an allocation whose bytes are only on the host. `None` if it has been freed or overwritten since the
    /// caller looked, in which case it may even be pinned.
    pub fn hold_absent(&self, base: u64) -> Option<Held<'_>> {
        let mut state = self.lock();
        let mapping = state.ranges.storage_of(&self.table, base)?;
        (!state.records[mapping.record].is_current_on_device()).then(|| state.hold(self, mapping))
    }

    /// Holds a resident allocation that can move.
    pub fn hold_resident(&self, base: u64) -> Option<Held<'_>> {
        let mut state = self.lock();
        let mapping = state.ranges.storage_of(&self.table, base)?;
        let record = &state.records[mapping.record];
        (record.chunk != NO_CHUNK && !record.is_fixed()).then(|| state.hold(self, mapping))
    }

    /// Holds the allocations that can move out of a part of a block. It also takes and returns the free
    /// chunks there, so that nothing moves into them.
    pub fn hold_run(&self, block: BufferId, bytes: Range<u64>) -> (Vec<Held<'_>>, Vec<ChunkId>) {
        let (mut state, mut owners, mut blocked) = (self.lock(), Vec::new(), Vec::new());
        let within = |chunk_info: &ChunkInfo| {
            chunk_info.offset < bytes.end && bytes.start < chunk_info.offset + chunk_info.len_bytes
        };
        for chunk_info in state.pool.chunks_of(block).filter(within).collect::<Vec<_>>() {
            if chunk_info.owner.is_none() {
                state.pool.take_whole(chunk_info.chunk);
                blocked.push(chunk_info.chunk);
            } else if let Some(mapping) = state.movable(&self.table, &chunk_info) {
                owners.push(state.hold(self, mapping));
            }
        }
        (owners, blocked)
    }

    /// Takes free space for a move, also while the pool is closed.
    pub fn take_chunk(&self, scope: Search, padded_bytes: u64) -> Option<ChunkId> {
        let mut state = self.lock();
        state.pool.reserve_chunks()?;
        state.pool.search(scope, padded_bytes)
    }

    pub fn release_chunk(&self, chunk: ChunkId) {
        self.lock().pool.release(chunk);
    }

    pub fn arena_of(&self, block: BufferId) -> Arena {
        self.lock().pool.arena_of(block)
    }

    /// The mapping that `held` would have in `chunk`.
    pub fn mapping_in(&self, held: &Held<'_>, chunk: ChunkId) -> Mapping {
        let state = self.lock();
        let (buffer, start) = state.pool.locate(chunk);
        let alignment = 1 << state.records[held.mapping.record].alignment_bits;
        let offset = (start + self.limits.guard_bytes).next_multiple_of(alignment)
            + self.limits.padding(held.mapping.base);
        Mapping { buffer, offset, ..held.mapping }
    }

    /// Says that the bytes are in `chunk` (M3), or that there are none. With `is_due` they are not, because a call is
    /// about to overwrite them.
    pub fn commit_move(&self, held: &Held<'_>, chunk: ChunkId, is_due: bool) {
        let (mapping, mut state) = (self.mapping_in(held, chunk), self.lock());
        match state.is_live(held) {
            true => state.place(&self.table, &mapping, chunk, is_due),
            false => state.pool.release(chunk),
        }
    }

    /// Frees an allocation's chunk, unless its bytes are not known to be on the host (M3). Returns whether it is gone
    /// from the device.
    pub fn commit_eviction(&self, held: &Held<'_>) -> bool {
        let (id, mut state) = (held.mapping.record, self.lock());
        if !state.is_live(held) || state.records[id].chunk == NO_CHUNK {
            return true;
        }
        let has_landed = state.residency.copies.get(&id).is_some_and(|it| !it.is_in_flight);
        let is_safe = !held.is_written || has_landed;
        if is_safe {
            state.spill(&self.table, &held.mapping);
        }
        is_safe
    }

    pub fn count(&self, change: impl FnOnce(&mut Traffic)) {
        change(&mut self.lock().residency.traffic);
    }
}
