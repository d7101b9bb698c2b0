//! A space of real pointers: the driver chose the addresses, and this only looks them up.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;

use super::mapping::{BufferId, Finding, Mapping, RecordId};
use crate::error::Result;
use crate::headroom::Headroom;

#[derive(Default)]
pub(crate) struct RealSpace {
    /// Changes only when a buffer comes or goes, which keeps it off the path of `insert`.
    ranges: RangeMap<u64, BufferId>,
    buffers: Vec<BufferIndex>,
    generation: u32,
}

#[derive(Default)]
struct BufferIndex {
    start: u64,
    /// Whether its range is in `ranges`.
    listed: bool,
    /// Length, record and generation by offset.
    allocations: BTreeMap<u64, (u64, RecordId, u32)>,
}

impl RealSpace {
    pub fn reserve_buffer(&mut self, headroom: &Headroom, buffer: BufferId) -> Result<()> {
        headroom.reserve_index(&mut self.buffers, buffer.0 as usize)
    }

    /// `len_bytes` takes in the gap after a created buffer, which the backend keeps clear of others.
    pub fn add_buffer(&mut self, buffer: BufferId, start: u64, len_bytes: u64) {
        self.ranges.insert(start..start + len_bytes, buffer);
        let index = buffer.0 as usize;
        if self.buffers.len() <= index {
            self.buffers.resize_with(index + 1, BufferIndex::default);
        }
        (self.buffers[index].start, self.buffers[index].listed) = (start, true);
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.ranges.overlaps(range)
    }

    /// Does nothing the second time.
    pub fn remove_buffer(&mut self, buffer: BufferId) {
        if !std::mem::take(&mut self.buffers[buffer.0 as usize].listed) {
            return;
        }
        let start = self.start_of(buffer);
        let (range, _) = self.ranges.get_key_value(&start).expect("the buffer was added");
        self.ranges.remove(range.clone());
    }

    #[inline]
    pub fn start_of(&self, buffer: BufferId) -> u64 {
        self.buffers[buffer.0 as usize].start
    }

    /// Returns the base address.
    pub fn insert(&mut self, mapping: Mapping) -> u64 {
        let index = &mut self.buffers[mapping.buffer.0 as usize];
        self.generation = self.generation.wrapping_add(1);
        index
            .allocations
            .insert(mapping.offset, (mapping.len_bytes, mapping.record, self.generation));
        index.start + mapping.offset
    }

    pub fn remove(&mut self, buffer: BufferId, base: u64) {
        let index = &mut self.buffers[buffer.0 as usize];
        index.allocations.remove(&(base - index.start));
    }

    pub fn mappings(&self) -> impl Iterator<Item = Mapping> {
        self.buffers.iter().zip((0..).map(BufferId)).flat_map(|(index, buffer)| {
            index.allocations.iter().map(move |(&offset, &(len_bytes, record, generation))| {
                Mapping {
                    base: index.start + offset,
                    len_bytes,
                    buffer,
                    offset,
                    record,
                    generation,
                }
            })
        })
    }

    /// `gap_bytes` is how far past its end an address surely belongs to no other allocation.
    pub fn find(&self, addr: u64, gap_bytes: u64) -> Finding {
        let inside = self.ranges.get(&addr);
        // Adopted memory has no gap, so its end address lies just outside its range.
        let Some(&buffer) = inside.or_else(|| self.ranges.get(&addr.wrapping_sub(1))) else {
            return Finding::Outside;
        };
        let index = &self.buffers[buffer.0 as usize];
        match index.allocations.range(..=addr - index.start).next_back() {
            Some((&offset, &(len_bytes, record, generation)))
                if addr - index.start - offset < len_bytes + gap_bytes =>
            {
                let base = index.start + offset;
                Finding::Near(Mapping { base, len_bytes, buffer, offset, record, generation })
            }
            _ if inside.is_none() => Finding::Outside,
            _ => Finding::Freed(None),
        }
    }
}
