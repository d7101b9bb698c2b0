//! Decides whether a call runs whole or by parts, and finds a size of part that the device can take.

use std::ops::Range;

use vaddr::{Allocation, Error, Result};

use crate::context::Context;
use crate::element::Element;

/// Pinned memory can leave less room than the device promises, so parts are tried at these fractions of the usual size.
const SHRINKING: [u64; 3] = [4, 16, 64];

/// A call that writes by parts goes over them twice, so that a shortage refuses it before anything has changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pass {
    /// Gives storage to each part's windows and brings them to the device together, but changes no element.
    Rehearsal,
    Real,
}

/// The next length to try for a side of a part. Powers of two keep the windows of different calls from crossing each
/// other's ends, which would make the device merge segments.
pub(crate) fn halved(len: usize) -> usize {
    len.next_power_of_two() / 2
}

/// Divides `0..len` into runs of `step`, of which the last may be shorter.
pub(crate) fn runs(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

impl Context {
    /// Whether the device has room for `windows`, which are ranges of addresses, beside temporaries of these sizes.
    /// Windows that overlap count as one, since they must share a buffer.
    pub(crate) fn holds(&self, windows: &mut [Range<u64>], temporary_bytes: &[u64]) -> bool {
        windows.sort_unstable_by_key(|window| window.start);
        for next in 1..windows.len() {
            let Range { start, end } = windows[next - 1];
            if windows[next].start < end {
                windows[next] = start..end.max(windows[next].end);
                windows[next - 1] = start..start;
            }
        }
        let window_bytes = windows.iter().map(|window| window.end - window.start);
        self.device().room().holds(window_bytes.chain(temporary_bytes.iter().copied()))
    }

    /// Runs `whole` if the call `fits`, and else `by_parts`. A shortage in `whole` must have changed nothing.
    pub(crate) fn whole_or<R>(
        &self,
        fits: bool,
        whole: impl FnOnce() -> Result<R>,
        by_parts: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        if !fits {
            return by_parts();
        }
        // Parts need less memory than the whole only on a device that spills.
        whole().or_else(|error| {
            if self.device().spills() && error.is_shortage() { by_parts() } else { Err(error) }
        })
    }

    /// Calls `attempt` with ever fewer bytes for a part, until it meets no shortage. It must change no operand.
    pub(crate) fn shrinking<R>(&self, attempt: impl Fn(u64) -> Result<R>) -> Result<R> {
        let part_bytes = self.device().room().part_bytes;
        let mut outcome = attempt(part_bytes);
        for fraction in SHRINKING {
            if outcome.as_ref().is_err_and(Error::is_shortage) {
                outcome = attempt(part_bytes / fraction);
            }
        }
        outcome
    }

    /// Makes both passes over the parts that `divide` describes, given the bytes for each.
    pub(crate) fn rehearsed<Parts>(
        &self,
        divide: impl Fn(u64) -> Result<Parts>,
        run: impl Fn(&Parts, Pass) -> Result<()>,
    ) -> Result<()> {
        let room = self.device().room();
        if room.is_assured {
            return run(&divide(room.part_bytes)?, Pass::Real);
        }
        let parts = self.shrinking(|part_bytes| {
            let parts = divide(part_bytes)?;
            run(&parts, Pass::Rehearsal).map(|()| parts)
        })?;
        run(&parts, Pass::Real)
    }

    /// Memory for a call's own use. Unless the call `fits`, it is a reserved range, which is paged by parts.
    pub(crate) fn temporary<T: Element>(&self, len: usize, fits: bool) -> Result<Allocation<T>> {
        self.whole_or(fits, || self.stream().allocate(len), || self.device().reserve(len))
    }
}
