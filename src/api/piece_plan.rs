//! Divides the work-groups of a launch that is too large into pieces that fit. Nothing here queues anything.

use std::collections::BTreeSet;
use std::ops::Range;

use rangemap::RangeSet;
use vaddr_clc::Obstacle;

use super::operand::Operand;
use super::room::Room;
use crate::heap::len_of;
use crate::kernel::Items;
use crate::ranges::Seams;

/// Each piece costs a launch and its analysis.
const MOST_PIECES: usize = 1 << 16;

/// With more segments than this, merging them once costs less than a piece for each in every launch.
const MOST_SEAMS: usize = 4096;

pub(super) struct Piece {
    pub items: Items,
    pub operands: Vec<Operand>,
    /// The addresses that must be on the device for it.
    pub windows: Vec<Range<u64>>,
}

impl Piece {
    fn total_bytes(&self) -> u64 {
        joined(&self.windows).sum()
    }
}

/// The sizes of windows, of which those that overlap count as one.
pub(super) fn joined(windows: &[Range<u64>]) -> impl Iterator<Item = u64> {
    // Doubled, so that windows which only touch stay apart.
    let spread = windows
        .iter()
        .filter(|it| !it.is_empty())
        .map(|it| 2 * u128::from(it.start)..2 * u128::from(it.end) - 1);
    RangeSet::from_iter(spread).into_iter().map(|it| (it.end - it.start).div_ceil(2) as u64)
}

/// Divides `whole` where the segments of its operands end, if its windows advance evenly with its outermost dimension. Other
/// cuts would make the pieces and the program's other calls merge the same bytes from each other in every round. Each piece
/// comes with whether another call needs it whole.
fn along_seams(
    whole: Piece,
    group: [u64; 3],
    seams_in: impl Fn(&Range<u64>) -> Seams,
    measure: &impl Fn(Items) -> Piece,
) -> Vec<(Piece, bool)> {
    let groups_in = |dimension: usize| len_of(&whole.items[dimension]).div_ceil(group[dimension]);
    let dimension = (0..3).rfind(|&it| groups_in(it) > 1).unwrap_or(0);
    let (groups, mut cuts, mut spanned) = (groups_in(dimension), BTreeSet::new(), RangeSet::new());
    for window in whole.windows.iter().filter(|it| !it.is_empty()) {
        let (Seams { ends, whole }, group_bytes) =
            (seams_in(window), len_of(window).div_ceil(groups));
        let offsets = ends.iter().map(|end| end - window.start);
        cuts.extend(offsets.filter(|it| it.is_multiple_of(group_bytes)).map(|it| it / group_bytes));
        for run in whole {
            let inside = (run.start - window.start) / group_bytes + 1
                ..(run.end - window.start).div_ceil(group_bytes);
            spanned.extend((!inside.is_empty()).then_some(inside));
        }
    }
    cuts.retain(|cut| (1..groups).contains(cut) && !spanned.contains(cut));
    if cuts.is_empty() || cuts.len() > MOST_SEAMS {
        return vec![(whole, false)];
    }
    let (starts, ends) =
        ([0].into_iter().chain(cuts.iter().copied()), cuts.iter().copied().chain([groups]));
    let pieces = Vec::from_iter(starts.zip(ends).map(|(start, end)| {
        let mut items = whole.items.clone();
        items[dimension] =
            start * group[dimension]..items[dimension].end.min(end * group[dimension]);
        (measure(items), spanned.gaps(&(start + 1..end)).next().is_none())
    }));
    if is_worthwhile(&whole, pieces.iter().map(|(piece, _)| piece)) {
        pieces
    } else {
        vec![(whole, false)]
    }
}

/// Pieces whose windows overlap move the same bytes again and again.
fn is_worthwhile<'a>(whole: &Piece, pieces: impl IntoIterator<Item = &'a Piece>) -> bool {
    sum_of(pieces) <= u128::from(whole.total_bytes()) * 5 / 4
}

fn sum_of<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> u128 {
    pieces.into_iter().map(|piece| u128::from(piece.total_bytes())).sum()
}

/// Divides `whole` until each piece fits, and further while that makes much more room. `group` has the items that stay
/// together in each dimension, and `measure` finds a piece's windows.
pub(super) fn plan(
    whole: Piece,
    (group, room): ([u64; 3], &Room),
    seams_in: impl Fn(&Range<u64>) -> Seams,
    measure: impl Fn(Items) -> Piece,
) -> Result<Vec<Piece>, Obstacle> {
    let is_small = |piece: &Piece| piece.total_bytes() <= room.part_bytes;
    let mut left = if is_small(&whole) {
        vec![(whole, true)]
    } else {
        along_seams(whole, group, seams_in, &measure)
    };
    let mut pieces = Vec::new();
    left.reverse();
    while let Some((piece, is_needed_whole)) = left.pop() {
        let (total_bytes, fits) = (piece.total_bytes(), room.holds(joined(&piece.windows)));
        if fits && (is_needed_whole || is_small(&piece)) {
            pieces.push(piece);
            continue;
        }
        let halves = |dimension: usize| {
            let Range { start, end } = piece.items[dimension];
            // Powers of two keep the windows of different launches from crossing each other's ends.
            let first_groups =
                len_of(&(start..end)).div_ceil(group[dimension]).next_power_of_two() / 2;
            let middle = start + first_groups * group[dimension];
            (first_groups > 0).then(|| {
                [middle..end, start..middle].map(|half| {
                    let mut items = piece.items.clone();
                    items[dimension] = half;
                    measure(items)
                })
            })
        };
        match (0..3).rev().filter_map(halves).min_by_key(|halves| sum_of(halves)) {
            Some(halves) if !fits || is_worthwhile(&piece, &halves) => {
                left.extend(halves.map(|it| (it, false)))
            }
            _ if fits => pieces.push(piece),
            _ => return Err(format!("a single work-group needs {total_bytes} bytes")),
        }
        if pieces.len() > MOST_PIECES {
            return Err(format!("it would take more than {MOST_PIECES} pieces"));
        }
    }
    Ok(pieces)
}
