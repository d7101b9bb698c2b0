//! A device's totals of spilled memory, and the host copies that they count.

use std::collections::{BTreeMap, HashMap};

use super::host_bytes::{HostBytes, Medium};
use super::host_pool::Slab;
use super::record::Record;
use crate::backend::{Properties, Sharing};
use crate::error::Result;
use crate::files::Folder;
use crate::forecast::Forecast;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom, no_memory_for_tables};
use crate::pages;
use crate::plan::{Activity, Planner};
use crate::pool::Limits;
use crate::space::RecordId;
use crate::sync::Arc;

/// The largest ring between a device and its files. On a CPU it fits the cache, and a GPU's copies are long enough to fill its link.
const CPU_RING_BYTES: u64 = 4 << 20;
const GPU_RING_BYTES: u64 = 8 << 20;

/// A ring that is kept takes at most this part of `host-budget`, and has at least so many bytes.
const RING_PART: u64 = 4;
const LEAST_RING_BYTES: u64 = 128 << 10;

/// See [`Residency::note_released`]. A trim costs page faults later, so it is rarer where nothing shows that the host is short.
const TIGHT_UNTRIMMED_BYTES: u64 = 32 << 20;
const UNTRIMMED_BYTES: u64 = 256 << 20;

/// The cost of moving memory so far. `Stats` explains each count.
#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub moved_bytes: u64,
    pub spilled_bytes: u64,
    pub restored_bytes: u64,
    pub file_written_bytes: u64,
    pub file_read_bytes: u64,
    pub demand_misses: u64,
    pub wait_nanos: u64,
    pub idle_nanos: u64,
}

/// A copy in the host pool of a device with a folder. The greatest is the first to make way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Occupant {
    pub is_unneeded: bool,
    pub wait: u64,
    pub len_bytes: u64,
    pub record: RecordId,
}

/// The bytes that have been spilled and restored, for each label.
pub(crate) type PagedByLabel = BTreeMap<Option<Arc<str>>, [u64; 2]>;

#[derive(Default)]
pub(crate) struct Residency {
    /// `None` without `spill=on`. Then only compaction and merges use the host.
    pub forecast: Option<Box<Forecast>>,
    /// The planner once memory has been short, and until then.
    pub planner: Option<Box<Planner>>,
    pub idle_planner: Option<Box<Planner>>,
    pub planning: Activity,
    /// Whether the planner will want commands timed.
    pub is_timed: bool,
    /// The most that a plan may take, once the driver or pinned blocks have shown that to be less than the budget.
    pub most_planned_bytes: u64,
    /// The least that has been pinned at a call since the last plan was made. Such pins are no part of the loop.
    pub least_pinned_bytes: u64,
    /// Whether a failed move has left allocations on the host of a device that does not spill. The pool then stays
    /// closed, so that new allocations cannot take their space.
    pub has_left_on_host: bool,
    /// The most that may be spilled. A folder has no limit but its disk.
    pub host_budget_bytes: u64,
    /// The most that the host pool may hold. It is less than `host_budget_bytes` only with a folder.
    pub host_pool_bytes: u64,
    pub folder: Option<Arc<Folder>>,
    /// The occupants in their order when they were last listed, and how often the list has been used since.
    pub occupants: Vec<Occupant>,
    pub occupants_age: usize,
    /// The memory through which bytes pass between the device and a file, and its size. With a size of 0 none is kept between moves.
    pub ring: Option<Slab>,
    pub ring_bytes: u64,
    /// Whether the device computes while the host waits for a file.
    pub is_discrete: bool,
    /// The blocks' bytes that have been released since the C library's heap was last trimmed.
    pub(super) untrimmed_bytes: u64,
    /// The bases of the spilled memory that the system was last asked to read ahead.
    pub read_ahead: Vec<u64>,
    /// The most host memory to lock, and whether some has had to do without.
    pub most_locked_bytes: u64,
    pub lacks_locked_memory: bool,
    /// The size of all copies in the host's memory, also those of resident allocations, and those that only a transfer still uses.
    pub host_bytes: u64,
    /// The part of `host_bytes` that cannot be dropped.
    pub needed_host_bytes: u64,
    /// The size and the number of the live allocations and segments that are spilled. An empty one has no bytes to show for that.
    pub absent_bytes: u64,
    pub spilled_records: u64,
    /// The parts of `absent_bytes` that lie in the folder and in mapped files, and the number of the latter's records.
    pub folder_bytes: u64,
    pub mapped_bytes: u64,
    pub mapped_records: u64,
    /// The live bytes that are still those of a mapped file, resident or not.
    pub clean_bytes: u64,
    /// The free space that dedicated requests could not use, when one last found none.
    pub gap_bytes: u64,
    pub traffic: Traffic,
    pub paged_by_label: PagedByLabel,
    /// The memory of each record whose location [has a copy](Location::has_copy).
    pub copies: HashMap<RecordId, Arc<HostBytes>>,
}

impl Residency {
    pub fn new(
        limits: &Limits,
        (host_budget_bytes, folder): (Option<u64>, Option<Arc<Folder>>),
        device: &Properties,
        sharing: Sharing,
    ) -> Self {
        // A single core does its own copying, and any CPU copies with cores that kernels could have used.
        let has_helper = !(device.is_cpu && device.compute_units == Some(1));
        let forecast = || Box::new(Forecast::new(limits.budget_bytes(), has_helper));
        let planning = Activity::default();
        let planner = || Box::new(Planner::new(!device.is_cpu, planning.clone()));
        // A plan packs tensors into a few large blocks, which moves and kernels must be able to use at once.
        let can_plan = limits.spills
            && limits.share_blocks
            && !limits.power_of_two_blocks
            && limits.guard_bytes == 0
            && sharing != Sharing::WholeBuffers;
        let half_host_bytes = pages::host_memory_bytes().map_or(u64::MAX, |it| it / 2);
        let most_locked_bytes = match host_budget_bytes {
            // A CPU copies as fast from ordinary memory.
            _ if device.is_cpu || !limits.spills => 0,
            Some(_) => u64::MAX,
            None => half_host_bytes,
        };
        let most_ring_bytes = if device.is_cpu { CPU_RING_BYTES } else { GPU_RING_BYTES };
        let (host_budget_bytes, host_pool_bytes, ring_bytes) = match host_budget_bytes {
            given if folder.is_some() => {
                let memory_bytes = given.unwrap_or(half_host_bytes);
                let ring_bytes = most_ring_bytes.min(memory_bytes / RING_PART);
                let ring_bytes = ring_bytes - ring_bytes % LEAST_RING_BYTES;
                (u64::MAX, memory_bytes - ring_bytes, ring_bytes)
            }
            Some(len_bytes) => (len_bytes, len_bytes, 0),
            None => (u64::MAX, u64::MAX, most_ring_bytes),
        };
        Self {
            forecast: limits.spills.then(forecast),
            host_budget_bytes,
            host_pool_bytes,
            folder,
            ring_bytes,
            is_discrete: !device.is_cpu,
            most_locked_bytes,
            idle_planner: can_plan.then(planner),
            is_timed: can_plan && !device.is_cpu,
            planning,
            most_planned_bytes: u64::MAX,
            least_pinned_bytes: u64::MAX,
            ..Self::default()
        }
    }

    /// Adds a record's complete copy to the counts of its medium, or subtracts it.
    #[inline(never)]
    pub(super) fn count_copy(
        &mut self,
        id: RecordId,
        record: &Record,
        apply: impl Fn(u64, u64) -> u64,
    ) {
        let count = |total: &mut u64, len_bytes| *total = apply(*total, len_bytes);
        let live_bytes_if = |holds| if holds { record.live_bytes() } else { 0 };
        let is_spilled = record.location.is_spilled();
        match self.copies[&id].medium() {
            Medium::Memory => {
                count(&mut self.host_bytes, record.len_bytes);
                count(&mut self.needed_host_bytes, live_bytes_if(record.location.needs_copy()));
            }
            Medium::Folder => count(&mut self.folder_bytes, live_bytes_if(is_spilled)),
            Medium::MappedFile => {
                count(&mut self.clean_bytes, record.live_bytes());
                count(&mut self.mapped_bytes, live_bytes_if(is_spilled));
                count(&mut self.mapped_records, u64::from(is_spilled && record.is_live()));
            }
        }
    }

    /// Counts a released block, and returns whether to trim the C library's heap. A CPU driver takes its buffers from there, and
    /// paging replaces them so often that the heap's gaps would outgrow the budget.
    pub fn note_released(&mut self, len_bytes: u64) -> bool {
        if self.is_discrete || self.forecast.is_none() {
            return false;
        }
        let is_tight = self.host_pool_bytes != u64::MAX || self.clean_bytes > 0;
        self.untrimmed_bytes += len_bytes;
        let is_due =
            self.untrimmed_bytes >= if is_tight { TIGHT_UNTRIMMED_BYTES } else { UNTRIMMED_BYTES };
        if is_due {
            self.untrimmed_bytes = 0;
        }
        is_due
    }

    pub fn copy_of(&self, record: RecordId) -> Option<Arc<HostBytes>> {
        self.copies.get(&record).cloned()
    }

    pub fn records_with_copies(&self) -> impl Iterator<Item = RecordId> {
        self.copies.keys().copied()
    }

    /// The part of the host's budget that no spilled bytes need.
    pub fn host_room(&self) -> u64 {
        self.host_budget_bytes.saturating_sub(self.needed_host_bytes)
    }

    /// Whether the host may keep the copies that it needs now, once the transfers have completed.
    pub fn is_within_host_budget(&self) -> bool {
        self.needed_host_bytes <= self.host_budget_bytes
    }

    /// Makes room for as many allocations as there can be `records`.
    pub(super) fn reserve(&mut self, headroom: &Headroom, records: usize) -> Result<()> {
        let Some(forecast) = &mut self.forecast else { return Ok(()) };
        forecast.reserve(records).ok_or_else(no_memory_for_tables)?;
        headroom.reserve_map(&mut self.copies, ENTRIES_PER_CHECK)
    }
}
