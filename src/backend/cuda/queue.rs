//! Streams and events.

use std::any::Any;
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUevent_flags, CUmemorytype, CUresult, CUstream, CUstream_flags,
};
use parking_lot::Mutex;

use super::callbacks::Callbacks;
use super::context::{Context, CudaBackend};
use super::driver;
use super::launch::CudaFunction;
use crate::backend::{
    Backend, BoundArg, Callback, Fence, Function, Place, Queue, RawHandle, Rows, Side,
};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Grid;
use crate::sync::assert_may_wait;

/// `CU_STREAM_PER_THREAD`, which means a different stream on each thread.
const PER_THREAD: RawHandle = RawHandle(2);

pub(super) struct CudaQueue {
    handle: RawHandle,
    ownership: Ownership,
    /// A failure that came too late for its call to return.
    failure: Mutex<Option<Error>>,
    callbacks: Callbacks,
    context: Arc<Context>,
}

enum Ownership {
    Owned,
    /// CUDA counts no references to a stream, so the caller may destroy it once ours is closed. From
    /// then on its last fence stands for it.
    Borrowed(OnceLock<Arc<dyn Fence>>),
}

struct CudaEvent {
    handle: RawHandle,
    context: Arc<Context>,
}

/// The fence for work that has been waited for.
struct Done;

fn pointer(place: Place) -> u64 {
    place.buffer.0 + place.offset
}

impl CudaQueue {
    /// Creates a stream that does not synchronise with the legacy default stream.
    pub fn create(context: Arc<Context>) -> Result<Self> {
        let (mut stream, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the call writes one handle.
        context.run(|| unsafe { cu!(cuStreamCreate(&mut stream, flags as u32)) })?;
        let handle = RawHandle::from_ptr(stream);
        Ok(Self::new(context, handle, Ownership::Owned))
    }

    /// # Safety
    ///
    /// `handle` is a default stream, or a stream that lives until [`Queue::close`].
    pub unsafe fn adopt(context: Arc<Context>, handle: RawHandle) -> Result<Self> {
        if handle == PER_THREAD {
            return Err(Error::unsupported(
                "the per-thread default stream differs on each thread; create a stream instead",
            ));
        }
        let mut owner = ptr::null_mut();
        // SAFETY: the caller vouches for the stream, and it writes one handle.
        context.run(|| unsafe { cu!(cuStreamGetCtx(handle.as_ptr().cast(), &mut owner)) })?;
        if owner != context.handle {
            let message = "the stream is not of this device's primary context";
            return Err(Error::new(ErrorKind::Foreign, message));
        }
        Ok(Self::new(context, handle, Ownership::Borrowed(OnceLock::new())))
    }

    fn new(context: Arc<Context>, handle: RawHandle, ownership: Ownership) -> Self {
        Self {
            handle,
            ownership,
            failure: Mutex::default(),
            callbacks: Callbacks::default(),
            context,
        }
    }

    fn stream(&self) -> CUstream {
        self.handle.as_ptr().cast()
    }

    fn last_fence(&self) -> Option<&Arc<dyn Fence>> {
        match &self.ownership {
            Ownership::Owned => None,
            Ownership::Borrowed(last) => last.get(),
        }
    }

    /// Runs `enqueue`, and returns a fence after it. Nothing fails once that has succeeded.
    fn fenced(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Arc<dyn Fence>> {
        self.context.run(|| {
            let event = CudaEvent::new(&self.context, CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
            enqueue()?;
            // SAFETY: both handles are live, and of the current context.
            match unsafe { cu!(cuEventRecord(event.handle.as_ptr().cast(), self.stream())) } {
                Ok(()) => Ok(Arc::new(event) as Arc<dyn Fence>),
                Err(_) => Ok(self.finished()),
            }
        })
    }

    /// Waits for the stream and returns a completed fence, for when no event could be recorded.
    fn finished(&self) -> Arc<dyn Fence> {
        if let Err(error) = self.finish() {
            self.failure.lock().get_or_insert(error);
        }
        Arc::new(Done)
    }

    /// The driver repeats at most four bytes. So a longer pattern is a table with a row for each
    /// repeat, and each column of words is set in turn.
    ///
    /// # Safety
    ///
    /// As [`Queue::fill`], and the context is current.
    unsafe fn fill_columns(&self, start: u64, words: &[[u8; 4]], rows: usize) -> Result<()> {
        let (pitch, stream) = (size_of_val(words), self.stream());
        let set = |column: usize| {
            let (first, word) = (start + 4 * column as u64, u32::from_ne_bytes(words[column]));
            // SAFETY: the column lies in the range that the caller vouches for.
            unsafe { cu!(cuMemsetD2D32Async(first, pitch, word, 1, rows, stream)) }
        };
        set(0)?;
        // The fill has begun, so from here on it fails as queued work does.
        if let Err(error) = (1..words.len()).try_for_each(set) {
            let error = Error::new(ErrorKind::Execution, format!("a fill broke off: {error}"));
            self.failure.lock().get_or_insert(error);
        }
        Ok(())
    }
}

impl Queue for CudaQueue {
    fn handle(&self) -> RawHandle {
        self.handle
    }

    unsafe fn write(&self, dst: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        // With ordinary host memory, the driver may wait for the stream.
        assert_may_wait();
        // SAFETY: the caller vouches for both ranges.
        self.fenced(|| unsafe {
            cu!(cuMemcpyHtoDAsync_v2(pointer(dst), src.cast(), len_bytes, self.stream()))
        })
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        // With ordinary host memory, the driver may wait for the stream.
        assert_may_wait();
        // SAFETY: the caller vouches for both ranges.
        self.fenced(|| unsafe {
            cu!(cuMemcpyDtoHAsync_v2(dst.cast(), pointer(src), len_bytes, self.stream()))
        })
    }

    unsafe fn fill(&self, dst: Place, pattern: &[u8], len_bytes: u64) -> Result<()> {
        let (start, repeats) = (pointer(dst), len_bytes as usize / pattern.len());
        let stream = self.stream();
        // SAFETY: the caller vouches for the range, and that it is aligned for the pattern.
        self.context.run(|| unsafe {
            match *pattern {
                [byte] => cu!(cuMemsetD8Async(start, byte, repeats, stream)),
                [a, b] => cu!(cuMemsetD16Async(start, u16::from_ne_bytes([a, b]), repeats, stream)),
                [a, b, c, d] => {
                    cu!(cuMemsetD32Async(start, u32::from_ne_bytes([a, b, c, d]), repeats, stream))
                }
                _ => self.fill_columns(start, pattern.as_chunks().0, repeats),
            }
        })
    }

    unsafe fn copy(&self, dst: Place, src: Place, len_bytes: u64) -> Result<()> {
        let (dst, src) = (pointer(dst), pointer(src));
        // SAFETY: the caller vouches for both ranges, which do not overlap.
        self.context.run(|| unsafe {
            cu!(cuMemcpyDtoDAsync_v2(dst, src, len_bytes as usize, self.stream()))
        })
    }

    unsafe fn copy_2d(&self, dst: Side, src: Side, rows: &Rows) -> Result<Arc<dyn Fence>> {
        let describe = |side| match side {
            Side::Device(place) => {
                (CUmemorytype::CU_MEMORYTYPE_DEVICE, pointer(place), ptr::null_mut())
            }
            Side::Host(start) => {
                // With ordinary host memory, the driver may wait for the stream.
                assert_may_wait();
                (CUmemorytype::CU_MEMORYTYPE_HOST, 0, start.cast())
            }
        };
        let (dst, src) = (describe(dst), describe(src));
        let copy = CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: src.0,
            srcDevice: src.1,
            srcHost: src.2,
            srcArray: ptr::null_mut(),
            srcPitch: rows.src_pitch_bytes as usize,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: dst.0,
            dstDevice: dst.1,
            dstHost: dst.2,
            dstArray: ptr::null_mut(),
            dstPitch: rows.dst_pitch_bytes as usize,
            WidthInBytes: rows.width_bytes as usize,
            Height: rows.height as usize,
        };
        // SAFETY: the caller vouches for both extents.
        match self.fenced(|| unsafe { cu!(cuMemcpy2DAsync_v2(&copy, self.stream())) }) {
            // The driver may refuse a pitch that is very large, or that it did not choose.
            Err(error) if driver::is(&error, CUresult::CUDA_ERROR_INVALID_VALUE) => {
                Err(Error::unsupported(error.to_string()))
            }
            copied => copied,
        }
    }

    unsafe fn copy_from_peer(
        &self,
        dst: Place,
        peer: &dyn Backend,
        src: Place,
        len_bytes: u64,
    ) -> Result<()> {
        let (ours, theirs) = (&self.context, &CudaBackend::of(peer).expect("it is a peer").0);
        if ours.handle == theirs.handle {
            // SAFETY: the caller's promises are passed on; both devices are one GPU.
            return unsafe { self.copy(dst, src, len_bytes) };
        }
        let (dst, src, len) = (pointer(dst), pointer(src), len_bytes as usize);
        ours.run(|| {
            ours.try_direct_access(theirs);
            // SAFETY: the caller vouches for both ranges, each in its own context.
            unsafe {
                cu!(cuMemcpyPeerAsync(dst, ours.handle, src, theirs.handle, len, self.stream()))
            }
        })
    }

    unsafe fn launch(
        &self,
        kernel: &dyn Function,
        grid: &Grid,
        args: &[BoundArg<'_>],
    ) -> Result<()> {
        let kernel: &CudaFunction =
            (kernel as &dyn Any).downcast_ref().expect("a kernel of this backend");
        // SAFETY: the caller's promises are passed on.
        unsafe { kernel.launch(self.stream(), grid, args) }
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        self.last_fence().map_or_else(|| self.fenced(|| Ok(())), |last| Ok(last.clone()))
    }

    fn mark_timed(&self) -> Result<Arc<dyn Fence>> {
        self.context.run(|| {
            let event = CudaEvent::new(&self.context, CUevent_flags::CU_EVENT_DEFAULT)?;
            // SAFETY: both handles are live, and of the current context.
            unsafe { cu!(cuEventRecord(event.handle.as_ptr().cast(), self.stream())) }?;
            Ok(Arc::new(event) as Arc<dyn Fence>)
        })
    }

    fn call(&self, callback: &Callback) -> Result<()> {
        // SAFETY: the stream is live.
        self.context.run(|| unsafe { self.callbacks.add(self.stream(), callback) })
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        let Some(event) = (&**fence as &dyn Any).downcast_ref::<CudaEvent>() else {
            return fence.wait();
        };
        // SAFETY: both handles are live. The event may be another context's, and may be destroyed
        // before the wait is over.
        self.context.run(|| unsafe {
            cu!(cuStreamWaitEvent(self.stream(), event.handle.as_ptr().cast(), 0))
        })
    }

    fn finish(&self) -> Result<()> {
        match self.last_fence() {
            Some(last) => last.wait(),
            // SAFETY: the stream is live.
            None => self.context.wait(|| unsafe { cu!(cuStreamSynchronize(self.stream())) }),
        }
    }

    fn begin_submission(&self, number: u64) {
        self.callbacks.begin_submission(number);
    }

    fn take_failures(&self, report: &mut dyn FnMut(Option<u64>, Error)) -> Result<()> {
        self.callbacks
            .take_failures()
            .into_iter()
            .for_each(|(number, error)| report(Some(number), error));
        self.failure.lock().take().into_iter().for_each(|error| report(None, error));
        Ok(())
    }

    fn close(&self) {
        if let Ownership::Borrowed(last) = &self.ownership {
            let _ = last.set(self.mark().unwrap_or_else(|_| self.finished()));
        }
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        if let Ownership::Owned = self.ownership {
            let handle = self.handle;
            // SAFETY: the stream is ours.
            self.context
                .release(move || unsafe { cu!(cuStreamDestroy_v2(handle.as_ptr().cast())) });
        }
    }
}

impl CudaEvent {
    /// `context` must be current.
    fn new(context: &Arc<Context>, flags: CUevent_flags) -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: the call writes one handle.
        unsafe { cu!(cuEventCreate(&mut event, flags as u32)) }?;
        Ok(Self { handle: RawHandle::from_ptr(event), context: context.clone() })
    }
}

impl Fence for CudaEvent {
    fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match self.context.run(|| unsafe { cu!(cuEventQuery(self.handle.as_ptr().cast())) }) {
            Err(error) if driver::is(&error, CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            Err(error) if error.kind() != ErrorKind::Execution => Err(error),
            _ => Ok(true),
        }
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        self.context.wait(|| unsafe { cu!(cuEventSynchronize(self.handle.as_ptr().cast())) })
    }

    fn elapsed_since(&self, earlier: &dyn Fence) -> Result<Duration> {
        let earlier: &Self = (earlier as &dyn Any).downcast_ref().expect("a fence of this backend");
        let [start, end] = [earlier, self].map(|event| event.handle.as_ptr().cast());
        // SAFETY: both events are live.
        let millis = self.context.run(|| unsafe { driver::elapsed_millis(start, end) })?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        let handle = self.handle;
        // SAFETY: the event is ours, and the driver keeps it for as long as a stream needs it.
        self.context.release(move || unsafe { cu!(cuEventDestroy_v2(handle.as_ptr().cast())) });
    }
}

impl Fence for Done {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}
