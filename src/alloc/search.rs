//! Where an allocation looks for space, in order: the pool's free space, a new block, and memory that work still keeps.

use super::allocator::Allocator;
use super::growth::Growth;
use super::release::Which;
use super::request::{Granter, PoolRequest};
use crate::error::{Error, Result};
use crate::heap::{Grant, Heap, State};
use crate::pool::{BlockSize, ChunkId, Pool, Search};
use crate::schedule::Index;
use crate::trace::Cause;

/// How many chunks in quarantine are looked at before the pool grows.
const QUARANTINE_POLLS: usize = 64;

/// How often an allocation waits for the work on free pages. Other threads could go on freeing such pages for ever.
const MOST_PAGE_WAITS: usize = 16;

/// Whether to wait for queued work, and to move memory, when nothing else makes space.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    MayWait,
    /// The same, but stop before a block that would take the pool out of proportion.
    InProportion,
    /// The same, and a new block has room for twice the request. Sizes that keep rising then leave few blocks behind.
    Generous,
    NeverWait,
}

/// The outcome of growing the pool for a request.
pub(crate) enum Grown<T> {
    Granted(T),
    /// Only moving memory could make space. This has the driver's error, if the driver refused a block.
    Short(Option<Error>),
    /// See [`Effort::InProportion`].
    Overshoots,
}

/// Why [`Allocator::allocate_at_once`] has granted nothing.
pub(crate) enum Miss {
    /// The arena has no free space at hand, so the pool must be searched or grow.
    Full,
    Other,
}

impl Allocator {
    /// The usual case of an allocation, in constant time. It returns no `Error`, since moving one took a tenth of its time.
    #[inline]
    pub fn allocate_at_once(&self, request: &PoolRequest<'_>) -> Result<Grant, Miss> {
        if self.scheduler.has_independent_streams() {
            return self.allocate_unshared(request);
        }
        let mut state = self.heap.lock();
        let chunk = state.take_at_once(&self.heap, request)?;
        state.grant(&self.heap, chunk, request).ok_or(Miss::Other)
    }

    /// Allocates in the free space of the request's arena. `None` if there is none at hand.
    pub fn allocate_in_free_space<T>(
        &self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
    ) -> Option<Result<T>> {
        if self.scheduler.has_independent_streams()
            && let Some(granted) = self.allocate_idle(request, grant)
        {
            return Some(granted);
        }
        self.allocate_with(request, grant, |pool| {
            pool.take_good_fit(request.arena, request.padded_bytes)
        })
    }

    fn allocate_with<T>(
        &self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
        take: impl FnOnce(&mut Pool) -> Option<ChunkId>,
    ) -> Option<Result<T>> {
        let mut state = self.heap.lock();
        if state.reserve_record(&self.heap.table).is_some() {
            let chunk = take(&mut state.pool)?;
            if let Some(granted) = grant(&mut state, &self.heap, chunk, request) {
                return Some(Ok(granted));
            }
        }
        Some(Err(state.space.exhausted(request.len_bytes)))
    }

    /// Searches the pool thoroughly, releases idle memory and adds a block, as far as a request needs that.
    #[cold]
    pub fn grow<T>(
        &self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
        effort: Effort,
    ) -> Result<Grown<T>> {
        let mut page_waits = 0..MOST_PAGE_WAITS;
        loop {
            let mut growth = self.growth();
            let mut granted = growth.reuse(request, grant);
            if granted.is_none() {
                let mut size = growth.make_way_for_block(request);
                if effort == Effort::Generous {
                    size = BlockSize::Several(request.padded_bytes.saturating_mul(2));
                } else if effort == Effort::InProportion
                    && self.heap.lock().overshoots(request.padded_bytes)
                {
                    return Ok(Grown::Overshoots);
                }
                granted = growth.extend(request, grant, size);
            }
            if let Some(granted) = granted {
                if self.heap.limits.page_bytes.is_some() {
                    let excess_bytes = self.heap.lock().excess(0, 0);
                    growth.shed(excess_bytes, request.arena);
                    self.heap.lock().pool.note_peak();
                }
                return granted.map(Grown::Granted);
            }
            let busy = std::mem::take(&mut growth.busy);
            if effort == Effort::NeverWait
                || !self.scheduler.session().has_retired_blocks()
                    && (busy.is_empty() || page_waits.next().is_none())
            {
                return Ok(Grown::Short(growth.refusal));
            }
            drop(growth);
            let _wait = self.heap.wait(Cause::Paging);
            self.waiting(|| {
                self.await_markers(&busy).and_then(|()| self.await_retired_block(Index::MAX))
            })?;
        }
    }
}

impl State {
    #[inline]
    pub(super) fn take_at_once(
        &mut self,
        heap: &Heap,
        request: &PoolRequest<'_>,
    ) -> Result<ChunkId, Miss> {
        if self.residency.planner.is_some() || self.reserve_record(&heap.table).is_none() {
            return Err(Miss::Other);
        }
        self.pool.take_good_fit(request.arena, request.padded_bytes).ok_or(Miss::Full)
    }

    /// How much idle memory to release before `incoming_bytes` more are reserved, and `wanted_bytes` are live.
    fn excess(&mut self, wanted_bytes: u64, incoming_bytes: u64) -> u64 {
        self.pool.excess(self.most_live_bytes(), wanted_bytes, incoming_bytes)
    }
}

impl Growth<'_> {
    fn search<T>(
        &self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
        scope: Search,
    ) -> Option<Result<T>> {
        self.allocator
            .allocate_with(request, grant, |pool| pool.search(scope, request.padded_bytes))
    }

    /// Looks for space in the blocks that there are, the cheapest first.
    fn reuse<T>(&self, request: &PoolRequest<'_>, grant: Granter<'_, T>) -> Option<Result<T>> {
        let allocator @ Allocator { heap, scheduler, .. } = self.allocator;
        let search = |request, scope| self.search(request, grant, scope);
        scheduler.session().release_idle_chunks(QUARANTINE_POLLS);
        heap.lock().drain_full_caches(heap);
        search(request, Search::Arena(request.arena))
            .or_else(|| allocator.allocate_borrowed(request, grant))
            .or_else(|| {
                // With this much of the budget unused in blocks, streams should share them even if they must wait.
                let counts = heap.lock_settled();
                let unused_bytes =
                    counts.pool.reserved_bytes.saturating_sub(counts.resident_bytes());
                drop(counts);
                if unused_bytes > heap.limits.budget_bytes() / 4 {
                    search(request, Search::Everywhere)
                } else {
                    None
                }
            })
            .or_else(|| {
                // Giving a block up for one of a better size frees nothing while the host is ahead of the device.
                let state = heap.lock();
                let is_wasteful = state.is_far_ahead() || state.overshoots(request.padded_bytes);
                drop(state);
                if is_wasteful { search(request, Search::AnyEmpty(request.arena)) } else { None }
            })
    }

    /// Adds a block of `size`, or else tries all that needs no waiting.
    fn extend<T>(
        &mut self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
        size: BlockSize,
    ) -> Option<Result<T>> {
        let Allocator { heap, scheduler, .. } = self.allocator;
        let exact = &request.exact(&heap.limits);
        // The space may have been there, and the budget too short for its pages.
        self.search(request, grant, Search::Arena(request.arena))
            .or_else(|| self.allocate_in_new_block(request, grant, size))
            .or_else(|| {
                scheduler.session().end_quarantine();
                heap.lock().cool_caches(heap);
                // A dedicated request would keep all of a larger block that is empty.
                let is_dedicated = heap.limits.is_dedicated(request.padded_bytes);
                self.search(
                    exact,
                    grant,
                    if is_dedicated { Search::Everywhere } else { Search::LastResort },
                )
            })
            .or_else(|| {
                self.release_empty_blocks(Which::All);
                self.search(exact, grant, Search::LastResort)
                    .or_else(|| self.allocate_in_new_block(exact, grant, BlockSize::Usual))
            })
    }

    /// Chooses the size of a request's new block, and releases the idle memory that the pool may not keep beside it.
    fn make_way_for_block(&mut self, request: &PoolRequest<'_>) -> BlockSize {
        let Allocator { heap, scheduler, .. } = self.allocator;
        self.release_empty_blocks(Which::Spent);
        let mut state = heap.lock_settled();
        let (live_bytes, peak_live_bytes) = (state.live_bytes, state.most_live_bytes());
        let size = state.pool.block_size(request.padded_bytes, peak_live_bytes);
        let plan = heap.limits.plan(request.padded_bytes, size, heap.limits.budget_bytes());
        let excess_bytes =
            state.excess(live_bytes + request.padded_bytes, plan.map_or(0, |it| it.counted_bytes));
        drop(state);
        self.shed(excess_bytes, request.arena);
        if self.allocator.quarantine_limit() == 0 {
            scheduler.session().end_quarantine();
        }
        size
    }

    fn allocate_in_new_block<T>(
        &mut self,
        request: &PoolRequest<'_>,
        grant: Granter<'_, T>,
        size: BlockSize,
    ) -> Option<Result<T>> {
        let heap = &self.allocator.heap;
        let chunk = self.add_block(request.padded_bytes, request.arena, size).transpose()?;
        Some(chunk.and_then(|chunk| heap.lock().grant_taken(heap, chunk, request, grant)))
    }
}
