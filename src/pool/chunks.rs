//! Splits blocks into chunks and merges them again. Sizes and offsets count alignment units.
//!
//! ```text
//!  a block:   | used | free    | used | used | free        |   linked by `before` and `after`
//!  freeing the third merges it with the second, so two free chunks are never neighbours
//! ```

use super::bins::{Bins, NONE, bin_of};
use crate::pages::Zero;
use crate::stable_slab::StableSlab;

/// Which set of free lists a block is in: 0 for the device's, else one stream's.
pub(crate) type Arena = u16;

pub(crate) type ChunkId = u32;

/// The kind of allocations that a block holds. Each arena has free lists for each tier.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Tier {
    #[default]
    Small,
    Medium,
    Large,
    Empty,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Small, Self::Medium, Self::Large, Self::Empty];
}

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub(super) struct Chunk {
    pub offset: u32,
    pub units: u32,
    pub block: u32,
    before: ChunkId,
    after: ChunkId,
    /// In a used chunk these two hold its allocation's base, which keeps a chunk in half a cache line.
    previous_free: ChunkId,
    next_free: ChunkId,
    pub arena: Arena,
    tier: Tier,
    free: bool,
}

// SAFETY: the fields are integers, a `bool`, and an enum whose first variant is 0.
unsafe impl Zero for Chunk {}

impl Chunk {
    /// The base of the chunk's allocation, or `None` if the chunk is free. Meaningless until [`Chunks::set_owner`].
    pub fn owner(&self) -> Option<u64> {
        (!self.free).then_some(u64::from(self.previous_free) << 32 | u64::from(self.next_free))
    }
}

#[derive(Default)]
pub(super) struct Chunks {
    chunks: StableSlab<Chunk>,
    /// By arena and tier. An arena has them once it has had a block.
    arenas: Vec<Option<Box<[Bins; Tier::ALL.len()]>>>,
}

impl Chunks {
    #[inline]
    pub fn get(&self, id: ChunkId) -> &Chunk {
        &self.chunks[id]
    }

    #[inline]
    fn get_mut(&mut self, id: ChunkId) -> &mut Chunk {
        &mut self.chunks[id]
    }

    #[inline]
    pub fn set_owner(&mut self, id: ChunkId, base: u64) {
        let chunk = self.get_mut(id);
        (chunk.previous_free, chunk.next_free) = ((base >> 32) as u32, base as u32);
    }

    /// A chunk and those after it in its block.
    pub fn starting_at(&self, first: ChunkId) -> impl Iterator<Item = ChunkId> {
        std::iter::successors(Some(first), |&id| {
            Some(self.get(id).after).filter(|&after| after != NONE)
        })
    }

    /// How many chunks can be made before the table must grow.
    #[inline]
    pub fn room(&self) -> usize {
        self.chunks.room()
    }

    /// Makes sure that `more` chunks can be made. `None` if the host has no room.
    pub fn reserve(&mut self, more: usize) -> Option<()> {
        self.chunks.reserve(more)
    }

    pub fn shrink_table(&mut self) {
        self.chunks.shrink_with(drop);
    }

    fn add_arena(&mut self, arena: Arena) {
        self.arenas.resize_with(self.arenas.len().max(usize::from(arena) + 1), || None);
        self.arenas[usize::from(arena)].get_or_insert_default();
    }

    #[inline]
    fn bins(&self, arena: Arena, tier: Tier) -> Option<&Bins> {
        Some(&self.arenas.get(usize::from(arena))?.as_ref()?[tier as usize])
    }

    #[inline]
    fn bins_mut(&mut self, arena: Arena, tier: Tier) -> &mut Bins {
        &mut self.arenas[usize::from(arena)].as_mut().expect("the arena was added")[tier as usize]
    }

    /// How many chunks are in the free lists.
    pub fn listed(&self) -> usize {
        let next = |&id: &ChunkId| Some(self.get(id).next_free).filter(|&next| next != NONE);
        let heads =
            self.arenas.iter().flatten().flat_map(|tiers| tiers.iter()).flat_map(Bins::heads);
        heads.map(|head| std::iter::successors(Some(head), next).count()).sum()
    }

    pub fn arenas(&self) -> impl Iterator<Item = Arena> + use<> {
        (0..=Arena::MAX).take(self.arenas.len())
    }

    /// Adds a block as one used chunk.
    pub fn add_block(&mut self, block: u32, arena: Arena, tier: Tier, units: u32) -> ChunkId {
        self.add_arena(arena);
        self.chunks.insert(Chunk {
            units,
            block,
            before: NONE,
            after: NONE,
            arena,
            tier,
            ..Chunk::default()
        })
    }

    /// Removes a block, given the one chunk that is left of it.
    pub fn remove_block(&mut self, id: ChunkId) {
        if self.get(id).free {
            self.unlist(id);
        }
        self.chunks.remove(id);
    }

    /// Whether the chunk is free and is its whole block.
    #[inline]
    pub fn is_empty_block(&self, id: ChunkId) -> bool {
        self.get(id).tier == Tier::Empty
    }

    pub fn has_free_neighbour(&self, id: ChunkId) -> bool {
        [self.get(id).before, self.get(id).after]
            .iter()
            .any(|&it| self.chunks.get(it).is_some_and(|it| it.free))
    }

    /// The size of the free chunk after this one, or 0.
    pub fn free_units_after(&self, id: ChunkId) -> u32 {
        self.chunks.get(self.get(id).after).filter(|it| it.free).map_or(0, |it| it.units)
    }

    /// Gives `arena` the block of a used chunk, if the block holds nothing else.
    pub fn rehome(&mut self, id: ChunkId, arena: Arena) {
        let Chunk { before, after, .. } = *self.get(id);
        let is_alone = self.chunks.get(after).is_none_or(|rest| rest.free && rest.after == NONE);
        if before == NONE && is_alone {
            self.add_arena(arena);
            self.get_mut(id).arena = arena;
            if after != NONE {
                self.unlist(after);
                self.get_mut(after).arena = arena;
                self.list(after);
            }
        }
    }

    /// A free chunk of at least `units`, in constant time. The search can miss one that barely fits.
    #[inline]
    pub fn good_fit(&self, arena: Arena, tier: Tier, units: u32) -> Option<ChunkId> {
        let (bins, bin) = (self.bins(arena, tier)?, bin_of(units));
        // Programs repeat their sizes, so the request's own bin often holds an exact fit.
        match self.chunks.get(bins.head(bin)) {
            Some(head) if head.units >= units => Some(bins.head(bin)),
            _ => bins.first_above(bin),
        }
    }

    /// Like [`Self::good_fit`], but first searches up to `most` chunks of the request's own bin.
    pub fn best_fit(&self, arena: Arena, tier: Tier, units: u32, most: usize) -> Option<ChunkId> {
        let (bins, bin) = (self.bins(arena, tier)?, bin_of(units));
        let listed = |id| Some(id).filter(|&id| id != NONE);
        let own =
            std::iter::successors(listed(bins.head(bin)), |&id| listed(self.get(id).next_free));
        own.take(most).find(|&id| self.get(id).units >= units).or_else(|| bins.first_above(bin))
    }

    /// Uses the first `units` of a free chunk. An empty block becomes one of `tier`.
    #[inline]
    pub fn take(&mut self, id: ChunkId, units: u32, tier: Tier) {
        debug_assert!(self.get(id).free && self.get(id).units >= units, "the chunk does not fit");
        self.unlist(id);
        if self.is_empty_block(id) {
            self.get_mut(id).tier = tier;
        }
        self.shrink(id, units);
    }

    /// Extends a used chunk towards `end`, as far as a free chunk follows it.
    pub fn widen(&mut self, id: ChunkId, end: u32) {
        let chunk = *self.get(id);
        let wanted = end.saturating_sub(chunk.offset + chunk.units);
        if let Some(after) = self.chunks.get(chunk.after).filter(|after| after.free && wanted > 0) {
            self.take(chunk.after, wanted.min(after.units), chunk.tier);
            self.absorb(id, chunk.after);
        }
    }

    /// Frees all but the first `units` of a used chunk that has no free chunk after it.
    #[inline]
    pub fn shrink(&mut self, id: ChunkId, units: u32) {
        if self.get(id).units != units {
            let rest = self.split(id, units);
            self.list(rest);
        }
    }

    /// Makes a used chunk of its own of all but the first `units` of another.
    #[inline]
    pub fn split(&mut self, id: ChunkId, units: u32) -> ChunkId {
        let chunk = *self.get(id);
        let (offset, rest) = (chunk.offset + units, chunk.units - units);
        let rest = self.chunks.insert(Chunk { offset, units: rest, before: id, ..chunk });
        if let Some(after) = self.chunks.get_mut(chunk.after) {
            after.before = rest;
        }
        let chunk = self.get_mut(id);
        (chunk.units, chunk.after) = (units, rest);
        rest
    }

    /// Frees a chunk, and returns the chunk that it is now part of. The first chunk of a block
    /// keeps its id for as long as the block lives.
    #[inline]
    pub fn release(&mut self, mut id: ChunkId) -> ChunkId {
        let Chunk { before, after, free, .. } = *self.get(id);
        debug_assert!(!free, "a chunk was freed twice");
        if self.chunks.get(after).is_some_and(|after| after.free) {
            self.unlist(after);
            self.absorb(id, after);
        }
        if self.chunks.get(before).is_some_and(|before| before.free) {
            self.unlist(before);
            self.absorb(before, id);
            id = before;
        }
        self.list(id);
        id
    }

    #[inline]
    fn absorb(&mut self, first: ChunkId, second: ChunkId) {
        let Chunk { units, after, .. } = *self.get(second);
        let merged = self.get_mut(first);
        merged.units += units;
        merged.after = after;
        if let Some(after) = self.chunks.get_mut(after) {
            after.before = first;
        }
        self.chunks.remove(second);
    }

    #[inline]
    fn list(&mut self, id: ChunkId) {
        let chunk = self.get_mut(id);
        if (chunk.before == NONE) & (chunk.after == NONE) {
            chunk.tier = Tier::Empty;
        }
        let Chunk { units, arena, tier, .. } = *chunk;
        let next = self.bins_mut(arena, tier).push(bin_of(units), id);
        let chunk = self.get_mut(id);
        (chunk.free, chunk.previous_free, chunk.next_free) = (true, NONE, next);
        if let Some(next) = self.chunks.get_mut(next) {
            next.previous_free = id;
        }
    }

    #[inline]
    fn unlist(&mut self, id: ChunkId) {
        let chunk = self.get_mut(id);
        chunk.free = false;
        let Chunk { previous_free, next_free, units, arena, tier, .. } = *chunk;
        match self.chunks.get_mut(previous_free) {
            Some(previous) => previous.next_free = next_free,
            None => self.bins_mut(arena, tier).pop(bin_of(units), next_free),
        }
        if let Some(next) = self.chunks.get_mut(next_free) {
            next.previous_free = previous_free;
        }
    }
}
