//! Queues the moves between the device and the host.

use std::collections::HashSet;

use super::holding::Held;
use super::host_room::{Direction, Transfer};
use super::mover::{Mover, Obstacle};
use crate::alloc::Pager;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Heap, HostBytes};
use crate::kernel::Access;
use crate::pool::ChunkId;
use crate::schedule::{CopyQueue, Session, Timeline, TimelineKind, Use};

impl Pager {
    pub(crate) fn open_copy_queue(&self) -> Result<Timeline> {
        self.scheduler.open(TimelineKind::Internal, || self.backend.create_queue())
    }

    /// Queues a transfer of a held allocation, whose place on the device is its own or a chunk that has been taken.
    fn queue(
        &self,
        session: &mut Session<'_>,
        copy_queue: &mut CopyQueue,
        transfer: Transfer,
    ) -> Result<()> {
        let (host, len_bytes) = (transfer.memory.as_mut_ptr(), transfer.mapping.len_bytes as usize);
        session.add_use(use_of(&transfer));
        // SAFETY: the place lies in a live block, and the host's copy is as long. The scheduler keeps that until the
        // transfer has landed, and meanwhile nothing else reads a copy that is being filled, or writes any.
        let fence = session.submit(&copy_queue.timeline, |queue, at| unsafe {
            match transfer.direction {
                Direction::ToHost => queue.read(host, at[0], len_bytes),
                Direction::ToDevice => queue.write(at[0], host, len_bytes),
            }
        });
        let fence = fence.map_err(|error| self.cannot_move(error))?;
        copy_queue.latest = Some(session.add_transfer(&copy_queue.timeline, transfer, fence));
        Ok(())
    }
}

fn use_of(transfer: &Transfer) -> Use {
    let is_written = transfer.direction == Direction::ToDevice;
    Use::of_move(transfer.mapping, if is_written { Access::Write } else { Access::Read })
}

impl Mover<'_> {
    /// Queues `transfer` if `is_needed` still holds, and runs `commit` before any other call can see it.
    fn fly(
        &mut self,
        transfer: Transfer,
        is_needed: impl FnOnce(&Heap) -> bool,
        commit: impl FnOnce(&Heap),
    ) -> Result<()> {
        let pager = self.growth.pager;
        if pager.has_blocking_transfers {
            self.wait_until_idle(|session| session.add_use(use_of(&transfer)))?;
        }
        let mut session = self.session();
        session.add_use(use_of(&transfer));
        let obstacles = session.obstacles_of_move();
        drop(session);
        let copy_queue = self
            .growth
            .copy_queues
            .choose(transfer.direction, &obstacles?, || pager.open_copy_queue())?;
        let mut session = pager.scheduler.session();
        if is_needed(self.heap) {
            pager.queue(&mut session, copy_queue, transfer)?;
            commit(self.heap);
        }
        Ok(())
    }

    /// Queues a copy to the host of each that has none there. They stay resident, and a write makes the copy void.
    pub fn write_out(&mut self, leaving: &[Held<'_>], is_spill: bool) -> Result<()> {
        let heap = self.heap;
        self.make_host_room(leaving, self.exchanged_bytes)?;
        for held in leaving.iter().filter(|held| heap.lacks_copy(held)) {
            let (mapping, len_bytes) = (held.mapping, held.mapping.len_bytes);
            let memory = HostBytes::new(len_bytes)?;
            let transfer =
                Transfer { direction: Direction::ToHost, mapping, memory: memory.clone() };
            // If its own arrival fails meanwhile, it has a copy again, and no longer this place.
            self.fly(
                transfer,
                |heap| heap.lacks_copy(held),
                |heap| {
                    heap.note_departure(held, memory);
                    heap.count(|traffic| {
                        traffic.spilled_bytes += if is_spill { len_bytes } else { 0 }
                    });
                },
            )?;
        }
        Ok(())
    }

    /// Frees the chunks of all, once their bytes are on the host. A failure loses nothing.
    pub fn move_to_host(&mut self, leaving: &[Held<'_>], is_spill: bool) -> Result<()> {
        self.write_out(leaving, is_spill)?;
        self.await_transfers(leaving.iter().map(|held| held.mapping.base), Direction::ToHost)?;
        if self.between_calls(|heap| leaving.iter().all(|held| heap.commit_eviction(held))) {
            self.spilled.extend(leaving.iter().map(|held| held.mapping.addresses()));
            return Ok(());
        }
        // Another thread saw it complete_transfers first.
        let error = Error::new(ErrorKind::Execution, "a copy to the host failed");
        Err(self.growth.pager.cannot_move(error))
    }

    /// Gives an spilled allocation `chunk`, and queues the arrival of its bytes (M4). A failure releases the chunk.
    pub fn bring_in(&mut self, held: &Held<'_>, chunk: ChunkId, is_spill: bool) -> Result<()> {
        let heap = self.heap;
        let Some(memory) = heap.copy_of(held) else {
            self.between_calls(|heap| heap.commit_move(held, chunk, false));
            return Ok(());
        };
        let mapping = heap.mapping_in(held, chunk);
        let transfer = Transfer { direction: Direction::ToDevice, mapping, memory };
        let queued = self.fly(
            transfer,
            |_| true,
            |heap| {
                heap.note_arrival(held, chunk);
                heap.count(|traffic| match is_spill {
                    true => traffic.restored_bytes += mapping.len_bytes,
                    false => traffic.moved_bytes += mapping.len_bytes,
                });
            },
        );
        queued.inspect_err(|_| heap.release_chunk(chunk))
    }

    /// Waits for the transfers of the allocations at `bases`. Those in the `needed` direction must succeed.
    pub fn await_transfers(
        &mut self,
        bases: impl IntoIterator<Item = u64>,
        needed: Direction,
    ) -> Result<()> {
        let (bases, session) = (HashSet::<u64>::from_iter(bases), self.session());
        let own =
            session.transfers().filter(|(transfer, _)| bases.contains(&transfer.mapping.base));
        let completions =
            Vec::from_iter(own.map(|(transfer, completion)| match transfer.direction == needed {
                true => Obstacle::Transfer(completion.clone()),
                false => Obstacle::AnyOutcome(completion.clone()),
            }));
        drop(session);
        self.wait_for(completions)
    }

    /// Makes the copies of `leaving` fit in the host's budget and `extra_bytes`. It drops spare copies, and waits for
    /// those in transfer to become spare.
    pub fn make_host_room(&mut self, leaving: &[Held<'_>], extra_bytes: u64) -> Result<()> {
        loop {
            let session = self.session();
            let excess_bytes = self.heap.make_host_room(leaving, extra_bytes);
            if excess_bytes == 0 {
                return Ok(());
            }
            let completions = session.transfers().map(|(_, completion)| completion);
            let completion = completions
                .min_by_key(|it| !self.growth.copy_queues.is_clear(it.receipt.timeline()))
                .cloned();
            drop(session);
            match completion {
                Some(completion) => self.wait_for([Obstacle::AnyOutcome(completion)])?,
                None if leaving.iter().all(|held| !self.heap.lacks_copy(held)) => return Ok(()),
                None => {
                    let need = "a move needs room on the host";
                    return Err(self.out_of_memory(need, excess_bytes));
                }
            }
        }
    }
}
