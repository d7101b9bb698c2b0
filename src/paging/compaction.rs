//! The compaction policy: which parts of which blocks are cheapest to empty.

use std::ops::Range;

use crate::space::BufferId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occupancy {
    Free,
    Movable,
    /// Pinned, or on its way somewhere.
    Fixed,
}

/// The size of a chunk, and its use. A block is a list of these.
pub(crate) type Extent = (u64, Occupancy);

/// A run of a block's chunks that can be emptied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub block: BufferId,
    pub bytes: Range<u64>,
    /// The bytes that would have to move.
    pub used_bytes: u64,
}

impl Run {
    /// The whole block, unless it is empty already or some of it must stay.
    pub fn whole_block(block: BufferId, extents: &[Extent]) -> Option<Self> {
        let mut run = Self { block, bytes: 0..0, used_bytes: 0 };
        for &(len_bytes, occupancy) in extents {
            run.bytes.end += len_bytes;
            match occupancy {
                Occupancy::Free => {}
                Occupancy::Movable => run.used_bytes += len_bytes,
                Occupancy::Fixed => return None,
            }
        }
        (run.used_bytes > 0).then_some(run)
    }

    /// The run whose gaps add up to `wanted_bytes` with the least in use between them.
    fn cheapest(block: BufferId, extents: &[Extent], wanted_bytes: u64) -> Option<Self> {
        let (mut cheapest, mut first) = (None::<Self>, 0);
        let mut run = Self { block, bytes: 0..0, used_bytes: 0 };
        for (last, &(len_bytes, occupancy)) in extents.iter().enumerate() {
            run.bytes.end += len_bytes;
            match occupancy {
                Occupancy::Free => {}
                Occupancy::Movable => run.used_bytes += len_bytes,
                Occupancy::Fixed => {
                    (first, run.bytes.start, run.used_bytes) = (last + 1, run.bytes.end, 0)
                }
            }
            while run.free_bytes() >= wanted_bytes.max(1) {
                if cheapest.as_ref().is_none_or(|best| run.used_bytes < best.used_bytes) {
                    cheapest = Some(run.clone());
                }
                let (len_bytes, occupancy) = extents[first];
                run.bytes.start += len_bytes;
                run.used_bytes -= if occupancy == Occupancy::Movable { len_bytes } else { 0 };
                first += 1;
            }
        }
        cheapest
    }

    fn free_bytes(&self) -> u64 {
        self.bytes.end - self.bytes.start - self.used_bytes
    }

    /// The gain of emptying it towards `wanted_bytes`, for each byte moved, in fixed point.
    pub fn worth(&self, wanted_bytes: u64) -> u128 {
        (u128::from(self.free_bytes().min(wanted_bytes)) << 48) / u128::from(self.used_bytes)
    }
}

/// A way to make space without spilling.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Compaction {
    /// Join the gaps in a part of one block.
    Join(Run),
    /// Empty and release some of these blocks, until the budget allows a new one.
    Release(Vec<Run>),
}

/// The aim of a compaction. Either of the first two is enough.
pub(crate) struct Goal {
    /// A gap of this size.
    pub gap_bytes: u64,
    /// This much less reserved.
    pub excess_bytes: u64,
    /// Whether it was the driver that refused. A driver does not say by how much, so any gain may be enough.
    pub is_estimate: bool,
}

/// A plan looks at this many chunks at least, and at one more for every so many bytes that it would move.
const LEAST_CHUNKS: u64 = 4096;
const BYTES_PER_CHUNK: u64 = 16;

/// A cheap way to reach `goal`, with the bytes that it would move. Unless it `is_thorough`, it takes no more of
/// `blocks` than that move is worth.
pub(crate) fn plan_compaction(
    blocks: impl Iterator<Item = (BufferId, Vec<Extent>)>,
    goal: &Goal,
    is_thorough: bool,
) -> Option<(u64, Compaction)> {
    let (mut options, mut chunks) = (Options::default(), 0);
    let mut next_look = if is_thorough { u64::MAX } else { LEAST_CHUNKS };
    for (block, extents) in blocks {
        options.add(block, &extents, goal);
        chunks += extents.len() as u64;
        if chunks >= next_look {
            match options.cheapest(goal) {
                Some(plan) if plan.0 / BYTES_PER_CHUNK <= chunks => return Some(plan),
                _ => next_look = 2 * chunks,
            }
        }
    }
    options.cheapest(goal)
}

/// The compactions that the blocks seen so far allow.
#[derive(Default)]
struct Options {
    whole: Vec<Run>,
    join: Option<Run>,
    free_bytes: u64,
}

impl Options {
    fn add(&mut self, block: BufferId, extents: &[Extent], goal: &Goal) {
        self.whole.extend(Run::whole_block(block, extents));
        // A gap as large as its block is had by releasing the block.
        if extents.iter().map(|extent| extent.0).sum::<u64>() > goal.gap_bytes {
            let cheapest = Run::cheapest(block, extents, goal.gap_bytes);
            self.join =
                self.join.take().into_iter().chain(cheapest).min_by_key(|run| run.used_bytes);
        }
        let gaps = extents.iter().filter(|extent| extent.1 == Occupancy::Free);
        self.free_bytes += gaps.map(|gap| gap.0).sum::<u64>();
    }

    fn cheapest(&mut self, goal: &Goal) -> Option<(u64, Compaction)> {
        self.whole
            .sort_by_key(|block| (std::cmp::Reverse(block.worth(goal.excess_bytes)), block.block));
        let (mut gained_bytes, mut cost) = (0, 0);
        for block in &self.whole {
            if gained_bytes < goal.excess_bytes {
                (gained_bytes, cost) = (gained_bytes + block.free_bytes(), cost + block.used_bytes);
            }
        }
        // The gaps beside pinned memory count too, since other blocks can be emptied into them.
        let may_suffice =
            self.free_bytes >= goal.excess_bytes || (goal.is_estimate && gained_bytes > 0);
        let cost = if gained_bytes >= goal.excess_bytes { cost } else { u64::MAX };
        let release = may_suffice.then(|| (cost, Compaction::Release(self.whole.clone())));
        let join = self.join.clone().map(|run| (run.used_bytes, Compaction::Join(run)));
        join.into_iter().chain(release).min_by_key(|&(cost, _)| cost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each block is drawn with a letter for each byte: `.` is free, `m` movable and `F` fixed.
    fn planned(blocks: &[&str], gap_bytes: u64, excess_bytes: u64) -> Option<(u64, Compaction)> {
        let extent = |letters: &[u8]| match letters[0] {
            b'.' => (letters.len() as u64, Occupancy::Free),
            b'm' => (letters.len() as u64, Occupancy::Movable),
            _ => (letters.len() as u64, Occupancy::Fixed),
        };
        let extents =
            blocks.iter().map(|block| block.as_bytes().chunk_by(u8::eq).map(extent).collect());
        plan_compaction(
            (0..).map(BufferId).zip(extents),
            &Goal { gap_bytes, excess_bytes, is_estimate: false },
            false,
        )
    }

    #[test]
    fn gaps_are_joined_where_least_lies_between_them_and_never_across_a_pin() {
        let join = |bytes, used_bytes| {
            Some((used_bytes, Compaction::Join(Run { block: BufferId(0), bytes, used_bytes })))
        };
        assert_eq!(planned(&["..mmm..m..mm"], 4, 99), join(5..10, 1));
        assert_eq!(planned(&["..mmm..F..mm"], 4, 99), join(0..7, 3));
        assert_eq!(planned(&["..F..F..mm"], 4, 99), None);
    }

    #[test]
    fn a_small_move_is_planned_without_looking_at_every_block() {
        let riddled = [(1024, Occupancy::Movable), (1024, Occupancy::Free)].repeat(1024);
        let goal = Goal { gap_bytes: 4096, excess_bytes: u64::MAX, is_estimate: false };
        let mut blocks = (0..1000).map(|id| (BufferId(id), riddled.clone()));
        assert_eq!(plan_compaction(&mut blocks, &goal, false).unwrap().0, 3072);
        assert_eq!(blocks.len(), 998);
    }

    #[test]
    fn the_sparsest_block_is_released_first() {
        let Some((1, Compaction::Release(blocks))) = planned(&["mmm.", "m...", "F..."], 4, 3)
        else {
            panic!("releasing the second block is cheapest")
        };
        assert_eq!(blocks.iter().map(|run| run.block.0).collect::<Vec<_>>(), [1, 0]);
    }
}
