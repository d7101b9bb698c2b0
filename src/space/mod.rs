//! A device's address space: which addresses exist, and which allocation each one points to.
//!
//! The space knows nothing of drivers or of how storage is shared out.
//!
//! | | Pseudo-pointers | Real pointers | Either |
//! |---|---|---|---|
//! | with no lock | `slot_table.rs` | `page_map.rs` | `table.rs` |
//! | under the heap lock | `pseudo.rs`, `span.rs` | `real.rs` | `writer.rs` |

mod batch;
mod entry;
mod layout;
mod mapping;
mod occupancy;
mod page_map;
mod pseudo;
mod real;
mod slot_table;
mod span;
mod table;
mod writer;
mod zone;

pub(crate) use batch::AddressBatch;
pub(crate) use layout::{MAX_ALIGNMENT, MAX_LEN_BYTES, zone_of};
pub use mapping::BufferId;
pub(crate) use mapping::{CacheId, Finding, Mapping, Origin, RecordId};
pub(crate) use real::is_in_any_buffer;
pub(crate) use table::Table;
pub(crate) use writer::Space;
pub(crate) use zone::closed_issuer;
