//! Loads the OpenCL library, which is an ICD loader or, on phones and some boards, the driver itself.

use std::sync::OnceLock;

use crate::error::{Error, Result};

/// Must succeed before any other call of OpenCL, since cl3 looks for the library only once.
pub(super) fn load() -> Result<()> {
    static LOADED: OnceLock<Result<()>> = OnceLock::new();
    let absent = |reasons: Vec<String>| {
        let headline = "the OpenCL library (libOpenCL) is not installed, or does not load";
        Error::no_device(
            [headline.to_owned()].into_iter().chain(reasons).collect::<Vec<_>>().join("; "),
        )
    };
    LOADED.get_or_init(|| search().map_err(absent)).clone()
}

/// These systems have one place for the library, and cl3 knows it.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn search() -> Result<(), Vec<String>> {
    cl3::is_opencl_runtime_available().then_some(()).ok_or_else(Vec::new)
}

/// Tries what cl3 would try, and then `libOpenCL.so`. A failure has the reason for each name.
#[cfg(any(target_os = "linux", target_os = "android"))]
fn search() -> Result<(), Vec<String>> {
    let chosen = std::env::var("OPENCL_DYLIB_PATH").unwrap_or_default();
    let mut reasons = Vec::new();
    let mut open =
        |name| crate::backend::shared_library::open(name).map_err(|why| reasons.push(why)).ok();
    let mut names = chosen.split(';').filter(|name| !name.is_empty()).chain(["libOpenCL.so.1"]);
    // The library stays open until cl3 has it too, so that it is initialised only once.
    let is_loaded = if let Some(_library) = names.find_map(&mut open) {
        cl3::is_opencl_runtime_available()
    } else if let Some(_library) = open("libOpenCL.so") {
        // This variable is the only way to give cl3 another name.
        with_variable(c"OPENCL_DYLIB_PATH=libOpenCL.so", cl3::is_opencl_runtime_available)
    } else {
        false
    };
    is_loaded.then_some(()).ok_or(reasons)
}

/// Runs `body` with `entry` in front of the process's environment.
///
/// `set_var` may free the list while another thread's `getenv` reads it. This changes and frees no
/// list, but points `environ` at a longer copy, so that such a reader sees one whole list or the other.
#[cfg(any(target_os = "linux", target_os = "android"))]
fn with_variable<T>(entry: &'static std::ffi::CStr, body: impl FnOnce() -> T) -> T {
    use std::ffi::c_char;
    use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

    unsafe extern "C" {
        // An atomic has the layout of the C library's plain pointer.
        safe static environ: AtomicPtr<*const c_char>;
    }
    let original = environ.load(SeqCst);
    let mut entries = vec![entry.as_ptr()];
    if !original.is_null() {
        // SAFETY: the list ends with a null. Whoever changes it must make sure that no other thread
        // reads it meanwhile, as for any `getenv`.
        let inherited = (0..).map(|index| unsafe { *original.add(index) });
        entries.extend(inherited.take_while(|entry| !entry.is_null()));
    }
    entries.push(std::ptr::null());
    let extended = entries.leak().as_mut_ptr();
    environ.store(extended, SeqCst);
    let result = body();
    // If `body` has replaced the list, its change stays.
    let _ = environ.compare_exchange(extended, original, SeqCst, SeqCst);
    result
}
