//! Converts a launch's grid and arguments. A Python number takes the type of its parameter, and the library checks the rest.

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyTuple};
use smallvec::SmallVec;
use vaddr::{Access, Arg, Grid, Param, ParamKind, VAddr, ValueClass, bf16, f16};

use crate::arrays::{BFLOAT, Dtype, array_of, bytes_in};
use crate::pointer::Pointer;
use crate::pyopencl::{Adoptions, handle_of, is_array};

/// The stream that a launch is for, with its device's adopted buffers.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub stream: &'a vaddr::Stream,
    pub adoptions: &'a Adoptions,
}

/// How a kernel uses the elements that are stated.
#[derive(Clone, Copy)]
enum Use {
    Within,
    Reads,
    Writes,
    Overwrites,
}

type Extent = (Use, usize);

/// An argument that owns all that it needs.
#[derive(Clone)]
pub enum Value {
    /// The pointer keeps the memory alive.
    Pointer {
        arg: Arg<'static>,
        _pointer: Pointer,
    },
    Plain(Arg<'static>),
    Bytes(SmallVec<[u8; 16]>),
}

pub type Values = SmallVec<[Value; 8]>;

#[derive(Clone)]
enum Stated {
    Pointer(Pointer, Extent),
    Local(usize),
}

/// A kernel's argument from `within`, `reads`, `writes`, `overwrites` or `local`.
#[pyclass(module = "vaddr", frozen)]
pub struct Argument(Stated);

fn stated(pointer: &Pointer, count: Option<usize>, used: Use) -> Argument {
    Argument(Stated::Pointer(pointer.clone(), (used, count.unwrap_or(pointer.__len__()))))
}

/// A pointer through which the kernel uses at most `count` elements, in the way that its source shows.
#[pyfunction]
#[pyo3(signature = (pointer, count = None))]
pub fn within(pointer: &Pointer, count: Option<usize>) -> Argument {
    stated(pointer, count, Use::Within)
}

/// A pointer through which the kernel only reads, and at most `count` elements.
#[pyfunction]
#[pyo3(signature = (pointer, count = None))]
pub fn reads(pointer: &Pointer, count: Option<usize>) -> Argument {
    stated(pointer, count, Use::Reads)
}

/// A pointer through which the kernel writes, and may read, at most `count` elements.
#[pyfunction]
#[pyo3(signature = (pointer, count = None))]
pub fn writes(pointer: &Pointer, count: Option<usize>) -> Argument {
    stated(pointer, count, Use::Writes)
}

/// A pointer through which the kernel replaces `count` elements, so that their old values need not be brought back.
#[pyfunction]
#[pyo3(signature = (pointer, count = None))]
pub fn overwrites(pointer: &Pointer, count: Option<usize>) -> Argument {
    stated(pointer, count, Use::Overwrites)
}

/// `count` elements of `__local` memory for each work-group.
#[pyfunction]
pub fn local(count: usize, dtype: &Bound<'_, PyAny>) -> PyResult<Argument> {
    Ok(Argument(Stated::Local(Dtype::new(dtype)?.bytes_of(count))))
}

fn typed<T: vaddr::bytemuck::Pod>(addr: VAddr, extent: Option<Extent>) -> Arg<'static> {
    let ptr = addr.cast::<T>();
    match extent {
        None => ptr.into(),
        Some((Use::Within, count)) => Arg::within(ptr, count),
        Some((Use::Reads, count)) => Arg::reads(ptr, count),
        Some((Use::Writes, count)) => Arg::writes(ptr, count),
        Some((Use::Overwrites, count)) => Arg::overwrites(ptr, count),
    }
}

impl Value {
    fn pointer(pointer: &Pointer, extent: Option<Extent>) -> PyResult<Self> {
        let (addr, dtype) = (pointer.addr()?, &pointer.dtype);
        let times = |parts| extent.map(|(used, count)| (used, count.saturating_mul(parts)));
        let arg = match (dtype.kind, dtype.len_bytes) {
            (b'f', 4) => typed::<f32>(addr, extent),
            (b'f', 8) => typed::<f64>(addr, extent),
            (b'i' | b'u', 2) => typed::<u16>(addr, extent),
            (b'i' | b'u', 4) => typed::<u32>(addr, extent),
            (b'i' | b'u', 8) => typed::<u64>(addr, extent),
            (b'c', 8) => typed::<f32>(addr, times(2)),
            (b'c', 16) => typed::<f64>(addr, times(2)),
            (b'f', 2) => typed::<f16>(addr, extent),
            (BFLOAT, _) => typed::<bf16>(addr, extent),
            _ => typed::<u8>(addr, times(dtype.len_bytes)),
        };
        Ok(Self::Pointer { arg, _pointer: pointer.clone() })
    }

    /// Signedness is unknown, so both the signed and the unsigned range pass.
    fn integer(object: &Bound<'_, PyAny>, len_bytes: usize) -> PyResult<Self> {
        let (number, bits) = (object.extract::<i128>()?, 8 * len_bytes);
        if !(-1 << (bits - 1)..1 << bits).contains(&number) {
            return Err(PyOverflowError::new_err(format!("{number} does not fit {bits} bits")));
        }
        Ok(Self::Plain(match len_bytes {
            1 => (number as u8).into(),
            2 => (number as u16).into(),
            4 => (number as u32).into(),
            _ => (number as u64).into(),
        }))
    }

    /// A struct, a vector, or a value of a kernel whose signature is unknown.
    fn bytes(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if !(object.hasattr("dtype")? || object.is_instance_of::<PyBytes>()) {
            let found = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "expected a NumPy value or bytes, found {found}"
            )));
        }
        Ok(Self::Bytes(bytes_in(&array_of(object, None)?).into()))
    }

    /// An array of PyOpenCL's is ordered only against the work on its own queue.
    fn adopted(object: &Bound<'_, PyAny>, target: Target<'_>) -> PyResult<Self> {
        let queue = object.getattr("queue")?;
        if !queue.is_none() && handle_of(&queue, "CommandQueue")? != target.stream.raw_queue() {
            return Err(PyValueError::new_err(
                "the array has another queue than this stream; see `Device.adopt_stream`",
            ));
        }
        Self::pointer(&target.adoptions.adopt(target.stream.device(), object, None)?, None)
    }

    fn convert(
        object: &Bound<'_, PyAny>,
        target: Target<'_>,
        param: Option<&Param>,
    ) -> PyResult<Self> {
        use ValueClass::{Float, Integer};
        if let Ok(pointer) = object.cast_exact::<Pointer>() {
            return Self::pointer(pointer.get(), None);
        }
        if let Ok(argument) = object.cast_exact::<Argument>() {
            return match &argument.get().0 {
                Stated::Pointer(pointer, extent) => Self::pointer(pointer, Some(*extent)),
                Stated::Local(len_bytes) => Ok(Self::Plain(Arg::local::<u8>(*len_bytes))),
            };
        }
        match param.map(|it| it.kind) {
            _ if object.is_none() => {
                Ok(Self::Plain(Arg::pointer(VAddr::NULL, None, None::<Access>)))
            }
            Some(ParamKind::Value { len_bytes: Some(len @ (1 | 2 | 4 | 8)), class: Integer }) => {
                Self::integer(object, len)
            }
            Some(ParamKind::Value { len_bytes: Some(4), class: Float }) => {
                Ok(Self::Plain(object.extract::<f32>()?.into()))
            }
            Some(ParamKind::Value { len_bytes: Some(8), class: Float }) => {
                Ok(Self::Plain(object.extract::<f64>()?.into()))
            }
            Some(ParamKind::Value { len_bytes: Some(2), class: Float }) => {
                Ok(Self::Plain(f16::from_f64(object.extract()?).into()))
            }
            _ if is_array(object)? => Self::adopted(object, target),
            Some(ParamKind::Value { .. }) | None => Self::bytes(object),
            Some(kind) => {
                let found = object.get_type().name()?;
                let hint =
                    if kind == ParamKind::Local { "`vaddr.local`" } else { "`Stream.upload`" };
                Err(PyTypeError::new_err(format!("expected {kind}, found {found}; see {hint}")))
            }
        }
    }

    /// Converts the argument at `index`. An exception keeps its class, and names the argument.
    pub fn new(
        object: &Bound<'_, PyAny>,
        (target, kernel): (Target<'_>, &vaddr::Kernel),
        index: usize,
    ) -> PyResult<Self> {
        let (py, param) = (object.py(), kernel.params().and_then(|params| params.get(index)));
        Self::convert(object, target, param).map_err(|error| {
            let declaration = param.map_or(String::new(), |it| format!(" (`{}`)", it.declaration));
            let (name, cause) = (kernel.name(), error.value(py));
            let message = format!("kernel `{name}`: argument {index}{declaration}: {cause}");
            error.get_type(py).call1((message,)).map_or(error, PyErr::from_value)
        })
    }

    pub fn all(
        args: &Bound<'_, PyTuple>,
        target: Target<'_>,
        kernel: &vaddr::Kernel,
    ) -> PyResult<Values> {
        // The library's error for a wrong count lists the parameters, and says more than one for a wrong type would.
        let is_countable = |count: usize| {
            args.len() == count || args.iter().any(|it| it.is_exact_instance_of::<Argument>())
        };
        if kernel.params().is_some_and(|params| !is_countable(params.len())) {
            return Ok(args.iter().map(|_| Self::Plain(0u8.into())).collect());
        }
        args.iter().enumerate().map(|(index, it)| Self::new(&it, (target, kernel), index)).collect()
    }
}

/// Queues a launch.
pub fn launch(
    stream: &vaddr::Stream,
    kernel: &vaddr::Kernel,
    grid: Grid,
    values: &[Value],
) -> vaddr::Result<()> {
    let args = SmallVec::<[Arg<'_>; 16]>::from_iter(values.iter().map(|value| match value {
        Value::Pointer { arg, .. } | Value::Plain(arg) => *arg,
        Value::Bytes(bytes) => Arg::bytes(bytes),
    }));
    // SAFETY: as in any binding of a driver, the program that supplies a kernel vouches for what it does with its arguments.
    unsafe { stream.launch(kernel, grid, &args[..]) }
}

fn sizes_of(sizes: &Bound<'_, PyAny>) -> PyResult<SmallVec<[usize; 3]>> {
    if let Ok(tuple) = sizes.cast_exact::<PyTuple>() {
        return tuple.iter().map(|size| size.extract()).collect();
    }
    if sizes.is_instance_of::<PyInt>() || !sizes.hasattr("__len__")? {
        return Ok([sizes.extract()?].into_iter().collect());
    }
    Ok(sizes.extract::<Vec<usize>>()?.into())
}

/// Each is a number, or a sequence with a number for each dimension.
pub fn grid_of(
    global: &Bound<'_, PyAny>,
    [local, offset]: [Option<&Bound<'_, PyAny>>; 2],
) -> PyResult<Grid> {
    let mut grid = Grid::new(&sizes_of(global)?[..]);
    if let Some(local) = local {
        grid = grid.with_local(&sizes_of(local)?[..]);
    }
    if let Some(offset) = offset {
        grid = grid.with_offset(&sizes_of(offset)?[..]);
    }
    Ok(grid)
}
