//! Opens and closes timelines, and waits for their work with no lock held (O3).

use std::sync::atomic::{AtomicUsize, Ordering};

use super::damage::Failure;
use super::progress::FEW;
use super::state::{Chores, State};
use super::track::{Deferred, Issuer, Marker, Receipt, TimelineKind};
use super::uses::{Index, Stamp, TimelineId};
use crate::backend::{Backend, Callback, Capabilities, Fence, Queue, Sharing};
use crate::error::{DeviceName, Error, Result};
use crate::headroom::Headroom;
use crate::heap::Heap;
use crate::sync::{Arc, Condvar, LockRank, Mutex, MutexGuard, assert_may_wait};
use crate::trace::Cause;

/// A queue that the scheduler orders.
pub(crate) struct Timeline {
    id: TimelineId,
    kind: TimelineKind,
    queue: Arc<dyn Queue>,
}

impl Timeline {
    #[inline]
    pub fn id(&self) -> TimelineId {
        self.id
    }

    #[inline]
    pub fn kind(&self) -> TimelineKind {
        self.kind
    }

    #[inline]
    pub fn queue(&self) -> &dyn Queue {
        &*self.queue
    }
}

#[repr(align(128))]
pub(crate) struct Scheduler {
    pub(super) state: Mutex<State>,
    /// Signalled when a lease or a move ends.
    pub(super) admitted: Condvar,
    /// A copy of the state's count, for a hint that needs no lock. So it is Relaxed, and not loom's.
    open_streams: AtomicUsize,
    pub capabilities: Capabilities,
    pub(super) heap: Arc<Heap>,
    pub backend: Arc<dyn Backend>,
}

impl Scheduler {
    pub fn new(heap: Arc<Heap>, backend: Arc<dyn Backend>, checks_residency: bool) -> Self {
        let mut state = State::default();
        state.checks_residency = checks_residency;
        Self {
            state: Mutex::new(LockRank::Schedule, state),
            admitted: Condvar::new(),
            open_streams: AtomicUsize::new(0),
            capabilities: backend.capabilities(),
            heap,
            backend,
        }
    }

    /// Whether it can matter to a stream which free space of a block an allocation gets.
    #[inline]
    pub fn has_independent_streams(&self) -> bool {
        self.open_streams.load(Ordering::Relaxed) > 1
            && self.capabilities.sharing != Sharing::WholeBuffers
    }

    pub fn create_queue(&self) -> Result<Box<dyn Queue>> {
        if self.heap.trace.is_some() || self.heap.lock().residency.is_timed {
            self.backend.create_timed_queue()
        } else {
            self.backend.create_queue()
        }
    }

    pub(super) fn for_timing(&self) -> (&Heap, bool) {
        (&self.heap, self.capabilities.timed_fences)
    }

    pub fn open(
        &self,
        kind: TimelineKind,
        queue: impl FnOnce() -> Result<Box<dyn Queue>>,
    ) -> Result<Timeline> {
        let headroom = Headroom::hold()?;
        headroom.reserve_slab(&mut self.state.lock().tracks, 1)?;
        let queue: Arc<dyn Queue> = queue()?.into();
        drop(headroom);
        let mut state = self.state.lock();
        let id = state.open_track(queue.clone(), kind);
        self.open_streams.store(state.open_streams, Ordering::Relaxed);
        self.tidy(state, FEW);
        Ok(Timeline { id, kind, queue })
    }

    /// Closes a stream's timeline without waiting. The queue is released once its work has ended.
    pub fn close(&self, timeline: &Timeline) {
        let mut state = self.state.lock();
        state.close_track(timeline.id);
        self.open_streams.store(state.open_streams, Ordering::Relaxed);
        let last = Stamp { timeline: timeline.id, index: state.tracks[timeline.id].submitted };
        // This has the timeline polled, and settled even if it is idle.
        state.defer(last, Deferred::Drop(Box::new(())));
        state.note_unsettled(timeline.id);
        self.tidy(state, FEW);
    }

    /// The index of the latest submission.
    pub fn now(&self) -> Index {
        self.state.lock().now
    }

    /// Whether failed work has left some memory wrong.
    pub fn has_damage(&self) -> bool {
        !self.state.lock().damage.is_empty()
    }

    /// If not, addresses that have no storage are not damaged.
    pub fn may_have_damaged_gaps(&self) -> bool {
        let state = self.state.lock();
        state.has_broken_off || !state.damage.is_empty()
    }

    /// A fence after all that is in the timeline's queue now, foreign work too.
    pub fn mark(&self, timeline: &Timeline) -> Result<Arc<dyn Fence>> {
        let mut state = self.state.lock();
        state.advance(timeline.id);
        let fence = state.tracks[timeline.id].mark();
        state.poll_if_due(timeline.id);
        self.tidy(state, 0);
        fence
    }

    /// Whether the timeline may have work that has not ended.
    pub fn may_be_busy(&self, timeline: &Timeline) -> bool {
        let track = &self.state.lock().tracks[timeline.id];
        timeline.kind == TimelineKind::AdoptedStream || track.done < track.submitted
    }

    /// Keeps `value` until the receipt's submission has ended. With `polls`, this also releases earlier values whose work has ended.
    pub fn keep(&self, receipt: &Receipt, value: Box<dyn Send>, polls: bool) {
        let mut state = self.state.lock();
        state.defer(receipt.stamp, Deferred::Drop(value));
        self.tidy(state, if polls { FEW } else { 0 });
    }

    /// Has the timeline's next sync or read report a failure that left no memory wrong.
    pub fn report_later(&self, timeline: &Timeline, error: Error) {
        let track = &mut self.state.lock().tracks[timeline.id];
        track.fail(0..0, Failure::new(error, track.serial));
    }

    /// Gives a search for a plan the time until `fence` ends.
    #[inline]
    fn await_planner(&self, fence: &dyn Fence) {
        self.heap.planning.wait_unless(|| fence.is_done().unwrap_or(true));
    }

    fn wait_for(&self, fence: &dyn Fence) -> Result<()> {
        self.await_planner(fence);
        fence.wait()
    }

    pub fn await_marker(&self, marker: &Marker) -> Result<()> {
        assert_may_wait();
        let wait = self.heap.wait(Cause::EarlierWork);
        self.wait_for(&*marker.fence)?;
        drop(wait);
        self.state.lock().note_done(marker.stamp);
        Ok(())
    }

    /// Waits for all that the timeline has now, and reports its first failure.
    pub fn sync(&self, timeline: &Timeline) -> Result<()> {
        let cause = if timeline.kind == TimelineKind::Internal {
            Cause::Transfer
        } else {
            Cause::Sync(Some(timeline.id))
        };
        self.finish(timeline, cause, |state| state.report(timeline.id))
    }

    /// Waits for all that any timeline has now, and reports the failure of one stream. The others keep theirs.
    pub fn sync_all(&self) -> Result<()> {
        let _wait = self.heap.wait(Cause::Sync(None));
        let mut state = self.state.lock();
        let mut markers = Vec::new();
        for timeline in Vec::from_iter(state.tracks.iter().map(|(timeline, _)| timeline)) {
            let track = &state.tracks[timeline];
            let last = match track.kind {
                // A submission of its own covers foreign work too, and has the queue asked for failures.
                Some(TimelineKind::Stream | TimelineKind::AdoptedStream) => state.advance(timeline),
                _ if track.done < track.submitted => Stamp { timeline, index: track.submitted },
                _ => continue,
            };
            markers.push(state.marker(last)?);
        }
        drop(state);
        markers.iter().try_for_each(|marker| self.await_marker(marker))?;
        let (mut state, settled) = self.settle(self.state.lock(), Index::MAX);
        let now = state.now;
        let mut streams = state.tracks.iter_mut().filter(|(_, track)| {
            matches!(track.kind, Some(TimelineKind::Stream | TimelineKind::AdoptedStream))
        });
        let reported = settled.and_then(|()| streams.try_for_each(|(_, track)| track.report(now)));
        drop_garbage(state);
        reported
    }

    /// Waits for all that the timeline has now, and leaves its failures for later.
    pub fn drain(&self, timeline: &Timeline) -> Result<()> {
        self.finish(timeline, Cause::EarlierWork, |_| Ok(()))
    }

    fn finish(
        &self,
        timeline: &Timeline,
        cause: Cause,
        then: impl FnOnce(&mut State) -> Result<()>,
    ) -> Result<()> {
        // A submission of its own covers foreign work too, and has the queue asked for failures.
        let stamp = self.state.lock().advance(timeline.id);
        let wait = || {
            let marker = self.heap.planning.is_running().then(|| self.state.lock().marker(stamp));
            marker.iter().flatten().for_each(|marker| self.await_planner(&*marker.fence));
            timeline.queue.finish()
        };
        self.wait(stamp, cause, wait, then)
    }

    /// Waits for a submission through its `fence`, and reports its failure or the timeline's first.
    pub fn complete(&self, receipt: &Receipt, fence: &dyn Fence) -> Result<()> {
        self.wait(
            receipt.stamp,
            Cause::Transfer,
            || self.wait_for(fence),
            |state| state.report(receipt.stamp.timeline).and(own(receipt, state)),
        )
    }

    /// Waits for a submission through its `fence`, and reports only its own failure.
    pub fn complete_alone(&self, receipt: &Receipt, fence: &dyn Fence) -> Result<()> {
        self.wait(
            receipt.stamp,
            Cause::Transfer,
            || self.wait_for(fence),
            |state| own(receipt, state),
        )
    }

    /// The failure of a submission that has been waited for.
    pub fn take_own_failure(&self, receipt: &Receipt) -> Result<()> {
        own(receipt, &mut self.state.lock())
    }

    /// The failure of a submission that is known to have ended. Its timeline still has to report it.
    pub fn outcome_of(&self, receipt: &Receipt) -> Result<()> {
        if !receipt.is_settled() {
            self.settle_through(receipt.stamp)?;
        }
        receipt
            .outcome
            .get()
            .and_then(Option::as_ref)
            .map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    pub fn device(&self) -> &DeviceName {
        self.heap.device()
    }

    /// Blocks in `wait`, which ends with the submission even if it fails. `then` sees it settled.
    fn wait(
        &self,
        stamp: Stamp,
        cause: Cause,
        wait: impl FnOnce() -> Result<()>,
        then: impl FnOnce(&mut State) -> Result<()>,
    ) -> Result<()> {
        assert_may_wait();
        let traced = self.heap.wait(cause);
        let waited = wait();
        let is_traced = traced.map(drop).is_some();
        let mut state = self.state.lock();
        state.note_done(stamp);
        state.poll(FEW);
        let (mut state, settled) = self.settle(state, Index::MAX);
        let reported = settled.and_then(|()| then(&mut state));
        drop_garbage(state);
        if is_traced {
            self.heap.flush_outputs();
        }
        reported.and(waited)
    }

    /// Completes the transfers that have ended.
    pub fn poll_transfers(&self) {
        let mut state = self.state.lock();
        for position in 0..state.copy_queues.len() {
            let copy_queue = state.copy_queues[position];
            state.poll_timeline(copy_queue);
        }
        self.tidy(state, 0);
    }

    /// Releases all that has waited for work which has ended.
    pub fn tidy_all(&self) {
        self.tidy(self.state.lock(), usize::MAX);
    }

    fn tidy(&self, mut state: MutexGuard<'_, State>, polls: usize) {
        state.poll(polls);
        // If the driver fails to answer, the next call asks again.
        drop_garbage(self.settle(state, Index::MAX).0);
    }

    /// Settles the submissions that have ended, up to `limit`. The lock is released to settle imports on their own
    /// devices. Imports were submitted earlier, so two devices that copy to each other cannot go round for ever.
    fn settle<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        limit: Index,
    ) -> (MutexGuard<'a, State>, Result<()>) {
        loop {
            let (receipt, issuer, _) = match state.settle(limit, &self.heap) {
                Ok(Some(import)) => import,
                settled => return (state, settled.map(drop)),
            };
            drop(state);
            // A device that has closed has settled everything. If its driver does not answer, the data is in doubt.
            let doubt =
                issuer.upgrade().and_then(|issuer| issuer.settle_through(receipt.stamp).err());
            receipt
                .outcome
                .get_or_init(|| doubt.map(|error| (Failure::new(error.clone(), 0), error)));
            state = self.state.lock();
        }
    }

    #[cold]
    pub(super) fn do_chores(&self, chores: Chores) {
        if let Some(queue) = chores.finish {
            let _ = queue.finish();
        }
        if chores.settle {
            self.tidy(self.state.lock(), 0);
        }
        if chores.flush {
            self.heap.flush_outputs();
        }
    }

    /// Waits for all work, and releases every block and queue.
    pub fn shut_down(self: &Arc<Self>) {
        let queues: Vec<_> =
            self.state.lock().tracks.iter().map(|(id, track)| (id, track.queue.clone())).collect();
        if Callback::is_thread_awaited()
            || queues.iter().any(|(_, queue)| queue.runs_on_this_thread())
        {
            // A host kernel dropped the last handle, and the queues may be waiting for that kernel. If no thread
            // can be started, the memory must leak rather than be freed under queued work.
            let scheduler = std::mem::ManuallyDrop::new(self.clone());
            let close = move || std::mem::ManuallyDrop::into_inner(scheduler).shut_down();
            let _ = std::thread::Builder::new().name("vaddr-close".into()).spawn(close);
            return;
        }
        for (_, queue) in &queues {
            // No caller is left to report a failure to, and the work has ended either way (O2).
            let _ = queue.finish();
        }
        let mut state = self.state.lock();
        let index = state.now;
        queues.iter().for_each(|&(timeline, _)| state.note_done(Stamp { timeline, index }));
        // Other devices may hold receipts of this one's.
        let rest = std::mem::take(&mut *self.settle(state, Index::MAX).0);
        drop(rest);
    }
}

impl Issuer for Scheduler {
    fn settle_through(&self, stamp: Stamp) -> Result<()> {
        let mut state = self.state.lock();
        state.note_done(stamp);
        let (state, settled) = self.settle(state, stamp.index);
        drop_garbage(state);
        settled
    }
}

impl State {
    fn report(&mut self, timeline: TimelineId) -> Result<()> {
        self.tracks[timeline].report(self.now)
    }
}

/// A settled submission's own failure, which the timeline then need not report again.
fn own(receipt: &Receipt, state: &mut State) -> Result<()> {
    let Some(Some((failure, error))) = receipt.outcome.get() else { return Ok(()) };
    let track = &mut state.tracks[receipt.stamp.timeline];
    if let Some(position) = track.unreported.iter().position(|it| it == failure) {
        track.unreported.remove(position).note_reported(track.serial, state.now);
    }
    Err(error.clone())
}

fn drop_garbage(mut state: MutexGuard<'_, State>) {
    let garbage = std::mem::take(&mut state.garbage);
    drop(state);
    drop(garbage);
}
