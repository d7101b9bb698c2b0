//! Splits blocks into chunks and merges them again. Sizes and offsets count alignment units.
//!
//! ```text
//!  a block:   | used | free    | used | used | free        |   linked by `before` and `after`
//!  freeing the third merges it with the second, so two free chunks are never neighbours
//! ```

use super::bins::{Bins, NONE, bin_of};
use crate::error::Result;
use crate::headroom::Headroom;

/// Which set of free lists a block is in: 0 for the device's, else one stream's.
pub(crate) type Arena = u16;

pub(crate) type ChunkId = u32;

#[derive(Clone, Copy)]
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
    arena: Arena,
    free: bool,
}

impl Chunk {
    /// The base of its allocation, or `None` if it is free. It means nothing until [`Chunks::set_owner`].
    pub fn owner(&self) -> Option<u64> {
        (!self.free).then_some(u64::from(self.previous_free) << 32 | u64::from(self.next_free))
    }
}

#[derive(Default)]
pub(super) struct Chunks {
    chunks: Vec<Chunk>,
    unused: Vec<ChunkId>,
    arenas: Vec<Bins>,
}

impl Chunks {
    #[inline]
    pub fn get(&self, id: ChunkId) -> &Chunk {
        &self.chunks[id as usize]
    }

    #[inline]
    fn get_mut(&mut self, id: ChunkId) -> &mut Chunk {
        &mut self.chunks[id as usize]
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
    pub fn spare(&self) -> usize {
        self.chunks.capacity() - self.chunks.len() + self.unused.len()
    }

    /// Makes sure that `more` chunks can be made, and all can be freed, without allocating.
    pub fn reserve(&mut self, headroom: &Headroom, more: usize) -> Result<()> {
        headroom.reserve(&mut self.chunks, more.saturating_sub(self.unused.len()))?;
        let freeable = self.chunks.capacity() - self.unused.len();
        headroom.reserve(&mut self.unused, freeable)
    }

    pub fn reserve_arena(&mut self, headroom: &Headroom, arena: Arena) -> Result<()> {
        headroom.reserve_index(&mut self.arenas, arena.into())
    }

    /// How many chunks are in the free lists.
    pub fn listed(&self) -> usize {
        let next = |&id: &ChunkId| Some(self.get(id).next_free).filter(|&next| next != NONE);
        let heads = self.arenas.iter().flat_map(Bins::heads);
        heads.map(|head| std::iter::successors(Some(head), next).count()).sum()
    }

    pub fn arenas(&self) -> usize {
        self.arenas.len()
    }

    /// Adds a block as one used chunk.
    pub fn add_block(&mut self, block: u32, arena: Arena, units: u32) -> ChunkId {
        if self.arenas.len() <= arena.into() {
            self.arenas.resize_with(usize::from(arena) + 1, Bins::default);
        }
        let (before, after, previous_free, next_free) = (NONE, NONE, NONE, NONE);
        let free = false;
        self.create(Chunk {
            offset: 0,
            units,
            block,
            before,
            after,
            previous_free,
            next_free,
            arena,
            free,
        })
    }

    /// Removes a block, given the one chunk that is left of it.
    pub fn remove_block(&mut self, id: ChunkId) {
        if self.get(id).free {
            self.unlist(id);
        }
        self.unused.push(id);
    }

    /// Whether the chunk is free and is its whole block.
    #[inline]
    pub fn is_empty_block(&self, id: ChunkId) -> bool {
        let chunk = self.get(id);
        chunk.free & (chunk.before == NONE) & (chunk.after == NONE)
    }

    /// A free chunk of at least `units`, in constant time. It can miss one that barely fits.
    #[inline]
    pub fn good_fit(&self, arena: Arena, units: u32) -> Option<ChunkId> {
        let bins = self.arenas.get(usize::from(arena))?;
        let bin = bin_of(units);
        // Programs repeat their sizes, so the request's own bin often holds an exact fit.
        match self.chunks.get(bins.head(bin) as usize) {
            Some(head) if head.units >= units => Some(bins.head(bin)),
            _ => bins.first_above(bin),
        }
    }

    /// Like [`Self::good_fit`], but searches the request's whole bin before it gives up.
    pub fn any_fit(&self, arena: Arena, units: u32) -> Option<ChunkId> {
        self.good_fit(arena, units).or_else(|| {
            let mut id = self.arenas.get(usize::from(arena))?.head(bin_of(units));
            while self.chunks.get(id as usize)?.units < units {
                id = self.get(id).next_free;
            }
            Some(id)
        })
    }

    /// Uses the first `units` of a free chunk.
    #[inline]
    pub fn take(&mut self, id: ChunkId, units: u32) {
        debug_assert!(self.get(id).free && self.get(id).units >= units, "the chunk does not fit");
        self.unlist(id);
        self.shrink(id, units);
    }

    /// Extends a used chunk towards `end`, as far as a free chunk follows it.
    pub fn widen(&mut self, id: ChunkId, end: u32) {
        let chunk = *self.get(id);
        let wanted = end.saturating_sub(chunk.offset + chunk.units);
        if let Some(after) =
            self.chunks.get(chunk.after as usize).filter(|after| after.free && wanted > 0)
        {
            self.take(chunk.after, wanted.min(after.units));
            self.absorb(id, chunk.after);
        }
    }

    /// Frees all but the first `units` of a used chunk that has no free chunk after it.
    #[inline]
    pub fn shrink(&mut self, id: ChunkId, units: u32) {
        let chunk = *self.get(id);
        if chunk.units == units {
            return;
        }
        let (offset, rest) = (chunk.offset + units, chunk.units - units);
        let rest = self.create(Chunk { offset, units: rest, before: id, ..chunk });
        if let Some(after) = self.chunks.get_mut(chunk.after as usize) {
            after.before = rest;
        }
        let chunk = self.get_mut(id);
        (chunk.units, chunk.after) = (units, rest);
        self.list(rest);
    }

    /// Frees a chunk, and returns the chunk that it is now part of. The first chunk of a block
    /// keeps its id for as long as the block lives.
    #[inline]
    pub fn release(&mut self, mut id: ChunkId) -> ChunkId {
        let Chunk { before, after, free, .. } = *self.get(id);
        debug_assert!(!free, "a chunk was freed twice");
        if self.chunks.get(after as usize).is_some_and(|after| after.free) {
            self.unlist(after);
            self.absorb(id, after);
        }
        if self.chunks.get(before as usize).is_some_and(|before| before.free) {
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
        if let Some(after) = self.chunks.get_mut(after as usize) {
            after.before = first;
        }
        self.unused.push(second);
    }

    #[inline]
    fn create(&mut self, chunk: Chunk) -> ChunkId {
        if let Some(id) = self.unused.pop() {
            *self.get_mut(id) = chunk;
            return id;
        }
        self.chunks.push(chunk);
        (self.chunks.len() - 1) as ChunkId
    }

    #[inline]
    fn list(&mut self, id: ChunkId) {
        let chunk = &mut self.chunks[id as usize];
        let next = self.arenas[usize::from(chunk.arena)].push(bin_of(chunk.units), id);
        (chunk.free, chunk.previous_free, chunk.next_free) = (true, NONE, next);
        if let Some(next) = self.chunks.get_mut(next as usize) {
            next.previous_free = id;
        }
    }

    #[inline]
    fn unlist(&mut self, id: ChunkId) {
        let chunk = self.get_mut(id);
        chunk.free = false;
        let Chunk { previous_free, next_free, units, arena, .. } = *chunk;
        match self.chunks.get_mut(previous_free as usize) {
            Some(previous) => previous.next_free = next_free,
            None => self.arenas[usize::from(arena)].pop(bin_of(units), next_free),
        }
        if let Some(next) = self.chunks.get_mut(next_free as usize) {
            next.previous_free = previous_free;
        }
    }
}
