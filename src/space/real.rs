//! The writing side of a space of real pointers, which the driver has chosen. [`PageMap`] is its reading side.

use std::ops::Range;

use rangemap::RangeMap;

use super::lease::{Lease, STRIPE};
use super::mapping::{BufferId, Finding, Mapping, RecordId};
use super::page_map::{PageMap, Tree};

pub(super) struct RealSpace {
    pub tree: Tree,
    /// The buffers, with the record of each adopted one. The tree lacks an adopted buffer's unaligned ends.
    buffers: RangeMap<u64, (BufferId, Option<RecordId>)>,
    alignment: u64,
    generation: u64,
}

impl RealSpace {
    pub fn new(alignment: u64) -> Self {
        Self { tree: Tree::new(alignment), buffers: RangeMap::new(), alignment, generation: 0 }
    }

    /// `addresses` take in the gap after a created buffer, which the backend keeps clear of others.
    pub fn add_buffer(
        &mut self,
        addresses: Range<u64>,
        buffer: BufferId,
        adopted: Option<RecordId>,
    ) {
        self.buffers.insert(addresses, (buffer, adopted));
    }

    pub fn overlaps(&self, addresses: &Range<u64>) -> bool {
        self.buffers.overlaps(addresses)
    }

    /// Does nothing the second time.
    pub fn remove_buffer(&mut self, buffer: BufferId, start: u64) {
        if let Some((addresses, _)) =
            self.buffers.get_key_value(&start).filter(|it| it.1.0 == buffer)
        {
            self.buffers.remove(addresses.clone());
        }
    }

    /// Publishes an allocation whose chunk has `addresses`. `None` if the host has no room.
    pub fn insert(&mut self, map: &PageMap, mapping: Mapping, addresses: Range<u64>) -> Option<()> {
        self.tree.insert(map, addresses, mapping.record)?;
        map.publish(&Mapping { generation: self.generation as u32, ..mapping });
        self.generation += 1;
        Some(())
    }

    pub fn lease(&mut self) -> Lease {
        let lease = Lease::starting_at(self.generation);
        self.generation = lease.first + STRIPE;
        lease
    }

    pub fn find(&self, map: &PageMap, addr: u64) -> Finding {
        let inside = self.buffers.get(&addr);
        // Adopted memory has no gap, so its end address lies just outside its range.
        let Some(&(_, adopted)) = inside.or_else(|| self.buffers.get(&addr.wrapping_sub(1))) else {
            return Finding::Outside;
        };
        // This far past its end, an address surely belongs to no other allocation.
        let is_near = |it: &Mapping| addr.wrapping_sub(it.base) < it.len_bytes + self.alignment;
        match adopted.or_else(|| map.hint(addr)).and_then(|record| map.get(record)).filter(is_near)
        {
            Some(mapping) => Finding::Near(mapping),
            None if inside.is_none() => Finding::Outside,
            None => Finding::Freed(None),
        }
    }
}
