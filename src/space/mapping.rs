//! What a space says of an address.

use crate::error::DeviceName;

/// One of a device's driver buffers. The id is reused once the buffer has been released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId(pub(crate) u32);

impl BufferId {
    /// Stands for the buffer of an allocation whose bytes are only on the host.
    pub const SPILLED: Self = Self(u32::MAX);
}

/// An allocation's index in the heap's records.
pub(crate) type RecordId = u32;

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
}

impl Mapping {
    /// Whether `len_bytes` at `addr` lie inside. The end address counts for a length of 0.
    #[inline]
    pub fn covers(&self, addr: u64, len_bytes: u64) -> bool {
        let inset = addr.wrapping_sub(self.base);
        inset <= self.len_bytes && len_bytes <= self.len_bytes - inset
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
    /// Handed out by a device that had this window before, named while it is still known.
    Inherited(Option<DeviceName>),
    /// Within this space, but never handed out.
    Unallocated,
    /// Not in this space.
    Outside,
}
