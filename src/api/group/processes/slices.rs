//! Cuts a collective into slices that fit a slot. The cuts depend only on the call and on the members, so all processes make the same.
//!
//! A slice has a *piece* for each process, which that process combines or supplies. The pieces lie side by side in a slot.

use std::ops::Range;

use crate::api::group::call::{Call, Pattern, share};
use crate::api::staging::SLOT_BYTES;

/// The ranks of each process's members.
pub(super) struct Roster(Vec<Range<usize>>);

impl Roster {
    pub fn new(counts: impl Iterator<Item = usize>) -> Self {
        let ranks = |next: &mut usize, count| Some(std::mem::replace(next, *next + count)..*next);
        Self(counts.scan(0, ranks).collect())
    }

    pub fn members(&self) -> usize {
        self.0.last().map_or(0, |last| last.end)
    }

    pub fn processes(&self) -> usize {
        self.0.len()
    }

    pub fn ranks_of(&self, process: usize) -> Range<usize> {
        self.0[process].clone()
    }

    pub fn process_of(&self, rank: usize) -> usize {
        self.0.partition_point(|ranks| ranks.end <= rank)
    }

    /// A bound on the pieces that a process combines.
    pub fn most_piece_bytes(&self, process: usize) -> u64 {
        let own = self.0[process].len() as u64;
        let even = SLOT_BYTES / self.processes() as u64;
        let rounding = size_of::<u64>() as u64 * (own + 2);
        even.max(SLOT_BYTES * own / self.members() as u64) + rounding
    }
}

/// Bytes of a buffer, and where they lie in a slot.
#[derive(Clone)]
pub(super) struct Run {
    pub bytes: Range<u64>,
    pub slot_offset: u64,
}

impl Run {
    pub fn len_bytes(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    pub fn in_slot(&self) -> Range<usize> {
        self.slot_offset as usize..(self.slot_offset + self.len_bytes()) as usize
    }
}

/// The bytes of the buffer in each process's piece.
#[derive(Clone, Default)]
pub(super) struct Slice(pub Vec<Range<u64>>);

impl Slice {
    /// The slice's bytes that lie in any of `wanted`, in as few runs as possible.
    pub fn runs(&self, wanted: &[Range<u64>]) -> Vec<Run> {
        let (mut runs, mut offset) = (Vec::<Run>::new(), 0);
        for piece in &self.0 {
            let both = wanted.iter().map(|it| it.start.max(piece.start)..it.end.min(piece.end));
            for bytes in both.filter(|bytes| !bytes.is_empty()) {
                match runs.last_mut() {
                    Some(last) if last.bytes.end == bytes.start => last.bytes.end = bytes.end,
                    _ => runs.push(Run { slot_offset: offset + bytes.start - piece.start, bytes }),
                }
            }
            offset += piece.end - piece.start;
        }
        runs
    }

    /// Divides `values`, each of which stands for `unit_bytes` of the buffer, into the pieces.
    pub fn pieces_in<'a, T>(&self, mut values: &'a mut [T], unit_bytes: usize) -> Vec<&'a mut [T]> {
        let mut take = |piece: &Range<u64>| {
            let len = (piece.end - piece.start) as usize / unit_bytes;
            values.split_off_mut(..len).expect("a slice fits its slot")
        };
        self.0.iter().map(&mut take).collect()
    }

    pub fn len_bytes(&self) -> usize {
        self.0.iter().map(|piece| (piece.end - piece.start) as usize).sum()
    }
}

/// A checked call.
pub(super) struct Slices<'a> {
    call: &'a Call,
    roster: &'a Roster,
    /// Cuts fall between elements only if those are combined, since others may be larger than a slot.
    unit_bytes: u64,
    /// At least one, since even an empty call must be agreed on.
    pub count: usize,
}

impl<'a> Slices<'a> {
    pub fn new(call: &'a Call, roster: &'a Roster) -> Self {
        let unit_bytes = if call.combiner.is_some() { call.element_bytes } else { 1 };
        // Each piece of a share may be rounded up by a unit.
        let rounding = if call.goes_by_shares() { roster.processes() as u64 - 1 } else { 0 };
        let count = (call.len_bytes() / unit_bytes).div_ceil(SLOT_BYTES / unit_bytes - rounding);
        Self { call, roster, unit_bytes, count: count.max(1) as usize }
    }

    /// Where shares matter, a slice takes a part of each, so that all links are busy at once.
    pub fn get(&self, index: usize) -> Slice {
        let processes = self.roster.processes();
        let piece = |process: usize| {
            if self.call.goes_by_shares() {
                self.part(&self.share_of(self.roster.ranks_of(process)), index, self.count)
            } else {
                self.part(&self.part(&self.all(), index, self.count), process, processes)
            }
        };
        Slice((0..processes).map(piece).collect())
    }

    /// The bytes that a member supplies.
    pub fn input_of(&self, rank: usize) -> Range<u64> {
        match self.call.pattern {
            Pattern::AllGather => self.share_of(rank..rank + 1),
            Pattern::Broadcast { root } if root != rank => 0..0,
            _ => self.all(),
        }
    }

    /// The bytes that a member gets, in order. None of the ranges is empty.
    pub fn outputs_of(&self, rank: usize) -> Vec<Range<u64>> {
        let (input, all) = (self.input_of(rank), self.all());
        let outputs = match self.call.pattern {
            Pattern::AllReduce(_) => [all, 0..0],
            Pattern::ReduceScatter(_) => [self.share_of(rank..rank + 1), 0..0],
            Pattern::AllGather | Pattern::Broadcast { .. } => [0..input.start, input.end..all.end],
        };
        outputs.into_iter().filter(|bytes| !bytes.is_empty()).collect()
    }

    fn all(&self) -> Range<u64> {
        0..self.call.len_bytes()
    }

    fn share_of(&self, ranks: Range<usize>) -> Range<u64> {
        let start = |rank| share(rank, self.roster.members(), self.call.len).start as u64;
        start(ranks.start) * self.call.element_bytes..start(ranks.end) * self.call.element_bytes
    }

    fn part(&self, whole: &Range<u64>, index: usize, count: usize) -> Range<u64> {
        let units = u128::from((whole.end - whole.start) / self.unit_bytes);
        let start = |index: usize| (units * index as u128 / count as u128) as u64 * self.unit_bytes;
        whole.start + start(index)..whole.start + start(index + 1)
    }
}
