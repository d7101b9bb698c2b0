//! Checks in debug builds that the pool, the table and the records agree.

use super::host_bytes::Medium;
use super::state::Heap;
use crate::space::BufferId;

impl Heap {
    pub fn check_invariants(&self) {
        if !cfg!(debug_assertions) {
            return;
        }
        let state = self.lock_settled();
        state.pool.check_invariants();
        let (mut live_bytes, mut host_bytes, mut absent_bytes) = (0, 0, 0);
        let (mut spilled_records, mut folder_bytes, mut mapped_bytes) = (0, 0, 0);
        state.for_each_mapping(&self.table, |mapping, record| {
            assert!(record.is_live(), "a freed allocation still decodes");
            live_bytes += mapping.len_bytes;
            host_bytes += state.needed_host_bytes(mapping.record);
            assert_eq!(
                record.location.has_copy(),
                state.residency.copies.contains_key(&mapping.record)
            );
            let Some(chunk) = record.location.chunk() else {
                absent_bytes += mapping.len_bytes;
                spilled_records += 1;
                match state.medium_of(mapping.record) {
                    Some(Medium::Folder) => folder_bytes += mapping.len_bytes,
                    Some(Medium::MappedFile) => mapped_bytes += mapping.len_bytes,
                    _ => {}
                }
                return assert!(
                    mapping.buffer == BufferId::SPILLED,
                    "a spilled allocation has a place"
                );
            };
            let (block, start) = state.pool.locate(chunk);
            assert!(block == mapping.buffer && start <= mapping.offset, "a place is stale");
            assert!(mapping.offset + mapping.len_bytes <= state.pool.bytes_of(chunk).end);
        });
        let ranges = state.ranges.all.values();
        live_bytes += ranges.map(|it| state.records[it.mapping.record].len_bytes).sum::<u64>();
        assert_eq!(live_bytes, state.live_bytes + state.adopted_bytes);
        assert_eq!(host_bytes, state.residency.needed_host_bytes);
        assert_eq!(spilled_records, state.residency.spilled_records);
        assert_eq!(absent_bytes, state.residency.absent_bytes);
        assert_eq!(folder_bytes, state.residency.folder_bytes);
        assert_eq!(mapped_bytes, state.residency.mapped_bytes);
    }
}
