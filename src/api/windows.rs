//! Turns the operands that lie in reserved ranges into uses of their storage.

use std::ops::Range;

use smallvec::SmallVec;

use super::operand::Operand;
use super::shared::Shared;
use crate::error::{Error, Result};
use crate::kernel::Access;
use crate::ranges::{Window, narrows_claims};
use crate::schedule::{Reach, Use};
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
