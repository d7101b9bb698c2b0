//! A block as the driver sees it: its buffer, the sub-buffers that commands use, and who holds parts of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use super::hazards::Hazards;
use super::uses::{Claim, Reach, TimelineId, Use};
use crate::backend::{Backend, Buffer, Place, RawHandle, Sharing};
use crate::error::Result;
use crate::pool::Limits;
use crate::sync::Arc;

/// A block drops its sub-buffers when it has the first of these many, since PoCL 7.1's launches slow down with their number. It keeps
/// two more for each that it has had to make again.
const SUB_BUFFERS_KEPT: RangeInclusive<usize> = 64..=1024;

/// Which bytes of which driver object a block is, as (root, offset) pairs.
pub(super) type Extent = Range<(u64, u64)>;

/// A claim that lasts until its holder gives it up.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct HeldClaim {
    pub timeline: TimelineId,
    pub claim: Claim,
    /// Calls that conflict with a lease wait for it to end. Those that conflict with a pin are ordered
    /// against the holder's queue.
    pub is_lease: bool,
}

pub(super) struct Block {
    /// Keyed by their bytes. The sub-buffers come before `buffer`, so that they are released first.
    sub_buffers: BTreeMap<(u64, u64), Box<dyn Buffer>>,
    /// The keys of those that were dropped lately, and how many are kept.
    dropped: BTreeSet<(u64, u64)>,
    most_sub_buffers: usize,
    /// The holder of the growth lock shares it, to commit and release pages outside the schedule lock.
    pub buffer: Arc<dyn Buffer>,
    pub handle: RawHandle,
    pub extent: Extent,
    pub is_adopted: bool,
    pub hazards: Hazards,
    pub holders: Vec<HeldClaim>,
    /// Once the pool has given it up: the number of timelines whose work on it has not ended.
    pub retired_with: Option<usize>,
}

impl Block {
    pub fn new(buffer: Box<dyn Buffer>, extent: Extent, is_adopted: bool) -> Self {
        Self {
            sub_buffers: BTreeMap::new(),
            dropped: BTreeSet::new(),
            most_sub_buffers: *SUB_BUFFERS_KEPT.start(),
            handle: buffer.handle(),
            buffer: buffer.into(),
            extent,
            is_adopted,
            hazards: Hazards::default(),
            holders: Vec::new(),
            retired_with: None,
        }
    }

    #[inline]
    pub fn len_bytes(&self) -> u64 {
        self.extent.end.1 - self.extent.start.1
    }

    pub fn into_buffer(self) -> Arc<dyn Buffer> {
        self.buffer
    }

    /// The claim that `used` needs on this block, on a backend whose queues share buffers in this way.
    #[inline(always)]
    pub fn claim(&self, used: &Use, sharing: Sharing, limits: &Limits) -> Claim {
        let Use { mapping, reach, .. } = *used;
        let with_guards = || {
            mapping.offset.saturating_sub(limits.guard_bytes)
                ..mapping.offset + mapping.len_bytes + limits.guard_bytes
        };
        let bytes = match (sharing, reach) {
            _ if used.claims_block => 0..self.len_bytes(),
            (Sharing::Bytes, Reach::Bytes(len_bytes)) => used.offset()..used.offset() + len_bytes,
            (Sharing::Bytes, Reach::Allocation) => {
                mapping.offset..mapping.offset + mapping.len_bytes
            }
            (Sharing::Bytes, Reach::Guards) => with_guards(),
            (Sharing::SubBuffers, _) if !self.is_adopted => {
                let (Range { start, end }, mask) = (with_guards(), limits.alignment - 1);
                // An empty allocation can lie at the block's very end, and a segment can start anywhere.
                let start = start.min(self.len_bytes() - 1) & !mask;
                start..((end.max(start + 1) + mask) & !mask).min(self.len_bytes())
            }
            _ => 0..self.len_bytes(),
        };
        // Even a use of no bytes must keep the block from being released.
        let bytes = bytes.start..bytes.end.max(bytes.start + 1);
        Claim { block: mapping.buffer, bytes, writes: used.access.writes() }
    }

    /// Keeps the sub-buffers few. Call it between submissions, when only a lease's places can refer to one.
    #[inline]
    pub fn limit_sub_buffers(&mut self) {
        if self.sub_buffers.len() >= self.most_sub_buffers
            && !self.holders.iter().any(|held| held.is_lease)
        {
            if self.dropped.len() >= *SUB_BUFFERS_KEPT.end() {
                self.dropped.clear();
            }
            self.dropped.extend(std::mem::take(&mut self.sub_buffers).into_keys());
        }
    }

    /// Where `offset` is, in a sub-buffer of exactly `bytes`.
    #[inline]
    pub fn place_in(
        &mut self,
        bytes: &Range<u64>,
        offset: u64,
        backend: &dyn Backend,
    ) -> Result<Place> {
        if bytes.end - bytes.start == self.len_bytes() {
            return Ok(Place { buffer: self.handle, offset });
        }
        let buffer = match self.sub_buffers.get(&(bytes.start, bytes.end)) {
            Some(buffer) => buffer.handle(),
            None => {
                if self.dropped.remove(&(bytes.start, bytes.end)) {
                    self.most_sub_buffers =
                        (self.most_sub_buffers + 2).min(*SUB_BUFFERS_KEPT.end());
                }
                // SAFETY: the bytes are a claim in this live buffer, which `claim` has aligned.
                let buffer = unsafe { backend.create_sub_buffer(self.handle, bytes.clone()) }?;
                self.sub_buffers.entry((bytes.start, bytes.end)).or_insert(buffer).handle()
            }
        };
        Ok(Place { buffer, offset: offset - bytes.start })
    }
}
