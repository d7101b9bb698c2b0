//! The purpose of a submission, and how the trace describes it.

use std::fmt::Write;
use std::ops::Range;

use super::uses::{TimelineId, Use};
use crate::heap::{Heap, len_of};
use crate::kernel::Access;
use crate::trace::{Quoted, Trace, Track};

pub(crate) struct Launch<'a> {
    pub name: &'a str,
    /// The addresses that the kernel touches through each of its first operands. It is filled only for a trace.
    pub footprints: &'a [Range<u64>],
    /// Whether the launch could run in pieces.
    pub is_divisible: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    /// Only waits and markers.
    Ordering,
    Launch(&'a Launch<'a>),
    Write,
    Read,
    Fill,
    Copy,
    Callback,
    /// The start of foreign work.
    Pin,
    /// Zeros for a range's storage.
    Zero,
    /// Poison and canaries.
    Guard,
    Spill,
    Restore,
    /// A fill of spilled memory that was put off until now.
    Refill,
    /// A copy to the host that waits there for a new place.
    Stage,
    /// A copy to a new place.
    Relocate,
    /// The same, of spilled bytes.
    Recover,
}

/// A command's span, but for its times.
#[derive(Clone)]
pub(super) struct Description {
    pub track: Track,
    pub category: &'static str,
    pub name: String,
    /// The items of a JSON array.
    pub operands: String,
}

impl Operation<'_> {
    fn category_and_name(&self) -> (&'static str, &str) {
        match self {
            Self::Ordering => ("order", "wait"),
            Self::Launch(launch) => ("kernel", launch.name),
            Self::Callback => ("kernel", "callback"),
            Self::Pin => ("kernel", "foreign work"),
            Self::Write => ("transfer", "write"),
            Self::Read => ("transfer", "read"),
            Self::Fill | Self::Refill => ("transfer", "fill"),
            Self::Copy => ("transfer", "copy"),
            Self::Zero => ("transfer", "zero"),
            Self::Guard => ("transfer", "guard"),
            Self::Spill => ("move", "spill"),
            Self::Restore | Self::Recover => ("move", "restore"),
            Self::Stage => ("move", "stage"),
            Self::Relocate => ("move", "relocate"),
        }
    }

    /// The addresses that a use really touches, and how.
    fn touched(&self, position: usize, used: &Use) -> (Range<u64>, Access) {
        match self {
            Self::Launch(launch) if position < launch.footprints.len() => {
                (launch.footprints[position].clone(), used.data_access())
            }
            _ => (used.addresses(), used.data_access()),
        }
    }

    /// Records the user's call, for a replay. `unbacked` are the addresses that it reaches on the host.
    pub(super) fn record(
        &self,
        trace: &Trace,
        stream: TimelineId,
        uses: &[Use],
        unbacked: &[Range<u64>],
    ) {
        let (name, more) = match self {
            Self::Launch(launch) if launch.is_divisible => {
                (("launch", launch.name), r#","divisible":true"#)
            }
            Self::Launch(launch) => (("launch", launch.name), ""),
            Self::Write | Self::Read | Self::Fill | Self::Copy => {
                (("call", self.category_and_name().1), "")
            }
            Self::Pin => (("call", "pin"), ""),
            _ => return,
        };
        let access = if matches!(self, Self::Read) { Access::Read } else { Access::Write };
        let uses = uses.iter().enumerate().filter(|(_, used)| used.is_data);
        let uses = uses.map(|(position, used)| self.touched(position, used));
        trace.call(
            name,
            stream,
            uses.chain(unbacked.iter().map(|run| (run.clone(), access))),
            more,
        );
    }

    pub(super) fn describe(
        &self,
        heap: &Heap,
        (timeline, is_stream): (TimelineId, bool),
        uses: &[Use],
    ) -> Description {
        let (category, name) = self.category_and_name();
        let track = match self {
            _ if is_stream => Track::Stream(timeline),
            Self::Spill | Self::Stage => Track::Queue(timeline, "moves to the host"),
            Self::Restore | Self::Refill => Track::Queue(timeline, "moves to the device"),
            Self::Relocate | Self::Recover => Track::Queue(timeline, "moves within the device"),
            _ => Track::Queue(timeline, "guards"),
        };
        let (state, mut operands, is_move) = (heap.lock(), String::new(), category == "move");
        // A move has the same bytes on both sides.
        for (position, used) in uses.iter().enumerate().take(if is_move { 1 } else { usize::MAX }) {
            let addresses = self.touched(position, used).0;
            let mut parts = state.labelled_parts(&heap.table, &addresses);
            if parts.len() > 1 && !is_move {
                parts = [(state.label_at(&heap.table, addresses.start), len_of(&addresses))].into();
            }
            for (label, len_bytes) in parts {
                let _ = write!(
                    operands,
                    r#"{{"label":{},"bytes":{len_bytes}}},"#,
                    Quoted(label.as_deref())
                );
            }
        }
        operands.pop();
        Description { track, category, name: name.to_owned(), operands }
    }
}
