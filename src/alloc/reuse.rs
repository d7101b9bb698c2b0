//! Keeps a new allocation out of freed space that another stream still works on, so that it need not wait.

use super::allocator::{Pager, timeline_of};
use crate::backend::Sharing;
use crate::error::Result;
use crate::heap::{Grant, PoolRequest};

/// Beyond this much in quarantine and in retired blocks, or an eighth of the budget, busy space is reused. A host that runs far ahead
/// of the device would otherwise take new memory for every temporary.
const QUARANTINE_BYTES: u64 = 64 << 20;

/// How many busy chunks of other streams an allocation passes over before the pool grows.
const BORROWS_TRIED: usize = 16;

impl Pager {
    pub(crate) fn quarantine_limit(&self) -> u64 {
        let limit_bytes = QUARANTINE_BYTES.min(self.heap.limits().budget_bytes / 8);
        limit_bytes.saturating_sub(self.heap.retired_bytes())
    }

    /// Allocates in another arena's space that no other stream works on.
    pub(crate) fn allocate_borrowed(&self, request: &PoolRequest<'_>) -> Option<Result<Grant>> {
        let (heap, mut session) = (&self.heap, self.scheduler.session());
        let shares_blocks = self.scheduler.concurrency().sharing != Sharing::WholeBuffers;
        let mut lenders = heap.lenders(request.arena);
        for _ in 0..BORROWS_TRIED {
            let taken = heap.borrow(&mut lenders, request.padded_bytes, shares_blocks)?;
            if !session.is_busy(taken.block, &taken.bytes, timeline_of(request.arena)) {
                heap.rehome(taken.chunk, request.arena);
                return Some(heap.allocate_in(request, taken.chunk));
            }
            heap.release_chunk(taken.chunk);
        }
        None
    }

    /// Allocates in free space that no other stream than the request's works on. `None` if the pool has none at hand.
    #[inline(never)]
    pub(crate) fn allocate_idle(&self, request: &PoolRequest<'_>) -> Option<Result<Grant>> {
        let (heap, mut session) = (&self.heap, self.scheduler.session());
        let limit_bytes = self.quarantine_limit();
        let user = timeline_of(request.arena);
        session.release_idle_chunks(1);
        loop {
            let taken = heap.take_good_fit(request)?;
            let widen = |end| heap.widen_chunk(taken.chunk, end);
            if session.quarantined_bytes() >= limit_bytes
                || !session.quarantine_if_busy(&taken, user, widen)
            {
                return Some(heap.allocate_in(request, taken.chunk));
            }
        }
    }
}
