//! Finds the storage of what a call names in reserved ranges, and says what is lacking.

use std::ops::Range;

use smallvec::SmallVec;

use crate::addr::VAddr;
use crate::error::Result;
use crate::heap::{Contents, Grant, Heap, Segment, SegmentId, State, len_of, overlaps};
use crate::pool::{ChunkId, SMALL_BYTES};
use crate::space::{BufferId, Mapping, Origin};

/// A segment is cut for a call that names at most this part of it.
const COLD_PART: u64 = 4;

/// What is cut out for less than this, so that reading single elements does not leave a segment for each.
const LEAST_CUT_BYTES: u64 = if cfg!(loom) { 1 } else { 4 << 10 };

/// The bytes of a reserved range that one operand names.
#[derive(Clone)]
pub(crate) struct Window {
    /// Among the call's operands.
    pub position: usize,
    pub range: Mapping,
    pub addr: u64,
    /// Without an extent it names its region, or else the whole range.
    pub extent_bytes: Option<u64>,
    /// Whether a transfer reads it, which needs no memory where untouched pages can be read.
    pub is_source: bool,
    /// Whether it is one part of a call, which has secured its storage and gives that back itself after a failure.
    pub is_part: bool,

    // `Heap::locate` fills in the rest.
    pub addresses: Range<u64>,
    /// What must lie in one buffer: this window, and with pseudo-pointers those that overlap it. It is never empty.
    pub run: Range<u64>,
    /// Its segment, or with real pointers its range. `None` if the range has been freed.
    pub storage: Option<Mapping>,
    /// See [`Segment::zero_from`].
    pub zero_from: u64,
    pub lack: Option<Lack>,
}

/// What a window needs before a call can use it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lack {
    /// Its run has no storage at all.
    Segment,
    /// Its run is in several segments, or only partly in one.
    Merge,
    Pages,
    /// It needs no pages, but must not see them while they are being released.
    Turn,
}

impl Window {
    pub fn new(position: usize, range: Mapping, addr: u64, extent_bytes: Option<u64>) -> Self {
        Self {
            position,
            range,
            addr,
            extent_bytes,
            is_source: false,
            is_part: false,
            addresses: 0..0,
            run: 0..0,
            storage: None,
            zero_from: u64::MAX,
            lack: None,
        }
    }

    /// Extends each run over those that overlap it, also through others.
    pub fn join_runs(windows: &mut [Self]) {
        let mut order: SmallVec<[usize; 8]> = (0..windows.len()).collect();
        order.sort_unstable_by_key(|&index| windows[index].run.start);
        let mut rest = &order[..];
        while let Some(&first) = rest.first() {
            let (mut run, mut count) = (windows[first].run.clone(), 1);
            while let Some(next) =
                rest.get(count).map(|&it| &windows[it].run).filter(|it| it.start < run.end)
            {
                (run.end, count) = (run.end.max(next.end), count + 1);
            }
            rest[..count].iter().for_each(|&index| windows[index].run = run.clone());
            rest = &rest[count..];
        }
    }
}

impl State {
    fn measure(&self, window: &mut Window) {
        let (addr, whole) = (window.addr, window.range.addresses());
        window.addresses = match window.extent_bytes {
            Some(len_bytes) => addr..addr + len_bytes,
            None => {
                let region =
                    self.ranges.get(&window.range).and_then(|it| it.regions.get_key_value(&addr));
                region.map_or(whole.clone(), |(region, _)| region.clone())
            }
        };
        // Even a pointer to no bytes is passed as a place in some buffer.
        let first = window.addresses.start.min(whole.end - 1).max(whole.start);
        window.run = first..window.addresses.end.max(first + 1);
    }

    /// Fills in a window's storage. It extends a segment if that needs no new chunk.
    fn find_storage(&mut self, heap: &Heap, window: &mut Window) -> Result<(), Lack> {
        let Some(range) = self.ranges.get(&window.range) else {
            window.storage = None;
            return Ok(());
        };
        let run = &window.run;
        if let Some(buffer) = &range.buffer {
            window.storage = Some(range.mapping);
            let is_backed = range.pages.get(&run.start).is_some_and(|pages| run.end <= pages.end);
            return match window.is_source && buffer.is_readable() {
                _ if is_backed || window.addresses.is_empty() => Ok(()),
                true if overlaps(&self.ranges.changing, run) => Err(Lack::Turn),
                true => Ok(()),
                false => Err(Lack::Pages),
            };
        }
        let id = match range.segments.get_key_value(&run.start) {
            Some((addresses, &id)) if run.end <= addresses.end => id,
            _ => self.extend_over(heap, run)?,
        };
        let segment = &self.ranges.segments[id];
        (window.storage, window.zero_from) = (Some(segment.mapping), segment.zero_from);
        Ok(())
    }

    #[cold]
    fn extend_over(&mut self, heap: &Heap, run: &Range<u64>) -> Result<SegmentId, Lack> {
        let range = self.ranges.around(run.start).expect("the caller found it");
        let head = self.ranges.segment_at(run.start);
        let rest = head.map_or(run.start, |id| self.ranges.segments[id].mapping.addresses().end);
        if range.segments.overlaps(&(rest..run.end)) || overlaps(&self.ranges.changing, run) {
            return Err(Lack::Merge);
        }
        let is_apart = rest == run.start;
        let lack = if is_apart { Lack::Segment } else { Lack::Merge };
        let id = head.ok_or(lack)?;
        // What only follows a segment is joined to it where that saves a merge, or many tiny segments.
        let is_wanted = !is_apart
            || range.boundary_after(rest - 1) > rest
                && (self.ranges.growing.contains(&id)
                    || run.end - self.ranges.segments[id].mapping.base <= SMALL_BYTES);
        if !(is_wanted
            && self.is_at_rest(id)
            && self.make_capacity(id, run.end, !self.pool.is_closed))
        {
            return Err(lack);
        }
        self.extend_segment(heap, id, run.end);
        Ok(id)
    }

    /// Whether the rest of a window's segment should be free to stay on the host, or to go there.
    fn has_cold_parts(&mut self, heap: &Heap, window: &Window) -> bool {
        let Some(id) = window.storage.and_then(|it| self.ranges.segment_at(it.base)) else {
            return false;
        };
        let (segment, now) = (&mut self.ranges.segments[id], self.residency.traffic.restored_bytes);
        let Mapping { len_bytes, buffer, .. } = segment.mapping;
        if len_of(&window.run).max(LEAST_CUT_BYTES) > len_bytes / COLD_PART {
            segment.whole_until =
                if segment.whole_until > 0 { now + 2 * self.live_bytes } else { 0 };
            return false;
        }
        // A cut on the device frees no block, so there it is left to segments that hold much of the budget.
        now >= segment.whole_until
            && (buffer == BufferId::SPILLED || len_bytes > heap.limits.segment_bytes())
    }

    /// Cuts a window's run out of its segment, as far as that leaves every run whole. Returns whether it cut.
    fn cut_out(&mut self, heap: &Heap, windows: &[Window], index: usize, unit: u64) -> bool {
        let (run, mut has_cut) = (&windows[index].run, false);
        for is_end in [false, true] {
            let Some(id) = self.ranges.segment_at(run.start) else { break };
            let is_spilled = self.ranges.segments[id].mapping.buffer == BufferId::SPILLED;
            let unit = if is_spilled { unit } else { unit.max(heap.limits.alignment) };
            let at = if is_end { run.end.next_multiple_of(unit) } else { run.start / unit * unit };
            if windows.iter().all(|it| at <= it.run.start || it.run.end <= at) {
                for part in self.cut_segment(heap, id, at).into_iter().flatten() {
                    (self.ranges.segments[part].is_cut, has_cut) = (true, true);
                }
            }
        }
        has_cut
    }

    /// Makes a blank segment in `chunk`, unless some of `addresses` have got storage meanwhile or have been freed.
    #[cold]
    pub fn grant_segment(&mut self, heap: &Heap, chunk: ChunkId, addresses: Range<u64>) -> Grant {
        let range = self.ranges.around(addresses.start);
        let is_gap = range.is_some_and(|it| {
            addresses.end <= it.extent().end && !it.segments.overlaps(&addresses)
        });
        // No merge is under way, since a mover closes the pool.
        if !is_gap {
            self.pool.release(chunk);
        } else {
            let segment = Segment::blank(self.segment_in(chunk, &addresses));
            self.add_segment(heap, segment, (chunk, self.residency.new_contents()));
        }
        Grant {
            base: VAddr::new(addresses.start),
            record: 0,
            origin: Origin::SEGMENT,
            is_alone: true,
        }
    }
}

impl Heap {
    /// Fills in a call's windows, and returns whether they lack nothing. It needs the schedule lock (S3). Where memory is
    /// spilled, a call that `pins` keeps little more than it names.
    pub fn locate(&self, windows: &mut [Window], pins: bool) -> bool {
        let state = &mut *self.lock();
        windows.iter_mut().for_each(|window| state.measure(window));
        if self.table.has_slots() {
            Window::join_runs(windows);
        }
        let mut may_cut = self.limits.spills && (pins || state.residency.absent_bytes > 0);
        loop {
            let live_bytes = state.live_bytes;
            for window in windows.iter_mut() {
                window.lack = state.find_storage(self, window).err();
            }
            if windows.iter().any(|window| window.lack.is_some()) {
                return false;
            }
            // An extension or a cut outdates what was found before it.
            let mut has_changed = state.live_bytes != live_bytes;
            for index in (0..windows.len()).filter(|_| may_cut) {
                let unit =
                    if len_of(&windows[index].run) < LEAST_CUT_BYTES { LEAST_CUT_BYTES } else { 1 };
                has_changed |= state.has_cold_parts(self, &windows[index])
                    && state.cut_out(self, windows, index, unit);
            }
            if !has_changed {
                return true;
            }
            may_cut = false;
        }
    }

    /// Cuts each located window out of its segment, as closely as can be. It needs the schedule lock (S3).
    pub fn cut_to_size(&self, windows: &[Window]) -> bool {
        let state = &mut *self.lock();
        (0..windows.len())
            .fold(false, |has_cut, index| state.cut_out(self, windows, index, 1) | has_cut)
    }

    /// Notes that commands have been queued which write a segment from its blank part up to `end`.
    pub fn note_filled(&self, end: u64) {
        let state = &mut *self.lock();
        let Some(id) = state.ranges.segment_at(end - 1) else { return };
        let segment = &mut state.ranges.segments[id];
        segment.zero_from = segment.zero_from.max(end);
        let record = segment.mapping.record;
        state.change(record, |record| record.contents = Contents::Written);
        state.residency.drop_copy(record);
    }

    /// Gives back the blank storage in `addresses`, after a call has failed. It needs the schedule lock (S3).
    pub fn release_unwritten(&self, addresses: &Range<u64>) {
        let state = &mut *self.lock();
        for id in state.ranges.segments_in(addresses) {
            let Segment { mapping, zero_from, .. } = state.ranges.segments[id];
            let blank = zero_from..mapping.addresses().end;
            if !blank.is_empty() && state.is_at_rest(id) && state.pin_in(id, &blank).is_none() {
                state.trim_segment(self, id, &blank);
            }
        }
    }
}
