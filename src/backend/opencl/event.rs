//! Events, which are OpenCL's fences.

use std::any::Any;
use std::ops::Range;
use std::ptr;
use std::time::Duration;

use super::cl::{
    self, CL_COMPLETE, CL_EVENT_COMMAND_EXECUTION_STATUS,
    CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, CL_PROFILING_COMMAND_END,
    CL_PROFILING_COMMAND_START, cl_command_queue, get_event_info, get_event_profiling_info,
    wait_for_events,
};
use super::raw::{ClEvent, DriverResult, driver_error};
use crate::backend::Fence;
use crate::error::{Error, ErrorKind, Result};

pub(super) fn failure_of(call: &'static str, status: i32) -> Option<Error> {
    (status < 0).then(|| driver_error(call, status, ErrorKind::Execution).context("queued work"))
}

/// # Safety
///
/// `queue` is live.
pub(super) unsafe fn enqueue_marker(queue: cl_command_queue) -> Result<ClEvent> {
    // SAFETY: the caller vouches for the queue, and the wait list is empty.
    let marker = unsafe { cl::enqueue_marker_with_wait_list(queue, 0, ptr::null()) };
    marker.called("clEnqueueMarkerWithWaitList").map(ClEvent)
}

/// # Safety
///
/// `queue` is live.
pub(super) unsafe fn mark(queue: cl_command_queue) -> Result<ClEvent> {
    // SAFETY: the caller's promise is passed on.
    let marker = unsafe { enqueue_marker(queue) }?;
    // Another queue may wait for it only once it has been flushed.
    cl::flush(queue).called("clFlush").map(|()| marker)
}

impl ClEvent {
    /// Positive while it runs, 0 once complete, and an error code if it failed.
    #[inline]
    pub fn status(&self) -> Result<i32> {
        get_event_info(self.0, CL_EVENT_COMMAND_EXECUTION_STATUS).called("clGetEventInfo")
    }

    fn time(&self, moment: u32) -> Result<u64> {
        match get_event_profiling_info::<u64>(self.0, moment).called("clGetEventProfilingInfo")? {
            // NVIDIA's driver has given this for commands that it does not time.
            0 => Err(Error::new(ErrorKind::Driver, "the driver gave 0 as the time of an event")),
            nanos => Ok(nanos),
        }
    }

    /// The start and the end of a command that has completed on a queue with profiling.
    pub fn times(&self) -> Result<Range<u64>> {
        Ok(self.time(CL_PROFILING_COMMAND_START)?..self.time(CL_PROFILING_COMMAND_END)?)
    }

    /// Waits for the command that `call` queued, and reports its failure.
    pub fn complete(&self, call: &'static str) -> Result<()> {
        self.wait()?;
        failure_of(call, self.status()?).map_or(Ok(()), Err)
    }
}

impl Fence for ClEvent {
    fn is_done(&self) -> Result<bool> {
        Ok(self.status()? <= CL_COMPLETE)
    }

    fn wait(&self) -> Result<()> {
        match wait_for_events(&[self.0]) {
            Ok(()) | Err(CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST) => Ok(()),
            failed => {
                // The work must have ended even so, unless the driver has lost the device.
                while matches!(self.is_done(), Ok(false)) {
                    let queue = get_event_info::<isize>(self.0, cl::CL_EVENT_COMMAND_QUEUE);
                    let _ = queue.and_then(|queue| cl::flush(queue as _));
                    std::thread::sleep(Duration::from_micros(100));
                }
                failed.called("clWaitForEvents")
            }
        }
    }

    fn elapsed_since(&self, earlier: &dyn Fence) -> Result<Duration> {
        let earlier: &Self = (earlier as &dyn Any).downcast_ref().expect("a fence of this backend");
        let nanos = |event: &Self| event.time(CL_PROFILING_COMMAND_END);
        Ok(Duration::from_nanos(nanos(self)?.saturating_sub(nanos(earlier)?)))
    }
}

/// The fence of work that is known to have ended.
pub(super) struct Passed;

impl Fence for Passed {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}
