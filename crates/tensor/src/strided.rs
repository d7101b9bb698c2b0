//! A pointer with a layout, which is how kernels take their operands.

use std::ops::Range;

use vaddr::{Arg, Result, VPtr};

use crate::element::Element;
use crate::layout::Layout;

/// Elements of device memory.
#[derive(Clone, Copy)]
pub(crate) struct Strided<T> {
    pub start: VPtr<T>,
    pub layout: Layout,
}

impl<T: Element> Strided<T> {
    /// The lowest address and the number of elements up to the highest. The layout must not be empty.
    pub fn extent(&self) -> (VPtr<T>, usize) {
        let span = self.layout.span();
        (self.start.offset(span.start as i64), span.len())
    }

    /// The size of the extent, or 0 if the layout is empty.
    pub fn extent_bytes(&self) -> u64 {
        if self.layout.len() == 0 {
            0
        } else {
            self.layout.span().len() as u64 * size_of::<T>() as u64
        }
    }

    /// The addresses of the extent. The layout must not be empty.
    pub fn addresses(&self) -> Range<u64> {
        let (lowest, len) = self.extent();
        lowest.addr().get()..(lowest + len).addr().get()
    }

    /// Cuts operands of one shape down to the same `part` of an axis.
    pub fn slice_each<const COUNT: usize>(
        mut operands: [Self; COUNT],
        axis: usize,
        part: Range<usize>,
    ) -> Result<[Self; COUNT]> {
        for operand in &mut operands {
            operand.layout = operand.layout.slice(axis, part.clone(), 1)?;
        }
        Ok(operands)
    }

    pub fn reads(&self) -> Arg<'static> {
        let (lowest, len) = self.extent();
        Arg::reads(lowest, len)
    }

    pub fn writes(&self) -> Arg<'static> {
        let (lowest, len) = self.extent();
        Arg::writes(lowest, len)
    }

    /// Whether its elements fill their extent. None may repeat.
    pub fn has_no_gaps(&self) -> bool {
        self.layout.len() == self.extent().1
    }

    /// For a kernel that writes every element, and reads none first.
    pub fn overwrites(&self) -> Arg<'static> {
        let (lowest, len) = self.extent();
        if self.has_no_gaps() { Arg::overwrites(lowest, len) } else { self.writes() }
    }

    /// With its offset counted from the start of its extent.
    pub fn relative(&self) -> Layout {
        let mut layout = self.layout;
        layout.offset -= layout.span().start;
        layout
    }
}
