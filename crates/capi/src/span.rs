//! The user's own spans in a trace.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use vaddr::Span;

use crate::status::{produce, release, text};
use crate::stream::{stream_of, vaddr_stream};

/// A named part of a stream's work, such as a step or a layer.
pub struct vaddr_span {
    _span: Span,
}

/// Begins a span, which the device's trace shows around the calls on this thread and around their work on the stream. Spans
/// should nest. Without the option `trace` a span does nothing, but must still be ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_span_begin(
    stream: Option<&vaddr_stream>,
    name: *const c_char,
    out: Option<&mut MaybeUninit<Box<vaddr_span>>>,
) -> c_int {
    produce(out, || {
        // SAFETY: the caller gives a string or null.
        let name = unsafe { text(name, "name") }?;
        Ok(Box::new(vaddr_span { _span: stream_of(stream)?.span(&name) }))
    })
}

/// Ends the span and releases it.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_span_end(span: Option<Box<vaddr_span>>) -> c_int {
    release(span)
}
