//! The records of a device's allocations. The heap joins the space, which gives each allocation an address, to the pool,
//! which gives it a place in a block. It calls no driver, and the folders above it work on its locked [`State`].

mod cache;
mod directory;
mod host_bytes;
mod host_pool;
mod invariants;
mod labels;
mod lifetime;
mod location;
mod log;
mod lookup;
mod observers;
mod pins;
mod placement;
mod planning;
mod range_map;
mod record;
mod residency;
mod segments;
mod settling;
mod state;
mod statistics;
mod traffic;

pub(crate) use cache::{Cache, Caches, Miss, Phase, Roster};
pub(crate) use directory::name_device;
pub(crate) use host_bytes::{HostBytes, MOST_PATTERN_BYTES, Medium, Stored};
pub(crate) use host_pool::{HostUsage, Slab, SlabId};
pub(crate) use location::{HostCopy, Location};
pub(crate) use log::Log;
pub(crate) use observers::Change;
pub(crate) use placement::{Direction, Transfer};
pub(crate) use range_map::{
    PageTraits, Region, Reserved, Segment, SegmentId, len_of, overlap, overlaps,
};
pub(crate) use record::{Grant, Holder, Pins, Record};
pub(crate) use residency::{Occupant, Residency};
pub(crate) use settling::cache_ids;
pub(crate) use state::{Heap, State};
pub(crate) use statistics::{Counts, Inventory, LiveAllocation};
