//! Turns a grid of work-items into CUDA's blocks and threads.

use bytemuck::{Pod, Zeroable};

use crate::error::{Error, Result};
use crate::kernel::Grid;

const MAX_BLOCK: [usize; 3] = [1024, 1024, 64];
const MAX_BLOCKS: [usize; 3] = [i32::MAX as usize, 65_535, 65_535];

/// The default block size, which fills every architecture's multiprocessors, and leaves each thread enough registers.
const PREFERRED_THREADS: usize = 256;

/// A kernel's constraints on its launches.
#[derive(Clone, Copy)]
pub(super) struct Constraints {
    pub max_threads: usize,
    /// From `reqd_work_group_size`.
    pub required: Option<[usize; 3]>,
    /// Whether the kernel's entry takes a [`Range`], and stops the threads outside it.
    pub takes_range: bool,
    /// Whether a block size that is chosen here must divide the grid, as OpenCL's would.
    pub needs_whole_blocks: bool,
}

/// `vaddr_range` in `opencl.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Range {
    items: [u64; 3],
    offset: [u64; 3],
    /// The blocks along x and y if all the blocks were laid along x, else 0.
    folded: [u32; 2],
    dims: u64,
}

// SAFETY: a `Range` is plain integers with no padding.
unsafe impl Zeroable for Range {}
// SAFETY: as above.
unsafe impl Pod for Range {}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Geometry {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub range: Range,
}

fn padded(sizes: &[usize]) -> [usize; 3] {
    std::array::from_fn(|dim| *sizes.get(dim).unwrap_or(&1))
}

fn product(sizes: [usize; 3]) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}

fn within(sizes: [usize; 3], limits: [usize; 3]) -> bool {
    (0..3).all(|dim| sizes[dim] <= limits[dim])
}

impl Constraints {
    /// `grid` is valid and not empty.
    #[inline]
    pub fn plan(&self, grid: &Grid) -> Result<Geometry> {
        if grid.has_offset() && !self.takes_range {
            return Err(Grid::offset_refusal());
        }
        let items = padded(grid.global());
        let threads = grid.local().map(padded).or(self.required);
        let threads = threads.unwrap_or_else(|| self.choose(items));
        self.check_block(items, threads)?;
        let mut blocks: [usize; 3] = std::array::from_fn(|dim| items[dim].div_ceil(threads[dim]));
        let mut folded = [0; 2];
        if !within(blocks, MAX_BLOCKS) {
            if !self.takes_range || product(blocks) > MAX_BLOCKS[0] {
                return Err(Error::invalid(format!(
                    "the grid needs {blocks:?} blocks, and CUDA allows {MAX_BLOCKS:?}"
                )));
            }
            (folded, blocks) = ([blocks[0] as u32, blocks[1] as u32], [product(blocks), 1, 1]);
        }
        let (items, dims) = (items.map(|size| size as u64), grid.global().len() as u64);
        let [blocks, threads] = [blocks, threads].map(|sizes| sizes.map(|size| size as u32));
        let offset = std::array::from_fn(|dim| *grid.offset().get(dim).unwrap_or(&0) as u64);
        Ok(Geometry { blocks, threads, range: Range { items, offset, folded, dims } })
    }

    #[inline]
    fn choose(&self, items: [usize; 3]) -> [usize; 3] {
        let mut threads_left = PREFERRED_THREADS.min(self.max_threads);
        std::array::from_fn(|dim| {
            let mut threads = items[dim].min(threads_left).min(MAX_BLOCK[dim]);
            while self.needs_whole_blocks && !items[dim].is_multiple_of(threads) {
                threads -= 1;
            }
            threads_left /= threads;
            threads
        })
    }

    #[inline]
    fn check_block(&self, items: [usize; 3], threads: [usize; 3]) -> Result<()> {
        let problem = match self.required {
            Some(required) if required != threads => format!("is not the required {required:?}"),
            _ if product(threads) > self.max_threads => {
                format!("exceeds the {} threads that this kernel can have", self.max_threads)
            }
            _ if !within(threads, MAX_BLOCK) => format!("exceeds CUDA's {MAX_BLOCK:?}"),
            _ if !self.takes_range
                && (0..3).any(|dim| !items[dim].is_multiple_of(threads[dim])) =>
            {
                format!("does not divide the grid {items:?}, as CUDA C and PTX need; round that up")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("the local size {threads:?} {problem}")))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_chosen_geometry_is_legal_and_covers_the_grid(
            items in prop::collection::vec(prop_oneof![1..40usize, 1..1200usize], 1..=3),
            max_threads in 1..=1024usize,
            needs_whole_blocks: bool,
        ) {
            let constraints = Constraints { max_threads, required: None, takes_range: true, needs_whole_blocks };
            let Geometry { blocks, threads, .. } = constraints.plan(&Grid::new(&items)).unwrap();
            let [blocks, threads] = [blocks, threads].map(|sizes| sizes.map(|size| size as usize));
            prop_assert!(product(threads) <= max_threads && within(threads, MAX_BLOCK));
            for (dim, items) in padded(&items).into_iter().enumerate() {
                let excess = blocks[dim] * threads[dim] - items;
                let most = if needs_whole_blocks { 1 } else { threads[dim] };
                prop_assert!(excess < most);
            }
        }
    }

    #[test]
    fn too_many_rows_are_folded_if_the_kernel_can_unfold_them() {
        let constraints = Constraints {
            max_threads: 1024,
            required: None,
            takes_range: true,
            needs_whole_blocks: false,
        };
        let grid = Grid::new([512, 70_000, 2]);
        let Geometry { blocks, range, .. } = constraints.plan(&grid).unwrap();
        assert_eq!((blocks, range.folded), ([280_000, 1, 1], [2, 70_000]));
        assert!(Constraints { takes_range: false, ..constraints }.plan(&grid).is_err());
        assert!(constraints.plan(&Grid::new([1 << 20, 1 << 20])).is_err());
    }
}
