//! The engines that can multiply matrices, and the libraries among them. `gemm/` has the project's own kernels.

mod choice;
mod clblast;
#[cfg(feature = "cuda")]
mod cublas;
mod product;
mod temporary;

pub use choice::GemmEngine;
pub(crate) use choice::{Gemm, Outcome};
pub(crate) use product::{Product, Shape, is_f32};
