//! Empties the blocks and the parts of blocks that a compaction has chosen.

use std::collections::BinaryHeap;
use std::ops::Range;

use super::compaction::{Extent, Occupancy, Run};
use super::holding::Held;
use super::mover::{Mover, Obstacle, Step};
use super::pager::Pager;
use super::relocation::Purpose;
use crate::error::{Error, ErrorKind, Result};
use crate::headroom::check_room;
use crate::heap::{Direction, overlaps};
use crate::plan::Planner;
use crate::pool::{Arena, BlockSize, ChunkId, ChunkInfo, Search};
use crate::space::{BufferId, Origin};

/// An allocation, and the chunk that has been taken for it.
type Move<'a> = (Held<'a>, ChunkId);

impl Pager {
    /// Empties sparse blocks and releases them, with all empty ones. Returns the bytes moved, which are at
    /// most `most_bytes`.
    pub fn compact(&self, most_bytes: u64) -> Result<u64> {
        let limits = &self.heap.limits;
        if limits.has_real_pointers {
            return self.allocator.trim().map(|()| 0);
        }
        let is_sparse =
            |run: &Run| limits.block_for(run.used_bytes) + run.bytes.end / 16 <= run.bytes.end;
        let mut moved_bytes = 0;
        self.with_mover(|mover| {
            mover.ask_planner(Planner::give_up);
            self.heap.lock().release_slack();
            mover.release_empty_blocks()?;
            let whole = |block| Run::whole_block(block, &mover.extents(block));
            let blocks = mover.blocks()?.into_iter().filter_map(whole).collect();
            mover.release_blocks(blocks, 0, &mut moved_bytes, |run, moved_bytes| {
                is_sparse(run) && run.used_bytes <= most_bytes - moved_bytes
            })
        })?;
        self.heap.check_invariants();
        Ok(moved_bytes)
    }
}

impl<'a> Mover<'a> {
    /// The pool's own blocks. It fails if the host has no memory to plan a move among them.
    pub(super) fn blocks(&self) -> Result<Vec<BufferId>> {
        // A plan keeps three lists of blocks, and each may have doubled.
        const PLAN_BYTES_PER_BLOCK: usize = 256;
        let pool = &self.heap.lock().pool;
        check_room(pool.blocks().count() * PLAN_BYTES_PER_BLOCK)?;
        Ok(pool.blocks().map(|(block, _)| block).collect())
    }

    /// A block's chunks in order. There are none once it has been taken out of the pool.
    pub(super) fn extents(&self, block: BufferId) -> Vec<Extent> {
        let (state, limits) = (self.heap.lock(), &self.heap.limits);
        let mut extents = Vec::new();
        for info in state.pool.chunks_of(block) {
            match state.movable(&self.heap.table, &info) {
                // In a block that cannot be shared, the bytes that a segment has lost stay in its chunk.
                Some(it) if it.origin == Origin::SEGMENT && !limits.share_blocks => {
                    let padded_bytes = limits.padded(it.len_bytes + limits.padding(it.base), 1);
                    let used_bytes = limits.block_for(padded_bytes).min(info.len_bytes);
                    extents.extend([
                        (used_bytes, Occupancy::Movable),
                        (info.len_bytes - used_bytes, Occupancy::Free),
                    ]);
                }
                Some(_) => extents.push((info.len_bytes, Occupancy::Movable)),
                None if info.owner.is_none() => extents.push((info.len_bytes, Occupancy::Free)),
                None => extents.push((info.len_bytes, Occupancy::Fixed)),
            }
        }
        extents
    }

    /// Empties the allowed blocks that gain most, until at most `target_bytes` are reserved. `is_allowed` also
    /// gets `moved_bytes`, to which this adds.
    pub(super) fn release_blocks(
        &mut self,
        blocks: Vec<Run>,
        target_bytes: u64,
        moved_bytes: &mut u64,
        is_allowed: impl Fn(&Run, u64) -> bool,
    ) -> Step<()> {
        let heap = self.heap;
        let excess = || heap.counts().reserved_bytes.saturating_sub(target_bytes);
        let mut queue: BinaryHeap<_> =
            blocks.iter().map(|run| (run.worth(excess()), run.block)).collect();
        while let Some((earlier_worth, block)) = queue.pop()
            && excess() > 0
        {
            let extents = self.extents(block);
            let run = Run::whole_block(block, &extents).filter(|run| is_allowed(run, *moved_bytes));
            let Some(run) = run else { continue };
            // A full block gains only if some of it fits the gaps of others.
            let can_drain = || {
                let used = extents.iter().filter(|extent| extent.1 != Occupancy::Free);
                used.map(|extent| extent.0)
                    .min()
                    .is_some_and(|smallest| heap.lock().pool.has_gap(smallest))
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

    /// Empties a part of a block. Its allocations go to gaps elsewhere, or to a new block of just their size.
    /// If the budget does not allow that yet, they wait on the host until their old space is free, or with
    /// `release` until their block is gone.
    pub(super) fn evacuate(
        &mut self,
        block: BufferId,
        bytes: Range<u64>,
        release: bool,
    ) -> Step<()> {
        let mut session = self.scheduler.session();
        session.add_written(block, bytes.clone());
        let obstacles = session.obstacles_of_move()?;
        drop(session);
        self.wait_for(obstacles.into_iter().map(Obstacle::Work))?;

        let (owners, blocked) = self.hold_run(block, &bytes);
        let arena = self.heap.lock().pool.arena_of(block);
        let policy = self.policy;
        let staged = self.clear_out(owners, arena);
        blocked.into_iter().for_each(|chunk| self.heap.lock().pool.release(chunk));
        let restored = staged.and_then(|staged| {
            if release || !self.heap.limits.share_blocks {
                self.release_empty_blocks()?;
            }
            self.bring_back(staged, arena)
        });
        self.policy = policy;
        restored
    }

    /// Holds the allocations that can move out of a part of a block. It also takes and returns the free
    /// chunks there, so that nothing moves into them.
    pub(super) fn hold_run(
        &self,
        block: BufferId,
        bytes: &Range<u64>,
    ) -> (Vec<Held<'a>>, Vec<ChunkId>) {
        let (mut owners, mut blocked) = (Vec::new(), Vec::new());
        let is_within =
            |info: &ChunkInfo| overlaps(&(info.offset..info.offset + info.len_bytes), bytes);
        self.between_calls(|state| {
            for info in Vec::from_iter(state.pool.chunks_of(block).filter(is_within)) {
                if info.owner.is_none() {
                    state.pool.take_whole(info.chunk);
                    blocked.push(info.chunk);
                } else if let Some(mapping) = state.movable(&self.heap.table, &info) {
                    owners.push(Held::new(self.heap, state, mapping));
                }
            }
        });
        (owners, blocked)
    }

    /// Waits for the transfers of `owners` (M4), and keeps those that then still have a chunk.
    pub(super) fn await_arrivals(&self, owners: &mut Vec<Held<'a>>) -> Step<()> {
        self.await_transfers(owners.iter().map(|held| held.mapping.base), Direction::ToDevice)?;
        owners.retain(|held| held.has_chunk(&self.heap.lock()));
        Ok(())
    }

    /// Moves each allocation elsewhere on the device, or else to the host. Returns those on the host.
    fn clear_out(&mut self, mut owners: Vec<Held<'a>>, arena: Arena) -> Step<Vec<Held<'a>>> {
        self.await_arrivals(&mut owners)?;
        owners.sort_by_key(|held| std::cmp::Reverse(held.padded_bytes));
        let (moves, left) = self.take_chunks(owners, (arena, BlockSize::Exact));
        self.relocate_whole(&moves, Purpose::Staging)?;
        let mut left = left?;
        if !left.is_empty() {
            self.make_host_room(&left, self.exchanged_bytes)?;
            self.stage(&left, Purpose::Staging)?;
            left.retain(|held| held.location(&self.heap.lock()).is_some());
        }
        Ok(left)
    }

    fn bring_back(&mut self, staged: Vec<Held<'a>>, arena: Arena) -> Step<()> {
        if staged.is_empty() {
            return Ok(());
        }
        let (moves, left) = self.take_chunks(staged, (arena, BlockSize::Exact));
        self.relocate_whole(&moves, Purpose::Staging)?;
        if !left?.is_empty() {
            let message = "could not allocate a new block after releasing one of the same size";
            let refusal = self.growth.refusal.take();
            let error = refusal.unwrap_or_else(|| Error::new(ErrorKind::OutOfMemory, message));
            return Err(error.context("some memory waits on the host").into());
        }
        self.heap.lock().drop_copies_beyond_budget();
        Ok(())
    }

    /// Takes chunks in gaps and in one new block, and also returns the allocations that found none. All are taken
    /// before anything moves, or the space that one allocation leaves could go to the next.
    pub(super) fn take_chunks(
        &mut self,
        owners: Vec<Held<'a>>,
        (arena, size): (Arena, BlockSize),
    ) -> (Vec<Move<'a>>, Result<Vec<Held<'a>>>) {
        let limits = &self.heap.limits;
        let (mut moves, mut others) = (Vec::new(), Vec::new());
        for held in owners {
            let own = if limits.is_dedicated(held.padded_bytes) || !limits.share_blocks {
                self.growth.add_block(held.padded_bytes, arena, BlockSize::Exact)
            } else {
                Ok(None)
            };
            match own {
                Ok(Some(chunk)) => moves.push((held, chunk)),
                Ok(None) => others.push(held),
                Err(error) => return (moves, Err(error)),
            }
        }
        let mut left = self.take_gaps(others, &mut moves);
        let sizes =
            left.iter().map(|held| held.padded_bytes.max(1).next_multiple_of(limits.alignment));
        let added = match sizes.sum() {
            0 => Ok(None),
            padded_bytes => self.growth.add_block(padded_bytes, arena, size),
        };
        if let Ok(Some(chunk)) = added {
            self.heap.lock().pool.release(chunk);
            left = self.take_gaps(left, &mut moves);
        }
        (moves, added.map(|_| left))
    }

    /// Returns the allocations that found no gap.
    fn take_gaps(&self, owners: Vec<Held<'a>>, moves: &mut Vec<Move<'a>>) -> Vec<Held<'a>> {
        let mut left = Vec::new();
        for held in owners {
            match self.take_chunk(Search::LastResort, held.padded_bytes) {
                Some(chunk) => moves.push((held, chunk)),
                None => left.push(held),
            }
        }
        left
    }
}
