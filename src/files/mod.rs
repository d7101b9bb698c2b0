//! The files that hold a device's bytes: its own in `spill-dir`, and those that the user maps. They are read and written with
//! plain calls, so that a full disk or a shortened file is an error and not a signal.
//!
//! Each file belongs to one device, and only that device's mover reads or writes it. So a seek and its read stay together.

mod folder;
mod mapped;
mod system;

pub(crate) use folder::{Extent, Folder};
pub(crate) use mapped::{MappedFile, OpenFiles};
