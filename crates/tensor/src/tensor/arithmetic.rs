//! Operations that make a new tensor.

use vaddr::{Error, Result};

use super::Tensor;
use crate::context::Context;
use crate::element::{Element, Real};
use crate::kernels::{Map, Reduce, Source};
use crate::layout::{Layout, common_shape};
use crate::matrix::Matrix;
use crate::strided::Strided;

/// The other side of an elementwise operation: a `&Tensor`, or one number.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a, T: Element>(Given<'a, T>);

#[derive(Clone, Copy, Debug)]
enum Given<'a, T: Element> {
    Tensor(&'a Tensor<T>),
    Scalar(T),
}

impl<'a, T: Element> From<&'a Tensor<T>> for Operand<'a, T> {
    fn from(tensor: &'a Tensor<T>) -> Self {
        Self(Given::Tensor(tensor))
    }
}

impl<T: Element> From<T> for Operand<'_, T> {
    fn from(scalar: T) -> Self {
        Self(Given::Scalar(scalar))
    }
}

impl<T: Element> Operand<'_, T> {
    pub(super) fn source(&self, context: &Context, shape: &[usize]) -> Result<Source<T>> {
        match self.0 {
            Given::Tensor(tensor) => {
                context.check_same_device(&tensor.context)?;
                tensor.broadcast_elements(shape).map(Source::Elements)
            }
            Given::Scalar(scalar) => Ok(Source::Scalar(scalar)),
        }
    }
}

macro_rules! elementwise {
    ($($(#[$doc:meta])* $name:ident: $op:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name<'o>(&self, other: impl Into<Operand<'o, T>>) -> Result<Self> {
            self.combined(Map::$op, other.into())
        }
    )*};
}

impl<T: Element> Tensor<T> {
    elementwise! {
        /// The sums, with both sides broadcast to one shape.
        add: Add,
        /// The differences, with both sides broadcast to one shape.
        sub: Subtract,
        /// The products, with both sides broadcast to one shape.
        mul: Multiply,
        /// The quotients, with both sides broadcast to one shape.
        div: Divide,
        /// The larger of each pair, with both sides broadcast to one shape.
        maximum: Maximum,
        /// The smaller of each pair, with both sides broadcast to one shape.
        minimum: Minimum,
    }

    /// The sums along `axis`, without that axis.
    pub fn sum(&self, axis: usize) -> Result<Self> {
        match self.layout.axis_len(axis)? {
            0 => Self::zeros(&self.context, self.layout.without(axis).shape()),
            _ => self.reduced(Reduce::Sum, axis),
        }
    }

    /// The largest elements along `axis`, without that axis, which must not be empty.
    pub fn max(&self, axis: usize) -> Result<Self> {
        match self.layout.axis_len(axis)? {
            0 => Err(Error::invalid(format!(
                "axis {axis} of the shape {:?} has no largest element",
                self.shape()
            ))),
            _ => self.reduced(Reduce::Maximum, axis),
        }
    }

    fn broadcast_elements(&self, shape: &[usize]) -> Result<Strided<T>> {
        Ok(Strided { layout: self.layout.broadcast(shape)?, ..self.elements()? })
    }

    fn combined(&self, op: Map<T>, other: Operand<'_, T>) -> Result<Self> {
        let common = match other.0 {
            Given::Tensor(other) => common_shape(self.shape(), other.shape())?,
            Given::Scalar(_) => self.layout,
        };
        let (a, b) = (
            self.broadcast_elements(common.shape())?,
            other.source(&self.context, common.shape())?,
        );
        let result = Self::unfilled(&self.context, common.shape())?;
        self.context.map(result.elements()?, op, a, b)?;
        Ok(result)
    }

    fn reduced(&self, op: Reduce, axis: usize) -> Result<Self> {
        let result = Self::unfilled(&self.context, self.layout.without(axis).shape())?;
        if !result.is_empty() {
            self.context.reduce(result.ptr()?, op, [self.elements()?; 2], axis)?;
        }
        Ok(result)
    }
}

impl<T: Real> Tensor<T> {
    /// The matrix product over the last two axes, as NumPy's `matmul`: other axes are broadcast, and a
    /// tensor of one axis is a row on the left and a column on the right.
    ///
    /// An operand whose strides BLAS cannot express is copied for the product.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        self.context.check_same_device(&other.context)?;
        let mismatch = || {
            Error::invalid(format!(
                "the shapes {:?} and {:?} have no matrix product",
                self.shape(),
                other.shape()
            ))
        };
        let (a, b) = (self.layout, other.layout);
        let (a_is_row, b_is_column) = (a.shape().len() == 1, b.shape().len() == 1);
        let a = Layout::from_axes(a_is_row.then_some((1, 0)).into_iter().chain(a.axes()), a.offset);
        let b = Layout::from_axes(b.axes().chain(b_is_column.then_some((1, 0))), b.offset);
        let (a_batch, &[m, k]) = a.shape().split_last_chunk().ok_or_else(mismatch)?;
        let (b_batch, &[depth, n]) = b.shape().split_last_chunk().ok_or_else(mismatch)?;
        if k != depth {
            return Err(mismatch());
        }
        let batch = common_shape(a_batch, b_batch).map_err(|_| mismatch())?;

        let kept = [(!a_is_row).then_some(m), (!b_is_column).then_some(n)].into_iter().flatten();
        let shape: Vec<usize> = batch.shape().iter().copied().chain(kept).collect();
        if k == 0 || shape.contains(&0) {
            return Self::zeros(&self.context, &shape);
        }
        let result = Self::unfilled(&self.context, &shape)?;
        let (a, _a_copy) = self.as_batch(a.broadcast(&[batch.shape(), &[m, k]].concat())?)?;
        let (b, _b_copy) = other.as_batch(b.broadcast(&[batch.shape(), &[k, n]].concat())?)?;
        self.context.gemm_batched(
            batch.len(),
            T::ONE,
            a,
            b,
            T::ZERO,
            Matrix::new(result.ptr()?, m, n),
        )?;
        Ok(result)
    }

    /// The matrices that `layout` picks, with the copy that holds them if one was needed.
    fn as_batch(&self, layout: Layout) -> Result<(Matrix<T>, Option<Self>)> {
        let (batch, &[rows, columns]) = layout.shape().split_last_chunk().expect("it has matrices");
        let start = self.elements()?.start.offset(layout.offset as i64);
        let direct = layout.reshape(&[batch.iter().product(), rows, columns])?.and_then(|flat| {
            // The stride of an axis of length 1 is never used, so any value will do.
            let stride = |axis: usize, any| match flat.shape()[axis] {
                1 => Some(any),
                _ => usize::try_from(flat.strides()[axis]).ok(),
            };
            let as_stored = |[rows, columns]: [usize; 2], [down, across]: [usize; 2]| {
                let leading = stride(down, columns).filter(|&leading| leading >= columns)?;
                let matrix = Matrix::new(start, rows, columns).with_leading_dimension(leading);
                (stride(across, 1)? == 1).then_some(matrix.with_batch_stride(stride(0, 0)?))
            };
            as_stored([rows, columns], [1, 2])
                .or_else(|| Some(as_stored([columns, rows], [2, 1])?.transposed()))
        });
        if let Some(matrix) = direct {
            return Ok((matrix, None));
        }
        let copy = self.copied(layout)?;
        Ok((Matrix::new(copy.ptr()?, rows, columns), Some(copy)))
    }
}
