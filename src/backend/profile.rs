//! The table of buffers that an accelerator takes: its limits, and the bytes of Visconti's format.

use super::RawHandle;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Access;

const VISCONTI_INDEX_BITS: u32 = 4;

/// A buffer in a job's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// A file descriptor on a `dmabuf` device, a `cl_mem` on OpenCL.
    pub buffer: RawHandle,
    /// The accelerator's access, over all the ranges in this buffer.
    pub access: Access,
}

/// Where a range starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The buffer's index in the table.
    pub index: usize,
    /// The distance in bytes from that buffer's start.
    pub offset: u64,
}

/// The limits on the memory that an accelerator can address in one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    name: &'static str,
    max_buffers: usize,
    pub(crate) max_offset: u64,
    is_visconti: bool,
}

/// A job in the bytes that its accelerator's driver takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encoded {
    /// The entries of the table, one after another.
    pub table: Vec<u8>,
    /// An address for each range.
    pub addresses: Vec<u32>,
}

impl Profile {
    /// Any number of buffers, and any offset.
    pub const UNLIMITED: Self = Self::new(usize::MAX, u64::MAX);

    /// Toshiba Visconti's accelerators: 16 buffers, and offsets below 256 MiB.
    ///
    /// An encoded entry has 12 little-endian bytes: the descriptor, a zero word ("not coherent", so the
    /// driver maintains the caches), and the direction (0 both, 1 to the device, 2 from it). An address has
    /// the index in its low 4 bits, and the offset above.
    pub const VISCONTI: Self = Self {
        name: "the Visconti profile",
        max_buffers: 1 << VISCONTI_INDEX_BITS,
        max_offset: (u32::MAX >> VISCONTI_INDEX_BITS) as u64,
        is_visconti: true,
    };

    /// Visconti's DNN unit, which takes 15 buffers.
    pub const VISCONTI_DNN: Self =
        Self { name: "the Visconti DNN profile", max_buffers: 15, ..Self::VISCONTI };

    /// Limits of your own: the entries of a table, and the offset at which a range may start.
    /// Such a job has no [encoding](crate::job::Job::encode).
    pub const fn new(max_buffers: usize, max_offset: u64) -> Self {
        Self { name: "the profile", max_buffers, max_offset, is_visconti: false }
    }

    /// The profile with this name in a device spec.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    pub(crate) fn named(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "visconti" => Ok(Self::VISCONTI),
            "visconti-dnn" => Ok(Self::VISCONTI_DNN),
            _ => {
                Err(Error::invalid(format!("`profile={name}`: expected visconti or visconti-dnn")))
            }
        }
    }

    #[inline]
    pub(crate) fn admits(&self, Location { index, offset }: Location) -> bool {
        // All ones is Visconti's invalid address.
        let is_reserved = offset == self.max_offset && self.is_visconti && index == 15;
        index < self.max_buffers && offset <= self.max_offset && !is_reserved
    }

    /// The error for a location that is not admitted.
    #[cold]
    pub(crate) fn refuse(&self, Location { index, offset }: Location) -> Error {
        let Self { name, max_buffers, max_offset, .. } = *self;
        let message = if index >= max_buffers {
            format!("it needs a further buffer, but {name} allows at most {max_buffers}")
        } else if offset > max_offset {
            format!("its offset {offset} exceeds {max_offset}, the most that {name} allows")
        } else {
            format!("offset {offset} in buffer {index} is the invalid address of {name}")
        };
        Error::new(ErrorKind::TooLarge, message)
    }

    /// Treats the buffers' handles as file descriptors.
    pub(crate) fn encode(&self, table: &[Entry], locations: &[Location]) -> Result<Encoded> {
        if !self.is_visconti {
            return Err(Error::unsupported("only the Visconti profiles have an encoding"));
        }
        let mut bytes = Vec::with_capacity(12 * table.len());
        for &Entry { buffer, access } in table {
            let direction = match access {
                Access::ReadWrite => 0,
                Access::Read => 1,
                Access::Write => 2,
            };
            bytes.extend([buffer.0 as i32, 0, direction].into_iter().flat_map(i32::to_le_bytes));
        }
        let address = |at: &Location| (at.offset as u32) << VISCONTI_INDEX_BITS | at.index as u32;
        Ok(Encoded { table: bytes, addresses: locations.iter().map(address).collect() })
    }
}

#[test]
fn the_invalid_address_is_never_made() {
    let last = |index| Location { index, offset: (1 << 28) - 1 };
    assert!(Profile::VISCONTI.admits(last(14)) && !Profile::VISCONTI.admits(last(15)));
    assert!(Profile::VISCONTI.refuse(last(15)).to_string().contains("invalid address"));
    assert!(Profile::new(16, (1 << 28) - 1).admits(last(15)));
}
