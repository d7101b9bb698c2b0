//! The eviction policy: which allocations go to the host, and in which order.

use std::collections::{BTreeMap, HashMap};

use crate::error::Result;
use crate::headroom::{ENTRIES_PER_CHECK, Headroom};
use crate::heap::EvictionOrder;
use crate::space::{Mapping, RecordId};

#[derive(Default)]
pub(crate) struct LeastRecentlyUsed {
    clock: u64,
    last_uses: HashMap<RecordId, u64>,
    /// The allocations' bases, by their last use.
    by_age: BTreeMap<u64, u64>,
}

impl EvictionOrder for LeastRecentlyUsed {
    fn note_use(&mut self, record: RecordId, base: u64) {
        self.forget(record);
        self.clock += 1;
        self.last_uses.insert(record, self.clock);
        self.by_age.insert(self.clock, base);
    }

    fn forget(&mut self, record: RecordId) {
        if let Some(time) = self.last_uses.remove(&record) {
            self.by_age.remove(&time);
        }
    }

    fn candidates(&self) -> Box<dyn Iterator<Item = u64> + '_> {
        Box::new(self.by_age.values().copied())
    }

    fn reserve(&mut self, headroom: &Headroom) -> Result<()> {
        headroom.reserve_map(&mut self.last_uses, ENTRIES_PER_CHECK)
    }
}

/// How much to evict.
#[derive(Clone, Copy)]
pub(super) struct Quota {
    /// With less than this, the request fails.
    pub needed_bytes: u64,
    /// Evicting a little more than is needed saves later rounds.
    pub wanted_bytes: u64,
}

impl Quota {
    pub fn new(short_bytes: u64, reserved_bytes: u64) -> Self {
        Self {
            needed_bytes: short_bytes,
            wanted_bytes: short_bytes.max(reserved_bytes / 64).max(1),
        }
    }

    /// Takes the first candidates that meet the quota, as far as they fit in `host_bytes`.
    pub fn choose(
        self,
        candidates: &mut dyn Iterator<Item = Mapping>,
        host_bytes: u64,
    ) -> Vec<Mapping> {
        let mut seen = Vec::new();
        let (victims, total) = self.take(&mut candidates.inspect(|&it| seen.push(it)), host_bytes);
        if total >= self.needed_bytes {
            return victims;
        }
        // A small early candidate may have left the host no space for a large one.
        seen.sort_by_key(|mapping| std::cmp::Reverse(mapping.len_bytes));
        self.take(&mut seen.into_iter(), host_bytes).0
    }

    fn take(
        self,
        candidates: &mut dyn Iterator<Item = Mapping>,
        host_bytes: u64,
    ) -> (Vec<Mapping>, u64) {
        let (mut victims, mut total) = (Vec::new(), 0);
        while total < self.wanted_bytes
            && let Some(mapping) = candidates.next()
        {
            if total + mapping.len_bytes <= host_bytes {
                total += mapping.len_bytes;
                victims.push(mapping);
            }
        }
        (victims, total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::space::{BufferId, Origin};

    fn chosen(quota: Quota, sizes: &[u64], host_bytes: u64) -> Vec<u64> {
        let mapping = |&len_bytes| Mapping {
            base: 0,
            len_bytes,
            buffer: BufferId(0),
            offset: 0,
            record: 0,
            generation: 0,
            origin: Origin::HEAP,
        };
        let victims = quota.choose(&mut sizes.iter().map(mapping), host_bytes);
        victims.iter().map(|victim| victim.len_bytes).collect()
    }

    #[test]
    fn the_least_recently_used_comes_first() {
        let mut order = LeastRecentlyUsed::default();
        [1, 2, 3, 4, 1]
            .into_iter()
            .for_each(|record| order.note_use(record, 10 * u64::from(record)));
        order.forget(3);
        assert_eq!(order.candidates().collect::<Vec<_>>(), [20, 40, 10]);
    }

    #[test]
    fn victims_meet_the_quota_within_the_hosts_budget() {
        assert_eq!(chosen(Quota::new(25, 0), &[10, 20, 30], u64::MAX), [10, 20]);
        assert_eq!(chosen(Quota::new(5, 64 * 35), &[10, 20, 30, 40], u64::MAX), [10, 20, 30]);
        assert_eq!(chosen(Quota::new(25, 0), &[10, 50, 20], 40), [10, 20]);
        assert_eq!(chosen(Quota::new(45, 0), &[10, 50], 55), [50]);
    }
}
