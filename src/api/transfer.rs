//! Moves data between the host and a device.

use std::fmt;

use bytemuck::Pod;

use super::allocation::Allocation;
use super::host_buffer::HostBuffer;
use super::operand::Operand;
use super::parts::{Part, Route, parts_of};
use super::staging::Staging;
use super::stream::Stream;
use super::submit::Submission;
use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::backend::host_block::no_host_memory;
use crate::backend::{Fence, Place, Queue, Rows};
use crate::error::{Error, Result};
use crate::fork::ProcessBound;
use crate::schedule::{Operation, Receipt, Stride};
use crate::sync::Arc;

/// How many parts of a blocking transfer may be queued at once, since each takes some host memory.
const MOST_PARTS_QUEUED: usize = 1024;

/// The host's side of a transfer.
#[derive(Clone, Copy)]
pub(super) enum Host {
    Source(*const u8),
    Destination(*mut u8),
}

impl Host {
    /// The device's side.
    pub fn operand(self, addr: VAddr, len_bytes: usize) -> Operand {
        match self {
            Self::Source(_) => Operand::destination(addr, len_bytes as u64),
            Self::Destination(_) => {
                Operand { is_download: true, ..Operand::source(addr, len_bytes as u64) }
            }
        }
    }

    pub fn operation(self) -> Operation<'static> {
        match self {
            Self::Source(_) => Operation::Write,
            Self::Destination(_) => Operation::Read,
        }
    }

    pub fn after(self, len_bytes: u64) -> Self {
        match self {
            Self::Source(src) => Self::Source(src.wrapping_add(len_bytes as usize)),
            Self::Destination(dst) => Self::Destination(dst.wrapping_add(len_bytes as usize)),
        }
    }

    /// # Safety
    ///
    /// As [`Queue::write`] or [`Queue::read`].
    pub unsafe fn enqueue(
        self,
        queue: &dyn Queue,
        place: Place,
        len_bytes: usize,
    ) -> Result<Arc<dyn Fence>> {
        // SAFETY: the caller's promises are passed on.
        unsafe {
            match self {
                Self::Source(src) => queue.write(place, src, len_bytes),
                Self::Destination(dst) => queue.read(dst, place, len_bytes),
            }
        }
    }
}

/// A transfer that has been queued.
pub(super) struct Queued {
    pub fence: ProcessBound<Arc<dyn Fence>>,
    pub receipt: Receipt,
    /// The receipts of the parts before its last submission.
    earlier: Vec<Receipt>,
}

impl Queued {
    fn new(fence: Arc<dyn Fence>, receipt: Receipt) -> Self {
        Self { fence: ProcessBound::new(fence), receipt, earlier: Vec::new() }
    }

    fn of(mut submission: Submission<'_>) -> Result<Self> {
        Ok(Self::new(submission.fence()?, submission.receipt()))
    }
}

impl Stream {
    /// Copies `src` to the device, and waits until that is done.
    ///
    /// # Errors
    ///
    /// A bad range, a driver failure, or the failure of this write. If it is the wait that fails, the data
    /// may have arrived. A failure of earlier work is left for the next sync or read.
    pub fn write<P: AsVPtr>(&self, dst: P, src: &[P::Element]) -> Result<()> {
        let host = Host::Source(src.as_ptr().cast());
        // SAFETY: `src` is borrowed until `complete_alone` has waited.
        let started = unsafe { self.start_blocking(dst.as_vptr().addr(), host, size_of_val(src)) }?;
        started.map_or(Ok(()), |write| self.complete_alone(&write))
    }

    /// Fills `dst` from the device, after all earlier work on that memory.
    ///
    /// # Errors
    ///
    /// A bad range, a failure of this or earlier work on the stream, or a failure of the work on another stream
    /// that was to write the data.
    pub fn read<P: AsVPtr>(&self, dst: &mut [P::Element], src: P) -> Result<()> {
        let (len_bytes, host) = (size_of_val(dst), Host::Destination(dst.as_mut_ptr().cast()));
        // SAFETY: `dst` is borrowed until `complete` has waited, and any bytes are a valid `Pod`.
        let started = unsafe { self.start_blocking(src.as_vptr().addr(), host, len_bytes) }?;
        started.map_or(Ok(()), |transfer| self.complete(&transfer))
    }

    /// Reads `len` elements into a new vector.
    ///
    /// # Errors
    ///
    /// As [`Stream::read`], and `OutOfMemory` if the host has no room.
    pub fn read_vec<P: AsVPtr>(&self, src: P, len: usize) -> Result<Vec<P::Element>> {
        let len_bytes = bytes_of::<P::Element>(len);
        self.check(src.as_vptr().addr(), len_bytes)?;
        let mut elements = bytemuck::try_zeroed_vec(len).map_err(|()| no_host_memory(len_bytes))?;
        self.read(&mut elements, src)?;
        Ok(elements)
    }

    /// Allocates through this stream, and writes `src` there.
    ///
    /// # Errors
    ///
    /// As [`Stream::allocate`] and [`Stream::write`].
    pub fn upload<T: Pod>(&self, src: &[T]) -> Result<Allocation<T>> {
        let allocation = self.allocate(src.len())?;
        self.write(&allocation, src)?;
        Ok(allocation)
    }

    /// Reads one element: the stand-in for `*src`.
    ///
    /// # Errors
    ///
    /// As [`Stream::read`].
    pub fn get<P: AsVPtr>(&self, src: P) -> Result<P::Element> {
        let mut element = [bytemuck::Zeroable::zeroed()];
        self.read(&mut element, src)?;
        Ok(element[0])
    }

    /// Writes one element without waiting: the stand-in for `*dst = value`.
    ///
    /// # Errors
    ///
    /// As [`Stream::fill`].
    pub fn set<P: AsVPtr>(&self, dst: P, value: P::Element) -> Result<()> {
        self.fill(dst, value, 1)
    }

    /// Queues a write of all of `src`. The transfer holds the buffer meanwhile.
    ///
    /// # Errors
    ///
    /// A bad range or a driver failure. The error gives the buffer back.
    pub fn write_async<P: AsVPtr>(
        &self,
        dst: P,
        src: HostBuffer<P::Element>,
    ) -> Result<Transfer<P::Element>, TransferError<P::Element>> {
        self.start_owned(dst.as_vptr().addr(), Host::Source(src.elements.cast()), src)
    }

    /// Queues a read into all of `dst`. The transfer holds the buffer meanwhile.
    ///
    /// ```
    /// let device = vaddr::Device::open("cpu")?;
    /// let stream = device.stream()?;
    /// let x = stream.upload(&[1u8, 2, 3])?;
    /// let transfer = stream.read_async(device.host_buffer(2)?, &x + 1)?;
    /// drop(x);
    /// assert_eq!(*transfer.wait()?, [2, 3]);
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`Stream::write_async`].
    pub fn read_async<P: AsVPtr>(
        &self,
        dst: HostBuffer<P::Element>,
        src: P,
    ) -> Result<Transfer<P::Element>, TransferError<P::Element>> {
        self.start_owned(src.as_vptr().addr(), Host::Destination(dst.elements.cast()), dst)
    }

    fn start_owned<T>(
        &self,
        addr: VAddr,
        host: Host,
        buffer: HostBuffer<T>,
    ) -> Result<Transfer<T>, TransferError<T>> {
        // SAFETY: the transfer gives the buffer up only when done; on drop the scheduler keeps it (O2).
        match unsafe { self.start(addr, host, size_of_val(&*buffer)) } {
            Ok(queued) => Ok(Transfer { buffer: Some(buffer), queued, stream: self.clone() }),
            Err(error) => Err(TransferError(Box::new((error, buffer)))),
        }
    }

    /// Like [`Self::start`], for a caller that is going to wait.
    ///
    /// # Safety
    ///
    /// As [`Self::start`].
    pub(super) unsafe fn start_blocking(
        &self,
        addr: VAddr,
        host: Host,
        len_bytes: usize,
    ) -> Result<Option<Queued>> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.start_with(addr, host, len_bytes, true) }
    }

    /// Prepares for a transfer whose caller is going to wait.
    pub(super) fn await_turn_of(&self, mut operand: Operand) -> Result<()> {
        let capabilities = self.shared().scheduler.capabilities;
        // A driver that waits in the call should find nothing to wait for. And a queue that cannot say which
        // command failed must be asked about the earlier ones first, or a write would be blamed for them.
        let is_blamed = !capabilities.numbered_submissions && operand.access.writes();
        if capabilities.blocking_transfers || is_blamed {
            // A lease needs the old bytes in place, so they may as well come now.
            operand.is_overwritten &= !self.shared().transfers_outside_lock();
            self.await_turn(&[operand])?;
        }
        Ok(())
    }

    /// Queues a transfer; `None` if it is empty.
    ///
    /// # Safety
    ///
    /// `host` has `len_bytes`, which nothing else writes (or, for a destination, reads) until the
    /// fence is done.
    pub(super) unsafe fn start(
        &self,
        addr: VAddr,
        host: Host,
        len_bytes: usize,
    ) -> Result<Option<Queued>> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.start_with(addr, host, len_bytes, false) }
    }

    /// # Safety
    ///
    /// As [`Self::start`].
    unsafe fn start_with(
        &self,
        addr: VAddr,
        host: Host,
        len_bytes: usize,
        will_wait: bool,
    ) -> Result<Option<Queued>> {
        if len_bytes == 0 {
            return self.check(addr, 0).map(|()| None);
        }
        if !self.needs_parts(addr, len_bytes as u64) {
            // SAFETY: the caller's promises are passed on.
            return unsafe { self.start_one(addr, host, len_bytes, will_wait) }.map(Some);
        }
        self.check(addr, len_bytes as u64)?;
        // SAFETY: the caller's promises are passed on.
        unsafe { self.start_by_parts(addr, host, Rows::single(len_bytes as u64), will_wait) }
            .map(Some)
    }

    /// Queues a transfer that is one command.
    ///
    /// # Safety
    ///
    /// As [`Self::start`].
    pub(super) unsafe fn start_one(
        &self,
        addr: VAddr,
        host: Host,
        len_bytes: usize,
        will_wait: bool,
    ) -> Result<Queued> {
        if let Host::Destination(dst) = host
            // SAFETY: only `read_async` does not wait, and it owns its buffer.
            && let Some(submission) = unsafe { self.read_on_host((dst, len_bytes), addr, will_wait) }?
        {
            return Queued::of(submission);
        }
        let operand = host.operand(addr, len_bytes);
        if will_wait {
            self.await_turn_of(operand)?;
        }
        // SAFETY: the submission checks the device's range, and the caller vouches for the host's.
        self.start_command(operand, None, |queue, at| unsafe { host.enqueue(queue, at, len_bytes) })
    }

    /// Queues the transfers of some checked rows, which are not empty.
    ///
    /// # Safety
    ///
    /// As [`Self::start`], for the host's extent.
    pub(super) unsafe fn start_by_parts(
        &self,
        addr: VAddr,
        host: Host,
        rows: Rows,
        will_wait: bool,
    ) -> Result<Queued> {
        let route = Route::new([(self, addr)]);
        let mut started = Vec::<Queued>::new();
        let mut transfer = |addr: VAddr, host: Host, len_bytes: u64| {
            if will_wait && started.len() >= MOST_PARTS_QUEUED {
                self.shared().scheduler.drain(self.timeline())?;
                started.retain(|part| part.receipt.has_failed());
                started.truncate(1);
            }
            // SAFETY: the part lies in the extent that the caller vouches for.
            let command = || unsafe {
                self.start_one(addr, host, len_bytes as usize, will_wait).map(|it| started.push(it))
            };
            // SAFETY: as above.
            route.run(command, || unsafe { self.transfer_in_place(addr, host, len_bytes) })
        };
        let last = match host {
            Host::Source(_) => {
                let write =
                    |part: &Part| transfer(addr + part.dst, host.after(part.src), part.len_bytes);
                self.write_parts(addr, self.parts_to_write(addr, None, rows)?, write)
            }
            Host::Destination(dst) => {
                let mut gaps = Vec::new();
                self.coalesce(addr, rows.extents()[1]);
                let read = parts_of(None, Some((self, addr)), rows).try_for_each(|part| {
                    let (src, len_bytes) = (addr + part.src, part.len_bytes);
                    if !part.is_zero {
                        return transfer(src, host.after(part.dst), len_bytes);
                    }
                    gaps.push(src.get()..src.get() + len_bytes);
                    // SAFETY: as above.
                    unsafe { dst.add(part.dst as usize).write_bytes(0, len_bytes as usize) };
                    Ok(())
                });
                read.and_then(|()| (!gaps.is_empty()).then(|| self.read_over(&gaps)).transpose())
            }
        };
        let last = last.and_then(|submission| match submission {
            Some(submission) => Queued::of(submission),
            None => match started.pop() {
                Some(part) => Ok(part),
                // Every part ran in place, so an empty submission stands for them.
                None => {
                    let mut submission = self.submit(&[])?;
                    submission.enqueue(Operation::Ordering, |_, _| Ok(()))?;
                    Queued::of(submission)
                }
            },
        });
        if last.is_err()
            && let Some(part) = started.last()
        {
            // The caller is about to let go of its host memory.
            let _ = part.fence.wait();
        }
        Ok(Queued { earlier: started.into_iter().map(|part| part.receipt).collect(), ..last? })
    }

    /// Runs `enqueue`, which queues one transfer between the host and `operand`, or the rows of it that `stride` gives.
    pub(super) fn start_command(
        &self,
        operand: Operand,
        stride: Option<Stride>,
        enqueue: impl Fn(&dyn Queue, Place) -> Result<Arc<dyn Fence>>,
    ) -> Result<Queued> {
        let operation = if operand.access.writes() { Operation::Write } else { Operation::Read };
        let (fence, receipt) = if self.shared().transfers_outside_lock() {
            let mut own_fence = None;
            let transfer = |queue: &dyn Queue, at: &[Place]| {
                own_fence = Some(enqueue(queue, at[0])?);
                Ok(())
            };
            let lease = self.shared().lease(self.timeline(), &[operand], |_, error| error)?;
            let mut submission = lease.transfer(operation, lease.uses(), transfer)?;
            submission.limit_to_rows(stride.as_slice());
            // Other threads may have queued commands since the transfer, and the receipt comes after those.
            let (fence, receipt) = (submission.fence(), submission.receipt());
            drop(submission);
            (fence.inspect_err(|_| _ = own_fence.map(|fence| fence.wait()))?, receipt)
        } else {
            self.shared().run(
                (self.timeline(), &[operand]),
                |_, error| error,
                |submission| {
                    let fence = submission.enqueue(operation, |queue, at| enqueue(queue, at[0]))?;
                    submission.limit_to_rows(stride.as_slice());
                    Ok((fence, submission.receipt()))
                },
            )?
        };
        Ok(Queued::new(fence, receipt))
    }

    /// Queues a write from staging memory that was made with `len_bytes`.
    pub(super) fn write_staged(&self, dst: VAddr, staging: Staging, len_bytes: u64) -> Result<()> {
        let host = Host::Source(staging.as_mut_ptr());
        // SAFETY: the memory is this long, and is kept until the write is done (O2).
        if let Some(write) = unsafe { self.start(dst, host, len_bytes as usize) }? {
            self.shared().scheduler.keep(&write.receipt, Box::new(staging), true);
        }
        Ok(())
    }

    /// Waits for a transfer, and reports the stream's failures.
    pub(super) fn complete(&self, transfer: &Queued) -> Result<()> {
        self.device().check_process()?;
        let last = self.shared().scheduler.complete(&transfer.receipt, &**transfer.fence);
        last.and(self.take_earlier_failures(transfer))
    }

    /// Waits for a transfer, and reports only its own failure.
    pub(super) fn complete_alone(&self, transfer: &Queued) -> Result<()> {
        let last = self.shared().scheduler.complete_alone(&transfer.receipt, &**transfer.fence);
        self.take_earlier_failures(transfer).and(last)
    }

    fn take_earlier_failures(&self, transfer: &Queued) -> Result<()> {
        let failures =
            transfer.earlier.iter().map(|it| self.shared().scheduler.take_own_failure(it));
        Vec::from_iter(failures).into_iter().collect()
    }
}

/// A queued transfer that holds its host buffer. Dropping it does not wait or cancel: the buffer
/// is released once the transfer is done.
#[must_use = "only `wait` gives the buffer back"]
pub struct Transfer<T> {
    buffer: Option<HostBuffer<T>>,
    queued: Option<Queued>,
    stream: Stream,
}

impl<T> Transfer<T> {
    /// Whether [`Transfer::wait`] would return at once.
    ///
    /// # Errors
    ///
    /// If the driver fails to answer.
    pub fn is_done(&self) -> Result<bool> {
        self.stream.device().check_process()?;
        self.queued.as_ref().map_or(Ok(true), |transfer| transfer.fence.is_done())
    }

    /// Waits for the transfer, and gives the buffer back.
    ///
    /// # Errors
    ///
    /// A failure of this or earlier work on the stream. The error gives the buffer back.
    pub fn wait(mut self) -> Result<HostBuffer<T>, TransferError<T>> {
        let done = self.queued.as_ref().map_or(Ok(()), |transfer| self.stream.complete(transfer));
        let buffer = self.buffer.take().expect("only `wait` and `drop` take it");
        match done {
            Ok(()) => Ok(buffer),
            Err(error) => Err(TransferError(Box::new((error, buffer)))),
        }
    }
}

impl<T> Drop for Transfer<T> {
    fn drop(&mut self) {
        if let (Some(buffer), Some(transfer)) = (self.buffer.take(), self.queued.take())
            && self.stream.device().check_process().is_ok()
        {
            // Asking the driver what has ended is worth its time only if that may release memory.
            let is_last = Arc::strong_count(&buffer.memory) == 1;
            self.stream.shared().scheduler.keep(
                &transfer.receipt,
                Box::new(buffer.memory),
                is_last,
            );
        }
    }
}

impl<T> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("stream", &self.stream).finish_non_exhaustive()
    }
}

/// A failed transfer, with its host buffer. `?` turns it into an [`Error`].
pub struct TransferError<T>(Box<(Error, HostBuffer<T>)>);

impl<T> TransferError<T> {
    /// The cause.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The cause and the buffer.
    pub fn into_parts(self) -> (Error, HostBuffer<T>) {
        *self.0
    }
}

impl<T> From<TransferError<T>> for Error {
    fn from(failed: TransferError<T>) -> Self {
        failed.0.0
    }
}

impl<T> fmt::Display for TransferError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0.0, f)
    }
}

impl<T> fmt::Debug for TransferError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0.0, f)
    }
}

impl<T> std::error::Error for TransferError<T> {}
