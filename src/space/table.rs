//! The side of a space that needs no heap lock: decoding, and an open cache's changes to its own entries.

use super::entry::Entry;
use super::layout::{Class, zone_start};
use super::mapping::{Mapping, RecordId};
use super::page_map::PageMap;
use super::slot_table::SlotTable;
use crate::addr::VAddr;

/// A device uses one of the two, and the other stays empty.
pub(crate) struct Table {
    pub(super) slots: SlotTable,
    pub(super) page_map: PageMap,
    /// The first address of its zone, if it has pseudo-pointers.
    start: Option<u64>,
}

impl Table {
    pub fn new(zone: Option<usize>) -> Self {
        Self { slots: SlotTable::new(), page_map: PageMap::default(), start: zone.map(zone_start) }
    }

    /// Whether the table's addresses are pseudo-pointers.
    #[inline]
    pub fn has_slots(&self) -> bool {
        self.start.is_some()
    }

    /// The live allocation that holds `addr` or ends at it, but see [`Self::lookup_end`].
    #[inline]
    pub fn lookup(&self, addr: u64) -> Option<Mapping> {
        self.slots.lookup(addr).or_else(|| self.page_map.lookup(addr, addr))
    }

    /// Finds the end of a real allocation where [`Self::lookup`] does not, because the next one has its slot.
    pub fn lookup_end(&self, addr: u64) -> Option<Mapping> {
        self.page_map.lookup(addr.wrapping_sub(1), addr)
    }

    /// The live allocation that starts at `base` and has this record.
    #[inline]
    pub fn get(&self, base: u64, record: RecordId) -> Option<Mapping> {
        let found = if VAddr::new(base).is_pseudo() {
            self.slots.lookup(base)
        } else {
            self.page_map.get(record)
        };
        found.filter(|mapping| (mapping.base == base) & (mapping.record == record))
    }

    #[inline(always)]
    pub(super) fn entry(&self, base: u64, record: RecordId) -> &Entry {
        let entry = if VAddr::new(base).is_pseudo() {
            self.slots.entry(base)
        } else {
            self.page_map.entries.get(record)
        };
        entry.expect("the allocation was published")
    }

    /// Publishes a small allocation under a position of a batch, and returns its base. `mapping` is that of the
    /// last allocation in its chunk, with the new length.
    #[inline]
    pub fn reissue(&self, mapping: Mapping, position: u64) -> u64 {
        match self.start {
            Some(start) => self.publish_at(start, Class(0), mapping, position),
            None => {
                self.page_map.publish(&Mapping { generation: position as u32, ..mapping });
                mapping.base
            }
        }
    }

    /// Publishes an allocation under the pseudo-pointer of a cursor's position, and returns that.
    #[inline]
    pub(super) fn publish_at(
        &self,
        start: u64,
        class: Class,
        mapping: Mapping,
        position: u64,
    ) -> u64 {
        let base = class.slot_start(start, class.scatter(position)) + class.guard_bytes();
        self.slots
            .publish(&Mapping { base, ..mapping }, position >> class.slots().trailing_zeros());
        base
    }

    /// Makes an allocation's address stale.
    #[inline]
    pub fn retract(&self, base: u64, record: RecordId) {
        self.entry(base, record).retract(base);
    }
}
