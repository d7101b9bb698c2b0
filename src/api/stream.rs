//! Streams: the queues that move memory and run kernels.

mod copy;
mod event;
mod guard;
mod host_buffer;
mod launch;
mod peer;
mod pin;
mod transfer;

use std::fmt;

use bytemuck::Pod;

use crate::addr::{AsVPtr, VAddr};
use crate::backend::{Place, Queue, RawHandle};
use crate::device::{Allocation, Device, Patience, Request, arena_of};
use crate::error::{Error, ErrorKind, Result};
use crate::headroom::Headroom;
use crate::heap::Holder;
use crate::kernel::Access;
use crate::order::{LaneId, Order, Tick};
use crate::space::BufferId;
use crate::sync::{Arc, Mutex, MutexGuard};

pub use event::Event;
pub use host_buffer::HostBuffer;
pub use pin::Pinned;
pub use transfer::{Transfer, TransferError};

/// An in-order queue of work on one device. Clones share it, and any thread may use it.
///
/// Calls that name the same memory run in the order they were submitted, also on different
/// streams. Every call checks its whole range first, and fails with the errors of
/// [`Device::resolve`], or with `OutOfMemory` if spilled operands cannot come back together.
/// A range of length 0 may be null, and makes no driver call.
///
/// Dropping a stream does not wait, unless that [closes the device](Device). Its work still runs,
/// but a failure in it goes unreported.
///
/// ```
/// let stream = vaddr::Device::open("cpu")?.stream()?;
/// let x = stream.upload(&[1, 2, 3, 4, 5])?;
/// stream.copy(&x + 1, &x, 3)?;
/// stream.set(&x + 4, 9)?;
/// assert_eq!(stream.read_vec(&x, 5)?, [1, 1, 2, 3, 9]);
/// # Ok::<(), vaddr::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    queue: Arc<dyn Queue>,
    lane: LaneId,
    /// The first failure that has been found, and is kept for the next sync or read to report.
    held_failure: Mutex<Option<Error>>,
    device: Device,
}

/// A range that was decoded under the order lock, and is good for as long as that is held (O1).
#[derive(Clone, Copy)]
struct Decoded {
    block: BufferId,
    place: Place,
}

impl Device {
    /// Creates a stream.
    ///
    /// # Errors
    ///
    /// If the driver cannot create a queue, and `OutOfMemory` if the host has no room for one.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_on(false, || self.0.backend.create_queue())
    }

    /// Wraps the caller's `cl_command_queue` or `CUstream` as a stream. The caller may go on using
    /// it. On OpenCL a reference is held until the stream's work has ended. On CUDA 0 is the legacy
    /// default stream.
    ///
    /// # Errors
    ///
    /// `Unsupported` for an out-of-order queue, for CUDA's per-thread stream, or on the CPU; `Foreign`
    /// for a queue of another context or device.
    ///
    /// # Safety
    ///
    /// `queue` is null or live. A `CUstream` stays so until this stream is dropped, with its clones,
    /// pins and transfers.
    pub unsafe fn adopt_stream(&self, queue: RawHandle) -> Result<Stream> {
        self.stream_on(true, || {
            // SAFETY: the caller's promises are passed on.
            let queue = unsafe { self.0.backend.adopt_queue(queue) };
            queue.map_err(|error| error.context(format_args!("cannot adopt a queue on {self}")))
        })
    }

    fn stream_on(
        &self,
        adopted: bool,
        queue: impl FnOnce() -> Result<Box<dyn Queue>>,
    ) -> Result<Stream> {
        self.check_process()?;
        let headroom = Headroom::hold()?;
        self.0.order.lock().reserve(&headroom)?;
        let queue: Arc<dyn Queue> = queue()?.into();
        drop(headroom);
        let lane = self.0.order.lock().open_lane(queue.clone(), adopted);
        let (held_failure, device) = (Mutex::new(None), self.clone());
        Ok(Stream(Arc::new(Inner { queue, lane, held_failure, device })))
    }
}

impl Stream {
    /// The device that it runs on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The `cl_command_queue` or `CUstream`; 0 on the CPU. Work that you queue there runs in order
    /// with the stream's own, and may use the library's memory only under a [pin](Stream::pin).
    pub fn raw_queue(&self) -> RawHandle {
        self.0.queue.handle()
    }

    /// Like [`Device::allocate`], but from blocks of this stream's own while the budget allows.
    /// Streams are ordered by block, so this keeps independent streams from waiting for each other.
    ///
    /// # Errors
    ///
    /// As [`Device::allocate`].
    #[inline]
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        self.device().allocate_in(arena_of(self.0.lane), len, Patience::Wait)
    }

    /// Like [`Device::allocate_raw`], from the blocks that [`Stream::allocate`] uses.
    ///
    /// # Errors
    ///
    /// As [`Device::allocate_raw`].
    pub fn allocate_raw(&self, request: Request<'_>) -> Result<VAddr> {
        let arena = arena_of(self.0.lane);
        Ok(self.device().0.allocate(request, arena, Holder::Raw, Patience::Wait)?.base)
    }

    /// Hints that the allocation at `ptr` will be used soon. If it is spilled and can be made to fit, it
    /// comes back before this returns, so that another thread can do the waiting.
    ///
    /// # Errors
    ///
    /// Those of [`Device::resolve`], or a driver failure.
    pub fn prefetch(&self, ptr: impl AsVPtr) -> Result<()> {
        let addr = ptr.as_vptr().addr();
        self.device().resolve(addr)?;
        match self.order_for(1, [(addr, Access::Read)]) {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            _ => Ok(()),
        }
    }

    /// Waits for all the work submitted so far.
    ///
    /// # Errors
    ///
    /// The first failure of queued work since the last sync or read. The stream stays usable.
    pub fn sync(&self) -> Result<()> {
        self.device().check_process()?;
        let submitted = self.order().now();
        let waited = self.await_work(submitted, || self.0.queue.finish());
        self.device().0.release_spent_blocks();
        self.take_failure().and(waited)
    }

    /// Like [`Self::sync`], without the bookkeeping that lets blocks go.
    pub(crate) fn drain(&self) -> Result<()> {
        let waited = self.0.queue.finish();
        self.take_failure().and(waited)
    }

    pub(crate) fn lane(&self) -> LaneId {
        self.0.lane
    }

    /// Blocks in `wait` with no lock held, and notes that the work up to `submitted` has ended.
    fn await_work(&self, submitted: Tick, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let waited = wait();
        self.order().note_done(self.0.lane, submitted);
        waited
    }

    #[inline]
    fn order(&self) -> MutexGuard<'_, Order> {
        self.0.device.0.order.lock()
    }

    /// The order lock, for a command on `len_bytes` of these operands. Unless that is 0, all are on the device.
    #[inline]
    fn order_for<const N: usize>(
        &self,
        len_bytes: u64,
        operands: [(VAddr, Access); N],
    ) -> Result<MutexGuard<'_, Order>> {
        self.0.device.0.order_with(|| operands.into_iter().filter(|_| len_bytes > 0))
    }

    /// Checks a range that [`Self::order_for`] was given; `None` if it is empty.
    #[inline]
    fn decode(&self, order: &Order, addr: VAddr, len_bytes: u64) -> Result<Option<Decoded>> {
        if len_bytes == 0 && addr.is_null() {
            return Ok(None);
        }
        let mapping = self.0.device.0.heap.decode(addr, len_bytes)?;
        let place = || order.place(mapping.buffer, mapping.offset_of(addr.get()));
        Ok((len_bytes > 0).then(|| Decoded { block: mapping.buffer, place: place() }))
    }

    /// Checks a range early, before host memory is set aside for it.
    fn check(&self, addr: VAddr, len_bytes: u64) -> Result<()> {
        if len_bytes == 0 && addr.is_null() {
            return Ok(());
        }
        self.0.device.0.heap.decode(addr, len_bytes).map(drop)
    }
}

/// What must be aligned: a real pointer's own value, or the offset in an opaque buffer, which is
/// aligned itself.
#[inline]
fn position(addr: VAddr, place: Place) -> u64 {
    if addr.is_pseudo() { place.offset } else { addr.get() }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.device.check_process().is_ok() {
            self.device.0.order.lock().close_lane(self.lane);
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", self.device()).finish_non_exhaustive()
    }
}
