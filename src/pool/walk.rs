//! Walks the pool's blocks, for moves and reports. Nothing here is on a fast path.

use super::{Arena, ChunkId, Pool};
use crate::space::BufferId;

/// A chunk, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub chunk: ChunkId,
    pub offset: u64,
    pub len_bytes: u64,
    /// `None` if it is free. The address may be stale, or mean nothing.
    pub tenant: Option<u64>,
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
                tenant: chunk.tenant(),
            }
        })
    }

    /// The sizes of the free chunks.
    pub fn gaps(&self) -> impl Iterator<Item = u64> {
        let pieces = self.blocks().flat_map(|(id, _)| self.pieces(id));
        pieces.filter(|piece| piece.tenant.is_none()).map(|piece| piece.len_bytes)
    }

    /// The largest allocation that a free chunk holds.
    pub fn largest_fit(&self) -> u64 {
        let overhead =
            self.limits.room_for(0, 1) + u64::from(self.limits.gap) * self.limits.alignment;
        self.gaps().max().unwrap_or(0).saturating_sub(overhead)
    }

    pub fn has_gap(&self, len_bytes: u64) -> bool {
        let fits = |units| {
            (0..self.chunks.arenas())
                .any(|arena| self.chunks.any_fit(arena as Arena, units).is_some())
        };
        self.units(len_bytes).is_some_and(fits)
    }

    /// Uses all of a free chunk.
    pub fn take_whole(&mut self, id: ChunkId) {
        self.chunks.take(id, self.chunks.get(id).units);
    }
}
