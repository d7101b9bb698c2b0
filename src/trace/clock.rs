//! The host's clock, which all the devices of a process share.

use std::sync::LazyLock;
use std::time::Instant;

/// Nanoseconds since the process first asked.
pub(crate) fn now() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}
