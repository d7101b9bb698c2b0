//! Estimates one direction of the link from the moves that have been timed.

use super::round::Link;

/// How much of its weight a move keeps with each later one.
const MEMORY: f64 = 1.0 - 1.0 / 256.0;

#[derive(Default)]
pub(super) struct Rate {
    total_bytes: f64,
    total_nanos: f64,
    /// The smallest move, with its least time.
    smallest: Option<(u64, u64)>,
}

impl Rate {
    pub fn note(&mut self, len_bytes: u64, nanos: u64) {
        self.total_bytes = self.total_bytes * MEMORY + len_bytes as f64;
        self.total_nanos = self.total_nanos * MEMORY + nanos as f64;
        self.smallest = Some(self.smallest.unwrap_or((len_bytes, nanos)).min((len_bytes, nanos)));
    }

    /// The latency is the time that the rate leaves unexplained in the smallest move.
    pub fn link(&self) -> Option<Link> {
        let ((len_bytes, nanos), nanos_per_byte) =
            (self.smallest?, self.total_nanos / self.total_bytes);
        let latency_nanos = (nanos as f64 - len_bytes as f64 * nanos_per_byte).max(0.0);
        Some(Link { latency_nanos, nanos_per_byte })
    }
}
