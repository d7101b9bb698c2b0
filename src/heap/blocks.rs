//! Adding blocks to the pool, and taking empty ones out. The caller creates and releases their buffers.

use std::ops::Range;

use super::state::{Heap, Holder, PoolRequest, Space};
use crate::addr::VAddr;
use crate::error::Result;
use crate::headroom::Headroom;
use crate::pool::{Arena, BlockSize, ChunkId, Plan};
use crate::space::BufferId;

impl Heap {
    /// The block to create for `padded_bytes`, if the budget allows one.
    pub fn plan_block(&self, padded_bytes: u64, size: BlockSize) -> Option<Plan> {
        self.lock().pool.plan(padded_bytes, size)
    }

    /// Makes sure that the host has memory to track a new block in `arena`.
    pub fn reserve_block(&self, headroom: &Headroom, block: BufferId, arena: Arena) -> Result<()> {
        let mut state = self.lock();
        if let Space::Real(space) = &mut state.space {
            space.reserve_buffer(headroom, block)?;
        }
        headroom.reserve_slab(&mut state.records, 1)?;
        state.pool.reserve_chunks(headroom)?;
        state.pool.reserve_block(headroom, block, arena)
    }

    /// Adds a planned block, and takes a chunk of `padded_bytes` there. With real pointers the block's
    /// memory is at `start`.
    pub fn add_block(
        &self,
        (block, start): (BufferId, u64),
        plan: Plan,
        arena: Arena,
        padded_bytes: u64,
    ) -> ChunkId {
        let mut state = self.lock();
        if let Space::Real(space) = &mut state.space {
            space.add_buffer(block, start, plan.len_bytes + self.limits.alignment);
        }
        state.pool.add_block(block, plan, arena, padded_bytes)
    }

    pub fn has_real_memory_in(&self, range: &Range<u64>) -> bool {
        matches!(&self.lock().space, Space::Real(space) if space.overlaps(range))
    }

    /// Gives an address to a block that is the caller's.
    pub fn adopt(&self, block: BufferId, start: u64, len_bytes: u64) -> Result<VAddr> {
        let request = PoolRequest {
            len_bytes,
            alignment: 1,
            padded_bytes: len_bytes,
            arena: 0,
            holder: Holder::Raw,
            label: None,
            adopted: true,
        };
        let mut state = self.lock();
        if let Space::Real(space) = &mut state.space {
            space.add_buffer(block, start, len_bytes);
        }
        let chunk = state.pool.add_adopted_block(block);
        let grant = state.grant(&self.table, chunk, &request);
        grant.map(|grant| grant.base).ok_or_else(|| state.no_address(&request))
    }

    /// Whether some block is empty and cannot be used again.
    pub fn has_spent_blocks(&self) -> bool {
        self.lock().pool.has_spent_blocks()
    }

    /// Takes out the chosen arenas' empty blocks, and a batch of the spent ones. They count as reserved until
    /// [`Self::note_released`].
    pub fn take_empty_blocks(&self, chosen: Option<&dyn Fn(Arena) -> bool>) -> Vec<BufferId> {
        let mut state = self.lock();
        let blocks = state.pool.take_empty_blocks(chosen);
        if let Space::Real(space) = &mut state.space {
            blocks.iter().for_each(|&block| space.remove_buffer(block));
        }
        blocks
    }

    pub fn note_released(&self, len_bytes: u64) {
        self.lock().pool.note_released(len_bytes);
    }

    /// In debug builds, checks that the pool and the table agree with themselves and with the records.
    pub fn check_invariants(&self) {
        if !cfg!(debug_assertions) {
            return;
        }
        let state = self.lock();
        state.pool.check_invariants();
        let mut live_bytes = 0;
        self.for_each_mapping(&state, |mapping, record| {
            assert!(record.holder != Holder::Pins, "a freed allocation still decodes");
            live_bytes += mapping.len_bytes;
            if mapping.buffer != BufferId::SPILLED {
                let (block, start) = state.pool.locate(record.chunk);
                assert!(block == mapping.buffer && start <= mapping.offset, "a place is stale");
            }
        });
        assert_eq!(live_bytes, state.live_bytes + state.adopted_bytes);
    }
}
