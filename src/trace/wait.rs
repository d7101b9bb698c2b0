//! The host's waits, each with its cause.

use std::cell::Cell;

use super::clock::now;
use super::events::{Trace, Track};

thread_local! {
    /// How long paging has held this thread up since it last queued work on a stream, and on which device.
    static PAGING_NANOS: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
}

impl Trace {
    fn paging_nanos(&self) -> u64 {
        let (nanos, device) = PAGING_NANOS.get();
        if device == self.device_number() { nanos } else { 0 }
    }

    pub fn take_paging_nanos(&self) -> u64 {
        let nanos = self.paging_nanos();
        PAGING_NANOS.take();
        nanos
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// A sync of one stream, or of all.
    Sync(Option<usize>),
    Event,
    Transfer,
    /// Queued work that must end before the call can go on.
    EarlierWork,
    /// Another thread's call that has the same memory to itself.
    OtherCall,
    Compiling,
    NewBuffer,
    /// The call makes room, or brings its operands back.
    Paging,
    /// The call starts moves that later calls will need.
    PagingAhead,
}

/// Records its own lifetime as a wait.
pub(crate) struct Wait<'a> {
    trace: &'a Trace,
    cause: Cause,
    start: u64,
    /// The thread's paging time at the start, so that a wait within this one does not count twice.
    paging_nanos: u64,
}

impl<'a> Wait<'a> {
    #[cold]
    pub fn new(trace: &'a Trace, cause: Cause) -> Self {
        Self { trace, cause, start: now(), paging_nanos: trace.paging_nanos() }
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let times = self.start..now();
        if matches!(self.cause, Cause::Paging | Cause::PagingAhead) {
            PAGING_NANOS
                .set((self.paging_nanos + (times.end - times.start), self.trace.device_number()));
        }
        let (name, stream) = match self.cause {
            Cause::Sync(stream) => ("sync", stream),
            Cause::Event => ("event", None),
            Cause::Transfer => ("transfer", None),
            Cause::EarlierWork => ("earlier work", None),
            Cause::OtherCall => ("another thread's call", None),
            Cause::Compiling => ("compiling", None),
            Cause::NewBuffer => ("new buffer", None),
            Cause::Paging => ("paging", None),
            Cause::PagingAhead => ("paging ahead", None),
        };
        let args = stream.map(|stream| format!(r#""stream":{stream}"#)).unwrap_or_default();
        self.trace.span(Track::Thread, "wait", name, times, format_args!("{args}"));
    }
}
