//! Changes where an allocation's bytes are, under an address that stays. It moves no bytes itself.
//!
//! - M1: placements change only under the order lock, so what was decoded under it stays true (O1).
//! - M2: what is being moved is [`Held`], which counts as a pin. If it is freed meanwhile, its room and
//!   its host copy last until the move has ended.
//! - M3: a placement changes only once the bytes are known to have arrived.

use std::collections::HashSet;
use std::ops::Range;

use super::{Heap, HeapState, Holder, NO_CHUNK};
use crate::addr::VAddr;
use crate::backend::HostMemory;
use crate::host_block::HostBlock;
use crate::kernel::Access;
use crate::pool::{ChunkId, Piece};
use crate::space::{BufferId, Mapping, RecordId, Table};

/// An allocation that is being moved (M2).
pub(crate) struct Held<'a> {
    heap: &'a Heap,
    pub mapping: Mapping,
    pub room_bytes: u64,
}

impl Held<'_> {
    pub fn is_live(&self) -> bool {
        self.heap.lock().is_live(self)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.heap.unpin(self.mapping.record);
    }
}

/// The memory that one operation names.
#[derive(Default)]
pub(crate) struct Operands {
    /// The bases.
    pub all: Vec<u64>,
    /// The bases of those that are only on the host.
    pub absent: Vec<u64>,
    pub absent_bytes: u64,
}

impl HeapState {
    /// The allocation in a piece, unless that is free or must stay.
    pub(super) fn movable(&self, table: &Table, piece: &Piece) -> Option<Mapping> {
        let mapping = table.lookup(piece.tenant?)?;
        let record = &self.records[mapping.record as usize];
        (record.chunk == piece.chunk && record.pins == 0).then_some(mapping)
    }

    fn hold<'a>(&mut self, heap: &'a Heap, mapping: Mapping) -> Held<'a> {
        let record = &mut self.records[mapping.record as usize];
        record.pins += 1;
        let room_bytes = self.pool.limits.room_for(mapping.len_bytes, 1 << record.alignment_bits);
        Held { heap, mapping, room_bytes }
    }

    fn is_live(&self, held: &Held<'_>) -> bool {
        self.records[held.mapping.record as usize].holder != Holder::Pins
    }

    /// Drops copies of resident allocations, until the host holds at most `most_bytes`.
    fn shed_copies(&mut self, most_bytes: u64, kept: impl Fn(RecordId) -> bool) {
        if self.residency.host_bytes <= most_bytes {
            return;
        }
        let mut spare: Vec<RecordId> = self.residency.copies.keys().copied().collect();
        spare.retain(|&id| self.records[id as usize].chunk != NO_CHUNK && !kept(id));
        spare.sort_unstable();
        while self.residency.host_bytes > most_bytes
            && let Some(id) = spare.pop()
        {
            self.residency.drop_copy(id);
        }
    }

    pub fn shed_spare_copies(&mut self) {
        let most_bytes = if self.residency.spills { self.residency.host_budget_bytes } else { 0 };
        self.shed_copies(most_bytes, |_| false);
    }

    /// Returns whether operations must look for their operands from now on.
    pub fn end_moves(&mut self) -> bool {
        let Self { residency, pool, .. } = self;
        residency.has_stranded = !residency.spills && residency.absent_bytes > 0;
        pool.is_closed = residency.has_stranded;
        self.shed_spare_copies();
        let tracks = self.residency.spills || !self.residency.copies.is_empty();
        self.is_watched = tracks || self.log.is_some();
        tracks
    }
}

impl Heap {
    /// Notes the use of what an operation names. A bad address is left for the operation to refuse.
    pub fn note_uses(&self, named: &[(VAddr, Access)]) -> Operands {
        let (mut state, mut operands) = (self.lock(), Operands::default());
        for mapping in named.iter().filter_map(|(addr, _)| self.table.lookup(addr.get())) {
            if state.records[mapping.record as usize].adopted
                || operands.all.contains(&mapping.base)
            {
                continue;
            }
            operands.all.push(mapping.base);
            if mapping.buffer == BufferId::SPILLED {
                operands.absent.push(mapping.base);
                operands.absent_bytes += mapping.len_bytes;
            } else {
                state.residency.note_use(mapping.record, mapping.base);
            }
        }
        let written =
            named.iter().filter(|(_, access)| access.writes() && operands.absent.is_empty());
        for mapping in written.filter_map(|(addr, _)| self.table.lookup(addr.get())) {
            state.residency.drop_copy(mapping.record);
        }
        operands
    }

    /// `None` if it has been freed.
    pub fn hold(&self, base: u64) -> Option<Held<'_>> {
        let mut state = self.lock();
        Some(state.hold(self, self.table.lookup(base)?))
    }

    /// Takes the free chunks in a part of a block, so that nothing moves into them, and holds the
    /// allocations there that can move.
    pub fn claim(&self, block: BufferId, bytes: Range<u64>) -> (Vec<ChunkId>, Vec<Held<'_>>) {
        let (mut state, mut fences, mut tenants) = (self.lock(), Vec::new(), Vec::new());
        let within = |piece: &Piece| {
            piece.offset < bytes.end && bytes.start < piece.offset + piece.len_bytes
        };
        for piece in state.pool.pieces(block).filter(within).collect::<Vec<_>>() {
            if piece.tenant.is_none() {
                state.pool.take_whole(piece.chunk);
                fences.push(piece.chunk);
            } else if let Some(mapping) = state.movable(&self.table, &piece) {
                tenants.push(state.hold(self, mapping));
            }
        }
        (fences, tenants)
    }

    /// Holds the least recently used allocations that `wanted_bytes` takes, as far as the host's budget
    /// allows. What `operands` will bring back no longer counts against that.
    pub fn hold_oldest(
        &self,
        needed_bytes: u64,
        wanted_bytes: u64,
        operands: &Operands,
    ) -> Vec<Held<'_>> {
        let mut state = self.lock();
        let residency = &state.residency;
        let budget_bytes = residency.host_budget_bytes.saturating_add(operands.absent_bytes);
        let room_bytes = budget_bytes.saturating_sub(residency.absent_bytes);
        let candidates =
            residency.by_age.values().filter_map(|&base| self.table.lookup(base)).filter(
                |mapping| {
                    state.records[mapping.record as usize].pins == 0
                        && mapping.buffer != BufferId::SPILLED
                        && !operands.all.contains(&mapping.base)
                },
            );
        let first_of = |candidates: &mut dyn Iterator<Item = Mapping>| {
            let (mut chosen, mut total) = (Vec::new(), 0);
            while total < wanted_bytes
                && let Some(mapping) = candidates.next()
            {
                if total + mapping.len_bytes <= room_bytes {
                    total += mapping.len_bytes;
                    chosen.push(mapping);
                }
            }
            (chosen, total)
        };
        let (mut oldest, mut total) = first_of(&mut candidates.clone());
        if total < needed_bytes {
            // A small old one may have left the host no room for a large one.
            let mut largest: Vec<Mapping> = candidates.collect();
            largest.sort_by_key(|mapping| std::cmp::Reverse(mapping.len_bytes));
            (oldest, total) = first_of(&mut largest.into_iter());
        }
        let has_copy = |mapping: &&Mapping| residency.copies.contains_key(&mapping.record);
        let new_bytes =
            total - oldest.iter().filter(has_copy).map(|mapping| mapping.len_bytes).sum::<u64>();
        let leaving: HashSet<RecordId> = oldest.iter().map(|mapping| mapping.record).collect();
        state.shed_copies(budget_bytes - new_bytes, |id| leaving.contains(&id));
        oldest.into_iter().map(|mapping| state.hold(self, mapping)).collect()
    }

    /// Where `held` would lie in `chunk`.
    pub fn spot(&self, held: &Held<'_>, chunk: ChunkId) -> (BufferId, u64) {
        let state = self.lock();
        let (buffer, start) = state.pool.locate(chunk);
        let alignment = 1 << state.records[held.mapping.record as usize].alignment_bits;
        (buffer, (start + state.pool.limits.guard_bytes).next_multiple_of(alignment))
    }

    /// The bytes on the host, if they are current. They stay there while `held` is (M2), since only the
    /// holder of the order lock drops the copy of a pinned record.
    pub fn copy_of(&self, held: &Held<'_>) -> Option<*mut u8> {
        self.lock().residency.copies.get(&held.mapping.record).map(|(copy, _)| copy.as_mut_ptr())
    }

    /// Says that the bytes are now in `chunk` (M3), and gives up their old room.
    pub fn settle(&self, held: &Held<'_>, chunk: ChunkId) {
        let ((buffer, offset), mut state) = (self.spot(held, chunk), self.lock());
        let Mapping { base, len_bytes, record, .. } = held.mapping;
        if !state.is_live(held) {
            return state.pool.release(chunk);
        }
        state.pool.set_tenant(chunk, base);
        match std::mem::replace(&mut state.records[record as usize].chunk, chunk) {
            NO_CHUNK => state.residency.absent_bytes -= len_bytes,
            old => state.pool.release(old),
        }
        self.table.republish(&Mapping { buffer, offset, ..held.mapping });
    }

    /// Says that the bytes are on the host (M3), in `fresh` or in an earlier copy, and gives up their
    /// room. A spilled allocation is not a candidate again until it is used.
    pub fn vacate(&self, held: &Held<'_>, fresh: Option<HostBlock>, is_spill: bool) {
        let (Mapping { len_bytes, record, .. }, mut state) = (held.mapping, self.lock());
        if !state.is_live(held) {
            return;
        }
        if let Some(copy) = fresh {
            state.residency.keep_copy(record, copy, len_bytes);
            state.residency.spilled_bytes += if is_spill { len_bytes } else { 0 };
        }
        if is_spill {
            state.residency.forget_use(record);
        }
        (state.is_watched, state.residency.absent_bytes) =
            (true, state.residency.absent_bytes + len_bytes);
        let old = std::mem::replace(&mut state.records[record as usize].chunk, NO_CHUNK);
        state.pool.release(old);
        self.table.republish(&Mapping { buffer: BufferId::SPILLED, offset: 0, ..held.mapping });
    }
}
