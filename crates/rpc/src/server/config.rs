//! The limits and permissions of a server.

use std::time::Duration;

use crate::wire::MAX_GREETING_BYTES;

/// The limits and permissions of a [`Server`](crate::Server). Change the fields of the default.
///
/// The fixed limits are 256 arguments, rank 64, and for each client 262,144 allocations, as many handles,
/// 1,024 files, 256 kernels and 16 streams.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The key that clients must give. It travels as plain text. Empty by default.
    pub key: String,
    pub(super) allow_kernels: bool,
    /// The most clients at once; 64.
    pub max_connections: usize,
    /// The most that one client allocates; 2 GiB.
    pub client_memory_bytes: u64,
    /// The largest packet; 16 MiB. A copy's data is streamed, and bounded only by its allocation. A client's
    /// uploads and source text may take four times this.
    pub max_packet_bytes: u64,
    /// How long a client may take over its handshake, or over a packet or each 64 KiB of it; 30 seconds.
    pub stall_timeout: Duration,
    /// How long a client may be silent between packets; no limit.
    pub idle_timeout: Option<Duration>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            key: String::new(),
            allow_kernels: false,
            max_connections: 64,
            client_memory_bytes: 2 << 30,
            max_packet_bytes: 16 << 20,
            stall_timeout: Duration::from_secs(30),
            idle_timeout: None,
        }
    }
}

impl Config {
    /// Lets clients compile and launch OpenCL C, which by default they cannot.
    ///
    /// # Safety
    ///
    /// Everyone who can connect keeps the promises of [`vaddr::Stream::launch`]. A kernel can reach all of its
    /// device's memory, and on a CPU driver the whole process.
    pub unsafe fn allow_kernels(&mut self) {
        self.allow_kernels = true;
    }

    pub(super) fn problem(&self) -> Option<&'static str> {
        if self.key.contains(char::is_whitespace) || self.key.len() > MAX_GREETING_BYTES / 2 {
            Some("a key has no spaces, and at most 512 bytes")
        } else if self.max_packet_bytes < 1024 {
            Some("the largest packet must be at least 1024 bytes")
        } else if self.max_connections == 0 {
            Some("at least one connection must be allowed")
        } else if self.stall_timeout.is_zero() || self.idle_timeout == Some(Duration::ZERO) {
            Some("a time-out cannot be zero")
        } else {
            None
        }
    }
}
