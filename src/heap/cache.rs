//! One arena's small chunks, which it frees and hands out again without the heap lock.
//!
//! - C1: a cache issues and frees only while it is open. It opens and closes only under the heap lock, so
//!   whoever has that lock and has closed every cache sees a heap that stands still.
//! - C2: the heap counts an open cache's credit as live, and lends none beyond its peak. So the peak can rise only
//!   under the heap lock, and stays exact.
//! - C3: an allocation whose [`Origin`] names a cache has a stale record. The heap takes it over, under the
//!   cache's lock, before it pins, labels, moves or frees it.
//! - C4: a cache counts the handles that it has issued, whoever frees them. The first takes a reference to the device
//!   for all, and the last drops it. So a handle must not touch the device once it has left the count.

use std::ops::Range;
use std::sync::OnceLock;

use super::record::Grant;
use crate::addr::VAddr;
use crate::error::Result;
use crate::pool::{Arena, Limits, SMALL_BYTES};
use crate::space::{AddressBatch, BufferId, CacheId, Mapping, Origin, RecordId, Table};
use crate::sync::{BriefGuard, BriefMutex, CachePadded, LockRank};

/// The device's own arena and the first streams' have a cache. Each has a bit in a `u128`.
const CACHES: usize = u128::BITS as usize - 1;

/// The largest chunk, in units of alignment. There are four classes to each power of two.
const MOST_UNITS: u32 = 1024;
const CLASSES: usize = class_of(MOST_UNITS) + 1;

/// The limits of one cache: on all its spares, on those of a class, and on freed addresses that the heap still takes for live.
const MOST_SPARE_BYTES: u64 = 32 << 20;
const MOST_SPARES: usize = 1024;
const MOST_FREED: usize = if cfg!(loom) { 2 } else { 1024 };

#[inline]
const fn class_of(units: u32) -> usize {
    let shift = ((units - 1) | 4).ilog2() - 2;
    (((units - 1) >> shift) + 4 * shift) as usize
}

/// A device's caches.
pub(crate) struct Caches {
    /// Shorter allocations can be cached. This is 0 on a device that has no caches.
    below_bytes: u64,
    unit_shift: u32,
    most_spare_bytes: u64,
    caches: [OnceLock<Box<CachePadded<BriefMutex<Cache>>>>; CACHES],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The cache has no spares, and its arena's requests get chunks of their exact size.
    Cold,
    Closed,
    Open,
}

pub(crate) struct Cache {
    pub phase: Phase,
    id: CacheId,
    unit_shift: u32,
    /// The size of the spares that it may still take, and of those that it has.
    room_bytes: u64,
    pub spare_bytes: u64,
    /// The bytes that it may allocate (C2).
    pub credit_bytes: u64,
    /// How many more it has allocated than freed, since the heap last counted.
    pub allocations: i64,
    pub has_reissued: bool,
    handles: usize,
    pub batch: AddressBatch,
    /// The pseudo-pointers that it has freed, whose slots the heap still takes for live.
    pub freed: Vec<u64>,
    classes: [Class; CLASSES],
}

#[derive(Default)]
struct Class {
    /// The size of its chunks, which is its largest request. A size that repeats so wastes nothing.
    units: u32,
    spares: Vec<Spare>,
}

/// A freed allocation that has kept its chunk and its record.
#[derive(Clone, Copy)]
struct Spare {
    base: u64,
    offset: u64,
    buffer: BufferId,
    record: RecordId,
}

/// The caches' state under the heap lock.
pub(crate) struct Roster {
    /// A bit for each cache that is not cold, and for each that is open.
    pub warm: u128,
    pub open: u128,
    /// How many more small allocations the pool serves exactly, before caches warm up.
    pub countdown: u64,
    /// Whether some allocation may have a stale record, or a chunk that was rounded up.
    pub is_inexact: bool,
    /// Records that are set aside for the caches, some of which share a run. See `State::insert_record`.
    pub runs: [Range<RecordId>; 16],
}

impl Roster {
    /// A program with fewer small allocations gains nothing from a cache, and keeps an exact packing.
    pub const WARM_UP: u64 = if cfg!(loom) { 4 } else { 1024 };

    pub fn new() -> Self {
        Self {
            warm: 0,
            open: 0,
            countdown: Self::WARM_UP,
            is_inexact: false,
            runs: Default::default(),
        }
    }
}

/// Why a cache did not allocate or free.
pub(crate) enum Miss {
    /// The cache may succeed once the heap has opened it anew.
    Stale,
    /// Only the pool can do it.
    Unable,
}

impl Caches {
    /// With `is_watched` the heap must see every allocation, so there are none.
    pub fn new(limits: &Limits, is_watched: bool) -> Self {
        let most_spare_bytes = MOST_SPARE_BYTES.min(limits.budget_bytes() / 16);
        let most_bytes = SMALL_BYTES.min(most_spare_bytes).min(limits.max_buffer_bytes);
        let most_units = (most_bytes / limits.alignment).min(MOST_UNITS.into());
        let are_on = most_units > 0 && limits.share_blocks && !is_watched;
        Self {
            below_bytes: if are_on { most_units * limits.alignment + 1 } else { 0 },
            unit_shift: limits.alignment.ilog2(),
            most_spare_bytes,
            caches: std::array::from_fn(|_| OnceLock::new()),
        }
    }

    /// The cache of an arena, if it can have one.
    #[inline]
    pub fn id_of(arena: Arena) -> Option<CacheId> {
        (usize::from(arena) < CACHES).then(|| arena as CacheId + 1)
    }

    /// The units of alignment that a request needs, if it can be cached.
    #[inline]
    pub fn units(&self, len_bytes: u64, alignment: u64) -> Option<u32> {
        ((len_bytes < self.below_bytes) & (alignment <= 1 << self.unit_shift))
            .then(|| (len_bytes.saturating_sub(1) >> self.unit_shift) as u32 + 1)
    }

    /// `None` until the cache [has been made](Self::make), and for the heap's own id.
    #[inline]
    pub fn try_lock(&self, id: CacheId) -> Option<BriefGuard<'_, Cache>> {
        Some(self.caches.get(usize::from(id).wrapping_sub(1))?.get()?.0.lock())
    }

    pub fn lock(&self, id: CacheId) -> BriefGuard<'_, Cache> {
        self.try_lock(id).expect("the cache was made")
    }

    /// Does nothing the second time.
    pub fn make(&self, id: CacheId) {
        self.caches[usize::from(id) - 1].get_or_init(|| {
            let cache = Cache {
                phase: Phase::Cold,
                id,
                unit_shift: self.unit_shift,
                room_bytes: self.most_spare_bytes,
                spare_bytes: 0,
                credit_bytes: 0,
                allocations: 0,
                has_reissued: false,
                handles: 0,
                batch: AddressBatch::default(),
                freed: Vec::with_capacity(MOST_FREED),
                classes: std::array::from_fn(|_| Class::default()),
            };
            Box::new(CachePadded(BriefMutex::new(LockRank::Cache, cache)))
        });
    }
}

impl Class {
    /// Makes room for more spares, if it may and can.
    #[cold]
    fn grow(&mut self) -> bool {
        self.spares.len() < MOST_SPARES && self.spares.try_reserve(1).is_ok()
    }
}

impl Cache {
    /// The size of chunk that the pool should give a request of `units`, or 0 if it need not be cached.
    #[inline]
    pub fn units_for(&self, units: u32) -> u32 {
        if self.phase == Phase::Cold { 0 } else { self.classes[class_of(units)].units }
    }

    /// Allocates in a spare chunk.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        table: &Table,
        (len_bytes, units): (u64, u32),
        is_raw: bool,
    ) -> Result<Grant, Miss> {
        let class = &mut self.classes[class_of(units)];
        if units > class.units {
            return Err(if self.phase == Phase::Cold { Miss::Unable } else { Miss::Stale });
        }
        let &Spare { base, offset, buffer, record } = class.spares.last().ok_or(Miss::Unable)?;
        let credit_bytes = self.credit_bytes.checked_sub(len_bytes).ok_or(Miss::Stale)?;
        // A closed cache has no batch (C1).
        let position = self.batch.take().ok_or(Miss::Stale)?;
        class.spares.pop();
        let chunk_bytes = u64::from(class.units) << self.unit_shift;
        self.spare_bytes -= chunk_bytes;
        self.room_bytes += chunk_bytes;
        self.credit_bytes = credit_bytes;
        self.allocations += 1;
        self.has_reissued = true;
        let origin = Origin::new(self.id, is_raw, class.units);
        let mapping = Mapping { base, len_bytes, buffer, offset, record, generation: 0, origin };
        let base = VAddr::new(table.reissue(mapping, position));
        Ok(Grant { base, record, origin, is_alone: is_raw || self.join() })
    }

    /// Counts a handle, and returns whether it is the first (C4).
    #[inline]
    pub fn join(&mut self) -> bool {
        self.handles += 1;
        self.handles == 1
    }

    /// Takes a handle out of the count, and returns whether it was the last (C4).
    #[inline]
    pub fn leave(&mut self) -> bool {
        self.handles -= 1;
        self.handles == 0
    }

    /// Frees an allocation that still has `origin`, which names this cache, and keeps its chunk.
    #[inline(always)]
    pub fn free(
        &mut self,
        table: &Table,
        (base, record): (u64, RecordId),
        origin: Origin,
    ) -> Result<(), Miss> {
        if (self.phase != Phase::Open) | (self.freed.len() == MOST_FREED) {
            return Err(if self.phase == Phase::Cold { Miss::Unable } else { Miss::Stale });
        }
        let class = &mut self.classes[class_of(origin.units())];
        let chunk_bytes = u64::from(class.units) << self.unit_shift;
        if origin.units() != class.units
            || chunk_bytes > self.room_bytes
            || (class.spares.len() == class.spares.capacity() && !class.grow())
        {
            return Err(Miss::Unable);
        }
        let found = table.get(base, record).filter(|mapping| mapping.origin == origin);
        let Mapping { len_bytes, offset, buffer, .. } = found.ok_or(Miss::Unable)?;
        table.retract(base, record);
        class.spares.push(Spare { base, offset, buffer, record });
        if table.has_slots() {
            self.freed.push(base);
        }
        self.spare_bytes += chunk_bytes;
        self.room_bytes -= chunk_bytes;
        self.credit_bytes += len_bytes;
        self.allocations -= 1;
        Ok(())
    }

    /// Makes the class of `units` hold that much. `release` gets the spares that are then too small.
    pub fn widen_class(&mut self, units: u32, release: impl FnMut(RecordId)) {
        if units > self.classes[class_of(units)].units {
            self.drain_class(class_of(units), release);
            self.classes[class_of(units)].units = units;
        }
    }

    /// Passes every spare to `release`.
    pub fn drain(&mut self, mut release: impl FnMut(RecordId)) {
        (0..CLASSES).for_each(|class| self.drain_class(class, &mut release));
    }

    /// Forgets the sizes that it has seen. The cache must be closed and drained.
    pub fn cool(&mut self) {
        self.phase = Phase::Cold;
        self.classes.fill_with(Class::default);
    }

    fn drain_class(&mut self, class: usize, release: impl FnMut(RecordId)) {
        let Class { units, spares } = &mut self.classes[class];
        let len_bytes = spares.len() as u64 * (u64::from(*units) << self.unit_shift);
        self.spare_bytes -= len_bytes;
        self.room_bytes += len_bytes;
        spares.drain(..).map(|spare| spare.record).for_each(release);
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn a_class_wastes_less_than_a_quarter() {
    let mut smallest = 1;
    for units in 2..=MOST_UNITS {
        match class_of(units) - class_of(units - 1) {
            0 => assert!((units - smallest) * 4 < smallest, "{smallest} shares with {units}"),
            1 => smallest = units,
            _ => panic!("a class below {units} is unused"),
        }
    }
    assert_eq!(class_of(1), 0);
}
