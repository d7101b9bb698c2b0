//! Chooses what multiplies matrices, and runs the engines that are our own kernels.

use std::any::TypeId;

use bytemuck::{Pod, Zeroable, cast};
use vaddr::{Access, Arg, ByValue, Error, ErrorKind, Grid, KernelSupport, Pinned, Result, Stream};

use super::Matrix;
use super::clblast::ClBlast;
#[cfg(feature = "cuda")]
use super::cublas::CuBlas;
use crate::context::Context;
use crate::element::Real;

const PORTABLE: &str = concat!(include_str!("shape.cl"), include_str!("local_tiled.cl"));
const FOR_CPUS: &str = concat!(include_str!("shape.cl"), include_str!("register_tiled.cl"));

/// What multiplies a [`Context`]'s matrices.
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

/// A product whose shapes match and are not empty. `c` is not transposed, and overlaps nothing.
#[derive(Clone, Copy)]
pub(crate) struct Product<T> {
    pub count: usize,
    pub alpha: T,
    pub a: Matrix<T>,
    pub b: Matrix<T>,
    pub beta: T,
    pub c: Matrix<T>,
}

/// `Shape` in `shape.cl`. Strides are by batch, row and column.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Shape {
    count: u64,
    m: u64,
    n: u64,
    k: u64,
    strides: [[u64; 3]; 3],
}

pub(super) fn is_f32<T: Real>() -> bool {
    TypeId::of::<T>() == TypeId::of::<f32>()
}

impl<T: Real> Product<T> {
    /// The rows and columns of the result, and the length of each sum.
    pub(super) fn sizes(&self) -> [usize; 3] {
        [self.c.stored[0], self.c.stored[1], self.a.shape()[1]]
    }

    fn shape(&self) -> Shape {
        let [m, n, k] = self.sizes().map(|size| size as u64);
        let strides = [self.a, self.b, self.c].map(|matrix| {
            [matrix.batch_stride, matrix.strides()[0], matrix.strides()[1]]
                .map(|stride| stride as u64)
        });
        Shape { count: self.count as u64, m, n, k, strides }
    }

    /// Pins all of `a`, `b` and `c` for a library. `None` if an index would not fit its 32 bits.
    pub(super) fn pin(&self, stream: &Stream) -> Result<Option<[Pinned; 3]>> {
        let pin = |matrix: Matrix<T>, access| {
            let (start, len) = matrix.strided(self.count)?.extent();
            let pinned = stream.pin(start, len, access)?;
            let end = pinned.offset() / size_of::<T>() as u64 + len as u64;
            Ok::<_, Error>((end <= i32::MAX as u64).then_some(pinned))
        };
        let pins = (
            pin(self.a, Access::Read)?,
            pin(self.b, Access::Read)?,
            pin(self.c, Access::ReadWrite)?,
        );
        Ok(match pins {
            (Some(a), Some(b), Some(c)) => Some([a, b, c]),
            _ => None,
        })
    }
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
            // A remote device has no queue to lend.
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

    pub fn run<T: Real>(&self, context: &Context, product: &Product<T>) -> Result<()> {
        if let Self::Own(engine) = self {
            return launch(context, *engine, product);
        }
        match (self, product.pin(context.stream())?) {
            (Self::ClBlast(library), Some(pins)) => library.multiply(product, &pins),
            #[cfg(feature = "cuda")]
            (Self::CuBlas(library), Some(pins)) => library.multiply(product, &pins),
            _ => launch(context, GemmEngine::LocalTiled, product),
        }
    }
}

fn launch<T: Real>(context: &Context, engine: GemmEngine, product: &Product<T>) -> Result<()> {
    let (Product { count, alpha, a, b, beta, c }, [m, n, _]) = (*product, product.sizes());
    let compiled =
        |source, name| context.kernel::<T>(name, |device| device.compile(source, T::OPTIONS, name));
    // The numbers are those of the kernels' sources.
    let (kernel, grid) = match engine {
        GemmEngine::Host => (
            context.kernel::<T>("gemm", |device| device.host_kernel("gemm", on_host::<T>))?,
            Grid::new([1]),
        ),
        _ if m == 1 || n == 1 => {
            let grid = Grid::new([(m * n * count).next_multiple_of(64)]).with_local([64]);
            (compiled(PORTABLE, "gemm_thin")?, grid)
        }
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
    unsafe { context.stream().launch(&kernel, grid, args) }
}

fn on_host<T: Real>(
    _: &Grid,
    ByValue(shape): ByValue<Shape>,
    alpha: T,
    a: *const T,
    b: *const T,
    beta: T,
    c: *mut T,
) {
    let [m, n, k] = [shape.m, shape.n, shape.k].map(|size| size as usize);
    #[cfg(target_arch = "x86_64")]
    if is_f32::<T>() && super::avx2::is_best() {
        for batch in 0..shape.count as usize {
            let view = |start: *const T, which: usize| {
                let [batch_step, row_step, column_step] =
                    shape.strides[which].map(|step| step as usize);
                super::avx2::View {
                    start: start.wrapping_add(batch * batch_step).cast(),
                    row_step,
                    column_step,
                }
            };
            // SAFETY: the CPU has the features. `launch` stated the extents of this shape, which is not empty, and
            // `c` is not transposed and overlaps nothing.
            unsafe {
                super::avx2::sgemm(
                    [m, n, k],
                    cast(alpha),
                    view(a, 0),
                    view(b, 1),
                    cast(beta),
                    view(c, 2),
                )
            };
        }
        return;
    }
    let [in_a, in_b, in_c] = shape.strides.map(|strides| strides.map(|stride| stride as isize));
    macro_rules! multiply {
        ($gemm:path) => {
            for batch in 0..shape.count as isize {
                // SAFETY: `launch` stated the extents of this shape, and `c` overlaps nothing.
                unsafe {
                    let (a, b, c) = (
                        a.offset(batch * in_a[0]),
                        b.offset(batch * in_b[0]),
                        c.offset(batch * in_c[0]),
                    );
                    $gemm(
                        m,
                        k,
                        n,
                        cast(alpha),
                        a.cast(),
                        in_a[1],
                        in_a[2],
                        b.cast(),
                        in_b[1],
                        in_b[2],
                        cast(beta),
                        c.cast(),
                        in_c[1],
                        in_c[2],
                    );
                }
            }
        };
    }
    if is_f32::<T>() { multiply!(matrixmultiply::sgemm) } else { multiply!(matrixmultiply::dgemm) }
}
