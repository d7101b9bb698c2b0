//! Watches a device's calls from its first shortage on: finds their loop, has it timed and planned, and plans it again when its
//! times change.

use super::follower::Follower;
use super::job::{Activity, Job};
use super::log::{Log, Touch};
use super::rates::Rate;
use super::round::{Effect, Link, Machine};
use super::search::{Action, Plan, Spot};
use crate::headroom::check_room;
use crate::sync::{ThreadId, current_thread};

/// The log is searched for a loop whenever it has grown by this part, and by at least so many events.
const SEARCHED_PART: usize = 64;
const LEAST_BETWEEN_SEARCHES: usize = if cfg!(loom) { 1 } else { 8 };

/// A planned loop is timed again after this many rounds. That doubles each time that it has been, up to the most.
const LEAST_UNTIMED_ROUNDS: u64 = 4;
const MOST_UNTIMED_ROUNDS: u64 = 32;

/// A loop is planned again when its calls' times or the link's have changed by this part.
const NOTABLE_CHANGE: f64 = 0.15;

/// A layout moves every tensor once, so after one that served fewer rounds than this, the next loop must repeat for longer first.
const WORTHWHILE_ROUNDS: u64 = 2;
const MOST_CAUTION: u32 = 6;

/// Without a clock, a call is taken to last as long as moving its operands would.
const ASSUMED_LINK: Link = Link { latency_nanos: 5e3, nanos_per_byte: 0.1 };

/// More than the memory that a search takes for each use of a round.
const SEARCH_BYTES_PER_USE: usize = 1024;

/// A command whose time the planner wants.
#[derive(Clone, Copy)]
pub(crate) enum Sample {
    /// By the number of its first event.
    Call(u64),
    /// Its bytes, and whether they go to the device.
    Move(u64, bool),
}

/// The memory that a plan may use. Both are multiples of the alignment.
#[derive(Clone, Copy)]
pub(crate) struct Space {
    pub capacity_bytes: u64,
    pub block_bytes: u64,
}

/// What the planner needs of a mover.
pub(crate) enum Chore {
    /// Make blocks of these sizes, and report with [`Planner::note_laid_out`].
    LayOut(Vec<u64>),
    /// Do this to the tensor at a base, and report with [`Planner::finish_move`].
    Move(u64, Action),
}

/// A loop that is being followed. Times count events.
struct Loop {
    follower: Follower,
    since: u64,
    /// While the loop is being timed: the call up to which that must be done.
    timed_until: Option<u64>,
    next_timing: u64,
    untimed_rounds: u64,
    /// The calls' times and the link's rate that the latest search had.
    searched: Option<(Vec<f64>, f64)>,
    /// A plan that waits for its blocks, and when the loop first had one in use.
    offered: Option<Plan>,
    laid_out_at: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Planner {
    log: Log,
    next_search: u64,
    caution: u32,
    followed: Option<Loop>,
    /// The thread that made the loop's latest call. Only it waits for the plan's moves.
    thread: Option<ThreadId>,
    /// Whether a move can run beside a kernel. If not, only bytes matter, and nothing is timed.
    moves_overlap: bool,
    /// To the host, and to the device.
    rates: [Rate; 2],
    /// The latest call whose time is known.
    timed_call: u64,
    job: Option<Job>,
    activity: Activity,
}

impl Planner {
    pub fn new(moves_overlap: bool, activity: Activity) -> Self {
        Self { moves_overlap, activity, ..Self::default() }
    }

    pub fn has_loop(&self) -> bool {
        self.followed.is_some()
    }

    pub fn has_plan(&self) -> bool {
        self.followed.as_ref().is_some_and(|it| it.follower.plan.is_some())
    }

    pub fn wants_times(&self) -> bool {
        self.moves_overlap && self.followed.as_ref().is_none_or(|it| it.timed_until.is_some())
    }

    /// Records a call that has some touches, and returns its sample if its time is wanted. A loop needs no plan if its tensors
    /// have at most `least_bytes`.
    pub fn note_call(&mut self, touches: &[Touch], least_bytes: u64) -> Option<Sample> {
        let number = self.log.end();
        self.log.push(touches)?;
        if let Some(followed) = &mut self.followed {
            let call = followed.follower.follow(self.log.since(number));
            self.log.get_mut(number)?.call = call.map(|it| it as u32);
            self.thread = call.map(|_| current_thread()).or(self.thread);
            if followed.follower.is_lost() {
                self.give_up();
            } else if followed.timed_until.is_none() && number >= followed.next_timing {
                followed.timed_until = Some(number + followed.follower.round.uses.len() as u64);
            }
        } else if number >= self.next_search {
            self.search(least_bytes);
        }
        self.wants_times().then_some(Sample::Call(number))
    }

    /// Whether the tensor at `base` was allocated after memory had become short.
    pub fn saw_allocation(&self, base: u64) -> bool {
        self.log.saw_allocation(base)
    }

    /// Notes that the storage at `base` has changed its size, or has been made of other storage.
    pub fn note_reshaped(&mut self, base: u64) {
        self.log.forget(base);
    }

    fn search(&mut self, least_bytes: u64) {
        let pause = (self.log.len() / SEARCHED_PART).max(LEAST_BETWEEN_SEARCHES);
        self.next_search = self.log.end() + pause as u64;
        let found = check_room(self.log.len() * size_of::<[u64; 8]>()).ok();
        let Some(found) = found.and_then(|()| self.log.find_loop(least_bytes, self.caution)) else {
            return;
        };
        let (end, period) = (self.log.end(), found.round.uses.len() as u64);
        let since = found.since.max(end.saturating_sub(2 * period));
        let mut follower = Follower::new(found);
        for call in 0..follower.round.nanos.len() {
            let uses = follower.uses_of(call).iter();
            let named = uses.filter(|it| !matches!(it.effect, Effect::Allocate | Effect::Free));
            let nanos = named.map(|it| ASSUMED_LINK.nanos(follower.round.sizes[it.tensor])).sum();
            follower.round.nanos[call] =
                if self.rates.iter().any(|it| it.link().is_some()) { 0.0 } else { nanos };
        }
        for number in since..end {
            if let Some(event) = self.log.get_mut(number).filter(|it| it.starts_call) {
                let call =
                    follower.round.uses[((number + 2 * period - end) % period) as usize].call;
                event.call = Some(call as u32);
                event.nanos.into_iter().for_each(|it| follower.round.nanos[call] = it.into());
            }
        }
        self.thread = Some(current_thread());
        self.followed = Some(Loop {
            follower,
            since,
            timed_until: Some(since + period),
            next_timing: u64::MAX,
            untimed_rounds: LEAST_UNTIMED_ROUNDS,
            searched: None,
            offered: None,
            laid_out_at: None,
        });
    }

    /// Stops following the loop, until it is found again.
    pub fn give_up(&mut self) {
        let Some(followed) = self.followed.take() else { return };
        self.job.iter().for_each(Job::cancel);
        if let Some(start) = followed.laid_out_at {
            let rounds = (self.log.end() - start) / followed.follower.round.uses.len() as u64;
            self.caution =
                if rounds < WORTHWHILE_ROUNDS { MOST_CAUTION.min(self.caution + 2) } else { 0 };
            // The old loop would explain the most of the log for a while yet.
            self.next_search = self.log.end() + ((LEAST_BETWEEN_SEARCHES as u64) << self.caution);
        }
    }

    /// `nanos` is `None` on a device that has no clock.
    pub fn note_time(&mut self, sample: Sample, nanos: Option<u64>) {
        match (sample, nanos) {
            (Sample::Move(len_bytes, is_inbound), Some(nanos)) => {
                self.rates[usize::from(is_inbound)].note(len_bytes, nanos)
            }
            (Sample::Move(..), None) => {}
            (Sample::Call(number), _) => {
                self.timed_call = self.timed_call.max(number);
                let Some((event, nanos)) = self.log.get_mut(number).zip(nanos) else { return };
                event.nanos = Some(nanos as f32);
                if let Some((followed, call)) = self.followed.as_mut().zip(event.call)
                    && number >= followed.since
                {
                    followed.follower.round.nanos[call as usize] = nanos as f64;
                }
            }
        }
    }

    /// Starts a search that is due, and takes in the outcome of one that has ended. Returns whether this thread has chores.
    pub fn poll(&mut self, space: impl FnOnce() -> Option<Space>) -> bool {
        if let Some(job) = &self.job {
            if let Some(plan) = (!self.activity.is_running()).then(|| job.outcome()).flatten() {
                let followed = self.followed.as_mut().filter(|_| !job.is_cancelled());
                followed.into_iter().zip(plan).for_each(|(it, plan)| it.take(plan));
                self.job = None;
            }
        } else if let Some(until) = self.followed.as_ref().and_then(|it| it.timed_until)
            && (self.timed_call >= until || !self.moves_overlap)
        {
            self.start_search(space());
        }
        self.followed.as_ref().is_some_and(|it| it.offered.is_some() || it.follower.has_due_moves())
            && self.thread == Some(current_thread())
    }

    fn start_search(&mut self, space: Option<Space>) {
        let Some(followed) = &mut self.followed else { return };
        let round = &followed.follower.round;
        followed.timed_until = None;
        if self.moves_overlap {
            followed.next_timing =
                self.log.end() + followed.untimed_rounds * round.uses.len() as u64;
            followed.untimed_rounds = MOST_UNTIMED_ROUNDS.min(2 * followed.untimed_rounds);
        }
        let [out, back] = self.rates.each_ref().map(Rate::link);
        let [to_host, to_device] =
            [out.or(back), back.or(out)].map(|it| it.unwrap_or(ASSUMED_LINK));
        let rate = to_host.nanos_per_byte + to_device.nanos_per_byte;
        let is_alike = |(nanos, old_rate): &(Vec<f64>, f64)| {
            let change: f64 =
                nanos.iter().zip(&round.nanos).map(|(old, new)| (old - new).abs()).sum();
            change <= NOTABLE_CHANGE * nanos.iter().sum::<f64>()
                && (rate / old_rate - 1.0).abs() <= NOTABLE_CHANGE
        };
        let Some(Space { capacity_bytes, block_bytes }) = space else { return };
        if followed.searched.as_ref().is_some_and(is_alike)
            || check_room(round.uses.len() * SEARCH_BYTES_PER_USE).is_err()
        {
            return;
        }
        followed.searched = Some((round.nanos.clone(), rate));
        let mut machine = Machine {
            capacity_bytes,
            block_bytes,
            to_host,
            to_device,
            moves_overlap: self.moves_overlap,
        };
        let old = followed.follower.plan.clone();
        if let Some(old) = &old {
            (machine.capacity_bytes, machine.block_bytes) =
                (old.blocks.iter().sum(), old.blocks[0]);
        }
        self.job = Job::start(&self.activity, round.clone(), machine, old);
    }

    pub fn next_chore(&mut self) -> Option<Chore> {
        let followed = self.followed.as_mut()?;
        if let Some(plan) = &followed.offered {
            return Some(Chore::LayOut(plan.blocks.clone()));
        }
        followed.follower.next_move(&self.log).map(|(base, action)| Chore::Move(base, action))
    }

    pub fn finish_move(&mut self) {
        self.followed.iter_mut().for_each(|it| it.follower.finish_move());
    }

    /// Puts the offered plan to use if the device has its blocks, and else gives up.
    pub fn note_laid_out(&mut self, has_blocks: bool) {
        let Some(followed) = &mut self.followed else { return };
        followed.laid_out_at.get_or_insert(self.log.end());
        match followed.offered.take() {
            Some(plan) if has_blocks => followed.follower.set_plan(Some(plan)),
            Some(_) => self.give_up(),
            None => {}
        }
    }

    /// The place of the next allocation, if it takes `len_bytes` of a block.
    pub fn spot_for(&self, len_bytes: u64) -> Option<Spot> {
        self.followed.as_ref()?.follower.spot_for(len_bytes)
    }

    /// The place of an operand of the latest call, until [`Self::note_tried`].
    pub fn spot_of(&self, base: u64) -> Option<Spot> {
        self.followed.as_ref()?.follower.wanted.iter().find(|it| it.0 == base).map(|it| it.1)
    }

    pub fn note_tried(&mut self, base: u64) {
        self.followed.iter_mut().for_each(|it| it.follower.wanted.retain(|it| it.0 != base));
    }

    /// Notes that pinned memory has kept a tensor from its place.
    pub fn note_blocked(&mut self) {
        self.followed.iter_mut().for_each(|it| it.follower.note_stray());
    }
}

impl Loop {
    fn take(&mut self, plan: Plan) {
        match &self.follower.plan {
            Some(old) if old.spots == plan.spots => self.follower.plan = Some(plan),
            _ => self.offered = Some(plan),
        }
    }
}
