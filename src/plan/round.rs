//! One round of a loop, as the planner sees it. The round is a circle: its last call is followed by its first.

use std::ops::Range;

/// The effect of a call on one tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Effect {
    Allocate,
    #[default]
    Read,
    Write,
    /// A write that replaces every byte, so that the old ones need not come back.
    Overwrite,
    Free,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Use {
    pub tensor: usize,
    pub effect: Effect,
    /// Allocating and freeing are calls too, which take no time.
    pub call: usize,
}

/// A tensor is an allocation or a segment. One that the round allocates lives for less than a round.
#[derive(Clone, Debug, Default)]
pub(crate) struct Round {
    /// The bytes that each tensor takes of a block.
    pub sizes: Vec<u64>,
    /// In the order of their calls.
    pub uses: Vec<Use>,
    /// The device's time for each call.
    pub nanos: Vec<f64>,
}

/// One direction of the link to the host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    pub latency_nanos: f64,
    pub nanos_per_byte: f64,
}

/// The device that a round is planned for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    pub capacity_bytes: u64,
    /// The largest block. It and the capacity are multiples of the alignment, as the tensors' sizes are.
    pub block_bytes: u64,
    pub to_host: Link,
    pub to_device: Link,
    /// Whether moves run beside kernels at no cost to them. They do not where the same cores do both.
    pub moves_overlap: bool,
}

/// Each use's neighbours among the uses of its tensor, round the circle.
pub(super) struct Chains<'a> {
    pub round: &'a Round,
    pub next: Vec<usize>,
    pub previous: Vec<usize>,
    /// Whether anyone still wants the plan. A long round's trial takes seconds, so it is cut short if not.
    pub is_wanted: &'a dyn Fn() -> bool,
}

/// When each call runs. Calls are counted on through later rounds.
#[derive(Clone)]
pub(super) struct Times {
    pub calls: Vec<Range<f64>>,
    pub period: f64,
}

impl Effect {
    pub fn writes(self) -> bool {
        matches!(self, Self::Write | Self::Overwrite)
    }

    /// Whether the tensor's bytes must be on the device for it.
    pub fn needs_bytes(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }
}

impl Link {
    pub fn nanos(&self, len_bytes: u64) -> f64 {
        self.latency_nanos + len_bytes as f64 * self.nanos_per_byte
    }
}

impl<'a> Chains<'a> {
    pub fn new(round: &'a Round) -> Self {
        let mut latest = vec![0; round.sizes.len()];
        round.uses.iter().enumerate().for_each(|(index, used)| latest[used.tensor] = index);
        let (mut next, mut previous) = (vec![0; round.uses.len()], Vec::new());
        for (index, used) in round.uses.iter().enumerate() {
            let earlier = std::mem::replace(&mut latest[used.tensor], index);
            next[earlier] = index;
            previous.push(earlier);
        }
        Self { round, next, previous, is_wanted: &|| true }
    }

    pub fn calls(&self) -> usize {
        self.round.nanos.len()
    }

    pub fn effect(&self, index: usize) -> Effect {
        self.round.uses[index].effect
    }

    pub fn size(&self, index: usize) -> u64 {
        self.round.sizes[self.round.uses[index].tensor]
    }

    /// How many calls later the tensor is used again.
    pub fn distance(&self, index: usize) -> usize {
        let (uses, next) = (&self.round.uses, self.next[index]);
        uses[next].call + if next <= index { self.calls() } else { 0 } - uses[index].call
    }

    /// Whether the tensor is live and unused for some calls after this use, and so could leave the device.
    pub fn has_gap(&self, index: usize) -> bool {
        self.effect(index) != Effect::Free && self.distance(index) > 1
    }

    /// Whether the tensor would have to be written out after this use, if it also left after those that are `evicted`.
    pub fn is_dirty(&self, index: usize, evicted: &[bool]) -> bool {
        let mut at = index;
        while !self.effect(at).writes() {
            let earlier = self.previous[at];
            if self.effect(at) == Effect::Allocate || evicted[earlier] || earlier == index {
                return false;
            }
            at = earlier;
        }
        true
    }

    /// Whether the tensor has bytes to bring back if it leaves after this use.
    pub fn is_fetched(&self, index: usize) -> bool {
        self.effect(index) != Effect::Allocate && self.effect(self.next[index]).needs_bytes()
    }
}

impl Times {
    /// The calls one after the other, each followed by its `stall`.
    pub fn new(round: &Round, stall: impl Fn(usize) -> f64) -> Self {
        let mut period = 0.0;
        let calls = round.nanos.iter().enumerate().map(|(call, nanos)| {
            let start = period;
            period += nanos + stall(call);
            start..start + nanos
        });
        Self { calls: calls.collect(), period }
    }

    pub fn stall_after(&self, call: usize) -> f64 {
        self.start(call + 1) - self.end(call)
    }

    pub fn start(&self, call: usize) -> f64 {
        self.calls[call % self.calls.len()].start + (call / self.calls.len()) as f64 * self.period
    }

    pub fn end(&self, call: usize) -> f64 {
        self.calls[call % self.calls.len()].end + (call / self.calls.len()) as f64 * self.period
    }
}
