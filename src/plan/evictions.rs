//! Chooses the gaps between uses in which tensors leave the device.
//!
//! A gap helps only from the end of its write-out to the start of its fetch, and both wait for the moves that were chosen
//! before. The gap that removes the most excess for each byte moved is taken next. That follows Belady's rule where the
//! link is idle, and spreads the misses where it is not.

use std::collections::BinaryHeap;
use std::ops::Range;

use super::round::{Chains, Effect, Machine, Times};

/// The smallest tensors stay, up to this part of the capacity. Evicting them would take many moves and gain little.
const KEPT_PART: u64 = 64;

/// The link's time that is still free beside each call, in one direction. It has two rounds, in which every gap ends.
struct Slots {
    /// The total before each call.
    totals: Vec<f64>,
}

impl Slots {
    fn new(lengths: impl Iterator<Item = f64> + Clone) -> Self {
        let totals = lengths.clone().chain(lengths).scan(0.0, |total, nanos| {
            *total += nanos;
            Some(*total)
        });
        Self { totals: [0.0].into_iter().chain(totals).collect() }
    }

    /// The first call that finds a move complete which starts with `call`.
    fn end_of(&self, call: usize, nanos: f64) -> usize {
        call + self.totals[call..].partition_point(|&total| total < self.totals[call] + nanos)
    }

    /// The last call with which a move can start, if it must be complete by `call`.
    fn start_of(&self, call: usize, nanos: f64) -> usize {
        let latest = self.totals[call] - nanos;
        self.totals[..=call].partition_point(|&total| total <= latest).saturating_sub(1)
    }

    /// Takes the link for `nanos` from the total `from` on, in both rounds.
    fn reserve(&mut self, from: f64, nanos: f64) {
        let period = self.totals[self.totals.len() / 2];
        if nanos <= 0.0 || period <= 0.0 {
            return;
        }
        let (from, nanos) = (from.rem_euclid(period), nanos.min(period));
        let after = |total: f64, start: f64| {
            // Plain comparisons, unlike `clamp`, become vector instructions.
            let taken = if total > start { total - start } else { 0.0 };
            if taken < nanos { taken } else { nanos }
        };
        let taken =
            |total| after(total, from - period) + after(total, from) + after(total, from + period);
        let origin = taken(0.0);
        self.totals.iter_mut().for_each(|total| *total -= taken(*total) - origin);
    }
}

struct Chooser<'a> {
    chains: &'a Chains<'a>,
    machine: &'a Machine,
    /// The weight of each call's excess.
    weights: Vec<u64>,
    /// To the host and to the device. Without them moves take no time.
    slots: Option<[Slots; 2]>,
    /// How far each call is over the capacity, and the most that any is.
    excess_bytes: Vec<i64>,
    peak_bytes: i64,
    /// The total weight of the earlier calls that have an excess.
    pressure: Vec<u64>,
    evicted: Vec<bool>,
}

/// For each use, whether its tensor leaves afterwards. The link is taken to be `speed` times as fast as it is.
pub(super) fn choose(
    chains: &Chains<'_>,
    machine: &Machine,
    times: &Times,
    (capacity_bytes, speed): (u64, f64),
) -> Vec<bool> {
    let lengths =
        Vec::from_iter((0..chains.calls()).map(|it| times.start(it + 1) - times.start(it)));
    let slots = || Slots::new(lengths.iter().map(|nanos| nanos * speed));
    let mean = times.period / chains.calls() as f64;
    let mut chooser = Chooser {
        chains,
        machine,
        weights: lengths.iter().map(|nanos| (nanos + mean) as u64 + 1).collect(),
        slots: speed.is_finite().then(|| [slots(), slots()]),
        excess_bytes: Vec::new(),
        peak_bytes: 0,
        pressure: vec![0; chains.calls() + 1],
        evicted: vec![false; chains.next.len()],
    };
    let least_bytes = least_worthwhile(&chains.round.sizes, capacity_bytes / KEPT_PART);
    chooser.evict_down_to(capacity_bytes, least_bytes);
    // The round must fit even where the link cannot keep up. It will stall there.
    chooser.slots = None;
    chooser.evict_down_to(capacity_bytes, least_bytes);
    chooser.evict_down_to(machine.capacity_bytes, 0);
    chooser.evicted
}

/// The size below which all tensors together have at most `total_bytes`.
fn least_worthwhile(sizes: &[u64], mut total_bytes: u64) -> u64 {
    let mut sizes = sizes.to_vec();
    sizes.sort_unstable();
    let is_beyond =
        |&len_bytes: &u64| total_bytes.checked_sub(len_bytes).map(|it| total_bytes = it).is_none();
    sizes.into_iter().find(is_beyond).unwrap_or(0)
}

/// The bytes on the device during each call, if moves took no time.
pub(super) fn resident_bytes(chains: &Chains<'_>, evicted: &[bool]) -> Vec<u64> {
    let calls = chains.calls();
    let mut changes = vec![0i64; 2 * calls + 1];
    for (index, used) in chains.round.uses.iter().enumerate() {
        if used.effect != Effect::Free {
            let held = if evicted[index] { 1 } else { chains.distance(index) };
            changes[used.call] += chains.size(index) as i64;
            changes[used.call + held] -= chains.size(index) as i64;
        }
    }
    let (mut resident, mut level) = (vec![0; calls], 0);
    for (call, change) in changes.into_iter().enumerate() {
        level += change;
        resident[call % calls] += level as u64;
    }
    resident
}

impl Chooser<'_> {
    fn evict_down_to(&mut self, capacity_bytes: u64, least_bytes: u64) {
        let resident = resident_bytes(self.chains, &self.evicted).into_iter();
        self.excess_bytes = resident.map(|bytes| bytes as i64 - capacity_bytes as i64).collect();
        self.total_pressure();
        let gaps = (0..self.evicted.len()).filter(|&it| {
            self.chains.has_gap(it) && !self.evicted[it] && self.chains.size(it) >= least_bytes
        });
        // Worths are not negative, so their bits are in the same order.
        let mut queue: BinaryHeap<_> = gaps.map(|gap| (self.worth(gap).to_bits(), gap)).collect();
        let mut taken = Vec::new();
        while self.peak_bytes > 0
            && (self.chains.is_wanted)()
            && let Some((earlier_worth, gap)) = queue.pop()
        {
            let worth = self.worth(gap);
            if worth <= 0.0 {
                continue;
            }
            if worth < 0.99 * f64::from_bits(earlier_worth) {
                queue.push((worth.to_bits(), gap));
                continue;
            }
            let (absence, [out_nanos, in_nanos]) = (self.absence(gap), self.move_nanos(gap));
            let calls = self.calls_of(gap);
            if let Some([to_host, to_device]) = &mut self.slots {
                to_host.reserve(to_host.totals[calls.start], out_nanos);
                to_device.reserve(to_device.totals[calls.end] - in_nanos, in_nanos);
            }
            self.evicted[gap] = true;
            self.change_excess(absence.clone(), -(self.chains.size(gap) as i64));
            self.total_pressure();
            taken.push((gap, absence));
        }
        // A later gap may have made an earlier one needless.
        for (gap, absence) in taken.into_iter().rev() {
            let len_bytes = self.chains.size(gap) as i64;
            if absence.clone().all(|it| self.excess_bytes[it % self.chains.calls()] <= -len_bytes) {
                self.evicted[gap] = false;
                self.change_excess(absence, len_bytes);
            }
        }
    }

    fn change_excess(&mut self, calls: Range<usize>, change_bytes: i64) {
        let count = self.chains.calls();
        let wrapped = calls.start.saturating_sub(count)..calls.end.saturating_sub(count);
        for part in [calls.start.min(count)..calls.end.min(count), wrapped] {
            self.excess_bytes[part].iter_mut().for_each(|excess| *excess += change_bytes);
        }
    }

    fn total_pressure(&mut self) {
        let (mut total, mut peak_bytes) = (0, 0);
        let calls = self.excess_bytes.iter().zip(&self.weights).zip(&mut self.pressure[1..]);
        for ((&excess_bytes, weight), pressure) in calls {
            total += u64::from(excess_bytes > 0) * weight;
            (*pressure, peak_bytes) = (total, peak_bytes.max(excess_bytes));
        }
        self.peak_bytes = peak_bytes;
    }

    fn calls_of(&self, gap: usize) -> Range<usize> {
        let call = self.chains.round.uses[gap].call;
        call + 1..call + self.chains.distance(gap)
    }

    fn move_nanos(&self, gap: usize) -> [f64; 2] {
        let (chains, len_bytes) = (self.chains, self.chains.size(gap));
        [
            if chains.is_dirty(gap, &self.evicted) {
                self.machine.to_host.nanos(len_bytes)
            } else {
                0.0
            },
            if chains.is_fetched(gap) { self.machine.to_device.nanos(len_bytes) } else { 0.0 },
        ]
    }

    /// The calls of a gap during which its tensor would take no memory.
    fn absence(&self, gap: usize) -> Range<usize> {
        let calls = self.calls_of(gap);
        let Some([to_host, to_device]) = &self.slots else { return calls };
        let [out_nanos, in_nanos] = self.move_nanos(gap);
        let start = to_host.end_of(calls.start, out_nanos).min(calls.end);
        let end = if in_nanos > 0.0 { to_device.start_of(calls.end, in_nanos) } else { calls.end };
        start..end.max(start)
    }

    fn worth(&self, gap: usize) -> f64 {
        let count = self.chains.calls();
        let before = |call: usize| {
            self.pressure[call.min(count)] + self.pressure[call.saturating_sub(count)]
        };
        let pressure_in = |calls: Range<usize>| (before(calls.end) - before(calls.start)) as f64;
        if pressure_in(self.calls_of(gap)) <= 0.0 {
            return 0.0;
        }
        let useful_bytes = (self.chains.size(gap) as i64).min(self.peak_bytes).max(0);
        let nanos = self.move_nanos(gap).iter().sum::<f64>() + self.machine.to_host.latency_nanos;
        pressure_in(self.absence(gap)) * useful_bytes as f64 / (nanos + 1.0)
    }
}
