//! Gives memory back to the driver on demand: for a trim, for a lower budget, and after the driver has run short.

use std::sync::atomic::Ordering;

use super::compaction::Run;
use super::mover::{Mover, Step, WaitPolicy};
use super::operands::{OperandUse, Operands};
use super::pager::Pager;
use super::proportion::Occasion;
use super::quota::Quota;
use super::relocation::Purpose;
use super::victims::Wanted;
use crate::error::{Error, ErrorKind, Result};
use crate::plan::Planner;

/// After a shortage in the driver, this part of the reserved bytes is given back before the command is tried again.
const YIELDED_PART: u64 = 8;

impl Pager {
    pub fn trim(&self) -> Result<()> {
        self.end_idle_plan();
        self.allocator.trim()?;
        if self.heap.lock().has_stranded_space() {
            self.try_moves(|mover| mover.gather_remnants(Occasion::Trim));
            self.allocator.trim()?;
        }
        self.trim_host();
        Ok(())
    }

    pub fn trim_idle(&self) {
        self.end_idle_plan();
        self.allocator.trim_idle();
        self.trim_host();
    }

    /// A plan keeps its blocks even while they are empty.
    fn end_idle_plan(&self) {
        let mut state = self.heap.lock();
        if state.pool.has_empty_layout_block() {
            state.with_planner(Planner::give_up);
        }
    }

    fn trim_host(&self) {
        let counts = self.heap.counts();
        if counts.host_bytes + counts.disk_bytes > 0 {
            Mover::new(self.allocator.growth(), WaitPolicy::GiveUp).trim_host();
        }
    }

    /// Moves memory until at most `budget_bytes` are reserved, and makes that the budget. A failure leaves the old one.
    pub fn set_budget(&self, budget_bytes: u64) -> Result<()> {
        let heap = &*self.heap;
        let description = &format!("a budget of {budget_bytes} bytes requested");
        self.with_mover(|mover| {
            if budget_bytes != heap.limits.budget_bytes() {
                mover.ask_planner(Planner::give_up);
                heap.lock().cool_caches(heap);
                mover.shrink_to(budget_bytes, &Operands::default(), description)?;
                // Only the holder of the growth lock reserves memory while the pool is closed.
                let mut state = heap.lock();
                heap.limits.budget.store(budget_bytes, Ordering::Relaxed);
                state.residency.most_planned_bytes = u64::MAX;
            }
            Ok(())
        })?;
        heap.check_invariants();
        Ok(())
    }

    /// Gives the driver some memory back if `error` is its refusal of a command on `uses`, and returns whether to try again. A driver
    /// may commit buffers only when they are used, and needs memory of its own for commands. `most_bytes` falls with each try.
    pub fn yield_to_driver(
        &self,
        error: &Error,
        uses: &[OperandUse],
        most_bytes: &mut u64,
    ) -> bool {
        let is_refusal = error.kind() == ErrorKind::OutOfMemory && error.driver_call().is_some();
        if !(self.heap.limits.spills && is_refusal) {
            return false;
        }
        let reserved_bytes = self.heap.counts().reserved_bytes.min(*most_bytes);
        *most_bytes = reserved_bytes - reserved_bytes.div_ceil(YIELDED_PART);
        let _ = self.with_mover(|mover| {
            let (mut kept, mut state) = (Operands::default(), self.heap.lock());
            if state.has_plan() {
                state.residency.most_planned_bytes = *most_bytes;
            }
            state.with_planner(Planner::give_up);
            let storage = uses
                .iter()
                .filter_map(|it| state.ranges.storage_at(&self.heap.table, it.addr.get()));
            kept.bases.extend(storage.map(|mapping| mapping.base));
            drop(state);
            mover.shrink_to(*most_bytes, &kept, "the driver needs memory")
        });
        self.heap.counts().reserved_bytes < reserved_bytes
    }
}

impl Mover<'_> {
    /// Releases, compacts and spills until at most `most_bytes` are reserved. `operands` stay on the device.
    fn shrink_to(&mut self, most_bytes: u64, operands: &Operands, description: &str) -> Step<()> {
        let (heap, mut may_compact) = (self.heap, !self.heap.limits.has_real_pointers);
        loop {
            heap.lock().release_slack();
            self.release_empty_blocks()?;
            let counts = heap.counts();
            let excess_bytes = counts.reserved_bytes.saturating_sub(most_bytes);
            let short_bytes = counts.resident_bytes().saturating_sub(most_bytes);
            if excess_bytes == 0 {
                return Ok(());
            }
            if short_bytes == 0 && may_compact {
                let whole = |block| Run::whole_block(block, &self.extents(block));
                let blocks = self.blocks()?.into_iter().filter_map(whole).collect();
                self.release_blocks(blocks, most_bytes, &mut 0, |_, _| true)?;
                may_compact = heap.counts().reserved_bytes < counts.reserved_bytes;
                continue;
            }
            let quota = Quota::new(short_bytes, excess_bytes, counts.reserved_bytes);
            let victims = self.hold_victims(Wanted::now(operands), quota);
            let found_bytes: u64 = victims.iter().map(|held| held.mapping.len_bytes).sum();
            if victims.is_empty() || found_bytes < short_bytes {
                let lacking_bytes = short_bytes.checked_sub(found_bytes).filter(|&it| it > 0);
                return Err(self.no_room(description, lacking_bytes.unwrap_or(excess_bytes)));
            }
            self.move_to_host(&victims, Purpose::Paging)?;
            may_compact = true;
        }
    }
}
