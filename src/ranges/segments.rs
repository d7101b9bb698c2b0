//! Makes, resizes, cuts and removes segments. It copies no bytes.
//!
//! - S1: a byte of a range is in at most one segment. One that is in none reads as zero.
//! - S2: a segment's offset in its buffer equals its address modulo the device's alignment.
//! - S3: a segment changes its addresses only under the schedule lock, as a place does (M1), and only while it is
//!   [at rest](State::is_at_rest) or held by the mover that changes it. It keeps what is pinned.

use std::ops::Range;

use crate::forecast::Stage;
use crate::heap::{
    Contents, Heap, HostCopy, NO_CHUNK, Record, Segment, SegmentId, State, Storage, len_of,
    overlaps,
};
use crate::pool::ChunkId;
use crate::space::{BufferId, Mapping, Origin, RecordId};

impl State {
    pub fn record_of(&self, id: SegmentId) -> &Record {
        &self.records[self.ranges.segments[id].mapping.record]
    }

    /// Whether no mover holds a segment, and no failed arrival can send it back (M4).
    pub fn is_at_rest(&self, id: SegmentId) -> bool {
        self.record_of(id).storage != Storage::Moving && !self.record_of(id).is_arriving
    }

    /// A pinned run of a segment that has some of `addresses`.
    pub fn pin_in(&self, id: SegmentId, addresses: &Range<u64>) -> Option<Range<u64>> {
        let Range { start, end } = self.ranges.segments[id].mapping.addresses();
        let own = self.ranges.pins.range((start, 0)..(end, 0));
        own.map(|(&(start, end), _)| start..end).find(|pinned| overlaps(pinned, addresses))
    }

    /// The mapping that `addresses` would have in `chunk` (S2). It has no record yet.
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

    /// Enters a segment where there is none. A record must have been reserved.
    pub fn add_segment(
        &mut self,
        heap: &Heap,
        mut segment: Segment,
        (chunk, contents): (ChunkId, Contents),
    ) -> SegmentId {
        let Mapping { base, len_bytes, .. } = segment.mapping;
        let record = self.records.insert(Record { chunk, contents, ..Record::default() });
        self.set_len(heap, record, len_bytes);
        if let Some(forecast) = &mut self.residency.forecast {
            self.records[record].usage = forecast.add(base, len_bytes);
        }
        match chunk {
            NO_CHUNK => self.residency.set_stage(self.records[record].usage, Stage::Spilled),
            _ => self.pool.set_owner(chunk, base),
        }
        self.observers.resized(None, Some((base, len_bytes)));
        segment.mapping.record = record;
        let id = self.ranges.segments.insert(segment);
        self.ranges.around_mut(base).segments.insert(base..base + len_bytes, id);
        id
    }

    /// Its chunk is free at once, unless it is pinned or being moved.
    pub fn remove_segment(&mut self, id: SegmentId) {
        let mapping = self.ranges.segments.remove(id).mapping;
        self.ranges.growing.remove(&id);
        self.ranges.around_mut(mapping.base).segments.remove(mapping.addresses());
        self.end_record(mapping.record);
        self.uncount(mapping.record, mapping.base);
        self.remove_if_unused(mapping.record);
    }

    /// Changes the size of a live record, and every count that has it.
    pub fn set_len(&mut self, heap: &Heap, id: RecordId, len_bytes: u64) {
        let old_bytes = self.records[id].len_bytes;
        if self.live_bytes + len_bytes > self.peak_live_bytes + old_bytes {
            self.close_caches(heap);
        }
        self.change(id, |record| record.len_bytes = len_bytes);
        let record = &self.records[id];
        for (count, has_it) in [
            (&mut self.live_bytes, true),
            (&mut self.pinned_bytes, record.pins > 0),
            (&mut self.residency.absent_bytes, record.chunk == NO_CHUNK),
        ] {
            *count = if has_it { *count + len_bytes - old_bytes } else { *count };
        }
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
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
        self.set_len(heap, old.record, len_of(&new));
        let Record { chunk, usage, len_bytes, .. } = self.records[old.record];
        if let Some(forecast) = &mut self.residency.forecast {
            forecast.resize(usage, new.start, len_bytes);
        }
        if chunk != NO_CHUNK {
            self.pool.set_owner(chunk, new.start);
        }
        self.observers.resized(Some((old.base, old.len_bytes)), Some((new.start, len_bytes)));
    }

    /// Takes a segment's copy from it, divided at an address. One that is still being filled is given up.
    fn divide_copy(&mut self, mapping: &Mapping, at: u64) -> [Option<HostCopy>; 2] {
        let copy = self.residency.copies.get(&mapping.record).filter(|it| !it.is_in_flight);
        let parts = copy.map(|copy| copy.memory.divide(at - mapping.base));
        self.residency.drop_copy(mapping.record);
        let Some([first, second]) = parts else { return [None, None] };
        [(first, at - mapping.base), (second, mapping.addresses().end - at)]
            .map(|(memory, len_bytes)| Some(HostCopy { memory, len_bytes, is_in_flight: false }))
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
        copy.into_iter().for_each(|copy| self.residency.keep_copy(old.record, copy));

        let (chunk, guard_bytes) = (self.records[old.record].chunk, heap.limits.guard_bytes);
        if chunk != NO_CHUNK && keeps_head {
            let rest =
                (old.offset_of(kept.end) + guard_bytes).next_multiple_of(heap.limits.alignment);
            self.pool.split(chunk, rest).into_iter().for_each(|rest| self.pool.release(rest));
        } else if chunk != NO_CHUNK {
            let first = old.offset_of(kept.start) - guard_bytes;
            if let Some(rest) = self.pool.split(chunk, first - heap.limits.padding(first)) {
                self.records[old.record].chunk = rest;
                self.pool.release(chunk);
            }
        }
        self.set_addresses(heap, id, kept);
    }

    /// Makes two segments of one, and returns them. On the device that needs an aligned address, a block that can be
    /// shared, and no guards.
    pub fn cut_segment(&mut self, heap: &Heap, id: SegmentId, at: u64) -> Option<[SegmentId; 2]> {
        let whole = self.ranges.segments[id].clone();
        let (old, Range { start, end }) = (whole.mapping, whole.mapping.addresses());
        let Record { chunk, contents, pins, .. } = self.records[old.record];
        (start < at && at < end && pins == 0 && self.is_at_rest(id)).then_some(())?;
        self.reserve_record(&heap.table).ok()?;
        let chunks = match chunk {
            NO_CHUNK => [NO_CHUNK; 2],
            _ if heap.limits.guard_bytes > 0 || heap.limits.padding(at) > 0 => return None,
            _ => [chunk, self.pool.split(chunk, old.offset_of(at))?],
        };
        // The larger part keeps the record, and with it what the forecast has learned.
        let (parts, kept) = ([start..at, at..end], usize::from(at - start < end - at));
        let copies = self.divide_copy(&old, at);
        self.records[old.record].chunk = chunks[kept];
        self.set_addresses(heap, id, parts[kept].clone());
        let other = &parts[1 - kept];
        let zero_from = whole.zero_from.clamp(other.start, other.end);
        let segment = Segment { mapping: old.part(other), zero_from, ..whole };
        let mut ids = [id; 2];
        ids[1 - kept] = self.add_segment(heap, segment, (chunks[1 - kept], contents));
        for (id, copy) in ids.into_iter().zip(copies) {
            let record = self.ranges.segments[id].mapping.record;
            copy.into_iter().for_each(|copy| self.residency.keep_copy(record, copy));
        }
        if self.ranges.growing.remove(&id) {
            self.ranges.growing.insert(ids[1]);
        }
        Some(ids)
    }

    /// Makes a resident segment's chunk large enough for it to end at `end`, if that moves nothing.
    pub fn make_capacity(&mut self, id: SegmentId, end: u64, takes_free_space: bool) -> bool {
        let (mapping, record) = (self.ranges.segments[id].mapping, self.record_of(id));
        let (chunk, needed) = (record.chunk, mapping.offset_of(end) + self.pool.limits.guard_bytes);
        record.is_current_on_device() && self.pool.stretch(chunk, needed, takes_free_space)
    }

    /// Adds blank bytes to a segment, after [`Self::make_capacity`].
    pub fn extend_segment(&mut self, heap: &Heap, id: SegmentId, end: u64) {
        let mapping = self.ranges.segments[id].mapping;
        self.residency.drop_copy(mapping.record);
        self.set_addresses(heap, id, mapping.base..end);
    }

    /// A growing segment's chunk, with the part of it that is spare.
    fn spare(&self, id: SegmentId) -> Option<(ChunkId, Range<u64>)> {
        let (mapping, limits) = (&self.ranges.segments[id].mapping, &self.pool.limits);
        let used = mapping.offset + mapping.len_bytes + limits.guard_bytes;
        let chunk = self.record_of(id).chunk;
        (mapping.buffer != BufferId::SPILLED && self.is_at_rest(id)).then(|| {
            (chunk, used.next_multiple_of(limits.alignment)..self.pool.bytes_of(chunk).end)
        })
    }
}

impl Heap {
    /// Takes a chunk from the far end of a segment's spare capacity, so that the segment can go on growing.
    pub fn take_spare(&self, padded_bytes: u64) -> Option<ChunkId> {
        let mut state = self.lock();
        let spares = state.ranges.growing.iter().filter_map(|&id| state.spare(id));
        let (chunk, spare) =
            spares.max_by_key(|(_, spare)| spare.end.saturating_sub(spare.start))?;
        let len_bytes = padded_bytes.max(1).next_multiple_of(self.limits.alignment);
        state.pool.split(chunk, spare.end.checked_sub(len_bytes).filter(|&at| at >= spare.start)?)
    }

    /// Frees all spare capacity. Returns whether there was any.
    pub fn release_spares(&self) -> bool {
        let (mut state, mut was_any) = (self.lock(), false);
        let spares = Vec::from_iter(state.ranges.growing.iter().filter_map(|&id| state.spare(id)));
        for (chunk, spare) in spares {
            if let Some(rest) = state.pool.split(chunk, spare.start) {
                state.pool.release(rest);
                was_any = true;
            }
        }
        was_any
    }
}
