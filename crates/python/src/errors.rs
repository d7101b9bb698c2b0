//! Turns the library's errors into the exceptions of `python/vaddr/errors.py`.

use pyo3::prelude::*;
use vaddr::Error;

/// An exception's class has the name of its kind.
pub fn exception(error: Error) -> PyErr {
    Python::attach(|py| {
        let errors = py.import("vaddr.errors")?;
        let class = errors.getattr(format!("{:?}Error", error.kind()));
        let raised = class.or_else(|_| errors.getattr("Error"))?.call1((error.to_string(),))?;
        if let Some(it) = error.shortage() {
            let numbers =
                (it.short_bytes, it.limit_bytes, it.live_bytes, it.pinned_bytes, it.reserved_bytes);
            raised.setattr("_shortage", errors.getattr("Shortage")?.call1(numbers)?)?;
        }
        Ok(PyErr::from_value(raised))
    })
    .unwrap_or_else(|failure| failure)
}

pub fn invalid(message: impl Into<String>) -> PyErr {
    exception(Error::invalid(message))
}

/// Runs a call of the library without the interpreter's lock, since any call may have to wait for memory.
pub fn released<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> vaddr::Result<T> + Send,
) -> PyResult<T> {
    py.detach(call).map_err(exception)
}
