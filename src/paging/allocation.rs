//! Allocates, and moves memory if nothing else makes space.

use super::operands::Operands;
use super::pager::Pager;
use super::pressure::Need;
use super::victims::Wanted;
use crate::alloc::{Effort, Granter, Grown, PoolRequest, RESERVE_HINT, out_of_memory};
use crate::error::Result;
use crate::heap::{Grant, State};

impl Pager {
    #[inline(never)]
    pub fn allocate<T>(&self, request: &PoolRequest<'_>, grant: Granter<'_, T>) -> Result<T> {
        let planned = self.heap.limits.spills.then(|| self.allocate_as_planned(request, grant));
        let at_hand =
            planned.flatten().or_else(|| self.allocator.allocate_in_free_space(request, grant));
        at_hand.unwrap_or_else(|| self.allocate_beyond(request, grant))
    }

    /// Like [`Self::allocate`], once the request's arena has been found full.
    #[cold]
    pub fn allocate_beyond<T>(
        &self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
    ) -> Result<T> {
        let granted = self.allocate_in_new_space(request, grant);
        granted.inspect_err(|_| self.heap.lock().observers.refused(request.len_bytes))
    }

    /// Like [`Self::allocate`]. `None` if there is no space without waiting for work or moving memory.
    pub fn allocate_without_waiting(&self, request: &PoolRequest<'_>) -> Result<Option<Grant>> {
        if request.padded_bytes
            > self.heap.limits.max_buffer_bytes.min(self.heap.limits.budget_bytes())
        {
            return Ok(None);
        }
        if let Some(granted) = self.allocator.allocate_in_free_space(request, &State::grant) {
            return granted.map(Some);
        }
        Ok(match self.allocator.grow(request, &State::grant, Effort::NeverWait)? {
            Grown::Granted(grant) => Some(grant),
            Grown::Short(_) | Grown::Overshoots => None,
        })
    }

    #[cold]
    fn allocate_in_new_space<T>(
        &self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
    ) -> Result<T> {
        let heap = &*self.heap;
        let describe = || format!("{} bytes requested", request.len_bytes);
        let beyond_bytes = request.padded_bytes.saturating_sub(heap.limits.budget_bytes());
        if beyond_bytes > 0 {
            return Err(out_of_memory(
                heap,
                &format!("{} ({RESERVE_HINT})", describe()),
                beyond_bytes,
                None,
            ));
        }
        if heap.lock().residency.has_left_on_host {
            // The mover's end opens the pool, even if all of those allocations have been freed.
            self.with_mover(|mover| mover.recover(&mover.spilled_bases()))?;
        }
        let mut effort = Effort::InProportion;
        let refusal = loop {
            match self.allocator.grow(request, grant, effort)? {
                Grown::Granted(granted) => return Ok(granted),
                Grown::Short(refusal) => break refusal,
                Grown::Overshoots if self.restore_proportion(request.padded_bytes)? => {
                    effort = Effort::MayWait
                }
                Grown::Overshoots => effort = Effort::Generous,
            }
        };
        let request = &request.exact(&heap.limits);
        let short_bytes = heap.counts().shortage(request.padded_bytes);
        if heap.limits.has_real_pointers || (short_bytes > 0 && !heap.limits.spills) {
            return Err(out_of_memory(heap, &describe(), short_bytes, refusal));
        }
        let operands = Operands::default();
        let need = Need {
            padded_bytes: request.padded_bytes,
            arena: request.arena,
            victims: Wanted::now(&operands),
            description: &describe(),
        };
        let (granted, _session) = self.with_mover(|mover| {
            let chunk = mover.make_space(&need)?;
            Ok(heap.lock().grant_taken(heap, chunk, request, grant)?)
        })?;
        Ok(granted)
    }
}
