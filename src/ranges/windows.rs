//! Finds the storage of a call's operands in reserved ranges, and says which is missing.

use std::ops::Range;

use smallvec::SmallVec;

use crate::error::Result;
use crate::heap::{Heap, PageTraits, Segment, SegmentId, State, len_of, overlaps};
use crate::pool::SMALL_BYTES;
use crate::schedule::Session;
use crate::space::{BufferId, Mapping, Origin};

/// A segment is cut for a call that uses at most this part of it.
const COLD_PART: u64 = 4;

/// The smallest part to cut out of a segment. Without a minimum, reading single elements would leave a segment for each.
const LEAST_CUT_BYTES: u64 = if cfg!(loom) { 1 } else { 4 << 10 };

/// The smallest window that is cut out of a mapped file exactly. A wider cut would take bytes of the next tensor, which a merge must
/// then take back.
const LEAST_MAPPED_BYTES: u64 = if cfg!(loom) { 1 } else { 64 };

/// The bytes of a reserved range that one operand uses.
#[derive(Clone)]
pub(crate) struct Window {
    /// Among the call's operands.
    pub position: usize,
    pub range: Mapping,
    pub addr: u64,
    /// Without an extent the operand uses the whole range.
    pub extent_bytes: Option<u64>,
    /// Whether a transfer reads it, which needs no memory where untouched pages can be read.
    pub is_source: bool,
    /// Whether it is one part of a call, which has secured its storage and gives that back itself after a failure.
    pub is_part: bool,
    /// Whether it belongs to a piece of a launch, and so could as well end elsewhere.
    pub is_piece: bool,

    // `locate` fills in the rest.
    pub addresses: Range<u64>,
    /// The addresses that must lie in one buffer: this window, and with pseudo-pointers those that overlap it. Never empty.
    pub run: Range<u64>,
    /// Its segment, or with real pointers its range. `None` if the range has been freed.
    pub storage: Option<Mapping>,
    /// See [`Segment::zero_from`].
    pub zero_from: u64,
    pub lack: Option<Lack>,
}

/// Why a call cannot use a window yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lack {
    /// Its run has no storage at all.
    Segment,
    /// Its run is in several segments, or only partly in one.
    Merge,
    Pages,
    /// Its pages are being released, so it must wait for the growth lock.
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
            is_piece: false,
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
        window.addresses =
            window.extent_bytes.map_or(whole.clone(), |len_bytes| addr..addr + len_bytes);
        // Real pointers reach all of their range anyway, so there the region may say which pages to commit.
        let stored = match self.ranges.get(&window.range) {
            Some(range) if range.page_traits.is_some() && window.extent_bytes.is_none() => {
                range.regions.get_key_value(&addr).map_or(&whole, |(region, _)| region)
            }
            _ => &window.addresses,
        };
        // Even a pointer to no bytes is passed as a place in some buffer.
        let first = stored.start.min(whole.end - 1).max(whole.start);
        window.run = first..stored.end.max(first + 1);
    }

    /// Fills in a window's storage. It extends a segment if that needs no new chunk.
    fn find_storage(&mut self, heap: &Heap, window: &mut Window) -> Result<(), Lack> {
        let Some(range) = self.ranges.get(&window.range) else {
            window.storage = None;
            return Ok(());
        };
        let run = &window.run;
        if let Some(PageTraits { is_readable, .. }) = range.page_traits {
            window.storage = Some(range.mapping);
            return if window.addresses.is_empty() {
                Ok(())
            } else if overlaps(&self.ranges.changing, &window.addresses) {
                Err(Lack::Turn)
            } else if window.is_source && is_readable || self.pool.holes_in(run).next().is_none() {
                Ok(())
            } else {
                Err(Lack::Pages)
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
        // A run that only follows a segment is joined to it where that saves a merge, or many tiny segments.
        let is_wanted = !is_apart
            || range.boundary_after(rest - 1) > rest
                && (self.ranges.growing.contains(&id)
                    || run.end - self.ranges.segments[id].mapping.base <= SMALL_BYTES);
        if !(is_wanted
            && self.record_of(id).is_at_rest()
            && self.make_capacity(id, run.end, !self.pool.is_closed))
        {
            return Err(lack);
        }
        self.extend_segment(heap, id, run.end);
        Ok(id)
    }

    /// Whether a window lies in memory from `allocate` that is on the device in one piece.
    fn is_whole_allocation(&self, window: &Window) -> bool {
        let is_whole =
            |it: Mapping| it.len_bytes == window.range.len_bytes && it.buffer != BufferId::SPILLED;
        window.storage.is_some_and(is_whole) && window.range.origin == Origin::BY_PARTS
    }

    /// Whether the rest of a window's segment should be free to stay on the host, or to go there.
    fn has_cold_parts(&mut self, heap: &Heap, window: &Window) -> bool {
        let Some(id) = window.storage.and_then(|_| self.ranges.segment_at(window.run.start)) else {
            return false;
        };
        let Segment { mapping, whole_until, .. } = self.ranges.segments[id];
        if self.is_only_mapped(mapping.record)
            && self.residency.traffic.restored_bytes >= whole_until
        {
            return len_of(&window.run) < mapping.len_bytes;
        }
        if !heap.limits.spills {
            return false;
        }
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
    fn cut_out(&mut self, heap: &Heap, windows: &[Window], run: &Range<u64>, unit: u64) -> bool {
        let mut has_cut = false;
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
}

/// Fills in a call's windows, and returns whether they lack nothing (S3). Where memory is spilled, a call that `pins` keeps
/// little more than it uses.
pub(super) fn locate(session: &Session<'_>, windows: &mut [Window], pins: bool) -> bool {
    let heap = session.heap();
    let state = &mut *heap.lock();
    windows.iter_mut().for_each(|window| state.measure(window));
    if !heap.limits.has_real_pointers {
        Window::join_runs(windows);
    }
    let mut may_cut = heap.limits.spills && (pins || state.residency.absent_bytes > 0)
        || state.residency.mapped_bytes > 0;
    loop {
        let live_bytes = state.live_bytes;
        for window in windows.iter_mut() {
            window.lack = state.find_storage(heap, window).err();
        }
        if windows.iter().any(|window| window.lack.is_some()) {
            return false;
        }
        // An extension or a cut outdates the storage that was found before it.
        let mut has_changed = state.live_bytes != live_bytes;
        if std::mem::take(&mut may_cut) {
            for window in &*windows {
                let storage = state.ranges.storage_at(&heap.table, window.run.start);
                let is_mapped = storage.is_some_and(|it| state.is_only_mapped(it.record));
                let least_bytes = if is_mapped { LEAST_MAPPED_BYTES } else { LEAST_CUT_BYTES };
                let unit = if len_of(&window.run) < least_bytes { LEAST_CUT_BYTES } else { 1 };
                // A cut would keep later calls from using an allocation whole for as long as the pin lasts.
                let stays_whole = pins && state.is_whole_allocation(window);
                has_changed |= !stays_whole
                    && state.has_cold_parts(heap, window)
                    && state.cut_out(heap, windows, &window.run, unit);
            }
        }
        if !has_changed {
            return true;
        }
    }
}

/// Cuts each located window out of its segment, as closely as can be (S3). Returns whether it cut.
pub(super) fn cut_to_windows(session: &Session<'_>, windows: &[Window]) -> bool {
    let state = &mut *session.heap().lock();
    windows.iter().fold(false, |has_cut, window| {
        state.cut_out(session.heap(), windows, &window.run, 1) | has_cut
    })
}
