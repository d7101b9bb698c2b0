//! Turns the operands that lie in reserved ranges into uses of their storage.

use std::ops::Range;

use smallvec::SmallVec;

use super::operand::Operand;
use super::shared::Shared;
use crate::error::{Error, Result};
use crate::kernel::Access;
use crate::ranges::{Window, narrows_claims, page_by_parts, range_at};
use crate::schedule::{Reach, Use};
use crate::space::Mapping;

/// How many windows a shortage names.
pub(super) const WINDOWS_NAMED: usize = 3;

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
                let Operand { is_copied, is_piece, access, .. } = *operand;
                let is_source = is_copied && access == Access::Read;
                windows.push(Window { is_source, is_part: is_copied, is_piece, ..window });
            }
        }
        Ok(())
    }

    pub(super) fn count_in_ranges(&self, operands: &[Operand]) -> usize {
        operands.iter().filter(|it| range_at(&self.heap, it.addr).is_some()).count()
    }

    /// Answers the failure of a call to get its operands. After a shortage, the allocations of which it needs only a part are
    /// paged by parts, and the call may try again. Otherwise this returns the error, with the call and its windows. The
    /// attempt has found `window_count` of its operands in ranges.
    #[cold]
    pub(super) fn relieve(
        &self,
        operands: &[Operand],
        window_count: usize,
        call: Option<&str>,
        error: Error,
    ) -> Result<()> {
        if !error.is_shortage() {
            return Err(error);
        }
        let is_part = |it: &&Operand| matches!(it.reach, Reach::Bytes(len_bytes @ 1..) if self.decode(it).is_ok_and(|all| len_bytes < all.len_bytes));
        let parts = Vec::from_iter(operands.iter().filter(is_part).map(|it| it.addr.get()));
        page_by_parts(&self.pager, &parts)?;
        // Another thread may have been the first to make the ranges.
        if self.count_in_ranges(operands) > window_count {
            return Ok(());
        }
        let call = match (call, operands) {
            (Some(call), _) => call,
            (None, [Operand { is_copied: true, access: Access::Read, .. }]) => "a read",
            (None, [Operand { is_copied: true, .. }]) => "a write or a fill",
            (None, [Operand { is_copied: true, .. }, ..]) => "a copy",
            // A launch names its arguments itself.
            _ => return Err(error),
        };
        let mut windows =
            Vec::from_iter(operands.iter().map(|it| (it.reach.stated_bytes(), it.addr)));
        windows.sort_by_key(|&(len_bytes, _)| std::cmp::Reverse(len_bytes));
        let largest = windows
            .iter()
            .take(WINDOWS_NAMED)
            .map(|(len_bytes, addr)| format!("{len_bytes} bytes at {addr}"));
        Err(error.context(format_args!("{call} of {}", Vec::from_iter(largest).join(" and "))))
    }

    /// Makes a use of a chunk claim no more than that, also in an ordinary allocation, so that a collective's streams overlap
    /// there. Two `operands` in one allocation could get sub-buffers that overlap, and so are left alone.
    #[inline(never)]
    pub(super) fn narrowed(&self, used: Use, operands: &[Operand]) -> Use {
        let sharers =
            operands.iter().filter(|it| used.mapping.addresses().contains(&it.addr.get()));
        if narrows_claims(&self.pager) && sharers.count() == 1 {
            Use { mapping: used.mapping.part(&used.addresses()), ..used }
        } else {
            used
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
