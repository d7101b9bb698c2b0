//! Device specs, such as `opencl:0,budget=2GiB`.

mod builder;
mod environment;
mod options;
mod output;
mod spool;
mod syntax;
mod values;

pub(crate) use options::{CacheFolder, Options};
pub(crate) use output::Output;
pub(crate) use spool::{Spool, thread_number};
pub use syntax::DeviceSpec;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) use values::parse_switch;
