//! Allocating in the pool's free space, freeing, and changing who may free.

use super::caching::Exit;
use super::idle::Taken;
use crate::addr::VAddr;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Failure, Grant, Heap, Holder, PoolRequest, State};
use crate::pool::{Arena, ChunkId, Pool, Search};
use crate::space::{Mapping, Origin, RecordId};
use crate::sync::MutexGuard;

impl Heap {
    /// Allocates from the request's arena in constant time.
    #[inline]
    pub fn allocate(&self, request: &PoolRequest<'_>) -> Result<Grant, Failure> {
        self.allocate_with(request, |pool| pool.take_good_fit(request.arena, request.padded_bytes))
    }

    /// Allocates after a more thorough search.
    pub fn search(&self, request: &PoolRequest<'_>, scope: Search) -> Result<Grant, Failure> {
        self.allocate_with(request, |pool| pool.search(scope, request.padded_bytes))
    }

    #[inline]
    fn allocate_with(
        &self,
        request: &PoolRequest<'_>,
        take: impl FnOnce(&mut Pool) -> Option<ChunkId>,
    ) -> Result<Grant, Failure> {
        let mut state = self.lock();
        state.reserve_record(&self.table)?;
        let chunk = take(&mut state.pool).ok_or(Failure::NoFreeSpace)?;
        state.grant(self, chunk, request).ok_or(Failure::NoAddress)
    }

    /// Takes the chunk that [`Self::allocate`] would use, and says where it is.
    pub fn take_good_fit(&self, request: &PoolRequest<'_>) -> Option<Taken> {
        let mut state = self.lock();
        state.reserve_record(&self.table).ok()?;
        let chunk = state.pool.take_good_fit(request.arena, request.padded_bytes)?;
        Some(state.taken(chunk))
    }

    /// Every arena but one.
    pub fn lenders(&self, borrower: Arena) -> impl Iterator<Item = Arena> + use<> {
        self.lock().pool.arenas().filter(move |&arena| arena != borrower)
    }

    /// Takes space in the first of `lenders` that has some. Without `shares_blocks` it must be an empty block.
    pub fn borrow(
        &self,
        lenders: &mut impl Iterator<Item = Arena>,
        padded_bytes: u64,
        shares_blocks: bool,
    ) -> Option<Taken> {
        let mut state = self.lock();
        state.reserve_record(&self.table).ok()?;
        let chunk = state.pool.borrow(lenders, padded_bytes, shares_blocks)?;
        Some(state.taken(chunk))
    }

    /// Gives `arena` the block of a borrowed chunk, if the block holds nothing else.
    pub fn rehome(&self, chunk: ChunkId, arena: Arena) {
        self.lock().pool.rehome(chunk, arena);
    }

    /// Extends a taken chunk towards the byte `end` of its block, and returns its size.
    pub fn widen_chunk(&self, chunk: ChunkId, end: u64) -> u64 {
        let pool = &mut self.lock().pool;
        pool.widen(chunk, end);
        pool.bytes_of(chunk).end - pool.bytes_of(chunk).start
    }

    /// Allocates in a chunk that has been taken for the request, and releases the chunk on failure.
    pub fn allocate_in(&self, request: &PoolRequest<'_>, chunk: ChunkId) -> Result<Grant> {
        self.lock().grant_taken(self, chunk, request)
    }

    /// The error for [`Failure::NoAddress`].
    #[cold]
    pub fn no_address(&self, request: &PoolRequest<'_>) -> Error {
        self.lock().space.exhausted(request.len_bytes)
    }

    /// Tells the observers that a request has failed for good.
    #[cold]
    pub fn note_refusal(&self, len_bytes: u64) {
        self.lock().observers.refused(len_bytes);
    }

    /// Frees for an `Allocation` handle. Nobody else can free it, so the record's id cannot be stale.
    #[inline]
    pub fn free_owned(&self, base: VAddr, record: RecordId, origin: Origin) -> Exit<'_> {
        match self.free_cached((base.get(), record), origin) {
            None => self.free_in_pool(base, record, origin),
            cache => Exit(cache),
        }
    }

    #[inline(never)]
    fn free_in_pool(&self, base: VAddr, record: RecordId, origin: Origin) -> Exit<'_> {
        self.lock_owned(base, record, origin).free(&self.table, record, base.get());
        self.flush_log();
        self.exit(origin)
    }

    /// Locks the heap, and takes an owned allocation over from its cache.
    #[inline]
    fn lock_owned(&self, base: VAddr, record: RecordId, origin: Origin) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        if origin != Origin::HEAP {
            state.take_over(self, base.get(), record, origin.cache());
        }
        state
    }

    /// Returns whether the memory was adopted.
    #[inline]
    pub fn free_raw(&self, base: VAddr) -> Result<bool> {
        if let Some(Mapping { record, origin, .. }) = self.table.lookup(base.get())
            && origin.is_raw()
            && self.process.is_current()
            && self.free_cached((base.get(), record), origin).is_some()
        {
            return Ok(false);
        }
        self.free_raw_in_pool(base)
    }

    #[inline(never)]
    fn free_raw_in_pool(&self, addr: VAddr) -> Result<bool> {
        let adopted = self.with_raw_record(addr, |state, mapping| {
            let adopted = state.records[mapping.record].is_adopted();
            state.free(&self.table, mapping.record, mapping.base);
            adopted
        })?;
        self.flush_log();
        Ok(adopted)
    }

    /// Also returns the length.
    pub fn take_ownership(&self, addr: VAddr) -> Result<(Grant, u64)> {
        self.with_raw_record(addr, |state, mapping| {
            state.records[mapping.record].holder = Holder::Handle;
            (
                Grant { base: addr, record: mapping.record, origin: Origin::HEAP, is_alone: true },
                mapping.len_bytes,
            )
        })
    }

    pub fn give_up_ownership(&self, base: VAddr, record: RecordId, origin: Origin) -> Exit<'_> {
        self.lock_owned(base, record, origin).records[record].holder = Holder::Raw;
        self.exit(origin)
    }

    pub fn set_label(&self, addr: VAddr, label: &str) -> Result<()> {
        self.with_mapping(addr, 0, |state, mapping| {
            let record = &mut state.records[mapping.record];
            record.labelled = true;
            let is_counted = !record.is_adopted() && !mapping.is_reserved();
            let len_bytes = is_counted.then_some(mapping.len_bytes);
            state.observers.labels.set(mapping.record, label, len_bytes);
            Ok(())
        })
    }

    /// Runs `action` on the allocation that starts at `addr`, which no `Allocation` may own.
    #[inline]
    fn with_raw_record<R>(
        &self,
        addr: VAddr,
        action: impl FnOnce(&mut State, Mapping) -> R,
    ) -> Result<R> {
        self.with_mapping(addr, 0, |state, mapping| {
            if mapping.base != addr.get() {
                Err(ErrorKind::Interior)
            } else if state.records[mapping.record].holder == Holder::Handle {
                Err(ErrorKind::Owned)
            } else {
                Ok(action(state, mapping))
            }
        })
    }
}
