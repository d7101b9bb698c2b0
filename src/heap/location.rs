//! Where the bytes of an allocation or a segment are. `set_location` in `placement.rs` alone changes that.

use crate::pool::{ChunkId, Limits};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Location {
    /// Spilled, with no bytes worth keeping.
    #[default]
    Nowhere,
    /// Spilled to a copy on the host: in its memory, in the folder or in a mapped file, as the copy's `Medium` says.
    Host,
    /// In a chunk that no call has written. Only a device with `spill=on` can tell.
    Unwritten { chunk: ChunkId },
    /// In a chunk. While the bytes are arriving, their transfer from the host may yet fail (M4).
    Device { copy: HostCopy, is_arriving: bool, chunk: ChunkId },
    /// On the host, with a chunk for a call that will overwrite every byte. That call may fail, so until it is queued the
    /// host copy counts, and not the chunk.
    Overwriting { chunk: ChunkId },
    /// In the caller's own memory, which never moves.
    Adopted { chunk: ChunkId },
    /// In the segments of a range of pseudo-pointers. Each has a record of its own, so this one has no size.
    Segments,
    /// In the pages of a range of real pointers. The record has the size of those that are committed.
    Pages { chunk: ChunkId },
}

/// Whether the host has the same bytes as the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum HostCopy {
    None,
    /// A queued transfer fills or reads the copy.
    InTransfer,
    Complete,
}

impl Location {
    /// Written, and only on the device.
    #[inline]
    pub fn device(chunk: ChunkId) -> Self {
        Self::Device { copy: HostCopy::None, is_arriving: false, chunk }
    }

    /// The location of new storage.
    #[inline]
    pub fn new(chunk: ChunkId, limits: &Limits) -> Self {
        if limits.spills { Self::Unwritten { chunk } } else { Self::device(chunk) }
    }

    #[inline]
    pub fn chunk(self) -> Option<ChunkId> {
        match self {
            Self::Nowhere | Self::Host | Self::Segments => None,
            Self::Unwritten { chunk }
            | Self::Device { chunk, .. }
            | Self::Overwriting { chunk }
            | Self::Adopted { chunk }
            | Self::Pages { chunk } => Some(chunk),
        }
    }

    pub fn is_spilled(self) -> bool {
        matches!(self, Self::Nowhere | Self::Host)
    }

    /// Whether a command must not read the bytes until they have come back.
    pub fn is_absent(self) -> bool {
        matches!(self, Self::Nowhere | Self::Host | Self::Overwriting { .. })
    }

    pub fn is_arriving(self) -> bool {
        matches!(self, Self::Device { is_arriving: true, .. })
    }

    pub fn is_written(self) -> bool {
        !matches!(self, Self::Nowhere | Self::Unwritten { .. })
    }

    /// Whether the host has the only valid bytes.
    pub fn needs_copy(self) -> bool {
        matches!(self, Self::Host | Self::Overwriting { .. })
    }

    pub fn has_complete_copy(self) -> bool {
        self.needs_copy() || matches!(self, Self::Device { copy: HostCopy::Complete, .. })
    }

    #[inline]
    pub fn has_copy(self) -> bool {
        self.has_complete_copy() || matches!(self, Self::Device { copy: HostCopy::InTransfer, .. })
    }

    /// The same contents with another chunk. Bytes on the host stay there.
    pub fn in_chunk(self, chunk: ChunkId) -> Self {
        match self {
            Self::Nowhere | Self::Unwritten { .. } => Self::Unwritten { chunk },
            Self::Host | Self::Overwriting { .. } => Self::Overwriting { chunk },
            Self::Device { copy, is_arriving, .. } => Self::Device { copy, is_arriving, chunk },
            _ => unreachable!("only pooled memory changes its chunk"),
        }
    }

    /// The location with another state of the host copy, if the bytes are on the device.
    pub fn with_copy(self, copy: HostCopy) -> Self {
        match self {
            Self::Device { is_arriving, chunk, .. } => Self::Device { copy, is_arriving, chunk },
            _ => self,
        }
    }

    /// The location after a write to the chunk, which outdates the host copy.
    pub fn written(self) -> Self {
        match self {
            Self::Unwritten { chunk } | Self::Overwriting { chunk } => Self::device(chunk),
            _ => self.with_copy(HostCopy::None),
        }
    }
}
