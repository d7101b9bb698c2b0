//! Allocating in the pool's free space, freeing, and changing who may free.

use std::ops::Range;

use super::state::{Failure, Grant, Heap, Holder, PoolRequest, State};
use crate::addr::VAddr;
use crate::error::{Error, ErrorKind, Result};
use crate::pool::{ChunkId, Pool, Search};
use crate::space::{BufferId, Mapping, RecordId};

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
        state.reserve_record()?;
        let chunk = take(&mut state.pool).ok_or(Failure::NoFreeSpace)?;
        state.grant(&self.table, chunk, request).ok_or(Failure::NoAddress)
    }

    /// Takes the chunk that [`Self::allocate`] would use, and says where it is.
    pub fn take_good_fit(
        &self,
        request: &PoolRequest<'_>,
    ) -> Option<(ChunkId, BufferId, Range<u64>)> {
        let mut state = self.lock();
        state.reserve_record().ok()?;
        let chunk = state.pool.take_good_fit(request.arena, request.padded_bytes)?;
        Some((chunk, state.pool.locate(chunk).0, state.pool.bytes_of(chunk)))
    }

    /// Extends a taken chunk towards the byte `end` of its block, and returns its size.
    pub fn widen_chunk(&self, chunk: ChunkId, end: u64) -> u64 {
        let pool = &mut self.lock().pool;
        pool.widen(chunk, end);
        pool.bytes_of(chunk).end - pool.bytes_of(chunk).start
    }

    /// Allocates in a chunk that has been taken for the request, and releases the chunk on failure.
    pub fn allocate_in(&self, request: &PoolRequest<'_>, chunk: ChunkId) -> Result<Grant> {
        let mut state = self.lock();
        let grant = match state.reserve_record() {
            Ok(()) => state.grant(&self.table, chunk, request),
            Err(_) => {
                state.pool.release(chunk);
                None
            }
        };
        grant.ok_or_else(|| state.no_address(request))
    }

    /// The error for [`Failure::NoAddress`].
    #[cold]
    pub fn no_address(&self, request: &PoolRequest<'_>) -> Error {
        self.lock().no_address(request)
    }

    /// Tells the observers that a request has failed for good.
    #[cold]
    pub fn note_refusal(&self, len_bytes: u64) {
        self.lock().observers.refused(len_bytes);
    }

    /// Frees for an `Allocation` handle. Nobody else can free it, so the record's id cannot be stale.
    #[inline]
    pub fn free_owned(&self, record: RecordId, base: VAddr, len_bytes: u64) {
        if self.process.is_current() {
            self.lock().free(&self.table, record, base.get(), len_bytes);
            self.flush_log();
        }
    }

    /// Returns whether the memory was adopted.
    pub fn free_raw(&self, addr: VAddr) -> Result<bool> {
        let adopted = self.with_raw_record(addr, |state, mapping| {
            let adopted = state.records[mapping.record as usize].is_adopted();
            state.free(&self.table, mapping.record, mapping.base, mapping.len_bytes);
            adopted
        })?;
        self.flush_log();
        Ok(adopted)
    }

    pub fn take_ownership(&self, addr: VAddr) -> Result<Mapping> {
        self.with_raw_record(addr, |state, mapping| {
            state.records[mapping.record as usize].holder = Holder::Handle;
            mapping
        })
    }

    pub fn give_up_ownership(&self, record: RecordId) {
        if self.process.is_current() {
            self.lock().records[record as usize].holder = Holder::Raw;
        }
    }

    pub fn set_label(&self, addr: VAddr, label: &str) -> Result<()> {
        self.with_mapping(addr, 0, |state, mapping| {
            state.records[mapping.record as usize].labelled = true;
            state.observers.labels.set(mapping.record, label);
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
            } else if state.records[mapping.record as usize].holder == Holder::Handle {
                Err(ErrorKind::Owned)
            } else {
                Ok(action(state, mapping))
            }
        })
    }
}
