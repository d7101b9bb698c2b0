//! The innermost loop. A closure would not get the caller's target features, so there is none.

use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};

use super::vector::{LINE, ROWS, Vector, View};

/// A tile of `c` stays in registers while a strip of `a` passes over a panel.
///
/// # Safety
///
/// `a` holds `HEIGHT` by `depth`, `panel` has `depth` rows of `V::IN_ROW`, and `c` holds `HEIGHT` by `width`, which
/// ends in the last of `IN_ROW` vectors.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the loops are unrolled into registers")]
pub unsafe fn tile<V: Vector, const HEIGHT: usize, const IN_ROW: usize>(
    a: View,
    panel: *const V,
    depth: usize,
    [alpha, beta]: [f32; 2],
    c: View,
    width: usize,
) {
    // SAFETY: all positions are within the sizes above, except in prefetches, which cannot fault.
    unsafe {
        let mut sums = [[V::splat(0.0); IN_ROW]; HEIGHT];
        for i in 0..HEIGHT {
            for line in 0..=IN_ROW * V::LANES / LINE {
                _mm_prefetch::<_MM_HINT_T0>(c.at(i, 0).start.wrapping_add(line * LINE).cast());
            }
        }
        let mut p = 0;
        while p < depth {
            // Unless it is packed, the next strip comes from far away.
            if a.column_step == 1 {
                for i in 0..ROWS {
                    _mm_prefetch::<_MM_HINT_T1>(a.at(ROWS + i, p).start.cast());
                }
            }
            let end = depth.min(p + LINE);
            while p < end {
                let row = *panel.add(p * V::IN_ROW).cast::<[V; IN_ROW]>();
                for i in 0..HEIGHT {
                    let factor = V::splat(*a.at(i, p).start);
                    for v in 0..IN_ROW {
                        sums[i][v] = factor.times_plus(row[v], sums[i][v]);
                    }
                }
                p += 1;
            }
        }
        for i in 0..HEIGHT {
            for v in 0..IN_ROW {
                let out = c.at(i, 0).start.add(v * V::LANES).cast_mut();
                let len = if v + 1 < IN_ROW { V::LANES } else { width - v * V::LANES };
                let product = sums[i][v].times(V::splat(alpha));
                if beta == 0.0 {
                    product
                } else {
                    V::load(out, len).times_plus(V::splat(beta), product)
                }
                .store(out, len);
            }
        }
    }
}
