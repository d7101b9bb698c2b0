//! Divides the work-groups of a launch that is too large into pieces that fit. Nothing here queues anything.

use std::ops::Range;

use rangemap::RangeSet;
use vaddr_clc::Obstacle;

use super::operand::Operand;
use super::room::Room;
use crate::heap::len_of;
use crate::kernel::Items;

/// Each piece costs a launch and its analysis.
const MOST_PIECES: usize = 1 << 16;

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

/// Halves `whole` until each piece fits, and further while that makes much more room. `group` has the items that stay
/// together in each dimension, and `measure` finds a piece's windows.
pub(super) fn plan(
    whole: Piece,
    group: [u64; 3],
    room: &Room,
    measure: impl Fn(Items) -> Piece,
) -> Result<Vec<Piece>, Obstacle> {
    let (mut pieces, mut left) = (Vec::new(), vec![whole]);
    while let Some(piece) = left.pop() {
        let (total_bytes, fits) = (piece.total_bytes(), room.holds(joined(&piece.windows)));
        if fits && total_bytes <= room.part_bytes {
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
        // The smaller half may be a remainder, so the gain is the loss of overlap and the size of the larger.
        let cost = |halves: &[Piece; 2]| {
            halves.iter().map(|it| u128::from(it.total_bytes())).sum::<u128>()
        };
        match (0..3).rev().filter_map(halves).min_by_key(cost) {
            Some(halves) if !fits || cost(&halves) <= u128::from(total_bytes) * 5 / 4 => {
                left.extend(halves)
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
