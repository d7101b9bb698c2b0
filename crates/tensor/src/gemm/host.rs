//! The engine of the `cpu` device, as a host function.

use bytemuck::cast;
use vaddr::{ByValue, Grid};

use crate::element::Real;
use crate::engines::{Shape, is_f32};

/// Only `launch` in `method.rs` runs it.
pub(super) fn gemm<T: Real>(
    _: &Grid,
    ByValue(shape): ByValue<Shape>,
    alpha: T,
    a: *const T,
    b: *const T,
    beta: T,
    c: *mut T,
) {
    let [m, n, k] = [shape.m, shape.n, shape.k].map(|size| size as usize);
    #[cfg(target_arch = "x86_64")]
    if is_f32::<T>()
        && let Some(kernels) = super::x86::usable().next()
    {
        // SAFETY: `launch` stated the extents of this shape, which is not empty, and `c` is not transposed and overlaps nothing.
        return unsafe {
            (kernels.sgemm)(&shape, [alpha, beta].map(cast), [a, b, c].map(|start| start.cast()))
        };
    }
    let [in_a, in_b, in_c] = shape.strides.map(|strides| strides.map(|stride| stride as isize));
    macro_rules! multiply {
        ($gemm:path) => {
            for batch in 0..shape.count as isize {
                // SAFETY: `launch` stated the extents of this shape, and `c` overlaps nothing.
                unsafe {
                    let (a, b, c) = (
                        a.offset(batch * in_a[0]),
                        b.offset(batch * in_b[0]),
                        c.offset(batch * in_c[0]),
                    );
                    $gemm(
                        m,
                        k,
                        n,
                        cast(alpha),
                        a.cast(),
                        in_a[1],
                        in_a[2],
                        b.cast(),
                        in_b[1],
                        in_b[2],
                        cast(beta),
                        c.cast(),
                        in_c[1],
                        in_c[2],
                    );
                }
            }
        };
    }
    if is_f32::<T>() { multiply!(matrixmultiply::sgemm) } else { multiply!(matrixmultiply::dgemm) }
}
