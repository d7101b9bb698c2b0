//! Sorts the resident allocations by how long they are expected to stay unused.
//!
//! Each has one time: that of its predicted use, or with no prediction that of its last. The further that lies from
//! now, ahead or behind, the better it is to evict. So a loop gets Belady's order, random use gets the least recently
//! used first, and an allocation whose predicted use did not come ages as if it had.

use std::collections::BTreeSet;

use super::history::{History, Position};
use crate::pages::Zero;
use crate::segmented::Segmented;

/// Streams beyond this many share histories.
const HISTORIES: usize = 16;

/// An allocation's entry in a [`Forecast`].
pub(crate) type UsageId = u32;

#[derive(Default)]
struct Usage {
    base: u64,
    time: u64,
    /// The time that it is listed under, or 0 while it is evicted.
    listed_time: u64,
    /// Its last use. All go to the history of the stream that used it first, so streams that run at their own pace
    /// do not disturb each other's, and streams that share memory in a fixed order are learned together.
    position: Position,
    history: u8,
    /// One more than its index in [`Forecast::changed`], or 0.
    changed: u32,
    /// What has been evicted in its stead since its last use.
    spared_bytes: u64,
}

// SAFETY: its fields are integers.
unsafe impl Zero for Usage {}

#[derive(Default)]
pub(crate) struct Forecast {
    now: u64,
    usages: Segmented<Usage>,
    histories: [Option<History>; HISTORIES],
    by_time: BTreeSet<(u64, UsageId)>,
    /// Those whose time has changed. They are sorted only for an eviction, which keeps a use cheap.
    changed: Vec<UsageId>,
}

impl Forecast {
    /// Makes room for `len` allocations in all. `None` if the host has none.
    pub fn reserve(&mut self, len: usize) -> Option<()> {
        self.usages.reserve(len - self.usages.len())?;
        self.changed.try_reserve(len - self.changed.len()).ok()
    }

    /// Gives back the memory that is out of use. [`Self::reserve`] is due afterwards.
    pub fn shrink(&mut self) {
        self.usages.shrink_with(drop);
        self.changed.shrink_to(self.usages.len());
    }

    /// Adds a resident allocation.
    pub fn add(&mut self, base: u64) -> UsageId {
        self.now += 1;
        let id = self.usages.insert(Usage { base, time: self.now, ..Usage::default() });
        self.set_resident(id, true);
        id
    }

    pub fn remove(&mut self, id: UsageId) {
        self.set_resident(id, false);
        let Usage { position, history, changed, .. } = self.usages[id];
        if let Some(history) = &mut self.histories[usize::from(history)] {
            history.note_last(position);
        }
        if let Some(index) = changed.checked_sub(1) {
            self.usages[self.changed[self.changed.len() - 1]].changed = changed;
            self.changed.swap_remove(index as usize);
        }
        self.usages.remove(id);
    }

    /// Lists the allocation under its present time, or takes it off the list.
    pub fn set_resident(&mut self, id: UsageId, is_resident: bool) {
        let usage = &mut self.usages[id];
        self.by_time.remove(&(usage.listed_time, id));
        usage.listed_time = if is_resident { usage.time } else { 0 };
        if is_resident {
            self.by_time.insert((usage.time, id));
        }
    }

    #[inline]
    pub fn note_use(&mut self, id: UsageId, stream: usize) {
        self.now += 1;
        let usage = &mut self.usages[id];
        if usage.position == 0 {
            usage.history = (stream % HISTORIES) as u8;
        }
        let history = &mut self.histories[usize::from(usage.history)];
        if history.is_none() {
            *history = History::new();
        }
        let (position, next) =
            history.as_mut().map_or((0, None), |it| it.push(usage.position, self.now));
        (usage.position, usage.time, usage.spared_bytes) = (position, next.unwrap_or(self.now), 0);
        if usage.changed == 0 {
            self.changed.push(id);
            usage.changed = self.changed.len() as u32;
        }
    }

    /// Notes that `len_bytes` of others were evicted in an allocation's stead.
    pub fn note_spared(&mut self, id: UsageId, len_bytes: u64) {
        self.usages[id].spared_bytes += len_bytes;
    }

    /// Call it before [`Self::candidates`].
    pub fn sort(&mut self) {
        while let Some(id) = self.changed.pop() {
            self.usages[id].changed = 0;
            self.set_resident(id, self.usages[id].listed_time != 0);
        }
    }

    /// The resident allocations' bases, each with its spared bytes, starting with the best one to evict.
    pub fn candidates(&self) -> impl Iterator<Item = (u64, u64)> {
        let mut behind = self.by_time.range(..(self.now + 1, 0)).peekable();
        let mut ahead = self.by_time.range((self.now + 1, 0)..).rev().peekable();
        std::iter::from_fn(move || {
            let distance = |next: Option<&&(u64, UsageId)>| next.map(|it| it.0.abs_diff(self.now));
            let is_ahead = distance(ahead.peek()) > distance(behind.peek());
            let usage = &self.usages[if is_ahead { ahead.next() } else { behind.next() }?.1];
            Some((usage.base, usage.spared_bytes))
        })
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The order of eviction after `uses` of allocations that are named by letters.
    fn order_after(uses: &str) -> String {
        let mut forecast = Forecast::default();
        forecast.reserve(4).unwrap();
        let ids = [b'a', b'b', b'c', b'd'].map(|name| forecast.add(name.into()));
        uses.bytes().for_each(|name| forecast.note_use(ids[usize::from(name - b'a')], 0));
        forecast.sort();
        forecast.candidates().map(|(base, _)| char::from(base as u8)).collect()
    }

    #[test]
    fn with_no_pattern_the_least_recently_used_comes_first() {
        assert_eq!(order_after("cadbca"), "dbca");
    }

    #[test]
    fn in_a_loop_the_one_needed_last_comes_first() {
        assert_eq!(order_after(&"abcd".repeat(6)), "dcba");
        assert_eq!(order_after(&("abcddcba".repeat(5) + "abc")), "abcd");
    }

    #[test]
    fn a_loop_is_followed_beyond_the_length_of_the_history() {
        assert_eq!(order_after(&("abacad".repeat(100_000) + "ab")), "bdca");
    }
}
