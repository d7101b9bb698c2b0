//! Looks over the blocks: for what is cheapest to move, and for reports.

use std::ops::Range;

use super::{Heap, HeapState, Space};
use crate::space::{BufferId, Mapping};
use crate::sync::Arc;

/// A part of a block that can be emptied.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Region {
    pub block: BufferId,
    pub bytes: Range<u64>,
    /// What would have to move.
    pub used_bytes: u64,
}

impl Region {
    pub fn free_bytes(&self) -> u64 {
        self.bytes.end - self.bytes.start - self.used_bytes
    }
}

/// A live allocation.
pub(crate) struct Tenant {
    pub mapping: Mapping,
    pub label: Option<Arc<str>>,
    pub is_pinned: bool,
    pub is_adopted: bool,
}

impl Heap {
    /// The whole block, unless some of it must stay.
    pub fn whole_block(&self, block: BufferId) -> Option<Region> {
        let (state, mut region) = (self.lock(), Region { block, bytes: 0..0, used_bytes: 0 });
        for piece in state.pool.pieces(block) {
            region.bytes.end += piece.len_bytes;
            if piece.tenant.is_some() {
                state.movable(&self.table, &piece)?;
                region.used_bytes += piece.len_bytes;
            }
        }
        (region.used_bytes > 0).then_some(region)
    }

    pub fn whole_blocks(&self) -> Vec<Region> {
        let blocks: Vec<BufferId> = self.lock().pool.blocks().map(|(block, _)| block).collect();
        blocks.into_iter().filter_map(|block| self.whole_block(block)).collect()
    }

    /// The run of pieces with `room_bytes` free in all that has the least in use between them.
    pub fn cheapest_window(&self, room_bytes: u64) -> Option<Region> {
        let (state, mut cheapest) = (self.lock(), None::<Region>);
        for (block, _) in state.pool.blocks().filter(|&(_, len_bytes)| len_bytes > room_bytes) {
            let pieces: Vec<_> = state.pool.pieces(block).collect();
            let (mut first, mut free_bytes) = (0, 0);
            for (last, piece) in pieces.iter().enumerate() {
                if piece.tenant.is_none() {
                    free_bytes += piece.len_bytes;
                } else if state.movable(&self.table, piece).is_none() {
                    (first, free_bytes) = (last + 1, 0);
                }
                while free_bytes >= room_bytes.max(1) {
                    let bytes = pieces[first].offset..piece.offset + piece.len_bytes;
                    let used_bytes = bytes.end - bytes.start - free_bytes;
                    if cheapest.as_ref().is_none_or(|best| used_bytes < best.used_bytes) {
                        cheapest = Some(Region { block, bytes, used_bytes });
                    }
                    free_bytes -= pieces[first].tenant.map_or(pieces[first].len_bytes, |_| 0);
                    first += 1;
                }
            }
        }
        cheapest
    }

    /// Whether something in `block` fits a gap of another block.
    pub fn could_drain(&self, block: BufferId) -> bool {
        let state = self.lock();
        let smallest = state
            .pool
            .pieces(block)
            .filter_map(|piece| piece.tenant.map(|_| piece.len_bytes))
            .min();
        smallest.is_some_and(|len_bytes| state.pool.has_gap(len_bytes))
    }

    pub fn for_each_tenant(&self, state: &HeapState, mut visit: impl FnMut(Tenant)) {
        let each = |mapping: Mapping| {
            let record = &state.records[mapping.record as usize];
            let label = record.labelled.then(|| state.labels.of_live(mapping.record)).flatten();
            visit(Tenant {
                mapping,
                label,
                is_pinned: record.pins > 0,
                is_adopted: record.adopted,
            });
        };
        match &state.space {
            Space::Pseudo(_) => {
                self.table.live_bases().filter_map(|base| self.table.lookup(base)).for_each(each)
            }
            Space::Real(space) => space.mappings().for_each(each),
        }
    }

    /// Whether guard bytes lie around the allocation.
    pub fn is_guarded(&self, base: u64) -> bool {
        let found = self.with_mapping(crate::VAddr::new(base), 0, |state, mapping| {
            Ok(!state.records[mapping.record as usize].adopted)
        });
        found.unwrap_or(false)
    }
}
