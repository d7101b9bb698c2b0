//! cuBLAS, loaded at run time.
//!
//! cudarc's own functions return Rust enums, so a status that a later library adds would be undefined behaviour.
//! Here cudarc only finds the libraries, and a status is an integer.

use std::ffi::{c_int, c_void};
use std::ptr;

use bytemuck::cast;
use cudarc::cublas::sys::{self, cublasOperation_t, cublasStatus_t};
use cudarc::driver::sys as driver;
use parking_lot::Mutex;
use vaddr::{Error, ErrorKind, Pinned, RawHandle, Result, Stream};

use super::product::{Product, is_f32};
use crate::element::Real;

type Handle = *mut c_void;

#[rustfmt::skip]
type Gemm<T> = unsafe extern "C" fn(
    Handle, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int,
    *const T, *const T, c_int, i64, *const T, c_int, i64,
    *const T, *mut T, c_int, i64, c_int,
) -> c_int;

/// As in `cublas_api.h` and `cuda.h`.
struct Functions {
    create: unsafe extern "C" fn(*mut Handle) -> c_int,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
    set_stream: unsafe extern "C" fn(Handle, Handle) -> c_int,
    sgemm: Gemm<f32>,
    dgemm: Gemm<f64>,
    push_context: unsafe extern "C" fn(Handle) -> c_int,
    pop_context: unsafe extern "C" fn(*mut Handle) -> c_int,
}

impl Functions {
    /// A CUDA device must be open.
    fn find() -> Option<Self> {
        // SAFETY: loading NVIDIA's library runs only its own initialisers, and it is never unloaded. Each field
        // has its function's type.
        unsafe {
            let (blas, driver) = (sys::is_culib_present().then(|| sys::culib())?, driver::culib());
            Some(Self {
                create: *blas.get("cublasCreate_v2").ok()?,
                destroy: *blas.get("cublasDestroy_v2").ok()?,
                set_stream: *blas.get("cublasSetStream_v2").ok()?,
                sgemm: *blas.get("cublasSgemmStridedBatched").ok()?,
                dgemm: *blas.get("cublasDgemmStridedBatched").ok()?,
                push_context: *driver.get("cuCtxPushCurrent_v2").ok()?,
                pop_context: *driver.get("cuCtxPopCurrent_v2").ok()?,
            })
        }
    }

    /// cuBLAS works in the calling thread's context, which is left as it was.
    fn in_context<T>(&self, context: RawHandle, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the device keeps its context alive.
        let pushed = unsafe { (self.push_context)(context.as_ptr()) };
        if pushed != 0 {
            return Err(Error::driver(
                ErrorKind::Driver,
                "cuCtxPushCurrent_v2",
                pushed,
                "an error",
            ));
        }
        let result = calls();
        // SAFETY: the call writes one handle.
        unsafe { (self.pop_context)(&mut ptr::null_mut()) };
        result
    }
}

/// A handle that is set to one stream. That stream must outlive it.
pub(crate) struct CuBlas {
    handle: Mutex<RawHandle>,
    context: RawHandle,
    functions: Functions,
}

fn check(call: &'static str, status: c_int) -> Result<()> {
    use cublasStatus_t::*;
    let known = [
        CUBLAS_STATUS_SUCCESS,
        CUBLAS_STATUS_NOT_INITIALIZED,
        CUBLAS_STATUS_ALLOC_FAILED,
        CUBLAS_STATUS_INVALID_VALUE,
        CUBLAS_STATUS_ARCH_MISMATCH,
        CUBLAS_STATUS_MAPPING_ERROR,
        CUBLAS_STATUS_EXECUTION_FAILED,
        CUBLAS_STATUS_INTERNAL_ERROR,
        CUBLAS_STATUS_NOT_SUPPORTED,
        CUBLAS_STATUS_LICENSE_ERROR,
    ];
    let known = known.into_iter().find(|&known| known as c_int == status);
    let kind = match known {
        Some(CUBLAS_STATUS_SUCCESS) => return Ok(()),
        Some(CUBLAS_STATUS_ALLOC_FAILED) => ErrorKind::OutOfMemory,
        // cuBLAS does not suit this driver or this GPU, so another engine may do.
        Some(CUBLAS_STATUS_NOT_INITIALIZED | CUBLAS_STATUS_ARCH_MISMATCH) => ErrorKind::Unsupported,
        _ => ErrorKind::Driver,
    };
    let name = known.map_or("an error".to_owned(), |known| format!("{known:?}"));
    Err(Error::driver(kind, call, status, &name))
}

impl CuBlas {
    pub fn new(stream: &Stream) -> Result<Self> {
        let absent = || Error::new(ErrorKind::Unsupported, "cuBLAS is not installed");
        let functions = Functions::find().ok_or_else(absent)?;
        let (context, mut handle) = (stream.device().properties().raw_context, ptr::null_mut());
        // SAFETY: the call writes one handle.
        let create = || check("cublasCreate", unsafe { (functions.create)(&mut handle) });
        functions.in_context(context, create)?;
        let created = Self { handle: Mutex::new(RawHandle::from_ptr(handle)), context, functions };
        // SAFETY: the handle and the stream are live, and of the current context.
        created.functions.in_context(context, || unsafe {
            check(
                "cublasSetStream",
                (created.functions.set_stream)(handle, stream.raw_queue().as_ptr()),
            )
        })?;
        Ok(created)
    }

    /// cuBLAS is column-major, so it is asked for the transposed product: b first.
    pub fn multiply<T: Real>(&self, product: &Product<T>, pins: &[Pinned; 3]) -> Result<()> {
        let (Product { count, alpha, a, b, beta, c }, [m, n, k]) =
            (*product, product.sizes().map(|size| size as i32));
        let [a_form, b_form] = [a, b].map(|matrix| {
            if matrix.is_transposed {
                cublasOperation_t::CUBLAS_OP_T
            } else {
                cublasOperation_t::CUBLAS_OP_N
            }
        });
        let [(a, a_leading, a_stride), (b, b_leading, b_stride), (c, c_leading, c_stride)] =
            [(a, &pins[0]), (b, &pins[1]), (c, &pins[2])].map(|(of, pin)| {
                let start = RawHandle(pin.buffer().0 + pin.offset());
                (start.as_ptr(), of.leading as i32, of.batch_stride as i64)
            });
        let handle = self.handle.lock();
        macro_rules! multiply {
            ($gemm:ident) => {
                // SAFETY: the pins cover all that this shape reaches, and last until it has been
                // queued. Every size is at most an extent, and those fit 32 bits.
                unsafe {
                    (self.functions.$gemm)(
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
        self.functions.in_context(self.context, || {
            if is_f32::<T>() {
                check("cublasSgemmStridedBatched", multiply!(sgemm))
            } else {
                check("cublasDgemmStridedBatched", multiply!(dgemm))
            }
        })
    }
}

impl Drop for CuBlas {
    fn drop(&mut self) {
        let handle = self.handle.get_mut().as_ptr();
        // SAFETY: the handle is ours, and cuBLAS waits for its work. A failure cannot be reported from here.
        let destroy = || check("cublasDestroy", unsafe { (self.functions.destroy)(handle) });
        let _ = self.functions.in_context(self.context, destroy);
    }
}

#[test]
fn a_status_of_a_later_cublas_is_an_error_with_its_code() {
    for (status, kind, words) in [
        (3, ErrorKind::OutOfMemory, "CUBLAS_STATUS_ALLOC_FAILED"),
        (2, ErrorKind::Driver, "an error"),
        (4242, ErrorKind::Driver, "4242"),
    ] {
        let error = check("cublasCreate", status).unwrap_err();
        assert_eq!((error.kind(), error.driver_call()), (kind, Some(("cublasCreate", status))));
        assert!(error.to_string().contains(words), "{error}");
    }
}
