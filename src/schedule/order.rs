//! Makes a submission wait for the earlier ones that it conflicts with, and for no others.

use smallvec::SmallVec;

use super::blocks::HeldClaim;
use super::damage::Lost;
use super::state::{Draft, State, is_done};
use super::track::TimelineKind;
use super::uses::{Claim, Stamp, TimelineId, Use};
use crate::error::Result;

impl State {
    /// Starts a submission that waits for all that conflicts with `claims`.
    #[inline(always)]
    pub fn begin(&mut self, timeline: TimelineId, claims: &[Claim]) -> Result<Stamp> {
        self.note_pins(claims, timeline);
        let stamp = self.advance(timeline);
        self.find_conflicts(claims, Some(timeline));
        while let Some(earlier) = self.draft.conflicts.pop() {
            self.wait(stamp, earlier)?;
        }
        Ok(stamp)
    }

    /// Makes a submission of its own that waits for all that some `others` have been given.
    pub fn follow(
        &mut self,
        timeline: TimelineId,
        others: impl Iterator<Item = TimelineId> + Clone,
    ) -> Result<()> {
        let others = others.filter(|&other| other != timeline);
        for other in others.clone() {
            // An adopted stream's owner may have queued work that no submission stands for.
            if self.tracks[other].kind == Some(TimelineKind::AdoptedStream) {
                self.advance(other);
            }
        }
        let stamp = self.advance(timeline);
        for other in others {
            let latest = Stamp { timeline: other, index: self.tracks[other].submitted };
            if !is_done(&self.tracks, latest) {
                self.wait(stamp, latest)?;
            }
        }
        Ok(())
    }

    /// Enters a submission's claims, once its commands are queued.
    #[inline]
    pub fn end(&mut self, stamp: Stamp, claims: &[Claim]) {
        for claim in claims {
            let hazards = &mut self.blocks[claim.block.0 as usize].hazards;
            let is_done = |stamp| is_done(&self.tracks, stamp);
            if claim.writes {
                hazards.replace(&claim.bytes, stamp, &is_done);
            } else {
                hazards.add(&claim.bytes, false, stamp, &is_done);
            }
            // Work that foreign code queues next, under a pin that is still held, must follow this submission.
            for pin in self.conflicting_pins(stamp.timeline, claim) {
                let holder = self.advance(pin.timeline);
                if self.wait(holder, stamp).is_err() {
                    // The command is queued, so the call cannot fail now. Waiting for it orders it too.
                    self.chores.finish = Some(self.tracks[stamp.timeline].queue.clone());
                }
            }
        }
    }

    /// Leaves the unfinished submissions that `claims` conflict with in the draft, except those of one
    /// timeline. The latest of each timeline comes last.
    #[inline]
    pub fn find_conflicts(&mut self, claims: &[Claim], except: Option<TimelineId>) {
        let conflicts = &mut self.draft.conflicts;
        conflicts.clear();
        for claim in claims {
            let hazards = &self.blocks[claim.block.0 as usize].hazards;
            if except.is_some_and(|own| hazards.are_all_of(own)) {
                continue;
            }
            hazards.conflicts(&claim.bytes, claim.writes, |earlier, _| {
                if Some(earlier.timeline) != except && !is_done(&self.tracks, earlier) {
                    conflicts.push(earlier);
                }
            });
        }
        if !self.lost.is_empty() {
            self.find_spoiled(except);
        }
        if !self.unbacked.is_empty() {
            self.find_unbacked(except);
        }
        self.draft.conflicts.sort_unstable();
    }

    /// Foreign code may have queued work at any time up to now, under the pins of others than `timeline`.
    #[inline]
    pub fn note_pins(&mut self, claims: &[Claim], timeline: TimelineId) {
        for claim in claims {
            for pin in self.conflicting_pins(timeline, claim) {
                self.note_foreign_work(&pin);
            }
        }
    }

    /// Adds the unfinished submissions that still name the place where an operand failed to arrive. The hazards of
    /// its next place know nothing of them.
    #[cold]
    fn find_spoiled(&mut self, except: Option<TimelineId>) {
        let Draft { uses, unbacked, conflicts, .. } = &mut self.draft;
        let named = || uses.iter().map(Use::addresses).chain(unbacked.iter().cloned());
        let is_named = |lost: &&Lost| named().any(|run| lost.addresses.contains(&run.start));
        for lost in self.lost.iter().filter(is_named) {
            for (timeline, track) in self.tracks.iter().filter(|it| Some(it.0) != except) {
                let last = track.journal.iter().rfind(|entry| lost.spoils(entry));
                let unfinished = last.filter(|entry| entry.index > track.done);
                conflicts.extend(unfinished.map(|entry| Stamp { timeline, index: entry.index }));
            }
        }
    }

    /// Adds the unfinished writes of the draft's addresses that had no place, so that the journals replay in order.
    #[cold]
    fn find_unbacked(&mut self, except: Option<TimelineId>) {
        let Draft { uses, unbacked, conflicts, .. } = &mut self.draft;
        for addresses in
            uses.iter().filter(|it| it.is_data).map(Use::addresses).chain(unbacked.iter().cloned())
        {
            let stamps = self.unbacked.overlapping(addresses).map(|(_, &stamp)| stamp);
            conflicts.extend(
                stamps.filter(|&it| Some(it.timeline) != except && !is_done(&self.tracks, it)),
            );
        }
    }

    #[inline(never)]
    fn wait(&mut self, waiter: Stamp, earlier: Stamp) -> Result<()> {
        let awaited = self.tracks[waiter.timeline].awaited.get(&earlier.timeline);
        if awaited.is_some_and(|&awaited| earlier.index <= awaited) {
            return Ok(());
        }
        let (index, fence) = self.tracks[earlier.timeline].fence_after(earlier.index)?;
        let is_move = self.copy_queues.contains(&earlier.timeline);
        let track = &mut self.tracks[waiter.timeline];
        track.queue.wait_for(&fence)?;
        track.timing.waits_for_move |= is_move;
        track.awaited.insert(earlier.timeline, index);
        track.waits.push_back((waiter.index, Stamp { index, ..earlier }));
        Ok(())
    }

    #[inline]
    fn conflicting_pins(&self, timeline: TimelineId, claim: &Claim) -> SmallVec<[HeldClaim; 1]> {
        let holders = &self.blocks[claim.block.0 as usize].holders;
        if holders.is_empty() {
            return SmallVec::new();
        }
        let conflicts = |held: &&HeldClaim| {
            !held.is_lease && held.timeline != timeline && held.claim.conflicts_with(claim)
        };
        holders.iter().filter(conflicts).cloned().collect()
    }

    /// Records all work now on the holder's queue as a use of the pinned bytes.
    pub fn note_foreign_work(&mut self, pin: &HeldClaim) {
        let (stamp, Claim { block, bytes, writes }) = (self.advance(pin.timeline), &pin.claim);
        let is_done = |stamp| is_done(&self.tracks, stamp);
        self.blocks[block.0 as usize].hazards.add(bytes, *writes, stamp, &is_done);
    }

    pub fn is_leased(&self, claim: &Claim) -> bool {
        let holders = &self.blocks[claim.block.0 as usize].holders;
        holders.iter().any(|held| held.is_lease && held.claim.conflicts_with(claim))
    }
}
