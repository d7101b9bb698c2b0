//! Reads the times of commands from a device, and puts them on the host's clock.

use std::ops::Range;

use crate::backend::{Fence, Queue};
use crate::error::Result;
use crate::sync::Arc;

/// A driver may give the time between two fences in single precision, so the origin moves up once it is this old.
const ORIGIN_NANOS: i64 = 1_000_000_000;

/// Which of the device's clocks has a command's times, and those times.
pub(super) type Reading = (usize, Range<i64>);

/// Where a command's times come from.
#[derive(Clone)]
pub(super) enum Stopwatch {
    /// The queue reports them, once it has.
    Queue(Option<Range<u64>>),
    /// Timed fences before the command, and after it.
    Fences(Arc<dyn Fence>, Option<Arc<dyn Fence>>),
    /// The device has no clock, so the time of the call stands for the command's.
    Host,
}

impl Stopwatch {
    /// For commands that the library is about to queue.
    pub fn start(queue: &dyn Queue, has_timed_fences: bool) -> Self {
        if queue.time_submission() {
            Self::Queue(None)
        } else {
            Self::with_fences(queue, has_timed_fences)
        }
    }

    /// For work that the queue does not see.
    pub fn with_fences(queue: &dyn Queue, has_timed_fences: bool) -> Self {
        match has_timed_fences.then(|| queue.mark_timed()) {
            Some(Ok(start)) => Self::Fences(start, None),
            _ => Self::Host,
        }
    }

    pub fn stop(&mut self, queue: &dyn Queue) {
        if let Self::Fences(_, end) = self {
            *end = queue.mark_timed().ok();
        }
    }
}

/// The host's time less a device clock's. No driver is asked: a command starts after it was queued and ends before it is
/// seen to have ended, and the offset moves as little as those bounds allow. That also follows a clock that drifts.
#[derive(Default)]
pub(super) struct Offset(Option<i64>);

impl Offset {
    pub fn note(&mut self, times: &Range<i64>, queued: u64, seen: u64) {
        let (least, most) = (queued as i64 - times.start, seen as i64 - times.end);
        self.0 = Some(self.0.unwrap_or(least).max(least).min(most));
    }

    pub fn apply(&self, times: &Range<i64>) -> Range<u64> {
        let on_host = |time: i64| (time + self.0.unwrap_or(0)).max(0) as u64;
        on_host(times.start)..on_host(times.end)
    }
}

#[derive(Default)]
pub(super) struct Clocks {
    /// That of the queues' own times, and that of timed fences.
    pub offsets: [Offset; 2],
    /// A timed fence that has ended, and its time.
    origin: Option<(Arc<dyn Fence>, i64)>,
}

impl Clocks {
    /// The clock and the times of a command that has ended. `None` if it has none, as when it failed.
    pub fn read(&mut self, stopwatch: &Stopwatch) -> Option<Reading> {
        match stopwatch {
            // Only differences matter, and without the top bits they cannot overflow.
            Stopwatch::Queue(Some(times)) => {
                let [start, end] = [times.start, times.end].map(|it| (it & u64::MAX >> 2) as i64);
                Some((0, start..end))
            }
            Stopwatch::Fences(start, Some(end)) if end.is_done().ok()? => {
                Some((1, self.time_of(start).ok()?..self.time_of(end).ok()?))
            }
            _ => None,
        }
    }

    fn time_of(&mut self, fence: &Arc<dyn Fence>) -> Result<i64> {
        let nanos =
            |end: &dyn Fence, start| end.elapsed_since(start).map(|it| it.as_nanos() as i64);
        // A fence that has no time must not become the origin.
        let (origin, origin_time) = match &self.origin {
            Some(origin) => origin.clone(),
            None => (fence.clone(), 0),
        };
        let elapsed = match nanos(&**fence, &*origin)? {
            0 => -nanos(&*origin, &**fence)?,
            elapsed => elapsed,
        };
        if self.origin.is_none() || elapsed > ORIGIN_NANOS {
            self.origin = Some((fence.clone(), origin_time + elapsed));
        }
        Ok(origin_time + elapsed)
    }
}

#[test]
fn the_offset_follows_a_clock_that_drifts() {
    let mut offset = Offset::default();
    // The device's clock starts at 5,000, and gains 10 in each round of 1,000.
    for round in 0..100 {
        let times = 5_002 + round * 1_010..5_500 + round * 1_010;
        let queued = round as u64 * 1_000;
        offset.note(&times, queued, queued + 503);
        let on_host = offset.apply(&times);
        assert!(on_host.start >= queued && on_host.end <= queued + 503, "{round}: {on_host:?}");
    }
}
