//! Status codes, the last error, and the checks that every function shares.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use vaddr::{Error, ErrorKind, Result, Shortage, VAddr};

/// Success.
pub const VADDR_OK: c_int = 0;
/// A null argument, or a malformed spec, grid or kernel argument.
pub const VADDR_ERROR_INVALID_INPUT: c_int = 1;
/// The driver or the device is absent.
pub const VADDR_ERROR_NO_DEVICE: c_int = 2;
/// The device cannot do this, or cannot do it correctly.
pub const VADDR_ERROR_UNSUPPORTED: c_int = 3;
/// The budget, the device or the host has no room.
pub const VADDR_ERROR_OUT_OF_MEMORY: c_int = 4;
/// The request exceeds the device's largest buffer, or a job's profile.
pub const VADDR_ERROR_TOO_LARGE: c_int = 5;
/// The device address is 0.
pub const VADDR_ERROR_NULL: c_int = 6;
/// The address was never handed out.
pub const VADDR_ERROR_UNALLOCATED: c_int = 7;
/// The address has been freed.
pub const VADDR_ERROR_FREED: c_int = 8;
/// The address or handle belongs to another device.
pub const VADDR_ERROR_FOREIGN: c_int = 9;
/// The range starts before its allocation or ends after it.
pub const VADDR_ERROR_OUT_OF_BOUNDS: c_int = 10;
/// The call needs the start of an allocation.
pub const VADDR_ERROR_INTERIOR: c_int = 11;
/// Rust code owns the allocation.
pub const VADDR_ERROR_OWNED: c_int = 12;
/// A pointer argument is not aligned for its pointee.
pub const VADDR_ERROR_MISALIGNED: c_int = 13;
/// The kernel source did not compile, or has no kernel of that name.
pub const VADDR_ERROR_BUILD: c_int = 14;
/// Work that was already queued failed.
pub const VADDR_ERROR_EXECUTION: c_int = 15;
/// A driver call failed.
pub const VADDR_ERROR_DRIVER: c_int = 16;
/// A fault in vaddr itself.
pub const VADDR_ERROR_INTERNAL: c_int = 17;
/// A file could not be opened, read or written.
pub const VADDR_ERROR_IO: c_int = 18;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static LAST_SHORTAGE: Cell<Option<Shortage>> = const { Cell::new(None) };
}

/// The numbers of a call that needed more than a device's budget or its largest buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct vaddr_shortage {
    /// The least that was lacking, or 0 if gaps, pins or the driver were in the way.
    pub short_bytes: u64,
    /// The budget, or for `VADDR_ERROR_TOO_LARGE` the largest buffer. The other counts are then 0.
    pub limit_bytes: u64,
    /// The live bytes that had storage.
    pub live_bytes: u64,
    /// The part of those that could not move.
    pub pinned_bytes: u64,
    /// The bytes that were held from the driver.
    pub reserved_bytes: u64,
}

fn status_of(kind: ErrorKind) -> c_int {
    match kind {
        ErrorKind::InvalidInput => VADDR_ERROR_INVALID_INPUT,
        ErrorKind::NoDevice => VADDR_ERROR_NO_DEVICE,
        ErrorKind::Unsupported => VADDR_ERROR_UNSUPPORTED,
        ErrorKind::OutOfMemory => VADDR_ERROR_OUT_OF_MEMORY,
        ErrorKind::TooLarge => VADDR_ERROR_TOO_LARGE,
        ErrorKind::Null => VADDR_ERROR_NULL,
        ErrorKind::Unallocated => VADDR_ERROR_UNALLOCATED,
        ErrorKind::Freed => VADDR_ERROR_FREED,
        ErrorKind::Foreign => VADDR_ERROR_FOREIGN,
        ErrorKind::OutOfBounds => VADDR_ERROR_OUT_OF_BOUNDS,
        ErrorKind::Interior => VADDR_ERROR_INTERIOR,
        ErrorKind::Owned => VADDR_ERROR_OWNED,
        ErrorKind::Misaligned => VADDR_ERROR_MISALIGNED,
        ErrorKind::Build => VADDR_ERROR_BUILD,
        ErrorKind::Execution => VADDR_ERROR_EXECUTION,
        ErrorKind::Driver => VADDR_ERROR_DRIVER,
        ErrorKind::Io => VADDR_ERROR_IO,
        _ => VADDR_ERROR_INTERNAL,
    }
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

#[cold]
fn fail(status: c_int, message: &str) -> c_int {
    // In an `atexit` handler the thread's variables are already gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(message)));
    LAST_SHORTAGE.set(None);
    status
}

#[cold]
fn report(error: Error) -> c_int {
    let status = fail(status_of(error.kind()), &error.to_string());
    LAST_SHORTAGE.set(error.shortage());
    status
}

/// Runs a function's body, and turns its error or panic into a status.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> c_int {
    catch_unwind(AssertUnwindSafe(|| body().map_or_else(report, |()| VADDR_OK))).unwrap_or_else(
        |panic| {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            fail(VADDR_ERROR_INTERNAL, &format!("internal error: {}", text.unwrap_or("a panic")))
        },
    )
}

/// Checks `out` before `make` has any effect, and writes it only if that succeeds.
#[inline]
pub(crate) fn produce<T>(
    out: Option<&mut MaybeUninit<T>>,
    make: impl FnOnce() -> Result<T>,
) -> c_int {
    guard(|| {
        required(out, "out")?.write(make()?);
        Ok(())
    })
}

/// Drops a handle, which may be null.
pub(crate) fn release<T>(handle: Option<Box<T>>) -> c_int {
    guard(|| {
        drop(handle);
        Ok(())
    })
}

#[inline]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Error::invalid(format!("the argument `{name}` is null")))
}

/// # Safety
///
/// `text` is null, or ends with a NUL and lives for `'a`.
pub(crate) unsafe fn optional_text<'a>(text: *const c_char) -> Option<std::borrow::Cow<'a, str>> {
    // Not strict, because old sources have Latin-1 in their comments.
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
}

/// # Safety
///
/// As [`optional_text`].
pub(crate) unsafe fn text<'a>(
    text: *const c_char,
    name: &str,
) -> Result<std::borrow::Cow<'a, str>> {
    // SAFETY: the caller's promise is passed on.
    required(unsafe { optional_text(text) }, name)
}

/// # Safety
///
/// As [`optional_text`].
pub(crate) unsafe fn file_path(path: *const c_char) -> Result<PathBuf> {
    // SAFETY: the caller's promise is passed on.
    let path = required((!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }), "path")?;
    #[cfg(unix)]
    return Ok(
        <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(path.to_bytes()).into()
    );
    #[cfg(not(unix))]
    Ok(path.to_string_lossy().into_owned().into())
}

/// Validates a C array as far as possible. An empty one may be null.
pub(crate) fn array<T>(start: *const T, len: u64, name: &str) -> Result<*mut [T]> {
    if VAddr::new(start.addr() as u64).is_pseudo() {
        return Err(Error::invalid(format!(
            "`{name}` is a device address, where host memory is needed"
        )));
    }
    let fits = |len: &usize| {
        len.checked_mul(size_of::<T>()).is_some_and(|bytes| bytes <= isize::MAX as usize)
    };
    let Some(len) = usize::try_from(len).ok().filter(fits) else {
        return Err(Error::invalid(format!("`{name}` cannot have {len} elements")));
    };
    let start = if len == 0 {
        Some(std::ptr::NonNull::dangling())
    } else {
        std::ptr::NonNull::new(start.cast_mut())
    };
    Ok(std::ptr::slice_from_raw_parts_mut(required(start, name)?.as_ptr(), len))
}

/// The version of the library that is loaded, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The message of this thread's last failure, or "". It stays valid until the thread's next one.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_last_error() -> *const c_char {
    let gone = c"no message is kept while the thread or the process ends";
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(gone.as_ptr())
}

/// Gives the numbers of this thread's last failure and returns 1, if that was a shortage on a device. Otherwise it returns 0.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_last_shortage(out: Option<&mut MaybeUninit<vaddr_shortage>>) -> c_int {
    let (Some(out), Some(shortage)) = (out, LAST_SHORTAGE.get()) else { return 0 };
    let Shortage { short_bytes, limit_bytes, live_bytes, pinned_bytes, reserved_bytes, .. } =
        shortage;
    out.write(vaddr_shortage {
        short_bytes,
        limit_bytes,
        live_bytes,
        pinned_bytes,
        reserved_bytes,
    });
    1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_leaves_the_output_alone() {
        let mut out = MaybeUninit::new(7);
        assert_eq!(produce(Some(&mut out), || panic!("broken {}", '\0')), VADDR_ERROR_INTERNAL);
        // SAFETY: `out` was initialised, and the message is a C string.
        let (out, message) = unsafe { (out.assume_init(), CStr::from_ptr(vaddr_last_error())) };
        assert_eq!((out, message), (7, c"internal error: broken \\0"));
    }
}
