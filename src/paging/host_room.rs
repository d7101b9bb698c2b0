//! Keeps the host copies within the host's budget.

use std::collections::HashSet;

use super::holding::Held;
use super::mover::{Mover, Obstacle, Step, WaitPolicy};
use super::operands::only_read;
use crate::heap::{Medium, State};
use crate::space::RecordId;

impl State {
    /// Drops copies of resident allocations, except the `kept` ones, until at most `most_bytes` are left. The copies of
    /// allocations that are about to be spilled go last.
    fn drop_copies(&mut self, most_bytes: u64, kept: impl Fn(RecordId) -> bool) {
        if self.residency.host_bytes <= most_bytes {
            return;
        }
        let Self { records, residency, .. } = &*self;
        let is_unneeded =
            |id| self.medium_of(id) == Some(Medium::Memory) && !records[id].location().needs_copy();
        let is_leaving =
            |id| residency.forecast.as_ref().is_some_and(|it| it.is_leaving(records[id].usage));
        let unneeded = residency.records_with_copies().filter(|&id| is_unneeded(id) && !kept(id));
        let mut unneeded = Vec::from_iter(unneeded.map(|id| (!is_leaving(id), id)));
        unneeded.sort_unstable();
        while self.residency.host_bytes > most_bytes
            && let Some((_, id)) = unneeded.pop()
        {
            self.drop_copy(id);
        }
    }

    pub fn drop_copies_beyond_budget(&mut self) {
        let most_bytes = if self.pool.limits.spills { self.residency.host_budget_bytes } else { 0 };
        self.drop_copies(most_bytes, |_| false);
    }

    /// Drops unneeded copies until those that `leaving` lack fit in the host's budget and `extra_bytes`. Returns how many
    /// bytes are still too many.
    pub fn drop_copies_for(&mut self, leaving: &[Held<'_>], extra_bytes: u64) -> u64 {
        let lacking = leaving.iter().filter(|held| held.lacks_copy(self));
        let new_bytes: u64 = lacking.map(|held| held.mapping.len_bytes).sum();
        self.drop_copies_beside(leaving, new_bytes, extra_bytes)
    }

    fn drop_copies_beside(
        &mut self,
        leaving: &[Held<'_>],
        new_bytes: u64,
        extra_bytes: u64,
    ) -> u64 {
        let most_bytes = self.residency.host_budget_bytes.saturating_add(extra_bytes);
        if self.residency.host_bytes + new_bytes > most_bytes {
            let kept: HashSet<_> = leaving.iter().map(|held| held.mapping.record).collect();
            self.drop_copies(most_bytes.saturating_sub(new_bytes), |id| kept.contains(&id));
        }
        (self.residency.host_bytes + new_bytes).saturating_sub(most_bytes)
    }
}

impl Held<'_> {
    /// Whether its bytes are on the device, and neither on the host nor on their way there.
    pub(super) fn lacks_copy(&self, state: &State) -> bool {
        self.is_written && self.location(state).is_some_and(|location| !location.has_copy())
    }
}

impl Mover<'_> {
    /// Makes the copies of `leaving` fit in the host's budget and `extra_bytes`. It drops unneeded copies, and waits for
    /// transfers to make more of those.
    pub fn make_host_room(&mut self, leaving: &[Held<'_>], extra_bytes: u64) -> Step<()> {
        loop {
            let session = self.scheduler.session();
            let excess_bytes = self.heap.lock().drop_copies_for(leaving, extra_bytes);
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
                None if leaving.iter().all(|held| !held.lacks_copy(&self.heap.lock())) => {
                    return Ok(());
                }
                None => return Err(self.no_room("a move needs room on the host", excess_bytes)),
            }
        }
    }

    /// The same for a new copy that is to have `len_bytes`, and that the host has room for once the transfers have completed.
    pub fn make_host_room_for(&mut self, len_bytes: u64) -> Step<()> {
        while self.heap.lock().drop_copies_beside(&[], len_bytes, 0) > 0 {
            let completion = self.scheduler.session().transfers().next().map(|it| it.1.clone());
            let Some(completion) = completion else { break };
            self.wait_for([Obstacle::AnyOutcome(completion)])?;
        }
        Ok(())
    }

    /// Brings back victims while the host is over its budget, as it is if the memory that they made way for has not come.
    pub fn undo_exchange(&mut self) {
        let policy = std::mem::replace(&mut self.policy, WaitPolicy::Block);
        let may_exchange = std::mem::replace(&mut self.may_exchange, false);
        for addresses in std::mem::take(&mut self.spilled).iter().rev() {
            let mut bases = self.heap.lock().ranges.bases_in(addresses);
            bases.push(addresses.start);
            for base in bases {
                if !self.heap.lock().residency.is_within_host_budget() {
                    // The call has failed already, and a victim that cannot come back now does so at its next use.
                    let _ = self.restore_all(&only_read(base), true);
                }
            }
        }
        (self.policy, self.may_exchange, self.exchanged_bytes) = (policy, may_exchange, 0);
    }
}
