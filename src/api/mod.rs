//! The public types, which check every argument, and reach a queue only through `submit.rs`.

mod adopt;
mod allocation;
mod bands;
mod bound_launch;
mod copy;
mod device;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub mod dmabuf;
mod event;
mod footprints;
mod group;
mod guard;
mod host_buffer;
mod in_place;
pub mod job;
mod json;
mod kernel;
mod launch;
mod open;
mod operand;
mod outputs;
mod parts;
mod peer;
mod piece_plan;
mod pieces;
mod pin;
mod pitched;
mod report;
mod reserve;
mod room;
mod shared;
mod span;
mod staging;
mod stats;
mod stream;
mod submit;
mod transfer;
mod windows;

pub use allocation::{Allocation, Request};
pub use device::{Device, Resolved};
pub use event::Event;
pub use group::{Group, Member, Reduce, Reducible, Transport};
pub use host_buffer::HostBuffer;
pub use kernel::Kernel;
pub use open::{DeviceListing, KindListing, devices};
pub use pin::Pinned;
pub use report::{
    AllocationReport, BlockReport, LabelReport, LabelTraffic, RegionReport, Report, SegmentReport,
};
pub use room::Room;
pub use span::Span;
pub use stats::Stats;
pub use stream::Stream;
pub use transfer::{Transfer, TransferError};
