//! The memory that a command uses, and when.

use std::ops::Range;

use crate::heap::overlaps;
use crate::kernel::Access;
use crate::space::{BufferId, Mapping};
use crate::sync::{ThreadId, current_thread};

pub(crate) type TimelineId = usize;

/// A submission's number. All the timelines of a device count together.
pub(crate) type Index = u64;

/// A submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp {
    pub timeline: TimelineId,
    pub index: Index,
}

/// How much of an allocation a command may touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// This many bytes, from the address on.
    Bytes(u64),
    /// All of the allocation.
    Allocation,
    /// All of the allocation, and its guards.
    Guards,
}

impl Reach {
    /// The bytes that must exist at the address.
    #[inline]
    pub fn stated_bytes(self) -> u64 {
        if let Self::Bytes(len_bytes) = self { len_bytes } else { 0 }
    }
}

/// Memory that a command uses, and how.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub mapping: Mapping,
    pub addr: u64,
    pub reach: Reach,
    pub access: Access,
    /// Whether the command makes or consumes the contents, so that a failure follows them. A move does not.
    pub is_data: bool,
    /// Whether the command uses the block's own buffer, whatever the backend allows.
    pub claims_block: bool,
}

impl Use {
    /// A whole allocation, as a move uses it.
    pub fn of_move(mapping: Mapping, access: Access) -> Self {
        Self {
            mapping,
            addr: mapping.base,
            reach: Reach::Bytes(mapping.len_bytes),
            access,
            is_data: false,
            claims_block: false,
        }
    }

    /// Some bytes of a mapping, as a move or a fill with zeros writes them.
    pub fn of_written_part(mapping: Mapping, addresses: &Range<u64>) -> Self {
        Self::of_move(mapping, Access::Write)
            .part(addresses.start - mapping.base, addresses.end - addresses.start)
    }

    /// The same bytes, only for ordering.
    pub fn without_data(self) -> Self {
        Self { is_data: false, ..self }
    }

    pub fn part(self, start: u64, len_bytes: u64) -> Self {
        Self { addr: self.addr + start, reach: Reach::Bytes(len_bytes), ..self }
    }

    /// Where the address lies in its block.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.mapping.offset_of(self.addr)
    }

    /// The command's effect on the contents. A kernel that may write anywhere in an allocation leaves most as it was.
    #[inline]
    pub(super) fn data_access(&self) -> Access {
        if self.access.writes() && self.reach == Reach::Allocation {
            Access::ReadWrite
        } else {
            self.access
        }
    }

    /// The addresses that it may touch.
    #[inline]
    pub fn addresses(&self) -> Range<u64> {
        match self.reach {
            Reach::Bytes(len_bytes) => self.addr..self.addr + len_bytes,
            _ => self.mapping.base..self.mapping.base + self.mapping.len_bytes,
        }
    }
}

/// The bytes of a block that a command must have to itself, or share only with readers. A claim can be wider than the
/// use, because the driver sees whole buffers and sub-buffers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub block: BufferId,
    /// Never empty.
    pub bytes: Range<u64>,
    pub writes: bool,
}

impl Claim {
    pub(super) fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes)
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}

/// Addresses that one thread's call uses, with whether it writes them.
pub(super) struct LeasedAddresses {
    pub thread: ThreadId,
    pub addresses: Range<u64>,
    pub writes: bool,
}

pub(super) fn is_taken(leased: &[LeasedAddresses], addresses: &Range<u64>, writes: bool) -> bool {
    leased.iter().any(|it| (it.writes || writes) && overlaps(&it.addresses, addresses))
}

/// Whether a submission must wait for another thread's lease. A move changes no contents, and need not.
#[cold]
pub(super) fn is_any_leased(leased: &[LeasedAddresses], uses: &[Use]) -> bool {
    let conflicts = |it: &Use| it.is_data && is_taken(leased, &it.addresses(), it.access.writes());
    // A holder passes its own addresses only with zeros for new storage and with empty windows, which change nothing. If
    // it waited for those, two holders could wait for each other.
    let is_holder = leased.iter().any(|it| it.thread == current_thread());
    !is_holder && uses.iter().any(conflicts)
}
