//! The BLAS routines. Each checks all of every operand before it queues anything.

use vaddr::{Allocation, Error, ErrorKind, Result};

use crate::context::Context;
use crate::element::Real;
use crate::engines::Product;
use crate::kernels::{Map, Reduce, Source};
use crate::matrix::{Matrix, Vector};
use crate::shortage::blame;
use crate::strided::Strided;

/// A copy of an operand, and the memory that holds it.
type Copied<T> = (Strided<T>, Allocation<T>);

/// # BLAS
///
/// All of these fail with the errors of [`Device::resolve`](vaddr::Device::resolve) if an operand does not lie in one
/// allocation of this device, with `InvalidInput` if shapes do not match, and with `TooLarge` if a size
/// overflows. An input may overlap the output: it is then copied first. As in reference BLAS, an `alpha` of 0 leaves the
/// inputs of a product or of `axpy` unread.
///
/// A call that does not fit the device's [room](vaddr::Device::room) runs by parts, and gives the same bits. Products by
/// CLBlast or cuBLAS are the exception, and fail with `OutOfMemory` or `TooLarge`.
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
        let routine = if count == 1 { "gemm" } else { "gemm_strided_batched" };
        let names = ["matrix a", "matrix b", "matrix c"];
        self.product(routine, names, Product { count, alpha, a, b, beta, c })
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
        let product = Product { count: 1, alpha, a, b: x.column(), beta, c: y.column() };
        self.product("gemv", ["matrix a", "vector x", "vector y"], product)
    }

    /// `y = alpha * x + y`.
    pub fn axpy<T: Real>(&self, alpha: T, x: Vector<T>, y: Vector<T>) -> Result<()> {
        let [x, y] = self.checked_pair(x, y)?;
        if alpha == T::ZERO || y.layout.len() == 0 {
            return Ok(());
        }
        let add = |[copy]: [Option<Copied<T>>; 1]| {
            let x = copy.as_ref().map_or(x, |(elements, _)| *elements);
            self.map(y, Map::AddScaled(alpha), y, Source::Elements(x))
        };
        let added = self.copy_overlapping([x], y).and_then(add);
        added.map_err(|error| blame(error, "axpy", &[("vector x", x), ("vector y", y)]))
    }

    /// `x = alpha * x`.
    pub fn scal<T: Real>(&self, alpha: T, x: Vector<T>) -> Result<()> {
        let x = self.checked(x.strided(), "vector x")?;
        self.scale(x, alpha).map_err(|error| blame(error, "scal", &[("vector x", x)]))
    }

    /// The sum of the products of `x` and `y`. Waits for the result.
    pub fn dot<T: Real>(&self, x: Vector<T>, y: Vector<T>) -> Result<T> {
        let [x, y] = self.checked_pair(x, y)?;
        let total = self.total(Reduce::SumOfProducts, [x, y]);
        total.map_err(|error| blame(error, "dot", &[("vector x", x), ("vector y", y)]))
    }

    /// The sum of the magnitudes of `x`. Waits for the result.
    pub fn asum<T: Real>(&self, x: Vector<T>) -> Result<T> {
        let x = self.checked(x.strided(), "vector x")?;
        let total = self.total(Reduce::SumOfMagnitudes, [x; 2]);
        total.map_err(|error| blame(error, "asum", &[("vector x", x)]))
    }
}

impl Context {
    /// Checks and runs a product whose shapes match. Errors call its operands by `names`.
    fn product<T: Real>(&self, routine: &str, names: [&str; 3], given: Product<T>) -> Result<()> {
        let checked = |matrix: Matrix<T>, name| {
            let matrix = matrix.normalised(given.count).map_err(|error| error.context(name))?;
            Ok::<_, Error>((matrix, (name, self.checked(matrix.strided(given.count), name)?)))
        };
        let ((a, left), (b, right), (c, out)) =
            (checked(given.a, names[0])?, checked(given.b, names[1])?, checked(given.c, names[2])?);
        self.checked_product(Product { a, b, c, ..given }, [left.1, right.1], out.1)
            .map_err(|error| blame(error, routine, &[left, right, out]))
    }

    fn checked_product<T: Real>(
        &self,
        product: Product<T>,
        inputs: [Strided<T>; 2],
        out: Strided<T>,
    ) -> Result<()> {
        let Product { count, alpha, a, b, beta, c } = product;
        if out.layout.len() == 0 {
            return Ok(());
        }
        check_batch_is_disjoint(&c, count)?;
        if a.shape()[1] == 0 || alpha == T::ZERO {
            if beta == T::ZERO {
                return self.assign(out, Source::Scalar(T::ZERO));
            }
            return self.scale(out, beta);
        }
        let copies = self.copy_overlapping(inputs, out)?;
        let [a, b] = [(a, &copies[0]), (b, &copies[1])].map(|(input, copy)| {
            copy.as_ref().map_or(input, |(_, memory)| input.packed_at(memory.ptr()))
        });
        let [a, b, c] = if c.is_transposed { [b, a, c].map(Matrix::transposed) } else { [a, b, c] };
        self.multiply(Product { a, b, c, ..product })
    }

    /// A factor of 1 keeps every bit, where a product could flush a subnormal number or change a NaN.
    fn scale<T: Real>(&self, x: Strided<T>, factor: T) -> Result<()> {
        if factor == T::ONE {
            return Ok(());
        }
        self.map(x, Map::Multiply, x, Source::Scalar(factor))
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

    /// Dense copies of the inputs whose extents overlap that of `out`. No operand is empty.
    fn copy_overlapping<T: Real, const COUNT: usize>(
        &self,
        inputs: [Strided<T>; COUNT],
        out: Strided<T>,
    ) -> Result<[Option<Copied<T>>; COUNT]> {
        let (mut copies, written) = ([const { None }; COUNT], out.addresses());
        let overlaps = |input: &Strided<T>| {
            let read = input.addresses();
            read.start < written.end && written.start < read.end
        };
        if !inputs.iter().any(overlaps) {
            return Ok(copies);
        }
        let copy_bytes = |input: Strided<T>| {
            if overlaps(&input) { input.layout.len() as u64 * size_of::<T>() as u64 } else { 0 }
        };
        let mut windows = Vec::from_iter(inputs.iter().chain([&out]).map(Strided::addresses));
        let fits = self.holds(&mut windows, &inputs.map(copy_bytes));
        for (copy, input) in copies.iter_mut().zip(inputs).filter(|(_, input)| overlaps(input)) {
            *copy = Some(self.dense_copy(input, fits)?);
        }
        Ok(copies)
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
