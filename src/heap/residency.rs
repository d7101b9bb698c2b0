//! Which allocations have bytes on the host, and which were used least recently.

use std::collections::{BTreeMap, HashMap};

use crate::error::Result;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom};
use crate::host_block::HostBlock;
use crate::space::RecordId;

#[derive(Default)]
pub(crate) struct Residency {
    /// Whether the device has `spill=on`. Without it, only compaction uses the host.
    pub spills: bool,
    /// Whether a failed compaction has left allocations on the host. The pool then stays closed, so that
    /// new ones cannot take their room.
    pub has_stranded: bool,
    pub host_budget_bytes: u64,
    /// All copies, also those of allocations that are on the device too and unchanged.
    pub host_bytes: u64,
    /// The live allocations that are only on the host.
    pub absent_bytes: u64,
    pub moved_bytes: u64,
    pub spilled_bytes: u64,
    pub restored_bytes: u64,
    pub(super) copies: HashMap<RecordId, (HostBlock, u64)>,
    clock: u64,
    last_uses: HashMap<RecordId, u64>,
    /// The bases of what could be spilled, by last use.
    pub(super) by_age: BTreeMap<u64, u64>,
}

impl Residency {
    pub(super) fn reserve(&mut self, headroom: &Headroom) -> Result<()> {
        let more = if self.spills { ENTRIES_PER_CHECK } else { 0 };
        headroom.reserve_map(&mut self.last_uses, more)?;
        headroom.reserve_map(&mut self.copies, more)
    }

    pub(super) fn note_use(&mut self, record: RecordId, base: u64) {
        if self.spills {
            self.forget_use(record);
            self.clock += 1;
            self.last_uses.insert(record, self.clock);
            self.by_age.insert(self.clock, base);
        }
    }

    pub(super) fn forget_use(&mut self, record: RecordId) {
        if let Some(time) = self.last_uses.remove(&record) {
            self.by_age.remove(&time);
        }
    }

    pub(super) fn keep_copy(&mut self, record: RecordId, copy: HostBlock, len_bytes: u64) {
        self.host_bytes += len_bytes;
        self.copies.insert(record, (copy, len_bytes));
    }

    pub(super) fn drop_copy(&mut self, record: RecordId) {
        if let Some((_, len_bytes)) = self.copies.remove(&record) {
            self.host_bytes -= len_bytes;
        }
    }
}
