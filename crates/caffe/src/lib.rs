//! A Caffe-style runtime. Each layer is written once, with pointer arithmetic, and runs on every device.
//!
//! A [`Net`] runs one net on one device, and a [`Solver`] trains it on several. Both read Caffe's own
//! files, and write Caffe's log lines to the [`log`] crate.
//!
//! ```no_run
//! use vaddr::Device;
//! use vaddr_caffe::{Action, Solver, TrainOptions};
//!
//! let devices = [Device::open("opencl:0")?, Device::open("cpu")?];
//! let solver = Solver::open("examples/lenet/solver.prototxt")?;
//! let trained = solver.train(&devices, TrainOptions::default(), |_| Action::Continue)?;
//! trained.net.save_weights("lenet.caffemodel")?;
//! # Ok::<(), vaddr::Error>(())
//! ```

mod data;
mod files;
mod kernels;
mod layers;
mod net;
mod pass;
mod report;
mod shape;
mod solver;
mod staging;

use std::fmt::Display;

use vaddr::{Error, ErrorKind};

pub use data::{ConvertOptions, convert_idx, convert_images};
pub use files::write_arrays;
// Only the `vaddr` command needs these.
#[doc(hidden)]
pub use files::{FileUses, Outputs, abandon_outputs, array_paths};
pub use net::{LayerTime, Model, Net, NetOptions, Phase};
pub use report::{Output, Tested};
pub use solver::{
    Action, ExchangeTime, Join, Progress, Solver, TrainOptions, Trained, time_exchange,
};

/// The `log` target of the warnings that put a whole run in doubt. A program with a long log should repeat them at its end.
pub const DOUBTS: &str = "vaddr_caffe::doubts";

fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, cause.to_string())
}

fn not_implemented(what: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{what} is not implemented"))
}

/// An empty vector with room for `len`. A file chooses that, so a shortage is an error.
fn host_vec(len: usize) -> vaddr::Result<Vec<f32>> {
    let mut values = Vec::new();
    let shortage =
        |_| Error::new(ErrorKind::OutOfMemory, format!("the host has no room for {len} numbers"));
    values.try_reserve_exact(len).map_err(shortage).map(|()| values)
}

/// Returns `InvalidInput` with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::invalid(format_args!($($message)+)));
        }
    };
}
use require;

/// Mixes two numbers into a seed. Every random stream is named so, which leaves no state to save.
fn seed_from(seed: u64, name: u64) -> u64 {
    let mixed = fastrand::Rng::with_seed(seed).u64(..);
    fastrand::Rng::with_seed(mixed ^ name).u64(..)
}
