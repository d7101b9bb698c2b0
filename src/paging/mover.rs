//! The right to move memory, and how its holder waits.
//!
//! A [`Mover`] has the growth lock. One that works for a call also closes the pool, so that other threads cannot take
//! the space that it frees. Calls on other memory go on meanwhile, and a call that uses a held allocation waits for
//! the growth lock.
//!
//! Work on the memory that must move may be slow. A mover that meets such work lets go of everything, waits for it,
//! and starts again, so that no other thread waits with it. A mover that works ahead of need gives up instead.

use std::ops::Range;

use super::pager::Pager;
use crate::alloc::{Allocator, Growth, out_of_memory};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Heap, State};
use crate::schedule::{Completion, Marker, Scheduler, Session, Timeline, TimelineKind, Use};
use crate::trace::Cause;

/// After this many new starts a mover keeps its locks while it waits. Otherwise busy streams could hold it off for ever.
const MOST_YIELDS: usize = 32;

/// How a mover waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitPolicy {
    GiveUp,
    /// Let go of everything, wait, and start again.
    Yield,
    /// Wait in place.
    Block,
}

pub(crate) enum Obstacle {
    Work(Marker),
    /// A transfer that must succeed.
    Transfer(Completion),
    /// A transfer that must only be out of the way.
    AnyOutcome(Completion),
}

/// Why a mover did not finish. In each case every byte is where it was, or on the host.
pub(crate) enum Interrupt {
    /// The mover would have to wait for these, and its policy does not allow that.
    Wait(Vec<Obstacle>),
    /// There is no memory. These become the arguments of [`out_of_memory`] only if a caller is to see the error.
    NoRoom {
        need: String,
        short_bytes: u64,
        refusal: Option<Box<Error>>,
    },
    Failed(Error),
}

/// The outcome of a mover's step.
pub(crate) type Step<T> = Result<T, Interrupt>;

impl Interrupt {
    pub fn is_out_of_memory(&self) -> bool {
        match self {
            Self::Wait(_) => false,
            Self::NoRoom { .. } => true,
            Self::Failed(error) => error.kind() == ErrorKind::OutOfMemory,
        }
    }
}

impl From<Error> for Interrupt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(crate) struct Mover<'a> {
    pub growth: Growth<'a>,
    pub heap: &'a Heap,
    pub scheduler: &'a Scheduler,
    pub policy: WaitPolicy,
    /// How far the host's budget may be passed, while a call's operands are about to leave the host.
    pub exchanged_bytes: u64,
    /// Whether the budget may be passed in that way. If the operands then fail to come, the host may stay over it.
    pub may_exchange: bool,
    /// Whether its transfers are the plan's, which must take the link in the order in which they are queued.
    pub keeps_order: bool,
    /// The addresses that this mover has spilled, also before it started again.
    pub(super) spilled: Vec<Range<u64>>,
}

impl Pager {
    /// Runs `moves`, and returns its result with a session in which no other mover has been at work since (M1).
    /// `moves` may be run again, and must then go on from the state that it finds.
    pub fn with_mover<R>(
        &self,
        mut moves: impl FnMut(&mut Mover<'_>) -> Step<R>,
    ) -> Result<(R, Session<'_>)> {
        let Self { heap, allocator, .. } = self;
        let _wait = heap.wait(Cause::Paging);
        let (mut yields, mut spilled) = (0, Vec::new());
        loop {
            let growth =
                allocator.try_growth().unwrap_or_else(|| allocator.waiting(|| allocator.growth()));
            let policy = if yields < MOST_YIELDS { WaitPolicy::Yield } else { WaitPolicy::Block };
            let mut mover = Mover { spilled, ..Mover::new(growth, policy) };
            mover.begin();
            let error = match moves(&mut mover) {
                Ok(result) => return Ok((result, mover.end())),
                Err(Interrupt::Wait(obstacles)) => {
                    drop((mover.end(), mover.growth));
                    await_obstacles(allocator, &obstacles)?;
                    (yields, spilled) = (yields + 1, mover.spilled);
                    continue;
                }
                Err(Interrupt::NoRoom { need, short_bytes, refusal }) => {
                    out_of_memory(heap, &need, short_bytes, refusal.map(|error| *error))
                }
                Err(Interrupt::Failed(error)) => error,
            };
            mover.undo_exchange();
            drop(mover.end());
            return Err(error);
        }
    }

    /// Runs `moves` once, with a mover that gives up where it would wait. It does nothing while a call has a lease.
    pub(super) fn with_mover_at_once(
        &self,
        moves: impl FnOnce(&mut Mover<'_>) -> Step<()>,
    ) -> Step<()> {
        let _wait = self.heap.wait(Cause::Paging);
        let mut mover = Mover::new(self.allocator.growth(), WaitPolicy::GiveUp);
        if !self.scheduler.session().try_begin_moves() {
            return Ok(());
        }
        mover.begin();
        let outcome = moves(&mut mover);
        if outcome.is_err() {
            mover.undo_exchange();
        }
        drop(mover.end());
        outcome
    }
}

fn await_obstacles(allocator: &Allocator, obstacles: &[Obstacle]) -> Result<()> {
    let Allocator { heap, scheduler, .. } = allocator;
    let await_one = |obstacle: &Obstacle| match obstacle {
        Obstacle::Work(marker) => scheduler.await_marker(marker),
        Obstacle::Transfer(Completion { receipt, fence })
        | Obstacle::AnyOutcome(Completion { receipt, fence }) => {
            match scheduler.complete_alone(receipt, &**fence) {
                Err(_) if receipt.has_failed() && matches!(obstacle, Obstacle::AnyOutcome(_)) => {
                    Ok(())
                }
                outcome => outcome.map_err(|error| cannot_move(heap, error)),
            }
        }
    };
    allocator.waiting(|| obstacles.iter().try_for_each(await_one))
}

pub(super) fn cannot_move(heap: &Heap, error: Error) -> Error {
    error.context(format_args!("cannot move memory on {}", heap.device))
}

impl<'a> Mover<'a> {
    pub(super) fn new(growth: Growth<'a>, policy: WaitPolicy) -> Self {
        let Allocator { heap, scheduler, .. } = growth.allocator;
        scheduler.poll_transfers();
        Self {
            growth,
            heap,
            scheduler,
            policy,
            exchanged_bytes: 0,
            may_exchange: true,
            keeps_order: false,
            spilled: Vec::new(),
        }
    }

    /// Closes the pool, and waits for the leases.
    fn begin(&self) {
        let mut state = self.heap.lock();
        state.pool.is_closed = true;
        state.take_over_all(self.heap);
        drop(state);
        let mut session = self.scheduler.session();
        session.begin_moves();
        session.end_quarantine();
    }

    /// Opens the pool again, and tells calls whether to check from now on that their operands are resident.
    fn end(&self) -> Session<'a> {
        self.fit_host_pool();
        let mut session = self.scheduler.session();
        let mut state = self.heap.lock();
        state.pool.is_closed = false;
        state.note_left_on_host();
        state.drop_copies_beyond_budget();
        let checks_residency = self.heap.limits.spills
            || state.residency.host_bytes + state.residency.clean_bytes > 0
            || state.residency.has_left_on_host;
        drop(state);
        session.end_moves(checks_residency);
        session
    }

    /// Lets victims take the host's room of `leaving_bytes`, which are about to come to the device. Returns how much they may take.
    pub fn exchange(&mut self, leaving_bytes: u64) -> u64 {
        self.exchanged_bytes = if self.may_exchange { leaving_bytes } else { 0 };
        self.exchanged_bytes
    }

    /// Runs `change`, which holds or cuts allocations, while no call is between decoding and queueing (M1).
    pub fn between_calls<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let _session = self.scheduler.session();
        change(&mut self.heap.lock())
    }

    /// Waits for `obstacles`, or interrupts the moves for them.
    pub(super) fn wait_for(&self, obstacles: impl IntoIterator<Item = Obstacle>) -> Step<()> {
        let obstacles = Vec::from_iter(obstacles);
        if obstacles.is_empty() {
            Ok(())
        } else if self.policy == WaitPolicy::Block {
            Ok(await_obstacles(self.growth.allocator, &obstacles)?)
        } else {
            Err(Interrupt::Wait(obstacles))
        }
    }

    /// Waits for the work that conflicts with `uses`.
    pub fn wait_until_idle(&self, uses: impl IntoIterator<Item = Use>) -> Step<()> {
        self.wait_for(self.conflicts_of(uses)?.into_iter().map(Obstacle::Work))
    }

    pub(super) fn conflicts_of(&self, uses: impl IntoIterator<Item = Use>) -> Result<Vec<Marker>> {
        let mut session = self.scheduler.session();
        uses.into_iter().for_each(|used| session.add_use(used));
        session.obstacles_of_move()
    }

    pub(super) fn no_room(&mut self, need: &str, short_bytes: u64) -> Interrupt {
        Interrupt::NoRoom {
            need: need.to_owned(),
            short_bytes,
            refusal: self.growth.refusal.take().map(Box::new),
        }
    }

    pub(super) fn open_copy_queue(scheduler: &Scheduler) -> Result<Timeline> {
        scheduler.open(TimelineKind::Internal, || scheduler.create_queue())
    }
}
