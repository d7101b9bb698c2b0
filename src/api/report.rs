//! Where a device's memory is, as plain data.

use super::stats::Stats;
use crate::addr::VAddr;
use crate::error::DeviceName;
use crate::heap::{Inventory, LiveAllocation, len_of};
use crate::space::{BufferId, Mapping};

/// A device's memory at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The device, as errors name it.
    pub device: String,
    /// The device's counts.
    pub stats: Stats,
    /// The largest allocation that needs no new block and no move.
    pub largest_gap_bytes: u64,
    /// The allocations by label, largest first. Adopted memory is left out.
    pub labels: Vec<LabelReport>,
    /// The labels whose memory has been paged, those with the most bytes first. The memory may have been freed since.
    pub traffic: Vec<LabelTraffic>,
    /// The pool's driver buffers.
    pub blocks: Vec<BlockReport>,
    /// Every live allocation, by buffer and offset.
    pub allocations: Vec<AllocationReport>,
    /// The allocations that were never freed, in a report made as the device closes.
    pub leaks: Vec<AllocationReport>,
}

/// The live allocations that share a label, or have none. A labelled region counts as one, with the storage that it has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LabelReport {
    /// The label.
    pub label: Option<String>,
    /// How many there are.
    pub allocations: u64,
    /// The total size of those allocations.
    pub live_bytes: u64,
    /// The part of that which is only on the host.
    pub absent_bytes: u64,
    /// The size of the largest.
    pub largest_bytes: u64,
}

/// The bytes that paging has moved for one label, or for memory that has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LabelTraffic {
    /// The label of the allocations or the regions.
    pub label: Option<String>,
    /// The label's part of [`Stats::spilled_bytes`].
    pub spilled_bytes: u64,
    /// The label's part of [`Stats::restored_bytes`].
    pub restored_bytes: u64,
}

/// A driver buffer of the pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockReport {
    /// The id by which allocations refer to this block.
    pub buffer: BufferId,
    /// The block's size.
    pub len_bytes: u64,
    /// The part of that which has memory. On the CPU it can be far less.
    pub reserved_bytes: u64,
}

/// A live allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocationReport {
    /// The allocation's address.
    pub base: VAddr,
    /// The allocation's size, as requested.
    pub len_bytes: u64,
    /// The allocation's label.
    pub label: Option<String>,
    /// The buffer that holds it, or [`BufferId::SPILLED`] or [`BufferId::RESERVED`].
    pub buffer: BufferId,
    /// The allocation's offset in that buffer.
    pub offset: u64,
    /// Whether a pin keeps it in place.
    pub is_pinned: bool,
    /// Whether the allocation is the caller's own memory.
    pub is_adopted: bool,
    /// Whether the allocation is a [reserved range](crate::Device::reserve).
    pub is_reserved: bool,
    /// The parts of a reserved range that have storage, in order.
    pub segments: Vec<SegmentReport>,
    /// The regions of a reserved range, in order.
    pub regions: Vec<RegionReport>,
}

/// A part of a reserved range that lies in one buffer. With real pointers it is a run of pages.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SegmentReport {
    /// The segment's first address.
    pub base: VAddr,
    /// The segment's size.
    pub len_bytes: u64,
    /// The buffer that holds it, or [`BufferId::SPILLED`].
    pub buffer: BufferId,
    /// The segment's offset in that buffer.
    pub offset: u64,
}

/// A region that [`Device::set_region`](crate::Device::set_region) has declared.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegionReport {
    /// The region's first address.
    pub base: VAddr,
    /// The region's size.
    pub len_bytes: u64,
    /// The region's label.
    pub label: Option<String>,
}

impl Report {
    pub(super) fn new(device: &DeviceName, inventory: Inventory, staging_bytes: u64) -> Self {
        let segment = |Mapping { base, len_bytes, buffer, offset, .. }| SegmentReport {
            base: VAddr::new(base),
            len_bytes,
            buffer,
            offset,
        };
        let allocation =
            |LiveAllocation { mapping, label, is_pinned, is_adopted, storage, regions }| {
                let SegmentReport { base, len_bytes, buffer, offset } = segment(mapping);
                let regions = regions.into_iter().map(|(addresses, label)| RegionReport {
                    base: VAddr::new(addresses.start),
                    len_bytes: len_of(&addresses),
                    label: label.as_deref().map(str::to_owned),
                });
                AllocationReport {
                    base,
                    len_bytes,
                    label: label.as_deref().map(str::to_owned),
                    buffer,
                    offset,
                    is_pinned,
                    is_adopted,
                    is_reserved: mapping.is_reserved(),
                    segments: storage.into_iter().map(segment).collect(),
                    regions: regions.collect(),
                }
            };
        let mut allocations: Vec<_> = inventory.allocations.into_iter().map(allocation).collect();
        allocations.sort_by_key(|it| (it.buffer, it.offset, it.base));
        let labels = inventory.labels.iter().map(|total| LabelReport {
            label: total.label.as_deref().map(str::to_owned),
            allocations: total.allocations,
            live_bytes: total.live_bytes,
            absent_bytes: total.absent_bytes,
            largest_bytes: total.largest_bytes,
        });
        let mut traffic = Vec::from_iter(inventory.paged_by_label.into_iter().map(
            |(label, [spilled_bytes, restored_bytes])| LabelTraffic {
                label: label.as_deref().map(str::to_owned),
                spilled_bytes,
                restored_bytes,
            },
        ));
        traffic.sort_by_key(|it| std::cmp::Reverse(it.spilled_bytes + it.restored_bytes));
        let block =
            |(buffer, len_bytes, reserved_bytes)| BlockReport { buffer, len_bytes, reserved_bytes };
        Self {
            device: device.to_string(),
            stats: Stats::of(&inventory.counts, staging_bytes),
            largest_gap_bytes: inventory.largest_gap_bytes,
            labels: labels.collect(),
            traffic,
            blocks: inventory.blocks.into_iter().map(block).collect(),
            allocations,
            leaks: Vec::new(),
        }
    }

    /// The report of a device that is closing, where all that is still allocated has leaked.
    pub(super) fn with_leaks(mut self) -> Self {
        self.leaks = self.allocations.iter().filter(|it| !it.is_adopted).cloned().collect();
        self
    }
}
