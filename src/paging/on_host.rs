//! Reads and writes spilled bytes on the host, without bringing them back.

use std::ops::Range;

use super::holding::Held;
use super::mover::{Mover, Step};
use crate::heap::{HostBytes, Location};
use crate::kernel::Access;
use crate::space::Mapping;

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

impl Mover<'_> {
    /// Whether `len_bytes` more may be spilled.
    pub fn has_host_room(&self, len_bytes: u64) -> bool {
        self.heap.limits.spills && len_bytes <= self.heap.lock().residency.host_room()
    }

    /// Reads or writes the bytes at `addr`. Returns false if they are on the device or in several places, or if the host
    /// has no room for them.
    pub fn access_on_host(&mut self, addr: u64, access: &mut HostAccess<'_>) -> Step<bool> {
        let storage = self.heap.lock().ranges.storage_at(&self.heap.table, addr);
        let storage = storage.filter(|it| it.covers(addr, access.len_bytes()));
        let Some(held) = storage.and_then(|it| self.hold_absent(it.base)) else { return Ok(false) };
        // The segment may have lost some of the bytes before it was held.
        if !held.mapping.covers(addr, access.len_bytes()) {
            return Ok(false);
        }
        if !held.is_written && access.access() == Access::Write {
            if !self.has_host_room(held.mapping.len_bytes) {
                return Ok(false);
            }
            let copy = HostBytes::new(held.mapping.len_bytes)?;
            self.heap.lock().set_location(held.mapping.record, Location::Host, Some(copy));
        }
        // A mover may start again after it has waited, so the bytes change only after that.
        self.make_host_room(&[], 0)?;
        self.access_copy(&held, addr, access);
        Ok(true)
    }

    fn access_copy(&self, held: &Held<'_>, addr: u64, access: &mut HostAccess<'_>) {
        let Mapping { base, len_bytes, record, .. } = held.mapping;
        let end = addr + access.len_bytes();
        let mut state = self.heap.lock();
        let Some(memory) = state.residency.copy_of(record) else {
            let HostAccess::Read(bytes) = access else { unreachable!("a write adds a copy first") };
            drop(state);
            return bytes.fill(0);
        };
        let mut zeros = end..end;
        if let Some(id) = state.ranges.segment_at(base) {
            let zero_from = &mut state.ranges.segments[id].zero_from;
            zeros.start = end.min(*zero_from);
            *zero_from = end.max(*zero_from);
        }
        drop(state);
        // SAFETY: the copy is this long and initialised. No transfer uses it, since the allocation is absent, and nothing
        // else can while it is held (M2).
        let copy =
            unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr(), len_bytes as usize) };
        let within = |run: Range<u64>| (run.start - base) as usize..(run.end - base) as usize;
        copy[within(zeros)].fill(0);
        match access {
            HostAccess::Read(bytes) => bytes.copy_from_slice(&copy[within(addr..end)]),
            HostAccess::Write(bytes) => copy[within(addr..end)].copy_from_slice(bytes),
        }
    }
}
