//! Secures the room of a write that takes several commands, and reaches spilled bytes without bringing them back.

use std::ops::Range;

use crate::alloc::Pager;
use crate::error::Result;
use crate::headroom::check_room;
use crate::heap::len_of;
use crate::kernel::Access;
use crate::paging::{HostAccess, Mover};
use crate::pool::Arena;
use crate::schedule::Session;
use crate::space::Mapping;

/// About what the library's tables take for a segment.
const TABLE_BYTES_PER_SEGMENT: usize = 512;

impl Pager {
    /// Makes sure that writing some `runs` of a range, which are in order, does not run out of memory halfway. A write that
    /// `is_divided` takes several commands. After a failure the range has no more storage than before.
    pub fn secure(
        &self,
        range: &Mapping,
        runs: &[Range<u64>],
        arena: Arena,
        is_divided: bool,
    ) -> Result<()> {
        let (heap, limits) = (&self.heap, self.heap.limits());
        let gaps = Vec::from_iter(runs.iter().flat_map(|run| heap.gaps(range, run)));
        let new_bytes: u64 = gaps.iter().map(len_of).sum();
        if new_bytes == 0 {
            return Ok(());
        }
        if !self.can_move() {
            return self.commit_pages(range, runs);
        }
        let extent = runs[0].start..runs[runs.len() - 1].end;
        self.check_room(new_bytes, || {
            format!("{}, need {new_bytes} bytes of storage", heap.describe(range, &extent))
        })?;
        let segments = usize::try_from(new_bytes / limits.segment_bytes()).unwrap_or(usize::MAX);
        check_room(segments.saturating_add(gaps.len()).saturating_mul(TABLE_BYTES_PER_SEGMENT))?;
        // Storage that is committed by its own command can extend a segment, and does not take the host's memory yet.
        let can_wait = if !limits.spills {
            !is_divided
        } else if is_divided {
            let counts = heap.counts();
            counts.live_bytes + new_bytes <= counts.host_budget_bytes
        } else {
            new_bytes <= heap.host_room()
        };
        if can_wait {
            return Ok(());
        }
        self.commit_all(range, runs, arena).inspect_err(|_| self.release_unwritten(runs))
    }

    /// Gives storage to all of `runs`. Where memory is spilled, the last bytes get it on the host, as far as that has room.
    fn commit_all(&self, range: &Mapping, runs: &[Range<u64>], arena: Arena) -> Result<()> {
        if self.heap.limits().spills {
            // Blank storage that an earlier failure has left may have no room on the host.
            self.release_unwritten(runs);
            self.with_mover(|mover| mover.commit_on_host(range, self.new_segments(range, runs)))?;
        }
        for addresses in self.new_segments(range, runs) {
            self.commit_segment(range, &addresses, arena)?;
            self.heap.mark_written(&addresses);
        }
        Ok(())
    }

    /// The segments that the gaps in `runs` are to get.
    fn new_segments(&self, range: &Mapping, runs: &[Range<u64>]) -> Vec<Range<u64>> {
        let mut segments = Vec::new();
        for run in runs {
            let mut start = run.start;
            for piece in self.heap.pieces(range, run, true) {
                segments.extend(piece.is_gap.then_some(start..start + piece.len_bytes));
                start += piece.len_bytes;
            }
        }
        segments
    }

    /// Reads or writes bytes of an allocation that are not on the device, and starts a session before any other call can use
    /// them. `None` if they are on the device, or in several places.
    pub fn access_on_host(
        &self,
        allocation: &Mapping,
        addr: u64,
        mut access: HostAccess<'_>,
    ) -> Result<Option<Session<'_>>> {
        let (is_done, session) =
            self.with_mover(|mover| mover.access_on_host(allocation, addr, &mut access))?;
        Ok(is_done.then_some(session))
    }
}

impl Mover<'_> {
    /// Makes as much of the last `segments` as the host's budget has room for.
    fn commit_on_host(&mut self, range: &Mapping, segments: Vec<Range<u64>>) -> Result<()> {
        for Range { start, end } in segments.into_iter().rev() {
            let len_bytes = self.heap.host_room().min(end - start);
            if len_bytes == 0 {
                break;
            }
            self.heap.commit_on_host(range, &(end - len_bytes..end))?;
        }
        self.make_host_room(&[], 0)
    }

    fn access_on_host(
        &mut self,
        allocation: &Mapping,
        addr: u64,
        access: &mut HostAccess<'_>,
    ) -> Result<bool> {
        let (heap, run) = (self.heap, addr..addr + access.len_bytes());
        if heap.gaps(allocation, &run).first() == Some(&run) {
            match access {
                HostAccess::Read(bytes) => {
                    bytes.fill(0);
                    return Ok(true);
                }
                HostAccess::Write(_) if self.has_host_room(len_of(&run)) => {
                    heap.commit_on_host(allocation, &run)?
                }
                HostAccess::Write(_) => return Ok(false),
            }
        }
        let held = self.between_calls(|heap| heap.hold_absent(heap.storage_with(&run)?));
        let Some(mut held) = held else { return Ok(false) };
        if !held.is_written && access.access() == Access::Write {
            if !self.has_host_room(held.mapping.len_bytes) {
                return Ok(false);
            }
            heap.add_copy(&mut held)?;
        }
        // A mover may start again after it has waited, so the bytes change only after that.
        self.make_host_room(&[], 0)?;
        heap.access_copy(&held, addr, access);
        Ok(true)
    }

    fn has_host_room(&self, len_bytes: u64) -> bool {
        self.heap.limits().spills && len_bytes <= self.heap.host_room()
    }
}
