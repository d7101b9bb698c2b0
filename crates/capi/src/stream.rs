//! Streams, and the calls that move memory on them.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use vaddr::{Error, RawHandle, Result, Stream, VAddr};
use vaddr_tensor::Context;

use crate::device::{device_of, vaddr_device};
use crate::status::{VADDR_OK, array, guard, produce, required};
use crate::vaddr_t;

/// An in-order queue of work on one device.
pub struct vaddr_stream {
    /// Made by the first BLAS call, since that may load a library.
    blas: OnceLock<Context>,
    stream: Stream,
}

fn handle(stream: Stream) -> Box<vaddr_stream> {
    Box::new(vaddr_stream { blas: OnceLock::new(), stream })
}

#[inline]
pub(crate) fn stream_of(stream: Option<&vaddr_stream>) -> Result<&Stream> {
    Ok(&required(stream, "stream")?.stream)
}

pub(crate) fn blas_of(stream: Option<&vaddr_stream>) -> Result<&Context> {
    let vaddr_stream { blas, stream } = required(stream, "stream")?;
    stream.device().check_process()?;
    match blas.get() {
        Some(context) => Ok(context),
        None => Context::new(stream).map(|context| blas.get_or_init(|| context)),
    }
}

pub(crate) fn count(bytes: u64) -> Result<usize> {
    usize::try_from(bytes).map_err(|_| {
        Error::invalid(format!("{bytes} bytes are too many for one call on this host"))
    })
}

/// Checks the device range first, because a host slice is then made with the same length, unchecked.
pub(crate) fn checked(stream: Option<&vaddr_stream>, addr: vaddr_t, bytes: u64) -> Result<&Stream> {
    let stream = stream_of(stream)?;
    if bytes > 0 {
        stream.device().check_range(VAddr::new(addr), count(bytes)?)?;
    }
    Ok(stream)
}

/// Creates a stream.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_stream_create(
    device: Option<&vaddr_device>,
    out: Option<&mut MaybeUninit<Box<vaddr_stream>>>,
) -> c_int {
    produce(out, || device_of(device)?.stream().map(handle))
}

/// Wraps the caller's cl_command_queue, and holds a reference until the stream is destroyed and
/// its work has ended. The caller may go on using it. An out-of-order queue is refused.
/// On CUDA it wraps a CUstream or cudaStream_t, or NULL for the legacy default stream; keep that
/// until this stream, its pins and its transfers are destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_stream_adopt(
    device: Option<&vaddr_device>,
    queue: *mut c_void,
    out: Option<&mut MaybeUninit<Box<vaddr_stream>>>,
) -> c_int {
    produce(out, || {
        // SAFETY: the caller vouches for the queue.
        let stream = unsafe { device_of(device)?.adopt_stream(RawHandle::from_ptr(queue)) };
        stream.map(handle)
    })
}

/// The stream's cl_command_queue or CUstream, or NULL on the CPU. No reference is taken for the caller.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_stream_raw_queue(
    stream: Option<&vaddr_stream>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    produce(out, || Ok(stream_of(stream)?.raw_queue().as_ptr()))
}

/// Waits for all the work submitted so far, and reports its first failure, once.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_stream_sync(stream: Option<&vaddr_stream>) -> c_int {
    guard(|| stream_of(stream)?.sync())
}

/// Releases the stream without waiting. Its queued work still runs.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_stream_destroy(stream: Option<Box<vaddr_stream>>) -> c_int {
    let Some(vaddr_stream { blas, stream }) = stream.map(|handle| *handle) else { return VADDR_OK };
    // A forked child must not release a library's handle either.
    guard(move || stream.device().check_process().inspect_err(|_| std::mem::forget(blas)))
}

/// Copies to the device. The call is done with `src` when it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_write(
    stream: Option<&vaddr_stream>,
    dst: vaddr_t,
    src: *const c_void,
    bytes: u64,
) -> c_int {
    guard(|| {
        let stream = checked(stream, dst, bytes)?;
        // SAFETY: the caller vouches for `bytes` at `src`.
        stream.write(VAddr::new(dst), unsafe { &*array(src.cast::<u8>(), bytes, "src")? })
    })
}

/// Copies from the device. `dst` holds the data on return. The call reports queued failures too,
/// and that is the one case in which a failed call has written its output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_read(
    stream: Option<&vaddr_stream>,
    dst: *mut c_void,
    src: vaddr_t,
    bytes: u64,
) -> c_int {
    guard(|| {
        let stream = checked(stream, src, bytes)?;
        // SAFETY: the caller vouches for `bytes` at `dst`, which are only written.
        stream.read(unsafe { &mut *array(dst.cast::<u8>(), bytes, "dst")? }, VAddr::new(src))
    })
}

/// Queues a copy within the device. The ranges may overlap.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_copy(
    stream: Option<&vaddr_stream>,
    dst: vaddr_t,
    src: vaddr_t,
    bytes: u64,
) -> c_int {
    guard(|| stream_of(stream)?.copy(VAddr::new(dst), VAddr::new(src), count(bytes)?))
}

/// Copies from the device of `src_stream` to that of `stream`. Between two devices it waits for the
/// read, and queues the write.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_copy_from(
    stream: Option<&vaddr_stream>,
    dst: vaddr_t,
    src_stream: Option<&vaddr_stream>,
    src: vaddr_t,
    bytes: u64,
) -> c_int {
    guard(|| {
        let src_stream = &required(src_stream, "src_stream")?.stream;
        stream_of(stream)?.copy_from(VAddr::new(dst), src_stream, VAddr::new(src), count(bytes)?)
    })
}

/// Queues a copy from the device of `src_stream` to that of `stream`, as a read on the one and a write on the
/// other. Devices that share memory copy directly. Between others the data passes through at most 8 MiB of host
/// memory, and the call does the waiting if one of them is a CUDA device.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_copy_from_async(
    stream: Option<&vaddr_stream>,
    dst: vaddr_t,
    src_stream: Option<&vaddr_stream>,
    src: vaddr_t,
    bytes: u64,
) -> c_int {
    guard(|| {
        let src_stream = &required(src_stream, "src_stream")?.stream;
        stream_of(stream)?.copy_from_async(
            VAddr::new(dst),
            src_stream,
            VAddr::new(src),
            count(bytes)?,
        )
    })
}

/// Queues repeating a pattern of any size that divides `bytes`. The pattern is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_fill(
    stream: Option<&vaddr_stream>,
    dst: vaddr_t,
    pattern: *const c_void,
    pattern_bytes: usize,
    bytes: u64,
) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the pattern.
        let pattern = unsafe { &*array(pattern.cast::<u8>(), pattern_bytes as u64, "pattern")? };
        stream_of(stream)?.fill_bytes(VAddr::new(dst), pattern, bytes)
    })
}
