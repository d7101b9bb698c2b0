//! Chooses the segments that a merge takes in, and commits it. Nothing here copies bytes.

use std::ops::Range;

use super::reserve::describe_bytes;
use crate::addr::VAddr;
use crate::error::{Error, ErrorKind, Result};
use crate::headroom::no_memory_for_tables;
use crate::heap::{
    Heap, HostBytes, HostCopy, Location, Medium, Reserved, Segment, SegmentId, State, len_of,
    overlap,
};
use crate::paging::{Held, Source};
use crate::pool::ChunkId;
use crate::schedule::Session;
use crate::space::{BufferId, Mapping};
use crate::sync::Arc;

/// Addresses that are becoming one segment. Until this is dropped nothing else changes their storage.
pub(super) struct Merge<'a> {
    heap: &'a Heap,
    range: Mapping,
    used_bytes: u64,
    pub addresses: Range<u64>,
    /// The segments that have some of them, in order.
    pub parts: Vec<Held<'a>>,
    /// Whether the first part stays where it is, and grows over the others.
    is_in_place: bool,
    /// Where the new segment should be able to grow to.
    pub capacity_end: u64,
}

impl State {
    /// Windows that overlap take their shared bytes from each other again and again. Once that has cost as much as
    /// putting them all in one segment, a merge does so.
    fn widened(&self, range: &Reserved, run: &Range<u64>) -> Range<u64> {
        let join = |a: Range<u64>, b: &Range<u64>| a.start.min(b.start)..a.end.max(b.end);
        let (limits, merged) =
            (&self.pool.limits, range.merged.overlapping(run).fold(run.clone(), join));
        let ends = [merged.start, merged.end - 1].map(|addr| range.segments.get_key_value(&addr));
        let all = ends.into_iter().flatten().map(|(segment, _)| segment).fold(merged, join);
        let unpinned_bytes = limits.budget_bytes().saturating_sub(self.pinned_bytes);
        // A loop whose windows never settle gets no plan. The call's other windows must fit beside the segment.
        let room_bytes = if limits.spills {
            limits.segment_bytes().max(3 * len_of(run)).min(unpinned_bytes / 3)
        } else {
            self.room_bytes()
        };
        let fits =
            len_of(&all) + limits.padding(all.start) <= room_bytes.min(limits.largest_bytes());
        let is_free = || {
            self.ranges
                .segments_in(&all)
                .iter()
                .all(|&id| self.record_of(id).is_at_rest() && self.record_of(id).pins == 0)
        };
        if fits && len_of(&all) <= range.remerged_bytes && is_free() { all } else { run.clone() }
    }

    /// The mapped file, if `parts` cover all of `addresses` and still have its bytes. A range has only one.
    fn mapped_file_of(
        &self,
        parts: &[SegmentId],
        addresses: &Range<u64>,
    ) -> Option<Arc<HostBytes>> {
        let mut parts = parts.iter().map(|&id| self.ranges.segments[id].mapping);
        let first = parts.clone().next()?;
        let is_clean = parts.all(|it| self.medium_of(it.record) == Some(Medium::MappedFile))
            && self.ranges.around(addresses.start)?.segments.gaps(addresses).next().is_none();
        if is_clean { self.residency.copy_of(first.record) } else { None }
    }

    /// Whether memory is spilled now. Until then slack must come from the free budget, as on a device that cannot spill.
    pub(super) fn is_paging(&self) -> bool {
        self.pool.limits.spills && self.residency.absent_bytes > 0
    }

    pub(super) fn room_bytes(&self) -> u64 {
        self.pool.limits.budget_bytes().saturating_sub(self.resident_bytes())
    }

    /// A segment that is extended again and again gets slack: as much as it has, or its share of the free
    /// budget if that is less, so that ranges which grow together all fit.
    fn capacity_end(&self, range: &Reserved, addresses: &Range<u64>) -> u64 {
        let (limits, len_bytes) = (&self.pool.limits, len_of(addresses));
        let head = range.segments.get_key_value(&addresses.start);
        let has_most = head.is_some_and(|(head, _)| 2 * (head.end - addresses.start) >= len_bytes);
        if !(has_most && range.merged.contains(&addresses.start)) {
            return addresses.end;
        }
        let free_bytes = u128::from(self.room_bytes() / 8 * 7);
        let share = free_bytes * u128::from(len_bytes) / u128::from(self.live_bytes.max(len_bytes));
        let least = if self.is_paging() { len_bytes / 8 } else { 0 };
        let slack_bytes = (share.min(len_bytes.into()) as u64).max(least);
        let largest = addresses.start - limits.padding(addresses.start) + limits.largest_bytes();
        let limit = range.boundary_after(addresses.end - 1).min(largest);
        (addresses.end + slack_bytes).min(limit).max(addresses.end)
    }
}

impl<'a> Merge<'a> {
    /// Holds the segments that must be merged for `run` to lie in one (M1). None of them may be arriving. `None` if another
    /// thread has made the merge needless since the caller looked.
    pub fn begin(session: &Session<'a>, range: &Mapping, run: &Range<u64>) -> Result<Option<Self>> {
        let heap = session.heap();
        let mut state = heap.lock();
        let Some(reserved) = state.ranges.get(range) else { return Ok(None) };
        let head = reserved.segments.get_key_value(&run.start);
        if head.is_some_and(|(head, _)| run.end <= head.end) {
            return Ok(None);
        }
        let head = head.map(|(_, &id)| id);
        let addresses = state.widened(reserved, run);
        let is_in_place =
            addresses == *run && head.is_some_and(|id| state.make_capacity(id, run.end, true));
        let parts = state.ranges.segments_in(&addresses);
        let capacity_end = state.capacity_end(&state.ranges.all[&range.base], &addresses);
        let mut moved = parts.iter().skip(is_in_place.into());
        if let Some(Range { start, end }) = moved.find_map(|&id| state.pin_in(id, &addresses)) {
            drop(state);
            let (used, [start, end]) =
                (describe_bytes(heap, range, run), [start, end].map(VAddr::new));
            let message =
                format!("{used}, must move into one buffer, and {start}..{end} is pinned");
            return Err(Error::new(ErrorKind::Owned, message));
        }
        if is_in_place {
            state.ranges.growing.extend(head);
        }
        let hold = |id| {
            let Segment { mapping, .. } = state.ranges.segments[id];
            Held::new(heap, &mut state, mapping)
        };
        let parts = parts.into_iter().map(hold).collect();
        state.ranges.changing = addresses.clone();
        Ok(Some(Self {
            heap,
            range: *range,
            used_bytes: len_of(run),
            addresses,
            parts,
            is_in_place,
            capacity_end,
        }))
    }

    /// The first part, if it stays in place.
    fn head(&self) -> Option<&Mapping> {
        self.is_in_place.then(|| &self.parts[0].mapping)
    }

    /// The place after the first part's written bytes, if that part stays in place.
    pub fn target_in_place(&self) -> Option<Mapping> {
        let head = self.head()?;
        let ranges = &self.heap.lock().ranges;
        let filled =
            ranges.segment_at(head.base).map_or(head.base, |id| ranges.segments[id].zero_from);
        Some(head.part(&(filled..self.addresses.end)))
    }

    pub fn target_in(&self, chunk: ChunkId) -> Mapping {
        self.heap.lock().segment_in(chunk, &self.addresses)
    }

    /// The bytes of `parts` that the merge takes in, but for those in files, which leave no room on the host when they come.
    pub fn host_bytes_of<'p>(&self, parts: impl Iterator<Item = &'p Held<'p>>) -> u64 {
        let state = self.heap.lock();
        let is_in_file = |held: &Held<'_>| {
            state.medium_of(held.mapping.record).is_some_and(|it| it != Medium::Memory)
        };
        let in_memory = parts.filter(|held| !is_in_file(held));
        in_memory.map(|held| len_of(&overlap(&held.mapping.addresses(), &self.addresses))).sum()
    }

    /// Takes out the parts that could wait on the host.
    pub fn take_movable(&mut self) -> Vec<Held<'a>> {
        let state = self.heap.lock();
        let is_movable = |held: &mut Held<'_>| {
            let record = &state.records[held.mapping.record];
            record.pins == 0 && !record.location().is_spilled()
        };
        self.parts.extract_if(.., is_movable).collect()
    }

    /// The written bytes that `target` must get, in order.
    pub fn sources(&self, target: &Mapping) -> Vec<Source> {
        let state = self.heap.lock();
        let source = |id: SegmentId| {
            let Segment { mapping, zero_from, .. } = state.ranges.segments[id];
            let addresses = overlap(&(mapping.base..zero_from), &target.addresses());
            (!addresses.is_empty()).then(|| Source::new(&state, mapping, addresses))
        };
        state.ranges.segments_in(&target.addresses()).into_iter().filter_map(source).collect()
    }

    /// Makes the segment, in `chunk` or in place. Its bytes up to `filled` have arrived (M3).
    pub fn commit(
        &self,
        _: &Session<'_>,
        chunk: Option<ChunkId>,
        filled: Option<u64>,
    ) -> Result<()> {
        let (heap, addresses) = (self.heap, &self.addresses);
        let state = &mut *heap.lock();
        let has_record = state.reserve_record(&heap.table).is_some();
        if !has_record || state.ranges.get(&self.range).is_none() {
            chunk.into_iter().for_each(|chunk| state.pool.release(chunk));
            return if has_record { Ok(()) } else { Err(no_memory_for_tables()) };
        }
        let parts = state.ranges.segments_in(addresses);
        let file = state.mapped_file_of(&parts, addresses);
        let now = state.residency.traffic.restored_bytes;
        let mut segments = parts.iter().map(|&id| &state.ranges.segments[id]);
        let undoes_cut = segments.any(|it| it.is_cut || now < it.whole_until);
        let first_moved = self.head().map_or(addresses.start, |head| head.addresses().end);
        let range = state.ranges.around_mut(addresses.start);
        if len_of(addresses) > self.used_bytes {
            range.remerged_bytes -= len_of(addresses);
        } else if range.merged.overlaps(addresses) {
            range.remerged_bytes += addresses.end - first_moved;
        }
        if !parts.is_empty() {
            range.merged.insert(addresses.clone());
        }
        let is_main_part = |id: &&SegmentId| {
            let part = state.ranges.segments[**id].mapping.addresses();
            chunk.is_some()
                && overlap(&part, addresses) == part
                && 2 * len_of(&part) > len_of(addresses)
        };
        let main_usage = parts.iter().find(is_main_part).map(|&id| state.record_of(id).usage);
        let past = state
            .residency
            .forecast
            .as_mut()
            .zip(main_usage)
            .map(|(it, usage)| it.take_past(usage));
        for &id in &parts[self.is_in_place.into()..] {
            state.trim_segment(heap, id, addresses);
        }
        let id = match chunk {
            None => {
                state.extend_segment(heap, parts[0], addresses.end);
                parts[0]
            }
            Some(chunk) => {
                let segment = Segment::zeroed(state.segment_in(chunk, addresses));
                let id = state.add_segment(heap, segment, Location::new(chunk, &heap.limits), None);
                state.ranges.growing.extend((self.capacity_end > addresses.end).then_some(id));
                id
            }
        };
        let usage = state.record_of(id).usage;
        state
            .residency
            .forecast
            .as_mut()
            .zip(past)
            .into_iter()
            .for_each(|(it, past)| it.set_past(usage, past));
        let segment = &mut state.ranges.segments[id];
        debug_assert!(segment.mapping.buffer != BufferId::SPILLED, "it has a chunk");
        if undoes_cut {
            segment.whole_until = now + 2 * state.live_bytes;
        }
        if let Some(filled) = filled {
            segment.zero_from = filled;
            let record = segment.mapping.record;
            state.mark_written(record);
            if file.is_some() {
                let location = state.records[record].location().with_copy(HostCopy::Complete);
                state.set_location(record, location, file);
            }
        }
        Ok(())
    }
}

impl Drop for Merge<'_> {
    fn drop(&mut self) {
        self.heap.lock().ranges.changing = 0..0;
    }
}
