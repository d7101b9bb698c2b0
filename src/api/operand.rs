//! The operands of a call, and their checks.

use std::ops::Range;

use super::shared::Shared;
use crate::addr::VAddr;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Access;
use crate::schedule::{Reach, Session, Use};
use crate::space::{Mapping, Origin};

/// Memory that a call uses.
#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    pub addr: VAddr,
    pub reach: Reach,
    pub access: Access,
    /// The operand's position in memory must be a multiple of this.
    pub alignment: u64,
    /// Whether foreign code reaches it through its block's own buffer.
    pub claims_block: bool,
    /// Whether the call replaces all the bytes that it states.
    pub is_overwritten: bool,
    /// Whether the operand is a side of a transfer, a fill or a copy.
    pub is_copied: bool,
    /// Whether the host reads it.
    pub is_download: bool,
    /// Whether it belongs to a piece of a launch, whose ends the library has chosen.
    pub is_piece: bool,
}

impl Operand {
    #[inline]
    pub fn new(addr: VAddr, len_bytes: u64, access: Access) -> Self {
        Self {
            addr,
            reach: Reach::Bytes(len_bytes),
            access,
            alignment: 1,
            claims_block: false,
            is_overwritten: false,
            is_copied: false,
            is_download: false,
            is_piece: false,
        }
    }

    /// The destination of a command that writes it all.
    #[inline]
    pub fn destination(addr: VAddr, len_bytes: u64) -> Self {
        Self { is_overwritten: true, is_copied: true, ..Self::new(addr, len_bytes, Access::Write) }
    }

    #[inline]
    pub fn source(addr: VAddr, len_bytes: u64) -> Self {
        Self { is_copied: true, ..Self::new(addr, len_bytes, Access::Read) }
    }

    #[inline]
    pub fn use_in(&self, mapping: Mapping) -> Use {
        let Self { addr, reach, access, claims_block, .. } = *self;
        Use {
            mapping,
            addr: addr.get(),
            reach,
            access,
            is_data: reach != Reach::Guards,
            claims_block,
        }
    }

    /// An opaque buffer is aligned itself, so there it is the offset that counts.
    #[inline]
    pub fn position_in(&self, mapping: &Mapping) -> u64 {
        if self.addr.is_pseudo() { mapping.offset_of(self.addr.get()) } else { self.addr.get() }
    }

    #[inline]
    pub fn is_aligned_in(&self, mapping: &Mapping) -> bool {
        self.position_in(mapping) & (self.alignment - 1) == 0
    }
}

/// The addresses that an operand may reach at most.
pub(super) fn reach_of(operand: &Operand, mapping: &Mapping) -> Range<u64> {
    match operand.reach {
        Reach::Bytes(len_bytes) => operand.addr.get()..operand.addr.get() + len_bytes,
        _ => mapping.addresses(),
    }
}

/// An operand cut down to the `bytes` of its footprint, which may stick out of it through padding.
#[inline]
pub(super) fn narrowed(operand: &Operand, mapping: &Mapping, bytes: &Range<i64>) -> Operand {
    let Range { start, end } = reach_of(operand, mapping);
    let within = |offset| operand.addr.get().saturating_add_signed(offset).clamp(start, end);
    let (start, end) = (within(bytes.start), within(bytes.end));
    let access = if operand.access.writes() { Access::ReadWrite } else { Access::Read };
    Operand {
        addr: VAddr::new(start),
        reach: Reach::Bytes(end - start),
        access,
        alignment: 1,
        is_overwritten: false,
        ..*operand
    }
}

impl Shared {
    /// The usual case of [`Self::decode`], which moves no `Error` about.
    #[inline]
    pub(super) fn decode_lock_free(&self, operand: &Operand) -> Option<Mapping> {
        let mapping = self.heap.decode_lock_free(operand.addr)?;
        (mapping.covers(operand.addr.get(), operand.reach.stated_bytes())
            && operand.is_aligned_in(&mapping))
        .then_some(mapping)
    }

    /// Checks an operand, wherever its bytes are.
    #[inline(never)]
    pub(super) fn decode(&self, operand: &Operand) -> Result<Mapping> {
        let mapping = self.heap.decode(operand.addr, operand.reach.stated_bytes())?;
        if operand.is_aligned_in(&mapping) {
            Ok(mapping)
        } else {
            Err(self.misaligned(operand, &mapping))
        }
    }

    /// An aligned offset is not enough in adopted memory, or for a type that needs more than a buffer's alignment.
    #[inline]
    pub(super) fn check_real_alignment(
        &self,
        session: &Session<'_>,
        &Operand { addr, alignment, .. }: &Operand,
        used: &Use,
    ) -> Result<()> {
        let is_sure =
            alignment <= self.heap.limits.alignment && used.mapping.origin != Origin::ADOPTED;
        if is_sure || session.buffer(used.mapping.buffer).0.is_multiple_of(alignment) {
            return Ok(());
        }
        let message = format!("the buffer behind {addr} is not aligned to {alignment} bytes");
        Err(Error::new(ErrorKind::Misaligned, message))
    }

    #[cold]
    pub(super) fn misaligned(&self, operand: &Operand, mapping: &Mapping) -> Error {
        let Operand { addr, alignment, .. } = *operand;
        let (base, distance) = (VAddr::new(mapping.base), addr.get() - mapping.base);
        let message =
            format!("{addr} ({base} + {distance} bytes) is not aligned to {alignment} bytes");
        self.heap.in_region(addr, Error::new(ErrorKind::Misaligned, message))
    }
}
