//! The kernels for everything except matrix products: an elementwise map, and a reduction.
//!
//! Each exists in portable OpenCL C and as a host function. Every operand is passed with its whole
//! extent, which the launch checks, so these functions are safe whatever the pointers are.

mod host;
mod indexer;
mod map;
mod total;

use vaddr::{Allocation, Arg, Grid, HostKernel, Kernel, Result, VPtr};

use crate::context::Context;
use crate::element::Element;
use crate::layout::Layout;
use crate::strided::Strided;
use indexer::{Indexer, ReducedAxis};

const SOURCE: &str = include_str!("strided.cl");

/// The work-group size. It is fixed because PoCL compiles a kernel again for each new size.
const GROUP: usize = 128;

/// On a CPU, a work-item takes this many elements of a dense map, or of a reduction's inputs.
const CPU_RUN: usize = 16 << 10;

/// A reduction is a tree with this many branches at each level, which keeps rounding errors small.
const FAN_IN: usize = 256;

#[derive(Clone, Copy)]
pub(crate) enum Source<T> {
    Elements(Strided<T>),
    Scalar(T),
}

/// `out = f(a, b)`. The numbers are those of `strided.cl`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Map<T> {
    Second,
    Add,
    Subtract,
    Multiply,
    Divide,
    Maximum,
    Minimum,
    /// `a + factor * b`, where `b` is no scalar.
    AddScaled(T),
}

/// The numbers are those of `strided.cl`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reduce {
    Sum,
    Maximum,
    SumOfMagnitudes,
    SumOfProducts,
}

impl<T> Map<T> {
    fn code(&self) -> u32 {
        match self {
            Self::Second => 0,
            Self::Add => 1,
            Self::Subtract => 2,
            Self::Multiply => 3,
            Self::Divide => 4,
            Self::Maximum => 5,
            Self::Minimum => 6,
            Self::AddScaled(_) => 7,
        }
    }
}

fn grid(items: usize) -> Grid {
    Grid::new([items.next_multiple_of(GROUP)]).with_local([GROUP])
}

impl Context {
    /// How many turns of `elements` each a work-item takes.
    fn turns(&self, elements: usize) -> usize {
        if self.device().properties().is_cpu { CPU_RUN / elements } else { 1 }
    }

    fn grid_in_turns(&self, items: usize, elements: usize) -> Grid {
        match self.turns(elements) {
            1 => grid(items),
            turns => Grid::new([items.div_ceil(turns)]).with_local([1]),
        }
    }

    fn strided_kernel<T: Element, Params>(
        &self,
        name: &'static str,
        on_host: impl HostKernel<Params>,
    ) -> Result<Kernel> {
        let device = self.device();
        self.0.kernels.get::<T>(name, || {
            if self.is_host() {
                device.host_kernel(name, on_host)
            } else {
                let options = format!(
                    "{} -DRUN={} -DOUTPUTS={}",
                    T::OPTIONS,
                    self.turns(1),
                    self.turns(FAN_IN)
                );
                device.compile(SOURCE, &options, name)
            }
        })
    }

    /// [`Context::map`] as one launch, for a shape that is not empty.
    fn launch_map<T: Element>(
        &self,
        out: Strided<T>,
        op: Map<T>,
        a: Strided<T>,
        b: Source<T>,
    ) -> Result<()> {
        let (b_arg, b_layout, scalar) = match (b, op) {
            (Source::Elements(b), Map::AddScaled(factor)) => (b.reads(), b.relative(), factor),
            (Source::Elements(b), _) => (b.reads(), b.relative(), T::ZERO),
            (Source::Scalar(scalar), _) => (VPtr::<T>::NULL.into(), out.relative(), scalar),
        };
        let indexer = Indexer::new([out.relative(), a.relative(), b_layout]);
        let len = out.layout.len();
        let (kernel, grid, shape) = if indexer.is_dense() && !self.is_host() {
            (
                self.strided_kernel::<T, _>("map_dense", host::map::<T>)?,
                self.grid_in_turns(len, 1),
                Arg::from(len as u64),
            )
        } else {
            (self.strided_kernel::<T, _>("map", host::map::<T>)?, grid(len), Arg::value(&indexer))
        };
        let args = (op.code(), shape, out.writes(), a.reads(), b_arg, scalar.into_arg());
        // SAFETY: the shape stays within the three extents, and each element of `out` has one writer.
        unsafe { self.stream().launch(&kernel, grid, args) }
    }

    /// Launches a kernel that does nothing, so that a shortage shows as it would in a real launch on this memory.
    pub(crate) fn touch<T: Element>(
        &self,
        out: Strided<T>,
        [a, b]: [Strided<T>; 2],
        temporary: Option<&Allocation<T>>,
    ) -> Result<()> {
        let kernel = self.strided_kernel::<T, _>("touch", host::touch::<T>)?;
        let temporary = temporary.map_or(VPtr::<T>::NULL.into(), |it| Arg::writes(it, it.len()));
        // SAFETY: the kernel uses no memory.
        unsafe {
            self.stream().launch(&kernel, grid(1), (out.writes(), a.reads(), b.reads(), temporary))
        }
    }

    /// Reduces two inputs, of one shape that is not empty, along `axis` into dense memory at `out`.
    /// Only [`Reduce::SumOfProducts`] uses the second.
    pub(crate) fn reduce<T: Element>(
        &self,
        out: VPtr<T>,
        op: Reduce,
        inputs: [Strided<T>; 2],
        axis: usize,
    ) -> Result<()> {
        let len = inputs[0].layout.shape()[axis];
        let (parts, results) = (len.div_ceil(FAN_IN), inputs[0].layout.len() / len);
        if parts == 1 {
            return self.reduce_once(out, op, inputs, axis);
        }
        let memory = self.stream().allocate::<T>(parts * results)?;
        self.reduce_once(memory.ptr(), op, inputs, axis)?;
        let partial = Strided { start: memory.ptr(), layout: Layout::dense(&[parts, results])? };
        self.reduce(out, if op == Reduce::Maximum { op } else { Reduce::Sum }, [partial; 2], 0)
    }

    /// The lowest level of [`Context::reduce`], which writes a set of results for each `FAN_IN` elements of the axis.
    fn reduce_once<T: Element>(
        &self,
        out: VPtr<T>,
        op: Reduce,
        [a, b]: [Strided<T>; 2],
        axis: usize,
    ) -> Result<()> {
        let kept = Layout::dense(a.layout.without(axis).shape())?;
        let len = a.layout.shape()[axis];
        let outputs = len.div_ceil(FAN_IN) * kept.len();
        let indexer = Indexer::new([kept, a.relative().without(axis), b.relative().without(axis)]);
        let strides = [a, b].map(|input| input.layout.strides()[axis] as i64);
        let reduced = ReducedAxis { len: len as u64, strides, branches: FAN_IN as u64 };
        let kernel = self.strided_kernel::<T, _>("reduce", host::reduce::<T>)?;
        let (indexer, reduced) = (Arg::value(&indexer), Arg::value(&reduced));
        let args = (op as u32, indexer, reduced, Arg::writes(out, outputs), a.reads(), b.reads());
        // SAFETY: the indexer and the axis together stay within the inputs' extents, and each output has one writer.
        unsafe { self.stream().launch(&kernel, self.grid_in_turns(outputs, FAN_IN), args) }
    }
}
