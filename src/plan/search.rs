//! Tries several ways to evict and pack a round, and keeps the one whose simulation is best.

use super::evictions::{self, resident_bytes};
use super::packing::pack;
use super::round::{Chains, Effect, Machine, Round, Times};
use super::simulation::{Outcome, simulate};
use super::stays::Stay;

/// Each trial takes the next value of each list. Their lengths have no common factor, so the combinations differ.
///
/// These are the part of the best trial's stalls that the next one expects, the part of the capacity that evictions aim at,
/// how fast they take the link to be, and how much a stay's length counts beside its size when places are given out.
const STALL_SHARES: [f64; 3] = [0.9, 0.4, 1.0];
const FILLS: [f64; 5] = [0.95, 0.87, 1.0, 0.92, 0.97];
const LINK_SPEEDS: [f64; 4] = [1.0, 0.8, 1.0, 1.2];
const LIFETIME_WEIGHTS: [f64; 7] = [1.0, 0.3, 0.0, 1.0, 0.3, 1.0, 0.0];

/// A trial's cost grows with the round's uses, so a long round gets fewer.
const USES_TRIED: usize = 400_000;
const LEAST_TRIALS: usize = 3;
const MOST_TRIALS: usize = 120;

/// The search ends with a round that takes at most this many times as long as its kernels.
const GOOD_ENOUGH: f64 = 1.006;

/// The cost of a move that hides behind kernels, as a part of its time. It keeps a plan from moving much to gain little.
const HIDDEN_MOVE_COST: f64 = 0.05;

/// A new layout must save its own cost within this many rounds.
const PAYBACK_ROUNDS: f64 = 32.0;

/// Where a tensor lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spot {
    pub block: usize,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Copy the tensor to the host. It leaves once its place is needed.
    WriteOut,
    Fetch(Spot),
    /// Take the tensor from any other place, since the next call overwrites it there.
    Vacate(Spot),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Move {
    /// The call before which it is queued.
    pub call: usize,
    pub tensor: usize,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// The sizes of the blocks.
    pub blocks: Vec<u64>,
    /// For each use, the place of its tensor.
    pub spots: Vec<Option<Spot>>,
    /// In the order in which they are queued.
    pub moves: Vec<Move>,
    stays: Vec<Stay>,
    cost: f64,
}

fn cost_of(outcome: &Outcome, round: &Round, machine: &Machine) -> f64 {
    if machine.moves_overlap {
        outcome.times.period + HIDDEN_MOVE_COST * outcome.move_nanos
    } else {
        round.nanos.iter().sum::<f64>() + outcome.move_nanos
    }
}

/// The best plan that was found. `None` if the round fits as it is, or if some call found no places for its operands.
pub(crate) fn plan(round: &Round, machine: &Machine, is_wanted: impl Fn() -> bool) -> Option<Plan> {
    let chains = &Chains { is_wanted: &is_wanted, ..Chains::new(round) };
    let peak_bytes = resident_bytes(chains, &vec![false; round.uses.len()]).into_iter().max()?;
    if peak_bytes <= machine.capacity_bytes {
        return None;
    }
    let unhindered = Times::new(round, |_| 0.0);
    let trials = (USES_TRIED / round.uses.len()).clamp(LEAST_TRIALS, MOST_TRIALS);
    let mut best = None::<(Plan, Times)>;
    for trial in (0..trials).take_while(|_| is_wanted()) {
        let pick = |values: &[f64]| values[trial % values.len()];
        let stalled = best.as_ref().map_or(&unhindered, |(_, times)| times);
        let (fill, speed, stall_share) = if machine.moves_overlap {
            (pick(&FILLS), pick(&LINK_SPEEDS), pick(&STALL_SHARES))
        } else {
            (pick(&FILLS), f64::INFINITY, 1.0)
        };
        let times = &Times::new(round, |call| stall_share * stalled.stall_after(call));
        let capacity_bytes = (machine.capacity_bytes as f64 * fill) as u64;
        let mut evicted = evictions::choose(chains, machine, times, (capacity_bytes, speed));
        let Some(stays) = pack((chains, machine, times), &mut evicted, pick(&LIFETIME_WEIGHTS))
        else {
            continue;
        };
        let outcome = simulate(chains, machine, &stays);
        if best.as_ref().is_none_or(|(best, _)| cost_of(&outcome, round, machine) < best.cost) {
            best = Some((Plan::new(chains, machine, stays, &outcome), outcome.times));
        }
        let is_good = |(_, times): &(Plan, Times)| times.period <= GOOD_ENOUGH * unhindered.period;
        if trial + 1 >= LEAST_TRIALS && machine.moves_overlap && best.as_ref().is_some_and(is_good)
        {
            break;
        }
    }
    best.map(|(plan, _)| plan)
}

impl Plan {
    fn new(chains: &Chains<'_>, machine: &Machine, stays: Vec<Stay>, outcome: &Outcome) -> Self {
        let (uses, block_bytes) = (&chains.round.uses, machine.block_bytes);
        let spot = |stay: &Stay| Spot {
            block: (stay.offset / block_bytes) as usize,
            offset: stay.offset % block_bytes,
        };
        let mut spots = vec![None; uses.len()];
        for stay in &stays {
            let next = |&index: &usize| (index != stay.last).then(|| chains.next[index]);
            for index in std::iter::successors(Some(stay.first), next) {
                spots[index] = (chains.effect(index) != Effect::Free).then(|| spot(stay));
            }
        }
        let step = |&(call, index): &(usize, usize), action| Move {
            call,
            tensor: uses[stays[index].first].tensor,
            action,
        };
        let write_outs = outcome.write_outs.iter().map(|it| step(it, Action::WriteOut));
        let returns = outcome.returns.iter().map(|it| {
            let stay = &stays[it.1];
            step(
                it,
                if stay.is_fetched {
                    Action::Fetch(spot(stay))
                } else {
                    Action::Vacate(spot(stay))
                },
            )
        });
        let mut moves = Vec::from_iter(write_outs.chain(returns));
        moves.sort_by_key(|it| it.call);
        let starts = (0..machine.capacity_bytes.div_ceil(block_bytes)).map(|it| it * block_bytes);
        Self {
            blocks: starts.map(|start| block_bytes.min(machine.capacity_bytes - start)).collect(),
            spots,
            moves,
            stays,
            cost: cost_of(outcome, chains.round, machine),
        }
    }

    /// The same evictions and places, with the moves queued for other times. A new layout would move every tensor once more, so
    /// `other` is taken instead only if it soon makes up for that.
    pub fn retimed_or(self, other: Option<Self>, round: &Round, machine: &Machine) -> Self {
        let chains = &Chains::new(round);
        let outcome = simulate(chains, machine, &self.stays);
        let retimed = Self::new(chains, machine, self.stays, &outcome);
        let layout_nanos = machine.to_host.nanos(machine.capacity_bytes)
            + machine.to_device.nanos(machine.capacity_bytes);
        other
            .filter(|other| (retimed.cost - other.cost) * PAYBACK_ROUNDS > layout_nanos)
            .unwrap_or(retimed)
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn tensors_that_are_resident_together_never_share_bytes() {
    use super::round::{Link, Use};

    for seed in 0..40 {
        let (mut random, mut round) = (fastrand::Rng::with_seed(seed), Round::default());
        round.sizes = (0..random.usize(6..30)).map(|_| 64 * random.u64(1..20)).collect();
        for call in 0..random.usize(10..60) {
            let mut tensors = Vec::from_iter(0..round.sizes.len());
            random.shuffle(&mut tensors);
            for &tensor in &tensors[..random.usize(1..4)] {
                let effect = [Effect::Read, Effect::Write, Effect::Overwrite][random.usize(..3)];
                round.uses.push(Use { tensor, effect, call });
            }
            round.nanos.push(random.f64() * 1e4);
        }
        let link = Link { latency_nanos: 100.0, nanos_per_byte: 4.0 * random.f64() };
        let (capacity_bytes, block_bytes) = (64 * 80, 64 * random.u64(30..90));
        let machine = Machine {
            capacity_bytes,
            block_bytes,
            to_host: link,
            to_device: link,
            moves_overlap: seed % 2 == 0,
        };
        let chains = Chains::new(&round);
        let Some(plan) = plan(&round, &machine, || true) else {
            assert!(
                resident_bytes(&chains, &vec![false; round.uses.len()])[0] <= capacity_bytes,
                "seed {seed}"
            );
            continue;
        };
        let mut holders = vec![rangemap::RangeSet::new(); chains.calls()];
        for (index, used) in round.uses.iter().enumerate() {
            let (Spot { block, offset }, len_bytes) =
                (plan.spots[index].unwrap(), chains.size(index));
            assert!(offset + len_bytes <= plan.blocks[block], "seed {seed}");
            let stays = plan.stays.iter().all(|stay| stay.is_permanent || stay.last != index);
            assert!(!stays || plan.spots[chains.next[index]] == plan.spots[index], "seed {seed}");
            for call in used.call..used.call + if stays { chains.distance(index) } else { 1 } {
                let (taken, bytes) = (
                    &mut holders[call % chains.calls()],
                    (block, offset)..(block, offset + len_bytes),
                );
                assert!(!taken.overlaps(&bytes), "seed {seed}");
                taken.insert(bytes);
            }
        }
    }
}
