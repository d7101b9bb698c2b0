//! Learns which submissions have ended, and releases the resources that waited for them (O2). Nothing here waits.

use std::collections::BTreeMap;

use smallvec::{SmallVec, smallvec};

use super::state::{State, is_done};
use super::track::{Deferred, Marker, pop_if};
use super::uses::{Index, Stamp, TimelineId};
use crate::error::Result;
use crate::space::BufferId;

/// How many timelines an ordinary call polls, so that its cost does not grow with their number.
pub(super) const FEW: usize = 3;

/// A stream that is never waited for is polled after this many submissions, which bounds its lists.
const CHECKPOINT_SUBMISSIONS: u32 = if cfg!(loom) { 4 } else { 4096 };

impl State {
    /// Notes that a submission has ended, and with it all that it waited for.
    pub fn note_done(&mut self, stamp: Stamp) {
        let mut ended: SmallVec<[Stamp; 4]> = smallvec![stamp];
        while let Some(Stamp { timeline, index }) = ended.pop() {
            let Some(track) = self.tracks.get_mut(timeline).filter(|track| index > track.done)
            else {
                continue;
            };
            track.done = index;
            while pop_if(&mut track.markers, |marker| marker.0 <= index).is_some() {}
            ended.extend(
                std::iter::from_fn(|| pop_if(&mut track.waits, |wait| wait.0 <= index))
                    .map(|wait| wait.1),
            );
            self.note_unsettled(timeline);
            while let Some(first) =
                self.tracks[timeline].deferred.first_entry().filter(|first| *first.key() <= index)
            {
                let (index, deferred) = first.remove_entry();
                deferred
                    .into_iter()
                    .for_each(|deferred| self.release(Stamp { timeline, index }, deferred));
            }
        }
    }

    pub fn note_unsettled(&mut self, timeline: TimelineId) {
        if !std::mem::replace(&mut self.tracks[timeline].is_unsettled, true) {
            self.unsettled.push(timeline);
        }
    }

    fn release(&mut self, stamp: Stamp, deferred: Deferred) {
        match deferred {
            Deferred::Drop(value) => self.garbage.push(value),
            Deferred::RetiredBlock(id) => {
                self.retirements.remove(&(stamp.index, stamp.timeline, id));
                let users = self.block(id).retired_with.as_mut().expect("it was retired");
                *users -= 1;
                if *users == 0 {
                    self.idle_blocks.push(id);
                }
            }
        }
    }

    pub fn defer(&mut self, stamp: Stamp, deferred: Deferred) {
        if is_done(&self.tracks, stamp) {
            return self.release(stamp, deferred);
        }
        let track = &mut self.tracks[stamp.timeline];
        track.deferred.entry(stamp.index).or_default().push(deferred);
        if !std::mem::replace(&mut track.is_polled, true) {
            self.polled.push_back(stamp.timeline);
        }
    }

    /// The marker nearest to a submission that is not known to have ended.
    pub fn marker(&mut self, stamp: Stamp) -> Result<Marker> {
        let (index, fence) = self.tracks[stamp.timeline].fence_after(stamp.index)?;
        Ok(Marker { stamp: Stamp { index, ..stamp }, fence })
    }

    /// Asks the driver. If it fails to answer, the work counts as unfinished.
    pub fn has_ended(&mut self, stamp: Stamp) -> bool {
        if !is_done(&self.tracks, stamp)
            && let Ok(marker) = self.marker(stamp)
            && marker.fence.is_done().unwrap_or(false)
        {
            self.note_done(marker.stamp);
        }
        is_done(&self.tracks, stamp)
    }

    /// Polls up to `most` of the timelines that something waits for, taking them in turn.
    pub fn poll(&mut self, most: usize) {
        for _ in 0..most.min(self.polled.len()) {
            let Some(timeline) = self.polled.pop_front() else { break };
            if self.tracks.get(timeline).is_some_and(|track| track.is_polled) {
                self.tracks[timeline].is_polled = self.poll_timeline(timeline);
                self.polled.extend(self.tracks[timeline].is_polled.then_some(timeline));
            }
        }
    }

    /// Returns whether something still waits for it.
    pub fn poll_timeline(&mut self, timeline: TimelineId) -> bool {
        while let Some((&index, _)) = self.tracks[timeline].deferred.first_key_value() {
            if !self.has_ended(Stamp { timeline, index }) {
                return true;
            }
        }
        false
    }

    #[inline]
    pub fn poll_if_due(&mut self, timeline: TimelineId) {
        if self.tracks[timeline].since_checkpoint >= CHECKPOINT_SUBMISSIONS {
            self.poll_checkpoint(timeline);
        }
    }

    /// Asking about the newest submission would never succeed on a busy stream, so the same one is asked about
    /// until it has ended.
    #[cold]
    fn poll_checkpoint(&mut self, timeline: TimelineId) {
        let track = &mut self.tracks[timeline];
        let (index, newest) = (track.checkpoint, track.submitted);
        track.since_checkpoint = 0;
        if self.has_ended(Stamp { timeline, index }) {
            self.tracks[timeline].checkpoint = newest;
            // This also makes the marker that the next poll asks about.
            self.has_ended(Stamp { timeline, index: newest });
            self.chores.settle = true;
        }
    }

    /// Takes a block that the pool has given up. The block is idle once all its work has ended.
    pub fn retire(&mut self, id: BufferId) {
        let mut last_uses = BTreeMap::<TimelineId, Index>::new();
        for stamp in self.blocks[id.0 as usize]
            .hazards
            .stamps()
            .filter(|&stamp| !is_done(&self.tracks, stamp))
        {
            let last = last_uses.entry(stamp.timeline).or_default();
            *last = stamp.index.max(*last);
        }
        self.block(id).retired_with = Some(last_uses.len());
        self.idle_blocks.extend(last_uses.is_empty().then_some(id));
        for (timeline, index) in last_uses {
            self.retirements.insert((index, timeline, id));
            self.defer(Stamp { timeline, index }, Deferred::RetiredBlock(id));
        }
    }
}
