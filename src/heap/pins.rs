//! A pinned allocation does not move, and its storage is not reused even if it is freed.

use std::collections::btree_map::Entry;
use std::ops::Range;

use super::range_map::Segment;
use super::record::Pins;
use super::state::{Heap, State};
use crate::addr::VAddr;
use crate::error::Result;
use crate::space::{BufferId, Finding, Mapping};

impl State {
    /// Notes which bytes of a segment are about to be pinned, if they are ready for that.
    #[cold]
    fn pin_segment(&mut self, addr: u64, len_bytes: u64, pins: &mut Pins) -> Option<Mapping> {
        let id = self.ranges.segment_at(addr).filter(|&id| self.record_of(id).is_at_rest())?;
        let Segment { mapping, zero_from, .. } = self.ranges.segments[id];
        let start = addr.min(mapping.addresses().end - 1);
        let run = (start, (addr + len_bytes).max(start + 1));
        (!self.record_of(id).location.is_absent() && addr + len_bytes <= zero_from).then(|| {
            *self.ranges.pins.entry(run).or_default() += 1;
            pins.runs.push(run);
            mapping
        })
    }
}

impl Heap {
    /// Pins the allocation of each range in turn, and passes it to `pinned`. It stops at a bad range,
    /// and leaves the earlier ones pinned.
    #[inline]
    pub fn pin_each(
        &self,
        ranges: impl Iterator<Item = (VAddr, u64)>,
        pins: &mut Pins,
        mut pinned: impl FnMut(VAddr, &Mapping),
    ) -> Result<()> {
        let mut state = self.lock();
        for (addr, len_bytes) in ranges {
            let mapping = match self.table.lookup(addr.get()) {
                Some(it) if it.covers(addr.get(), len_bytes) && it.origin.cache() == 0 => it,
                _ => match self.find_covering(&mut state, addr, len_bytes) {
                    Ok(mapping) => mapping,
                    Err(finding) => return Err(self.explain(state, addr, len_bytes, finding, None)),
                },
            };
            let mapping = match mapping.buffer {
                BufferId::RESERVED => match state.pin_segment(addr.get(), len_bytes, pins) {
                    Some(segment) => segment,
                    // The range was reserved after the call began, or the call would have given it storage.
                    None => {
                        return Err(self.explain(
                            state,
                            addr,
                            len_bytes,
                            Finding::Unallocated,
                            None,
                        ));
                    }
                },
                _ => mapping,
            };
            let record = &mut state.records[mapping.record];
            record.pins += 1;
            state.pinned_bytes += if record.pins == 1 { record.live_bytes() } else { 0 };
            pins.records.push(mapping.record);
            pinned(addr, &mapping);
        }
        Ok(())
    }

    pub fn unpin_each(&self, pins: &Pins) {
        self.lock().unpin(pins);
    }

    /// Takes over `pins` on an allocation whose pointer a kernel has stored, and keeps them until it is freed.
    pub fn anchor(&self, allocation: &Mapping, pins: &mut Pins) {
        let mut state = self.lock();
        if self.table.get(allocation.base, allocation.record).is_some() {
            state.anchors.entry(allocation.base).or_default().push(std::mem::take(pins));
        }
    }

    /// Whether an ordinary allocation is pinned. A range never is, but only its segments.
    pub fn is_pinned(&self, allocation: &Mapping) -> bool {
        let state = self.lock();
        self.table
            .get(allocation.base, allocation.record)
            .is_some_and(|it| state.records[it.record].pins > 0)
    }

    /// Whether some addresses of an allocation stay in place until it is freed.
    pub fn is_anchored(&self, allocation: &Mapping, addresses: &Range<u64>) -> bool {
        let covers = |pins: &Pins| {
            pins.runs.iter().all(|&(start, end)| start <= addresses.start && addresses.end <= end)
        };
        self.lock().anchors.get(&allocation.base).is_some_and(|all| all.iter().any(covers))
    }
}

impl State {
    #[cold]
    pub(super) fn drop_anchors(&mut self, base: u64) {
        self.anchors.remove(&base).iter().flatten().for_each(|pins| self.unpin(pins));
    }

    fn unpin(&mut self, pins: &Pins) {
        for &run in &pins.runs {
            if let Entry::Occupied(count) =
                self.ranges.pins.entry(run).and_modify(|count| *count -= 1)
                && *count.get() == 0
            {
                count.remove();
            }
        }
        for &record in &pins.records {
            let pinned = &mut self.records[record];
            pinned.pins -= 1;
            if pinned.pins == 0 {
                self.pinned_bytes -= pinned.live_bytes();
                self.remove_if_unused(record);
            }
        }
    }
}
