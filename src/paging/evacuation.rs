//! Carries out a compaction. Its caller needs the old places, so it waits for the copies (M3).

use std::ops::Range;

use super::holding::Held;
use super::host_room::Direction;
use super::mover::{Mover, Patience};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::HostBytes;
use crate::kernel::Access;
use crate::pool::{Arena, BlockSize, ChunkId, Search};
use crate::schedule::Use;
use crate::space::BufferId;
use crate::sync::Arc;

/// What a mover does within the device. It writes its first use, which is not empty.
pub(crate) enum Command {
    Copy([Use; 2]),
    /// From this far into an spilled segment.
    Write(Use, Arc<HostBytes>, u64),
    Zero(Use),
}

impl Command {
    fn uses(&self) -> &[Use] {
        match self {
            Self::Copy(uses) => uses,
            Self::Write(to, ..) | Self::Zero(to) => std::slice::from_ref(to),
        }
    }
}

/// An allocation, and the chunk that has been taken for it.
type Move<'a> = (Held<'a>, ChunkId);

impl<'a> Mover<'a> {
    /// Empties a part of a block. Its allocations go to gaps elsewhere, or to a new block of just their size.
    /// If the budget does not allow that yet, they wait on the host until their old space is free, or with
    /// `release` until their block is gone.
    pub fn evacuate(&mut self, block: BufferId, bytes: Range<u64>, release: bool) -> Result<()> {
        self.wait_until_idle(|session| session.add_written(block, bytes.clone()))?;
        let (owners, blocked) = self.between_calls(|heap| heap.hold_run(block, bytes));
        let (arena, patience) = (self.heap.arena_of(block), self.patience);
        let staged = self.clear_out(owners, arena);
        blocked.into_iter().for_each(|chunk| self.heap.release_chunk(chunk));
        let restored = staged.and_then(|staged| {
            if release || !self.heap.limits().share_blocks {
                self.release_empty_blocks()?;
            }
            self.bring_back(staged, arena)
        });
        self.patience = patience;
        restored
    }

    /// Moves each allocation elsewhere on the device, or else to the host. Returns those on the host. They must not be
    /// left there, so then the mover waits in place from here on.
    fn clear_out(&mut self, mut owners: Vec<Held<'a>>, arena: Arena) -> Result<Vec<Held<'a>>> {
        self.await_transfers(owners.iter().map(|held| held.mapping.base), Direction::ToDevice)?;
        owners.retain(Held::is_in_place);
        owners.sort_by_key(|held| std::cmp::Reverse(held.padded_bytes));
        let (moves, left) = self.take_chunks(owners, arena);
        self.copy_within_device(&moves)?;
        let mut left = left?;
        if left.is_empty() {
            return Ok(left);
        }
        self.make_host_room(&left, self.exchanged_bytes)?;
        self.wait_until_idle(|session| {
            left.iter().for_each(|held| session.add_use(Use::of_move(held.mapping, Access::Write)))
        })?;
        self.patience = Patience::Stays;
        self.move_to_host(&left, false)?;
        left.retain(Held::is_live);
        Ok(left)
    }

    fn bring_back(&mut self, staged: Vec<Held<'a>>, arena: Arena) -> Result<()> {
        if staged.is_empty() {
            return Ok(());
        }
        let ((moves, left), mut queued) = (self.take_chunks(staged, arena), Ok(()));
        for (held, chunk) in &moves {
            queued = queued.and(self.bring_in(held, *chunk, false));
        }
        queued.and(self.await_transfers(
            moves.iter().map(|(held, _)| held.mapping.base),
            Direction::ToDevice,
        ))?;
        if !left?.is_empty() {
            let message = "could not allocate a new block after releasing one of the same size";
            let refusal = self.growth.refusal.take();
            let error = refusal.unwrap_or_else(|| Error::new(ErrorKind::OutOfMemory, message));
            return Err(error.context("some memory waits on the host"));
        }
        self.heap.drop_copies_beyond_budget();
        Ok(())
    }

    /// Takes chunks in gaps and in one new block, and also returns the allocations that found none. All are taken
    /// before anything moves, or the space that one allocation leaves could go to the next.
    fn take_chunks(
        &mut self,
        owners: Vec<Held<'a>>,
        arena: Arena,
    ) -> (Vec<Move<'a>>, Result<Vec<Held<'a>>>) {
        let (mut moves, limits) = (Vec::new(), self.heap.limits());
        let mut others = Vec::new();
        for held in owners {
            let own = match limits.is_dedicated(held.padded_bytes) || !limits.share_blocks {
                true => self.growth.add_block(held.padded_bytes, arena, BlockSize::Exact),
                false => Ok(None),
            };
            match own {
                Ok(Some(chunk)) => moves.push((held, chunk)),
                Ok(None) => others.push(held),
                Err(error) => return (moves, Err(error)),
            }
        }
        let mut left = self.take_gaps(others, &mut moves);
        let sizes =
            left.iter().map(|held| held.padded_bytes.max(1).next_multiple_of(limits.alignment));
        let added = match sizes.sum() {
            0 => Ok(None),
            padded_bytes => self.growth.add_block(padded_bytes, arena, BlockSize::Exact),
        };
        if let Ok(Some(chunk)) = added {
            self.heap.release_chunk(chunk);
            left = self.take_gaps(left, &mut moves);
        }
        (moves, added.map(|_| left))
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

    /// After a failure everything is where it was.
    fn copy_within_device(&mut self, moves: &[Move<'_>]) -> Result<()> {
        let written = moves.iter().filter(|(held, _)| held.is_written);
        let copies = Vec::from_iter(written.map(|(held, chunk)| {
            let to = Use::of_move(self.heap.mapping_in(held, *chunk), Access::Write);
            Command::Copy([to, Use::of_move(held.mapping, Access::Read)])
        }));
        let copied = self.run(&copies);
        self.between_calls(|heap| {
            for (held, chunk) in moves {
                match copied {
                    Ok(()) => heap.commit_move(held, *chunk, held.is_due),
                    Err(_) => heap.release_chunk(*chunk),
                }
            }
        });
        let moved_bytes: u64 = copies.iter().map(|copy| copy.uses()[0].mapping.len_bytes).sum();
        copied.map(|()| self.heap.count(|traffic| traffic.moved_bytes += moved_bytes))
    }

    /// Queues commands on held memory and taken chunks. When this returns they have all ended.
    pub fn run(&mut self, commands: &[Command]) -> Result<()> {
        if commands.is_empty() {
            return Ok(());
        }
        self.wait_until_idle(|session| {
            commands.iter().flat_map(Command::uses).for_each(|&it| session.add_use(it))
        })?;
        let pager = self.growth.pager;
        let timeline = match &mut self.growth.copy_queues.within_device {
            Some(timeline) => timeline,
            none => none.insert(pager.open_copy_queue()?),
        };
        let queued = commands.iter().try_for_each(|command| {
            let (mut session, len_bytes) =
                (pager.scheduler.session(), command.uses()[0].reach.stated_bytes());
            command.uses().iter().for_each(|&used| session.add_use(used));
            // SAFETY: what is read is held and what is written is taken, so both stay (M2), and they are apart. The
            // host's bytes are a landed copy, which the command keeps until after the wait below.
            session.submit(timeline, |queue, at| unsafe {
                match command {
                    Command::Copy(_) => queue.copy(at[0], at[1], len_bytes),
                    Command::Write(_, bytes, start) => queue
                        .write(at[0], bytes.as_mut_ptr().add(*start as usize), len_bytes as usize)
                        .map(drop),
                    Command::Zero(_) => queue.fill(at[0], &[0], len_bytes),
                }
            })
        });
        let finished = pager.waiting(|| pager.scheduler.sync(timeline));
        finished.and(queued).map_err(|error| pager.cannot_move(error))
    }
}
