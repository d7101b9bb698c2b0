//! sgemm for CPUs with AVX2 and no AVX-512, where `matrixmultiply`'s 8 by 8 tiles fall behind OpenBLAS.
//!
//! A tile of `c`, 6 rows by 16 columns, stays in twelve registers while it passes over a packed panel of `b`.

use std::arch::x86_64::*;

const ROWS: usize = 6;
const WIDTH: usize = 16;

/// A panel this deep fits the first-level cache, and a band of `a` with a group of panels fits the second.
const DEPTH: usize = 256;
const BAND_ROWS: usize = 32 * ROWS;
const GROUP_WIDTH: usize = 8 * WIDTH;

type PanelRow = [__m256; 2];

#[derive(Clone, Copy)]
pub(super) struct View {
    pub start: *const f32,
    pub row_step: usize,
    pub column_step: usize,
}

impl View {
    fn at(self, row: usize, column: usize) -> Self {
        Self {
            start: self.start.wrapping_add(row * self.row_step + column * self.column_step),
            ..self
        }
    }
}

pub(super) fn is_best() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && !is_x86_feature_detected!("avx512f")
}

/// `c = alpha * a * b + beta * c`. With a `beta` of 0, `c` is not read.
///
/// # Safety
///
/// The views hold m by k, k by n and m by n elements, and no size is 0. `c` is writable, has a column step of 1, and
/// overlaps neither of the others.
#[target_feature(enable = "avx2,fma")]
pub(super) unsafe fn sgemm(
    [m, n, k]: [usize; 3],
    alpha: f32,
    a: View,
    b: View,
    beta: f32,
    c: View,
) {
    let step = k.div_ceil(k.div_ceil(DEPTH));
    let mut panels = Vec::<PanelRow>::with_capacity(step * n.min(GROUP_WIDTH).div_ceil(WIDTH));
    // Rows that are contiguous are read where they lie.
    let packs_a = a.column_step != 1;
    let mut strips = Vec::<f32>::with_capacity(if packs_a {
        step * m.min(BAND_ROWS).next_multiple_of(ROWS)
    } else {
        0
    });
    let (panels, strips) = (panels.as_mut_ptr(), strips.as_mut_ptr());
    for (done, depth) in pieces(k, step) {
        let beta = if done == 0 { beta } else { 1.0 };
        for (top, height) in pieces(m, BAND_ROWS) {
            let band = a.at(top, done);
            if packs_a {
                // SAFETY: the band lies in `a`, and `strips` has room for it.
                unsafe { pack_strips(strips, band, height, depth) };
            }
            for (left, group_width) in pieces(n, GROUP_WIDTH) {
                // SAFETY: the group lies in `b`, and `panels` has room for it.
                unsafe { pack_panels(panels, b.at(done, left), depth, group_width) };
                for (column, width) in pieces(group_width, WIDTH) {
                    let panel = panels.wrapping_add(column / WIDTH * depth);
                    for (row, rows) in pieces(height, ROWS) {
                        let packed = View {
                            start: strips.wrapping_add(row * depth),
                            row_step: 1,
                            column_step: ROWS,
                        };
                        let strip = if packs_a { packed } else { band.at(row, 0) };
                        let tile =
                            [tile::<1>, tile::<2>, tile::<3>, tile::<4>, tile::<5>, tile::<6>]
                                [rows - 1];
                        // SAFETY: the strip and the panel have just been packed or lie in `a`, and the tile in `c`.
                        unsafe {
                            tile(
                                strip,
                                panel,
                                depth,
                                [alpha, beta],
                                c.at(top + row, left + column),
                                width,
                            )
                        };
                    }
                }
            }
        }
    }
}

/// The start and the length of each piece of `0..len`.
fn pieces(len: usize, step: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(step).map(move |start| (start, step.min(len - start)))
}

/// # Safety
///
/// `a` holds `height` by `depth`, and `strips` has room for that with the height rounded up to whole strips.
#[target_feature(enable = "avx2,fma")]
unsafe fn pack_strips(strips: *mut f32, a: View, height: usize, depth: usize) {
    for p in 0..depth {
        for (row, rows) in pieces(height, ROWS) {
            // SAFETY: both positions are within the sizes above.
            unsafe {
                let (to, from) = (strips.add(row * depth + p * ROWS), a.at(row, p));
                if rows == ROWS && a.row_step == 1 {
                    to.copy_from_nonoverlapping(from.start, ROWS);
                } else {
                    (0..rows).for_each(|i| *to.add(i) = *from.at(i, 0).start);
                }
            }
        }
    }
}

/// The last panel is padded with zeros.
///
/// # Safety
///
/// `b` holds `depth` by `width`, and `panels` has `depth` rows for each 16 columns or part of that.
#[target_feature(enable = "avx2,fma")]
unsafe fn pack_panels(panels: *mut PanelRow, b: View, depth: usize, width: usize) {
    let whole = width / WIDTH;
    // SAFETY: every position read is within `depth` by `width`, and every row written is a panel's.
    unsafe {
        let row_of = |panel: usize, p: usize| panels.add(panel * depth + p);
        let mut packed_depth = 0;
        if b.column_step == 1 {
            packed_depth = depth;
            for p in 0..depth {
                for panel in 0..whole {
                    row_of(panel, p)
                        .write(b.at(p, panel * WIDTH).start.cast::<PanelRow>().read_unaligned());
                }
            }
        } else if b.row_step == 1 {
            packed_depth = depth / 8 * 8;
            for half in 0..2 * whole {
                for p in (0..packed_depth).step_by(8) {
                    let square = transposed(std::array::from_fn(|j| {
                        _mm256_loadu_ps(b.at(p, 8 * half + j).start)
                    }));
                    (0..8).for_each(|i| {
                        row_of(half / 2, p + i).cast::<__m256>().add(half % 2).write(square[i])
                    });
                }
            }
        }
        for (column, columns) in pieces(width, WIDTH) {
            for p in if columns == WIDTH { packed_depth } else { 0 }..depth {
                let element = |j| if j < columns { *b.at(p, column + j).start } else { 0.0 };
                row_of(column / WIDTH, p)
                    .cast::<[f32; WIDTH]>()
                    .write(std::array::from_fn(element));
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn transposed(rows: [__m256; 8]) -> [__m256; 8] {
    let pairs: [__m256; 8] = std::array::from_fn(|i| match i % 2 {
        0 => _mm256_unpacklo_ps(rows[i], rows[i + 1]),
        _ => _mm256_unpackhi_ps(rows[i - 1], rows[i]),
    });
    let quads: [__m256; 8] = std::array::from_fn(|i| {
        let first = i / 4 * 4 + i / 2 % 2;
        match i % 2 {
            0 => _mm256_shuffle_ps::<0x44>(pairs[first], pairs[first + 2]),
            _ => _mm256_shuffle_ps::<0xee>(pairs[first], pairs[first + 2]),
        }
    });
    std::array::from_fn(|i| match i / 4 {
        0 => _mm256_permute2f128_ps::<0x20>(quads[i], quads[i + 4]),
        _ => _mm256_permute2f128_ps::<0x31>(quads[i - 4], quads[i]),
    })
}

/// # Safety
///
/// `a` holds `HEIGHT` by `depth`, `panel` has `depth` rows, and `c` holds `HEIGHT` by `width`, which is at most 16.
#[target_feature(enable = "avx2,fma")]
unsafe fn tile<const HEIGHT: usize>(
    a: View,
    panel: *const PanelRow,
    depth: usize,
    [alpha, beta]: [f32; 2],
    c: View,
    width: usize,
) {
    let mut sums = [[_mm256_setzero_ps(); 2]; HEIGHT];
    // SAFETY: all positions are within the sizes above.
    unsafe {
        for i in 0..HEIGHT {
            _mm_prefetch::<_MM_HINT_T0>(c.at(i, 0).start.cast());
            _mm_prefetch::<_MM_HINT_T0>(c.at(i, width - 1).start.cast());
        }
        for p in 0..depth {
            let row = *panel.add(p);
            for (i, sum) in sums.iter_mut().enumerate() {
                let factor = _mm256_set1_ps(*a.at(i, p).start);
                *sum = [0, 1].map(|half| _mm256_fmadd_ps(factor, row[half], sum[half]));
            }
        }
        for (i, sum) in sums.into_iter().enumerate() {
            let products = sum.map(|half| _mm256_mul_ps(half, _mm256_set1_ps(alpha)));
            let out = c.at(i, 0).start.cast_mut();
            if width == WIDTH {
                for (half, mut value) in products.into_iter().enumerate() {
                    if beta != 0.0 {
                        value = _mm256_fmadd_ps(
                            _mm256_set1_ps(beta),
                            _mm256_loadu_ps(out.add(8 * half)),
                            value,
                        );
                    }
                    _mm256_storeu_ps(out.add(8 * half), value);
                }
            } else {
                for (j, &value) in std::mem::transmute::<PanelRow, [f32; WIDTH]>(products)[..width]
                    .iter()
                    .enumerate()
                {
                    *out.add(j) =
                        if beta == 0.0 { value } else { beta.mul_add(*out.add(j), value) };
                }
            }
        }
    }
}
