//! Chooses the engine that multiplies matrices, and runs the engines that are libraries.

use vaddr::{Error, ErrorKind, KernelSupport, Result, Stream};

use super::clblast::ClBlast;
#[cfg(feature = "cuda")]
use super::cublas::CuBlas;
use super::product::Product;
use crate::element::Real;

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

/// The result of offering a product to a library.
pub(crate) enum Outcome {
    Queued,
    /// The product is for our own kernels of this engine.
    LeftTo(GemmEngine),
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

    /// Runs `product` if a library takes it.
    pub fn try_library<T: Real>(&self, stream: &Stream, product: &Product<T>) -> Result<Outcome> {
        let portable = Outcome::LeftTo(GemmEngine::LocalTiled);
        match self {
            Self::Own(engine) => return Ok(Outcome::LeftTo(*engine)),
            // CLBlast would pad the one row or column to a whole tile. cuBLAS has paths of its own.
            Self::ClBlast(_) if product.as_column().is_some() => return Ok(portable),
            _ => {}
        }
        match (self, product.pin(stream)?) {
            (Self::ClBlast(library), Some(pins)) => library.multiply(stream, product, &pins)?,
            #[cfg(feature = "cuda")]
            (Self::CuBlas(library), Some(pins)) => library.multiply(product, &pins)?,
            _ => return Ok(portable),
        }
        Ok(Outcome::Queued)
    }
}
