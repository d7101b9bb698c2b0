//! The parts of a device that moving memory works with.

use crate::alloc::Allocator;
use crate::heap::Heap;
use crate::schedule::Scheduler;
use crate::sync::Arc;

pub(crate) struct Pager {
    pub heap: Arc<Heap>,
    pub scheduler: Arc<Scheduler>,
    pub allocator: Allocator,
}

impl Pager {
    pub fn new(heap: Arc<Heap>, scheduler: Arc<Scheduler>) -> Self {
        Self { allocator: Allocator::new(heap.clone(), scheduler.clone()), heap, scheduler }
    }
}
