//! Orders the streams of one device by the blocks that they use.
//!
//! OpenCL's hazard rules apply to whole buffers, so each block remembers when each stream last used
//! and wrote it. A stream that meets a conflict waits on a marker that is made only then, so a
//! single stream pays nothing. Time is a counter of submissions, shared by the device's streams.
//!
//! - O1: the schedule lock is held from decode to enqueue. Storage that is freed and reused meanwhile
//!   can be named again only by a later submission, which the block's history orders after this one.
//! - O2: a block, a queue or parked host memory is released only once its work is known to be done.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use rangemap::RangeSet;
use slab::Slab;
use smallvec::SmallVec;

use crate::backend::{Adopted, Buffer, Fence, Place, Queue, RawHandle};
use crate::error::Result;
use crate::headroom::Headroom;
use crate::kernel::Access;
use crate::space::BufferId;
use crate::sync::Arc;

pub(crate) type TimelineId = usize;
pub(crate) type Index = u64;

/// A fence after all that its timeline submitted up to the index.
pub(crate) type Marker = (Index, Arc<dyn Fence>);

/// A block that a command uses, and how.
pub(crate) type BlockUse = (BufferId, Access);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TimelineKind {
    Stream,
    /// A stream on a queue of the caller's, who may use that queue unseen.
    AdoptedStream,
    /// The library's own, or what is left of a dropped stream.
    Internal,
}

#[derive(Default)]
pub(crate) struct State {
    /// Whether some allocation may be on the host, or have a copy there that a write would outdate.
    checks_residency: bool,
    now: Index,
    blocks: Slab<Block>,
    /// The extents of the blocks that are not retiring.
    extents: RangeSet<(u64, u64)>,
    /// Blocks that the pool has given up.
    retiring: Vec<BufferId>,
    timelines: Slab<Timeline>,
    /// Timelines whose stream has been dropped.
    closing: Vec<TimelineId>,
}

/// A stream's queue. A new timeline starts with all earlier indexes done, so its id can be reused while
/// blocks still mention the timeline before it.
struct Timeline {
    queue: Arc<dyn Queue>,
    kind: TimelineKind,
    last_used: Index,
    done: Index,
    /// The newest marker.
    marker: Option<Marker>,
    /// The marker being polled. Polling the newest would never end on a busy stream.
    polled: Option<Marker>,
    /// Host memory that queued work still uses, and that no caller holds. Oldest first.
    parked: VecDeque<(Arc<dyn Fence>, Box<dyn Send>)>,
    /// For each other timeline, the latest index that this one already waits for.
    awaited: Vec<Index>,
}

/// Which part of which driver object a block is.
type Extent = Range<(u64, u64)>;

fn extent_of(memory: &Adopted) -> Extent {
    (memory.root.0, memory.range.start)..(memory.root.0, memory.range.end)
}

struct Block {
    buffer: Box<dyn Buffer>,
    handle: RawHandle,
    /// What it takes of the budget.
    len_bytes: u64,
    extent: Extent,
    uses: SmallVec<[LastUse; 2]>,
    pins: Vec<(TimelineId, Access)>,
}

#[derive(Clone, Copy)]
struct LastUse {
    timeline: TimelineId,
    used: Index,
    written: Index,
}

impl State {
    /// Makes sure that a block and a timeline can be added without allocating much.
    pub fn reserve(&mut self, headroom: &Headroom) -> Result<()> {
        headroom.reserve_slab(&mut self.blocks, 1)?;
        headroom.reserve_slab(&mut self.timelines, 1)
    }

    pub fn add_block(&mut self, buffer: Box<dyn Buffer>, len_bytes: u64) -> BufferId {
        let root = buffer.root().0;
        self.insert_block(buffer, len_bytes, (root, 0)..(root, len_bytes))
    }

    fn insert_block(
        &mut self,
        buffer: Box<dyn Buffer>,
        len_bytes: u64,
        extent: Extent,
    ) -> BufferId {
        self.extents.insert(extent.clone());
        let handle = buffer.handle();
        let block =
            Block { buffer, handle, len_bytes, extent, uses: SmallVec::new(), pins: Vec::new() };
        BufferId(self.blocks.insert(block) as u32)
    }

    /// Whether a block that is still in use covers some of this memory.
    pub fn overlaps(&self, memory: &Adopted) -> bool {
        self.extents.overlaps(&extent_of(memory))
    }

    /// The block counts as written by whatever may have used its memory before: the caller's own
    /// queues, and the streams that used it under an earlier address.
    pub fn add_adopted_block(&mut self, memory: Adopted) -> BufferId {
        let extent = extent_of(&memory);
        let retiring = self.retiring.iter().map(|id| &self.blocks[id.0 as usize]);
        let earlier = retiring
            .filter(|block| block.extent.start < extent.end && extent.start < block.extent.end);
        let busy = earlier
            .flat_map(|block| &block.uses)
            .filter(|past| !self.known_done(past.timeline, past.used));
        let callers = self
            .timelines
            .iter()
            .filter(|(_, timeline)| timeline.kind == TimelineKind::AdoptedStream)
            .map(|(timeline, _)| timeline);
        let users: BTreeSet<TimelineId> = busy.map(|past| past.timeline).chain(callers).collect();
        let id = self.insert_block(memory.buffer, 0, extent);
        for timeline in users {
            self.advance(timeline);
            self.note_use(timeline, id, Access::Write);
        }
        id
    }

    #[inline]
    pub fn place(&self, block: BufferId, offset: u64) -> Place {
        Place { buffer: self.blocks[block.0 as usize].handle, offset }
    }

    pub fn open_timeline(&mut self, queue: Arc<dyn Queue>, kind: TimelineKind) -> TimelineId {
        self.reap();
        let now = self.now;
        self.timelines.insert(Timeline {
            queue,
            kind,
            last_used: now,
            done: now,
            marker: None,
            polled: None,
            parked: VecDeque::new(),
            awaited: Vec::new(),
        })
    }

    #[inline]
    pub fn checks_residency(&self) -> bool {
        self.checks_residency
    }

    pub fn set_checks_residency(&mut self, checks: bool) {
        self.checks_residency = checks;
    }

    /// What to wait for, outside the lock, to see all work end that has been submitted.
    pub fn unfinished_work(&mut self) -> Result<Vec<(TimelineId, Marker)>> {
        let busy = self.timelines.iter().filter(|(_, timeline)| timeline.last_used > timeline.done);
        let busy: Vec<_> = busy.map(|(id, timeline)| (id, timeline.last_used)).collect();
        busy.into_iter()
            .map(|(timeline, index)| Ok((timeline, self.marker_after(timeline, index)?)))
            .collect()
    }

    pub fn close_timeline(&mut self, timeline: TimelineId) {
        self.timelines[timeline].kind = TimelineKind::Internal;
        self.timelines[timeline].queue.close();
        self.closing.push(timeline);
        self.reap();
    }

    /// Whether a timeline is a stream's that still exists.
    pub fn has_stream(&self, timeline: TimelineId) -> bool {
        self.timelines.get(timeline).is_some_and(|timeline| timeline.kind != TimelineKind::Internal)
    }

    /// Runs `enqueue` once `timeline` waits for all that conflicts with `uses_now`.
    #[inline]
    pub fn submit<R>(
        &mut self,
        timeline: TimelineId,
        uses_now: &[BlockUse],
        enqueue: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let mut contested = false;
        for &(block, access) in uses_now {
            let Block { uses, pins, .. } = &self.blocks[block.0 as usize];
            if !pins.is_empty() || uses.iter().any(|earlier| earlier.timeline != timeline) {
                contested = true;
                self.await_conflicts(timeline, block, access)?;
            }
        }
        // Noted even on failure, since a call of several commands may have queued its first.
        let result = enqueue();
        self.advance(timeline);
        for &(block, access) in uses_now {
            if contested && access.writes() {
                // Whoever waits for this write waits for the uses before it too.
                self.blocks[block.0 as usize].uses.retain(|earlier| earlier.timeline == timeline);
            }
            self.note_use(timeline, block, access);
        }
        if contested {
            self.hold_back_pins(timeline, uses_now);
        }
        result
    }

    /// Lets foreign code queue work on `timeline` that uses the block, until [`Self::unpin`].
    pub fn pin(&mut self, timeline: TimelineId, used: BlockUse) -> Result<()> {
        self.submit(timeline, &[used], || Ok(()))?;
        self.blocks[used.0.0 as usize].pins.push((timeline, used.1));
        Ok(())
    }

    pub fn unpin(&mut self, timeline: TimelineId, (block, access): BlockUse) {
        let pins = &mut self.blocks[block.0 as usize].pins;
        let position =
            pins.iter().position(|&pin| pin == (timeline, access)).expect("it was pinned");
        pins.swap_remove(position);
        self.advance(timeline);
        self.note_use(timeline, block, access);
    }

    /// A fence after all that is in the timeline's queue now.
    pub fn mark(&mut self, timeline: TimelineId) -> Result<Arc<dyn Fence>> {
        self.advance(timeline);
        self.marker_after(timeline, self.now).map(|(_, fence)| fence)
    }

    pub fn now(&self) -> Index {
        self.now
    }

    /// Notes that the host has seen `timeline` finish all that was submitted up to `index`.
    pub fn note_done(&mut self, timeline: TimelineId, index: Index) {
        if let Some(timeline) = self.timelines.get_mut(timeline) {
            timeline.done = timeline.done.max(index);
        }
        self.reap();
    }

    pub fn park(&mut self, timeline: TimelineId, fence: Arc<dyn Fence>, memory: Box<dyn Send>) {
        self.timelines[timeline].parked.push_back((fence, memory));
        self.reap();
    }

    pub fn retire(&mut self, blocks: Vec<BufferId>) {
        for id in &blocks {
            self.extents.remove(self.blocks[id.0 as usize].extent.clone());
        }
        self.retiring.extend(blocks);
    }

    /// Hands over the retired buffers whose work is done, with their sizes. Never waits.
    pub fn take_idle_buffers(&mut self) -> Vec<(Box<dyn Buffer>, u64)> {
        self.reap();
        let mut idle = Vec::new();
        for id in std::mem::take(&mut self.retiring) {
            let uses = self.blocks[id.0 as usize].uses.clone();
            if uses.iter().all(|earlier| self.has_finished(earlier.timeline, earlier.used)) {
                let block = self.blocks.remove(id.0 as usize);
                idle.push((block.buffer, block.len_bytes));
            } else {
                self.retiring.push(id);
            }
        }
        idle
    }

    /// What to wait for, outside the lock, to release a retired block that was used by `cutoff`.
    pub fn retirement_obstacle(&mut self, cutoff: Index) -> Result<Option<(TimelineId, Marker)>> {
        let uses = self.retiring.iter().flat_map(|id| &self.blocks[id.0 as usize].uses);
        let busy = uses.filter(|earlier| {
            earlier.used <= cutoff && !self.known_done(earlier.timeline, earlier.used)
        });
        let Some(&LastUse { timeline, used, .. }) = busy.min_by_key(|earlier| earlier.used) else {
            return Ok(None);
        };
        Ok(Some((timeline, self.marker_after(timeline, used)?)))
    }

    pub fn has_retired_blocks(&self) -> bool {
        !self.retiring.is_empty()
    }

    #[inline]
    fn advance(&mut self, timeline: TimelineId) {
        self.now += 1;
        self.timelines[timeline].last_used = self.now;
    }

    #[inline]
    fn note_use(&mut self, timeline: TimelineId, block: BufferId, access: Access) {
        let (used, uses) = (self.now, &mut self.blocks[block.0 as usize].uses);
        let written = if access.writes() { used } else { 0 };
        match uses.iter_mut().find(|earlier| earlier.timeline == timeline) {
            Some(own) => *own = LastUse { timeline, used, written: own.written.max(written) },
            None => uses.push(LastUse { timeline, used, written }),
        }
    }

    fn conflicting_pins(
        &self,
        timeline: TimelineId,
        (block, access): BlockUse,
    ) -> SmallVec<[(TimelineId, Access); 4]> {
        let pins = self.blocks[block.0 as usize].pins.iter().copied();
        pins.filter(|&(holder, held)| holder != timeline && (held.writes() || access.writes()))
            .collect()
    }

    #[inline(never)]
    fn await_conflicts(
        &mut self,
        timeline: TimelineId,
        block: BufferId,
        access: Access,
    ) -> Result<()> {
        // Foreign code may have queued work under a pin at any time up to now.
        for (holder, held) in self.conflicting_pins(timeline, (block, access)) {
            self.advance(holder);
            self.note_use(holder, block, held);
        }
        let mut uses = std::mem::take(&mut self.blocks[block.0 as usize].uses);
        uses.retain(|earlier| !self.known_done(earlier.timeline, earlier.used));
        let awaited =
            uses.iter().filter(|earlier| earlier.timeline != timeline).try_for_each(|earlier| {
                let conflict = if access.writes() { earlier.used } else { earlier.written };
                self.await_timeline(timeline, earlier.timeline, conflict)
            });
        self.blocks[block.0 as usize].uses = uses;
        awaited
    }

    /// Orders what foreign code queues next, under a pin that is still held, after this command.
    #[inline(never)]
    fn hold_back_pins(&mut self, timeline: TimelineId, uses_now: &[BlockUse]) {
        let submitted = self.now;
        for &used in uses_now {
            for (holder, _) in self.conflicting_pins(timeline, used) {
                if self.await_timeline(holder, timeline, submitted).is_err() {
                    // The command is queued, so the call cannot fail now. Waiting orders it too.
                    let _ = self.timelines[timeline].queue.finish();
                }
            }
        }
    }

    fn await_timeline(
        &mut self,
        waiter: TimelineId,
        other: TimelineId,
        index: Index,
    ) -> Result<()> {
        let awaited = self.timelines[waiter].awaited.get(other).copied().unwrap_or(0);
        if index <= awaited || self.known_done(other, index) {
            return Ok(());
        }
        let (marked, fence) = self.marker_after(other, index)?;
        self.timelines[waiter].queue.wait_for(&fence)?;
        self.advance(waiter);
        let awaited = &mut self.timelines[waiter].awaited;
        awaited.resize(awaited.len().max(other + 1), 0);
        awaited[other] = marked;
        Ok(())
    }

    fn marker_after(&mut self, timeline: TimelineId, index: Index) -> Result<Marker> {
        let timeline = &mut self.timelines[timeline];
        match &timeline.marker {
            Some(marker) if marker.0 >= index => Ok(marker.clone()),
            _ => Ok(timeline.marker.insert((self.now, timeline.queue.mark()?)).clone()),
        }
    }

    fn known_done(&self, timeline: TimelineId, index: Index) -> bool {
        self.timelines.get(timeline).is_none_or(|timeline| index <= timeline.done)
    }

    /// Asks the driver. If it fails to answer, the work counts as unfinished (O2).
    fn has_finished(&mut self, timeline: TimelineId, index: Index) -> bool {
        while !self.known_done(timeline, index) {
            let polled = self.timelines[timeline]
                .polled
                .take()
                .map_or_else(|| self.marker_after(timeline, index), Ok);
            let Ok((marked, fence)) = polled else { return false };
            let timeline = &mut self.timelines[timeline];
            if !fence.is_done().unwrap_or(false) {
                timeline.polled = Some((marked, fence));
                return false;
            }
            timeline.done = timeline.done.max(marked);
        }
        true
    }

    /// Releases the parked memory and closed timelines whose work is done. Never waits.
    fn reap(&mut self) {
        for (_, Timeline { parked, .. }) in &mut self.timelines {
            while parked.front().is_some_and(|(fence, _)| fence.is_done().unwrap_or(false)) {
                parked.pop_front();
            }
        }
        for timeline in std::mem::take(&mut self.closing) {
            if self.has_finished(timeline, self.timelines[timeline].last_used) {
                self.timelines.remove(timeline);
            } else {
                self.closing.push(timeline);
            }
        }
    }

    pub fn runs_on_this_thread(&self) -> bool {
        self.timelines.iter().any(|(_, timeline)| timeline.queue.runs_on_this_thread())
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for (_, timeline) in &self.timelines {
            // Nobody is left to hear of a failure, and the work has ended either way (O2).
            let _ = timeline.queue.finish();
        }
    }
}
