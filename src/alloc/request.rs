//! A request for space, and the allocation that a chunk becomes.

use super::allocator::timeline_of;
use crate::addr::VAddr;
use crate::error::Result;
use crate::headroom::no_memory_for_tables;
use crate::heap::{Change, Grant, Heap, Holder, Location, Record, State};
use crate::plan::Effect;
use crate::pool::{Arena, ChunkId, Limits};
use crate::space::{Mapping, Origin};

/// A request for memory that has been validated.
#[derive(Clone, Copy)]
pub(crate) struct PoolRequest<'a> {
    pub len_bytes: u64,
    pub alignment: u64,
    /// See [`Limits::padded`].
    pub padded_bytes: u64,
    pub arena: Arena,
    pub holder: Holder,
    pub label: Option<&'a str>,
    /// The cache that may keep the chunk afterwards. If it has units, `padded_bytes` is rounded up to those.
    pub origin: Origin,
}

/// Turns a chunk into an allocation or a segment, under the lock in which the chunk was found. If there is no address for
/// it, this releases the chunk and returns `None`.
pub(crate) type Granter<'a, T> =
    &'a dyn Fn(&mut State, &Heap, ChunkId, &PoolRequest<'_>) -> Option<T>;

impl PoolRequest<'_> {
    /// An unlabelled request at the device's alignment, for no cache.
    pub fn plain(len_bytes: u64, arena: Arena, limits: &Limits) -> Self {
        let (holder, origin) = (Holder::Handle, Origin::HEAP);
        Self {
            len_bytes,
            alignment: 1,
            padded_bytes: limits.padded(len_bytes, 1),
            arena,
            holder,
            label: None,
            origin,
        }
    }

    /// The same request, for no cache.
    pub fn exact(&self, limits: &Limits) -> Self {
        let padded_bytes = limits.padded(self.len_bytes, self.alignment);
        Self { padded_bytes, origin: Origin::HEAP, ..*self }
    }
}

impl State {
    /// The [`Granter`] of allocations. Room for a record must have been reserved.
    #[inline]
    pub fn grant(
        &mut self,
        heap: &Heap,
        chunk: ChunkId,
        request: &PoolRequest<'_>,
    ) -> Option<Grant> {
        let PoolRequest { len_bytes, alignment, holder, label, .. } = *request;
        let is_adopted = request.origin == Origin::ADOPTED;
        if self.roster.open != 0
            && (self.live_bytes + len_bytes > self.peak_live_bytes || self.space.is_crowded())
        {
            self.close_caches(heap);
        }
        let origin = self.origin_for(heap, request);
        let location = if is_adopted {
            Location::Adopted { chunk }
        } else {
            Location::new(chunk, &heap.limits)
        };
        let mut record = Record::new(location, len_bytes, holder);
        record.is_labelled = label.is_some();
        record.alignment_bits = alignment.trailing_zeros() as u8;
        let record = self.insert_record(heap, origin, record);

        let (buffer, offset) = self.pool.locate(chunk);
        let addresses = self.pool.addresses_of(chunk);
        let padding = if is_adopted { 0 } else { self.pool.limits.guard_bytes };
        let padding = padding + ((addresses.start + padding).wrapping_neg() & (alignment - 1));
        let (base, offset) = (addresses.start + padding, offset + padding);
        let mapping = Mapping { base, len_bytes, buffer, offset, record, generation: 0, origin };
        let Some(base) = self.space.insert(&heap.table, mapping, addresses) else {
            self.remove_record(record);
            return None;
        };
        self.pool.set_owner(chunk, base);
        if is_adopted {
            self.adopted_bytes += len_bytes;
        } else {
            self.live_allocations += 1;
            self.live_bytes += len_bytes;
            self.note_peak_live();
            if let Some(forecast) = &mut self.residency.forecast {
                self.records[record].usage = forecast.add(base, len_bytes);
                self.note_lifetime(record, base, Effect::Allocate);
            }
            self.observers.allocated(record, base, len_bytes, label);
            let stream = timeline_of(request.arena);
            self.observers.changed(base, Change::Allocate { len_bytes, alignment, stream, label });
        }
        let is_counted = origin.cache() != 0 && !origin.is_raw();
        let is_alone = !is_counted || heap.caches.lock(origin.cache()).join();
        Some(Grant { base: VAddr::new(base), record, origin, is_alone })
    }

    /// Grants a chunk that has been taken for the request. A failure releases the chunk.
    pub fn grant_taken<T>(
        &mut self,
        heap: &Heap,
        chunk: ChunkId,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
    ) -> Result<T> {
        if self.reserve_record(&heap.table).is_none() {
            self.pool.release(chunk);
            return Err(no_memory_for_tables());
        }
        grant(self, heap, chunk, request).ok_or_else(|| self.space.exhausted(request.len_bytes))
    }
}
