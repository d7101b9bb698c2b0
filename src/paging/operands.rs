//! Hears what each call names on a device whose memory may be on the host, and says what must come back first.

use std::ops::Range;

use smallvec::SmallVec;

use crate::addr::VAddr;
use crate::heap::{Contents, Heap, Storage};
use crate::kernel::Access;
use crate::space::{BufferId, Mapping};

/// Memory that a call names.
#[derive(Clone, Copy)]
pub(crate) struct OperandUse {
    pub addr: VAddr,
    pub access: Access,
    /// How many bytes from there on it is sure to write.
    pub overwritten_bytes: u64,
}

/// An operand whose bytes are only on the host.
#[derive(Clone, Copy)]
pub(crate) struct Absent {
    pub base: u64,
    /// Whether the call replaces them all, so that space for them is enough.
    pub is_overwritten: bool,
}

/// The allocations that one call names.
#[derive(Default)]
pub(crate) struct Operands {
    pub bases: SmallVec<[u64; 8]>,
    pub absent: Vec<Absent>,
    /// What the spilled ones need on the device, and what all must keep on the host.
    pub absent_bytes: u64,
    pub host_bytes: u64,
    is_any_moving: bool,
    pub is_any_arriving: bool,
    /// Whether the forecast may have moves to start.
    pub is_look_due: bool,
}

impl Operands {
    /// Whether the call can go ahead.
    pub fn are_in_place(&self) -> bool {
        self.absent.is_empty() && !self.is_any_moving
    }
}

impl Heap {
    /// Finds what of a call's operands is absent. The first look gives the call's `stream`, and counts as a use. If all
    /// is in place, the call is about to outdate the host's copies of what it writes. A bad address is left for the
    /// call to refuse.
    pub fn look_at(&self, named: &[OperandUse], stream: Option<usize>) -> Operands {
        let (state, mut operands) = (&mut *self.lock(), Operands::default());
        let mut written = SmallVec::<[_; 8]>::new();
        for one in named {
            let Some(mapping) = state.ranges.storage_at(&self.table, one.addr.get()) else {
                continue;
            };
            let (Mapping { base, len_bytes, .. }, record) =
                (mapping, &state.records[mapping.record]);
            if record.is_adopted() {
                continue;
            }
            if one.access.writes() {
                written.push(mapping.record);
            }
            if operands.bases.contains(&base) {
                continue;
            }
            operands.bases.push(base);
            operands.is_any_moving |= record.storage == Storage::Moving;
            operands.is_any_arriving |= record.is_arriving;
            let is_overwritten = one.overwritten_bytes == len_bytes.max(1)
                && one.addr.get() == base
                && named.iter().filter(|it| mapping.covers(it.addr.get(), 0)).count() == 1;
            if let Some((forecast, stream)) = state.residency.forecast.as_mut().zip(stream) {
                forecast.note_use(record.usage, stream, is_overwritten);
                operands.is_look_due = forecast.is_look_due();
            }
            operands.host_bytes += record.host_bytes();
            if mapping.buffer == BufferId::SPILLED {
                operands.absent.push(Absent { base, is_overwritten });
                operands.absent_bytes += len_bytes;
            } else if record.contents == Contents::Due && !is_overwritten {
                operands.absent.push(Absent { base, is_overwritten: false });
            }
        }
        for id in written.into_iter().filter(|_| operands.are_in_place()) {
            if state.records[id].contents != Contents::Due {
                state.records[id].contents = Contents::Written;
                state.residency.drop_copy(id);
            }
        }
        operands
    }

    /// Notes that a command which writes all of `addresses` has been queued.
    pub fn note_overwritten(&self, addresses: Range<u64>) {
        let state = &mut *self.lock();
        let Some(Mapping { record, .. }) = state.ranges.storage_at(&self.table, addresses.start)
        else {
            return;
        };
        if state.records[record].contents == Contents::Due {
            state.change(record, |record| record.contents = Contents::Written);
            state.residency.drop_copy(record);
        }
        if let Some(id) = state.ranges.segment_at(addresses.start) {
            let zero_from = &mut state.ranges.segments[id].zero_from;
            *zero_from = addresses.end.max(*zero_from);
        }
    }
}
