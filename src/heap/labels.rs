//! The labels of live allocations, and of the last few that were freed.

use std::collections::{HashMap, VecDeque};

use crate::error::Result;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom};
use crate::space::RecordId;
use crate::sync::Arc;

const FREED_LABELS_KEPT: usize = 256;

#[derive(Default)]
pub(super) struct Labels {
    live: HashMap<RecordId, Arc<str>>,
    /// By base address, oldest first.
    freed: VecDeque<(u64, Arc<str>)>,
}

impl Labels {
    pub fn reserve(&mut self, headroom: &Headroom) -> Result<()> {
        let more = if self.live.is_empty() { 0 } else { ENTRIES_PER_CHECK };
        headroom.reserve_map(&mut self.live, more)
    }

    pub fn set(&mut self, record: RecordId, label: &str) {
        self.live.insert(record, label.into());
    }

    pub fn of_live(&self, record: RecordId) -> Option<Arc<str>> {
        self.live.get(&record).cloned()
    }

    pub fn of_freed(&self, base: u64) -> Option<Arc<str>> {
        self.freed.iter().rfind(|(freed, _)| *freed == base).map(|(_, label)| label.clone())
    }

    pub fn note_freed(&mut self, record: RecordId, base: u64) {
        if self.freed.len() == FREED_LABELS_KEPT {
            self.freed.pop_front();
        }
        self.freed.extend(self.live.remove(&record).map(|label| (base, label)));
    }
}
