//! Chooses the engine that multiplies matrices, and runs the engines that are our own kernels.

mod clblast;
#[cfg(feature = "cuda")]
mod cublas;
mod host;
mod host_gemv;
mod product;
#[cfg(target_arch = "x86_64")]
mod x86;

use vaddr::{Arg, Error, ErrorKind, Grid, KernelSupport, Result, Stream};

use crate::element::Real;
use crate::kernel_cache::KernelCache;
use clblast::ClBlast;
#[cfg(feature = "cuda")]
use cublas::CuBlas;
pub(crate) use product::Product;

const PORTABLE: &str = concat!(include_str!("shape.cl"), include_str!("local_tiled.cl"));
const PORTABLE_GEMV: &str = concat!(include_str!("shape.cl"), include_str!("gemv.cl"));
const FOR_CPUS: &str = concat!(
    include_str!("shape.cl"),
    include_str!("vectors.cl"),
    include_str!("register_tiled.cl")
);
const GEMV_FOR_CPUS: &str =
    concat!(include_str!("shape.cl"), include_str!("vectors.cl"), include_str!("cpu_gemv.cl"));

/// The engine that multiplies a [`Context`](crate::Context)'s matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GemmEngine {
    /// SIMD code on the stream's thread. The default, and only one, on `cpu`.
    Host,
    /// An OpenCL kernel that keeps a tile in vector registers. The default on OpenCL CPUs.
    RegisterTiled,
    /// A portable kernel that stages tiles in local memory. The default on a GPU with no library.
    LocalTiled,
    /// CLBlast. The default on OpenCL GPUs where it is installed.
    ClBlast,
    /// cuBLAS. The default on CUDA where it is installed.
    CuBlas,
}

pub(crate) enum Gemm {
    Own(GemmEngine),
    ClBlast(&'static ClBlast),
    #[cfg(feature = "cuda")]
    CuBlas(CuBlas),
}

impl Gemm {
    pub fn best(stream: &Stream) -> Result<Self> {
        let properties = stream.device().properties();
        let first = match properties.kernels {
            KernelSupport::Host => GemmEngine::Host,
            KernelSupport::OpenClC if properties.is_cpu => GemmEngine::RegisterTiled,
            KernelSupport::OpenClC => GemmEngine::ClBlast,
            _ => GemmEngine::CuBlas,
        };
        match Self::new(stream, first) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                Self::new(stream, GemmEngine::LocalTiled)
            }
            chosen => chosen,
        }
    }

    pub fn new(stream: &Stream, engine: GemmEngine) -> Result<Self> {
        use {GemmEngine as Engine, KernelSupport as Kernels};
        let device = stream.device();
        let unfit =
            |reason: &str| Err(Error::new(ErrorKind::Unsupported, format!("{device} {reason}")));
        match (engine, device.properties().kernels) {
            (_, Kernels::None) => unfit("runs no kernels"),
            (Engine::Host, Kernels::Host)
            | (Engine::RegisterTiled, Kernels::OpenClC)
            | (Engine::LocalTiled, Kernels::OpenClC | Kernels::Cuda) => Ok(Self::Own(engine)),
            // A remote device has no local queue that CLBlast could use.
            (Engine::ClBlast, Kernels::OpenClC) if stream.raw_queue().0 != 0 => {
                ClBlast::load().map(Self::ClBlast)
            }
            #[cfg(feature = "cuda")]
            (Engine::CuBlas, Kernels::Cuda) if device.properties().raw_context.0 != 0 => {
                CuBlas::new(stream).map(Self::CuBlas)
            }
            _ => unfit(&format!("cannot use the engine {engine:?}")),
        }
    }

    pub fn engine(&self) -> GemmEngine {
        match self {
            Self::Own(engine) => *engine,
            Self::ClBlast(_) => GemmEngine::ClBlast,
            #[cfg(feature = "cuda")]
            Self::CuBlas(_) => GemmEngine::CuBlas,
        }
    }

    pub fn run<T: Real>(
        &self,
        stream: &Stream,
        kernels: &KernelCache,
        product: &Product<T>,
    ) -> Result<()> {
        match self {
            Self::Own(engine) => return launch(stream, kernels, *engine, product),
            // CLBlast would pad the one row or column to a whole tile. cuBLAS has paths of its own.
            Self::ClBlast(_) if product.as_column().is_some() => {
                return launch(stream, kernels, GemmEngine::LocalTiled, product);
            }
            _ => {}
        }
        match (self, product.pin(stream)?) {
            (Self::ClBlast(library), Some(pins)) => library.multiply(product, &pins),
            #[cfg(feature = "cuda")]
            (Self::CuBlas(library), Some(pins)) => library.multiply(product, &pins),
            _ => launch(stream, kernels, GemmEngine::LocalTiled, product),
        }
    }
}

fn launch<T: Real>(
    stream: &Stream,
    kernels: &KernelCache,
    engine: GemmEngine,
    product: &Product<T>,
) -> Result<()> {
    let product = product.as_column().unwrap_or(*product);
    let (Product { count, alpha, a, b, beta, c }, [m, n, k], device) =
        (product, product.sizes(), stream.device());
    let compiled =
        |source, name| kernels.get::<T>(name, || device.compile(source, T::OPTIONS, name));
    let has_contiguous_rows = a.strides()[1] == 1;
    // The tile sizes below must match those in the kernels' sources.
    let (kernel, grid) = match engine {
        GemmEngine::Host if n == 1 => (
            kernels.get::<T>("gemv", || device.host_kernel("gemv", host_gemv::gemv::<T>))?,
            Grid::new([1]),
        ),
        GemmEngine::Host => (
            kernels.get::<T>("gemm", || device.host_kernel("gemm", host::gemm::<T>))?,
            Grid::new([1]),
        ),
        GemmEngine::RegisterTiled if n == 1 && has_contiguous_rows => (
            compiled(GEMV_FOR_CPUS, "gemv_rows")?,
            Grid::new([m.div_ceil(64), count]).with_local([1, 1]),
        ),
        GemmEngine::RegisterTiled if n == 1 => {
            let cores = device.properties().compute_units.unwrap_or(1) as usize;
            let shares = m.div_ceil(4096).max(cores.div_ceil(count).min(m.div_ceil(128)));
            (
                compiled(GEMV_FOR_CPUS, "gemv_columns")?,
                Grid::new([shares, count]).with_local([1, 1]),
            )
        }
        _ if n == 1 && has_contiguous_rows && k >= 64 => {
            (compiled(PORTABLE_GEMV, "gemv_groups")?, Grid::new([64 * m * count]).with_local([64]))
        }
        _ if n == 1 => (
            compiled(PORTABLE_GEMV, "gemv_items")?,
            Grid::new([(m * count).next_multiple_of(64)]).with_local([64]),
        ),
        GemmEngine::RegisterTiled => {
            let grid = Grid::new([n.div_ceil(64), m.div_ceil(516), count]).with_local([1, 1, 1]);
            (compiled(FOR_CPUS, "gemm_registers")?, grid)
        }
        _ => {
            let grid = Grid::new([16 * n.div_ceil(64), 16 * m.div_ceil(64), count])
                .with_local([16, 16, 1]);
            (compiled(PORTABLE, "gemm_local")?, grid)
        }
    };
    let (shape, [a, b, c]) =
        (product.shape(), [a.strided(count)?, b.strided(count)?, c.strided(count)?]);
    let args =
        (Arg::value(&shape), alpha.into_arg(), a.reads(), b.reads(), beta.into_arg(), c.writes());
    // SAFETY: each kernel keeps to the shape, and so to the three extents, and each element of `c`
    // has one writer.
    unsafe { stream.launch(&kernel, grid, args) }
}
