//! The kernel's error numbers as errors.

use rustix::io::Errno;

use crate::error::{Error, ErrorKind};

/// Running out of descriptors is a shortage too: releasing or packing blocks cures it.
pub(super) fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| {
        let kind = match errno {
            Errno::NOMEM | Errno::NOSPC | Errno::MFILE | Errno::NFILE => ErrorKind::OutOfMemory,
            Errno::BADF => ErrorKind::InvalidInput,
            _ => ErrorKind::Driver,
        };
        let meaning = errno.to_string();
        let meaning = meaning.split(" (os error").next().unwrap_or_default();
        Error::driver(kind, call, errno.raw_os_error(), meaning)
    }
}
