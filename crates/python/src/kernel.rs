//! Compiled kernels.

use pyo3::prelude::*;

use crate::detached::Detached;

/// A kernel from `Device.compile`, for `Stream.launch`.
#[pyclass(module = "vaddr", frozen)]
pub struct Kernel(pub Detached<vaddr::Kernel>);

#[pymethods]
impl Kernel {
    /// The kernel's name in its source.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The declaration of each parameter, or None if the driver does not tell.
    #[getter]
    fn parameters(&self) -> Option<Vec<&str>> {
        self.0.params().map(|params| params.iter().map(|it| &*it.declaration).collect())
    }

    /// The most work-items in one of its groups, if known.
    #[getter]
    fn max_group_items(&self) -> Option<u64> {
        self.0.max_group_items()
    }

    fn __repr__(&self) -> String {
        format!("<vaddr.Kernel `{}` on {}>", self.0.name(), self.0.device())
    }
}
