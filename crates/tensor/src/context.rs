//! A stream with its kernels.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use vaddr::{Device, Error, ErrorKind, KernelSupport, Result, Stream};

use crate::engines::{Gemm, GemmEngine};
use crate::kernel_cache::KernelCache;

/// A stream, with the kernels and libraries that BLAS and tensors use on it. Clones share it.
///
/// Calls are queued, except those that return values to the host. A kernel is compiled when it is
/// first used.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    /// Declared before `stream` so that it is dropped first, because a cuBLAS handle refers to the stream.
    pub gemm: Gemm,
    stream: Stream,
    pub kernels: KernelCache,
    detaching_copies: AtomicU64,
}

impl Context {
    /// Opens a device, and a stream on it.
    ///
    /// # Errors
    ///
    /// Those of [`Device::open`] and [`Context::new`].
    pub fn open(spec: &str) -> Result<Self> {
        Self::new(&Device::open(spec)?.stream()?)
    }

    /// Works on `stream`, with the best [`GemmEngine`] that is installed for its device.
    ///
    /// # Errors
    ///
    /// `Unsupported` if the device runs no kernels.
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self::with_gemm(stream, Gemm::best(stream)?))
    }

    /// Works on `stream`, and multiplies matrices with `engine`.
    ///
    /// # Errors
    ///
    /// `Unsupported` if the engine is not for this kind of device, or is not installed.
    pub fn with_engine(stream: &Stream, engine: GemmEngine) -> Result<Self> {
        Ok(Self::with_gemm(stream, Gemm::new(stream, engine)?))
    }

    fn with_gemm(stream: &Stream, gemm: Gemm) -> Self {
        let (kernels, detaching_copies) = Default::default();
        Self(Arc::new(Shared { gemm, stream: stream.clone(), kernels, detaching_copies }))
    }

    /// The stream that all its work is queued on.
    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }

    /// The stream's device.
    pub fn device(&self) -> &Device {
        self.0.stream.device()
    }

    /// The engine that multiplies this context's matrices.
    pub fn engine(&self) -> GemmEngine {
        self.0.gemm.engine()
    }

    /// How often a tensor of this context has copied its elements to keep its value apart from
    /// another's. Copies that are asked for by name, such as [`contiguous`](crate::Tensor::contiguous),
    /// do not count.
    pub fn detaching_copies(&self) -> u64 {
        self.0.detaching_copies.load(Ordering::Relaxed)
    }

    pub(crate) fn note_detaching_copy(&self) {
        // Relaxed: it only counts.
        self.0.detaching_copies.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn is_host(&self) -> bool {
        self.device().properties().kernels == KernelSupport::Host
    }

    pub(crate) fn check_same_device(&self, other: &Self) -> Result<()> {
        let (ours, theirs) = (self.device(), other.device());
        if ours == theirs {
            return Ok(());
        }
        let message =
            format!("one tensor is on {ours} and the other on {theirs}; move it with `to`");
        Err(Error::new(ErrorKind::Foreign, message))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("device", self.device())
            .field("engine", &self.engine())
            .finish()
    }
}
