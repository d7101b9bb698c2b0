//! Which entries of a table page are taken, and which cache uses each stripe of them.

use super::batch::{AddressBatch, STRIPE};
use super::mapping::CacheId;
use crate::pages::Zeroed;

/// The methods take a slot's number or a position, and reduce it to an entry.
#[derive(Default)]
pub(super) struct Occupancy {
    /// The page's entries, a power of two; 0 before the first allocation.
    pub capacity: u64,
    taken: Zeroed<u64>,
    /// A bit for each word of `taken` that is full, so that the cursor soon passes a long run of them.
    full: Zeroed<u64>,
    last_caches: Zeroed<CacheId>,
}

impl Occupancy {
    pub fn new(capacity: u64) -> Option<Self> {
        let len = |entries_each: u64| capacity.div_ceil(entries_each) as usize;
        let (taken, full) = (Zeroed::new(len(64))?, Zeroed::new(len(64 * 64))?);
        Some(Self { capacity, taken, full, last_caches: Zeroed::new(len(STRIPE))? })
    }

    #[inline]
    fn locate(&self, number: u64) -> (usize, u64) {
        let entry = number & (self.capacity - 1);
        ((entry / 64) as usize, entry % 64)
    }

    /// Takes the entries of `bits`, the first of which stands for `number`. Returns those that were vacant.
    #[inline]
    fn take_bits(&mut self, number: u64, bits: u64) -> u64 {
        let (word, bit) = self.locate(number);
        let before = self.taken[word];
        self.taken[word] |= bits << bit;
        self.full[word / 64] |= u64::from(self.taken[word] == u64::MAX) << (word % 64);
        bits & !(before >> bit)
    }

    /// Returns whether it was vacant.
    #[inline]
    pub fn take(&mut self, number: u64) -> bool {
        self.take_bits(number, 1) != 0
    }

    /// Takes the entries of `batch`, which loses those that were not vacant. With `keeps_apart` it also loses those [beside one](Self::beside_taken).
    pub fn take_batch(&mut self, batch: &mut AddressBatch, keeps_apart: bool) {
        for (bits, first) in batch.left.iter_mut().zip((batch.first..).step_by(64)) {
            if keeps_apart {
                *bits &= !self.beside_taken(first);
            }
            *bits = self.take_bits(first, *bits);
        }
    }

    /// Of the 64 entries from `first` on, those that share a line of memory with a taken one. Writing them would slow down the
    /// threads that decode that.
    fn beside_taken(&self, first: u64) -> u64 {
        const EVEN: u64 = 0x5555_5555_5555_5555;
        let taken = self.taken[self.locate(first).0];
        (taken & EVEN) << 1 | (taken >> 1) & EVEN
    }

    #[inline]
    pub fn vacate(&mut self, number: u64) {
        let (word, bit) = self.locate(number);
        // Caches vacate their own stripes, and a needless store here would make them share a line.
        if self.taken[word] == u64::MAX {
            self.full[word / 64] &= !(1 << (word % 64));
        }
        self.taken[word] &= !(1 << bit);
    }

    /// The first position from `position` on whose entry is vacant. There must be one.
    #[inline]
    pub fn next_vacant(&self, mut position: u64) -> u64 {
        loop {
            let (word, bit) = self.locate(position);
            match (self.taken[word] >> bit).trailing_ones() {
                0 => return position,
                64 => {
                    position +=
                        64 * u64::from((self.full[word / 64] >> (word % 64)).trailing_ones())
                }
                run => position += u64::from(run),
            }
        }
    }

    /// The cache that last took a batch from the stripe, or 0.
    pub fn last_cache(&mut self, position: u64) -> &mut CacheId {
        &mut self.last_caches[((position & (self.capacity - 1)) / STRIPE) as usize]
    }

    /// The entries that are taken.
    pub fn entries(&self) -> impl Iterator<Item = u64> {
        self.taken.iter().zip((0..).step_by(64)).flat_map(|(&word, first)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests
                .take_while(|&rest| rest != 0)
                .map(move |rest| first + u64::from(rest.trailing_zeros()))
        })
    }
}
