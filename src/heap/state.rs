//! The heap, and the state that its lock guards.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cache::{Caches, Roster};
use super::directory::Listing;
use super::host_pool::HostPool;
use super::log::Log;
use super::observers::Observers;
use super::range_map::{Ranges, SegmentId};
use super::record::{Pins, Record};
use super::residency::Residency;
use crate::error::{DeviceName, Result};
use crate::files::OpenFiles;
use crate::fork::Process;
use crate::plan::Activity;
use crate::pool::{Limits, Pool};
use crate::space::{Space, Table};
use crate::stable_slab::StableSlab;
use crate::sync::{Arc, CachePadded, LockRank, Mutex, MutexGuard};
use crate::trace::{Cause, Trace, Wait};

pub(crate) struct Heap {
    pub device: DeviceName,
    pub process: Process,
    pub limits: Limits,
    pub table: Table,
    pub caches: Caches,
    pub host_pool: Arc<HostPool>,
    pub open_files: OpenFiles,
    pub planning: Activity,
    state: CachePadded<Mutex<State>>,
    log: Option<Arc<Log>>,
    pub trace: Option<Arc<Trace>>,
    /// Relaxed: whoever has a range's address has seen this set. For anyone else it is a hint, so it is not loom's.
    has_had_ranges: AtomicBool,
    /// Last, so that the zone is known as closed before the device stops being listed.
    _listing: Listing,
}

pub(crate) struct State {
    pub space: Space,
    pub pool: Pool,
    pub records: StableSlab<Record>,
    /// The number of records up to which the host is known to have memory for all tables.
    pub checked_records: usize,
    pub roster: Roster,
    /// These two are exact once every cache is closed.
    pub live_bytes: u64,
    pub live_allocations: u64,
    /// The peak since the last reset, and the highest one before that.
    pub peak_live_bytes: u64,
    pub earlier_peak_bytes: u64,
    /// The parts of ordinary allocations that have no segment yet. Users see them as live, and the paging policy does not.
    pub unstored_bytes: u64,
    pub adopted_bytes: u64,
    /// The part of `live_bytes` that is pinned.
    pub pinned_bytes: u64,
    /// The pins of the allocations whose pointers kernels have stored, by base.
    pub(super) anchors: BTreeMap<u64, Vec<Pins>>,
    pub ranges: Ranges,
    pub residency: Residency,
    pub observers: Observers,
}

impl Heap {
    pub fn open(
        device: DeviceName,
        limits: Limits,
        residency: Residency,
        log: Option<Arc<Log>>,
        trace: Option<Arc<Trace>>,
    ) -> Result<Arc<Self>> {
        let space = if limits.has_real_pointers {
            Space::real(limits.alignment)
        } else {
            Space::pseudo(device.clone())?
        };
        let zone = space.zone();
        let is_observed = log.is_some() || trace.is_some();
        let caches = Caches::new(&limits, is_observed || limits.spills || limits.guard_bytes > 0);
        let planning = residency.planning.clone();
        let state = State {
            space,
            pool: Pool::new(limits.clone()),
            records: StableSlab::default(),
            checked_records: 0,
            roster: Roster::new(),
            live_bytes: 0,
            peak_live_bytes: 0,
            earlier_peak_bytes: 0,
            live_allocations: 0,
            unstored_bytes: 0,
            adopted_bytes: 0,
            anchors: BTreeMap::new(),
            pinned_bytes: 0,
            ranges: Ranges::default(),
            residency,
            observers: Observers::new(log.clone(), trace.clone()),
        };
        Ok(Arc::new_cyclic(|heap: &std::sync::Weak<Self>| Self {
            _listing: Listing::new(&device, zone, heap.clone()),
            device,
            process: Process::current(),
            limits,
            table: Table::new(zone),
            caches,
            host_pool: Arc::default(),
            open_files: OpenFiles::default(),
            planning,
            log,
            trace,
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

    /// Whether the device has ever had a range. If not, no call need look for reserved ranges.
    #[inline]
    pub fn may_have_ranges(&self) -> bool {
        self.has_had_ranges.load(Ordering::Relaxed)
    }

    pub fn note_ranges(&self) {
        self.has_had_ranges.store(true, Ordering::Relaxed);
    }

    /// Writes the pending text of the log and the trace. Call it after allocating or freeing, once no lock is held.
    #[inline]
    pub fn flush_outputs(&self) {
        if let Some(log) = &self.log {
            log.spool.flush();
        }
        if let Some(trace) = &self.trace {
            self.flush_trace(trace);
        }
    }

    #[cold]
    fn flush_trace(&self, trace: &Trace) {
        let state = self.lock();
        let resident_bytes = state.resident_bytes();
        let spilled_bytes = state.residency.absent_bytes + state.unstored_bytes;
        trace.count([
            resident_bytes + spilled_bytes,
            resident_bytes,
            spilled_bytes,
            state.pool.reserved_bytes,
            state.residency.folder_bytes,
            state.residency.mapped_bytes,
        ]);
        drop(state);
        trace.flush();
    }

    /// Has the trace show that this thread waits, for as long as the result lives.
    #[inline]
    pub fn wait(&self, cause: Cause) -> Option<Wait<'_>> {
        self.trace.as_deref().map(|trace| Wait::new(trace, cause))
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
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.0.lock()
    }

    /// Locks the heap with every cache closed (C1).
    pub fn lock_settled(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        state.close_caches(self);
        state
    }
}

impl State {
    /// The live bytes that are on the device.
    pub fn resident_bytes(&self) -> u64 {
        self.live_bytes - self.residency.absent_bytes
    }

    pub fn record_of(&self, id: SegmentId) -> &Record {
        &self.records[self.ranges.segments[id].mapping.record]
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.lock_settled().space.close(&self.table);
        self.flush_outputs();
    }
}
