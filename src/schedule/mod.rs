//! Orders the streams of one device by the blocks that they use.
//!
//! OpenCL's hazard rules apply to whole buffers, so each block remembers when each stream last used
//! and wrote it. A stream that meets a conflict waits on a marker that is made only then, so a
//! single stream pays nothing. Time is a counter of submissions, shared by the device's streams.
//!
//! - O1: the order lock is held from decode to enqueue. Storage that is freed and reused meanwhile
//!   can be named again only by a later submission, which the block's history orders after this one.
//! - O2: a block, a queue or parked host memory is released only once its work is known to be done.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use rangemap::RangeSet;
use slab::Slab;
use smallvec::SmallVec;

use crate::backend::{Adopted, Backend, Buffer, Fence, Place, Queue, RawHandle};
use crate::error::Result;
use crate::headroom::Headroom;
use crate::kernel::Access;
use crate::space::BufferId;
use crate::sync::Arc;

pub(crate) type LaneId = usize;
pub(crate) type Tick = u64;

/// A fence after all that its lane submitted up to the tick.
type Marker = (Tick, Arc<dyn Fence>);

/// A block that a command uses, and how.
pub(crate) type Touch = (BufferId, Access);

#[derive(Default)]
pub(crate) struct Order {
    /// Whether some allocation may be on the host, or have a copy there that a write would outdate.
    pub tracks_residency: bool,
    now: Tick,
    /// The library's own, for moves and poison.
    own_lane: Option<LaneId>,

    blocks: Slab<Block>,
    /// The extents of the blocks that are not retiring.
    extents: RangeSet<(u64, u64)>,
    /// Blocks that the pool has given up.
    retiring: Vec<BufferId>,
    lanes: Slab<Lane>,
    /// Lanes whose stream has been dropped.
    closing: Vec<LaneId>,
}

/// A stream's queue. A new lane starts with all earlier ticks done, so its id can be reused while
/// blocks still mention the lane before it.
struct Lane {
    queue: Arc<dyn Queue>,
    /// Whether the queue is the caller's, who may use it unseen.
    adopted: bool,
    last_used: Tick,
    done: Tick,
    /// The newest marker.
    marker: Option<Marker>,
    /// The marker being polled. Polling the newest would never end on a busy stream.
    polled: Option<Marker>,
    /// Host memory that queued work still uses, and that no caller holds. Oldest first.
    parked: VecDeque<(Arc<dyn Fence>, Box<dyn Send>)>,
    /// For each other lane, the latest tick that this one already waits for.
    awaited: Vec<Tick>,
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
    uses: SmallVec<[Use; 2]>,
    pins: Vec<(LaneId, Access)>,
}

#[derive(Clone, Copy)]
struct Use {
    lane: LaneId,
    used: Tick,
    written: Tick,
}

impl Order {
    /// Makes sure that a block and a lane can be added without allocating much.
    pub fn reserve(&mut self, headroom: &Headroom) -> Result<()> {
        headroom.reserve_slab(&mut self.blocks, 1)?;
        headroom.reserve_slab(&mut self.lanes, 1)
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
            .filter(|past| !self.known_done(past.lane, past.used));
        let callers = self.lanes.iter().filter(|(_, lane)| lane.adopted).map(|(lane, _)| lane);
        let users: BTreeSet<LaneId> = busy.map(|past| past.lane).chain(callers).collect();
        let id = self.insert_block(memory.buffer, 0, extent);
        for lane in users {
            self.advance(lane);
            self.note_use(lane, id, Access::Write);
        }
        id
    }

    #[inline]
    pub fn place(&self, block: BufferId, offset: u64) -> Place {
        Place { buffer: self.blocks[block.0 as usize].handle, offset }
    }

    pub fn open_lane(&mut self, queue: Arc<dyn Queue>, adopted: bool) -> LaneId {
        self.reap();
        let now = self.now;
        self.lanes.insert(Lane {
            queue,
            adopted,
            last_used: now,
            done: now,
            marker: None,
            polled: None,
            parked: VecDeque::new(),
            awaited: Vec::new(),
        })
    }

    pub fn own_lane(&mut self, backend: &dyn Backend) -> Result<(LaneId, Arc<dyn Queue>)> {
        let lane = match self.own_lane {
            Some(lane) => lane,
            None => self.open_lane(backend.create_queue()?.into(), false),
        };
        self.own_lane = Some(lane);
        Ok((lane, self.lanes[lane].queue.clone()))
    }

    /// What to wait for, outside the lock, to see all work end that has been submitted.
    pub fn unfinished_work(&mut self) -> Result<Vec<(LaneId, Marker)>> {
        let busy = self.lanes.iter().filter(|(_, lane)| lane.last_used > lane.done);
        let busy: Vec<_> = busy.map(|(id, lane)| (id, lane.last_used)).collect();
        busy.into_iter().map(|(lane, tick)| Ok((lane, self.marker_after(lane, tick)?))).collect()
    }

    pub fn close_lane(&mut self, lane: LaneId) {
        self.lanes[lane].adopted = false;
        self.lanes[lane].queue.close();
        self.closing.push(lane);
        self.reap();
    }

    /// A test of whether a lane's stream still exists.
    pub fn open_lanes(&self) -> impl Fn(LaneId) -> bool + use<> {
        let mut open: Vec<LaneId> = self.lanes.iter().map(|(lane, _)| lane).collect();
        open.retain(|&lane| !self.closing.contains(&lane) && self.own_lane != Some(lane));
        move |lane| open.contains(&lane)
    }

    /// Runs `enqueue` once `lane` waits for all that conflicts with `touches`.
    #[inline]
    pub fn submit<R>(
        &mut self,
        lane: LaneId,
        touches: &[Touch],
        enqueue: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let mut contested = false;
        for &(block, access) in touches {
            let Block { uses, pins, .. } = &self.blocks[block.0 as usize];
            if !pins.is_empty() || uses.iter().any(|earlier| earlier.lane != lane) {
                contested = true;
                self.await_conflicts(lane, block, access)?;
            }
        }
        // Noted even on failure, since a call of several commands may have queued its first.
        let result = enqueue();
        self.advance(lane);
        for &(block, access) in touches {
            if contested && access.writes() {
                // Whoever waits for this write waits for the uses before it too.
                self.blocks[block.0 as usize].uses.retain(|earlier| earlier.lane == lane);
            }
            self.note_use(lane, block, access);
        }
        if contested {
            self.hold_back_pins(lane, touches);
        }
        result
    }

    /// Lets foreign code queue work on `lane` that uses the block, until [`Self::unpin`].
    pub fn pin(&mut self, lane: LaneId, touch: Touch) -> Result<()> {
        self.submit(lane, &[touch], || Ok(()))?;
        self.blocks[touch.0.0 as usize].pins.push((lane, touch.1));
        Ok(())
    }

    pub fn unpin(&mut self, lane: LaneId, (block, access): Touch) {
        let pins = &mut self.blocks[block.0 as usize].pins;
        let position = pins.iter().position(|&pin| pin == (lane, access)).expect("it was pinned");
        pins.swap_remove(position);
        self.advance(lane);
        self.note_use(lane, block, access);
    }

    /// A fence after all that is in the lane's queue now.
    pub fn mark(&mut self, lane: LaneId) -> Result<Arc<dyn Fence>> {
        self.advance(lane);
        self.marker_after(lane, self.now).map(|(_, fence)| fence)
    }

    pub fn now(&self) -> Tick {
        self.now
    }

    /// Notes that the host has seen `lane` finish all that was submitted up to `tick`.
    pub fn note_done(&mut self, lane: LaneId, tick: Tick) {
        if let Some(lane) = self.lanes.get_mut(lane) {
            lane.done = lane.done.max(tick);
        }
        self.reap();
    }

    pub fn park(&mut self, lane: LaneId, fence: Arc<dyn Fence>, memory: Box<dyn Send>) {
        self.lanes[lane].parked.push_back((fence, memory));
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
            if uses.iter().all(|earlier| self.has_finished(earlier.lane, earlier.used)) {
                let block = self.blocks.remove(id.0 as usize);
                idle.push((block.buffer, block.len_bytes));
            } else {
                self.retiring.push(id);
            }
        }
        idle
    }

    /// What to wait for, outside the lock, to release a retired block that was used by `cutoff`.
    pub fn retirement_obstacle(&mut self, cutoff: Tick) -> Result<Option<(LaneId, Marker)>> {
        let uses = self.retiring.iter().flat_map(|id| &self.blocks[id.0 as usize].uses);
        let busy = uses.filter(|earlier| {
            earlier.used <= cutoff && !self.known_done(earlier.lane, earlier.used)
        });
        let Some(&Use { lane, used, .. }) = busy.min_by_key(|earlier| earlier.used) else {
            return Ok(None);
        };
        Ok(Some((lane, self.marker_after(lane, used)?)))
    }

    pub fn has_retiring_blocks(&self) -> bool {
        !self.retiring.is_empty()
    }

    #[inline]
    fn advance(&mut self, lane: LaneId) {
        self.now += 1;
        self.lanes[lane].last_used = self.now;
    }

    #[inline]
    fn note_use(&mut self, lane: LaneId, block: BufferId, access: Access) {
        let (used, uses) = (self.now, &mut self.blocks[block.0 as usize].uses);
        let written = if access.writes() { used } else { 0 };
        match uses.iter_mut().find(|earlier| earlier.lane == lane) {
            Some(own) => *own = Use { lane, used, written: own.written.max(written) },
            None => uses.push(Use { lane, used, written }),
        }
    }

    fn conflicting_pins(
        &self,
        lane: LaneId,
        (block, access): Touch,
    ) -> SmallVec<[(LaneId, Access); 4]> {
        let pins = self.blocks[block.0 as usize].pins.iter().copied();
        pins.filter(|&(holder, held)| holder != lane && (held.writes() || access.writes()))
            .collect()
    }

    #[inline(never)]
    fn await_conflicts(&mut self, lane: LaneId, block: BufferId, access: Access) -> Result<()> {
        // Foreign code may have queued work under a pin at any time up to now.
        for (holder, held) in self.conflicting_pins(lane, (block, access)) {
            self.advance(holder);
            self.note_use(holder, block, held);
        }
        let mut uses = std::mem::take(&mut self.blocks[block.0 as usize].uses);
        uses.retain(|earlier| !self.known_done(earlier.lane, earlier.used));
        let awaited = uses.iter().filter(|earlier| earlier.lane != lane).try_for_each(|earlier| {
            let conflict = if access.writes() { earlier.used } else { earlier.written };
            self.await_lane(lane, earlier.lane, conflict)
        });
        self.blocks[block.0 as usize].uses = uses;
        awaited
    }

    /// Orders what foreign code queues next, under a pin that is still held, after this command.
    #[inline(never)]
    fn hold_back_pins(&mut self, lane: LaneId, touches: &[Touch]) {
        let submitted = self.now;
        for &touch in touches {
            for (holder, _) in self.conflicting_pins(lane, touch) {
                if self.await_lane(holder, lane, submitted).is_err() {
                    // The command is queued, so the call cannot fail now. Waiting orders it too.
                    let _ = self.lanes[lane].queue.finish();
                }
            }
        }
    }

    fn await_lane(&mut self, waiter: LaneId, other: LaneId, tick: Tick) -> Result<()> {
        let awaited = self.lanes[waiter].awaited.get(other).copied().unwrap_or(0);
        if tick <= awaited || self.known_done(other, tick) {
            return Ok(());
        }
        let (marked, fence) = self.marker_after(other, tick)?;
        self.lanes[waiter].queue.wait_for(&fence)?;
        self.advance(waiter);
        let awaited = &mut self.lanes[waiter].awaited;
        awaited.resize(awaited.len().max(other + 1), 0);
        awaited[other] = marked;
        Ok(())
    }

    fn marker_after(&mut self, lane: LaneId, tick: Tick) -> Result<Marker> {
        let lane = &mut self.lanes[lane];
        match &lane.marker {
            Some(marker) if marker.0 >= tick => Ok(marker.clone()),
            _ => Ok(lane.marker.insert((self.now, lane.queue.mark()?)).clone()),
        }
    }

    fn known_done(&self, lane: LaneId, tick: Tick) -> bool {
        self.lanes.get(lane).is_none_or(|lane| tick <= lane.done)
    }

    /// Asks the driver. If it fails to answer, the work counts as unfinished (O2).
    fn has_finished(&mut self, lane: LaneId, tick: Tick) -> bool {
        while !self.known_done(lane, tick) {
            let polled =
                self.lanes[lane].polled.take().map_or_else(|| self.marker_after(lane, tick), Ok);
            let Ok((marked, fence)) = polled else { return false };
            let lane = &mut self.lanes[lane];
            if !fence.is_done().unwrap_or(false) {
                lane.polled = Some((marked, fence));
                return false;
            }
            lane.done = lane.done.max(marked);
        }
        true
    }

    /// Releases the parked memory and closed lanes whose work is done. Never waits.
    fn reap(&mut self) {
        for (_, Lane { parked, .. }) in &mut self.lanes {
            while parked.front().is_some_and(|(fence, _)| fence.is_done().unwrap_or(false)) {
                parked.pop_front();
            }
        }
        for lane in std::mem::take(&mut self.closing) {
            if self.has_finished(lane, self.lanes[lane].last_used) {
                self.lanes.remove(lane);
            } else {
                self.closing.push(lane);
            }
        }
    }

    pub fn runs_on_this_thread(&self) -> bool {
        self.lanes.iter().any(|(_, lane)| lane.queue.runs_on_this_thread())
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        for (_, lane) in &self.lanes {
            // Nobody is left to hear of a failure, and the work has ended either way (O2).
            let _ = lane.queue.finish();
        }
    }
}
