//! The description of a launch that the analysis takes, and the result that it gives.

use std::ops::Range;

use super::cause::{At, Cause};

/// The work-items of a launch, in three dimensions. Unused dimensions have one item.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grid {
    /// The number of dimensions that are used.
    pub dimensions: usize,
    /// The work-items of the whole launch. None is 0.
    pub global: [u64; 3],
    /// The global id of the first work-item.
    pub offset: [u64; 3],
    /// The size of a work-group, unless the driver chooses it.
    pub local: Option<[u64; 3]>,
    /// The work-items to analyse, counted from the first. With a local size they are whole work-groups.
    pub part: [Range<u64>; 3],
}

/// The part of a launch's argument that the analysis needs.
#[derive(Clone, Copy, Debug)]
pub enum Argument<'a> {
    /// A pointer that is not null.
    Pointer,
    /// A null pointer.
    Null,
    /// The bytes of a number, a vector or a struct.
    Value(&'a [u8]),
    /// Any argument at all.
    Unknown,
}

/// The memory that a kernel may touch through one parameter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The offsets from the pointer of all bytes that it may touch. Empty if it touches none.
    pub bytes: Range<i64>,
    /// Why those bytes are only limited by the width of a type, or are not limited at all.
    pub unknown: Option<Cause>,
    /// Whether it may read.
    pub reads: bool,
    /// Whether it may write.
    pub writes: bool,
    /// Whether it may store the pointer in memory that outlasts the work-item.
    pub escapes: bool,
    pub(super) alignments: Vec<Alignment>,
    /// Whether it looks at the low bits of the address, and so sees to the alignment itself.
    pub(super) checks_alignment: bool,
}

/// An access needs the pointer plus `residue` to be a multiple of `len_bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Alignment {
    pub len_bytes: u64,
    pub residue: u64,
    pub at: At,
}

/// An access that does not suit a pointer's address.
#[derive(Clone, Copy, Debug)]
pub struct Misfit {
    /// The alignment that the access needs.
    pub alignment: u64,
    pub(super) at: At,
}

impl Footprint {
    /// The bytes of a footprint that nothing limits.
    pub const EVERYTHING: Range<i64> = i64::MIN..i64::MAX;

    /// Whether it is known, and has bytes outside the first `len_bytes` at the pointer.
    pub fn exceeds(&self, len_bytes: u64) -> bool {
        self.unknown.is_none()
            && !self.bytes.is_empty()
            && (self.bytes.start < 0 || self.bytes.end as u64 > len_bytes)
    }

    /// The widest alignment that an access needs. A pointer that has it suits the kernel as a buffer's start does.
    pub fn alignment(&self) -> u64 {
        self.alignments.iter().map(|it| it.len_bytes).max().unwrap_or(1)
    }

    /// An access that would be misaligned if the pointer had this address.
    pub fn misfit(&self, address: u64) -> Option<Misfit> {
        if self.checks_alignment {
            return None;
        }
        let is_off = |it: &&Alignment| {
            !address.is_multiple_of(it.len_bytes)
                && !address.wrapping_add(it.residue).is_multiple_of(it.len_bytes)
        };
        self.alignments.iter().find(is_off).map(|it| Misfit { alignment: it.len_bytes, at: it.at })
    }

    pub(super) fn cover(&mut self, bytes: Range<i64>) {
        let Range { start, end } =
            if self.bytes.is_empty() { bytes.clone() } else { self.bytes.clone() };
        self.bytes = start.min(bytes.start)..end.max(bytes.end);
    }

    pub(super) fn give_up(&mut self, cause: Cause) {
        self.bytes = Self::EVERYTHING;
        self.unknown.get_or_insert(cause);
    }
}

/// A place where a kernel follows a pointer that the host may have put in memory, or passed as a number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Follow {
    /// The parameter whose memory or value holds the pointer, if that is known.
    pub param: Option<usize>,
    /// The member of a struct that holds it.
    pub member: Option<String>,
    pub(super) at: At,
}

/// The effects of one launch, or of any launch of a kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// One for each parameter. Only those of pointers to global or constant memory are not empty.
    pub footprints: Vec<Footprint>,
    /// The stored pointers that it may follow.
    pub follows: Vec<Follow>,
    /// Whether its effect may depend on a work-group size that the driver chooses.
    pub shows_grouping: bool,
    /// A loop that reads an atomic or a volatile object, and so may wait for another work-group.
    pub(super) polls: Option<At>,
    /// The members of structs to which it assigns one of its own pointers.
    pub(super) fills: Vec<String>,
}
