//! A function of the user's that a queue calls on the host.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, ErrorKind, Result};

thread_local! {
    static IS_RUNNING: Cell<bool> = const { Cell::new(false) };
    static RUNS_A_QUEUE: Cell<bool> = const { Cell::new(false) };
}

type Function = Box<dyn FnOnce() -> Result<()> + Send>;

/// The function of [`Stream::call`](crate::Stream::call). Clones share it.
#[derive(Clone)]
pub struct Callback(Arc<Mutex<Option<Function>>>);

impl Callback {
    pub(crate) fn new(function: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(function)))))
    }

    /// Runs the function, unless it has run before. A panic becomes an error.
    pub fn run(&self) -> Result<()> {
        let Some(function) = self.0.lock().take() else { return Ok(()) };
        let was_running = IS_RUNNING.replace(true);
        let outcome = catching("a callback", function);
        IS_RUNNING.set(was_running);
        outcome
    }

    /// Whether the calling thread is in a callback.
    pub(crate) fn is_running() -> bool {
        IS_RUNNING.get()
    }

    /// Whether some queue, of any device, may be waiting for the calling thread.
    pub(crate) fn is_thread_awaited() -> bool {
        Self::is_running() || RUNS_A_QUEUE.get()
    }

    /// Marks the calling thread as one that runs a queue.
    pub(super) fn mark_thread_awaited() {
        RUNS_A_QUEUE.set(true);
    }
}

impl std::fmt::Debug for Callback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Callback").finish_non_exhaustive()
    }
}

/// Runs the user's `code`, and turns a panic into an error that calls it `what`.
pub(crate) fn catching(what: &str, code: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|panic: Box<dyn Any + Send>| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let error = Error::new(ErrorKind::Execution, format!("{what} panicked: {text}"));
        // The payload's own destructor may panic, which must not end the queue's thread.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(panic))).map_err(std::mem::forget);
        Err(error)
    })
}
