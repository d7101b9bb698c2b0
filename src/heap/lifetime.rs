//! Makes room for records, resizes them and ends them, with the counts that depend on that.

use super::host_bytes::HostBytes;
use super::location::Location;
use super::observers::Change;
use super::range_map::{Reserved, Segment, SegmentId};
use super::record::{Holder, Record};
use super::state::{Heap, State};
use crate::error::Result;
use crate::forecast::Stage;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom, no_memory_for_tables};
use crate::plan::Effect;
use crate::pool::SMALL_BYTES;
use crate::space::{BufferId, Mapping, Origin, RecordId, Table};
use crate::sync::Arc;

impl State {
    /// Makes sure that the host has memory to track another allocation.
    #[inline]
    pub fn reserve_record(&mut self, table: &Table) -> Option<()> {
        if self.records.len() < self.checked_records && !self.pool.is_short_of_chunks() {
            return Some(());
        }
        Headroom::hold().and_then(|headroom| self.grow_tables(table, &headroom)).ok()
    }

    #[cold]
    pub fn grow_tables(&mut self, table: &Table, headroom: &Headroom) -> Result<()> {
        let records = self.space.reserve(table, &mut self.records, ENTRIES_PER_CHECK);
        records.and_then(|()| self.pool.reserve_chunks()).ok_or_else(no_memory_for_tables)?;
        self.residency.reserve(headroom, self.records.len() + ENTRIES_PER_CHECK)?;
        self.checked_records = self.records.len() + ENTRIES_PER_CHECK;
        Ok(())
    }

    /// Gives back the memory that the tables no longer need.
    pub fn shrink_tables(&mut self, table: &Table) {
        self.space.shrink(table, &mut self.records);
        self.pool.shrink_tables();
        self.residency.forecast.iter_mut().for_each(|forecast| forecast.shrink());
        self.checked_records = 0;
    }

    /// Enters a segment where there is none, and gives it a record. Room for that must have been reserved.
    pub fn add_segment(
        &mut self,
        heap: &Heap,
        mut segment: Segment,
        location: Location,
        copy: Option<Arc<HostBytes>>,
    ) -> SegmentId {
        let Mapping { base, len_bytes, .. } = segment.mapping;
        let record = self.records.insert(Record { location, ..Record::default() });
        self.residency.copies.extend(copy.map(|copy| (record, copy)));
        self.count(record, u64::wrapping_add);
        if let Some(forecast) = &mut self.residency.forecast {
            self.records[record].usage = forecast.add(base, len_bytes);
            if location.is_spilled() {
                forecast.set_stage(self.records[record].usage, Stage::Spilled);
            }
        }
        self.note_stored(base, 0, len_bytes);
        self.set_len(heap, record, len_bytes);
        if let Some(chunk) = location.chunk() {
            self.pool.set_owner(chunk, base);
        }
        self.observers.resized(None, Some((base, len_bytes)));
        segment.mapping.record = record;
        let id = self.ranges.segments.insert(segment);
        self.ranges.around_mut(base).segments.insert(base..base + len_bytes, id);
        id
    }

    /// Whether an ordinary allocation may become a range. A pin refers to its record, and a segment keeps no alignment
    /// above the device's.
    pub fn may_become_range(&self, mapping: &Mapping) -> bool {
        let (record, limits) = (&self.records[mapping.record], &self.pool.limits);
        limits.spills
            && !mapping.is_reserved()
            && mapping.origin.cache() == 0
            && mapping.len_bytes > SMALL_BYTES
            && record.pins == 0
            && !record.is_adopted()
            && 1 << record.alignment_bits <= limits.alignment
    }

    /// Makes an ordinary allocation a range with one segment, which has its bytes wherever they are. The allocation must be
    /// at rest and unpinned, and room for a record must have been reserved. No count changes.
    pub fn turn_into_range(&mut self, heap: &Heap, whole: &Mapping) {
        // A transfer that fills the copy knows it by the old record.
        if !self.records[whole.record].location.has_complete_copy() {
            self.drop_copy(whole.record);
        }
        let old = &mut self.records[whole.record];
        let location = std::mem::replace(&mut old.location, Location::Segments);
        let (len_bytes, usage) = (std::mem::take(&mut old.len_bytes), old.usage);
        let record =
            self.records.insert(Record { location, len_bytes, usage, ..Record::default() });
        if let Some(copy) = self.residency.copies.remove(&whole.record) {
            self.residency.copies.insert(record, copy);
        }
        if let Some(label) = self.observers.labels.of_live(whole.record) {
            self.observers.labels.set(whole.record, &label, None);
        }
        let mut segment = Segment::zeroed(Mapping { record, origin: Origin::SEGMENT, ..*whole });
        if location.is_written() {
            segment.zero_from = whole.addresses().end;
        }
        let mapping =
            Mapping { buffer: BufferId::RESERVED, offset: 0, origin: Origin::BY_PARTS, ..*whole };
        self.space.republish(&heap.table, &mapping);
        let mut range = Reserved::new(mapping, None);
        range.segments.insert(whole.addresses(), self.ranges.segments.insert(segment));
        self.ranges.all.insert(whole.base, range);
    }

    /// Notes that a segment at `addr` changes its size.
    pub fn note_stored(&mut self, addr: u64, old_bytes: u64, new_bytes: u64) {
        if self.ranges.around(addr).is_some_and(|range| range.mapping.origin == Origin::BY_PARTS) {
            self.unstored_bytes = self.unstored_bytes + old_bytes - new_bytes;
        }
    }

    #[inline]
    pub fn note_peak_live(&mut self) {
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes + self.unstored_bytes);
    }

    /// The peak that policies use. It ignores resets, so that measuring changes nothing.
    pub fn most_live_bytes(&self) -> u64 {
        self.peak_live_bytes.max(self.earlier_peak_bytes)
    }

    /// Changes the size of a live record.
    pub fn set_len(&mut self, heap: &Heap, id: RecordId, len_bytes: u64) {
        let old_bytes = self.records[id].len_bytes;
        if self.live_bytes + len_bytes > self.peak_live_bytes + old_bytes {
            self.close_caches(heap);
        }
        self.recount(id, |record| record.len_bytes = len_bytes);
        self.live_bytes = self.live_bytes + len_bytes - old_bytes;
        self.note_peak_live();
    }

    /// Takes a record's real addresses from it, once its entry has been retracted.
    #[inline]
    pub fn release_addresses(&mut self, table: &Table, id: RecordId) {
        let record = &self.records[id];
        let chunk = || record.location.chunk().expect("real pointers are never spilled");
        self.space
            .release_addresses(table, record.is_adopted(), || self.pool.addresses_of(chunk()));
    }

    /// Ends the address of an allocation that is the heap's (C3). Its chunk is free at once, unless it is fixed.
    #[inline]
    pub fn free(&mut self, table: &Table, id: RecordId, base: u64) {
        if !self.anchors.is_empty() {
            self.drop_anchors(base);
        }
        table.retract(base, id);
        self.space.release_slot(table, base);
        self.release_addresses(table, id);
        let record = &self.records[id];
        if record.is_labelled {
            self.observers.labels.note_freed(id, base);
        }
        if !record.is_adopted() {
            self.observers.changed(base, Change::Free);
        }
        match record.location {
            Location::Adopted { chunk } => {
                // The caller may release the memory now, and the driver may hand it out again.
                self.space.remove_buffer(self.pool.locate(chunk).0, base);
                self.adopted_bytes -= record.len_bytes;
            }
            Location::Segments | Location::Pages { .. } => self.end_range(id, base),
            _ => {
                self.live_allocations -= 1;
                self.uncount(id, base);
            }
        }
        self.end_record(id);
    }

    #[cold]
    fn end_range(&mut self, id: RecordId, base: u64) {
        let segments = Vec::from_iter(self.ranges.all[&base].segments.iter().map(|(_, &id)| id));
        segments.into_iter().for_each(|id| self.remove_segment(id));
        let whole_bytes = self.ranges.all[&base].mapping.len_bytes;
        self.note_stored(base, 0, whole_bytes);
        self.ranges.all.remove(&base);
        let len_bytes = self.records[id].len_bytes;
        self.observers.resized(Some((base, len_bytes)), None);
        self.live_bytes -= len_bytes;
        self.live_allocations -= 1;
    }

    /// Removes a segment. Its chunk is free at once, unless it is fixed.
    pub fn remove_segment(&mut self, id: SegmentId) {
        let mapping = self.ranges.segments.remove(id).mapping;
        self.note_stored(mapping.base, mapping.len_bytes, 0);
        self.ranges.growing.remove(&id);
        self.ranges.around_mut(mapping.base).segments.remove(mapping.addresses());
        self.uncount(mapping.record, mapping.base);
        self.end_record(mapping.record);
    }

    /// Takes the pool's allocation or segment at `base` out of the live bytes.
    #[inline]
    fn uncount(&mut self, id: RecordId, base: u64) {
        let Record { len_bytes, usage, .. } = self.records[id];
        self.note_lifetime(id, base, Effect::Free);
        self.live_bytes -= len_bytes;
        if let Some(forecast) = &mut self.residency.forecast {
            forecast.remove(usage);
        }
        self.observers.freed(base, len_bytes);
    }

    /// Removes a record, or leaves it to the pins or the mover that still need it.
    #[inline]
    fn end_record(&mut self, id: RecordId) {
        debug_assert!(self.records[id].is_live(), "an allocation was freed twice");
        if self.records[id].is_fixed() {
            self.recount(id, |record| record.holder = Holder::Pins);
        } else {
            self.remove_record(id);
        }
    }

    /// Removes the record of a freed allocation that is no longer fixed.
    #[inline]
    pub fn remove_if_unused(&mut self, id: RecordId) {
        if !self.records[id].is_live() && !self.records[id].is_fixed() {
            self.remove_record(id);
        }
    }

    /// Removes a record that has no address, and frees its chunk and its host copy.
    #[inline]
    pub fn remove_record(&mut self, id: RecordId) {
        self.count(id, u64::wrapping_sub);
        let location = self.records[id].location;
        if location.has_copy() {
            self.residency.copies.remove(&id);
        }
        if let Some(chunk) = location.chunk() {
            self.pool.release(chunk);
        }
        self.records.remove(id);
    }
}
