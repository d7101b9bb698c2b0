//! The pool's blocks: their sizes, the budget, and taking and freeing space in them.

use std::ops::Range;

use super::chunks::{Arena, ChunkId, Chunks};
use crate::error::Result;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom};
use crate::space::BufferId;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// A power of two; chunks are multiples of it.
    pub alignment: u64,
    /// Whether to leave a unit free after each allocation, as real pointers need.
    pub gap: bool,
    pub block_bytes: u64,
    pub power_of_two_blocks: bool,
    pub max_buffer_bytes: u64,
    pub budget_bytes: u64,
    pub share_blocks: bool,
    /// What to leave on each side of an allocation for canaries. A multiple of `alignment`.
    pub guard_bytes: u64,
}

impl Limits {
    /// The smallest block that holds `padded_bytes`, which is within the largest buffer.
    pub fn block_for(&self, padded_bytes: u64) -> u64 {
        if self.power_of_two_blocks {
            padded_bytes.next_power_of_two()
        } else {
            padded_bytes.max(1)
        }
    }

    /// What an allocation takes of a block, with its guards and the slack to reach an alignment above the
    /// device's.
    #[inline]
    pub fn padded(&self, len_bytes: u64, alignment: u64) -> u64 {
        len_bytes.saturating_add(alignment.saturating_sub(self.alignment) + 2 * self.guard_bytes)
    }
}

/// A block that the pool would like for a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Plan {
    pub len_bytes: u64,
    /// Whether other allocations may use it, now or later.
    shared: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlockSize {
    /// A small request gets a block with space for more.
    Usual,
    /// Just enough for the request.
    Exact,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Search {
    Arena(Arena),
    Everywhere,
    /// Everywhere, and in any block however large.
    LastResort,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    /// 0 if it is adopted, or has been given up.
    pub len_bytes: u64,
    pub first_chunk: ChunkId,
    pub arena: Arena,
    pub shared: bool,
    in_emptied: bool,
}

pub(crate) struct Pool {
    pub limits: Limits,
    pub reserved_bytes: u64,
    pub peak_reserved_bytes: u64,
    pub blocks_added: u64,
    pub blocks_released: u64,
    /// While memory is being moved, [`Self::take_good_fit`] finds nothing.
    pub is_closed: bool,
    pub(super) chunks: Chunks,
    pub(super) blocks: Vec<Block>,
    /// Shared blocks that have been empty since they were last looked at.
    emptied: Vec<BufferId>,
    /// Empty blocks that are not shared, and so of no further use.
    spent: Vec<BufferId>,
}

impl Pool {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            reserved_bytes: 0,
            peak_reserved_bytes: 0,
            blocks_added: 0,
            blocks_released: 0,
            is_closed: false,
            chunks: Chunks::default(),
            blocks: Vec::new(),
            emptied: Vec::new(),
            spent: Vec::new(),
        }
    }

    /// The chunk size for `len_bytes`; `None` if it is too large to share a block. A block's last
    /// gap lies past its end, so a block has the units of one allocation of its whole size.
    #[inline]
    pub(super) fn units(&self, len_bytes: u64) -> Option<u32> {
        let whole = len_bytes.saturating_sub(1) >> self.limits.alignment.trailing_zeros();
        u32::try_from(whole.saturating_add(1 + u64::from(self.limits.gap))).ok()
    }

    /// Whether [`Self::reserve_chunks`] is due before the next allocation.
    #[inline]
    pub fn is_short_of_chunks(&self) -> bool {
        self.chunks.spare() < ENTRIES_PER_CHECK / 2
    }

    pub fn reserve_chunks(&mut self, headroom: &Headroom) -> Result<()> {
        self.chunks.reserve(headroom, ENTRIES_PER_CHECK)
    }

    /// Makes sure that a block can be added to `arena`, and emptied, without allocating.
    pub fn reserve_block(&mut self, headroom: &Headroom, id: BufferId, arena: Arena) -> Result<()> {
        headroom.reserve_index(&mut self.blocks, id.0 as usize)?;
        for list in [&mut self.emptied, &mut self.spent] {
            headroom.reserve(list, self.blocks.capacity() - list.len())?;
        }
        self.chunks.reserve_arena(headroom, arena)
    }

    /// The buffer that holds a chunk, and the chunk's byte offset there.
    #[inline]
    pub fn locate(&self, id: ChunkId) -> (BufferId, u64) {
        let chunk = self.chunks.get(id);
        (BufferId(chunk.block), u64::from(chunk.offset) * self.limits.alignment)
    }

    /// The bytes of a shared block that a chunk covers.
    pub fn bytes_of(&self, id: ChunkId) -> Range<u64> {
        let (start, units) = (self.locate(id).1, self.chunks.get(id).units);
        start..start + u64::from(units) * self.limits.alignment
    }

    /// Extends a used chunk towards the byte `end`, as far as free space follows it.
    pub fn widen(&mut self, id: ChunkId, end: u64) {
        self.chunks.widen(id, end.div_ceil(self.limits.alignment).try_into().unwrap_or(u32::MAX));
    }

    /// Notes which allocation a chunk is for.
    #[inline]
    pub fn set_owner(&mut self, id: ChunkId, base: u64) {
        self.chunks.set_owner(id, base);
    }

    /// Takes space from the arena's blocks in constant time.
    #[inline]
    pub fn take_good_fit(&mut self, arena: Arena, len_bytes: u64) -> Option<ChunkId> {
        let units = self.units(len_bytes).filter(|_| !self.is_closed)?;
        let id = self.chunks.good_fit(arena, units).filter(|&id| !self.would_strand(id, units))?;
        self.chunks.take(id, units);
        Some(id)
    }

    /// Whether a small allocation would keep an empty block that is much of the budget.
    #[inline]
    fn would_strand(&self, id: ChunkId, units: u32) -> bool {
        let free_units = self.chunks.get(id).units;
        u64::from(free_units) * self.limits.alignment > self.limits.budget_bytes / 4
            && units < free_units / 16
            && self.chunks.is_empty_block(id)
    }

    /// Takes space with a more thorough search than [`Self::take_good_fit`].
    pub fn search(&mut self, scope: Search, len_bytes: u64) -> Option<ChunkId> {
        let units = self.units(len_bytes)?;
        let arenas = match scope {
            Search::Arena(arena) => usize::from(arena)..usize::from(arena) + 1,
            _ => 0..self.chunks.arenas(),
        };
        let mut fits = arenas.filter_map(|arena| self.chunks.any_fit(arena as Arena, units));
        let id = fits.find(|&id| scope == Search::LastResort || !self.would_strand(id, units))?;
        self.chunks.take(id, units);
        Some(id)
    }

    #[inline]
    pub fn release(&mut self, id: ChunkId) {
        let index = self.chunks.get(id).block;
        let block = &mut self.blocks[index as usize];
        if !block.shared {
            return self.spent.push(BufferId(index));
        }
        let merged = self.chunks.release(id);
        if self.chunks.is_empty_block(merged) && !block.in_emptied {
            block.in_emptied = true;
            self.emptied.push(BufferId(index));
        }
    }

    /// The block to create for `len_bytes`, if the budget allows one.
    pub fn plan(&self, len_bytes: u64, size: BlockSize) -> Option<Plan> {
        let Limits { alignment, max_buffer_bytes, budget_bytes, share_blocks, .. } = self.limits;
        let mut most = max_buffer_bytes.min(budget_bytes - self.reserved_bytes);
        if self.limits.power_of_two_blocks {
            most = 1 << most.checked_ilog2()?;
        }
        let needed = self.limits.block_for(len_bytes);
        // One small survivor keeps a whole block, so a small budget gets small blocks.
        let wanted = if size == BlockSize::Usual {
            self.limits.block_bytes.min(budget_bytes / 16)
        } else {
            0
        };
        let size = self
            .limits
            .block_for(needed.max(wanted))
            .next_multiple_of(alignment)
            .min(most & !(alignment - 1));
        if share_blocks && size >= needed && self.units(size).is_some() {
            return Some(Plan { len_bytes: size, shared: true });
        }
        (needed <= most).then_some(Plan { len_bytes: needed, shared: false })
    }

    /// Adds a planned block, and takes space in it for the request that it was planned for.
    pub fn add_block(&mut self, id: BufferId, plan: Plan, arena: Arena, len_bytes: u64) -> ChunkId {
        let units = |len_bytes| self.units(len_bytes).filter(|_| plan.shared).unwrap_or(1);
        let (block_units, used_units) = (units(plan.len_bytes), units(len_bytes));
        let first_chunk = self.chunks.add_block(id.0, arena, block_units);
        self.chunks.shrink(first_chunk, used_units);
        self.enter_block(
            id,
            Block {
                len_bytes: plan.len_bytes,
                first_chunk,
                arena,
                shared: plan.shared,
                in_emptied: false,
            },
        );
        self.reserved_bytes += plan.len_bytes;
        self.peak_reserved_bytes = self.peak_reserved_bytes.max(self.reserved_bytes);
        debug_assert!(self.reserved_bytes <= self.limits.budget_bytes, "the budget was passed");
        self.blocks_added += 1;
        first_chunk
    }

    /// Adds a block that is the caller's, and is neither shared nor counted.
    pub fn add_adopted_block(&mut self, id: BufferId) -> ChunkId {
        let first_chunk = self.chunks.add_block(id.0, 0, 1);
        self.enter_block(id, Block { first_chunk, ..Block::default() });
        first_chunk
    }

    fn enter_block(&mut self, id: BufferId, block: Block) {
        let index = id.0 as usize;
        if self.blocks.len() <= index {
            self.blocks.resize(index + 1, Block::default());
        }
        self.blocks[index] = block;
    }

    /// Whether some block is empty and cannot be used again.
    pub fn has_spent_blocks(&self) -> bool {
        !self.spent.is_empty()
    }

    /// Gives up the empty blocks of the chosen arenas, and a batch of the spent ones. They count as reserved
    /// until [`Self::note_released`].
    pub fn take_empty_blocks(&mut self, chosen: Option<&dyn Fn(Arena) -> bool>) -> Vec<BufferId> {
        let mut taken = self.spent.split_off(self.spent.len().saturating_sub(ENTRIES_PER_CHECK));
        if let Some(chosen) = chosen {
            self.emptied.retain(|&id| {
                let block = &mut self.blocks[id.0 as usize];
                let is_empty = self.chunks.is_empty_block(block.first_chunk);
                block.in_emptied = is_empty && !chosen(block.arena);
                taken.extend((is_empty && !block.in_emptied).then_some(id));
                block.in_emptied
            });
        }
        for id in &taken {
            let block = &mut self.blocks[id.0 as usize];
            self.chunks.remove_block(block.first_chunk);
            block.len_bytes = 0;
        }
        taken
    }

    pub fn note_released(&mut self, len_bytes: u64) {
        self.reserved_bytes -= len_bytes;
        // An adopted block takes no bytes, and was never counted.
        self.blocks_released += u64::from(len_bytes > 0);
    }
}
