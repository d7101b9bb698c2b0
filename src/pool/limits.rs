//! The facts of a pool, and the sizes of chunks and blocks that follow from them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::chunks::Tier;

/// Allocations up to this size have blocks of their own, so that a small survivor keeps no large block.
pub(crate) const SMALL_BYTES: u64 = 64 << 10;

/// The same again, since even a temporary of this size would keep a very large block from its next use.
const MEDIUM_BYTES: u64 = 512 << 10;

const SEGMENTS_IN_BUDGET: u64 = 8;

/// The addresses that a large block reserves where pages can be released. A 32-bit host has too few for that.
const RESERVATION_BYTES: u64 = if usize::BITS < 64 { 0 } else { 256 << 20 };

#[derive(Clone)]
pub(crate) struct Limits {
    /// A power of two; chunks are multiples of it.
    pub alignment: u64,
    /// Whether to leave a unit free after each allocation, as real pointers need.
    pub has_real_pointers: bool,
    pub block_bytes: u64,
    pub power_of_two_blocks: bool,
    pub max_buffer_bytes: u64,
    /// It changes only under the heap's lock, and is shared by all copies. Relaxed: without that lock it only guides sizes
    /// and refusals, so it is not loom's.
    pub budget: Arc<AtomicU64>,
    pub share_blocks: bool,
    /// Whether allocations are spilled.
    pub spills: bool,
    /// The bytes to leave on each side of an allocation for canaries. A multiple of `alignment`.
    pub guard_bytes: u64,
    /// The size of the pages that the backend can release, if it can.
    pub page_bytes: Option<u64>,
}

/// A block that the pool would like for a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Plan {
    pub len_bytes: u64,
    /// The most that it takes of the budget at first.
    pub counted_bytes: u64,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// The block has been given up.
    #[default]
    Gone,
    /// Many allocations may use it, now or later.
    Shared,
    /// Shared, and its pages count only once they are used.
    Reservation,
    /// The block serves one allocation.
    Single,
    /// The block is a reserved range, whose pages count once they have been committed.
    Sparse,
    /// The block is the caller's, and does not count.
    Adopted,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlockSize {
    /// A request gets a block with space for more, unless it is large itself.
    Usual,
    /// The same, but of about this size if that is more.
    Several(u64),
    /// Just enough for the request.
    Exact,
}

impl Kind {
    #[inline]
    pub fn is_shared(self) -> bool {
        matches!(self, Self::Shared | Self::Reservation)
    }
}

impl Tier {
    #[inline]
    pub fn of(padded_bytes: u64) -> Self {
        match padded_bytes {
            ..=SMALL_BYTES => Self::Small,
            _ if padded_bytes <= MEDIUM_BYTES => Self::Medium,
            _ => Self::Large,
        }
    }
}

impl Limits {
    #[inline]
    pub fn budget_bytes(&self) -> u64 {
        self.budget.load(Ordering::Relaxed)
    }

    /// The bytes that `padded_bytes` take of a shared block of pseudo-pointers.
    pub fn chunk_bytes(&self, padded_bytes: u64) -> u64 {
        padded_bytes.max(1).next_multiple_of(self.alignment)
    }

    /// The largest block that can be shared.
    pub fn largest_shared_bytes(&self) -> u64 {
        self.max_buffer_bytes.min(u64::from(u32::MAX) * self.alignment)
    }

    /// The smallest block that holds `padded_bytes`, which is within the largest buffer.
    pub fn block_for(&self, padded_bytes: u64) -> u64 {
        if self.power_of_two_blocks {
            padded_bytes.next_power_of_two()
        } else {
            padded_bytes.max(1)
        }
    }

    /// The bytes that an allocation takes of a block, with its guards and the slack to reach an alignment above the
    /// device's.
    #[inline]
    pub fn padded(&self, len_bytes: u64, alignment: u64) -> u64 {
        len_bytes.saturating_add(alignment.saturating_sub(self.alignment) + 2 * self.guard_bytes)
    }

    /// How far an address lies past the alignment.
    #[inline]
    pub fn padding(&self, addr: u64) -> u64 {
        addr & (self.alignment - 1)
    }

    /// The most that an aligned segment can hold.
    pub fn largest_bytes(&self) -> u64 {
        self.max_buffer_bytes.min(self.budget_bytes()).saturating_sub(2 * self.guard_bytes)
    }

    /// The size of the segments that a long transfer makes. Where memory is spilled, several must fit at once.
    pub fn segment_bytes(&self) -> u64 {
        let part_bytes =
            if self.spills { self.budget_bytes() / SEGMENTS_IN_BUDGET } else { u64::MAX };
        let len_bytes = self.largest_bytes().min(part_bytes).max(self.alignment);
        // Windows are mostly powers of two, and then none lies across two segments.
        1 << len_bytes.ilog2()
    }

    /// Whether an ordinary allocation is made a range at once. A smaller one becomes one when a call would not fit otherwise.
    #[inline]
    pub fn is_paged_by_parts(&self, len_bytes: u64) -> bool {
        const LEAST_BYTES: u64 = 1 << 20;
        self.spills
            && len_bytes > (self.budget_bytes() / 4).max(LEAST_BYTES).min(self.largest_bytes())
    }

    /// Whether an allocation should have a block to itself. Spilling it then makes room for a request of any size,
    /// where gaps would have to be compacted again and again.
    #[inline]
    pub fn is_dedicated(&self, padded_bytes: u64) -> bool {
        self.spills && padded_bytes > SMALL_BYTES
    }

    #[inline]
    pub(super) fn gap_bytes(&self) -> u64 {
        u64::from(self.has_real_pointers) * self.alignment
    }

    /// The chunk size for `len_bytes`; `None` if it is too large to share a block. A block's last
    /// gap lies past its end, so a block has the units of one allocation of its whole size.
    #[inline]
    pub(super) fn units(&self, len_bytes: u64) -> Option<u32> {
        let whole = len_bytes.saturating_sub(1) >> self.alignment.trailing_zeros();
        u32::try_from(whole.saturating_add(1 + u64::from(self.has_real_pointers))).ok()
    }

    /// Extends a chunk of many pages at `start` to the end of its last. The next then starts at a page, so a size
    /// of whole pages takes just those, and leaves its gap in one that is never touched.
    #[inline]
    pub(super) fn whole_pages(&self, start: u64, units: u32) -> u32 {
        let len_bytes = u64::from(units) * self.alignment;
        match self
            .page_bytes
            .filter(|page_bytes| len_bytes > SMALL_BYTES.max(64 * page_bytes) + self.alignment)
        {
            Some(page_bytes) => {
                let extra_bytes = (start + len_bytes).wrapping_neg() & (page_bytes - 1);
                units.saturating_add((extra_bytes / self.alignment) as u32)
            }
            None => units,
        }
    }

    /// One small survivor keeps a whole block, so a small budget gets small blocks.
    #[inline]
    pub fn usual_block_bytes(&self) -> u64 {
        self.block_bytes.min(self.budget_bytes() / 16)
    }

    /// The block to create for `padded_bytes`, if it may take no more than `room_bytes` of the budget.
    pub fn plan(&self, padded_bytes: u64, size: BlockSize, room_bytes: u64) -> Option<Plan> {
        let is_large = size != BlockSize::Exact && padded_bytes > SMALL_BYTES;
        if is_large
            && let Some(plan) =
                self.plan_reservation(padded_bytes).filter(|it| it.counted_bytes <= room_bytes)
        {
            return Some(plan);
        }
        let mut most = self.max_buffer_bytes.min(room_bytes);
        if self.power_of_two_blocks {
            most = 1 << most.checked_ilog2()?;
        }
        let (needed, gap) = (self.block_for(padded_bytes), self.gap_bytes());
        let mut wanted = match size {
            _ if self.is_dedicated(padded_bytes) => 0,
            BlockSize::Usual => self.usual_block_bytes(),
            BlockSize::Several(len_bytes) => {
                len_bytes.min(self.budget_bytes() / 16).max(self.usual_block_bytes())
            }
            BlockSize::Exact => 0,
        };
        if is_large {
            // Programs repeat their sizes, and a whole number of this one leaves nothing over.
            let each = needed.next_multiple_of(self.alignment) + gap;
            wanted = wanted.saturating_sub((wanted + gap) % each);
        }
        let shared = self
            .block_for(needed.max(wanted))
            .next_multiple_of(self.alignment)
            .min(most & !(self.alignment - 1));
        let (len_bytes, kind) =
            if self.share_blocks && shared >= needed && self.units(shared).is_some() {
                (shared, Kind::Shared)
            } else {
                (needed, Kind::Single)
            };
        (len_bytes <= most).then_some(Plan { len_bytes, counted_bytes: len_bytes, kind })
    }

    fn plan_reservation(&self, padded_bytes: u64) -> Option<Plan> {
        if !self.share_blocks || self.power_of_two_blocks {
            return None;
        }
        let page_bytes = self.page_bytes?;
        let unit = page_bytes.max(self.alignment);
        let wanted = RESERVATION_BYTES.min(self.budget_bytes().saturating_mul(2));
        let len_bytes = wanted
            .max(padded_bytes)
            .next_multiple_of(unit)
            .min(self.max_buffer_bytes & !(unit - 1));
        // A buffer that does not start at a page has a part of one at each end, which always counts.
        let counted_bytes = padded_bytes.next_multiple_of(page_bytes) + page_bytes;
        let plan = Plan { len_bytes, counted_bytes, kind: Kind::Reservation };
        (len_bytes >= padded_bytes && self.units(len_bytes).is_some()).then_some(plan)
    }
}
