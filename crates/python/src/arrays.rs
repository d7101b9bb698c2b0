//! Element types, and NumPy arrays as bytes. `python/vaddr/_arrays.py` converts whatever is not yet the right array.

use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::prelude::*;
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};
use smallvec::SmallVec;

pub type Array<'py> = Bound<'py, PyUntypedArray>;

/// Stands for the kind of `ml_dtypes.bfloat16`, which NumPy takes for plain bytes.
pub const BFLOAT: u8 = b'E';

/// An element type that is plain bytes in the host's order.
pub struct Dtype {
    descr: Py<PyArrayDescr>,
    /// NumPy's letter, or [`BFLOAT`].
    pub kind: u8,
    pub len_bytes: usize,
}

fn helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("vaddr._arrays")
}

/// Only the attribute looks into the fields of a struct.
fn is_native(descr: &Bound<'_, PyArrayDescr>) -> PyResult<bool> {
    if descr.has_fields() {
        descr.getattr("isnative")?.is_truthy()
    } else {
        Ok(descr.is_native_byteorder() != Some(false))
    }
}

impl Dtype {
    /// The bytes of a Python number that this type holds as NumPy would, without the cost of an array.
    pub fn bytes_of_number(&self, value: &Bound<'_, PyAny>) -> Option<SmallVec<[u8; 8]>> {
        let is_integer = value.is_exact_instance_of::<PyInt>();
        let float = || {
            (value.is_exact_instance_of::<PyFloat>()).then(|| value.extract::<f64>().ok()).flatten()
        };
        let small =
            || is_integer.then(|| value.extract::<u8>().ok().filter(|&it| it < 128)).flatten();
        let bytes = |bytes: &[u8]| SmallVec::from_slice(bytes);
        match (self.kind, self.len_bytes) {
            // NumPy warns of an overflow.
            (b'f', 4) => float()
                .or(small().map(f64::from))
                .map(|it| it as f32)
                .filter(|it| it.is_finite())
                .map(|it| bytes(&it.to_ne_bytes())),
            (b'f', 8) => float().or(small().map(f64::from)).map(|it| bytes(&it.to_ne_bytes())),
            (b'i' | b'u', len_bytes) if cfg!(target_endian = "little") => {
                small().map(|it| bytes(&u64::from(it).to_le_bytes()[..len_bytes]))
            }
            _ => None,
        }
    }

    pub fn new(dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        let descr = PyArrayDescr::new(dtype.py(), dtype)?;
        let (kind, len_bytes) = (descr.kind(), descr.itemsize());
        let is_plain = b"biufcV".contains(&kind) && !descr.has_object() && !descr.has_subarray();
        if !is_plain || len_bytes == 0 || !is_native(&descr)? {
            return Err(PyTypeError::new_err(format!(
                "a device holds numbers and structs of them, in the host's byte order, and not {descr}"
            )));
        }
        let is_bfloat = (kind, len_bytes) == (b'V', 2) && descr.getattr("name")?.eq("bfloat16")?;
        let kind = if is_bfloat { BFLOAT } else { kind };
        Ok(Self { descr: descr.unbind(), kind, len_bytes })
    }

    pub fn bind<'py>(&self, py: Python<'py>) -> Bound<'py, PyArrayDescr> {
        self.descr.bind(py).clone()
    }

    /// The product saturates, and the library then refuses it.
    pub fn bytes_of(&self, count: usize) -> usize {
        count.saturating_mul(self.len_bytes)
    }

    pub fn check_same(&self, py: Python<'_>, other: &Self) -> PyResult<()> {
        let (own, other) = (self.bind(py), other.bind(py));
        if own.is_equiv_to(&other) {
            return Ok(());
        }
        Err(PyTypeError::new_err(format!(
            "expected {own}, found {other}; `cast` a pointer if that is meant"
        )))
    }

    /// A new array of zeros.
    pub fn zeros<'py>(&self, py: Python<'py>, count: usize) -> PyResult<Array<'py>> {
        Ok(py.import("numpy")?.call_method1("zeros", (count, self.bind(py)))?.cast_into()?)
    }
}

/// `values` as a contiguous array, of `dtype` if that is given.
pub fn array_of<'py>(values: &Bound<'py, PyAny>, dtype: Option<&Dtype>) -> PyResult<Array<'py>> {
    let (py, descr) = (values.py(), dtype.map(|it| it.bind(values.py())));
    if let Ok(array) = values.cast_exact::<PyUntypedArray>()
        && array.is_c_contiguous()
        && descr.as_ref().is_some_and(|descr| array.dtype().is_equiv_to(descr))
    {
        return Ok(array.clone());
    }
    let array: Array<'_> = helpers(py)?.call_method1("contiguous", (values, descr))?.cast_into()?;
    Dtype::new(array.dtype().as_any())?;
    assert!(array.is_c_contiguous());
    Ok(array)
}

fn span_of(array: &Array<'_>) -> *mut [u8] {
    // SAFETY: the object is a live array.
    let data = unsafe { (*array.as_array_ptr()).fields.data };
    let len_bytes = array.len() * array.dtype().itemsize();
    let start = if len_bytes == 0 { std::ptr::dangling_mut() } else { data.cast() };
    std::ptr::slice_from_raw_parts_mut(start, len_bytes)
}

/// The bytes of an array from [`array_of`].
pub fn bytes_in<'a>(array: &'a Array<'_>) -> &'a [u8] {
    // SAFETY: the array is contiguous, and our reference keeps NumPy from resizing it. A thread that writes it meanwhile races
    // as it would with NumPy's own calls.
    unsafe { &*span_of(array) }
}

/// The bytes of an array that is to get elements of `dtype`.
pub fn bytes_to_fill<'a>(array: &'a mut Array<'_>, dtype: &Dtype) -> PyResult<&'a mut [u8]> {
    dtype.check_same(array.py(), &Dtype::new(array.dtype().as_any())?)?;
    // SAFETY: the object is a live array.
    let is_writable = unsafe { (*array.as_array_ptr()).fields.flags } & NPY_ARRAY_WRITEABLE != 0;
    if !is_writable || !array.is_c_contiguous() {
        return Err(PyValueError::new_err("`out` must be writable and C-contiguous"));
    }
    // SAFETY: as in `bytes_in`, and any bytes are valid elements.
    Ok(unsafe { &mut *span_of(array) })
}
