//! The native module of the Python package. It converts arguments and results, and leaves every decision to the library.
//! `python/vaddr/_native.pyi` has its types, and the comments here are its docstrings.

#![allow(missing_debug_implementations, reason = "only Python sees these types")]

mod arguments;
mod arrays;
mod blas;
mod detached;
mod device;
mod errors;
mod event;
mod graph;
mod group;
mod kernel;
mod mpi;
mod pointer;
mod pyopencl;
mod stream;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        arguments::{Argument, local, overwrites, reads, within, writes},
        blas::Matrix,
        device::{Device, devices},
        event::{Event, Span},
        graph::Graph,
        group::Group,
        kernel::Kernel,
        pointer::Pointer,
        stream::Stream,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
