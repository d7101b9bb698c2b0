//! The side of a space that the heap lock guards, for either kind of address.

use std::ops::Range;

use super::batch::AddressBatch;
use super::layout::Class;
use super::mapping::{BufferId, CacheId, Finding, Mapping, RecordId};
use super::pseudo::PseudoSpace;
use super::real::RealSpace;
use super::table::Table;
use crate::error::{DeviceName, Error, Result};
use crate::headroom::no_memory_for_tables;
use crate::pages::Zero;
use crate::stable_slab::StableSlab;

pub(crate) struct Space(Kind);

enum Kind {
    Pseudo(Box<PseudoSpace>),
    Real(Box<RealSpace>),
}

impl Space {
    pub fn pseudo(device: DeviceName) -> Result<Self> {
        Ok(Self(Kind::Pseudo(Box::new(PseudoSpace::new(device)?))))
    }

    pub fn real(alignment: u64) -> Self {
        Self(Kind::Real(Box::new(RealSpace::new(alignment))))
    }

    pub fn zone(&self) -> Option<usize> {
        match &self.0 {
            Kind::Pseudo(space) => Some(space.zone()),
            Kind::Real(_) => None,
        }
    }

    /// Notes where a buffer of real pointers lies, and the record of an adopted one.
    pub fn add_buffer(
        &mut self,
        addresses: Range<u64>,
        buffer: BufferId,
        adopted: Option<RecordId>,
    ) {
        if let Kind::Real(space) = &mut self.0 {
            space.add_buffer(addresses, buffer, adopted);
        }
    }

    /// Does nothing the second time.
    pub fn remove_buffer(&mut self, buffer: BufferId, start: u64) {
        if let Kind::Real(space) = &mut self.0 {
            space.remove_buffer(buffer, start);
        }
    }

    pub fn has_buffer_in(&self, addresses: &Range<u64>) -> bool {
        matches!(&self.0, Kind::Real(space) if space.overlaps(addresses))
    }

    /// Makes room for `more` records. `None` if the host has none.
    pub fn reserve<T: Zero>(
        &self,
        table: &Table,
        records: &mut StableSlab<T>,
        more: usize,
    ) -> Option<()> {
        match self.0 {
            Kind::Pseudo(_) => records.reserve(more),
            Kind::Real(_) => records.reserve_mirrored(more, &table.page_map.entries),
        }
    }

    /// Whether every cache must be closed before the next [`Self::insert`].
    #[inline]
    pub fn is_crowded(&self) -> bool {
        matches!(&self.0, Kind::Pseudo(space) if space.small().is_crowded(1))
    }

    /// Whether caches must stay closed.
    #[inline]
    pub fn is_growing(&self) -> bool {
        matches!(&self.0, Kind::Pseudo(space) if space.small().is_growing())
    }

    /// Publishes an allocation, and returns its base. `mapping.base` and `chunk` are addresses in its buffer,
    /// which count only if they are real. `None` means [`Self::exhausted`].
    #[inline]
    pub fn insert(&mut self, table: &Table, mapping: Mapping, chunk: Range<u64>) -> Option<u64> {
        match &mut self.0 {
            Kind::Pseudo(space) => space.insert(table, mapping),
            Kind::Real(space) => {
                space.insert(&table.page_map, mapping, chunk).map(|()| mapping.base)
            }
        }
    }

    pub fn exhausted(&self, len_bytes: u64) -> Error {
        match &self.0 {
            Kind::Pseudo(space) => space.exhausted(len_bytes),
            Kind::Real(_) => no_memory_for_tables(),
        }
    }

    /// Lets a pseudo-pointer's slot be used again, after [`Table::retract`].
    #[inline]
    pub fn release_slot(&mut self, table: &Table, base: u64) {
        if let Kind::Pseudo(space) = &mut self.0 {
            space.release_slot(&table.slots, base);
        }
    }

    /// The same for the slots that an open cache has freed, which are all of the smallest class.
    pub fn release_cached_slots(&mut self, bases: &[u64]) {
        if let Kind::Pseudo(space) = &mut self.0 {
            bases.iter().for_each(|&base| space.small_mut().release(Class(0).number_of(base)));
        }
    }

    /// Takes a chunk's real addresses from its record, after [`Table::retract`].
    #[inline]
    pub fn release_addresses(
        &mut self,
        table: &Table,
        is_adopted: bool,
        chunk: impl FnOnce() -> Range<u64>,
    ) {
        if let Kind::Real(space) = &mut self.0 {
            space.remove(&table.page_map, chunk(), is_adopted);
        }
    }

    /// Gives a live pseudo-pointer another place.
    pub fn republish(&self, table: &Table, mapping: &Mapping) {
        table.slots.republish(mapping);
        self.note_change(table, mapping.base);
    }

    /// The allocation's cache must be locked or closed.
    pub fn clear_origin(&self, table: &Table, mapping: &Mapping) {
        table.entry(mapping.base, mapping.record).clear_origin(mapping.offset);
        self.note_change(table, mapping.base);
    }

    fn note_change(&self, table: &Table, base: u64) {
        if let Kind::Pseudo(space) = &self.0 {
            space.note_change(&table.slots, base);
        }
    }

    /// `None` if the table must [grow](Self::grow) first.
    pub fn batch(&mut self, cache: CacheId) -> Option<AddressBatch> {
        match &mut self.0 {
            Kind::Pseudo(space) => space.small_mut().batch(cache),
            Kind::Real(space) => Some(space.batch()),
        }
    }

    /// Takes a closing cache's slots into keeping, so that all unissued ones are known here.
    pub fn set_aside(&mut self, cache: CacheId, batch: AddressBatch) {
        if let Kind::Pseudo(space) = &mut self.0 {
            space.small_mut().set_aside(cache, batch);
        }
    }

    /// Starts to make room for batches. No cache may be open.
    pub fn grow(&mut self, table: &Table) {
        if let Kind::Pseudo(space) = &mut self.0 {
            space.small_mut().grow(&table.slots);
        }
    }

    /// No cache may be open.
    pub fn find(&mut self, table: &Table, addr: u64) -> Finding {
        match &mut self.0 {
            Kind::Pseudo(space) => space.find(&table.slots, addr),
            Kind::Real(space) => space.find(&table.page_map, addr),
        }
    }

    /// Every live allocation. No cache may be open.
    pub fn mappings<'a, T: Zero>(
        &'a self,
        table: &'a Table,
        records: &'a StableSlab<T>,
    ) -> Box<dyn Iterator<Item = Mapping> + 'a> {
        match &self.0 {
            Kind::Pseudo(_) => Box::new(self.pseudo_mappings(table)),
            Kind::Real(_) => {
                Box::new(records.ids().filter_map(|record| table.page_map.get(record)))
            }
        }
    }

    /// The same for pseudo-pointers alone, which need no records.
    pub fn pseudo_mappings(&self, table: &Table) -> impl Iterator<Item = Mapping> {
        let space = match &self.0 {
            Kind::Pseudo(space) => Some(space),
            Kind::Real(_) => None,
        };
        let bases = space.into_iter().flat_map(|space| space.bases(&table.slots));
        bases.filter_map(|base| table.slots.lookup(base))
    }

    /// Gives back the memory of the tables that is out of use. No cache may be open.
    pub fn shrink<T: Zero>(&mut self, table: &Table, records: &mut StableSlab<T>) {
        records.shrink(&table.page_map.entries);
        match &mut self.0 {
            Kind::Pseudo(space) => space.shrink(&table.slots),
            Kind::Real(space) => space.tree.shrink(&table.page_map),
        }
    }

    /// Closing frees the remaining allocations, so those addresses too must keep their distance from reuse.
    pub fn close(&mut self, table: &Table) {
        if let Kind::Pseudo(space) = &mut self.0 {
            space.close(&table.slots);
        }
    }
}
