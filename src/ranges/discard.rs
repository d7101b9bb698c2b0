//! Takes storage from a range, whose bytes then read as zero again.

use std::ops::Range;

use super::pages::discard_pages;
use super::zeroing::zero_uses;
use crate::error::Result;
use crate::headroom::no_memory_for_tables;
use crate::heap::{Direction, Heap, Location, SegmentId, State, overlap};
use crate::kernel::Access;
use crate::paging::{Mover, Pager};
use crate::schedule::{Session, Timeline, Use};
use crate::space::{BufferId, Mapping};

/// The effect of a discard on the resident bytes of a segment.
struct Discarded {
    segment: Mapping,
    addresses: Range<u64>,
    /// Whether the bytes keep their storage, and so must be zeroed.
    is_kept: bool,
}

/// Discards some checked `addresses` of a range, ordered as a write on `timeline`.
pub(crate) fn discard_storage(
    pager: &Pager,
    timeline: &Timeline,
    range: &Mapping,
    addresses: &Range<u64>,
) -> Result<()> {
    let Pager { heap, scheduler, allocator } = pager;
    if heap.limits.has_real_pointers {
        return discard_pages(allocator, timeline, range, addresses);
    }
    let mut session = scheduler.session();
    loop {
        let plan = heap.lock().plan_discard(&session, heap, addresses)?;
        let Some(parts) = plan else {
            drop(session);
            let await_rest = |mover: &mut Mover<'_>| {
                let bases = heap.lock().ranges.bases_in(addresses);
                mover.await_transfers(bases, Direction::ToHost)
            };
            session = pager.with_mover(await_rest)?.1;
            continue;
        };
        for part in parts.iter().filter(|part| part.is_kept) {
            session.add_use(Use::of_written_part(part.segment, &part.addresses));
        }
        for Discarded { segment, addresses, .. } in parts.iter().filter(|part| !part.is_kept) {
            session.add_written(
                segment.buffer,
                segment.offset_of(addresses.start)..segment.offset_of(addresses.end),
            );
        }
        let reaches = [(addresses.clone(), Access::Write)].into_iter();
        if session.is_admitted(false) && !session.meets_address_lease(reaches) {
            zero_uses(&mut session, timeline, range, addresses)?;
            heap.lock().commit_discard(&session, heap, addresses);
            return Ok(());
        }
        session.await_admission();
        session = scheduler.session();
    }
}

impl State {
    fn can_release(&self, id: SegmentId, addresses: &Range<u64>) -> bool {
        let Range { start, end } = self.ranges.segments[id].mapping.addresses();
        (addresses.start <= start || end <= addresses.end) && self.pin_in(id, addresses).is_none()
    }

    /// Prepares a discard without changing any contents. `None` if some of its segments are not at rest.
    fn plan_discard(
        &mut self,
        _: &Session<'_>,
        heap: &Heap,
        addresses: &Range<u64>,
    ) -> Result<Option<Vec<Discarded>>> {
        let ids = self.ranges.segments_in(addresses);
        if !ids.iter().all(|&id| self.record_of(id).is_at_rest()) {
            return Ok(None);
        }
        if let [id] = ids[..]
            && !self.can_release(id, addresses)
        {
            if let Location::Overwriting { .. } = self.record_of(id).location() {
                let mapping = self.ranges.segments[id].mapping;
                self.spill(&heap.table, &mapping);
            }
            let is_spilled = self.record_of(id).location().is_spilled();
            let at = addresses.start.next_multiple_of(if is_spilled {
                1
            } else {
                heap.limits.alignment
            });
            if (at > addresses.end || self.cut_segment(heap, id, at).is_none()) && is_spilled {
                return Err(no_memory_for_tables());
            }
        }
        let discarded = |id: SegmentId| {
            let segment = self.ranges.segments[id].mapping;
            let is_kept = !self.can_release(id, addresses);
            let addresses = overlap(&segment.addresses(), addresses);
            (segment.buffer != BufferId::SPILLED).then_some(Discarded {
                segment,
                addresses,
                is_kept,
            })
        };
        Ok(Some(self.ranges.segments_in(addresses).into_iter().filter_map(discarded).collect()))
    }

    /// Releases the bytes that the plan did not keep. The rest must have been queued for zeroing.
    fn commit_discard(&mut self, _: &Session<'_>, heap: &Heap, addresses: &Range<u64>) {
        for id in self.ranges.segments_in(addresses) {
            if self.can_release(id, addresses) {
                self.trim_segment(heap, id, addresses);
            } else {
                self.drop_copy(self.ranges.segments[id].mapping.record);
            }
        }
        if self.ranges.around(addresses.start).is_some() {
            self.ranges.around_mut(addresses.start).merged.remove(addresses.clone());
        }
    }
}
