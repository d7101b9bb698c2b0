//! What paging works with.

use std::time::Instant;

use crate::backend::Backend;
use crate::heap::Heap;
use crate::pool::Arena;
use crate::schedule::{CopyQueues, Scheduler, TimelineId};
use crate::sync::{Arc, CachePadded, LockRank, Mutex};

/// The arena of `Device::allocate`.
pub(crate) const DEVICE_ARENA: Arena = 0;

/// The arena of a stream. Streams past the last arena share the device's.
pub(crate) fn arena_of(timeline: TimelineId) -> Arena {
    Arena::try_from(timeline + 1).unwrap_or(DEVICE_ARENA)
}

/// The stream whose arena this is.
pub(crate) fn timeline_of(arena: Arena) -> Option<TimelineId> {
    TimelineId::from(arena).checked_sub(1)
}

pub(crate) struct Pager {
    pub(crate) heap: Arc<Heap>,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) backend: Arc<dyn Backend>,
    /// Whether the driver may wait in the call that queues a move.
    pub(crate) has_blocking_transfers: bool,
    /// The growth lock.
    pub(crate) growth: CachePadded<Mutex<CopyQueues>>,
}

impl Pager {
    pub fn new(
        heap: Arc<Heap>,
        scheduler: Arc<Scheduler>,
        backend: Arc<dyn Backend>,
        has_blocking_transfers: bool,
    ) -> Self {
        Self {
            heap,
            scheduler,
            backend,
            has_blocking_transfers,
            growth: CachePadded(Mutex::new(LockRank::Growth, CopyQueues::default())),
        }
    }

    /// Runs `wait`, and counts its time as spent waiting for memory.
    pub(crate) fn waiting<R>(&self, wait: impl FnOnce() -> R) -> R {
        let (start, result) = (Instant::now(), wait());
        let nanos = start.elapsed().as_nanos() as u64;
        self.heap.count(|traffic| traffic.wait_nanos += nanos);
        result
    }
}
