//! Products of floats for CPUs with AVX2 or AVX-512, where `matrixmultiply` falls behind OpenBLAS.

mod avx2;
#[cfg(has_avx512)]
#[clippy::msrv = "1.89"]
mod avx512;
mod dots;
mod kernels;
mod multiply;
mod pack;
mod tile;
mod vector;

use kernels::Kernels;

/// Those that this CPU can run, from the best.
pub(super) fn usable() -> impl Iterator<Item = Kernels> {
    [
        #[cfg(has_avx512)]
        avx512::kernels(),
        avx2::kernels(),
    ]
    .into_iter()
    .flatten()
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::{Kernels, usable};
    use crate::engines::Shape;

    /// A machine's own tests reach only its best kernel.
    #[test]
    fn every_kernel_matches_plain_sums_and_keeps_to_its_matrices() {
        let mut random = fastrand::Rng::with_seed(7);
        for case in 0..300 {
            let [m, n, k] = [[20, 150, 40], [110, 20, 20], [8, 1200, 300]][case % 3]
                .map(|most| random.usize(1..=most));
            let (alpha, beta) = (2.0, [0.0, -3.0][random.usize(..2)]);
            let mut steps_of = |rows: usize, columns: usize, may_turn: bool| match (
                may_turn && random.bool(),
                random.usize(..3),
            ) {
                (true, gap) => [1, rows + gap],
                (false, gap) => [columns + gap, 1],
            };
            let steps = [steps_of(m, k, true), steps_of(k, n, true), steps_of(m, n, false)];
            // Small integers, so that every order of a sum is exact.
            let [a, b, c] = [(0, m, k), (1, k, n), (2, m, n)].map(|(which, rows, columns)| {
                let len = (rows - 1) * steps[which][0] + (columns - 1) * steps[which][1] + 1;
                Vec::from_iter((0..len).map(|_| f32::from(random.i8(-4..=4))))
            });
            let (at, mut expected) =
                (|which: usize, i, j| i * steps[which][0] + j * steps[which][1], c.clone());
            for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
                let sum: f32 = (0..k).map(|p| a[at(0, i, p)] * b[at(1, p, j)]).sum();
                expected[at(2, i, j)] = alpha * sum + beta * c[at(2, i, j)];
            }
            let strides = steps.map(|[row, column]| [0, row as u64, column as u64]);
            let shape = Shape { count: 1, m: m as u64, n: n as u64, k: k as u64, strides };
            for Kernels { sgemm, dots } in usable() {
                let mut found = c.clone();
                // SAFETY: the three vectors have the elements of the shape.
                unsafe {
                    sgemm(&shape, [alpha, beta], [a.as_ptr(), b.as_ptr(), found.as_mut_ptr()])
                };
                assert!(found == expected, "{m}x{n}x{k} with {steps:?}");
                let len = a.len().min(b.len());
                // SAFETY: both have `len` elements.
                let found = unsafe {
                    dots([a.as_ptr(), b.as_ptr(), a.as_ptr(), b.as_ptr()], b.as_ptr(), len)
                };
                assert_eq!(
                    found,
                    [&a, &b, &a, &b].map(|row| (0..len).map(|p| row[p] * b[p]).sum::<f32>())
                );
            }
        }
    }
}
