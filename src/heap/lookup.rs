//! Finds the allocation behind an address, or says exactly why there is none.

use super::directory::{self, Owner};
use super::{Heap, HeapState, Space};
use crate::addr::VAddr;
use crate::error::{AddressFault, AllocationName, Error, ErrorKind, Result};
use crate::space::{Finding, Mapping};
use crate::sync::MutexGuard;

impl Heap {
    /// The allocation that holds `len_bytes` at `addr`. Lock-free for a good pseudo-pointer.
    #[inline]
    pub fn decode(&self, addr: VAddr, len_bytes: u64) -> Result<Mapping> {
        match self.decode_lock_free(addr) {
            Some(mapping) if mapping.covers(addr.get(), len_bytes) => Ok(mapping),
            _ => self.decode_locked(addr, len_bytes),
        }
    }

    /// `None` says nothing: ask [`Self::decode_locked`].
    #[inline]
    pub fn decode_lock_free(&self, addr: VAddr) -> Option<Mapping> {
        self.table.lookup(addr.get())
    }

    #[inline(never)]
    pub fn decode_locked(&self, addr: VAddr, len_bytes: u64) -> Result<Mapping> {
        self.with_mapping(addr, len_bytes, |_, mapping| Ok(mapping))
    }

    /// Decodes under the lock, and runs `action` before anything can change.
    #[inline]
    pub(super) fn with_mapping<R>(
        &self,
        addr: VAddr,
        len_bytes: u64,
        action: impl FnOnce(&mut HeapState, Mapping) -> Result<R, ErrorKind>,
    ) -> Result<R> {
        self.check_process()?;
        let mut state = self.lock();
        let finding = match self.table.lookup(addr.get()) {
            Some(mapping) => Finding::Near(mapping),
            None => self.find(&mut state, addr),
        };
        let mut refusal = None;
        if let Finding::Near(mapping) = finding
            && mapping.covers(addr.get(), len_bytes)
        {
            match action(&mut state, mapping) {
                Ok(result) => return Ok(result),
                Err(kind) => refusal = Some(kind),
            }
        }
        Err(self.explain(state, addr, len_bytes, finding, refusal))
    }

    pub fn name_of(&self, mapping: &Mapping) -> AllocationName {
        let state = self.lock();
        let is_live =
            self.table.lookup(mapping.base).is_some() || !VAddr::new(mapping.base).is_pseudo();
        let label = if is_live {
            state.labels.of_live(mapping.record)
        } else {
            state.labels.of_freed(mapping.base)
        };
        AllocationName { base: VAddr::new(mapping.base), len_bytes: mapping.len_bytes, label }
    }

    pub(super) fn contains(&self, addr: VAddr) -> bool {
        !matches!(self.find(&mut self.lock(), addr), Finding::Outside)
    }

    fn find(&self, state: &mut HeapState, addr: VAddr) -> Finding {
        match &mut state.space {
            Space::Pseudo(space) => space.find(&self.table, addr.get()),
            Space::Real(space) => space.find(addr.get(), state.pool.limits.alignment),
        }
    }

    #[cold]
    fn explain(
        &self,
        state: MutexGuard<'_, HeapState>,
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
        Error::at_address(kind, fault)
    }

    fn blame_other_device(&self, fault: &mut AddressFault) -> ErrorKind {
        match directory::owner_of(fault.addr, self) {
            None => return ErrorKind::Unallocated,
            Some(Owner::Closed(name)) => fault.owner = name,
            Some(Owner::Open(heap)) => {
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

impl HeapState {
    fn name_allocation(&self, finding: &Finding) -> Option<AllocationName> {
        let (base, len_bytes, label) = match *finding {
            Finding::Near(live) => (live.base, live.len_bytes, self.labels.of_live(live.record)),
            Finding::Freed(Some((base, len_bytes))) => {
                (base, len_bytes, self.labels.of_freed(base))
            }
            _ => return None,
        };
        Some(AllocationName { base: VAddr::new(base), len_bytes, label })
    }
}
