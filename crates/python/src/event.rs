//! Points and spans in a stream.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::detached::Detached;
use crate::errors::{exception, released};
use crate::waiting::await_event;

/// A point in a stream, from `Stream.record`. Memory is ordered without events.
#[pyclass(module = "vaddr", frozen)]
pub struct Event(pub Detached<vaddr::Event>);

#[pymethods]
impl Event {
    /// Whether the work before the event has ended. It never waits.
    fn is_done(&self) -> PyResult<bool> {
        self.0.is_done().map_err(exception)
    }

    /// Waits for the work before the event. Its stream's next sync or read reports a failure.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        await_event(py, &self.0)?;
        released(py, || self.0.wait())
    }

    /// Waits for both events, and returns the seconds from `start` to this one. Both must be timed.
    fn elapsed_since(&self, py: Python<'_>, start: &Self) -> PyResult<f64> {
        await_event(py, &start.0).and_then(|()| await_event(py, &self.0))?;
        Ok(released(py, || self.0.elapsed_since(&start.0))?.as_secs_f64())
    }
}

/// A named part of a stream's work, which a `with` statement shows in the device's trace.
#[pyclass(module = "vaddr", frozen)]
pub struct Span {
    pub stream: Detached<vaddr::Stream>,
    pub name: String,
    pub open: Mutex<Vec<vaddr::Span>>,
}

#[pymethods]
impl Span {
    fn __enter__(&self, py: Python<'_>) {
        py.detach(|| self.open.lock().push(self.stream.span(&self.name)));
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        py.detach(|| drop(self.open.lock().pop()));
    }
}
