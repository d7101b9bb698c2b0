//! A device's allocations. The heap joins the space, which gives each an address, to the pool, which gives
//! it a place in a block. It calls no driver, and only this module takes its lock.

mod cache;
mod directory;
mod host_bytes;
mod labels;
mod location;
mod log;
mod lookup;
mod observers;
mod pins;
mod range_map;
mod record;
mod state;
mod statistics;

pub(crate) use cache::{Cache, Caches, Miss, Phase, Roster};
pub(crate) use directory::name_device;
pub(crate) use host_bytes::HostBytes;
pub(crate) use location::{HostCopy, Residency, Traffic};
pub(crate) use log::Log;
pub(crate) use pins::Pins;
pub(crate) use range_map::{Region, Reserved, Segment, SegmentId, len_of, overlap, overlaps};
pub(crate) use record::{Contents, Grant, Holder, NO_CHUNK, Record, Storage};
pub(crate) use state::{Failure, Heap, PoolRequest, State};
pub(crate) use statistics::{Counts, Extent, Inventory, LiveAllocation, Occupancy};
