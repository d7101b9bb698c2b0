//! Spills only the end of a large victim, and takes that space back when the victim is needed whole again.

use std::ops::Range;

use super::holding::Held;
use super::mover::{Mover, Step};
use super::relocation::Purpose;
use crate::forecast::Stage;
use crate::heap::{HostCopy, Location, State};
use crate::space::{BufferId, Mapping, Origin};

/// A victim may be cut if it has more than this part of the budget, and twice the request.
const LARGE_PART: u64 = 8;

/// A tail is at least this part of its victim, or small requests would leave a segment each.
const LEAST_TAIL_PART: u64 = 16;

impl State {
    /// A loop whose tensors change their shape cannot be planned. So a tensor is cut only once, and one that the loop allocates not
    /// at all, unless it takes most of the device.
    fn may_cut(&self, victim: &Mapping) -> bool {
        let (budget_bytes, residency) = (self.pool.limits.budget_bytes(), &self.residency);
        let was_rejoined = victim.origin == Origin::SEGMENT
            && self.ranges.segment_at(victim.base).is_some_and(|id| {
                residency.traffic.restored_bytes < self.ranges.segments[id].whole_until
            });
        let is_new = residency.planner.as_ref().is_some_and(|it| it.saw_allocation(victim.base));
        let is_settled = !matches!(
            self.records[victim.record].location(),
            Location::Unwritten { .. } | Location::Device { copy: HostCopy::InTransfer, .. }
        );
        let least_bytes = budget_bytes / if was_rejoined || is_new { 2 } else { LARGE_PART };
        victim.len_bytes > least_bytes
            && is_settled
            && !residency.planner.as_ref().is_some_and(|it| it.has_loop())
    }
}

impl<'a> Mover<'a> {
    /// Replaces a victim with its tail, if it is much larger than a request for `padded_bytes`, which can then have that space.
    pub(super) fn only_tail(&self, victim: Held<'a>, padded_bytes: u64) -> Option<Held<'a>> {
        let (heap, whole @ Mapping { base, len_bytes, .. }) = (self.heap, victim.mapping);
        let tail_bytes = heap.limits.chunk_bytes(padded_bytes).max(len_bytes / LEAST_TAIL_PART);
        if tail_bytes > len_bytes / 2 || !heap.lock().may_cut(&whole) {
            return Some(victim);
        }
        drop(victim);
        heap.note_ranges();
        let at = base + len_bytes - tail_bytes;
        let at = at - heap.limits.padding(at);
        let has_cut = self.between_calls(|state| {
            if let Some(whole) =
                heap.table.get(base, whole.record).filter(|it| state.may_become_range(it))
                && state.records[whole.record].is_at_rest()
                && state.reserve_record(&heap.table).is_some()
            {
                state.turn_into_range(heap, &whole);
            }
            let id = state
                .ranges
                .segment_at(at)
                .filter(|&id| state.ranges.segments[id].mapping.base == base);
            let parts = id.and_then(|id| state.cut_segment(heap, id, at));
            // The mover may start again before the tail has left, and must then choose it again.
            for (id, stage) in parts.into_iter().flatten().zip([Stage::Resident, Stage::Leaving]) {
                state.ranges.segments[id].is_cut = true;
                let usage = state.record_of(id).usage;
                state.residency.forecast.iter_mut().for_each(|it| it.set_stage(usage, stage));
            }
            parts.is_some()
        });
        self.hold_resident(if has_cut { at } else { base })
    }

    /// Spills what follows a segment in its block, if the segment has most of `run` and could then grow over the rest in place.
    pub fn clear_behind(&mut self, run: &Range<u64>) -> Step<()> {
        let heap = self.heap;
        let occupants = self.between_calls(|state| {
            let head = &state.ranges.segments[state.ranges.segment_at(run.start)?];
            let (Mapping { buffer, .. }, end) = (head.mapping, head.mapping.addresses().end);
            let is_tail = heap.limits.spills && head.is_cut && buffer != BufferId::SPILLED;
            (is_tail && end < run.end && run.end - end <= end.saturating_sub(run.start))
                .then_some(())?;
            let bytes = head.mapping.offset_of(end)..head.mapping.offset_of(run.end);
            let has_own = state
                .ranges
                .segments_in(&(end..run.end))
                .into_iter()
                .any(|id| !state.record_of(id).location().is_spilled());
            (!has_own
                && heap.limits.padding(end) == 0
                && bytes.end <= state.pool.counted_bytes(buffer))
            .then_some(())?;
            state.hold_all_in(heap, buffer, &bytes)
        });
        match self.move_to_host(&occupants.unwrap_or_default(), Purpose::Paging) {
            Err(interrupt) if interrupt.is_out_of_memory() => Ok(()),
            moved => moved,
        }
    }
}
