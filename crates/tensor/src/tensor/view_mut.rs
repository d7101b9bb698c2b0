//! Writes in place, through a borrow of a tensor that is the only owner of its storage.

use std::fmt;
use std::ops::RangeBounds;

use vaddr::{Error, ErrorKind, Result, VPtr};

use super::arithmetic::Operand;
use super::{Arc, Tensor, reshaped};
use crate::context::Context;
use crate::element::Element;
use crate::kernels::Map;
use crate::layout::Layout;
use crate::strided::Strided;

/// Some of a tensor's elements, borrowed for writing. See [`Tensor::view_mut`].
///
/// ```
/// # use vaddr_tensor::{Context, Tensor};
/// let mut t = Tensor::<i32>::zeros(&Context::open("cpu")?, &[2, 3])?;
/// t.view_mut()?.select(0, 1)?.slice(0, .., 2)?.fill(7)?;
/// assert_eq!(t.to_vec()?, [0, 0, 0, 7, 0, 7]);
/// # Ok::<(), vaddr::Error>(())
/// ```
pub struct ViewMut<'a, T> {
    context: &'a Context,
    elements: Strided<T>,
}

impl<'a, T: Element> ViewMut<'a, T> {
    fn new(context: &'a Context, elements: Strided<T>) -> Self {
        Self { context, elements }
    }

    fn narrowed(&mut self, layout: Layout) -> ViewMut<'_, T> {
        ViewMut::new(self.context, Strided { layout, ..self.elements })
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.elements.layout.shape()
    }

    /// As [`Tensor::slice`].
    pub fn slice(
        &mut self,
        axis: usize,
        range: impl RangeBounds<usize>,
        step: isize,
    ) -> Result<ViewMut<'_, T>> {
        Ok(self.narrowed(self.elements.layout.slice(axis, range, step)?))
    }

    /// As [`Tensor::select`].
    pub fn select(&mut self, axis: usize, index: usize) -> Result<ViewMut<'_, T>> {
        Ok(self.narrowed(self.elements.layout.select(axis, index)?))
    }

    /// As [`Tensor::flip`].
    pub fn flip(&mut self, axis: usize) -> Result<ViewMut<'_, T>> {
        self.slice(axis, .., -1)
    }

    /// As [`Tensor::transpose`].
    pub fn transpose(&mut self, first: usize, second: usize) -> Result<ViewMut<'_, T>> {
        Ok(self.narrowed(self.elements.layout.transpose(first, second)?))
    }

    /// As [`Tensor::permute`].
    pub fn permute(&mut self, order: &[usize]) -> Result<ViewMut<'_, T>> {
        Ok(self.narrowed(self.elements.layout.permute(order)?))
    }

    /// As [`Tensor::reshape`].
    pub fn reshape(&mut self, shape: &[usize]) -> Result<ViewMut<'_, T>> {
        Ok(self.narrowed(reshaped(self.elements.layout, shape)?))
    }

    /// No operand can overlap the view: a tensor that shared its storage would have made it detach.
    fn update(&mut self, op: Map<T>, operand: Operand<'_, T>) -> Result<()> {
        let from = operand.source(self.context, self.shape())?;
        match op {
            Map::Second => self.context.assign(self.elements, from),
            _ => self.context.map(self.elements, op, self.elements, from),
        }
    }
}

impl<T: Element> Tensor<T> {
    /// The first element of a contiguous tensor, for kernels that write. This counts as a write.
    ///
    /// Until [`Tensor::end_ptr_mut`] the storage is not shared: clones and views copy at once, so that
    /// writes through the pointer change only this tensor. A clone that finds no memory for that fails
    /// at each use.
    pub fn ptr_mut(&mut self) -> Result<VPtr<T>> {
        self.check_contiguous()?;
        self.view_mut()?;
        self.lent = true;
        self.ptr()
    }

    /// Says that nothing more will be queued through a pointer from [`Tensor::ptr_mut`].
    pub fn end_ptr_mut(&mut self) {
        self.lent = false;
    }

    /// Borrows the elements for writing, after detaching if that is needed. Writes through the view
    /// never copy.
    pub fn view_mut(&mut self) -> Result<ViewMut<'_, T>> {
        if self.obstacle_to_writing().is_some() {
            *self = self.detached(self.layout)?;
        }
        Ok(ViewMut::new(&self.context, self.elements()?))
    }

    /// Like [`Tensor::view_mut`], but fails with `Owned` where that would copy.
    pub fn try_view_mut(&mut self) -> Result<ViewMut<'_, T>> {
        match self.obstacle_to_writing() {
            Some(reason) => {
                Err(Error::new(ErrorKind::Owned, format!("a write would copy, since {reason}")))
            }
            None => self.view_mut(),
        }
    }

    fn obstacle_to_writing(&mut self) -> Option<&'static str> {
        let storage = self.storage.as_mut().ok()?;
        if self.layout.len() == 0 {
            return None;
        }
        if Arc::get_mut(storage).is_none() {
            return Some("another tensor shares the storage");
        }
        self.layout.repeats().then_some("the tensor is broadcast, and so repeats its elements")
    }

    fn update(&mut self, op: Map<T>, operand: Operand<'_, T>) -> Result<()> {
        // The operand is checked first, so that a refused call does not detach.
        operand.source(&self.context, self.shape())?;
        self.view_mut()?.update(op, operand)
    }
}

macro_rules! updates {
    ($($(#[$doc:meta])* $name:ident: $op:ident,)*) => {
        updates!(@for Tensor<T>, $($(#[$doc])* $name: $op,)*);
        updates!(@for ViewMut<'_, T>, $($(#[$doc])* $name: $op,)*);
    };
    (@for $target:ty, $($(#[$doc:meta])* $name:ident: $op:ident,)*) => {
        impl<T: Element> $target {
            /// Sets every element to `value`.
            pub fn fill(&mut self, value: T) -> Result<()> {
                self.assign(value)
            }

            $(
                $(#[$doc])*
                pub fn $name<'o>(&mut self, other: impl Into<Operand<'o, T>>) -> Result<()> {
                    self.update(Map::$op, other.into())
                }
            )*
        }
    };
}

updates! {
    /// Copies the elements of `other`, broadcast to this shape.
    assign: Second,
    /// Adds `other`, broadcast to this shape.
    add_assign: Add,
    /// Subtracts `other`, broadcast to this shape.
    sub_assign: Subtract,
    /// Multiplies by `other`, broadcast to this shape.
    mul_assign: Multiply,
    /// Divides by `other`, broadcast to this shape.
    div_assign: Divide,
}

impl<T: Element> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ViewMut").field("shape", &self.shape()).finish_non_exhaustive()
    }
}
