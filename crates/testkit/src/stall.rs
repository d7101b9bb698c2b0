//! Holds a stream still.

use std::sync::mpsc;

use parking_lot::Mutex;
use vaddr::{Grid, Result, Stream};

/// While this lives, a stream of the CPU or of a [`Sim`](crate::Sim) starts no later work.
///
/// Declare it after the stream, so that a failing test drops it first and does not hang.
#[derive(Debug)]
#[must_use = "dropping it lets the stream go on"]
pub struct Stall {
    _release_on_drop: mpsc::Sender<()>,
}

impl Stall {
    /// Queues a kernel that blocks until this is dropped.
    ///
    /// # Errors
    ///
    /// `Unsupported` if the device does not run host functions.
    pub fn new(stream: &Stream) -> Result<Self> {
        let (sender, receiver) = mpsc::channel::<()>();
        let receiver = Mutex::new(receiver);
        let gate = stream.device().host_kernel("stall", move |_: &Grid| {
            let _ = receiver.lock().recv();
        })?;
        // SAFETY: the kernel touches no memory.
        unsafe { stream.launch(&gate, 1, ()) }?;
        Ok(Self { _release_on_drop: sender })
    }
}
