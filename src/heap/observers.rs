//! The labels, the log and the trace, which follow allocations and frees and have no say in them.

use super::labels::Labels;
use super::log::Log;
use crate::space::RecordId;
use crate::sync::Arc;
use crate::trace::{Quoted, Trace};

pub(crate) struct Observers {
    pub labels: Labels,
    log: Option<Arc<Log>>,
    trace: Option<Arc<Trace>>,
}

/// A change to the addresses that the program has. The log shows storage instead.
pub(crate) enum Change<'a> {
    Allocate { len_bytes: u64, alignment: u64, stream: Option<usize>, label: Option<&'a str> },
    Reserve { len_bytes: u64 },
    Region { len_bytes: u64, label: Option<&'a str> },
    Label(&'a str),
    Free,
}

#[cold]
fn trace_change(trace: &Trace, addr: u64, change: Change<'_>) {
    let (name, len_bytes, label, more) = match change {
        Change::Allocate { len_bytes, alignment, stream, label } => {
            let stream = stream.map(|it| format!(r#","stream":{it}"#)).unwrap_or_default();
            ("allocate", Some(len_bytes), label, format!(r#","alignment":{alignment}{stream}"#))
        }
        Change::Reserve { len_bytes } => ("reserve", Some(len_bytes), None, String::new()),
        Change::Region { len_bytes, label } => ("region", Some(len_bytes), label, String::new()),
        Change::Label(label) => ("label", None, Some(label), String::new()),
        Change::Free => ("free", None, None, String::new()),
    };
    let bytes = len_bytes.map(|it| format!(r#","bytes":{it}"#)).unwrap_or_default();
    let label = label.map(|it| format!(r#","label":{}"#, Quoted(it))).unwrap_or_default();
    trace.instant("memory", name, format_args!(r#""address":"{addr:#x}"{bytes}{label}{more}"#));
}

impl Observers {
    pub fn new(log: Option<Arc<Log>>, trace: Option<Arc<Trace>>) -> Self {
        Self { labels: Labels::default(), log, trace }
    }

    #[inline(always)]
    pub fn changed(&self, addr: u64, change: Change<'_>) {
        if let Some(trace) = &self.trace {
            trace_change(trace, addr, change);
        }
    }

    #[inline]
    pub fn allocated(&mut self, record: RecordId, base: u64, len_bytes: u64, label: Option<&str>) {
        if let Some(label) = label {
            self.labels.set(record, label, Some(len_bytes));
        }
        self.record("allocate", base, len_bytes);
    }

    #[inline]
    pub fn freed(&mut self, base: u64, len_bytes: u64) {
        self.record("free", base, len_bytes);
    }

    /// A range's storage changes, so the log has it as if it were freed and allocated. Each is a base and a size.
    pub fn resized(&mut self, old: Option<(u64, u64)>, new: Option<(u64, u64)>) {
        for (action, storage) in [("free", old), ("allocate", new)] {
            if let Some((base, len_bytes @ 1..)) = storage {
                self.record(action, base, len_bytes);
            }
        }
    }

    pub fn refused(&mut self, len_bytes: u64) {
        self.record("allocate failure", 0, len_bytes);
    }

    #[inline]
    fn record(&mut self, action: &str, base: u64, len_bytes: u64) {
        if let Some(log) = &self.log {
            log.record(action, base, len_bytes);
        }
    }
}
