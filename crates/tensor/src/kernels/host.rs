//! The kernels of `strided.cl` as host functions. They use raw pointers, since operands may alias.
//!
//! Only `mod.rs` launches them, with an indexer that stays within each pointer's checked extent.

use vaddr::{ByValue, Grid};

use super::indexer::{Indexer, ReducedAxis};
use crate::element::Element;

impl Indexer {
    /// The three offsets of element `i`.
    fn locate(&self, mut i: u64) -> [isize; 3] {
        let mut at = self.first;
        for (len, strides) in self.lens.iter().zip(self.strides).take(self.rank as usize) {
            (0..3).for_each(|which| at[which] += (i % len) as i64 * strides[which]);
            i /= len;
        }
        at.map(|offset| offset as isize)
    }
}

fn larger<T: Element>(a: T, b: T) -> T {
    if b > a || b.is_nan() { b } else { a }
}

fn smaller<T: Element>(a: T, b: T) -> T {
    if b < a || b.is_nan() { b } else { a }
}

pub(super) fn map<T: Element>(
    _: &Grid,
    op: u32,
    ByValue(indexer): ByValue<Indexer>,
    out: *mut T,
    a: *const T,
    b: *const T,
    scalar: T,
) {
    macro_rules! rows {
        ($combine:expr) => {
            // SAFETY: see above.
            unsafe { map_rows(&indexer, out, a, b, scalar, $combine) }
        };
    }
    match op {
        0 => rows!(|_, b| b),
        1 => rows!(T::plus),
        2 => rows!(T::minus),
        3 => rows!(T::times),
        4 => rows!(T::over),
        5 => rows!(larger),
        6 => rows!(smaller),
        _ => rows!(|a, b| a.plus(scalar.times(b))),
    }
}

/// # Safety
///
/// The indexer stays within the memory of `out`, `a` and, unless it is null, `b`.
unsafe fn map_rows<T: Element>(
    indexer: &Indexer,
    out: *mut T,
    a: *const T,
    b: *const T,
    scalar: T,
    combine: impl Fn(T, T) -> T,
) {
    let (len, [out_step, a_step, b_step]) =
        (indexer.lens[0] as isize, indexer.strides[0].map(|step| step as isize));
    for first in (0..indexer.count).step_by(len as usize) {
        let at = indexer.locate(first);
        // SAFETY: the caller vouches for each row. The cases differ only in the constants that the compiler knows,
        // which lets it use vector instructions.
        unsafe {
            let (out, a) = (out.offset(at[0]), a.offset(at[1]));
            let (b, b_step) =
                if b.is_null() { (&raw const scalar, 0) } else { (b.offset(at[2]), b_step) };
            let row = |a: *const T, [out_step, a_step, b_step]: [isize; 3]| {
                for i in 0..len {
                    *out.offset(i * out_step) =
                        combine(*a.offset(i * a_step), *b.offset(i * b_step));
                }
            };
            match ([out_step, a_step, b_step], a == out) {
                ([1, 1, 1], true) => row(out, [1, 1, 1]),
                ([1, 1, 0], true) => row(out, [1, 1, 0]),
                ([1, 1, 1], false) => row(a, [1, 1, 1]),
                ([1, 1, 0], false) => row(a, [1, 1, 0]),
                (steps, _) => row(a, steps),
            }
        }
    }
}

/// Adds in the order of `SUM`.
///
/// # Safety
///
/// Each input has `len` elements, at its step.
#[inline(always)]
unsafe fn sum<T: Element>(
    [(xs, x_step), (ys, y_step)]: [(*const T, isize); 2],
    len: isize,
    term: impl Fn(T, T) -> T,
) -> T {
    const LANES: isize = 16;
    let add = |x_step: isize, y_step: isize| {
        // SAFETY: the caller vouches for every step below `len`.
        let term =
            |step: isize| unsafe { term(*xs.offset(step * x_step), *ys.offset(step * y_step)) };
        let mut sums = [T::ZERO; LANES as usize];
        for turn in 0..len / LANES {
            sums = std::array::from_fn(|lane| sums[lane].plus(term(turn * LANES + lane as isize)));
        }
        for half in [8, 4, 2, 1] {
            (0..half).for_each(|lane| sums[lane] = sums[lane].plus(sums[lane + half]));
        }
        (len / LANES * LANES..len).map(term).fold(T::ZERO, T::plus).plus(sums[0])
    };
    if (x_step, y_step) == (1, 1) { add(1, 1) } else { add(x_step, y_step) }
}

pub(super) fn reduce<T: Element>(
    _: &Grid,
    op: u32,
    ByValue(indexer): ByValue<Indexer>,
    ByValue(reduced): ByValue<ReducedAxis>,
    out: *mut T,
    a: *const T,
    b: *const T,
) {
    let [a_step, b_step] = reduced.strides.map(|step| step as isize);
    for (part, start) in (0..reduced.len).step_by(reduced.branches as usize).enumerate() {
        let steps = start as isize..reduced.len.min(start + reduced.branches) as isize;
        for result in 0..indexer.count {
            let at = indexer.locate(result);
            // SAFETY: see above.
            unsafe {
                let (xs, ys) = (
                    a.offset(at[1] + steps.start * a_step),
                    b.offset(at[2] + steps.start * b_step),
                );
                let (inputs, len) = ([(xs, a_step), (ys, b_step)], steps.len() as isize);
                *out.add(part * indexer.count as usize + result as usize) = match op {
                    0 => sum(inputs, len, |x, _| x),
                    1 => (1..len).map(|step| *xs.offset(step * a_step)).fold(*xs, larger),
                    2 => sum(inputs, len, |x, _| x.magnitude()),
                    _ => sum(inputs, len, T::times),
                };
            }
        }
    }
}

pub(super) fn touch<T: Element>(_: &Grid, _: *mut T, _: *const T, _: *const T, _: *mut T) {}
