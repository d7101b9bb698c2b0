//! The user's functions that a stream runs on the host.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::Builder;

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::driver;
use crate::backend::Callback;
use crate::error::{Error, Result};

/// Each has its submission, so that it does not count as a failure of the commands around it.
type Failures = Vec<(u64, Error)>;

#[derive(Default)]
pub(super) struct Callbacks {
    /// The current submission. Relaxed: one thread at a time submits.
    submission: AtomicU64,
    failures: Arc<Mutex<Failures>>,
}

struct Call {
    callback: Callback,
    submission: u64,
    failures: Arc<Mutex<Failures>>,
}

const NAME: &str = "cuStreamAddCallback";
type Run = unsafe extern "C" fn(CUstream, c_int, *mut c_void);
type Add = unsafe extern "C" fn(CUstream, Run, *mut c_void, u32) -> c_int;

fn find_add() -> Result<Add> {
    driver::load()?;
    // SAFETY: the driver has been loaded, and that is the function's type in `cuda.h`.
    unsafe { driver::look_up(NAME) }
}

pub(super) fn are_available() -> bool {
    find_add().is_ok()
}

impl Callbacks {
    pub fn begin_submission(&self, number: u64) {
        self.submission.store(number, Relaxed);
    }

    pub fn take_failures(&self) -> Failures {
        std::mem::take(&mut self.failures.lock())
    }

    /// `cuLaunchHostFunc` would neither run nor release the function after a kernel's fault. The older call does, and
    /// is looked up by itself since a later driver may drop it.
    ///
    /// # Safety
    ///
    /// `stream` is live, and its context is current.
    pub unsafe fn add(&self, stream: CUstream, callback: &Callback) -> Result<()> {
        let add = find_add()?;
        let call = Box::into_raw(Box::new(Call {
            callback: callback.clone(),
            submission: self.submission.load(Relaxed),
            failures: self.failures.clone(),
        }));
        // SAFETY: the caller vouches for the stream, and `run` takes this pointer.
        let added = driver::check(NAME, unsafe { add(stream, run, call.cast(), 0) });
        // SAFETY: the driver has not taken it.
        added.inspect_err(|_| drop(unsafe { Box::from_raw(call) }))
    }
}

/// The stream's next wait reports a fault of the context, so the status is not needed here.
unsafe extern "C" fn run(_: CUstream, _: c_int, call: *mut c_void) {
    // SAFETY: `call` is the box from `add`, and the driver calls this once.
    let Call { callback, submission, failures } = *unsafe { Box::from_raw(call.cast::<Call>()) };
    // The driver's own thread may make no CUDA call, and the function may use another library that does.
    let thread = Builder::new().name("vaddr-callback".into()).spawn(move || callback.run());
    let outcome = thread.map_err(Error::from).map(|thread| thread.join().unwrap_or(Ok(())));
    if let Err(error) | Ok(Err(error)) = outcome {
        failures.lock().push((submission, error));
    }
}
