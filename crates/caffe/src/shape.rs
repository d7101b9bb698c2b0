//! The shapes of blobs.

use std::fmt;
use std::ops::{Deref, RangeBounds};

use vaddr::{Error, ErrorKind, Result};

use crate::{invalid, require};

/// Kernels index with `int`, and their loops step a little past the end.
pub const MAX_LEN: usize = 2_000_000_000;

/// At most [`vaddr_tensor::MAX_RANK`] axes, none empty, and at most [`MAX_LEN`] elements.
#[derive(Clone, PartialEq, Eq)]
pub struct Shape(Vec<usize>);

impl Shape {
    pub const SCALAR: Self = Self(Vec::new());

    pub fn new<N: Copy + fmt::Debug + TryInto<usize>>(lens: &[N]) -> Result<Self> {
        let (axes, most) = (lens.len(), vaddr_tensor::MAX_RANK);
        require!(axes <= most, "a shape has {axes} axes, and the limit is {most}");
        let positive = |&len: &N| len.try_into().ok().filter(|&len| len > 0);
        let Some(checked) = lens.iter().map(positive).collect::<Option<Vec<usize>>>() else {
            return Err(invalid(format_args!("the shape {lens:?} has an axis shorter than 1")));
        };
        if checked.iter().fold(1usize, |total, &len| total.saturating_mul(len)) > MAX_LEN {
            let message = format!("the shape {lens:?} is too large: over {MAX_LEN} elements");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(Self(checked))
    }

    /// The elements along a run of axes.
    pub fn count(&self, axes: impl RangeBounds<usize>) -> usize {
        self.0[(axes.start_bound().cloned(), axes.end_bound().cloned())].iter().product()
    }

    /// The index of an axis, which is counted from the end if it is negative.
    pub fn axis(&self, axis: impl Into<i64>) -> Result<usize> {
        let (axis, rank) = (axis.into(), self.len() as i64);
        require!((-rank..rank).contains(&axis), "the shape {self} has no axis {axis}");
        Ok(axis.rem_euclid(rank) as usize)
    }

    /// The elements before an axis, along it, and after it.
    pub fn around(&self, axis: usize) -> [usize; 3] {
        [self.count(..axis), self[axis], self.count(axis + 1..)]
    }

    pub fn with_axis(&self, axis: usize, len: usize) -> Result<Self> {
        let mut lens = self.0.clone();
        lens[axis] = len;
        Self::new(&lens)
    }

    pub fn images(&self) -> Result<[usize; 4]> {
        self.0[..].try_into().map_err(|_| {
            invalid(format_args!("it needs (images, channels, height, width), and got {self}"))
        })
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}
