//! The operands of BLAS, and the choice of a routine by their type.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use vaddr_tensor::Vector;

use crate::pointer::Pointer;

/// A row-major matrix at a pointer. `leading` is the step between its rows, and `batch_stride` that between the matrices of a
/// batch. Both count elements, and by default leave no gaps.
#[pyclass(module = "vaddr", frozen)]
#[derive(Clone)]
pub struct Matrix {
    pub pointer: Pointer,
    stored: [usize; 2],
    leading: Option<usize>,
    batch_stride: Option<usize>,
    is_transposed: bool,
}

#[pymethods]
impl Matrix {
    #[new]
    #[pyo3(signature = (pointer, rows, columns, *, leading = None, batch_stride = None))]
    fn new(
        pointer: &Pointer,
        rows: usize,
        columns: usize,
        leading: Option<usize>,
        batch_stride: Option<usize>,
    ) -> Self {
        let (pointer, stored) = (pointer.clone(), [rows, columns]);
        Self { pointer, stored, leading, batch_stride, is_transposed: false }
    }

    /// The rows and the columns.
    #[getter]
    pub fn shape(&self) -> (usize, usize) {
        let [rows, columns] = self.stored;
        if self.is_transposed { (columns, rows) } else { (rows, columns) }
    }

    /// The transpose, on the same memory.
    #[getter(T)]
    fn transposed(&self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self.clone() }
    }
}

impl Matrix {
    pub fn typed<T>(&self) -> PyResult<vaddr_tensor::Matrix<T>> {
        let [rows, columns] = self.stored;
        let leading = self.leading.unwrap_or(columns);
        let matrix = vaddr_tensor::Matrix::new(self.pointer.addr()?.cast::<T>(), rows, columns)
            .with_leading_dimension(leading.max(usize::from(self.leading.is_none())))
            .with_batch_stride(self.batch_stride.unwrap_or(rows.saturating_mul(leading)));
        Ok(if self.is_transposed { matrix.transposed() } else { matrix })
    }
}

pub fn vector<T>(pointer: &Pointer, count: usize, step: usize) -> PyResult<Vector<T>> {
    Ok(Vector::new(pointer.addr()?.cast::<T>(), count).with_step(step))
}

/// Whether some operands are all `float64`, and not all `float32`.
pub fn is_double(py: Python<'_>, operands: &[&Pointer]) -> PyResult<bool> {
    let dtype = &operands[0].dtype;
    operands.iter().try_for_each(|it| dtype.check_same(py, &it.dtype))?;
    match (dtype.kind, dtype.len_bytes) {
        (b'f', len_bytes @ (4 | 8)) => Ok(len_bytes == 8),
        _ => Err(PyTypeError::new_err(format!(
            "BLAS takes float32 or float64, and not {}",
            dtype.bind(py)
        ))),
    }
}

/// Evaluates `$body` with `$real` as the type of the operands.
macro_rules! with_real {
    ($py:ident, $operands:expr, $real:ident => $body:expr) => {
        if $crate::blas::is_double($py, &$operands)? {
            type $real = f64;
            $body
        } else {
            type $real = f32;
            $body
        }
    };
}

pub(crate) use with_real;
