//! Takes storage from a range of pseudo-pointers. All of it needs the schedule lock (S3).

use std::ops::Range;

use crate::error::Result;
use crate::headroom::no_memory_for_tables;
use crate::heap::{Contents, Heap, SegmentId, State, overlap};
use crate::space::{BufferId, Mapping};

/// What a discard does to the resident bytes of a segment.
pub(crate) struct Discarded {
    pub segment: Mapping,
    pub addresses: Range<u64>,
    /// Whether they keep their storage, and so must be zeroed.
    pub is_kept: bool,
}

impl State {
    fn can_release(&self, id: SegmentId, addresses: &Range<u64>) -> bool {
        let Range { start, end } = self.ranges.segments[id].mapping.addresses();
        (addresses.start <= start || end <= addresses.end) && self.pin_in(id, addresses).is_none()
    }
}

impl Heap {
    /// Prepares a discard without changing any contents. `None` if some of its segments are not at rest.
    pub fn plan_discard(&self, addresses: &Range<u64>) -> Result<Option<Vec<Discarded>>> {
        let state = &mut *self.lock();
        let ids = state.ranges.segments_in(addresses);
        if !ids.iter().all(|&id| state.is_at_rest(id)) {
            return Ok(None);
        }
        if let [id] = ids[..]
            && !state.can_release(id, addresses)
        {
            let mapping = state.ranges.segments[id].mapping;
            if state.record_of(id).contents == Contents::Due {
                state.spill(&self.table, &mapping);
            }
            let is_resident = state.record_of(id).is_current_on_device();
            let at = addresses.start.next_multiple_of(if is_resident {
                self.limits.alignment
            } else {
                1
            });
            if (at > addresses.end || state.cut_segment(self, id, at).is_none()) && !is_resident {
                return Err(no_memory_for_tables());
            }
        }
        let discarded = |id: SegmentId| {
            let (segment, is_kept) =
                (state.ranges.segments[id].mapping, !state.can_release(id, addresses));
            let addresses = overlap(&segment.addresses(), addresses);
            (segment.buffer != BufferId::SPILLED).then_some(Discarded {
                segment,
                addresses,
                is_kept,
            })
        };
        Ok(Some(state.ranges.segments_in(addresses).into_iter().filter_map(discarded).collect()))
    }

    /// Releases what the plan did not keep. The rest must have been queued for zeroing.
    pub fn commit_discard(&self, addresses: &Range<u64>) {
        let state = &mut *self.lock();
        for id in state.ranges.segments_in(addresses) {
            match state.can_release(id, addresses) {
                true => state.trim_segment(self, id, addresses),
                false => state.residency.drop_copy(state.ranges.segments[id].mapping.record),
            }
        }
        if state.ranges.around(addresses.start).is_some() {
            state.ranges.around_mut(addresses.start).merged.remove(addresses.clone());
        }
    }
}
