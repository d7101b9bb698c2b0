//! BLAS, on the tensor crate's engines. Each routine has a form for `f32` and one for `f64`.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use vaddr::{Error, Result, VAddr};
use vaddr_tensor::{Matrix, Real, Vector};

use crate::status::{guard, produce};
use crate::stream::{blas_of, vaddr_stream};
use crate::vaddr_t;

/// A matrix as the caller gives it: its address, whether it is transposed, and the steps between its rows and between
/// the matrices of a batch.
type Given = (vaddr_t, c_int, u64, u64);

/// A count beyond the host's is beyond any memory too, which the routine then says.
fn elements(count: u64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}

/// `shape` is the one after any transposition.
fn matrix<T>((addr, transpose, leading, stride): Given, shape: [u64; 2]) -> Result<Matrix<T>> {
    let [rows, columns] = shape.map(elements);
    let stored = |rows, columns| {
        let matrix = Matrix::new(VAddr::new(addr).cast::<T>(), rows, columns);
        matrix.with_leading_dimension(elements(leading)).with_batch_stride(elements(stride))
    };
    match transpose {
        0 => Ok(stored(rows, columns)),
        1 => Ok(stored(columns, rows).transposed()),
        _ => Err(Error::invalid(format!("a transpose is 0 or 1, not {transpose}"))),
    }
}

fn vector<T>(addr: vaddr_t, len: u64, step: u64) -> Vector<T> {
    Vector::new(VAddr::new(addr).cast::<T>(), elements(len)).with_step(elements(step))
}

fn gemm<T: Real>(
    stream: Option<&vaddr_stream>,
    [count, m, n, k]: [u64; 4],
    [alpha, beta]: [T; 2],
    [a, b, c]: [Given; 3],
) -> c_int {
    guard(|| {
        let [a, b, c] = [matrix(a, [m, k])?, matrix(b, [k, n])?, matrix(c, [m, n])?];
        blas_of(stream)?.gemm_batched(elements(count), alpha, a, b, beta, c)
    })
}

fn gemv<T: Real>(
    stream: Option<&vaddr_stream>,
    [m, n]: [u64; 2],
    [alpha, beta]: [T; 2],
    a: Given,
    [(x, x_step), (y, y_step)]: [(vaddr_t, u64); 2],
) -> c_int {
    let [rows, columns] = if a.1 == 0 { [m, n] } else { [n, m] };
    let (x, y) = (vector(x, columns, x_step), vector(y, rows, y_step));
    guard(|| blas_of(stream)?.gemv(alpha, matrix(a, [rows, columns])?, x, beta, y))
}

/// C = alpha * op(A) * op(B) + beta * C, where C is m by n and op(A) is m by k. Where beta is 0, C need not hold numbers.
///
/// In all BLAS routines, matrices are row-major, a transpose is 0 or 1, and counts, leading dimensions, strides and steps
/// are in elements. Every operand is checked in full before anything is queued. An input may overlap the output.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_sgemm(
    stream: Option<&vaddr_stream>,
    transpose_a: c_int,
    transpose_b: c_int,
    m: u64,
    n: u64,
    k: u64,
    alpha: f32,
    a: vaddr_t,
    lda: u64,
    b: vaddr_t,
    ldb: u64,
    beta: f32,
    c: vaddr_t,
    ldc: u64,
) -> c_int {
    gemm(
        stream,
        [1, m, n, k],
        [alpha, beta],
        [(a, transpose_a, lda, 0), (b, transpose_b, ldb, 0), (c, 0, ldc, 0)],
    )
}

/// vaddr_sgemm in double precision.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_dgemm(
    stream: Option<&vaddr_stream>,
    transpose_a: c_int,
    transpose_b: c_int,
    m: u64,
    n: u64,
    k: u64,
    alpha: f64,
    a: vaddr_t,
    lda: u64,
    b: vaddr_t,
    ldb: u64,
    beta: f64,
    c: vaddr_t,
    ldc: u64,
) -> c_int {
    gemm(
        stream,
        [1, m, n, k],
        [alpha, beta],
        [(a, transpose_a, lda, 0), (b, transpose_b, ldb, 0), (c, 0, ldc, 0)],
    )
}

/// vaddr_sgemm for `count` matrices of each operand, which start a stride apart. An input with a stride of 0 serves all.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_sgemm_strided_batched(
    stream: Option<&vaddr_stream>,
    transpose_a: c_int,
    transpose_b: c_int,
    m: u64,
    n: u64,
    k: u64,
    alpha: f32,
    a: vaddr_t,
    lda: u64,
    stride_a: u64,
    b: vaddr_t,
    ldb: u64,
    stride_b: u64,
    beta: f32,
    c: vaddr_t,
    ldc: u64,
    stride_c: u64,
    count: u64,
) -> c_int {
    let operands =
        [(a, transpose_a, lda, stride_a), (b, transpose_b, ldb, stride_b), (c, 0, ldc, stride_c)];
    gemm(stream, [count, m, n, k], [alpha, beta], operands)
}

/// vaddr_sgemm_strided_batched in double precision.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_dgemm_strided_batched(
    stream: Option<&vaddr_stream>,
    transpose_a: c_int,
    transpose_b: c_int,
    m: u64,
    n: u64,
    k: u64,
    alpha: f64,
    a: vaddr_t,
    lda: u64,
    stride_a: u64,
    b: vaddr_t,
    ldb: u64,
    stride_b: u64,
    beta: f64,
    c: vaddr_t,
    ldc: u64,
    stride_c: u64,
    count: u64,
) -> c_int {
    let operands =
        [(a, transpose_a, lda, stride_a), (b, transpose_b, ldb, stride_b), (c, 0, ldc, stride_c)];
    gemm(stream, [count, m, n, k], [alpha, beta], operands)
}

/// y = alpha * op(A) * x + beta * y, where A itself is m by n. A step is at least 1.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_sgemv(
    stream: Option<&vaddr_stream>,
    transpose: c_int,
    m: u64,
    n: u64,
    alpha: f32,
    a: vaddr_t,
    lda: u64,
    x: vaddr_t,
    incx: u64,
    beta: f32,
    y: vaddr_t,
    incy: u64,
) -> c_int {
    gemv(stream, [m, n], [alpha, beta], (a, transpose, lda, 0), [(x, incx), (y, incy)])
}

/// vaddr_sgemv in double precision.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_dgemv(
    stream: Option<&vaddr_stream>,
    transpose: c_int,
    m: u64,
    n: u64,
    alpha: f64,
    a: vaddr_t,
    lda: u64,
    x: vaddr_t,
    incx: u64,
    beta: f64,
    y: vaddr_t,
    incy: u64,
) -> c_int {
    gemv(stream, [m, n], [alpha, beta], (a, transpose, lda, 0), [(x, incx), (y, incy)])
}

/// y = alpha * x + y.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_saxpy(
    stream: Option<&vaddr_stream>,
    n: u64,
    alpha: f32,
    x: vaddr_t,
    incx: u64,
    y: vaddr_t,
    incy: u64,
) -> c_int {
    guard(|| blas_of(stream)?.axpy(alpha, vector(x, n, incx), vector(y, n, incy)))
}

/// vaddr_saxpy in double precision.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_daxpy(
    stream: Option<&vaddr_stream>,
    n: u64,
    alpha: f64,
    x: vaddr_t,
    incx: u64,
    y: vaddr_t,
    incy: u64,
) -> c_int {
    guard(|| blas_of(stream)?.axpy(alpha, vector(x, n, incx), vector(y, n, incy)))
}

/// x = alpha * x.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_sscal(
    stream: Option<&vaddr_stream>,
    n: u64,
    alpha: f32,
    x: vaddr_t,
    incx: u64,
) -> c_int {
    guard(|| blas_of(stream)?.scal(alpha, vector(x, n, incx)))
}

/// vaddr_sscal in double precision.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_dscal(
    stream: Option<&vaddr_stream>,
    n: u64,
    alpha: f64,
    x: vaddr_t,
    incx: u64,
) -> c_int {
    guard(|| blas_of(stream)?.scal(alpha, vector(x, n, incx)))
}

/// The sum of the products of x and y. The call waits for the result, and reports queued failures as a read does.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_sdot(
    stream: Option<&vaddr_stream>,
    n: u64,
    x: vaddr_t,
    incx: u64,
    y: vaddr_t,
    incy: u64,
    out: Option<&mut MaybeUninit<f32>>,
) -> c_int {
    produce(out, || blas_of(stream)?.dot(vector(x, n, incx), vector(y, n, incy)))
}

/// vaddr_sdot in double precision.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_ddot(
    stream: Option<&vaddr_stream>,
    n: u64,
    x: vaddr_t,
    incx: u64,
    y: vaddr_t,
    incy: u64,
    out: Option<&mut MaybeUninit<f64>>,
) -> c_int {
    produce(out, || blas_of(stream)?.dot(vector(x, n, incx), vector(y, n, incy)))
}

/// The sum of the magnitudes of x. The call waits as vaddr_sdot does.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_sasum(
    stream: Option<&vaddr_stream>,
    n: u64,
    x: vaddr_t,
    incx: u64,
    out: Option<&mut MaybeUninit<f32>>,
) -> c_int {
    produce(out, || blas_of(stream)?.asum(vector(x, n, incx)))
}

/// vaddr_sasum in double precision.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_dasum(
    stream: Option<&vaddr_stream>,
    n: u64,
    x: vaddr_t,
    incx: u64,
    out: Option<&mut MaybeUninit<f64>>,
) -> c_int {
    produce(out, || blas_of(stream)?.asum(vector(x, n, incx)))
}
