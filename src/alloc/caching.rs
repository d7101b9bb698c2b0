//! Allocates and frees in the streams' caches, and warms, opens and drains them. `heap/cache.rs` has the rules.

use super::allocator::Allocator;
use super::request::PoolRequest;
use crate::error::Result;
use crate::headroom::Headroom;
use crate::heap::{
    Cache, Caches, Grant, Heap, Holder, Miss, Phase, Record, Roster, State, cache_ids,
};
use crate::pool::Arena;
use crate::space::{CacheId, Mapping, Origin, RecordId, Table};
use crate::sync::BriefGuard;

const RUN_LEN: usize = 64;

/// A handle that is about to leave its cache's count, if it has a cache. It is passed up, so that no caller
/// still borrows the heap when another thread may close the device (C4).
pub(crate) struct Exit<'a>(pub(super) Option<BriefGuard<'a, Cache>>);

impl Exit<'_> {
    /// Returns whether a reference to the device is due to be dropped.
    #[inline]
    pub fn leave(self) -> bool {
        self.0.is_none_or(|mut cache| cache.leave())
    }
}

impl Allocator {
    /// Allocates in the arena's cache. If that cannot be done, it returns the origin that a chunk from the pool
    /// should get. That has no units if the cache is cold.
    #[inline(always)]
    pub fn allocate_cached(
        &self,
        arena: Arena,
        (len_bytes, alignment): (u64, u64),
        holder: Holder,
    ) -> Result<Grant, Origin> {
        let eligible = Caches::id_of(arena).zip(self.heap.caches.units(len_bytes, alignment));
        let ((id, units), is_raw) = (eligible.ok_or(Origin::HEAP)?, holder == Holder::Raw);
        let mut cache = self.heap.caches.try_lock(id).ok_or(Origin::new(id, is_raw, 0))?;
        match cache.allocate(&self.heap.table, (len_bytes, units), is_raw) {
            Ok(grant) => Ok(grant),
            Err(Miss::Unable) => Err(Origin::new(id, is_raw, cache.units_for(units))),
            Err(Miss::Stale) => {
                drop(cache);
                self.refill(id, (len_bytes, units), is_raw)
            }
        }
    }

    /// Gives a cache the credit and the addresses that a request needs, and tries again.
    #[cold]
    fn refill(&self, id: CacheId, size: (u64, u32), is_raw: bool) -> Result<Grant, Origin> {
        let ((len_bytes, units), mut state) = (size, self.heap.lock());
        let mut cache = state.reopen(&self.heap, id, len_bytes);
        if cache.phase != Phase::Cold {
            cache.widen_class(units, |record| state.release_spare(&self.heap.table, record));
        }
        let missed = Origin::new(id, is_raw, cache.units_for(units));
        if cache.phase == Phase::Open {
            let Some(batch) = state.space.batch(id) else {
                drop(cache);
                state.close_caches(&self.heap);
                state.space.grow(&self.heap.table);
                return Err(missed);
            };
            cache.batch = batch;
        }
        cache.allocate(&self.heap.table, size, is_raw).map_err(|_| missed)
    }

    /// Frees an allocation into the cache that issued it, and returns that cache. `None` if the heap must free it.
    #[inline(always)]
    pub(super) fn free_cached(
        &self,
        allocation: (u64, RecordId),
        origin: Origin,
    ) -> Option<BriefGuard<'_, Cache>> {
        let mut cache = self.heap.caches.try_lock(origin.cache())?;
        match cache.free(&self.heap.table, allocation, origin) {
            Ok(()) => Some(cache),
            Err(Miss::Unable) => None,
            Err(Miss::Stale) => {
                drop(cache);
                self.reopen_and_free(allocation, origin)
            }
        }
    }

    #[cold]
    fn reopen_and_free(
        &self,
        allocation: (u64, RecordId),
        origin: Origin,
    ) -> Option<BriefGuard<'_, Cache>> {
        let mut cache = self.heap.lock().reopen(&self.heap, origin.cache(), 0);
        cache.free(&self.heap.table, allocation, origin).ok().map(|()| cache)
    }

    pub(super) fn exit(&self, origin: Origin) -> Exit<'_> {
        Exit(self.heap.caches.try_lock(origin.cache()))
    }

    /// Notes that the stream of `arena` works on an allocation. Another arena's cache must not hand that memory
    /// out again, since its next user would wait for the work.
    #[inline]
    pub fn note_user(&self, mapping: &Mapping, arena: Arena) {
        let id = mapping.origin.cache();
        if id != 0 && Some(id) != Caches::id_of(arena) {
            self.heap.lock().take_over(&self.heap, mapping.base, mapping.record, id);
        }
    }
}

impl State {
    /// The origin for an allocation from the pool. It counts towards the warm-up.
    #[inline]
    pub fn origin_for(&mut self, heap: &Heap, request: &PoolRequest<'_>) -> Origin {
        let (origin, roster) = (request.origin, &mut self.roster);
        if origin.cache() == 0 {
            return origin;
        }
        roster.is_inexact |=
            request.padded_bytes > request.len_bytes.max(1).next_multiple_of(heap.limits.alignment);
        if self.pool.is_closed {
            return Origin::HEAP;
        }
        if roster.warm >> origin.cache() & 1 != 0 {
            return if origin.units() > 0 { origin } else { Origin::HEAP };
        }
        match roster.countdown.checked_sub(1) {
            Some(countdown) => roster.countdown = countdown,
            None => self.warm_up(heap, origin.cache()),
        }
        Origin::HEAP
    }

    /// A real pointer's entry has its record's place. So each cache gets runs of records, or threads would write to the same
    /// lines of memory.
    #[inline]
    pub fn insert_record(&mut self, heap: &Heap, origin: Origin, record: Record) -> RecordId {
        if origin.cache() != 0 && !heap.table.has_slots() {
            let runs = &mut self.roster.runs;
            let run = &mut runs[usize::from(origin.cache()) % runs.len()];
            if run.start == run.end {
                let reserved = self.checked_records.saturating_sub(self.records.len());
                *run = self.records.take_run(RUN_LEN.min(reserved));
            }
            if let Some(id) = run.next() {
                self.records[id] = record;
                return id;
            }
        }
        self.records.insert(record)
    }

    #[cold]
    fn warm_up(&mut self, heap: &Heap, id: CacheId) {
        if let Ok(_headroom) = Headroom::hold() {
            heap.caches.make(id);
            heap.caches.lock(id).phase = Phase::Closed;
            self.roster.warm |= 1 << id;
        }
    }

    /// Closes a cache, and opens it again if it may be open. It then has no batch, and has credit for `len_bytes`
    /// unless those would raise the peak (C2).
    fn reopen<'a>(&mut self, heap: &'a Heap, id: CacheId, len_bytes: u64) -> BriefGuard<'a, Cache> {
        let mut cache = heap.caches.lock(id);
        let had_bytes = cache.credit_bytes;
        self.close_cache(id, &mut cache);
        if self.live_bytes + len_bytes > self.peak_live_bytes && self.roster.open != 0 {
            drop(cache);
            self.close_caches(heap);
            cache = heap.caches.lock(id);
        }
        if cache.phase == Phase::Closed && !self.space.is_growing() {
            // Half is left for the other caches, and for the pool.
            let below_peak = self.peak_live_bytes - self.live_bytes;
            let wanted = cache.spare_bytes.min(below_peak / 2).max(had_bytes).max(len_bytes);
            (cache.phase, cache.credit_bytes) = (Phase::Open, wanted.min(below_peak));
            self.live_bytes += cache.credit_bytes;
            self.roster.open |= 1 << id;
        }
        cache
    }

    fn release_spare(&mut self, table: &Table, record: RecordId) {
        self.release_addresses(table, record);
        self.remove_record(record);
    }

    /// Takes back the caches' spares if they are many beside the live bytes. Call it before the pool grows.
    pub fn drain_full_caches(&mut self, heap: &Heap) {
        let spare_bytes: u64 =
            cache_ids(self.roster.warm).map(|id| heap.caches.lock(id).spare_bytes).sum();
        if spare_bytes > self.live_bytes / 4 {
            self.drain_caches(heap);
        }
    }

    fn drain_caches(&mut self, heap: &Heap) {
        for id in cache_ids(self.roster.warm) {
            heap.caches.lock(id).drain(|record| self.release_spare(&heap.table, record));
        }
    }

    /// Takes back all spares, and rounds no sizes up for a while.
    pub fn cool_caches(&mut self, heap: &Heap) {
        self.close_caches(heap);
        self.drain_caches(heap);
        cache_ids(std::mem::take(&mut self.roster.warm)).for_each(|id| heap.caches.lock(id).cool());
        self.roster.runs.iter_mut().flatten().for_each(|id| self.records.remove(id));
        // `take_over_all` visits every allocation, so that many must come between two of its runs.
        self.roster.countdown = Roster::WARM_UP.max(self.live_allocations);
    }

    /// Prepares for moves, which need every record to be current, and every chunk to have its exact size.
    pub fn take_over_all(&mut self, heap: &Heap) {
        self.cool_caches(heap);
        if !std::mem::take(&mut self.roster.is_inexact) {
            return;
        }
        for mapping in self.space.pseudo_mappings(&heap.table) {
            let record = &mut self.records[mapping.record];
            if mapping.origin.cache() != 0 {
                self.space.clear_origin(&heap.table, &mapping);
                record.refresh(&mut self.pool, &mapping);
            }
            if let Some(chunk) = record.location().chunk() {
                let padded_bytes = heap.limits.padded(record.len_bytes, 1 << record.alignment_bits);
                self.pool.narrow(chunk, padded_bytes);
            }
        }
    }
}
