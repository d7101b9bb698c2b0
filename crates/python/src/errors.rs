//! Turns the library's errors into the exceptions of `python/vaddr/errors.py`.

use pyo3::prelude::*;
use vaddr::Error;

/// An exception's class has the name of its kind.
pub fn exception(error: Error) -> PyErr {
    Python::attach(|py| {
        let errors = py.import("vaddr.errors")?;
        let class = errors.getattr(format!("{:?}Error", error.kind()));
        class
            .or_else(|_| errors.getattr("Error"))?
            .call1((error.to_string(),))
            .map(PyErr::from_value)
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
