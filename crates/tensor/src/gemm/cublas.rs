//! cuBLAS, loaded at run time.

use std::ptr;

use bytemuck::cast;
use cudarc::cublas::sys::{self, cublasOperation_t, cublasStatus_t};
use cudarc::driver::sys as driver;
use parking_lot::Mutex;
use vaddr::{Error, ErrorKind, Pinned, RawHandle, Result, Stream};

use super::product::{Product, is_f32};
use crate::element::Real;

/// cudarc panics on a function that is missing, so each is looked up first.
const FUNCTIONS: [&str; 5] = [
    "cublasCreate_v2",
    "cublasDestroy_v2",
    "cublasSetStream_v2",
    "cublasSgemmStridedBatched",
    "cublasDgemmStridedBatched",
];

/// A handle that is set to one stream. That stream must outlive it.
pub(crate) struct CuBlas {
    handle: Mutex<RawHandle>,
    context: RawHandle,
}

fn check(call: &'static str, status: cublasStatus_t) -> Result<()> {
    let kind = match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => return Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => ErrorKind::OutOfMemory,
        // It does not suit this driver or this GPU, so another engine may do.
        cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED
        | cublasStatus_t::CUBLAS_STATUS_ARCH_MISMATCH => ErrorKind::Unsupported,
        _ => ErrorKind::Driver,
    };
    Err(Error::driver(kind, call, status as i32, &format!("{status:?}")))
}

/// cuBLAS works in the calling thread's context, which is left as it was.
fn in_context<T>(context: RawHandle, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the device keeps its context alive, and has looked up both functions.
    let pushed = unsafe { driver::cuCtxPushCurrent_v2(context.as_ptr().cast()) };
    if pushed != driver::CUresult::CUDA_SUCCESS {
        return Err(Error::driver(
            ErrorKind::Driver,
            "cuCtxPushCurrent_v2",
            pushed as i32,
            &format!("{pushed:?}"),
        ));
    }
    let result = calls();
    // SAFETY: as above. It writes one handle.
    let _ = unsafe { driver::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    result
}

impl CuBlas {
    pub fn new(stream: &Stream) -> Result<Self> {
        // SAFETY: loading NVIDIA's library runs only its own initialisers. No address is used.
        let is_installed = unsafe {
            sys::is_culib_present()
                && FUNCTIONS.iter().all(|name| sys::culib().get::<*const ()>(*name).is_ok())
        };
        if !is_installed {
            return Err(Error::new(ErrorKind::Unsupported, "cuBLAS is not installed"));
        }
        let (context, mut handle) = (stream.device().properties().raw_context, ptr::null_mut());
        // SAFETY: the first writes one handle, and the stream is of the current context.
        in_context(context, || unsafe {
            check("cublasCreate", sys::cublasCreate_v2(&mut handle))?;
            let created = Self { handle: Mutex::new(RawHandle::from_ptr(handle)), context };
            check(
                "cublasSetStream",
                sys::cublasSetStream_v2(handle, stream.raw_queue().as_ptr().cast()),
            )?;
            Ok(created)
        })
    }

    /// cuBLAS is column-major, so it is asked for the transposed product: b first.
    pub fn multiply<T: Real>(&self, product: &Product<T>, _pins: &[Pinned; 3]) -> Result<()> {
        let (Product { count, alpha, a, b, beta, c }, [m, n, k]) =
            (*product, product.sizes().map(|size| size as i32));
        let [a_form, b_form] = [a, b].map(|matrix| match matrix.is_transposed {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        });
        let [(a, a_leading, a_stride), (b, b_leading, b_stride), (c, c_leading, c_stride)] =
            [a, b, c].map(|of| {
                (RawHandle(of.ptr.addr().get()).as_ptr(), of.leading as i32, of.batch_stride as i64)
            });
        let handle = self.handle.lock();
        macro_rules! multiply {
            ($gemm:path) => {
                // SAFETY: the pins cover all that this shape reaches, and last until it has been
                // queued. Every size is at most an extent, and those fit 32 bits.
                unsafe {
                    $gemm(
                        handle.as_ptr().cast(),
                        b_form,
                        a_form,
                        n,
                        m,
                        k,
                        &cast(alpha),
                        b.cast(),
                        b_leading,
                        b_stride,
                        a.cast(),
                        a_leading,
                        a_stride,
                        &cast(beta),
                        c.cast(),
                        c_leading,
                        c_stride,
                        count as i32,
                    )
                }
            };
        }
        in_context(self.context, || match is_f32::<T>() {
            true => check("cublasSgemmStridedBatched", multiply!(sys::cublasSgemmStridedBatched)),
            false => check("cublasDgemmStridedBatched", multiply!(sys::cublasDgemmStridedBatched)),
        })
    }
}

impl Drop for CuBlas {
    fn drop(&mut self) {
        let handle = self.handle.get_mut().as_ptr().cast();
        // SAFETY: it is ours, and cuBLAS waits for its work. A failure cannot be reported from here.
        let destroy = || unsafe { check("cublasDestroy", sys::cublasDestroy_v2(handle)) };
        let _ = in_context(self.context, destroy);
    }
}
