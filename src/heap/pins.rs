//! A pinned allocation does not move, and its storage is not reused even if it is freed.

use super::state::Heap;
use crate::addr::VAddr;
use crate::error::Result;
use crate::space::{Mapping, RecordId};

impl Heap {
    /// Pins the allocation of each range in turn, and passes it to `pinned`. It stops at a bad range,
    /// and leaves the earlier ones pinned.
    #[inline]
    pub fn pin_each(
        &self,
        ranges: impl Iterator<Item = (VAddr, u64)>,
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
            let record = &mut state.records[mapping.record];
            record.pins += 1;
            state.pinned_bytes += if record.pins == 1 { record.counted_bytes() } else { 0 };
            pinned(addr, &mapping);
        }
        Ok(())
    }

    pub fn unpin_each(&self, records: &[RecordId]) {
        let mut state = self.lock();
        for &record in records {
            let pinned = &mut state.records[record];
            pinned.pins -= 1;
            if pinned.pins == 0 {
                state.pinned_bytes -= pinned.counted_bytes();
                state.remove_if_unused(record);
            }
        }
    }
}
