//! One member's transfers between its buffer and its slots.

use std::ops::Range;

use super::exchange::Delivery;
use super::slices::{Run, Slice};
use crate::addr::VAddr;
use crate::api::group::rank::StepStreams;
use crate::api::parts::{Part, Route, parts_of};
use crate::api::staging::{Slot, Staging};
use crate::api::stream::Stream;
use crate::api::transfer::{Host, Queued};
use crate::backend::{Fence, Rows};
use crate::error::Result;
use crate::schedule::Operation;
use crate::sync::Arc;

/// A member during one call.
pub(super) struct Port {
    pub addr: VAddr,
    pub streams: StepStreams,
    pub input: Range<u64>,
    pub outputs: Vec<Range<u64>>,
}

/// Has a stream wait for an exchange. Where its driver cannot, the calling thread waits.
pub(super) fn await_exchange(stream: &Stream, exchange: &Arc<dyn Fence>) -> Result<()> {
    if !stream.device().capabilities().foreign_fences {
        return exchange.wait();
    }
    stream.submit(&[])?.enqueue(Operation::Ordering, |queue, _| queue.wait_for_foreign(exchange))
}

/// Queues one part's transfer. `None` if the part has found no room on the device, and has been transferred at once.
///
/// # Safety
///
/// `host` has the part's length in `memory`, and only the stream's work uses those bytes meanwhile.
unsafe fn transfer(
    (stream, route): (&Stream, &Route),
    addr: VAddr,
    (memory, host): (&Arc<Staging>, Host),
    len_bytes: u64,
) -> Result<Option<Queued>> {
    let (len, mut queued) = (len_bytes as usize, None);
    let command = || {
        // SAFETY: the submission checks the device's range. The caller vouches for the host's, which is kept below (O2).
        let started = stream.start_command(host.operand(addr, len), None, |queue, at| unsafe {
            host.enqueue(queue, at, len)
        })?;
        stream.shared().scheduler.keep(&started.receipt, Box::new(memory.clone()), false);
        queued = Some(started);
        Ok(())
    };
    // SAFETY: the caller's promises are passed on.
    route.run(command, || unsafe { stream.transfer_in_place(addr, host, len_bytes) })?;
    Ok(queued)
}

impl Port {
    /// The addresses that the member is promised something in.
    pub fn results(&self) -> Vec<Range<u64>> {
        self.outputs.iter().map(|it| self.addr.get() + it.start..self.addr.get() + it.end).collect()
    }

    /// Makes sure that the writes do not run out of memory halfway.
    pub fn secure(&self) -> Result<()> {
        self.outputs.iter().try_for_each(|bytes| {
            let rows = Rows::single(bytes.end - bytes.start);
            self.streams.receiving.secure(self.addr + bytes.start, &rows, true)
        })
    }

    /// Queues the reads of a slice into a slot, after the slot's last use.
    pub fn read(&self, slice: &Slice, slot: &mut Slot) -> Result<Delivery> {
        let (stream, inputs) =
            (&self.streams.sending, slice.runs(std::slice::from_ref(&self.input)));
        if let Some(last_use) = slot.last_use.as_ref().filter(|_| !inputs.is_empty()) {
            stream
                .submit(&[])?
                .enqueue(Operation::Ordering, |queue, _| queue.wait_for(last_use))?;
        }
        let (route, mut receipts, mut gaps) =
            (Route::new([(stream, self.addr)]), Vec::new(), Vec::new());
        for run in &inputs {
            let start = self.addr + run.bytes.start;
            for part in parts_of(None, Some((stream, start)), Rows::single(run.len_bytes())) {
                let (src, offset) = (start + part.src, (run.slot_offset + part.dst) as usize);
                if part.is_zero {
                    gaps.push(offset..offset + part.len_bytes as usize);
                    let addresses = src.get()..src.get() + part.len_bytes;
                    let mut submission = stream.read_over(std::slice::from_ref(&addresses))?;
                    slot.last_use = Some(submission.fence()?);
                    receipts.push(submission.receipt());
                    continue;
                }
                let host = Host::Destination(slot.memory.as_mut_ptr().wrapping_add(offset));
                // SAFETY: the part lies in the slot, for whose last use the stream waits.
                if let Some(read) = unsafe {
                    transfer((stream, &route), src, (&slot.memory, host), part.len_bytes)
                }? {
                    slot.last_use = Some(Arc::clone(&read.fence));
                    receipts.push(read.receipt);
                }
            }
        }
        Ok(Delivery {
            memory: slot.memory.clone(),
            fences: Vec::from_iter(slot.last_use.clone()),
            receipts,
            scheduler: stream.shared().scheduler.clone(),
            gaps,
            inputs,
            outputs: slice.runs(&self.outputs),
        })
    }

    /// Queues the writes of a slice from a slot, after its `exchange`.
    pub fn write(&self, slice: &Slice, slot: &mut Slot, exchange: &Arc<dyn Fence>) -> Result<()> {
        let stream = &self.streams.receiving;
        await_exchange(stream, exchange)?;
        let (route, mut last) = (Route::new([(stream, self.addr)]), None);
        for run @ Run { bytes, slot_offset } in &slice.runs(&self.outputs) {
            let start = self.addr + bytes.start;
            for Part { dst, src, len_bytes, .. } in
                parts_of(Some((stream, start)), None, Rows::single(run.len_bytes()))
            {
                let host = Host::Source(
                    slot.memory.as_mut_ptr().wrapping_add((slot_offset + src) as usize),
                );
                // SAFETY: the part lies in the slot. The stream waits for the exchange, and the next use for the fence below.
                let write = unsafe {
                    transfer((stream, &route), start + dst, (&slot.memory, host), len_bytes)
                }?;
                last = write.map(|write| Arc::clone(&write.fence));
            }
        }
        let mark = || stream.shared().scheduler.mark(stream.timeline());
        slot.last_use = Some(last.map_or_else(mark, Ok)?);
        Ok(())
    }
}
