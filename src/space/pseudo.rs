//! The writing side of a space of pseudo-pointers. [`SlotTable`] is its reading side.

use std::mem;

use super::layout::{self, CLASSES, Class};
use super::mapping::{Finding, Mapping};
use super::slot_table::SlotTable;
use super::span::Span;
use super::table::Table;
use super::zone::Zone;
use crate::error::{DeviceName, Error, ErrorKind, Result};
use crate::headroom::no_memory_for_tables;

pub(super) struct PseudoSpace {
    start: u64,
    spans: [Span; CLASSES],
    /// How far each cursor had come when `zone.issued` was last brought up to date.
    recorded: [u64; CLASSES],
    zone: Zone,
    device: DeviceName,
}

impl PseudoSpace {
    pub fn new(device: DeviceName) -> Result<Self> {
        let mut zone = Zone::claim()?;
        let spans: [Span; CLASSES] = std::array::from_fn(|class| {
            Span::new(Class(class), mem::take(&mut zone.cursors[class]))
        });
        let recorded = std::array::from_fn(|class| spans[class].cursor.passed);
        Ok(Self { start: layout::zone_start(zone.index), spans, recorded, zone, device })
    }

    pub fn zone(&self) -> usize {
        self.zone.index
    }

    /// The span of the smallest class, from which caches take batches.
    #[inline]
    pub fn small(&self) -> &Span {
        &self.spans[0]
    }

    pub fn small_mut(&mut self) -> &mut Span {
        &mut self.spans[0]
    }

    /// Gives `mapping` a base address and publishes it. `None` means [`Self::exhausted`].
    #[inline]
    pub fn insert(&mut self, table: &Table, mapping: Mapping) -> Option<u64> {
        let span = &mut self.spans[Class::for_len(mapping.len_bytes).0];
        let position = span.take(&table.slots)?;
        let base = table.publish_at(self.start, span.class, mapping, position);
        span.note_change(&table.slots, base);
        Some(base)
    }

    #[inline]
    pub fn release_slot(&mut self, table: &SlotTable, base: u64) {
        let class = Class::of_addr(base);
        self.note_change(table, base);
        self.spans[class.0].release(class.number_of(base));
    }

    #[inline]
    pub fn note_change(&self, table: &SlotTable, base: u64) {
        self.spans[Class::of_addr(base).0].note_change(table, base);
    }

    pub fn bases(&self, table: &SlotTable) -> impl Iterator<Item = u64> {
        self.spans.iter().flat_map(|span| span.bases(table))
    }

    pub fn shrink(&mut self, table: &SlotTable) {
        self.spans.iter_mut().for_each(|span| span.shrink(table));
    }

    pub fn close(&mut self, table: &SlotTable) {
        self.spans.iter_mut().for_each(|span| span.release_all(table));
    }

    pub fn exhausted(&self, len_bytes: u64) -> Error {
        let (class, device) = (Class::for_len(len_bytes), &self.device);
        if !self.spans[class.0].is_full() {
            return no_memory_for_tables();
        }
        let message = format!(
            "{device} has no room to track another allocation of up to {} bytes; the limit is {} at once",
            class.max_len_bytes(),
            class.max_live()
        );
        Error::new(ErrorKind::OutOfMemory, message)
    }

    pub fn find(&mut self, table: &SlotTable, addr: u64) -> Finding {
        if layout::zone_of(addr) != Some(self.zone.index) {
            return Finding::Outside;
        }
        let class = Class::of_addr(addr);
        let (span, slot) = (&self.spans[class.0], class.number_of(addr));
        let mut skipped = span.is_unissued(slot);
        if let Some((mapping, live)) = table.occupant(addr) {
            let occupant_slot = class.number_of(mapping.base);
            match (occupant_slot == slot, live) {
                (true, true) => return Finding::Near(mapping),
                (true, false) => return Finding::Freed(Some((mapping.base, mapping.len_bytes))),
                (false, true) => skipped |= span.was_skipped(slot, occupant_slot),
                (false, false) => {}
            }
        }
        self.record_issued(class);
        match self.zone.issued.get(&layout::unscattered(addr)) {
            None => Finding::Unallocated,
            Some(issuer) if issuer.as_ref() != Some(&self.device) => {
                Finding::Inherited(issuer.clone())
            }
            Some(_) if skipped => Finding::Unallocated,
            Some(_) => Finding::Freed(None),
        }
    }

    /// Enters the slots that the cursor has passed into the range map. Doing that on demand keeps the map off the path
    /// of `insert`.
    fn record_issued(&mut self, class: Class) {
        let passed = self.spans[class.0].cursor.passed;
        let count = (passed - mem::replace(&mut self.recorded[class.0], passed)).min(class.slots());
        let first = (passed - count) % class.slots();
        let before_wrap = count.min(class.slots() - first);
        for slots in [first..first + before_wrap, 0..count - before_wrap] {
            if !slots.is_empty() {
                let [start, end] =
                    [slots.start, slots.end].map(|s| class.slot_start(self.start, s));
                self.zone.issued.insert(start..end, Some(self.device.clone()));
            }
        }
    }
}

impl Drop for PseudoSpace {
    fn drop(&mut self) {
        for class in 0..CLASSES {
            self.record_issued(Class(class));
            self.zone.cursors[class] = mem::take(&mut self.spans[class].cursor);
        }
        mem::take(&mut self.zone).release(&self.device);
    }
}
