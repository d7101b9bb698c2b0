//! Says when the reserved bytes are out of proportion to the live ones. `paging/proportion.rs` mends that.

use super::growth::Growth;
use super::release::Which;
use crate::heap::State;

/// The reserved bytes may be this many times the live ones, and two blocks more.
const MOST_TIMES_LIVE: u64 = 2;

/// Each tier of sizes has blocks of its own, so this many are never out of proportion.
const LEAST_BLOCKS: u64 = 3;

impl State {
    /// Where pages can be released, or memory is paged, other rules keep it in check.
    fn keeps_proportion(&self) -> bool {
        let limits = &self.pool.limits;
        limits.share_blocks
            && limits.page_bytes.is_none()
            && !self.pool.has_spilled
            && self.residency.planner.is_none()
    }

    /// Each allocation may take up to a unit of alignment more than its bytes.
    fn proportionate_bytes(&self, live_bytes: u64) -> u64 {
        let limits = &self.pool.limits;
        let padding_bytes = self.live_allocations * (limits.alignment + limits.padded(0, 1));
        (live_bytes + padding_bytes).saturating_mul(MOST_TIMES_LIVE)
            + 2 * limits.usual_block_bytes()
    }

    /// Whether a new block for `padded_bytes` would be within the budget, and out of proportion to the peak of the live bytes.
    pub fn overshoots(&self, padded_bytes: u64) -> bool {
        let limits = &self.pool.limits;
        let reserved_bytes =
            self.pool.reserved_bytes + padded_bytes.max(limits.usual_block_bytes());
        let most_bytes =
            self.proportionate_bytes(self.most_live_bytes().max(self.live_bytes + padded_bytes));
        // One block is kept in hand for the remnants that are gathered.
        self.keeps_proportion()
            && reserved_bytes
                > (most_bytes - limits.usual_block_bytes()).max(self.pool.tolerated_bytes)
            && reserved_bytes > LEAST_BLOCKS * limits.usual_block_bytes()
            && reserved_bytes <= limits.budget_bytes()
    }

    /// Whether much memory waits for queued work in blocks that have been given up.
    pub(super) fn is_far_ahead(&self) -> bool {
        self.keeps_proportion() && self.pool.retired_bytes > self.most_live_bytes() / 2
    }

    /// Whether the remnants of ranges may be what keeps the pool out of proportion to the bytes that are live now.
    pub fn has_stranded_space(&self) -> bool {
        self.keeps_proportion()
            && !self.ranges.segments.is_empty()
            && self.pool.reserved_bytes > self.proportionate_bytes(self.live_bytes)
    }
}

impl Growth<'_> {
    /// Ends an attempt to make way for `padded_bytes`. If that has not sufficed, the next is put off, since each looks at every chunk.
    pub fn settle_overshoot(&mut self, padded_bytes: u64) {
        let heap = &self.allocator.heap;
        heap.lock().pool.tolerated_bytes = 0;
        if heap.lock().pool.has_gap(padded_bytes) {
            return;
        }
        self.release_empty_blocks(Which::All);
        let mut state = heap.lock();
        if state.overshoots(padded_bytes) {
            state.pool.tolerated_bytes = (state.pool.reserved_bytes + padded_bytes) / 4 * 5;
        }
    }
}
