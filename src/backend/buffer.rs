//! A driver's memory, and places in it.

use std::ops::Range;

use crate::addr::{RawHandle, VAddr};
use crate::error::Result;

/// A byte in a driver buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// What [`Buffer::handle`] returned.
    pub buffer: RawHandle,
    /// The distance from the buffer's start.
    pub offset: u64,
}

/// Where one side of a [two-dimensional copy](super::Queue::copy_2d) starts.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    /// In a buffer.
    Device(Place),
    /// In host memory, which is only read if it is the source.
    Host(*mut u8),
}

/// Memory that the caller owns, for [`Device::adopt`](crate::Device::adopt).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum External {
    /// A whole OpenCL buffer or sub-buffer.
    ClMem(RawHandle),
    /// Host memory, for the CPU.
    Host {
        /// Its first byte, which becomes its address.
        start: *mut u8,
        /// Its size.
        len_bytes: usize,
    },
    /// Device or managed memory of the device's GPU: all or part of one allocation of the driver's.
    Cuda {
        /// Its `CUdeviceptr`, which becomes its address.
        start: VAddr,
        /// Its size.
        len_bytes: u64,
    },
    /// The whole buffer behind a file descriptor, for a `dmabuf` device: a DMA-BUF or a memfd. The
    /// device keeps a duplicate, so the caller may close its own.
    Descriptor(std::ffi::c_int),
}

/// A caller's memory as a buffer.
pub struct Adopted {
    pub(crate) buffer: Box<dyn Buffer>,
    pub(crate) root: RawHandle,
    pub(crate) range: Range<u64>,
}

impl Adopted {
    /// `buffer` is the non-empty `range` of `root`, which tells the library what overlaps. With real
    /// pointers, `root` is 0 and `range` holds addresses.
    pub fn new(buffer: Box<dyn Buffer>, root: RawHandle, range: Range<u64>) -> Self {
        Self { buffer, root, range }
    }

    /// A non-empty range of real pointers, to which no reference is held.
    pub fn borrowed(addresses: Range<u64>) -> Self {
        struct Borrowed(RawHandle);
        impl Buffer for Borrowed {
            fn handle(&self) -> RawHandle {
                self.0
            }
        }
        Self::new(Box::new(Borrowed(RawHandle(addresses.start))), RawHandle(0), addresses)
    }
}

impl std::fmt::Debug for Adopted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Adopted").field("root", &self.root).field("range", &self.range).finish()
    }
}

/// A driver buffer, released on drop.
pub trait Buffer: Send + Sync {
    /// The handle that commands will name it by.
    fn handle(&self) -> RawHandle;

    /// The `root` that [`Adopted::new`] would be given for this memory.
    fn root(&self) -> RawHandle {
        self.handle()
    }
}

/// A buffer of real addresses whose pages get memory one by one. Commands name only those that have some, unless it
/// [is readable](Self::is_readable).
pub trait SparseBuffer: Buffer {
    /// The size of its pages: a power of two, and no less than [`Properties::alignment`](super::Properties::alignment).
    fn page_bytes(&self) -> u64;

    /// Whether commands may name any page, and one that was never committed reads as zero.
    fn is_readable(&self) -> bool {
        false
    }

    /// Gives pages memory, which reads as zero to every later command. After a failure none of them has any.
    ///
    /// # Safety
    ///
    /// `addresses` are whole pages of this buffer that have no memory.
    unsafe fn commit(&self, addresses: Range<u64>) -> Result<()>;

    /// Takes the memory of those of some pages that have any.
    ///
    /// # Safety
    ///
    /// `addresses` are whole pages of this buffer, which nothing uses.
    unsafe fn release(&self, addresses: Range<u64>);
}

/// Host memory for transfers, released on drop.
pub trait HostMemory: Send + Sync {
    /// Its first byte.
    fn as_mut_ptr(&self) -> *mut u8;
}
