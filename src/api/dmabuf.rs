//! Devices whose blocks are DMA-BUF descriptors, on Linux.
//!
//! [`Device::open`] takes `dmabuf` with these options beside the usual ones:
//!
//! | Option | Meaning | Default |
//! |---|---|---|
//! | `source=heap`, `udmabuf` or `memfd` | only this kind of [`Source`] | the first that works |
//! | `heap=NAME` | only this DMA heap; write a comma as `%2C` | CMA, else `system` |
//! | `contiguous=on` | fail unless buffers are physically contiguous | `on` with a profile |
//! | `profile=visconti` or `visconti-dnn` | blocks are powers of two, and their offsets fit [`Profile::VISCONTI`] | |
//!
//! [`Device::adopt`] imports a descriptor, and [`export`] and [`descriptors`] lend them out.
//!
//! ```
//! use std::os::fd::AsRawFd;
//! use vaddr::{Access, Device, External, dmabuf};
//!
//! let stream = Device::open("dmabuf")?.stream()?;
//! let frame = dmabuf::create(stream.device(), 640 * 480)?;
//! // SAFETY: the descriptor is open, and nothing else uses its memory.
//! let pixels = unsafe { stream.device().adopt(External::Descriptor(frame.as_raw_fd())) }?;
//! stream.fill(pixels + 640, 255, 640)?;
//! assert_eq!(dmabuf::export(&stream, pixels + 640, 640, Access::Read)?.offset(), 640);
//! # Ok::<(), vaddr::Error>(())
//! ```

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::device::Device;
use super::job::{Entry, Job, JobBuilder, Profile};
use super::stream::Stream;
use crate::addr::AsVPtr;
use crate::backend::dmabuf::DmabufBackend;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Access;

pub use crate::backend::dmabuf::Source;

/// Where the device gets its memory.
///
/// # Errors
///
/// `Unsupported` for another kind of device.
pub fn source(device: &Device) -> Result<&Source> {
    backend_of(device).map(DmabufBackend::source)
}

/// Creates a zeroed buffer of whole pages from the device's source, for a driver that wants one to itself, as cameras
/// do. The buffer is outside the pool and the budget, and has no address until it is adopted. With a profile its size
/// is a power of two.
///
/// # Errors
///
/// `Unsupported` for another kind of device, `InvalidInput` for 0 bytes, `TooLarge` or `OutOfMemory`.
pub fn create(device: &Device, len_bytes: u64) -> Result<OwnedFd> {
    let (backend, properties) = (backend_of(device)?, device.properties());
    let limit_bytes = properties.max_buffer_bytes;
    if len_bytes == 0 || len_bytes > limit_bytes {
        let kind = if len_bytes == 0 { ErrorKind::InvalidInput } else { ErrorKind::TooLarge };
        let message = format!("a buffer of {device} has 1 to {limit_bytes} bytes, not {len_bytes}");
        return Err(Error::new(kind, message));
    }
    let rounds = properties.power_of_two_buffers;
    backend.create_descriptor(if rounds { len_bytes.next_power_of_two() } else { len_bytes })
}

/// A range that is lent out as a descriptor and an offset. The range stays in place until the export is dropped.
///
/// The descriptor is that of a whole block, so whoever gets it can reach the neighbouring allocations.
#[derive(Debug)]
#[must_use = "the offset is good only while this is held"]
pub struct Export(Job);

/// Waits for the earlier work on `len` elements, and lends them out. As with a [`Job`], later calls on a
/// stream do not wait for the borrower.
///
/// # Errors
///
/// `Unsupported` for another kind of device, and those of [`JobBuilder::lower`].
pub fn export(stream: &Stream, ptr: impl AsVPtr, len: usize, access: Access) -> Result<Export> {
    backend_of(stream.device())?;
    let mut builder = JobBuilder::new(Profile::UNLIMITED);
    builder.range(ptr, len, access);
    builder.lower(stream).map(Export)
}

impl Export {
    /// The byte offset of the range in the descriptor's buffer.
    pub fn offset(&self) -> u64 {
        self.0.locations()[0].offset
    }
}

impl AsFd for Export {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `export` checked the device, and the job keeps its buffer open.
        unsafe { borrow(&self.0.table()[0]) }
    }
}

/// The descriptors of a job's table, in its order.
///
/// # Errors
///
/// `Unsupported` for a job of another kind of device.
pub fn descriptors(job: &Job) -> Result<Vec<BorrowedFd<'_>>> {
    backend_of(job.device())?;
    // SAFETY: the device was just checked, and the job keeps its buffers open.
    Ok(job.table().iter().map(|entry| unsafe { borrow(entry) }).collect())
}

/// # Safety
///
/// The entry is borrowed from a job of a `dmabuf` device.
unsafe fn borrow(entry: &Entry) -> BorrowedFd<'_> {
    // SAFETY: such a handle is a descriptor, and its pinned block is not released.
    unsafe { BorrowedFd::borrow_raw(entry.buffer.0 as i32) }
}

fn backend_of(device: &Device) -> Result<&DmabufBackend> {
    device.check_process()?;
    let backend: &dyn Any = device.backend();
    backend.downcast_ref().ok_or_else(|| Error::unsupported(format!("{device} has no descriptors")))
}
