//! The commands of an in-order queue.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::cl::{self, CL_FALSE, cl_event, create_user_event};
use super::commands::{OpenClQueue, WaitList};
use super::context::create_queue;
use super::event::{Passed, mark};
use super::history::{BARRIER, End};
use super::launch::OpenClFunction;
use super::raw::{ClEvent, DriverResult};
use super::rectangle;
use super::relay::{Handoff, Relay, Signal};
use super::svm::address;
use crate::backend::{
    Backend, BoundArg, Callback, Fence, Function, Place, Queue, RawHandle, Rows, Side,
};
use crate::error::{Error, Result};
use crate::kernel::Grid;

const SVM_COPY: &str = "clEnqueueSVMMemcpy";

impl Queue for OpenClQueue {
    fn handle(&self) -> RawHandle {
        self.is_lent.store(true, Relaxed);
        RawHandle::from_ptr(self.handle.0)
    }

    unsafe fn write(&self, dst: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        let waits = self.wait_list()?;
        if self.context.svm.is_some() {
            // SAFETY: the caller vouches for both ranges.
            return self.track_transfer(SVM_COPY, unsafe {
                self.svm_copy(address(dst), src.cast(), len_bytes, &waits)
            });
        }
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
                waits.len(),
                waits.as_ptr(),
            )
        })
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        let waits = self.wait_list()?;
        if self.context.svm.is_some() {
            // SAFETY: the caller vouches for both ranges.
            return self.track_transfer(SVM_COPY, unsafe {
                self.svm_copy(dst.cast(), address(src), len_bytes, &waits)
            });
        }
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
                waits.len(),
                waits.as_ptr(),
            )
        })
    }

    unsafe fn fill(&self, dst: Place, pattern: &[u8], len_bytes: u64) -> Result<()> {
        let (queue, buffer) = (self.handle.0, dst.buffer.as_ptr());
        let (offset, bytes) = (dst.offset as usize, pattern.as_ptr().cast());
        if self.context.svm.is_some() {
            // SAFETY: the caller vouches for the range, and the driver copies the pattern at once.
            return self.track_parts("clEnqueueSVMMemFill", len_bytes, |start, len| unsafe {
                cl::enqueue_svm_mem_fill(
                    queue,
                    address(dst).wrapping_byte_add(start),
                    bytes,
                    pattern.len(),
                    len,
                    0,
                    ptr::null(),
                )
            });
        }
        // SAFETY: the caller vouches for the range, and the driver copies the pattern at once.
        self.track_parts("clEnqueueFillBuffer", len_bytes, |start, len| unsafe {
            let (period, none) = (pattern.len(), ptr::null());
            cl::enqueue_fill_buffer(queue, buffer, bytes, period, offset + start, len, 0, none)
        })
    }

    unsafe fn copy(&self, dst: Place, src: Place, len_bytes: u64) -> Result<()> {
        if self.context.svm.is_some() {
            // SAFETY: the caller vouches for both ranges.
            return self.track_parts(SVM_COPY, len_bytes, |start, len| unsafe {
                self.svm_copy(
                    address(dst).wrapping_byte_add(start),
                    address(src).wrapping_byte_add(start),
                    len,
                    &WaitList::default(),
                )
            });
        }
        let (queue, from, to) = (self.handle.0, src.buffer.as_ptr(), dst.buffer.as_ptr());
        // SAFETY: the caller vouches for both ranges.
        self.track_parts("clEnqueueCopyBuffer", len_bytes, |start, len| unsafe {
            let [from_offset, to_offset] = [src, dst].map(|place| place.offset as usize + start);
            cl::enqueue_copy_buffer(queue, from, to, from_offset, to_offset, len, 0, ptr::null())
        })
    }

    unsafe fn copy_2d(&self, dst: Side, src: Side, rows: &Rows) -> Result<Arc<dyn Fence>> {
        // SAFETY: the caller's promises are passed on.
        unsafe { rectangle::copy(self, dst, src, rows) }
    }

    unsafe fn copy_from_peer(
        &self,
        dst: Place,
        _: &dyn Backend,
        src: Place,
        len_bytes: u64,
    ) -> Result<()> {
        // SAFETY: the caller vouches for both ranges, and a peer's buffers are of this context.
        unsafe { self.copy(dst, src, len_bytes) }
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

    /// Profiling is a property of a whole queue, and slows all its commands. So the marker goes to a queue of its own, and this one
    /// waits for it, or a busy device might get to the marker late.
    fn mark_timed(&self) -> Result<Arc<dyn Fence>> {
        let mut clock = self.clock.lock();
        let clock = match &mut *clock {
            Some(clock) => clock,
            none => none.insert(create_queue(
                &self.context.handle,
                &self.context.facts,
                cl::CL_QUEUE_PROFILING_ENABLE,
            )?),
        };
        // SAFETY: both queues are live, and the list is one live event.
        let timed =
            unsafe { cl::enqueue_marker_with_wait_list(clock.0, 1, &mark(self.handle.0)?.0) };
        let timed = ClEvent(timed.called("clEnqueueMarkerWithWaitList")?);
        cl::flush(clock.0).called("clFlush")?;
        self.barrier(&timed).map(|()| Arc::new(timed) as _)
    }

    fn call(&self, callback: &Callback) -> Result<()> {
        self.relay(self.mark()?, Some((self.submission.load(Relaxed), callback.clone())))?;
        // The callback is queued, so this call cannot fail now.
        let _ = cl::flush(self.handle.0);
        Ok(())
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        // Skipping one that has ended also keeps its stream's failure out of this stream.
        if fence.is_done()? {
            return Ok(());
        }
        self.barrier((&**fence as &dyn Any).downcast_ref().expect("a fence of this backend"))
    }

    fn wait_for_foreign(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        if fence.is_done()? {
            return Ok(());
        }
        self.relay(fence.clone(), None)
    }

    #[inline]
    fn begin_submission(&self, number: u64) {
        self.submission.store(number, Relaxed);
    }

    fn time_submission(&self) -> bool {
        if self.has_profiling {
            self.history.lock().timed = self.submission.load(Relaxed);
        }
        self.has_profiling
    }

    fn take_times(&self, report: &mut dyn FnMut(u64, Range<u64>)) {
        self.history
            .lock()
            .times
            .drain(..)
            .for_each(|(submission, times)| report(submission, times));
    }

    fn fence_after(&self, number: u64) -> Result<Option<Arc<dyn Fence>>> {
        let end = self.history.lock().end_of(number);
        Ok(match end {
            End::Passed => Some(Arc::new(Passed)),
            End::Event(event) => {
                // Another queue may wait for it only once it has been flushed.
                cl::flush(self.handle.0).called("clFlush")?;
                Some(event)
            }
            End::Unknown => None,
        })
    }

    fn finish(&self) -> Result<()> {
        // The work must have ended even if this reports an error.
        cl::finish(self.handle.0).called("clFinish").inspect_err(|_| {
            let _ = self.mark().and_then(|marker| marker.wait());
        })
    }

    fn take_failures(&self, report: &mut dyn FnMut(Option<u64>, Error)) -> Result<()> {
        let mut history = self.history.lock();
        let asked = history.forget_ended();
        if let Some(relay) = &*self.relay.lock() {
            history.failures.append(&mut relay.failures.lock());
            history.failures.sort_by_key(|failure| failure.0);
        }
        history.failures.drain(..).for_each(|(submission, error)| report(Some(submission), error));
        asked
    }
}

impl OpenClQueue {
    /// # Safety
    ///
    /// Each range is SVM of this context or host memory, and stays valid until the copy has ended.
    unsafe fn svm_copy(
        &self,
        dst: *mut c_void,
        src: *const c_void,
        len_bytes: usize,
        waits: &WaitList,
    ) -> Result<cl_event, i32> {
        // SAFETY: the caller's promises are passed on.
        unsafe {
            cl::enqueue_svm_mem_cpy(
                self.handle.0,
                CL_FALSE,
                dst,
                src,
                len_bytes,
                waits.len(),
                waits.as_ptr(),
            )
        }
    }

    /// Makes later commands wait for any `fence`, and then for the callback of a submission.
    fn relay(&self, fence: Arc<dyn Fence>, callback: Option<(u64, Callback)>) -> Result<()> {
        let mut relay = self.relay.lock();
        if relay.is_none() {
            *relay = Some(Relay::start()?);
        }
        // `take_failures` takes this lock under the history's.
        drop(relay);
        let signal =
            Signal(ClEvent(create_user_event(self.context.handle.0).called("clCreateUserEvent")?));
        self.barrier(&signal.0)?;
        self.relay.lock().as_ref().expect("it was started").forward(Handoff {
            fence,
            callback,
            signal,
        });
        Ok(())
    }

    /// Makes later commands wait for an event of this context.
    fn barrier(&self, event: &ClEvent) -> Result<()> {
        // SAFETY: the list is one live event.
        self.track(BARRIER, unsafe {
            cl::enqueue_barrier_with_wait_list(self.handle.0, 1, &event.0)
        })?;
        let barrier = self.history.lock().share_newest();
        *self.barrier.lock() = Some(barrier);
        Ok(())
    }
}
