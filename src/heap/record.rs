//! What the heap knows of an allocation beyond its address.

use crate::addr::VAddr;
use crate::forecast::UsageId;
use crate::pages::Zero;
use crate::pool::ChunkId;
use crate::space::{Origin, RecordId};

/// The chunk of an spilled allocation, whose bytes are only on the host.
pub(crate) const NO_CHUNK: ChunkId = ChunkId::MAX;

/// If the allocation is freed while it [is fixed](Self::is_fixed), the record stays for as long as it is.
#[derive(Default)]
pub(crate) struct Record {
    /// Where its bytes are.
    pub chunk: ChunkId,
    pub len_bytes: u64,
    pub pins: u64,
    pub holder: Holder,
    pub storage: Storage,
    pub contents: Contents,
    /// Whether the move that brings its bytes back has not landed yet (M4).
    pub is_arriving: bool,
    /// It means nothing without `spill=on`.
    pub usage: UsageId,
    pub labelled: bool,
    /// The alignment that was asked for, which a move must keep.
    pub alignment_bits: u8,
}

// SAFETY: its fields are integers, `bool`s, and enums whose first variants are 0.
unsafe impl Zero for Record {}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Storage {
    #[default]
    Pooled,
    /// Pooled, and held by a mover.
    Moving,
    /// The caller's own, which never moves.
    Adopted,
    /// A reserved range. Its record has the size of its pages, and so with pseudo-pointers no size and no chunk.
    Reserved,
}

/// What of an allocation's bytes a move must keep.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Contents {
    #[default]
    Written,
    /// No call has written it. Only a device with `spill=on` can tell.
    Unwritten,
    /// It has a chunk for a call that is to overwrite it. That call may fail, so until it is queued the host's copy
    /// counts, and not the chunk.
    Due,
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

impl Record {
    #[inline]
    pub fn is_adopted(&self) -> bool {
        self.storage == Storage::Adopted
    }

    /// Whether a pin or a mover needs its bytes where they are.
    #[inline]
    pub fn is_fixed(&self) -> bool {
        self.pins > 0 || self.storage == Storage::Moving
    }

    /// Whether the host's copy can be dropped.
    pub fn is_current_on_device(&self) -> bool {
        self.chunk != NO_CHUNK && self.contents != Contents::Due
    }

    /// The size of its copy on the host, if that is the only one.
    #[inline]
    pub fn host_bytes(&self) -> u64 {
        match self.contents {
            Contents::Written if self.chunk == NO_CHUNK => self.counted_bytes(),
            Contents::Due => self.counted_bytes(),
            _ => 0,
        }
    }

    /// What it adds to the device's live bytes.
    #[inline]
    pub fn counted_bytes(&self) -> u64 {
        if self.is_adopted() || self.holder == Holder::Pins { 0 } else { self.len_bytes }
    }
}
