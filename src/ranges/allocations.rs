//! Makes ranges of ordinary allocations, so that they are paged by parts.
//!
//! An allocation that can never be on the device whole starts as a range with no storage. Any other keeps its bytes where
//! they are, and those become its first segment.

use super::reserve::add_range;
use super::supply::check_budgets;
use crate::error::Result;
use crate::heap::{Direction, Grant, Heap, Holder, State};
use crate::paging::Pager;
use crate::space::{BufferId, Mapping, Origin};

/// Whether the allocation at `addr` is a range, or [can become one](page_by_parts).
pub(crate) fn can_page_by_parts(heap: &Heap, addr: u64) -> bool {
    let state = heap.lock();
    heap.table.lookup(addr).is_some_and(|it| it.is_reserved() || state.may_become_range(&it))
}

/// Makes a range of each ordinary allocation at `addrs` that can be one.
pub(crate) fn page_by_parts(pager: &Pager, addrs: &[u64]) -> Result<()> {
    let heap = &*pager.heap;
    let candidate =
        |state: &State, addr: u64| heap.table.lookup(addr).filter(|it| state.may_become_range(it));
    let bases = || {
        let state = heap.lock();
        Vec::from_iter(addrs.iter().filter_map(|&addr| Some(candidate(&state, addr)?.base)))
    };
    if bases().is_empty() {
        return Ok(());
    }
    heap.note_ranges();
    // No mover holds an allocation in the session that this returns (M1).
    let ((), _session) =
        pager.with_mover(|mover| mover.await_transfers(bases(), Direction::ToDevice))?;
    let mut state = heap.lock();
    for &addr in addrs {
        if let Some(mapping) = candidate(&state, addr)
            && state.records[mapping.record].is_at_rest()
            && state.reserve_record(&heap.table).is_some()
        {
            state.turn_into_range(heap, &mapping);
        }
    }
    Ok(())
}

/// Makes ranges of the allocations that would be ranges if they were new, as they may after the budget has changed.
pub(crate) fn page_large_by_parts(pager: &Pager) -> Result<()> {
    let (heap, mut bases) = (&*pager.heap, Vec::new());
    if heap.limits.spills {
        heap.lock().for_each_mapping(&heap.table, |mapping, _| {
            bases.extend(heap.limits.is_paged_by_parts(mapping.len_bytes).then_some(mapping.base));
        });
    }
    page_by_parts(pager, &bases)
}

/// Like [`page_by_parts`], for a new allocation that nobody else knows yet.
pub(crate) fn page_new_by_parts(Pager { heap, scheduler, .. }: &Pager, base: u64) {
    heap.note_ranges();
    let (_session, mut state) = (scheduler.session(), heap.lock());
    if let Some(mapping) = heap.table.lookup(base).filter(|it| state.may_become_range(it))
        && state.records[mapping.record].is_at_rest()
        && state.reserve_record(&heap.table).is_some()
    {
        state.turn_into_range(heap, &mapping);
    }
}

/// Allocates more than one buffer can hold. The budgets must have room for it, and for all such allocations in full.
pub(crate) fn allocate_range(
    pager: &Pager,
    len_bytes: u64,
    holder: Holder,
    label: Option<&str>,
) -> Result<Grant> {
    let heap = &*pager.heap;
    let promised_bytes = heap.lock().unstored_bytes;
    check_budgets(heap, promised_bytes + len_bytes, || format!("{len_bytes} bytes requested"))
        .inspect_err(|_| heap.lock().observers.refused(len_bytes))?;
    let grant = add_range(heap, len_bytes, (holder, Origin::BY_PARTS), None)?;
    // The call fails only if another thread has guessed the address and freed it.
    label.into_iter().for_each(|label| _ = pager.allocator.set_label(grant.base, label));
    Ok(grant)
}

/// The place of a byte in an allocation that is paged by parts.
#[cold]
pub(crate) fn place_in(heap: &Heap, allocation: Mapping, addr: u64) -> (BufferId, u64) {
    match heap.lock().ranges.storage_at(&heap.table, addr) {
        Some(segment) if segment.buffer != BufferId::SPILLED => {
            (segment.buffer, segment.offset_of(addr))
        }
        _ => (BufferId::SPILLED, addr - allocation.base),
    }
}
