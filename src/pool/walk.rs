//! Walks the pool's blocks, for moves and reports. Nothing here is on a fast path.

use super::blocks::Pool;
use super::chunks::{Arena, ChunkId};
use crate::space::BufferId;

/// A chunk, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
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
        let all = (0..).map(BufferId).zip(self.blocks.iter().map(|block| block.len_bytes));
        all.filter(|&(_, len_bytes)| len_bytes > 0)
    }

    pub fn arena_of(&self, id: BufferId) -> Arena {
        self.blocks[id.0 as usize].arena
    }

    /// In order. There are none in a block that has been given up.
    pub fn pieces(&self, id: BufferId) -> impl Iterator<Item = Piece> {
        let (block, unit) = (self.blocks[id.0 as usize], self.limits.alignment);
        let chunks = (block.len_bytes > 0).then(|| self.chunks.starting_at(block.first_chunk));
        chunks.into_iter().flatten().map(move |id| {
            let chunk = self.chunks.get(id);
            let len_bytes =
                if block.shared { u64::from(chunk.units) * unit } else { block.len_bytes };
            Piece {
                chunk: id,
                offset: u64::from(chunk.offset) * unit,
                len_bytes,
                owner: chunk.owner(),
            }
        })
    }

    /// The sizes of the free chunks.
    fn gaps(&self) -> impl Iterator<Item = u64> {
        let pieces = self.blocks().flat_map(|(id, _)| self.pieces(id));
        pieces.filter(|piece| piece.owner.is_none()).map(|piece| piece.len_bytes)
    }

    /// The largest allocation that a free chunk holds.
    pub fn largest_fit(&self) -> u64 {
        let overhead =
            self.limits.padded(0, 1) + u64::from(self.limits.gap) * self.limits.alignment;
        self.gaps().max().unwrap_or(0).saturating_sub(overhead)
    }

    pub fn has_gap(&self, len_bytes: u64) -> bool {
        let fits = |units| {
            (0..self.chunks.arenas())
                .any(|arena| self.chunks.any_fit(arena as Arena, units).is_some())
        };
        self.units(len_bytes).is_some_and(fits)
    }

    /// Panics unless each block is tiled by its chunks, with its free ones merged and in the free lists.
    pub fn check_invariants(&self) {
        let (mut reserved_bytes, mut free_chunks) = (0, 0);
        for (id, len_bytes) in self.blocks() {
            let (mut end, mut follows_free) = (0, false);
            for piece in self.pieces(id) {
                let is_free = piece.owner.is_none();
                assert_eq!(piece.offset, end, "chunks overlap or leave a hole");
                assert!(!(is_free && follows_free), "free neighbours were not merged");
                (end, follows_free) = (end + piece.len_bytes, is_free);
                free_chunks += usize::from(is_free);
            }
            assert!((len_bytes..=len_bytes + self.limits.alignment).contains(&end));
            reserved_bytes += len_bytes;
        }
        assert_eq!(free_chunks, self.chunks.listed(), "the free lists are wrong");
        assert!(reserved_bytes <= self.reserved_bytes);
    }

    /// Uses all of a free chunk.
    pub fn take_whole(&mut self, id: ChunkId) {
        self.chunks.take(id, self.chunks.get(id).units);
    }
}
