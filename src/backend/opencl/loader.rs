//! Loads the OpenCL library, which is an ICD loader or, on phones and some boards, the driver itself.

use std::sync::OnceLock;

use super::cl;
use crate::backend::shared_library;
use crate::error::{Error, Result};

const NAMES: &[&str] = if cfg!(windows) {
    &["OpenCL.dll"]
} else if cfg!(target_os = "macos") {
    &["/System/Library/Frameworks/OpenCL.framework/OpenCL"]
} else {
    // Android has only the second.
    &["libOpenCL.so.1", "libOpenCL.so"]
};

/// Must succeed before any other call of OpenCL. A failure has the reason for each name.
pub(super) fn load() -> Result<()> {
    static LOADED: OnceLock<Result<()>> = OnceLock::new();
    LOADED.get_or_init(search).clone()
}

fn search() -> Result<()> {
    let chosen = std::env::var("OPENCL_DYLIB_PATH").unwrap_or_default();
    let mut message =
        "the OpenCL library (libOpenCL) is not installed, or does not load".to_owned();
    for name in chosen.split(';').filter(|name| !name.is_empty()).chain(NAMES.iter().copied()) {
        match shared_library::open(name) {
            Ok(library) => {
                cl::bind(library);
                return Ok(());
            }
            Err(why) => message += &format!("; {why}"),
        }
    }
    Err(Error::no_device(message))
}
