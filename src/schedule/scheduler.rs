//! The schedule lock, and the waits that happen outside it.

use std::ops::{Deref, DerefMut};

use super::hazards::{Index, Marker, State, TimelineId, TimelineKind};
use crate::backend::{Backend, Fence, Place, Queue};
use crate::error::{Error, Result};
use crate::headroom::Headroom;
use crate::kernel::Access;
use crate::space::{BufferId, Mapping};
use crate::sync::{Arc, Mutex, MutexGuard, Rank};

/// Bytes that a command uses, and how.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub mapping: Mapping,
    pub addr: u64,
    pub len_bytes: u64,
    pub access: Access,
}

impl Use {
    /// A whole allocation, as a move uses it.
    pub fn of_move(mapping: Mapping, access: Access) -> Self {
        Self { mapping, addr: mapping.base, len_bytes: mapping.len_bytes, access }
    }

    /// Where it starts in its block.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.mapping.offset_of(self.addr)
    }
}

/// A queue, as the scheduler knows it.
pub(crate) struct Timeline {
    id: TimelineId,
    queue: Arc<dyn Queue>,
    /// The first failure that has been found, and is kept for the next sync or read to report.
    held_failure: Mutex<Option<Error>>,
}

impl Timeline {
    pub fn id(&self) -> TimelineId {
        self.id
    }

    pub fn queue(&self) -> &dyn Queue {
        &*self.queue
    }

    pub fn hold_failure(&self, error: Error) {
        self.held_failure.lock().get_or_insert(error);
    }

    /// The first failure of work that has ended, which is then forgotten.
    pub fn take_failure(&self) -> Result<()> {
        let queued = self.queue.take_failure();
        self.held_failure.lock().take().map_or(queued, Err)
    }
}

#[derive(Default)]
struct Shared {
    state: State,
    /// Of the command that is being put together. They are kept here so that it allocates nothing.
    uses: Vec<Use>,
    places: Vec<Place>,
    blocks: Vec<(BufferId, Access)>,
}

#[repr(align(128))]
pub(crate) struct Scheduler(Mutex<Shared>);

/// The schedule lock, held. No place changes meanwhile, and no other thread queues anything.
pub(crate) struct Session<'a>(MutexGuard<'a, Shared>);

impl Scheduler {
    pub fn new(checks_residency: bool) -> Self {
        let mut shared = Shared::default();
        shared.state.set_checks_residency(checks_residency);
        Self(Mutex::new(Rank::Schedule, shared))
    }

    #[inline]
    pub fn session(&self) -> Session<'_> {
        let mut shared = self.0.lock();
        shared.uses.clear();
        Session(shared)
    }

    pub fn try_session(&self) -> Option<Session<'_>> {
        self.0.try_lock().map(Session)
    }

    pub fn open(
        &self,
        kind: TimelineKind,
        queue: impl FnOnce() -> Result<Box<dyn Queue>>,
    ) -> Result<Timeline> {
        let headroom = Headroom::hold()?;
        self.session().reserve(&headroom)?;
        let queue: Arc<dyn Queue> = queue()?.into();
        drop(headroom);
        let id = self.session().open_timeline(queue.clone(), kind);
        Ok(Timeline { id, queue, held_failure: Mutex::new(Rank::Leaf, None) })
    }

    pub fn close(&self, timeline: &Timeline) {
        self.session().close_timeline(timeline.id);
    }

    /// The index of the latest submission.
    pub fn now(&self) -> Index {
        self.session().now()
    }

    /// A fence after all that is in the timeline's queue now.
    pub fn mark(&self, timeline: &Timeline) -> Result<Arc<dyn Fence>> {
        self.session().mark(timeline.id)
    }

    /// Keeps `memory` until the fence is done.
    pub fn park(&self, timeline: &Timeline, fence: Arc<dyn Fence>, memory: Box<dyn Send>) {
        self.session().park(timeline.id, fence, memory);
    }

    /// Blocks in `wait` with no lock held, and notes that the work up to `submitted` has ended.
    pub fn await_work(
        &self,
        timeline: &Timeline,
        submitted: Index,
        wait: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let waited = wait();
        self.session().note_done(timeline.id, submitted);
        waited
    }

    pub fn await_marker(&self, (timeline, (index, fence)): &(TimelineId, Marker)) -> Result<()> {
        fence.wait()?;
        self.session().note_done(*timeline, *index);
        Ok(())
    }

    /// Waits for all that the timeline has now, and reports its first failure.
    pub fn sync(&self, timeline: &Timeline) -> Result<()> {
        let waited = self.await_work(timeline, self.now(), || timeline.queue.finish());
        timeline.take_failure().and(waited)
    }

    /// Waits for all work, and releases every block and queue.
    pub fn shut_down(&self, backend: &Arc<dyn Backend>) {
        let state = std::mem::take(&mut self.0.lock().state);
        if state.runs_on_this_thread() {
            // A host kernel dropped the last handle, and its thread cannot wait for itself. If no
            // thread can be started, the memory must leak rather than be freed under queued work.
            let closing = std::mem::ManuallyDrop::new((state, backend.clone()));
            let close = move || drop(std::mem::ManuallyDrop::into_inner(closing));
            let _ = std::thread::Builder::new().name("vaddr-close".into()).spawn(close);
        }
    }
}

impl Session<'_> {
    #[inline]
    pub fn add_use(&mut self, used: Use) {
        self.0.uses.push(used);
    }

    #[inline]
    pub fn uses(&self) -> &[Use] {
        &self.0.uses
    }

    /// Runs `enqueue` once `timeline` waits for all that conflicts with the uses. It gets a place for each.
    #[inline]
    pub fn submit<R>(
        &mut self,
        timeline: &Timeline,
        enqueue: impl FnOnce(&dyn Queue, &[Place]) -> Result<R>,
    ) -> Result<R> {
        let Shared { state, uses, places, blocks } = &mut *self.0;
        places.clear();
        blocks.clear();
        for used in &*uses {
            places.push(state.place(used.mapping.buffer, used.offset()));
            blocks.push((used.mapping.buffer, used.access));
        }
        state.submit(timeline.id, blocks, || enqueue(&*timeline.queue, places))
    }
}

impl Deref for Session<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.0.state
    }
}

impl DerefMut for Session<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0.state
    }
}
