//! Starts the moves that later calls will need: those that the forecast expects, and those that a hint asks for.

use super::mover::{Interrupt, Mover, WaitPolicy};
use super::operands::{Absent, Operands, only_read};
use super::pager::Pager;
use super::quota::Quota;
use super::relocation::Purpose;
use super::residence::Call;
use super::victims::Wanted;
use crate::addr::VAddr;
use crate::forecast::{Arrival, Forecast, MoveSchedule, Stage};
use crate::heap::{Record, Residency, State};
use crate::schedule::TimelineId;
use crate::space::Table;
use crate::trace::Cause;

impl Pager {
    /// Starts to bring an allocation back. Any step that would mean waiting is left to later calls.
    pub fn prefetch(&self, stream: TimelineId, addr: VAddr) {
        if !self.heap.limits.spills {
            return;
        }
        self.follow_plan();
        let operands =
            self.heap.lock().look_at(&self.heap.table, &only_read(addr.get()), Some(stream));
        if let [absent] = operands.absent[..] {
            self.set_wanted(absent.base, Some(stream));
            self.look_ahead(&Operands::default());
        }
    }

    /// Brings back the allocations that the stream's prefetches still wait for. They are hints, so a failure only ends them.
    pub fn finish_prefetches(&self, stream: TimelineId) {
        if !self.heap.limits.spills {
            return;
        }
        let wanted = Vec::from_iter(
            self.heap.lock().residency.forecast.iter().flat_map(|it| it.wanted_by(stream)),
        );
        for base in wanted {
            // No call uses it, so this is no miss.
            let _ = self.make_resident(
                self.scheduler.session(),
                Call::new(None, &only_read(base)),
                false,
            );
            self.note_prefetched(base);
            self.set_wanted(base, None);
        }
    }

    /// Starts the moves that are due, as far as that needs no waiting. A move that fails is tried again when a call needs
    /// it, and is reported then.
    pub(super) fn look_ahead(&self, operands: &Operands) {
        let Some(growth) = self.allocator.try_growth() else { return };
        let due = self.heap.lock().moves_due();
        if due.arrivals.is_empty() && due.departing_bytes == 0 {
            return;
        }
        let _wait = self.heap.wait(Cause::PagingAhead);
        let mut mover = Mover::new(growth, WaitPolicy::GiveUp);
        let mut is_futile = true;
        if due.departing_bytes > 0 {
            let mut quota = Quota::ahead(due.departing_bytes);
            if self.heap.limits.is_dedicated(due.largest_bytes) {
                quota = quota.of_whole_blocks(self.heap.counts().reserved_bytes);
            }
            let victims = mover.hold_victims(
                Wanted { operands, wait: due.victims_wait, are_further: true },
                quota,
            );
            let _ = mover.write_out(&victims, Purpose::Paging);
            is_futile = victims.is_empty();
        }
        for Arrival { base, victims_wait } in due.arrivals {
            let victims = Wanted { wait: victims_wait, ..Wanted::now(operands) };
            match mover.restore(Absent { base, is_overwritten: false }, victims) {
                Ok(()) => self.note_prefetched(base),
                Err(Interrupt::Wait(_)) => {
                    is_futile = false;
                    break;
                }
                Err(_) => {
                    self.set_wanted(base, None);
                    break;
                }
            }
            is_futile = false;
        }
        self.heap
            .lock()
            .residency
            .forecast
            .iter_mut()
            .for_each(|forecast| forecast.note_look(is_futile));
    }

    /// Notes that a prefetch on `stream` wants a spilled allocation, or with `None` that it is given up.
    fn set_wanted(&self, base: u64, stream: Option<usize>) {
        self.with_usage(base, |forecast, record| match stream {
            _ if !record.location().is_spilled() => {}
            Some(stream) => forecast.want(record.usage, stream),
            None => forecast.set_stage(record.usage, Stage::Spilled),
        });
    }

    fn note_prefetched(&self, base: u64) {
        self.heap.lock().note_prefetched(&self.heap.table, base);
    }

    /// Runs `change` if the allocation at `base` is still live.
    fn with_usage(&self, base: u64, change: impl FnOnce(&mut Forecast, &Record)) {
        let State { residency, records, ranges, .. } = &mut *self.heap.lock();
        if let Some((forecast, mapping)) =
            residency.forecast.as_mut().zip(ranges.storage_of(&self.heap.table, base))
        {
            change(forecast, &records[mapping.record]);
        }
    }
}

impl State {
    pub(super) fn note_prefetched(&mut self, table: &Table, base: u64) {
        let found = self.residency.forecast.as_mut().zip(self.ranges.storage_of(table, base));
        if let Some((forecast, mapping)) = found {
            let record = &self.records[mapping.record];
            forecast.set_prefetched(record.usage, !record.location().is_spilled());
        }
    }

    fn moves_due(&mut self) -> MoveSchedule {
        let room_bytes = self.pool.limits.budget_bytes() - self.resident_bytes();
        let Residency { forecast, gap_bytes, absent_bytes, .. } = &mut self.residency;
        let room_bytes = room_bytes.saturating_sub(*gap_bytes);
        forecast.as_mut().map(|it| it.move_schedule(room_bytes, *absent_bytes)).unwrap_or_default()
    }
}
