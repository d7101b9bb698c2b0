//! Plays a packed round, to find when each move should be queued and how long the round takes.
//!
//! Kernels run in order, and so do the moves of each direction. A place is reused only once the host has seen its write-out
//! end (M3). So the host waits for those, and a fetch is queued late enough that the device has kernels to run meanwhile.

use std::cmp::Reverse;
use std::collections::VecDeque;

use rangemap::RangeMap;

use super::round::{Chains, Effect, Machine, Times};
use super::stays::{Stay, write_out_order};

/// The work that should be left on the device when a wait of the host ends, so that the host has time to queue more.
const LEAD_NANOS: f64 = 200e3;

/// The last round only gives the one before it moves to queue ahead.
const ROUNDS: usize = 4;
const MEASURED: usize = ROUNDS - 2;

/// A stay in one of the rounds, as `round * stays + stay`.
type Visit = usize;

pub(super) struct Outcome {
    pub times: Times,
    /// The link's time in both directions together.
    pub move_nanos: f64,
    /// Each stay that is written out or comes back, with the call before which that is queued, in the order of queueing.
    pub write_outs: Vec<(usize, usize)>,
    pub returns: Vec<(usize, usize)>,
}

struct Simulation<'a> {
    stays: &'a [Stay],
    calls: usize,
    /// For each stay, how many visits earlier the last holders of its place began, and its tensor's last stay.
    predecessors: Vec<Vec<usize>>,
    /// When each call ends, and when each visit's write-out does.
    ends: Vec<f64>,
    written_at: Vec<f64>,
}

fn predecessors(chains: &Chains<'_>, stays: &[Stay]) -> Vec<Vec<usize>> {
    let (mut holders, mut latest) = (RangeMap::new(), vec![None; chains.round.sizes.len()]);
    let mut predecessors = vec![Vec::new(); stays.len()];
    for visit in 0..2 * stays.len() {
        let stay = &stays[visit % stays.len()];
        let own = latest[chains.round.uses[stay.first].tensor].replace(visit);
        let own = own.filter(|_| chains.effect(stay.first) != Effect::Allocate);
        let earlier = holders.overlapping(stay.bytes()).map(|(_, &holder)| holder).chain(own);
        predecessors[visit % stays.len()] = earlier.map(|holder| visit - holder).collect();
        holders.insert(stay.bytes(), visit);
    }
    predecessors
}

impl Simulation<'_> {
    fn stay(&self, visit: Visit) -> &Stay {
        &self.stays[visit % self.stays.len()]
    }

    /// The first call of a visit's round.
    fn origin(&self, visit: Visit) -> usize {
        visit / self.stays.len() * self.calls
    }

    fn first_call(&self, visit: Visit) -> usize {
        self.origin(visit) + self.stay(visit).calls.start
    }

    /// When a visit's place is free for the host, and for the device. `None` while calls on it are still to be queued.
    fn free_at(&self, visit: Visit) -> Option<(f64, f64)> {
        let distances = self.predecessors[visit % self.stays.len()].iter();
        distances.filter_map(|it| visit.checked_sub(*it)).try_fold(
            (0.0, 0.0),
            |(host, device), it| {
                let end = self.ends.get(self.origin(it) + self.stay(it).calls.end - 1)?;
                Some((self.written_at[it].max(host), end.max(device)))
            },
        )
    }
}

pub(super) fn simulate(chains: &Chains<'_>, machine: &Machine, stays: &[Stay]) -> Outcome {
    let (calls, visits) = (chains.calls(), ROUNDS * stays.len());
    let predecessors = predecessors(chains, stays);
    let mut sim =
        Simulation { stays, calls, predecessors, ends: Vec::new(), written_at: vec![0.0; visits] };
    let mut departures = VecDeque::new();
    let order = write_out_order(stays, calls);
    for round in 0..ROUNDS {
        for &(index, last_write) in &order {
            if let Some(first) = round.checked_sub((stays[index].calls.end - 1) / calls) {
                departures.push_back((first * stays.len() + index, first * calls + last_write));
            }
        }
    }
    let mut fetches = VecDeque::from_iter((0..visits).filter(|&it| sim.stay(it).is_fetched));
    let mut entries = (0..visits).filter(|it| !stays[it % stays.len()].is_permanent).peekable();
    let (mut arrived_at, mut starts) = (vec![0.0; visits], Vec::new());
    let (mut write_outs, mut returns) = (Vec::new(), Vec::new());
    let (mut host, mut device, mut out_link, mut in_link) = (0f64, 0f64, 0f64, 0f64);
    for call in 0..ROUNDS * calls {
        while let Some(&(visit, last_write)) = departures.front().filter(|it| it.1 < call) {
            departures.pop_front();
            let nanos = machine.to_host.nanos(sim.stay(visit).len_bytes);
            out_link = out_link.max(host).max(sim.ends[last_write]) + nanos;
            sim.written_at[visit] = out_link;
            write_outs.push((call, visit));
        }
        let entering = Vec::from_iter(std::iter::from_fn(|| {
            entries.next_if(|&it| sim.first_call(it) == call)
        }));
        let waits = entering.iter().filter_map(|&visit| sim.free_at(visit));
        let blocked_until = waits.fold(host, |time, (free_at, _)| time.max(free_at));
        while let Some(&visit) = fetches.front()
            && let Some((for_host, for_device)) = sim.free_at(visit)
            && for_host <= blocked_until.max(device - LEAD_NANOS)
        {
            fetches.pop_front();
            host = host.max(for_host);
            in_link = in_link.max(host).max(for_device)
                + machine.to_device.nanos(sim.stay(visit).len_bytes);
            arrived_at[visit] = in_link;
            returns.push((call, visit));
        }
        host = host.max(blocked_until);
        let start = entering.iter().fold(device.max(host), |time, &it| time.max(arrived_at[it]));
        let is_bare = |&visit: &Visit| {
            !sim.stay(visit).is_fetched && chains.effect(sim.stay(visit).first) != Effect::Allocate
        };
        returns.extend(entering.into_iter().filter(is_bare).map(|visit| (call, visit)));
        device = start + chains.round.nanos[call % calls];
        starts.push(start);
        sim.ends.push(device);
    }

    let measured = |moves: Vec<(usize, Visit)>| {
        let moves = moves.into_iter().filter(|&(_, visit)| visit / stays.len() == MEASURED);
        let mut moves = Vec::from_iter(moves.map(|(call, visit)| (call, visit % stays.len())));
        // A move that is queued a round ahead follows those of the round that it falls in.
        moves.sort_by_key(|&(call, _)| (call % calls, Reverse(call)));
        Vec::from_iter(moves.into_iter().map(|(call, stay)| (call % calls, stay)))
    };
    let first = MEASURED * calls;
    let spans =
        (first..first + calls).map(|it| starts[it] - starts[first]..sim.ends[it] - starts[first]);
    let move_nanos = |stay: &Stay| {
        let out = stay.last_write.map_or(0.0, |_| machine.to_host.nanos(stay.len_bytes));
        out + if stay.is_fetched { machine.to_device.nanos(stay.len_bytes) } else { 0.0 }
    };
    Outcome {
        times: Times { calls: spans.collect(), period: starts[first + calls] - starts[first] },
        move_nanos: stays.iter().map(move_nanos).sum(),
        write_outs: measured(write_outs),
        returns: measured(returns),
    }
}
