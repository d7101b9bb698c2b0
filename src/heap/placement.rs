//! Changes where an allocation's bytes are, under an address that stays. Nothing here copies bytes.
//!
//! - M1: a place changes only under the schedule lock, so a place that was decoded under that lock stays true.
//! - M2: an allocation that is being moved is *held*. If it is freed meanwhile, its chunk and its host copy last until
//!   the move has ended.
//! - M3: bytes give up their old place only once they are known to have arrived in the new one.
//! - M4: an allocation that comes back from the host has its place at once, and commands are ordered behind its
//!   arrival. Until that transfer completes the allocation is not pinned or moved, so that a failure can send it back.

use super::host_bytes::{HostBytes, Medium};
use super::location::{HostCopy, Location};
use super::record::Record;
use super::state::State;
use crate::forecast::Stage;
use crate::pool::ChunkId;
use crate::space::{BufferId, Mapping, RecordId, Table};
use crate::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    ToHost,
    ToDevice,
}

/// A queued copy between the device and the host. It holds only the host's memory, so its allocation can be used and
/// freed before it completes.
pub(crate) struct Transfer {
    pub direction: Direction,
    pub mapping: Mapping,
    pub memory: Arc<HostBytes>,
}

impl State {
    /// Changes a record's location, and keeps the counts and the host copies in step. `copy` replaces its host copy, and must be given if it gains one.
    pub fn set_location(&mut self, id: RecordId, new: Location, copy: Option<Arc<HostBytes>>) {
        let old = self.records[id].location;
        if old == new && copy.is_none() {
            return;
        }
        self.count(id, u64::wrapping_sub);
        self.records[id].location = new;
        let copies = &mut self.residency.copies;
        if let Some(copy) = copy {
            copies.insert(id, copy);
        } else if old.has_copy() && !new.has_copy() {
            copies.remove(&id);
        }
        debug_assert_eq!(new.has_copy(), copies.contains_key(&id), "{old:?} became {new:?}");
        self.count(id, u64::wrapping_add);
        if let Some(forecast) = &mut self.residency.forecast
            && old.is_spilled() != new.is_spilled()
        {
            let stage = if new.is_spilled() { Stage::Spilled } else { Stage::Resident };
            forecast.set_stage(self.records[id].usage, stage);
        }
    }

    /// Notes that a resident record's chunk is about to be written.
    pub fn mark_written(&mut self, id: RecordId) {
        self.set_location(id, self.records[id].location.written(), None);
    }

    /// Drops the host copy of a record, unless that has its only valid bytes.
    pub fn drop_copy(&mut self, id: RecordId) {
        self.set_location(id, self.records[id].location.with_copy(HostCopy::None), None);
    }

    /// Gives a record a `new` copy with the bytes of `old`, unless a write, a cut or a free has outdated that.
    pub fn replace_copy(&mut self, id: RecordId, old: &Arc<HostBytes>, new: Arc<HostBytes>) {
        if self.residency.copies.get(&id).is_some_and(|it| Arc::ptr_eq(it, old))
            && let location = self.records[id].location
            && location.has_complete_copy()
        {
            self.set_location(id, location, Some(new));
        }
    }

    /// Changes a record, and every count that depends on it but `live_bytes`.
    #[inline]
    pub(super) fn recount(&mut self, id: RecordId, change: impl FnOnce(&mut Record)) {
        self.count(id, u64::wrapping_sub);
        change(&mut self.records[id]);
        self.count(id, u64::wrapping_add);
    }

    /// Adds a record to those counts, or subtracts it. A copy that is in transfer is counted by its transfer.
    #[inline(always)]
    pub(super) fn count(&mut self, id: RecordId, apply: impl Fn(u64, u64) -> u64) {
        let (record, residency) = (&self.records[id], &mut self.residency);
        if record.pins > 0 {
            self.pinned_bytes = apply(self.pinned_bytes, record.live_bytes());
        }
        if record.location.is_spilled() && record.is_live() {
            residency.spilled_records = apply(residency.spilled_records, 1);
            residency.absent_bytes = apply(residency.absent_bytes, record.live_bytes());
        }
        if record.location.has_complete_copy() {
            residency.count_copy(id, record, apply);
        }
    }

    /// Where a record's complete host copy lies, if it has one.
    pub fn medium_of(&self, id: RecordId) -> Option<Medium> {
        self.records[id].location.has_complete_copy().then(|| self.residency.copies[&id].medium())
    }

    /// The host memory of a record's copy, if that cannot be dropped.
    #[inline]
    pub fn needed_host_bytes(&self, id: RecordId) -> u64 {
        let record = &self.records[id];
        let is_needed = record.location.needs_copy() && self.medium_of(id) == Some(Medium::Memory);
        if is_needed { record.live_bytes() } else { 0 }
    }

    /// Whether a record's bytes are only in a mapped file.
    pub fn is_only_mapped(&self, id: RecordId) -> bool {
        self.records[id].location.is_spilled() && self.medium_of(id) == Some(Medium::MappedFile)
    }

    /// The mapping that an allocation or a segment would have in `chunk`.
    pub fn mapping_in(&self, mapping: &Mapping, chunk: ChunkId) -> Mapping {
        let ((buffer, start), limits) = (self.pool.locate(chunk), &self.pool.limits);
        let alignment = 1 << self.records[mapping.record].alignment_bits;
        let offset = (start + limits.guard_bytes).next_multiple_of(alignment);
        Mapping { buffer, offset: offset + limits.padding(mapping.base), ..*mapping }
    }

    /// Gives a live allocation a location in another chunk or in none, frees its old chunk, and publishes the new place.
    pub fn move_to(
        &mut self,
        table: &Table,
        mapping: &Mapping,
        new: Location,
        copy: Option<Arc<HostBytes>>,
    ) {
        let old = self.records[mapping.record].location;
        let mapping = if let Some(chunk) = new.chunk() {
            self.pool.set_owner(chunk, mapping.base);
            self.mapping_in(mapping, chunk)
        } else {
            self.pool.has_spilled = true;
            self.note_shortage();
            Mapping { buffer: BufferId::SPILLED, offset: 0, ..*mapping }
        };
        self.set_location(mapping.record, new, copy);
        if let Some(chunk) = old.chunk() {
            self.pool.release(chunk);
        }
        match self.ranges.segment_at(mapping.base) {
            Some(id) => self.ranges.segments[id].mapping = mapping,
            None => self.space.republish(table, &mapping),
        }
    }

    /// Frees the chunk of a live allocation whose bytes are on the host, or which has none worth keeping (M3).
    pub fn spill(&mut self, table: &Table, mapping: &Mapping) {
        let has_copy = self.records[mapping.record].location.has_complete_copy();
        self.move_to(
            table,
            mapping,
            if has_copy { Location::Host } else { Location::Nowhere },
            None,
        );
    }

    /// Closes the pool for as long as a device that does not spill has allocations on the host.
    pub fn note_left_on_host(&mut self) {
        self.residency.has_left_on_host = !self.pool.limits.spills
            && self.residency.spilled_records > self.residency.mapped_records;
        self.pool.is_closed |= self.residency.has_left_on_host;
    }

    /// Counts the host memory of a transfer that has been queued, until [`Self::complete_transfer`].
    pub fn begin_transfer(&mut self, len_bytes: u64) {
        self.residency.host_bytes += len_bytes;
    }

    /// Records the outcome of a transfer. An allocation that has failed to arrive is spilled again, with the contents
    /// that it had before.
    pub fn complete_transfer(&mut self, table: &Table, transfer: &Transfer, has_failed: bool) {
        let Transfer {
            direction,
            mapping: Mapping { base, record: id, len_bytes, .. },
            ref memory,
        } = *transfer;
        self.residency.host_bytes -= len_bytes;
        // A write or a free may have dropped the copy meanwhile.
        if self.residency.copies.get(&id).is_some_and(|copy| Arc::ptr_eq(copy, memory)) {
            let is_void = has_failed && direction == Direction::ToHost;
            let copy = if is_void { HostCopy::None } else { HostCopy::Complete };
            self.set_location(id, self.records[id].location.with_copy(copy), None);
        }
        if direction == Direction::ToDevice
            && let Some(mapping) = self.ranges.storage_of(table, base).filter(|it| it.record == id)
            && let Location::Device { copy, chunk, .. } = self.records[id].location
        {
            if has_failed {
                let copy = (copy != HostCopy::Complete).then(|| memory.clone());
                self.move_to(table, &mapping, Location::Host, copy);
                self.note_left_on_host();
            } else {
                self.set_location(id, Location::Device { copy, is_arriving: false, chunk }, None);
            }
        }
    }
}
