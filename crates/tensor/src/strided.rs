//! A pointer with a layout, which is how kernels take their operands.

use vaddr::{Arg, VPtr};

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

    pub fn reads(&self) -> Arg<'static> {
        let (lowest, len) = self.extent();
        Arg::reads(lowest, len)
    }

    pub fn writes(&self) -> Arg<'static> {
        let (lowest, len) = self.extent();
        Arg::writes(lowest, len)
    }

    /// With its offset counted from the start of its extent.
    pub fn relative(&self) -> Layout {
        let mut layout = self.layout;
        layout.offset -= layout.span().start;
        layout
    }
}
