//! Shapes and strides. Nothing here touches a device.
//!
//! Every layout keeps this rule: the product of its non-zero lengths fits an `isize`, and unless it is
//! empty, each of its elements lies in the storage that it was made for.

use std::ops::{Bound, Range, RangeBounds};

use vaddr::{Error, ErrorKind, Result};

/// The most axes that a tensor has.
pub const MAX_RANK: usize = 8;

/// Strides and the offset count elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
    pub offset: isize,
}

impl Layout {
    /// The axes must keep the rule above.
    pub fn from_axes(axes: impl IntoIterator<Item = (usize, isize)>, offset: isize) -> Self {
        let mut layout = Self { rank: 0, shape: [1; MAX_RANK], strides: [0; MAX_RANK], offset };
        for (len, stride) in axes {
            (layout.shape[layout.rank], layout.strides[layout.rank]) = (len, stride);
            layout.rank += 1;
        }
        layout
    }

    /// Row-major, with no gaps.
    pub fn dense(shape: &[usize]) -> Result<Self> {
        if shape.len() > MAX_RANK {
            return Err(Error::invalid(format!(
                "the shape {shape:?} has more than {MAX_RANK} axes"
            )));
        }
        let (mut layout, mut stride) =
            (Self::from_axes(shape.iter().map(|&len| (len, 0)), 0), 1isize);
        for (axis, &len) in shape.iter().enumerate().rev() {
            layout.strides[axis] = stride;
            let next = isize::try_from(len.max(1)).ok().and_then(|len| stride.checked_mul(len));
            stride = next.ok_or_else(|| {
                let message = format!("the shape {shape:?} has more than {} elements", isize::MAX);
                Error::new(ErrorKind::TooLarge, message)
            })?;
        }
        Ok(layout)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + Clone + '_ {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    pub fn is_contiguous(&self) -> bool {
        let mut moving = self.axes().rev().filter(|&(len, _)| len != 1);
        let follows = |next: isize, (len, stride)| (stride == next).then(|| next * len as isize);
        self.len() == 0 || moving.try_fold(1, follows).is_some()
    }

    /// Whether some element of the storage appears twice.
    pub fn repeats(&self) -> bool {
        self.len() > 0 && self.axes().any(|(len, stride)| len > 1 && stride == 0)
    }

    /// The part of the storage from the lowest element to the highest. The layout must not be empty.
    pub fn span(&self) -> Range<isize> {
        let reaches = self.axes().map(|(len, stride)| (len as isize - 1) * stride);
        let behind: isize = reaches.clone().filter(|&reach| reach < 0).sum();
        let ahead: isize = reaches.filter(|&reach| reach > 0).sum();
        self.offset + behind..self.offset + ahead + 1
    }

    pub fn axis_len(&self, axis: usize) -> Result<usize> {
        let missing =
            || Error::invalid(format!("there is no axis {axis} in the shape {:?}", self.shape()));
        self.shape().get(axis).copied().ok_or_else(missing)
    }

    /// A negative step walks the range from its end.
    pub fn slice(
        mut self,
        axis: usize,
        range: impl RangeBounds<usize>,
        step: isize,
    ) -> Result<Self> {
        let len = self.axis_len(axis)?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        if step == 0 {
            return Err(Error::invalid("a slice's step cannot be 0"));
        }
        if start > end || end > len {
            let shape = self.shape();
            let message =
                format!("{start}..{end} is no range of axis {axis} in the shape {shape:?}");
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        self.shape[axis] = (end - start).div_ceil(step.unsigned_abs());
        if self.len() > 0 {
            self.offset += (if step > 0 { start } else { end - 1 }) as isize * self.strides[axis];
        }
        // With two elements or more, the step is shorter than the axis was, so this cannot overflow.
        if self.shape[axis] > 1 {
            self.strides[axis] *= step;
        }
        Ok(self)
    }

    pub fn select(self, axis: usize, index: usize) -> Result<Self> {
        Ok(self.slice(axis, index..=index, 1)?.without(axis))
    }

    /// The elements whose index along `axis` is 0.
    pub fn without(self, axis: usize) -> Self {
        let others = self.axes().enumerate().filter(|&(other, _)| other != axis);
        Self::from_axes(others.map(|(_, kept)| kept), self.offset)
    }

    pub fn transpose(mut self, first: usize, second: usize) -> Result<Self> {
        self.axis_len(first).and(self.axis_len(second))?;
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        Ok(self)
    }

    pub fn permute(self, order: &[usize]) -> Result<Self> {
        if order.len() != self.rank || !(0..self.rank).all(|axis| order.contains(&axis)) {
            let shape = self.shape();
            return Err(Error::invalid(format!(
                "{order:?} is no order of the axes of the shape {shape:?}"
            )));
        }
        Ok(Self::from_axes(
            order.iter().map(|&axis| (self.shape[axis], self.strides[axis])),
            self.offset,
        ))
    }

    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        let mut wider = Self { offset: self.offset, ..Self::dense(shape)? };
        let mismatch = || {
            Error::invalid(format!("the shape {:?} cannot be broadcast to {shape:?}", self.shape()))
        };
        let added = shape.len().checked_sub(self.rank).ok_or_else(mismatch)?;
        wider.strides = [0; MAX_RANK];
        for (axis, (len, stride)) in (added..).zip(self.axes()) {
            match len {
                _ if len == shape[axis] => wider.strides[axis] = stride,
                1 => {}
                _ => return Err(mismatch()),
            }
        }
        Ok(wider)
    }

    /// `None` if no strides give the elements in the same order.
    pub fn reshape(self, shape: &[usize]) -> Result<Option<Self>> {
        let mut reshaped = Self { offset: self.offset, ..Self::dense(shape)? };
        let (ours, theirs) = (self.len(), reshaped.len());
        if ours != theirs {
            let from = self.shape();
            return Err(Error::invalid(format!(
                "{from:?} has {ours} elements, and {shape:?} has {theirs}"
            )));
        }
        if ours == 0 {
            return Ok(Some(reshaped));
        }
        // Each run of evenly spaced elements must be split by whole new axes.
        let [runs] = merged([self]);
        let mut runs = runs.axes().rev();
        let (mut left, mut stride) = (1, 1);
        for (axis, &len) in shape.iter().enumerate().rev().filter(|&(_, &len)| len > 1) {
            if left == 1 {
                (left, stride) = runs.next().expect("the lengths are equal");
            }
            if !left.is_multiple_of(len) {
                return Ok(None);
            }
            reshaped.strides[axis] = stride;
            (left, stride) = (left / len, stride.wrapping_mul(len as isize));
        }
        Ok(Some(reshaped))
    }
}

/// The dense layout of the shape that both broadcast to.
pub(crate) fn common_shape(first: &[usize], second: &[usize]) -> Result<Layout> {
    let (rank, mut shape) = (first.len().max(second.len()), [1; MAX_RANK]);
    for given in [first, second] {
        for (common, &len) in shape[rank - given.len()..].iter_mut().zip(given) {
            match (*common, len) {
                (1, _) => *common = len,
                (common, len) if len == 1 || len == common => {}
                _ => {
                    return Err(Error::invalid(format!(
                        "the shapes {first:?} and {second:?} do not match"
                    )));
                }
            }
        }
    }
    Layout::dense(&shape[..rank])
}

/// Layouts of one shape that is not empty, with as few axes as keep the order of their elements.
pub(crate) fn merged<const COUNT: usize>(layouts: [Layout; COUNT]) -> [Layout; COUNT] {
    let mut coalesced = layouts.map(|layout| Layout::from_axes([], layout.offset));
    for (axis, &len) in layouts[0].shape().iter().enumerate().filter(|&(_, &len)| len != 1) {
        let continues = |(new, old): (&Layout, &Layout)| {
            new.strides()
                .last()
                .is_some_and(|&outer| old.strides[axis].checked_mul(len as isize) == Some(outer))
        };
        let joins = coalesced.iter().zip(&layouts).all(continues);
        for (new, old) in coalesced.iter_mut().zip(&layouts) {
            new.rank += usize::from(!joins);
            new.shape[new.rank - 1] *= len;
            new.strides[new.rank - 1] = old.strides[axis];
        }
    }
    coalesced
}
