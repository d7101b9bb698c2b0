//! Starts a session for a call on reserved ranges, and gives the call's windows the storage that they lack.

use std::ops::Range;

use rangemap::RangeSet;
use smallvec::SmallVec;

use super::claims::narrow_claims;
use super::pages::commit_pages;
use super::pieces::gaps_in;
use super::reserve::describe_bytes;
use super::windows::{Lack, Window, locate};
use super::zeroing::{Overwritten, zero_new_bytes};
use crate::alloc::{PoolRequest, arena_of, out_of_memory};
use crate::error::{Error, Result};
use crate::heap::{Heap, Location, Segment, len_of};
use crate::paging::{Call, Mover, OperandUse, Pager, Readiness};
use crate::plan::Effect;
use crate::pool::Arena;
use crate::schedule::{Session, Timeline, TimelineId};
use crate::space::Mapping;

/// Adds the position of an operand to its error.
pub(crate) type Blame<'a> = &'a dyn Fn(usize, Error) -> Error;

/// How a call uses its operands.
#[derive(Clone, Copy)]
pub(crate) struct Manner {
    pub overwritten: Overwritten,
    pub pins: bool,
}

/// Like [`Pager::session_with`], for a call with `windows`, which this locates. A failure takes back their new storage.
#[inline]
pub(crate) fn session_with_windows<'a, I: IntoIterator<Item = OperandUse>>(
    pager: &'a Pager,
    timeline: &Timeline,
    Manner { overwritten, pins }: Manner,
    uses: impl Fn() -> I,
    windows: &mut [Window],
    blame: Blame<'_>,
) -> Result<Session<'a>> {
    loop {
        let mut session = pager.scheduler.session();
        if session.checks_residency() || !locate(&session, windows, pins) {
            let uses: SmallVec<[_; 8]> = uses().into_iter().collect();
            session = make_ready(pager, session, (timeline.id(), pins), &uses, windows, blame)
                .inspect_err(|_| {
                    let own = windows.iter().filter(|window| !window.is_part);
                    release_unwritten(pager, &Vec::from_iter(own.map(|window| window.run.clone())));
                })?;
        }
        if zero_new_bytes(pager, &mut session, timeline, windows, overwritten)? {
            narrow_claims(pager, windows);
            return Ok(session);
        }
        session.await_admission();
    }
}

#[inline(never)]
fn make_ready<'a>(
    pager: &'a Pager,
    mut session: Session<'a>,
    (stream, pins): (TimelineId, bool),
    uses: &[OperandUse],
    windows: &mut [Window],
    blame: Blame<'_>,
) -> Result<Session<'a>> {
    let mut call = Call::new(Some(stream), uses);
    loop {
        if !locate(&session, windows, pins) {
            drop(session);
            session = supply(pager, arena_of(stream), windows, blame)?;
            continue;
        }
        // If an arrival failed after the segment's new bytes were zeroed, those would no longer read as zero.
        let must_complete = pins || windows.iter().any(|it| it.zero_from < it.run.end);
        let restore = |mover: &mut Mover<'_>| mover.restore_windows(uses, windows, must_complete);
        match pager.prepare(session, &mut call, must_complete, restore)? {
            Readiness::Ready(session) => return Ok(session),
            Readiness::Again(again) => session = again,
        }
    }
}

/// Gives located windows the storage that they lack, and starts a session.
fn supply<'a>(
    pager: &'a Pager,
    arena: Arena,
    windows: &mut [Window],
    blame: Blame<'_>,
) -> Result<Session<'a>> {
    check_fit(&pager.heap, windows, blame)?;
    for Window { position, range, run, lack, .. } in &*windows {
        let supplied = match lack {
            Some(Lack::Pages) => commit_pages(&pager.allocator, range, std::slice::from_ref(run)),
            Some(Lack::Segment) => commit_segment(pager, range, run, arena),
            _ => Ok(()),
        };
        supplied.map_err(|error| blame(*position, error))?;
    }
    if windows.iter().any(|it| it.lack == Some(Lack::Turn)) {
        drop(pager.allocator.growth());
    }
    match windows.iter().find(|it| it.lack == Some(Lack::Merge)).map(|it| it.position) {
        None => Ok(pager.scheduler.session()),
        Some(position) => {
            let merged = pager.with_mover(|mover| mover.merge_all(windows));
            merged.map(|it| it.1).map_err(|error| blame(position, error))
        }
    }
}

/// Refuses new storage that would not fit however memory were moved. `need` gives its purpose.
pub(super) fn check_budgets(
    heap: &Heap,
    new_bytes: u64,
    need: impl FnOnce() -> String,
) -> Result<()> {
    let counts = heap.counts();
    let host_bytes = if heap.limits.spills { counts.host_budget_bytes } else { 0 };
    match (counts.owned_bytes + new_bytes)
        .saturating_sub(counts.budget_bytes.saturating_add(host_bytes))
    {
        0 => Ok(()),
        short_bytes => Err(out_of_memory(heap, &need(), short_bytes, None)),
    }
}

/// Refuses located windows that can never be on the device, before anything is changed for them.
fn check_fit(heap: &Heap, windows: &[Window], blame: Blame<'_>) -> Result<()> {
    let (mut new, mut new_bytes) = (RangeSet::new(), 0);
    for window in windows.iter().filter(|it| it.lack.is_some_and(|lack| lack != Lack::Turn)) {
        for gap in gaps_in(heap, &window.range, &window.run) {
            new_bytes += new.gaps(&gap).map(|it| len_of(&it)).sum::<u64>();
            new.insert(gap);
        }
        check_window(heap, window, new_bytes).map_err(|error| blame(window.position, error))?;
    }
    Ok(())
}

/// `new_bytes` is the storage that this window and the call's earlier ones lack.
fn check_window(heap: &Heap, window: &Window, new_bytes: u64) -> Result<()> {
    let (limits, Window { range, run, .. }) = (&heap.limits, window);
    let need = || format!("{}, are needed at once", describe_bytes(heap, range, run));
    let padded_bytes = limits.padded(len_of(run) + limits.padding(run.start), 1);
    if !limits.has_real_pointers && padded_bytes > limits.max_buffer_bytes {
        let (device, limit) = (&heap.device, limits.max_buffer_bytes);
        let padding = match padded_bytes - len_of(run) {
            0 => String::new(),
            more => format!(" with {more} more for alignment or guards"),
        };
        let message =
            format!("{}{padding}, and the largest buffer of {device} is {limit} bytes", need());
        return Err(Error::too_large(padded_bytes, limit, message));
    }
    if len_of(run) > limits.budget_bytes() {
        return Err(out_of_memory(heap, &need(), len_of(run) - limits.budget_bytes(), None));
    }
    check_budgets(heap, new_bytes, need)
}

/// Makes a segment that reads as zero, unless another thread gives those addresses storage first, or frees them.
pub(super) fn commit_segment(
    pager: &Pager,
    range: &Mapping,
    addresses: &Range<u64>,
    arena: Arena,
) -> Result<()> {
    let heap = &*pager.heap;
    if gaps_in(heap, range, addresses).first() != Some(addresses) {
        return Ok(());
    }
    let request = PoolRequest::plain(
        len_of(addresses) + heap.limits.padding(addresses.start),
        arena,
        &heap.limits,
    );
    let granted = pager.allocate(&request, &|state, _, chunk, _| {
        // No merge is under way, since a mover closes the pool.
        if state.ranges.get(range).is_some_and(|range| !range.segments.overlaps(addresses)) {
            let segment = Segment::zeroed(state.segment_in(chunk, addresses));
            let id = state.add_segment(heap, segment, Location::new(chunk, &heap.limits), None);
            let record = state.ranges.segments[id].mapping.record;
            state.note_lifetime(record, addresses.start, Effect::Allocate);
        } else {
            state.pool.release(chunk);
        }
        Some(())
    });
    heap.flush_outputs();
    granted.map_err(|error| error.context(describe_bytes(heap, range, addresses)))
}

/// Gives back the storage in `runs` that still reads as zero, after a call has failed.
pub(crate) fn release_unwritten(Pager { heap, scheduler, .. }: &Pager, runs: &[Range<u64>]) {
    let session = scheduler.session();
    for run in runs {
        let mut state = heap.lock();
        for id in state.ranges.segments_in(run) {
            let Segment { mapping, zero_from, .. } = state.ranges.segments[id];
            let zeros = zero_from..mapping.addresses().end;
            if !zeros.is_empty()
                && state.record_of(id).is_at_rest()
                && state.pin_in(id, &zeros).is_none()
            {
                state.trim_segment(heap, id, &zeros);
            }
        }
    }
    drop(session);
    heap.flush_outputs();
}
