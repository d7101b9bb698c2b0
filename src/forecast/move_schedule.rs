//! Says which moves must start now, so that memory is there when the loop needs it.
//!
//! No clock is read, because the host may be far ahead of the device. The link is taken to be a little faster than
//! the loop needs on average, and a move is due when that link could only just carry all that is needed up to it.
//! On a faster link the moves are merely early.
//!
//! Being early costs traffic: a victim that is chosen sooner also comes back sooner. So only a limited number of bytes
//! may be under way, and a victim must stay unused for well beyond the need that it serves.

use super::order::{Forecast, Stage, Usage};

/// How much faster the link is taken to be than the loop needs on average.
const LINK_SURPLUS: f64 = 1.25;

/// The limit on bytes under way is one and a half allocations, plus this part of the bytes that do not fit.
const TRANSIT_PART: u64 = 6;

/// How many coming uses, and how many spilled allocations, are looked at.
const USES_AHEAD: usize = 1024;
const SPILLED_AHEAD: usize = 256;

/// The most uses between two looks, and for which a prefetch is pursued.
const LONGEST_PAUSE: u64 = 256;

/// How many rounds pass before a cycle's misses may be spread out again.
const ROUNDS_BETWEEN_SPREADS: u64 = 32;

/// A spilled allocation that should be fetched now.
pub(crate) struct Arrival {
    pub base: u64,
    /// How long its victims must stay unused.
    pub victims_wait: u64,
}

#[derive(Default)]
pub(crate) struct MoveSchedule {
    pub arrivals: Vec<Arrival>,
    /// How much more should be written out, and how long that must stay unused.
    pub departing_bytes: u64,
    pub victims_wait: u64,
    /// The largest of the next few needs.
    pub largest_bytes: u64,
}

/// A coming change in the resident bytes.
struct Need {
    wait: u64,
    grown_bytes: i64,
    /// The allocation, if its bytes must come from the host.
    fetched: Option<u64>,
}

/// The bytes that the link should have carried by now, in each direction.
#[derive(Default)]
struct Backlog {
    inbound_bytes: f64,
    outbound_bytes: f64,
    /// The wait until the first need for which there is no room.
    first_shortage: Option<u64>,
    /// The wait until another move is due.
    respite: f64,
}

fn largest_of_next(needs: &[Need]) -> u64 {
    let sizes = needs.iter().filter(|need| need.grown_bytes > 0).take(16);
    sizes.map(|need| need.grown_bytes as u64).max().unwrap_or(0)
}

/// The spilled bytes that the loop will fetch again; the rest use no bandwidth. A full list of `returns` may be cut
/// short, so all spilled bytes count then.
fn returning_bytes(returns: &[Need], absent_bytes: u64) -> u64 {
    if returns.len() == SPILLED_AHEAD {
        return absent_bytes;
    }
    absent_bytes.min(returns.iter().map(|need| need.grown_bytes as u64).sum())
}

impl Forecast {
    #[inline]
    pub fn is_look_due(&self) -> bool {
        self.next_look.is_some_and(|time| time <= self.now)
    }

    fn ticks_of(&self, uses: u64) -> u64 {
        uses * self.ticks_per_use as u64
    }

    /// Records whether moves were due and found no victims. Each such look in a row makes the next wait longer.
    pub fn note_look(&mut self, was_futile: bool) {
        self.futile_looks = if was_futile { self.futile_looks + 1 } else { 0 };
        let pause = self.ticks_of((self.futile_looks / 2).min(LONGEST_PAUSE));
        self.next_look = self.next_look.max(Some(self.now + pause));
    }

    /// `room_bytes` is the device's free memory. The constants here are tuned on the `paging` benchmark.
    pub fn move_schedule(&mut self, room_bytes: u64, absent_bytes: u64) -> MoveSchedule {
        let (mut needs, peak_bytes) = self.growth();
        let lacking_bytes = peak_bytes.saturating_sub(room_bytes);
        let room_bytes = room_bytes.saturating_add(self.leaving_bytes).min(i64::MAX as u64 / 2);
        if self.wanted().next().is_some() {
            return self.for_prefetches(room_bytes);
        }
        if absent_bytes + lacking_bytes == 0 || self.reach == 0 || !self.moves_overlap {
            // A spill ends the pause.
            self.next_look = Some(self.now + self.ticks_of(LONGEST_PAUSE));
            return MoveSchedule::default();
        }
        self.sort();
        let growths = needs.len();
        needs.extend(self.returns());
        let returning_bytes = returning_bytes(&needs[growths..], absent_bytes);
        let deficit_bytes = (returning_bytes + lacking_bytes).max(1);
        needs.sort_by_key(|need| need.wait);
        let backlog = self.backlog(&needs, room_bytes, deficit_bytes);
        self.next_look =
            Some(self.now + (backlog.respite as u64 / 2).min(self.ticks_of(LONGEST_PAUSE)));

        let largest_bytes = largest_of_next(&needs);
        let mut transit_bytes = deficit_bytes / TRANSIT_PART + 3 * largest_bytes / 2;
        let mut margin = self.reach / 2;
        let early_bytes = self.prefetched_bytes + self.leaving_bytes;
        if self.spreads(backlog.outbound_bytes + early_bytes as f64 > 1.25 * transit_bytes as f64) {
            (transit_bytes, margin) = (transit_bytes + deficit_bytes, margin / 4);
        }

        let (mut arrivals, mut fetched_bytes) = (Vec::new(), 0);
        for (need, base) in needs.iter().filter_map(|need| Some((need, need.fetched?))) {
            let is_due = (fetched_bytes as f64) < backlog.inbound_bytes;
            fetched_bytes += need.grown_bytes as u64;
            if !is_due || self.prefetched_bytes + fetched_bytes > transit_bytes {
                break;
            }
            arrivals.push(Arrival { base, victims_wait: need.wait + margin + 1 });
        }
        // Writing out for allocations that are yet to be made brings nothing back sooner.
        let most_bytes = (transit_bytes + peak_bytes).saturating_sub(early_bytes);
        MoveSchedule {
            arrivals,
            departing_bytes: most_bytes.min(backlog.outbound_bytes.ceil() as u64),
            victims_wait: backlog.first_shortage.unwrap_or(0) + margin + 1,
            largest_bytes,
        }
    }

    /// The allocations that recent prefetches asked for, the latest first. Older ones are left for their streams'
    /// syncs.
    fn wanted(&self) -> impl Iterator<Item = &Usage> {
        let wanted = self.list(Stage::Wanted).iter().rev().map(|&(_, id)| &self.usages[id]);
        wanted.take_while(|usage| self.now - usage.used_at <= self.ticks_of(LONGEST_PAUSE))
    }

    /// Moves that the program has asked for are due at once.
    fn for_prefetches(&self, room_bytes: u64) -> MoveSchedule {
        let mut wanted = Vec::from_iter(self.wanted());
        wanted.reverse();
        let wanted = wanted.iter();
        let sizes = wanted.clone().map(|usage| usage.len_bytes);
        MoveSchedule {
            arrivals: wanted.map(|usage| Arrival { base: usage.base, victims_wait: 0 }).collect(),
            departing_bytes: sizes.clone().sum::<u64>().saturating_sub(room_bytes),
            victims_wait: 0,
            largest_bytes: sizes.max().unwrap_or(0),
        }
    }

    /// The coming allocations and frees, and the most by which they raise the live bytes.
    fn growth(&self) -> (Vec<Need>, u64) {
        let (mut needs, mut level_bytes, mut peak_bytes) = (Vec::new(), 0, 0);
        let history = self.histories[usize::from(self.current)].iter();
        for (wait, next_bytes) in history.flat_map(|it| it.growth()).take(USES_AHEAD) {
            if next_bytes != level_bytes {
                let (wait, grown_bytes) = (wait.saturating_sub(1), next_bytes - level_bytes);
                needs.push(Need { wait, grown_bytes, fetched: None });
                (level_bytes, peak_bytes) = (next_bytes, peak_bytes.max(next_bytes));
            }
        }
        (needs, peak_bytes as u64)
    }

    /// The allocations of a stage that have a predicted use, the nearest first.
    fn predicted(&self, stage: Stage) -> impl DoubleEndedIterator<Item = &Usage> {
        let listed = self.list(stage).range((self.now + 1, 0)..(u64::MAX, 0));
        listed.map(|&(_, id)| &self.usages[id])
    }

    /// The spilled allocations that will be used next.
    fn returns(&self) -> impl Iterator<Item = Need> {
        self.predicted(Stage::Spilled).take(SPILLED_AHEAD).map(|usage| {
            let history = &self.histories[usize::from(usage.history)];
            let is_in_doubt = history.as_ref().is_some_and(|it| usage.used_at < it.doubted_at);
            Need {
                wait: usage.time - self.now,
                grown_bytes: usage.len_bytes as i64,
                fetched: (!usage.is_overwritten && !is_in_doubt).then_some(usage.base),
            }
        })
    }

    /// The bases of the spilled allocations whose bytes will be needed next, the nearest first.
    pub fn next_fetched(&mut self) -> Vec<u64> {
        self.sort();
        self.returns().filter_map(|need| need.fetched).collect()
    }

    fn backlog(&self, needs: &[Need], room_bytes: u64, deficit_bytes: u64) -> Backlog {
        // Each byte that does not fit goes out and comes back once in a victim's time away.
        let rate = LINK_SURPLUS * deficit_bytes as f64 / self.reach as f64;
        // Uses differ in length, so moves aim to be a little early.
        let lead = 5.0 * self.ticks_per_use + self.reach as f64 / 35.0;
        let (mut short_bytes, mut inbound_bytes) = (-(room_bytes as i64), 0.0);
        let mut backlog = Backlog { respite: f64::INFINITY, ..Backlog::default() };
        for need in needs {
            let fetched_bytes = need.fetched.map_or(0.0, |_| need.grown_bytes as f64);
            let carried_bytes = rate * (need.wait as f64 - lead).max(0.0);
            (short_bytes, inbound_bytes) =
                (short_bytes + need.grown_bytes, inbound_bytes + fetched_bytes);
            let mut late_bytes = f64::NEG_INFINITY;
            if need.fetched.is_some() {
                late_bytes = inbound_bytes - carried_bytes;
                backlog.inbound_bytes = backlog.inbound_bytes.max(late_bytes);
            }
            if short_bytes > 0 {
                // The room must be there before the fetch.
                let outbound_bytes =
                    short_bytes as f64 + (fetched_bytes / 2.0 - carried_bytes).min(0.0);
                backlog.outbound_bytes = backlog.outbound_bytes.max(outbound_bytes);
                backlog.first_shortage.get_or_insert(need.wait);
                late_bytes = late_bytes.max(outbound_bytes);
            }
            backlog.respite = backlog.respite.min(-late_bytes / rate);
        }
        backlog
    }

    /// Spilling the allocation that is needed last leaves all of a cycle's misses in one run, which the limit on bytes
    /// under way cannot hide. But there any victim is as good as another, so for one round they may be chosen as early
    /// as the link asks. That spreads them.
    fn spreads(&mut self, is_crowded: bool) -> bool {
        if is_crowded && self.now >= self.next_spread {
            let best = self.predicted(Stage::Resident).next_back();
            let round = best.map_or(0, |usage| usage.time - usage.used_at);
            let is_alike =
                |usage: &Usage| (usage.time - usage.used_at).abs_diff(round) <= round / 16;
            if self.predicted(Stage::Spilled).take(SPILLED_AHEAD).all(is_alike) {
                self.spread_until = self.now + round;
                self.next_spread = self.now + ROUNDS_BETWEEN_SPREADS * round;
            }
        }
        self.now < self.spread_until
    }
}
