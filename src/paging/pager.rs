//! What paging works with.

use crate::backend::Backend;
use crate::heap::Heap;
use crate::pool::Arena;
use crate::schedule::{Scheduler, Timeline, TimelineId};
use crate::sync::{Arc, CachePadded, Mutex, Rank};

/// The arena of `Device::allocate`.
pub(crate) const DEVICE_ARENA: Arena = 0;

/// The arena of a stream. Streams past the last arena share the device's.
pub(crate) fn arena_of(timeline: TimelineId) -> Arena {
    Arena::try_from(timeline + 1).unwrap_or(DEVICE_ARENA)
}

/// The stream whose arena this is.
pub(super) fn timeline_of(arena: Arena) -> Option<TimelineId> {
    TimelineId::from(arena).checked_sub(1)
}

pub(crate) struct Pager {
    pub(super) heap: Arc<Heap>,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) backend: Arc<dyn Backend>,
    /// Whether the device has `spill=on`.
    pub(super) spills: bool,
    /// The growth lock. It guards the timeline of moves, which the first move creates.
    pub(super) growth: CachePadded<Mutex<Option<Timeline>>>,
}

impl Pager {
    pub fn new(
        heap: Arc<Heap>,
        scheduler: Arc<Scheduler>,
        backend: Arc<dyn Backend>,
        spills: bool,
    ) -> Self {
        Self {
            heap,
            scheduler,
            backend,
            spills,
            growth: CachePadded(Mutex::new(Rank::Growth, None)),
        }
    }
}
