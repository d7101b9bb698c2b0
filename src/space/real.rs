//! The writing side of a space of real pointers, which the driver has chosen. [`PageMap`] is its reading side.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock};

use rangemap::{RangeMap, RangeSet};

use super::batch::{AddressBatch, STRIPE};
use super::mapping::{BufferId, Finding, Mapping, Origin, RecordId};
use super::page_map::{PageMap, Tree};
use crate::fork::PerProcess;

/// The addresses of every space's buffers, so that a foreign pointer can be told without locking any heap. Nothing is
/// ordered by it, so it is not loom's.
static ALL_BUFFERS: PerProcess<RwLock<BTreeMap<u64, RangeSet<u64>>>> = PerProcess::new();

/// Whether `addr` lies in a buffer of any device with real pointers, or at its end.
pub(crate) fn is_in_any_buffer(addr: u64) -> bool {
    let all = ALL_BUFFERS.get().read().unwrap_or_else(PoisonError::into_inner);
    all.values().any(|buffers| buffers.contains(&addr) || buffers.contains(&addr.wrapping_sub(1)))
}

pub(super) struct RealSpace {
    /// Its key in [`ALL_BUFFERS`].
    key: u64,
    pub tree: Tree,
    /// The buffers, with the record of each adopted one. The tree lacks an adopted buffer's unaligned ends.
    buffers: RangeMap<u64, (BufferId, Option<RecordId>)>,
    alignment: u64,
    generation: u64,
}

impl RealSpace {
    pub fn new(alignment: u64) -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        // Relaxed: the keys only have to differ.
        let key = NEXT_KEY.fetch_add(1, Ordering::Relaxed);
        Self {
            key,
            tree: Tree::new(2 * alignment),
            buffers: RangeMap::new(),
            alignment,
            generation: 0,
        }
    }

    /// `addresses` take in the gap after a created buffer, which the backend keeps clear of others.
    pub fn add_buffer(
        &mut self,
        addresses: Range<u64>,
        buffer: BufferId,
        adopted: Option<RecordId>,
    ) {
        self.change_listing(|listed| listed.insert(addresses.clone()));
        self.buffers.insert(addresses, (buffer, adopted));
    }

    fn change_listing(&self, change: impl FnOnce(&mut RangeSet<u64>)) {
        change(
            ALL_BUFFERS
                .get()
                .write()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(self.key)
                .or_default(),
        );
    }

    pub fn overlaps(&self, addresses: &Range<u64>) -> bool {
        self.buffers.overlaps(addresses)
    }

    /// Does nothing the second time.
    pub fn remove_buffer(&mut self, buffer: BufferId, start: u64) {
        if let Some((addresses, _)) =
            self.buffers.get_key_value(&start).filter(|it| it.1.0 == buffer)
        {
            self.change_listing(|listed| listed.remove(addresses.clone()));
            self.buffers.remove(addresses.clone());
        }
    }

    /// Publishes an allocation whose chunk has `addresses`. `None` if the host has no room.
    pub fn insert(&mut self, map: &PageMap, mapping: Mapping, addresses: Range<u64>) -> Option<()> {
        self.tree.insert(
            map,
            self.covered(addresses, mapping.origin == Origin::ADOPTED),
            mapping.record,
        )?;
        map.publish(&Mapping { generation: self.generation as u32, ..mapping });
        self.generation += 1;
        Some(())
    }

    /// Takes a chunk's addresses from its record.
    pub fn remove(&mut self, map: &PageMap, addresses: Range<u64>, is_adopted: bool) {
        self.tree.remove(map, self.covered(addresses, is_adopted));
    }

    /// The addresses of a chunk that the tree holds. The tree's slots stand for two units of alignment, which halves
    /// its size. A gap follows each of the pool's allocations, so no slot has the bytes of two.
    fn covered(&self, chunk: Range<u64>, is_adopted: bool) -> Range<u64> {
        let mask = !(2 * self.alignment - 1);
        if is_adopted { chunk } else { chunk.start & mask..chunk.end & mask }
    }

    pub fn batch(&mut self) -> AddressBatch {
        let batch = AddressBatch::starting_at(self.generation);
        self.generation = batch.first + STRIPE;
        batch
    }

    pub fn find(&self, map: &PageMap, addr: u64) -> Finding {
        let inside = self.buffers.get(&addr);
        // Adopted memory has no gap, so its end address lies just outside its range.
        let Some(&(_, adopted)) = inside.or_else(|| self.buffers.get(&addr.wrapping_sub(1))) else {
            return Finding::Outside;
        };
        // This far past its end, an address surely belongs to no other allocation.
        let is_near = |it: &Mapping| addr.wrapping_sub(it.base) < it.len_bytes + self.alignment;
        // The slot of a gap may name the next allocation.
        let hints = [addr, addr.wrapping_sub(self.alignment)].map(|addr| map.hint(addr));
        let records = if adopted.is_some() { [adopted, None] } else { hints };
        match records.into_iter().filter_map(|record| map.get(record?)).find(is_near) {
            Some(mapping) => Finding::Near(mapping),
            None if inside.is_none() => Finding::Outside,
            None => Finding::Freed(None),
        }
    }
}

impl Drop for RealSpace {
    fn drop(&mut self) {
        ALL_BUFFERS.get().write().unwrap_or_else(PoisonError::into_inner).remove(&self.key);
    }
}
