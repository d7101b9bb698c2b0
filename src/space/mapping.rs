//! The result of looking up an address in a space.

use std::ops::Range;

use crate::error::DeviceName;

/// One of a device's driver buffers. The id is reused once the buffer has been released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId(pub(crate) u32);

impl BufferId {
    /// Stands for the buffer of an allocation whose bytes are only on the host.
    pub const SPILLED: Self = Self(u32::MAX);

    /// Stands for the buffers of a [reserved range](crate::Device::reserve) of pseudo-pointers, which can be many.
    pub const RESERVED: Self = Self(u32::MAX - 1);
}

/// An allocation's index in the heap's records.
pub(crate) type RecordId = u32;

/// One of a device's caches of small chunks. Ids count from 1.
pub(crate) type CacheId = u8;

/// The cache that may take an allocation back without the heap lock, and the facts that it needs for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Origin(u32);

impl Origin {
    /// The bits that a word has left beside an offset of up to 2 TiB.
    pub(super) const BITS: u32 = 22;

    /// Only the heap may free the allocation.
    pub const HEAP: Self = Self(0);

    /// The same, and it has no gap, so its end may be another's start.
    pub const ADOPTED: Self = Self(1 << 9);

    /// The same, for a reserved range, and for one of its segments.
    pub const RESERVED: Self = Self(2 << 9);
    pub const SEGMENT: Self = Self(3 << 9);

    /// The same, for an ordinary allocation that is paged by parts.
    pub const BY_PARTS: Self = Self(6 << 9);

    /// `units` is the chunk's capacity, below 8192, and `is_raw` whether it is freed by its address.
    #[inline]
    pub fn new(cache: CacheId, is_raw: bool, units: u32) -> Self {
        Self(u32::from(cache) | u32::from(is_raw) << 8 | units << 9)
    }

    #[inline]
    pub(super) fn from_bits(word: u64) -> Self {
        Self(word as u32 & ((1 << Self::BITS) - 1))
    }

    #[inline]
    pub(super) fn bits(self) -> u64 {
        self.0.into()
    }

    /// 0 for the heap.
    #[inline]
    pub fn cache(self) -> CacheId {
        self.0 as CacheId
    }

    #[inline]
    pub fn is_raw(self) -> bool {
        self.0 & 1 << 8 != 0
    }

    #[inline]
    pub fn units(self) -> u32 {
        self.0 >> 9
    }
}

/// An allocation's addresses and where its bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub base: u64,
    pub len_bytes: u64,
    pub buffer: BufferId,
    pub offset: u64,
    pub record: RecordId,
    /// Tells a real pointer's allocation from the earlier ones at its address. A pseudo-pointer has 0.
    pub generation: u32,
    pub origin: Origin,
}

impl Mapping {
    /// Whether `len_bytes` at `addr` lie inside. The end address counts for a length of 0.
    #[inline]
    pub fn covers(&self, addr: u64, len_bytes: u64) -> bool {
        let distance = addr.wrapping_sub(self.base);
        distance <= self.len_bytes && len_bytes <= self.len_bytes - distance
    }

    /// Whether its storage is a range's, wherever it came from.
    #[inline]
    pub fn is_reserved(&self) -> bool {
        matches!(self.origin, Origin::RESERVED | Origin::BY_PARTS)
    }

    #[inline]
    pub fn addresses(&self) -> Range<u64> {
        self.base..self.base + self.len_bytes
    }

    /// The same storage under other addresses, which must not start earlier.
    #[inline]
    pub fn part(&self, &Range { start, end }: &Range<u64>) -> Self {
        let offset = if self.buffer == BufferId::SPILLED { 0 } else { self.offset_of(start) };
        Self { base: start, len_bytes: end - start, offset, ..*self }
    }

    /// The offset in the buffer of an address that it covers.
    #[inline]
    pub fn offset_of(&self, addr: u64) -> u64 {
        self.offset + (addr - self.base)
    }
}

/// All that a space knows about an address.
pub(crate) enum Finding {
    /// In a live allocation, or in the gap beside it.
    Near(Mapping),
    /// Freed, with its base and length while they are still known.
    Freed(Option<(u64, u64)>),
    /// Handed out by a device that had this zone before, with that device's name while it is still known.
    Inherited(Option<DeviceName>),
    /// Within this space, but never handed out.
    Unallocated,
    /// Not in this space.
    Outside,
}
