//! Finds the allocation behind an address, or says exactly why there is none.

use super::directory::{Listed, issuer_of, real_pointer_devices};
use super::state::{Heap, State};
use crate::addr::VAddr;
use crate::error::{AddressFault, AllocationName, Error, ErrorKind, Result};
use crate::space::{Finding, Mapping, Origin};
use crate::sync::{Arc, MutexGuard};

impl Heap {
    /// The allocation that holds `len_bytes` at `addr`. Lock-free for a good address.
    #[inline]
    pub fn decode(&self, addr: VAddr, len_bytes: u64) -> Result<Mapping> {
        match self.decode_lock_free(addr) {
            Some(mapping) if mapping.covers(addr.get(), len_bytes) => Ok(mapping),
            _ => self.decode_locked(addr, len_bytes),
        }
    }

    /// `None` does not mean that the address is bad, only that the caller must ask [`Self::decode_locked`].
    #[inline]
    pub fn decode_lock_free(&self, addr: VAddr) -> Option<Mapping> {
        self.table.lookup(addr.get())
    }

    #[inline(never)]
    pub fn decode_locked(&self, addr: VAddr, len_bytes: u64) -> Result<Mapping> {
        match self.table.lookup_end(addr.get()) {
            Some(mapping) if mapping.covers(addr.get(), len_bytes) => Ok(mapping),
            _ => self.with_mapping(addr, len_bytes, |_, mapping| Ok(mapping)),
        }
    }

    /// Decodes under the lock, and runs `action` before anything can change.
    #[inline]
    pub fn with_mapping<R>(
        &self,
        addr: VAddr,
        len_bytes: u64,
        action: impl FnOnce(&mut State, Mapping) -> Result<R, ErrorKind>,
    ) -> Result<R> {
        self.check_process()?;
        let mut state = self.lock();
        let (finding, refusal) = match self.find_covering(&mut state, addr, len_bytes) {
            Ok(mapping) => match action(&mut state, mapping) {
                Ok(result) => return Ok(result),
                Err(kind) => (Finding::Near(mapping), Some(kind)),
            },
            Err(finding) => (finding, None),
        };
        Err(self.explain(state, addr, len_bytes, finding, refusal))
    }

    /// The allocation that holds `len_bytes` at `addr`, which is the heap's from then on (C3), or else all that is
    /// known of the address.
    #[inline(always)]
    pub(super) fn find_covering(
        &self,
        state: &mut State,
        addr: VAddr,
        len_bytes: u64,
    ) -> Result<Mapping, Finding> {
        loop {
            let found = self.table.lookup(addr.get());
            match found.map_or_else(|| self.find(state, addr), Finding::Near) {
                Finding::Near(mapping) if mapping.covers(addr.get(), len_bytes) => {
                    match mapping.origin.cache() {
                        0 => return Ok(mapping),
                        // The cache may free the allocation first, so the address is looked up again.
                        cache => state.take_over(self, mapping.base, mapping.record, cache),
                    }
                }
                finding => return Err(finding),
            }
        }
    }

    pub fn name_of(&self, mapping: &Mapping) -> AllocationName {
        let state = self.lock();
        let is_live = self
            .table
            .get(mapping.base, mapping.record)
            .is_some_and(|it| it.generation == mapping.generation);
        let label = if mapping.origin == Origin::SEGMENT
            && let Some(range) = state.ranges.around(mapping.base)
        {
            let region = range.region_at(mapping.base).and_then(|region| region.label);
            region.or_else(|| state.observers.labels.of_live(range.mapping.record))
        } else if is_live {
            state.observers.labels.of_live(mapping.record)
        } else {
            state.observers.labels.of_freed(mapping.base)
        };
        AllocationName { base: VAddr::new(mapping.base), len_bytes: mapping.len_bytes, label }
    }

    fn find(&self, state: &mut State, addr: VAddr) -> Finding {
        state.close_caches(self);
        state.space.find(&self.table, addr.get())
    }

    /// The error for an address. `refusal` is its kind if the address itself is good.
    #[cold]
    pub(super) fn explain(
        &self,
        state: MutexGuard<'_, State>,
        addr: VAddr,
        len_bytes: u64,
        finding: Finding,
        refusal: Option<ErrorKind>,
    ) -> Error {
        let mut fault = AddressFault {
            addr,
            len_bytes,
            device: self.device.clone(),
            owner: None,
            owner_closed: true,
            allocation: state.name_allocation(&finding),
        };
        // Another device's heap may be locked next.
        drop(state);
        let kind = match finding {
            Finding::Near(_) => refusal.unwrap_or(ErrorKind::OutOfBounds),
            Finding::Freed(_) => ErrorKind::Freed,
            Finding::Unallocated => ErrorKind::Unallocated,
            Finding::Inherited(owner) => {
                fault.owner = owner;
                ErrorKind::Foreign
            }
            Finding::Outside if addr.is_null() => ErrorKind::Null,
            Finding::Outside => self.blame_other_device(&mut fault),
        };
        self.in_region(addr, Error::at_address(kind, fault))
    }

    /// Makes an error name the region that holds `addr`, if any does.
    pub fn in_region(&self, addr: VAddr, error: Error) -> Error {
        let region_at = || self.lock().ranges.around(addr.get())?.region_at(addr.get());
        match self.may_have_ranges().then(region_at).flatten() {
            Some(region) => error.context(region.as_region()),
            None => error,
        }
    }

    fn blame_other_device(&self, fault: &mut AddressFault) -> ErrorKind {
        // To a forked child, an inherited device is as good as closed.
        let open = |listed: &Listed| {
            let heap: Arc<Self> = listed.upgrade()?.downcast().ok()?;
            heap.process.is_current().then_some(heap)
        };
        let owner = if fault.addr.is_pseudo() {
            issuer_of(fault.addr).map(|(name, listed)| listed.as_ref().and_then(open).ok_or(name))
        } else {
            let others = real_pointer_devices(self.device.id());
            let knows = |heap: &Arc<Self>| {
                !matches!(heap.find(&mut heap.lock(), fault.addr), Finding::Outside)
            };
            others.iter().filter_map(open).find(knows).map(Ok)
        };
        match owner {
            None => return ErrorKind::Unallocated,
            Some(Err(closed)) => fault.owner = closed,
            Some(Ok(heap)) => {
                let mut state = heap.lock();
                match heap.find(&mut state, fault.addr) {
                    Finding::Inherited(earlier) => fault.owner = earlier,
                    finding => {
                        (fault.owner, fault.owner_closed) = (Some(heap.device.clone()), false);
                        fault.allocation = state.name_allocation(&finding);
                    }
                }
            }
        }
        ErrorKind::Foreign
    }
}

impl State {
    fn name_allocation(&self, finding: &Finding) -> Option<AllocationName> {
        let (base, len_bytes, label) = match *finding {
            Finding::Near(live) => {
                (live.base, live.len_bytes, self.observers.labels.of_live(live.record))
            }
            Finding::Freed(Some((base, len_bytes))) => {
                (base, len_bytes, self.observers.labels.of_freed(base))
            }
            _ => return None,
        };
        Some(AllocationName { base: VAddr::new(base), len_bytes, label })
    }
}
