//! Records the operands of each call for the forecast, and finds those that must come back from the host first.

use std::ops::Range;

use smallvec::SmallVec;

use crate::addr::VAddr;
use crate::heap::{Location, State};
use crate::kernel::Access;
use crate::plan::{Effect, Sample, Touch};
use crate::space::{Mapping, Table};

/// Memory that a call uses.
#[derive(Clone, Copy)]
pub(crate) struct OperandUse {
    pub addr: VAddr,
    pub access: Access,
    /// How many bytes from there on it is sure to write.
    pub overwritten_bytes: u64,
    /// Whether the host reads it. That needs no residence, and so says nothing of what to keep.
    pub is_download: bool,
}

/// An operand whose bytes are only on the host.
#[derive(Clone, Copy)]
pub(crate) struct Absent {
    pub base: u64,
    /// Whether the call replaces them all, so that space for them is enough.
    pub is_overwritten: bool,
}

/// The allocations that one call uses.
#[derive(Default)]
pub(crate) struct Operands {
    pub bases: SmallVec<[u64; 8]>,
    pub absent: Vec<Absent>,
    /// The size of the spilled ones, and of the host copies that cannot be dropped.
    pub absent_bytes: u64,
    pub host_bytes: u64,
    is_any_held: bool,
    pub is_any_arriving: bool,
    /// Whether the forecast may have moves to start.
    pub is_look_due: bool,
    pub(super) sample: Option<Sample>,
}

impl Operands {
    /// Whether the call can go ahead.
    pub fn are_in_place(&self) -> bool {
        self.absent.is_empty() && !self.is_any_held
    }
}

/// The use of an allocation by a move that no call asked for.
pub(super) fn only_read(addr: u64) -> [OperandUse; 1] {
    [OperandUse {
        addr: VAddr::new(addr),
        access: Access::Read,
        overwritten_bytes: 0,
        is_download: false,
    }]
}

impl State {
    /// Finds which of a call's operands are absent. The first look gives the call's `stream`, and counts as a use. If all
    /// are in place, the call is about to outdate the host copies of those that it writes. A bad address is left for the
    /// call to refuse.
    pub fn look_at(
        &mut self,
        table: &Table,
        uses: &[OperandUse],
        stream: Option<usize>,
    ) -> Operands {
        let mut operands = Operands::default();
        let (mut written, mut touches) = (SmallVec::<[_; 8]>::new(), SmallVec::<[Touch; 8]>::new());
        for used in uses {
            let Some(mapping) = self.ranges.storage_at(table, used.addr.get()) else { continue };
            let Mapping { base, len_bytes, .. } = mapping;
            let record = &self.records[mapping.record];
            if record.is_adopted() {
                continue;
            }
            if used.access.writes() && !record.location().is_absent() {
                written.push(mapping.record);
            }
            if operands.bases.contains(&base) {
                let touch = touches.iter_mut().find(|it| it.base == base && used.access.writes());
                touch.into_iter().for_each(|touch| touch.effect = Effect::Write);
                continue;
            }
            operands.bases.push(base);
            operands.is_any_held |= record.is_held;
            operands.is_any_arriving |= record.location().is_arriving();
            let is_overwritten = used.overwritten_bytes == len_bytes.max(1)
                && used.addr.get() == base
                && uses.iter().filter(|it| mapping.covers(it.addr.get(), 0)).count() == 1;
            if let Some((forecast, stream)) = self.residency.forecast.as_mut().zip(stream) {
                forecast.note_hit(record.usage);
                if used.is_download {
                    forecast.note_recent(record.usage);
                } else {
                    forecast.note_use(record.usage, stream, is_overwritten);
                    operands.is_look_due = forecast.is_look_due();
                }
            }
            if self.residency.planner.is_some() && stream.is_some() && !used.is_download {
                let effect = match used.access.writes() {
                    _ if is_overwritten => Effect::Overwrite,
                    true => Effect::Write,
                    false => Effect::Read,
                };
                touches.push(self.touch(mapping.record, base, effect));
            }
            operands.host_bytes += self.needed_host_bytes(mapping.record);
            if record.location().is_spilled() {
                operands.absent.push(Absent { base, is_overwritten });
                operands.absent_bytes += len_bytes;
            } else if record.location().is_absent() && !is_overwritten {
                operands.absent.push(Absent { base, is_overwritten: false });
            }
        }
        if !touches.is_empty() {
            operands.sample = self.note_call(&touches);
            operands.is_look_due &= !self.has_plan();
        }
        if operands.are_in_place() {
            written.into_iter().for_each(|id| self.mark_written(id));
        }
        operands
    }

    /// Notes that a command which writes all of `addresses` has been queued.
    pub fn note_overwritten(&mut self, table: &Table, addresses: Range<u64>) {
        let Some(Mapping { record, .. }) = self.ranges.storage_at(table, addresses.start) else {
            return;
        };
        if let Location::Overwriting { .. } = self.records[record].location() {
            self.mark_written(record);
        }
        if let Some(id) = self.ranges.segment_at(addresses.start) {
            let zero_from = &mut self.ranges.segments[id].zero_from;
            *zero_from = addresses.end.max(*zero_from);
        }
    }
}
