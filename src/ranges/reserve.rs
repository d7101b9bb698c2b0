//! Begins and ends reserved ranges, and declares their regions.

use std::ops::Range;

use crate::addr::VAddr;
use crate::backend::SparseBuffer;
use crate::error::{AllocationName, Error, Result};
use crate::headroom::no_memory_for_tables;
use crate::heap::{
    Grant, Heap, Holder, NO_CHUNK, Record, Region, Reserved, State, Storage, len_of,
};
use crate::space::{BufferId, Mapping, Origin, RecordId};
use crate::sync::Arc;

impl Heap {
    /// Gives a range its addresses. With real pointers they are those of a buffer that the scheduler knows already.
    pub fn reserve(
        &self,
        len_bytes: u64,
        holder: Holder,
        sparse: Option<(BufferId, Arc<dyn SparseBuffer>)>,
    ) -> Result<Grant> {
        self.note_ranges();
        let mut state = self.lock();
        state.close_caches(self);
        let (buffer, chunk, addresses) = match &sparse {
            Some((block, buffer)) => {
                let start = buffer.handle().0;
                let chunk = state.pool.add_sparse_block(*block, start..start + len_bytes.max(1));
                let addresses = state.pool.addresses_of(chunk);
                state.space.add_buffer(addresses.clone(), *block, None);
                (*block, chunk, addresses)
            }
            None => (BufferId::RESERVED, NO_CHUNK, 0..0),
        };
        if state.reserve_record(&self.table).is_err() {
            sparse.iter().for_each(|_| state.pool.release(chunk));
            return Err(no_memory_for_tables());
        }
        let storage = Storage::Reserved;
        let record = state.records.insert(Record { chunk, holder, storage, ..Record::default() });
        let (base, origin) = (addresses.start, Origin::RESERVED);
        let mapping = Mapping { base, len_bytes, buffer, offset: 0, record, generation: 0, origin };
        let Some(base) = state.space.insert(&self.table, mapping, addresses) else {
            state.remove_record(record);
            return Err(state.space.exhausted(len_bytes));
        };
        let range = Reserved {
            mapping: self.table.get(base, record).expect("it was just published"),
            regions: Default::default(),
            segments: Default::default(),
            merged: Default::default(),
            remerged_bytes: 0,
            buffer: sparse.map(|(_, buffer)| buffer),
            pages: Default::default(),
        };
        state.ranges.all.insert(base, range);
        state.live_allocations += 1;
        Ok(Grant { base: VAddr::new(base), record, origin: Origin::HEAP, is_alone: true })
    }

    /// The reserved range that holds `addr`, if any does.
    #[inline]
    pub fn range_at(&self, addr: VAddr) -> Option<Mapping> {
        self.may_have_ranges().then(|| self.decode(addr, 0).ok())?.filter(Mapping::is_reserved)
    }

    /// The range that holds `len_bytes` at `addr`. `call` is what needs one.
    pub fn decode_reserved(&self, addr: VAddr, len_bytes: u64, call: &str) -> Result<Mapping> {
        self.check_process()?;
        let mapping = self.decode(addr, len_bytes)?;
        if mapping.is_reserved() {
            return Ok(mapping);
        }
        let (name, device) = (self.name_of(&mapping), &self.device);
        Err(Error::invalid(format!(
            "{call} needs memory from `reserve`, and {name} on {device} is not"
        )))
    }

    pub fn set_region(&self, addr: VAddr, len_bytes: u64, label: Option<&str>) -> Result<()> {
        let (range, mut state) = loop {
            let (range, state) = (self.decode_reserved(addr, len_bytes, "a region")?, self.lock());
            if state.ranges.get(&range).is_some() {
                break (range, state);
            }
        };
        if len_bytes == 0 {
            return Err(Error::invalid(format!("the region at {addr} cannot be empty")));
        }
        let (range, start) = (state.ranges.around_mut(range.base), addr.get());
        let (addresses, label) = (start..start + len_bytes, label.map(Arc::from));
        let earlier = range.regions.overlapping(&addresses).next();
        if let Some(earlier) = earlier.and_then(|(earlier, _)| range.region_at(earlier.start)) {
            let new = AllocationName { base: addr, len_bytes, label }.as_region();
            return Err(Error::invalid(format!("{new} overlaps {}", earlier.as_region())));
        }
        range.regions.insert(addresses, Region { start, label });
        Ok(())
    }

    /// Some bytes of a range, as errors name them.
    pub fn describe(&self, range: &Mapping, addresses: &Range<u64>) -> String {
        let (len_bytes, start) = (len_of(addresses), VAddr::new(addresses.start));
        let region = self.lock().ranges.get(range).and_then(|it| it.region_at(addresses.start));
        let region = region.map_or(String::new(), |it| format!("{} of ", it.as_region()));
        format!("{len_bytes} bytes at {start}, in {region}{}", self.name_of(range))
    }
}

impl State {
    /// Takes the storage of a range that is being freed.
    #[cold]
    pub fn end_range(&mut self, id: RecordId, base: u64) {
        let segments = Vec::from_iter(self.ranges.all[&base].segments.iter().map(|(_, &id)| id));
        segments.into_iter().for_each(|id| self.remove_segment(id));
        // The block keeps a sparse buffer until its work has ended.
        self.ranges.all.remove(&base);
        let len_bytes = self.records[id].len_bytes;
        self.observers.resized(Some((base, len_bytes)), None);
        self.live_bytes -= len_bytes;
        self.live_allocations -= 1;
    }
}
