//! Makes room by compacting and spilling, and brings spilled operands back.

use std::collections::BinaryHeap;

use super::mover::Mover;
use super::{DEVICE_ARENA, Device, Shared};
use crate::addr::VAddr;
use crate::backend::Addressing;
use crate::error::{ErrorKind, Result};
use crate::heap::{Demand, Granted, Operands, Region};
use crate::kernel::Access;
use crate::order::Order;
use crate::pool::{Arena, ChunkId};
use crate::space::BufferId;
use crate::sync::MutexGuard;

/// A way to make room without spilling.
enum Compaction {
    /// Join the gaps in a part of one block.
    Join(Region),
    /// Give back blocks until the budget has room for a new one.
    Release(Vec<Region>),
}

/// What emptying a block gains towards `wanted_bytes`, for each byte moved, in fixed point.
fn worth(block: &Region, wanted_bytes: u64) -> u128 {
    (u128::from(block.free_bytes().min(wanted_bytes)) << 48) / u128::from(block.used_bytes)
}

impl Device {
    /// Moves allocations out of sparse blocks and gives those back, with all empty ones. It moves at most
    /// `most_bytes`, and returns how many it moved. Addresses stay valid.
    ///
    /// Pinned and adopted memory stays put, and so do real pointers, for which this is [`Device::trim`].
    /// It waits for the device's queued work.
    ///
    /// ```
    /// let device = vaddr::Device::open("opencl")?;
    /// let mut all: Vec<_> = (0..64).map(|_| device.allocate::<u8>(1 << 17)).collect::<Result<_, _>>()?;
    /// all = all.into_iter().step_by(4).collect();
    /// assert!(device.compact(u64::MAX)? > 0);
    /// assert_eq!(device.stats().reserved_bytes, 16 << 17);
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// A driver failure, or `OutOfMemory` if the host has no room to stage a block. No data is lost.
    pub fn compact(&self, most_bytes: u64) -> Result<u64> {
        if self.properties().addressing == Addressing::Real {
            return self.trim().map(|()| 0);
        }
        let mut mover = self.0.mover()?;
        mover.give_back()?;
        let is_sparse = |block: &Region| {
            self.0.limits.block_for(block.used_bytes) + block.bytes.end / 16 <= block.bytes.end
        };
        mover.release_blocks(self.0.heap.whole_blocks(), 0, most_bytes, is_sparse)
    }
}

impl Shared {
    /// The last resort of an allocation.
    pub(super) fn allocate_by_moving(&self, demand: &Demand<'_>, what: &str) -> Result<Granted> {
        let mut mover = self.mover()?;
        let chunk = mover.make_room(demand.room_bytes, demand.arena, &Operands::default(), what)?;
        let mut untaken = Some(chunk);
        let granted = self.heap.allocate(demand, |_| untaken.take());
        untaken.into_iter().for_each(|chunk| self.heap.lock().pool.release(chunk));
        granted.map_err(|_| self.heap.out_of_addresses(demand))
    }

    /// Brings back what a failed compaction has left on the host.
    pub(super) fn recall_stranded(&self) -> Result<()> {
        let (state, mut stranded) = (self.heap.lock(), Vec::new());
        if !state.residency.has_stranded {
            return Ok(());
        }
        self.heap.for_each_tenant(&state, |tenant| {
            stranded.extend(Some(tenant.mapping).filter(|it| it.buffer == BufferId::SPILLED))
        });
        drop(state);
        for mapping in stranded {
            drop(self.order_with(|| [(VAddr::new(mapping.base), Access::Read)])?);
        }
        // This opens the pool also if they have all been freed.
        self.mover().map(drop)
    }

    /// Takes the order lock, with all that `named` lists on the device together.
    #[inline]
    pub(crate) fn order_with<I: IntoIterator<Item = (VAddr, Access)>>(
        &self,
        named: impl FnOnce() -> I,
    ) -> Result<MutexGuard<'_, Order>> {
        self.heap.check_process()?;
        let order = self.order.lock();
        if !order.tracks_residency {
            return Ok(order);
        }
        self.bring_back(order, &named().into_iter().collect::<Vec<_>>())
    }

    #[cold]
    fn bring_back<'a>(
        &'a self,
        order: MutexGuard<'a, Order>,
        named: &[(VAddr, Access)],
    ) -> Result<MutexGuard<'a, Order>> {
        if self.heap.note_uses(named).absent.is_empty() {
            return Ok(order);
        }
        drop(order);
        let mut mover = self.mover()?;
        loop {
            let operands = self.heap.note_uses(named);
            let Some(&base) = operands.absent.first() else { return Ok(mover.finish()) };
            let Some(held) = self.heap.hold(base) else { continue };
            let what =
                format!("an operation needs {} bytes back from the host", operands.absent_bytes);
            let chunk = mover.make_room(held.room_bytes, DEVICE_ARENA, &operands, &what)?;
            let restored_bytes = mover.move_to_device(vec![(held, chunk)])?;
            self.heap.lock().residency.restored_bytes += restored_bytes;
        }
    }
}

impl Mover<'_> {
    /// Finds `room_bytes`, and spills none of `operands` for it. `what` describes the need in an error.
    fn make_room(
        &mut self,
        room_bytes: u64,
        arena: Arena,
        operands: &Operands,
        what: &str,
    ) -> Result<ChunkId> {
        loop {
            // The pool is closed, so this count can only fall.
            let live_before = self.device.heap.lock().live_allocations;
            match self.try_to_make_room(room_bytes, arena, operands, what) {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && self.device.heap.lock().live_allocations < live_before => {}
                outcome => return outcome,
            }
        }
    }

    /// A free on another thread can make this give up too soon.
    fn try_to_make_room(
        &mut self,
        room_bytes: u64,
        arena: Arena,
        operands: &Operands,
        what: &str,
    ) -> Result<ChunkId> {
        let (heap, mut has_compacted) = (&self.device.heap, false);
        let block_bytes = self.device.limits.block_for(room_bytes);
        loop {
            if let Some(chunk) = self.fit(room_bytes, arena)? {
                return Ok(chunk);
            }
            let state = heap.lock();
            let (reserved_bytes, budget_bytes) =
                (state.pool.reserved_bytes, state.pool.limits.budget_bytes);
            let short_bytes = state.shortage(room_bytes.max(operands.absent_bytes));
            let (spills, has_spilled) = (state.residency.spills, state.residency.absent_bytes > 0);
            drop(state);
            // A driver that refuses does not say by how much.
            let limit_bytes = if self.refusal.is_some() { reserved_bytes } else { budget_bytes };
            let target_bytes = limit_bytes.saturating_sub(block_bytes);

            let plan = (short_bytes == 0 && !has_compacted)
                .then(|| self.plan(room_bytes, target_bytes))
                .flatten();
            // Where memory comes and goes anyway, a full pool would be compacted again and again.
            let is_dear =
                plan.as_ref().is_none_or(|&(cost, _)| has_spilled && cost > 2 * room_bytes);
            if spills && is_dear {
                let wanted_bytes = short_bytes.max(reserved_bytes / 64).max(1);
                let oldest = heap.hold_oldest(short_bytes, wanted_bytes, operands);
                let found_bytes: u64 = oldest.iter().map(|held| held.mapping.len_bytes).sum();
                if found_bytes < short_bytes {
                    drop(oldest);
                    return Err(self.device.out_of_memory(
                        what,
                        short_bytes - found_bytes,
                        self.refusal.take(),
                    ));
                }
                if !oldest.is_empty() {
                    self.move_to_host(&oldest, true)?;
                    has_compacted = false;
                    continue;
                }
            }
            match plan {
                Some((_, Compaction::Join(window))) => {
                    self.clear(window.block, window.bytes, false)
                }
                Some((_, Compaction::Release(blocks))) => {
                    self.release_blocks(blocks, target_bytes, u64::MAX, |_| true)
                }
                None => {
                    let beyond_bytes = (reserved_bytes + block_bytes).saturating_sub(budget_bytes);
                    let short_bytes = if short_bytes > 0 { short_bytes } else { beyond_bytes };
                    return Err(self.device.out_of_memory(what, short_bytes, self.refusal.take()));
                }
            }?;
            // Another round is worth trying only after one that gave something back.
            has_compacted = heap.lock().pool.reserved_bytes >= reserved_bytes;
        }
    }

    /// The cheaper compaction, with the bytes that it would move.
    fn plan(&self, room_bytes: u64, target_bytes: u64) -> Option<(u64, Compaction)> {
        let heap = &self.device.heap;
        let (mut blocks, state) = (heap.whole_blocks(), heap.lock());
        let (excess_bytes, gap_bytes) = (
            state.pool.reserved_bytes.saturating_sub(target_bytes),
            state.pool.gaps().sum::<u64>(),
        );
        drop(state);
        blocks.sort_by_key(|block| std::cmp::Reverse(worth(block, excess_bytes)));
        let (mut gained_bytes, mut cost) = (0, 0);
        for block in &blocks {
            if gained_bytes < excess_bytes {
                (gained_bytes, cost) = (gained_bytes + block.free_bytes(), cost + block.used_bytes);
            }
        }
        // The gaps beside pinned memory count too, since other blocks can be emptied into them.
        let may_suffice = gap_bytes >= excess_bytes || (self.refusal.is_some() && gained_bytes > 0);
        let cost = if gained_bytes >= excess_bytes { cost } else { u64::MAX };
        let release = may_suffice.then_some((cost, Compaction::Release(blocks)));
        let join = heap
            .cheapest_window(room_bytes)
            .map(|window| (window.used_bytes, Compaction::Join(window)));
        join.into_iter().chain(release).min_by_key(|&(cost, _)| cost)
    }

    /// Empties the blocks that gain most, until at most `target_bytes` are reserved. Returns the bytes moved.
    fn release_blocks(
        &mut self,
        blocks: Vec<Region>,
        target_bytes: u64,
        most_bytes: u64,
        is_chosen: impl Fn(&Region) -> bool,
    ) -> Result<u64> {
        let (heap, mut moved_bytes) = (&self.device.heap, 0);
        let excess = || heap.lock().pool.reserved_bytes.saturating_sub(target_bytes);
        let mut queue: BinaryHeap<_> =
            blocks.iter().map(|block| (worth(block, excess()), block.block)).collect();
        while let Some((earlier_worth, block)) = queue.pop().filter(|_| excess() > 0) {
            let Some(block) = heap.whole_block(block).filter(&is_chosen) else { continue };
            // Earlier moves have filled some of its gaps.
            if worth(&block, excess()) < earlier_worth {
                queue.push((worth(&block, excess()), block.block));
            } else if block.used_bytes <= most_bytes - moved_bytes
                && (earlier_worth > 0 || heap.could_drain(block.block))
            {
                moved_bytes += self.clear(block.block, block.bytes, true)?;
            }
        }
        Ok(moved_bytes)
    }
}
