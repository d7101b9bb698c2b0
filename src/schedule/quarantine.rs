//! Freed space that another stream's work still uses. An allocation that got it would wait for that work, so
//! it is kept out of the pool until the work has ended, or until memory is short.

use std::collections::VecDeque;

use super::uses::Stamp;
use crate::pool::ChunkId;

#[derive(Default)]
pub(super) struct Quarantine {
    /// Each chunk with its size, and the work that it waits for.
    chunks: VecDeque<(ChunkId, u64, Stamp)>,
    bytes: u64,
}

impl Quarantine {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn add(&mut self, chunk: ChunkId, len_bytes: u64, until: Stamp) {
        self.chunks.push_back((chunk, len_bytes, until));
        self.bytes += len_bytes;
    }

    /// Offers up to `most` chunks to `release`, taking them in turn, and keeps those that it declines.
    pub fn offer(&mut self, most: usize, mut release: impl FnMut(ChunkId, Stamp) -> bool) {
        for _ in 0..most.min(self.chunks.len()) {
            let (chunk, len_bytes, until) = self.chunks[0];
            if release(chunk, until) {
                self.chunks.pop_front();
                self.bytes -= len_bytes;
            } else {
                self.chunks.rotate_left(1);
            }
        }
    }
}
