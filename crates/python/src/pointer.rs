//! Typed pointers, which keep their allocation alive.

use std::ops::Range;
use std::sync::Arc;

use numpy::PyArrayDescr;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pyclass::CompareOp;
use vaddr::{Allocation, Error, ErrorKind, VAddr};

use crate::arrays::Dtype;
use crate::detached::Detached;
use crate::errors::{exception, invalid};

/// An allocation, a range or an adopted buffer, which is freed when this is dropped.
pub enum Memory {
    Owned(Allocation<u8>),
    /// A pool of PyOpenCL's would hand the buffer out again if its owner were gone.
    Adopted {
        device: vaddr::Device,
        base: VAddr,
        len_bytes: usize,
        _owner: Py<PyAny>,
    },
}

impl Memory {
    pub fn device(&self) -> &vaddr::Device {
        match self {
            Self::Owned(allocation) => allocation.device(),
            Self::Adopted { device, .. } => device,
        }
    }

    fn extent(&self) -> (VAddr, usize) {
        match *self {
            Self::Owned(ref allocation) => (allocation.addr(), allocation.len()),
            Self::Adopted { base, len_bytes, .. } => (base, len_bytes),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Self::Adopted { device, base, .. } = self {
            // The address is ours, so this fails only in a forked child.
            let _ = device.free(*base);
        }
    }
}

/// A typed address in device memory. `p + n` steps by elements, and `len(p)` counts those up to the allocation's end.
///
/// The allocation is freed when its last pointer is gone. Work that is already queued is not affected.
#[pyclass(module = "vaddr", frozen)]
#[derive(Clone)]
pub struct Pointer {
    memory: Arc<Detached<Memory>>,
    /// It may lie outside the allocation, until the pointer is used.
    offset_bytes: i128,
    /// Where `len` ends: at the allocation's end, or at that of an adopted slice.
    end_bytes: usize,
    pub dtype: Arc<Dtype>,
}

impl Pointer {
    pub fn new(memory: Arc<Detached<Memory>>, bytes: Range<usize>, dtype: Dtype) -> Self {
        Self {
            memory,
            offset_bytes: bytes.start as i128,
            end_bytes: bytes.end,
            dtype: Arc::new(dtype),
        }
    }

    pub fn owning(allocation: Allocation<u8>, label: Option<&str>, dtype: Dtype) -> Self {
        let len_bytes = allocation.len();
        let allocation = label.into_iter().fold(allocation, Allocation::labelled);
        Self::new(Arc::new(Memory::Owned(allocation).into()), 0..len_bytes, dtype)
    }

    /// The address. A long step could reach another allocation, where the library would accept it, so this refuses that.
    pub fn addr(&self) -> PyResult<VAddr> {
        let ((base, len_bytes), offset_bytes) = (self.memory.extent(), self.offset_bytes);
        if (0..=len_bytes as i128).contains(&offset_bytes) {
            return Ok(base + offset_bytes as u64);
        }
        let device = self.memory.device();
        let message = format!(
            "a pointer at byte {offset_bytes} lies outside its allocation of {len_bytes} bytes at {base} on {device}"
        );
        Err(exception(Error::new(ErrorKind::OutOfBounds, message)))
    }

    /// The address, with the bytes of `count` elements, or of all up to the allocation's end.
    pub fn span(&self, count: Option<usize>) -> PyResult<(VAddr, usize)> {
        Ok((self.addr()?, self.dtype.bytes_of(count.unwrap_or(self.__len__()))))
    }

    fn step(&self, elements: i128) -> Self {
        let step_bytes = elements.saturating_mul(self.dtype.len_bytes as i128);
        Self { offset_bytes: self.offset_bytes.saturating_add(step_bytes), ..self.clone() }
    }
}

#[pymethods]
impl Pointer {
    /// The type of the elements.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> Bound<'py, PyArrayDescr> {
        self.dtype.bind(py)
    }

    /// The address as a number, which is a real pointer on CUDA and the CPU unless they have `pointers=pseudo`.
    #[getter]
    fn address(&self) -> u64 {
        self.memory.extent().0.get().wrapping_add(self.offset_bytes as u64)
    }

    /// The same address, with elements of another type.
    fn cast(&self, dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self { dtype: Arc::new(Dtype::new(dtype)?), ..self.clone() })
    }

    /// Keeps NumPy from taking a pointer for an array when a NumPy integer is added to it.
    #[classattr]
    fn __array_ufunc__() -> Option<()> {
        None
    }

    fn __add__(&self, elements: i64) -> Self {
        self.step(elements.into())
    }

    fn __radd__(&self, elements: i64) -> Self {
        self.step(elements.into())
    }

    fn __sub__(&self, other: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let py = other.py();
        let Ok(origin) = other.cast::<Self>().map(Bound::get) else {
            return self.step(-i128::from(other.extract::<i64>()?)).into_py_any(py);
        };
        self.dtype.check_same(py, &origin.dtype)?;
        let distance = self.offset_bytes.saturating_sub(origin.offset_bytes);
        let len_bytes = self.dtype.len_bytes as i128;
        if !Arc::ptr_eq(&self.memory, &origin.memory) || distance % len_bytes != 0 {
            return Err(invalid("the pointers are not whole elements apart in one allocation"));
        }
        (distance / len_bytes).into_py_any(py)
    }

    pub fn __len__(&self) -> usize {
        let rest_bytes = (self.end_bytes as i128).saturating_sub(self.offset_bytes);
        if self.offset_bytes < 0 { 0 } else { rest_bytes.max(0) as usize / self.dtype.len_bytes }
    }

    fn __bool__(&self) -> bool {
        true
    }

    fn __richcmp__(&self, other: &Self, op: CompareOp) -> bool {
        let key = |it: &Self| (it.memory.device().id(), it.address());
        op.matches(key(self).cmp(&key(other)))
    }

    fn __hash__(&self) -> u64 {
        self.address()
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let (dtype, device) = (self.dtype.bind(py), self.memory.device());
        format!(
            "<vaddr.Pointer to {} {dtype} at {:#x} on {device}>",
            self.__len__(),
            self.address()
        )
    }
}
