//! Resizes and cuts segments. Nothing here copies bytes.
//!
//! - S1: a byte of a range is in at most one segment. One that is in none reads as zero.
//! - S2: a segment's offset in its buffer equals its address modulo the device's alignment.
//! - S3: a segment changes its addresses only under the schedule lock, as a place does (M1), and only while it is
//!   [at rest](crate::heap::Record::is_at_rest) or held by the mover that changes it. It keeps its pinned bytes.

use std::ops::Range;

use super::host_bytes::HostBytes;
use super::location::Location;
use super::range_map::{Segment, SegmentId, len_of, overlaps};
use super::state::{Heap, State};
use crate::pool::ChunkId;
use crate::space::{Mapping, Origin};
use crate::sync::Arc;

impl State {
    /// A pinned run of a segment that has some of `addresses`.
    pub fn pin_in(&self, id: SegmentId, addresses: &Range<u64>) -> Option<Range<u64>> {
        let Range { start, end } = self.ranges.segments[id].mapping.addresses();
        let own = self.ranges.pins.range((start, 0)..(end, 0));
        own.map(|(&(start, end), _)| start..end).find(|pinned| overlaps(pinned, addresses))
    }

    /// The mapping that `addresses` would have in `chunk` (S2), with no record yet.
    pub fn segment_in(&self, chunk: ChunkId, addresses: &Range<u64>) -> Mapping {
        let ((buffer, start), limits) = (self.pool.locate(chunk), &self.pool.limits);
        Mapping {
            base: addresses.start,
            len_bytes: len_of(addresses),
            buffer,
            offset: start + limits.guard_bytes + limits.padding(addresses.start),
            record: 0,
            generation: 0,
            origin: Origin::SEGMENT,
        }
    }

    /// Changes a segment's addresses, and leaves every byte that stays where it is. The caller sees to its chunk and
    /// its copy.
    fn set_addresses(&mut self, heap: &Heap, id: SegmentId, new: Range<u64>) {
        let segment = &mut self.ranges.segments[id];
        let old = segment.mapping;
        segment.mapping = old.part(&new);
        segment.zero_from = segment.zero_from.clamp(new.start, new.end);
        let map = &mut self.ranges.around_mut(old.base).segments;
        map.remove(old.addresses());
        map.insert(new.clone(), id);
        self.note_stored(old.base, old.len_bytes, len_of(&new));
        self.set_len(heap, old.record, len_of(&new));
        let (record, len_bytes) = (&self.records[old.record], len_of(&new));
        if let Some(forecast) = &mut self.residency.forecast {
            forecast.resize(record.usage, new.start, len_bytes);
        }
        if let Some(chunk) = record.location().chunk() {
            self.pool.set_owner(chunk, new.start);
        }
        self.with_planner(|planner| planner.note_reshaped(old.base));
        self.observers.resized(Some((old.base, old.len_bytes)), Some((new.start, len_bytes)));
    }

    /// Divides a segment's host copy at an address. The caller gives the segment one of the parts. A copy that is still being
    /// filled is dropped.
    fn divide_copy(&mut self, mapping: &Mapping, at: u64) -> [Option<Arc<HostBytes>>; 2] {
        if !self.records[mapping.record].location().has_complete_copy() {
            self.drop_copy(mapping.record);
        }
        self.residency
            .copy_of(mapping.record)
            .map_or([None, None], |copy| copy.divide(at - mapping.base).map(Some))
    }

    /// Takes `gone` from a segment. That must include one of its ends.
    pub fn trim_segment(&mut self, heap: &Heap, id: SegmentId, gone: &Range<u64>) {
        let old = self.ranges.segments[id].mapping;
        let Range { start, end } = old.addresses();
        let keeps_head = start < gone.start;
        if !keeps_head && end <= gone.end {
            return self.remove_segment(id);
        }
        let [head, tail] = self.divide_copy(&old, if keeps_head { gone.start } else { gone.end });
        let (kept, copy) =
            if keeps_head { (start..gone.start, head) } else { (gone.end..end, tail) };

        let mut location = self.records[old.record].location();
        let guard_bytes = heap.limits.guard_bytes;
        match location.chunk() {
            None => {}
            Some(chunk) if keeps_head => {
                let rest =
                    (old.offset_of(kept.end) + guard_bytes).next_multiple_of(heap.limits.alignment);
                self.pool.split(chunk, rest).into_iter().for_each(|rest| self.pool.release(rest));
            }
            Some(chunk) => {
                let first = old.offset_of(kept.start) - guard_bytes;
                if let Some(rest) = self.pool.split(chunk, first - heap.limits.padding(first)) {
                    location = location.in_chunk(rest);
                    self.pool.release(chunk);
                }
            }
        }
        self.set_location(old.record, location, copy);
        self.set_addresses(heap, id, kept);
    }

    /// Makes two segments of one, and returns them. On the device that needs an aligned address, a block that can be
    /// shared, and no guards.
    pub fn cut_segment(&mut self, heap: &Heap, id: SegmentId, at: u64) -> Option<[SegmentId; 2]> {
        let whole = self.ranges.segments[id].clone();
        let (old, Range { start, end }) = (whole.mapping, whole.mapping.addresses());
        if at <= start
            || end <= at
            || self.record_of(id).pins > 0
            || !self.record_of(id).is_at_rest()
        {
            return None;
        }
        self.reserve_record(&heap.table)?;
        let second_chunk = match self.record_of(id).location().chunk() {
            None => None,
            Some(_) if heap.limits.guard_bytes > 0 || heap.limits.padding(at) > 0 => return None,
            Some(chunk) => Some(self.pool.split(chunk, old.offset_of(at))?),
        };
        let mut copies = self.divide_copy(&old, at);
        let first = self.record_of(id).location();
        let locations = [first, second_chunk.map_or(first, |chunk| first.in_chunk(chunk))];
        let parts = [start..at, at..end];
        // The larger part keeps the record, and with it the forecast's history.
        let (kept, other) = if at - start < end - at { (1, 0) } else { (0, 1) };
        self.set_location(old.record, locations[kept], copies[kept].take());
        self.set_addresses(heap, id, parts[kept].clone());
        let zero_from = whole.zero_from.clamp(parts[other].start, parts[other].end);
        let segment = Segment { mapping: old.part(&parts[other]), zero_from, ..whole };
        let mut ids = [id; 2];
        ids[other] = self.add_segment(heap, segment, locations[other], copies[other].take());
        if self.ranges.growing.remove(&id) {
            self.ranges.growing.insert(ids[1]);
        }
        Some(ids)
    }

    /// Cuts at both ends of `addresses`, where those lie in segments that are only in a mapped file.
    pub fn cut_out_mapped(&mut self, heap: &Heap, addresses: &Range<u64>) {
        for at in [addresses.start, addresses.end] {
            if let Some(id) = self.ranges.segment_at(at)
                && self.is_only_mapped(self.ranges.segments[id].mapping.record)
            {
                self.cut_segment(heap, id, at);
            }
        }
    }

    /// Makes a resident segment's chunk large enough for it to end at `end`, if that moves nothing.
    pub fn make_capacity(&mut self, id: SegmentId, end: u64, takes_free_space: bool) -> bool {
        let needed = self.ranges.segments[id].mapping.offset_of(end) + self.pool.limits.guard_bytes;
        match self.record_of(id).location() {
            Location::Device { chunk, .. } | Location::Unwritten { chunk } => {
                self.pool.stretch(chunk, needed, takes_free_space)
            }
            _ => false,
        }
    }

    /// Adds bytes that read as zero to a segment, after [`Self::make_capacity`].
    pub fn extend_segment(&mut self, heap: &Heap, id: SegmentId, end: u64) {
        let mapping = self.ranges.segments[id].mapping;
        self.drop_copy(mapping.record);
        self.set_addresses(heap, id, mapping.base..end);
    }
}
