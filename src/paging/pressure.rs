//! Makes space by compacting and spilling.

use super::compaction::{Compaction, Goal, plan_compaction};
use super::mover::{Interrupt, Mover, Obstacle, Step, WaitPolicy};
use super::quota::Quota;
use super::relocation::Purpose;
use super::victims::Wanted;
use crate::alloc::Which;
use crate::error::Result;
use crate::heap::Counts;
use crate::plan::Planner;
use crate::pool::{Arena, BlockSize, ChunkId, Search};
use crate::schedule::Index;

/// How many bytes may be compacted for each byte of a request, before spilling counts as cheaper. A device's own memory is
/// many times faster than its link, and spilled bytes must also come back.
const COMPACTED_PER_BYTE: u64 = 8;

/// Gaps of up to this part of the spilled bytes are left alone.
const TOLERATED_GAPS_PART: u64 = 16;

/// Space that is needed.
pub(crate) struct Need<'a> {
    pub padded_bytes: u64,
    pub arena: Arena,
    /// Which allocations may be spilled for it.
    pub victims: Wanted<'a>,
    /// Its purpose, in the words of an error.
    pub description: &'a str,
}

impl Mover<'_> {
    /// Takes free space, also while the pool is closed.
    pub(super) fn take_chunk(&self, scope: Search, padded_bytes: u64) -> Option<ChunkId> {
        let pool = &mut self.heap.lock().pool;
        pool.reserve_chunks()?;
        pool.search(scope, padded_bytes)
    }

    /// Waits for some of the work that keeps retired blocks, and releases those that are then idle. Returns
    /// whether there was any.
    fn await_retired_block(&mut self) -> Step<bool> {
        let obstacle = self.scheduler.session().retirement_obstacle(Index::MAX)?;
        let was_busy = obstacle.is_some();
        self.wait_for(obstacle.map(Obstacle::Work))?;
        // Another thread may have seen work end since the blocks were retired.
        let reserved_bytes = self.heap.counts().reserved_bytes;
        self.growth.release_empty_blocks(Which::Spent);
        Ok(was_busy || self.heap.counts().reserved_bytes < reserved_bytes)
    }

    /// Releases every empty block, and waits for their work.
    pub(super) fn release_empty_blocks(&mut self) -> Step<()> {
        self.growth.release_empty_blocks(Which::All);
        while self.await_retired_block()? {}
        Ok(())
    }

    /// A chunk in a gap or in a new block, if there is one without moving anything.
    pub fn fit(&mut self, padded_bytes: u64, arena: Arena) -> Step<Option<ChunkId>> {
        if let Some(chunk) = self.take_chunk(Search::Everywhere, padded_bytes) {
            return Ok(Some(chunk));
        }
        self.growth.release_empty_blocks(Which::All);
        loop {
            self.growth.refusal = None;
            let chunk = self.growth.add_block(padded_bytes, arena, BlockSize::Usual)?;
            let chunk = chunk.or_else(|| self.take_chunk(Search::LastResort, padded_bytes));
            if chunk.is_some() || !self.await_retired_block()? {
                return Ok(chunk);
            }
        }
    }

    /// Takes a chunk, and compacts and spills as far as that needs.
    pub fn make_space(&mut self, need: &Need<'_>) -> Step<ChunkId> {
        loop {
            // Where a call depends on it the pool is closed, so this count can only fall.
            let live = |counts: Counts| counts.live_allocations + counts.live_bytes;
            let live_before = live(self.heap.counts());
            match self.try_to_make_space(need) {
                // A free on another thread can make the attempt give up too soon.
                Err(interrupt)
                    if interrupt.is_out_of_memory() && live(self.heap.counts()) < live_before => {}
                // The plan keeps its blocks, and pins may have divided them all.
                Err(interrupt) if interrupt.is_out_of_memory() && self.heap.lock().has_plan() => {
                    self.ask_planner(Planner::give_up);
                }
                outcome => return outcome,
            }
        }
    }

    fn try_to_make_space(&mut self, need: &Need<'_>) -> Step<ChunkId> {
        let (heap, padded_bytes) = (self.heap, need.padded_bytes);
        let (mut has_compacted, mut is_thorough) = (false, false);
        let block_bytes = heap.limits.block_for(padded_bytes);
        loop {
            if let Some(chunk) = self.fit(padded_bytes, need.arena)? {
                return Ok(chunk);
            }
            let counts = heap.counts();
            let short_bytes = counts.shortage(padded_bytes.max(need.victims.operands.absent_bytes));
            let is_estimate = self.growth.refusal.is_some();
            if is_estimate {
                let mut state = heap.lock();
                state.residency.most_planned_bytes = state.pool.note_peak();
            }
            let limit_bytes = if is_estimate { counts.reserved_bytes } else { counts.budget_bytes };
            let target_bytes = limit_bytes.saturating_sub(block_bytes);
            let excess_bytes = counts.reserved_bytes.saturating_sub(target_bytes);

            let mut quota = Quota::new(short_bytes, padded_bytes, counts.reserved_bytes);
            if heap.limits.is_dedicated(padded_bytes) {
                quota = quota.of_whole_blocks(counts.reserved_bytes);
                // A few gaps cost less traffic than the wait for a compaction costs time.
                let gap_bytes = counts.reserved_bytes - counts.resident_bytes();
                let are_few = gap_bytes <= counts.absent_bytes / TOLERATED_GAPS_PART;
                heap.lock().residency.gap_bytes = if are_few { gap_bytes } else { 0 };
                let wanted_bytes =
                    excess_bytes.max(if short_bytes > 0 { quota.wanted_bytes } else { 1 });
                if are_few
                    && !is_estimate
                    && self.spill_victims(need, Quota { wanted_bytes, ..quota })?
                {
                    continue;
                }
            }
            // A compaction waits for its copies.
            let may_compact = self.policy != WaitPolicy::GiveUp;
            if short_bytes == 0 && !is_estimate && !may_compact {
                return Err(Interrupt::Wait(Vec::new()));
            }
            let plan = if short_bytes == 0 && may_compact && !has_compacted {
                let goal = Goal { gap_bytes: padded_bytes, excess_bytes, is_estimate };
                self.plan(&goal, counts.traffic.moved_bytes, is_thorough)?
            } else {
                None
            };
            // Where memory is spilled anyway, a full pool would be compacted again and again.
            let is_costly = |&(cost, _): &(u64, _)| {
                counts.absent_bytes > 0 && cost > COMPACTED_PER_BYTE * padded_bytes
            };
            if heap.limits.spills
                && plan.as_ref().is_none_or(is_costly)
                && self.spill_victims(need, quota)?
            {
                has_compacted = false;
                continue;
            }
            let compacted = match plan {
                Some((_, Compaction::Join(run))) => self.evacuate(run.block, run.bytes, false),
                Some((_, Compaction::Release(blocks))) => {
                    self.release_blocks(blocks, target_bytes, &mut 0, |_, _| true)
                }
                None if short_bytes > 0 => return Err(self.no_room(need.description, short_bytes)),
                None => {
                    let mut state = heap.lock();
                    if let Some(chunk) = state.take_slack(padded_bytes) {
                        return Ok(chunk);
                    }
                    if state.release_slack() {
                        has_compacted = false;
                        continue;
                    }
                    let beyond_bytes =
                        (counts.reserved_bytes + block_bytes).saturating_sub(counts.budget_bytes);
                    return Err(self.no_room(need.description, beyond_bytes));
                }
            };
            match compacted {
                // The host may have no room to stage a compaction, and yet some for a victim.
                Err(interrupt)
                    if interrupt.is_out_of_memory() && self.spill_victims(need, quota)? =>
                {
                    continue;
                }
                compacted => compacted?,
            }
            // Another round is worth trying only after one that released something, or saw only some blocks.
            has_compacted = is_thorough && heap.counts().reserved_bytes >= counts.reserved_bytes;
            is_thorough = true;
        }
    }

    /// Plans from a block that `seed` picks, or the first blocks would be packed tight and the rest left sparse.
    fn plan(&self, goal: &Goal, seed: u64, is_thorough: bool) -> Result<Option<(u64, Compaction)>> {
        let mut blocks = self.blocks()?;
        let start = (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        let start = start.checked_rem(blocks.len()).unwrap_or(0);
        blocks.rotate_left(start);
        Ok(plan_compaction(
            blocks.into_iter().map(|block| (block, self.extents(block))),
            goal,
            is_thorough,
        ))
    }

    /// Returns whether anything was spilled.
    fn spill_victims(&mut self, need: &Need<'_>, quota: Quota) -> Step<bool> {
        let mut victims = self.hold_victims(need.victims, quota);
        let found_bytes: u64 = victims.iter().map(|held| held.mapping.len_bytes).sum();
        if found_bytes < quota.needed_bytes {
            return Err(self.no_room(need.description, quota.needed_bytes - found_bytes));
        }
        let is_any = !victims.is_empty();
        if victims.len() == 1 {
            let padded_bytes = need.padded_bytes.max(need.victims.operands.absent_bytes);
            victims = Vec::from_iter(self.only_tail(victims.remove(0), padded_bytes));
        }
        self.move_to_host(&victims, Purpose::Paging).map(|()| is_any)
    }
}
