//! The submissions that last read and wrote each byte of a block. Freed space keeps them, which orders its
//! next owner after its last.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::uses::{Stamp, TimelineId};

/// A use that spans more intervals than this merges them, so that the next such use is cheap again. A reader
/// of some of those bytes then waits for the writers of all.
const MERGED_INTERVALS: usize = 64;

#[derive(Clone, Default)]
struct Stamps(SmallVec<[Stamp; 1]>);

impl Stamps {
    #[inline]
    fn add(&mut self, stamp: Stamp, is_done: &impl Fn(Stamp) -> bool) {
        if let Some(last) = self.0.last_mut().filter(|last| last.timeline == stamp.timeline) {
            last.index = last.index.max(stamp.index);
            return;
        }
        if self.0.len() == self.0.capacity() {
            // Tidying only when the list is full, and then leaving it half empty, costs each add a constant.
            self.0.retain(|earlier| !is_done(*earlier));
            self.0.sort_unstable_by(|a, b| b.cmp(a));
            self.0.dedup_by_key(|earlier| earlier.timeline);
            self.0.reserve(self.0.len());
        }
        self.0.push(stamp);
    }
}

/// Neighbouring bytes with the same last uses.
#[derive(Clone, Default)]
struct Interval {
    end: u64,
    /// There are several only after pins, which need not wait for each other, and after a merge.
    writers: Stamps,
    readers: Stamps,
}

impl Interval {
    #[inline]
    fn side(&mut self, writes: bool) -> &mut Stamps {
        if writes { &mut self.writers } else { &mut self.readers }
    }

    fn stamps(&self) -> impl Iterator<Item = Stamp> {
        self.writers.0.iter().chain(&self.readers.0).copied()
    }
}

#[derive(Default)]
pub(super) struct Hazards {
    /// Disjoint intervals, keyed by their starts.
    intervals: BTreeMap<u64, Interval>,
    /// The number of intervals at which those whose work has ended are next removed.
    sweep_at: usize,
    users: Users,
}

/// The timelines that have ever used a block.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Users {
    #[default]
    None,
    One(TimelineId),
    Several,
}

impl Hazards {
    /// Visits the submissions that a use of `bytes` must follow, each with the end of its interval.
    #[inline]
    pub fn conflicts(&self, bytes: &Range<u64>, writes: bool, mut visit: impl FnMut(Stamp, u64)) {
        let before_end = self.intervals.range(..bytes.end).rev().map(|(_, interval)| interval);
        for interval in before_end.take_while(|interval| interval.end > bytes.start) {
            let readers = if writes { &interval.readers.0[..] } else { &[] };
            interval.writers.0.iter().chain(readers).for_each(|&stamp| visit(stamp, interval.end));
        }
    }

    /// Whether no other timeline has used the block, so that `timeline` has nothing to wait for in it.
    #[inline]
    pub fn are_all_of(&self, timeline: TimelineId) -> bool {
        self.users == Users::One(timeline)
    }

    #[inline]
    fn note_user(&mut self, timeline: TimelineId) {
        if !self.are_all_of(timeline) {
            self.users =
                if self.users == Users::None { Users::One(timeline) } else { Users::Several };
        }
    }

    pub fn stamps(&self) -> impl Iterator<Item = Stamp> {
        self.intervals.values().flat_map(Interval::stamps)
    }

    /// Enters a write that has waited for all earlier uses of `bytes`, and so stands for them.
    #[inline]
    pub fn replace(&mut self, bytes: &Range<u64>, stamp: Stamp, is_done: &impl Fn(Stamp) -> bool) {
        self.note_user(stamp.timeline);
        if let Some(Interval { writers, readers, .. }) = self.exactly(bytes) {
            readers.0.clear();
            writers.0.clear();
            return writers.0.push(stamp);
        }
        self.take(bytes, is_done);
        let (writers, readers) = (Stamps([stamp].into()), Stamps::default());
        self.intervals.insert(bytes.start, Interval { end: bytes.end, writers, readers });
    }

    /// Enters a use beside the earlier ones.
    #[inline]
    pub fn add(
        &mut self,
        bytes: &Range<u64>,
        writes: bool,
        stamp: Stamp,
        is_done: &impl Fn(Stamp) -> bool,
    ) {
        self.note_user(stamp.timeline);
        if let Some(interval) = self.exactly(bytes) {
            return interval.side(writes).add(stamp, is_done);
        }
        let mut parts = self.take(bytes, is_done);
        parts.retain(|(_, interval)| !interval.stamps().all(is_done));
        if parts.len() > MERGED_INTERVALS {
            let mut merged = Interval { end: bytes.end, ..Interval::default() };
            for (_, interval) in parts.drain(..) {
                interval.writers.0.iter().for_each(|&earlier| merged.writers.add(earlier, is_done));
                interval.readers.0.iter().for_each(|&earlier| merged.readers.add(earlier, is_done));
            }
            parts.push((bytes.start, merged));
        }
        let mut enter = |start, mut interval: Interval| {
            if start < interval.end {
                interval.side(writes).add(stamp, is_done);
                self.intervals.insert(start, interval);
            }
        };
        let mut covered = bytes.start;
        for (start, interval) in parts {
            enter(covered, Interval { end: start, ..Interval::default() });
            covered = interval.end;
            enter(start, interval);
        }
        enter(covered, Interval { end: bytes.end, ..Interval::default() });
    }

    /// Programs use the same ranges again and again, so this is the usual case.
    #[inline]
    fn exactly(&mut self, bytes: &Range<u64>) -> Option<&mut Interval> {
        self.intervals.get_mut(&bytes.start).filter(|interval| interval.end == bytes.end)
    }

    /// Removes and returns the intervals within `bytes`, in order.
    fn take(
        &mut self,
        bytes: &Range<u64>,
        is_done: &impl Fn(Stamp) -> bool,
    ) -> SmallVec<[(u64, Interval); 2]> {
        if self.intervals.len() >= self.sweep_at {
            self.intervals.retain(|_, interval| !interval.stamps().all(is_done));
            self.sweep_at = 2 * self.intervals.len() + 8;
        }
        for cut in [bytes.start, bytes.end] {
            if let Some((_, interval)) =
                self.intervals.range_mut(..cut).next_back().filter(|(_, it)| it.end > cut)
            {
                let rest = interval.clone();
                interval.end = cut;
                self.intervals.insert(cut, rest);
            }
        }
        let mut taken = SmallVec::new();
        while let Some((&start, _)) = self.intervals.range(bytes.clone()).next() {
            taken.extend(self.intervals.remove_entry(&start));
        }
        taken
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The latest submission of each timeline.
    fn latest(stamps: impl IntoIterator<Item = Stamp>) -> BTreeMap<usize, u64> {
        BTreeSet::from_iter(stamps).into_iter().map(|stamp| (stamp.timeline, stamp.index)).collect()
    }

    #[test]
    fn conflicts_are_those_of_a_list_for_each_byte() {
        for seed in 0..200 {
            let (mut random, mut hazards) = (fastrand::Rng::with_seed(seed), Hazards::default());
            let (mut model, mut done) = (vec![Vec::<(Stamp, bool)>::new(); 40], 0);
            for index in 1..200 {
                let start = random.usize(..40);
                let (end, writes) = (random.usize(start + 1..=40.min(start + 9)), random.bool());
                let (bytes, stamp) =
                    (start as u64..end as u64, Stamp { timeline: random.usize(..5), index });
                done = random.u64(done..=done.max(index.saturating_sub(20)));
                let (is_done, mut found) = (|stamp: Stamp| stamp.index <= done, Vec::new());

                hazards.conflicts(&bytes, writes, |stamp, _| {
                    found.extend(Some(stamp).filter(|&it| !is_done(it)))
                });
                let expected = model[start..end]
                    .iter()
                    .flatten()
                    .filter(|it| (writes || it.1) && !is_done(it.0));
                assert_eq!(latest(found), latest(expected.map(|it| it.0)));

                if writes && random.bool() {
                    hazards.replace(&bytes, stamp, &is_done);
                    model[start..end].iter_mut().for_each(Vec::clear);
                } else {
                    hazards.add(&bytes, writes, stamp, &is_done);
                }
                model[start..end].iter_mut().for_each(|uses| uses.push((stamp, writes)));
            }
        }
    }

    #[test]
    fn a_wide_read_merges_many_small_writes_and_forgets_no_writer() {
        let (mut hazards, never) = (Hazards::default(), |_| false);
        for index in 0..1000 {
            hazards.replace(
                &(2 * index..2 * index + 1),
                Stamp { timeline: index as usize % 3, index },
                &never,
            );
        }
        hazards.add(&(0..2000), false, Stamp { timeline: 7, index: 1000 }, &never);
        assert_eq!(hazards.intervals.len(), 1);
        assert_eq!(latest(hazards.stamps()), [(0, 999), (1, 997), (2, 998), (7, 1000)].into());
    }
}
