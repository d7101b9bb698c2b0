//! The operations under the schedule lock.

use std::ops::Range;

use smallvec::SmallVec;

use super::blocks::HeldClaim;
use super::damage::{Entry, Failure, Stride, Verdict};
use super::in_turn::broke_off;
use super::operation::Operation;
use super::progress::FEW;
use super::scheduler::{Scheduler, Timeline};
use super::state::{State, is_done};
use super::timing::{Step, Timed};
use super::track::{Completion, Deferred, Issuer, Marker, Receipt};
use super::uses::{Claim, Index, Stamp, TimelineId, Use, is_any_leased, is_taken};
use crate::backend::{Adopted, Buffer, Fence, Place, Queue, RawHandle, Sharing};
use crate::error::{DeviceName, Error, Result};
use crate::headroom::Headroom;
use crate::heap::{Heap, Transfer, len_of};
use crate::kernel::Access;
use crate::plan::Sample;
use crate::pool::Taken;
use crate::space::{BufferId, Mapping};
use crate::sync::{Arc, MutexGuard, Weak};
use crate::trace::Cause;

/// The schedule lock, held. No allocation changes its place meanwhile, and no other thread queues anything.
pub(crate) struct Session<'a> {
    /// `None` only while the lock is being released.
    state: Option<MutexGuard<'a, State>>,
    scheduler: &'a Scheduler,
}

/// Claims that last until [`Session::release`]: those of a pin, or of a lease.
#[derive(Default)]
pub(crate) struct Hold {
    claims: SmallVec<[HeldClaim; 2]>,
    /// The timing of a pin's foreign work, and the pinned addresses.
    traced: Option<(Box<Timed>, Vec<Range<u64>>)>,
}

impl Hold {
    /// Whether foreign work may write, or `None` for a lease.
    pub fn foreign_writes(&self) -> Option<bool> {
        self.claims.iter().filter(|it| !it.is_lease).map(|it| it.claim.writes).max()
    }
}

impl Scheduler {
    #[inline]
    pub fn session(&self) -> Session<'_> {
        Session::new(self, self.state.lock())
    }

    pub fn try_session(&self) -> Option<Session<'_>> {
        self.state.try_lock().map(|state| Session::new(self, state))
    }
}

impl<'a> Session<'a> {
    #[inline]
    fn new(scheduler: &'a Scheduler, mut state: MutexGuard<'a, State>) -> Self {
        state.draft.uses.clear();
        state.draft.claims.clear();
        state.draft.sample = None;
        Self { state: Some(state), scheduler }
    }

    #[inline]
    fn state(&self) -> &State {
        self.state.as_ref().expect("the lock is held")
    }

    #[inline]
    fn state_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("the lock is held")
    }

    pub fn heap(&self) -> &'a Heap {
        &self.scheduler.heap
    }

    /// A block's buffer, for a call to the driver outside the lock.
    pub fn share_buffer(&self, block: BufferId) -> Arc<dyn Buffer> {
        self.state().blocks[block.0 as usize].buffer.clone()
    }

    /// Adds to the submission that is being put together.
    #[inline(always)]
    pub fn add_use(&mut self, used: Use) {
        let (scheduler, state) = (self.scheduler, self.state_mut());
        let block = state.block(used.mapping.buffer);
        block.limit_sub_buffers();
        let claim = block.claim(&used, scheduler.capabilities.sharing, scheduler.heap.limits());
        state.draft.claims.push(claim);
        state.draft.uses.push(used);
    }

    /// Starts another submission.
    pub fn clear(&mut self) {
        self.state_mut().draft.uses.clear();
        self.state_mut().draft.claims.clear();
    }

    /// Makes the submission claim these whole blocks, and nothing else.
    pub fn claim_blocks(&mut self, blocks: impl Iterator<Item = (BufferId, bool)>) {
        let state = self.state_mut();
        state.draft.claims.clear();
        for (block, writes) in blocks {
            let bytes = 0..state.block(block).len_bytes();
            state.draft.claims.push(Claim { block, bytes, writes });
        }
    }

    #[inline]
    pub fn uses(&self) -> &[Use] {
        &self.state().draft.uses
    }

    /// The driver's handle for a whole block.
    pub fn buffer(&self, block: BufferId) -> RawHandle {
        self.state().blocks[block.0 as usize].handle
    }

    /// Runs `enqueue` once `timeline` waits for all that conflicts with the uses. `enqueue` gets a place for each use.
    #[inline]
    pub fn submit<R>(
        &mut self,
        timeline: &Timeline,
        operation: Operation<'_>,
        enqueue: impl FnOnce(&dyn Queue, &[Place]) -> Result<R>,
    ) -> Result<R> {
        let (scheduler, State { blocks, draft, .. }) = (self.scheduler, self.state_mut());
        draft.places.clear();
        for (used, claim) in draft.uses.iter().zip(&draft.claims) {
            let block = &mut blocks[claim.block.0 as usize];
            draft.places.push(match scheduler.capabilities.sharing {
                Sharing::SubBuffers => {
                    block.place_in(&claim.bytes, used.offset(), &*scheduler.backend)?
                }
                _ => Place { buffer: block.handle, offset: used.offset() },
            });
        }
        let result = self.order(timeline, operation, |places| enqueue(timeline.queue(), places));
        if !scheduler.capabilities.numbered_submissions && !self.uses().is_empty() {
            self.mark_for_other_streams(timeline);
        }
        result
    }

    /// Like [`Self::submit`], for an `access` to some `runs` of an allocation's addresses, which need have no storage.
    pub fn submit_over<R>(
        &mut self,
        (timeline, operation): (&Timeline, Operation<'_>),
        allocation: &Mapping,
        (runs, access): (&[Range<u64>], Access),
        enqueue: impl FnOnce(&dyn Queue, &[Place]) -> Result<R>,
    ) -> Result<R> {
        self.state_mut().draft.unbacked = runs.to_vec();
        let result = self.submit(timeline, operation, enqueue);
        let (stamp, state) = (self.latest(timeline), self.state_mut());
        let runs = std::mem::take(&mut state.draft.unbacked);
        let result = result?;
        for run in runs {
            let entry = Entry::new(stamp.index, run.clone(), allocation.generation, access);
            state.tracks[stamp.timeline].journal.push_back(entry);
            state.journal_entries += 1;
            if access.writes() {
                state.unbacked.insert(run, stamp);
            }
        }
        Ok(result)
    }

    /// Says that the timeline's latest submission touches only some rows of its uses, and replaces those that it writes.
    pub fn limit_to_rows(&mut self, timeline: &Timeline, strides: &[Stride]) {
        let journal = &mut self.state_mut().tracks[timeline.id()].journal;
        for (entry, &stride) in journal.iter_mut().rev().zip(strides.iter().rev()) {
            entry.stride = Some(stride);
            if entry.access.writes() {
                entry.access = Access::Write;
            }
        }
    }

    /// Makes the timeline's later work wait for all that `others` have been given.
    pub fn follow(&mut self, timeline: &Timeline, others: &[&Timeline]) -> Result<()> {
        self.state_mut().follow(timeline.id(), others.iter().map(|other| other.id()))
    }

    /// Queues zeros for the session's one use, which is new storage of a range.
    pub fn zero_new_storage(&mut self, timeline: &Timeline) -> Result<()> {
        let len_bytes = self.uses()[0].reach.stated_bytes();
        // SAFETY: the use is resident, and is not empty.
        self.submit(timeline, Operation::Zero, |queue, at| unsafe {
            queue.fill(at[0], &[0], len_bytes)
        })?;
        let journal = &mut self.state_mut().tracks[timeline.id()].journal;
        journal.back_mut().into_iter().for_each(|entry| entry.is_zeroing = true);
        self.clear();
        Ok(())
    }

    #[inline]
    fn order<R>(
        &mut self,
        timeline: &Timeline,
        operation: Operation<'_>,
        enqueue: impl FnOnce(&[Place]) -> Result<R>,
    ) -> Result<R> {
        let (scheduler, state) = (self.scheduler, self.state_mut());
        let claims = std::mem::take(&mut state.draft.claims);
        let result = state.begin(timeline.id(), &claims).and_then(|stamp| {
            let is_timed = scheduler.heap.trace.is_some() || state.draft.sample.is_some();
            if is_timed && state.draft.timed.is_none() {
                state.draft.timed =
                    state.start_timing(scheduler.for_timing(), stamp.timeline, operation);
            }
            let result = enqueue(&state.draft.places);
            if is_timed {
                state.trace_submission(&scheduler.heap, stamp.timeline, operation, result.is_ok());
            }
            // The claims count even on failure, since a call of several commands may have queued its first.
            state.end(stamp, &claims);
            let journal = &mut state.tracks[stamp.timeline].journal;
            for used in state.draft.uses.iter().filter(|used| used.is_data && result.is_ok()) {
                let (addresses, generation) = (used.addresses(), used.mapping.generation);
                if !addresses.is_empty() {
                    let access = used.data_access();
                    journal.push_back(Entry::new(stamp.index, addresses, generation, access));
                    state.journal_entries += 1;
                }
            }
            result
        });
        if result.is_err() {
            state.draft.timed = None;
        }
        state.draft.claims = claims;
        state.poll_if_due(timeline.id());
        result
    }

    /// Gives the latest submission a fence of its own, so that another stream need wait for nothing later. A
    /// device with one stream pays nothing. If the driver fails, a later fence serves.
    fn mark_for_other_streams(&mut self, timeline: &Timeline) {
        let state = self.state_mut();
        if state.open_streams > 1 {
            let _ = state.tracks[timeline.id()].mark();
        }
    }

    fn latest(&self, timeline: &Timeline) -> Stamp {
        Stamp { timeline: timeline.id(), index: self.state().tracks[timeline.id()].submitted }
    }

    /// Has the session's command timed for the planner.
    #[inline]
    pub fn take_sample(&mut self, sample: Option<Sample>) {
        self.state_mut().draft.sample = sample;
    }

    /// Starts to time commands that will be queued outside the lock, for [`Self::resume_timing`].
    pub fn start_timing(
        &mut self,
        timeline: &Timeline,
        operation: Operation<'_>,
    ) -> Option<Box<Timed>> {
        let for_timing = self.scheduler.for_timing();
        self.heap().trace.as_ref()?;
        self.state_mut().start_timing(for_timing, timeline.id(), operation)
    }

    /// Makes the next submission stand for those commands.
    pub fn resume_timing(&mut self, timed: Option<Box<Timed>>) {
        self.state_mut().draft.timed = timed;
    }

    /// Begins a user's span after the timeline's work so far, or with a `name` ends it.
    pub fn mark_span(&mut self, timeline: &Timeline, id: u64, name: Option<Box<str>>) {
        let step = name.map_or(Step::Begin(id), |name| Step::End(id, name));
        self.state_mut().add_step(timeline.id(), step);
    }

    /// A fence that ends with the timeline's latest submission.
    pub fn fence(&mut self, timeline: &Timeline) -> Result<Arc<dyn Fence>> {
        let stamp = self.latest(timeline);
        self.state_mut().marker(stamp).map(|marker| marker.fence)
    }

    /// Asks for the outcome of the timeline's latest submission.
    pub fn receipt(&mut self, timeline: &Timeline) -> Receipt {
        let receipt = Receipt { stamp: self.latest(timeline), outcome: Arc::default() };
        self.state_mut().tracks[timeline.id()].receipts.push_back(receipt.clone());
        receipt
    }

    /// Makes the timeline's latest submission fail if one of another device does, for which it waits.
    pub fn import(&mut self, timeline: &Timeline, receipt: Receipt, issuer: &Arc<Scheduler>) {
        let import =
            (receipt, Arc::downgrade(issuer) as Weak<dyn Issuer>, issuer.heap.device().clone());
        let index = self.latest(timeline).index;
        self.state_mut().tracks[timeline.id()].imports.push_back((index, import));
    }

    /// Makes the timeline's latest submission fail if the verdict says so.
    pub fn add_verdict(&mut self, timeline: &Timeline, verdict: Verdict) {
        let track = &mut self.state_mut().tracks[timeline.id()];
        track.verdicts.push_back((track.submitted, verdict));
    }

    /// Notes that the timeline's latest submission waits for another device.
    pub fn note_peer(&mut self, timeline: &Timeline, peer: &DeviceName) {
        let track = &mut self.state_mut().tracks[timeline.id()];
        track.peers.push_back((track.submitted, peer.clone()));
    }

    /// Makes the timeline's latest submission count as failed, because a `call` that had begun could not go on.
    pub fn break_off(&mut self, timeline: &Timeline, call: &str, cause: &Error) {
        let error = broke_off(call, cause);
        self.state_mut().has_broken_off = true;
        let track = &mut self.state_mut().tracks[timeline.id()];
        track.fail(track.submitted..track.submitted + 1, Failure::new(error, track.serial));
    }

    /// Keeps `value` until the timeline's latest submission has ended.
    pub fn keep(&mut self, timeline: &Timeline, value: Box<dyn Send>) {
        let stamp = self.latest(timeline);
        self.state_mut().defer(stamp, Deferred::Drop(value));
    }

    /// Follows the timeline's latest submission, which is `transfer` and ends with `fence`.
    pub fn add_transfer(
        &mut self,
        timeline: &Timeline,
        transfer: Transfer,
        fence: Arc<dyn Fence>,
    ) -> Receipt {
        let receipt = self.receipt(timeline);
        self.state_mut().add_transfer(transfer, Completion { receipt: receipt.clone(), fence });
        receipt
    }

    /// The moves that have not completed.
    pub fn transfers(&self) -> impl Iterator<Item = &(Transfer, Completion)> {
        self.state().transfers()
    }

    /// Orders the timeline as for a command, and keeps the claims. Under a pin, foreign code may queue work on
    /// the timeline at any moment. Under a lease, no other call that conflicts is admitted.
    pub fn hold(&mut self, timeline: &Timeline, is_lease: bool) -> Result<Hold> {
        self.state_mut().draft.uses.iter_mut().for_each(|used| used.is_data &= !is_lease);
        self.order(timeline, if is_lease { Operation::Ordering } else { Operation::Pin }, |_| {
            Ok(())
        })?;
        let State { draft, blocks, leases, .. } = self.state_mut();
        let held = draft.claims.iter().map(|claim| HeldClaim {
            timeline: timeline.id(),
            claim: claim.clone(),
            is_lease,
        });
        let claims = held.collect();
        let traced =
            draft.timed.take().map(|it| (it, draft.uses.iter().map(Use::addresses).collect()));
        let hold = Hold { claims, traced };
        hold.claims
            .iter()
            .for_each(|held| blocks[held.claim.block.0 as usize].holders.push(held.clone()));
        *leases += if is_lease { hold.claims.len() } else { 0 };
        Ok(hold)
    }

    pub fn release(&mut self, timeline: &Timeline, hold: &Hold) {
        let (scheduler, state) = (self.scheduler, self.state_mut());
        for held in &hold.claims {
            let holders = &mut state.block(held.claim.block).holders;
            holders.swap_remove(holders.iter().position(|it| it == held).expect("it is held"));
            if held.is_lease {
                state.leases -= 1;
                scheduler.admitted.notify_all();
            } else {
                state.note_foreign_work(held);
            }
        }
        if let Some((timed, pinned)) = &hold.traced {
            if let Some(trace) = &scheduler.heap.trace {
                let pinned = pinned.iter().map(|it| (it.clone(), Access::Read));
                trace.call(("call", "unpin"), timeline.id(), pinned, "");
            }
            state.stop_timing(timeline.id(), Timed::clone(timed));
        }
        if hold.claims.iter().any(|held| !held.is_lease) {
            self.mark_for_other_streams(timeline);
        }
    }

    /// Whether the submission may go ahead, as a command or with `as_lease` as a lease.
    #[inline]
    pub fn is_admitted(&self, as_lease: bool) -> bool {
        let state = self.state();
        let is_leased =
            state.leases > 0 && state.draft.claims.iter().any(|claim| state.is_leased(claim));
        let is_leased = is_leased
            || !state.leased_addresses.is_empty()
                && is_any_leased(&state.leased_addresses, &state.draft.uses);
        !(is_leased || as_lease && state.is_moving)
    }

    /// Whether a call that has no uses, and no lease of its own, must wait for a lease on the addresses that it `reaches`.
    #[inline]
    pub fn meets_address_lease(
        &self,
        mut reaches: impl Iterator<Item = (Range<u64>, Access)>,
    ) -> bool {
        let leased = &self.state().leased_addresses;
        !leased.is_empty() && reaches.any(|(run, access)| is_taken(leased, &run, access.writes()))
    }

    /// The pinned parts of the bytes that the submission claims, as offsets in their blocks.
    pub fn pinned_bytes(&self) -> Vec<Range<u64>> {
        let State { draft, blocks, .. } = self.state();
        let held = draft.claims.iter().flat_map(|claim| {
            blocks[claim.block.0 as usize]
                .holders
                .iter()
                .filter(|it| it.claim.conflicts_with(claim))
        });
        held.map(|held| held.claim.bytes.clone()).collect()
    }

    /// Releases the lock until a lease or a move has ended. The caller must then start again.
    pub fn await_admission(mut self) {
        let _wait = self.heap().wait(Cause::OtherCall);
        drop(self.scheduler.admitted.wait(self.state.take().expect("the lock is held")));
    }

    /// Admits no further lease, and waits for the present ones. A lease pins its memory for a moment, which a
    /// mover would take for a shortage.
    pub fn begin_moves(&mut self) {
        (self.state_mut().is_moving, self.state_mut().checks_residency) = (true, true);
        while self.state().leases > 0 {
            self.state = self.state.take().map(|state| self.scheduler.admitted.wait(state));
        }
    }

    /// Like [`Self::begin_moves`], unless that would wait.
    pub fn try_begin_moves(&mut self) -> bool {
        (self.state().leases == 0).then(|| self.begin_moves()).is_some()
    }

    pub fn end_moves(&mut self, checks_residency: bool) {
        (self.state_mut().is_moving, self.state_mut().checks_residency) = (false, checks_residency);
        self.scheduler.admitted.notify_all();
    }

    #[inline]
    pub fn checks_residency(&self) -> bool {
        self.state().checks_residency
    }

    /// Adds bytes of a block to the claims that [`Self::obstacles`] looks at.
    pub fn add_written(&mut self, block: BufferId, bytes: Range<u64>) {
        self.state_mut().draft.claims.push(Claim { block, bytes, writes: true });
    }

    /// The markers to wait for, outside the lock, so that the submission would wait for nothing.
    pub fn obstacles(&mut self) -> Result<Vec<Marker>> {
        let state = self.state_mut();
        let claims = std::mem::take(&mut state.draft.claims);
        state.find_conflicts(&claims, None);
        state.draft.claims = claims;
        let mut conflicts = state.draft.conflicts.clone();
        conflicts.reverse();
        conflicts.dedup_by_key(|stamp| stamp.timeline);
        let mut markers = Vec::new();
        for stamp in conflicts {
            if !state.has_ended(stamp) {
                markers.push(state.marker(stamp)?);
            }
        }
        Ok(markers)
    }

    /// The same for a move, which also waits for work that any stream has queued under a pin.
    pub fn obstacles_of_move(&mut self) -> Result<Vec<Marker>> {
        let claims = self.state().draft.claims.clone();
        self.state_mut().note_pins(&claims, TimelineId::MAX);
        self.obstacles()
    }

    /// Makes sure that the host has memory to track another block, and returns the id that it will get.
    pub fn reserve_block(&mut self, headroom: &Headroom) -> Result<BufferId> {
        let blocks = &mut self.state_mut().blocks;
        headroom.reserve_slab(blocks, 1).map(|()| BufferId(blocks.vacant_key() as u32))
    }

    pub fn add_block(&mut self, buffer: Box<dyn Buffer>, len_bytes: u64) -> BufferId {
        self.state_mut().add_block(buffer, len_bytes)
    }

    /// `None` if a block that is still in use covers some of this memory.
    pub fn add_adopted_block(&mut self, memory: Adopted) -> Option<BufferId> {
        (!self.state().overlaps(&memory)).then(|| self.state_mut().add_adopted_block(memory))
    }

    /// Takes blocks that the pool has given up. Hands over the buffers of all retired blocks whose work has ended.
    /// Without `thorough`, polls only a few timelines.
    pub fn retire(
        &mut self,
        blocks: Vec<BufferId>,
        thorough: bool,
    ) -> Vec<(BufferId, Arc<dyn Buffer>)> {
        let state = self.state_mut();
        blocks.into_iter().for_each(|block| state.retire(block));
        state.poll(if thorough { usize::MAX } else { FEW });
        std::mem::take(&mut state.idle_blocks)
            .into_iter()
            .map(|id| (id, state.remove_block(id).into_buffer()))
            .collect()
    }

    pub fn has_retired_blocks(&self) -> bool {
        !(self.state().retirements.is_empty() && self.state().idle_blocks.is_empty())
    }

    /// The marker to wait for, outside the lock, to get nearer to releasing a block that was used by `cutoff`.
    pub fn retirement_obstacle(&mut self, cutoff: Index) -> Result<Option<Marker>> {
        let oldest = self.state().retirements.first().copied().filter(|oldest| oldest.0 <= cutoff);
        oldest
            .map(|(index, timeline, _)| self.state_mut().marker(Stamp { timeline, index }))
            .transpose()
    }

    /// Unfinished work of another timeline than `user` on some of `bytes`, with the end of the bytes that it uses.
    fn work_on(
        &mut self,
        block: BufferId,
        bytes: &Range<u64>,
        user: Option<TimelineId>,
    ) -> Option<(Stamp, u64)> {
        let (state, mut users) = (self.state_mut(), SmallVec::<[(Stamp, u64); 4]>::new());
        state.blocks[block.0 as usize].hazards.conflicts(bytes, true, |stamp, end| {
            users.extend(
                (Some(stamp.timeline) != user && !is_done(&state.tracks, stamp))
                    .then_some((stamp, end)),
            );
        });
        users.into_iter().find(|&(stamp, _)| !state.has_ended(stamp))
    }

    /// Whether another timeline than `user` still works on some of `bytes`.
    pub fn is_busy(
        &mut self,
        block: BufferId,
        bytes: &Range<u64>,
        user: Option<TimelineId>,
    ) -> bool {
        self.work_on(block, bytes, user).is_some()
    }

    /// Like [`Self::is_busy`], for work that is not known to have ended. It asks no driver.
    #[inline]
    pub fn may_be_busy(
        &self,
        block: BufferId,
        bytes: &Range<u64>,
        user: Option<TimelineId>,
    ) -> bool {
        let (state, mut is_busy) = (self.state(), false);
        let hazards = &state.blocks[block.0 as usize].hazards;
        if !user.is_some_and(|own| hazards.are_all_of(own)) {
            hazards.conflicts(bytes, true, |stamp, _| {
                is_busy |= Some(stamp.timeline) != user && !is_done(&state.tracks, stamp)
            });
        }
        is_busy
    }

    /// Whether a stream still works on some of `bytes`. A move does not count.
    pub fn is_in_use(&mut self, block: BufferId, bytes: &Range<u64>) -> bool {
        let (state, mut users) = (self.state_mut(), SmallVec::<[Stamp; 4]>::new());
        state.blocks[block.0 as usize].hazards.conflicts(bytes, true, |stamp, _| {
            users.extend((!state.copy_queues.contains(&stamp.timeline)).then_some(stamp));
        });
        users.into_iter().any(|stamp| !state.has_ended(stamp))
    }

    /// Puts a chunk in quarantine if it [is busy](Self::is_busy), with the free space after it that the same work uses.
    pub fn quarantine_if_busy(&mut self, taken: &Taken, user: Option<TimelineId>) -> bool {
        let Some((stamp, end)) = self.work_on(taken.block, &taken.bytes, user) else {
            return false;
        };
        let pool = &mut self.heap().lock().pool;
        pool.widen(taken.chunk, end);
        self.state_mut().quarantine.add(taken.chunk, len_of(&pool.bytes_of(taken.chunk)), stamp);
        true
    }

    pub fn quarantined_bytes(&self) -> u64 {
        self.state().quarantine.bytes()
    }

    /// Looks at up to `most` chunks in quarantine, and gives the pool those whose work has ended.
    pub fn release_idle_chunks(&mut self, most: usize) {
        let (heap, state) = (&self.scheduler.heap, self.state_mut());
        let mut quarantine = std::mem::take(&mut state.quarantine);
        quarantine.offer(most, |chunk, until| {
            state.has_ended(until).then(|| heap.lock().pool.release(chunk)).is_some()
        });
        state.quarantine = quarantine;
    }

    /// Gives the pool all chunks in quarantine.
    pub fn end_quarantine(&mut self) {
        let heap = &self.scheduler.heap;
        self.state_mut().quarantine.offer(usize::MAX, |chunk, _| {
            heap.lock().pool.release(chunk);
            true
        });
    }
}

impl Drop for Session<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(mut state) = self.state.take()
            && (state.chores.settle || state.chores.flush || state.chores.finish.is_some())
        {
            let chores = std::mem::take(&mut state.chores);
            drop(state);
            self.scheduler.do_chores(chores);
        }
    }
}
