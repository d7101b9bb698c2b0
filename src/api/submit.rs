//! The one way to a queue. Transfers, fills, copies, launches, pins and jobs all start here, most with
//! [`Shared::submit`].

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::operand::Operand;
use super::shared::Shared;
use super::windows::{Windows, use_of};
use crate::addr::VAddr;
use crate::alloc::arena_of;
use crate::backend::{Fence, Place, Queue, RawHandle};
use crate::error::{Error, Result};
use crate::heap::Pins;
use crate::kernel::Access;
use crate::paging::{HostAccess, OperandUse};
use crate::ranges::{
    Manner, Overwritten, Window, access_in_place, places_of, session_with_windows,
};
use crate::schedule::{
    Hold, Operation, Receipt, Session, Stride, Timeline, TimelineKind, Use, Verdict,
};
use crate::space::{BufferId, Mapping, Origin};
use crate::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Command,
    Pin,
    Lease,
}

/// A call whose operands have been checked and are resident. The operands stay in place for as long as the submission
/// lives, and nothing may wait meanwhile. Dropping the submission queues nothing.
pub(super) struct Submission<'a> {
    shared: &'a Shared,
    timeline: &'a Timeline,
    session: Session<'a>,
    overwritten: Overwritten,
}

/// Operands that stay in place beyond their submission, until [`Shared::unpin`].
#[derive(Default)]
pub(super) struct Pin {
    pins: Pins,
    hold: Hold,
}

/// Operands that stay on the device until this is dropped. Unlike a [`Pin`] it orders nothing.
pub(super) struct Resident<'a> {
    shared: &'a Shared,
    pins: Pins,
}

impl Drop for Resident<'_> {
    fn drop(&mut self) {
        self.shared.heap.unpin_each(&self.pins);
    }
}

/// Operands that one call has to itself across several submissions, between which it may wait. Only calls
/// that conflict with them wait for it to end.
pub(super) struct Lease<'a> {
    shared: &'a Shared,
    timeline: &'a Timeline,
    uses: SmallVec<[Use; 2]>,
    pin: Pin,
}

#[inline]
fn uses_of(operands: &[Operand], overwritten: Overwritten) -> impl Iterator<Item = OperandUse> {
    operands.iter().enumerate().map(move |(position, operand)| {
        let Operand { addr, access, reach, is_download, .. } = *operand;
        let overwritten_bytes = if overwritten.has(position) { reach.stated_bytes() } else { 0 };
        OperandUse { addr, access, overwritten_bytes, is_download }
    })
}

impl Shared {
    /// Makes the operands resident, and decodes them. `blame` adds an operand's position to its error.
    #[inline]
    pub(super) fn submit<'a>(
        &'a self,
        timeline: &'a Timeline,
        operands: &[Operand],
        blame: impl Fn(usize, Error) -> Error,
    ) -> Result<Submission<'a>> {
        self.admit(timeline, operands, Purpose::Command, blame)
    }

    /// Runs `enqueue` on a new submission. If the driver has no memory for the command, this makes room and starts again.
    #[inline]
    pub(super) fn run<R>(
        &self,
        (timeline, operands): (&Timeline, &[Operand]),
        blame: impl Fn(usize, Error) -> Error,
        mut enqueue: impl FnMut(&mut Submission<'_>) -> Result<R>,
    ) -> Result<R> {
        let mut most_bytes = u64::MAX;
        loop {
            let queued = enqueue(&mut self.submit(timeline, operands, &blame)?);
            match queued {
                Err(error) => self.yield_to_driver(error, operands, &mut most_bytes)?,
                queued => return queued,
            }
        }
    }

    /// Returns the error of a command, unless it is a shortage that memory has now been given back for.
    #[cold]
    pub(super) fn yield_to_driver(
        &self,
        error: Error,
        operands: &[Operand],
        most_bytes: &mut u64,
    ) -> Result<()> {
        let uses = Vec::from_iter(uses_of(operands, Overwritten::NONE));
        if self.pager.yield_to_driver(&error, &uses, most_bytes) { Ok(()) } else { Err(error) }
    }

    /// Like [`Self::submit`], and orders the timeline after the work that conflicts with the operands. A thread
    /// takes one lease on a device, and those of two devices in the order of their ids.
    pub(super) fn lease<'a>(
        &'a self,
        timeline: &'a Timeline,
        operands: &[Operand],
        blame: impl Fn(usize, Error) -> Error,
    ) -> Result<Lease<'a>> {
        let submission = self.admit(timeline, operands, Purpose::Lease, blame)?;
        let uses = submission.uses().into();
        Ok(Lease { shared: self, timeline, uses, pin: submission.hold(true)? })
    }

    /// Brings the operands to the device together, and keeps them there.
    pub(super) fn keep_resident(
        &self,
        timeline: &Timeline,
        operands: &[Operand],
    ) -> Result<Resident<'_>> {
        let _submission = self.admit(timeline, operands, Purpose::Pin, |_, error| error)?;
        let mut resident = Resident { shared: self, pins: Pins::default() };
        let ranges = operands.iter().map(|it| (it.addr, it.reach.stated_bytes()));
        self.heap.pin_each(ranges, &mut resident.pins, |_, _| {}).map(|()| resident)
    }

    /// Keeps each allocation's resident memory in place until it is freed.
    #[inline]
    pub(super) fn anchor(&self, pinned: Vec<(Mapping, Resident<'_>)>) {
        for (allocation, mut resident) in pinned {
            self.heap.anchor(&allocation, &mut resident.pins);
        }
    }

    /// Lends an operand to foreign code. Returns its place in its block's own buffer.
    pub(super) fn pin(&self, timeline: &Timeline, operand: Operand) -> Result<(Place, Pin)> {
        let submission = self.admit(timeline, &[operand], Purpose::Pin, |_, error| error)?;
        let used = submission.uses()[0];
        let place = Place { buffer: submission.buffer(used.mapping.buffer), offset: used.offset() };
        Ok((place, submission.hold(false)?))
    }

    #[inline]
    fn admit<'a>(
        &'a self,
        timeline: &'a Timeline,
        operands: &[Operand],
        purpose: Purpose,
        blame: impl Fn(usize, Error) -> Error,
    ) -> Result<Submission<'a>> {
        let (pins, as_lease) = (purpose != Purpose::Command, purpose == Purpose::Lease);
        let overwritten = Overwritten::of(operands.iter().map(|it| it.is_overwritten && !pins));
        let manner = Manner { overwritten, pins };
        loop {
            let mut window_count = 0;
            let decoded = if self.heap.may_have_ranges() {
                self.decode_with_ranges(timeline, operands, manner, &mut window_count, &blame)
            } else {
                let session = self.session_for(timeline, operands, manner);
                session.and_then(|session| self.add_uses(session, timeline, operands, &[], &blame))
            };
            let session = match decoded {
                Ok(Some(session)) => session,
                Ok(None) => continue,
                Err(error) => {
                    let call = (purpose == Purpose::Pin).then_some("a pin");
                    self.relieve(operands, window_count, call, error)?;
                    continue;
                }
            };
            if session.is_admitted(as_lease) {
                return Ok(Submission { shared: self, timeline, session, overwritten });
            }
            session.await_admission();
        }
    }

    /// Apart from [`Self::admit`], so that a device with no ranges pays nothing for them.
    #[inline(never)]
    fn decode_with_ranges(
        &self,
        timeline: &Timeline,
        operands: &[Operand],
        manner: Manner,
        window_count: &mut usize,
        blame: &impl Fn(usize, Error) -> Error,
    ) -> Result<Option<Session<'_>>> {
        let mut windows = Windows::new();
        let session = self.session_locating(timeline, operands, manner, &mut windows, blame);
        *window_count = windows.len();
        self.add_uses(session?, timeline, operands, &windows, blame)
    }

    /// Decodes the operands. `None` if another thread has reserved or freed a range there since the call began.
    #[inline(always)]
    fn add_uses<'a>(
        &self,
        mut session: Session<'a>,
        timeline: &Timeline,
        operands: &[Operand],
        mut windows: &[Window],
        blame: &impl Fn(usize, Error) -> Error,
    ) -> Result<Option<Session<'a>>> {
        for (position, operand) in operands.iter().enumerate() {
            let used = if let [window, rest @ ..] = windows
                && window.position == position
            {
                windows = rest;
                let Some(storage) = window.storage else { return Ok(None) };
                if !operand.is_aligned_in(&storage) {
                    return Err(blame(position, self.misaligned(operand, &window.range)));
                }
                use_of(operand, storage, &window.addresses)
            } else {
                let mapping = match self.decode_lock_free(operand) {
                    Some(mapping) => mapping,
                    None => self.decode(operand).map_err(|error| blame(position, error))?,
                };
                if mapping.is_reserved() {
                    return Ok(None);
                }
                operand.use_in(mapping)
            };
            if self.hides_real_pointers {
                self.check_real_alignment(&session, operand, &used)
                    .map_err(|error| blame(position, error))?;
            }
            if self.scheduler.has_independent_streams() {
                self.pager.allocator.note_user(&used.mapping, arena_of(timeline.id()));
            }
            session.add_use(match timeline.kind() {
                TimelineKind::Collective => self.narrowed(used, operands),
                _ => used,
            });
        }
        Ok(Some(session))
    }

    /// Starts a session in which the operands are resident.
    #[inline(always)]
    fn session_for(
        &self,
        timeline: &Timeline,
        operands: &[Operand],
        manner: Manner,
    ) -> Result<Session<'_>> {
        self.heap.check_process()?;
        self.pager
            .session_with(timeline.id(), manner.pins, || uses_of(operands, manner.overwritten))
    }

    /// The same, and operands in reserved ranges are located in `windows`.
    #[inline]
    fn session_locating(
        &self,
        timeline: &Timeline,
        operands: &[Operand],
        manner: Manner,
        windows: &mut Windows,
        blame: &impl Fn(usize, Error) -> Error,
    ) -> Result<Session<'_>> {
        if self.heap.may_have_ranges() {
            self.heap.check_process()?;
            self.find_windows(operands, windows, blame)?;
        }
        if windows.is_empty() {
            return self.session_for(timeline, operands, manner);
        }
        self.heap.flush_outputs();
        let uses = || uses_of(operands, manner.overwritten);
        session_with_windows(&self.pager, timeline, manner, uses, windows, blame)
    }

    /// Like [`Self::pin`], for many operands in few blocks. `merge` gets each operand's
    /// block and offset, and returns each block once, with whether it is written. Only those are ordered.
    #[inline]
    pub(super) fn pin_blocks<B: IntoIterator<Item = (BufferId, bool)>>(
        &self,
        timeline: &Timeline,
        operands: &[Operand],
        blame: impl Fn(usize, Error) -> Error,
        mut merge: impl FnMut(&[(BufferId, u64)], &dyn Fn(BufferId) -> RawHandle) -> Result<B>,
    ) -> Result<Pin> {
        loop {
            let (manner, mut windows) =
                (Manner { overwritten: Overwritten::NONE, pins: true }, Windows::new());
            let mut session =
                match self.session_locating(timeline, operands, manner, &mut windows, &blame) {
                    Ok(session) => session,
                    Err(error) => {
                        self.relieve(operands, windows.len(), Some("a job"), error)?;
                        continue;
                    }
                };
            let mut pins = Pins::default();
            // This is filled through a slice, which is cheaper than pushing to a small vector.
            let mut places: SmallVec<[_; 16]> = smallvec![(BufferId(0), 0); operands.len()];
            let (ranges, mut count) =
                (operands.iter().map(|it| (it.addr, it.reach.stated_bytes())), 0);
            let place_at = &mut places[..];
            let pinned = self.heap.pin_each(ranges, &mut pins, |addr, mapping| {
                place_at[count] = (mapping.buffer, mapping.offset_of(addr.get()));
                count += 1;
            });
            let held = pinned.map_err(|error| blame(count, error)).and_then(|()| {
                let blocks = merge(&places, &|block| session.buffer(block))?;
                session.claim_blocks(blocks.into_iter());
                let reaches = operands
                    .iter()
                    .map(|it| (it.addr.get()..it.addr.get() + it.reach.stated_bytes(), it.access));
                let is_admitted =
                    session.is_admitted(false) && !session.meets_address_lease(reaches.clone());
                if is_admitted && let Some(trace) = &self.heap.trace {
                    trace.call(("call", "job"), timeline.id(), reaches, "");
                }
                is_admitted.then(|| session.hold(timeline, false)).transpose()
            });
            if let Ok(Some(hold)) = held {
                return Ok(Pin { pins, hold });
            }
            self.heap.unpin_each(&pins);
            // Another thread may have made a range of an operand since the windows were found.
            if self.count_in_ranges(operands) > windows.len() {
                continue;
            }
            held?;
            session.await_admission();
        }
    }

    /// Whether the bytes at `addr` are spilled now.
    #[inline]
    pub(super) fn is_spilled(&self, addr: VAddr) -> bool {
        let heap = &*self.heap;
        let is_spilled = || {
            let state = heap.lock();
            state.ranges.storage_at(&heap.table, addr.get()).is_some_and(|it| {
                it.buffer == BufferId::SPILLED
                    && (heap.limits.spills || state.is_only_mapped(it.record))
            })
        };
        (heap.limits.spills || heap.may_have_ranges()) && !heap.is_inherited() && is_spilled()
    }

    /// Reads, writes or fills some bytes that are not on the device, and returns the submission that stands for that.
    /// `None` if they are on the device.
    pub(super) fn access_on_host<'a>(
        &'a self,
        timeline: &'a Timeline,
        addr: VAddr,
        bytes: HostAccess<'_>,
    ) -> Result<Option<Submission<'a>>> {
        let (len_bytes, access) = (bytes.len_bytes(), bytes.access());
        let allocation = self.heap.decode(addr, len_bytes)?;
        let run = addr.get()..addr.get() + len_bytes;
        let operation = match bytes {
            HostAccess::Read(_) => Operation::Read,
            HostAccess::Write(_) => Operation::Write,
            HostAccess::Fill(..) => Operation::Fill,
        };
        let Some(mut session) = access_in_place(&self.pager, &allocation, run.start, bytes)? else {
            return Ok(None);
        };
        if let Operation::Fill = operation {
            // A loop must look the same whether the memory was spilled or not.
            let used =
                OperandUse { addr, access, overwritten_bytes: len_bytes, is_download: false };
            self.heap.lock().look_at(&self.heap.table, &[used], Some(timeline.id()));
        }
        session.submit_over((timeline, operation), &allocation, (&[run], access), |_, _| Ok(()))?;
        Ok(Some(Submission { shared: self, timeline, session, overwritten: Overwritten::NONE }))
    }

    /// Waits, with no lock held, for the work that an operand conflicts with now.
    pub(super) fn await_conflicts(&self, timeline: &Timeline, operands: &[Operand]) -> Result<()> {
        let obstacles = self.submit(timeline, operands, |_, error| error)?.session.obstacles()?;
        obstacles.iter().try_for_each(|marker| self.scheduler.await_marker(marker))
    }

    pub(super) fn unpin(&self, timeline: &Timeline, pin: &Pin) {
        if self.heap.check_process().is_ok() {
            // Foreign work is entered as a use before the storage can be reused, and a mover that has waited
            // for a lease finds the storage free to move.
            let mut session = self.scheduler.session();
            session.release(timeline, &pin.hold);
            if session.checks_residency()
                && let Some(writes) = pin.hold.foreign_writes()
            {
                self.heap.lock().note_unpinned(&pin.pins, writes);
            }
            self.heap.unpin_each(&pin.pins);
        }
    }
}

impl Submission<'_> {
    /// The decoded operands, in order.
    #[inline]
    pub fn uses(&self) -> &[Use] {
        self.session.uses()
    }

    /// The driver's handle for a whole block.
    fn buffer(&self, block: BufferId) -> RawHandle {
        self.session.buffer(block)
    }

    /// Orders the timeline after the work that conflicts with the operands, and runs `enqueue` with a place
    /// for each. The commands that it queues count as one submission.
    #[inline]
    pub fn enqueue<R>(
        &mut self,
        operation: Operation<'_>,
        enqueue: impl FnOnce(&dyn Queue, &[Place]) -> Result<R>,
    ) -> Result<R> {
        let result = self.session.submit(self.timeline, operation, enqueue)?;
        for (position, used) in self.uses().iter().enumerate().take(self.overwritten.end()) {
            if self.overwritten.has(position)
                && (self.session.checks_residency() || used.mapping.origin == Origin::SEGMENT)
            {
                let heap = &self.shared.heap;
                heap.lock().note_overwritten(&heap.table, used.addresses());
            }
        }
        Ok(result)
    }

    /// A fence that ends with the queued commands.
    pub fn fence(&mut self) -> Result<Arc<dyn Fence>> {
        self.session.fence(self.timeline)
    }

    /// Asks for the outcome of the queued commands.
    pub fn receipt(&mut self) -> Receipt {
        self.session.receipt(self.timeline)
    }

    /// Makes the queued commands fail if the submission of `issuer` that supplies their data fails.
    pub fn import(&mut self, receipt: Receipt, issuer: &Shared) {
        self.session.import(self.timeline, receipt, &issuer.scheduler);
    }

    /// Makes a failure of the queued commands mention the device that they wait for.
    pub fn note_peer(&mut self, peer: &Shared) {
        self.session.note_peer(self.timeline, peer.heap.device());
    }

    /// Says that the queued commands touch only some rows of their first operands, so that a failure leaves the bytes
    /// between undamaged.
    #[inline]
    pub fn limit_to_rows(&mut self, strides: &[Stride]) {
        if !strides.is_empty() {
            self.session.limit_to_rows(self.timeline, strides);
        }
    }

    /// Makes the `rest` of an allocation count as written by failed work, because a call that had begun could not go on.
    pub fn fail_over(
        &mut self,
        allocation: &Mapping,
        rest: &[Range<u64>],
        call: &str,
        cause: &Error,
    ) {
        // An earlier write that ended later would otherwise seem to repair the damage.
        for (block, bytes) in
            rest.iter().flat_map(|run| places_of(&self.shared.heap, allocation, run))
        {
            self.session.add_written(block, bytes);
        }
        let _ = self.session.submit_over(
            (self.timeline, Operation::Ordering),
            allocation,
            (rest, Access::Write),
            |_, _| Ok(()),
        );
        self.session.break_off(self.timeline, call, cause);
    }

    /// Queues nothing, and counts as reading some `runs` of an allocation. So it fails if they are damaged.
    pub fn read_over(&mut self, allocation: &Mapping, runs: &[Range<u64>]) -> Result<()> {
        self.session.submit_over(
            (self.timeline, Operation::Ordering),
            allocation,
            (runs, Access::Read),
            |_, _| Ok(()),
        )
    }

    /// Queues nothing, counts as changing some `runs` of an allocation, and fails if the verdict says so.
    pub fn await_verdict(
        &mut self,
        allocation: Option<&Mapping>,
        runs: &[Range<u64>],
        verdict: &Verdict,
    ) -> Result<()> {
        let (timeline, operation) = (self.timeline, Operation::Ordering);
        match allocation {
            Some(it) => self.session.submit_over(
                (timeline, operation),
                it,
                (runs, Access::ReadWrite),
                |_, _| Ok(()),
            ),
            None => self.session.submit(timeline, operation, |_, _| Ok(())),
        }?;
        self.session.add_verdict(timeline, verdict.clone());
        Ok(())
    }

    /// Waits for the queued commands, and reports only their own failure.
    pub fn complete_alone(mut self) -> Result<()> {
        let (shared, fence, receipt) = (self.shared, self.fence()?, self.receipt());
        drop(self);
        shared.scheduler.complete_alone(&receipt, &*fence)
    }

    /// Keeps `value` until the queued commands have ended.
    pub fn keep(&mut self, value: impl Send + 'static) {
        self.session.keep(self.timeline, Box::new(value));
    }

    fn hold(mut self, is_lease: bool) -> Result<Pin> {
        let (heap, mut pins) = (&self.shared.heap, Pins::default());
        let ranges =
            self.uses().iter().map(|used| (VAddr::new(used.addr), used.reach.stated_bytes()));
        match heap
            .pin_each(ranges, &mut pins, |_, _| {})
            .and_then(|()| self.session.hold(self.timeline, is_lease))
        {
            Ok(hold) => Ok(Pin { pins, hold }),
            Err(error) => {
                heap.unpin_each(&pins);
                Err(error)
            }
        }
    }
}

impl<'a> Lease<'a> {
    /// The decoded operands, in order.
    pub fn uses(&self) -> &[Use] {
        &self.uses
    }

    /// Starts a submission on some of the leased memory.
    pub fn submit(&self, uses: &[Use]) -> Submission<'a> {
        let mut session = self.shared.scheduler.session();
        uses.iter().for_each(|&used| session.add_use(used));
        Submission {
            shared: self.shared,
            timeline: self.timeline,
            session,
            overwritten: Overwritten::NONE,
        }
    }

    /// Runs `transfer`, which queues reads and writes of some of the leased memory, and returns their
    /// submission. Where the driver may wait in those calls and allows it, they run outside the lock.
    pub fn transfer(
        &self,
        operation: Operation<'_>,
        uses: &[Use],
        transfer: impl FnOnce(&dyn Queue, &[Place]) -> Result<()>,
    ) -> Result<Submission<'a>> {
        let mut submission = self.submit(uses);
        if !self.shared.transfers_outside_lock() {
            return submission.enqueue(operation, transfer).map(|()| submission);
        }
        let place = |used: &Use| Place {
            buffer: submission.buffer(used.mapping.buffer),
            offset: used.offset(),
        };
        let places: SmallVec<[Place; 2]> = uses.iter().map(place).collect();
        let timed = submission.session.start_timing(self.timeline, operation);
        drop(submission);
        let queued = transfer(self.timeline.queue(), &places);
        let mut submission = self.submit(uses);
        submission.session.resume_timing(timed);
        match submission.enqueue(operation, |_, _| queued) {
            Ok(()) => Ok(submission),
            Err(error) => {
                // The transfer may be under way, and the caller is about to let go of its host memory.
                drop(submission);
                let _ = self.shared.scheduler.drain(self.timeline);
                Err(error)
            }
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.shared.unpin(self.timeline, &self.pin);
    }
}
