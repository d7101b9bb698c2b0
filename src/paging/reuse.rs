//! Keeps a new allocation out of freed space that another stream still works on, so that it need not wait.

use super::pager::{Pager, timeline_of};
use crate::error::Result;
use crate::heap::{Grant, PoolRequest};

/// Beyond this much in quarantine, or an eighth of the budget, busy space is reused. A host that runs far ahead
/// of the device would otherwise take new memory for every temporary.
const QUARANTINE_BYTES: u64 = 64 << 20;

impl Pager {
    /// Allocates in free space that no other stream than the request's works on. `None` if the pool has none at hand.
    #[inline(never)]
    pub(super) fn allocate_idle(&self, request: &PoolRequest<'_>) -> Option<Result<Grant>> {
        let (heap, mut session) = (&self.heap, self.scheduler.session());
        let limit_bytes = QUARANTINE_BYTES.min(heap.limits().budget_bytes / 8);
        let user = timeline_of(request.arena);
        session.release_idle_chunks(1);
        loop {
            let (chunk, block, bytes) = heap.take_good_fit(request)?;
            let widen = |end| heap.widen_chunk(chunk, end);
            if session.quarantined_bytes() >= limit_bytes
                || !session.quarantine_if_busy((chunk, block, bytes), user, widen)
            {
                return Some(heap.allocate_in(request, chunk));
            }
        }
    }
}
