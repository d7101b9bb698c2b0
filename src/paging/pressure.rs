//! Makes space by compacting and spilling.

use std::collections::BinaryHeap;

use super::compaction::{Compaction, Goal, Run, plan_compaction};
use super::holding::Held;
use super::mover::{Mover, Patience};
use super::operands::Operands;
use super::quota::Quota;
use super::victims::Wanted;
use crate::alloc::Pager;
use crate::error::{ErrorKind, Result};
use crate::heap::{Counts, Grant, Occupancy, PoolRequest};
use crate::pool::{Arena, ChunkId};

/// What may be moved for each byte of a request, before spilling counts as cheaper. A device's own memory is many
/// times faster than its link, and what is spilled must also come back.
const COMPACTED_PER_BYTE: u64 = 8;

/// Gaps of up to this part of the spilled bytes are left alone.
const TOLERATED_GAPS_PART: u64 = 16;

/// Space that is needed.
pub(crate) struct Need<'a> {
    pub padded_bytes: u64,
    pub arena: Arena,
    /// What may be spilled for it.
    pub victims: Wanted<'a>,
    /// What it is for, as an error says it.
    pub description: &'a str,
}

impl Pager {
    /// Real pointers are the memory's own addresses, so that memory cannot move.
    pub(crate) fn can_move(&self) -> bool {
        !self.heap.limits().has_real_pointers
    }

    /// Empties sparse blocks and releases them, with all empty ones. Returns the bytes moved, which are at
    /// most `most_bytes`.
    pub fn compact(&self, most_bytes: u64) -> Result<u64> {
        if !self.can_move() {
            return self.trim().map(|()| 0);
        }
        let limits = self.heap.limits();
        let is_sparse =
            |run: &Run| limits.block_for(run.used_bytes) + run.bytes.end / 16 <= run.bytes.end;
        let mut moved_bytes = 0;
        self.with_mover(|mover| {
            self.heap.release_spares();
            mover.release_empty_blocks()?;
            let whole = |(block, _)| Run::whole_block(block, &self.heap.extents(block));
            let blocks = self.heap.blocks()?.into_iter().filter_map(whole).collect();
            mover.release_blocks(blocks, 0, &mut moved_bytes, |run, moved_bytes| {
                is_sparse(run) && run.used_bytes <= most_bytes - moved_bytes
            })
        })?;
        self.heap.check_invariants();
        Ok(moved_bytes)
    }

    /// The last resort of an allocation.
    pub(crate) fn allocate_by_moving(
        &self,
        request: &PoolRequest<'_>,
        description: &str,
    ) -> Result<Grant> {
        let PoolRequest { padded_bytes, arena, .. } = *request;
        let victims = Wanted { operands: &Operands::default(), wait: 0, are_further: false };
        let need = Need { padded_bytes, arena, victims, description };
        let granted =
            self.with_mover(|mover| self.heap.allocate_in(request, mover.make_space(&need)?));
        granted.map(|(grant, _)| grant)
    }
}

impl<'a> Mover<'a> {
    pub fn make_space(&mut self, need: &Need<'_>) -> Result<ChunkId> {
        loop {
            // Where a call depends on it the pool is closed, so this count can only fall.
            let live = |counts: Counts| counts.live_allocations + counts.live_bytes;
            let live_before = live(self.heap.counts());
            match self.try_to_make_space(need) {
                // A free on another thread can make the attempt give up too soon.
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && live(self.heap.counts()) < live_before => {}
                outcome => return outcome,
            }
        }
    }

    fn try_to_make_space(&mut self, need: &Need<'_>) -> Result<ChunkId> {
        let (heap, padded_bytes, mut has_compacted) = (self.heap, need.padded_bytes, false);
        let mut is_thorough = false;
        let block_bytes = heap.limits().block_for(padded_bytes);
        loop {
            if let Some(chunk) = self.fit(padded_bytes, need.arena)? {
                return Ok(chunk);
            }
            let counts = heap.counts();
            let short_bytes = counts.shortage(padded_bytes.max(need.victims.operands.absent_bytes));
            let is_estimate = self.growth.refusal.is_some();
            let limit_bytes = if is_estimate { counts.reserved_bytes } else { counts.budget_bytes };
            let target_bytes = limit_bytes.saturating_sub(block_bytes);
            let excess_bytes = counts.reserved_bytes.saturating_sub(target_bytes);

            let mut quota = Quota::new(short_bytes, padded_bytes, counts.reserved_bytes);
            if heap.limits().is_dedicated(padded_bytes) {
                quota = quota.of_whole_blocks(counts.reserved_bytes);
                // A few gaps cost less traffic than the wait for a compaction costs time.
                let gap_bytes = counts.reserved_bytes - counts.resident_bytes();
                let are_few = gap_bytes <= counts.absent_bytes / TOLERATED_GAPS_PART;
                heap.note_gaps(if are_few { gap_bytes } else { 0 });
                let wanted_bytes =
                    excess_bytes.max(if short_bytes > 0 { quota.wanted_bytes } else { 1 });
                if are_few && !is_estimate && self.spill(need, Quota { wanted_bytes, ..quota })? {
                    continue;
                }
            }
            if short_bytes == 0 && !is_estimate && self.patience == Patience::GivesUp {
                // A compaction would wait for its copies.
                return Err(self.stop());
            }
            let plan = if short_bytes == 0 && self.patience != Patience::GivesUp && !has_compacted {
                let mut blocks = heap.blocks()?;
                // Each plan starts elsewhere, or the first blocks would be packed tight and the rest left sparse.
                let start = counts.traffic.moved_bytes.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
                let start = (start as usize).checked_rem(blocks.len()).unwrap_or(0);
                blocks.rotate_left(start);
                let blocks = blocks.into_iter().map(|(block, _)| (block, heap.extents(block)));
                let goal = Goal { gap_bytes: padded_bytes, excess_bytes, is_estimate };
                plan_compaction(blocks, &goal, is_thorough)
            } else {
                None
            };
            // Where memory is spilled anyway, a full pool would be compacted again and again.
            let is_costly = |&(cost, _): &(u64, _)| {
                counts.absent_bytes > 0 && cost > COMPACTED_PER_BYTE * padded_bytes
            };
            if heap.limits().spills
                && plan.as_ref().is_none_or(is_costly)
                && self.spill(need, quota)?
            {
                has_compacted = false;
                continue;
            }
            let compacted = match plan {
                Some((_, Compaction::Join(run))) => self.evacuate(run.block, run.bytes, false),
                Some((_, Compaction::Release(blocks))) => {
                    self.release_blocks(blocks, target_bytes, &mut 0, |_, _| true)
                }
                None => {
                    if short_bytes == 0 {
                        if let Some(chunk) = heap.take_spare(padded_bytes) {
                            return Ok(chunk);
                        } else if heap.release_spares() {
                            has_compacted = false;
                            continue;
                        }
                    }
                    let beyond_bytes =
                        (counts.reserved_bytes + block_bytes).saturating_sub(counts.budget_bytes);
                    let short_bytes = if short_bytes > 0 { short_bytes } else { beyond_bytes };
                    return Err(self.out_of_memory(need.description, short_bytes));
                }
            };
            match compacted {
                // The host may have no room for what would wait there, and yet some for a victim.
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory && self.spill(need, quota)? =>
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

    pub fn hold_victims(&self, wanted: Wanted<'_>, quota: Quota) -> Vec<Held<'a>> {
        self.between_calls(|heap| {
            heap.hold_victims(wanted, |candidates, host_bytes| quota.choose(candidates, host_bytes))
        })
    }

    /// Returns whether anything was spilled.
    fn spill(&mut self, need: &Need<'_>, quota: Quota) -> Result<bool> {
        let victims = self.hold_victims(need.victims, quota);
        let found_bytes: u64 = victims.iter().map(|held| held.mapping.len_bytes).sum();
        if found_bytes < quota.needed_bytes {
            drop(victims);
            return Err(self.out_of_memory(need.description, quota.needed_bytes - found_bytes));
        }
        self.move_to_host(&victims, true).map(|()| !victims.is_empty())
    }

    /// Empties the allowed blocks that gain most, until at most `target_bytes` are reserved. `is_allowed` also
    /// gets `moved_bytes`, to which this adds.
    fn release_blocks(
        &mut self,
        blocks: Vec<Run>,
        target_bytes: u64,
        moved_bytes: &mut u64,
        is_allowed: impl Fn(&Run, u64) -> bool,
    ) -> Result<()> {
        let heap = self.heap;
        let excess = || heap.counts().reserved_bytes.saturating_sub(target_bytes);
        let mut queue: BinaryHeap<_> =
            blocks.iter().map(|run| (run.worth(excess()), run.block)).collect();
        while let Some((earlier_worth, block)) = queue.pop().filter(|_| excess() > 0) {
            let extents = heap.extents(block);
            let run = Run::whole_block(block, &extents).filter(|run| is_allowed(run, *moved_bytes));
            let Some(run) = run else { continue };
            // A full block gains only if some of it fits the gaps of others.
            let can_drain = || {
                let used = extents.iter().filter(|extent| extent.1 != Occupancy::Free);
                used.map(|extent| extent.0).min().is_some_and(|smallest| heap.has_gap(smallest))
            };
            if run.worth(excess()) < earlier_worth {
                // Earlier moves have filled some of its gaps.
                queue.push((run.worth(excess()), block));
            } else if earlier_worth > 0 || can_drain() {
                let before = heap.counts().traffic.moved_bytes;
                let evacuated = self.evacuate(block, run.bytes, true);
                *moved_bytes += heap.counts().traffic.moved_bytes - before;
                evacuated?;
            }
        }
        Ok(())
    }
}
