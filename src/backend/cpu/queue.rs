//! A stream's thread on the CPU. The queue is a driver of its own, so it uses no primitive of loom's.
//!
//! The queue's locks are the standard library's. An idle thread would sleep in `parking_lot`'s process-wide table, and
//! its stale entry there would corrupt that table for the threads of a forked child.

use std::any::Any;
use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use super::batch::{Batch, Command, Pointer, Values, fill};
use crate::backend::{Backend, BoundArg, Callback, Fence, Function, Place, Queue, Rows, Side};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{Grid, HostFunction, Param};
use crate::sync::assert_may_wait;
use crate::trace::now;

/// Up to here, the caller does an idle queue's copy or fill sooner than the thread could wake.
const DIRECT_BYTES: usize = 64 << 10;

/// A main thread's usual stack, since kernels are the user's code; less where addresses are scarce.
const STACK_BYTES: usize = if usize::BITS > 32 { 8 << 20 } else { 2 << 20 };

thread_local! {
    /// The queue that this thread runs. Unlike `thread::current`, it works in `atexit` handlers.
    static RUNNING: Cell<*const Shared> = const { Cell::new(std::ptr::null()) };
}

pub(crate) struct CpuQueue {
    shared: Arc<Shared>,
    /// The current submission. Relaxed: one thread at a time submits.
    submission: AtomicU64,
    /// The latest submission that is to be timed. Relaxed, for the same reason.
    timed: AtomicU64,
    _workers: Arc<Workers>,
}

/// A device's threads, which are joined when the device closes: a queue may be dropped on its own thread, and dropping
/// a stream must not wait for a kernel's thread-local values.
#[derive(Default)]
pub(crate) struct Workers(Mutex<Vec<(Arc<Shared>, JoinHandle<()>)>>);

impl Drop for Workers {
    fn drop(&mut self) {
        let others = unpoisoned(self.0.get_mut())
            .drain(..)
            .filter(|(queue, _)| !queue.runs_on_this_thread());
        // Each has been told to stop, and catches every kernel's panic.
        others.for_each(|(_, worker)| drop(worker.join()));
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    submitted: Condvar,
    completed: Condvar,
}

#[derive(Default)]
struct State {
    pending: Batch,
    submitted: u64,
    completed: u64,
    /// The submission of each command that has not completed.
    unfinished: VecDeque<u64>,
    failures: Vec<(u64, Error)>,
    /// The times of the timed commands that have ended.
    times: Vec<(u64, Range<u64>)>,
    closed: bool,
    /// Whether the thread sleeps, and the fewest commands that a waiter waits for. Waking costs a system call.
    is_idle: bool,
    awaited: Option<u64>,
}

pub(super) struct CpuFunction {
    pub params: Vec<Param>,
    pub run: HostFunction,
}

impl Function for CpuFunction {
    fn params(&self) -> Option<&[Param]> {
        Some(&self.params)
    }
}

struct CpuFence {
    shared: Arc<Shared>,
    commands: u64,
}

impl CpuQueue {
    pub fn start(workers: &Arc<Workers>) -> Result<Self> {
        let shared = Arc::new(Shared::default());
        let for_worker = shared.clone();
        let builder = thread::Builder::new().name("vaddr-stream".into()).stack_size(STACK_BYTES);
        let worker = builder.spawn(move || for_worker.work()).map_err(|error| {
            Error::new(ErrorKind::OutOfMemory, format!("cannot start a stream's thread: {error}"))
        })?;

        let mut running = unpoisoned(workers.0.lock());
        if running.len() == running.capacity() || running.len() < 16 {
            // Looking only when the list is full costs each new stream a constant.
            running.retain(|(_, earlier)| !earlier.is_finished());
            let still_running = running.len();
            running.reserve(still_running);
        }
        running.push((shared.clone(), worker));
        Ok(Self {
            shared,
            submission: AtomicU64::new(0),
            timed: u64::MAX.into(),
            _workers: workers.clone(),
        })
    }

    /// Queues `work` on `len_bytes` of memory. `work` must not panic.
    pub fn run(&self, len_bytes: usize, work: impl FnOnce() -> Result<()> + Send + 'static) {
        if self.can_run_directly(len_bytes) {
            self.run_directly(work);
        } else {
            self.push(|_| Command::Run(Box::new(work)));
        }
    }

    fn run_directly(&self, work: impl FnOnce() -> Result<()>) {
        let submission = self.submission.load(Relaxed);
        let start = (self.timed.load(Relaxed) == submission).then(now);
        let outcome = work();
        if start.is_some() || outcome.is_err() {
            self.shared.lock().note_end(submission, start, outcome);
        }
    }

    fn push(&self, command: impl FnOnce(&mut Values) -> Command) {
        let mut state = self.shared.lock();
        let command = command(&mut state.pending.values);
        let submission = self.submission.load(Relaxed);
        let is_timed =
            self.timed.load(Relaxed) == submission && !matches!(command, Command::Wait(_));
        state.pending.commands.push((command, is_timed));
        state.submitted += 1;
        state.unfinished.push_back(submission);
        let is_idle = std::mem::take(&mut state.is_idle);
        drop(state);
        if is_idle {
            self.shared.submitted.notify_one();
        }
    }

    /// Only one thread submits at a time, so an idle queue stays idle while the caller works.
    fn can_run_directly(&self, len_bytes: usize) -> bool {
        let state = self.shared.lock();
        len_bytes <= DIRECT_BYTES && state.completed == state.submitted
    }

    /// # Safety
    ///
    /// Both ranges are as [`Pointer`] describes.
    unsafe fn copy_bytes(&self, dst: Pointer, src: Pointer, len_bytes: usize) {
        if self.can_run_directly(len_bytes) {
            self.run_directly(|| {
                // SAFETY: the caller vouches for the ranges, and all earlier work has ended.
                unsafe { dst.0.copy_from(src.0, len_bytes) };
                Ok(())
            });
        } else {
            self.push(|_| Command::Copy { dst, src, len_bytes });
        }
    }
}

/// Kernels run with no lock held, so only a fault of our own could poison one.
fn unpoisoned<T>(locked: Result<T, PoisonError<T>>) -> T {
    locked.unwrap_or_else(PoisonError::into_inner)
}

impl State {
    /// `start` is given for a timed command.
    #[inline]
    fn note_end(&mut self, submission: u64, start: Option<u64>, outcome: Result<()>) {
        self.times.extend(start.map(|start| (submission, start..now())));
        self.failures.extend(outcome.err().map(|error| (submission, error)));
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        unpoisoned(self.state.lock())
    }

    fn runs_on_this_thread(&self) -> bool {
        std::ptr::eq(RUNNING.get(), self)
    }

    fn work(&self) {
        RUNNING.set(self);
        Callback::mark_thread_awaited();
        let (mut batch, mut pointers) = (Batch::default(), Vec::new());
        loop {
            let mut state = self.lock();
            while state.pending.commands.is_empty() && !state.closed {
                state.is_idle = true;
                state = unpoisoned(self.submitted.wait(state));
            }
            if state.pending.commands.is_empty() {
                return;
            }
            std::mem::swap(&mut state.pending, &mut batch);
            drop(state);
            for (command, is_timed) in batch.commands.drain(..) {
                let start = is_timed.then(now);
                // SAFETY: every command came through an unsafe method of `Queue`.
                let outcome = unsafe { command.run(&batch.values, &mut pointers) };
                let mut state = self.lock();
                state.completed += 1;
                let submission = state.unfinished.pop_front().expect("each command has one");
                state.note_end(submission, start, outcome);
                let completed = state.completed;
                let is_awaited = state.awaited.take_if(|awaited| *awaited <= completed).is_some();
                drop(state);
                if is_awaited {
                    self.completed.notify_all();
                }
            }
            batch.values.clear();
        }
    }

    fn wait_until(&self, commands: u64) {
        assert_may_wait();
        let mut state = self.lock();
        while state.completed < commands {
            state.awaited = Some(state.awaited.map_or(commands, |awaited| awaited.min(commands)));
            state = unpoisoned(self.completed.wait(state));
        }
    }
}

impl Queue for CpuQueue {
    unsafe fn write(&self, dst: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy_bytes(dst.into(), Pointer(src.cast_mut()), len_bytes) };
        self.mark()
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy_bytes(Pointer(dst), src.into(), len_bytes) };
        self.mark()
    }

    unsafe fn fill(&self, dst: Place, pattern: &[u8], len_bytes: u64) -> Result<()> {
        let (dst, len_bytes) = (Pointer::from(dst), len_bytes as usize);
        if self.can_run_directly(len_bytes) {
            self.run_directly(|| {
                // SAFETY: the caller vouches for the range, and all earlier work has ended.
                unsafe { fill(dst.get(), len_bytes, pattern) };
                Ok(())
            });
        } else {
            self.push(|values| {
                let pattern_cell = values.store(pattern);
                Command::Fill { dst, pattern_cell, pattern_bytes: pattern.len(), len_bytes }
            });
        }
        Ok(())
    }

    unsafe fn copy(&self, dst: Place, src: Place, len_bytes: u64) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy_bytes(dst.into(), src.into(), len_bytes as usize) };
        Ok(())
    }

    unsafe fn copy_2d(&self, dst: Side, src: Side, rows: &Rows) -> Result<Arc<dyn Fence>> {
        let (dst, src) = (Pointer::from(dst), Pointer::from(src));
        let [width, height, dst_pitch_bytes, src_pitch_bytes] =
            [rows.width_bytes, rows.height, rows.dst_pitch_bytes, rows.src_pitch_bytes]
                .map(|it| it as usize);
        // A short row costs a cache line.
        self.run(height.saturating_mul(width.max(64)), move || {
            // SAFETY: the caller vouches for both extents, which do not overlap.
            (0..height).for_each(|row| unsafe {
                dst.get()
                    .add(row * dst_pitch_bytes)
                    .copy_from_nonoverlapping(src.get().add(row * src_pitch_bytes), width);
            });
            Ok(())
        });
        self.mark()
    }

    unsafe fn copy_from_peer(
        &self,
        dst: Place,
        _: &dyn Backend,
        src: Place,
        len_bytes: u64,
    ) -> Result<()> {
        // SAFETY: the caller vouches for both ranges, and a peer's buffers are host memory too.
        unsafe { self.copy(dst, src, len_bytes) }
    }

    unsafe fn launch(
        &self,
        kernel: &dyn Function,
        grid: &Grid,
        args: &[BoundArg<'_>],
    ) -> Result<()> {
        let kernel: &CpuFunction =
            (kernel as &dyn Any).downcast_ref().expect("a kernel of this backend");
        let run = kernel.run.clone();
        self.push(|values| Command::Launch { run, grid: *grid, args: values.store_args(args) });
        Ok(())
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        let commands = self.shared.lock().submitted;
        Ok(Arc::new(CpuFence { shared: self.shared.clone(), commands }))
    }

    fn call(&self, callback: &Callback) -> Result<()> {
        let callback = callback.clone();
        self.push(|_| Command::Run(Box::new(move || callback.run())));
        Ok(())
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        if !fence.is_done()? {
            self.push(|_| Command::Wait(fence.clone()));
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let commands = self.shared.lock().submitted;
        self.shared.wait_until(commands);
        Ok(())
    }

    fn wait_for_foreign(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.wait_for(fence)
    }

    #[inline]
    fn begin_submission(&self, number: u64) {
        self.submission.store(number, Relaxed);
    }

    fn time_submission(&self) -> bool {
        self.timed.store(self.submission.load(Relaxed), Relaxed);
        true
    }

    fn take_times(&self, report: &mut dyn FnMut(u64, Range<u64>)) {
        self.shared
            .lock()
            .times
            .drain(..)
            .for_each(|(submission, times)| report(submission, times));
    }

    fn fence_after(&self, number: u64) -> Result<Option<Arc<dyn Fence>>> {
        let state = self.shared.lock();
        let commands =
            state.completed + state.unfinished.partition_point(|&it| it <= number) as u64;
        Ok(Some(Arc::new(CpuFence { shared: self.shared.clone(), commands })))
    }

    fn take_failures(&self, report: &mut dyn FnMut(Option<u64>, Error)) -> Result<()> {
        let failures = std::mem::take(&mut self.shared.lock().failures);
        failures.into_iter().for_each(|(submission, error)| report(Some(submission), error));
        Ok(())
    }

    fn runs_on_this_thread(&self) -> bool {
        self.shared.runs_on_this_thread()
    }
}

impl Fence for CpuFence {
    fn is_done(&self) -> Result<bool> {
        Ok(self.shared.lock().completed >= self.commands)
    }

    fn wait(&self) -> Result<()> {
        self.shared.wait_until(self.commands);
        Ok(())
    }
}

impl Drop for CpuQueue {
    fn drop(&mut self) {
        self.shared.lock().closed = true;
        self.shared.submitted.notify_one();
    }
}
