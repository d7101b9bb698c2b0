//! Reads, writes and fills spilled bytes on the host, without bringing them back.

use std::ops::Range;

use super::holding::Held;
use super::mover::{Mover, Step};
use super::operands::only_read;
use crate::error::Result;
use crate::heap::{HostBytes, Location, Medium, len_of};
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
        let end = addr + access.len_bytes();
        if access.access().writes() {
            self.between_calls(|state| state.cut_out_mapped(self.heap, &(addr..end)));
        }
        let storage = self.heap.lock().ranges.storage_at(&self.heap.table, addr);
        let storage = storage.filter(|it| it.covers(addr, access.len_bytes()));
        let Some(held) = storage.and_then(|it| self.hold_absent(it.base)) else { return Ok(false) };
        let Mapping { base, len_bytes, record, buffer, .. } = held.mapping;
        let is_counted = self.heap.lock().needed_host_bytes(record) > 0;
        let new_bytes = if is_counted { 0 } else { len_bytes };
        // The segment may have lost some of the bytes before it was held.
        if !held.mapping.covers(addr, access.len_bytes())
            || access.access().writes() && !is_counted && !self.has_host_room(len_bytes)
        {
            return Ok(false);
        }
        if access.access().writes() {
            // A mover may start again after it has waited, so the bytes change only after that.
            self.make_host_room_for(new_bytes)?;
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
                    Some(copy) => unsafe { self.read_copy((&copy, base), addr, stored) }?,
                    None => stored.fill(0),
                }
                return Ok(true);
            }
            HostAccess::Write(bytes) => {
                let is_whole = (addr, end) == (base, base + len_bytes);
                let copy = self.writable_copy(&held, if is_whole { base } else { zero_from })?;
                let zeros = HostBytes::Repeated([0][..].into());
                // SAFETY: the copy has these bytes. No transfer uses it, since the allocation is absent, and nothing else can
                // while it is held (M2).
                unsafe {
                    self.copy_on_host((&zeros, &copy), base, zero_from.min(addr)..addr)?;
                    self.write_copy(&copy, addr - base, bytes)?;
                }
                self.set_copy(&held, copy);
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

    /// Makes the segment with `addresses` independent of its mapped file, if it has one: on the host if that has room, and else on
    /// the device.
    pub fn own_mapped(&mut self, addresses: &Range<u64>) -> Step<()> {
        let heap = self.heap;
        let storage = self.between_calls(|state| {
            state.cut_out_mapped(heap, addresses);
            let storage = state.ranges.storage_at(&heap.table, addresses.start);
            storage.filter(|it| state.medium_of(it.record) == Some(Medium::MappedFile))
        });
        let Some(Mapping { base, len_bytes, .. }) = storage else { return Ok(()) };
        if self.has_host_room(len_bytes)
            && let Some(held) = self.hold_absent(base)
        {
            self.make_host_room_for(len_bytes)?;
            self.set_copy(&held, self.writable_copy(&held, u64::MAX)?);
            return Ok(());
        }
        self.restore_all(&only_read(base), true)?;
        let mut state = heap.lock();
        let resident = state.ranges.storage_of(&heap.table, base);
        resident.into_iter().for_each(|it| state.drop_copy(it.record));
        Ok(())
    }

    /// The address from which the storage at `base` reads as zero, whatever its copy holds.
    fn zero_from(&self, base: u64) -> u64 {
        let ranges = &self.heap.lock().ranges;
        ranges.segment_at(base).map_or(u64::MAX, |id| ranges.segments[id].zero_from)
    }

    /// The copy of an absent allocation if that can be written, or else a new one with its bytes before `zero_from`.
    fn writable_copy(&self, held: &Held<'_>, zero_from: u64) -> Result<Arc<HostBytes>> {
        let Mapping { base, len_bytes, record, .. } = held.mapping;
        let old = self.heap.lock().residency.copy_of(record);
        if let Some(old) = old.as_ref().filter(|it| it.is_writable()) {
            return Ok(old.clone());
        }
        let copy = match self.folder() {
            None => HostBytes::Stored(self.take_host_bytes(len_bytes)?),
            Some(_) => match self.take_within_budget(len_bytes)? {
                Some(stored) => HostBytes::Stored(stored),
                None => self.take_extent(len_bytes)?,
            },
        };
        if let Some(old) = old {
            // SAFETY: both copies are this long, nothing writes the old one, and nothing else knows the new one.
            unsafe {
                self.copy_on_host((&old, &copy), base, base..zero_from.min(base + len_bytes))
            }?;
        }
        Ok(Arc::new(copy))
    }

    fn set_copy(&self, held: &Held<'_>, copy: Arc<HostBytes>) {
        let (record, mut state) = (held.mapping.record, self.heap.lock());
        let location = state.records[record].location();
        let location = if location.has_copy() { location } else { Location::Host };
        state.set_location(record, location, Some(copy));
    }

    /// Copies some `addresses` between two copies that start at `base`.
    ///
    /// # Safety
    ///
    /// As [`HostBytes::read`] and [`HostBytes::write`].
    unsafe fn copy_on_host(
        &self,
        (from, to): (&HostBytes, &HostBytes),
        base: u64,
        addresses: Range<u64>,
    ) -> Result<()> {
        const SLICE_BYTES: u64 = 256 << 10;
        let mut slice = vec![0; SLICE_BYTES.min(len_of(&addresses)) as usize];
        addresses.clone().step_by(SLICE_BYTES as usize).try_for_each(|addr| {
            let bytes = &mut slice[..SLICE_BYTES.min(addresses.end - addr) as usize];
            // SAFETY: the caller's promises are passed on.
            unsafe {
                self.read_copy((from, base), addr, bytes)?;
                self.write_copy(to, addr - base, bytes)
            }
        })
    }
}
