//! Queues the fills that make a range's storage read as zero.

use std::ops::Range;

use super::claims::claimed_part;
use super::windows::Window;
use crate::error::Result;
use crate::heap::State;
use crate::kernel::Access;
use crate::paging::Pager;
use crate::schedule::{Operation, Rest, Session, Timeline, Use, run_in_turn};
use crate::space::Mapping;

/// The positions of the operands whose stated bytes a call replaces. Only the first 64 can be among them.
#[derive(Clone, Copy)]
pub(crate) struct Overwritten(u64);

impl Overwritten {
    pub const NONE: Self = Self(0);

    #[inline]
    pub fn of(flags: impl Iterator<Item = bool>) -> Self {
        Self(
            flags
                .zip(0..u64::BITS)
                .fold(0, |bits, (flag, position)| bits | u64::from(flag) << position),
        )
    }

    /// One more than the last position.
    #[inline]
    pub fn end(self) -> usize {
        (u64::BITS - self.0.leading_zeros()) as usize
    }

    #[inline]
    pub fn has(self, position: usize) -> bool {
        position < self.end() && self.0 >> position & 1 == 1
    }
}

/// Queues zeros for the new bytes of located windows, except those that are `overwritten`. Returns false if a lease is
/// in the way.
#[inline]
pub(super) fn zero_new_bytes(
    pager: &Pager,
    session: &mut Session<'_>,
    timeline: &Timeline,
    windows: &mut [Window],
    overwritten: Overwritten,
) -> Result<bool> {
    for index in 0..windows.len() {
        let Window { position, storage, zero_from, ref run, ref addresses, .. } = windows[index];
        let end = if overwritten.has(position) {
            addresses.start
        } else {
            addresses.end.max(run.start + 1)
        };
        if let Some(segment) = storage
            && zero_from < end
        {
            let zeros = zero_from..end;
            session.add_use(Use {
                is_data: true,
                ..Use::of_written_part(claimed_part(pager, segment, &zeros), &zeros)
            });
            if !session.is_admitted(false) {
                return Ok(false);
            }
            session.zero_new_storage(timeline)?;
            pager.heap.lock().note_filled(end);
            windows.iter_mut().filter(|it| it.storage == storage).for_each(|it| it.zero_from = end);
        }
    }
    Ok(true)
}

impl State {
    /// Notes that commands have been queued which write a segment from its `zero_from` up to `end`.
    fn note_filled(&mut self, end: u64) {
        let Some(id) = self.ranges.segment_at(end - 1) else { return };
        let segment = &mut self.ranges.segments[id];
        segment.zero_from = segment.zero_from.max(end);
        let record = segment.mapping.record;
        self.mark_written(record);
    }
}

/// Zeroes the session's uses, in a submission that counts as a write of all of `addresses`.
pub(super) fn zero_uses(
    session: &mut Session<'_>,
    timeline: &Timeline,
    range: &Mapping,
    addresses: &Range<u64>,
) -> Result<()> {
    let lens = Vec::from_iter(session.uses().iter().map(|used| used.reach.stated_bytes()));
    let written = (std::slice::from_ref(addresses), Access::Write);
    let broken =
        session.submit_over((timeline, Operation::Zero), range, written, |queue, places| {
            // SAFETY: each use is a resident part of a range that is not empty.
            let zero = |&(&at, len_bytes): &_| unsafe { queue.fill(at, &[0], len_bytes) };
            match run_in_turn(places.iter().zip(lens), zero) {
                None => Ok(None),
                Some(Rest { error, has_begun: true, .. }) => Ok(Some(error)),
                Some(Rest { error, .. }) => Err(error),
            }
        })?;
    if let Some(error) = broken {
        session.break_off(timeline, "a discard", &error);
    }
    Ok(())
}
