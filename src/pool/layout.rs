//! The blocks of a plan, in which each allocation has a place of its own. They are kept even while they are empty.

use std::ops::Range;

use super::blocks::Pool;
use super::chunks::{ChunkId, Tier};
use super::walk::ChunkInfo;
use crate::space::BufferId;

impl Pool {
    pub fn layout(&self) -> &[BufferId] {
        &self.layout
    }

    /// Adds a shared block to the layout.
    pub fn keep(&mut self, block: BufferId) {
        self.layout.push(block);
    }

    /// Makes the layout's blocks ordinary ones, and returns them.
    pub fn end_layout(&mut self) -> Vec<BufferId> {
        let blocks = std::mem::take(&mut self.layout);
        for &id in &blocks {
            let is_empty = self.is_empty(id);
            let block = &mut self.blocks[id.0 as usize];
            if is_empty && !std::mem::replace(&mut block.in_emptied, true) {
                self.idle.emptied.push_back(id);
            }
        }
        blocks
    }

    pub fn has_empty_layout_block(&self) -> bool {
        let first_chunk = |id: &BufferId| self.blocks[id.0 as usize].first_chunk;
        self.layout.iter().any(|id| self.chunks.is_empty_block(first_chunk(id)))
    }

    /// The chunks that have some `bytes` of a block.
    pub fn chunks_in(
        &self,
        block: BufferId,
        bytes: &Range<u64>,
    ) -> impl Iterator<Item = ChunkInfo> {
        let later = self.chunks_of(block).skip_while(|it| it.offset + it.len_bytes <= bytes.start);
        later.take_while(|it| it.offset < bytes.end)
    }

    /// Takes some aligned `bytes` of a shared block, if they are free and the host has room to track that.
    pub fn take_at(&mut self, block: BufferId, bytes: &Range<u64>) -> Option<ChunkId> {
        let gap = self.chunks_in(block, bytes).next().filter(|it| it.owner.is_none())?;
        (bytes.end <= gap.offset + gap.len_bytes).then_some(())?;
        self.reserve_chunks()?;
        let units = |end: u64| ((end - gap.offset) / self.limits.alignment) as u32;
        self.chunks.take(gap.chunk, units(bytes.end), Tier::Large);
        if bytes.start == gap.offset {
            return Some(gap.chunk);
        }
        let chunk = self.chunks.split(gap.chunk, units(bytes.start));
        self.chunks.release(gap.chunk);
        Some(chunk)
    }
}
