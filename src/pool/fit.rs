//! Finds and takes free space for a request.

use std::iter::Peekable;
use std::ops::Range;

use super::blocks::Pool;
use super::chunks::{Arena, ChunkId, Tier};

/// How many chunks of nearly the right size a search looks at, unless it is the last resort.
const LOOKED_AT: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Search {
    Arena(Arena),
    /// In an empty block of the arena, however large.
    AnyEmpty(Arena),
    Everywhere,
    /// Everywhere, and in any block regardless of its size and tier.
    LastResort,
}

impl Pool {
    /// Takes space from the arena's blocks in constant time. Commits pages only below the peak.
    #[inline]
    pub fn take_good_fit(&mut self, arena: Arena, padded_bytes: u64) -> Option<ChunkId> {
        if self.is_closed {
            return None;
        }
        let units = self.limits.units(padded_bytes)?;
        let gap = self.chunks.good_fit(arena, Tier::of(padded_bytes), units);
        let id = if let Some(gap) = gap
            && !self.needs_own_block(padded_bytes)
        {
            gap
        } else {
            self.chunks
                .good_fit(arena, Tier::Empty, units)
                .filter(|&id| self.may_split(id, padded_bytes))?
        };
        self.take(id, padded_bytes, units, self.peak_reserved_bytes)
    }

    /// Takes space with a more thorough search than [`Self::take_good_fit`], and commits pages within the budget.
    pub fn search(&mut self, scope: Search, padded_bytes: u64) -> Option<ChunkId> {
        let own = Tier::of(padded_bytes);
        match scope {
            Search::Arena(arena) => self.take_in(arena, &[own, Tier::Empty], padded_bytes),
            Search::AnyEmpty(arena) => {
                let units = self.limits.units(padded_bytes).filter(|_| own != Tier::Small)?;
                let id = self.chunks.best_fit(arena, Tier::Empty, units, LOOKED_AT)?;
                self.take(id, padded_bytes, units, self.limits.budget_bytes())
            }
            Search::Everywhere => self
                .chunks
                .arenas()
                .find_map(|arena| self.take_in(arena, &[own, Tier::Empty], padded_bytes)),
            Search::LastResort => {
                let units = self.limits.units(padded_bytes)?;
                let others = Tier::ALL.into_iter().filter(|&tier| tier != own);
                [own].into_iter().chain(others).find_map(|tier| {
                    self.chunks.arenas().find_map(|arena| {
                        let id = self.chunks.best_fit(arena, tier, units, usize::MAX)?;
                        self.take(id, padded_bytes, units, self.limits.budget_bytes())
                    })
                })
            }
        }
    }

    /// Takes space in the first of `lenders` that has some, and drops those before it. Without `shares_blocks` it must be an empty block.
    pub fn borrow(
        &mut self,
        lenders: &mut Peekable<impl Iterator<Item = Arena>>,
        padded_bytes: u64,
        shares_blocks: bool,
    ) -> Option<ChunkId> {
        let tiers = [Tier::Empty, Tier::of(padded_bytes)];
        loop {
            let taken = self.take_in(
                *lenders.peek()?,
                &tiers[..1 + usize::from(shares_blocks)],
                padded_bytes,
            );
            if taken.is_some() {
                return taken;
            }
            lenders.next();
        }
    }

    pub fn arenas(&self) -> impl Iterator<Item = Arena> + use<> {
        self.chunks.arenas()
    }

    /// Gives `arena` the block of a borrowed chunk, if the block holds nothing else.
    pub fn rehome(&mut self, id: ChunkId, arena: Arena) {
        self.chunks.rehome(id, arena);
    }

    fn take_in(&mut self, arena: Arena, tiers: &[Tier], padded_bytes: u64) -> Option<ChunkId> {
        let units = self.limits.units(padded_bytes)?;
        tiers.iter().find_map(|&tier| {
            let id = self.chunks.best_fit(arena, tier, units, LOOKED_AT);
            let id = id.filter(|&id| match tier {
                Tier::Empty => self.may_split(id, padded_bytes),
                _ => !self.needs_own_block(padded_bytes),
            })?;
            self.take(id, padded_bytes, units, self.limits.budget_bytes())
        })
    }

    #[inline]
    fn needs_own_block(&self, padded_bytes: u64) -> bool {
        self.has_spilled && self.limits.is_dedicated(padded_bytes)
    }

    /// Whether a request may start on an empty block. If it lived long it would keep all of a much larger one,
    /// unless that can release its pages.
    #[inline]
    fn may_split(&self, id: ChunkId, padded_bytes: u64) -> bool {
        let len_bytes = self.blocks[self.chunks.get(id).block as usize].len_bytes;
        if self.needs_own_block(padded_bytes) {
            return len_bytes - len_bytes / 32 <= self.limits.block_for(padded_bytes);
        }
        let takes_any = self.limits.page_bytes.is_some() || self.idle.is_settling();
        len_bytes
            <= self
                .limits
                .block_for(self.limits.usual_block_bytes().next_multiple_of(self.limits.alignment))
            || len_bytes / 2 <= padded_bytes
            || (takes_any && Tier::of(padded_bytes) != Tier::Small)
    }

    /// Uses the start of a free chunk, unless its pages would take the reserved bytes above `most_bytes`.
    #[inline]
    fn take(
        &mut self,
        id: ChunkId,
        padded_bytes: u64,
        units: u32,
        most_bytes: u64,
    ) -> Option<ChunkId> {
        let chunk = self.chunks.get(id);
        let block = &self.blocks[chunk.block as usize];
        let start = block.start + u64::from(chunk.offset) * self.limits.alignment;
        let units = self.limits.whole_pages(start, units).min(chunk.units);
        if block.counted_bytes < block.len_bytes {
            self.commit(id, start..start + padded_bytes, most_bytes)?;
        }
        self.chunks.take(id, units, Tier::of(padded_bytes));
        self.idle.note_taken(padded_bytes);
        Some(id)
    }

    #[inline(never)]
    fn commit(&mut self, id: ChunkId, addresses: Range<u64>, most_bytes: u64) -> Option<()> {
        let pages = self.holes.pages_under(addresses);
        let missing_bytes = self.holes.missing(&pages);
        if missing_bytes > 0 {
            if self.reserved_bytes + self.planned_bytes + missing_bytes > most_bytes {
                return None;
            }
            self.note_pages_committed(self.locate(id).0, pages);
        }
        Some(())
    }

    /// Extends a used chunk towards the byte `end`, as far as free space follows it. Commits nothing.
    pub fn widen(&mut self, id: ChunkId, end: u64) {
        self.chunks.widen(id, end.div_ceil(self.limits.alignment).try_into().unwrap_or(u32::MAX));
    }

    /// Whether a used chunk reaches the byte `end` of its block. With `takes_free_space` it is extended if it then does.
    pub fn stretch(&mut self, id: ChunkId, end: u64, takes_free_space: bool) -> bool {
        let free_bytes = u64::from(self.chunks.free_units_after(id)) * self.limits.alignment;
        let (own_end, block) =
            (self.bytes_of(id).end, &self.blocks[self.chunks.get(id).block as usize]);
        let fits =
            end <= block.len_bytes.min(own_end + if takes_free_space { free_bytes } else { 0 });
        if fits && end > own_end {
            if self.reserve_chunks().is_none() {
                return false;
            }
            self.widen(id, end);
        }
        fits
    }

    /// Divides a used chunk at an aligned byte of its block, and returns the second part, which is used too. `None`
    /// if the byte is not within the chunk, its block cannot be shared, or the host has no room.
    pub fn split(&mut self, id: ChunkId, at: u64) -> Option<ChunkId> {
        let (bytes, block) = (self.bytes_of(id), &self.blocks[self.chunks.get(id).block as usize]);
        (block.kind.is_shared() && bytes.start < at && at < bytes.end).then_some(())?;
        self.reserve_chunks()?;
        Some(self.chunks.split(id, ((at - bytes.start) / self.limits.alignment) as u32))
    }

    /// Frees the part of a used chunk beyond `padded_bytes`, if the host has room to track that.
    pub fn narrow(&mut self, id: ChunkId, padded_bytes: u64) {
        let units = self.limits.units(padded_bytes).filter(|&it| it < self.chunks.get(id).units);
        if let Some(units) = units
            && self.reserve_chunks().is_some()
        {
            self.chunks.widen(id, u32::MAX);
            self.chunks.shrink(id, units);
        }
    }

    /// Uses all of a free chunk, to keep others out of it. Commits nothing.
    pub fn take_whole(&mut self, id: ChunkId) {
        self.chunks.take(id, self.chunks.get(id).units, Tier::Large);
    }

    /// Notes which allocation a chunk is for.
    #[inline]
    pub fn set_owner(&mut self, id: ChunkId, base: u64) {
        self.chunks.set_owner(id, base);
    }

    pub fn has_gap(&self, padded_bytes: u64) -> bool {
        let fits = |units| {
            let has_fit =
                |arena, tier| self.chunks.best_fit(arena, tier, units, usize::MAX).is_some();
            self.arenas().any(|arena| Tier::ALL.into_iter().any(|tier| has_fit(arena, tier)))
        };
        self.limits.units(padded_bytes).is_some_and(fits)
    }
}
