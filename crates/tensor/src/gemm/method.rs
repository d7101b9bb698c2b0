//! Our own kernels for products: which one a product takes, the order in which it adds, and its launch.

use vaddr::{Arg, Grid, Result, Stream, VPtr};

use super::{host, host_gemv};
use crate::element::Real;
use crate::engines::GemmEngine;
use crate::engines::Product;
use crate::kernel_cache::KernelCache;

const PORTABLE: &str = concat!(include_str!("shape.cl"), include_str!("local_tiled.cl"));
const PORTABLE_GEMV: &str = concat!(include_str!("shape.cl"), include_str!("gemv.cl"));
const FOR_CPUS: &str = concat!(
    include_str!("shape.cl"),
    include_str!("vectors.cl"),
    include_str!("register_tiled.cl")
);
const GEMV_FOR_CPUS: &str =
    concat!(include_str!("shape.cl"), include_str!("vectors.cl"), include_str!("cpu_gemv.cl"));

/// A kernel. Each adds in an order of its own, so all tiles of a product take the one that the whole would.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    HostGemv,
    HostGemm,
    GemvRows,
    GemvColumns,
    GemvGroups,
    GemvItems,
    Registers,
    Local,
}

/// The order in which a kernel adds the terms of one result, as far as dividing them into *slabs* must know.
#[derive(Clone, Copy)]
pub(super) struct Summation {
    /// Each slab but the last has a multiple of this many terms. It is a power of two.
    pub slab_unit: usize,
    /// The running sums that one slab leaves to the next, for each result. With none, the kernel adds each
    /// `slab_unit` terms or fewer to `c` anyway, so later slabs only need a `beta` of 1.
    pub carried: usize,
    /// The kernel cuts the terms into this many equal runs, and takes one from each in turn. The remainder comes last.
    pub interleaved: usize,
}

/// The running sums of a launch that adds one slab. `shape.cl` has their meaning.
#[derive(Clone, Copy)]
pub(super) struct Carry<T> {
    pub resumed: Option<VPtr<T>>,
    pub paused: Option<VPtr<T>>,
}

impl<T> Carry<T> {
    pub const NONE: Self = Self { resumed: None, paused: None };
}

// The sizes below must match those in the kernels' sources.
impl Method {
    /// The result of `product` must be a column if it [can be](Product::as_column).
    pub fn choose<T: Real>(engine: GemmEngine, product: &Product<T>) -> Self {
        let ([_, n, k], has_contiguous_rows) = (product.sizes(), product.a.strides()[1] == 1);
        match engine {
            GemmEngine::Host if n == 1 => Self::HostGemv,
            GemmEngine::Host => Self::HostGemm,
            GemmEngine::RegisterTiled if n == 1 && has_contiguous_rows => Self::GemvRows,
            GemmEngine::RegisterTiled if n == 1 => Self::GemvColumns,
            GemmEngine::RegisterTiled => Self::Registers,
            _ if n == 1 && has_contiguous_rows && k >= 64 => Self::GemvGroups,
            _ if n == 1 => Self::GemvItems,
            _ => Self::Local,
        }
    }

    /// `None` if the order depends on the shape, so that tiles could give other bits.
    pub fn summation(self) -> Option<Summation> {
        let (slab_unit, carried, interleaved) = match self {
            Self::HostGemv | Self::HostGemm => return None,
            Self::GemvRows => (4096, 0, 1),
            Self::GemvColumns => (8, 1, 8),
            Self::GemvGroups => (64, 64, 1),
            Self::GemvItems => (1, 1, 1),
            Self::Registers => (256, 0, 1),
            Self::Local => (16, 1, 1),
        };
        Some(Summation { slab_unit, carried, interleaved })
    }

    pub fn launch<T: Real>(
        self,
        stream: &Stream,
        kernels: &KernelCache,
        product: &Product<T>,
        carry: Carry<T>,
    ) -> Result<()> {
        let (Product { count, alpha, beta, .. }, [m, n, _], device) =
            (*product, product.sizes(), stream.device());
        let compiled =
            |source, name| kernels.get::<T>(name, || device.compile(source, T::OPTIONS, name));
        let (kernel, grid) = match self {
            Self::HostGemv => (
                kernels.get::<T>("gemv", || device.host_kernel("gemv", host_gemv::gemv::<T>))?,
                Grid::new([1]),
            ),
            Self::HostGemm => (
                kernels.get::<T>("gemm", || device.host_kernel("gemm", host::gemm::<T>))?,
                Grid::new([1]),
            ),
            Self::GemvRows => (
                compiled(GEMV_FOR_CPUS, "gemv_rows")?,
                Grid::new([m.div_ceil(64), count]).with_local([1, 1]),
            ),
            Self::GemvColumns => {
                let cores = device.properties().compute_units.unwrap_or(1) as usize;
                let shares = m.div_ceil(4096).max(cores.div_ceil(count).min(m.div_ceil(128)));
                (
                    compiled(GEMV_FOR_CPUS, "gemv_columns")?,
                    Grid::new([shares, count]).with_local([1, 1]),
                )
            }
            Self::GemvGroups => (
                compiled(PORTABLE_GEMV, "gemv_groups")?,
                Grid::new([64 * m * count]).with_local([64]),
            ),
            Self::GemvItems => (
                compiled(PORTABLE_GEMV, "gemv_items")?,
                Grid::new([(m * count).next_multiple_of(64)]).with_local([64]),
            ),
            Self::Registers => {
                let grid =
                    Grid::new([n.div_ceil(64), m.div_ceil(516), count]).with_local([1, 1, 1]);
                (compiled(FOR_CPUS, "gemm_registers")?, grid)
            }
            Self::Local => {
                // The order of a sum does not depend on the size of the groups.
                let of_side = |key, side: usize| {
                    let options = || format!("{} -DSIDE={side}", T::OPTIONS);
                    kernels
                        .get::<T>(key, || device.compile(PORTABLE, &options(), "gemm_local"))
                        .map(|it| (it, side))
                };
                let is_enough = |items: Option<u64>| items.is_none_or(|items| items >= 256);
                let large = is_enough(device.properties().max_group_items)
                    .then(|| of_side("gemm_local", 16))
                    .transpose()?;
                let large = large.filter(|(kernel, _)| is_enough(kernel.max_group_items()));
                let (kernel, side) = large.map_or_else(|| of_side("gemm_local_small", 8), Ok)?;
                let [columns, rows] = [n, m].map(|len| side * len.div_ceil(4 * side));
                (kernel, Grid::new([columns, rows, count]).with_local([side, side, 1]))
            }
        };
        let (shape, [a, b, c]) = (product.shape(), product.operands()?);
        let sums = self.summation().map_or(0, |it| it.carried) * count * m * n;
        let args = [
            Arg::value(&shape),
            alpha.into_arg(),
            a.reads(),
            b.reads(),
            beta.into_arg(),
            if beta == T::ZERO && carry.paused.is_none() { c.overwrites() } else { c.writes() },
            carry.resumed.map_or(VPtr::<T>::NULL.into(), |start| Arg::reads(start, sums)),
            carry.paused.map_or(VPtr::<T>::NULL.into(), |start| Arg::writes(start, sums)),
        ];
        // Only the kernels that carry sums have the last two parameters.
        let args = &args[..if sums == 0 { 6 } else { 8 }];
        // SAFETY: each kernel keeps to the shape, and so to the stated extents. Each element of `c` has one writer, and
        // each carried sum belongs to one work-item.
        unsafe { stream.launch(&kernel, grid, args) }
    }
}
