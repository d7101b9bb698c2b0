//! Starts and stops the timing of submissions, for the trace or the planner.

use super::clocks::Stopwatch;
use super::operation::Operation;
use super::state::State;
use super::timing::{Step, Timed};
use super::track::TimelineKind;
use super::uses::TimelineId;
use crate::heap::Heap;
use crate::trace::now;

impl State {
    /// Starts to time the draft's commands. The timeline's waits for other work have been queued.
    #[cold]
    pub fn start_timing(
        &mut self,
        (heap, has_timed_fences): (&Heap, bool),
        timeline: TimelineId,
        operation: Operation<'_>,
    ) -> Option<Box<Timed>> {
        // Zeros for new storage come before the call that is to be sampled.
        let sample = self.draft.sample.take_if(|_| !matches!(operation, Operation::Zero));
        if matches!(operation, Operation::Ordering) || sample.is_none() && heap.trace.is_none() {
            return None;
        }
        let track = &mut self.tracks[timeline];
        let is_stream = track.kind != Some(TimelineKind::Internal);
        let describe = |_| operation.describe(heap, (timeline, is_stream), &self.draft.uses);
        let description = heap.trace.as_ref().map(describe);
        let start = now();
        let stopwatch = match operation {
            Operation::Pin => Stopwatch::with_fences(&*track.queue, has_timed_fences),
            _ => Stopwatch::start(&*track.queue, has_timed_fences),
        };
        Some(Box::new(Timed {
            stopwatch,
            description,
            sample,
            queued: start..start,
            paging_nanos: heap
                .trace
                .as_ref()
                .filter(|_| is_stream)
                .map_or(0, |it| it.take_paging_nanos()),
            waits_for_move: is_stream && std::mem::take(&mut track.timing.waits_for_move),
        }))
    }

    /// Records the draft's call, unless it has failed. A pin's timing stays in the draft, since it goes on.
    #[cold]
    pub fn trace_submission(
        &mut self,
        heap: &Heap,
        timeline: TimelineId,
        operation: Operation<'_>,
        is_queued: bool,
    ) {
        let (Some(timed), true) = (self.draft.timed.take(), is_queued) else { return };
        if let Some(trace) = &heap.trace {
            operation.record(trace, timeline, &self.draft.uses, &self.draft.unbacked);
        }
        if matches!(operation, Operation::Pin) {
            (self.draft.timed, self.chores.flush) = (Some(timed), true);
        } else {
            self.stop_timing(timeline, *timed);
        }
    }

    /// Ends the timing with all that the timeline's queue has now.
    #[cold]
    pub fn stop_timing(&mut self, timeline: TimelineId, mut timed: Timed) {
        timed.queued.end = now();
        timed.stopwatch.stop(&*self.tracks[timeline].queue);
        self.add_step(timeline, Step::Command(timed));
        self.chores.flush = true;
    }

    pub fn add_step(&mut self, timeline: TimelineId, step: Step) {
        let track = &mut self.tracks[timeline];
        let is_end = !matches!(step, Step::Begin(_));
        track.timing.steps.push_back((track.submitted, step));
        // An idle stream would not be settled again.
        if is_end && track.done == track.submitted {
            self.note_unsettled(timeline);
            self.chores.settle = true;
        }
    }
}
