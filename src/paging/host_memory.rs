//! Adds slabs to the host pool, page-locked as far as the driver and the limit allow, and releases them.

use std::ops::Range;

use super::mover::Mover;
use crate::backend::HostMemory;
use crate::backend::host_block::HostBlock;
use crate::error::{ErrorKind, Result};
use crate::heap::{HostBytes, HostUsage, Slab, SlabId, Stored};
use crate::pages;
use crate::sync::Arc;

/// A new slab has at least this part of the pool's size, so that a loop soon stops needing more.
const GROWTH_PART: u64 = 16;

/// The pool keeps unused slabs while it is at most this part above the most that was ever in use.
const SPARE_PART: u64 = 2;

/// A trim empties a slab if at least this part of it is unused.
const TRIMMED_PART: u64 = 8;

impl Mover<'_> {
    /// At least one byte of host memory, with any contents. The caller has made room for it in the host's budget.
    pub fn take_host_bytes(&self, len_bytes: u64) -> Result<Stored> {
        let pool = &self.heap.host_pool;
        if let Some(stored) = Stored::in_gap(pool, len_bytes) {
            return Ok(stored);
        }
        let most_bytes = self.most_host_bytes().saturating_add(self.exchanged_bytes);
        let HostUsage { peak_used_bytes, .. } = pool.usage();
        drop(pool.shed(peak_used_bytes + peak_used_bytes / SPARE_PART));
        self.shrink_host_pool(most_bytes.saturating_sub(len_bytes), u64::MAX);
        if let Some(stored) = Stored::in_gap(pool, len_bytes) {
            return Ok(stored);
        }
        let held_bytes = pool.usage().held_bytes;
        let room_bytes = self.most_host_bytes().saturating_sub(held_bytes);
        let roomy =
            (held_bytes / GROWTH_PART).min(room_bytes).min(self.heap.limits.max_buffer_bytes);
        let slab = self.create_slab(roomy.max(len_bytes)).or_else(|error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            drop(pool.shed(0));
            self.create_slab(len_bytes)
        })?;
        Ok(Stored::in_new_slab(pool, slab, len_bytes))
    }

    /// The same if the pool has a gap, or may grow and can. A pool that is to be full doubles, so that its slabs suit any size.
    pub(super) fn take_within_budget(&self, len_bytes: u64) -> Result<Option<Stored>> {
        let (pool, most_bytes) = (&self.heap.host_pool, self.most_host_bytes());
        if let Some(stored) = Stored::in_gap(pool, len_bytes) {
            return Ok(Some(stored));
        }
        let HostUsage { peak_used_bytes, .. } = pool.usage();
        drop(pool.shed(most_bytes.saturating_sub(len_bytes).min(2 * peak_used_bytes)));
        let held_bytes = pool.usage().held_bytes;
        let room_bytes = most_bytes.saturating_sub(held_bytes);
        if room_bytes < len_bytes {
            return Ok(None);
        }
        let roomy = held_bytes.min(room_bytes).min(self.heap.limits.max_buffer_bytes);
        match self.create_slab(roomy.max(len_bytes)) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            slab => Ok(Some(Stored::in_new_slab(pool, slab?, len_bytes))),
        }
    }

    /// A device that does not spill keeps no host memory between moves.
    pub(super) fn most_host_bytes(&self) -> u64 {
        if self.heap.limits.spills { self.heap.lock().residency.host_pool_bytes } else { 0 }
    }

    pub(super) fn create_slab(&self, len_bytes: u64) -> Result<Slab> {
        if let Some(memory) = self.lock_pages(len_bytes)? {
            if !memory.is_initialised() {
                // SAFETY: the backend vouches for this many bytes, which nothing else uses yet.
                unsafe { memory.as_mut_ptr().write_bytes(0, len_bytes as usize) };
            }
            return Ok(Slab { memory, len_bytes, is_locked: true });
        }
        let memory = Box::new(HostBlock::new(len_bytes, 1)?);
        pages::prefer_huge(memory.as_mut_ptr(), len_bytes as usize);
        Ok(Slab { memory, len_bytes, is_locked: false })
    }

    /// `None` if ordinary memory has to do. After a refusal the driver is asked only to replace what has been released.
    fn lock_pages(&self, len_bytes: u64) -> Result<Option<Box<dyn HostMemory>>> {
        let locked_bytes = self.heap.host_pool.usage().locked_bytes;
        let most_bytes = self.heap.lock().residency.most_locked_bytes;
        let len = usize::try_from(len_bytes).ok();
        if let Some(len) = len.filter(|_| locked_bytes + len_bytes <= most_bytes) {
            match self.scheduler.backend.create_host_memory(len) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                created => return created,
            }
            self.heap.lock().residency.most_locked_bytes = locked_bytes;
        }
        self.heap.lock().residency.lacks_locked_memory |= most_bytes > 0;
        Ok(None)
    }

    /// Keeps the pool within the host's budget.
    pub(super) fn fit_host_pool(&self) {
        if self.heap.host_pool.usage().held_bytes > 0 {
            self.heap.lock().drop_copies_beyond_budget();
            self.shrink_host_pool(self.most_host_bytes(), u64::MAX);
        }
    }

    /// Releases the slabs that are unused, or largely so, the ring, and the folder's unused space.
    pub(super) fn trim_host(&self) {
        let ring = self.heap.lock().residency.ring.take();
        drop(ring);
        self.folder().inspect(|folder| folder.trim());
        self.shrink_host_pool(0, TRIMMED_PART);
    }

    /// Releases slabs until at most `most_bytes` are held, if need be by emptying those whose `unused_part` is unused.
    fn shrink_host_pool(&self, most_bytes: u64, unused_part: u64) {
        let pool = &self.heap.host_pool;
        drop(pool.shed(most_bytes));
        let is_over = || pool.usage().held_bytes > most_bytes;
        let sparse = if is_over() { pool.sparse_slabs() } else { Vec::new() };
        for (slab, len_bytes, unused_bytes) in sparse {
            if is_over() && unused_bytes >= len_bytes / unused_part {
                // If there is no memory to do it in, the slab stays as it is.
                let _ = self.empty_slab(slab, len_bytes - unused_bytes);
                drop(pool.shed(most_bytes));
            }
        }
    }

    /// Moves a slab's copies to a new one that has just their size, unless a transfer has some of its `used_bytes`. Only movers write to
    /// a copy.
    fn empty_slab(&self, slab: SlabId, used_bytes: u64) -> Result<()> {
        let state = self.heap.lock();
        let copies =
            state.residency.records_with_copies().filter_map(|id| {
                let (record, copy) = (&state.records[id], state.residency.copy_of(id)?);
                (record.location().has_complete_copy() && copy.stored()?.slab() == slab)
                    .then_some((id, copy, record.len_bytes))
            });
        let copies = Vec::from_iter(copies);
        drop(state);
        let total_bytes = copies.iter().map(|it| it.2).sum();
        if total_bytes < used_bytes {
            return Ok(());
        }
        let whole =
            Stored::in_new_slab(&self.heap.host_pool, self.create_slab(total_bytes)?, total_bytes);
        let (first, mut done) = (whole.as_mut_ptr(), Range { start: 0, end: 0 });
        let mut rest = Arc::new(HostBytes::Stored(whole));
        for (id, old, len_bytes) in copies {
            done = done.end..done.end + len_bytes as usize;
            // SAFETY: the new slab has room for all these copies, and nothing else knows it. `old` keeps its slab, and bytes that
            // it loses meanwhile are written again only by a mover.
            unsafe {
                old.read(0, 0, std::slice::from_raw_parts_mut(first.add(done.start), done.len()))
            }?;
            let new;
            [new, rest] = if done.end as u64 == total_bytes {
                [rest.clone(), rest]
            } else {
                rest.divide(len_bytes)
            };
            self.heap.lock().replace_copy(id, &old, new);
        }
        Ok(())
    }
}
