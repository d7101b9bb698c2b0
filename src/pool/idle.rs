//! Freed space: which blocks are empty, which have free pages, and how much of that the pool may keep.
//!
//! The pool keeps idle memory until it would grow past its allowance, which is the most that it has ever
//! reserved, or a little more than the most that was ever live.

use std::collections::VecDeque;

use crate::error::Result;
use crate::headroom::Headroom;
use crate::space::BufferId;

/// The allowance is the peak of live bytes, and this part of it more.
const SLACK: u64 = 32;

/// A program that has allocated this many times its peak, while the peak stayed, is repeating itself. If the pool
/// must still release memory then, it would do so in every round, and so it gets more slack.
const THRASHING_TURNOVER: u64 = 16;
const THRASHING_SLACK: u64 = 8;

#[derive(Default)]
pub(super) struct Idle {
    /// Shared blocks that have been empty since they were last looked at, the longest first.
    pub emptied: VecDeque<BufferId>,
    /// Blocks that may have free pages to release.
    pub dirty: VecDeque<BufferId>,
    /// Empty blocks that are not shared, and so of no further use.
    pub spent: Vec<BufferId>,
    /// The most that was live, and what has been allocated since then.
    demand_bytes: u64,
    taken_bytes: u64,
    pub is_thrashing: bool,
}

impl Idle {
    pub fn reserve(&mut self, headroom: &Headroom, blocks: usize) -> Result<()> {
        headroom.reserve_queue(&mut self.emptied, blocks)?;
        headroom.reserve_queue(&mut self.dirty, blocks)?;
        let more = blocks - self.spent.len();
        headroom.reserve(&mut self.spent, more)
    }

    /// What may be reserved, if `demand_bytes` were once live.
    pub fn allowance(&mut self, demand_bytes: u64, block_bytes: u64) -> u64 {
        if demand_bytes > self.demand_bytes {
            (self.demand_bytes, self.taken_bytes, self.is_thrashing) = (demand_bytes, 0, false);
        }
        match self.is_thrashing {
            true => self.demand_bytes + self.demand_bytes / THRASHING_SLACK + 2 * block_bytes,
            false => self.demand_bytes + self.demand_bytes / SLACK,
        }
    }

    #[inline]
    pub fn note_taken(&mut self, len_bytes: u64) {
        self.taken_bytes = self.taken_bytes.saturating_add(len_bytes);
    }

    /// Notes that memory has been released to stay within the allowance.
    pub fn note_shed(&mut self) {
        self.is_thrashing |= self.taken_bytes / THRASHING_TURNOVER > self.demand_bytes;
    }
}
