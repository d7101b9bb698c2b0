//! CLBlast, loaded at run time.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use bytemuck::cast;
use libloading::Library;
use vaddr::{Error, ErrorKind, Pinned, Result};

use super::product::{Product, is_f32};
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

/// Layout, two transposes, m, n, k; offset and leading dimension of a, b and c; queue and result.
#[rustfmt::skip]
type TempBufferSize = unsafe extern "C" fn(
    c_int, c_int, c_int, usize, usize, usize,
    usize, usize, usize, usize, usize, usize,
    *mut Handle, *mut usize,
) -> c_int;

/// The functions for one type of element.
struct Routines<T> {
    single: Single<T>,
    batched: Batched<T>,
    temp_buffer_size: TempBufferSize,
}

pub(crate) struct ClBlast {
    floats: Routines<f32>,
    doubles: Routines<f64>,
    _library: Library,
}

impl ClBlast {
    pub fn load() -> Result<&'static Self> {
        static LOADED: LazyLock<Option<ClBlast>> = LazyLock::new(|| {
            // SAFETY: loading CLBlast runs only its own initialisers. BLAS calls `f32` S and `f64` D.
            unsafe {
                let library = NAMES.iter().find_map(|name| Library::new(*name).ok())?;
                let (floats, doubles) =
                    (Routines::find(&library, 'S')?, Routines::find(&library, 'D')?);
                Some(ClBlast { floats, doubles, _library: library })
            }
        });
        let missing =
            || Error::new(ErrorKind::Unsupported, "CLBlast 1.4 or later is not installed");
        LOADED.as_ref().ok_or_else(missing)
    }

    pub fn multiply<T: Real>(&self, product: &Product<T>, pins: &[Pinned; 3]) -> Result<()> {
        if is_f32::<T>() {
            self.floats.multiply(product, pins)
        } else {
            self.doubles.multiply(product, pins)
        }
    }
}

fn check(status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        // OpenCL's codes for a shortage on the device or the host.
        -6..=-4 => {
            Err(Error::driver(ErrorKind::OutOfMemory, "CLBlast's gemm", status, "no memory"))
        }
        _ => Err(Error::driver(ErrorKind::Driver, "CLBlast's gemm", status, "a status")),
    }
}

impl<E: Real> Routines<E> {
    /// # Safety
    ///
    /// `library` is CLBlast and outlives the result, and `letter` is its prefix for `E`.
    unsafe fn find(library: &Library, letter: char) -> Option<Self> {
        let name = |routine| format!("CLBlast{letter}{routine}");
        // SAFETY: the types are those of CLBlast's header.
        unsafe {
            Some(Self {
                single: *library.get(name("gemm").as_str()).ok()?,
                batched: *library.get(name("gemmStridedBatched").as_str()).ok()?,
                temp_buffer_size: *library.get(name("GemmTempBufferSize").as_str()).ok()?,
            })
        }
    }

    /// Whether CLBlast multiplies matrices of these sizes with its direct kernel, which is the one
    /// for small matrices. The other kernel needs a temporary copy of any operand at an offset.
    fn uses_direct_kernel(&self, [m, n, k]: [usize; 3], mut queue: Handle) -> Result<bool> {
        let (offset, mut temp_bytes) = (1, 0);
        // SAFETY: the queue is live, and the call only writes one size.
        #[rustfmt::skip]
        let status = unsafe {
            (self.temp_buffer_size)(
                ROW_MAJOR, AS_STORED, AS_STORED, m, n, k,
                offset, k, offset, n, offset, n,
                &mut queue, &mut temp_bytes,
            )
        };
        check(status).map(|()| temp_bytes == 0)
    }

    /// `T` is the same type as `E`.
    fn multiply<T: Real>(&self, product: &Product<T>, pins: &[Pinned; 3]) -> Result<()> {
        let (Product { count, a, b, c, .. }, [m, n, k]) = (*product, product.sizes());
        let (alpha, beta) = (cast(product.alpha), cast(product.beta));
        let [a_form, b_form] =
            [a, b].map(|matrix| if matrix.is_transposed { TRANSPOSED } else { AS_STORED });
        let [(a_mem, a_at), (b_mem, b_at), (c_mem, c_at)] = pins
            .each_ref()
            .map(|pin| (pin.buffer().as_ptr(), pin.offset() as usize / size_of::<T>()));
        let (mut queue, no_event) = (pins[2].queue().as_ptr(), std::ptr::null_mut());
        // For large matrices the batched routine ignores the offset and batch stride of any operand
        // that it need not pad or transpose. Those are multiplied one at a time, which costs little
        // because each of them keeps the device busy.
        if count > 1 && self.uses_direct_kernel([m, n, k], queue)? {
            // SAFETY: the pins cover all that this shape reaches, and last until it has been queued.
            #[rustfmt::skip]
            let status = unsafe {
                (self.batched)(
                    ROW_MAJOR, a_form, b_form, m, n, k, alpha,
                    a_mem, a_at, a.leading, a.batch_stride, b_mem, b_at, b.leading, b.batch_stride,
                    beta, c_mem, c_at, c.leading, c.batch_stride,
                    count, &mut queue, no_event,
                )
            };
            return check(status);
        }
        (0..count).try_for_each(|batch| {
            // SAFETY: as above.
            #[rustfmt::skip]
            let status = unsafe {
                (self.single)(
                    ROW_MAJOR, a_form, b_form, m, n, k, alpha,
                    a_mem, a_at + batch * a.batch_stride, a.leading,
                    b_mem, b_at + batch * b.batch_stride, b.leading,
                    beta, c_mem, c_at + batch * c.batch_stride, c.leading,
                    &mut queue, no_event,
                )
            };
            check(status)
        })
    }
}
