//! One stream's recent uses, and the period with which they repeat.
//!
//! A use is recorded as the distance back to the previous use of the same allocation, or 0 for the first, and whether
//! it overwrites it. That has no address and no size, so a loop gives the same numbers in each round, also if it
//! allocates anew.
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

/// Live bytes are recorded in this unit, so that a round may change them by 512 GiB.
const LEVEL_BYTES: u64 = 256;

#[derive(Clone, Copy, Default)]
struct Use {
    back: u32,
    /// Whether this use replaces all of the allocation, and whether the next use does.
    overwrites: bool,
    next_overwrites: bool,
    /// The device's live bytes, modulo 2^32 units.
    level: u32,
    /// The device's time, modulo 2^32, and how much of it passed until the next use. That is 0 until it is known.
    time: u32,
    wait: u32,
    /// A hash of all uses up to this one.
    prefix: u32,
}

// SAFETY: the fields are integers and `bool`s.
unsafe impl Zero for Use {}

/// A use's number in its history. 0 is none.
pub(super) type Position = u64;

/// An allocation's next use.
pub(super) struct Prediction {
    pub time: u64,
    pub overwrites: bool,
}

pub(super) struct History {
    uses: Zeroed<Use>,
    /// Where each run ended last, modulo 2^32, by its hash.
    run_ends: Zeroed<u32>,
    latest: Position,
    period: u64,
    /// How many uses in a row have been like those a period earlier.
    repeats: u64,
    /// When the loop last began to overwrite memory that it used to read. Earlier predictions may be wrong about that.
    pub doubted_at: u64,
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
        Some(Self { uses, run_ends, latest: CAPACITY, period: 0, repeats: 0, doubted_at: 0 })
    }

    #[inline]
    fn at(&mut self, position: Position) -> &mut Use {
        &mut self.uses[(position % CAPACITY) as usize]
    }

    fn get(&self, position: Position) -> &Use {
        &self.uses[(position % CAPACITY) as usize]
    }

    #[inline]
    fn recall(&mut self, position: Position) -> Option<&mut Use> {
        (self.latest - position < CAPACITY).then(|| self.at(position))
    }

    /// Records a use at the device's time `now`, of an allocation that was last used at `previous`. Returns its
    /// position, and the allocation's next use if that can be told.
    #[inline]
    pub fn push(
        &mut self,
        previous: Position,
        overwrites: bool,
        now: u64,
        live_bytes: u64,
    ) -> (Position, Option<Prediction>) {
        self.latest += 1;
        let (latest, time, level) = (self.latest, now as u32, (live_bytes / LEVEL_BYTES) as u32);
        let (back, last_wait) = self.recall(previous).map_or((0, 0), |earlier| {
            (earlier.wait, earlier.next_overwrites) = (time.wrapping_sub(earlier.time), overwrites);
            ((latest - previous) as u32, earlier.wait)
        });
        let symbol = 2 * back + u32::from(overwrites) + 1;
        let prefix = self.at(latest - 1).prefix.wrapping_add(symbol).wrapping_mul(BASE);
        *self.at(latest) =
            Use { back, overwrites, next_overwrites: false, level, time, wait: 0, prefix };
        self.align(back, overwrites, now);

        // A period that is shorter than the wait shows nothing of it, and twice the period holds as well.
        if self.at(latest - self.period).wait == 0
            && 2 * self.period <= self.repeats.min(CAPACITY / 2)
        {
            self.period *= 2;
        }
        let precedent = *self.at(latest - self.period);
        let next = self.is_convinced().then(|| match precedent.wait {
            NEVER => Prediction { time: u64::MAX, overwrites },
            // The precedent still waits, so the loop is longer than the period, or has let it go.
            0 => {
                let wait = last_wait.max(time.wrapping_sub(precedent.time));
                Prediction { time: now + u64::from(wait), overwrites }
            }
            wait => {
                Prediction { time: now + u64::from(wait), overwrites: precedent.next_overwrites }
            }
        });
        (latest, next)
    }

    #[inline]
    fn is_convinced(&self) -> bool {
        self.repeats >= CONVINCING
    }

    /// For each use of the coming round: how long after the latest it will be, and how far the live bytes will have
    /// grown.
    pub fn growth(&self) -> impl Iterator<Item = (u64, i64)> {
        let first = self.latest - if self.is_convinced() { self.period } else { 0 };
        let precedent = self.get(first);
        (first + 1..=self.latest).map(move |position| {
            let Use { time, level, .. } = *self.get(position);
            let units = level.wrapping_sub(precedent.level) as i32;
            (time.wrapping_sub(precedent.time).into(), i64::from(units) * LEVEL_BYTES as i64)
        })
    }

    /// Keeps the period if the latest use bears it out, and else looks for another.
    #[inline]
    fn align(&mut self, back: u32, overwrites: bool, now: u64) {
        let (latest, precedent) = (self.latest, *self.at(self.latest - self.period));
        let is_alike = self.period > 0 && are_alike(back, precedent.back);
        if is_alike && overwrites && !precedent.overwrites && self.is_convinced() {
            self.doubted_at = now;
        }
        self.repeats =
            if is_alike && overwrites == precedent.overwrites { self.repeats + 1 } else { 0 };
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
