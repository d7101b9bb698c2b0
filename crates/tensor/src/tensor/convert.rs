//! Moves tensors to and from the host, and between devices.

use ndarray::{ArrayD, AsArray, Dimension};
use vaddr::{Error, Result};

use super::{Tensor, dense_with_len};
use crate::context::Context;
use crate::element::Element;

impl<T: Element> Tensor<T> {
    /// Uploads elements in row-major order.
    pub fn from_slice(context: &Context, shape: &[usize], elements: &[T]) -> Result<Self> {
        dense_with_len(shape, elements.len())?;
        Self::from_allocation(context, shape, context.stream().upload(elements)?)
    }

    /// Uploads an `ndarray` array or view, whatever its strides.
    pub fn from_ndarray<'a, D: Dimension>(
        context: &Context,
        array: impl AsArray<'a, T, D>,
    ) -> Result<Self> {
        let array = array.into();
        // Allocate on the device first: it returns an error for a size at which a host allocation would abort.
        let tensor = Self::unfilled(context, array.shape())?;
        let in_order = array.as_standard_layout();
        context
            .stream()
            .write(tensor.ptr()?, in_order.as_slice().expect("its layout is standard"))?;
        Ok(tensor)
    }

    /// Downloads the elements in row-major order.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let copy = (!self.is_contiguous()).then(|| self.copied(self.layout)).transpose()?;
        self.context.stream().read_vec(copy.as_ref().unwrap_or(self).ptr()?, self.len())
    }

    /// Downloads the elements as an `ndarray` array.
    pub fn to_ndarray(&self) -> Result<ArrayD<T>> {
        Ok(ArrayD::from_shape_vec(self.shape(), self.to_vec()?).expect("the lengths match"))
    }

    /// Downloads one element.
    pub fn get(&self, index: &[usize]) -> Result<T> {
        if index.len() != self.shape().len() {
            return Err(Error::invalid(format!(
                "{index:?} is no index into the shape {:?}",
                self.shape()
            )));
        }
        let mut axes = index.iter().enumerate();
        let one = axes.try_fold(self.layout, |layout, (axis, &at)| layout.slice(axis, at..=at, 1));
        let one = one.map_err(|error| {
            error.context(format_args!("{index:?} in the shape {:?}", self.shape()))
        })?;
        self.context.stream().get(self.elements()?.start.offset(one.offset as i64))
    }

    /// The same value, with its work queued on `context`. On the same device this is a clone, and on
    /// another a contiguous copy.
    pub fn to(&self, context: &Context) -> Result<Self> {
        if context.device() == self.context.device() {
            return Ok(Self { context: context.clone(), ..self.viewed(self.layout)? });
        }
        let result = Self::unfilled(context, self.shape())?;
        let copy = (!self.is_contiguous()).then(|| self.copied(self.layout)).transpose()?;
        let from = copy.as_ref().unwrap_or(self).ptr()?;
        context.stream().copy_from(result.ptr()?, self.context.stream(), from, self.len())?;
        Ok(result)
    }
}
