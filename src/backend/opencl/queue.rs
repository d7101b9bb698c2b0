//! An in-order command queue, and its events.

use std::any::Any;
use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use opencl3::command_queue as cl;
use opencl3::error_codes::CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;
use opencl3::event::{
    CL_COMPLETE, CL_EVENT_COMMAND_EXECUTION_STATUS, get_event_info, wait_for_events,
};
use opencl3::types::{CL_FALSE, cl_command_queue, cl_event};
use parking_lot::Mutex;

use super::Context;
use super::exit::Watch;
use super::launch::{ConstantCopies, OpenClFunction};
use super::raw::{ClEvent, ClQueue, DriverResult, driver_error};
use crate::backend::{BoundArg, Fence, Function, Place, Queue, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Grid;

/// Commands that can be in flight before their list has to grow.
const FIRST_DEPTH: usize = 2048;

/// The most that one fill or copy covers. NVIDIA's driver has hung on fills of 2 GiB and more.
const PIECE_BYTES: u64 = 1 << 30;

pub(super) struct OpenClQueue {
    history: Mutex<History>,
    pub constants: Mutex<ConstantCopies>,
    _watch: Option<Watch>,
    pub handle: ClQueue,
    pub context: Arc<Context>,
}

/// `clFinish` need not report a failed command, so each one's event is kept until it has ended.
struct History {
    unfinished: VecDeque<(Kept, &'static str)>,
    failure: Option<Error>,
}

enum Kept {
    Own(ClEvent),
    Shared(Arc<ClEvent>),
}

impl History {
    fn forget_finished(&mut self) -> Result<()> {
        while let Some((kept, call)) = self.unfinished.front() {
            let status = match kept {
                Kept::Own(event) => event.status()?,
                Kept::Shared(event) => event.status()?,
            };
            if status > CL_COMPLETE {
                break;
            }
            if self.failure.is_none() {
                self.failure = failure_of(call, status);
            }
            self.unfinished.pop_front();
        }
        Ok(())
    }

    #[inline]
    fn keep(&mut self, event: Kept, call: &'static str) {
        if self.unfinished.len() == self.unfinished.capacity() {
            // If the driver fails to answer, the list grows and the next sync asks again.
            let _ = self.forget_finished();
        }
        self.unfinished.push_back((event, call));
    }
}

fn failure_of(call: &'static str, status: i32) -> Option<Error> {
    (status < 0).then(|| driver_error(call, status, ErrorKind::Execution).context("queued work"))
}

/// # Safety
///
/// `queue` is live.
pub(super) unsafe fn mark(queue: cl_command_queue) -> Result<ClEvent> {
    // SAFETY: the caller vouches for the queue, and the wait list is empty.
    let marker = unsafe { cl::enqueue_marker_with_wait_list(queue, 0, ptr::null()) };
    let marker = ClEvent(marker.called("clEnqueueMarkerWithWaitList")?);
    // Another queue may wait for it only once it has been flushed.
    cl::flush(queue).called("clFlush").map(|()| marker)
}

impl OpenClQueue {
    pub fn new(context: Arc<Context>, handle: ClQueue) -> Self {
        let history = History { unfinished: VecDeque::with_capacity(FIRST_DEPTH), failure: None };
        let _watch = context.facts.properties.is_cpu.then(|| Watch::new(&handle));
        Self { history: Mutex::new(history), constants: Mutex::default(), _watch, handle, context }
    }

    #[inline]
    pub fn track(&self, call: &'static str, queued: Result<cl_event, i32>) -> Result<()> {
        let event = ClEvent(queued.called(call)?);
        self.history.lock().keep(Kept::Own(event), call);
        Ok(())
    }

    /// Queues a fill or a copy in pieces. `enqueue` gets the distance of each from the start, and its length.
    fn track_pieces(
        &self,
        call: &'static str,
        len_bytes: u64,
        enqueue: impl Fn(usize, usize) -> Result<cl_event, i32>,
    ) -> Result<()> {
        let piece =
            |start: u64| enqueue(start as usize, (len_bytes - start).min(PIECE_BYTES) as usize);
        self.track(call, piece(0))?;
        for start in (PIECE_BYTES..len_bytes).step_by(PIECE_BYTES as usize) {
            // The command has begun, so from here on it fails as queued work does.
            if let Err(error) = self.track(call, piece(start)) {
                let error =
                    Error::new(ErrorKind::Execution, format!("a command broke off: {error}"));
                self.history.lock().failure.get_or_insert(error);
                break;
            }
        }
        Ok(())
    }

    fn track_transfer(
        &self,
        call: &'static str,
        queued: Result<cl_event, i32>,
    ) -> Result<Arc<dyn Fence>> {
        let event = Arc::new(ClEvent(queued.called(call)?));
        self.history.lock().keep(Kept::Shared(event.clone()), call);
        if cl::flush(self.handle.0).is_err() {
            // The transfer is queued, so this call cannot fail now. Waiting starts it too.
            let _ = event.wait();
        }
        Ok(event)
    }
}

impl Queue for OpenClQueue {
    fn handle(&self) -> RawHandle {
        RawHandle::from_ptr(self.handle.0)
    }

    unsafe fn write(&self, dst: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        let (queue, buffer, offset) = (self.handle.0, dst.buffer.as_ptr(), dst.offset as usize);
        // SAFETY: the caller vouches for both ranges.
        self.track_transfer("clEnqueueWriteBuffer", unsafe {
            cl::enqueue_write_buffer(
                queue,
                buffer,
                CL_FALSE,
                offset,
                len_bytes,
                src.cast(),
                0,
                ptr::null(),
            )
        })
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        let (queue, buffer, offset) = (self.handle.0, src.buffer.as_ptr(), src.offset as usize);
        // SAFETY: the caller vouches for both ranges.
        self.track_transfer("clEnqueueReadBuffer", unsafe {
            cl::enqueue_read_buffer(
                queue,
                buffer,
                CL_FALSE,
                offset,
                len_bytes,
                dst.cast(),
                0,
                ptr::null(),
            )
        })
    }

    unsafe fn fill(&self, dst: Place, pattern: &[u8], len_bytes: u64) -> Result<()> {
        let (queue, buffer) = (self.handle.0, dst.buffer.as_ptr());
        let (offset, bytes) = (dst.offset as usize, pattern.as_ptr().cast());
        // SAFETY: the caller vouches for the range, and the driver copies the pattern at once.
        self.track_pieces("clEnqueueFillBuffer", len_bytes, |start, len| unsafe {
            let (period, none) = (pattern.len(), ptr::null());
            cl::enqueue_fill_buffer(queue, buffer, bytes, period, offset + start, len, 0, none)
        })
    }

    unsafe fn copy(&self, dst: Place, src: Place, len_bytes: u64) -> Result<()> {
        let (queue, from, to) = (self.handle.0, src.buffer.as_ptr(), dst.buffer.as_ptr());
        // SAFETY: the caller vouches for both ranges.
        self.track_pieces("clEnqueueCopyBuffer", len_bytes, |start, len| unsafe {
            let [from_offset, to_offset] = [src, dst].map(|place| place.offset as usize + start);
            cl::enqueue_copy_buffer(queue, from, to, from_offset, to_offset, len, 0, ptr::null())
        })
    }

    unsafe fn launch(
        &self,
        kernel: &dyn Function,
        grid: &Grid,
        args: &[BoundArg<'_>],
    ) -> Result<()> {
        let kernel: &OpenClFunction =
            (kernel as &dyn Any).downcast_ref().expect("a kernel of this backend");
        // SAFETY: the caller's promises are passed on.
        unsafe { kernel.launch(self, grid, args) }
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        // SAFETY: the queue is live.
        Ok(Arc::new(unsafe { mark(self.handle.0) }?))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        let event: &ClEvent =
            (&**fence as &dyn Any).downcast_ref().expect("a fence of this backend");
        // Skipping one that has ended also keeps its stream's failure out of this stream.
        if event.is_done()? {
            return Ok(());
        }
        // SAFETY: the list is one live event of this context.
        self.track("clEnqueueBarrierWithWaitList", unsafe {
            cl::enqueue_barrier_with_wait_list(self.handle.0, 1, &event.0)
        })
    }

    fn finish(&self) -> Result<()> {
        // The work must have ended even if this reports an error.
        cl::finish(self.handle.0).called("clFinish").inspect_err(|_| {
            let _ = self.mark().and_then(|marker| marker.wait());
        })
    }

    fn take_failure(&self) -> Result<()> {
        let mut history = self.history.lock();
        let asked = history.forget_finished();
        history.failure.take().map_or(asked, Err)
    }
}

impl ClEvent {
    /// Positive while it runs, 0 once complete, and an error code if it failed.
    #[inline]
    fn status(&self) -> Result<i32> {
        get_event_info(self.0, CL_EVENT_COMMAND_EXECUTION_STATUS)
            .map(i32::from)
            .called("clGetEventInfo")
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
                    let queue = get_event_info(self.0, opencl3::event::CL_EVENT_COMMAND_QUEUE);
                    let _ = queue.and_then(|queue| cl::flush(isize::from(queue) as _));
                    std::thread::sleep(Duration::from_micros(100));
                }
                failed.called("clWaitForEvents")
            }
        }
    }
}
