//! BLAS on [`VPtr`](vaddr::VPtr)s, and copy-on-write tensors, with one call for every device.
//!
//! A [`Context`] is a stream with its kernels. Its methods are the BLAS routines, and every
//! [`Tensor`] queues its work on one.
//!
//! ```
//! use vaddr_tensor::{Context, Tensor};
//!
//! let context = Context::open("cpu")?;
//! let a = Tensor::from_slice(&context, &[2, 3], &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! let mut b = a.transpose(0, 1)?; // moves no data
//! b.mul_assign(10.0)?; // the first write copies, so `a` keeps its values
//! assert_eq!(a.matmul(&b)?.to_vec()?, [140.0, 320.0, 320.0, 770.0]);
//! assert_eq!(context.detaching_copies(), 1);
//! # Ok::<(), vaddr::Error>(())
//! ```

#[cfg(loom)]
extern crate loom_tests as vaddr;

mod blas;
mod context;
mod element;
mod engines;
mod gemm;
mod kernel_cache;
mod kernels;
mod layout;
mod matrix;
mod parts;
mod shortage;
mod strided;
mod tensor;

#[cfg(loom)]
#[path = "../../../loom-tests/tests/tensor/models.rs"]
mod models;

pub use context::Context;
pub use element::{Element, Real};
pub use engines::GemmEngine;
pub use layout::MAX_RANK;
pub use matrix::{Matrix, Vector};
/// The release of it that [`Tensor::from_ndarray`] and [`Tensor::to_ndarray`] use, and will keep using.
pub use ndarray;
pub use tensor::{Operand, Tensor, ViewMut, read_npy};

/// Runs the manual's examples.
#[cfg(all(doctest, not(loom)))]
#[doc = include_str!("../../../docs/tensors.md")]
#[doc = include_str!("../../../docs/blas-by-parts.md")]
struct Manual;
