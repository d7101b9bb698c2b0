//! A device's allocator, and the arenas of its streams.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::heap::Heap;
use crate::pool::Arena;
use crate::schedule::{CopyQueues, Marker, Scheduler, TimelineId};
use crate::sync::{Arc, CachePadded, LockRank, Mutex};

/// How long work is waited for only to save memory or time. The program may be holding that work back itself.
const PATIENCE: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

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
    /// The latest submission when work last outlasted [`PATIENCE`]. Nothing up to it is waited for again. Relaxed: it is a hint, so it is not loom's.
    overdue: AtomicU64,
}

impl Allocator {
    pub fn new(heap: Arc<Heap>, scheduler: Arc<Scheduler>) -> Self {
        let growth = CachePadded(Mutex::new(LockRank::Growth, CopyQueues::default()));
        Self { heap, scheduler, growth, overdue: AtomicU64::new(0) }
    }

    /// Waits for some work unless that takes long, and returns whether it has ended.
    pub fn await_briefly(&self, work: &[Marker]) -> Result<bool> {
        let deadline = Instant::now() + PATIENCE;
        for marker in work {
            let is_overdue = || {
                marker.index() <= self.overdue.load(Ordering::Relaxed) || Instant::now() > deadline
            };
            while !marker.is_done()? {
                if is_overdue() {
                    self.overdue.store(self.scheduler.now(), Ordering::Relaxed);
                    return Ok(false);
                }
                self.waiting(|| std::thread::sleep(POLL_INTERVAL));
            }
            self.scheduler.await_marker(marker)?;
        }
        Ok(true)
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
