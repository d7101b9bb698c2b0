//! Sorts the resident allocations by how long they are expected to stay unused.
//!
//! Each has one time: that of its predicted use, or with no prediction that of its last. The further that lies from
//! now, ahead or behind, the better it is to spill. So a loop gets Belady's order, random use gets the least recently
//! used first, and an allocation whose predicted use did not come ages as if it had.

use std::collections::BTreeSet;

use super::history::{History, Position};
use crate::pages::Zero;
use crate::stable_slab::StableSlab;

/// Streams beyond this many share histories.
const HISTORIES: usize = 16;

/// A use takes one tick, and one more for each such part of the budget in its allocation. So a whole history fits 2^32 ticks.
const TICKS_PER_BUDGET: u64 = 1 << 14;

/// A call may touch little of a large allocation, so its size counts only up to here.
const MOST_EXTRA_TICKS: u64 = TICKS_PER_BUDGET / 32;

/// An allocation's entry in a [`Forecast`].
pub(crate) type UsageId = u32;

/// Where an allocation is, and is going.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Stage {
    #[default]
    Resident,
    /// Resident, and chosen as a victim. Those go in the order in which they were chosen, unless they are used again.
    Leaving,
    Spilled,
    /// Spilled, and requested by a prefetch. Such allocations come back in the order of the requests.
    Wanted,
}

#[derive(Default)]
pub(super) struct Usage {
    pub base: u64,
    pub len_bytes: u64,
    pub time: u64,
    pub used_at: u64,
    /// Whether the predicted use replaces the whole allocation.
    pub is_overwritten: bool,
    /// Whether the allocation has come back ahead of need, and has not been used since.
    is_prefetched: bool,
    stage: Stage,
    /// The allocation's sort key within its stage: a time, or a turn.
    key: u64,
    /// The stream that wants it.
    wanted_by: usize,
    /// The allocation's last use. All its uses go to the history of the stream that used it first, so streams that run
    /// at their own pace do not disturb each other's, and streams that share memory in a fixed order are learned
    /// together.
    position: Position,
    pub history: u8,
    /// One more than its index in [`Forecast::changed`], or 0.
    changed: u32,
    spared_bytes: u64,
}

// SAFETY: the fields are integers, `bool`s, and an enum whose first variant is 0.
unsafe impl Zero for Usage {}

/// The part of a [`Usage`] that a merged segment takes over.
pub(crate) struct Past {
    position: Position,
    history: u8,
    time: u64,
    used_at: u64,
}

/// A resident allocation that could be spilled.
pub(crate) struct Idle {
    pub base: u64,
    /// The bytes of other allocations that were spilled instead of this one since its last use.
    pub spared_bytes: u64,
    /// The time until its next use, if that is predicted.
    pub wait: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Forecast {
    pub(super) now: u64,
    tick_bytes: u64,
    /// The average duration of recent uses.
    pub(super) ticks_per_use: f64,
    pub(super) usages: StableSlab<Usage>,
    pub(super) histories: [Option<History>; HISTORIES],
    /// The history of the latest use.
    pub(super) current: u8,
    /// One for each stage.
    lists: [BTreeSet<(u64, UsageId)>; 4],
    turns: u64,
    /// The usages whose time has changed. The lists are sorted only when memory is to move, which keeps a use cheap.
    changed: Vec<UsageId>,
    pub(super) live_bytes: u64,
    pub leaving_bytes: u64,
    pub(super) prefetched_bytes: u64,
    /// How far off recent victims' next uses were, on average. 0 until one was predicted.
    pub(super) reach: u64,
    /// When to look ahead again. `None` until memory has been short.
    pub(super) next_look: Option<u64>,
    pub(super) futile_looks: u64,
    /// When the present spreading of a cycle ends, and when another may begin.
    pub(super) spread_until: u64,
    pub(super) next_spread: u64,
    pub prefetch_hits: u64,
    /// Whether a move can run beside a kernel. If not, starting one early would only add traffic.
    pub(super) moves_overlap: bool,
}

impl Forecast {
    pub fn new(budget_bytes: u64, moves_overlap: bool) -> Self {
        Self {
            tick_bytes: budget_bytes.div_ceil(TICKS_PER_BUDGET),
            ticks_per_use: 1.0,
            moves_overlap,
            ..Self::default()
        }
    }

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
    pub fn add(&mut self, base: u64, len_bytes: u64) -> UsageId {
        (self.now, self.live_bytes) = (self.now + 1, self.live_bytes + len_bytes);
        let (time, used_at) = (self.now, self.now);
        let id = self.usages.insert(Usage { base, len_bytes, time, used_at, ..Usage::default() });
        self.set_stage(id, Stage::Resident);
        id
    }

    pub fn remove(&mut self, id: UsageId) {
        self.unlist(id);
        self.set_prefetched(id, false);
        self.live_bytes -= self.usages[id].len_bytes;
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

    /// Gives a segment its new addresses. The segment keeps its history.
    pub fn resize(&mut self, id: UsageId, base: u64, len_bytes: u64) {
        self.set_prefetched(id, false);
        let usage = &mut self.usages[id];
        usage.base = base;
        let old_bytes = std::mem::replace(&mut usage.len_bytes, len_bytes);
        self.live_bytes = self.live_bytes + len_bytes - old_bytes;
        if usage.stage == Stage::Leaving {
            self.leaving_bytes = self.leaving_bytes + len_bytes - old_bytes;
        }
    }

    /// Takes the past of a segment that a merge is about to replace. Its removal would else say that such bytes are never used again.
    pub fn take_past(&mut self, id: UsageId) -> Past {
        let Usage { ref mut position, history, time, used_at, .. } = self.usages[id];
        Past { position: std::mem::take(position), history, time, used_at }
    }

    pub fn set_past(&mut self, id: UsageId, Past { position, history, time, used_at }: Past) {
        let usage = &mut self.usages[id];
        (usage.position, usage.history, usage.time, usage.used_at) =
            (position, history, time, used_at);
        self.note_changed(id);
    }

    fn unlist(&mut self, id: UsageId) {
        let Usage { stage, key, len_bytes, .. } = self.usages[id];
        self.lists[stage as usize].remove(&(key, id));
        self.leaving_bytes -= if stage == Stage::Leaving { len_bytes } else { 0 };
    }

    pub(super) fn list(&self, stage: Stage) -> &BTreeSet<(u64, UsageId)> {
        &self.lists[stage as usize]
    }

    pub fn is_leaving(&self, id: UsageId) -> bool {
        self.usages[id].stage == Stage::Leaving
    }

    pub fn set_stage(&mut self, id: UsageId, stage: Stage) {
        self.unlist(id);
        let Usage { time, len_bytes, .. } = self.usages[id];
        self.turns += 1;
        let key = if matches!(stage, Stage::Leaving | Stage::Wanted) { self.turns } else { time };
        (self.usages[id].stage, self.usages[id].key) = (stage, key);
        self.lists[stage as usize].insert((key, id));
        if stage == Stage::Leaving {
            self.leaving_bytes += len_bytes;
            if let Some(wait) = time.checked_sub(self.now).filter(|&it| it > 0 && time != u64::MAX)
            {
                self.reach =
                    if self.reach == 0 { wait } else { (7 * self.reach + wait).div_ceil(8) };
            }
        }
        if stage != Stage::Resident {
            self.set_prefetched(id, false);
            self.next_look = Some(self.now);
        }
    }

    pub fn set_prefetched(&mut self, id: UsageId, is_prefetched: bool) {
        let usage = &mut self.usages[id];
        self.prefetched_bytes -= if usage.is_prefetched { usage.len_bytes } else { 0 };
        self.prefetched_bytes += if is_prefetched { usage.len_bytes } else { 0 };
        usage.is_prefetched = is_prefetched;
    }

    /// Notes that `stream` wants a spilled allocation back.
    pub fn want(&mut self, id: UsageId, stream: usize) {
        self.set_stage(id, Stage::Wanted);
        self.usages[id].wanted_by = stream;
    }

    pub fn wanted_by(&self, stream: usize) -> impl Iterator<Item = u64> {
        let wanted = self.list(Stage::Wanted).iter().map(|&(_, id)| &self.usages[id]);
        wanted.filter(move |usage| usage.wanted_by == stream).map(|usage| usage.base)
    }

    /// How long an allocation is expected to stay unused.
    pub fn wait_of(&self, id: UsageId) -> u64 {
        self.usages[id].time.abs_diff(self.now)
    }

    pub fn base_of(&self, id: UsageId) -> u64 {
        self.usages[id].base
    }

    /// Counts a call on an allocation that has come back ahead of need.
    #[inline]
    pub fn note_hit(&mut self, id: UsageId) {
        if self.usages[id].is_prefetched {
            self.prefetch_hits += 1;
            self.set_prefetched(id, false);
        }
    }

    #[inline]
    pub fn note_use(&mut self, id: UsageId, stream: usize, overwrites: bool) {
        // Until memory has been short no history is kept, which makes a use cheaper.
        if self.next_look.is_none() {
            return self.note_recent(id);
        }
        self.now += 1;
        let (usage, now) = (&mut self.usages[id], self.now);
        if usage.position == 0 {
            usage.history = (stream % HISTORIES) as u8;
        }
        self.current = usage.history;
        let history = &mut self.histories[usize::from(usage.history)];
        if history.is_none() {
            *history = History::new();
        }
        let (position, next) = history
            .as_mut()
            .map_or((0, None), |it| it.push(usage.position, overwrites, now, self.live_bytes));
        (usage.time, usage.is_overwritten) =
            next.map_or((now, false), |it| (it.time, it.overwrites));
        (usage.position, usage.used_at, usage.spared_bytes) = (position, now, 0);
        let ticks = usage.len_bytes.checked_div(self.tick_bytes).unwrap_or(0);
        let extra_ticks = ticks.min(MOST_EXTRA_TICKS);
        self.now += extra_ticks;
        self.ticks_per_use += ((1 + extra_ticks) as f64 - self.ticks_per_use) / 64.0;
        self.note_changed(id);
    }

    /// Notes a use that is no part of any loop.
    #[inline]
    pub fn note_recent(&mut self, id: UsageId) {
        self.now += 1;
        self.usages[id].time = self.usages[id].time.max(self.now);
        self.note_changed(id);
    }

    #[inline]
    fn note_changed(&mut self, id: UsageId) {
        if self.usages[id].changed == 0 {
            self.changed.push(id);
            self.usages[id].changed = self.changed.len() as u32;
        }
    }

    /// Notes that `len_bytes` of others were spilled in an allocation's stead.
    pub fn note_spared(&mut self, id: UsageId, len_bytes: u64) {
        self.usages[id].spared_bytes += len_bytes;
    }

    /// Call it before reading the lists.
    pub fn sort(&mut self) {
        while let Some(id) = self.changed.pop() {
            self.usages[id].changed = 0;
            match self.usages[id].stage {
                Stage::Resident | Stage::Leaving => self.set_stage(id, Stage::Resident),
                Stage::Spilled => self.set_stage(id, Stage::Spilled),
                Stage::Wanted => {}
            }
        }
    }

    /// The victims that have been chosen, in their order. Those that are needed within `wait` are left out.
    pub fn leaving(&self, wait: u64) -> impl Iterator<Item = Idle> {
        let leaving = self.list(Stage::Leaving).iter().map(|&(_, id)| &self.usages[id]);
        leaving
            .filter(move |usage| usage.time.abs_diff(self.now) >= wait)
            .map(|usage| usage.idle(self.now))
    }

    /// The other resident allocations that will stay unused for `wait`, starting with the best one to spill.
    pub fn candidates(&self, wait: u64) -> impl Iterator<Item = Idle> {
        let (resident, now) = (self.list(Stage::Resident), self.now);
        let mut behind = resident.range(..((now + 1).saturating_sub(wait), 0)).peekable();
        let mut ahead = resident.range((now + wait.max(1), 0)..).rev().peekable();
        let by_distance = std::iter::from_fn(move || {
            let distance = |next: Option<&&(u64, UsageId)>| next.map(|it| it.0.abs_diff(now));
            let is_ahead = distance(ahead.peek()) > distance(behind.peek());
            Some(&self.usages[if is_ahead { ahead.next() } else { behind.next() }?.1])
        });
        // An allocation that has had its last use is likely to be freed before as much time has passed again.
        by_distance
            .filter(move |it| it.time != u64::MAX || now - it.used_at >= wait)
            .map(|usage| usage.idle(self.now))
    }
}

impl Usage {
    fn idle(&self, now: u64) -> Idle {
        let wait = self.time.checked_sub(now).filter(|&wait| wait > 0 && self.time != u64::MAX);
        Idle { base: self.base, spared_bytes: self.spared_bytes, wait }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The order of spilling after `uses` of allocations that are named by letters.
    fn order_after(uses: &str) -> String {
        let mut forecast = Forecast { next_look: Some(0), ..Forecast::default() };
        forecast.reserve(4).unwrap();
        let ids = [b'a', b'b', b'c', b'd'].map(|name| forecast.add(name.into(), 1));
        uses.bytes().for_each(|name| forecast.note_use(ids[usize::from(name - b'a')], 0, false));
        forecast.sort();
        forecast.candidates(0).map(|idle| char::from(idle.base as u8)).collect()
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
