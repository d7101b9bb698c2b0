//! The shape of a launch.

use crate::error::{Error, Result};

/// The work-items of a launch in one to three dimensions, and optionally their work-group size.
///
/// A grid counts work-items, as OpenCL does, and not CUDA's blocks: `<<<4, 64>>>` is `Grid::new(256).with_local(64)`. A
/// launch also takes a plain `usize` or an array where it takes a grid.
///
/// ```
/// let grid = vaddr::Grid::new([640, 480]).with_local([16, 16]);
/// assert_eq!((grid.global(), grid.items()), (&[640, 480][..], 307_200));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grid {
    global: Sizes,
    local: Option<Sizes>,
    offset: Option<Sizes>,
}

/// A size for each dimension, made from a `usize`, an array or a slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// Also of a list that is too long, so that the launch can refuse it.
    dims: usize,
    sizes: [usize; 3],
}

impl Sizes {
    #[inline]
    fn new(given: &[usize]) -> Self {
        Self { dims: given.len(), sizes: std::array::from_fn(|dim| *given.get(dim).unwrap_or(&1)) }
    }

    #[inline]
    fn as_slice(&self) -> &[usize] {
        &self.sizes[..self.dims.min(3)]
    }
}

impl From<usize> for Sizes {
    #[inline]
    fn from(size: usize) -> Self {
        Self::new(&[size])
    }
}

impl<const DIMS: usize> From<[usize; DIMS]> for Sizes {
    #[inline]
    fn from(sizes: [usize; DIMS]) -> Self {
        Self::new(&sizes)
    }
}

impl From<&[usize]> for Sizes {
    #[inline]
    fn from(sizes: &[usize]) -> Self {
        Self::new(sizes)
    }
}

impl From<&Vec<usize>> for Sizes {
    fn from(sizes: &Vec<usize>) -> Self {
        Self::new(sizes)
    }
}

impl Grid {
    /// The number of work-items in each dimension. The backend chooses the work-group size.
    #[inline]
    pub fn new(global: impl Into<Sizes>) -> Self {
        Self { global: global.into(), local: None, offset: None }
    }

    /// Sets the work-group size, which needs as many dimensions as the grid, and must divide it.
    #[inline]
    pub fn with_local(self, local: impl Into<Sizes>) -> Self {
        Self { local: Some(local.into()), ..self }
    }

    /// Sets the first work-item's global id, which needs as many dimensions as the grid. CUDA C and PTX have none, and a
    /// host function must add it itself.
    #[inline]
    pub fn with_offset(self, offset: impl Into<Sizes>) -> Self {
        Self { offset: Some(offset.into()), ..self }
    }

    /// The first work-item's global id in each dimension.
    #[inline]
    pub fn offset(&self) -> &[usize] {
        self.offset.as_ref().map_or(&[0; 3][..self.global().len()], Sizes::as_slice)
    }

    /// The error of a kernel that cannot honour an offset.
    #[cold]
    pub(crate) fn offset_refusal() -> Error {
        Error::unsupported("it takes no global offset; pass that as an argument")
    }

    #[inline]
    pub(crate) fn has_offset(&self) -> bool {
        self.offset.is_some_and(|offset| offset.as_slice().iter().any(|&first| first != 0))
    }

    /// The work-items in each dimension.
    #[inline]
    pub fn global(&self) -> &[usize] {
        self.global.as_slice()
    }

    /// The work-group size, if one was set.
    #[inline]
    pub fn local(&self) -> Option<&[usize]> {
        self.local.as_ref().map(Sizes::as_slice)
    }

    /// The number of work-items in all. The product saturates; a launch refuses such a grid.
    #[inline]
    pub fn items(&self) -> usize {
        self.global.sizes.iter().fold(1, |items, &size| items.saturating_mul(size))
    }

    #[inline]
    pub(crate) fn validate(&self) -> Result<()> {
        let dims = self.global.dims;
        let problem = match self.local {
            _ if !(1..=3).contains(&dims) => format!("a grid has 1 to 3 dimensions, not {dims}"),
            _ if self.items() == usize::MAX => format!("the grid {:?} overflows", self.global()),
            Some(local) if local.dims != dims => {
                format!("the grid has {dims} dimensions, but its local size has {}", local.dims)
            }
            Some(local) if local.sizes.contains(&0) => {
                format!("the local size {:?} has a zero", local.as_slice())
            }
            _ => match self.offset {
                Some(offset) if offset.dims != dims => {
                    format!("the grid has {dims} dimensions, but its offset has {}", offset.dims)
                }
                Some(offset)
                    if (0..dims).any(|dim| {
                        offset.sizes[dim].checked_add(self.global.sizes[dim]).is_none()
                    }) =>
                {
                    format!(
                        "the grid {:?} overflows at the offset {:?}",
                        self.global(),
                        offset.as_slice()
                    )
                }
                _ => return Ok(()),
            },
        };
        Err(Error::invalid(problem))
    }
}

impl From<usize> for Grid {
    #[inline]
    fn from(items: usize) -> Self {
        Self::new([items])
    }
}

impl<const DIMS: usize> From<[usize; DIMS]> for Grid {
    #[inline]
    fn from(global: [usize; DIMS]) -> Self {
        Self::new(global)
    }
}
