//! Frees chunks, and hands out the empty blocks and free pages that result.

use std::ops::Range;

use super::blocks::Pool;
use super::chunks::ChunkId;
use crate::headroom::ENTRIES_PER_CHECK;
use crate::space::BufferId;

/// A free chunk that has been taken, so that some of its pages can be released.
pub(crate) struct IdlePages {
    pub chunk: ChunkId,
    pub block: BufferId,
    /// The chunk's place in the block.
    pub bytes: Range<u64>,
    /// The addresses of the runs that have memory.
    pub runs: Vec<Range<u64>>,
}

impl Pool {
    #[inline]
    pub fn release(&mut self, id: ChunkId) {
        self.release_with(id, self.limits.page_bytes);
    }

    /// Notes the block as dirty if the free space is then larger than `page_bytes`.
    #[inline]
    fn release_with(&mut self, id: ChunkId, page_bytes: Option<u64>) {
        let block_id = BufferId(self.chunks.get(id).block);
        let block = &mut self.blocks[block_id.0 as usize];
        if !block.kind.is_shared() {
            return self.idle.spent.push(block_id);
        }
        let merged = self.chunks.release(id);
        if self.chunks.is_empty_block(merged) {
            block.is_recent = std::mem::replace(&mut block.in_emptied, true);
            self.idle.emptied.extend((!block.is_recent).then_some(block_id));
        }
        let free_bytes = u64::from(self.chunks.get(merged).units) * self.limits.alignment;
        if !block.in_dirty && page_bytes.is_some_and(|page_bytes| free_bytes >= page_bytes) {
            block.in_dirty = true;
            self.idle.dirty.push_back(block_id);
        }
    }

    /// How far `incoming_bytes` more would take the pool past its allowance. `peak_bytes` have been live, and
    /// `wanted_bytes` are about to be.
    pub fn excess(&mut self, peak_bytes: u64, wanted_bytes: u64, incoming_bytes: u64) -> u64 {
        let allowance = self
            .idle
            .allowance(peak_bytes, wanted_bytes, self.limits.usual_block_bytes())
            .max(self.peak_reserved_bytes);
        (self.reserved_bytes + incoming_bytes)
            .saturating_sub(allowance.min(self.limits.budget_bytes()))
    }

    /// Notes that memory has been released for an [excess](Self::excess).
    pub fn note_shed(&mut self) {
        self.idle.note_shed();
    }

    /// Whether some block is empty and cannot be used again.
    pub fn has_spent_blocks(&self) -> bool {
        !self.idle.spent.is_empty()
    }

    /// A batch of the spent blocks, and with `all` the empty ones too, to pass to [`Self::give_up`].
    pub fn take_empty_blocks(&mut self, all: bool) -> Vec<BufferId> {
        let spent = &mut self.idle.spent;
        let mut taken = spent.split_off(spent.len().saturating_sub(ENTRIES_PER_CHECK));
        while all
            && taken.len() < ENTRIES_PER_CHECK
            && let Some(id) = self.idle.emptied.pop_front()
        {
            self.blocks[id.0 as usize].in_emptied = false;
            taken.extend(self.is_empty(id).then_some(id));
        }
        taken
    }

    /// A block of the layout never counts as empty.
    pub(super) fn is_empty(&self, id: BufferId) -> bool {
        let block = &self.blocks[id.0 as usize];
        block.kind.is_shared()
            && self.chunks.is_empty_block(block.first_chunk)
            && !self.layout.contains(&id)
    }

    /// The most steps that it takes to see every empty block, and every dirty one.
    pub fn idle_steps(&self) -> (usize, usize) {
        (2 * self.idle.emptied.len(), self.idle.dirty.len())
    }

    /// Takes the chunk of the block that has been empty longest, and returns the block's counted bytes. Skips a block
    /// that could release just `wanted_bytes` of its pages.
    pub fn take_oldest_empty(
        &mut self,
        steps: &mut usize,
        wanted_bytes: u64,
    ) -> Option<(ChunkId, u64)> {
        loop {
            *steps = steps.checked_sub(1)?;
            let id = self.idle.emptied.pop_front()?;
            let is_empty = self.is_empty(id);
            let block = &mut self.blocks[id.0 as usize];
            let is_too_much =
                self.limits.page_bytes.is_some() && block.counted_bytes > wanted_bytes;
            block.in_emptied = is_empty && (std::mem::take(&mut block.is_recent) || is_too_much);
            if block.in_emptied {
                self.idle.emptied.push_back(id);
            } else if is_empty {
                let taken = (block.first_chunk, block.counted_bytes);
                self.take_whole(taken.0);
                return Some(taken);
            }
        }
    }

    /// Takes the free chunks of the next dirty block that have pages to release, the largest first.
    pub fn take_idle_pages(&mut self) -> Vec<IdlePages> {
        let Some(block) = self.idle.dirty.pop_front() else { return Vec::new() };
        self.blocks[block.0 as usize].in_dirty = false;
        let end = self.blocks[block.0 as usize].addresses().end;
        let free = self.chunks_of(block).filter(|info| info.owner.is_none());
        let mut idle: Vec<IdlePages> = free
            .filter_map(|info| {
                let addresses = self.addresses_of(info.chunk);
                let pages = self.holes.pages_in(addresses.start..addresses.end.min(end));
                let runs = Vec::from_iter(self.committed_in(&pages));
                (!runs.is_empty()).then(|| IdlePages {
                    chunk: info.chunk,
                    block,
                    bytes: self.bytes_of(info.chunk),
                    runs,
                })
            })
            .collect();
        idle.iter().for_each(|it| self.take_whole(it.chunk));
        idle.sort_by_key(|it| std::cmp::Reverse(it.bytes.end - it.bytes.start));
        idle
    }

    /// Gives back a chunk of [`Self::take_idle_pages`], whose runs are those that still have memory.
    pub fn return_idle_pages(&mut self, idle: &IdlePages) {
        // Space that was freed beside it meanwhile may complete a page.
        let has_pages = !idle.runs.is_empty() || self.chunks.has_free_neighbour(idle.chunk);
        let page_bytes = if has_pages { self.limits.page_bytes } else { None };
        self.release_with(idle.chunk, page_bytes);
    }
}
