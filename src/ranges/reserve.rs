//! Reserves ranges, declares their regions, and names them in errors.

use std::ops::Range;

use crate::addr::VAddr;
use crate::alloc::Which;
use crate::backend::Sparse;
use crate::error::{AllocationName, Error, Result};
use crate::headroom::no_memory_for_tables;
use crate::heap::{
    Change, Grant, Heap, Holder, Location, PageTraits, Record, Region, Reserved, len_of,
};
use crate::paging::Pager;
use crate::space::{BufferId, Mapping, Origin};
use crate::sync::Arc;

pub(crate) fn reserve_range(pager: &Pager, len_bytes: u64, holder: Holder) -> Result<Grant> {
    let Pager { heap, scheduler, allocator } = pager;
    if !heap.limits.has_real_pointers {
        return add_range(heap, len_bytes, (holder, Origin::RESERVED), None);
    }
    let mut growth = allocator.growth();
    // Ranges that were freed may still have all the addresses.
    growth.release_empty_blocks(Which::Spent);
    let headroom = growth.reserve_tables()?;
    let with_gap = len_bytes.max(1).next_multiple_of(heap.limits.alignment) + heap.limits.alignment;
    let Sparse { buffer, page_bytes, is_readable } =
        scheduler.backend.create_sparse_buffer(with_gap)?;
    drop(headroom);
    let start = buffer.handle().0;
    let block = scheduler.session().add_block(buffer, len_bytes.max(1));
    add_range(
        heap,
        len_bytes,
        (holder, Origin::RESERVED),
        Some((block, start, PageTraits { page_bytes, is_readable })),
    )
}

/// Gives a range its addresses. With real pointers they are those of a `sparse` block that the scheduler knows already.
pub(super) fn add_range(
    heap: &Heap,
    len_bytes: u64,
    (holder, origin): (Holder, Origin),
    sparse: Option<(BufferId, u64, PageTraits)>,
) -> Result<Grant> {
    heap.note_ranges();
    let mut state = heap.lock_settled();
    let (buffer, location, addresses) = match sparse {
        Some((block, start, PageTraits { page_bytes, .. })) => {
            let chunk =
                state.pool.add_sparse_block(block, start..start + len_bytes.max(1), page_bytes);
            let addresses = state.pool.addresses_of(chunk);
            state.space.add_buffer(addresses.clone(), block, None);
            (block, Location::Pages { chunk }, addresses)
        }
        None => (BufferId::RESERVED, Location::Segments, 0..0),
    };
    if state.reserve_record(&heap.table).is_none() {
        location.chunk().into_iter().for_each(|chunk| state.pool.release(chunk));
        return Err(no_memory_for_tables());
    }
    let record = state.records.insert(Record::new(location, 0, holder));
    let base = addresses.start;
    let mapping = Mapping { base, len_bytes, buffer, offset: 0, record, generation: 0, origin };
    let Some(base) = state.space.insert(&heap.table, mapping, addresses) else {
        state.remove_record(record);
        return Err(state.space.exhausted(len_bytes));
    };
    let mapping = heap.table.get(base, record).expect("it was just published");
    let range = Reserved::new(mapping, sparse.map(|(_, _, traits)| traits));
    state.ranges.all.insert(base, range);
    state.note_stored(base, len_bytes, 0);
    state.note_peak_live();
    state.live_allocations += 1;
    let change = if origin == Origin::RESERVED {
        Change::Reserve { len_bytes }
    } else {
        Change::Allocate { len_bytes, alignment: 1, stream: None, label: None }
    };
    state.observers.changed(base, change);
    Ok(Grant { base: VAddr::new(base), record, origin: Origin::HEAP, is_alone: true })
}

/// The reserved range that holds `addr`, if any does.
#[inline]
pub(crate) fn range_at(heap: &Heap, addr: VAddr) -> Option<Mapping> {
    heap.may_have_ranges().then(|| heap.decode(addr, 0).ok())?.filter(Mapping::is_reserved)
}

/// The range that holds `len_bytes` at `addr`. The error for other memory names `call`.
pub(crate) fn decode_reserved(
    heap: &Heap,
    addr: VAddr,
    len_bytes: u64,
    call: &str,
) -> Result<Mapping> {
    heap.check_process()?;
    let mapping = heap.decode(addr, len_bytes)?;
    if mapping.origin == Origin::RESERVED {
        return Ok(mapping);
    }
    let (name, device) = (heap.name_of(&mapping), &heap.device);
    Err(Error::invalid(format!(
        "{call} needs memory from `reserve`, and {name} on {device} is not"
    )))
}

pub(crate) fn declare_region(
    heap: &Heap,
    addr: VAddr,
    len_bytes: u64,
    label: Option<&str>,
) -> Result<()> {
    let (range, mut state) = loop {
        let range = decode_reserved(heap, addr, len_bytes, "a region")?;
        let state = heap.lock();
        if state.ranges.get(&range).is_some() {
            break (range, state);
        }
    };
    if len_bytes == 0 {
        return Err(Error::invalid(format!("the region at {addr} cannot be empty")));
    }
    let (range, start) = (state.ranges.around_mut(range.base), addr.get());
    let change = Change::Region { len_bytes, label };
    let (addresses, label) = (start..start + len_bytes, label.map(Arc::from));
    let earlier = range.regions.overlapping(&addresses).next();
    if let Some(earlier) = earlier.and_then(|(earlier, _)| range.region_at(earlier.start)) {
        let new = AllocationName { base: addr, len_bytes, label }.as_region();
        return Err(Error::invalid(format!("{new} overlaps {}", earlier.as_region())));
    }
    range.regions.insert(addresses, Region { start, label });
    state.observers.changed(start, change);
    Ok(())
}

/// The bases of the segments in the region at `addr`, or without a region of the segment there. An allocation that fits the
/// device counts as a region.
pub(crate) fn segments_near(Pager { heap, scheduler, .. }: &Pager, addr: u64) -> Vec<u64> {
    let (_session, mut state) = (scheduler.session(), heap.lock());
    let region = state.ranges.around(addr).and_then(|range| {
        if range.mapping.origin == Origin::BY_PARTS
            && range.mapping.len_bytes <= heap.limits.budget_bytes()
        {
            Some(range.extent())
        } else {
            range.regions.get_key_value(&addr).map(|(addresses, _)| addresses.clone())
        }
    });
    region.iter().for_each(|region| state.cut_out_mapped(heap, region));
    // The unused part of a mapped file can have any size.
    let most_bytes =
        if region.is_some() { heap.limits.largest_bytes() } else { heap.limits.segment_bytes() };
    let segments = state.ranges.segments_in(&region.unwrap_or(addr..addr + 1)).into_iter();
    let fits = |it: &Mapping| it.len_bytes <= most_bytes || !state.is_only_mapped(it.record);
    segments.map(|id| state.ranges.segments[id].mapping).filter(fits).map(|it| it.base).collect()
}

/// Some bytes of a range, as errors name them.
pub(super) fn describe_bytes(heap: &Heap, range: &Mapping, addresses: &Range<u64>) -> String {
    let (len_bytes, start) = (len_of(addresses), VAddr::new(addresses.start));
    let region = heap.lock().ranges.get(range).and_then(|it| it.region_at(addresses.start));
    let region = region.map_or(String::new(), |it| format!("{} of ", it.as_region()));
    format!("{len_bytes} bytes at {start}, in {region}{}", heap.name_of(range))
}
