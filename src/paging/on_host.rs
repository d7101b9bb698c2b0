//! Gives a range storage on the host, and reads and writes spilled bytes there. The caller is a mover (M2).

use std::ops::Range;

use super::holding::Held;
use crate::error::Result;
use crate::headroom::no_memory_for_tables;
use crate::heap::{Contents, Heap, HostBytes, HostCopy, NO_CHUNK, Segment, len_of};
use crate::kernel::Access;
use crate::space::{BufferId, Mapping, Origin};

/// The caller's side of a transfer that the host carries out itself.
pub(crate) enum HostAccess<'a> {
    Read(&'a mut [u8]),
    Write(&'a [u8]),
}

impl HostAccess<'_> {
    pub fn len_bytes(&self) -> u64 {
        match self {
            Self::Read(bytes) => bytes.len() as u64,
            Self::Write(bytes) => bytes.len() as u64,
        }
    }

    pub fn access(&self) -> Access {
        match self {
            Self::Read(_) => Access::Read,
            Self::Write(_) => Access::Write,
        }
    }
}

impl Heap {
    /// The part of the host's budget that no spilled bytes need.
    pub fn host_room(&self) -> u64 {
        let residency = &self.lock().residency;
        residency.host_budget_bytes.saturating_sub(residency.needed_host_bytes)
    }

    /// Makes a blank segment on the host, unless some of `addresses` have got storage meanwhile or have been freed.
    pub fn commit_on_host(&self, range: &Mapping, addresses: &Range<u64>) -> Result<()> {
        let len_bytes = len_of(addresses);
        let (memory, mut state) = (HostBytes::new(len_bytes)?, self.lock());
        if state.ranges.get(range).is_none_or(|range| range.segments.overlaps(addresses)) {
            return Ok(());
        }
        state.reserve_record(&self.table).map_err(|_| no_memory_for_tables())?;
        let (buffer, origin) = (BufferId::SPILLED, Origin::SEGMENT);
        let mapping = Mapping { buffer, offset: 0, generation: 0, origin, ..range.part(addresses) };
        let id = state.add_segment(self, Segment::blank(mapping), (NO_CHUNK, Contents::Written));
        let record = state.ranges.segments[id].mapping.record;
        state.residency.keep_copy(record, HostCopy { memory, len_bytes, is_in_flight: false });
        Ok(())
    }

    /// Makes the resident segments in `addresses` count as written, so that none is spilled with no room on the host.
    pub fn mark_written(&self, addresses: &Range<u64>) {
        let state = &mut *self.lock();
        for id in state.ranges.segments_in(addresses) {
            let record = &mut state.records[state.ranges.segments[id].mapping.record];
            if record.contents == Contents::Unwritten && record.chunk != NO_CHUNK {
                record.contents = Contents::Written;
            }
        }
    }

    /// The base of the allocation or segment that has all of `addresses`.
    pub fn storage_with(&self, addresses: &Range<u64>) -> Option<u64> {
        let storage = self.lock().ranges.storage_at(&self.table, addresses.start)?;
        storage.covers(addresses.start, len_of(addresses)).then_some(storage.base)
    }

    /// Gives an spilled allocation that was never written a copy on the host.
    pub fn add_copy(&self, held: &mut Held<'_>) -> Result<()> {
        let Mapping { record, len_bytes, .. } = held.mapping;
        let (memory, mut state) = (HostBytes::new(len_bytes)?, self.lock());
        state.change(record, |record| record.contents = Contents::Written);
        state.residency.keep_copy(record, HostCopy { memory, len_bytes, is_in_flight: false });
        held.is_written = true;
        Ok(())
    }

    /// Reads or writes some bytes of a held allocation whose contents are on the host.
    pub fn access_copy(&self, held: &Held<'_>, addr: u64, access: &mut HostAccess<'_>) {
        let (Mapping { base, len_bytes, record, .. }, end) =
            (held.mapping, addr + access.len_bytes());
        let mut state = self.lock();
        let Some(memory) = state.residency.copies.get(&record).map(|copy| copy.memory.clone())
        else {
            let HostAccess::Read(bytes) = access else { unreachable!("a write adds a copy first") };
            drop(state);
            return bytes.fill(0);
        };
        let mut blank = end..end;
        if let Some(id) = state.ranges.segment_at(base) {
            let zero_from = &mut state.ranges.segments[id].zero_from;
            blank.start = end.min(*zero_from);
            *zero_from = end.max(*zero_from);
        }
        drop(state);
        // SAFETY: the copy is this long and initialised. No move uses it, since the allocation is absent, and nothing else
        // can while it is held (M2).
        let copy =
            unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr(), len_bytes as usize) };
        let within = |run: Range<u64>| (run.start - base) as usize..(run.end - base) as usize;
        copy[within(blank)].fill(0);
        match access {
            HostAccess::Read(bytes) => bytes.copy_from_slice(&copy[within(addr..end)]),
            HostAccess::Write(bytes) => copy[within(addr..end)].copy_from_slice(bytes),
        }
    }
}
