//! Points in a stream.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use vaddr::{Error, ErrorKind, Event, RawHandle};

use crate::status::{guard, optional_text, produce, release, required};
use crate::stream::{stream_of, vaddr_stream};

/// A point in a stream. Memory is ordered without events; use them for anything else.
pub struct vaddr_event(Event);

/// Marks the end of the work submitted so far, and has the driver start it.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_event_record(
    stream: Option<&vaddr_stream>,
    out: Option<&mut MaybeUninit<Box<vaddr_event>>>,
) -> c_int {
    produce(out, || Ok(Box::new(vaddr_event(stream_of(stream)?.record()?))))
}

/// As vaddr_event_record, for an event that notes when the stream reaches it. Other calls pay nothing for that.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_event_record_timed(
    stream: Option<&vaddr_stream>,
    out: Option<&mut MaybeUninit<Box<vaddr_event>>>,
) -> c_int {
    produce(out, || Ok(Box::new(vaddr_event(stream_of(stream)?.record_timed()?))))
}

/// Waits for two timed events of one device, and gives the nanoseconds between them, or 0 if `end` came first.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_event_elapsed(
    start: Option<&vaddr_event>,
    end: Option<&vaddr_event>,
    out: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    produce(out, || {
        Ok(required(end, "end")?.0.elapsed_since(&required(start, "start")?.0)?.as_nanos() as u64)
    })
}

/// Returns NULL, or a failure's message for the stream's next sync. The function must not throw, or use or wait for
/// a device, though it may free memory and destroy handles. On CUDA it must not destroy a stream or end a pin.
pub type vaddr_callback = Option<unsafe extern "C" fn(user: *mut c_void) -> *const c_char>;

/// Queues a function, which another thread calls once, after the stream's earlier work and before its later work.
/// The function is never called if this call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_stream_call(
    stream: Option<&vaddr_stream>,
    function: vaddr_callback,
    user: *mut c_void,
) -> c_int {
    guard(|| {
        let (function, user) = (required(function, "function")?, RawHandle::from_ptr(user));
        // SAFETY: the caller gave this function for this pointer, and it returns null or a string.
        stream_of(stream)?.call(move || match unsafe { optional_text(function(user.as_ptr())) } {
            None => Ok(()),
            Some(message) => {
                Err(Error::new(ErrorKind::Execution, format!("a callback failed: {message}")))
            }
        })
    })
}

/// Gives 1 if the work before the event has ended, else 0. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_event_is_done(
    event: Option<&vaddr_event>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    produce(out, || Ok(required(event, "event")?.0.is_done()?.into()))
}

/// Blocks until the work before the event has ended.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_event_wait(event: Option<&vaddr_event>) -> c_int {
    guard(|| required(event, "event")?.0.wait())
}

/// Makes the stream's later work wait for the event. For another device's event, the caller waits, unless both are CUDA devices.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_stream_wait_for(
    stream: Option<&vaddr_stream>,
    event: Option<&vaddr_event>,
) -> c_int {
    guard(|| stream_of(stream)?.wait_for(&required(event, "event")?.0))
}

/// Releases the event.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_event_destroy(event: Option<Box<vaddr_event>>) -> c_int {
    release(event)
}
