//! A driver's memory, and places in it.

use std::ops::Range;

use crate::addr::{RawHandle, VAddr};
use crate::error::{Error, Result};

/// A byte in a driver buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The handle that [`Buffer::handle`] returned.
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
        /// The memory's first byte, which becomes its address.
        start: *mut u8,
        /// The memory's size.
        len_bytes: usize,
    },
    /// Device or managed memory of the device's GPU: all or part of one allocation of the driver's.
    Cuda {
        /// The memory's `CUdeviceptr`, which becomes its address.
        start: VAddr,
        /// The memory's size.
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
    /// `buffer` is the non-empty `range` of `root`, which tells the library which buffers overlap. With real pointers,
    /// `root` is 0 and `range` holds addresses.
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

    /// Gives memory to pages of a [`Sparse`] buffer, which then read as zero to every later command. After a failure none
    /// of them has any. By default a page gets its memory when it is first touched.
    ///
    /// # Safety
    ///
    /// `addresses` are whole pages of this buffer that have no memory.
    unsafe fn commit_pages(&self, addresses: Range<u64>) -> Result<()> {
        let _ = addresses;
        Ok(())
    }

    /// Releases the memory behind some pages, where they have any. The addresses stay valid, and the contents are lost.
    /// The library asks a [`Sparse`] buffer, and any buffer of a backend with
    /// [`page_bytes`](super::Capabilities::page_bytes).
    ///
    /// # Safety
    ///
    /// `addresses` are whole pages of this buffer, which nothing uses.
    unsafe fn release_pages(&self, addresses: Range<u64>) -> Result<()> {
        let _ = addresses;
        Err(Error::unsupported("this kind of device releases no pages"))
    }
}

/// A buffer of real addresses whose pages get memory one by one.
pub struct Sparse {
    /// The buffer, which starts at a page.
    pub buffer: Box<dyn Buffer>,
    /// The size of its pages: a power of two, and no less than [`Properties::alignment`](super::Properties::alignment).
    pub page_bytes: u64,
    /// Whether commands may use a page that has no memory, which then reads as zero.
    pub is_readable: bool,
}

impl std::fmt::Debug for Sparse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sparse").field("page_bytes", &self.page_bytes).finish_non_exhaustive()
    }
}

/// Host memory for transfers, released on drop.
pub trait HostMemory: Send + Sync {
    /// The memory's first byte.
    fn as_mut_ptr(&self) -> *mut u8;

    /// Whether its bytes can be read before they have been written. If not, the library clears them first.
    fn is_initialised(&self) -> bool {
        false
    }
}
