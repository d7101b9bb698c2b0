//! Chooses the allocations to spill, in the order that the forecast gives.

use super::holding::Held;
use super::mover::{Mover, WaitPolicy};
use super::operands::Operands;
use super::quota::{Candidate, Choice, Quota};
use crate::forecast::{Idle, Stage};
use crate::heap::State;
use crate::schedule::Session;
use crate::space::{Mapping, Table};

/// How many candidates are asked whether they are busy.
const MOST_COMPARED: usize = 32;

/// An idle candidate replaces a busy one if its next use is sooner by at most this part.
const SOONER_PART: u64 = 8;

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
        let mut session = self.scheduler.session();
        let may_wait = self.policy != WaitPolicy::GiveUp;
        let busy =
            if may_wait { self.replaceable(&mut session, wanted, quota) } else { Vec::new() };
        let state = &mut *self.heap.lock();
        let victims = state.choose_victims(&self.heap.table, wanted, quota, &busy);
        victims.into_iter().map(|victim| Held::new(self.heap, state, victim.mapping)).collect()
    }

    /// The bases of the first candidates that queued work still uses, if idle ones that are nearly as good can meet the quota.
    fn replaceable(&self, session: &mut Session<'_>, wanted: Wanted<'_>, quota: Quota) -> Vec<u64> {
        let candidates = self.heap.lock().first_candidates(&self.heap.table, wanted);
        let (mut busy, mut idle_bytes) = (Vec::new(), 0);
        for Mapping { base, buffer, offset, len_bytes, .. } in candidates {
            if session.is_in_use(buffer, &(offset..offset + len_bytes.max(1))) {
                busy.push(base);
            } else {
                idle_bytes += len_bytes;
            }
            if idle_bytes >= quota.wanted_bytes {
                return busy;
            }
        }
        Vec::new()
    }
}

impl State {
    /// The best candidates, in order. A predicted one that is needed much sooner than the best would only bring the wait back.
    fn first_candidates(&mut self, table: &Table, wanted: Wanted<'_>) -> Vec<Mapping> {
        let Self { residency, records, ranges, .. } = self;
        let Some(forecast) = &mut residency.forecast else { return Vec::new() };
        if residency.host_budget_bytes < self.live_bytes {
            // Then the host may have room for the busy ones alone.
            return Vec::new();
        }
        forecast.sort();
        let mut longest_wait = 0;
        let all = forecast.leaving(wanted.wait).chain(forecast.candidates(wanted.wait));
        let good = all.take(MOST_COMPARED).filter(|it| {
            longest_wait = longest_wait.max(it.wait.unwrap_or(0));
            it.wait.is_none_or(|wait| wait >= longest_wait - longest_wait / SOONER_PART)
        });
        let mappings = good.filter_map(|it| ranges.storage_of(table, it.base));
        mappings
            .filter(|it| {
                !records[it.record].is_fixed() && !wanted.operands.bases.contains(&it.base)
            })
            .collect()
    }

    fn choose_victims(
        &mut self,
        table: &Table,
        wanted: Wanted<'_>,
        quota: Quota,
        avoided: &[u64],
    ) -> Vec<Candidate> {
        let Wanted { operands, wait, are_further } = wanted;
        let Self { residency, records, ranges, pool, .. } = self;
        let Some(forecast) = &mut residency.forecast else { return Vec::new() };
        let is_in_file = |id| residency.copies.get(&id).is_some_and(|it| it.path().is_some());
        let candidate = |Idle { base, spared_bytes, .. }| {
            let mapping = ranges.storage_of(table, base)?;
            let record = &records[mapping.record];
            let is_only_on_device = record.location().is_written()
                && !record.location().needs_copy()
                && !is_in_file(mapping.record);
            (!record.is_fixed() && !operands.bases.contains(&base) && !avoided.contains(&base))
                .then_some(Candidate {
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
