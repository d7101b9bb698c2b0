//! Sequences of uses, played on a device and on ideal caches. `tests/core/paging.rs` and the `paging` benchmark
//! share it.

use std::collections::HashMap;

use vaddr::{Allocation, Device};

/// A tensor's number, and the stream that names it.
#[derive(Clone, Copy)]
pub enum Event {
    Allocate(usize, u64),
    Use(usize, usize),
    Free(usize),
}

/// The passes that a policy gets for learning, and those that are then measured.
const LEARNING: usize = 3;
pub const MEASURED: usize = 4;

pub struct Workload {
    pub name: &'static str,
    events: Vec<Event>,
    /// The events of the measured passes. More follow, so that Belady has a future to look at.
    measured: std::ops::Range<usize>,
}

fn sizes(count: usize, is_mixed: bool) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let mut size = || if is_mixed { random.u64(16..32) << random.u32(9..15) } else { 256 << 10 };
    (0..count).map(|_| size()).collect()
}

impl Workload {
    /// `sizes` are those of the tensors that last. Each is written once before the passes.
    fn new(name: &'static str, sizes: &[u64], mut pass: impl FnMut(&mut Vec<Event>)) -> Self {
        let setup =
            (0..).zip(sizes).flat_map(|(id, &len)| [Event::Allocate(id, len), Event::Use(id, 0)]);
        let mut events = Vec::from_iter(setup);
        let ends = [LEARNING, MEASURED, 1].map(|passes| {
            (0..passes).for_each(|_| pass(&mut events));
            events.len()
        });
        Self { name, events, measured: ends[0]..ends[1] }
    }

    fn in_order(name: &'static str, sizes: &[u64], order: &[usize]) -> Self {
        Self::new(name, sizes, |events| events.extend(order.iter().map(|&id| Event::Use(id, 0))))
    }

    /// Layers with weights, gradients and a history, whose activations and their gradients are new in each pass.
    fn training(name: &'static str, is_mixed: bool) -> Self {
        const LAYERS: usize = 40;
        let (lasting, new) = (sizes(LAYERS, is_mixed).repeat(3), sizes(LAYERS + 1, is_mixed));
        let mut first = lasting.len();
        Self::new(name, &lasting, |events| {
            let (data, diff) = (|layer| first + layer, |layer| first + LAYERS + 1 + layer);
            let uses = |ids: &[usize]| Vec::from_iter(ids.iter().map(|&id| Event::Use(id, 0)));
            events.extend([Event::Allocate(data(0), new[0]), Event::Use(data(0), 0)]);
            for layer in 0..LAYERS {
                events.push(Event::Allocate(data(layer + 1), new[layer + 1]));
                events.extend(uses(&[data(layer), layer, data(layer + 1)]));
            }
            events.push(Event::Allocate(diff(LAYERS), new[LAYERS]));
            events.extend(uses(&[data(LAYERS), diff(LAYERS)]));
            for layer in (0..LAYERS).rev() {
                events.push(Event::Allocate(diff(layer), new[layer]));
                events.extend(uses(&[diff(layer + 1), data(layer), LAYERS + layer]));
                events.extend(uses(&[diff(layer + 1), layer, diff(layer)]));
                events.extend([data(layer + 1), diff(layer + 1)].map(Event::Free));
            }
            events.extend([data(0), diff(0)].map(Event::Free));
            (0..LAYERS).for_each(|at| events.extend(uses(&[LAYERS + at, 2 * LAYERS + at, at])));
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
                events.extend(turns.into_iter().map(|at| Event::Use(next[at].next().unwrap(), at)));
            });
        (100..200).for_each(|id| workload.events[2 * id + 1] = Event::Use(id, 1));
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
        ]
    }

    /// Those that do not. In the last two, low numbers are used far more.
    pub fn random() -> Vec<Self> {
        let mut random = fastrand::Rng::with_seed(3);
        let kinds = [("uniform", 1, false), ("skewed", 4, false), ("skewed, mixed sizes", 4, true)];
        let workload = |(name, power, is_mixed)| {
            Self::new(name, &sizes(200, is_mixed), |events| {
                events.extend(
                    (0..1000).map(|_| Event::Use((200.0 * random.f64().powi(power)) as usize, 0)),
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
        self.events.iter().filter_map(allocated).collect()
    }

    pub fn largest_bytes(&self) -> u64 {
        self.sizes().into_values().max().unwrap()
    }

    /// `share` of the most that is live at once.
    pub fn budget(&self, share: f64) -> u64 {
        let (sizes, mut live_bytes, mut peak_bytes) = (self.sizes(), 0, 0);
        for event in &self.events {
            match event {
                Event::Allocate(id, _) => live_bytes += sizes[id],
                Event::Use(..) => {}
                Event::Free(id) => live_bytes -= sizes[id],
            }
            peak_bytes = live_bytes.max(peak_bytes);
        }
        (peak_bytes as f64 * share) as u64
    }

    /// The bytes that the measured passes bring back, and those that they move within the device. A use writes one
    /// byte.
    pub fn play(&self, device: &Device) -> [u64; 2] {
        let streams = [(); 2].map(|()| device.stream().unwrap());
        let mut live = HashMap::<usize, Allocation<u8>>::new();
        let [before, after] = [0..self.measured.start, self.measured.clone()].map(|part| {
            for event in &self.events[part] {
                match *event {
                    Event::Allocate(id, len) => {
                        drop(live.insert(id, device.allocate(len as usize).unwrap()))
                    }
                    Event::Use(id, stream) => streams[stream].set(&live[&id], 1).unwrap(),
                    Event::Free(id) => drop(live.remove(&id)),
                }
            }
            device.stats()
        });
        [after.restored_bytes - before.restored_bytes, after.moved_bytes - before.moved_bytes]
    }

    /// What a cache with no gaps brings back if it evicts the tensor that is needed last.
    pub fn belady(&self, budget_bytes: u64) -> u64 {
        let (mut next_uses, mut ranks) = (HashMap::new(), vec![0; self.events.len()]);
        for (index, event) in self.events.iter().enumerate().rev() {
            if let Event::Allocate(id, _) | Event::Use(id, _) = *event {
                ranks[index] = next_uses.insert(id, index).unwrap_or(usize::MAX);
            }
        }
        self.ideal(budget_bytes, |index| ranks[index])
    }

    /// The same if it evicts the least recently used.
    pub fn least_recently_used(&self, budget_bytes: u64) -> u64 {
        self.ideal(budget_bytes, |index| usize::MAX - index)
    }

    /// The tensor whose last event has the highest rank is evicted.
    fn ideal(&self, budget_bytes: u64, rank: impl Fn(usize) -> usize) -> u64 {
        let (sizes, mut resident, mut restored_bytes) = (self.sizes(), HashMap::new(), 0);
        for (index, event) in self.events[..self.measured.end].iter().enumerate() {
            let (Event::Allocate(id, _) | Event::Use(id, _) | Event::Free(id)) = *event;
            let was_resident = resident.remove(&id).is_some();
            if matches!(event, Event::Free(_)) {
                continue;
            }
            while resident.keys().map(|id| sizes[id]).sum::<u64>() + sizes[&id] > budget_bytes {
                let victim = *resident.iter().max_by_key(|&(id, rank)| (rank, id)).unwrap().0;
                resident.remove(&victim);
            }
            resident.insert(id, rank(index));
            let is_miss = !was_resident && matches!(event, Event::Use(..));
            restored_bytes +=
                if is_miss && self.measured.contains(&index) { sizes[&id] } else { 0 };
        }
        restored_bytes
    }
}
