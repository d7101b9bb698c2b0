//! Makes the operands of a call resident, and starts the moves that later calls will need.

use std::ops::Range;

use smallvec::SmallVec;

use super::host_room::Direction;
use super::mover::{Mover, Patience};
use super::operands::{Absent, OperandUse, Operands};
use super::pressure::Need;
use super::quota::Quota;
use super::victims::Wanted;
use crate::addr::VAddr;
use crate::alloc::{DEVICE_ARENA, Pager, arena_of};
use crate::error::{Error, ErrorKind, Result};
use crate::forecast::Arrival;
use crate::kernel::Access;
use crate::pool::Arena;
use crate::ranges::{Lack, Window};
use crate::schedule::{Session, TimelineId};
use crate::space::BufferId;

pub(crate) fn only_read(addr: u64) -> [OperandUse; 1] {
    [OperandUse { addr: VAddr::new(addr), access: Access::Read, overwritten_bytes: 0 }]
}

impl Pager {
    /// Starts a session for a call on `stream`, in which all that `named` lists is resident. Its bytes may still be
    /// on their way, unless the call `pins` it (M4).
    #[inline(always)]
    pub fn session_with<I: IntoIterator<Item = OperandUse>>(
        &self,
        stream: TimelineId,
        pins: bool,
        named: impl FnOnce() -> I,
    ) -> Result<Session<'_>> {
        let session = self.scheduler.session();
        if !session.checks_residency() {
            return Ok(session);
        }
        let named: SmallVec<[_; 8]> = named().into_iter().collect();
        self.make_resident(session, (Some(stream), pins), &named, &mut [], &|_, error| error)
    }

    /// Like [`Self::session_with`], for a call with `windows` in reserved ranges, which this locates. A failure takes
    /// back the storage that they got.
    #[inline]
    pub fn session_with_windows<I: IntoIterator<Item = OperandUse>>(
        &self,
        stream: TimelineId,
        pins: bool,
        named: impl FnOnce() -> I,
        windows: &mut [Window],
        blame: &dyn Fn(usize, Error) -> Error,
    ) -> Result<Session<'_>> {
        let session = self.scheduler.session();
        if !session.checks_residency() && self.heap.locate(windows, pins) {
            return Ok(session);
        }
        let named: SmallVec<[_; 8]> = named().into_iter().collect();
        self.make_resident(session, (Some(stream), pins), &named, windows, blame).inspect_err(
            |_| {
                let own = windows.iter().filter(|window| !window.is_part);
                self.release_unwritten(&Vec::from_iter(own.map(|window| window.run.clone())));
            },
        )
    }

    #[inline(never)]
    fn make_resident<'a>(
        &'a self,
        mut session: Session<'a>,
        (stream, pins): (Option<TimelineId>, bool),
        named: &[OperandUse],
        windows: &mut [Window],
        blame: &dyn Fn(usize, Error) -> Error,
    ) -> Result<Session<'a>> {
        let (mut unheard, mut is_look_due) = (stream, false);
        loop {
            if !windows.is_empty() && !self.heap.locate(windows, pins) {
                drop(session);
                session = self.supply(stream.map_or(DEVICE_ARENA, arena_of), windows, blame)?;
                continue;
            }
            if !session.checks_residency() {
                return Ok(session);
            }
            let mut operands = self.heap.look_at(named, unheard);
            if unheard.take().is_some() && !operands.absent.is_empty() {
                self.heap.count(|traffic| traffic.demand_misses += operands.absent.len() as u64);
            }
            is_look_due |= operands.is_look_due;
            // If an arrival failed after its blank part was written, that part would no longer read as zero.
            let must_complete = pins || windows.iter().any(|it| it.zero_from < it.run.end);
            if !operands.are_in_place() || must_complete && operands.is_any_arriving {
                drop(session);
                session = self
                    .with_mover(|mover| mover.restore_windows(named, windows, must_complete))?
                    .1;
            } else if std::mem::take(&mut is_look_due) {
                drop(session);
                operands.host_bytes = 0;
                self.look_ahead(&operands);
                session = self.scheduler.session();
            } else {
                return Ok(session);
            }
        }
    }

    /// Gives located windows what they lack, and starts a session.
    fn supply(
        &self,
        arena: Arena,
        windows: &mut [Window],
        blame: &dyn Fn(usize, Error) -> Error,
    ) -> Result<Session<'_>> {
        self.check_fit(windows, blame)?;
        for Window { position, range, run, lack, .. } in &*windows {
            let supplied = match lack {
                Some(Lack::Pages) => self.commit_pages(range, std::slice::from_ref(run)),
                Some(Lack::Segment) => self.commit_segment(range, run, arena),
                _ => Ok(()),
            };
            supplied.map_err(|error| blame(*position, error))?;
        }
        if windows.iter().any(|it| it.lack == Some(Lack::Turn)) {
            drop(self.growth());
        }
        match windows.iter().find(|it| it.lack == Some(Lack::Merge)).map(|it| it.position) {
            None => Ok(self.scheduler.session()),
            Some(position) => {
                let merged = self.with_mover(|mover| mover.merge_all(windows));
                merged.map(|it| it.1).map_err(|error| blame(position, error))
            }
        }
    }

    /// Starts a session in which no segment of `addresses` is being moved, or is arriving.
    pub fn await_rest(&self, addresses: &Range<u64>) -> Result<Session<'_>> {
        let rest = |mover: &mut Mover<'_>| {
            mover.await_transfers(self.heap.segments_in(addresses), Direction::ToHost)
        };
        Ok(self.with_mover(rest)?.1)
    }

    /// Brings back an allocation for no call, which is no use and so no miss.
    fn bring_back(&self, base: u64, must_complete: bool) -> Result<()> {
        self.make_resident(
            self.scheduler.session(),
            (None, must_complete),
            &only_read(base),
            &mut [],
            &|_, error| error,
        )
        .map(drop)
    }

    /// Makes resident what a failed compaction has left on the host.
    pub(crate) fn restore_stranded(&self) -> Result<()> {
        let Some(bases) = self.heap.stranded() else { return Ok(()) };
        for base in bases {
            self.bring_back(base, true)?;
        }
        // This opens the pool even if they have all been freed.
        self.with_mover(|_| Ok(())).map(drop)
    }

    /// Starts to bring an allocation back. What would mean waiting is left to later calls.
    pub fn prefetch(&self, stream: TimelineId, addr: VAddr) {
        if self.heap.limits().spills
            && let [absent] = self.heap.look_at(&only_read(addr.get()), Some(stream)).absent[..]
        {
            self.heap.set_wanted(absent.base, Some(stream));
            self.look_ahead(&Operands::default());
        }
    }

    /// Brings back what the stream's prefetches still wait for. They are hints, so a failure only ends them.
    pub fn finish_prefetches(&self, stream: TimelineId) {
        for base in if self.heap.limits().spills { self.heap.wanted_by(stream) } else { Vec::new() }
        {
            let _ = self.bring_back(base, false);
            self.heap.note_prefetched(base);
            self.heap.set_wanted(base, None);
        }
    }

    /// Starts the moves that are due, as far as that needs no waiting. Whatever fails is tried again when a call needs
    /// it, and is reported then.
    fn look_ahead(&self, operands: &Operands) {
        let Some(growth) = self.try_growth() else { return };
        let move_schedule = self.heap.move_schedule();
        if move_schedule.arrivals.is_empty() && move_schedule.departing_bytes == 0 {
            return;
        }
        let (mut mover, mut is_futile) = (Mover::new(growth, Patience::GivesUp), true);
        if move_schedule.departing_bytes > 0 {
            let wanted = Wanted { operands, wait: move_schedule.victims_wait, are_further: true };
            let mut quota = Quota::ahead(move_schedule.departing_bytes);
            if self.heap.limits().is_dedicated(move_schedule.largest_bytes) {
                quota = quota.of_whole_blocks(self.heap.counts().reserved_bytes);
            }
            let victims = mover.hold_victims(wanted, quota);
            let _ = mover.write_out(&victims, true);
            is_futile = victims.is_empty();
            mover.has_stopped = false;
        }
        for Arrival { base, victims_wait } in move_schedule.arrivals {
            let absent = Absent { base, is_overwritten: false };
            if mover.restore(absent, operands, victims_wait).is_err() {
                if !mover.has_stopped {
                    self.heap.set_wanted(base, None);
                }
                break;
            }
            self.heap.note_prefetched(base);
            is_futile = false;
        }
        self.heap.note_look(is_futile && !mover.has_stopped);
    }
}

impl Mover<'_> {
    /// Where a call's segments do not fit together, they lose what it does not name (P13).
    fn restore_windows(
        &mut self,
        named: &[OperandUse],
        windows: &mut [Window],
        pins: bool,
    ) -> Result<()> {
        loop {
            self.merge_all(windows)?;
            let Err(error) = self.restore_all(named, pins) else { return Ok(()) };
            if error.kind() != ErrorKind::OutOfMemory || !self.heap.limits().spills {
                return Err(error);
            }
            // Smaller segments leave less room on the host than their victims have taken.
            self.undo_exchange();
            if !self.cut_to_size(windows)? {
                return Err(error);
            }
        }
    }

    /// Brings back victims while the host is over its budget, as it is if the memory that they made way for has not come.
    pub fn undo_exchange(&mut self) {
        let patience = std::mem::replace(&mut self.patience, Patience::Stays);
        let may_exchange = std::mem::replace(&mut self.may_exchange, false);
        for addresses in std::mem::take(&mut self.spilled).iter().rev() {
            let mut bases = self.heap.segments_in(addresses);
            bases.push(addresses.start);
            for base in bases {
                if !self.heap.is_within_host_budget() {
                    // The call has failed already, and a victim that cannot come back now does so at its next use.
                    let _ = self.restore_all(&only_read(base), true);
                }
            }
        }
        (self.patience, self.may_exchange, self.exchanged_bytes) = (patience, may_exchange, 0);
    }

    pub fn restore_all(&mut self, named: &[OperandUse], pins: bool) -> Result<()> {
        loop {
            let mut operands = self.between_calls(|heap| heap.look_at(named, None));
            operands.host_bytes = self.exchange(operands.host_bytes);
            // What is to be overwritten comes last, since it keeps its place on the host as well.
            if let Some(&absent) = operands.absent.iter().min_by_key(|it| it.is_overwritten) {
                self.restore(absent, &operands, 0)?;
                continue;
            }
            if pins || self.heap.make_host_room(&[], 0) > 0 {
                self.await_transfers(operands.bases, Direction::ToDevice)?;
            }
            return self.make_host_room(&[], 0);
        }
    }

    /// Takes one step towards having an allocation in place.
    fn restore(&mut self, absent: Absent, operands: &Operands, victims_wait: u64) -> Result<()> {
        let Some(held) = self.between_calls(|heap| heap.hold_absent(absent.base)) else {
            return Ok(());
        };
        if held.mapping.buffer != BufferId::SPILLED {
            // The call that it got its chunk for has not overwritten it after all.
            return self.move_to_host(&[held], false);
        }
        let needed_bytes = operands.absent_bytes.max(held.mapping.len_bytes);
        let chunk = self.make_space(&Need {
            padded_bytes: held.padded_bytes,
            arena: DEVICE_ARENA,
            victims: Wanted { operands, wait: victims_wait, are_further: false },
            description: &format!("an operation needs {needed_bytes} bytes back from the host"),
        })?;
        if absent.is_overwritten && self.heap.is_within_host_budget() {
            self.between_calls(|heap| heap.commit_move(&held, chunk, true));
            return Ok(());
        }
        self.bring_in(&held, chunk, true)
    }
}
