//! Walks the pool's blocks, for moves and reports. Nothing here is on a fast path.

use std::ops::Range;

use super::blocks::Pool;
use super::chunks::ChunkId;
use crate::space::BufferId;

/// A chunk, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct ChunkInfo {
    pub chunk: ChunkId,
    pub offset: u64,
    pub len_bytes: u64,
    /// The base of its allocation, or `None` if it is free. The address is stale if the allocation was freed
    /// while pinned, and means nothing while the chunk is taken for a move.
    pub owner: Option<u64>,
}

impl Pool {
    /// The pool's own blocks, with their sizes.
    pub fn blocks(&self) -> impl Iterator<Item = (BufferId, u64)> {
        let all = (0..).map(BufferId).zip(&self.blocks);
        all.filter(|(_, block)| block.is_own()).map(|(id, block)| (id, block.len_bytes))
    }

    /// In order. There are none in a block that has been given up.
    pub fn chunks_of(&self, id: BufferId) -> impl Iterator<Item = ChunkInfo> {
        let (block, unit) = (self.blocks[id.0 as usize], self.limits.alignment);
        let chunks = block.is_own().then(|| self.chunks.starting_at(block.first_chunk));
        chunks.into_iter().flatten().map(move |id| {
            let chunk = self.chunks.get(id);
            let len_bytes = if block.kind.is_shared() {
                u64::from(chunk.units) * unit
            } else {
                block.len_bytes
            };
            ChunkInfo {
                chunk: id,
                offset: u64::from(chunk.offset) * unit,
                len_bytes,
                owner: chunk.owner(),
            }
        })
    }

    /// A block's share of the budget.
    pub fn counted_bytes(&self, id: BufferId) -> u64 {
        self.blocks[id.0 as usize].counted_bytes
    }

    /// The largest allocation that a free chunk holds, with pages that the budget allows.
    pub fn largest_fit(&self) -> u64 {
        let room_bytes = self.limits.budget_bytes() - self.reserved_bytes;
        let usable_bytes = |info: ChunkInfo| {
            let Range { start, end } = self.addresses_of(info.chunk);
            self.holes.reach(start..end - self.limits.gap_bytes(), room_bytes) - start
        };
        let chunks = self.blocks().flat_map(|(id, _)| self.chunks_of(id));
        let largest = chunks.filter(|info| info.owner.is_none()).map(usable_bytes).max();
        largest.unwrap_or(0).saturating_sub(self.limits.padded(0, 1))
    }

    /// Panics unless each block is tiled by its chunks, with its free ones merged and in the free lists.
    pub fn check_invariants(&self) {
        let (mut reserved_bytes, mut free_chunks) = (0, 0);
        for (id, len_bytes) in self.blocks() {
            let (mut end, mut follows_free) = (0, false);
            for info in self.chunks_of(id) {
                let is_free = info.owner.is_none();
                assert_eq!(info.offset, end, "chunks overlap or leave a hole");
                assert!(!(is_free && follows_free), "free neighbours were not merged");
                (end, follows_free) = (end + info.len_bytes, is_free);
                free_chunks += usize::from(is_free);
            }
            assert!((len_bytes..=len_bytes + self.limits.alignment).contains(&end));
            let block = &self.blocks[id.0 as usize];
            let accounted_bytes = block.counted_bytes + self.holes.missing(&block.pages());
            assert_eq!(accounted_bytes, len_bytes + u64::from(block.tail_bytes));
            reserved_bytes += block.counted_bytes;
        }
        assert_eq!(free_chunks, self.chunks.listed(), "the free lists are wrong");
        assert!(reserved_bytes <= self.reserved_bytes);
    }
}
