//! CLBlast, loaded at run time.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use bytemuck::cast;
use libloading::Library;
use vaddr::{Error, ErrorKind, Pinned, Result, Stream};

use super::product::{Product, is_f32};
use super::temporary::{Buffers, SubBuffers};
use crate::element::Real;

const NAMES: [&str; 4] = ["libclblast.so.1", "libclblast.so", "libclblast.dylib", "clblast.dll"];

const ROW_MAJOR: c_int = 101;
const AS_STORED: c_int = 111;
const TRANSPOSED: c_int = 112;

type Handle = *mut c_void;

/// Layout, two transposes, m, n, k, alpha; buffer, offset and leading dimension of a and b; beta; the
/// same of c; queue, event and temporary.
#[rustfmt::skip]
type Single<T> = unsafe extern "C" fn(
    c_int, c_int, c_int, usize, usize, usize, T,
    Handle, usize, usize, Handle, usize, usize, T, Handle, usize, usize,
    *mut Handle, *mut Handle, Handle,
) -> c_int;

/// The same with a batch stride for each matrix, the count before the queue, and no temporary.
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
    sub_buffers: Option<SubBuffers>,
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
                Some(ClBlast {
                    floats,
                    doubles,
                    sub_buffers: SubBuffers::find(&library),
                    _library: library,
                })
            }
        });
        let missing =
            || Error::new(ErrorKind::Unsupported, "CLBlast 1.4 or later is not installed");
        LOADED.as_ref().ok_or_else(missing)
    }

    pub fn multiply<T: Real>(
        &self,
        stream: &Stream,
        product: &Product<T>,
        pins: &[Pinned; 3],
    ) -> Result<()> {
        let call = (stream, self.sub_buffers.as_ref());
        if is_f32::<T>() {
            self.floats.multiply(call, product, pins)
        } else {
            self.doubles.multiply(call, product, pins)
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
                single: *library.get(name("gemmWithTempBuffer").as_str()).ok()?,
                batched: *library.get(name("gemmStridedBatched").as_str()).ok()?,
                temp_buffer_size: *library.get(name("GemmTempBufferSize").as_str()).ok()?,
            })
        }
    }

    /// The size of the temporary copies of operands at an offset. It is 0 for small matrices, which CLBlast multiplies with its
    /// direct kernel.
    fn temporary_bytes(
        &self,
        forms: [c_int; 2],
        [m, n, k]: [usize; 3],
        mut queue: Handle,
    ) -> Result<usize> {
        let (offset, leading, mut temp_bytes) = (1, m.max(n).max(k), 0);
        // SAFETY: the queue is live, and the call only writes one size.
        #[rustfmt::skip]
        let status = unsafe {
            (self.temp_buffer_size)(
                ROW_MAJOR, forms[0], forms[1], m, n, k,
                offset, leading, offset, leading, offset, leading,
                &mut queue, &mut temp_bytes,
            )
        };
        check(status).map(|()| temp_bytes)
    }

    /// `T` is the same type as `E`.
    fn multiply<T: Real>(
        &self,
        (stream, sub_buffers): (&Stream, Option<&SubBuffers>),
        product: &Product<T>,
        pins: &[Pinned; 3],
    ) -> Result<()> {
        let (Product { count, a, b, c, .. }, [m, n, k]) = (*product, product.sizes());
        let (alpha, beta) = (cast(product.alpha), cast(product.beta));
        let [a_form, b_form] =
            [a, b].map(|matrix| if matrix.is_transposed { TRANSPOSED } else { AS_STORED });
        let (mut queue, no_event) = (pins[2].queue().as_ptr(), std::ptr::null_mut());
        let temporary_bytes = self.temporary_bytes([a_form, b_form], [m, n, k], queue)?;
        let lens = product.operands()?.map(|it| (it.extent().1 * size_of::<T>()) as u64);
        let buffers = Buffers::new(stream, sub_buffers, (pins, lens), temporary_bytes)?;
        let [(a_mem, a_at), (b_mem, b_at), (c_mem, c_at)] =
            buffers.operands.map(|(buffer, offset)| (buffer, offset as usize / size_of::<T>()));
        // For large matrices the batched routine ignores the offset and batch stride of any operand
        // that it need not pad or transpose. Those are multiplied one at a time, which costs little
        // because each of them keeps the device busy.
        if count > 1 && temporary_bytes == 0 {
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
                    &mut queue, no_event, buffers.temporary,
                )
            };
            check(status)
        })
    }
}
