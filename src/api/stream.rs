//! Streams: the queues that move memory and run kernels.

use std::fmt;

use super::device::Device;
use super::operand::Operand;
use super::shared::Shared;
use super::staging::Ring;
use super::submit::Submission;
use crate::addr::{AsVPtr, VAddr};
use crate::backend::{Queue, RawHandle};
use crate::error::{Error, Result};
use crate::fork::ProcessBound;
use crate::kernel::Access;
use crate::ranges::segments_near;
use crate::schedule::{Timeline, TimelineKind};
use crate::sync::{Arc, LockRank, Mutex};

/// An in-order queue of work on one device. Clones share it, and any thread may use it.
///
/// Calls that name the same memory run in the order they were submitted, also on different
/// streams, and calls that share no written memory do not wait for each other. Every call checks its whole range first, and fails with the errors of
/// [`Device::resolve`], or with `OutOfMemory` if spilled operands cannot come back together.
/// A range of length 0 may be null, and makes no driver call.
///
/// Dropping a stream does not wait, unless that [closes the device](Device). The stream's work still runs, but a
/// failure in it goes unreported.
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
    timeline: Timeline,
    ring: ProcessBound<Mutex<Ring>>,
    device: Device,
}

impl Device {
    /// Creates a stream.
    ///
    /// # Errors
    ///
    /// If the driver cannot create a queue, and `OutOfMemory` if the host has no room for one.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_on(TimelineKind::Stream, || self.0.scheduler.create_queue())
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
        self.stream_on(TimelineKind::AdoptedStream, || {
            // SAFETY: the caller's promises are passed on.
            let queue = unsafe { self.0.backend.adopt_queue(queue) };
            queue.map_err(|error| error.context(format_args!("cannot adopt a queue on {self}")))
        })
    }

    pub(super) fn stream_on(
        &self,
        kind: TimelineKind,
        queue: impl FnOnce() -> Result<Box<dyn Queue>>,
    ) -> Result<Stream> {
        self.check_process()?;
        let timeline = self.0.scheduler.open(kind, queue)?;
        Ok(Stream(Arc::new(Inner {
            timeline,
            ring: ProcessBound::new(Mutex::new(LockRank::Ring, Ring::default())),
            device: self.clone(),
        })))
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
        self.timeline().queue().handle()
    }

    /// Hints that the allocation at `ptr` will be used soon, and waits for no queued work. If the allocation is spilled
    /// and can be made to fit, it starts to come back. Where other memory must reach the host first, later calls carry
    /// on with that, and this stream's next [sync](Stream::sync) finishes it. In a reserved range the hint is for the
    /// region at `ptr`, or else for the segment there.
    ///
    /// # Errors
    ///
    /// The errors of [`Device::resolve`].
    pub fn prefetch(&self, ptr: impl AsVPtr) -> Result<()> {
        self.device().check_process()?;
        let (Shared { heap, pager, .. }, addr) = (self.shared(), ptr.as_vptr().addr());
        let mapping = heap.decode(addr, 0)?;
        if let Some(trace) = &heap.trace {
            trace.call(
                ("call", "prefetch"),
                self.timeline().id(),
                [(addr.get()..addr.get(), Access::Read)],
                "",
            );
        }
        let bases = if mapping.is_reserved() {
            segments_near(pager, addr.get())
        } else {
            vec![mapping.base]
        };
        bases.into_iter().for_each(|base| pager.prefetch(self.timeline().id(), VAddr::new(base)));
        Ok(())
    }

    /// Waits for all the work submitted so far.
    ///
    /// # Errors
    ///
    /// The first failure of queued work since the last sync or read. The stream stays usable.
    pub fn sync(&self) -> Result<()> {
        self.device().check_process()?;
        self.shared().pager.follow_plan();
        let synced = self.shared().scheduler.sync(self.timeline());
        self.shared().pager.finish_prefetches(self.timeline().id());
        self.shared().pager.allocator.release_spent_blocks();
        self.shared().heap.flush_outputs();
        synced
    }

    /// Whether some of the stream's work is not known to have ended. It asks no driver, so it is always true on an adopted queue.
    ///
    /// ```
    /// let stream = vaddr::Device::open("opencl")?.stream()?;
    /// let a = stream.device().allocate::<f32>(4)?;
    /// stream.fill(&a, 1.0, 4)?;
    /// assert!(stream.may_be_busy());
    /// stream.sync()?;
    /// assert!(!stream.may_be_busy());
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    pub fn may_be_busy(&self) -> bool {
        self.device().check_process().is_err()
            || self.shared().scheduler.may_be_busy(self.timeline())
    }

    #[inline]
    pub(super) fn shared(&self) -> &Shared {
        &self.0.device.0
    }

    #[inline]
    pub(super) fn timeline(&self) -> &Timeline {
        &self.0.timeline
    }

    pub(super) fn ring(&self) -> &Mutex<Ring> {
        &self.0.ring
    }

    /// Waits, with no lock held, until the stream is idle and a command on `operands` could start at once.
    pub(super) fn await_turn(&self, operands: &[Operand]) -> Result<()> {
        self.shared().await_conflicts(self.timeline(), operands)?;
        self.shared().scheduler.drain(self.timeline())
    }

    /// Starts a call whose errors need not say which operand is at fault.
    #[inline]
    pub(super) fn submit(&self, operands: &[Operand]) -> Result<Submission<'_>> {
        self.shared().submit(self.timeline(), operands, |_, error| error)
    }

    /// Checks a range without making it resident. An empty one may be null.
    pub(super) fn check(&self, addr: VAddr, len_bytes: u64) -> Result<()> {
        self.device().check_process()?;
        if len_bytes == 0 && addr.is_null() {
            return Ok(());
        }
        self.shared().heap.decode(addr, len_bytes).map(drop)
    }
}

/// Says which side of a copy an error is about. The destination is the first operand.
pub(super) fn blame_side(position: usize, error: Error) -> Error {
    error.context(if position == 0 { "destination" } else { "source" })
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.device.check_process().is_ok() {
            self.device.0.scheduler.close(&self.timeline);
        }
    }
}

/// Clones are equal.
impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", self.device()).finish_non_exhaustive()
    }
}
