//! Takes idle memory out of the pool. The caller releases its buffers and pages.

use std::ops::Range;

use crate::heap::{Heap, State};
use crate::pool::{Arena, BlockSize, ChunkId, IdlePages};
use crate::space::BufferId;

/// A chunk that has been taken, and where it is.
pub(crate) struct Taken {
    pub chunk: ChunkId,
    pub block: BufferId,
    pub bytes: Range<u64>,
}

impl State {
    pub fn taken(&self, chunk: ChunkId) -> Taken {
        Taken { chunk, block: self.pool.locate(chunk).0, bytes: self.pool.bytes_of(chunk) }
    }

    fn give_up(&mut self, block: BufferId) {
        let start = self.pool.give_up(block);
        self.space.remove_buffer(block, start);
    }
}

impl Heap {
    /// Whether some block is empty and cannot be used again.
    pub fn has_spent_blocks(&self) -> bool {
        self.lock().pool.has_spent_blocks()
    }

    /// Takes out a batch of the spent blocks, and with `all` of the empty ones too. They count as reserved until
    /// [`Self::note_released`].
    pub fn take_empty_blocks(&self, all: bool) -> Vec<BufferId> {
        let mut state = self.lock();
        let blocks = state.pool.take_empty_blocks(all);
        blocks.iter().for_each(|&block| state.give_up(block));
        blocks
    }

    pub fn note_released(&self, block: BufferId) {
        self.lock().pool.note_released(block);
    }

    /// What is reserved only because work on it has not ended.
    pub fn retired_bytes(&self) -> u64 {
        self.lock().pool.retired_bytes
    }

    /// What is reserved and not live.
    pub fn unused_bytes(&self) -> u64 {
        let state = self.lock_settled();
        state.pool.reserved_bytes.saturating_sub(state.live_bytes - state.residency.absent_bytes)
    }

    /// The size of the block to make for `padded_bytes`, and how much to release first.
    pub fn prepare_growth(&self, padded_bytes: u64) -> (BlockSize, u64) {
        let State { pool, live_bytes, peak_live_bytes, .. } = &mut *self.lock_settled();
        let size = pool.block_size(padded_bytes, *peak_live_bytes);
        let plan = self.limits.plan(padded_bytes, size, self.limits.budget_bytes);
        let incoming_bytes = plan.map_or(0, |plan| plan.counted_bytes);
        (size, pool.excess(*peak_live_bytes, *live_bytes + padded_bytes, incoming_bytes))
    }

    /// How much to release, after pages were committed.
    pub fn excess(&self) -> u64 {
        let State { pool, peak_live_bytes, .. } = &mut *self.lock();
        pool.excess(*peak_live_bytes, 0, 0)
    }

    pub fn note_shed(&self) {
        self.lock().pool.note_shed();
    }

    pub fn note_peak(&self) {
        self.lock().pool.note_peak();
    }

    /// The most calls of [`Self::take_oldest_empty`] and [`Self::take_idle_pages`] that can find something new.
    pub fn idle_steps(&self) -> (usize, usize) {
        self.lock().pool.idle_steps()
    }

    /// Takes all of the block that has been empty longest, and says what it counts and whose it is.
    pub fn take_oldest_empty(
        &self,
        steps: &mut usize,
        wanted_bytes: u64,
    ) -> Option<(Taken, u64, Arena)> {
        let mut state = self.lock();
        let (chunk, counted_bytes) = state.pool.take_oldest_empty(steps, wanted_bytes)?;
        let taken = state.taken(chunk);
        let arena = state.pool.arena_of(taken.block);
        Some((taken, counted_bytes, arena))
    }

    /// Takes out a block of [`Self::take_oldest_empty`]. It counts as reserved until [`Self::note_released`].
    pub fn give_up(&self, block: BufferId) {
        self.lock().give_up(block);
    }

    pub fn take_idle_pages(&self) -> Vec<IdlePages> {
        self.lock().pool.take_idle_pages()
    }

    pub fn return_idle_pages(&self, idle: &IdlePages, released: Vec<Range<u64>>) {
        self.lock().pool.return_idle_pages(idle, released);
    }

    /// Gives back the memory that the tables no longer need.
    pub fn shrink_tables(&self) {
        let state = &mut *self.lock_settled();
        state.space.shrink(&self.table, &mut state.records);
        state.pool.shrink_tables();
        state.residency.forecast.iter_mut().for_each(|forecast| forecast.shrink());
        state.checked_records = 0;
    }
}
