//! The labels of live allocations, and of the last few that were freed.
//!
//! These are trees, because a hash table pauses when it grows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::space::RecordId;
use crate::sync::Arc;

const FREED_LABELS_KEPT: usize = 256;

/// Some of the pool's live allocations.
#[derive(Clone, Copy, Default)]
pub(crate) struct Share {
    pub allocations: u64,
    pub live_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Labels {
    /// Each with its allocation's size, unless that is adopted or a reserved range.
    live: BTreeMap<RecordId, (Arc<str>, Option<u64>)>,
    shares: BTreeMap<Arc<str>, Share>,
    by_size: BTreeSet<(Reverse<u64>, Arc<str>)>,
    /// The sum of `shares`.
    pub total: Share,
    /// By base address, oldest first.
    freed: VecDeque<(u64, Arc<str>)>,
}

impl Labels {
    /// `len_bytes` is `None` for adopted memory, and for a range.
    pub fn set(&mut self, record: RecordId, label: &str, len_bytes: Option<u64>) {
        self.remove(record);
        let label =
            self.shares.get_key_value(label).map_or_else(|| label.into(), |it| it.0.clone());
        self.count(&label, len_bytes, u64::wrapping_add);
        self.live.insert(record, (label, len_bytes));
    }

    fn remove(&mut self, record: RecordId) -> Option<Arc<str>> {
        let (label, len_bytes) = self.live.remove(&record)?;
        self.count(&label, len_bytes, u64::wrapping_sub);
        Some(label)
    }

    fn count(&mut self, label: &Arc<str>, len_bytes: Option<u64>, change: fn(u64, u64) -> u64) {
        let Some(len_bytes) = len_bytes else { return };
        let share = self.shares.entry(label.clone()).or_default();
        self.by_size.remove(&(Reverse(share.live_bytes), label.clone()));
        for Share { allocations, live_bytes } in [&mut *share, &mut self.total] {
            (*allocations, *live_bytes) = (change(*allocations, 1), change(*live_bytes, len_bytes));
        }
        match share.allocations {
            0 => _ = self.shares.remove(label),
            _ => _ = self.by_size.insert((Reverse(share.live_bytes), label.clone())),
        }
    }

    /// Those with the most bytes first.
    pub fn shares(&self) -> impl Iterator<Item = (Arc<str>, Share)> {
        self.by_size.iter().map(|(_, label)| (label.clone(), self.shares[label]))
    }

    pub fn of_live(&self, record: RecordId) -> Option<Arc<str>> {
        self.live.get(&record).map(|(label, _)| label.clone())
    }

    pub fn of_freed(&self, base: u64) -> Option<Arc<str>> {
        self.freed.iter().rfind(|(freed, _)| *freed == base).map(|(_, label)| label.clone())
    }

    pub fn note_freed(&mut self, record: RecordId, base: u64) {
        if self.freed.len() == FREED_LABELS_KEPT {
            self.freed.pop_front();
        }
        let label = self.remove(record);
        self.freed.extend(label.map(|label| (base, label)));
    }
}
