//! A command queue, and the record of the commands queued on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::cl::{self, cl_event};
use super::context::Context;
use super::event::enqueue_marker;
use super::exit::Watch;
use super::history::History;
use super::raw::{ClEvent, ClMem, ClQueue, DriverResult};
use super::relay::Relay;
use crate::backend::Fence;
use crate::error::{Error, ErrorKind, Result};

/// The most that one fill or copy covers. NVIDIA's driver has hung on fills of 2 GiB and more.
pub(super) const PART_BYTES: u64 = 1 << 30;

pub(super) struct OpenClQueue {
    pub history: Mutex<History>,
    /// The current submission. Relaxed: one thread at a time submits.
    pub submission: AtomicU64,
    /// Started when the queue first waits for another driver, or for a callback.
    pub relay: Mutex<Option<Relay>>,
    /// The latest barrier, until it is seen to have ended.
    pub barrier: Mutex<Option<Arc<ClEvent>>>,
    /// Whether foreign code has the queue's handle. Relaxed: its work is ordered with ours only through the user's own
    /// synchronisation, which then orders this too.
    pub is_lent: AtomicBool,
    pub has_profiling: bool,
    /// A queue with profiling, for timed events alone. The first such event creates it.
    pub clock: Mutex<Option<ClQueue>>,
    pub constants: Mutex<ConstantCopies>,
    /// The buffer through which rectangles change their pitch, and its size.
    pub detour: Mutex<Option<(ClMem, u64)>>,
    _watch: Option<Watch>,
    pub handle: ClQueue,
    pub context: Arc<Context>,
}

/// A queue's buffers for `__constant` arguments, with their sizes, by argument index. The queue is
/// in order, so each launch can overwrite them.
#[derive(Default)]
pub(super) struct ConstantCopies(pub Vec<Option<(ClMem, u64)>>);

/// No event or one, which a command is to wait for.
#[derive(Default)]
pub(super) struct WaitList(Option<Arc<ClEvent>>);

impl WaitList {
    pub fn len(&self) -> u32 {
        self.0.is_some().into()
    }

    pub fn as_ptr(&self) -> *const cl_event {
        self.0.as_ref().map_or(std::ptr::null(), |event| &event.0)
    }
}

impl OpenClQueue {
    pub fn new(context: Arc<Context>, handle: ClQueue, is_lent: bool) -> Self {
        let _watch = context.facts.properties.is_cpu.then(|| Watch::new(&handle));
        Self {
            history: Mutex::default(),
            submission: AtomicU64::new(0),
            relay: Mutex::default(),
            barrier: Mutex::default(),
            is_lent: is_lent.into(),
            has_profiling: false,
            clock: Mutex::default(),
            constants: Mutex::default(),
            detour: Mutex::default(),
            _watch,
            handle,
            context,
        }
    }

    #[inline]
    pub fn track(&self, call: &'static str, queued: Result<cl_event, i32>) -> Result<()> {
        let event = ClEvent(queued.called(call)?);
        self.history.lock().keep(event, call, self.submission.load(Relaxed));
        Ok(())
    }

    /// Queues a fill or a copy in parts. `enqueue` gets the distance of each part from the start, and its length.
    pub fn track_parts(
        &self,
        call: &'static str,
        len_bytes: u64,
        enqueue: impl Fn(usize, usize) -> Result<cl_event, i32>,
    ) -> Result<()> {
        let part =
            |start: u64| enqueue(start as usize, (len_bytes - start).min(PART_BYTES) as usize);
        self.track(call, part(0))?;
        for start in (PART_BYTES..len_bytes).step_by(PART_BYTES as usize) {
            // The command has begun, so from here on it fails as queued work does.
            if let Err(error) = self.track(call, part(start)) {
                let error =
                    Error::new(ErrorKind::Execution, format!("a command broke off: {error}"));
                self.history.lock().failures.push((self.submission.load(Relaxed), error));
                break;
            }
        }
        Ok(())
    }

    /// The wait list for a transfer from or to the host.
    ///
    /// Intel's driver, from Xe2 on, passes a transfer that has no wait list through a buffer of its own at once, even
    /// if the queue is blocked by a user event. A read then returns unfilled bytes. So the list holds every event that
    /// may block the queue.
    pub fn wait_list(&self) -> Result<WaitList> {
        if self.is_lent.load(Relaxed) {
            // SAFETY: the queue is live.
            return Ok(WaitList(Some(Arc::new(unsafe { enqueue_marker(self.handle.0) }?))));
        }
        let mut barrier = self.barrier.lock();
        if barrier.as_ref().map_or(Ok(false), |event| event.is_done())? {
            *barrier = None;
        }
        Ok(WaitList(barrier.clone()))
    }

    pub fn track_transfer(
        &self,
        call: &'static str,
        queued: Result<cl_event, i32>,
    ) -> Result<Arc<dyn Fence>> {
        self.track(call, queued)?;
        let event = self.history.lock().share_newest();
        if cl::flush(self.handle.0).is_err() {
            // The transfer is queued, so this call cannot fail now. Waiting starts it too.
            let _ = event.wait();
        }
        Ok(event)
    }
}
