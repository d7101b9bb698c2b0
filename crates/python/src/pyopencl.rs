//! Takes the handles of PyOpenCL's objects. Each object's class is checked, since the driver would crash on a wrong handle.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use vaddr::{External, RawHandle};

use crate::arrays::Dtype;
use crate::detached::Detached;
use crate::errors::exception;
use crate::pointer::{Memory, Pointer};

/// Whether `object` is of a class of PyOpenCL's. It cannot be unless the program has imported that.
fn is_a(object: &Bound<'_, PyAny>, module: &str, class: &str) -> PyResult<bool> {
    let module = object.py().import("sys")?.getattr("modules")?.call_method1("get", (module,))?;
    Ok(!module.is_none() && object.is_instance(&module.getattr(class)?)?)
}

pub fn is_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    is_a(object, "pyopencl.array", "Array")
}

pub fn handle_of(object: &Bound<'_, PyAny>, class: &str) -> PyResult<RawHandle> {
    if !is_a(object, "pyopencl", class)? {
        let found = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!("expected a pyopencl.{class}, found {found}")));
    }
    Ok(RawHandle(object.getattr("int_ptr")?.extract::<isize>()? as usize as u64))
}

/// A device's adopted buffers. The slices of an array share one, and a buffer can have only one address.
#[derive(Default)]
pub struct Adoptions(Mutex<HashMap<u64, Weak<Detached<Memory>>>>);

impl Adoptions {
    /// A pointer to a buffer, or to the first element of an array.
    pub fn adopt(
        &self,
        device: &vaddr::Device,
        object: &Bound<'_, PyAny>,
        dtype: Option<Dtype>,
    ) -> PyResult<Pointer> {
        let (buffer, offset_bytes, own_dtype) = if is_array(object)? {
            if !object.getattr("flags")?.getattr("forc")?.is_truthy()? {
                return Err(PyValueError::new_err("a pointer cannot stand for an array with gaps"));
            }
            (
                object.getattr("base_data")?,
                object.getattr("offset")?.extract()?,
                object.getattr("dtype")?,
            )
        } else {
            (object.clone(), 0, numpy::dtype::<u8>(object.py()).into_any())
        };
        let dtype = dtype.map_or_else(|| Dtype::new(&own_dtype), Ok)?;
        let handle = handle_of(&buffer, "MemoryObjectHolder")?;
        let len_bytes = buffer.getattr("size")?.extract()?;
        let memory = self.memory_of(device, &buffer, handle, len_bytes).map_err(exception)?;
        let end_bytes = if is_array(object)? {
            offset_bytes + object.getattr("nbytes")?.extract::<usize>()?
        } else {
            len_bytes
        };
        Ok(Pointer::new(memory, offset_bytes..end_bytes, dtype))
    }

    fn memory_of(
        &self,
        device: &vaddr::Device,
        owner: &Bound<'_, PyAny>,
        handle: RawHandle,
        len_bytes: usize,
    ) -> vaddr::Result<Arc<Detached<Memory>>> {
        let mut all = self.0.lock();
        if let Some(memory) = all.get(&handle.0).and_then(Weak::upgrade) {
            return Ok(memory);
        }
        if all.len() == all.capacity() {
            all.retain(|_, it| it.strong_count() > 0);
        }
        // SAFETY: PyOpenCL's object keeps the buffer alive unless the program has released it, after which PyOpenCL's own calls
        // are undefined too. The library then has its own reference.
        let base = unsafe { device.adopt(External::ClMem(handle)) }?;
        let memory = Arc::new(
            Memory::Adopted {
                device: device.clone(),
                base,
                len_bytes,
                _owner: owner.clone().unbind(),
            }
            .into(),
        );
        all.insert(handle.0, Arc::downgrade(&memory));
        Ok(memory)
    }
}
