//! The right to move memory, and how its holder waits.
//!
//! A [`Mover`] has the growth lock. One that works for a call also closes the pool, so that other threads cannot take
//! the space that it frees. Calls on other memory go on meanwhile, and a call that names a held allocation waits for
//! the growth lock.
//!
//! Work on what must move may be slow. A mover that meets some lets go of everything, waits for that work,
//! and starts again, so that no other thread waits with it. One that works ahead of need just gives up.

use std::ops::Range;

use crate::alloc::{Growth, Pager, Which, out_of_memory};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Heap;
use crate::pool::{Arena, BlockSize, ChunkId, Search};
use crate::schedule::{Completion, Index, Marker, Session};

/// After this many new starts a mover keeps what it holds while it waits. Otherwise busy streams could hold it
/// off for ever.
const MOST_YIELDS: usize = 32;

/// What a mover does when it must wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    GivesUp,
    Yields,
    Stays,
}

pub(crate) enum Obstacle {
    Work(Marker),
    /// A transfer that must succeed.
    Transfer(Completion),
    /// One that must only be out of the way.
    AnyOutcome(Completion),
}

pub(crate) struct Mover<'a> {
    pub growth: Growth<'a>,
    pub heap: &'a Heap,
    pub patience: Patience,
    /// How far the host's budget may be passed, while a call's operands are about to leave the host.
    pub exchanged_bytes: u64,
    /// Whether it may pass the budget in that way. If the operands then fail to come, the host may stay over its budget.
    pub may_exchange: bool,
    /// The addresses that it has spilled, also before it started again.
    pub spilled: Vec<Range<u64>>,
    /// What it has stopped for.
    obstacles: Vec<Obstacle>,
    pub has_stopped: bool,
}

impl Pager {
    /// Runs `moves`, and returns its result with a session in which no other mover has been at work since (M1).
    /// `moves` may be run again, and must then go on from what it finds.
    pub(crate) fn with_mover<R>(
        &self,
        mut moves: impl FnMut(&mut Mover<'_>) -> Result<R>,
    ) -> Result<(R, Session<'_>)> {
        let (mut yields, mut spilled) = (0, Vec::new());
        loop {
            let growth = self.try_growth().unwrap_or_else(|| self.waiting(|| self.growth()));
            let patience = if yields < MOST_YIELDS { Patience::Yields } else { Patience::Stays };
            let mut mover = Mover::new(growth, patience);
            self.heap.begin_moves();
            let mut session = self.scheduler.session();
            session.begin_moves();
            session.end_quarantine();
            drop(session);

            mover.spilled = spilled;
            let outcome = moves(&mut mover);
            if outcome.is_err() && !mover.has_stopped {
                mover.undo_exchange();
            }
            let mut session = self.scheduler.session();
            session.end_moves(self.heap.end_moves());
            if !mover.has_stopped {
                return outcome.map(|result| (result, session));
            }
            drop((session, mover.growth));
            self.await_obstacles(&mover.obstacles)?;
            (yields, spilled) = (yields + 1, mover.spilled);
        }
    }

    fn await_obstacles(&self, obstacles: &[Obstacle]) -> Result<()> {
        let await_one = |obstacle: &Obstacle| match obstacle {
            Obstacle::Work(marker) => self.scheduler.await_marker(marker),
            Obstacle::Transfer(Completion { receipt, fence })
            | Obstacle::AnyOutcome(Completion { receipt, fence }) => {
                match self.scheduler.complete_alone(receipt, &**fence) {
                    Err(_)
                        if receipt.has_failed() && matches!(obstacle, Obstacle::AnyOutcome(_)) =>
                    {
                        Ok(())
                    }
                    landed => landed.map_err(|error| self.cannot_move(error)),
                }
            }
        };
        self.waiting(|| obstacles.iter().try_for_each(await_one))
    }

    pub(crate) fn cannot_move(&self, error: Error) -> Error {
        error.context(format_args!("cannot move memory on {}", self.heap.device()))
    }
}

impl<'a> Mover<'a> {
    pub fn new(growth: Growth<'a>, patience: Patience) -> Self {
        let pager = growth.pager;
        pager.scheduler.poll_transfers();
        Self {
            growth,
            heap: &pager.heap,
            patience,
            exchanged_bytes: 0,
            may_exchange: true,
            spilled: Vec::new(),
            obstacles: Vec::new(),
            has_stopped: false,
        }
    }

    /// Lets victims take the host's room of `leaving_bytes`, which are about to come to the device. Returns how much they may take.
    pub fn exchange(&mut self, leaving_bytes: u64) -> u64 {
        self.exchanged_bytes = if self.may_exchange { leaving_bytes } else { 0 };
        self.exchanged_bytes
    }

    pub fn session(&self) -> Session<'a> {
        self.growth.pager.scheduler.session()
    }

    /// Runs `change`, which holds or commits allocations, while no call is between decoding and queueing (M1).
    pub fn between_calls<R>(&self, change: impl FnOnce(&'a Heap) -> R) -> R {
        let _session = self.session();
        change(self.heap)
    }

    /// Waits for `obstacles`, or stops the moves for them.
    pub fn wait_for(&mut self, obstacles: impl IntoIterator<Item = Obstacle>) -> Result<()> {
        let obstacles = Vec::from_iter(obstacles);
        if obstacles.is_empty() {
            return Ok(());
        }
        if self.patience == Patience::Stays {
            return self.growth.pager.await_obstacles(&obstacles);
        }
        self.obstacles = obstacles;
        Err(self.stop())
    }

    /// The error only unwinds to the mover's maker, and leaves everything as a failed move does.
    pub fn stop(&mut self) -> Error {
        self.has_stopped = true;
        Error::new(ErrorKind::Execution, "a move stopped to wait for queued work")
    }

    /// Nobody reads the error of a move ahead of need, so that is spared the survey of the heap.
    pub fn out_of_memory(&mut self, need: &str, short_bytes: u64) -> Error {
        match self.patience {
            Patience::GivesUp => Error::new(ErrorKind::OutOfMemory, String::new()),
            _ => out_of_memory(self.heap, need, short_bytes, self.growth.refusal.take()),
        }
    }

    /// Waits for the work that conflicts with what `add` puts in a session.
    pub fn wait_until_idle(&mut self, add: impl FnOnce(&mut Session<'_>)) -> Result<()> {
        let mut session = self.session();
        add(&mut session);
        let obstacles = session.obstacles_of_move();
        drop(session);
        self.wait_for(obstacles?.into_iter().map(Obstacle::Work))
    }

    /// Waits for some of the work that keeps retired blocks, and releases those that are then idle. Returns
    /// whether there was any.
    fn await_retired_block(&mut self) -> Result<bool> {
        let obstacle = self.session().retirement_obstacle(Index::MAX)?;
        let was_busy = obstacle.is_some();
        self.wait_for(obstacle.map(Obstacle::Work))?;
        // Another thread may have seen work end since the blocks were retired.
        let reserved_bytes = self.heap.counts().reserved_bytes;
        self.growth.release_empty_blocks(Which::Spent);
        Ok(was_busy || self.heap.counts().reserved_bytes < reserved_bytes)
    }

    /// Releases every empty block, and waits for their work.
    pub fn release_empty_blocks(&mut self) -> Result<()> {
        self.growth.release_empty_blocks(Which::All);
        while self.await_retired_block()? {}
        Ok(())
    }

    /// A chunk in a gap or in a new block, if there is one without moving anything.
    pub fn fit(&mut self, padded_bytes: u64, arena: Arena) -> Result<Option<ChunkId>> {
        if let Some(chunk) = self.heap.take_chunk(Search::Everywhere, padded_bytes) {
            return Ok(Some(chunk));
        }
        self.growth.release_empty_blocks(Which::All);
        loop {
            self.growth.refusal = None;
            let chunk = self.growth.add_block(padded_bytes, arena, BlockSize::Usual)?;
            let chunk = chunk.or_else(|| self.heap.take_chunk(Search::LastResort, padded_bytes));
            if chunk.is_some() || !self.await_retired_block()? {
                return Ok(chunk);
            }
        }
    }
}
