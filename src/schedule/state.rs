//! The state that the schedule lock guards: the device's timelines and blocks.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use rangemap::RangeMap;
use slab::Slab;

use super::blocks::{Block, Extent};
use super::clocks::Clocks;
use super::damage::{Damage, Lost};
use super::quarantine::Quarantine;
use super::timing::Timed;
use super::track::{TimelineKind, Track};
use super::uses::LeasedAddresses;
use super::uses::{Claim, Index, Stamp, TimelineId, Use};
use crate::backend::{Adopted, Buffer, Place, Queue};
use crate::plan::Sample;
use crate::space::BufferId;
use crate::sync::Arc;

#[derive(Default)]
pub(super) struct State {
    /// The latest submission's index.
    pub now: Index,
    pub tracks: Slab<Track>,
    pub open_streams: usize,
    adopted_streams: BTreeSet<TimelineId>,

    pub blocks: Slab<Block>,
    /// The newest block of each byte of the driver's memory.
    extents: RangeMap<(u64, u64), BufferId>,
    pub leases: usize,
    pub leased_addresses: Vec<LeasedAddresses>,
    /// Whether a mover is at work, which admits no lease.
    pub is_moving: bool,
    /// Whether some allocation may be on the host or moving, or have a copy there that a write would outdate.
    pub checks_residency: bool,
    pub quarantine: Quarantine,
    /// The timelines of the copy queues that have carried transfers. These are never closed.
    pub copy_queues: Vec<TimelineId>,

    /// The tracks that something waits for, in the order in which they are polled.
    pub polled: VecDeque<TimelineId>,
    /// The work that keeps retired blocks from being released, oldest first.
    pub retirements: BTreeSet<(Index, TimelineId, BufferId)>,
    /// Retired blocks whose work has ended.
    pub idle_blocks: Vec<BufferId>,
    /// Values that are ready to drop. Dropping may wait for the driver, so it happens outside the lock.
    pub garbage: Vec<Box<dyn Send>>,

    /// The tracks with work that has ended, and whose outcome is not known yet.
    pub unsettled: Vec<TimelineId>,
    pub journal_entries: usize,
    pub damage: Damage,
    pub lost: Vec<Lost>,
    /// Whether a call has ever broken off. Such a call's damage is known only once its stream gets there.
    pub has_broken_off: bool,
    /// The unsettled writes that have no place, such as discards. The hazards of the storage that those addresses get
    /// next know nothing of them.
    pub unbacked: RangeMap<u64, Stamp>,
    /// The number of those at which the settled ones are next removed.
    pub unbacked_limit: usize,
    /// The amount of damage at which freed allocations are next removed from it.
    pub damage_limit: usize,

    pub clocks: Clocks,
    pub draft: Draft,
    pub chores: Chores,
}

/// The submission that is being put together. The draft is kept here so that a submission allocates nothing.
#[derive(Default)]
pub(super) struct Draft {
    pub uses: Vec<Use>,
    pub claims: Vec<Claim>,
    /// Addresses with no storage that the submission writes, beyond its uses.
    pub unbacked: Vec<Range<u64>>,
    pub places: Vec<Place>,
    pub conflicts: Vec<Stamp>,
    /// The timing of commands that were queued outside the lock.
    pub timed: Option<Box<Timed>>,
    /// How the planner knows the submission, if it wants its time.
    pub sample: Option<Sample>,
}

/// Work that must be done as soon as the lock has been released.
#[derive(Default)]
pub(super) struct Chores {
    pub settle: bool,
    /// Whether the trace has new events.
    pub flush: bool,
    pub finish: Option<Arc<dyn Queue>>,
}

#[inline]
pub(super) fn is_done(tracks: &Slab<Track>, stamp: Stamp) -> bool {
    tracks.get(stamp.timeline).is_none_or(|track| stamp.index <= track.done)
}

fn extent_of(memory: &Adopted) -> Extent {
    (memory.root.0, memory.range.start)..(memory.root.0, memory.range.end)
}

impl State {
    pub fn open_track(&mut self, queue: Arc<dyn Queue>, kind: TimelineKind) -> TimelineId {
        self.now += 1;
        let id = self.tracks.insert(Track::new(queue, kind, self.now));
        self.open_streams += usize::from(kind != TimelineKind::Internal);
        self.adopted_streams.extend((kind == TimelineKind::AdoptedStream).then_some(id));
        id
    }

    /// Starts a submission.
    #[inline]
    pub fn advance(&mut self, timeline: TimelineId) -> Stamp {
        self.now += 1;
        let track = &mut self.tracks[timeline];
        (track.submitted, track.since_checkpoint) = (self.now, track.since_checkpoint + 1);
        track.queue.begin_submission(self.now);
        Stamp { timeline, index: self.now }
    }

    /// Marks a stream's track as closed. The track stays until its work has ended and been settled.
    pub fn close_track(&mut self, id: TimelineId) {
        let track = &mut self.tracks[id];
        track.kind = None;
        track.queue.close();
        self.open_streams -= 1;
        self.adopted_streams.remove(&id);
    }

    #[inline]
    pub fn block(&mut self, id: BufferId) -> &mut Block {
        &mut self.blocks[id.0 as usize]
    }

    pub fn add_block(&mut self, buffer: Box<dyn Buffer>, len_bytes: u64) -> BufferId {
        let root = buffer.root().0;
        self.insert_block(Block::new(buffer, (root, 0)..(root, len_bytes), false))
    }

    fn insert_block(&mut self, block: Block) -> BufferId {
        let extent = block.extent.clone();
        let id = BufferId(self.blocks.insert(block) as u32);
        self.extents.insert(extent, id);
        id
    }

    pub fn remove_block(&mut self, id: BufferId) -> Block {
        let block = self.blocks.remove(id.0 as usize);
        // Some of its memory may have been adopted again.
        let own = self.extents.overlapping(&block.extent).filter(|(_, owner)| **owner == id);
        for extent in own.map(|(extent, _)| extent.clone()).collect::<Vec<_>>() {
            self.extents.remove(extent);
        }
        block
    }

    fn blocks_under(&self, memory: &Adopted) -> impl Iterator<Item = &Block> {
        self.extents.overlapping(extent_of(memory)).map(|(_, id)| &self.blocks[id.0 as usize])
    }

    /// Whether a block that is still in use covers some of this memory.
    pub fn overlaps(&self, memory: &Adopted) -> bool {
        self.blocks_under(memory).any(|block| block.retired_with.is_none())
    }

    /// The block counts as written by every queue that may have used its memory before: the caller's own queues, and
    /// the streams that used it under an earlier address.
    pub fn add_adopted_block(&mut self, memory: Adopted) -> BufferId {
        let mut users: Vec<Stamp> =
            self.blocks_under(&memory).flat_map(|block| block.hazards.stamps()).collect();
        for timeline in self.adopted_streams.clone() {
            users.push(self.advance(timeline));
            // Without a marker of its own, a later one serves.
            let _ = self.tracks[timeline].mark();
        }
        let extent = extent_of(&memory);
        let mut block = Block::new(memory.buffer, extent, true);
        let (all, is_done) = (0..block.len_bytes(), |stamp| is_done(&self.tracks, stamp));
        users.into_iter().for_each(|stamp| block.hazards.add(&all, true, stamp, &is_done));
        self.insert_block(block)
    }
}
