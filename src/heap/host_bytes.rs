//! The host's copy of an allocation or a segment: a run of the host pool, a pattern that stands for all its bytes, or a part of
//! a file. Each can be divided without copying.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use super::host_pool::{HostPool, Run, Slab, SlabId};
use crate::backend::{Fence, Place, Queue};
use crate::error::Result;
use crate::files::{Extent, MappedFile};
use crate::sync::Arc;

/// The longest pattern that is remembered. A part that starts or ends within a pattern takes a command for each such byte.
pub(crate) const MOST_PATTERN_BYTES: usize = 16;

pub(crate) enum HostBytes {
    Stored(Stored),
    /// Its length is a power of two, and each repeat starts at an address that is a multiple of that.
    Repeated(SmallVec<[u8; MOST_PATTERN_BYTES]>),
    InFolder(Extent),
    Mapped(MappedFile),
}

/// Where a host copy lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    Memory,
    Folder,
    MappedFile,
}

/// Initialised bytes that go back to their pool when this is dropped.
pub(crate) struct Stored {
    pool: Arc<HostPool>,
    run: Run,
    /// Whether its parts now own these bytes. Relaxed: only `drop` reads it, which the last reference orders.
    is_divided: AtomicBool,
}

impl Stored {
    fn new(pool: &Arc<HostPool>, run: Run) -> Self {
        Self { pool: pool.clone(), run, is_divided: false.into() }
    }

    /// `None` if the pool has no such gap.
    pub fn in_gap(pool: &Arc<HostPool>, len_bytes: u64) -> Option<Self> {
        pool.take(len_bytes).map(|run| Self::new(pool, run))
    }

    pub fn in_new_slab(pool: &Arc<HostPool>, slab: Slab, len_bytes: u64) -> Self {
        Self::new(pool, pool.add(slab, len_bytes))
    }

    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.run.origin.as_ptr().cast::<u8>().wrapping_add(self.run.bytes.start as usize)
    }

    pub fn slab(&self) -> SlabId {
        self.run.slab
    }

    pub fn is_locked(&self) -> bool {
        self.run.is_locked
    }
}

impl Drop for Stored {
    fn drop(&mut self) {
        if !*self.is_divided.get_mut() {
            self.pool.give_back(&self.run);
        }
    }
}

impl HostBytes {
    pub fn stored(&self) -> Option<&Stored> {
        if let Self::Stored(stored) = self { Some(stored) } else { None }
    }

    pub fn medium(&self) -> Medium {
        match self {
            Self::Stored(_) | Self::Repeated(_) => Medium::Memory,
            Self::InFolder(_) => Medium::Folder,
            Self::Mapped(_) => Medium::MappedFile,
        }
    }

    /// The folder or the file that the copy lies in.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Stored(_) | Self::Repeated(_) => None,
            Self::InFolder(extent) => Some(extent.path()),
            Self::Mapped(file) => Some(file.path()),
        }
    }

    /// The bytes before `at`, and the rest. No move may use the whole from here on.
    pub fn divide(self: &Arc<Self>, at: u64) -> [Arc<Self>; 2] {
        match &**self {
            Self::Repeated(_) | Self::Mapped(_) => [self.clone(), self.clone()],
            Self::InFolder(extent) => extent.divide(at).map(|it| Arc::new(Self::InFolder(it))),
            Self::Stored(Stored { pool, run, is_divided }) => {
                is_divided.store(true, Ordering::Relaxed);
                let middle = run.bytes.start + at;
                let part = |bytes| Self::Stored(Stored::new(pool, Run { bytes, ..run.clone() }));
                [run.bytes.start..middle, middle..run.bytes.end].map(|it| Arc::new(part(it)))
            }
        }
    }

    /// Copies out the bytes from `addr` on. The copy starts at the address `base`.
    ///
    /// # Safety
    ///
    /// The bytes lie in the copy, and nothing writes them meanwhile.
    pub unsafe fn read(&self, base: u64, addr: u64, bytes: &mut [u8]) -> Result<()> {
        match self {
            // SAFETY: the caller vouches for the range, and stored bytes are initialised.
            Self::Stored(stored) => unsafe {
                let first = stored.as_mut_ptr().add((addr - base) as usize);
                bytes.as_mut_ptr().copy_from_nonoverlapping(first, bytes.len());
            },
            Self::Repeated(pattern) => {
                let repeated = pattern.iter().cycle().skip(addr as usize % pattern.len());
                let tile = Vec::from_iter(repeated.take(bytes.len().min(4096)).copied());
                for part in bytes.chunks_mut(4096) {
                    part.copy_from_slice(&tile[..part.len()]);
                }
            }
            Self::InFolder(extent) => extent.read(addr - base, bytes)?,
            Self::Mapped(file) => file.read(addr, bytes)?,
        }
        Ok(())
    }

    pub fn is_writable(&self) -> bool {
        matches!(self, Self::Stored(_) | Self::InFolder(_))
    }

    /// Replaces the bytes from `start` on, in a copy that [is writable](Self::is_writable).
    ///
    /// # Safety
    ///
    /// The bytes lie in the copy, and nothing else uses them meanwhile.
    pub unsafe fn write(&self, start: u64, bytes: &[u8]) -> Result<()> {
        match self {
            // SAFETY: the caller vouches for the range.
            Self::Stored(stored) => unsafe {
                let first = stored.as_mut_ptr().add(start as usize);
                first.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            },
            Self::InFolder(extent) => extent.write(start, bytes)?,
            Self::Repeated(_) | Self::Mapped(_) => unreachable!("the caller made it writable"),
        }
        Ok(())
    }

    /// Has the system start to read the first bytes of a copy that lies in a file, and starts at the address `base`.
    pub fn read_ahead(&self, base: u64, len_bytes: u64) {
        match self {
            Self::Stored(_) | Self::Repeated(_) => {}
            Self::InFolder(extent) => extent.read_ahead(len_bytes),
            Self::Mapped(file) => file.read_ahead(base..base + len_bytes),
        }
    }

    /// Queues a write of some `addresses`, which are not empty, to the device. The copy is in memory, and starts at the address
    /// `base`.
    ///
    /// # Safety
    ///
    /// As [`Queue::write`]. The addresses lie in the copy. For a pattern, `dst` is as far past a multiple of its length as they are.
    pub unsafe fn write_to(
        &self,
        (queue, dst): (&dyn Queue, Place),
        base: u64,
        Range { start, end }: Range<u64>,
    ) -> Result<Arc<dyn Fence>> {
        let pattern = match self {
            Self::Stored(stored) => {
                let first = stored.as_mut_ptr().wrapping_add((start - base) as usize);
                // SAFETY: the caller's promises are passed on.
                return unsafe { queue.write(dst, first, (end - start) as usize) };
            }
            Self::Repeated(pattern) => pattern,
            Self::InFolder(_) | Self::Mapped(_) => unreachable!("files pass through memory"),
        };
        let (period, mut at) = (pattern.len() as u64, start);
        while at < end {
            let (phase, whole_bytes) = ((at % period) as usize, (end - at) / period * period);
            let (part, len_bytes) = if phase == 0 && whole_bytes > 0 {
                (&pattern[..], whole_bytes)
            } else {
                (&pattern[phase..=phase], 1)
            };
            // SAFETY: the bytes lie in the caller's range, and whole patterns start at a multiple of their length.
            unsafe {
                queue.fill(Place { offset: dst.offset + at - start, ..dst }, part, len_bytes)
            }?;
            at += len_bytes;
        }
        queue.mark()
    }
}
