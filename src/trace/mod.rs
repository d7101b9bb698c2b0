//! Writes the timeline of `trace=FILE`, in Chrome's JSON trace format. `docs/traces.md` describes the events, which are a
//! stored format.

mod clock;
mod events;
mod file;
mod wait;

pub(crate) use clock::now;
pub(crate) use events::{Quoted, Trace, Track};
pub(crate) use wait::{Cause, Wait};
