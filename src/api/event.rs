//! Points in a stream, which can be waited for or timed, or at which the host runs a function.

use std::fmt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::device::Device;
use super::stream::Stream;
use crate::backend::{Callback, Fence};
use crate::error::{Error, ErrorKind, Result};
use crate::fork::ProcessBound;
use crate::schedule::Operation;
use crate::sync::Arc;
use crate::trace::Cause;

/// A point in a stream. Memory is ordered without events; use them to order anything else.
#[derive(Clone)]
pub struct Event {
    fence: ProcessBound<Arc<dyn Fence>>,
    clock: Option<Clock>,
    device: Device,
}

/// Where a timed event has its time.
#[derive(Clone)]
enum Clock {
    Fence,
    Host(Arc<OnceLock<Instant>>),
}

impl Stream {
    /// Marks the end of the work submitted so far, and has the driver start it.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn record(&self) -> Result<Event> {
        self.device().check_process()?;
        let fence = ProcessBound::new(self.shared().scheduler.mark(self.timeline())?);
        Ok(Event { fence, clock: None, device: self.device().clone() })
    }

    /// Like [`Stream::record`], for an event that notes when the stream reaches it. Other calls pay nothing for that.
    ///
    /// ```
    /// let stream = vaddr::Device::open("opencl")?.stream()?;
    /// let x = stream.allocate::<f32>(1 << 20)?;
    /// let start = stream.record_timed()?;
    /// stream.fill(&x, 1.0, 1 << 20)?;
    /// assert!(!stream.record_timed()?.elapsed_since(&start)?.is_zero());
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn record_timed(&self) -> Result<Event> {
        if self.device().capabilities().timed_fences {
            let fence = ProcessBound::new(
                self.submit(&[])?.enqueue(Operation::Ordering, |queue, _| queue.mark_timed())?,
            );
            return Ok(Event { fence, clock: Some(Clock::Fence), device: self.device().clone() });
        }
        let time = Arc::new(OnceLock::new());
        let clock = Some(Clock::Host(time.clone()));
        self.call(move || {
            time.get_or_init(Instant::now);
            Ok(())
        })?;
        Ok(Event { clock, ..self.record()? })
    }

    /// Queues a function, which another thread runs after the stream's earlier work and before its later work. The
    /// function's error or panic is reported by the stream's next sync or read.
    ///
    /// The function must not use or wait for a device, though it may drop handles. On CUDA, where a launch can block behind the
    /// function, it must not drop a transfer, a pin or a stream's last handle. On `tvm`, and on a backend without
    /// [callbacks](crate::backend::Capabilities::callbacks), this call waits for the stream and runs the function itself.
    ///
    /// ```
    /// let stream = vaddr::Device::open("opencl")?.stream()?;
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// stream.call(move || Ok(_ = sender.send("all earlier work has ended")))?;
    /// assert!(receiver.recv().is_ok());
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the driver fails. The function is then dropped without having run.
    pub fn call(&self, function: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let (callback, scheduler) = (Callback::new(function), &self.shared().scheduler);
        if scheduler.capabilities.callbacks {
            return self
                .submit(&[])?
                .enqueue(Operation::Callback, |queue, _| queue.call(&callback));
        }
        self.device().check_process()?;
        scheduler.drain(self.timeline())?;
        callback.run().unwrap_or_else(|error| scheduler.report_later(self.timeline(), error));
        Ok(())
    }

    /// Makes this stream's later work wait for `event`. For another device's event the calling thread waits, unless both
    /// devices are CUDA's.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.device().check_process().and(event.device.check_process())?;
        if event.device == *self.device() {
            return self
                .submit(&[])?
                .enqueue(Operation::Ordering, |queue, _| queue.wait_for(&event.fence));
        }
        let in_wait = |error: Error| error.while_waiting_for(&event.device);
        if !self.device().queues_calls_with(&event.device) {
            return event.wait().map_err(in_wait);
        }
        let mut submission = self.submit(&[])?;
        submission
            .enqueue(Operation::Ordering, |queue, _| queue.wait_for(&event.fence))
            .map_err(in_wait)?;
        submission.note_peer(&event.device.0);
        Ok(())
    }
}

impl Event {
    /// Whether the work before the event has ended. Never blocks.
    ///
    /// # Errors
    ///
    /// If the driver fails to answer.
    pub fn is_done(&self) -> Result<bool> {
        self.device.check_process()?;
        self.fence.is_done()
    }

    /// Blocks until the work before the event has ended. A failure of that work is reported by its
    /// stream's next sync or read.
    ///
    /// # Errors
    ///
    /// If the driver fails to wait.
    pub fn wait(&self) -> Result<()> {
        self.device.check_process()?;
        let _wait = self.device.0.heap.wait(Cause::Event);
        self.fence.wait()
    }

    /// Waits for both events, and returns the time from `start` to this one, or zero if this one came first. Both
    /// events must come from [`Stream::record_timed`], on any streams of one device.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if one is not timed, `Foreign` for another device's, or a driver failure.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        self.device.check_owns(&start.device, "the start event")?;
        let (Some(clock), Some(start_clock)) = (&self.clock, &start.clock) else {
            return Err(Error::invalid("an event has a time only if it is from `record_timed`"));
        };
        start.wait().and_then(|()| self.wait())?;
        let (Clock::Host(end), Clock::Host(start)) = (clock, start_clock) else {
            return self.fence.elapsed_since(&**start.fence);
        };
        let lost =
            || Error::new(ErrorKind::Execution, "the stream failed before it reached the event");
        end.get().zip(start.get()).map(|(end, start)| end.duration_since(*start)).ok_or_else(lost)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("device", &self.device).finish_non_exhaustive()
    }
}
