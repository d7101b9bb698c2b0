//! Changes where an allocation's bytes are, under an address that stays. It copies no bytes itself.
//!
//! - M1: a place changes only under the schedule lock, so what was decoded under it stays true.
//! - M2: an allocation that is being moved is [`Held`]. If it is freed meanwhile, its
//!   chunk and its host copy last until the move has ended.
//! - M3: a place changes only once the bytes are known to have arrived.

use std::collections::HashSet;
use std::ops::Range;

use super::operands::Operands;
use super::record::{Contents, Holder, NO_CHUNK, Storage};
use super::state::{Heap, State};
use crate::backend::HostMemory;
use crate::backend::host_block::HostBlock;
use crate::pool::{Arena, ChunkId, Piece, Search};
use crate::space::{BufferId, Mapping, Origin, RecordId, Table};

/// An allocation that is being moved (M2).
pub(crate) struct Held<'a> {
    heap: &'a Heap,
    pub mapping: Mapping,
    pub padded_bytes: u64,
    /// If not, it has no bytes worth copying.
    pub is_written: bool,
}

impl Held<'_> {
    pub fn is_live(&self) -> bool {
        self.heap.lock().is_live(self)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let mut state = self.heap.lock();
        state.records[self.mapping.record].storage = Storage::Pooled;
        state.remove_if_unused(self.mapping.record);
    }
}

/// An allocation that could be evicted.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub mapping: Mapping,
    /// What that would take of the host's budget.
    pub host_bytes: u64,
    /// What has been evicted in its stead since its last use.
    pub spared_bytes: u64,
}

pub(crate) struct Choice {
    pub victims: Vec<Candidate>,
    /// Better candidates that were passed over for their size.
    pub spared: Vec<Candidate>,
}

impl State {
    /// The allocation in a piece, unless the piece is free or must stay where it is.
    pub fn movable(&self, table: &Table, piece: &Piece) -> Option<Mapping> {
        let mapping = table.lookup(piece.owner?)?;
        let record = &self.records[mapping.record];
        (record.chunk == piece.chunk && !record.is_fixed()).then_some(mapping)
    }

    fn hold<'a>(&mut self, heap: &'a Heap, mut mapping: Mapping) -> Held<'a> {
        if mapping.origin.cache() != 0 {
            self.take_over(heap, mapping.base, mapping.record, mapping.origin.cache());
            mapping.origin = Origin::HEAP;
        }
        let record = &mut self.records[mapping.record];
        record.storage = Storage::Moving;
        let padded_bytes = heap.limits.padded(mapping.len_bytes, 1 << record.alignment_bits);
        Held { heap, mapping, padded_bytes, is_written: record.contents != Contents::Unwritten }
    }

    fn is_live(&self, held: &Held<'_>) -> bool {
        self.records[held.mapping.record].holder != Holder::Pins
    }

    /// Drops copies of resident allocations, except the `kept` ones, until at most `most_bytes` are left.
    fn drop_copies(&mut self, most_bytes: u64, kept: impl Fn(RecordId) -> bool) {
        if self.residency.host_bytes <= most_bytes {
            return;
        }
        let mut spare: Vec<RecordId> = self.residency.copies.keys().copied().collect();
        spare.retain(|&id| self.records[id].is_current_on_device() && !kept(id));
        spare.sort_unstable();
        while self.residency.host_bytes > most_bytes
            && let Some(id) = spare.pop()
        {
            self.residency.drop_copy(id);
        }
    }

    fn drop_copies_beyond_budget(&mut self) {
        let most_bytes = if self.residency.spills() { self.residency.host_budget_bytes } else { 0 };
        self.drop_copies(most_bytes, |_| false);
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
        let State { residency, pool, .. } = &mut *state;
        residency.has_stranded = !residency.spills() && residency.evicted_bytes > 0;
        pool.is_closed = residency.has_stranded;
        state.drop_copies_beyond_budget();
        state.residency.spills() || !state.residency.copies.is_empty()
    }

    pub fn drop_copies_beyond_budget(&self) {
        self.lock().drop_copies_beyond_budget();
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
        let mapping = self.table.lookup(base)?;
        (!state.records[mapping.record].is_current_on_device()).then(|| state.hold(self, mapping))
    }

    /// Holds the allocations that can move out of a part of a block. It also takes and returns the free
    /// chunks there, so that nothing moves into them.
    pub fn hold_run(&self, block: BufferId, bytes: Range<u64>) -> (Vec<Held<'_>>, Vec<ChunkId>) {
        let (mut state, mut owners, mut blocked) = (self.lock(), Vec::new(), Vec::new());
        let within = |piece: &Piece| {
            piece.offset < bytes.end && bytes.start < piece.offset + piece.len_bytes
        };
        for piece in state.pool.pieces(block).filter(within).collect::<Vec<_>>() {
            if piece.owner.is_none() {
                state.pool.take_whole(piece.chunk);
                blocked.push(piece.chunk);
            } else if let Some(mapping) = state.movable(&self.table, &piece) {
                owners.push(state.hold(self, mapping));
            }
        }
        (owners, blocked)
    }

    /// Holds the victims that `choose` picks. It gets the allocations that can be evicted, best first, and
    /// the bytes that the host's budget has left. Evicted `operands` are about to leave the host, so they do
    /// not count against that.
    pub fn hold_victims(
        &self,
        operands: &Operands,
        choose: impl FnOnce(&mut dyn Iterator<Item = Candidate>, u64) -> Choice,
    ) -> Vec<Held<'_>> {
        let state = &mut *self.lock();
        let State { residency, records, .. } = state;
        let Some(forecast) = &mut residency.forecast else { return Vec::new() };
        let budget_bytes = residency.host_budget_bytes.saturating_add(operands.host_bytes);
        let candidate = |(base, spared_bytes)| {
            let mapping = self.table.lookup(base).filter(|_| !operands.bases.contains(&base))?;
            let record = &records[mapping.record];
            let host_bytes =
                if record.contents == Contents::Written { record.len_bytes } else { 0 };
            (!record.is_fixed()).then_some(Candidate { mapping, host_bytes, spared_bytes })
        };
        forecast.sort();
        let room_bytes = budget_bytes.saturating_sub(residency.needed_host_bytes);
        let Choice { victims, spared } =
            choose(&mut forecast.candidates().filter_map(candidate), room_bytes);
        let evicted_bytes = victims.iter().map(|victim| victim.mapping.len_bytes).sum();
        spared
            .iter()
            .for_each(|it| forecast.note_spared(records[it.mapping.record].usage, evicted_bytes));

        let uncopied =
            victims.iter().filter(|it| !residency.copies.contains_key(&it.mapping.record));
        let new_bytes: u64 = uncopied.map(|victim| victim.host_bytes).sum();
        let leaving: HashSet<RecordId> = victims.iter().map(|it| it.mapping.record).collect();
        state.drop_copies(budget_bytes - new_bytes, |id| leaving.contains(&id));
        victims.into_iter().map(|victim| state.hold(self, victim.mapping)).collect()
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
        let offset = (start + self.limits.guard_bytes).next_multiple_of(alignment);
        Mapping { buffer, offset, ..held.mapping }
    }

    /// The host's copy of the bytes, if it has a current one. The copy stays for as long as `held` does
    /// (M2), because only the mover drops the copy of a held allocation.
    pub fn copy_of(&self, held: &Held<'_>) -> Option<*mut u8> {
        self.lock().residency.copies.get(&held.mapping.record).map(|(copy, _)| copy.as_mut_ptr())
    }

    /// Whether the host may keep the copies that it needs now, once the moves have ended.
    pub fn is_within_host_budget(&self) -> bool {
        let residency = &self.lock().residency;
        residency.needed_host_bytes <= residency.host_budget_bytes
    }

    /// Says that the bytes have arrived in `chunk` (M3), and frees their old chunk. With `is_due` they have not,
    /// because a call is about to overwrite them.
    pub fn commit_move(&self, held: &Held<'_>, chunk: ChunkId, is_due: bool) {
        let (mapping, mut state) = (self.mapping_in(held, chunk), self.lock());
        if !state.is_live(held) {
            return state.pool.release(chunk);
        }
        state.pool.set_owner(chunk, mapping.base);
        let (old, usage) = state.change(mapping.record, |record| {
            if held.is_written {
                record.contents = if is_due { Contents::Due } else { Contents::Written };
            }
            (std::mem::replace(&mut record.chunk, chunk), record.usage)
        });
        if old == NO_CHUNK {
            state.residency.evicted_bytes -= mapping.len_bytes;
            state.residency.set_resident(usage, true);
        } else {
            state.pool.release(old);
        }
        state.space.republish(&self.table, &mapping);
    }

    /// Says that the bytes are on the host (M3), in `fresh` or in an earlier copy, and frees their chunk.
    /// Without `is_spill` they are only passing through, for a compaction.
    pub fn commit_eviction(&self, held: &Held<'_>, fresh: Option<HostBlock>, is_spill: bool) {
        let (Mapping { len_bytes, record, .. }, mut state) = (held.mapping, self.lock());
        if !state.is_live(held) {
            return;
        }
        if let Some(copy) = fresh {
            state.residency.keep_copy(record, copy, len_bytes);
            state.residency.spilled_bytes += if is_spill { len_bytes } else { 0 };
        }
        state.residency.evicted_bytes += len_bytes;
        let (old, usage) = state.change(record, |record| {
            if held.is_written {
                record.contents = Contents::Written;
            }
            (std::mem::replace(&mut record.chunk, NO_CHUNK), record.usage)
        });
        state.residency.set_resident(usage, false);
        state.pool.release(old);
        state.space.republish(
            &self.table,
            &Mapping { buffer: BufferId::SPILLED, offset: 0, ..held.mapping },
        );
    }

    pub fn count_moved(&self, len_bytes: u64) {
        self.lock().residency.moved_bytes += len_bytes;
    }

    pub fn count_restored(&self, len_bytes: u64) {
        self.lock().residency.restored_bytes += len_bytes;
    }
}
