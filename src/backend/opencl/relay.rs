//! Lets an OpenCL queue wait for another driver's fence: the queue waits for a user event, which a thread
//! completes once the fence is done.

use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};

use opencl3::event::{CL_COMPLETE, set_user_event_status};

use super::raw::ClEvent;
use crate::backend::Fence;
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

/// One queue's thread. The queue is in order, so the thread can take the fences in order too.
pub(super) struct Relay {
    sender: Option<mpsc::Sender<(Arc<dyn Fence>, Signal)>>,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn start() -> Result<Self> {
        let (sender, receiver) = mpsc::channel::<(Arc<dyn Fence>, Signal)>();
        // A wait that fails has still waited, and the fence's own stream reports the failure.
        let relay = move || receiver.into_iter().for_each(|(fence, _signal)| drop(fence.wait()));
        let thread = Builder::new().name("vaddr-relay".into()).spawn(relay).map_err(|error| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("cannot start a thread to wait for another device: {error}"),
            )
        })?;
        Ok(Self { sender: Some(sender), thread: Some(thread) })
    }

    pub fn forward(&self, fence: Arc<dyn Fence>, signal: Signal) {
        let sender = self.sender.as_ref().expect("only `drop` takes it");
        sender.send((fence, signal)).expect("the thread runs until the sender is dropped");
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // The queue's work has ended, so the thread waits for nothing but the sender.
        self.sender = None;
        drop(self.thread.take().map(JoinHandle::join));
    }
}
