//! Gives a call's windows the segments that they need, where that means moving bytes.

use std::ops::Range;

use super::merge_plan::Merge;
use super::reserve::describe_bytes;
use super::windows::{Window, cut_to_windows, locate};
use crate::alloc::DEVICE_ARENA;
use crate::heap::Direction;
use crate::kernel::Access;
use crate::paging::{
    Held, Mover, Need, Occasion, OperandUse, Operands, Purpose, Relocation, Step, Wanted,
};
use crate::pool::ChunkId;
use crate::schedule::Use;
use crate::space::{BufferId, Mapping};

/// `None` if there was no memory.
fn unless_short<T>(step: Step<T>) -> Step<Option<T>> {
    match step {
        Err(interrupt) if interrupt.is_out_of_memory() => Ok(None),
        step => step.map(Some),
    }
}

impl<'a> Mover<'a> {
    /// Makes a call's operands resident. Where their segments do not fit together, those lose the bytes that the call does
    /// not use (P13).
    pub(super) fn restore_windows(
        &mut self,
        uses: &[OperandUse],
        windows: &mut [Window],
        must_complete: bool,
    ) -> Step<()> {
        loop {
            self.merge_all(windows)?;
            let Err(interrupt) = self.restore_all(uses, must_complete) else { return Ok(()) };
            if !interrupt.is_out_of_memory() || !self.heap.limits.spills {
                return Err(interrupt);
            }
            // Smaller segments leave less room on the host than their victims have taken.
            self.undo_exchange();
            if !self.cut_to_size(windows)? {
                return Err(interrupt);
            }
        }
    }

    /// Makes each window lie in one segment. They are all of pseudo-pointers.
    pub(super) fn merge_all(&mut self, windows: &mut [Window]) -> Step<()> {
        // A part of a transfer can be carried out on the host instead, so it never strains the host's budget.
        self.may_exchange = !windows.iter().any(|window| window.is_part);
        while !locate(&self.scheduler.session(), windows, false) {
            for window in windows.iter().filter(|window| window.lack.is_some()) {
                self.merge(&window.range, &window.run)?;
                let ranges = &mut self.heap.lock().ranges;
                if !window.is_piece && !window.is_part && ranges.get(&window.range).is_some() {
                    let needed = &mut ranges.around_mut(window.range.base).needed_whole;
                    needed.insert(window.run.clone(), window.run.start);
                }
            }
        }
        Ok(())
    }

    /// Cuts from the segments of a call's windows all the bytes that it does not use. Returns whether there were any.
    fn cut_to_size(&mut self, windows: &mut [Window]) -> Step<bool> {
        let extents = |windows: &[Window]| {
            Vec::from_iter(windows.iter().map(|it| it.storage.map(|it| it.addresses())))
        };
        let before = extents(windows);
        self.merge_all(windows)?;
        // Finding the windows again may have cut them out.
        if extents(windows) != before {
            return Ok(true);
        }
        let oversized = windows
            .iter()
            .filter_map(|it| it.storage.filter(|storage| storage.addresses() != it.run));
        let oversized = Vec::from_iter(oversized.map(|storage| storage.base));
        self.await_transfers(oversized.iter().copied(), Direction::ToDevice)?;
        if cut_to_windows(&self.scheduler.session(), windows) {
            return Ok(true);
        }
        // A segment that cannot be cut on the device can be on the host.
        let leaving =
            Vec::from_iter(oversized.into_iter().filter_map(|base| self.hold_resident(base)));
        self.move_to_host(&leaving, Purpose::Paging)?;
        drop(leaving);
        Ok(cut_to_windows(&self.scheduler.session(), windows))
    }

    /// After a failure every byte is where it was, or on the host.
    fn merge(&mut self, range: &Mapping, run: &Range<u64>) -> Step<()> {
        let bases = self.heap.lock().ranges.bases_in(run);
        self.await_transfers(bases, Direction::ToDevice)?;
        self.clear_behind(run)?;
        let Some(mut merge) = Merge::begin(&self.scheduler.session(), range, run)? else {
            return Ok(());
        };
        let (policy, mut staged) = (self.policy, Vec::new());
        let merged = self.fill_and_commit(&mut merge, range, &mut staged);
        let left = Vec::from_iter(staged.iter().map(|held| held.mapping.addresses()));
        drop((merge, staged));
        if !self.heap.limits.spills {
            // Such a device keeps nothing on the host. A segment that cannot come back now does so at its next use.
            for base in
                left.iter().flat_map(|addresses| self.heap.lock().ranges.bases_in(addresses))
            {
                let _ = self.recover(&[base]);
            }
        }
        (self.policy, self.exchanged_bytes) = (policy, 0);
        merged
    }

    fn fill_and_commit(
        &mut self,
        merge: &mut Merge<'a>,
        range: &Mapping,
        staged: &mut Vec<Held<'a>>,
    ) -> Step<()> {
        let (chunk, target) = match merge.target_in_place() {
            Some(target) => (None, target),
            None => {
                // Waiting first saves making space again after each new start.
                let resident =
                    merge.parts.iter().filter(|held| held.mapping.buffer != BufferId::SPILLED);
                self.wait_until_idle(
                    resident.map(|held| Use::of_move(held.mapping, Access::Read)),
                )?;
                let chunk = self.make_space_to_merge(merge, range, staged)?;
                (Some(chunk), merge.target_in(chunk))
            }
        };
        let sources = merge.sources(&target);
        let filled = sources.last().map(|it| it.addresses.end);
        if let Err(interrupt) =
            self.relocate(&[Relocation { target, sources }], self.merge_purpose())
        {
            chunk.into_iter().for_each(|chunk| self.heap.lock().pool.release(chunk));
            return Err(interrupt);
        }
        Ok(merge.commit(&self.scheduler.session(), chunk, filled)?)
    }

    /// Where memory is spilled, some of the bytes that a merge sends to the host stay there.
    fn merge_purpose(&self) -> Purpose {
        if self.heap.limits.spills { Purpose::Paging } else { Purpose::Staging }
    }

    /// A chunk beside the parts if there is room for both, and otherwise one in their stead, while they wait on the host.
    fn make_space_to_merge(
        &mut self,
        merge: &mut Merge<'a>,
        range: &Mapping,
        staged: &mut Vec<Held<'a>>,
    ) -> Step<ChunkId> {
        let (heap, limits) = (self.heap, &self.heap.limits);
        let Range { start, end } = merge.addresses;
        let description =
            &(describe_bytes(heap, range, &(start..end)) + ", must lie in one buffer");
        // Bringing the spilled parts back frees their host copies, which makes room for those of victims.
        let mut operands = Operands::default();
        let spilled = merge.parts.iter().filter(|held| held.mapping.buffer == BufferId::SPILLED);
        operands.host_bytes = self.exchange(merge.host_bytes_of(spilled));
        let need = |Range { start, end }| Need {
            padded_bytes: limits.padded(end - start + limits.padding(start), 1),
            arena: DEVICE_ARENA,
            victims: Wanted::now(&operands),
            description,
        };
        let roomy = need(start..merge.capacity_end);
        let has_slack = merge.capacity_end > end;
        if heap.lock().overshoots(roomy.padded_bytes) {
            // The merge does not depend on this.
            let _ = self.without_waiting(|mover| mover.gather_remnants(Occasion::Growth));
            self.growth.settle_overshoot(roomy.padded_bytes);
        }
        let beside = if has_slack && !heap.lock().is_paging() {
            // A compaction would take the slack of other ranges, which would each have to move again.
            self.fit(roomy.padded_bytes, DEVICE_ARENA)?
        } else {
            unless_short(self.make_space(&roomy))?
        };
        if let Some(chunk) = beside {
            return Ok(chunk);
        }

        *staged = merge.take_movable();
        if limits.spills {
            // The bytes that the new segment takes leave the host again.
            self.exchange(operands.host_bytes + merge.host_bytes_of(staged.iter()));
        }
        let is_staged = unless_short(self.stage(staged, self.merge_purpose()))?.is_some();

        // Without spilling, the rest of the parts must come back too, so space is kept for that first.
        let mut kept = Vec::new();
        let left = staged
            .iter()
            .flat_map(|held| [held.mapping.base..start, end..held.mapping.addresses().end]);
        let chunk = left
            .filter(|left| is_staged && !limits.spills && !left.is_empty())
            .try_for_each(|left| self.make_space(&need(left)).map(|chunk| kept.push(chunk)))
            .and_then(|()| {
                let roomy = if is_staged && has_slack {
                    unless_short(self.make_space(&roomy))?
                } else {
                    None
                };
                roomy.map_or_else(|| self.make_space(&need(start..end)), Ok)
            });
        kept.into_iter().for_each(|chunk| heap.lock().pool.release(chunk));
        chunk
    }
}
