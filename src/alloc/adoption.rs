//! Adding blocks to the pool, and taking empty ones out. The caller creates and releases their buffers.

use std::ops::Range;

use crate::addr::VAddr;
use crate::error::Result;
use crate::headroom::Headroom;
use crate::heap::{Heap, Holder, PoolRequest};
use crate::pool::{Arena, BlockSize, ChunkId, Plan};
use crate::space::{BufferId, Origin};

impl Heap {
    /// The block to create for `padded_bytes`, if the budget allows one. The budget is kept for it until
    /// [`Self::add_block`] or [`Self::cancel_plan`].
    pub fn plan_block(&self, padded_bytes: u64, size: BlockSize) -> Option<Plan> {
        self.lock().pool.plan(padded_bytes, size)
    }

    pub fn cancel_plan(&self) {
        self.lock().pool.planned_bytes = 0;
    }

    /// Makes sure that the host has memory to track a new block.
    pub fn reserve_block(&self, headroom: &Headroom, block: BufferId) -> Result<()> {
        let mut state = self.lock();
        state.grow_tables(&self.table, headroom)?;
        state.pool.reserve_block(headroom, block)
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
        let start = self.real_start(start);
        state.space.add_buffer(start..start + plan.len_bytes + self.limits.alignment, block, None);
        state.pool.add_block((block, start), plan, arena, padded_bytes)
    }

    pub fn has_real_memory_in(&self, range: &Range<u64>) -> bool {
        self.lock().space.has_buffer_in(range)
    }

    /// An opaque buffer's handle is no address, so its block starts at 0.
    fn real_start(&self, handle: u64) -> u64 {
        if self.limits.has_real_pointers { handle } else { 0 }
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
            origin: Origin::ADOPTED,
            segment: None,
        };
        let mut state = self.lock();
        let addresses = self.real_start(start)..self.real_start(start) + len_bytes;
        let chunk = state.pool.add_adopted_block(block, addresses.clone());
        let grant = state.grant_taken(self, chunk, &request)?;
        state.space.add_buffer(addresses, block, Some(grant.record));
        Ok(grant.base)
    }

    /// In debug builds, checks that the pool and the table agree with themselves and with the records.
    pub fn check_invariants(&self) {
        if !cfg!(debug_assertions) {
            return;
        }
        let state = self.lock_settled();
        state.pool.check_invariants();
        let (mut live_bytes, mut host_bytes) = (0, 0);
        self.for_each_mapping(&state, |mapping, record| {
            assert!(record.holder != Holder::Pins, "a freed allocation still decodes");
            live_bytes += mapping.len_bytes;
            host_bytes += record.host_bytes();
            assert!(
                record.host_bytes() == 0 || state.residency.copies.contains_key(&mapping.record)
            );
            if mapping.buffer != BufferId::SPILLED {
                let (block, start) = state.pool.locate(record.chunk);
                assert!(block == mapping.buffer && start <= mapping.offset, "a place is stale");
                assert!(
                    mapping.offset + mapping.len_bytes <= state.pool.bytes_of(record.chunk).end
                );
            }
        });
        live_bytes += state
            .ranges
            .all
            .values()
            .map(|it| state.records[it.mapping.record].len_bytes)
            .sum::<u64>();
        assert_eq!(live_bytes, state.live_bytes + state.adopted_bytes);
        assert_eq!(host_bytes, state.residency.needed_host_bytes);
    }
}
