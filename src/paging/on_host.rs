//! Reads, writes and fills spilled bytes on the host, without bringing them back.

use super::holding::Held;
use super::mover::{Mover, Step};
use crate::error::Result;
use crate::heap::{HostBytes, Location};
use crate::kernel::Access;
use crate::space::{BufferId, Mapping};
use crate::sync::Arc;

/// The caller's side of a command that the host carries out itself.
pub(crate) enum HostAccess<'a> {
    Read(&'a mut [u8]),
    Write(&'a [u8]),
    /// A pattern for [`HostBytes::Repeated`], and the bytes that it is to cover.
    Fill(&'a [u8], u64),
}

impl HostAccess<'_> {
    pub fn len_bytes(&self) -> u64 {
        match self {
            Self::Read(bytes) => bytes.len() as u64,
            Self::Write(bytes) => bytes.len() as u64,
            Self::Fill(_, len_bytes) => *len_bytes,
        }
    }

    pub fn access(&self) -> Access {
        if let Self::Read(_) = self { Access::Read } else { Access::Write }
    }
}

impl Mover<'_> {
    /// Whether `len_bytes` more may be spilled.
    pub fn has_host_room(&self, len_bytes: u64) -> bool {
        self.heap.limits.spills && len_bytes <= self.heap.lock().residency.host_room()
    }

    /// Carries out an access to the bytes at `addr`. Returns false if they are on the device or in several places, if the host
    /// has no room for them, or if a fill covers only a part of their storage.
    pub fn access_on_host(&mut self, addr: u64, access: &mut HostAccess<'_>) -> Step<bool> {
        let storage = self.heap.lock().ranges.storage_at(&self.heap.table, addr);
        let storage = storage.filter(|it| it.covers(addr, access.len_bytes()));
        let Some(held) = storage.and_then(|it| self.hold_absent(it.base)) else { return Ok(false) };
        let Mapping { base, len_bytes, record, buffer, .. } = held.mapping;
        let end = addr + access.len_bytes();
        // The segment may have lost some of the bytes before it was held.
        if !held.mapping.covers(addr, access.len_bytes())
            || access.access().writes() && !held.is_written && !self.has_host_room(len_bytes)
        {
            return Ok(false);
        }
        if access.access().writes() {
            // A mover may start again after it has waited, so the bytes change only after that.
            self.make_host_room_for(if held.is_written { 0 } else { len_bytes })?;
        }
        let zero_from = self.zero_from(base);
        match access {
            HostAccess::Read(bytes) => {
                let stored_len = (zero_from.clamp(addr, end) - addr) as usize;
                let (stored, zeros) = bytes.split_at_mut(stored_len);
                zeros.fill(0);
                let copy = self.heap.lock().residency.copy_of(record);
                match copy {
                    // SAFETY: the copy has these bytes, and nothing else writes them while the allocation is held (M2).
                    Some(copy) => unsafe { copy.read(base, addr, stored) },
                    None => stored.fill(0),
                }
                return Ok(true);
            }
            HostAccess::Write(bytes) => {
                let copy = self.stored_copy(&held)?;
                let first = copy.stored().expect("it was made so").as_mut_ptr();
                // SAFETY: the copy is this long and initialised. No transfer uses it, since the allocation is absent, and
                // nothing else can while it is held (M2).
                let copy = unsafe { std::slice::from_raw_parts_mut(first, len_bytes as usize) };
                let [zeros, start, end] =
                    [zero_from.min(addr), addr, end].map(|it| (it - base) as usize);
                copy[zeros..start].fill(0);
                copy[start..end].copy_from_slice(bytes);
            }
            HostAccess::Fill(pattern, _) => {
                if (addr, end) != (base, base + len_bytes) || buffer != BufferId::SPILLED {
                    return Ok(false);
                }
                let copy = Arc::new(HostBytes::Repeated((*pattern).into()));
                self.heap.lock().set_location(record, Location::Host, Some(copy));
            }
        }
        let ranges = &mut self.heap.lock().ranges;
        if let Some(id) = ranges.segment_at(base) {
            ranges.segments[id].zero_from = zero_from.max(end);
        }
        Ok(true)
    }

    /// The address from which the storage at `base` reads as zero, whatever its copy holds.
    fn zero_from(&self, base: u64) -> u64 {
        let ranges = &self.heap.lock().ranges;
        ranges.segment_at(base).map_or(u64::MAX, |id| ranges.segments[id].zero_from)
    }

    /// The copy of an absent allocation, as bytes that can be written.
    fn stored_copy(&self, held: &Held<'_>) -> Result<Arc<HostBytes>> {
        let Mapping { base, len_bytes, record, .. } = held.mapping;
        let old = self.heap.lock().residency.copy_of(record);
        if let Some(old) = old.as_ref().filter(|it| it.stored().is_some()) {
            return Ok(old.clone());
        }
        let stored = self.take_host_bytes(len_bytes)?;
        if let Some(pattern) = old {
            // SAFETY: the new memory is this long and initialised, and nothing else knows it. A pattern has any bytes.
            unsafe {
                let bytes = std::slice::from_raw_parts_mut(stored.as_mut_ptr(), len_bytes as usize);
                pattern.read(base, base, bytes);
            }
        }
        let (copy, mut state) = (Arc::new(HostBytes::Stored(stored)), self.heap.lock());
        let location = state.records[record].location();
        let location = if location.has_copy() { location } else { Location::Host };
        state.set_location(record, location, Some(copy.clone()));
        Ok(copy)
    }
}
