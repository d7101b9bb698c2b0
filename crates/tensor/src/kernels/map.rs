//! Runs an elementwise map whole or by parts, and makes fills and copies of it.

use vaddr::{Allocation, Result};

use super::{Map, Source};
use crate::context::Context;
use crate::element::Element;
use crate::layout::Layout;
use crate::parts::{Pass, halved, runs};
use crate::strided::Strided;

/// The output and the two inputs of a map.
type Operands<T> = [Strided<T>; 3];

impl Context {
    /// All three have one shape. `out` repeats no element, and an input is either `out` itself or
    /// apart from it.
    pub(crate) fn map<T: Element>(
        &self,
        out: Strided<T>,
        op: Map<T>,
        a: Strided<T>,
        b: Source<T>,
    ) -> Result<()> {
        if out.layout.len() == 0 {
            return Ok(());
        }
        let operands = [out, a, if let Source::Elements(b) = b { b } else { out }];
        let run = |[out, a, second]: Operands<T>, pass| match (pass, b) {
            (Pass::Rehearsal, _) => self.touch(out, [a, second], None),
            (Pass::Real, Source::Scalar(_)) => self.launch_map(out, op, a, b),
            (Pass::Real, _) => self.launch_map(out, op, a, Source::Elements(second)),
        };
        let by_parts = || {
            self.rehearsed(
                |part_bytes| first_part(operands, part_bytes),
                |part, pass| for_each_part(operands, part.shape(), &|part| run(part, pass)),
            )
        };
        let fits = self.holds(&mut operands.map(|operand| operand.addresses()), &[]);
        self.whole_or(fits, || run(operands, Pass::Real), by_parts)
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

    /// A copy of `input` with no gaps, and the [temporary](Context::temporary) that holds it.
    pub(crate) fn dense_copy<T: Element>(
        &self,
        input: Strided<T>,
        fits: bool,
    ) -> Result<(Strided<T>, Allocation<T>)> {
        let memory = self.temporary(input.layout.len(), fits)?;
        let copy = Strided { start: memory.ptr(), layout: Layout::dense(input.layout.shape())? };
        self.assign(copy, Source::Elements(input))?;
        Ok((copy, memory))
    }
}

/// Halves the axis that reaches furthest, until the windows fit `part_bytes` or hold one element each.
fn first_part<T: Element>(mut operands: Operands<T>, part_bytes: u64) -> Result<Layout> {
    loop {
        let layout = operands[0].layout;
        if layout.len() == 1
            || operands.iter().map(Strided::extent_bytes).sum::<u64>() <= part_bytes
        {
            return Ok(layout);
        }
        let reach = |&axis: &usize| {
            let strides = operands.iter().map(|it| it.layout.strides()[axis].unsigned_abs());
            strides.max().map(|stride| stride * (layout.shape()[axis] - 1))
        };
        let axis = (0..layout.shape().len()).max_by_key(reach).expect("it has several elements");
        operands = Strided::slice_each(operands, axis, 0..halved(layout.shape()[axis]))?;
    }
}

/// Runs each part of the shape `part`, with the outer axes changing slowest.
fn for_each_part<T: Element>(
    operands: Operands<T>,
    part: &[usize],
    run: &impl Fn(Operands<T>) -> Result<()>,
) -> Result<()> {
    let shape = operands[0].layout.shape();
    let Some(axis) = (0..part.len()).find(|&axis| shape[axis] > part[axis]) else {
        return run(operands);
    };
    runs(shape[axis], part[axis])
        .try_for_each(|it| for_each_part(Strided::slice_each(operands, axis, it)?, part, run))
}
