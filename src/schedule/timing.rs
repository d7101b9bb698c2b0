//! Follows a timeline's timed commands until they have ended, and then gives the planner their times, and the trace their
//! spans, the user's spans around them, and the time that the stream stood idle for memory.

use std::collections::VecDeque;
use std::ops::Range;

use super::clocks::{Clocks, Reading, Stopwatch};
use super::operation::Description;
use super::uses::{Index, TimelineId};
use crate::backend::Queue;
use crate::heap::Heap;
use crate::plan::Sample;
use crate::trace::{Trace, Track, now};

/// A command that is being queued, or has been.
#[derive(Clone)]
pub(crate) struct Timed {
    pub(super) stopwatch: Stopwatch,
    /// For the trace, and for the planner.
    pub(super) description: Option<Description>,
    pub(super) sample: Option<Sample>,
    /// The host's times of the call.
    pub(super) queued: Range<u64>,
    /// How long paging kept the host from making the call, and whether the command waits for a move.
    pub(super) paging_nanos: u64,
    pub(super) waits_for_move: bool,
}

pub(super) enum Step {
    Command(Timed),
    /// The ends of a user's span, which is known by its start on the host.
    Begin(u64),
    End(u64, Box<str>),
}

#[derive(Default)]
pub(super) struct Timing {
    /// Each with the timeline's latest submission at the time, oldest first.
    pub steps: VecDeque<(Index, Step)>,
    /// Whether the timeline has been made to wait for a move since its last timed command.
    pub waits_for_move: bool,
    /// The end of the last command, on the host's clock.
    last_end: u64,
    /// The same for samples, on each of the device's clocks.
    sampled_until: [i64; 2],
    /// The user's spans that have begun, each with the start of its first command.
    open: Vec<(u64, Option<u64>)>,
}

impl Timed {
    /// The part of the gap between `last_end` and the command's `start` that paging has caused.
    fn stall(&self, last_end: u64, start: u64) -> Range<u64> {
        let queued = self.queued.end.min(start);
        let end = if self.waits_for_move { start } else { queued };
        queued.saturating_sub(self.paging_nanos).max(last_end)..end
    }
}

impl Timing {
    /// Reports the steps up to the submission `done`.
    #[cold]
    pub fn finish(
        &mut self,
        (timeline, queue): (TimelineId, &dyn Queue),
        done: Index,
        clocks: &mut Clocks,
        heap: &Heap,
    ) {
        queue.take_times(&mut |index, times| self.note_times(index, times));
        let (count, seen) = (self.steps.partition_point(|step| step.0 <= done), now());
        let ended = Vec::from_iter(self.steps.drain(..count).map(|(_, step)| {
            let Step::Command(timed) = &step else { return (step, None) };
            let reading = clocks.read(&timed.stopwatch);
            if let Some((clock, times)) = &reading {
                clocks.offsets[*clock].note(times, timed.queued.start, seen);
            }
            (step, reading)
        }));
        let mut state = heap.lock();
        for (step, reading) in &ended {
            if let Step::Command(Timed { sample: Some(sample), .. }) = *step {
                // Pins overlap, and their time must count once.
                let nanos = reading.as_ref().map(|(clock, times)| {
                    let until = &mut self.sampled_until[*clock];
                    let start = times.start.max(std::mem::replace(until, times.end.max(*until)));
                    (times.end - start).max(0) as u64
                });
                state.with_planner(|planner| planner.note_time(sample, nanos));
            }
        }
        drop(state);
        if let Some(trace) = &heap.trace {
            let idle_nanos = self.trace_steps(trace, timeline, clocks, ended);
            heap.lock().residency.traffic.idle_nanos += idle_nanos;
        }
    }

    /// Returns the idle time among them.
    fn trace_steps(
        &mut self,
        trace: &Trace,
        timeline: TimelineId,
        clocks: &Clocks,
        ended: Vec<(Step, Option<Reading>)>,
    ) -> u64 {
        let mut idle_nanos = 0;
        for (step, reading) in ended {
            match (step, reading) {
                (
                    Step::Command(ref timed @ Timed { description: Some(ref description), .. }),
                    Some((clock, times)),
                ) => {
                    let times = clocks.offsets[clock].apply(&times);
                    let stall = timed.stall(self.last_end, times.start);
                    if !stall.is_empty() {
                        idle_nanos += stall.end - stall.start;
                        self.note_start(stall.start);
                        trace.span(
                            description.track,
                            "idle",
                            "waiting for memory",
                            stall,
                            format_args!(""),
                        );
                    }
                    self.trace_command(trace, description, times, "");
                }
                (
                    Step::Command(Timed {
                        stopwatch: Stopwatch::Host,
                        description: Some(description),
                        queued,
                        ..
                    }),
                    _,
                ) => {
                    self.trace_command(trace, &description, queued, r#","clock":"host""#);
                }
                (Step::Command(_), _) => {}
                (Step::Begin(id), _) => self.open.push((id, None)),
                (Step::End(id, name), _) => {
                    let position = self.open.iter().rposition(|span| span.0 == id);
                    if let Some((_, Some(start))) = position.map(|it| self.open.remove(it)) {
                        trace.span(
                            Track::Spans(timeline),
                            "span",
                            &name,
                            start..self.last_end,
                            format_args!(""),
                        );
                    }
                }
            }
        }
        idle_nanos
    }

    /// A submission's span reaches from its first command to its last.
    fn note_times(&mut self, index: Index, times: Range<u64>) {
        let first = self.steps.partition_point(|step| step.0 < index);
        if let Some((_, Step::Command(Timed { stopwatch: Stopwatch::Queue(known), .. }))) =
            self.steps.get_mut(first).filter(|step| step.0 == index)
        {
            *known = Some(known.as_ref().map_or(times.start, |it| it.start)..times.end);
        }
    }

    fn note_start(&mut self, time: u64) {
        self.open.iter_mut().for_each(|span| _ = span.1.get_or_insert(time));
    }

    fn trace_command(
        &mut self,
        trace: &Trace,
        description: &Description,
        times: Range<u64>,
        more: &str,
    ) {
        let Description { track, category, name, operands } = description;
        // A queue runs in order, and a viewer drops spans that overlap. Pins do overlap, and the clock's offset can change.
        let start = times.start.max(self.last_end);
        self.last_end = times.end.max(start);
        self.note_start(start);
        trace.span(
            *track,
            category,
            name,
            start..self.last_end,
            format_args!(r#""operands":[{operands}]{more}"#),
        );
    }
}
