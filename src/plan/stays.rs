//! A stay is a tensor's time on the device, from its allocation or its fetch until it is freed or evicted.

use std::ops::Range;

use super::round::{Chains, Effect, Machine, Times};

#[derive(Clone, Debug)]
pub(super) struct Stay {
    /// The first and the last of its uses.
    pub first: usize,
    pub last: usize,
    pub len_bytes: u64,
    /// The calls in which it must be on the device. They start in the first round.
    pub calls: Range<usize>,
    /// Whether the tensor never leaves.
    pub is_permanent: bool,
    pub is_fetched: bool,
    /// The call after which it can be written out, if it must be.
    pub last_write: Option<usize>,
    /// How long it should have its place, with its moves, if no call is to wait for them.
    pub nanos: Range<f64>,
    /// Counted through all blocks, each of which starts at a multiple of the largest.
    pub offset: u64,
}

impl Stay {
    /// The stay that begins with the use `first`. Its moves are taken to find the link idle.
    pub fn new(
        (chains, machine, times): (&Chains<'_>, &Machine, &Times),
        evicted: &[bool],
        first: usize,
    ) -> Self {
        let (start, len_bytes) = (chains.round.uses[first].call, chains.size(first));
        let (mut last, mut call, mut last_write) = (first, start, None);
        let is_permanent = loop {
            if chains.effect(last).writes() {
                last_write = Some(call);
            }
            if evicted[last] || chains.effect(last) == Effect::Free {
                break false;
            }
            if chains.next[last] == first {
                break true;
            }
            (last, call) = (chains.next[last], call + chains.distance(last));
        };
        let is_fetched =
            evicted[chains.previous[first]] && chains.is_fetched(chains.previous[first]);
        let last_write = last_write.filter(|_| evicted[last]);
        let fetch_nanos = if is_fetched { machine.to_device.nanos(len_bytes) } else { 0.0 };
        let written = last_write.map(|it| times.end(it) + machine.to_host.nanos(len_bytes));
        Self {
            first,
            last,
            len_bytes,
            calls: start..if is_permanent { start + chains.calls() } else { call + 1 },
            is_permanent,
            is_fetched,
            last_write,
            nanos: times.start(start) - fetch_nanos..times.end(call).max(written.unwrap_or(0.0)),
            offset: 0,
        }
    }

    /// Whether it needs a place. Freeing a tensor that has left does not bring it back.
    pub fn is_real(&self, chains: &Chains<'_>) -> bool {
        chains.effect(self.first) != Effect::Free
    }

    pub fn bytes(&self) -> Range<u64> {
        self.offset..self.offset + self.len_bytes
    }
}

/// All stays of a round, in the order of their starts, with the time that their moves wait for each other.
pub(super) fn stays_of(
    context @ (chains, machine, times): (&Chains<'_>, &Machine, &Times),
    evicted: &[bool],
) -> Vec<Stay> {
    let uses = &chains.round.uses;
    let starts =
        |index: usize| uses[index].effect == Effect::Allocate || evicted[chains.previous[index]];
    let mut has_stay = vec![false; chains.round.sizes.len()];
    (0..uses.len()).for_each(|index| has_stay[uses[index].tensor] |= starts(index));
    let is_first = |&index: &usize| {
        starts(index) || !std::mem::replace(&mut has_stay[uses[index].tensor], true)
    };
    let stays = (0..uses.len()).filter(is_first).map(|first| Stay::new(context, evicted, first));
    let mut stays = Vec::from_iter(stays.filter(|stay| stay.is_real(chains)));

    // Each direction is gone through twice, since the end of a round holds up the start of the next.
    let mut busy_from = f64::INFINITY;
    for _ in 0..2 {
        for stay in stays.iter_mut().rev().filter(|stay| stay.is_fetched) {
            let end = times.start(stay.calls.start).min(busy_from);
            busy_from = end - machine.to_device.nanos(stay.len_bytes);
            stay.nanos.start = busy_from;
        }
        busy_from += times.period;
    }
    let (order, mut busy_until) = (write_out_order(&stays, chains.calls()), f64::NEG_INFINITY);
    for _ in 0..2 {
        for &(index, last_write) in &order {
            let stay = &mut stays[index];
            let shift = ((stay.calls.end - 1) / chains.calls()) as f64 * times.period;
            let start = busy_until.max(times.end(last_write) - shift);
            busy_until = start + machine.to_host.nanos(stay.len_bytes);
            stay.nanos.end = stay.nanos.end.max(busy_until + shift);
        }
        busy_until -= times.period;
    }
    stays
}

/// The stays that are written out, each with its last write. They take the link in the order in which they end.
pub(super) fn write_out_order(stays: &[Stay], calls: usize) -> Vec<(usize, usize)> {
    let written = stays.iter().enumerate().filter_map(|(index, it)| Some((index, it.last_write?)));
    let mut order = Vec::from_iter(written);
    order.sort_by_key(|&(index, _)| (stays[index].calls.end - 1) % calls);
    order
}
