//! Moves bytes within the device, to the host and back. `room.rs` decides what.
//!
//! A [`Mover`] holds the supply and order locks, and closes the pool to other threads, so that the room
//! it makes is not taken. Its commands go on a queue of its own, and it waits for them (M3).

use std::ops::Range;

use super::Shared;
use crate::backend::{HostMemory, Queue};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Held;
use crate::host_block::HostBlock;
use crate::kernel::Access;
use crate::order::{LaneId, Order};
use crate::pool::{Arena, ChunkId, Search};
use crate::space::BufferId;
use crate::sync::MutexGuard;

pub(super) struct Mover<'a> {
    pub device: &'a Shared,
    /// Taken only by [`Mover::finish`].
    order: Option<MutexGuard<'a, Order>>,
    _supply: MutexGuard<'a, ()>,
    /// What the driver said when it last had no memory, though the budget had.
    pub refusal: Option<Error>,
}

/// An allocation, and the chunk that has been taken for it.
type Move<'a> = (Held<'a>, ChunkId);

impl Shared {
    /// Waits for the device's work first, with no lock held, so that other threads are held up only for
    /// as long as the moves take.
    pub(super) fn mover(&self) -> Result<Mover<'_>> {
        self.heap.check_process()?;
        let markers = self.order.lock().unfinished_work()?;
        for (lane, (marked, fence)) in markers {
            fence.wait()?;
            self.order.lock().note_done(lane, marked);
        }
        let (_supply, order) = (self.supply.lock(), self.order.lock());
        self.heap.lock().pool.is_closed = true;
        Ok(Mover { device: self, order: Some(order), _supply, refusal: None })
    }
}

impl Drop for Mover<'_> {
    fn drop(&mut self) {
        if let Some(order) = &mut self.order {
            order.tracks_residency = self.device.heap.lock().end_moves();
        }
    }
}

impl<'a> Mover<'a> {
    /// Ends the moves, and keeps the lock under which they stay true (M1).
    pub fn finish(mut self) -> MutexGuard<'a, Order> {
        let mut order = self.order.take().expect("it is taken once");
        order.tracks_residency = self.device.heap.lock().end_moves();
        order
    }

    fn order(&mut self) -> &mut Order {
        self.order.as_mut().expect("`finish` ends the mover")
    }

    /// Releases every empty block.
    pub fn give_back(&mut self) -> Result<()> {
        let (heap, order) = (&self.device.heap, self.order());
        order.retire(heap.take_empty_blocks(|_| true));
        while let Some((lane, (marked, fence))) = order.retirement_obstacle(u64::MAX)? {
            fence.wait()?;
            order.note_done(lane, marked);
        }
        for (buffer, len_bytes) in order.take_idle_buffers() {
            drop(buffer);
            heap.lock().pool.note_released(len_bytes);
        }
        Ok(())
    }

    /// Room in a gap or in a new block, if there is any without moving.
    pub fn fit(&mut self, room_bytes: u64, arena: Arena) -> Result<Option<ChunkId>> {
        if let Some(chunk) = self.device.heap.lock().pool.search(Search::Everywhere, room_bytes) {
            return Ok(Some(chunk));
        }
        self.give_back()?;
        self.refusal = None;
        match self.add_block(room_bytes, arena, true)? {
            None if self.refusal.is_some() => self.add_block(room_bytes, arena, false),
            added => Ok(added),
        }
    }

    fn add_block(&mut self, room_bytes: u64, arena: Arena, roomy: bool) -> Result<Option<ChunkId>> {
        let heap = &self.device.heap;
        let Some(plan) = heap.lock().pool.plan(room_bytes, roomy) else { return Ok(None) };
        let headroom = self.device.reserve_block(self.order(), arena);
        match headroom.and_then(|_headroom| self.device.backend.create_buffer(plan.len_bytes)) {
            Ok(buffer) => {
                let id = self.order().add_block(buffer, plan.len_bytes);
                Ok(Some(heap.lock().pool.add_block(id, plan, arena, room_bytes)))
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.refusal = Some(error);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Empties a part of a block, and returns the bytes moved. Its allocations go to gaps elsewhere, or to
    /// a new block of just their size. If the budget has no room for that yet, they wait on the host until
    /// their old room is free, or with `release` until their block is gone.
    pub fn clear(&mut self, block: BufferId, bytes: Range<u64>, release: bool) -> Result<u64> {
        let heap = &self.device.heap;
        let (fences, mut tenants) = heap.claim(block, bytes);
        tenants.sort_by_key(|held| std::cmp::Reverse(held.room_bytes));
        let arena = heap.lock().pool.arena_of(block);
        let before = heap.lock().residency.moved_bytes;
        let staged = self
            .rehouse(tenants, arena)
            .and_then(|left| self.move_to_host(&left, false).map(|()| left));
        fences.into_iter().for_each(|fence| heap.lock().pool.release(fence));
        let mut staged = staged?;
        staged.retain(Held::is_live);
        if release {
            self.give_back()?;
        }
        if !self.rehouse(staged, arena)?.is_empty() {
            let lost = Error::new(
                ErrorKind::OutOfMemory,
                "the driver did not give back what it had just got",
            );
            return Err(self
                .refusal
                .take()
                .unwrap_or(lost)
                .context("some memory waits on the host"));
        }
        let mut state = heap.lock();
        state.shed_spare_copies();
        Ok(state.residency.moved_bytes - before)
    }

    /// Moves what it can into gaps and one new block, and returns the rest. All room is taken before
    /// anything moves, or the room that one leaves could go to the next.
    fn rehouse(&mut self, tenants: Vec<Held<'a>>, arena: Arena) -> Result<Vec<Held<'a>>> {
        let (heap, mut moves) = (&self.device.heap, Vec::new());
        let mut left = self.take_gaps(tenants, &mut moves);
        let alignment = self.device.properties.alignment;
        let room_bytes: u64 =
            left.iter().map(|held| held.room_bytes.max(1).next_multiple_of(alignment)).sum();
        let added =
            if room_bytes > 0 { self.add_block(room_bytes, arena, false) } else { Ok(None) };
        if let Ok(Some(chunk)) = added {
            heap.lock().pool.release(chunk);
            left = self.take_gaps(left, &mut moves);
        }
        let moved_bytes = self.move_to_device(moves)?;
        heap.lock().residency.moved_bytes += moved_bytes;
        added.map(|_| left)
    }

    /// Returns those that found none.
    fn take_gaps(&self, tenants: Vec<Held<'a>>, moves: &mut Vec<Move<'a>>) -> Vec<Held<'a>> {
        let mut left = Vec::new();
        for held in tenants {
            let gap = self.device.heap.lock().pool.search(Search::LastResort, held.room_bytes);
            match gap {
                Some(chunk) => moves.push((held, chunk)),
                None => left.push(held),
            }
        }
        left
    }

    /// Fills each chunk from the host's copy if there is one, and else from the allocation's old room.
    /// Returns the bytes. After a failure everything is where it was.
    pub fn move_to_device(&mut self, moves: Vec<Move<'_>>) -> Result<u64> {
        let heap = &self.device.heap;
        let copied = self.run(&moves, |order, lane, queue, (held, chunk)| {
            let (from, (buffer, offset)) = (held.mapping, heap.spot(held, *chunk));
            let (to, written) = (order.place(buffer, offset), (buffer, Access::Write));
            match heap.copy_of(held) {
                _ if from.len_bytes == 0 => Ok(()),
                // SAFETY: the chunk has room for the copy, which stays until `run` has waited (M2).
                Some(copy) => order.submit(lane, &[written], || unsafe {
                    queue.write(to, copy, from.len_bytes as usize).map(drop)
                }),
                None => {
                    let source = order.place(from.buffer, from.offset);
                    // SAFETY: the old room is held (M2), and the chunk was free, so the two are apart.
                    let copy = || unsafe { queue.copy(to, source, from.len_bytes) };
                    order.submit(lane, &[(from.buffer, Access::Read), written], copy)
                }
            }
        });
        for (held, chunk) in &moves {
            if copied.is_ok() {
                heap.settle(held, *chunk)
            } else {
                heap.lock().pool.release(*chunk)
            }
        }
        copied.map(|()| moves.iter().map(|(held, _)| held.mapping.len_bytes).sum())
    }

    /// Copies to the host what has no current copy there, and gives up the room of all. After a failure
    /// everything is where it was.
    pub fn move_to_host(&mut self, tenants: &[Held<'_>], is_spill: bool) -> Result<()> {
        let heap = &self.device.heap;
        let fresh = |held: &Held<'_>| {
            heap.copy_of(held).is_none().then(|| HostBlock::new(held.mapping.len_bytes, 1))
        };
        let copies: Vec<_> = tenants
            .iter()
            .map(|held| Ok((held, fresh(held).transpose()?)))
            .collect::<Result<_>>()?;
        self.run(&copies, |order, lane, queue, (held, copy)| {
            let from = held.mapping;
            let Some(copy) = copy.as_ref().filter(|_| from.len_bytes > 0) else { return Ok(()) };
            let source = order.place(from.buffer, from.offset);
            // SAFETY: the room is held (M2), and the copy is this long and outlives the wait in `run`.
            let read = || unsafe {
                queue.read(copy.as_mut_ptr(), source, from.len_bytes as usize).map(drop)
            };
            order.submit(lane, &[(from.buffer, Access::Read)], read)
        })?;
        copies.into_iter().for_each(|(held, copy)| heap.vacate(held, copy, is_spill));
        Ok(())
    }

    /// Queues a command for each item. When this returns all have ended, whatever the result.
    fn run<T>(
        &mut self,
        items: &[T],
        enqueue: impl Fn(&mut Order, LaneId, &dyn Queue, &T) -> Result<()>,
    ) -> Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        let (backend, order) = (&self.device.backend, self.order());
        let (lane, queue) = order.own_lane(&**backend)?;
        let queued = items.iter().try_for_each(|item| enqueue(order, lane, &*queue, item));
        let finished = queue.finish();
        order.note_done(lane, order.now());
        let outcome = queue.take_failure().and(queued).and(finished);
        outcome.map_err(|error| {
            error.context(format_args!("cannot move memory on {}", self.device.heap.device))
        })
    }
}
