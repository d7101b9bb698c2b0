//! The host's copies, and the queued moves that fill and read them. `moves.rs` has the rules.

use std::collections::HashSet;

use super::holding::Held;
use crate::heap::{Heap, HostBytes, HostCopy, NO_CHUNK, State};
use crate::pool::ChunkId;
use crate::space::{Mapping, RecordId};
use crate::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    ToHost,
    ToDevice,
}

/// A queued move between the device and the host. It has *landed* once its outcome is known. It holds nothing but
/// the host's memory, so its allocation can be used and freed meanwhile.
pub(crate) struct Transfer {
    pub direction: Direction,
    pub mapping: Mapping,
    pub memory: Arc<HostBytes>,
}

impl State {
    /// Drops copies of resident allocations, except the `kept` ones, until at most `most_bytes` are left.
    fn drop_copies(&mut self, most_bytes: u64, kept: impl Fn(RecordId) -> bool) {
        if self.residency.host_bytes <= most_bytes {
            return;
        }
        let (records, residency) = (&self.records, &mut self.residency);
        let landed = residency.copies.iter().filter(|(_, copy)| !copy.is_in_flight).map(|it| *it.0);
        let is_leaving =
            |id| residency.forecast.as_ref().is_some_and(|it| it.is_leaving(records[id].usage));
        let spare = landed.filter(|&id| records[id].is_current_on_device() && !kept(id));
        let mut spare = Vec::from_iter(spare.map(|id| (!is_leaving(id), id)));
        spare.sort_unstable();
        while residency.host_bytes > most_bytes
            && let Some((_, id)) = spare.pop()
        {
            residency.drop_copy(id);
        }
    }

    pub fn drop_copies_beyond_budget(&mut self) {
        let most_bytes = if self.residency.spills() { self.residency.host_budget_bytes } else { 0 };
        self.drop_copies(most_bytes, |_| false);
    }

    fn lacks_copy(&self, held: &Held<'_>) -> bool {
        held.is_written
            && self.is_live(held)
            && !self.residency.copies.contains_key(&held.mapping.record)
    }
}

impl Heap {
    pub fn drop_copies_beyond_budget(&self) {
        self.lock().drop_copies_beyond_budget();
    }

    /// Drops spare copies until those that `leaving` lack fit in the host's budget and `extra_bytes`. Returns how many
    /// bytes are still too many.
    pub fn make_host_room(&self, leaving: &[Held<'_>], extra_bytes: u64) -> u64 {
        let mut state = self.lock();
        let lacking = leaving.iter().filter(|held| state.lacks_copy(held));
        let new_bytes: u64 = lacking.map(|held| held.mapping.len_bytes).sum();
        let most_bytes = state.residency.host_budget_bytes.saturating_add(extra_bytes);
        if state.residency.host_bytes + new_bytes > most_bytes {
            let kept: HashSet<_> = leaving.iter().map(|held| held.mapping.record).collect();
            state.drop_copies(most_bytes.saturating_sub(new_bytes), |id| kept.contains(&id));
        }
        (state.residency.host_bytes + new_bytes).saturating_sub(most_bytes)
    }

    /// Whether the host may keep the copies that it needs now, once the moves have ended.
    pub fn is_within_host_budget(&self) -> bool {
        let residency = &self.lock().residency;
        residency.needed_host_bytes <= residency.host_budget_bytes
    }

    /// Whether its bytes are on the device, and neither on the host nor on their way there.
    pub fn lacks_copy(&self, held: &Held<'_>) -> bool {
        self.lock().lacks_copy(held)
    }

    /// The host's copy of an spilled allocation, unless it was never written.
    pub fn copy_of(&self, held: &Held<'_>) -> Option<Arc<HostBytes>> {
        let state = self.lock();
        debug_assert!(state.records[held.mapping.record].chunk == NO_CHUNK, "it is spilled");
        state.residency.copies.get(&held.mapping.record).map(|copy| copy.memory.clone())
    }

    /// Notes that a held allocation's move to the host has been queued.
    pub fn note_departure(&self, held: &Held<'_>, memory: Arc<HostBytes>) {
        let copy = HostCopy { memory, len_bytes: held.mapping.len_bytes, is_in_flight: true };
        self.lock().residency.keep_copy(held.mapping.record, copy);
    }

    /// Notes that an allocation's move into `chunk` has been queued, and publishes that place (M4).
    pub fn note_arrival(&self, held: &Held<'_>, chunk: ChunkId) {
        {
            let (id, mut state) = (held.mapping.record, self.lock());
            state.residency.copies.get_mut(&id).expect("it is held (M2)").is_in_flight = true;
            state.records[id].is_arriving = true;
        }
        self.commit_move(held, chunk, false);
    }

    /// Takes the outcome of a transfer. An allocation that has failed to arrive is spilled again, with the contents that
    /// it had before.
    pub fn complete_transfer(&self, transfer: &Transfer, has_failed: bool) {
        let (Mapping { base, record: id, len_bytes, .. }, mut state) =
            (transfer.mapping, self.lock());
        let State { residency, records, ranges, .. } = &mut *state;
        // A write or a free has let the copy go, if it is not there.
        let own =
            residency.copies.get_mut(&id).filter(|it| Arc::ptr_eq(&it.memory, &transfer.memory));
        match own {
            Some(copy) => {
                copy.is_in_flight = false;
                if has_failed && transfer.direction == Direction::ToHost {
                    residency.drop_copy(id);
                }
            }
            None => residency.host_bytes -= len_bytes,
        }
        if transfer.direction == Direction::ToDevice
            && let Some(mapping) = ranges.storage_of(&self.table, base).filter(|it| it.record == id)
        {
            records[id].is_arriving = false;
            if has_failed {
                let memory = transfer.memory.clone();
                residency.drop_copy(id);
                residency.keep_copy(id, HostCopy { memory, len_bytes, is_in_flight: false });
                state.spill(&self.table, &mapping);
                state.note_stranded();
            }
        }
    }
}
