//! Carries out the plan of a loop: makes its blocks, starts its moves, and puts tensors in their places. Whatever is in the way
//! is spilled. A tensor whose place is pinned goes wherever there is room.

use std::ops::Range;

use super::holding::Held;
use super::mover::{Interrupt, Mover, Step};
use super::pager::Pager;
use super::relocation::Purpose;
use crate::alloc::{DEVICE_ARENA, Granter, PoolRequest};
use crate::error::Result;
use crate::heap::State;
use crate::pages;
use crate::plan::{Action, Chore, Planner, Spot};
use crate::pool::{BlockSize, ChunkId};
use crate::space::{BufferId, Mapping};

/// If the blocks of a plan cannot be made, the next plan is smaller by at least this part.
const RETREAT_PART: u64 = 64;

/// `None` if the step failed. A plan's moves are early, so they are tried again when a call needs them, and reported then.
fn unless_failed<T>(step: Step<T>) -> Step<Option<T>> {
    match step {
        Err(wait @ Interrupt::Wait(_)) => Err(wait),
        step => Ok(step.ok()),
    }
}

impl Pager {
    /// Does the planner's chores, if this thread has any.
    pub fn follow_plan(&self) {
        if self.heap.limits.spills && self.heap.lock().poll_planner() {
            self.do_chores();
        }
    }

    pub(super) fn do_chores(&self) {
        let done = self.with_mover(|mover| {
            mover.keeps_order = true;
            while let Some(chore) = mover.ask_planner(Planner::next_chore).flatten() {
                match chore {
                    Chore::LayOut(blocks) => {
                        let has_blocks = unless_failed(mover.lay_out(&blocks))? == Some(true);
                        let mut state = self.heap.lock();
                        state.with_planner(|planner| planner.note_laid_out(has_blocks));
                        if !state.has_plan() {
                            state.pool.end_layout();
                        }
                    }
                    Chore::Move(base, action) => {
                        unless_failed(mover.make_move(base, action))?;
                        mover.ask_planner(Planner::finish_move);
                    }
                }
            }
            Ok(())
        });
        if done.is_err() {
            // A wait has failed, and would again.
            self.heap.lock().with_planner(Planner::give_up);
        }
    }

    /// Allocates at the place that the plan has for the request. `None` if it has none.
    pub(super) fn allocate_as_planned<T>(
        &self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
    ) -> Option<Result<T>> {
        let (heap, padded_bytes) = (&*self.heap, request.padded_bytes);
        self.follow_plan();
        let mut state = heap.lock();
        let spot =
            state.residency.planner.as_ref()?.spot_for(heap.limits.chunk_bytes(padded_bytes))?;
        let (block, bytes) = state.bytes_at(spot, padded_bytes)?;
        if !state.pool.is_closed
            && let Some(chunk) = state.pool.take_at(block, &bytes)
        {
            return Some(state.grant_taken(heap, chunk, request, grant));
        }
        drop(state);
        let granted = self.with_mover(|mover| {
            let chunk = mover.take_spot(spot, padded_bytes)?;
            Ok(chunk
                .map(|chunk| heap.lock().grant_taken(heap, chunk, request, grant))
                .transpose()?)
        });
        granted.map(|(granted, _session)| granted).transpose()
    }
}

impl<'a> Mover<'a> {
    pub(super) fn ask_planner<R>(&self, ask: impl FnOnce(&mut Planner) -> R) -> Option<R> {
        self.heap.lock().with_planner(ask)
    }

    /// Empties the device, and gives it blocks of these sizes. Returns whether it has them.
    fn lay_out(&mut self, sizes: &[u64]) -> Step<bool> {
        let (heap, blocks) = (self.heap, self.blocks()?);
        let residents = self.between_calls(|state| {
            let chunks = blocks.iter().flat_map(|&block| state.pool.chunks_of(block));
            let mappings = Vec::from_iter(chunks.filter_map(|it| state.movable(&heap.table, &it)));
            Vec::from_iter(mappings.into_iter().map(|it| Held::new(heap, state, it)))
        });
        self.move_to_host(&residents, Purpose::Paging)?;
        drop(residents);
        heap.lock().keep_blocks_of(sizes);
        self.release_empty_blocks()?;
        pages::trim_heap();
        let mut spare = heap.lock().pool.end_layout();
        for &len_bytes in sizes {
            let block = heap.lock().take_block_of(&mut spare, len_bytes);
            let block = match block {
                Some(block) => block,
                None => {
                    let added = self.growth.add_block(len_bytes, DEVICE_ARENA, BlockSize::Exact)?;
                    let Some(chunk) = added else { return Ok(self.retreat(sizes.iter().sum())) };
                    let pool = &mut heap.lock().pool;
                    let block = pool.locate(chunk).0;
                    pool.release(chunk);
                    block
                }
            };
            heap.lock().pool.keep(block);
        }
        Ok(true)
    }

    /// Lowers the capacity of later plans, after one of `capacity_bytes` has found pinned blocks or the driver in its way.
    fn retreat(&self, capacity_bytes: u64) -> bool {
        let state = &mut *self.heap.lock();
        let pool = &state.pool;
        let laid_out_bytes: u64 = pool.layout().iter().map(|&it| pool.counted_bytes(it)).sum();
        let room_bytes =
            pool.limits.budget_bytes().saturating_sub(pool.reserved_bytes - laid_out_bytes);
        state.residency.most_planned_bytes =
            room_bytes.min(capacity_bytes - capacity_bytes / RETREAT_PART);
        false
    }

    fn make_move(&mut self, base: u64, action: Action) -> Step<()> {
        let resident = self.hold_resident(base);
        let (Action::Fetch(spot) | Action::Vacate(spot)) = action else {
            return self.write_out(resident.as_slice(), Purpose::Paging);
        };
        if let Some(held) = resident {
            let place = self.heap.lock().bytes_at(spot, held.padded_bytes);
            let Mapping { buffer, offset, len_bytes, .. } = held.mapping;
            let is_within =
                |bytes: Range<u64>| bytes.start <= offset && offset + len_bytes <= bytes.end;
            if place.is_none_or(|(block, bytes)| block == buffer && is_within(bytes)) {
                return Ok(());
            }
            self.move_to_host(&[held], Purpose::Paging)?;
        }
        if let Action::Fetch(_) = action
            && let Some(held) =
                self.hold_absent(base).filter(|it| it.mapping.buffer == BufferId::SPILLED)
            && let Some(chunk) = self.take_spot(spot, held.padded_bytes)?
        {
            self.bring_in(&held, chunk)?;
            drop(held);
            self.heap.lock().note_prefetched(&self.heap.table, base);
        }
        Ok(())
    }

    /// The chunk that the plan has for an operand of the latest call, if it has one and that can be had.
    pub(super) fn take_planned(&mut self, held: &Held<'_>) -> Step<Option<ChunkId>> {
        let base = held.mapping.base;
        let Some(spot) = self.ask_planner(|it| it.spot_of(base)).flatten() else { return Ok(None) };
        let chunk = self.take_spot(spot, held.padded_bytes)?;
        // Another operand may take the place back, and the two must not do that for ever.
        self.ask_planner(|planner| planner.note_tried(base));
        Ok(chunk)
    }

    /// Takes a chunk at a spot, and spills what is there. `None` if some of that cannot move, or the host has no room for it.
    fn take_spot(&mut self, spot: Spot, padded_bytes: u64) -> Step<Option<ChunkId>> {
        let heap = self.heap;
        let found = self.between_calls(|state| {
            let (block, bytes) = state.bytes_at(spot, padded_bytes)?;
            let occupants = state.hold_all_in(heap, block, &bytes)?;
            Some((block, bytes, occupants))
        });
        let Some((block, bytes, occupants)) = found else {
            self.ask_planner(Planner::note_blocked);
            return Ok(None);
        };
        match self.move_to_host(&occupants, Purpose::Paging) {
            Err(interrupt) if interrupt.is_out_of_memory() => return Ok(None),
            moved => moved?,
        }
        drop(occupants);
        Ok(heap.lock().pool.take_at(block, &bytes))
    }
}

impl State {
    /// Keeps those of the pool's blocks from being released that a layout with these `sizes` can use.
    fn keep_blocks_of(&mut self, sizes: &[u64]) {
        self.pool.end_layout();
        let mut blocks = Vec::from_iter(self.pool.blocks().map(|(block, _)| block));
        for &len_bytes in sizes {
            let block = self.take_block_of(&mut blocks, len_bytes);
            block.into_iter().for_each(|block| self.pool.keep(block));
        }
    }

    fn take_block_of(&self, blocks: &mut Vec<BufferId>, len_bytes: u64) -> Option<BufferId> {
        let position = blocks.iter().position(|&it| self.pool.counted_bytes(it) == len_bytes)?;
        Some(blocks.swap_remove(position))
    }
}
