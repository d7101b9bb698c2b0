//! Frees allocations, and changes who may free them and their labels.

use super::allocator::Allocator;
use super::caching::Exit;
use crate::addr::VAddr;
use crate::error::{ErrorKind, Result};
use crate::heap::{Change, Grant, Holder, State};
use crate::space::{Mapping, Origin, RecordId};
use crate::sync::MutexGuard;

impl Allocator {
    /// Frees for an `Allocation` handle. Nobody else can free it, so the record's id cannot be stale.
    #[inline]
    pub fn free_owned(&self, base: VAddr, record: RecordId, origin: Origin) -> Exit<'_> {
        match self.free_cached((base.get(), record), origin) {
            None => self.free_in_pool(base, record, origin),
            cache => Exit(cache),
        }
    }

    #[inline(never)]
    fn free_in_pool(&self, base: VAddr, record: RecordId, origin: Origin) -> Exit<'_> {
        self.lock_owned(base, record, origin).free(&self.heap.table, record, base.get());
        self.heap.flush_outputs();
        self.exit(origin)
    }

    /// Locks the heap, and takes an owned allocation over from its cache.
    #[inline]
    fn lock_owned(&self, base: VAddr, record: RecordId, origin: Origin) -> MutexGuard<'_, State> {
        let mut state = self.heap.lock();
        if origin != Origin::HEAP {
            state.take_over(&self.heap, base.get(), record, origin.cache());
        }
        state
    }

    /// Returns whether the memory was adopted.
    #[inline]
    pub fn free_raw(&self, base: VAddr) -> Result<bool> {
        if let Some(Mapping { record, origin, .. }) = self.heap.table.lookup(base.get())
            && origin.is_raw()
            && self.heap.process.is_current()
            && self.free_cached((base.get(), record), origin).is_some()
        {
            return Ok(false);
        }
        self.free_raw_in_pool(base)
    }

    #[inline(never)]
    fn free_raw_in_pool(&self, addr: VAddr) -> Result<bool> {
        let adopted = self.with_raw_record(addr, |state, mapping| {
            let adopted = state.records[mapping.record].is_adopted();
            state.free(&self.heap.table, mapping.record, mapping.base);
            adopted
        })?;
        self.heap.flush_outputs();
        Ok(adopted)
    }

    /// Makes raw memory that of a handle. Also returns its size.
    pub fn take_ownership(&self, addr: VAddr) -> Result<(Grant, u64)> {
        self.with_raw_record(addr, |state, mapping| {
            state.records[mapping.record].holder = Holder::Handle;
            (
                Grant { base: addr, record: mapping.record, origin: Origin::HEAP, is_alone: true },
                mapping.len_bytes,
            )
        })
    }

    pub fn give_up_ownership(&self, base: VAddr, record: RecordId, origin: Origin) -> Exit<'_> {
        self.lock_owned(base, record, origin).records[record].holder = Holder::Raw;
        self.exit(origin)
    }

    pub fn set_label(&self, addr: VAddr, label: &str) -> Result<()> {
        self.heap.with_mapping(addr, 0, |state, mapping| {
            let record = &mut state.records[mapping.record];
            record.is_labelled = true;
            let is_counted = !record.is_adopted() && !mapping.is_reserved();
            let len_bytes = is_counted.then_some(mapping.len_bytes);
            state.observers.labels.set(mapping.record, label, len_bytes);
            state.observers.changed(mapping.base, Change::Label(label));
            Ok(())
        })
    }

    /// Runs `action` on the allocation that starts at `addr`, which no `Allocation` may own.
    #[inline]
    fn with_raw_record<R>(
        &self,
        addr: VAddr,
        action: impl FnOnce(&mut State, Mapping) -> R,
    ) -> Result<R> {
        self.heap.with_mapping(addr, 0, |state, mapping| {
            if mapping.base != addr.get() {
                Err(ErrorKind::Interior)
            } else if state.records[mapping.record].holder == Holder::Handle {
                Err(ErrorKind::Owned)
            } else {
                Ok(action(state, mapping))
            }
        })
    }
}
