//! Matrices and vectors: a pointer and a shape, checked where they are used.

use std::ops::Range;

use vaddr::{Error, ErrorKind, Result, VPtr};

use crate::element::Real;
use crate::layout::Layout;
use crate::strided::Strided;

/// A row-major matrix in device memory, or a batch of them. It owns nothing.
///
/// A column-major matrix is the [`transposed`](Matrix::transposed) row-major one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Matrix<T> {
    pub(crate) ptr: VPtr<T>,
    /// As stored, before any transposition.
    pub(crate) stored: [usize; 2],
    pub(crate) leading: usize,
    pub(crate) is_transposed: bool,
    pub(crate) batch_stride: usize,
}

/// Evenly spaced elements of device memory. It owns nothing.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Vector<T> {
    ptr: VPtr<T>,
    pub(crate) len: usize,
    step: usize,
}

impl<T> Matrix<T> {
    /// `rows` rows of `columns` elements, one after another. In a batch, each matrix follows the last.
    pub fn new(ptr: impl Into<VPtr<T>>, rows: usize, columns: usize) -> Self {
        let (ptr, batch_stride) = (ptr.into(), rows.saturating_mul(columns));
        Self { ptr, stored: [rows, columns], leading: columns, is_transposed: false, batch_stride }
    }

    /// Sets the elements from the start of one stored row to the next, and the batch stride to match.
    pub fn with_leading_dimension(self, leading: usize) -> Self {
        Self { leading, batch_stride: self.stored[0].saturating_mul(leading), ..self }
    }

    /// Sets the elements from one matrix of a batch to the next. With 0, an input is used for all.
    pub fn with_batch_stride(self, batch_stride: usize) -> Self {
        Self { batch_stride, ..self }
    }

    /// The same memory, with rows and columns exchanged.
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// Rows and columns, after any transposition.
    pub(crate) fn shape(&self) -> [usize; 2] {
        let [rows, columns] = self.stored;
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }

    /// From one row to the next and from one column to the next, after any transposition.
    pub(crate) fn strides(&self) -> [usize; 2] {
        if self.is_transposed { [1, self.leading] } else { [self.leading, 1] }
    }
}

impl<T: Real> Matrix<T> {
    /// Checks the shape. Strides along axes of length 1 are unused, and get values that every library accepts.
    pub(crate) fn normalised(mut self, count: usize) -> Result<Self> {
        let [rows, columns] = self.stored;
        if rows <= 1 {
            self.leading = columns;
        }
        if self.leading < columns {
            let leading = self.leading;
            return Err(Error::invalid(format!(
                "rows of {columns} elements cannot start {leading} apart"
            )));
        }
        Ok(Self { batch_stride: if count > 1 { self.batch_stride } else { 0 }, ..self })
    }

    /// Some rows, after any transposition.
    pub(crate) fn rows(mut self, rows: Range<usize>) -> Self {
        self.stored[usize::from(self.is_transposed)] = rows.len();
        Self { ptr: self.ptr + rows.start * self.strides()[0], ..self }
    }

    /// Matrices of the same shape and transposition at `ptr`, with no gaps.
    pub(crate) fn packed_at(self, ptr: VPtr<T>) -> Self {
        Self { is_transposed: self.is_transposed, ..Self::new(ptr, self.stored[0], self.stored[1]) }
    }

    /// The batch as stored.
    pub(crate) fn strided(&self, count: usize) -> Result<Strided<T>> {
        let [rows, columns] = self.stored;
        strided(self.ptr, [(count, self.batch_stride), (rows, self.leading), (columns, 1)])
    }
}

impl<T> Vector<T> {
    /// `len` elements, one after another.
    pub fn new(ptr: impl Into<VPtr<T>>, len: usize) -> Self {
        Self { ptr: ptr.into(), len, step: 1 }
    }

    /// Sets the distance between elements, which must be at least 1.
    pub fn with_step(self, step: usize) -> Self {
        Self { step, ..self }
    }

    pub(crate) fn column(self) -> Matrix<T> {
        Matrix::new(self.ptr, self.len, 1).with_leading_dimension(self.step)
    }
}

impl<T: Real> Vector<T> {
    pub(crate) fn strided(&self) -> Result<Strided<T>> {
        if self.step == 0 {
            return Err(Error::invalid("a vector's step cannot be 0"));
        }
        strided(self.ptr, [(self.len, self.step)])
    }
}

/// Refuses lengths and strides whose extent overflows.
fn strided<T, const RANK: usize>(
    start: VPtr<T>,
    axes: [(usize, usize); RANK],
) -> Result<Strided<T>> {
    let shape = axes.map(|(len, _)| len);
    Layout::dense(&shape)?;
    let axes = axes.map(|(len, stride)| (len, if len > 1 { stride } else { 0 }));
    let reach = |total: usize, &(len, stride): &(usize, usize)| {
        total.checked_add(len.saturating_sub(1).checked_mul(stride)?)
    };
    if axes.iter().try_fold(1, reach).is_none_or(|extent| extent > isize::MAX as usize) {
        let strides = axes.map(|(_, stride)| stride);
        let message = format!("lengths {shape:?} with strides {strides:?} reach beyond any memory");
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    Ok(Strided {
        start,
        layout: Layout::from_axes(axes.map(|(len, stride)| (len, stride as isize)), 0),
    })
}
