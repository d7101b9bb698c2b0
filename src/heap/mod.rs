//! A device's allocations: it joins the space, which gives addresses, to the pool, which gives room.

mod directory;
mod labels;
mod log;
mod lookup;
mod placement;
mod residency;
mod survey;

use std::ops::Range;

use slab::Slab;

use crate::addr::VAddr;
use crate::error::{DeviceName, Error, ErrorKind, Result};
use crate::fork::Process;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom, no_memory_for_tables};
use crate::pool::{Arena, ChunkId, Limits, Plan, Pool};
use crate::space::{BufferId, Mapping, PseudoSpace, RealSpace, RecordId, Table};
use crate::sync::{Arc, Mutex, MutexGuard};
use labels::Labels;

pub(crate) use directory::name_device;
pub(crate) use log::Log;
pub(crate) use placement::{Held, Operands};
pub(crate) use residency::Residency;
pub(crate) use survey::{Region, Tenant};

/// The chunk of an allocation that is only on the host.
const NO_CHUNK: ChunkId = ChunkId::MAX;

pub(crate) struct Heap {
    pub device: DeviceName,
    pub process: Process,
    table: Table,
    state: Mutex<HeapState>,
    /// Last, so that the window is known as closed before the device stops being listed.
    _listing: directory::Listing,
}

pub(crate) struct HeapState {
    pub pool: Pool,
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    pub live_allocations: u64,
    pub adopted_bytes: u64,
    pub residency: Residency,
    pub log: Option<Log>,
    /// Whether `residency` or `log` must hear of allocations and frees.
    is_watched: bool,
    space: Space,
    records: Slab<Record>,
    /// The number of records up to which the host is known to have memory for all tables.
    checked_records: usize,
    labels: Labels,
}

enum Space {
    Pseudo(Box<PseudoSpace>),
    Real(RealSpace),
}

/// It outlives its address while pins remain. The chunk is its placement. Whoever frees knows the
/// base and length already; leaving them out keeps more records in cache, and lets the table's entry
/// be fetched beside this one.
struct Record {
    chunk: ChunkId,
    pins: u64,
    holder: Holder,
    labelled: bool,
    adopted: bool,
    /// What a move must keep.
    alignment_bits: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// An `Allocation`, which alone may free it.
    Owner,
    /// Whoever has the address.
    Raw,
    /// Freed, and waiting for its last pin.
    Pins,
}

/// A validated request.
#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    pub len_bytes: u64,
    pub alignment: u64,
    /// See [`Limits::room_for`].
    pub room_bytes: u64,
    pub arena: Arena,
    pub holder: Holder,
    pub label: Option<&'a str>,
    pub adopted: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Granted {
    pub base: VAddr,
    pub record: RecordId,
}

pub(crate) enum Lack {
    Room,
    /// The space is full, or the host has no memory for the tables.
    Addresses,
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
        let state = Mutex::new(HeapState {
            pool: Pool::new(limits),
            live_bytes: 0,
            peak_live_bytes: 0,
            live_allocations: 0,
            adopted_bytes: 0,
            is_watched: residency.spills || log.is_some(),
            residency,
            log,
            space,
            records: Slab::new(),
            checked_records: 0,
            labels: Labels::default(),
        });
        Ok(Arc::new_cyclic(|heap| {
            let _listing = directory::Listing::new(&device, window, heap.clone());
            Self { device, process: Process::current(), table: Table::new(), state, _listing }
        }))
    }

    /// Refuses a call from a forked child.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.process.check(&self.device)
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, HeapState> {
        self.state.lock()
    }

    /// Allocates in the chunk that `find` takes from the pool. The error is small on purpose:
    /// moving a whole `Error`'s worth of bytes took a tenth of an allocation's time.
    #[inline]
    pub fn allocate(
        &self,
        demand: &Demand<'_>,
        find: impl FnOnce(&mut Pool) -> Option<ChunkId>,
    ) -> Result<Granted, Lack> {
        let mut state = self.lock();
        if state.records.len() >= state.checked_records || state.pool.is_short_of_chunks() {
            state.grow_tables().map_err(|_| Lack::Addresses)?;
        }
        let chunk = find(&mut state.pool).ok_or(Lack::Room)?;
        state.grant(&self.table, chunk, demand).ok_or(Lack::Addresses)
    }

    /// The error for [`Lack::Addresses`].
    pub fn out_of_addresses(&self, demand: &Demand<'_>) -> Error {
        self.lock().out_of_addresses(demand)
    }

    /// Makes sure that the tables can take a new block in `arena`, and an allocation in it.
    pub fn reserve_block(&self, headroom: &Headroom, arena: Arena) -> Result<()> {
        let mut state = self.lock();
        if let Space::Real(space) = &mut state.space {
            space.reserve_buffer(headroom)?;
        }
        headroom.reserve_slab(&mut state.records, 1)?;
        state.pool.reserve_chunks(headroom)?;
        state.pool.reserve_block(headroom, arena)
    }

    /// Adds a new block, whose memory starts at `start` if pointers are real, and allocates in it.
    pub fn allocate_in_new_block(
        &self,
        demand: &Demand<'_>,
        buffer: BufferId,
        start: u64,
        plan: Plan,
    ) -> Result<Granted> {
        let mut state = self.lock();
        let gap_bytes = state.pool.limits.alignment;
        if let Space::Real(space) = &mut state.space {
            space.add_buffer(buffer, start, plan.len_bytes + gap_bytes);
        }
        let chunk = state.pool.add_block(buffer, plan, demand.arena, demand.room_bytes);
        state.grant(&self.table, chunk, demand).ok_or_else(|| state.out_of_addresses(demand))
    }

    pub fn has_real_memory_in(&self, range: &Range<u64>) -> bool {
        matches!(&self.lock().space, Space::Real(space) if space.overlaps(range))
    }

    /// Gives an address to a block that is the caller's.
    pub fn adopt(&self, buffer: BufferId, start: u64, len_bytes: u64) -> Result<VAddr> {
        let demand = Demand {
            len_bytes,
            alignment: 1,
            room_bytes: len_bytes,
            arena: 0,
            holder: Holder::Raw,
            label: None,
            adopted: true,
        };
        let mut state = self.lock();
        if let Space::Real(space) = &mut state.space {
            space.add_buffer(buffer, start, len_bytes);
        }
        let chunk = state.pool.add_adopted_block(buffer);
        let granted = state.grant(&self.table, chunk, &demand);
        granted.map(|granted| granted.base).ok_or_else(|| state.out_of_addresses(&demand))
    }

    pub fn take_empty_blocks(&self, chosen: impl Fn(Arena) -> bool) -> Vec<BufferId> {
        let mut state = self.lock();
        let blocks = state.pool.take_empty_blocks(chosen);
        if let Space::Real(space) = &mut state.space {
            blocks.iter().for_each(|&block| space.remove_buffer(block));
        }
        blocks
    }

    /// Frees for the record's owner. Nobody else can free it, so the id cannot be stale.
    #[inline]
    pub fn free_owned(&self, record: RecordId, base: VAddr, len_bytes: u64) {
        if self.process.is_current() {
            self.lock().free(&self.table, record, base.get(), len_bytes);
        }
    }

    /// Returns whether the memory was adopted.
    pub fn free_raw(&self, addr: VAddr) -> Result<bool> {
        self.with_raw_record(addr, |state, mapping| {
            let adopted = state.records[mapping.record as usize].adopted;
            state.free(&self.table, mapping.record, mapping.base, mapping.len_bytes);
            adopted
        })
    }

    pub fn take_ownership(&self, addr: VAddr) -> Result<Mapping> {
        self.with_raw_record(addr, |state, mapping| {
            state.records[mapping.record as usize].holder = Holder::Owner;
            mapping
        })
    }

    pub fn give_up_ownership(&self, record: RecordId) {
        if self.process.is_current() {
            self.lock().records[record as usize].holder = Holder::Raw;
        }
    }

    /// Keeps the storage of a range from reuse until [`Self::unpin`], even if it is freed.
    pub fn pin(&self, addr: VAddr, len_bytes: u64) -> Result<Mapping> {
        self.with_mapping(addr, len_bytes, |state, mapping| {
            state.records[mapping.record as usize].pins += 1;
            Ok(mapping)
        })
    }

    /// Pins each range in turn, under one lock unless one is bad. `note` runs under it, and its error
    /// leaves that range pinned.
    #[inline]
    pub fn pin_each(
        &self,
        ranges: impl Iterator<Item = (VAddr, u64)>,
        mut note: impl FnMut(Mapping) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.lock();
        for (addr, len_bytes) in ranges {
            let mapping = match self.table.lookup(addr.get()) {
                Some(mapping) if mapping.covers(addr.get(), len_bytes) => {
                    state.records[mapping.record as usize].pins += 1;
                    mapping
                }
                _ => {
                    drop(state);
                    let mapping = self.pin(addr, len_bytes)?;
                    state = self.lock();
                    mapping
                }
            };
            note(mapping)?;
        }
        Ok(())
    }

    pub fn unpin(&self, record: RecordId) {
        self.unpin_each(&[record]);
    }

    pub fn unpin_each(&self, records: &[RecordId]) {
        let mut state = self.lock();
        for &record in records {
            let pinned = &mut state.records[record as usize];
            pinned.pins -= 1;
            if pinned.pins == 0 && pinned.holder == Holder::Pins {
                state.discard(record);
            }
        }
    }

    pub fn set_label(&self, addr: VAddr, label: &str) -> Result<()> {
        self.with_mapping(addr, 0, |state, mapping| {
            state.records[mapping.record as usize].labelled = true;
            state.labels.set(mapping.record, label);
            Ok(())
        })
    }

    /// Runs `action` on the allocation that starts at `addr`, which no `Allocation` may own.
    #[inline]
    fn with_raw_record<R>(
        &self,
        addr: VAddr,
        action: impl FnOnce(&mut HeapState, Mapping) -> R,
    ) -> Result<R> {
        self.with_mapping(addr, 0, |state, mapping| {
            if mapping.base != addr.get() {
                Err(ErrorKind::Interior)
            } else if state.records[mapping.record as usize].holder == Holder::Owner {
                Err(ErrorKind::Owned)
            } else {
                Ok(action(state, mapping))
            }
        })
    }
}

impl HeapState {
    /// Whether so much of the budget lies unused in blocks that streams should share them.
    pub fn is_wasteful(&self) -> bool {
        self.pool.reserved_bytes - self.resident_bytes() > self.pool.limits.budget_bytes / 4
    }

    #[cold]
    fn grow_tables(&mut self) -> Result<()> {
        let headroom = Headroom::hold()?;
        headroom.reserve_slab(&mut self.records, ENTRIES_PER_CHECK)?;
        self.pool.reserve_chunks(&headroom)?;
        self.labels.reserve(&headroom)?;
        self.residency.reserve(&headroom)?;
        self.checked_records = self.records.len() + ENTRIES_PER_CHECK;
        Ok(())
    }

    fn out_of_addresses(&self, demand: &Demand<'_>) -> Error {
        match &self.space {
            Space::Pseudo(space) => space.exhausted(demand.len_bytes),
            Space::Real(_) => no_memory_for_tables(),
        }
    }

    fn resident_bytes(&self) -> u64 {
        self.live_bytes - self.residency.absent_bytes
    }

    /// How far the budget would be passed with `room_bytes` more, however well all were packed.
    pub fn shortage(&self, room_bytes: u64) -> u64 {
        self.resident_bytes()
            .saturating_add(room_bytes)
            .saturating_sub(self.pool.limits.budget_bytes)
    }

    #[cold]
    fn note_granted(&mut self, record: RecordId, base: u64, len_bytes: u64) {
        self.residency.note_use(record, base);
        self.log.iter_mut().for_each(|log| log.record("allocate", base, len_bytes));
    }

    #[cold]
    fn note_freed(&mut self, id: RecordId, base: u64, len_bytes: u64) {
        self.residency.forget_use(id);
        if self.records[id as usize].chunk == NO_CHUNK {
            self.residency.absent_bytes -= len_bytes;
        }
        self.log.iter_mut().for_each(|log| log.record("free", base, len_bytes));
    }

    #[inline]
    fn grant(&mut self, table: &Table, chunk: ChunkId, demand: &Demand<'_>) -> Option<Granted> {
        let Demand { len_bytes, alignment, holder, label, adopted, .. } = *demand;
        let (buffer, start) = self.pool.locate(chunk);
        let offset = start + if adopted { 0 } else { self.pool.limits.guard_bytes };
        let record = self.records.vacant_key() as RecordId;
        let mut mapping = Mapping { base: 0, len_bytes, buffer, offset, record };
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
        let labelled = label.is_some();
        let alignment_bits = alignment.trailing_zeros() as u8;
        self.records.insert(Record { chunk, pins: 0, holder, labelled, adopted, alignment_bits });
        self.pool.set_tenant(chunk, base);
        if let Some(label) = label {
            self.labels.set(record, label);
        }
        if adopted {
            self.adopted_bytes += len_bytes;
        } else {
            self.live_allocations += 1;
            self.live_bytes += len_bytes;
            self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
            if self.is_watched {
                self.note_granted(record, base, len_bytes);
            }
        }
        Some(Granted { base: VAddr::new(base), record })
    }

    #[inline]
    fn free(&mut self, table: &Table, id: RecordId, base: u64, len_bytes: u64) {
        let record = &mut self.records[id as usize];
        record.holder = Holder::Pins;
        match &mut self.space {
            Space::Pseudo(space) => space.remove(table, base),
            Space::Real(space) => {
                let buffer = self.pool.locate(record.chunk).0;
                space.remove(buffer, base);
                if record.adopted {
                    // The caller may release it now, and the driver may hand it out again.
                    space.remove_buffer(buffer);
                }
            }
        }
        if record.labelled {
            self.labels.note_freed(id, base);
        }
        let is_pinned = record.pins > 0;
        if record.adopted {
            self.adopted_bytes -= len_bytes;
        } else {
            self.live_allocations -= 1;
            self.live_bytes -= len_bytes;
            if self.is_watched {
                self.note_freed(id, base, len_bytes);
            }
        }
        if !is_pinned {
            self.discard(id);
        }
    }

    #[inline]
    fn discard(&mut self, id: RecordId) {
        if self.is_watched {
            self.residency.drop_copy(id);
        }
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
