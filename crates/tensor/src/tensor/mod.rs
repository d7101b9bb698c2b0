//! Tensors: creating them, viewing them, and sharing their storage.
//!
//! - W1: the owners of a storage are the clones of its `Arc`. Queued work is not an owner; the
//!   library orders that against later writes.
//! - W2: every write passes [`Tensor::view_mut`], and reads the address and strides only afterwards.
//! - W3: a detaching copy is queued before its tensor drops the old storage, so a tensor that then
//!   becomes the only owner writes after the copy.

mod arithmetic;
mod convert;
mod display;
mod npy;
mod view_mut;

use std::ops::RangeBounds;
#[cfg(not(loom))]
use std::sync::Arc;

#[cfg(loom)]
use loom::sync::Arc;
use vaddr::{Allocation, Error, Result, VPtr};

use crate::context::Context;
use crate::element::Element;
use crate::kernels::Source;
use crate::layout::Layout;
use crate::strided::Strided;

pub use arithmetic::Operand;
pub use npy::read_npy;
pub use view_mut::ViewMut;

/// An array of numbers on a device, which behaves as a value.
///
/// Clones and views share the storage, and take the same time at any size. The first write to a
/// tensor that shares it *detaches*: it copies its own elements, on the device. A sole owner writes in
/// place. No write is ever seen through another tensor.
///
/// # Errors
///
/// Methods fail with `InvalidInput` for axes or shapes that do not fit, `OutOfBounds` for an index,
/// `TooLarge` if a size overflows, `Foreign` for tensors of two devices, and with the device's errors.
/// The tensor then keeps its value.
pub struct Tensor<T> {
    /// This is an error only in a clone that had to copy its elements and failed.
    storage: Result<Arc<Allocation<T>>>,
    layout: Layout,
    /// Whether a pointer from `ptr_mut` is in use. The tensor is then contiguous, and its storage's only owner.
    lent: bool,
    context: Context,
}

impl<T: Element> Tensor<T> {
    /// A tensor whose elements are unspecified until they are written.
    pub fn unfilled(context: &Context, shape: &[usize]) -> Result<Self> {
        let layout = Layout::dense(shape)?;
        let memory = context.stream().allocate(layout.len());
        let memory =
            memory.map_err(|error| error.context(format_args!("a tensor of shape {shape:?}")))?;
        Self::from_allocation(context, shape, memory)
    }

    /// A tensor with every element `value`.
    pub fn full(context: &Context, shape: &[usize], value: T) -> Result<Self> {
        let tensor = Self::unfilled(context, shape)?;
        context.assign(tensor.elements()?, Source::Scalar(value))?;
        Ok(tensor)
    }

    /// A tensor of zeros.
    pub fn zeros(context: &Context, shape: &[usize]) -> Result<Self> {
        Self::full(context, shape, T::ZERO)
    }

    /// Takes over memory that holds the elements in row-major order.
    pub fn from_allocation(
        context: &Context,
        shape: &[usize],
        memory: Allocation<T>,
    ) -> Result<Self> {
        let layout = dense_with_len(shape, memory.len())?;
        context.device().check_range(&memory, memory.len())?;
        Ok(Self { storage: Ok(Arc::new(memory)), layout, lent: false, context: context.clone() })
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The elements of storage from one index to the next, along each axis.
    pub fn strides(&self) -> &[isize] {
        self.layout.strides()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether some axis has length 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.layout.is_contiguous()
    }

    /// Where its work is queued.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Every `step`-th index of `range` along `axis`. A negative step starts from the range's end.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
        self.viewed(self.layout.slice(axis, range, step)?)
    }

    /// The elements at `index` along `axis`, without that axis.
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        self.viewed(self.layout.select(axis, index)?)
    }

    /// With one axis reversed.
    pub fn flip(&self, axis: usize) -> Result<Self> {
        self.slice(axis, .., -1)
    }

    /// With two axes exchanged.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        self.viewed(self.layout.transpose(first, second)?)
    }

    /// With axis `order[i]` as axis `i`.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        self.viewed(self.layout.permute(order)?)
    }

    /// Repeated along new leading axes and along axes of length 1, as NumPy does it.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        self.viewed(self.layout.broadcast(shape)?)
    }

    /// The same elements in the same order, in another shape. Reshaping never copies: where no strides can
    /// express the result it fails, and [`Tensor::contiguous`] must come first.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        self.viewed(reshaped(self.layout, shape)?)
    }

    /// A clone if this is contiguous, and else a contiguous copy.
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() { self.viewed(self.layout) } else { self.copied(self.layout) }
    }

    /// The first element of a contiguous tensor, for kernels that only read. The memory holds this value for as
    /// long as the tensor lives and is not written.
    pub fn ptr(&self) -> Result<VPtr<T>> {
        self.check_contiguous()?;
        Ok(self.elements()?.start.offset(self.layout.offset as i64))
    }

    fn check_contiguous(&self) -> Result<()> {
        if self.is_contiguous() {
            return Ok(());
        }
        let (shape, strides) = (self.shape(), self.strides());
        Err(Error::invalid(format!(
            "the shape {shape:?} with strides {strides:?} is not contiguous; call `contiguous`"
        )))
    }

    fn elements(&self) -> Result<Strided<T>> {
        let storage = self.storage.as_ref().map_err(Error::clone)?;
        Ok(Strided { start: storage.ptr(), layout: self.layout })
    }

    /// Another owner of the elements that `layout` picks.
    fn viewed(&self, layout: Layout) -> Result<Self> {
        if self.lent {
            return self.detached(layout);
        }
        Ok(Self {
            storage: Ok(self.storage.clone()?),
            layout,
            lent: false,
            context: self.context.clone(),
        })
    }

    fn detached(&self, layout: Layout) -> Result<Self> {
        self.copied(layout).inspect(|_| self.context.note_detaching_copy())
    }

    fn copied(&self, layout: Layout) -> Result<Self> {
        let (from, copy) = (
            Strided { layout, ..self.elements()? },
            Self::unfilled(&self.context, layout.shape())?,
        );
        self.context.assign(copy.elements()?, Source::Elements(from))?;
        Ok(copy)
    }
}

fn reshaped(layout: Layout, shape: &[usize]) -> Result<Layout> {
    layout.reshape(shape)?.ok_or_else(|| {
        let (from, strides) = (layout.shape(), layout.strides());
        Error::invalid(format!(
            "{from:?} with strides {strides:?} cannot be seen as {shape:?}; call `contiguous`"
        ))
    })
}

fn dense_with_len(shape: &[usize], len: usize) -> Result<Layout> {
    let layout = Layout::dense(shape)?;
    if layout.len() != len {
        return Err(Error::invalid(format!(
            "the shape {shape:?} has {} elements, not {len}",
            layout.len()
        )));
    }
    Ok(layout)
}

impl<T: Element> Clone for Tensor<T> {
    fn clone(&self) -> Self {
        self.viewed(self.layout).unwrap_or_else(|error| Self {
            storage: Err(if self.lent {
                error.context("this clone of a lent tensor has no value")
            } else {
                error
            }),
            layout: self.layout,
            lent: false,
            context: self.context.clone(),
        })
    }
}
