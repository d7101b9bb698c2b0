//! Streams, and the calls that they queue.

use std::sync::{Arc, OnceLock};

use numpy::prelude::*;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use vaddr_tensor::Context;

use crate::arguments::{Target, Value, grid_of, launch};
use crate::arrays::{Array, Dtype, array_of, bytes_in, bytes_to_fill};
use crate::blas::{Matrix, vector, with_real};
use crate::detached::Detached;
use crate::errors::{exception, invalid, released};
use crate::event::{Event, Span};
use crate::kernel::Kernel;
use crate::pointer::Pointer;
use crate::pyopencl::Adoptions;
use crate::waiting::after_earlier_work;

/// An in-order queue of a device, from `Device.stream`. A call that returns no data is only queued, and the next `sync` or
/// `read` raises its failure. A `count` is in elements, and by default reaches the end of the allocation.
#[pyclass(module = "vaddr", frozen)]
pub struct Stream {
    pub stream: Detached<vaddr::Stream>,
    /// The device that it runs on.
    #[pyo3(get)]
    device: Py<PyAny>,
    adoptions: Arc<Adoptions>,
    /// Made by the first BLAS call, since that may load a library.
    blas: OnceLock<Detached<Context>>,
}

impl Stream {
    pub fn new(stream: vaddr::Stream, device: Py<PyAny>, adoptions: Arc<Adoptions>) -> Self {
        Self { stream: stream.into(), device, adoptions, blas: OnceLock::new() }
    }

    pub fn target(&self) -> Target<'_> {
        Target { stream: &self.stream, adoptions: &self.adoptions }
    }

    fn blas(&self) -> vaddr::Result<&Context> {
        self.stream.device().check_process()?;
        match self.blas.get() {
            Some(context) => Ok(context),
            None => Context::new(&self.stream)
                .map(|context| &**self.blas.get_or_init(|| context.into())),
        }
    }
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "most are Python's keywords")]
#[allow(clippy::useless_conversion, reason = "`with_real` repeats its body for f32 and f64")]
impl Stream {
    /// Allocates memory for an array, a list or a buffer, writes it there in C order, and returns its pointer.
    #[pyo3(signature = (values, dtype = None, *, label = None))]
    fn upload(
        &self,
        values: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        label: Option<&str>,
    ) -> PyResult<Pointer> {
        let array = array_of(values, dtype.map(Dtype::new).transpose()?.as_ref())?;
        let (bytes, dtype) = (bytes_in(&array), Dtype::new(array.dtype().as_any())?);
        let allocation =
            after_earlier_work(values.py(), &self.stream, || self.stream.upload(bytes))?;
        Ok(Pointer::owning(allocation, label, dtype))
    }

    /// Writes all of `values` in C order, as the pointer's type, and waits for that.
    fn write(&self, pointer: &Pointer, values: &Bound<'_, PyAny>) -> PyResult<()> {
        let (addr, array) = (pointer.addr()?, array_of(values, Some(&pointer.dtype))?);
        let bytes = bytes_in(&array);
        after_earlier_work(values.py(), &self.stream, || self.stream.write(addr, bytes))
    }

    /// Reads `count` elements into a new array, or fills the contiguous array `out`, and returns that.
    #[pyo3(signature = (pointer, count = None, *, out = None))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        pointer: &Pointer,
        count: Option<usize>,
        out: Option<Array<'py>>,
    ) -> PyResult<Array<'py>> {
        let count = count.or(out.as_ref().map(|it| it.len())).unwrap_or(pointer.__len__());
        let (addr, len_bytes) = pointer.span(Some(count))?;
        self.stream.device().check_range(addr, len_bytes).map_err(exception)?;
        let mut array = out.map_or_else(|| pointer.dtype.zeros(py, count), Ok)?;
        if array.len() != count {
            return Err(invalid(format!("`out` has {} elements, and not {count}", array.len())));
        }
        let bytes = bytes_to_fill(&mut array, &pointer.dtype)?;
        after_earlier_work(py, &self.stream, || self.stream.read(bytes, addr))?;
        Ok(array)
    }

    /// Sets `count` elements to one value.
    #[pyo3(signature = (pointer, value, count = None))]
    fn fill(
        &self,
        pointer: &Pointer,
        value: &Bound<'_, PyAny>,
        count: Option<usize>,
    ) -> PyResult<()> {
        let (addr, len_bytes) = pointer.span(count)?;
        let fill = |pattern: &[u8]| {
            released(value.py(), || self.stream.fill_bytes(addr, pattern, len_bytes as u64))
        };
        if let Some(pattern) = pointer.dtype.bytes_of_number(value) {
            return fill(&pattern);
        }
        let array = array_of(value, Some(&pointer.dtype))?;
        if array.len() != 1 {
            return Err(invalid(format!("a fill takes one value, and not {}", array.len())));
        }
        fill(bytes_in(&array))
    }

    /// Copies `count` elements, by default all of `src`. The two may overlap. If `src` is on another device, `source` is a
    /// stream of that one.
    #[pyo3(signature = (dst, src, count = None, *, source = None))]
    fn copy(
        &self,
        py: Python<'_>,
        dst: &Pointer,
        src: &Pointer,
        count: Option<usize>,
        source: Option<&Self>,
    ) -> PyResult<()> {
        dst.dtype.check_same(py, &src.dtype)?;
        let (dst, (src, len_bytes), source) =
            (dst.addr()?, src.span(count)?, source.unwrap_or(self));
        released(py, || self.stream.copy_from_async(dst, &source.stream, src, len_bytes))
    }

    /// Queues a kernel. `grid` counts work-items, and like `local` and `offset` is a number or a tuple of up to three.
    ///
    /// An argument is a pointer or None; a number, which takes its parameter's type; a NumPy value or bytes, for a struct or a
    /// vector; a result of `within`, `reads`, `writes`, `overwrites` or `local`; or a PyOpenCL array on this stream's queue. The kernel must
    /// stay inside its allocations.
    #[pyo3(signature = (kernel, grid, *args, local = None, offset = None))]
    fn launch(
        &self,
        kernel: &Kernel,
        grid: &Bound<'_, PyAny>,
        args: &Bound<'_, PyTuple>,
        local: Option<&Bound<'_, PyAny>>,
        offset: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let (grid, values) =
            (grid_of(grid, [local, offset])?, Value::all(args, self.target(), &kernel.0)?);
        released(args.py(), || launch(&self.stream, &kernel.0, grid, &values))
    }

    /// Releases the storage of `count` elements of a reserved range, which then read as zero again.
    #[pyo3(signature = (pointer, count = None))]
    fn discard(&self, py: Python<'_>, pointer: &Pointer, count: Option<usize>) -> PyResult<()> {
        let (addr, len_bytes) = pointer.span(count)?;
        released(py, || self.stream.discard(addr, len_bytes))
    }

    /// Hints that spilled memory will be used soon. A loop needs no such hints.
    fn prefetch(&self, py: Python<'_>, pointer: &Pointer) -> PyResult<()> {
        let addr = pointer.addr()?;
        released(py, || self.stream.prefetch(addr))
    }

    /// Waits for all the work so far, and raises its first failure. The stream stays usable.
    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        after_earlier_work(py, &self.stream, || self.stream.sync())
    }

    /// Marks the end of the work so far. A `timed` event notes when the stream reaches it.
    #[pyo3(signature = (*, timed = false))]
    fn record(&self, py: Python<'_>, timed: bool) -> PyResult<Event> {
        released(py, || if timed { self.stream.record_timed() } else { self.stream.record() })
            .map(|it| Event(it.into()))
    }

    /// Makes later work wait for an event.
    fn wait_for(&self, py: Python<'_>, event: &Event) -> PyResult<()> {
        released(py, || self.stream.wait_for(&event.0))
    }

    /// Names the work inside a `with` statement, for the device's trace.
    fn span(&self, name: String) -> Span {
        Span { stream: self.stream.clone(), name, open: Default::default() }
    }

    /// c = alpha * a @ b + beta * c, for each of `batch` matrices.
    #[pyo3(signature = (a, b, c, *, alpha = 1.0, beta = 0.0, batch = 1))]
    fn gemm(
        &self,
        py: Python<'_>,
        a: &Matrix,
        b: &Matrix,
        c: &Matrix,
        alpha: f64,
        beta: f64,
        batch: usize,
    ) -> PyResult<()> {
        with_real!(py, [&a.pointer, &b.pointer, &c.pointer], T => {
            let (a, b, c) = (a.typed::<T>()?, b.typed()?, c.typed()?);
            released(py, || self.blas()?.gemm_batched(batch, alpha as T, a, b, beta as T, c))
        })
    }

    /// y = alpha * a @ x + beta * y. The steps are those between the elements of x and of y.
    #[pyo3(signature = (a, x, y, *, alpha = 1.0, beta = 0.0, x_step = 1, y_step = 1))]
    fn gemv(
        &self,
        py: Python<'_>,
        a: &Matrix,
        x: &Pointer,
        y: &Pointer,
        alpha: f64,
        beta: f64,
        x_step: usize,
        y_step: usize,
    ) -> PyResult<()> {
        let (rows, columns) = a.shape();
        with_real!(py, [&a.pointer, x, y], T => {
            let (a, x, y) = (a.typed::<T>()?, vector(x, columns, x_step)?, vector(y, rows, y_step)?);
            released(py, || self.blas()?.gemv(alpha as T, a, x, beta as T, y))
        })
    }

    /// y += alpha * x, for `count` elements.
    #[pyo3(signature = (count, alpha, x, y, *, x_step = 1, y_step = 1))]
    fn axpy(
        &self,
        py: Python<'_>,
        count: usize,
        alpha: f64,
        x: &Pointer,
        y: &Pointer,
        x_step: usize,
        y_step: usize,
    ) -> PyResult<()> {
        with_real!(py, [x, y], T => {
            let (x, y) = (vector(x, count, x_step)?, vector(y, count, y_step)?);
            released(py, || self.blas()?.axpy(alpha as T, x, y))
        })
    }

    /// x *= alpha, for `count` elements.
    #[pyo3(signature = (count, alpha, x, *, x_step = 1))]
    fn scal(
        &self,
        py: Python<'_>,
        count: usize,
        alpha: f64,
        x: &Pointer,
        x_step: usize,
    ) -> PyResult<()> {
        with_real!(py, [x], T => {
            let x = vector(x, count, x_step)?;
            released(py, || self.blas()?.scal(alpha as T, x))
        })
    }

    /// Waits for the sum of the products of `count` elements of x and y.
    #[pyo3(signature = (count, x, y, *, x_step = 1, y_step = 1))]
    fn dot(
        &self,
        py: Python<'_>,
        count: usize,
        x: &Pointer,
        y: &Pointer,
        x_step: usize,
        y_step: usize,
    ) -> PyResult<f64> {
        with_real!(py, [x, y], T => {
            let (x, y) = (vector::<T>(x, count, x_step)?, vector(y, count, y_step)?);
            after_earlier_work(py, &self.stream, || self.blas()?.dot(x, y).map(f64::from))
        })
    }

    /// Waits for the sum of the magnitudes of `count` elements of x.
    #[pyo3(signature = (count, x, *, x_step = 1))]
    fn asum(&self, py: Python<'_>, count: usize, x: &Pointer, x_step: usize) -> PyResult<f64> {
        with_real!(py, [x], T => {
            let x = vector::<T>(x, count, x_step)?;
            after_earlier_work(py, &self.stream, || self.blas()?.asum(x).map(f64::from))
        })
    }

    fn __repr__(&self) -> String {
        format!("<vaddr.Stream on {}>", self.stream.device())
    }
}
