//! The description of a batch of products that every engine takes.

use std::any::TypeId;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use vaddr::{Access, BufferId, Error, Pinned, Result, Stream};

use crate::element::Real;
use crate::matrix::Matrix;
use crate::strided::Strided;

/// A product whose shapes match and are not empty. `c` is not transposed, and overlaps nothing.
#[derive(Clone, Copy)]
pub(crate) struct Product<T> {
    pub count: usize,
    pub alpha: T,
    pub a: Matrix<T>,
    pub b: Matrix<T>,
    pub beta: T,
    pub c: Matrix<T>,
}

/// `Shape` in `shape.cl`. Strides are by batch, row and column.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Shape {
    pub count: u64,
    pub m: u64,
    pub n: u64,
    pub k: u64,
    pub strides: [[u64; 3]; 3],
}

pub fn is_f32<T: Real>() -> bool {
    TypeId::of::<T>() == TypeId::of::<f32>()
}

impl<T: Real> Product<T> {
    /// The rows and columns of the result, and the length of each sum.
    pub fn sizes(&self) -> [usize; 3] {
        [self.c.shape()[0], self.c.shape()[1], self.a.shape()[1]]
    }

    pub fn shape(&self) -> Shape {
        let [m, n, k] = self.sizes().map(|size| size as u64);
        let strides = [self.a, self.b, self.c].map(|matrix| {
            [matrix.batch_stride, matrix.strides()[0], matrix.strides()[1]]
                .map(|stride| stride as u64)
        });
        Shape { count: self.count as u64, m, n, k, strides }
    }

    /// `a`, `b` and `c`, as stored.
    pub fn operands(&self) -> Result<[Strided<T>; 3]> {
        Ok([self.a.strided(self.count)?, self.b.strided(self.count)?, self.c.strided(self.count)?])
    }

    /// Some products of the batch, cut down to some rows and columns of the result and some terms of each sum.
    pub fn tile(&self, batch: Range<usize>, [rows, columns, terms]: [Range<usize>; 3]) -> Self {
        let block = |of: Matrix<T>, rows, columns| {
            let first = Matrix { ptr: of.ptr + batch.start * of.batch_stride, ..of };
            first.rows(rows).transposed().rows(columns).transposed()
        };
        Self {
            count: batch.len(),
            a: block(self.a, rows.clone(), terms.clone()),
            b: block(self.b, terms, columns.clone()),
            c: block(self.c, rows, columns),
            ..*self
        }
    }

    /// The same product with one column as its result, if it has one row or column. Then `c` may be transposed.
    pub fn as_column(&self) -> Option<Self> {
        let (Self { a, b, c, .. }, [m, n, _]) = (*self, self.sizes());
        let [b, a, c] = [a, b, c].map(Matrix::transposed);
        if n == 1 { Some(*self) } else { (m == 1).then_some(Self { a, b, c, ..*self }) }
    }

    /// Pins all of `a`, `b` and `c` for a library. `None` if an index would not fit its 32 bits.
    pub fn pin(&self, stream: &Stream) -> Result<Option<[Pinned; 3]>> {
        let pin = |matrix: Matrix<T>, access| {
            let (start, len) = matrix.strided(self.count)?.extent();
            let pinned = stream.pin(start, len, access)?;
            let end = pinned.offset() / size_of::<T>() as u64 + len as u64;
            Ok::<_, Error>((end <= i32::MAX as u64).then_some(pinned))
        };
        let extents @ [(a, a_len), (b, b_len), _] = self.operands()?.map(|it| it.extent());
        // Such an operand may be too large to pin, and our own kernels can take it by tiles.
        if extents.iter().any(|&(_, len)| len > i32::MAX as usize) {
            return Ok(None);
        }
        // A pinned part of a reserved range cannot move, so inputs that overlap are put in one buffer first.
        if a < b + b_len && b < a + a_len {
            let (start, end) = (a.min(b).addr(), (a + a_len).max(b + b_len).addr());
            drop(stream.pin(start, (end.get() - start.get()) as usize, Access::Read)?);
        }
        let inputs = (pin(self.a, Access::Read)?, pin(self.b, Access::Read)?);
        let (Some(a), Some(b)) = inputs else { return Ok(None) };
        self.forget_old_result(stream)?;
        Ok(pin(self.c, Access::ReadWrite)?.map(|c| [a, b, c]))
    }

    /// A pin brings spilled memory back, and a fill of it costs no transfer. The fill is made only where the pin is sure of room.
    fn forget_old_result(&self, stream: &Stream) -> Result<()> {
        let (device, operands) = (stream.device(), self.operands()?);
        let (start, len) = operands[2].extent();
        if self.beta == T::ZERO
            && operands[2].has_no_gaps()
            && device.resolve(start)?.buffer == BufferId::SPILLED
            && let room = device.room()
            && room.is_assured
            && room.holds(operands.map(|it| (it.extent().1 * size_of::<T>()) as u64))
        {
            stream.fill(start, T::ZERO, len)?;
        }
        Ok(())
    }
}
