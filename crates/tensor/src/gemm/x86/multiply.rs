//! The outer loops. A group of panels of `b` is packed once, and stays in the second-level cache. A strip of `a` passes over them
//! all, and so `c` is written along its rows.

use std::arch::x86_64::__cpuid;
use std::sync::LazyLock;

use super::pack::{BAND_ROWS, pack_band, pack_panels, pieces};
use super::vector::{ROWS, Vector, View};
use crate::engines::Shape;

const DEPTH: usize = 256;

/// Half of the second-level cache. This size does not change the order of any sum.
static GROUP_BYTES: LazyLock<usize> = LazyLock::new(|| {
    #[allow(unused_unsafe, reason = "it is safe only in later versions of Rust")]
    // SAFETY: every x86-64 CPU has this instruction.
    let cache_kibibytes = unsafe { __cpuid(0x8000_0006) }.ecx as usize >> 16;
    (cache_kibibytes / 2).clamp(128, 512) << 10
});

/// `c = alpha * a * b + beta * c`, for `[alpha, beta]` and `[a, b, c]`. With a `beta` of 0, `c` is not read.
///
/// The pointers must have the elements of the shape, which is not empty. `c` is writable, has a column step of 1, and overlaps
/// neither of the others.
pub type Sgemm = unsafe fn(&Shape, [f32; 2], [*const f32; 3]);

/// # Safety
///
/// As [`Sgemm`], on a CPU that has `V`.
#[inline(always)]
pub unsafe fn multiply<V: Vector>(shape: &Shape, [alpha, beta]: [f32; 2], starts: [*const f32; 3]) {
    let ([m, n, k], width) =
        ([shape.m, shape.n, shape.k].map(|size| size as usize), V::IN_ROW * V::LANES);
    // Even pieces, so that the last is not a thin one.
    let step = k.div_ceil(k.div_ceil(DEPTH)).next_multiple_of(V::LANES).min(k);
    let most_width = *GROUP_BYTES / size_of::<f32>() / step.max(DEPTH / 8);
    let group_width = n.div_ceil(n.div_ceil(most_width)).next_multiple_of(width);
    let mut panels = Vec::<V>::with_capacity(step * group_width / V::LANES);
    // Rows that are contiguous are read where they lie.
    let packs_a = shape.strides[0][2] != 1;
    let mut band = Vec::with_capacity(if packs_a { step * BAND_ROWS / ROWS } else { 0 });
    let (panels, band) = (panels.as_mut_ptr(), band.as_mut_ptr());
    for batch in 0..shape.count as usize {
        let [a, b, c] = [0, 1, 2].map(|which| {
            let [batch_step, row_step, column_step] =
                shape.strides[which].map(|step| step as usize);
            View { start: starts[which].wrapping_add(batch * batch_step), row_step, column_step }
        });
        for (left, group_width) in pieces(n, group_width) {
            for (done, depth) in pieces(k, step) {
                let factors = [alpha, if done == 0 { beta } else { 1.0 }];
                // SAFETY: the group lies in `b`, and `panels` has room for it.
                unsafe { pack_panels(panels, b.at(done, left), depth, group_width) };
                for (top, height) in pieces(m, BAND_ROWS) {
                    if packs_a {
                        // SAFETY: the band lies in `a`, and `band` has room for it.
                        unsafe { pack_band(band, a.at(top, done), height, depth) };
                    }
                    for (row, rows) in pieces(height, ROWS) {
                        let packed = View {
                            start: band.cast::<f32>().wrapping_add(row * depth),
                            row_step: 1,
                            column_step: ROWS,
                        };
                        let strip = if packs_a { packed } else { a.at(top + row, done) };
                        for (column, columns) in pieces(group_width, width) {
                            let (panel, out) = (
                                panels.wrapping_add(column / V::LANES * depth),
                                c.at(top + row, left + column),
                            );
                            // SAFETY: the strip and the panel have just been packed or lie in `a`, and the tile lies in `c`.
                            unsafe {
                                V::TILES[columns.div_ceil(V::LANES) - 1][rows - 1](
                                    strip, panel, depth, factors, out, columns,
                                )
                            };
                        }
                    }
                }
            }
        }
    }
}
