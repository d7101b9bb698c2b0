//! The BLAS routines. Each checks all of every operand before it queues anything.

use vaddr::{Allocation, Error, ErrorKind, Result};

use crate::context::Context;
use crate::element::Real;
use crate::gemm::Product;
use crate::kernels::{Map, Reduce, Source};
use crate::layout::Layout;
use crate::matrix::{Matrix, Vector};
use crate::strided::Strided;

/// # BLAS
///
/// All of these fail with the errors of [`Device::resolve`](vaddr::Device::resolve) if an operand does not lie in one
/// allocation of this device, with `InvalidInput` if shapes do not match, and with `TooLarge` if a size
/// overflows. An input may overlap the output: it is then copied first. As in reference BLAS, an `alpha` of 0 leaves the
/// inputs of a product or of `axpy` unread.
///
/// ```
/// use vaddr_tensor::{Context, Matrix, Vector};
///
/// let context = Context::open("cpu")?;
/// let p = context.stream().upload(&[1.0f32, 2.0, 3.0, 4.0, 0.0, 0.0, 0.0, 0.0])?;
/// let (a, c) = (Matrix::new(p.ptr(), 2, 2), Matrix::new(&p + 4, 2, 2));
/// context.gemm(1.0, a, a.transposed(), 0.0, c)?;
/// assert_eq!(context.asum(Vector::new(&p + 4, 4))?, 5.0 + 11.0 + 11.0 + 25.0);
/// # Ok::<(), vaddr::Error>(())
/// ```
impl Context {
    /// `c = alpha * a * b + beta * c`. Where `beta` is 0, `c` need not hold numbers before.
    pub fn gemm<T: Real>(
        &self,
        alpha: T,
        a: Matrix<T>,
        b: Matrix<T>,
        beta: T,
        c: Matrix<T>,
    ) -> Result<()> {
        self.gemm_batched(1, alpha, a, b, beta, c)
    }

    /// [`Context::gemm`] for `count` matrices of each operand. Those of `c` must not overlap.
    pub fn gemm_batched<T: Real>(
        &self,
        count: usize,
        alpha: T,
        a: Matrix<T>,
        b: Matrix<T>,
        beta: T,
        c: Matrix<T>,
    ) -> Result<()> {
        let ([m, k], [depth, n]) = (a.shape(), b.shape());
        if k != depth || c.shape() != [m, n] {
            let [a, b, c] = [a, b, c].map(|matrix| matrix.shape());
            return Err(Error::invalid(format!("the product of {a:?} and {b:?} cannot be {c:?}")));
        }
        let checked = |matrix: Matrix<T>, name| {
            let matrix = matrix.normalised(count).map_err(|error| error.context(name))?;
            Ok::<_, Error>((matrix, self.checked(matrix.strided(count), name)?))
        };
        let ((a, _), (b, _), (c, out)) =
            (checked(a, "matrix a")?, checked(b, "matrix b")?, checked(c, "matrix c")?);
        if out.layout.len() == 0 {
            return Ok(());
        }
        check_batch_is_disjoint(&c, count)?;
        if k == 0 || alpha == T::ZERO {
            if beta == T::ZERO {
                return self.assign(out, Source::Scalar(T::ZERO));
            }
            return self.scale(out, beta);
        }
        let apart = |input: Matrix<T>| {
            let copy = self.copy_if_overlapping(input.strided(count)?, out)?;
            let input = copy.as_ref().map_or(input, |copy| Matrix {
                is_transposed: input.is_transposed,
                ..Matrix::new(copy.ptr(), input.stored[0], input.stored[1])
            });
            Ok::<_, Error>((input, copy))
        };
        let ((a, _a_copy), (b, _b_copy)) = (apart(a)?, apart(b)?);
        let [a, b, c] = if c.is_transposed { [b, a, c].map(Matrix::transposed) } else { [a, b, c] };
        self.0.gemm.run(self.stream(), &self.0.kernels, &Product { count, alpha, a, b, beta, c })
    }

    /// `y = alpha * a * x + beta * y`. Where `beta` is 0, `y` need not hold numbers before. Where `x` is empty, `y` stays as it is.
    pub fn gemv<T: Real>(
        &self,
        alpha: T,
        a: Matrix<T>,
        x: Vector<T>,
        beta: T,
        y: Vector<T>,
    ) -> Result<()> {
        if a.shape() != [y.len, x.len] {
            let (shape, x, y) = (a.shape(), x.len, y.len);
            return Err(Error::invalid(format!(
                "the product of {shape:?} and [{x}] cannot be [{y}]"
            )));
        }
        self.checked(x.strided(), "vector x").and(self.checked(y.strided(), "vector y"))?;
        let beta = if x.len == 0 { T::ONE } else { beta };
        self.gemm(alpha, a, x.column(), beta, y.column())
    }

    /// `y = alpha * x + y`.
    pub fn axpy<T: Real>(&self, alpha: T, x: Vector<T>, y: Vector<T>) -> Result<()> {
        let [mut x, y] = self.checked_pair(x, y)?;
        if alpha == T::ZERO {
            return Ok(());
        }
        let copy = self.copy_if_overlapping(x, y)?;
        if let Some(copy) = &copy {
            x = Strided { start: copy.ptr(), layout: Layout::dense(x.layout.shape())? };
        }
        self.map(y, Map::AddScaled(alpha), y, Source::Elements(x))
    }

    /// `x = alpha * x`.
    pub fn scal<T: Real>(&self, alpha: T, x: Vector<T>) -> Result<()> {
        self.scale(self.checked(x.strided(), "vector x")?, alpha)
    }

    /// The sum of the products of `x` and `y`. Waits for the result.
    pub fn dot<T: Real>(&self, x: Vector<T>, y: Vector<T>) -> Result<T> {
        self.total(Reduce::SumOfProducts, self.checked_pair(x, y)?)
    }

    /// The sum of the magnitudes of `x`. Waits for the result.
    pub fn asum<T: Real>(&self, x: Vector<T>) -> Result<T> {
        self.total(Reduce::SumOfMagnitudes, [self.checked(x.strided(), "vector x")?; 2])
    }
}

impl Context {
    /// A factor of 1 keeps every bit, where a product could flush a subnormal number or change a NaN.
    fn scale<T: Real>(&self, x: Strided<T>, factor: T) -> Result<()> {
        if factor == T::ONE {
            return Ok(());
        }
        self.map(x, Map::Multiply, x, Source::Scalar(factor))
    }

    fn total<T: Real>(&self, op: Reduce, inputs: [Strided<T>; 2]) -> Result<T> {
        if inputs[0].layout.len() == 0 {
            return Ok(T::ZERO);
        }
        let total = self.stream().allocate(1)?;
        self.reduce(total.ptr(), op, inputs, 0)?;
        self.stream().get(&total)
    }

    fn checked_pair<T: Real>(&self, x: Vector<T>, y: Vector<T>) -> Result<[Strided<T>; 2]> {
        if x.len != y.len {
            return Err(Error::invalid(format!("x has {} elements, and y has {}", x.len, y.len)));
        }
        Ok([self.checked(x.strided(), "vector x")?, self.checked(y.strided(), "vector y")?])
    }

    /// Checks an operand's range, so that an error can name the operand. Safety does not depend on this,
    /// because each launch or pin checks again.
    fn checked<T: Real>(&self, operand: Result<Strided<T>>, name: &str) -> Result<Strided<T>> {
        let check = |operand: Strided<T>| {
            if operand.layout.len() == 0 {
                return Ok(operand);
            }
            let (start, len) = operand.extent();
            self.device().check_range(start, len)?;
            if !start.addr().get().is_multiple_of(size_of::<T>() as u64) {
                let message = format!("{start} is not aligned to {} bytes", size_of::<T>());
                return Err(Error::new(ErrorKind::Misaligned, message));
            }
            Ok(operand)
        };
        operand.and_then(check).map_err(|error| error.context(name))
    }

    /// A dense copy of `input`, if its extent overlaps that of `out`.
    fn copy_if_overlapping<T: Real>(
        &self,
        input: Strided<T>,
        out: Strided<T>,
    ) -> Result<Option<Allocation<T>>> {
        if input.layout.len() == 0 {
            return Ok(None);
        }
        let ((first, first_len), (second, second_len)) = (input.extent(), out.extent());
        if first >= second + second_len || second >= first + first_len {
            return Ok(None);
        }
        let copy = self.stream().allocate(input.layout.len())?;
        let dense = Strided { start: copy.ptr(), layout: Layout::dense(input.layout.shape())? };
        self.assign(dense, Source::Elements(input))?;
        Ok(Some(copy))
    }
}

/// The matrices either follow each other, or stand side by side within the rows' spacing.
fn check_batch_is_disjoint<T>(c: &Matrix<T>, count: usize) -> Result<()> {
    let ([rows, columns], stride) = (c.stored, c.batch_stride);
    let follow = stride >= (rows - 1) * c.leading + columns;
    let side_by_side = stride >= columns && c.leading >= (count - 1) * stride + columns;
    if count == 1 || follow || side_by_side {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "matrix c: results of {:?} with rows {} apart may overlap if they start {stride} apart",
        c.stored, c.leading
    )))
}
