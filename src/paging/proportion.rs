//! Keeps the reserved bytes in proportion to the live ones where no budget does (P16).
//!
//! Two things let them drift apart: blocks that queued work keeps after the pool has given them up, and blocks that hold only
//! remnants. The first are waited for, and the second emptied. Nothing depends on either, so both wait only briefly, and ignore failures.

use super::compaction::Run;
use super::mover::{Interrupt, Mover, Obstacle, Step, WaitPolicy};
use super::pager::Pager;
use super::relocation::Purpose;
use crate::alloc::Which;
use crate::error::Result;
use crate::heap::State;
use crate::pool::{BlockSize, ChunkInfo};
use crate::schedule::Index;
use crate::space::Origin;

/// Why sparse blocks are emptied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    Growth,
    /// Only the remnants of ranges move, into as little memory as holds them.
    Trim,
}

/// Each try may find other work in its way: on the sources, and then on the targets.
const TRIES: usize = 3;

impl Pager {
    /// Makes way for a request that would take the pool out of proportion. Returns false if queued work keeps it from that.
    pub(super) fn restore_proportion(&self, padded_bytes: u64) -> Result<bool> {
        let overshoots = || self.heap.lock().overshoots(padded_bytes);
        while overshoots() {
            let Some(work) = self.scheduler.session().retirement_obstacle(Index::MAX)? else {
                break;
            };
            if !self.allocator.await_briefly(&[work])? {
                return Ok(false);
            }
            self.allocator.growth().release_empty_blocks(Which::Spent);
        }
        if overshoots() && !self.heap.limits.has_real_pointers {
            self.try_moves(|mover| mover.gather_remnants(Occasion::Growth));
        }
        self.allocator.growth().settle_overshoot(padded_bytes);
        Ok(true)
    }

    /// Runs moves that only save memory or time. They are left undone if they fail, or if a call or work in their way takes long.
    pub fn try_moves(&self, mut moves: impl FnMut(&mut Mover<'_>) -> Step<()>) {
        for _ in 0..TRIES {
            let Err(Interrupt::Wait(obstacles)) = self.with_mover_at_once(&mut moves) else {
                return;
            };
            let work = obstacles.into_iter().filter_map(|obstacle| match obstacle {
                Obstacle::Work(marker) => Some(marker),
                _ => None,
            });
            if !self.allocator.await_briefly(&Vec::from_iter(work)).unwrap_or(false) {
                return;
            }
        }
    }
}

impl Mover<'_> {
    pub fn without_waiting(&mut self, moves: impl FnOnce(&mut Self) -> Step<()>) -> Step<()> {
        let policy = std::mem::replace(&mut self.policy, WaitPolicy::GiveUp);
        let outcome = moves(self);
        self.policy = policy;
        outcome
    }

    /// Empties the blocks that are mostly free. They stay in the pool for the next request.
    pub fn gather_remnants(&mut self, occasion: Occasion) -> Step<()> {
        self.growth.release_empty_blocks(Which::All);
        self.heap.lock().release_slack();
        let (mut owners, mut blocked, mut arena) = (Vec::new(), Vec::new(), 0);
        let sparse = self.sparse_blocks(occasion)?;
        let mut session = self.scheduler.session();
        sparse.iter().for_each(|run| session.add_written(run.block, run.bytes.clone()));
        let obstacles = session.obstacles_of_move()?;
        drop(session);
        self.wait_for(obstacles.into_iter().map(Obstacle::Work))?;
        for run in &sparse {
            let (held, free) = self.hold_run(run.block, &run.bytes);
            owners.extend(held);
            blocked.extend(free);
            arena = self.heap.lock().pool.arena_of(run.block);
        }
        let size = if occasion == Occasion::Trim { BlockSize::Exact } else { BlockSize::Usual };
        let moved = self.await_arrivals(&mut owners).and_then(|()| {
            let (moves, _) = self.take_chunks(owners, (arena, size));
            self.relocate_whole(&moves, Purpose::Staging)
        });
        blocked.into_iter().for_each(|chunk| self.heap.lock().pool.release(chunk));
        moved
    }

    fn sparse_blocks(&self, occasion: Occasion) -> Result<Vec<Run>> {
        let (heap, usual_bytes) = (self.heap, self.heap.limits.usual_block_bytes());
        let is_remnant = |info: &ChunkInfo, state: &State| {
            state.movable(&heap.table, info).is_none_or(|it| it.origin == Origin::SEGMENT)
        };
        let sparse_run = |block| {
            let extents = self.extents(block);
            let run = Run::whole_block(block, &extents)
                .filter(|run| 2 * run.used_bytes <= run.bytes.end)?;
            let state = heap.lock();
            let is_wanted = occasion == Occasion::Growth
                || state.pool.chunks_of(block).all(|info| is_remnant(&info, &state));
            is_wanted.then_some(run)
        };
        let mut sparse = Vec::from_iter(self.blocks()?.into_iter().filter_map(sparse_run));
        // The fullest ordinary block takes in the others' remnants, or it would move again each time.
        let ordinary = (0..sparse.len()).filter(|&it| sparse[it].bytes.end <= usual_bytes);
        if let Some(fullest) = ordinary.max_by_key(|&it| sparse[it].used_bytes) {
            sparse.swap_remove(fullest);
        }
        Ok(sparse)
    }
}
