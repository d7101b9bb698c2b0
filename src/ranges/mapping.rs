//! Starts a new range with the bytes of a file, and gives those room before a long call writes them.
//!
//! With pseudo-pointers the range gets one spilled segment whose copy is the file, and calls cut out the parts that they use. A
//! program can dereference real pointers with no call, so there the whole file is read at once.

use std::ops::Range;

use super::pages::commit_pages;
use super::pieces::pieces_of;
use crate::error::Result;
use crate::files::MappedFile;
use crate::headroom::no_memory_for_tables;
use crate::heap::{Heap, HostBytes, Location, Medium, Segment, len_of, overlap};
use crate::paging::Pager;
use crate::space::{BufferId, Mapping, Origin};
use crate::sync::Arc;

/// No call has used `range` yet, and it is not empty.
pub(crate) fn map_file(pager: &Pager, range: &Mapping, file: MappedFile) -> Result<()> {
    let (heap, addresses) = (&*pager.heap, range.addresses());
    let copy = Arc::new(HostBytes::Mapped(file.at(range.base)));
    if heap.limits.has_real_pointers {
        commit_pages(&pager.allocator, range, std::slice::from_ref(&addresses))?;
    }
    // The mover's end has calls check from then on that their operands are resident.
    pager.with_mover(|mover| {
        let mut state = heap.lock();
        if state.ranges.get(range).is_none_or(|it| !it.segments.is_empty()) {
            // Another thread has guessed the address.
            return Ok(());
        }
        if heap.limits.has_real_pointers {
            drop(state);
            return Ok(mover.copy_from_file((&copy, range.base), *range, &addresses)?);
        }
        state.reserve_record(&heap.table).ok_or_else(no_memory_for_tables)?;
        let (buffer, origin) = (BufferId::SPILLED, Origin::SEGMENT);
        let mapping = Mapping { buffer, offset: 0, generation: 0, origin, ..*range };
        let segment = Segment { zero_from: addresses.end, ..Segment::zeroed(mapping) };
        state.add_segment(heap, segment, Location::Host, Some(copy.clone()));
        Ok(())
    })?;
    heap.flush_outputs();
    Ok(())
}

/// The bytes of `runs` that take no room while they are a mapped file's, and will once they are written.
pub(crate) fn clean_bytes_in(heap: &Heap, runs: &[Range<u64>]) -> u64 {
    let state = heap.lock();
    let clean_bytes = |run: &Range<u64>| -> u64 {
        let segments = state.ranges.segments_in(run).into_iter();
        let clean = segments.map(|id| state.ranges.segments[id].mapping).filter(|it| {
            state.medium_of(it.record) == Some(Medium::MappedFile)
                && (heap.limits.spills || it.buffer == BufferId::SPILLED)
        });
        clean.map(|it| len_of(&overlap(&it.addresses(), run))).sum()
    };
    if state.residency.clean_bytes == 0 { 0 } else { runs.iter().map(clean_bytes).sum() }
}

/// Gives room now to the bytes of `runs` that are a mapped file's, unless the host is sure to have it for a call that writes
/// them, and so needs `gained_bytes` in all. The contents stay as they are.
pub(super) fn own_mapped_bytes(
    pager: &Pager,
    range: &Mapping,
    runs: &[Range<u64>],
    gained_bytes: u64,
) -> Result<()> {
    let (heap, counts) = (&*pager.heap, pager.heap.counts());
    if heap.limits.spills && counts.owned_bytes + gained_bytes <= counts.host_budget_bytes
        || clean_bytes_in(heap, runs) == 0
    {
        return Ok(());
    }
    for run in runs {
        let mut start = run.start;
        for piece in pieces_of(heap, range, run, true) {
            let addresses = start..start + piece.len_bytes;
            start = addresses.end;
            if !piece.is_gap {
                pager.with_mover(|mover| mover.own_mapped(&addresses))?;
            }
        }
    }
    Ok(())
}
