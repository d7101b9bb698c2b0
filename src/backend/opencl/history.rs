//! A queue's unfinished commands. `clFinish` need not report a failed command, so each one's event is kept
//! until it has ended. The same events let another queue wait for exactly one command.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::cl::CL_COMPLETE;
use super::event::failure_of;
use super::raw::ClEvent;
use crate::error::{Error, Result};

/// The events of ended commands are released after this many new ones. Intel's driver launches a fifth faster
/// when it can reuse their memory while that is still in the cache.
const RELEASE_EVERY: usize = 32;

pub(super) const BARRIER: &str = "clEnqueueBarrierWithWaitList";

/// Most events are never shared, and so need no allocation.
enum Event {
    Own(ClEvent),
    Shared(Arc<ClEvent>),
}

struct Command {
    /// `None` only while it is being shared.
    event: Option<Event>,
    call: &'static str,
    submission: u64,
    is_timed: bool,
}

impl Command {
    fn event(&self) -> &ClEvent {
        match self.event.as_ref().expect("it has its event") {
            Event::Own(event) => event,
            Event::Shared(event) => event,
        }
    }

    fn share(&mut self) -> Arc<ClEvent> {
        let shared = match self.event.take().expect("it has its event") {
            Event::Own(event) => Arc::new(event),
            Event::Shared(event) => event,
        };
        self.event = Some(Event::Shared(shared.clone()));
        shared
    }
}

#[derive(Default)]
pub(super) struct History {
    unfinished: VecDeque<Command>,
    /// Counts commands, modulo [`RELEASE_EVERY`].
    kept: usize,
    /// The submission of the last command that has been seen to end.
    ended: u64,
    pub failures: Vec<(u64, Error)>,
    /// The latest submission that is to be timed, and the times of the commands that have ended.
    pub timed: u64,
    pub times: Vec<(u64, Range<u64>)>,
}

/// The end of a submission, as far as it is known.
pub(super) enum End {
    Passed,
    Event(Arc<ClEvent>),
    /// No command of ours has been queued since, and foreign ones may have been.
    Unknown,
}

impl History {
    #[inline]
    pub fn keep(&mut self, event: ClEvent, call: &'static str, submission: u64) {
        self.kept = (self.kept + 1) % RELEASE_EVERY;
        if self.kept == 0 {
            // If the driver fails to answer, the list grows and the next sync asks again.
            let _ = self.forget_ended();
        }
        let is_timed = submission == self.timed && call != BARRIER;
        self.unfinished.push_back(Command {
            event: Some(Event::Own(event)),
            call,
            submission,
            is_timed,
        });
    }

    pub fn share_newest(&mut self) -> Arc<ClEvent> {
        self.unfinished.back_mut().expect("a command was just kept").share()
    }

    pub fn end_of(&mut self, submission: u64) -> End {
        let later = self.unfinished.partition_point(|command| command.submission <= submission);
        match later.checked_sub(1).filter(|&last| self.unfinished[last].submission == submission) {
            Some(last) => End::Event(self.unfinished[last].share()),
            None if self.ended >= submission => End::Passed,
            None => {
                self.unfinished.get_mut(later).map_or(End::Unknown, |next| End::Event(next.share()))
            }
        }
    }

    pub fn forget_ended(&mut self) -> Result<()> {
        while let Some(command) = self.unfinished.front() {
            let status = command.event().status()?;
            if status > CL_COMPLETE {
                break;
            }
            self.failures
                .extend(failure_of(command.call, status).map(|error| (command.submission, error)));
            // A command that failed has no times.
            if command.is_timed
                && let Ok(times) = command.event().times()
            {
                self.times.push((command.submission, times));
            }
            self.ended = command.submission;
            self.unfinished.pop_front();
        }
        Ok(())
    }
}
