//! The `cpu` device's products whose result is one column. Memory limits them, so each reads the matrix once, along its
//! lines, and several lines at a time. Those lie far apart, so that each goes on where it stopped and the prefetcher keeps up.

use std::array::from_fn;
use std::slice::from_raw_parts;

use vaddr::{ByValue, Grid};

use crate::element::Real;
use crate::engines::Shape;

const LINES: usize = 4;
/// So many partial sums make a loop that compilers vectorise.
const LANES: usize = 128;

/// Only `launch` in `method.rs` runs it.
pub(super) fn gemv<T: Real>(
    _: &Grid,
    ByValue(shape): ByValue<Shape>,
    alpha: T,
    a: *const T,
    b: *const T,
    beta: T,
    c: *mut T,
) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the CPU has the feature, and `launch` stated the extents of this shape.
        return unsafe {
            with_avx2(
                #[inline(always)]
                || each_product(&shape, alpha, a, b, beta, c),
            )
        };
    }
    // SAFETY: `launch` stated the extents of this shape.
    unsafe { each_product(&shape, alpha, a, b, beta, c) }
}

/// # Safety
///
/// The pointers have the elements of `shape`, and `c` overlaps nothing.
#[inline(always)]
unsafe fn each_product<T: Real>(
    shape: &Shape,
    alpha: T,
    a: *const T,
    b: *const T,
    beta: T,
    c: *mut T,
) {
    let ([m, k], [in_a, in_b, in_c]) = (
        [shape.m, shape.k].map(|it| it as usize),
        shape.strides.map(|it| it.map(|it| it as usize)),
    );
    let (mut x, mut sums) = (vec![T::ZERO; k], vec![T::ZERO; m]);
    for batch in 0..shape.count as usize {
        // SAFETY: each index is one of the shape's, and so is each line.
        unsafe {
            let (a, b, c) =
                (a.add(batch * in_a[0]), b.add(batch * in_b[0]), c.add(batch * in_c[0]));
            x.iter_mut().enumerate().for_each(|(p, x)| *x = *b.add(p * in_b[1]));
            match in_a[2] {
                1 => dot_rows(|row| from_raw_parts(a.add(row * in_a[1]), k), &x, &mut sums),
                step => {
                    add_columns(|column| from_raw_parts(a.add(column * step), m), &x, &mut sums)
                }
            }
            for (row, sum) in sums.iter().enumerate() {
                let (out, product) = (c.add(row * in_c[1]), alpha.times(*sum));
                // With a beta of 0 the old value may be NaN.
                *out = if beta == T::ZERO { product } else { product.plus(beta.times(*out)) };
            }
        }
    }
}

#[inline(always)]
fn dot_rows<'a, T: Real>(row: impl Fn(usize) -> &'a [T], x: &[T], sums: &mut [T]) {
    let (turns, last) = (sums.len().div_ceil(LINES), sums.len() - 1);
    for turn in 0..turns {
        let at: [usize; LINES] = from_fn(|line| last.min(turn + line * turns));
        at.into_iter().zip(dots(at.map(&row), x)).for_each(|(at, sum)| sums[at] = sum);
    }
}

/// Each line is as long as `x`.
#[inline(always)]
fn dots<T: Real>(lines: [&[T]; LINES], x: &[T]) -> [T; LINES] {
    #[cfg(target_arch = "x86_64")]
    if crate::engines::is_f32::<T>()
        && let Some(kernels) = super::x86::usable().next()
    {
        // SAFETY: all are floats, and as many as those of `x`.
        return unsafe {
            (kernels.dots)(lines.map(|line| line.as_ptr().cast()), x.as_ptr().cast(), x.len())
        }
        .map(bytemuck::cast);
    }
    let mut lanes = [[T::ZERO; LANES]; LINES];
    for (block, x) in x.chunks(LANES).enumerate() {
        let parts: [&[T]; LINES] = from_fn(|line| &lines[line][block * LANES..][..x.len()]);
        for lane in 0..x.len().min(LANES) {
            for line in 0..LINES {
                lanes[line][lane] = lanes[line][lane].plus(parts[line][lane].times(x[lane]));
            }
        }
    }
    for half in (0..LANES.ilog2()).rev().map(|bit| 1 << bit) {
        for sums in &mut lanes {
            (0..half).for_each(|lane| sums[lane] = sums[lane].plus(sums[lane + half]));
        }
    }
    lanes.map(|sums| sums[0])
}

#[inline(always)]
fn add_columns<'a, T: Real>(column: impl Fn(usize) -> &'a [T], x: &[T], sums: &mut [T]) {
    let turns = x.len() / LINES;
    sums.fill(T::ZERO);
    for turn in 0..turns {
        let lines: [_; LINES] =
            from_fn(|line| (&column(turn + line * turns)[..sums.len()], x[turn + line * turns]));
        for (row, sum) in sums.iter_mut().enumerate() {
            *sum = lines.iter().fold(*sum, |sum, (line, x)| sum.plus(line[row].times(*x)));
        }
    }
    for (p, x) in x.iter().enumerate().skip(turns * LINES) {
        sums.iter_mut().zip(column(p)).for_each(|(sum, a)| *sum = sum.plus(a.times(*x)));
    }
}
