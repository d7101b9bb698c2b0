//! Secures the storage of a write that takes several commands, and reaches a range's bytes on the host.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::mapping::{clean_bytes_in, own_mapped_bytes};
use super::pages::commit_pages;
use super::pieces::{gaps_in, pieces_of};
use super::reserve::{describe_bytes, range_at};
use super::supply::{check_budgets, commit_segment, release_unwritten};
use crate::addr::VAddr;
use crate::error::Result;
use crate::headroom::{check_room, no_memory_for_tables};
use crate::heap::{Heap, HostBytes, Location, Segment, len_of};
use crate::paging::{HostAccess, Mover, Pager};
use crate::pool::Arena;
use crate::schedule::Session;
use crate::space::{BufferId, Mapping, Origin};
use crate::sync::Arc;

/// About the size of a segment's entries in the library's tables.
const TABLE_BYTES_PER_SEGMENT: usize = 512;

/// Makes sure that writing some `runs` of a range, which are in order, does not run out of memory halfway. A write that
/// `is_divided` takes several commands. After a failure the range has no more storage than before.
pub(crate) fn secure_storage(
    pager: &Pager,
    range: &Mapping,
    runs: &[Range<u64>],
    arena: Arena,
    is_divided: bool,
) -> Result<()> {
    let (heap, limits) = (&*pager.heap, &pager.heap.limits);
    let gaps = Vec::from_iter(runs.iter().flat_map(|run| gaps_in(heap, range, run)));
    let new_bytes: u64 = gaps.iter().map(len_of).sum();
    let gained_bytes = new_bytes + clean_bytes_in(heap, runs);
    if is_divided {
        reserve_folder(heap, gained_bytes, runs.iter(), 0)?;
    }
    if gained_bytes == 0 {
        return Ok(());
    }
    if limits.has_real_pointers {
        return commit_pages(&pager.allocator, range, runs);
    }
    let extent = runs[0].start..runs[runs.len() - 1].end;
    check_budgets(heap, gained_bytes, || {
        format!("{}, need {gained_bytes} bytes of storage", describe_bytes(heap, range, &extent))
    })?;
    if is_divided {
        own_mapped_bytes(pager, range, runs, gained_bytes)?;
    }
    if new_bytes == 0 {
        return Ok(());
    }
    let segments = usize::try_from(new_bytes / limits.segment_bytes()).unwrap_or(usize::MAX);
    check_room(segments.saturating_add(gaps.len()).saturating_mul(TABLE_BYTES_PER_SEGMENT))?;
    // Storage that is committed by its own command can extend a segment, and does not take the host's memory yet.
    let can_wait = if !limits.spills {
        !is_divided
    } else if is_divided {
        let counts = heap.counts();
        counts.owned_bytes + new_bytes <= counts.host_budget_bytes
    } else {
        new_bytes <= heap.lock().residency.host_room()
    };
    if can_wait {
        return Ok(());
    }
    commit_all(pager, range, runs, arena).inspect_err(|_| release_unwritten(pager, runs))
}

/// Has the disk promise the space that a call may need: for `gained_bytes` more, for the `written` bytes that are spilled and
/// have no space yet, and for victims that leave before the call's `fetched_bytes` have come.
fn reserve_folder<'a>(
    heap: &Heap,
    gained_bytes: u64,
    written: impl Iterator<Item = &'a Range<u64>>,
    fetched_bytes: u64,
) -> Result<()> {
    let state = heap.lock();
    let residency = &state.residency;
    let Some(folder) = residency.folder.clone() else { return Ok(()) };
    let segments = BTreeSet::from_iter(written.flat_map(|run| state.ranges.segments_in(run)));
    let unbacked = segments.into_iter().map(|id| state.ranges.segments[id].mapping).filter(|it| {
        it.buffer == BufferId::SPILLED
            && residency.copy_of(it.record).is_none_or(|it| matches!(*it, HostBytes::Repeated(_)))
    });
    let (unbacked_bytes, budget_bytes): (u64, _) =
        (unbacked.map(|it| it.len_bytes).sum(), heap.limits.budget_bytes());
    // Gaps and exchanges leave the device and the host short of their budgets.
    let kept_bytes = budget_bytes / 2 + residency.host_pool_bytes / 2 + residency.folder_bytes;
    let beyond_bytes =
        (state.live_bytes - residency.clean_bytes + gained_bytes).saturating_sub(kept_bytes);
    drop(state);
    let len_bytes =
        beyond_bytes.min(gained_bytes + unbacked_bytes + fetched_bytes.min(budget_bytes));
    heap.with_folder_space(|| folder.reserve(len_bytes))
}

/// Like [`secure_storage`], for a launch in pieces. `runs` and the `written` ones among them are keyed by the base of their allocation.
pub(crate) fn secure_windows(
    pager: &Pager,
    [runs, written]: [&BTreeMap<u64, Vec<Range<u64>>>; 2],
    arena: Arena,
) -> Result<()> {
    let heap = &*pager.heap;
    let ranges =
        runs.iter().filter_map(|(&base, runs)| Some((range_at(heap, VAddr::new(base))?, runs)));
    let ranges = Vec::from_iter(ranges);
    let gaps = ranges
        .iter()
        .flat_map(|(range, runs)| runs.iter().flat_map(|run| gaps_in(heap, range, run)));
    let (new_bytes, counts): (u64, _) = (gaps.map(|gap| len_of(&gap)).sum(), heap.counts());
    // Without spilling, the bytes of a mapped file that are only read keep their room too.
    let written = if heap.limits.spills { written } else { runs };
    let gained_bytes = new_bytes + written.values().map(|it| clean_bytes_in(heap, it)).sum::<u64>();
    check_budgets(heap, gained_bytes, || {
        format!("its windows need {gained_bytes} bytes of storage")
    })?;
    let fetched_bytes = runs.values().flatten().map(len_of).sum();
    reserve_folder(heap, gained_bytes, written.values().flatten(), fetched_bytes)?;
    for (&base, runs) in written {
        let range = range_at(heap, VAddr::new(base));
        range.into_iter().try_for_each(|it| own_mapped_bytes(pager, &it, runs, gained_bytes))?;
    }
    if new_bytes == 0
        || heap.limits.spills && counts.owned_bytes + new_bytes <= counts.host_budget_bytes
    {
        return Ok(());
    }
    let committed =
        ranges.iter().try_for_each(|(range, runs)| commit_all(pager, range, runs, arena));
    committed.inspect_err(|_| ranges.iter().for_each(|(_, runs)| release_unwritten(pager, runs)))
}

/// Gives storage to all of `runs`. Where memory is spilled, the last bytes get it on the host, as far as that has room.
fn commit_all(pager: &Pager, range: &Mapping, runs: &[Range<u64>], arena: Arena) -> Result<()> {
    let heap = &*pager.heap;
    if heap.limits.spills {
        // Unwritten storage that an earlier failure has left may have no room on the host.
        release_unwritten(pager, runs);
        pager.with_mover(|mover| {
            for Range { start, end } in new_segments(heap, range, runs).into_iter().rev() {
                let len_bytes = heap.lock().residency.host_room().min(end - start);
                if len_bytes == 0 {
                    break;
                }
                mover.commit_on_host(range, &(end - len_bytes..end))?;
            }
            mover.make_host_room(&[], 0)
        })?;
    }
    for addresses in new_segments(heap, range, runs) {
        commit_segment(pager, range, &addresses, arena)?;
        // A segment that counts as written is spilled only if the host has room for it.
        let mut state = heap.lock();
        for id in state.ranges.segments_in(&addresses) {
            if let Location::Unwritten { .. } = state.record_of(id).location()
                && !state.record_of(id).is_held
            {
                let record = state.ranges.segments[id].mapping.record;
                state.mark_written(record);
            }
        }
    }
    Ok(())
}

/// The segments that the gaps in `runs` are to get.
fn new_segments(heap: &Heap, range: &Mapping, runs: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut segments = Vec::new();
    for run in runs {
        let mut start = run.start;
        for piece in pieces_of(heap, range, run, true) {
            segments.extend(piece.is_gap.then_some(start..start + piece.len_bytes));
            start += piece.len_bytes;
        }
    }
    segments
}

/// Reads or writes bytes of an allocation that are not on the device, and starts a session before any other call can use
/// them. `None` if they are on the device, in several places, or leased.
pub(crate) fn access_in_place<'a>(
    pager: &'a Pager,
    allocation: &Mapping,
    addr: u64,
    mut access: HostAccess<'_>,
) -> Result<Option<Session<'a>>> {
    let run = addr..addr + access.len_bytes();
    let (is_done, session) = pager.with_mover(|mover| {
        let reach = [(run.clone(), access.access())].into_iter();
        if pager.scheduler.session().meets_address_lease(reach) {
            return Ok(false);
        }
        if gaps_in(mover.heap, allocation, &run).first() == Some(&run) {
            match &mut access {
                HostAccess::Read(bytes) => {
                    bytes.fill(0);
                    return Ok(true);
                }
                _ if mover.has_host_room(len_of(&run)) => mover.commit_on_host(allocation, &run)?,
                _ => return Ok(false),
            }
        }
        mover.access_on_host(addr, &mut access)
    })?;
    Ok(is_done.then_some(session))
}

impl Mover<'_> {
    /// Makes a segment on the host, unless some of `addresses` have got storage meanwhile or have been freed.
    fn commit_on_host(&self, range: &Mapping, addresses: &Range<u64>) -> Result<()> {
        let copy = Arc::new(HostBytes::Repeated([0][..].into()));
        let mut state = self.heap.lock();
        if state.ranges.get(range).is_none_or(|range| range.segments.overlaps(addresses)) {
            return Ok(());
        }
        state.reserve_record(&self.heap.table).ok_or_else(no_memory_for_tables)?;
        let (buffer, origin) = (BufferId::SPILLED, Origin::SEGMENT);
        let mapping = Mapping { buffer, offset: 0, generation: 0, origin, ..range.part(addresses) };
        state.add_segment(self.heap, Segment::zeroed(mapping), Location::Host, Some(copy));
        Ok(())
    }
}
