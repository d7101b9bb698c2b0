//! The addresses that a stream's cache may issue with no device-wide lock.

/// How many positions a batch spans. Small under loom, so that a model uses one up.
pub(super) const STRIPE: u64 = if cfg!(loom) { 2 } else { 512 };

const WORDS: usize = STRIPE.div_ceil(64) as usize;

/// Some positions in one stripe. For pseudo-pointers they are positions of the smallest class's cursor, and
/// for real pointers they are generations.
#[derive(Clone, Copy, Default)]
pub(crate) struct AddressBatch {
    pub(super) first: u64,
    /// A bit for each position that is left.
    pub(super) left: [u64; WORDS],
    /// The words before this one are used up.
    word: usize,
}

impl AddressBatch {
    /// The positions from `position` to the end of its stripe.
    pub(super) fn starting_at(position: u64) -> Self {
        let (first, distance) = (position - position % STRIPE, position % STRIPE);
        let below =
            |end: u64, word: u64| !u64::MAX.unbounded_shl(end.saturating_sub(64 * word) as u32);
        let left =
            std::array::from_fn(|word| below(STRIPE, word as u64) & !below(distance, word as u64));
        Self { first, left, word: 0 }
    }

    pub fn len(&self) -> u64 {
        self.left.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    pub(super) fn has(&self, position: u64) -> bool {
        let distance = position.wrapping_sub(self.first);
        distance < STRIPE && self.left[distance as usize / 64] >> (distance % 64) & 1 != 0
    }

    pub(super) fn remove(&mut self, position: u64) {
        if self.has(position) {
            let distance = position - self.first;
            self.left[distance as usize / 64] &= !(1 << (distance % 64));
        }
    }

    #[inline]
    pub fn take(&mut self) -> Option<u64> {
        loop {
            let left = self.left.get_mut(self.word)?;
            if *left != 0 {
                let distance = 64 * self.word as u64 + u64::from(left.trailing_zeros());
                *left &= *left - 1;
                return Some(self.first + distance);
            }
            self.word += 1;
        }
    }
}
