//! Copies between two devices.

use super::operand::Operand;
use super::parts::Part;
use super::staging::{SLOT_BYTES, Slot, Staging};
use super::stream::{Stream, blame_side};
use super::submit::{Lease, Submission};
use super::transfer::Host;
use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::backend::Rows;
use crate::error::{Error, Result};
use crate::schedule::Operation;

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
        let is_direct = self.device().queues_calls_with(src_stream.device());
        self.cross(dst, src_stream, src, len, |copy| {
            if is_direct { copy.directly() } else { copy.through_staging() }
        })
    }

    /// Queues a copy of `len` elements from the device of `src_stream` to this stream's device. The copy is ordered as
    /// a read on `src_stream` and a write on this stream, and each stream may wait for the other meanwhile. If the
    /// source was damaged or cannot be read, this stream's next sync or read says so.
    ///
    /// Devices that share memory copy directly: CUDA devices, CPU devices, and OpenCL devices of one context. Between
    /// others the data passes through a ring of up to 8 MiB of page-locked memory, which this stream keeps. If one of
    /// those cannot wait for another driver (CUDA, `tvm`), the call does the waiting, and returns once the last chunk
    /// is queued.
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
        let can_wait = |stream: &Stream| stream.shared().scheduler.capabilities.foreign_fences;
        let shares_memory =
            self.device().backend().shares_memory_with(src_stream.device().backend());
        self.cross(dst, src_stream, src, len, |copy| {
            if shares_memory {
                copy.directly()
            } else {
                copy.through_ring(can_wait(self) && can_wait(src_stream))
            }
        })
    }

    /// Checks a copy, and has `carry_out` do the part that goes from one device to another.
    fn cross<D, S>(
        &self,
        dst: D,
        from: &Stream,
        src: S,
        len: usize,
        carry_out: impl Fn(Crossing<'_>) -> Result<()>,
    ) -> Result<()>
    where
        D: AsVPtr,
        S: AsVPtr<Element = D::Element>,
    {
        if from.device() == self.device() {
            return self.copy(dst, src, len);
        }
        let (dst, src, len_bytes) =
            (dst.as_vptr().addr(), src.as_vptr().addr(), bytes_of::<D::Element>(len));
        self.check(dst, len_bytes).map_err(|error| blame_side(0, error))?;
        from.check(src, len_bytes).map_err(|error| blame_side(1, error))?;
        let copy =
            |dst, src, len_bytes| carry_out(Crossing { to: self, dst, from, src, len_bytes });
        match len_bytes {
            0 => Ok(()),
            _ if self.is_reserved(dst) || from.is_reserved(src) => {
                let part = |dst, src, len_bytes| {
                    copy(dst, src, len_bytes).map_err(|error| naming_source(from, error))
                };
                self.copy_by_parts(dst, (from, src), Rows::single(len_bytes), part)
            }
            _ => copy(dst, src, len_bytes),
        }
    }
}

/// The destination reports a copy that breaks off, though the fault may be the source's.
fn naming_source(from: &Stream, error: Error) -> Error {
    error.context(format_args!("a copy from {}", from.device()))
}

fn waiting_for(peer: &Stream, error: Error) -> Error {
    error.while_waiting_for(peer.device())
}

impl Crossing<'_> {
    fn operands(&self) -> [Operand; 2] {
        [
            // A lease needs the old bytes in place.
            Operand { is_overwritten: false, ..Operand::destination(self.dst, self.len_bytes) },
            Operand::source(self.src, self.len_bytes),
        ]
    }

    /// The destination's and the source's. With them the copy is whole, though it has several commands.
    fn leases(&self) -> Result<(Lease<'_>, Lease<'_>)> {
        let [written, read] = self.operands();
        // Making an operand resident may wait for slow work, which must not happen under the other's lease.
        drop(self.to.submit(&[written]).map_err(|error| blame_side(0, error))?);
        drop(self.from.submit(&[read]).map_err(|error| blame_side(1, error))?);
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

    fn through_staging(&self) -> Result<()> {
        let staging = Staging::new(&self.to.shared().staging, self.len_bytes)?;
        let host = Host::Destination(staging.as_mut_ptr());
        // SAFETY: the staging memory is this long, and is not touched until `complete` has waited.
        let read = unsafe { self.from.start_blocking(self.src, host, self.len_bytes as usize) }?;
        read.map_or(Ok(()), |read| self.from.complete(&read))?;
        self.to.write_staged(self.dst, staging, self.len_bytes)
    }

    /// The copy runs on the destination's stream. The source's stands still meanwhile, so that its own device
    /// can order the copy as a read of that stream's.
    fn directly(&self) -> Result<()> {
        let (dst, src) = self.leases()?;
        let mut reading = src.submit(src.uses());
        let from = reading.enqueue(Operation::Copy, |_, at| Ok(at[0]))?;
        let (ready, receipt) = (reading.fence()?, reading.receipt());
        let source = self.from.device().backend();
        drop(reading);

        let mut writing = dst.submit(dst.uses());
        writing.enqueue(Operation::Copy, |queue, at| {
            queue.wait_for(&ready).map_err(|error| waiting_for(self.from, error))?;
            // SAFETY: both ranges are leased, and this queue now waits for all that conflicts with either.
            unsafe { queue.copy_from_peer(at[0], source, from, self.len_bytes) }
        })?;
        writing.import(receipt, self.from.shared());
        writing.note_peer(self.from.shared());
        let copied = writing.fence();
        drop(writing);

        let wait = |copied| {
            let mut waiting = src.submit(&[src.uses()[0].without_data()]);
            waiting.enqueue(Operation::Ordering, |queue, _| queue.wait_for(&copied))?;
            waiting.note_peer(self.to.shared());
            Ok(())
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
        let pass = |&Part { dst: start, len_bytes, .. }: &Part| -> Result<()> {
            let slot = ring.turn();
            let host = slot.memory.as_mut_ptr();
            let read = Chunk { start, len_bytes, host: Host::Destination(host), peer: self.to };
            let reading = read.transfer(&src, slot, queues_wait);
            let in_source =
                |error: Error| error.context(format_args!("source on {}", self.from.device()));
            let receipt = reading.map_err(in_source)?.receipt();
            let write = Chunk { host: Host::Source(host), peer: self.from, ..read };
            write.transfer(&dst, slot, queues_wait)?.import(receipt, self.from.shared());
            Ok(())
        };
        let starts = (0..self.len_bytes).step_by(SLOT_BYTES as usize);
        let chunks = starts.map(|start| Part::of(start..self.len_bytes.min(start + SLOT_BYTES)));
        self.to.write_parts(self.dst, chunks, pass).map(drop)
    }
}

/// A part of a leased range, on its way into a slot of the ring or out of it.
#[derive(Clone, Copy)]
struct Chunk<'a> {
    start: u64,
    len_bytes: u64,
    host: Host,
    /// The stream on the slot's other side.
    peer: &'a Stream,
}

impl Chunk<'_> {
    /// Queues the transfer, after the slot's last use.
    fn transfer<'a>(
        self,
        lease: &Lease<'a>,
        slot: &mut Slot,
        queue_waits: bool,
    ) -> Result<Submission<'a>> {
        let in_wait = |error| waiting_for(self.peer, error);
        let earlier = match &slot.last_use {
            Some(fence) if !queue_waits => fence.wait().map(|()| None).map_err(in_wait)?,
            earlier => earlier.clone(),
        };
        let part = lease.uses()[0].part(self.start, self.len_bytes);
        let mut submission = lease.transfer(self.host.operation(), &[part], |queue, at| {
            earlier.iter().try_for_each(|fence| queue.wait_for_foreign(fence)).map_err(in_wait)?;
            // SAFETY: the device's range is leased. The slot holds the chunk, its last use ends before this
            // command runs, and the submission keeps it (O2).
            slot.last_use =
                Some(unsafe { self.host.enqueue(queue, at[0], self.len_bytes as usize) }?);
            Ok(())
        })?;
        submission.keep(slot.memory.clone());
        submission.note_peer(self.peer.shared());
        Ok(submission)
    }
}
