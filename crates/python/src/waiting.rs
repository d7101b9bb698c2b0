//! Waits that Ctrl-C can end. A driver's own wait ignores signals, so a long one is left to another thread.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors::{exception, released};

/// Work that ends within this time is polled, which is quicker than starting a thread.
const POLLED: Duration = Duration::from_micros(100);

const BETWEEN_SIGNAL_CHECKS: Duration = Duration::from_millis(50);

/// Runs `wait` on a thread of its own, which an interrupt leaves behind.
pub fn interruptible(
    py: Python<'_>,
    wait: impl FnOnce() -> vaddr::Result<()> + Send + 'static,
) -> PyResult<()> {
    let (sender, mut receiver) = channel();
    std::thread::Builder::new().name("vaddr-wait".into()).spawn(move || sender.send(wait()))?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(BETWEEN_SIGNAL_CHECKS)) {
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            outcome => return outcome.expect("the waiting thread panicked").map_err(exception),
        }
    }
}

pub fn await_event(py: Python<'_>, event: &vaddr::Event) -> PyResult<()> {
    let is_done = released(py, || {
        let start = Instant::now();
        while !event.is_done()? {
            if start.elapsed() > POLLED {
                return Ok(false);
            }
            std::thread::yield_now();
        }
        Ok(true)
    })?;
    let event = event.clone();
    if is_done { Ok(()) } else { interruptible(py, move || event.wait()) }
}

/// Runs a call that would wait for the stream's earlier work, once that has ended.
pub fn after_earlier_work<T: Send>(
    py: Python<'_>,
    stream: &vaddr::Stream,
    call: impl FnOnce() -> vaddr::Result<T> + Send,
) -> PyResult<T> {
    if let Some(end) = released(py, || stream.may_be_busy().then(|| stream.record()).transpose())? {
        await_event(py, &end)?;
    }
    released(py, call)
}
