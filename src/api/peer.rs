//! Copies between two devices.

use super::staging::{Ring, SLOT_BYTES, Slot, Staging};
use super::stream::{Stream, blame_side};
use super::submit::{Lease, Operand};
use super::transfer::Host;
use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::backend::Queue;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Access;

/// A copy between two devices whose ranges have been checked, and are not empty.
struct Crossing<'a> {
    to: &'a Stream,
    dst: VAddr,
    from: &'a Stream,
    src: VAddr,
    len_bytes: u64,
}

impl Stream {
    /// Copies `len` elements from the device of `src_stream` to this stream's device.
    ///
    /// The call waits for the read on `src_stream`, and queues the write. The whole range stays in host memory
    /// until that has run, so prefer [`Stream::copy_from_async`] for large or many copies. Between CUDA devices
    /// the two calls are the same, and on one device this is [`Stream::copy`].
    ///
    /// # Errors
    ///
    /// A bad range on either side, a driver failure, or a failure of earlier work on `src_stream`.
    pub fn copy_from<D, S>(&self, dst: D, src_stream: &Stream, src: S, len: usize) -> Result<()>
    where
        D: AsVPtr,
        S: AsVPtr<Element = D::Element>,
    {
        match self.crossing(dst, src_stream, src, len)? {
            None => Ok(()),
            Some(copy) if self.device().backend().is_peer(src_stream.device().backend()) => {
                copy.directly()
            }
            Some(copy) => copy.through_staging(0, copy.len_bytes),
        }
    }

    /// Queues a copy of `len` elements from the device of `src_stream` to this stream's device. It is ordered
    /// as a read on `src_stream` and a write on this stream, and each stream may wait for the other meanwhile.
    /// If the source was damaged or cannot be read, this stream's next sync or read says so.
    ///
    /// Devices that share memory copy directly: CUDA devices, CPU devices, and OpenCL devices of one context.
    /// Between others the data passes through a ring of up to 8 MiB of page-locked memory, which this stream
    /// keeps. If one of those cannot wait for another driver (CUDA, `tvm`), the call does the waiting, and
    /// returns once the last piece is queued.
    ///
    /// ```
    /// let (cpu, opencl) = (vaddr::Device::open("cpu")?.stream()?, vaddr::Device::open("opencl")?.stream()?);
    /// let (x, y) = (cpu.upload(&[1, 2, 3])?, opencl.allocate::<i32>(2)?);
    /// opencl.copy_from_async(&y, &cpu, &x + 1, 2)?;
    /// cpu.fill(&x, 0, 3)?;
    /// assert_eq!(opencl.read_vec(&y, 2)?, [2, 3]);
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// A bad range on either side, or a driver failure.
    pub fn copy_from_async<D, S>(
        &self,
        dst: D,
        src_stream: &Stream,
        src: S,
        len: usize,
    ) -> Result<()>
    where
        D: AsVPtr,
        S: AsVPtr<Element = D::Element>,
    {
        let Some(copy) = self.crossing(dst, src_stream, src, len)? else { return Ok(()) };
        let can_wait = |stream: &Stream| stream.shared().scheduler.concurrency().foreign_fences;
        if self.device().backend().shares_memory_with(src_stream.device().backend()) {
            copy.directly()
        } else {
            copy.through_ring(can_wait(self) && can_wait(src_stream))
        }
    }

    /// `None` if the copy is empty, or was within one device and has been queued.
    fn crossing<'a, D, S>(
        &'a self,
        dst: D,
        from: &'a Stream,
        src: S,
        len: usize,
    ) -> Result<Option<Crossing<'a>>>
    where
        D: AsVPtr,
        S: AsVPtr<Element = D::Element>,
    {
        if from.device() == self.device() {
            return self.copy(dst, src, len).map(|()| None);
        }
        let (dst, src, len_bytes) =
            (dst.as_vptr().addr(), src.as_vptr().addr(), bytes_of::<D::Element>(len));
        self.check(dst, len_bytes).map_err(|error| blame_side(0, error))?;
        from.check(src, len_bytes).map_err(|error| blame_side(1, error))?;
        Ok((len_bytes > 0).then_some(Crossing { to: self, dst, from, src, len_bytes }))
    }
}

impl Crossing<'_> {
    fn operands(&self) -> [Operand; 2] {
        [
            Operand::new(self.dst, self.len_bytes, Access::Write),
            Operand::new(self.src, self.len_bytes, Access::Read),
        ]
    }

    /// The destination's and the source's. With them the copy is whole, though it has several commands.
    fn leases(&self) -> Result<(Lease<'_>, Lease<'_>)> {
        let [written, read] = self.operands();
        let dst = || {
            self.to.shared().lease(self.to.timeline(), &[written], |_, error| blame_side(0, error))
        };
        let src = || {
            self.from.shared().lease(self.from.timeline(), &[read], |_, error| blame_side(1, error))
        };
        if self.to.device().id() < self.from.device().id() {
            Ok((dst()?, src()?))
        } else {
            src().and_then(|src| Ok((dst()?, src)))
        }
    }

    fn through_staging(&self, start: u64, len_bytes: u64) -> Result<()> {
        let staging = Staging::new(&self.to.shared().staging, len_bytes)?;
        let host = Host::Destination(staging.as_mut_ptr());
        // SAFETY: the staging memory is this long, and is not touched until `complete` has waited.
        if let Some(read) =
            unsafe { self.from.start_blocking(self.src + start, host, len_bytes as usize) }?
        {
            self.from.complete(&read)?;
        }
        self.to.write_staged(self.dst + start, staging, len_bytes)
    }

    /// The copy runs on the destination's stream. The source's stands still meanwhile, so that its own device
    /// can order the copy as a read of that stream's.
    fn directly(&self) -> Result<()> {
        let (dst, src) = self.leases()?;
        let mut reading = src.submit(src.uses());
        let from = reading.enqueue(|_, at| Ok(at[0]))?;
        let (ready, receipt) = (reading.fence()?, reading.receipt());
        let source = self.from.device().backend();
        drop(reading);

        let mut writing = dst.submit(dst.uses());
        writing.enqueue(|queue, at| {
            queue.wait_for(&ready)?;
            // SAFETY: both ranges are leased, and this queue now waits for all that conflicts with either.
            unsafe { queue.copy_from_peer(at[0], source, from, self.len_bytes) }
        })?;
        writing.import(receipt, self.from.shared());
        let copied = writing.fence();
        drop(writing);

        let wait = |copied| {
            src.submit(&[src.uses()[0].without_data()]).enqueue(|queue, _| queue.wait_for(&copied))
        };
        if copied.and_then(wait).is_err() {
            // The copy is queued, so the call cannot fail now. Waiting for it orders it too.
            let _ = self.to.shared().scheduler.drain(self.to.timeline());
        }
        Ok(())
    }

    /// Without `queues_wait`, this thread waits wherever one device must follow the other.
    fn through_ring(&self, queues_wait: bool) -> Result<()> {
        if !queues_wait {
            // Earlier work may be slow, and calls on this memory would wait behind the leases meanwhile.
            for (stream, operand) in [self.to, self.from].into_iter().zip(self.operands()) {
                stream.await_turn(&[operand])?;
            }
        }
        let mut ring = self.to.ring().lock();
        let backends = [self.to, self.from].map(|stream| stream.device().backend());
        ring.prepare(self.len_bytes.div_ceil(SLOT_BYTES), &self.to.shared().staging, backends)?;
        let (dst, src) = self.leases()?;
        let pass =
            |start: u64, ring: &mut Ring| self.pass(ring.turn(), (&dst, &src), start, queues_wait);
        pass(0, &mut ring)?;
        for start in (SLOT_BYTES..self.len_bytes).step_by(SLOT_BYTES as usize) {
            // The copy has begun, so from here on it fails as queued work does.
            if let Err(error) = pass(start, &mut ring) {
                let mut rest = dst.submit(&[dst.uses()[0].part(start, self.len_bytes - start)]);
                let _ = rest.enqueue(|_, _| Ok(()));
                rest.fail(Error::new(ErrorKind::Execution, format!("a copy broke off: {error}")));
                break;
            }
        }
        Ok(())
    }

    /// Queues the read of one chunk into `slot`, and its write from there.
    fn pass(
        &self,
        slot: &mut Slot,
        (dst, src): (&Lease<'_>, &Lease<'_>),
        start: u64,
        queues_wait: bool,
    ) -> Result<()> {
        let (len_bytes, host) = (SLOT_BYTES.min(self.len_bytes - start), slot.memory.as_mut_ptr());
        let mut step = |lease: &Lease<'_>, is_read: bool, import| {
            let earlier = match &slot.last_use {
                Some(fence) if !queues_wait => fence.wait().map(|()| None)?,
                earlier => earlier.clone(),
            };
            let transfer = |queue: &dyn Queue, at: &[_]| {
                earlier.iter().try_for_each(|fence| queue.wait_for_foreign(fence))?;
                // SAFETY: the device's range is leased. The slot holds the chunk, its last use has ended before
                // this command runs, and the submission keeps it (O2).
                let fence = unsafe {
                    if is_read {
                        queue.read(host, at[0], len_bytes as usize)
                    } else {
                        queue.write(at[0], host, len_bytes as usize)
                    }
                };
                fence.map(|fence| slot.last_use = Some(fence))
            };
            let mut submission =
                lease.transfer(&[lease.uses()[0].part(start, len_bytes)], transfer)?;
            submission.keep(slot.memory.clone());
            match import {
                Some(receipt) => {
                    submission.import(receipt, self.from.shared());
                    Ok(None)
                }
                None => Ok::<_, Error>(Some(submission.receipt())),
            }
        };
        let receipt = step(src, true, None)?;
        step(dst, false, receipt).map(drop)
    }
}
