//! Devices, and the memory that they hand out.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use vaddr::{Addressing, Properties};

use crate::arrays::Dtype;
use crate::detached::Detached;
use crate::errors::{exception, invalid, released};
use crate::kernel::Kernel;
use crate::pointer::Pointer;
use crate::pyopencl::{Adoptions, handle_of};
use crate::stream::Stream;
use crate::waiting::interruptible;

/// An open device, such as `Device("opencl,budget=2GiB,spill=on")`. The spec is `KIND[:INDEX][,option=value]...`, and the
/// variable `VADDR_OPTIONS` adds options to it.
///
/// The device closes once it and all its streams, kernels and pointers are gone.
#[pyclass(module = "vaddr", frozen)]
pub struct Device {
    device: Detached<vaddr::Device>,
    adoptions: Arc<Adoptions>,
}

/// An object of a class in `python/vaddr/records.py`.
fn record<'py>(class: &str, fields: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyAny>> {
    fields.py().import("vaddr.records")?.getattr(class)?.call((), Some(fields))
}

fn properties<'py>(py: Python<'py>, facts: &Properties) -> PyResult<Bound<'py, PyAny>> {
    let fields = PyDict::new(py);
    macro_rules! set {
        ($($field:ident)*) => { $(fields.set_item(stringify!($field), &facts.$field)?;)* };
    }
    set!(name driver extensions is_cpu compute_units max_group_items alignment max_buffer_bytes memory_bytes);
    fields.set_item("has_real_pointers", facts.addressing == Addressing::Real)?;
    record("Properties", &fields)
}

/// The devices that can be opened: the spec of each, with its properties.
#[pyfunction]
pub fn devices(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let found = PyDict::new(py);
    for listing in py.detach(vaddr::devices).into_iter().flat_map(|kind| kind.devices).flatten() {
        found.set_item(listing.spec, properties(py, &listing.properties)?)?;
    }
    Ok(found)
}

fn stream_of(stream: vaddr::Stream, device: &Bound<'_, Device>) -> Stream {
    Stream::new(stream, device.clone().into_any().unbind(), device.get().adoptions.clone())
}

impl From<vaddr::Device> for Device {
    fn from(device: vaddr::Device) -> Self {
        Self { device: device.into(), adoptions: Arc::default() }
    }
}

#[pymethods]
impl Device {
    #[new]
    #[pyo3(signature = (spec = "opencl"))]
    fn new(py: Python<'_>, spec: &str) -> PyResult<Self> {
        released(py, || vaddr_rpc::open(spec)).map(Self::from)
    }

    /// Opens a device on a `pyopencl.Context`. If that has several devices, give the `pyopencl.Device`.
    #[staticmethod]
    #[pyo3(signature = (context, device = None, *, options = ""))]
    fn adopt_opencl<'py>(
        context: Bound<'py, PyAny>,
        device: Option<Bound<'py, PyAny>>,
        options: &str,
    ) -> PyResult<Self> {
        let raw_context = handle_of(&context, "Context")?;
        let all: Vec<Bound<'_, PyAny>> = context.getattr("devices")?.extract()?;
        let raw_device = match (&device, &all[..]) {
            (Some(device), _) | (None, [device]) => handle_of(device, "Device")?,
            _ => {
                return Err(invalid(format!("the context has {} devices, so name one", all.len())));
            }
        };
        // SAFETY: PyOpenCL's objects keep both handles alive during this call.
        let adopt = || unsafe { vaddr::Device::adopt_opencl(raw_context, raw_device, options) };
        released(context.py(), adopt).map(Self::from)
    }

    /// The device's fixed facts.
    #[getter]
    fn properties<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        properties(py, self.device.properties())
    }

    /// Whether the device has `spill=on`.
    #[getter]
    fn spills(&self) -> bool {
        self.device.spills()
    }

    /// A new stream. Calls on it run in order, and calls on the same memory do so on any streams.
    fn stream(this: Bound<'_, Self>) -> PyResult<Stream> {
        let device = &this.get().device;
        Ok(stream_of(released(this.py(), || device.stream())?, &this))
    }

    /// A stream on an in-order `pyopencl.CommandQueue`, whose own work stays in order with the stream's.
    fn adopt_stream(this: Bound<'_, Self>, queue: &Bound<'_, PyAny>) -> PyResult<Stream> {
        let (device, queue) = (&*this.get().device, handle_of(queue, "CommandQueue")?);
        if device.properties().kernels != vaddr::KernelSupport::OpenClC {
            return Err(invalid(format!("{device} is no OpenCL device")));
        }
        // SAFETY: PyOpenCL's object keeps the queue alive during this call, and the device is OpenCL's.
        Ok(stream_of(released(this.py(), || unsafe { device.adopt_stream(queue) })?, &this))
    }

    /// A pointer to a `pyopencl.Buffer`, or to the first element of a contiguous `pyopencl.array.Array` or a slice of one.
    /// Work on it must have ended, unless it is on an adopted queue.
    #[pyo3(signature = (memory, dtype = None))]
    fn adopt(
        &self,
        memory: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Pointer> {
        self.adoptions.adopt(&self.device, memory, dtype.map(Dtype::new).transpose()?)
    }

    /// Compiles source text, or takes it from the cache, and returns the kernel of this name.
    #[pyo3(signature = (source, name, options = ""))]
    fn compile(&self, py: Python<'_>, source: &str, name: &str, options: &str) -> PyResult<Kernel> {
        released(py, || self.device.compile(source, options, name)).map(|it| Kernel(it.into()))
    }

    /// Allocates `count` elements with any contents. Errors, reports and traces use the label. The alignment is in bytes.
    #[pyo3(signature = (count, dtype, *, label = None, alignment = 1))]
    fn allocate(
        &self,
        count: usize,
        dtype: &Bound<'_, PyAny>,
        label: Option<&str>,
        alignment: u64,
    ) -> PyResult<Pointer> {
        let (py, dtype) = (dtype.py(), Dtype::new(dtype)?);
        let request = vaddr::Request::array::<u8>(dtype.bytes_of(count)).aligned(alignment);
        let allocation = released(py, || self.device.allocate_with(request))?;
        Ok(Pointer::owning(allocation, label, dtype))
    }

    /// Reserves addresses for `count` elements, up to 2 TiB. They read as zero, and get storage as calls use them.
    #[pyo3(signature = (count, dtype, *, label = None))]
    fn reserve(
        &self,
        count: usize,
        dtype: &Bound<'_, PyAny>,
        label: Option<&str>,
    ) -> PyResult<Pointer> {
        let (py, dtype) = (dtype.py(), Dtype::new(dtype)?);
        let range = released(py, || self.device.reserve(dtype.bytes_of(count)))?;
        Ok(Pointer::owning(range, label, dtype))
    }

    /// A reserved range that starts with `count` elements of a file, from the byte `offset` on. It is read as calls use it,
    /// and writes never reach it.
    #[pyo3(signature = (path, count, dtype, *, offset = 0, label = None))]
    fn map_file(
        &self,
        path: PathBuf,
        count: usize,
        dtype: &Bound<'_, PyAny>,
        offset: u64,
        label: Option<&str>,
    ) -> PyResult<Pointer> {
        let (py, dtype) = (dtype.py(), Dtype::new(dtype)?);
        let range = released(py, || self.device.map_file(path, offset, dtype.bytes_of(count)))?;
        Ok(Pointer::owning(range, label, dtype))
    }

    /// Declares `count` elements of a reserved range to be one region, which errors and reports name by its label.
    #[pyo3(signature = (pointer, count, label = None))]
    fn set_region(&self, pointer: &Pointer, count: usize, label: Option<&str>) -> PyResult<()> {
        let (addr, len_bytes) = pointer.span(Some(count))?;
        self.device.set_region(addr, len_bytes, label).map_err(exception)
    }

    /// Waits for the work of all streams, and raises the first failure.
    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        let device = vaddr::Device::clone(&self.device);
        interruptible(py, move || device.sync())
    }

    /// Sets the peaks of `stats` to the current counts.
    fn reset_peaks(&self, py: Python<'_>) {
        py.detach(|| self.device.reset_peaks());
    }

    /// Gives unused memory back to the driver and the system.
    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        let device = vaddr::Device::clone(&self.device);
        interruptible(py, move || device.trim())
    }

    /// Moves memory until at most `budget_bytes` are held from the driver, and makes that the budget.
    fn set_budget(&self, py: Python<'_>, budget_bytes: u64) -> PyResult<()> {
        released(py, || self.device.set_budget(budget_bytes))
    }

    /// The device's counts at this moment.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.device.check_process().map_err(exception)?;
        record("Stats", &self.device.stats().named().into_py_dict(py)?)
    }

    /// Where the device's memory is: its counts, labels, blocks and allocations, as the option `report=` writes them.
    fn report<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let json =
            released(py, || self.device.check_process().map(|()| self.device.report().to_json()))?;
        py.import("json")?.call_method1("loads", (json,))
    }

    fn __repr__(&self) -> String {
        format!("<vaddr.Device: {}>", *self.device)
    }
}
