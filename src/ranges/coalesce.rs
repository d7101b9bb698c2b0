//! Joins runs of tiny segments, which would otherwise cost every long transfer a command each.

use std::ops::Range;

use super::windows::Window;
use crate::heap::{State, len_of};
use crate::paging::Pager;
use crate::pool::SMALL_BYTES;
use crate::space::Mapping;

/// Fewer neighbours cost less as they are than a merge's wait does.
const LEAST_SEGMENTS: usize = 16;

/// Joins the tiny segments in some `addresses` of a range, as far as that can be done at once.
pub(crate) fn coalesce(pager: &Pager, range: &Mapping, addresses: &Range<u64>) {
    let runs = pager.heap.lock().crowded_runs(range, addresses);
    if runs.is_empty() {
        return;
    }
    pager.try_moves(|mover| {
        runs.iter().try_for_each(|run| {
            let window = Window::new(0, *range, run.start, Some(len_of(run)));
            mover.merge_all(&mut [Window { is_part: true, ..window }])
        })
    });
}

impl State {
    /// Runs of many small segments with no gaps. Each fits a block, and the budget has room to copy it.
    fn crowded_runs(&self, range: &Mapping, addresses: &Range<u64>) -> Vec<Range<u64>> {
        let limits = &self.pool.limits;
        let most_bytes =
            limits.usual_block_bytes().min(limits.largest_bytes() / 2).min(self.room_bytes() / 2);
        let segments =
            self.ranges.get(range).into_iter().flat_map(|it| it.segments.overlapping(addresses));
        // A segment that was cut off is meant to be spilled by itself.
        let small = segments.filter(|&(run, &id)| {
            let record = self.record_of(id);
            len_of(run) <= SMALL_BYTES / 4
                && !self.ranges.segments[id].is_cut
                && !record.is_fixed()
                && !record.location().is_spilled()
        });
        let (mut runs, mut run, mut count) = (Vec::new(), 0..0, 0);
        for (next, _) in small {
            if next.start != run.end || next.end - run.start > most_bytes {
                runs.extend((count >= LEAST_SEGMENTS).then_some(run));
                (run, count) = (next.start..next.start, 0);
            }
            (run.end, count) = (next.end, count + 1);
        }
        runs.extend((count >= LEAST_SEGMENTS).then_some(run));
        runs
    }
}
