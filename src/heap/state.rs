//! What the heap lock guards, and the two changes that all others build on: granting and freeing.

use slab::Slab;

use super::directory::Listing;
use super::log::Log;
use super::observers::Observers;
use super::residency::Residency;
use crate::addr::VAddr;
use crate::error::{DeviceName, Error, Result};
use crate::fork::Process;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom, no_memory_for_tables};
use crate::pool::{Arena, ChunkId, Limits, Pool};
use crate::space::{Mapping, PseudoSpace, RealSpace, RecordId, Table};
use crate::sync::{Arc, Mutex, MutexGuard, Rank};

/// The chunk of an evicted allocation, whose bytes are only on the host.
pub(super) const NO_CHUNK: ChunkId = ChunkId::MAX;

pub(crate) struct Heap {
    pub(super) device: DeviceName,
    pub(super) process: Process,
    pub(super) limits: Limits,
    pub(super) table: Table,
    state: Mutex<State>,
    log: Option<Arc<Log>>,
    /// Last, so that the window is known as closed before the device stops being listed.
    _listing: Listing,
}

pub(super) struct State {
    pub space: Space,
    pub pool: Pool,
    pub records: Slab<Record>,
    /// The number of records up to which the host is known to have memory for all tables.
    checked_records: usize,
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    pub live_allocations: u64,
    pub adopted_bytes: u64,
    pub residency: Residency,
    pub observers: Observers,
}

pub(super) enum Space {
    Pseudo(Box<PseudoSpace>),
    Real(RealSpace),
}

/// An allocation's record. If the allocation is freed while pinned, the record stays until the last pin is
/// dropped. It has no base or length, because whoever frees knows both, and smaller records stay in cache.
pub(super) struct Record {
    /// Where its bytes are.
    pub chunk: ChunkId,
    pub pins: u64,
    pub holder: Holder,
    pub storage: Storage,
    pub labelled: bool,
    /// The alignment that was asked for, which a move must keep.
    pub alignment_bits: u8,
}

const _: () = assert!(size_of::<Record>() <= 16, "four records share a cache line");

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Storage {
    Pooled,
    /// Pooled, and held by a mover.
    Moving,
    /// The caller's own, which never moves.
    Adopted,
}

impl Record {
    #[inline]
    pub fn is_adopted(&self) -> bool {
        self.storage == Storage::Adopted
    }
}

/// Who may free an allocation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// Only its `Allocation` handle.
    Handle,
    /// Whoever has the address.
    Raw,
    /// Nobody: it has been freed, and waits for its last pin.
    Pins,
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
    pub adopted: bool,
}

/// A new allocation.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub base: VAddr,
    pub record: RecordId,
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
        real_pointers: bool,
        residency: Residency,
        log: Option<Log>,
    ) -> Result<Arc<Self>> {
        let (space, window) = if real_pointers {
            (Space::Real(RealSpace::default()), None)
        } else {
            let space = PseudoSpace::new(device.clone())?;
            let window = space.window();
            (Space::Pseudo(Box::new(space)), Some(window))
        };
        let log = log.map(Arc::new);
        let state = State {
            space,
            pool: Pool::new(limits),
            records: Slab::new(),
            checked_records: 0,
            live_bytes: 0,
            peak_live_bytes: 0,
            live_allocations: 0,
            adopted_bytes: 0,
            residency,
            observers: Observers::new(log.clone()),
        };
        Ok(Arc::new_cyclic(|heap: &std::sync::Weak<Self>| Self {
            _listing: Listing::new(&device, window, heap.clone()),
            device,
            process: Process::current(),
            limits,
            table: Table::new(),
            log,
            state: Mutex::new(Rank::Heap, state),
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
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl State {
    /// Makes sure that the host has memory to track another allocation.
    #[inline]
    pub fn reserve_record(&mut self) -> Result<(), Failure> {
        if self.records.len() < self.checked_records && !self.pool.is_short_of_chunks() {
            return Ok(());
        }
        self.grow_tables().map_err(|_| Failure::NoAddress)
    }

    #[cold]
    fn grow_tables(&mut self) -> Result<()> {
        let headroom = Headroom::hold()?;
        headroom.reserve_slab(&mut self.records, ENTRIES_PER_CHECK)?;
        self.pool.reserve_chunks(&headroom)?;
        self.observers.labels.reserve(&headroom)?;
        self.residency.reserve(&headroom)?;
        self.checked_records = self.records.len() + ENTRIES_PER_CHECK;
        Ok(())
    }

    /// The error for [`Failure::NoAddress`].
    pub fn no_address(&self, request: &PoolRequest<'_>) -> Error {
        match &self.space {
            Space::Pseudo(space) => space.exhausted(request.len_bytes),
            Space::Real(_) => no_memory_for_tables(),
        }
    }

    /// Gives `chunk` an address and a record. Without an address, the chunk goes back to the pool.
    #[inline]
    pub fn grant(
        &mut self,
        table: &Table,
        chunk: ChunkId,
        request: &PoolRequest<'_>,
    ) -> Option<Grant> {
        let PoolRequest { len_bytes, alignment, holder, label, adopted, .. } = *request;
        let (buffer, start) = self.pool.locate(chunk);
        let offset = start + if adopted { 0 } else { self.pool.limits.guard_bytes };
        let record = self.records.vacant_key() as RecordId;
        let mut mapping = Mapping { base: 0, len_bytes, buffer, offset, record, generation: 0 };
        let base = match &mut self.space {
            Space::Pseudo(space) => {
                mapping.offset += offset.wrapping_neg() & (alignment - 1);
                let Some(base) = space.insert(table, mapping) else {
                    self.pool.release(chunk);
                    return None;
                };
                base
            }
            Space::Real(space) => {
                mapping.offset +=
                    (space.start_of(buffer) + offset).wrapping_neg() & (alignment - 1);
                space.insert(mapping)
            }
        };
        let (labelled, alignment_bits) = (label.is_some(), alignment.trailing_zeros() as u8);
        let storage = if adopted { Storage::Adopted } else { Storage::Pooled };
        self.records.insert(Record { chunk, pins: 0, holder, storage, labelled, alignment_bits });
        self.pool.set_owner(chunk, base);
        if adopted {
            self.adopted_bytes += len_bytes;
        } else {
            self.live_allocations += 1;
            self.live_bytes += len_bytes;
            self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
            self.residency.note_use(record, base);
            self.observers.allocated(record, base, len_bytes, label);
        }
        Some(Grant { base: VAddr::new(base), record })
    }

    /// Ends an allocation's address. Its chunk is free at once, unless it is pinned.
    #[inline]
    pub fn free(&mut self, table: &Table, id: RecordId, base: u64, len_bytes: u64) {
        let record = &mut self.records[id as usize];
        debug_assert!(record.holder != Holder::Pins, "an allocation was freed twice");
        record.holder = Holder::Pins;
        match &mut self.space {
            Space::Pseudo(space) => space.remove(table, base),
            Space::Real(space) => {
                let buffer = self.pool.locate(record.chunk).0;
                space.remove(buffer, base);
                if record.is_adopted() {
                    // The caller may release it now, and the driver may hand it out again.
                    space.remove_buffer(buffer);
                }
            }
        }
        if record.labelled {
            self.observers.labels.note_freed(id, base);
        }
        if record.is_adopted() {
            self.adopted_bytes -= len_bytes;
        } else {
            self.live_allocations -= 1;
            self.live_bytes -= len_bytes;
            self.residency.forget_use(id);
            if record.chunk == NO_CHUNK {
                self.residency.evicted_bytes -= len_bytes;
            }
            self.observers.freed(base, len_bytes);
        }
        if record.pins == 0 {
            self.remove_record(id);
        }
    }

    #[inline]
    pub fn remove_record(&mut self, id: RecordId) {
        self.residency.drop_copy(id);
        match self.records.remove(id as usize).chunk {
            NO_CHUNK => {}
            chunk => self.pool.release(chunk),
        }
    }
}

impl Drop for Heap {
    /// Closing frees what is left, so those addresses too must keep their distance from reuse.
    fn drop(&mut self) {
        if let Space::Pseudo(space) = &mut self.state.lock().space {
            self.table.live_bases().for_each(|base| space.release_slot(base));
        }
    }
}
