//! Lists of calls that are converted once, and replayed without the interpreter.

use std::time::{Duration, Instant};

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use vaddr::{Grid, VAddr};

use crate::arguments::{Value, Values, grid_of, launch};
use crate::detached::Detached;
use crate::errors::{invalid, released};
use crate::kernel::Kernel;
use crate::pointer::Pointer;
use crate::stream::Stream;

/// A replay that has to wait for memory stops this often to let Ctrl-C through.
const BETWEEN_SIGNAL_CHECKS: Duration = Duration::from_millis(50);

/// A checked address, with the pointer that keeps its memory alive.
struct Operand(VAddr, Pointer);

impl Operand {
    fn new(pointer: &Pointer) -> PyResult<Self> {
        Ok(Self(pointer.addr()?, pointer.clone()))
    }
}

#[allow(clippy::large_enum_variant, reason = "most calls are launches")]
enum Call {
    Launch {
        kernel: Detached<vaddr::Kernel>,
        grid: Grid,
        values: Values,
    },
    /// The destination, and the source.
    Copy {
        sides: [Operand; 2],
        source: Detached<vaddr::Stream>,
        len_bytes: usize,
    },
    Discard {
        start: Operand,
        len_bytes: usize,
    },
}

/// A list of calls that `run` queues again and again, with no Python in between. Each method that adds a call is like that of
/// `Stream`, and returns the call's number. The graph keeps the memory of its calls alive. Threads may run it together, but none may change it meanwhile.
#[pyclass(module = "vaddr")]
#[derive(Default)]
pub struct Graph(Vec<(Py<Stream>, Call)>);

impl Graph {
    fn add(&mut self, stream: Bound<'_, Stream>, call: Call) -> usize {
        self.0.push((stream.unbind(), call));
        self.0.len() - 1
    }

    fn call(&mut self, number: usize) -> PyResult<&mut (Py<Stream>, Call)> {
        self.0
            .get_mut(number)
            .ok_or_else(|| PyIndexError::new_err(format!("there is no call {number}")))
    }

    /// Queues the calls from `first` on, and returns the next one.
    fn run_from(&self, first: usize) -> vaddr::Result<usize> {
        let start = Instant::now();
        for (number, (stream, call)) in self.0.iter().enumerate().skip(first) {
            let stream = &stream.get().stream;
            match call {
                Call::Launch { kernel, grid, values } => launch(stream, kernel, *grid, values),
                Call::Copy { sides: [dst, src], source, len_bytes } => {
                    stream.copy_from_async(dst.0, source, src.0, *len_bytes)
                }
                Call::Discard { start, len_bytes } => stream.discard(start.0, *len_bytes),
            }?;
            if start.elapsed() > BETWEEN_SIGNAL_CHECKS {
                return Ok(number + 1);
            }
        }
        Ok(self.0.len())
    }
}

#[pymethods]
impl Graph {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    /// Adds a launch.
    #[pyo3(signature = (stream, kernel, grid, *args, local = None))]
    fn launch(
        &mut self,
        stream: Bound<'_, Stream>,
        kernel: &Kernel,
        grid: &Bound<'_, PyAny>,
        args: &Bound<'_, PyTuple>,
        local: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<usize> {
        let (grid, values) =
            (grid_of(grid, [local, None])?, Value::all(args, stream.get().target(), &kernel.0)?);
        Ok(self.add(stream, Call::Launch { kernel: kernel.0.clone(), grid, values }))
    }

    /// Adds a copy.
    #[pyo3(signature = (stream, dst, src, count = None, *, source = None))]
    fn copy(
        &mut self,
        stream: Bound<'_, Stream>,
        dst: &Pointer,
        src: &Pointer,
        count: Option<usize>,
        source: Option<&Stream>,
    ) -> PyResult<usize> {
        dst.dtype.check_same(stream.py(), &src.dtype)?;
        let (sides, len_bytes) = ([Operand::new(dst)?, Operand::new(src)?], src.span(count)?.1);
        let source = source.unwrap_or(stream.get()).stream.clone();
        Ok(self.add(stream, Call::Copy { sides, source, len_bytes }))
    }

    /// Adds a discard.
    #[pyo3(signature = (stream, pointer, count = None))]
    fn discard(
        &mut self,
        stream: Bound<'_, Stream>,
        pointer: &Pointer,
        count: Option<usize>,
    ) -> PyResult<usize> {
        let (start, len_bytes) = (Operand::new(pointer)?, pointer.span(count)?.1);
        Ok(self.add(stream, Call::Discard { start, len_bytes }))
    }

    /// Replaces an argument of a launch, or a side of a copy, whose destination is 0 and whose source is 1.
    fn set_argument(
        &mut self,
        call: usize,
        index: usize,
        value: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        match self.call(call)? {
            (stream, Call::Launch { kernel, values, .. }) if index < values.len() => {
                values[index] = Value::new(value, (stream.get().target(), kernel), index)?;
            }
            (_, Call::Copy { sides, .. }) if index < sides.len() => {
                let pointer = value.cast::<Pointer>()?.get();
                sides[index].1.dtype.check_same(value.py(), &pointer.dtype)?;
                sides[index] = Operand::new(pointer)?;
            }
            _ => return Err(PyIndexError::new_err(format!("call {call} has no argument {index}"))),
        }
        Ok(())
    }

    /// Replaces the grid of a launch.
    #[pyo3(signature = (call, grid, *, local = None))]
    fn set_grid(
        &mut self,
        call: usize,
        grid: &Bound<'_, PyAny>,
        local: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let (_, Call::Launch { grid: old, .. }) = self.call(call)? else {
            return Err(invalid(format!("call {call} is no launch")));
        };
        *old = grid_of(grid, [local, None])?;
        Ok(())
    }

    /// Queues all calls in order. If one is refused, those before it stay queued.
    fn run(&self, py: Python<'_>) -> PyResult<()> {
        let mut next = released(py, || self.run_from(0))?;
        while next < self.0.len() {
            py.check_signals()?;
            next = released(py, || self.run_from(next))?;
        }
        Ok(())
    }
}
