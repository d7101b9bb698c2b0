//! Keeps a new allocation out of freed space that another stream still works on, so that it need not wait.

use super::allocator::{Allocator, timeline_of};
use super::request::{Granter, PoolRequest};
use super::search::Miss;
use crate::backend::Sharing;
use crate::error::Result;
use crate::heap::Grant;
use crate::pool::{ChunkId, Pool, Taken};

/// Beyond this much in quarantine and in retired blocks, or an eighth of the budget, busy space is reused. A host that runs far ahead
/// of the device would otherwise take new memory for every temporary.
const QUARANTINE_BYTES: u64 = 64 << 20;

/// How many busy chunks of other streams an allocation passes over before the pool grows.
const BORROWS_TRIED: usize = 16;

impl Allocator {
    pub(super) fn quarantine_limit(&self) -> u64 {
        let limit_bytes = QUARANTINE_BYTES.min(self.heap.limits.budget_bytes() / 8);
        limit_bytes.saturating_sub(self.heap.lock().pool.retired_bytes)
    }

    /// Allocates in another arena's space that no other stream works on.
    pub(super) fn allocate_borrowed<T>(
        &self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
    ) -> Option<Result<T>> {
        let mut session = self.scheduler.session();
        let shares_blocks = self.scheduler.capabilities.sharing != Sharing::WholeBuffers;
        let (limit_bytes, user) = (self.quarantine_limit(), timeline_of(request.arena));
        let mut lenders =
            self.heap.lock().pool.arenas().filter(|&arena| arena != request.arena).peekable();
        for _ in 0..BORROWS_TRIED {
            let taken =
                self.take(|pool| pool.borrow(&mut lenders, request.padded_bytes, shares_blocks))?;
            if !session.is_busy(taken.block, &taken.bytes, user) {
                let mut state = self.heap.lock();
                state.pool.rehome(taken.chunk, request.arena);
                return Some(state.grant_taken(&self.heap, taken.chunk, request, grant));
            }
            // The rest of a small chunk's block is probably idle, and is found once the chunk is out of the way.
            let is_set_aside = shares_blocks
                && request.padded_bytes < self.heap.limits.usual_block_bytes() / 2
                && session.quarantined_bytes() < limit_bytes
                && session.quarantine_if_busy(&taken, user);
            if !is_set_aside {
                self.heap.lock().pool.release(taken.chunk);
                lenders.next();
            }
        }
        None
    }

    /// The usual case of [`Self::allocate_idle`], which takes each lock once and asks no driver.
    #[inline]
    pub(super) fn allocate_unshared(&self, request: &PoolRequest<'_>) -> Result<Grant, Miss> {
        let session = self.scheduler.session();
        if session.quarantined_bytes() > 0 {
            return Err(Miss::Other);
        }
        let mut state = self.heap.lock();
        let chunk = state.take_at_once(&self.heap, request)?;
        let Taken { block, bytes, .. } = state.pool.taken(chunk);
        if session.may_be_busy(block, &bytes, timeline_of(request.arena)) {
            state.pool.release(chunk);
            return Err(Miss::Other);
        }
        state.grant(&self.heap, chunk, request).ok_or(Miss::Other)
    }

    /// Allocates in free space that no other stream than the request's works on. `None` if the pool has none at hand.
    #[inline(never)]
    pub(super) fn allocate_idle<T>(
        &self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
    ) -> Option<Result<T>> {
        let mut session = self.scheduler.session();
        let limit_bytes = self.quarantine_limit();
        session.release_idle_chunks(1);
        loop {
            let taken =
                self.take(|pool| pool.take_good_fit(request.arena, request.padded_bytes))?;
            if session.quarantined_bytes() >= limit_bytes
                || !session.quarantine_if_busy(&taken, timeline_of(request.arena))
            {
                return Some(self.heap.lock().grant_taken(&self.heap, taken.chunk, request, grant));
            }
        }
    }

    fn take(&self, take: impl FnOnce(&mut Pool) -> Option<ChunkId>) -> Option<Taken> {
        let mut state = self.heap.lock();
        state.reserve_record(&self.heap.table)?;
        let chunk = take(&mut state.pool)?;
        Some(state.pool.taken(chunk))
    }
}
