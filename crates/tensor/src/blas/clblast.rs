//! CLBlast, loaded at run time.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use bytemuck::cast;
use libloading::Library;
use vaddr::{Error, ErrorKind, Pinned, Result};

use super::engine::{Product, is_f32};
use crate::element::Real;

const NAMES: [&str; 4] = ["libclblast.so.1", "libclblast.so", "libclblast.dylib", "clblast.dll"];

const ROW_MAJOR: c_int = 101;
const AS_STORED: c_int = 111;
const TRANSPOSED: c_int = 112;

type Handle = *mut c_void;

/// Layout, two transposes, m, n, k, alpha; buffer, offset and leading dimension of a and b; beta; the
/// same of c; queue and event.
#[rustfmt::skip]
type Single<T> = unsafe extern "C" fn(
    c_int, c_int, c_int, usize, usize, usize, T,
    Handle, usize, usize, Handle, usize, usize, T, Handle, usize, usize,
    *mut Handle, *mut Handle,
) -> c_int;

/// The same with a batch stride for each matrix, and the count before the queue.
#[rustfmt::skip]
type Batched<T> = unsafe extern "C" fn(
    c_int, c_int, c_int, usize, usize, usize, T,
    Handle, usize, usize, usize, Handle, usize, usize, usize, T, Handle, usize, usize, usize,
    usize, *mut Handle, *mut Handle,
) -> c_int;

pub(crate) struct ClBlast {
    singles: (Single<f32>, Batched<f32>),
    doubles: (Single<f64>, Batched<f64>),
    _library: Library,
}

impl ClBlast {
    pub fn load() -> Result<&'static Self> {
        static LOADED: LazyLock<Option<ClBlast>> = LazyLock::new(|| {
            // SAFETY: loading CLBlast runs only its own initialisers, and the types are its header's.
            unsafe {
                let library = NAMES.iter().find_map(|name| Library::new(*name).ok())?;
                Some(ClBlast {
                    singles: (
                        *library.get(b"CLBlastSgemm").ok()?,
                        *library.get(b"CLBlastSgemmStridedBatched").ok()?,
                    ),
                    doubles: (
                        *library.get(b"CLBlastDgemm").ok()?,
                        *library.get(b"CLBlastDgemmStridedBatched").ok()?,
                    ),
                    _library: library,
                })
            }
        });
        let missing =
            || Error::new(ErrorKind::Unsupported, "CLBlast 1.4 or later is not installed");
        LOADED.as_ref().ok_or_else(missing)
    }

    pub fn multiply<T: Real>(&self, product: &Product<T>, pins: &[Pinned; 3]) -> Result<()> {
        let status = match is_f32::<T>() {
            true => call(self.singles, product, pins),
            false => call(self.doubles, product, pins),
        };
        match status {
            0 => Ok(()),
            // OpenCL's codes for a shortage on the device or the host.
            -6..=-4 => {
                Err(Error::driver(ErrorKind::OutOfMemory, "CLBlast's gemm", status, "no memory"))
            }
            _ => Err(Error::driver(ErrorKind::Driver, "CLBlast's gemm", status, "a status")),
        }
    }
}

/// `Same` is `T`.
fn call<T: Real, Same: Real>(
    (single, batched): (Single<Same>, Batched<Same>),
    product: &Product<T>,
    pins: &[Pinned; 3],
) -> c_int {
    let (Product { count, a, b, c, .. }, [m, n, k]) = (*product, product.sizes());
    let (alpha, beta) = (cast(product.alpha), cast(product.beta));
    let [a_form, b_form] =
        [a, b].map(|matrix| if matrix.is_transposed { TRANSPOSED } else { AS_STORED });
    let [(a_mem, a_at), (b_mem, b_at), (c_mem, c_at)] =
        pins.each_ref().map(|pin| (pin.buffer().as_ptr(), pin.offset() as usize / size_of::<T>()));
    let (mut queue, no_event) = (pins[2].queue().as_ptr(), std::ptr::null_mut());
    // SAFETY: the pins cover all that this shape reaches, and last until it has been queued.
    #[rustfmt::skip]
    let status = unsafe {
        match count {
            1 => single(
                ROW_MAJOR, a_form, b_form, m, n, k, alpha,
                a_mem, a_at, a.leading, b_mem, b_at, b.leading, beta, c_mem, c_at, c.leading,
                &mut queue, no_event,
            ),
            _ => batched(
                ROW_MAJOR, a_form, b_form, m, n, k, alpha,
                a_mem, a_at, a.leading, a.batch_stride, b_mem, b_at, b.leading, b.batch_stride,
                beta, c_mem, c_at, c.leading, c.batch_stride,
                count, &mut queue, no_event,
            ),
        }
    };
    status
}
