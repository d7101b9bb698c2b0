//! Freed space: which blocks are empty, which have free pages, and how much of that the pool may keep.
//!
//! The pool keeps idle memory until it would grow past its allowance, which is the most that it has ever
//! reserved, or a little more than the most that was ever live.

use std::collections::VecDeque;

use super::limits::BlockSize;
use crate::error::Result;
use crate::headroom::Headroom;
use crate::space::BufferId;

/// The allowance is the peak of live bytes, and this part of it more.
const SLACK: u64 = 24;

/// A program that has allocated this many times its peak, while the peak stayed, is in a steady state. If the pool
/// then releases memory at the same place in the program as before, it would do so in every round. So it settles:
/// it splits any empty block, and doubles its slack, up to a third.
const STEADY_TURNOVER: u64 = 16;
const MOST_DOUBLINGS: u32 = 3;

/// A size that has just needed a block gets one for this many, within this part of the peak. That saves driver calls,
/// and the waste fits in the slack.
const SEVERAL: u64 = 3;
const SEVERAL_PART: u64 = 32;

const FIBONACCI: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Default)]
pub(super) struct Idle {
    /// Shared blocks that have been empty since they were last looked at, the longest first.
    pub emptied: VecDeque<BufferId>,
    /// Blocks that may have free pages to release.
    pub dirty: VecDeque<BufferId>,
    /// Empty blocks that are not shared, and so of no further use.
    pub spent: Vec<BufferId>,
    /// The peak of the live bytes, and the bytes allocated since that peak.
    peak_bytes: u64,
    taken_bytes: u64,
    doublings: u32,
    /// The last requests that needed a block.
    grown_for: [u64; 2],
    /// A hash of the last four sizes, which stands for a place in the program, and the places of recent releases.
    place: u64,
    shed_at: Box<[[u32; 32]; 32]>,
}

impl Idle {
    pub fn reserve(&mut self, headroom: &Headroom, blocks: usize) -> Result<()> {
        headroom.reserve_queue(&mut self.emptied, blocks)?;
        headroom.reserve_queue(&mut self.dirty, blocks)?;
        let more = blocks - self.spent.len();
        headroom.reserve(&mut self.spent, more)
    }

    /// The bytes that may be reserved. `wanted_bytes` is not remembered, since its request may yet be refused.
    pub fn allowance(&mut self, peak_bytes: u64, wanted_bytes: u64, block_bytes: u64) -> u64 {
        if peak_bytes > self.peak_bytes {
            (self.peak_bytes, self.taken_bytes, self.doublings) = (peak_bytes, 0, 0);
        }
        let demand_bytes = peak_bytes.max(wanted_bytes);
        let blocks_bytes = if self.is_settling() { 2 * block_bytes } else { 0 };
        demand_bytes + demand_bytes / (SLACK >> self.doublings) + blocks_bytes
    }

    /// The block to make for a request that has found no space.
    pub fn block_size(&mut self, padded_bytes: u64, peak_bytes: u64) -> BlockSize {
        let repeats = self.grown_for.contains(&padded_bytes);
        self.grown_for = [padded_bytes, self.grown_for[0]];
        let len_bytes = padded_bytes.saturating_mul(SEVERAL).min(peak_bytes / SEVERAL_PART);
        if repeats && len_bytes / 2 >= padded_bytes {
            BlockSize::Several(len_bytes)
        } else {
            BlockSize::Usual
        }
    }

    #[inline]
    pub fn is_settling(&self) -> bool {
        self.doublings > 0
    }

    #[inline]
    pub fn note_taken(&mut self, len_bytes: u64) {
        self.taken_bytes = self.taken_bytes.saturating_add(len_bytes);
        self.place = self.place << 16 | len_bytes.wrapping_mul(FIBONACCI) >> 48;
    }

    /// Notes that memory has been released to stay within the allowance.
    pub fn note_shed(&mut self) {
        let (hash, places) = (self.place.wrapping_mul(FIBONACCI), self.shed_at.as_flattened_mut());
        let (index, mark) = ((hash >> 54) as usize, (hash >> 22) as u32);
        let is_again = std::mem::replace(&mut places[index], mark) == mark;
        // A second release for one request is another place.
        self.place = hash;
        if is_again && self.taken_bytes / STEADY_TURNOVER > self.peak_bytes {
            (self.doublings, self.taken_bytes) = (MOST_DOUBLINGS.min(self.doublings + 1), 0);
        }
    }
}
