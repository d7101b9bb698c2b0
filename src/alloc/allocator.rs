//! A device's allocator, and the arenas of its streams.

use std::time::Instant;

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

pub(crate) struct Allocator {
    pub heap: Arc<Heap>,
    pub scheduler: Arc<Scheduler>,
    /// The growth lock. Only its holder moves memory, so it also guards the queues of moves.
    pub(super) growth: CachePadded<Mutex<CopyQueues>>,
}

impl Allocator {
    pub fn new(heap: Arc<Heap>, scheduler: Arc<Scheduler>) -> Self {
        let growth = CachePadded(Mutex::new(LockRank::Growth, CopyQueues::default()));
        Self { heap, scheduler, growth }
    }

    /// Runs `wait`, and counts its time as spent waiting for memory.
    pub fn waiting<R>(&self, wait: impl FnOnce() -> R) -> R {
        let start = Instant::now();
        let result = wait();
        let nanos = start.elapsed().as_nanos() as u64;
        self.heap.lock().residency.traffic.wait_nanos += nanos;
        result
    }
}
