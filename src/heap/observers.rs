//! The labels and the log, which follow allocations and frees and have no say in them.

use super::labels::Labels;
use super::log::Log;
use crate::space::RecordId;
use crate::sync::Arc;

pub(crate) struct Observers {
    pub labels: Labels,
    log: Option<Arc<Log>>,
}

impl Observers {
    pub fn new(log: Option<Arc<Log>>) -> Self {
        Self { labels: Labels::default(), log }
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
