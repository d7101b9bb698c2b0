//! The bits of a pseudo-pointer.
//!
//! ```text
//!  63 62 61..57  56 55 54..51  50..48  47 ........ s | s-1 ........ 0
//!   1  0 zone   1  1 zone   class    slot number | place in slot      s = 21 + 3 * class
//!
//!  one slot:  | guard, 1/4 | allocation, up to 1/2 | guard, 1/4 or more |
//! ```
//!
//! A zone has one span for each size class, so the split between slot and offset follows the size.
//! Slots are handed out in a [scattered](Class::scatter) order.

use crate::addr::{PSEUDO_BITS, VAddr};

pub(super) const ZONES: usize = 512;
pub(super) const CLASSES: usize = 8;

const SPAN_SHIFT: u32 = 48;
const SMALLEST_SLOT_SHIFT: u32 = 21;
const CLASS_STEP: u32 = 3;

/// The largest allocation, 2 TiB.
pub(crate) const MAX_LEN_BYTES: u64 = Class(CLASSES - 1).max_len_bytes();

/// The alignment of every allocation's base, 512 KiB.
pub(crate) const MAX_ALIGNMENT: u64 = Class(0).guard_bytes();

pub(super) fn zone_start(zone: usize) -> u64 {
    let zone = zone as u64;
    PSEUDO_BITS | (zone >> 4) << 57 | (zone & 0xf) << 51
}

pub(crate) fn zone_of(addr: u64) -> Option<usize> {
    VAddr::new(addr).is_pseudo().then_some(((addr >> 57 & 0x1f) << 4 | addr >> 51 & 0xf) as usize)
}

/// Where the slot of `addr` would start if slots were not scattered. The slots that a cursor has passed are one range
/// of these.
pub(super) fn unscattered(addr: u64) -> u64 {
    let class = Class::of_addr(addr);
    addr >> SPAN_SHIFT << SPAN_SHIFT | class.number_of(addr) << class.slot_shift()
}

/// A size class: the allocations that share one slot size.
#[derive(Clone, Copy)]
pub(super) struct Class(pub usize);

impl Class {
    #[inline]
    pub fn of_addr(addr: u64) -> Self {
        Self((addr >> SPAN_SHIFT) as usize % CLASSES)
    }

    /// The smallest class that holds `len_bytes`, which must not exceed [`MAX_LEN_BYTES`].
    #[inline]
    pub fn for_len(len_bytes: u64) -> Self {
        let excess = len_bytes.saturating_sub(1) >> (SMALLEST_SLOT_SHIFT - 1);
        Self((u64::BITS - excess.leading_zeros()).div_ceil(CLASS_STEP) as usize)
    }

    #[inline]
    pub const fn slot_shift(self) -> u32 {
        SMALLEST_SLOT_SHIFT + CLASS_STEP * self.0 as u32
    }

    #[inline]
    pub const fn slots(self) -> u64 {
        1 << (SPAN_SHIFT - self.slot_shift())
    }

    pub const fn max_live(self) -> u64 {
        self.slots() / 8
    }

    /// The most entries of its table page.
    pub const fn max_capacity(self) -> u64 {
        2 * self.max_live()
    }

    pub const fn max_len_bytes(self) -> u64 {
        1 << (self.slot_shift() - 1)
    }

    #[inline]
    pub const fn guard_bytes(self) -> u64 {
        1 << (self.slot_shift() - 2)
    }

    #[inline]
    pub fn slot_of(self, addr: u64) -> u64 {
        addr >> self.slot_shift() & (self.slots() - 1)
    }

    /// The slot that is `number` in the order of handing out. Neighbours in that order lie far apart, and never a power
    /// of two apart, so that a wild index seldom points into another allocation.
    ///
    /// The low bits stay, which keeps neighbours side by side in the table. The result modulo any power of
    /// two depends only on `number` modulo the same, so numbers that share no table entry give slots that
    /// share none.
    #[inline]
    pub fn scatter(self, number: u64) -> u64 {
        number.wrapping_add(self.displacement(number)) & (self.slots() - 1)
    }

    /// The inverse of [`Self::scatter`], for the slot that holds `addr`.
    #[inline]
    pub fn number_of(self, addr: u64) -> u64 {
        let slot = self.slot_of(addr);
        slot.wrapping_sub(self.displacement(slot)) & (self.slots() - 1)
    }

    /// A Fibonacci hash of a slot's low bits, in the place of its high bits.
    #[inline]
    fn displacement(self, slot: u64) -> u64 {
        let bits = SPAN_SHIFT - self.slot_shift();
        let low_bits = bits * 3 / 5;
        let hash = (slot & ((1 << low_bits) - 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        hash >> (u64::BITS - (bits - low_bits)) << low_bits
    }

    /// An address that selects the table entry of the slot that is `number`.
    pub fn probe(self, number: u64) -> u64 {
        self.slot_start(0, self.scatter(number))
    }

    /// The first address of `slot`, which may be one past the span's last.
    #[inline]
    pub fn slot_start(self, zone_start: u64, slot: u64) -> u64 {
        zone_start + ((self.0 as u64) << SPAN_SHIFT) + (slot << self.slot_shift())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_zone_holds_an_address_that_a_process_can_use() {
        for zone in 0..ZONES {
            let first = zone_start(zone);
            for addr in [first, first + (1 << 51) - 1] {
                assert_eq!(zone_of(addr), Some(zone));
                assert_eq!(addr >> 62, 0b10, "x86-64: not canonical with 48 or 57 bits");
                assert_ne!(addr & 1 << 55, 0, "AArch64: the kernel's half, top byte ignored");
            }
        }
    }

    #[test]
    fn scattering_can_be_undone_and_keeps_table_entries_apart() {
        for class in (0..CLASSES).map(Class) {
            let capacity = class.max_capacity().min(1 << 18);
            let mut is_taken = vec![false; capacity as usize];
            for number in class.slots() - capacity..class.slots() {
                let slot = class.scatter(number);
                assert_eq!(class.number_of(class.slot_start(0, slot)), number);
                assert!(!std::mem::replace(&mut is_taken[(slot % capacity) as usize], true));
            }
        }
    }

    #[test]
    fn each_length_gets_the_smallest_class_that_holds_it() {
        assert_eq!(Class::for_len(0).0, 0);
        for class in 0..CLASSES {
            let most = Class(class).max_len_bytes();
            assert_eq!(Class::for_len(most).0, class);
            assert_eq!(Class::for_len(most + 1).0, class + 1);
        }
        assert_eq!((Class(0).max_len_bytes(), MAX_LEN_BYTES), (1 << 20, 2 << 40));
    }
}
