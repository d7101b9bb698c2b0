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

type Any<'py> = Bound<'py, PyAny>;

/// The operands of a collective.
struct Call<'py> {
    first: Bound<'py, Pointer>,
    addrs: Vec<VAddr>,
    count: usize,
}

/// A collective whose arguments have been checked.
type Prepared = Box<dyn FnOnce(&vaddr::Group) -> vaddr::Result<()> + Send>;

fn typed<T>(addrs: &[VAddr]) -> Vec<VPtr<T>> {
    addrs.iter().map(|addr| addr.cast()).collect()
}

impl<'py> Call<'py> {
    fn new(pointers: &Any<'py>, count: Option<&Any<'py>>) -> PyResult<Self> {
        let (py, pointers) = (pointers.py(), pointers.extract::<Vec<Bound<'py, Pointer>>>()?);
        let first = pointers.first().ok_or_else(|| invalid("a collective needs pointers"))?.clone();
        pointers.iter().try_for_each(|it| first.get().dtype.check_same(py, &it.get().dtype))?;
        let addrs = pointers.iter().map(|it| it.get().addr()).collect::<PyResult<_>>()?;
        let count = count.map_or(Ok(first.get().__len__()), PyAnyMethods::extract)?;
        Ok(Self { first, addrs, count })
    }

    fn refusal(&self) -> PyErr {
        let dtype = self.first.get().dtype.bind(self.first.py());
        PyTypeError::new_err(format!("this collective does not take {dtype}"))
    }

    fn combine(self, op: Option<&Any<'py>>, gathers: bool) -> PyResult<Prepared> {
        fn of<T: Reducible>(
            Call { addrs, count, .. }: Call<'_>,
            op: Reduce,
            gathers: bool,
        ) -> Prepared {
            Box::new(move |group| {
                let ptrs = &typed::<T>(&addrs);
                if gathers {
                    group.all_reduce(ptrs, count, op)
                } else {
                    group.reduce_scatter(ptrs, count, op)
                }
            })
        }
        let op = match op.map_or(Ok("sum"), PyAnyMethods::extract)? {
            "sum" => Reduce::Sum,
            "max" => Reduce::Max,
            "min" => Reduce::Min,
            "avg" => Reduce::Avg,
            op => return Err(invalid(format!("`op` is sum, avg, max or min, and not {op:?}"))),
        };
        let dtype = &self.first.get().dtype;
        let prepare = match (dtype.kind, dtype.len_bytes) {
            (b'f', 2) => of::<vaddr::f16>,
            (BFLOAT, _) => of::<vaddr::bf16>,
            (b'f', 4) => of::<f32>,
            (b'f', 8) => of::<f64>,
            (b'i', 4) => of::<i32>,
            (b'i', 8) => of::<i64>,
            (b'u', 4) => of::<u32>,
            (b'u', 8) => of::<u64>,
            _ => return Err(self.refusal()),
        };
        Ok(prepare(self, op, gathers))
    }

    fn gather(self) -> PyResult<Prepared> {
        fn of<T: vaddr::bytemuck::Pod>(Call { addrs, count, .. }: Call<'_>) -> Prepared {
            Box::new(move |group| group.all_gather(&typed::<T>(&addrs), count))
        }
        let prepare = match self.first.get().dtype.len_bytes {
            1 => of::<u8>,
            2 => of::<u16>,
            4 => of::<u32>,
            8 => of::<u64>,
            16 => of::<u128>,
            _ => return Err(self.refusal()),
        };
        Ok(prepare(self))
    }

    fn broadcast(self, root: Option<&Any<'py>>) -> PyResult<Prepared> {
        let (root, addrs) = (root.map_or(Ok(0), PyAnyMethods::extract)?, self.addrs);
        let len_bytes = self.first.get().dtype.bytes_of(self.count);
        Ok(Box::new(move |group| group.broadcast(&addrs, len_bytes, root)))
    }
}

impl Group {
    /// The arguments are converted here, so that the other processes hear of any refusal and do not wait for the call.
    fn run<'py>(
        &self,
        pointers: &Any<'py>,
        count: Option<&Any<'py>>,
        prepare: impl FnOnce(Call<'py>) -> PyResult<Prepared>,
    ) -> PyResult<()> {
        let prepared = Call::new(pointers, count).and_then(prepare).inspect_err(|refusal| {
            let reason = vaddr::Error::invalid(refusal.to_string());
            pointers.py().detach(|| self.0.decline(&reason));
        })?;
        released(pointers.py(), || prepared(&self.0))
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
    #[pyo3(signature = (pointers, count = None, *, op = None), text_signature = "($self, pointers, count=None, *, op='sum')")]
    fn all_reduce<'py>(
        &self,
        pointers: &Any<'py>,
        count: Option<&Any<'py>>,
        op: Option<&Any<'py>>,
    ) -> PyResult<()> {
        self.run(pointers, count, |call| call.combine(op, true))
    }

    /// Leaves each member's share with the combination of all, and partial results in the rest.
    #[pyo3(signature = (pointers, count = None, *, op = None), text_signature = "($self, pointers, count=None, *, op='sum')")]
    fn reduce_scatter<'py>(
        &self,
        pointers: &Any<'py>,
        count: Option<&Any<'py>>,
        op: Option<&Any<'py>>,
    ) -> PyResult<()> {
        self.run(pointers, count, |call| call.combine(op, false))
    }

    /// Copies each member's share to the same place in all other buffers.
    #[pyo3(signature = (pointers, count = None))]
    fn all_gather<'py>(&self, pointers: &Any<'py>, count: Option<&Any<'py>>) -> PyResult<()> {
        self.run(pointers, count, Call::gather)
    }

    /// Copies the buffer of the member `root` to all others.
    #[pyo3(signature = (pointers, count = None, *, root = None), text_signature = "($self, pointers, count=None, *, root=0)")]
    fn broadcast<'py>(
        &self,
        pointers: &Any<'py>,
        count: Option<&Any<'py>>,
        root: Option<&Any<'py>>,
    ) -> PyResult<()> {
        self.run(pointers, count, |call| call.broadcast(root))
    }
}
