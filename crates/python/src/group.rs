//! Collectives.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyRange;
use vaddr::{Reduce, Reducible, VAddr, VPtr};

use crate::arrays::BFLOAT;
use crate::detached::Detached;
use crate::errors::{invalid, released};
use crate::mpi::Mpi;
use crate::pointer::Pointer;
use crate::stream::Stream;

/// Streams on any mix of devices, which combine and spread buffers together. A member's rank is its place in `streams`.
///
/// A collective works in place on `count` elements, with one pointer for each member, and every member gets the same bits.
///
/// With a `communicator` of mpi4py's the group spans its processes, which must all make it, and then the same collectives in the same
/// order. Ranks count by process and then by stream, and a collective takes the pointers of this process's members.
#[pyclass(module = "vaddr", frozen)]
pub struct Group(Detached<vaddr::Group>);

type Pointers<'py> = Vec<Bound<'py, Pointer>>;

/// The operands of a collective.
struct Call<'a> {
    first: &'a Pointer,
    addrs: Vec<VAddr>,
    count: usize,
}

impl<'a> Call<'a> {
    fn new(py: Python<'_>, pointers: &'a Pointers<'_>, count: Option<usize>) -> PyResult<Self> {
        let first = pointers.first().ok_or_else(|| invalid("a collective needs pointers"))?.get();
        pointers.iter().try_for_each(|it| first.dtype.check_same(py, &it.get().dtype))?;
        let addrs = pointers.iter().map(|it| it.get().addr()).collect::<PyResult<_>>()?;
        Ok(Self { first, addrs, count: count.unwrap_or(first.__len__()) })
    }

    fn typed<T>(&self) -> Vec<VPtr<T>> {
        self.addrs.iter().map(|addr| addr.cast()).collect()
    }

    fn refusal(&self, py: Python<'_>) -> PyErr {
        PyTypeError::new_err(format!("this collective does not take {}", self.first.dtype.bind(py)))
    }
}

impl Group {
    /// Passes a refusal of the arguments on to the other processes, which would otherwise wait for the call.
    fn checked<T>(&self, py: Python<'_>, argument: PyResult<T>) -> PyResult<T> {
        argument.inspect_err(|refusal| {
            let reason = vaddr::Error::invalid(refusal.to_string());
            py.detach(|| self.0.decline(&reason));
        })
    }

    fn call<'a>(
        &self,
        py: Python<'_>,
        pointers: &'a Pointers<'_>,
        count: Option<usize>,
    ) -> PyResult<Call<'a>> {
        self.checked(py, Call::new(py, pointers, count))
    }

    fn combine(&self, py: Python<'_>, call: &Call<'_>, op: &str, gathers: bool) -> PyResult<()> {
        fn run<T: Reducible>(
            group: &vaddr::Group,
            call: &Call<'_>,
            op: Reduce,
            gathers: bool,
        ) -> vaddr::Result<()> {
            let (ptrs, count) = (&call.typed::<T>(), call.count);
            if gathers {
                group.all_reduce(ptrs, count, op)
            } else {
                group.reduce_scatter(ptrs, count, op)
            }
        }
        let op = match op {
            "sum" => Reduce::Sum,
            "max" => Reduce::Max,
            "min" => Reduce::Min,
            "avg" => Reduce::Avg,
            _ => {
                return self.checked(
                    py,
                    Err(invalid(format!("`op` is sum, avg, max or min, and not {op:?}"))),
                );
            }
        };
        let run = match (call.first.dtype.kind, call.first.dtype.len_bytes) {
            (b'f', 2) => run::<vaddr::f16>,
            (BFLOAT, _) => run::<vaddr::bf16>,
            (b'f', 4) => run::<f32>,
            (b'f', 8) => run::<f64>,
            (b'i', 4) => run::<i32>,
            (b'i', 8) => run::<i64>,
            (b'u', 4) => run::<u32>,
            (b'u', 8) => run::<u64>,
            _ => return self.checked(py, Err(call.refusal(py))),
        };
        released(py, || run(&self.0, call, op, gathers))
    }
}

#[pymethods]
impl Group {
    #[new]
    #[pyo3(signature = (streams, communicator = None))]
    fn new(
        py: Python<'_>,
        streams: Vec<Bound<'_, Stream>>,
        communicator: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let streams =
            Vec::from_iter(streams.iter().map(|it| vaddr::Stream::clone(&it.get().stream)));
        let mpi = communicator.as_ref().map(Mpi::new).transpose()?;
        let create = || match mpi {
            Some(mpi) => vaddr::Group::with_transport(&streams, mpi),
            None => vaddr::Group::new(&streams),
        };
        released(py, create).map(|it| Self(it.into()))
    }

    #[staticmethod]
    fn _leave_all(py: Python<'_>) {
        py.detach(vaddr::Group::leave_all);
    }

    fn __len__(&self) -> usize {
        self.0.size()
    }

    /// The ranks of this process's members.
    #[getter]
    fn local_ranks<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyRange>> {
        let ranks = self.0.local_ranks();
        PyRange::new(py, ranks.start as isize, ranks.end as isize)
    }

    /// The slice of `count` elements that is a member's share.
    fn share<'py>(
        &self,
        py: Python<'py>,
        rank: usize,
        count: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        if rank >= self.0.size() {
            return Err(invalid(format!("a group of {} has no rank {rank}", self.0.size())));
        }
        let share = self.0.share(rank, count);
        py.get_type::<pyo3::types::PySlice>().call1((share.start, share.end))
    }

    /// Leaves every buffer with the combination of all.
    #[pyo3(signature = (pointers, count = None, *, op = "sum"))]
    fn all_reduce(
        &self,
        py: Python<'_>,
        pointers: Pointers<'_>,
        count: Option<usize>,
        op: &str,
    ) -> PyResult<()> {
        self.combine(py, &self.call(py, &pointers, count)?, op, true)
    }

    /// Leaves each member's share with the combination of all, and partial results in the rest.
    #[pyo3(signature = (pointers, count = None, *, op = "sum"))]
    fn reduce_scatter(
        &self,
        py: Python<'_>,
        pointers: Pointers<'_>,
        count: Option<usize>,
        op: &str,
    ) -> PyResult<()> {
        self.combine(py, &self.call(py, &pointers, count)?, op, false)
    }

    /// Copies each member's share to the same place in all other buffers.
    #[pyo3(signature = (pointers, count = None))]
    fn all_gather(
        &self,
        py: Python<'_>,
        pointers: Pointers<'_>,
        count: Option<usize>,
    ) -> PyResult<()> {
        fn run<T: vaddr::bytemuck::Pod>(
            group: &vaddr::Group,
            call: &Call<'_>,
        ) -> vaddr::Result<()> {
            group.all_gather(&call.typed::<T>(), call.count)
        }
        let call = self.call(py, &pointers, count)?;
        let run = match call.first.dtype.len_bytes {
            1 => run::<u8>,
            2 => run::<u16>,
            4 => run::<u32>,
            8 => run::<u64>,
            16 => run::<u128>,
            _ => return self.checked(py, Err(call.refusal(py))),
        };
        released(py, || run(&self.0, &call))
    }

    /// Copies the buffer of the member `root` to all others.
    #[pyo3(signature = (pointers, count = None, *, root = 0))]
    fn broadcast(
        &self,
        py: Python<'_>,
        pointers: Pointers<'_>,
        count: Option<usize>,
        root: usize,
    ) -> PyResult<()> {
        let call = self.call(py, &pointers, count)?;
        released(py, || self.0.broadcast(&call.addrs, call.first.dtype.bytes_of(call.count), root))
    }
}
