//! A device's address space: which addresses exist, and which allocation each one names.
//!
//! It knows nothing of drivers or of how storage is shared out.

mod layout;
mod mapping;
mod pseudo;
mod real;
mod span;
mod table;
mod window;

pub(crate) use layout::{MAX_ALIGNMENT, MAX_LEN_BYTES, window_of};
pub use mapping::BufferId;
pub(crate) use mapping::{Finding, Mapping, RecordId};
pub(crate) use pseudo::PseudoSpace;
pub(crate) use real::RealSpace;
pub(crate) use table::Table;
pub(crate) use window::closed_issuer;
