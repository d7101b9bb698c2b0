//! The user's own spans in a trace.

use std::fmt;

use super::stream::Stream;
use crate::trace::{Track, now};

/// A named part of a stream's work, such as a step or a layer. The span ends when it is dropped.
#[must_use = "the span ends when it is dropped"]
pub struct Span(Option<Traced>);

struct Traced {
    stream: Stream,
    name: Box<str>,
    start: u64,
}

impl Stream {
    /// Begins a span in the device's trace. The trace shows it twice: around the calls on this thread, and around their work
    /// on this stream. Spans should nest. Without `trace=` a span does nothing.
    ///
    /// ```
    /// let stream = vaddr::Device::open("cpu")?.stream()?;
    /// let x = stream.allocate::<f32>(100)?;
    /// let step = stream.span("step");
    /// stream.fill(&x, 0.0, 100)?;
    /// drop(step);
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    pub fn span(&self, name: &str) -> Span {
        if self.shared().heap.trace.is_none() || self.device().check_process().is_err() {
            return Span(None);
        }
        let start = now();
        self.shared().scheduler.session().mark_span(self.timeline(), start, None);
        Span(Some(Traced { stream: self.clone(), name: name.into(), start }))
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some(Traced { stream, name, start }) = self.0.take()
            && stream.device().check_process().is_ok()
            && let Some(trace) = &stream.shared().heap.trace
        {
            trace.span(Track::Thread, "host span", &name, start..now(), format_args!(""));
            stream.shared().scheduler.session().mark_span(stream.timeline(), start, Some(name));
        }
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Span").field(&self.0.as_ref().map(|it| &it.name)).finish()
    }
}
