//! Sequences of uses, and their traffic in ideal caches. `tests/core/paging.rs` and the `paging` benchmark share it.

use std::collections::{HashMap, HashSet};
use std::io::read_to_string;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum How {
    Reads,
    Writes,
    Overwrites,
}

/// Tensors are numbered.
#[derive(Clone)]
pub enum Event {
    Allocate(usize, u64),
    /// A stream, and the operands.
    Call(usize, Vec<(usize, How)>),
    Free(usize),
}

/// The passes that a policy gets for learning, and those that are then measured.
pub const LEARNING: usize = 3;
pub const MEASURED: usize = 4;

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub restored_bytes: u64,
    pub spilled_bytes: u64,
}

impl Traffic {
    /// The time for a byte on the link whose busier direction would carry this in `time`.
    pub fn link_for(self, time: f64) -> f64 {
        time / self.restored_bytes.max(self.spilled_bytes) as f64
    }
}

pub struct Workload {
    pub name: &'static str,
    /// The set-up, the learning passes, the measured ones, and one more so that Belady has a future to look at.
    pub passes: Vec<Vec<Event>>,
}

/// A call that writes its last operand and reads the others.
fn call(stream: usize, ids: &[usize]) -> Event {
    let how = |at| if at + 1 == ids.len() { How::Writes } else { How::Reads };
    Event::Call(stream, ids.iter().enumerate().map(|(at, &id)| (id, how(at))).collect())
}

pub fn sizes(count: usize, is_mixed: bool) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let mut size = || if is_mixed { random.u64(16..32) << random.u32(9..15) } else { 256 << 10 };
    (0..count).map(|_| size()).collect()
}

impl Workload {
    /// `sizes` are those of the tensors that last. Each is written once before the passes.
    fn new(name: &'static str, sizes: &[u64], mut pass: impl FnMut(&mut Vec<Event>)) -> Self {
        let setup =
            (0..).zip(sizes).flat_map(|(id, &len)| [Event::Allocate(id, len), call(0, &[id])]);
        let mut passes = vec![Vec::new(); LEARNING + MEASURED + 2];
        passes[0].extend(setup);
        passes[1..].iter_mut().for_each(&mut pass);
        Self { name, passes }
    }

    pub fn in_order(name: &'static str, sizes: &[u64], order: &[usize]) -> Self {
        Self::new(name, sizes, |events| events.extend(order.iter().map(|&id| call(0, &[id]))))
    }

    /// Weights that are only read, and two small activations.
    fn inference() -> Self {
        let sizes = [sizes(200, false), vec![4 << 10; 2]].concat();
        Self::new("inference", &sizes, |events| {
            events.extend((0..200).map(|at| call(0, &[200 + at % 2, at, 201 - at % 2])))
        })
    }

    /// A file of `traces/`, whose README gives the format.
    fn recorded(name: &'static str, file: &[u8]) -> Self {
        let text = read_to_string(flate2::read::GzDecoder::new(file)).unwrap();
        let (sizes, lines) = text.split_once('\n').unwrap();
        let number = |word: &str| word[1..].parse().unwrap();
        let operand = |word: &str| match word.as_bytes()[0] {
            b'r' => (number(word), How::Reads),
            b'w' => (number(word), How::Writes),
            _ => (number(word), How::Overwrites),
        };
        let event = |line: &str| match line.split_once(' ') {
            Some((id, len)) if id.starts_with('+') => {
                Event::Allocate(number(id), len.parse().unwrap())
            }
            _ if line.starts_with('-') => Event::Free(number(line)),
            _ => Event::Call(0, line.split(' ').map(operand).collect()),
        };
        let sizes = Vec::from_iter(sizes.split(' ').map(|len| len.parse().unwrap()));
        Self::new(name, &sizes, |events| events.extend(lines.lines().map(event)))
    }

    /// Layers with weights, gradients and a history, whose activations and their gradients are new in each pass.
    fn training(name: &'static str, is_mixed: bool) -> Self {
        const LAYERS: usize = 40;
        let (lasting, new) = (sizes(LAYERS, is_mixed).repeat(3), sizes(LAYERS + 1, is_mixed));
        let mut first = lasting.len();
        Self::new(name, &lasting, |events| {
            let (data, diff) = (|layer| first + layer, |layer| first + LAYERS + 1 + layer);
            events.extend([Event::Allocate(data(0), new[0]), call(0, &[data(0)])]);
            for layer in 0..LAYERS {
                events.push(Event::Allocate(data(layer + 1), new[layer + 1]));
                events.push(call(0, &[data(layer), layer, data(layer + 1)]));
            }
            events.push(Event::Allocate(diff(LAYERS), new[LAYERS]));
            events.push(call(0, &[data(LAYERS), diff(LAYERS)]));
            for layer in (0..LAYERS).rev() {
                events.push(Event::Allocate(diff(layer), new[layer]));
                events.push(call(0, &[diff(layer + 1), data(layer), LAYERS + layer]));
                events.push(call(0, &[diff(layer + 1), layer, diff(layer)]));
                events.extend([data(layer + 1), diff(layer + 1)].map(Event::Free));
            }
            events.extend([data(0), diff(0)].map(Event::Free));
            for at in 0..LAYERS {
                let operands =
                    [(LAYERS + at, How::Reads), (2 * LAYERS + at, How::Writes), (at, How::Writes)];
                events.push(Event::Call(0, operands.into()));
            }
            first += 2 * (LAYERS + 1);
        })
    }

    /// Two streams with a cycle each, which take turns at random.
    fn two_streams() -> Self {
        let mut random = fastrand::Rng::with_seed(2);
        let mut workload =
            Self::new("two cycles, interleaved at random", &sizes(200, false), |events| {
                let mut turns = [0, 1].repeat(100);
                random.shuffle(&mut turns);
                let mut next = [0..100, 100..200];
                events.extend(turns.into_iter().map(|at| call(at, &[next[at].next().unwrap()])));
            });
        (100..200).for_each(|id| workload.passes[0][2 * id + 1] = call(1, &[id]));
        workload
    }

    /// Those that repeat.
    pub fn loops() -> Vec<Self> {
        let mut random = fastrand::Rng::with_seed(1);
        let cycle = Vec::from_iter(0..200);
        let mut scrambled = Vec::from_iter((0..200).chain((0..400).map(|_| random.usize(..200))));
        random.shuffle(&mut scrambled);
        vec![
            Self::in_order("a cycle", &sizes(200, false), &cycle),
            Self::in_order("a cycle of mixed sizes", &sizes(200, true), &cycle),
            Self::training("training", false),
            Self::training("training, mixed sizes", true),
            Self::in_order("a scrambled order", &sizes(200, false), &scrambled),
            Self::in_order("a scrambled order, mixed sizes", &sizes(200, true), &scrambled),
            Self::two_streams(),
            Self::inference(),
            Self::recorded("LeNet", include_bytes!("../../traces/lenet-uses.txt.gz")),
            Self::recorded("ResNet-56", include_bytes!("../../traces/resnet56-uses.txt.gz")),
        ]
    }

    /// A net whose layers each add an earlier activation to their input, at most `reach` layers back. With `kept` above 1, only each
    /// such activation lasts until the backward pass, which computes the others again. `scale` gives each pass's share of a batch.
    fn residual(
        name: &'static str,
        (reach, kept): (usize, usize),
        mut scale: impl FnMut() -> f64,
    ) -> Self {
        const LAYERS: usize = 48;
        let mut random = fastrand::Rng::with_seed(name.len() as u64);
        let (lasting, new) = (sizes(LAYERS, true).repeat(2), sizes(LAYERS + 2, true));
        let skips = Vec::from_iter((0..LAYERS).map(|layer| {
            layer - random.usize(..=reach.min(if kept > 1 { layer % kept } else { layer }))
        }));
        let mut next_id = lasting.len();
        Self::new(name, &lasting, |events| {
            let scale = scale();
            let mut allocate = |events: &mut Vec<Event>, layer: usize| {
                events.push(Event::Allocate(next_id, (2.0 * scale * new[layer] as f64) as u64));
                next_id += 1;
                next_id - 1
            };
            let inputs = |data: &[usize], layer: usize| {
                Vec::from_iter(
                    [layer, data[layer]]
                        .into_iter()
                        .chain((skips[layer] < layer).then(|| data[skips[layer]])),
                )
            };
            let mut data = vec![allocate(events, 0)];
            events.push(call(0, &data));
            for layer in 0..LAYERS {
                data.push(allocate(events, layer + 1));
                events.push(call(0, &[inputs(&data, layer), vec![data[layer + 1]]].concat()));
                if (layer + 1) % kept == 0 {
                    events.extend(data[layer + 2 - kept..=layer].iter().map(|&id| Event::Free(id)));
                }
            }
            let mut diff = data[LAYERS];
            for layer in (0..LAYERS).rev() {
                for again in
                    (layer + 1 - kept.min(layer + 1)..layer).filter(|_| (layer + 1) % kept == 0)
                {
                    data[again + 1] = allocate(events, again + 1);
                    events.push(call(0, &[inputs(&data, again), vec![data[again + 1]]].concat()));
                }
                let below = allocate(events, layer);
                events.extend([
                    call(0, &[diff, data[layer], LAYERS + layer]),
                    call(0, &[diff, layer, below]),
                ]);
                events.extend([std::mem::replace(&mut diff, below), data[layer]].map(Event::Free));
            }
            events.push(Event::Free(diff));
            events.extend((0..LAYERS).map(|at| call(0, &[LAYERS + at, at])));
        })
    }

    /// Loops on which no constant was chosen. The last does not repeat exactly, so it gets no plan.
    pub fn held_out() -> Vec<Self> {
        let mut random = fastrand::Rng::with_seed(4);
        let sweeps = Vec::from_iter((0..150).chain((0..150).rev()).chain((0..150).step_by(3)));
        vec![
            Self::residual("long skip connections", (24, 1), || 1.0),
            Self::residual("recomputed activations", (3, 6), || 1.0),
            Self::in_order("sweeps of a solver", &sizes(150, true), &sweeps),
            Self::residual("batches of any length", (2, 1), || 0.7 + 0.3 * random.f64()),
        ]
    }

    /// Those that do not repeat. In the last two, low numbers are used far more.
    pub fn random() -> Vec<Self> {
        let mut random = fastrand::Rng::with_seed(3);
        let kinds = [("uniform", 1, false), ("skewed", 4, false), ("skewed, mixed sizes", 4, true)];
        let workload = |(name, power, is_mixed)| {
            Self::new(name, &sizes(200, is_mixed), |events| {
                events.extend(
                    (0..1000).map(|_| call(0, &[(200.0 * random.f64().powi(power)) as usize])),
                );
            })
        };
        kinds.map(workload).into()
    }

    fn sizes(&self) -> HashMap<usize, u64> {
        let allocated = |event: &Event| match *event {
            Event::Allocate(id, len_bytes) => Some((id, len_bytes)),
            _ => None,
        };
        self.passes.iter().flatten().filter_map(allocated).collect()
    }

    #[allow(dead_code, reason = "the benchmark makes no allowance")]
    pub fn largest_bytes(&self) -> u64 {
        self.sizes().into_values().max().unwrap()
    }

    /// `share` of the most that is live at once, or else the bytes that the largest call needs.
    pub fn budget(&self, share: f64) -> u64 {
        let (sizes, mut live_bytes, mut budget_bytes) = (self.sizes(), 0, 0);
        for event in self.passes.iter().flatten() {
            match event {
                Event::Allocate(id, _) => live_bytes += sizes[id],
                Event::Call(_, operands) => {
                    let padded = operands.iter().map(|it| sizes[&it.0].next_multiple_of(4096));
                    budget_bytes = budget_bytes.max(padded.sum());
                }
                Event::Free(id) => live_bytes -= sizes[id],
            }
            budget_bytes = budget_bytes.max((live_bytes as f64 * share) as u64);
        }
        budget_bytes
    }

    /// The traffic of a cache with no gaps in the measured passes, if it spills the tensor that is needed last.
    pub fn belady(&self, budget_bytes: u64) -> Traffic {
        let events = Vec::from_iter(self.passes.iter().flatten());
        let (mut next_uses, mut ranks) = (HashMap::new(), HashMap::new());
        for (index, event) in events.iter().enumerate().rev() {
            for (id, _) in event.operands() {
                let next = next_uses.insert(id, index).unwrap_or(usize::MAX);
                ranks.entry((index, id)).or_insert(next);
            }
        }
        self.ideal(budget_bytes, |index, id| ranks[&(index, id)])
    }

    /// The same if the cache spills the least recently used.
    pub fn least_recently_used(&self, budget_bytes: u64) -> Traffic {
        self.ideal(budget_bytes, |index, _| usize::MAX - index)
    }

    /// The tensor whose last event has the highest rank is spilled.
    fn ideal(&self, budget_bytes: u64, rank: impl Fn(usize, usize) -> usize) -> Traffic {
        let (sizes, mut resident) = (self.sizes(), HashMap::new());
        let (mut resident_bytes, mut changed, mut traffic) =
            (0, HashSet::new(), Traffic::default());
        let passes = self.passes[..=LEARNING + MEASURED].iter().enumerate();
        let events = passes.flat_map(|(pass, events)| events.iter().map(move |it| (pass, it)));
        for (index, (pass, event)) in events.enumerate() {
            if let Event::Free(id) = event {
                resident_bytes -= resident.remove(id).map_or(0, |_| sizes[id]);
            }
            let operands = event.operands();
            let counted_bytes = |id| if pass > LEARNING { sizes[&id] } else { 0 };
            for &(id, how) in &operands {
                if resident.insert(id, rank(index, id)).is_none() {
                    resident_bytes += sizes[&id];
                    traffic.restored_bytes +=
                        if how == How::Overwrites { 0 } else { counted_bytes(id) };
                }
                changed.extend((how != How::Reads).then_some(id));
            }
            while resident_bytes > budget_bytes {
                let others = resident.iter().filter(|it| operands.iter().all(|own| own.0 != *it.0));
                let victim = *others.max_by_key(|&(id, rank)| (rank, id)).unwrap().0;
                resident.remove(&victim);
                resident_bytes -= sizes[&victim];
                traffic.spilled_bytes +=
                    if changed.remove(&victim) { counted_bytes(victim) } else { 0 };
            }
        }
        traffic
    }
}

impl Event {
    /// The tensors that must be resident for it.
    fn operands(&self) -> Vec<(usize, How)> {
        match self {
            Self::Allocate(id, _) => vec![(*id, How::Overwrites)],
            Self::Call(_, operands) => operands.clone(),
            Self::Free(_) => Vec::new(),
        }
    }
}
