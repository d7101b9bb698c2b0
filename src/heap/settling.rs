//! Closes caches and takes their allocations over, so that the heap's counts and records are exact. `cache.rs` has the rules.

use super::cache::{Cache, Phase};
use super::record::{Holder, Record};
use super::state::{Heap, State};
use crate::pool::Pool;
use crate::space::{CacheId, Mapping, RecordId};

/// The caches that have a bit in `mask`.
pub(crate) fn cache_ids(mut mask: u128) -> impl Iterator<Item = CacheId> {
    std::iter::from_fn(move || {
        let id = (mask != 0).then(|| mask.trailing_zeros() as CacheId);
        mask &= mask.wrapping_sub(1);
        id
    })
}

impl State {
    pub fn close_cache(&mut self, id: CacheId, cache: &mut Cache) {
        if cache.phase == Phase::Open {
            cache.phase = Phase::Closed;
            self.roster.open &= !(1 << id);
            self.live_bytes -= std::mem::take(&mut cache.credit_bytes);
            self.count_allocations(cache);
            self.roster.is_inexact |= std::mem::take(&mut cache.has_reissued);
            self.space.set_aside(id, std::mem::take(&mut cache.batch));
            self.space.release_cached_slots(&cache.freed);
            cache.freed.clear();
        }
    }

    fn count_allocations(&mut self, cache: &mut Cache) {
        let change = std::mem::take(&mut cache.allocations);
        self.live_allocations = self.live_allocations.wrapping_add_signed(change);
    }

    pub fn close_caches(&mut self, heap: &Heap) {
        for id in cache_ids(self.roster.open) {
            self.close_cache(id, &mut heap.caches.lock(id));
        }
    }

    /// Makes an allocation the heap's, if it is still that of the cache `id` (C3).
    #[inline(never)]
    pub fn take_over(&mut self, heap: &Heap, base: u64, record: RecordId, id: CacheId) {
        let mut cache = heap.caches.lock(id);
        let Some(mapping) = heap.table.get(base, record).filter(|it| it.origin.cache() == id)
        else {
            return;
        };
        self.count_allocations(&mut cache);
        self.space.clear_origin(&heap.table, &mapping);
        self.records[record].refresh(&mut self.pool, &mapping);
    }
}

impl Record {
    /// Brings the record and its chunk up to date with the allocation that a cache has issued there.
    pub fn refresh(&mut self, pool: &mut Pool, mapping: &Mapping) {
        self.len_bytes = mapping.len_bytes;
        self.holder = if mapping.origin.is_raw() { Holder::Raw } else { Holder::Handle };
        pool.set_owner(
            self.location.chunk().expect("a cached allocation is resident"),
            mapping.base,
        );
    }
}
