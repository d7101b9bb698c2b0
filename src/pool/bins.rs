//! Two-level segregated free lists (TLSF): finds a free chunk of a given size in constant time.

/// Marks the end of a list, or the absence of a neighbour.
pub(super) const NONE: u32 = u32::MAX;

/// Each power of two is cut into 32 bins, so the sizes within a bin differ by at most 3%.
const STEP_BITS: u32 = 5;
const STEPS: usize = 1 << STEP_BITS;
const LEVELS: usize = 32;

/// The bin of chunks of `units`. Sizes below 64 have a bin each.
#[inline]
pub(super) fn bin_of(units: u32) -> usize {
    let shift = (units | STEPS as u32).ilog2() - STEP_BITS;
    (((shift << STEP_BITS) + (units >> shift)) as usize) % (LEVELS * STEPS)
}

pub(super) struct Bins {
    heads: [u32; LEVELS * STEPS],
    /// A bit for each bin that holds a chunk.
    steps: [u32; LEVELS],
    /// A bit for each word of `steps` that is not zero.
    levels: u32,
}

impl Default for Bins {
    fn default() -> Self {
        Self { heads: [NONE; LEVELS * STEPS], steps: [0; LEVELS], levels: 0 }
    }
}

impl Bins {
    #[inline]
    pub fn head(&self, bin: usize) -> u32 {
        self.heads[bin]
    }

    /// The first chunk of each bin that holds one.
    pub fn heads(&self) -> impl Iterator<Item = u32> {
        self.heads.iter().copied().filter(|&head| head != NONE)
    }

    /// Makes `chunk` the head of `bin`, and returns the previous head.
    #[inline]
    pub fn push(&mut self, bin: usize, chunk: u32) -> u32 {
        self.steps[bin / STEPS] |= 1 << (bin % STEPS);
        self.levels |= 1 << (bin / STEPS);
        std::mem::replace(&mut self.heads[bin], chunk)
    }

    /// Drops the head of `bin` in favour of `next`, which may be [`NONE`].
    #[inline]
    pub fn pop(&mut self, bin: usize, next: u32) {
        self.heads[bin] = next;
        // Without branches: whether a bin empties is close to random.
        let steps = &mut self.steps[bin / STEPS];
        *steps &= !(u32::from(next == NONE) << (bin % STEPS));
        self.levels &= !(u32::from(*steps == 0) << (bin / STEPS));
    }

    /// The head of the first bin above `bin` that holds a chunk.
    #[inline]
    pub fn first_above(&self, bin: usize) -> Option<u32> {
        let mut level = bin / STEPS;
        let mut steps = self.steps[level] & (!1 << (bin % STEPS));
        if steps == 0 {
            let levels = self.levels & (!1 << level);
            if levels == 0 {
                return None;
            }
            level = levels.trailing_zeros() as usize;
            steps = self.steps[level];
        }
        Some(self.heads[level * STEPS + steps.trailing_zeros() as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_rise_with_size_one_at_a_time() {
        let around_powers = (6..32).flat_map(|bit| [(1u32 << bit) - 1, 1 << bit]);
        for units in (1..5000).chain(around_powers).chain([u32::MAX - 1]) {
            assert!(bin_of(units + 1) - bin_of(units) <= 1, "{units}");
        }
        assert_eq!((bin_of(63), bin_of(64), bin_of(66)), (63, 64, 65));
    }
}
