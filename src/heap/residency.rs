//! Which allocations have bytes on the host.

use std::collections::HashMap;

use crate::backend::host_block::HostBlock;
use crate::error::Result;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom};
use crate::space::RecordId;

/// Hears of every use of a resident allocation, and says in which order to evict them.
pub(crate) trait EvictionOrder: Send {
    /// An allocation was made, or a call named it.
    fn note_use(&mut self, record: RecordId, base: u64);

    /// An allocation was freed or evicted.
    fn forget(&mut self, record: RecordId);

    /// The allocations' bases, starting with the best one to evict.
    fn candidates(&self) -> Box<dyn Iterator<Item = u64> + '_>;

    /// Makes sure that the host has memory for [`ENTRIES_PER_CHECK`] more allocations.
    fn reserve(&mut self, headroom: &Headroom) -> Result<()>;
}

#[derive(Default)]
pub(crate) struct Residency {
    /// `None` without `spill=on`. Then only compaction uses the host.
    pub(super) order: Option<Box<dyn EvictionOrder>>,
    /// Whether a failed compaction has left allocations on the host. The pool then stays closed, so that
    /// new allocations cannot take their space.
    pub(super) has_stranded: bool,
    pub(super) host_budget_bytes: u64,
    /// The size of all copies, also those of allocations that are resident and unchanged.
    pub(super) host_bytes: u64,
    /// The size of the live allocations that are only on the host.
    pub(super) evicted_bytes: u64,
    pub(super) moved_bytes: u64,
    pub(super) spilled_bytes: u64,
    pub(super) restored_bytes: u64,
    pub(super) copies: HashMap<RecordId, (HostBlock, u64)>,
}

impl Residency {
    pub fn new(order: Option<Box<dyn EvictionOrder>>, host_budget_bytes: u64) -> Self {
        Self { order, host_budget_bytes, ..Self::default() }
    }

    pub(super) fn spills(&self) -> bool {
        self.order.is_some()
    }

    pub(super) fn reserve(&mut self, headroom: &Headroom) -> Result<()> {
        let Some(order) = &mut self.order else { return Ok(()) };
        order.reserve(headroom)?;
        headroom.reserve_map(&mut self.copies, ENTRIES_PER_CHECK)
    }

    #[inline]
    pub(super) fn note_use(&mut self, record: RecordId, base: u64) {
        if let Some(order) = &mut self.order {
            order.note_use(record, base);
        }
    }

    #[inline]
    pub(super) fn forget_use(&mut self, record: RecordId) {
        if let Some(order) = &mut self.order {
            order.forget(record);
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
