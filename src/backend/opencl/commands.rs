//! A command queue, and the record of what has been queued on it.

use std::collections::VecDeque;
use std::sync::Arc;

use opencl3::command_queue as cl;
use opencl3::event::CL_COMPLETE;
use opencl3::types::cl_event;
use parking_lot::Mutex;

use super::context::Context;
use super::event::failure_of;
use super::exit::Watch;
use super::raw::{ClEvent, ClMem, ClQueue, DriverResult};
use crate::backend::Fence;
use crate::error::{Error, ErrorKind, Result};

/// Commands that can be in flight before their list has to grow.
const FIRST_DEPTH: usize = 2048;

/// The most that one fill or copy covers. NVIDIA's driver has hung on fills of 2 GiB and more.
const PIECE_BYTES: u64 = 1 << 30;

pub(super) struct OpenClQueue {
    pub history: Mutex<History>,
    pub constants: Mutex<ConstantCopies>,
    _watch: Option<Watch>,
    pub handle: ClQueue,
    pub context: Arc<Context>,
}

/// `clFinish` need not report a failed command, so each one's event is kept until it has ended.
pub(super) struct History {
    unfinished: VecDeque<(Kept, &'static str)>,
    pub failure: Option<Error>,
}

enum Kept {
    Own(ClEvent),
    Shared(Arc<ClEvent>),
}

impl History {
    pub fn forget_finished(&mut self) -> Result<()> {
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

/// A queue's buffers for `__constant` arguments, with their sizes, by argument index. The queue is
/// in order, so each launch can overwrite them.
#[derive(Default)]
pub(super) struct ConstantCopies(pub Vec<Option<(ClMem, u64)>>);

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
    pub fn track_pieces(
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

    pub fn track_transfer(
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
