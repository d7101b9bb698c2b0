//! Which allocations have bytes on the host.

use std::collections::HashMap;

use crate::backend::host_block::HostBlock;
use crate::error::Result;
use crate::forecast::{Forecast, UsageId};
use crate::headroom::{ENTRIES_PER_CHECK, Headroom, no_memory_for_tables};
use crate::space::RecordId;

#[derive(Default)]
pub(crate) struct Residency {
    /// `None` without `spill=on`. Then only compaction uses the host.
    pub(super) forecast: Option<Box<Forecast>>,
    /// Whether a failed compaction has left allocations on the host. The pool then stays closed, so that
    /// new allocations cannot take their space.
    pub(super) has_stranded: bool,
    pub(super) host_budget_bytes: u64,
    /// The size of all copies, also those of allocations that are resident and unchanged.
    pub(super) host_bytes: u64,
    /// The part of that which cannot be dropped.
    pub(super) needed_host_bytes: u64,
    /// The size of the live allocations that have no place on the device.
    pub(super) evicted_bytes: u64,
    pub(super) moved_bytes: u64,
    pub(super) spilled_bytes: u64,
    pub(super) restored_bytes: u64,
    pub(super) copies: HashMap<RecordId, (HostBlock, u64)>,
}

impl Residency {
    pub fn new(spills: bool, host_budget_bytes: u64) -> Self {
        Self { forecast: spills.then(Box::default), host_budget_bytes, ..Self::default() }
    }

    pub(super) fn spills(&self) -> bool {
        self.forecast.is_some()
    }

    /// Makes room for as many allocations as there can be `records`.
    pub(super) fn reserve(&mut self, headroom: &Headroom, records: usize) -> Result<()> {
        let Some(forecast) = &mut self.forecast else { return Ok(()) };
        forecast.reserve(records).ok_or_else(no_memory_for_tables)?;
        headroom.reserve_map(&mut self.copies, ENTRIES_PER_CHECK)
    }

    pub(super) fn set_resident(&mut self, usage: UsageId, is_resident: bool) {
        if let Some(forecast) = &mut self.forecast {
            forecast.set_resident(usage, is_resident);
        }
    }

    pub(super) fn keep_copy(&mut self, record: RecordId, copy: HostBlock, len_bytes: u64) {
        self.host_bytes += len_bytes;
        self.copies.insert(record, (copy, len_bytes));
    }

    #[inline]
    pub(super) fn drop_copy(&mut self, record: RecordId) {
        if !self.copies.is_empty()
            && let Some((_, len_bytes)) = self.copies.remove(&record)
        {
            self.host_bytes -= len_bytes;
        }
    }
}
