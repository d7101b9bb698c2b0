//! A queue's unfinished commands. `clFinish` need not report a failed command, so each one's event is kept
//! until it has ended. The same events let another queue wait for exactly one command.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cl::CL_COMPLETE;
use super::event::failure_of;
use super::raw::ClEvent;
use crate::error::{Error, Result};

/// The events of ended commands are released after this many new ones. Intel's driver launches a fifth faster
/// when it can reuse their memory while that is still in the cache.
const RELEASE_EVERY: usize = 32;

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
}

impl Command {
    fn status(&self) -> Result<i32> {
        match self.event.as_ref().expect("it has its event") {
            Event::Own(event) => event.status(),
            Event::Shared(event) => event.status(),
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
        self.unfinished.push_back(Command { event: Some(Event::Own(event)), call, submission });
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
            let status = command.status()?;
            if status > CL_COMPLETE {
                break;
            }
            self.failures
                .extend(failure_of(command.call, status).map(|error| (command.submission, error)));
            self.ended = command.submission;
            self.unfinished.pop_front();
        }
        Ok(())
    }
}
