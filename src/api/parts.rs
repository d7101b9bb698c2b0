//! Runs the calls that take several commands: those on reserved ranges, and those that go row by row.
//!
//! Such a call first secures the storage of its whole destination, so a shortage refuses it before anything has changed.
//! If a later part fails all the same, the call *breaks off*: the bytes that it had yet to write count as the output of
//! failed work, and no others do.

use std::cell::Cell;
use std::ops::Range;

use super::stream::Stream;
use super::submit::Submission;
use crate::addr::VAddr;
use crate::alloc::arena_of;
use crate::backend::Rows;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Access;
use crate::ranges::{
    Piece, coalesce, is_settled_piece, pieces_of, range_at, release_unwritten, secure_storage,
};
use crate::schedule::{Rest, Verdict, run_in_turn};

/// The bytes that one command of a call moves.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// The distances from the start of the call's destination, and of its source.
    pub dst: u64,
    pub src: u64,
    pub len_bytes: u64,
    /// Whether the part's source has no storage, and so is zero.
    pub is_zero: bool,
}

impl Part {
    /// The part that covers `bytes` of a call with one row.
    pub fn of(bytes: Range<u64>) -> Self {
        let Range { start, end } = bytes;
        Self { dst: start, src: start, len_bytes: end - start, is_zero: false }
    }
}

/// A checked destination or source on a device. `None` stands for host memory, or for a pattern.
pub(super) type Side<'a> = Option<(&'a Stream, VAddr)>;

/// Divides each row wherever the storage of either side changes.
pub(super) fn parts_of<'a>(
    dst: Side<'a>,
    src: Side<'a>,
    rows: Rows,
) -> impl DoubleEndedIterator<Item = Part> + 'a {
    (0..rows.height).flat_map(move |row| {
        let (to, from) = (row * rows.dst_pitch_bytes, row * rows.src_pitch_bytes);
        let pieces = |side: Side<'_>, start: u64, access| match side {
            Some((stream, addr)) => stream.pieces(addr + start, rows.width_bytes, access),
            None => vec![Piece { len_bytes: rows.width_bytes, is_gap: false }],
        };
        let parts = overlay(pieces(dst, to, Access::Write), pieces(src, from, Access::Read));
        parts.into_iter().map(move |part| Part { dst: to + part.dst, src: from + part.src, ..part })
    })
}

/// Divides a row wherever a piece of either side ends.
fn overlay(mut written: Vec<Piece>, mut read: Vec<Piece>) -> Vec<Part> {
    let (mut parts, mut start) = (Vec::new(), 0);
    let (mut next_written, mut next_read) = (0, 0);
    while let (Some(to), Some(from)) = (written.get_mut(next_written), read.get_mut(next_read)) {
        let len_bytes = to.len_bytes.min(from.len_bytes);
        parts.push(Part { is_zero: from.is_gap, ..Part::of(start..start + len_bytes) });
        start += len_bytes;
        to.len_bytes -= len_bytes;
        from.len_bytes -= len_bytes;
        next_written += usize::from(to.len_bytes == 0);
        next_read += usize::from(from.len_bytes == 0);
    }
    parts
}

/// Chooses how the parts of one call run.
pub(super) struct Route {
    can_fall_back: bool,
    has_fallen_back: Cell<bool>,
}

impl Route {
    /// A call between ordinary allocations needs the same room for each part, so its first part decides.
    pub fn new<const N: usize>(sides: [(&Stream, VAddr); N]) -> Self {
        let uses_host = |(stream, _): &(&Stream, VAddr)| {
            let heap = &stream.shared().heap;
            heap.limits().spills || heap.lock().residency.mapped_bytes > 0
        };
        let has_range = sides.iter().any(|(stream, addr)| stream.is_reserved(*addr));
        Self {
            can_fall_back: has_range && sides.iter().any(uses_host),
            has_fallen_back: Cell::new(false),
        }
    }

    /// Runs one part as a command, or else in place; see `in_place.rs`.
    pub fn run(
        &self,
        command: impl FnOnce() -> Result<()>,
        in_place: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if !self.has_fallen_back.get() {
            match command() {
                Err(error) if self.can_fall_back && error.kind() == ErrorKind::OutOfMemory => {
                    self.has_fallen_back.set(true)
                }
                outcome => return outcome,
            }
        }
        in_place()
    }
}

impl Stream {
    /// Whether a call on some bytes must go by parts.
    #[inline]
    pub(super) fn needs_parts(&self, addr: VAddr, len_bytes: u64) -> bool {
        let addresses = addr.get()..addr.get().saturating_add(len_bytes);
        self.is_reserved(addr)
            && !(self.device().check_process().is_ok()
                && is_settled_piece(&self.shared().heap, &addresses))
    }

    #[inline]
    pub(super) fn is_reserved(&self, addr: VAddr) -> bool {
        range_at(&self.shared().heap, addr).is_some()
    }

    /// The pieces in which some checked bytes are read, or are to be written.
    pub(super) fn pieces(&self, addr: VAddr, len_bytes: u64, access: Access) -> Vec<Piece> {
        let heap = &self.shared().heap;
        match range_at(heap, addr) {
            Some(range) => {
                pieces_of(heap, &range, &(addr.get()..addr.get() + len_bytes), access.writes())
            }
            None => vec![Piece { len_bytes, is_gap: false }],
        }
    }

    /// Spares a long transfer a command for each of many tiny segments.
    pub(super) fn coalesce(&self, addr: VAddr, len_bytes: u64) {
        if let Some(range) = range_at(&self.shared().heap, addr) {
            coalesce(&self.shared().pager, &range, &(addr.get()..addr.get() + len_bytes));
        }
    }

    /// Secures the storage of a checked destination, and divides the call.
    pub(super) fn parts_to_write<'a>(
        &'a self,
        dst: VAddr,
        src: Side<'a>,
        rows: Rows,
    ) -> Result<impl DoubleEndedIterator<Item = Part> + 'a> {
        let parts = || parts_of(Some((self, dst)), src, rows);
        let is_divided = parts().nth(1).is_some();
        if is_divided {
            let [dst_bytes, src_bytes] = rows.extents();
            self.coalesce(dst, dst_bytes);
            src.iter().for_each(|&(from, src)| from.coalesce(src, src_bytes));
        }
        self.secure(dst, &rows, is_divided)?;
        Ok(parts())
    }

    /// Makes sure that writing some checked rows does not run out of memory halfway.
    pub(super) fn secure(&self, dst: VAddr, rows: &Rows, is_divided: bool) -> Result<()> {
        let Some(range) = range_at(&self.shared().heap, dst) else { return Ok(()) };
        let starts = (0..rows.height).map(|row| dst.get() + row * rows.dst_pitch_bytes);
        let runs = Vec::from_iter(starts.map(|start| start..start + rows.width_bytes));
        secure_storage(
            &self.shared().pager,
            &range,
            &runs,
            arena_of(self.timeline().id()),
            is_divided,
        )
    }

    /// Runs `write` for the parts of `dst`. If the call breaks off, this returns the submission that stands for the rest.
    pub(super) fn write_parts(
        &self,
        dst: VAddr,
        parts: impl Iterator<Item = Part>,
        write: impl FnMut(&Part) -> Result<()>,
    ) -> Result<Option<Submission<'_>>> {
        let Some(Rest { error, parts, has_begun }) = run_in_turn(parts, write) else {
            return Ok(None);
        };
        let addresses = |part: &Part| dst.get() + part.dst..dst.get() + part.dst + part.len_bytes;
        let rest = Vec::from_iter(parts.iter().map(addresses));
        release_unwritten(&self.shared().pager, &rest);
        if has_begun { self.break_off(&rest, "a write", &error).map(Some) } else { Err(error) }
    }

    /// Makes the `rest` of one allocation count as the output of failed work.
    pub(super) fn break_off(
        &self,
        rest: &[Range<u64>],
        call: &str,
        cause: &Error,
    ) -> Result<Submission<'_>> {
        let mapping = self.shared().heap.decode(VAddr::new(rest[0].start), 0)?;
        let mut submission = self.submit(&[])?;
        submission.fail_over(&mapping, rest, call, cause);
        Ok(submission)
    }

    /// A submission that queues nothing, and counts as reading some `runs` of one allocation. So it fails if they are damaged.
    pub(super) fn read_over(&self, runs: &[Range<u64>]) -> Result<Submission<'_>> {
        let mapping = self.shared().heap.decode(VAddr::new(runs[0].start), 0)?;
        let mut submission = self.submit(&[])?;
        submission.read_over(&mapping, runs)?;
        Ok(submission)
    }

    /// Makes the stream's work so far fail if the verdict says so by the time that it ends, and damage some `runs` of one allocation.
    pub(super) fn await_verdict(&self, runs: &[Range<u64>], verdict: &Verdict) -> Result<()> {
        let decode = |run: &Range<u64>| self.shared().heap.decode(VAddr::new(run.start), 0);
        let allocation = runs.first().map(decode).transpose()?;
        self.submit(&[])?.await_verdict(allocation.as_ref(), runs, verdict)
    }

    /// Fails if some bytes that no command reads are damaged. The check waits only on a device that has had a failure.
    pub(super) fn check_undamaged(&self, addr: VAddr, len_bytes: u64) -> Result<()> {
        if !self.shared().scheduler.may_have_damaged_gaps() {
            return Ok(());
        }
        let addresses = addr.get()..addr.get() + len_bytes;
        self.read_over(std::slice::from_ref(&addresses))?.complete_alone()
    }
}
