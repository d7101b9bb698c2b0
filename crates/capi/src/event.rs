//! Points in a stream.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use vaddr::Event;

use crate::status::{guard, produce, release, required};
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

/// Makes the stream's later work wait for the event. For another device's event, the caller waits.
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
