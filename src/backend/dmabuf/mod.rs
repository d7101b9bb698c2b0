//! The backend whose buffers are DMA-BUF descriptors.

mod backend;
mod errno;
mod ioctl;
mod mapping;
mod queue;
mod source;

pub(crate) use backend::{DmabufBackend, OPTIONS, list, open};
pub use source::Source;
