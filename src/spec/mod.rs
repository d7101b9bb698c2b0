//! Device specs, such as `opencl:0,budget=2GiB`.

mod environment;
mod options;
mod output;
mod syntax;
mod values;

pub(crate) use options::{CacheFolder, Options};
pub(crate) use output::Output;
pub use syntax::DeviceSpec;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) use values::parse_switch;
