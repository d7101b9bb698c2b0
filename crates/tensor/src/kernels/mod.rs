//! The kernels for everything except matrix products: an elementwise map, and a reduction.
//!
//! Each exists in portable OpenCL C and as a host function. Every operand is passed with its whole
//! extent, which the launch checks, so these functions are safe whatever the pointers are.

mod host;
mod indexer;

use vaddr::{Arg, Grid, HostKernel, Kernel, Result, VPtr};

use crate::context::Context;
use crate::element::Element;
use crate::layout::Layout;
use crate::strided::Strided;
use indexer::{Indexer, ReducedAxis};

const SOURCE: &str = include_str!("strided.cl");

/// The work-group size. It is fixed because PoCL compiles a kernel again for each new size.
const GROUP: usize = 128;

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
                device.compile(SOURCE, T::OPTIONS, name)
            }
        })
    }

    /// All three have one shape. `out` repeats no element, and an input is either `out` itself or
    /// apart from it.
    pub(crate) fn map<T: Element>(
        &self,
        out: Strided<T>,
        op: Map<T>,
        a: Strided<T>,
        b: Source<T>,
    ) -> Result<()> {
        let count = out.layout.len();
        if count == 0 {
            return Ok(());
        }
        let (b_arg, b_layout, scalar) = match (b, op) {
            (Source::Elements(b), Map::AddScaled(factor)) => (b.reads(), b.relative(), factor),
            (Source::Elements(b), _) => (b.reads(), b.relative(), T::ZERO),
            (Source::Scalar(scalar), _) => (VPtr::<T>::NULL.into(), out.relative(), scalar),
        };
        let indexer = Indexer::new([out.relative(), a.relative(), b_layout]);
        let name = if indexer.is_dense() { "map_dense" } else { "map" };
        let kernel = self.strided_kernel::<T, _>(name, host::map::<T>)?;
        let args =
            (op.code(), Arg::value(&indexer), out.writes(), a.reads(), b_arg, scalar.into_arg());
        // SAFETY: the indexer stays within the three extents, and each element of `out` has one writer.
        unsafe { self.stream().launch(&kernel, grid(count), args) }
    }

    /// `out` repeats no element, and does not overlap `from`.
    pub(crate) fn assign<T: Element>(&self, out: Strided<T>, from: Source<T>) -> Result<()> {
        let (len, first) =
            (out.layout.len(), |of: Strided<T>| of.start.offset(of.layout.offset as i64));
        match from {
            _ if len == 0 => Ok(()),
            _ if !out.layout.is_contiguous() => self.map(out, Map::Second, out, from),
            Source::Scalar(value) => self.stream().fill(first(out), value, len),
            Source::Elements(from) if from.layout.is_contiguous() => {
                self.stream().copy(first(out), first(from), len)
            }
            Source::Elements(_) => self.map(out, Map::Second, out, from),
        }
    }

    /// Reduces `a` and `b`, of one shape that is not empty, along `axis` into dense memory at `out`.
    /// Only [`Reduce::SumOfProducts`] uses `b`.
    pub(crate) fn reduce<T: Element>(
        &self,
        out: VPtr<T>,
        op: Reduce,
        [a, b]: [Strided<T>; 2],
        axis: usize,
    ) -> Result<()> {
        let kept = Layout::dense(a.layout.without(axis).shape())?;
        let (len, results) = (a.layout.shape()[axis], kept.len());
        let parts = len.div_ceil(FAN_IN);
        let partial =
            (parts > 1).then(|| self.stream().allocate::<T>(parts * results)).transpose()?;
        let into = partial.as_ref().map_or(out, |partial| partial.ptr());

        let indexer = Indexer::new([kept, a.relative().without(axis), b.relative().without(axis)]);
        let strides = [a, b].map(|input| input.layout.strides()[axis] as i64);
        let reduced = ReducedAxis { len: len as u64, strides, branches: FAN_IN as u64 };
        let kernel = self.strided_kernel::<T, _>("reduce", host::reduce::<T>)?;
        let (indexer, reduced, written) =
            (Arg::value(&indexer), Arg::value(&reduced), Arg::writes(into, parts * results));
        // SAFETY: the indexer and the axis together stay within the inputs' extents, and each of the
        // `parts * results` outputs has one writer.
        unsafe {
            let args = (op as u32, indexer, reduced, written, a.reads(), b.reads());
            self.stream().launch(&kernel, grid(parts * results), args)?;
        }
        if parts == 1 {
            return Ok(());
        }
        let partial = Strided { start: into, layout: Layout::dense(&[parts, results])? };
        self.reduce(out, if op == Reduce::Maximum { op } else { Reduce::Sum }, [partial; 2], 0)
    }
}
