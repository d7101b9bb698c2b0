//! Which allocations have bytes on the host.

use std::collections::HashMap;

use super::host_bytes::HostBytes;
use super::record::Contents;
use crate::error::Result;
use crate::forecast::{Forecast, Stage, UsageId};
use crate::headroom::{ENTRIES_PER_CHECK, Headroom, no_memory_for_tables};
use crate::pool::Limits;
use crate::space::RecordId;
use crate::sync::Arc;

/// An allocation's bytes on the host.
pub(crate) struct HostCopy {
    pub memory: Arc<HostBytes>,
    pub len_bytes: u64,
    /// Whether a queued move fills or reads it.
    pub is_in_flight: bool,
}

/// What moving memory has cost so far. `Stats` explains them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub moved_bytes: u64,
    pub spilled_bytes: u64,
    pub restored_bytes: u64,
    pub demand_misses: u64,
    pub wait_nanos: u64,
}

#[derive(Default)]
pub(crate) struct Residency {
    /// `None` without `spill=on`. Then only compaction uses the host.
    pub(crate) forecast: Option<Box<Forecast>>,
    /// Whether a failed compaction has left allocations on the host. The pool then stays closed, so that
    /// new allocations cannot take their space.
    pub(crate) has_stranded: bool,
    pub(crate) host_budget_bytes: u64,
    /// The size of all copies, also those of allocations that are resident and unchanged, and those that only a
    /// queued move still uses.
    pub(crate) host_bytes: u64,
    /// The part of that which cannot be dropped.
    pub(crate) needed_host_bytes: u64,
    /// The size of the live allocations that have no place on the device.
    pub(crate) absent_bytes: u64,
    /// The free space that dedicated requests could not use, when one last found none.
    pub(crate) gap_bytes: u64,
    pub(crate) traffic: Traffic,
    pub(crate) copies: HashMap<RecordId, HostCopy>,
}

impl Residency {
    pub fn new(limits: &Limits, host_budget_bytes: u64, moves_overlap: bool) -> Self {
        Self {
            forecast: limits
                .spills
                .then(|| Box::new(Forecast::new(limits.budget_bytes, moves_overlap))),
            host_budget_bytes,
            ..Self::default()
        }
    }

    pub(crate) fn spills(&self) -> bool {
        self.forecast.is_some()
    }

    /// What a new chunk has.
    pub(crate) fn new_contents(&self) -> Contents {
        if self.spills() { Contents::Unwritten } else { Contents::Written }
    }

    /// Makes room for as many allocations as there can be `records`.
    pub(crate) fn reserve(&mut self, headroom: &Headroom, records: usize) -> Result<()> {
        let Some(forecast) = &mut self.forecast else { return Ok(()) };
        forecast.reserve(records).ok_or_else(no_memory_for_tables)?;
        headroom.reserve_map(&mut self.copies, ENTRIES_PER_CHECK)
    }

    pub(crate) fn set_stage(&mut self, usage: UsageId, stage: Stage) {
        if let Some(forecast) = &mut self.forecast {
            forecast.set_stage(usage, stage);
        }
    }

    pub(crate) fn keep_copy(&mut self, record: RecordId, copy: HostCopy) {
        self.host_bytes += copy.len_bytes;
        self.copies.insert(record, copy);
    }

    /// One that is in transfer counts until it has landed.
    #[inline]
    pub(crate) fn drop_copy(&mut self, record: RecordId) {
        if !self.copies.is_empty()
            && let Some(copy) = self.copies.remove(&record).filter(|copy| !copy.is_in_flight)
        {
            self.host_bytes -= copy.len_bytes;
        }
    }
}
