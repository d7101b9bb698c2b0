//! The C ABI. `include/vaddr.h` is generated from this crate, and states the conventions.
//!
//! Every function has the same contract: each pointer is null, or valid for the use that the header states.
//! Handles and outputs arrive as `Option`s of references and boxes, which have a pointer's layout.

#![allow(non_camel_case_types, reason = "these are the C names")]
#![allow(clippy::missing_safety_doc, reason = "the header states the one contract")]

mod blas;
mod device;
#[cfg(any(target_os = "linux", target_os = "android"))]
mod dmabuf;
mod event;
mod group;
mod host_kernel;
mod info;
mod job;
mod kernel;
mod member;
mod memory;
mod pin;
mod pitched;
mod span;
mod status;
mod stream;
mod transfer;
mod transport;

/// An address. By default it is the real pointer on the CPU and CUDA, and on OpenCL the host cannot dereference it.
/// Arithmetic is in bytes, and 0 is null.
pub type vaddr_t = u64;
