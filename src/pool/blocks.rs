//! The pool's blocks, and their share of the budget.

use std::ops::Range;

use super::chunks::{Arena, ChunkId, Chunks, Tier};
use super::holes::Holes;
use super::idle::Idle;
use super::limits::{BlockSize, Kind, Limits, Plan};
use crate::error::Result;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom};
use crate::space::BufferId;

#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    pub kind: Kind,
    /// The block's first address, or 0 if the block is opaque.
    pub start: u64,
    pub len_bytes: u64,
    /// The block's share of the budget, until its buffer has been released. Holes take nothing.
    pub counted_bytes: u64,
    pub first_chunk: ChunkId,
    /// How far the last page of a reserved range reaches past its end.
    pub tail_bytes: u32,
    /// Whether the block is in [`Idle`]'s queues, and whether it has been emptied again since it joined the first.
    pub in_emptied: bool,
    pub in_dirty: bool,
    pub is_recent: bool,
}

impl Block {
    pub fn is_own(&self) -> bool {
        !matches!(self.kind, Kind::Gone | Kind::Adopted)
    }

    pub fn addresses(&self) -> Range<u64> {
        self.start..self.start + self.len_bytes
    }

    /// The addresses that are either counted or holes.
    pub fn pages(&self) -> Range<u64> {
        self.start..self.addresses().end + u64::from(self.tail_bytes)
    }
}

/// A chunk that has been taken, and its place.
pub(crate) struct Taken {
    pub chunk: ChunkId,
    pub block: BufferId,
    pub bytes: Range<u64>,
}

pub(crate) struct Pool {
    pub limits: Limits,
    pub reserved_bytes: u64,
    /// The part of that in blocks which have been given up, and wait for their work to end.
    pub retired_bytes: u64,
    /// The budget set aside for a block that the driver is making. Other threads may commit pages meanwhile.
    pub planned_bytes: u64,
    pub(super) peak_reserved_bytes: u64,
    /// The peak since the last reset, which is only reported.
    pub recent_peak_bytes: u64,
    /// The reserved bytes that are left alone, however few are live, since an attempt to lower them has failed.
    pub tolerated_bytes: u64,
    pub blocks_added: u64,
    pub blocks_released: u64,
    /// While memory is being moved, [`Self::take_good_fit`] finds nothing.
    pub is_closed: bool,
    /// Whether something has been spilled. From then on dedicated requests take only empty blocks of about their size.
    pub has_spilled: bool,
    pub(super) chunks: Chunks,
    pub(super) blocks: Vec<Block>,
    pub(super) holes: Holes,
    pub(super) idle: Idle,
    pub(super) layout: Vec<BufferId>,
}

impl Pool {
    pub fn new(limits: Limits) -> Self {
        Self {
            holes: Holes::new(limits.page_bytes.unwrap_or(1)),
            limits,
            reserved_bytes: 0,
            retired_bytes: 0,
            planned_bytes: 0,
            peak_reserved_bytes: 0,
            recent_peak_bytes: 0,
            tolerated_bytes: 0,
            blocks_added: 0,
            blocks_released: 0,
            is_closed: false,
            has_spilled: false,
            chunks: Chunks::default(),
            blocks: Vec::new(),
            idle: Idle::default(),
            layout: Vec::new(),
        }
    }

    /// Whether [`Self::reserve_chunks`] is due before the next allocation.
    #[inline]
    pub fn is_short_of_chunks(&self) -> bool {
        self.chunks.room() < ENTRIES_PER_CHECK / 2
    }

    /// `None` if the host has no room.
    pub fn reserve_chunks(&mut self) -> Option<()> {
        self.chunks.reserve(ENTRIES_PER_CHECK)
    }

    pub fn shrink_tables(&mut self) {
        self.chunks.shrink_table();
    }

    /// Makes sure that a block can be added, and emptied, without allocating.
    pub fn reserve_block(&mut self, headroom: &Headroom, id: BufferId) -> Result<()> {
        headroom.reserve_index(&mut self.blocks, id.0 as usize)?;
        self.idle.reserve(headroom, self.blocks.capacity())
    }

    /// The buffer that holds a chunk, and the chunk's byte offset there.
    #[inline]
    pub fn locate(&self, id: ChunkId) -> (BufferId, u64) {
        let chunk = self.chunks.get(id);
        (BufferId(chunk.block), u64::from(chunk.offset) * self.limits.alignment)
    }

    /// The bytes of its block that a chunk covers, with its gap.
    #[inline]
    pub fn bytes_of(&self, id: ChunkId) -> Range<u64> {
        let (chunk, unit) = (self.chunks.get(id), self.limits.alignment);
        let (block, start) = (&self.blocks[chunk.block as usize], u64::from(chunk.offset) * unit);
        match block.kind {
            Kind::Adopted => 0..block.len_bytes,
            Kind::Single | Kind::Sparse => {
                0..block.len_bytes.next_multiple_of(unit) + self.limits.gap_bytes()
            }
            _ => start..start + u64::from(chunk.units) * unit,
        }
    }

    /// The same as addresses, if they are real.
    #[inline]
    pub fn addresses_of(&self, id: ChunkId) -> Range<u64> {
        let (start, bytes) =
            (self.blocks[self.chunks.get(id).block as usize].start, self.bytes_of(id));
        start + bytes.start..start + bytes.end
    }

    pub fn taken(&self, chunk: ChunkId) -> Taken {
        Taken { chunk, block: self.locate(chunk).0, bytes: self.bytes_of(chunk) }
    }

    pub fn arena_of(&self, id: BufferId) -> Arena {
        self.chunks.get(self.blocks[id.0 as usize].first_chunk).arena
    }

    pub fn block_size(&mut self, padded_bytes: u64, peak_bytes: u64) -> BlockSize {
        self.idle.block_size(padded_bytes, peak_bytes)
    }

    /// The block to create for `padded_bytes`, if the budget allows one.
    pub fn plan(&mut self, padded_bytes: u64, size: BlockSize) -> Option<Plan> {
        let plan = self.limits.plan(
            padded_bytes,
            size,
            self.limits.budget_bytes() - self.reserved_bytes,
        )?;
        self.planned_bytes = plan.counted_bytes;
        Some(plan)
    }

    /// Adds a planned block at `start`, and takes space in it for the request that it was planned for.
    pub fn add_block(
        &mut self,
        (id, start): (BufferId, u64),
        plan: Plan,
        arena: Arena,
        padded_bytes: u64,
    ) -> ChunkId {
        let Plan { len_bytes, kind, .. } = plan;
        let units = |len_bytes| {
            if kind.is_shared() { self.limits.units(len_bytes).unwrap_or(1) } else { 1 }
        };
        let first_chunk =
            self.chunks.add_block(id.0, arena, Tier::of(padded_bytes), units(len_bytes));
        self.chunks.shrink(
            first_chunk,
            self.limits.whole_pages(start, units(padded_bytes)).min(units(len_bytes)),
        );
        let mut counted_bytes = len_bytes;
        if kind == Kind::Reservation {
            let unused = self.holes.pages_in(start + padded_bytes..start + len_bytes);
            counted_bytes -= unused.end - unused.start;
            self.holes.add(unused);
        }
        self.enter_block(
            id,
            Block { kind, start, len_bytes, counted_bytes, first_chunk, ..Block::default() },
        );
        (self.reserved_bytes, self.planned_bytes) = (self.reserved_bytes + counted_bytes, 0);
        debug_assert!(self.reserved_bytes <= self.limits.budget_bytes(), "the budget was passed");
        self.blocks_added += 1;
        self.idle.note_taken(padded_bytes);
        first_chunk
    }

    /// Adds a block that is the caller's, and is neither shared nor counted.
    pub fn add_adopted_block(&mut self, id: BufferId, Range { start, end }: Range<u64>) -> ChunkId {
        let first_chunk = self.chunks.add_block(id.0, 0, Tier::Large, 1);
        self.enter_block(
            id,
            Block {
                kind: Kind::Adopted,
                start,
                len_bytes: end - start,
                first_chunk,
                ..Block::default()
            },
        );
        first_chunk
    }

    /// Adds the block of a reserved range, whose pages are all holes.
    pub fn add_sparse_block(
        &mut self,
        id: BufferId,
        addresses: Range<u64>,
        page_bytes: u64,
    ) -> ChunkId {
        let chunk = self.add_adopted_block(id, addresses.clone());
        let pages = addresses.start..addresses.end.next_multiple_of(page_bytes);
        let block = &mut self.blocks[id.0 as usize];
        (block.kind, block.tail_bytes) = (Kind::Sparse, (pages.end - addresses.end) as u32);
        self.holes.add(pages);
        self.blocks_added += 1;
        chunk
    }

    fn enter_block(&mut self, id: BufferId, block: Block) {
        let index = id.0 as usize;
        if self.blocks.len() <= index {
            self.blocks.resize(index + 1, Block::default());
        }
        // The queues may still name the last block of this id.
        let Block { in_emptied, in_dirty, .. } = self.blocks[index];
        self.blocks[index] = Block { in_emptied, in_dirty, ..block };
    }

    /// Takes out a block that is one chunk, and returns its first address. The block counts as reserved until
    /// [`Self::note_released`].
    pub fn give_up(&mut self, id: BufferId) -> u64 {
        let block = &mut self.blocks[id.0 as usize];
        match std::mem::take(&mut block.kind) {
            // An adopted block was never counted, so its release is not counted either.
            Kind::Adopted => block.len_bytes = 0,
            _ if block.counted_bytes < block.pages().end - block.start => {
                self.holes.remove(block.pages())
            }
            _ => {}
        }
        self.chunks.remove_block(block.first_chunk);
        self.retired_bytes += block.counted_bytes;
        block.start
    }

    pub fn note_released(&mut self, id: BufferId) {
        let block = &mut self.blocks[id.0 as usize];
        self.retired_bytes -= block.counted_bytes;
        self.reserved_bytes -= std::mem::take(&mut block.counted_bytes);
        self.blocks_released += u64::from(block.len_bytes > 0);
    }

    /// Brings the peak up to date, and returns it. Growth calls this once it has released all it can: pages that were
    /// committed meanwhile have not been touched.
    pub fn note_peak(&mut self) -> u64 {
        self.peak_reserved_bytes = self.peak_reserved_bytes.max(self.reserved_bytes);
        self.recent_peak_bytes = self.recent_peak_bytes.max(self.reserved_bytes);
        self.peak_reserved_bytes
    }
}
