//! The device's recent calls, and the period with which they repeat exactly.
//!
//! Two events a period apart are alike if they have the same effect and size, and name the same tensor or two that were
//! allocated a period apart. So addresses do not matter, and the layers of a net, which have weights of their own, are not taken
//! for rounds.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::round::{Effect, Round, Use};

/// How many events are kept. A round can have four fifths of them.
const CAPACITY: usize = 1 << 17;

/// A period counts once this many events have repeated, and this part of a round.
const LEAST_REPEATS: usize = 8;
const REPEATED_PART: usize = 4;

/// A search compares at most this many events for each that is kept.
const COMPARISONS: usize = 8;

/// Marks a tensor whose allocation the log did not see.
const UNBORN: u64 = 1 << 63;

/// A call's effect on an allocation or a segment.
#[derive(Clone, Copy)]
pub(crate) struct Touch {
    pub base: u64,
    /// What it takes of a block.
    pub len_bytes: u64,
    pub effect: Effect,
}

/// The number of the event that allocated a tensor, or else of the one that first named it with [`UNBORN`].
pub(super) type Identity = u64;

#[derive(Clone, Copy)]
pub(super) struct Event {
    pub tensor: Identity,
    pub touch: Touch,
    pub starts_call: bool,
    /// Of a call's first event: the call's time, and which call of the round it is.
    pub nanos: Option<f32>,
    pub call: Option<u32>,
}

#[derive(Default)]
pub(super) struct Log {
    events: VecDeque<Event>,
    /// The number of the first event that is kept.
    first: u64,
    live: FxHashMap<u64, Identity>,
}

/// The latest round of a loop.
pub(super) struct Found {
    pub round: Round,
    /// The latest identity and base of each of its tensors.
    pub tensors: Vec<(Identity, u64)>,
    /// The number of the first event that is known to belong to the loop.
    pub since: u64,
}

impl Log {
    /// The number of the next event.
    pub fn end(&self) -> u64 {
        self.first + self.events.len() as u64
    }

    pub fn len(&self) -> usize {
        self.events.len()
    }

    pub fn get_mut(&mut self, number: u64) -> Option<&mut Event> {
        self.events.get_mut(usize::try_from(number.checked_sub(self.first)?).ok()?)
    }

    pub fn since(&self, number: u64) -> impl Iterator<Item = &Event> + Clone {
        self.events.range(number.saturating_sub(self.first) as usize..)
    }

    pub fn is_live(&self, tensor: Identity, base: u64) -> bool {
        self.live.get(&base) == Some(&tensor)
    }

    pub fn saw_allocation(&self, base: u64) -> bool {
        self.live.get(&base).is_some_and(|&tensor| tensor < UNBORN)
    }

    /// Makes the storage at `base` count as another tensor from here on.
    pub fn forget(&mut self, base: u64) {
        self.live.remove(&base);
    }

    /// Records a call. `None` if the host has no room for it.
    pub fn push(&mut self, touches: &[Touch]) -> Option<()> {
        let excess = (self.events.len() + touches.len()).saturating_sub(CAPACITY);
        self.first += self.events.drain(..excess.min(self.events.len())).len() as u64;
        self.events.try_reserve(touches.len()).and(self.live.try_reserve(touches.len())).ok()?;
        for (index, &touch) in touches.iter().enumerate() {
            let number = self.end();
            let tensor = match touch.effect {
                Effect::Allocate => *self.live.entry(touch.base).insert_entry(number).get(),
                Effect::Free => self.live.remove(&touch.base).unwrap_or(number | UNBORN),
                _ => *self.live.entry(touch.base).or_insert(number | UNBORN),
            };
            let starts_call = index == 0;
            self.events.push_back(Event { tensor, touch, starts_call, nanos: None, call: None });
        }
        Some(())
    }

    fn is_repeat(&self, index: usize, period: usize) -> bool {
        let (event, earlier) = (&self.events[index], &self.events[index - period]);
        let shape = |it: &Event| (it.touch.effect, it.touch.len_bytes, it.starts_call);
        let is_successor = match event.tensor.checked_sub(period as u64) {
            _ if event.tensor >= UNBORN => false,
            Some(predecessor) => earlier.tensor == predecessor,
            // Its predecessor is older than the log, and must have been freed since.
            None => earlier.tensor >= UNBORN && !self.is_live(earlier.tensor, earlier.touch.base),
        };
        (event.tensor == earlier.tensor || is_successor) && shape(event) == shape(earlier)
    }

    /// The loop that explains the most of the latest events, unless its tensors have at most `least_bytes`. Each step of `caution`
    /// doubles how much of it must have repeated.
    pub fn find_loop(&self, least_bytes: u64, caution: u32) -> Option<Found> {
        let (len, mut comparisons) = (self.events.len(), COMPARISONS * self.events.len());
        let needed = |period: usize| (period / REPEATED_PART).max(LEAST_REPEATS) << caution;
        let mut best = (0, 0);
        for period in (1..len).take_while(|&period| period + needed(period) <= len) {
            if best.0 > 0 && period <= best.1 && period % best.0 == 0 {
                continue;
            }
            let indexes = (period..len).rev().take(comparisons);
            let repeats = indexes.take_while(|&index| self.is_repeat(index, period)).count();
            comparisons -= repeats;
            if repeats >= needed(period) && period + repeats > best.0 + best.1 {
                best = (period, repeats);
            }
        }
        let (period, run) = (best.0, best.0 + best.1);
        // A tensor may outlive the allocation of its successor, and then two passes make a round.
        let periods =
            [period, 2 * period].into_iter().filter(|&it| it > 0 && it + needed(it) <= run);
        let found =
            periods.into_iter().find_map(|period| self.round(period, self.end() - run as u64));
        found.filter(|found| found.round.sizes.iter().sum::<u64>() > least_bytes)
    }

    /// The last `period` events as a round. `None` unless each tensor that it allocates is freed before the next round does so.
    fn round(&self, period: usize, since: u64) -> Option<Found> {
        let (start, period) = (self.end() - period as u64, period as u64);
        let events = || (start..).zip(self.since(start));
        let mut indexes = FxHashMap::default();
        let mut found = Found { round: Round::default(), tensors: Vec::new(), since };
        for (number, Event { tensor, touch, .. }) in events() {
            if touch.effect == Effect::Allocate {
                indexes.insert(number, found.add(*tensor, touch));
            }
        }
        let mut frees = vec![0; indexes.len()];
        for (number, event) in events().filter(|(_, it)| it.touch.effect == Effect::Free) {
            let born = if event.tensor < start { event.tensor + period } else { event.tensor };
            let index = *indexes.get(&born).filter(|_| event.tensor >= start || number < born)?;
            (found.round.sizes[index] == event.touch.len_bytes).then_some(())?;
            indexes.insert(event.tensor, index);
            frees[index] += 1;
        }
        frees.iter().all(|&count| count == 1).then_some(())?;
        for (_, Event { tensor, touch, starts_call, .. }) in events() {
            found.round.nanos.extend(starts_call.then_some(0.0));
            let tensor = *indexes.entry(*tensor).or_insert_with(|| found.add(*tensor, touch));
            let call = found.round.nanos.len().checked_sub(1)?;
            found.round.uses.push(Use { tensor, effect: touch.effect, call });
        }
        Some(found)
    }
}

impl Found {
    fn add(&mut self, tensor: Identity, touch: &Touch) -> usize {
        self.tensors.push((tensor, touch.base));
        self.round.sizes.push(touch.len_bytes);
        self.tensors.len() - 1
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The calls in a round of the loop that is found. A letter uses a tensor, `+` allocates the next one, and `-` frees it.
    fn calls_found(program: &str) -> Option<usize> {
        let (mut log, mut effect) = (Log::default(), Effect::Read);
        for name in program.bytes() {
            effect = match name {
                b'+' => Effect::Allocate,
                b'-' => Effect::Free,
                _ => {
                    log.push(&[Touch { base: name.into(), len_bytes: 64, effect }]);
                    Effect::Read
                }
            };
        }
        log.find_loop(0, 0).map(|found| found.round.nanos.len())
    }

    #[test]
    fn layers_and_inner_loops_are_not_taken_for_the_round() {
        let layers = String::from_iter(('a'..='t').map(|weights| format!("+x{weights}x-x")));
        assert_eq!(calls_found(&layers), None);
        assert_eq!(calls_found(&layers.repeat(2)), Some(80));
        let nested = format!("{layers}{}", "yz".repeat(30));
        assert_eq!(calls_found(&nested), Some(2));
        assert_eq!(calls_found(&nested.repeat(2)), Some(140));
    }

    #[test]
    fn tensors_may_cross_the_end_of_a_round_but_must_be_freed() {
        assert_eq!(calls_found(&"ax-xb+xxc".repeat(9)), Some(7));
        assert_eq!(calls_found(&"+xax-y+yay-x".repeat(9)), Some(8));
        assert_eq!(calls_found(&"+xax".repeat(30)), None);
    }
}
