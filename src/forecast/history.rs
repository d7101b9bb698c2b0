//! One stream's recent uses, and the period with which they repeat.
//!
//! A use is recorded as the distance back to the previous use of the same allocation, or 0 for the first. That has
//! no address and no size, so a loop gives the same numbers in each round, also if it allocates anew.
//!
//! ```text
//!  uses      w  a  a  w  | w  b  b  w  | w  c  c
//!  back      0  0  1  3  | 1  0  1  3  | 1  0  1      the period is 4, so `c` will fare as `b` did
//! ```
//!
//! The period holds for as long as each use is like the one a period earlier. When one is not, the longest recent
//! run of uses that has occurred before gives the next period, as in Lempel-Ziv compression.

use crate::pages::{Zero, Zeroed};

/// How many uses are kept, which limits the loops that can be learned.
const CAPACITY: u64 = if cfg!(loom) { 32 } else { 1 << 17 };

/// The lengths of the runs that are looked up. The long ones tell a net's rounds from its repeated layers.
const RUNS: [u64; 3] = if cfg!(loom) { [8, 4, 2] } else { [512, 32, 4] };

/// How many uses in a row must have repeated before a prediction is made. Random ones seldom do.
const CONVINCING: u64 = 8;

/// The base of the rolling hash.
const BASE: u32 = 0x9e37_79b1;

/// The wait after an allocation's last use.
const NEVER: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Use {
    back: u32,
    /// The device's time, modulo 2^32, and how much of it passed until the next use. That is 0 until it is known.
    time: u32,
    wait: u32,
    /// A hash of all uses up to this one.
    prefix: u32,
}

// SAFETY: its fields are integers.
unsafe impl Zero for Use {}

/// A use's number in its history. 0 is none.
pub(super) type Position = u64;

pub(super) struct History {
    uses: Zeroed<Use>,
    /// Where each run ended last, modulo 2^32, by its hash.
    run_ends: Zeroed<u32>,
    latest: Position,
    period: u64,
    /// How many uses in a row have been like those a period earlier.
    repeats: u64,
}

/// Distances that are long may differ a little, as they do when a round has one call more.
fn are_alike(first: u32, second: u32) -> bool {
    first.abs_diff(second) <= first / 16
}

impl History {
    /// `None` if the host has no room.
    pub fn new() -> Option<Self> {
        let (uses, run_ends) =
            (Zeroed::new(CAPACITY as usize)?, Zeroed::new(4 * CAPACITY as usize)?);
        Some(Self { uses, run_ends, latest: CAPACITY, period: 0, repeats: 0 })
    }

    #[inline]
    fn at(&mut self, position: Position) -> &mut Use {
        &mut self.uses[(position % CAPACITY) as usize]
    }

    #[inline]
    fn recall(&mut self, position: Position) -> Option<&mut Use> {
        (self.latest - position < CAPACITY).then(|| self.at(position))
    }

    /// Records a use at the device's time `now`, of an allocation that was last used at `previous`. Returns its
    /// position, and the time of the allocation's next use if that can be told.
    #[inline]
    pub fn push(&mut self, previous: Position, now: u64) -> (Position, Option<u64>) {
        self.latest += 1;
        let (latest, time) = (self.latest, now as u32);
        let (back, last_wait) = self.recall(previous).map_or((0, 0), |earlier| {
            earlier.wait = time.wrapping_sub(earlier.time);
            ((latest - previous) as u32, earlier.wait)
        });
        let prefix = self.at(latest - 1).prefix.wrapping_add(back + 1).wrapping_mul(BASE);
        *self.at(latest) = Use { back, time, wait: 0, prefix };
        self.align(back);

        // A period that is shorter than the wait shows nothing of it, and twice the period holds as well.
        if self.at(latest - self.period).wait == 0
            && 2 * self.period <= self.repeats.min(CAPACITY / 2)
        {
            self.period *= 2;
        }
        let precedent = *self.at(latest - self.period);
        let next = (self.repeats >= CONVINCING).then(|| match precedent.wait {
            NEVER => u64::MAX,
            // The precedent still waits, so the loop is longer than the period, or has let it go.
            0 => now + u64::from(last_wait.max(time.wrapping_sub(precedent.time))),
            wait => now + u64::from(wait),
        });
        (latest, next)
    }

    /// Keeps the period if the latest use bears it out, and else looks for another.
    #[inline]
    fn align(&mut self, back: u32) {
        let latest = self.latest;
        let holds = self.period > 0 && are_alike(back, self.at(latest - self.period).back);
        self.repeats = if holds { self.repeats + 1 } else { 0 };
        for (len, power) in RUNS.into_iter().zip(const { powers() }) {
            let hash = self.hash_of_run(latest, len, power);
            let slot = (hash.wrapping_mul(BASE) >> (30 - CAPACITY.ilog2())) as usize;
            if self.repeats == 0 {
                let distance = u64::from((latest as u32).wrapping_sub(self.run_ends[slot]));
                if (1..CAPACITY - len).contains(&distance)
                    && self.hash_of_run(latest - distance, len, power) == hash
                {
                    (self.period, self.repeats) = (distance, len);
                }
            }
            self.run_ends[slot] = latest as u32;
        }
    }

    #[inline]
    fn hash_of_run(&mut self, end: Position, len: u64, power: u32) -> u32 {
        let before = self.at(end - len).prefix.wrapping_mul(power);
        self.at(end).prefix.wrapping_sub(before)
    }

    /// Notes that the use at `position` was its allocation's last.
    pub fn note_last(&mut self, position: Position) {
        if let Some(last) = self.recall(position) {
            last.wait = NEVER;
        }
    }
}

/// [`BASE`] to the power of each of [`RUNS`].
const fn powers() -> [u32; 3] {
    let [long, middle, short] = RUNS;
    [
        BASE.wrapping_pow(long as u32),
        BASE.wrapping_pow(middle as u32),
        BASE.wrapping_pow(short as u32),
    ]
}
