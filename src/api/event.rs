//! Points in a stream that the host or another stream can wait for.

use std::fmt;

use super::device::Device;
use super::stream::Stream;
use crate::backend::Fence;
use crate::error::Result;
use crate::fork::ProcessBound;
use crate::sync::Arc;

/// A point in a stream. Memory is ordered without events; use them to order anything else.
#[derive(Clone)]
pub struct Event {
    fence: ProcessBound<Arc<dyn Fence>>,
    device: Device,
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
        Ok(Event { fence, device: self.device().clone() })
    }

    /// Makes this stream's later work wait for `event`. For another device's event the calling
    /// thread waits, unless both devices are CUDA's.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.device().check_process().and(event.device.check_process())?;
        if event.device != *self.device()
            && !self.device().backend().is_peer(event.device.backend())
        {
            return event.wait();
        }
        self.submit(&[])?.enqueue(|queue, _| queue.wait_for(&event.fence))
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
        self.fence.wait()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("device", &self.device).finish_non_exhaustive()
    }
}
