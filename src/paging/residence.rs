//! Makes the operands of a call resident.

use smallvec::SmallVec;

use super::holding::Held;
use super::mover::{Mover, Step};
use super::operands::{Absent, OperandUse};
use super::pager::Pager;
use super::pressure::Need;
use super::relocation::Purpose;
use super::victims::Wanted;
use crate::alloc::DEVICE_ARENA;
use crate::error::{Error, Result};
use crate::heap::Direction;
use crate::plan::Sample;
use crate::pool::ChunkId;
use crate::schedule::{Session, TimelineId};
use crate::space::BufferId;

/// A call whose operands are being made resident.
pub(crate) struct Call<'a> {
    uses: &'a [OperandUse],
    /// The call's stream, until the forecast has recorded its uses.
    unrecorded: Option<TimelineId>,
    /// Whether the forecast may have moves to start, once the operands are in place.
    is_look_due: bool,
    /// Whether the plan's moves have had their turn, and how the planner knows the call if it wants its time.
    has_followed: bool,
    sample: Option<Sample>,
}

impl<'a> Call<'a> {
    pub fn new(stream: Option<TimelineId>, uses: &'a [OperandUse]) -> Self {
        Self {
            uses,
            unrecorded: stream,
            is_look_due: false,
            has_followed: stream.is_none(),
            sample: None,
        }
    }
}

/// The session after one step towards a call.
pub(crate) enum Readiness<'a> {
    /// Every operand is resident in it.
    Ready(Session<'a>),
    /// The lock was released, so the call must look at its operands again.
    Again(Session<'a>),
}

impl Pager {
    /// Starts a session for a call on `stream`, in which the memory of `uses` is resident. Its bytes may still be
    /// arriving, unless the call `pins` it (M4).
    #[inline(always)]
    pub fn session_with<I: IntoIterator<Item = OperandUse>>(
        &self,
        stream: TimelineId,
        pins: bool,
        uses: impl FnOnce() -> I,
    ) -> Result<Session<'_>> {
        let session = self.scheduler.session();
        if !session.checks_residency() {
            return Ok(session);
        }
        let uses: SmallVec<[_; 8]> = uses().into_iter().collect();
        self.make_resident(session, Call::new(Some(stream), &uses), pins)
    }

    #[inline(never)]
    pub(super) fn make_resident<'a>(
        &'a self,
        mut session: Session<'a>,
        mut call: Call<'_>,
        pins: bool,
    ) -> Result<Session<'a>> {
        let uses = call.uses;
        loop {
            match self.prepare(session, &mut call, pins, |mover| mover.restore_all(uses, pins))? {
                Readiness::Ready(session) => return Ok(session),
                Readiness::Again(again) => session = again,
            }
        }
    }

    /// Looks at a call's operands. If some are absent, or are arriving and `must_complete`, this runs `restore`.
    pub fn prepare<'a>(
        &'a self,
        mut session: Session<'a>,
        call: &mut Call<'_>,
        must_complete: bool,
        restore: impl FnMut(&mut Mover<'_>) -> Step<()>,
    ) -> Result<Readiness<'a>> {
        if !session.checks_residency() {
            return Ok(Readiness::Ready(session));
        }
        let mut state = self.heap.lock();
        if !std::mem::replace(&mut call.has_followed, true) && state.poll_planner() {
            drop((state, session));
            self.do_chores();
            return Ok(Readiness::Again(self.scheduler.session()));
        }
        let mut operands = state.look_at(&self.heap.table, call.uses, call.unrecorded);
        if call.unrecorded.take().is_some() {
            call.sample = operands.sample;
            state.residency.traffic.demand_misses += operands.absent.len() as u64;
        }
        drop(state);
        call.is_look_due |= operands.is_look_due;
        if !operands.are_in_place() || must_complete && operands.is_any_arriving {
            drop(session);
            Ok(Readiness::Again(self.with_mover(restore)?.1))
        } else if std::mem::take(&mut call.is_look_due) {
            drop(session);
            operands.host_bytes = 0;
            self.look_ahead(&operands);
            Ok(Readiness::Again(self.scheduler.session()))
        } else {
            session.take_sample(call.sample);
            Ok(Readiness::Ready(session))
        }
    }
}

impl Mover<'_> {
    pub fn restore_all(&mut self, uses: &[OperandUse], must_complete: bool) -> Step<()> {
        loop {
            let mut operands =
                self.between_calls(|state| state.look_at(&self.heap.table, uses, None));
            operands.host_bytes = self.exchange(operands.host_bytes);
            // An operand that is to be overwritten comes last, since it keeps its place on the host as well.
            if let Some(&absent) = operands.absent.iter().min_by_key(|it| it.is_overwritten) {
                self.restore(absent, Wanted::now(&operands))?;
                continue;
            }
            if must_complete || self.heap.lock().drop_copies_for(&[], 0) > 0 {
                self.await_transfers(operands.bases, Direction::ToDevice)?;
            }
            return self.make_host_room(&[], 0);
        }
    }

    /// Takes one step towards having an allocation in place.
    pub(super) fn restore(&mut self, absent: Absent, victims: Wanted<'_>) -> Step<()> {
        let Some(held) = self.hold_absent(absent.base) else { return Ok(()) };
        if held.mapping.buffer != BufferId::SPILLED {
            // The call that it got its chunk for has not overwritten it after all.
            return self.move_to_host(&[held], Purpose::Staging);
        }
        let chunk = match self.take_planned(&held)? {
            Some(chunk) => chunk,
            None => self.make_space_to_restore(&held, victims)?,
        };
        if absent.is_overwritten && self.heap.lock().residency.is_within_host_budget() {
            held.place(&self.scheduler.session(), &mut self.heap.lock(), chunk, |location| {
                location.in_chunk(chunk)
            });
            return Ok(());
        }
        self.bring_in(&held, chunk)
    }

    pub(super) fn make_space_to_restore(
        &mut self,
        held: &Held<'_>,
        victims: Wanted<'_>,
    ) -> Step<ChunkId> {
        let (len_bytes, most_bytes) = (held.mapping.len_bytes, self.heap.limits.max_buffer_bytes);
        // Only a part of a mapped file has never been in a buffer.
        if held.padded_bytes > most_bytes {
            let message = format!(
                "{len_bytes} bytes of a mapped file are needed at once, and the largest buffer of {} is {most_bytes} bytes",
                self.heap.device
            );
            return Err(Error::too_large(held.padded_bytes, most_bytes, message).into());
        }
        let needed_bytes = victims.operands.absent_bytes.max(held.mapping.len_bytes);
        let description = &format!("an operation needs {needed_bytes} bytes back from the host");
        self.make_space(&Need {
            padded_bytes: held.padded_bytes,
            arena: DEVICE_ARENA,
            victims,
            description,
        })
    }
}
