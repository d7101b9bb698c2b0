//! Copies parts of `a` and `b` into the order in which a tile reads them.

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

use super::vector::{LINE, ROWS, Vector, View};

/// The rows of `a` that are packed together, if they must be. They are whole strips, and whole lines.
pub const BAND_ROWS: usize = 8 * ROWS;

/// The start and the length of each piece of `0..len`.
#[inline(always)]
pub fn pieces(len: usize, step: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(step).map(move |start| (start, step.min(len - start)))
}

/// Copies a band so that each strip is contiguous, column after column. Columns that lie far apart would evict each other from
/// the cache.
///
/// # Safety
///
/// `a` holds `height` by `depth` with a row step of 1, and `band` has `depth` columns for each strip, or part of one.
#[inline(always)]
pub unsafe fn pack_band(band: *mut [f32; ROWS], a: View, height: usize, depth: usize) {
    let (strips, rest) = (height / ROWS, height % ROWS);
    for p in 0..depth {
        let column = a.at(0, p).start.cast::<[f32; ROWS]>();
        // SAFETY: all positions are within the sizes above, and a prefetch cannot fault.
        unsafe {
            for line in (0..BAND_ROWS).step_by(LINE) {
                _mm_prefetch::<_MM_HINT_T1>(a.at(BAND_ROWS + line, p).start.cast());
            }
            for strip in 0..strips {
                band.add(strip * depth + p).write(column.add(strip).read());
            }
            for row in 0..ROWS {
                if row < rest {
                    let to = band.add(strips * depth + p).cast::<f32>();
                    to.add(row).write(column.add(strips).cast::<f32>().add(row).read());
                }
            }
        }
    }
}

/// The last vector of a row is padded with zeros.
///
/// # Safety
///
/// `b` holds `depth` by `width`, with a step of 1 one way or the other. `panels` has `depth` rows for each `V::IN_ROW`
/// vectors of columns, or part of that.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the loops are unrolled into registers")]
pub unsafe fn pack_panels<V: Vector>(panels: *mut V, b: View, depth: usize, width: usize) {
    let place = |p: usize, column: usize| {
        let vector = column / V::LANES;
        panels.wrapping_add((vector / V::IN_ROW * depth + p) * V::IN_ROW + vector % V::IN_ROW)
    };
    // SAFETY: every position read is within `depth` by `width`, every vector written is a panel's, and a prefetch cannot fault.
    unsafe {
        if b.column_step == 1 {
            // About 8 KiB ahead.
            let ahead = 2048usize.div_ceil(width);
            for p in 0..depth {
                for (column, columns) in pieces(width, V::LANES) {
                    _mm_prefetch::<_MM_HINT_T1>(b.at(p + ahead, column).start.cast());
                    place(p, column).write(V::load(b.at(p, column).start, columns));
                }
            }
            return;
        }
        for (column, columns) in pieces(width, V::LANES) {
            for (p, rows) in pieces(depth, V::LANES) {
                let mut square = [V::splat(0.0); 16];
                for j in 0..V::LANES {
                    _mm_prefetch::<_MM_HINT_T1>(b.at(p, column + j + V::LANES).start.cast());
                    if j < columns {
                        square[j] = V::load(b.at(p, column + j).start, rows);
                    }
                }
                V::transpose(&mut square);
                for i in 0..V::LANES {
                    if i < rows {
                        place(p + i, column).write(square[i]);
                    }
                }
            }
        }
    }
}
