//! The heap's record of an allocation or a segment.

use smallvec::SmallVec;

use super::location::Location;
use crate::addr::VAddr;
use crate::forecast::UsageId;
use crate::pages::Zero;
use crate::space::{Origin, RecordId};

/// If its allocation is freed while it [is fixed](Self::is_fixed), a record stays for as long as that lasts.
#[derive(Default)]
pub(crate) struct Record {
    pub(super) location: Location,
    pub len_bytes: u64,
    pub pins: u64,
    /// The record's entry in the forecast. It means nothing without `spill=on`.
    pub usage: UsageId,
    pub holder: Holder,
    /// Whether a mover holds it (M2).
    pub is_held: bool,
    pub is_labelled: bool,
    /// The alignment that was asked for, which a move must keep.
    pub alignment_bits: u8,
}

// SAFETY: its fields are integers, `bool`s, and enums whose first variants are 0 and have no fields.
unsafe impl Zero for Record {}

// Two records share a cache line, which the speed of allocating depends on.
const _: () = assert!(size_of::<Record>() <= 32);

/// Who may free an allocation.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Holder {
    /// Only its `Allocation` handle.
    #[default]
    Handle,
    /// Whoever has the address.
    Raw,
    /// Nobody: it has been freed, and waits for its last pin.
    Pins,
}

/// A new allocation.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub base: VAddr,
    pub record: RecordId,
    pub origin: Origin,
    /// Whether a handle for it must take a reference to the device (C4).
    pub is_alone: bool,
}

impl Record {
    /// A record that takes nothing of the host. It counts as live once its maker says so.
    #[inline]
    pub fn new(location: Location, len_bytes: u64, holder: Holder) -> Self {
        debug_assert!(!location.is_absent() && !location.has_copy(), "see `add_segment`");
        Self { location, len_bytes, holder, ..Self::default() }
    }

    #[inline]
    pub fn location(&self) -> Location {
        self.location
    }

    #[inline]
    pub fn is_live(&self) -> bool {
        self.holder != Holder::Pins
    }

    #[inline]
    pub fn is_adopted(&self) -> bool {
        matches!(self.location, Location::Adopted { .. })
    }

    /// Whether a pin or a mover needs its bytes where they are.
    #[inline]
    pub fn is_fixed(&self) -> bool {
        self.pins > 0 || self.is_held
    }

    /// Whether no mover holds it, and no failed arrival can send it back to the host (M4).
    pub fn is_at_rest(&self) -> bool {
        !self.is_held && !self.location.is_arriving()
    }

    /// Its part of the device's live bytes.
    #[inline]
    pub fn live_bytes(&self) -> u64 {
        if self.is_live() && !self.is_adopted() { self.len_bytes } else { 0 }
    }
}

/// The pins of one holder.
#[derive(Default)]
pub(crate) struct Pins {
    pub(super) records: SmallVec<[RecordId; 16]>,
    /// The pinned bytes of segments. A segment can lose its other bytes meanwhile.
    pub(super) runs: Vec<(u64, u64)>,
}
