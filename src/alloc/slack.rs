//! Takes back *slack*, which is the space after a growing segment's bytes in its chunk.

use std::ops::Range;

use crate::heap::State;
use crate::pool::ChunkId;

impl State {
    /// The chunk of each growing segment that is at rest, with its slack as bytes of the block.
    fn slack(&self) -> impl Iterator<Item = (ChunkId, Range<u64>)> {
        let limits = &self.pool.limits;
        self.ranges.growing.iter().filter_map(|&id| {
            let (mapping, record) = (&self.ranges.segments[id].mapping, self.record_of(id));
            let chunk = record.location().chunk()?;
            let used = mapping.offset + mapping.len_bytes + limits.guard_bytes;
            let slack = used.next_multiple_of(limits.alignment)..self.pool.bytes_of(chunk).end;
            record.is_at_rest().then_some((chunk, slack))
        })
    }

    /// Takes a chunk from the far end of the largest slack, so that its segment can go on growing.
    pub fn take_slack(&mut self, padded_bytes: u64) -> Option<ChunkId> {
        let (chunk, slack) =
            self.slack().max_by_key(|(_, slack)| slack.end.saturating_sub(slack.start))?;
        let len_bytes = padded_bytes.max(1).next_multiple_of(self.pool.limits.alignment);
        self.pool.split(chunk, slack.end.checked_sub(len_bytes).filter(|&at| at >= slack.start)?)
    }

    /// Frees all slack. Returns whether there was any.
    pub fn release_slack(&mut self) -> bool {
        let mut was_any = false;
        for (chunk, slack) in Vec::from_iter(self.slack()) {
            if let Some(rest) = self.pool.split(chunk, slack.start) {
                self.pool.release(rest);
                was_any = true;
            }
        }
        was_any
    }
}
