//! Puts the forecast's questions and answers in terms of allocations: which should go, and which should come back.

use super::holding::Held;
use super::operands::Operands;
use crate::forecast::{Forecast, Idle, MoveSchedule, Stage, UsageId};
use crate::heap::{Contents, Heap, NO_CHUNK, State};
use crate::space::Mapping;

/// An allocation that could be spilled.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub mapping: Mapping,
    /// What that would take of the host's budget.
    pub host_bytes: u64,
    /// What has been spilled in its stead since its last use.
    pub spared_bytes: u64,
    /// Whether its size gives it a block of its own.
    pub is_dedicated: bool,
}

pub(crate) struct Choice {
    pub victims: Vec<Candidate>,
    /// Better candidates that were passed over for their size.
    pub spared: Vec<Candidate>,
}

/// What victims are wanted for.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    /// What must stay. Those that are spilled are about to leave the host, so they do not count against its budget.
    pub operands: &'a Operands,
    /// How long a victim must be expected to stay unused.
    pub wait: u64,
    /// Whether they are to join those that have been chosen already. Otherwise those come first.
    pub are_further: bool,
}

impl Heap {
    /// Holds the victims that `choose` picks, and lists them as leaving. It gets the allocations that can be spilled,
    /// best first, and the bytes that the host's budget has left.
    pub fn hold_victims(
        &self,
        Wanted { operands, wait, are_further }: Wanted<'_>,
        choose: impl FnOnce(&mut dyn Iterator<Item = Candidate>, u64) -> Choice,
    ) -> Vec<Held<'_>> {
        let state = &mut *self.lock();
        let State { residency, records, ranges, .. } = state;
        let Some(forecast) = &mut residency.forecast else { return Vec::new() };
        let candidate = |Idle { base, spared_bytes }| {
            let mapping =
                ranges.storage_of(&self.table, base).filter(|_| !operands.bases.contains(&base))?;
            let record = &records[mapping.record];
            let host_bytes =
                if record.contents == Contents::Written { record.len_bytes } else { 0 };
            (!record.is_fixed()).then_some(Candidate {
                mapping,
                host_bytes,
                spared_bytes,
                is_dedicated: self.limits.is_dedicated(record.len_bytes),
            })
        };
        forecast.sort();
        let taken_bytes =
            residency.needed_host_bytes + if are_further { forecast.leaving_bytes } else { 0 };
        let budget_bytes = residency.host_budget_bytes.saturating_add(operands.host_bytes);
        let leaving = (!are_further).then(|| forecast.leaving(wait)).into_iter().flatten();
        let Choice { victims, spared } = choose(
            &mut leaving.chain(forecast.candidates(wait)).filter_map(candidate),
            budget_bytes.saturating_sub(taken_bytes),
        );
        let usage_of = |candidate: &Candidate| records[candidate.mapping.record].usage;
        let mut chosen_bytes = 0;
        for victim in &victims {
            if !forecast.is_leaving(usage_of(victim)) {
                forecast.set_stage(usage_of(victim), Stage::Leaving);
                chosen_bytes += victim.mapping.len_bytes;
            }
        }
        spared.iter().for_each(|it| forecast.note_spared(usage_of(it), chosen_bytes));
        victims.into_iter().map(|victim| state.hold(self, victim.mapping)).collect()
    }

    /// Notes how much of the free space is in gaps that are left alone.
    pub fn note_gaps(&self, gap_bytes: u64) {
        self.lock().residency.gap_bytes = gap_bytes;
    }

    /// The moves that should start now.
    pub fn move_schedule(&self) -> MoveSchedule {
        let State { residency, live_bytes, .. } = &mut *self.lock();
        let room_bytes = (self.limits.budget_bytes - (*live_bytes - residency.absent_bytes))
            .saturating_sub(residency.gap_bytes);
        let forecast = residency.forecast.as_mut();
        forecast.map(|it| it.move_schedule(room_bytes, residency.absent_bytes)).unwrap_or_default()
    }

    pub fn note_look(&self, was_futile: bool) {
        self.lock()
            .residency
            .forecast
            .iter_mut()
            .for_each(|forecast| forecast.note_look(was_futile));
    }

    /// Runs `change` for a live allocation, on a device that spills. It also hears whether that is spilled.
    fn with_usage(&self, base: u64, change: impl FnOnce(&mut Forecast, UsageId, bool)) {
        let State { residency, records, ranges, .. } = &mut *self.lock();
        if let Some((forecast, mapping)) =
            residency.forecast.as_mut().zip(ranges.storage_of(&self.table, base))
        {
            let record = &records[mapping.record];
            change(forecast, record.usage, record.chunk == NO_CHUNK);
        }
    }

    /// Notes that a prefetch on `stream` has named an allocation, or with `None` that it is given up.
    pub fn set_wanted(&self, base: u64, stream: Option<usize>) {
        self.with_usage(base, |forecast, usage, is_spilled| match stream {
            _ if !is_spilled => {}
            Some(stream) => forecast.want(usage, stream),
            None => forecast.set_stage(usage, Stage::Spilled),
        });
    }

    /// What the prefetches of `stream` still wait for.
    pub fn wanted_by(&self, stream: usize) -> Vec<u64> {
        self.lock().residency.forecast.iter().flat_map(|it| it.wanted_by(stream)).collect()
    }

    pub fn note_prefetched(&self, base: u64) {
        self.with_usage(base, |forecast, usage, is_spilled| {
            forecast.set_prefetched(usage, !is_spilled)
        });
    }
}
