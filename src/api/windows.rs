//! Turns the operands that lie in reserved ranges into uses of their storage.

use std::ops::Range;

use smallvec::SmallVec;

use super::operand::Operand;
use super::shared::Shared;
use crate::backend::Sharing;
use crate::error::{Error, Result};
use crate::kernel::Access;
use crate::ranges::Window;
use crate::schedule::{Reach, Session, Timeline, Use};
use crate::space::Mapping;

pub(super) type Windows = SmallVec<[Window; 4]>;

impl Shared {
    /// Checks the operands, so that nothing is committed for a bad call, and lists those in reserved ranges.
    #[inline]
    pub(super) fn find_windows(
        &self,
        operands: &[Operand],
        windows: &mut Windows,
        blame: &impl Fn(usize, Error) -> Error,
    ) -> Result<()> {
        for (position, operand) in operands.iter().enumerate() {
            let range = match self.decode_lock_free(operand) {
                Some(mapping) => mapping,
                None => self.decode(operand).map_err(|error| blame(position, error))?,
            };
            if range.is_reserved() {
                let extent_bytes =
                    (operand.reach != Reach::Allocation).then(|| operand.reach.stated_bytes());
                let window = Window::new(position, range, operand.addr.get(), extent_bytes);
                let Operand { is_copied, access, .. } = *operand;
                let is_source = is_copied && access == Access::Read;
                windows.push(Window { is_source, is_part: is_copied, ..window });
            }
        }
        Ok(())
    }

    /// Queues zeros for the blank bytes of located windows, except those that the call `overwrites`. Returns false if
    /// a lease is in the way.
    #[inline]
    pub(super) fn zero_new_bytes(
        &self,
        session: &mut Session<'_>,
        timeline: &Timeline,
        windows: &mut [Window],
        overwrites: bool,
    ) -> Result<bool> {
        for index in 0..windows.len() {
            let Window { position, storage, zero_from, ref run, ref addresses, .. } =
                windows[index];
            let end = if overwrites && position == 0 {
                addresses.start
            } else {
                addresses.end.max(run.start + 1)
            };
            let Some(segment) = storage.filter(|_| zero_from < end) else { continue };
            let blank = zero_from..end;
            session.add_use(Use {
                is_data: true,
                ..Use::of_zeroing(self.claimed(segment, &blank), &blank)
            });
            if !session.is_admitted(false) {
                return Ok(false);
            }
            session.zero_new_storage(timeline)?;
            self.heap.note_filled(end);
            windows.iter_mut().filter(|it| it.storage == storage).for_each(|it| it.zero_from = end);
        }
        Ok(true)
    }

    /// Whether commands get a sub-buffer of just what they name, so that streams on one segment do not wait for each
    /// other. A device with one stream is spared those.
    #[inline]
    fn narrows_claims(&self) -> bool {
        self.scheduler.has_independent_streams()
            && self.scheduler.concurrency().sharing == Sharing::SubBuffers
            && self.heap.limits().guard_bytes == 0
    }

    /// The part of a segment that a command on `addresses` has to itself.
    fn claimed(&self, segment: Mapping, addresses: &Range<u64>) -> Mapping {
        let (limits, whole) = (self.heap.limits(), segment.addresses());
        let start = addresses.start - limits.padding(addresses.start);
        let aligned =
            start.max(whole.start)..addresses.end.next_multiple_of(limits.alignment).min(whole.end);
        if self.narrows_claims() && !segment.is_reserved() {
            segment.part(&aligned)
        } else {
            segment
        }
    }

    /// Makes a use of a chunk claim no more than that, also in an ordinary allocation, so that a collective's streams overlap
    /// there. Two `operands` in one allocation could get sub-buffers that overlap, and so are left alone.
    #[inline(never)]
    pub(super) fn narrowed(&self, used: Use, operands: &[Operand]) -> Use {
        let sharers =
            operands.iter().filter(|it| used.mapping.addresses().contains(&it.addr.get()));
        match self.narrows_claims() && sharers.count() == 1 {
            true => Use { mapping: used.mapping.part(&used.addresses()), ..used },
            false => used,
        }
    }

    /// Narrows the windows' storage to what the command claims. Its sub-buffers are then the same or apart.
    #[inline]
    pub(super) fn narrow_claims(&self, windows: &mut [Window]) {
        if !self.narrows_claims() {
            return;
        }
        for window in windows.iter_mut() {
            window
                .storage
                .iter()
                .for_each(|&it| window.run = self.claimed(it, &window.run).addresses());
        }
        Window::join_runs(windows);
        for window in windows {
            window.storage = window.storage.map(|it| it.part(&window.run));
        }
    }
}

/// The use of an operand whose window has `addresses`.
#[inline]
pub(super) fn use_of(operand: &Operand, storage: Mapping, addresses: &Range<u64>) -> Use {
    let used = operand.use_in(storage);
    if operand.reach != Reach::Allocation {
        return used;
    }
    // A kernel that may write anywhere there leaves most as it was.
    let access = if used.access.writes() { Access::ReadWrite } else { used.access };
    Use {
        addr: addresses.start,
        reach: Reach::Bytes(addresses.end - addresses.start),
        access,
        ..used
    }
}
