//! What an allocation tries, in order: the pool's free space, a new block, waiting, and moving memory.

use super::allocator::Pager;
use super::growth::{Growth, Which};
use super::shortage::out_of_memory;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Failure, Grant, PoolRequest};
use crate::pool::{BlockSize, Search};
use crate::schedule::Index;

/// How many chunks in quarantine are looked at before the pool grows.
const QUARANTINE_POLLS: usize = 64;

/// How often an allocation waits for the work on free pages. Other threads could go on freeing such pages for ever.
const MOST_PAGE_WAITS: usize = 16;

/// For the error of an allocation that can never fit.
pub(crate) const RESERVE_HINT: &str = "`reserve` gives a larger range, which is used by parts";

/// Whether to wait for queued work, and to move memory, when nothing else makes space.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitPolicy {
    MayWait,
    NeverWait,
}

impl Pager {
    /// The usual case of [`Self::allocate`], which moves no `Error` about.
    #[inline]
    pub fn allocate_at_once(&self, request: &PoolRequest<'_>) -> Option<Grant> {
        if self.scheduler.has_independent_streams() {
            None
        } else {
            self.heap.allocate(request).ok()
        }
    }

    #[inline(never)]
    pub fn allocate(&self, request: &PoolRequest<'_>, policy: WaitPolicy) -> Result<Grant> {
        if self.scheduler.has_independent_streams()
            && let Some(grant) = self.allocate_idle(request)
        {
            return grant;
        }
        match self.heap.allocate(request) {
            Ok(grant) => Ok(grant),
            Err(Failure::NoAddress) => Err(self.heap.no_address(request)),
            Err(Failure::NoFreeSpace) => self.grow(request, policy).inspect_err(|_| {
                if policy == WaitPolicy::MayWait {
                    self.heap.note_refusal(request.len_bytes);
                }
            }),
        }
    }

    #[cold]
    fn grow(&self, request: &PoolRequest<'_>, policy: WaitPolicy) -> Result<Grant> {
        let need = || format!("{} bytes requested", request.len_bytes);
        let beyond_bytes = request.padded_bytes.saturating_sub(self.heap.limits().budget_bytes);
        if beyond_bytes > 0 {
            let need = format!("{} ({RESERVE_HINT})", need());
            return Err(out_of_memory(&self.heap, &need, beyond_bytes, None));
        }
        if policy == WaitPolicy::MayWait {
            self.restore_stranded()?;
        }
        let mut page_waits = 0..MOST_PAGE_WAITS;
        let refusal = loop {
            let mut growth = self.growth();
            if let Some(grant) = growth.allocate_without_waiting(request) {
                if self.heap.limits().page_bytes.is_some() {
                    growth.shed(self.heap.excess(), request.arena);
                    self.heap.note_peak();
                }
                return grant;
            }
            if policy == WaitPolicy::NeverWait {
                return Err(Error::new(
                    ErrorKind::OutOfMemory,
                    "there is no space without waiting",
                ));
            }
            let busy = std::mem::take(&mut growth.busy);
            if !self.scheduler.session().has_retired_blocks()
                && (busy.is_empty() || page_waits.next().is_none())
            {
                break growth.refusal;
            }
            drop(growth);
            self.waiting(|| {
                self.await_markers(&busy).and_then(|()| self.await_retired_block(Index::MAX))
            })?;
        };
        let request = &request.exact(self.heap.limits());
        let short_bytes = self.heap.counts().shortage(request.padded_bytes);
        if !self.can_move() || (short_bytes > 0 && !self.heap.limits().spills) {
            return Err(out_of_memory(&self.heap, &need(), short_bytes, refusal));
        }
        self.allocate_by_moving(request, &need())
    }
}

impl Growth<'_> {
    fn allocate_without_waiting(&mut self, request: &PoolRequest<'_>) -> Option<Result<Grant>> {
        let (pager, heap) = (self.pager, &self.pager.heap);
        let search_for = |request, scope| match heap.search(request, scope) {
            Ok(grant) => Some(Ok(grant)),
            Err(Failure::NoAddress) => Some(Err(heap.no_address(request))),
            Err(Failure::NoFreeSpace) => None,
        };
        let (search, exact) = (|scope| search_for(request, scope), &request.exact(heap.limits()));
        // With this much of the budget unused in blocks, streams should share them even if they must wait.
        let is_wasteful = || heap.unused_bytes() > heap.limits().budget_bytes / 4;
        pager.scheduler.session().release_idle_chunks(QUARANTINE_POLLS);
        heap.drain_full_caches();
        search(Search::Arena(request.arena))
            .or_else(|| pager.allocate_borrowed(request))
            .or_else(|| is_wasteful().then(|| search(Search::Everywhere))?)
            .or_else(|| {
                self.release_empty_blocks(Which::Spent);
                let (size, excess_bytes) = heap.prepare_growth(request.padded_bytes);
                self.shed(excess_bytes, request.arena);
                if pager.quarantine_limit() == 0 {
                    pager.scheduler.session().end_quarantine();
                }
                // The space may have been there, and the budget too short for its pages.
                search(Search::Arena(request.arena))
                    .or_else(|| self.allocate_in_new_block(request, size))
            })
            .or_else(|| {
                pager.scheduler.session().end_quarantine();
                heap.cool_caches();
                // It would keep all of a larger block that is empty.
                let is_dedicated = heap.limits().is_dedicated(request.padded_bytes);
                search_for(
                    exact,
                    if is_dedicated { Search::Everywhere } else { Search::LastResort },
                )
            })
            .or_else(|| {
                self.release_empty_blocks(Which::All);
                search_for(exact, Search::LastResort)
                    .or_else(|| self.allocate_in_new_block(exact, BlockSize::Usual))
            })
    }

    fn allocate_in_new_block(
        &mut self,
        request: &PoolRequest<'_>,
        size: BlockSize,
    ) -> Option<Result<Grant>> {
        let chunk = self.add_block(request.padded_bytes, request.arena, size).transpose()?;
        Some(chunk.and_then(|chunk| self.pager.heap.allocate_in(request, chunk)))
    }
}
