//! What the heap lock guards, and the two changes that all others build on: granting and freeing.

use std::sync::atomic::{AtomicBool, Ordering};

use super::cache::{Caches, Roster};
use super::directory::Listing;
use super::location::Residency;
use super::log::Log;
use super::observers::Observers;
use super::range_map::Ranges;
use super::record::{Contents, Grant, Holder, NO_CHUNK, Record, Storage};
use crate::addr::VAddr;
use crate::error::{DeviceName, Result};
use crate::fork::Process;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom, no_memory_for_tables};
use crate::pool::{Arena, ChunkId, Limits, Pool};
use crate::segmented::Segmented;
use crate::space::{Mapping, Origin, RecordId, Space, Table};
use crate::sync::{Arc, CachePadded, LockRank, Mutex, MutexGuard};

pub(crate) struct Heap {
    pub(crate) device: DeviceName,
    pub(crate) process: Process,
    pub(crate) limits: Limits,
    pub(crate) table: Table,
    pub(crate) caches: Caches,
    state: CachePadded<Mutex<State>>,
    log: Option<Arc<Log>>,
    /// Relaxed: whoever has a range's address has seen this set. For anyone else it is a hint, so it is not loom's.
    has_had_ranges: AtomicBool,
    /// Last, so that the zone is known as closed before the device stops being listed.
    _listing: Listing,
}

pub(crate) struct State {
    pub space: Space,
    pub pool: Pool,
    pub records: Segmented<Record>,
    /// The number of records up to which the host is known to have memory for all tables.
    pub checked_records: usize,
    pub roster: Roster,
    /// These two are exact once every cache is closed.
    pub live_bytes: u64,
    pub live_allocations: u64,
    pub peak_live_bytes: u64,
    pub adopted_bytes: u64,
    /// The part of `live_bytes` that is pinned.
    pub pinned_bytes: u64,
    pub ranges: Ranges,
    pub residency: Residency,
    pub observers: Observers,
}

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
    /// The first address of the segment that it is for. `len_bytes` then counts from the aligned address before that.
    pub segment: Option<u64>,
}

impl PoolRequest<'_> {
    /// The same request, for no cache.
    pub fn exact(&self, limits: &Limits) -> Self {
        let padded_bytes = limits.padded(self.len_bytes, self.alignment);
        Self { padded_bytes, origin: Origin::HEAP, ..*self }
    }
}

/// Why a request got no grant. It is no `Error`, since moving one took a tenth of an allocation's time.
pub(crate) enum Failure {
    NoFreeSpace,
    /// The space is full, or the host has no memory for the tables.
    NoAddress,
}

impl Heap {
    pub fn open(
        device: DeviceName,
        limits: Limits,
        residency: Residency,
        log: Option<Arc<Log>>,
    ) -> Result<Arc<Self>> {
        let space = if limits.has_real_pointers {
            Space::real(limits.alignment)
        } else {
            Space::pseudo(device.clone())?
        };
        let zone = space.zone();
        let caches =
            Caches::new(&limits, log.is_some() || residency.spills() || limits.guard_bytes > 0);
        let state = State {
            space,
            pool: Pool::new(limits),
            records: Segmented::default(),
            checked_records: 0,
            roster: Roster::new(),
            live_bytes: 0,
            peak_live_bytes: 0,
            live_allocations: 0,
            adopted_bytes: 0,
            pinned_bytes: 0,
            ranges: Ranges::default(),
            residency,
            observers: Observers::new(log.clone()),
        };
        Ok(Arc::new_cyclic(|heap: &std::sync::Weak<Self>| Self {
            _listing: Listing::new(&device, zone, heap.clone()),
            device,
            process: Process::current(),
            limits,
            table: Table::new(zone),
            caches,
            log,
            has_had_ranges: AtomicBool::new(false),
            state: CachePadded(Mutex::new(LockRank::Heap, state)),
        }))
    }

    #[inline]
    pub fn device(&self) -> &DeviceName {
        &self.device
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// If not, no call need look for reserved ranges.
    #[inline]
    pub fn may_have_ranges(&self) -> bool {
        self.has_had_ranges.load(Ordering::Relaxed)
    }

    pub(crate) fn note_ranges(&self) {
        self.has_had_ranges.store(true, Ordering::Relaxed);
    }

    /// Writes what has been logged. Call it after allocating or freeing, once no lock is held.
    #[inline]
    pub fn flush_log(&self) {
        if let Some(log) = &self.log {
            log.flush();
        }
    }

    /// Refuses a call from a forked child.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.process.check(&self.device)
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.0.lock()
    }
}

impl State {
    /// Makes sure that the host has memory to track another allocation.
    #[inline]
    pub fn reserve_record(&mut self, table: &Table) -> Result<(), Failure> {
        if self.records.len() < self.checked_records && !self.pool.is_short_of_chunks() {
            return Ok(());
        }
        let grown = Headroom::hold().and_then(|headroom| self.grow_tables(table, &headroom));
        grown.map_err(|_| Failure::NoAddress)
    }

    #[cold]
    pub fn grow_tables(&mut self, table: &Table, headroom: &Headroom) -> Result<()> {
        let records = self.space.reserve(table, &mut self.records, ENTRIES_PER_CHECK);
        records.and_then(|()| self.pool.reserve_chunks()).ok_or_else(no_memory_for_tables)?;
        self.residency.reserve(headroom, self.records.len() + ENTRIES_PER_CHECK)?;
        self.checked_records = self.records.len() + ENTRIES_PER_CHECK;
        Ok(())
    }

    /// Gives `chunk` an address and a record. Without an address, the chunk goes back to the pool.
    #[inline]
    pub fn grant(
        &mut self,
        heap: &Heap,
        chunk: ChunkId,
        request: &PoolRequest<'_>,
    ) -> Option<Grant> {
        let PoolRequest { len_bytes, alignment, holder, label, .. } = *request;
        if let Some(start) = request.segment {
            let end = start - heap.limits.padding(start) + len_bytes;
            return Some(self.grant_segment(heap, chunk, start..end));
        }
        let adopted = request.origin == Origin::ADOPTED;
        if self.roster.open != 0
            && (self.live_bytes + len_bytes > self.peak_live_bytes || self.space.is_crowded())
        {
            self.close_caches(heap);
        }
        let origin = self.origin_for(heap, request);
        let (labelled, alignment_bits) = (label.is_some(), alignment.trailing_zeros() as u8);
        let storage = if adopted { Storage::Adopted } else { Storage::Pooled };
        let record = Record {
            chunk,
            len_bytes,
            pins: 0,
            holder,
            storage,
            contents: Contents::Written,
            is_arriving: false,
            usage: 0,
            labelled,
            alignment_bits,
        };
        let record = self.insert_record(heap, origin, record);

        let ((buffer, offset), addresses) =
            (self.pool.locate(chunk), self.pool.addresses_of(chunk));
        let padding = if adopted { 0 } else { self.pool.limits.guard_bytes };
        let padding = padding + ((addresses.start + padding).wrapping_neg() & (alignment - 1));
        let (base, offset) = (addresses.start + padding, offset + padding);
        let mapping = Mapping { base, len_bytes, buffer, offset, record, generation: 0, origin };
        let Some(base) = self.space.insert(&heap.table, mapping, addresses) else {
            self.remove_record(record);
            return None;
        };
        self.pool.set_owner(chunk, base);
        if adopted {
            self.adopted_bytes += len_bytes;
        } else {
            self.live_allocations += 1;
            self.live_bytes += len_bytes;
            self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
            if let Some(forecast) = &mut self.residency.forecast {
                let record = &mut self.records[record];
                (record.usage, record.contents) =
                    (forecast.add(base, len_bytes), Contents::Unwritten);
            }
            self.observers.allocated(record, base, len_bytes, label);
        }
        let is_counted = origin.cache() != 0 && !origin.is_raw();
        let is_alone = !is_counted || heap.caches.lock(origin.cache()).join();
        Some(Grant { base: VAddr::new(base), record, origin, is_alone })
    }

    /// Like [`Self::grant`], for a chunk that was taken before a record was reserved.
    pub fn grant_taken(
        &mut self,
        heap: &Heap,
        chunk: ChunkId,
        request: &PoolRequest<'_>,
    ) -> Result<Grant> {
        if self.reserve_record(&heap.table).is_err() {
            self.pool.release(chunk);
            return Err(no_memory_for_tables());
        }
        self.grant(heap, chunk, request).ok_or_else(|| self.space.exhausted(request.len_bytes))
    }

    /// Takes a record's real addresses from it, once its entry has been retracted.
    #[inline]
    pub fn release_addresses(&mut self, table: &Table, id: RecordId) {
        let record = &self.records[id];
        self.space
            .release_addresses(table, record.is_adopted(), || self.pool.addresses_of(record.chunk));
    }

    /// Ends the address of an allocation that is the heap's (C3). Its chunk is free at once, unless it is pinned or being moved.
    #[inline]
    pub fn free(&mut self, table: &Table, id: RecordId, base: u64) {
        table.retract(base, id);
        self.space.release_slot(table, base);
        self.release_addresses(table, id);
        self.end_record(id);
        let record = &self.records[id];
        if record.labelled {
            self.observers.labels.note_freed(id, base);
        }
        match record.storage {
            Storage::Pooled | Storage::Moving => {
                self.live_allocations -= 1;
                self.uncount(id, base);
            }
            Storage::Adopted => {
                // The caller may release it now, and the driver may hand it out again.
                self.space.remove_buffer(self.pool.locate(record.chunk).0, base);
                self.adopted_bytes -= record.len_bytes;
            }
            Storage::Reserved => self.end_range(id, base),
        }
        self.remove_if_unused(id);
    }

    /// Leaves a record to its pins.
    #[inline]
    pub fn end_record(&mut self, id: RecordId) {
        let record = &mut self.records[id];
        debug_assert!(record.holder != Holder::Pins, "an allocation was freed twice");
        self.pinned_bytes -= if record.pins > 0 { record.counted_bytes() } else { 0 };
        self.residency.needed_host_bytes -= record.host_bytes();
        record.holder = Holder::Pins;
    }

    /// Takes the pool's allocation or segment at `base` out of the live bytes.
    #[inline]
    pub fn uncount(&mut self, id: RecordId, base: u64) {
        let Record { len_bytes, usage, chunk, .. } = self.records[id];
        self.live_bytes -= len_bytes;
        if let Some(forecast) = &mut self.residency.forecast {
            forecast.remove(usage);
        }
        if chunk == NO_CHUNK {
            self.residency.absent_bytes -= len_bytes;
        }
        self.observers.freed(base, len_bytes);
    }

    /// Changes a record's chunk or contents.
    pub fn change<R>(&mut self, id: RecordId, change: impl FnOnce(&mut Record) -> R) -> R {
        let record = &mut self.records[id];
        self.residency.needed_host_bytes -= record.host_bytes();
        let result = change(record);
        self.residency.needed_host_bytes += record.host_bytes();
        result
    }

    /// Removes the record of a freed allocation that nothing holds any more.
    #[inline]
    pub fn remove_if_unused(&mut self, id: RecordId) {
        if self.records[id].holder == Holder::Pins && !self.records[id].is_fixed() {
            self.remove_record(id);
        }
    }

    #[inline]
    pub fn remove_record(&mut self, id: RecordId) {
        self.residency.drop_copy(id);
        match self.records[id].chunk {
            NO_CHUNK => {}
            chunk => self.pool.release(chunk),
        }
        self.records.remove(id);
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.lock_settled().space.close(&self.table);
        self.flush_log();
    }
}
