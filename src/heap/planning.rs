//! Tells the planner what happens to allocations, and finds the places that it asks for.

use std::ops::Range;

use smallvec::SmallVec;

use super::record::Pins;
use super::state::State;
use crate::plan::{Effect, Planner, Sample, Space, Spot, Touch};
use crate::space::{BufferId, RecordId};

impl State {
    /// Starts the planner, if the device can follow a plan.
    pub fn note_shortage(&mut self) {
        if let Some(planner) = self.residency.idle_planner.take() {
            self.residency.planner = Some(planner);
        }
    }

    /// The bytes that a record at `base` takes of a block.
    pub fn chunk_bytes(&self, id: RecordId, base: u64) -> u64 {
        let (record, limits) = (&self.records[id], &self.pool.limits);
        limits.chunk_bytes(
            limits.padded(record.len_bytes + limits.padding(base), 1 << record.alignment_bits),
        )
    }

    pub fn touch(&self, id: RecordId, base: u64, effect: Effect) -> Touch {
        Touch { base, len_bytes: self.chunk_bytes(id, base), effect }
    }

    /// Tells the planner that a record at `base` has been allocated or is being freed.
    #[inline]
    pub fn note_lifetime(&mut self, id: RecordId, base: u64, effect: Effect) {
        if self.residency.planner.is_some() {
            self.note_call(&[self.touch(id, base, effect)]);
        }
    }

    #[inline(never)]
    pub fn note_call(&mut self, touches: &[Touch]) -> Option<Sample> {
        let residency = &mut self.residency;
        residency.least_pinned_bytes = residency.least_pinned_bytes.min(self.pinned_bytes);
        let most_bytes = self.pool.limits.budget_bytes().min(residency.most_planned_bytes);
        let least_bytes = most_bytes.saturating_sub(self.pinned_bytes);
        self.with_planner(|planner| {
            (!touches.is_empty()).then(|| planner.note_call(touches, least_bytes))
        })??
    }

    /// Foreign work uses its memory until the pins end, so that counts as a call too.
    pub fn note_unpinned(&mut self, pins: &Pins, writes: bool) {
        let (Some(_), Some(forecast)) = (&self.residency.planner, &self.residency.forecast) else {
            return;
        };
        let mut touches = SmallVec::<[Touch; 4]>::new();
        for &id in pins.records.iter().filter(|&&id| self.records[id].live_bytes() > 0) {
            let base = forecast.base_of(self.records[id].usage);
            if touches.iter().all(|it| it.base != base) {
                touches.push(self.touch(
                    id,
                    base,
                    if writes { Effect::Write } else { Effect::Read },
                ));
            }
        }
        self.note_call(&touches);
    }

    /// Runs `change` if there is a planner. If that ends its plan, the blocks become ordinary ones.
    pub fn with_planner<R>(&mut self, change: impl FnOnce(&mut Planner) -> R) -> Option<R> {
        let planner = self.residency.planner.as_mut()?;
        let (had_plan, result) = (planner.has_plan(), change(planner));
        if had_plan && !planner.has_plan() || !planner.has_loop() {
            self.pool.end_layout();
        }
        Some(result)
    }

    pub fn has_plan(&self) -> bool {
        self.residency.planner.as_ref().is_some_and(|planner| planner.has_plan())
    }

    /// Returns whether this thread should do the planner's chores before its next call.
    #[inline]
    pub fn poll_planner(&mut self) -> bool {
        let peak_bytes = self.most_live_bytes();
        let (residency, limits) = (&mut self.residency, &self.pool.limits);
        let Some(planner) = &mut residency.planner else { return false };
        planner.poll(|| {
            let pinned_bytes = std::mem::replace(&mut residency.least_pinned_bytes, u64::MAX);
            let most_bytes = limits.budget_bytes().min(residency.most_planned_bytes);
            let aligned = |len_bytes: u64| len_bytes - limits.padding(len_bytes);
            let capacity_bytes =
                aligned(most_bytes.saturating_sub(pinned_bytes.min(self.pinned_bytes)));
            let block_bytes = aligned(limits.largest_shared_bytes()).min(capacity_bytes);
            // A plan counts on room on the host for whatever it evicts.
            let evicted_bytes = peak_bytes.saturating_sub(residency.clean_bytes);
            (block_bytes > 0 && evicted_bytes <= residency.host_budget_bytes)
                .then_some(Space { capacity_bytes, block_bytes })
        })
    }

    /// The block and the bytes that `padded_bytes` would have at a spot of the layout.
    pub fn bytes_at(&self, spot: Spot, padded_bytes: u64) -> Option<(BufferId, Range<u64>)> {
        let block = *self.pool.layout().get(spot.block)?;
        let end = spot.offset + self.pool.limits.chunk_bytes(padded_bytes);
        (end <= self.pool.counted_bytes(block)).then_some((block, spot.offset..end))
    }
}
