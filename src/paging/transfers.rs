//! Queues the copies between the device and the host.

use std::collections::HashSet;

use super::holding::Held;
use super::mover::{Mover, Obstacle, Step, cannot_move};
use super::relocation::Purpose;
use crate::error::{Error, ErrorKind};
use crate::heap::{Direction, HostBytes, HostCopy, Location, Medium, Stored, Transfer};
use crate::kernel::Access;
use crate::plan::Sample;
use crate::pool::ChunkId;
use crate::schedule::{Operation, Session, Use};
use crate::space::Mapping;
use crate::sync::{Arc, without_waiting};

/// A driver may copy ordinary memory within the call, under the schedule lock. So such a transfer goes in slices of this size, and
/// other threads get the lock between them.
const SLICE_BYTES: u64 = if cfg!(loom) { 4 } else { 4 << 20 };

fn use_of(transfer: &Transfer) -> Use {
    let is_written = transfer.direction == Direction::ToDevice;
    Use::of_move(transfer.mapping, if is_written { Access::Write } else { Access::Read })
}

impl<'a> Mover<'a> {
    /// Queues the transfer of a held allocation, whose place on the device is its own or a chunk that has been taken.
    /// Returns the session, in which the caller records that. `None` if `is_needed` no longer holds.
    fn queue(
        &mut self,
        (transfer, operation): (Transfer, Operation<'_>),
        is_needed: impl Fn() -> bool,
    ) -> Step<Option<Session<'a>>> {
        let (heap, scheduler) = (self.heap, self.scheduler);
        let is_ordinary = transfer.memory.stored().is_some_and(|it| !it.is_locked());
        let may_block = is_ordinary
            && (scheduler.capabilities.blocking_transfers
                || heap.lock().residency.lacks_locked_memory);
        if may_block {
            self.wait_until_idle([use_of(&transfer)])?;
        }
        let obstacles =
            if self.keeps_order { None } else { Some(self.conflicts_of([use_of(&transfer)])?) };
        let wants_times = self.ask_planner(|planner| planner.wants_times()) == Some(true);
        let open = || Self::open_copy_queue(scheduler);
        let copy_queue =
            self.growth.copy_queues.choose(transfer.direction, obstacles.as_deref(), open)?;
        let Mapping { base, len_bytes, .. } = transfer.mapping;
        let (is_timed, mut start) = (wants_times && transfer.memory.stored().is_some(), 0);
        loop {
            let end = if may_block { len_bytes.min(start + SLICE_BYTES) } else { len_bytes };
            let mut session = scheduler.session();
            if !is_needed() {
                return Ok(None);
            }
            session.add_use(use_of(&transfer).part(start, end - start));
            let sample = Sample::Move(end - start, transfer.direction == Direction::ToDevice);
            session.take_sample(is_timed.then_some(sample));
            let fence = session.submit(&copy_queue.timeline, operation, |queue, at| {
                // SAFETY: the place lies in a live block, and the host copy is as long. The scheduler keeps the copy until the
                // transfer has completed, and meanwhile nothing else reads a copy that is being filled, or writes any. A place is as
                // far past the alignment as its address, and no pattern is longer than that.
                without_waiting(|| unsafe {
                    match (transfer.direction, transfer.memory.stored()) {
                        (Direction::ToHost, Some(stored)) => {
                            let first = stored.as_mut_ptr().add(start as usize);
                            queue.read(first, at[0], (end - start) as usize)
                        }
                        _ => {
                            transfer.memory.write_to((queue, at[0]), base, base + start..base + end)
                        }
                    }
                })
            });
            let fence = fence.map_err(|error| cannot_move(heap, error))?;
            if end == len_bytes {
                copy_queue.latest =
                    Some(session.add_transfer(&copy_queue.timeline, transfer, fence));
                return Ok(Some(session));
            }
            let receipt = session.receipt(&copy_queue.timeline);
            drop(session);
            scheduler
                .complete_alone(&receipt, &*fence)
                .map_err(|error| cannot_move(heap, error))?;
            start = end;
        }
    }

    /// Queues a copy to the host of each allocation that has none there. They stay resident, and a write voids the copy.
    pub(super) fn write_out(&mut self, leaving: &[Held<'_>], purpose: Purpose) -> Step<()> {
        let heap = self.heap;
        self.make_host_room(leaving, self.exchanged_bytes)?;
        let operation =
            if purpose == Purpose::Paging { Operation::Spill } else { Operation::Stage };
        let has_folder = self.folder().is_some();
        for held in leaving.iter().filter(|held| held.lacks_copy(&heap.lock())) {
            let Mapping { record, len_bytes, .. } = held.mapping;
            let stored = if has_folder {
                let wait = heap.lock().note_leaving(record);
                self.find_host_memory(len_bytes, wait)?
            } else {
                Some(self.take_host_bytes(len_bytes)?)
            };
            let is_copied = match stored {
                Some(stored) => self.copy_to_memory(held, stored, operation)?,
                None => self.copy_to_folder(held, operation)?,
            };
            if is_copied && purpose == Purpose::Paging {
                heap.lock().note_paged(&heap.table, Direction::ToHost, &held.mapping.addresses());
            }
        }
        Ok(())
    }

    /// Queues a copy of a held allocation, and returns whether it lacked one.
    fn copy_to_memory(
        &mut self,
        held: &Held<'_>,
        stored: Stored,
        operation: Operation<'_>,
    ) -> Step<bool> {
        let (heap, mapping, memory) =
            (self.heap, held.mapping, Arc::new(HostBytes::Stored(stored)));
        let transfer = Transfer { direction: Direction::ToHost, mapping, memory: memory.clone() };
        // If the allocation's own arrival fails meanwhile, it has a copy again, and no longer this place.
        let Some(_session) = self.queue((transfer, operation), || held.lacks_copy(&heap.lock()))?
        else {
            return Ok(false);
        };
        let mut state = heap.lock();
        let location = state.records[mapping.record].location().with_copy(HostCopy::InTransfer);
        state.set_location(mapping.record, location, Some(memory));
        state.begin_transfer(mapping.len_bytes);
        Ok(true)
    }

    /// Frees the chunks of all, once their bytes are on the host. A failure loses nothing.
    pub fn move_to_host(&mut self, leaving: &[Held<'_>], purpose: Purpose) -> Step<()> {
        self.write_out(leaving, purpose)?;
        self.await_transfers(leaving.iter().map(|held| held.mapping.base), Direction::ToHost)?;
        let session = self.scheduler.session();
        if !leaving.iter().all(|held| held.leave_device(&session)) {
            // Another thread saw the transfer's failure first.
            let error = Error::new(ErrorKind::Execution, "a copy to the host failed");
            return Err(cannot_move(self.heap, error).into());
        }
        self.spilled.extend(leaving.iter().map(|held| held.mapping.addresses()));
        Ok(())
    }

    /// Gives a spilled allocation `chunk`, and queues the arrival of its bytes (M4). A failure releases the chunk.
    pub(super) fn bring_in(&mut self, held: &Held<'_>, chunk: ChunkId) -> Step<()> {
        let heap = self.heap;
        let state = heap.lock();
        let mapping = state.mapping_in(&held.mapping, chunk);
        let copy = state.residency.copy_of(mapping.record);
        drop(state);
        let Some(copy) = copy else {
            held.place(&self.scheduler.session(), &mut heap.lock(), chunk, |location| {
                location.in_chunk(chunk)
            });
            return Ok(());
        };
        let (memory, copy) = if copy.medium() == Medium::Memory {
            (copy, HostCopy::InTransfer)
        } else {
            let staged = self.stage_from_file(held, &copy);
            match staged.inspect_err(|_| heap.lock().pool.release(chunk))? {
                Some(stored) => (Arc::new(HostBytes::Stored(stored)), HostCopy::Complete),
                None => return self.relocate_whole(&[(held, chunk)], Purpose::Paging),
            }
        };
        let is_stored = memory.stored().is_some();
        let operation = if is_stored { Operation::Restore } else { Operation::Refill };
        let transfer = Transfer { direction: Direction::ToDevice, mapping, memory };
        let queued = self.queue((transfer, operation), || true);
        if let Some(session) = queued.inspect_err(|_| heap.lock().pool.release(chunk))? {
            let mut state = heap.lock();
            held.place(&session, &mut state, chunk, |_| Location::Device {
                copy,
                is_arriving: true,
                chunk,
            });
            state.begin_transfer(mapping.len_bytes);
            if is_stored {
                state.note_paged(&heap.table, Direction::ToDevice, &mapping.addresses());
            }
        }
        Ok(())
    }

    /// Waits for the transfers of the allocations at `bases`. Those in the `needed` direction must succeed.
    pub fn await_transfers(
        &self,
        bases: impl IntoIterator<Item = u64>,
        needed: Direction,
    ) -> Step<()> {
        let bases = HashSet::<u64>::from_iter(bases);
        let session = self.scheduler.session();
        let own =
            session.transfers().filter(|(transfer, _)| bases.contains(&transfer.mapping.base));
        let obstacles = Vec::from_iter(own.map(|(transfer, completion)| {
            if transfer.direction == needed {
                Obstacle::Transfer(completion.clone())
            } else {
                Obstacle::AnyOutcome(completion.clone())
            }
        }));
        drop(session);
        self.wait_for(obstacles)
    }
}
