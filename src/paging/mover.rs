//! Copies allocations within the device, to the host and back. `pressure.rs` decides which.
//!
//! A [`Mover`] has the growth lock and closes the pool, so that other threads cannot take the space that it
//! frees. Its commands go on a timeline of its own, and it waits for them (M3). Calls on other memory go on
//! meanwhile, and a call that names a held allocation waits for the growth lock.
//!
//! Work on what must move may be slow. A mover that meets some lets go of everything, waits for that work,
//! and starts again, so that no other thread waits with it.

use std::ops::Range;

use super::growth::{Growth, Which};
use super::pager::Pager;
use crate::backend::host_block::HostBlock;
use crate::backend::{HostMemory, Place, Queue};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Heap, Held};
use crate::kernel::Access;
use crate::pool::{Arena, BlockSize, ChunkId, Search};
use crate::schedule::{Index, Marker, Session, TimelineKind, Use};
use crate::space::BufferId;

pub(super) struct Mover<'a> {
    pub growth: Growth<'a>,
    pub heap: &'a Heap,
    /// Whether it may stop and start again, and the work that it has stopped for.
    may_yield: bool,
    obstacles: Vec<Marker>,
}

/// After this many new starts a mover keeps what it holds while it waits. Otherwise busy streams could hold it
/// off for ever.
const MOST_YIELDS: usize = 8;

/// An allocation, and the chunk that has been taken for it.
type Move<'a> = (Held<'a>, ChunkId);

/// One command of a move. Its uses are the allocation's old place, its new place, or both.
enum Command {
    Copy { from: Use, to: Use },
    Upload { from: *mut u8, to: Use },
    Download { from: Use, to: *mut u8 },
}

impl Pager {
    /// Runs `moves`, and returns its result with a session in which all memory stays where it then is (M1).
    /// `moves` may be run again, and must then go on from what it finds.
    pub(super) fn with_mover<R>(
        &self,
        mut moves: impl FnMut(&mut Mover<'_>) -> Result<R>,
    ) -> Result<(R, Session<'_>)> {
        let mut yields = 0;
        loop {
            let (growth, may_yield) = (self.growth(), yields < MOST_YIELDS);
            let mut mover = Mover { growth, heap: &self.heap, may_yield, obstacles: Vec::new() };
            self.heap.begin_moves();
            let mut session = self.scheduler.session();
            session.begin_moves();
            session.end_quarantine();
            drop(session);

            let outcome = moves(&mut mover);
            let mut session = self.scheduler.session();
            session.end_moves(self.heap.end_moves());
            if mover.obstacles.is_empty() {
                return outcome.map(|result| (result, session));
            }
            drop((session, mover.growth));
            self.await_markers(&mover.obstacles)?;
            yields += 1;
        }
    }
}

impl<'a> Mover<'a> {
    /// Runs `change`, which holds or commits allocations, while no call is between decoding and queueing (M1).
    pub fn between_calls<R>(&self, change: impl FnOnce(&'a Heap) -> R) -> R {
        let _session = self.growth.pager.scheduler.session();
        change(self.heap)
    }

    /// Stops the moves if what `add` puts in a session would wait for work. The error only unwinds to
    /// [`Pager::with_mover`], and leaves everything as a failed move does.
    fn yield_if_busy(&mut self, add: impl FnOnce(&mut Session<'_>)) -> Result<()> {
        if !self.may_yield {
            return Ok(());
        }
        let mut session = self.growth.pager.scheduler.session();
        add(&mut session);
        self.obstacles = session.obstacles()?;
        if self.obstacles.is_empty() { Ok(()) } else { Err(interrupted()) }
    }

    /// Waits for some of the work that keeps retired blocks, and releases those that are then idle. Returns
    /// whether there was any.
    fn await_retired_block(&mut self) -> Result<bool> {
        let scheduler = &self.growth.pager.scheduler;
        let obstacle = scheduler.session().retirement_obstacle(Index::MAX)?;
        match &obstacle {
            Some(marker) if self.may_yield => {
                self.obstacles.push(marker.clone());
                return Err(interrupted());
            }
            Some(marker) => scheduler.await_marker(marker)?,
            None => {}
        }
        // Another thread may have seen work end since the blocks were retired.
        let reserved_bytes = self.heap.counts().reserved_bytes;
        self.growth.release_empty_blocks(Which::Spent);
        Ok(obstacle.is_some() || self.heap.counts().reserved_bytes < reserved_bytes)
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

    /// Empties a part of a block. Its allocations go to gaps elsewhere, or to a new block of just their size.
    /// If the budget does not allow that yet, they wait on the host until their old space is free, or with
    /// `release` until their block is gone.
    pub fn evacuate(&mut self, block: BufferId, bytes: Range<u64>, release: bool) -> Result<()> {
        self.yield_if_busy(|session| session.add_written(block, bytes.clone()))?;
        let (mut owners, blocked) = self.between_calls(|heap| heap.hold_run(block, bytes));
        owners.sort_by_key(|held| std::cmp::Reverse(held.padded_bytes));
        let arena = self.heap.arena_of(block);
        let staged = self.relocate(owners, arena);
        let staged = staged.and_then(|left| self.move_to_host(&left, false).map(|()| left));
        blocked.into_iter().for_each(|chunk| self.heap.release_chunk(chunk));
        let mut staged = staged?;
        staged.retain(Held::is_live);
        // What waits on the host must not be left there, so from here on the mover waits in place.
        let may_yield = self.may_yield;
        self.may_yield &= staged.is_empty();
        let released = if release { self.release_empty_blocks() } else { Ok(()) };
        let left = released.and_then(|()| self.relocate(staged, arena));
        self.may_yield = may_yield;
        if !left?.is_empty() {
            let message = "could not allocate a new block after releasing one of the same size";
            let refusal = self.growth.refusal.take();
            let error = refusal.unwrap_or_else(|| Error::new(ErrorKind::OutOfMemory, message));
            return Err(error.context("some memory waits on the host"));
        }
        self.heap.drop_copies_beyond_budget();
        Ok(())
    }

    /// Moves what it can into gaps and one new block, and returns the rest. All chunks are taken before
    /// anything moves, or the space that one allocation leaves could go to the next.
    fn relocate(&mut self, owners: Vec<Held<'a>>, arena: Arena) -> Result<Vec<Held<'a>>> {
        let (mut moves, alignment) = (Vec::new(), self.heap.limits().alignment);
        let mut left = self.take_gaps(owners, &mut moves);
        let added = match left
            .iter()
            .map(|held| held.padded_bytes.max(1).next_multiple_of(alignment))
            .sum()
        {
            0 => Ok(None),
            padded_bytes => self.growth.add_block(padded_bytes, arena, BlockSize::Exact),
        };
        if let Ok(Some(chunk)) = added {
            self.heap.release_chunk(chunk);
            left = self.take_gaps(left, &mut moves);
        }
        let moved_bytes = self.move_to_device(&moves)?;
        self.heap.count_moved(moved_bytes);
        added.map(|_| left)
    }

    /// Returns the allocations that found no gap.
    fn take_gaps(&self, owners: Vec<Held<'a>>, moves: &mut Vec<Move<'a>>) -> Vec<Held<'a>> {
        let mut left = Vec::new();
        for held in owners {
            match self.heap.take_chunk(Search::LastResort, held.padded_bytes) {
                Some(chunk) => moves.push((held, chunk)),
                None => left.push(held),
            }
        }
        left
    }

    /// Fills each chunk from the host's copy if there is one, and else from the allocation's old place.
    /// Returns the bytes. After a failure everything is where it was.
    pub fn move_to_device(&mut self, moves: &[Move<'_>]) -> Result<u64> {
        let heap = self.heap;
        let written = || moves.iter().filter(|(held, _)| held.is_written);
        let copied = self.run(written().map(|(held, chunk)| {
            let to = Use::of_move(heap.mapping_in(held, *chunk), Access::Write);
            match heap.copy_of(held) {
                Some(from) => Command::Upload { from, to },
                None => Command::Copy { from: Use::of_move(held.mapping, Access::Read), to },
            }
        }));
        self.between_calls(|heap| {
            for (held, chunk) in moves {
                if copied.is_ok() {
                    heap.commit_move(held, *chunk, false)
                } else {
                    heap.release_chunk(*chunk)
                }
            }
        });
        copied.map(|()| written().map(|(held, _)| held.mapping.len_bytes).sum())
    }

    /// Copies to the host what has no current copy there, and frees the chunks of all. After a failure
    /// everything is where it was.
    pub fn move_to_host(&mut self, victims: &[Held<'_>], is_spill: bool) -> Result<()> {
        let new_copy = |held: &Held<'_>| {
            (held.is_written && self.heap.copy_of(held).is_none())
                .then(|| HostBlock::new(held.mapping.len_bytes, 1))
                .transpose()
        };
        let copies: Vec<Option<HostBlock>> = victims.iter().map(new_copy).collect::<Result<_>>()?;
        self.run(victims.iter().zip(&copies).filter_map(|(held, copy)| {
            let from = Use::of_move(held.mapping, Access::Read);
            copy.as_ref().map(|copy| Command::Download { from, to: copy.as_mut_ptr() })
        }))?;
        self.between_calls(|heap| {
            victims
                .iter()
                .zip(copies)
                .for_each(|(held, copy)| heap.commit_eviction(held, copy, is_spill))
        });
        Ok(())
    }

    /// Queues the commands. When this returns they have all ended, whatever the result.
    fn run(&mut self, commands: impl Iterator<Item = Command>) -> Result<()> {
        let commands: Vec<Command> = commands.filter(|command| command.len_bytes() > 0).collect();
        if commands.is_empty() {
            return Ok(());
        }
        self.yield_if_busy(|session| {
            commands.iter().flat_map(Command::uses).for_each(|used| session.add_use(used))
        })?;
        let Pager { scheduler, backend, .. } = self.growth.pager;
        let timeline = match &mut *self.growth.move_timeline {
            Some(timeline) => timeline,
            none => none.insert(scheduler.open(TimelineKind::Internal, || backend.create_queue())?),
        };
        let queued = commands.iter().try_for_each(|command| {
            let mut session = scheduler.session();
            command.uses().for_each(|used| session.add_use(used));
            // SAFETY: the allocation is held and its new chunk is taken, so both places stay (M2), and they
            // are apart. The host's copy is as long as the allocation, and outlives the wait below.
            session.submit(timeline, |queue, places| unsafe { command.enqueue(queue, places) })
        });
        let finished = scheduler.sync(timeline);
        let context = |error: Error| {
            error.context(format_args!("cannot move memory on {}", self.heap.device()))
        };
        finished.and(queued).map_err(context)
    }
}

fn interrupted() -> Error {
    Error::new(ErrorKind::Execution, "a move stopped to wait for queued work")
}

impl Command {
    /// The source comes first.
    fn uses(&self) -> impl Iterator<Item = Use> {
        let uses = match *self {
            Self::Copy { from, to } => [Some(from), Some(to)],
            Self::Upload { to: only, .. } | Self::Download { from: only, .. } => [Some(only), None],
        };
        uses.into_iter().flatten()
    }

    fn len_bytes(&self) -> u64 {
        self.uses().next().map_or(0, |used| used.mapping.len_bytes)
    }

    /// # Safety
    ///
    /// `places` are those of [`Self::uses`], and the host memory stays until the command has ended.
    unsafe fn enqueue(&self, queue: &dyn Queue, places: &[Place]) -> Result<()> {
        let len_bytes = self.len_bytes();
        // SAFETY: the caller vouches for both sides.
        unsafe {
            match *self {
                Self::Copy { .. } => queue.copy(places[1], places[0], len_bytes),
                Self::Upload { from, .. } => {
                    queue.write(places[0], from, len_bytes as usize).map(drop)
                }
                Self::Download { to, .. } => {
                    queue.read(to, places[0], len_bytes as usize).map(drop)
                }
            }
        }
    }
}
