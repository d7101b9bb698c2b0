//! Lets an OpenCL queue wait for another driver's fence, or for a callback: the queue waits for a user event, which a
//! thread completes once the fence is done and the callback has run.

use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};

use parking_lot::Mutex;

use super::cl::{CL_COMPLETE, set_user_event_status};
use super::raw::ClEvent;
use crate::backend::{Callback, Fence};
use crate::error::{Error, ErrorKind, Result};

/// A user event that is completed on drop, so that no queue waits for it for ever.
pub(super) struct Signal(pub ClEvent);

impl Drop for Signal {
    fn drop(&mut self) {
        // The driver fails only without memory, which this may find at the next try.
        let _ = set_user_event_status(self.0.0, CL_COMPLETE)
            .or_else(|_| set_user_event_status(self.0.0, CL_COMPLETE));
    }
}

pub(super) struct Handoff {
    pub fence: Arc<dyn Fence>,
    /// The callback, with its submission's number.
    pub callback: Option<(u64, Callback)>,
    pub signal: Signal,
}

/// One queue's thread. The queue is in order, so the thread can take the fences in order too.
pub(super) struct Relay {
    sender: Option<mpsc::Sender<Handoff>>,
    /// Of callbacks. Each is here before its signal completes.
    pub failures: Arc<Mutex<Vec<(u64, Error)>>>,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn start() -> Result<Self> {
        let ((sender, receiver), failures) = (mpsc::channel(), Arc::new(Mutex::new(Vec::new())));
        let found = failures.clone();
        let relay = move || {
            for Handoff { fence, callback, signal } in receiver {
                // A wait that fails has still waited, and the fence's own stream reports the failure.
                let _ = fence.wait();
                let failure = callback
                    .and_then(|(submission, callback)| Some((submission, callback.run().err()?)));
                found.lock().extend(failure);
                drop(signal);
            }
        };
        let thread = Builder::new().name("vaddr-relay".into()).spawn(relay).map_err(|error| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("cannot start a thread for the stream to wait for: {error}"),
            )
        })?;
        Ok(Self { sender: Some(sender), failures, thread: Some(thread) })
    }

    pub fn forward(&self, handoff: Handoff) {
        let sender = self.sender.as_ref().expect("only `drop` takes it");
        sender.send(handoff).expect("the thread runs until the sender is dropped");
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // The queue's work has ended, so the thread waits for nothing but the sender.
        self.sender = None;
        drop(self.thread.take().map(JoinHandle::join));
    }
}
