//! Opens the shared libraries of drivers and compilers.

use std::error::Error;
use std::ffi::OsStr;

use libloading::Library;

/// Opens a vendor's library by name or path. A failure gives the system's own words, which tell a
/// missing file from a missing dependency.
pub(crate) fn open(name: impl AsRef<OsStr>) -> Result<Library, String> {
    // SAFETY: the user installed or named this library to be loaded, and that runs only its own
    // initialisers.
    unsafe { Library::new(name.as_ref()) }
        .map_err(|error| error.source().unwrap_or(&error).to_string())
}
