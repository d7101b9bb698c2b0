//! Gives each stay a place in the blocks, the largest first.
//!
//! Two stays with a call in common never share bytes. Two whose moves would overlap in time may, and then one of them
//! waits. A stay that fits nowhere is divided, or has idle neighbours evicted for it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::round::{Chains, Machine, Times};
use super::stays::{Stay, stays_of};

struct Packer<'a> {
    context: (&'a Chains<'a>, &'a Machine, &'a Times),
    evicted: &'a mut [bool],
    /// In the order of their offsets.
    placed: Vec<Stay>,
    /// The permanent stays, which fill the blocks from their ends, and the part of each block that they leave.
    permanent: Vec<Stay>,
    blocks: Vec<Range<u64>>,
    /// The bytes of the placed stays that are in the way of the present one, in order.
    obstacles: Vec<Obstacle>,
}

struct Obstacle {
    bytes: Range<u64>,
    /// How long the new stay would wait for this one, and the reverse. Infinite if they have a call in common.
    nanos: [f64; 2],
}

/// The stays with their places, in the order of their starts. This may add to `evicted`. `None` if a call's operands
/// found no places together.
pub(super) fn pack(
    context: (&Chains<'_>, &Machine, &Times),
    evicted: &mut [bool],
    lifetime_weight: f64,
) -> Option<Vec<Stay>> {
    let (chains, &Machine { capacity_bytes, block_bytes, .. }, times) = context;
    let mut stays = stays_of(context, evicted);
    let rank = |stay: &Stay| {
        let share = (stay.nanos.end - stay.nanos.start) / times.period;
        let rank = stay.len_bytes as f64 * share.clamp(1e-3, 1.0).powf(lifetime_weight);
        (stay.is_permanent, rank.to_bits())
    };
    let mut queue: BinaryHeap<_> =
        stays.iter().enumerate().map(|(index, stay)| (rank(stay), Reverse(index))).collect();
    let block = |index: u64| index * block_bytes..capacity_bytes.min((index + 1) * block_bytes);
    let blocks = (0..capacity_bytes.div_ceil(block_bytes)).map(block).collect();
    let (placed, permanent, obstacles) = Default::default();
    let mut packer = Packer { context, evicted, placed, permanent, blocks, obstacles };
    while let Some((turn, Reverse(index))) = queue.pop() {
        (chains.is_wanted)().then_some(())?;
        let stay = &stays[index];
        if stay.is_permanent && packer.place_for_good(stay) {
            continue;
        }
        if let Some(offset) = packer.best_place(stay) {
            packer.place(Stay { offset, ..stay.clone() });
        } else if let Some(gap) = packer.longest_gap(stay) {
            for part in packer.divide(stay, gap) {
                queue.push((turn, Reverse(stays.len())));
                stays.push(part);
            }
        } else {
            let offset = packer.clear_place(stay)?;
            packer.place(Stay { offset, ..stay.clone() });
        }
    }
    // An eviction changes which of the tensor's stays are fetched and written out.
    let Packer { placed, permanent, evicted, .. } = packer;
    let mut stays = Vec::from_iter(
        placed
            .iter()
            .chain(&permanent)
            .map(|it| Stay { offset: it.offset, ..Stay::new(context, evicted, it.first) }),
    );
    stays.retain(|stay| stay.is_real(chains));
    stays.sort_by_key(|stay| stay.first);
    Some(stays)
}

impl Packer<'_> {
    fn place(&mut self, stay: Stay) {
        self.placed.insert(self.placed.partition_point(|it| it.offset <= stay.offset), stay);
    }

    /// Returns whether some block had room. Permanent stays have their turn before all others.
    fn place_for_good(&mut self, stay: &Stay) -> bool {
        let has_room = |block: &&mut Range<u64>| block.start + stay.len_bytes <= block.end;
        let Some(block) = self.blocks.iter_mut().rfind(has_room) else { return false };
        block.end -= stay.len_bytes;
        self.permanent.push(Stay { offset: block.end, ..stay.clone() });
        true
    }

    fn best_place(&mut self, stay: &Stay) -> Option<u64> {
        self.find_obstacles(stay);
        self.free_place(stay).or_else(|| self.least_delayed_place(stay))
    }

    /// See [`Obstacle::nanos`].
    fn delays(&self, stay: &Stay, other: &Stay) -> [f64; 2] {
        let (calls, period) = (self.context.0.calls(), self.context.2.period);
        // The other's next start is in the following round if it is earlier in this one.
        let (later, shift) =
            if other.calls.start < stay.calls.start { (calls, period) } else { (0, 0.0) };
        if stay.calls.end > other.calls.start + later
            || other.calls.end + later > stay.calls.start + calls
        {
            return [f64::INFINITY; 2];
        }
        [
            other.nanos.end + shift - period - stay.nanos.start,
            stay.nanos.end - other.nanos.start - shift,
        ]
    }

    fn find_obstacles(&mut self, stay: &Stay) {
        let mut obstacles = std::mem::take(&mut self.obstacles);
        obstacles.clear();
        for other in &self.placed {
            let (bytes, nanos) = (other.bytes(), self.delays(stay, other));
            match obstacles.last_mut() {
                _ if nanos[0] <= 1.0 && nanos[1] <= 1.0 => {}
                // Joining those that leave no place between them keeps the list short.
                Some(last)
                    if last.nanos[0].is_infinite()
                        && bytes.start < last.bytes.end + stay.len_bytes
                        && (nanos[0].is_infinite() || bytes.end <= last.bytes.end) =>
                {
                    last.bytes.end = last.bytes.end.max(bytes.end);
                }
                _ => obstacles.push(Obstacle { bytes, nanos }),
            }
        }
        self.obstacles = obstacles;
    }

    /// The start of the smallest gap between the obstacles.
    fn free_place(&self, stay: &Stay) -> Option<u64> {
        let (mut obstacles, mut best, mut start) = (self.obstacles.iter().peekable(), None, 0);
        for block in &self.blocks {
            start = block.start.max(start);
            while start < block.end {
                let next = obstacles.next_if(|it| it.bytes.start < block.end);
                let taken = next.map_or(block.end..block.end, |it| it.bytes.clone());
                if start + stay.len_bytes <= taken.start {
                    let choice = (taken.start - start, start);
                    best = Some(choice.min(best.unwrap_or(choice)));
                }
                start = start.max(taken.end);
            }
        }
        best.map(|(_, offset)| offset)
    }

    /// The places that begin or end with a block or an obstacle, in order.
    fn edge_places(&self, obstacles: impl Iterator<Item = Range<u64>>, len_bytes: u64) -> Vec<u64> {
        let block_end =
            |offset: u64| self.blocks[(offset / self.context.1.block_bytes) as usize].end;
        let edges = obstacles.map(|bytes| (bytes.end, bytes.start));
        let edges = edges.chain(self.blocks.iter().map(|block| (block.start, block.end)));
        let (mut offsets, ends): (Vec<_>, Vec<_>) = edges.unzip();
        offsets.extend(ends.into_iter().filter_map(|end| end.checked_sub(len_bytes)));
        offsets.retain(|&it| it < self.context.1.capacity_bytes && it + len_bytes <= block_end(it));
        offsets.sort();
        offsets.dedup();
        offsets
    }

    /// The place where the longest delays before and after the stay add up to the least.
    fn least_delayed_place(&self, stay: &Stay) -> Option<u64> {
        let mut later = self.obstacles.iter().peekable();
        let mut met = [BinaryHeap::new(), BinaryHeap::new()];
        let mut best = (f64::INFINITY, None);
        for offset in
            self.edge_places(self.obstacles.iter().map(|it| it.bytes.clone()), stay.len_bytes)
        {
            while let Some(next) = later.next_if(|it| it.bytes.start < offset + stay.len_bytes) {
                for (met, nanos) in met.iter_mut().zip(next.nanos).filter(|it| it.1 > 0.0) {
                    met.push((nanos.to_bits(), next.bytes.end));
                }
            }
            let mut nanos = 0.0;
            for met in &mut met {
                while met.peek().is_some_and(|&(_, end)| end <= offset) {
                    met.pop();
                }
                nanos += met.peek().map_or(0.0, |&(bits, _)| f64::from_bits(bits));
            }
            if nanos < best.0 {
                best = (nanos, Some(offset));
            }
        }
        best.1
    }

    /// The uses of a stay that have a gap after them within it, each with its call.
    fn gaps(&self, stay: &Stay) -> impl Iterator<Item = (usize, usize)> {
        let (chains, first, end) = (self.context.0, stay.first, stay.calls.end);
        let next = move |&(index, call): &(usize, usize)| {
            Some((chains.next[index], call + chains.distance(index)))
        };
        let end = if stay.is_permanent { end } else { end - 1 };
        std::iter::successors(Some((first, stay.calls.start)), next)
            .take_while(move |&(_, call)| call < end)
            .filter(move |&(index, _)| chains.has_gap(index))
    }

    fn longest_gap(&self, stay: &Stay) -> Option<usize> {
        let (chains, _, times) = self.context;
        let nanos = |&(gap, call): &(usize, usize)| {
            times.start(call + chains.distance(gap)) - times.end(call)
        };
        self.gaps(stay).max_by(|a, b| nanos(a).total_cmp(&nanos(b))).map(|(gap, _)| gap)
    }

    /// Evicts a stay's tensor in one of its gaps, and returns the stays that are left.
    fn divide(&mut self, stay: &Stay, gap: usize) -> Vec<Stay> {
        let chains = self.context.0;
        self.evicted[gap] = true;
        let firsts = [chains.next[gap], stay.first];
        let parts = firsts[..if stay.is_permanent { 1 } else { 2 }].iter();
        let parts = parts.map(|&first| Stay {
            offset: stay.offset,
            ..Stay::new(self.context, self.evicted, first)
        });
        parts.filter(|part| part.is_real(chains)).collect()
    }

    /// The gap of `other` in which all calls of `stay` lie.
    fn gap_around(&self, other: &Stay, stay: &Stay) -> Option<usize> {
        let (chains, calls) = (self.context.0, self.context.0.calls());
        let surrounds = |&(gap, call): &(usize, usize)| {
            let ahead = (stay.calls.start + 2 * calls - call) % calls;
            ahead > 0 && ahead + stay.calls.len() <= chains.distance(gap)
        };
        self.gaps(other).find(surrounds).map(|(gap, _)| gap)
    }

    /// Evicts the fewest bytes that make a place for a stay that has no gaps. The victims come back to where they were.
    fn clear_place(&mut self, stay: &Stay) -> Option<u64> {
        let others = self.placed.iter().enumerate();
        let others = others.filter(|(_, other)| self.delays(stay, other)[0].is_infinite());
        let others = Vec::from_iter(others.map(|(index, other)| {
            (index, other.bytes(), self.gap_around(other, stay).map(|_| other.len_bytes))
        }));
        let met = |offset: u64| {
            others
                .iter()
                .filter(move |it| it.1.start < offset + stay.len_bytes && offset < it.1.end)
        };
        let places = self.edge_places(others.iter().map(|it| it.1.clone()), stay.len_bytes);
        let cost = |offset| Some((met(offset).map(|it| it.2).sum::<Option<u64>>()?, offset));
        let (_, offset) = places.into_iter().filter_map(cost).min()?;
        for &(index, ..) in met(offset).rev() {
            let victim = self.placed[index].clone();
            let parts = self.divide(&victim, self.gap_around(&victim, stay)?);
            self.placed.splice(index..=index, parts);
        }
        Some(offset)
    }
}
