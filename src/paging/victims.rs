//! Chooses the allocations to spill, in the order that the forecast gives.

use super::holding::Held;
use super::mover::Mover;
use super::operands::Operands;
use super::quota::{Candidate, Choice, Quota};
use crate::forecast::{Idle, Stage};
use crate::heap::State;
use crate::space::Table;

/// The conditions on victims.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    /// These must stay. The spilled ones are about to leave the host, so they do not count against its budget.
    pub operands: &'a Operands,
    /// How long a victim must be expected to stay unused.
    pub wait: u64,
    /// Whether the victims are to join those that have been chosen already. Otherwise those come first.
    pub are_further: bool,
}

impl<'a> Wanted<'a> {
    /// For space that a call needs now.
    pub fn now(operands: &'a Operands) -> Self {
        Self { operands, wait: 0, are_further: false }
    }
}

impl<'a> Mover<'a> {
    /// Holds the allocations that meet `quota`, and lists them as leaving.
    pub(super) fn hold_victims(&self, wanted: Wanted<'_>, quota: Quota) -> Vec<Held<'a>> {
        self.between_calls(|state| {
            let victims = state.choose_victims(&self.heap.table, wanted, quota);
            victims.into_iter().map(|victim| Held::new(self.heap, state, victim.mapping)).collect()
        })
    }
}

impl State {
    fn choose_victims(
        &mut self,
        table: &Table,
        wanted: Wanted<'_>,
        quota: Quota,
    ) -> Vec<Candidate> {
        let Wanted { operands, wait, are_further } = wanted;
        let Self { residency, records, ranges, pool, .. } = self;
        let Some(forecast) = &mut residency.forecast else { return Vec::new() };
        let candidate = |Idle { base, spared_bytes }| {
            let mapping = ranges.storage_of(table, base)?;
            let record = &records[mapping.record];
            let is_only_on_device =
                record.location().is_written() && !record.location().needs_copy();
            (!record.is_fixed() && !operands.bases.contains(&base)).then_some(Candidate {
                mapping,
                host_bytes: if is_only_on_device { record.len_bytes } else { 0 },
                spared_bytes,
                is_dedicated: pool.limits.is_dedicated(record.len_bytes),
            })
        };
        forecast.sort();
        let taken_bytes =
            residency.needed_host_bytes + if are_further { forecast.leaving_bytes } else { 0 };
        let budget_bytes = residency.host_budget_bytes.saturating_add(operands.host_bytes);
        let leaving = (!are_further).then(|| forecast.leaving(wait)).into_iter().flatten();
        let Choice { victims, spared } = quota.choose(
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
        victims
    }
}
