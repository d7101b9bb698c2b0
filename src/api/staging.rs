//! Host memory that the library fills and empties on behalf of queued work.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::backend::host_block::HostBlock;
use crate::backend::{Backend, Fence, HostMemory};
use crate::error::{ErrorKind, Result};
use crate::sync::Arc;

/// The size of a ring's slots. Smaller ones cost more commands, and larger ones fall out of the cache.
pub(super) const SLOT_BYTES: u64 = if cfg!(loom) { 8 } else { 2 << 20 };

/// One slot is filled while another is emptied, and the rest absorb the jitter of two drivers.
pub(super) const SLOTS: usize = if cfg!(loom) { 1 } else { 4 };

/// The staging memory of a device. Relaxed: it is only a statistic, so it is not loom's either.
#[derive(Clone, Default)]
pub(super) struct StagingCount(Arc<AtomicU64>);

impl StagingCount {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Initialised host memory that counts as a device's `staging_bytes`.
pub(super) struct Staging {
    memory: Box<dyn HostMemory>,
    len_bytes: u64,
    count: StagingCount,
}

impl Staging {
    pub fn new(count: &StagingCount, len_bytes: u64) -> Result<Self> {
        Ok(Self::of(count, Box::new(HostBlock::new(len_bytes, align_of::<u128>())?), len_bytes))
    }

    /// Page-locked by the first of `backends` that can, and otherwise ordinary.
    fn page_locked(
        count: &StagingCount,
        backends: &[&dyn Backend],
        len_bytes: u64,
    ) -> Result<Self> {
        for backend in backends {
            match backend.create_host_memory(len_bytes as usize) {
                Ok(Some(memory)) => {
                    // SAFETY: the backend vouches for this many bytes, which nothing else uses yet.
                    unsafe { memory.as_mut_ptr().write_bytes(0, len_bytes as usize) };
                    return Ok(Self::of(count, memory, len_bytes));
                }
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                _ => {}
            }
        }
        Self::new(count, len_bytes)
    }

    fn of(count: &StagingCount, memory: Box<dyn HostMemory>, len_bytes: u64) -> Self {
        count.0.fetch_add(len_bytes, Ordering::Relaxed);
        Self { memory, len_bytes, count: count.clone() }
    }

    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.count.0.fetch_sub(self.len_bytes, Ordering::Relaxed);
    }
}

pub(super) struct Slot {
    /// [`SLOT_BYTES`] of it. Each command that uses it keeps a reference.
    pub memory: Arc<Staging>,
    /// The last command that uses it, which the next must follow.
    pub last_use: Option<Arc<dyn Fence>>,
}

impl Slot {
    pub fn new(count: &StagingCount, backends: &[&dyn Backend]) -> Result<Self> {
        Ok(Self {
            memory: Arc::new(Staging::page_locked(count, backends, SLOT_BYTES)?),
            last_use: None,
        })
    }
}

/// The slots through which other devices' data reaches one stream. Each slot is made when it is first needed.
#[derive(Default)]
pub(super) struct Ring {
    slots: Vec<Slot>,
    next: usize,
}

impl Ring {
    /// Makes sure that the next `chunks` turns each find a slot.
    pub fn prepare(
        &mut self,
        chunks: u64,
        count: &StagingCount,
        backends: [&dyn Backend; 2],
    ) -> Result<()> {
        while (self.slots.len() as u64) < (self.next as u64 + chunks).min(SLOTS as u64) {
            self.slots.push(Slot::new(count, &backends)?);
        }
        Ok(())
    }

    pub fn turn(&mut self) -> &mut Slot {
        let slot = self.next;
        self.next = if slot + 1 < SLOTS { slot + 1 } else { 0 };
        &mut self.slots[slot]
    }
}
