//! Loops that repeat exactly, and so are planned. The simulated device has the bytes, and the timed one has the times.

use std::time::{Duration, Instant};

use fastrand::Rng;
use vaddr::{Access, Allocation, Device, ErrorKind, Grid, Kernel, Result, Stream};
use vaddr_testkit::Sim;

use crate::assert_clean;
use crate::timed::Timed;

const KIB: usize = 1 << 10;
const BUDGET: usize = 2048 * KIB;

/// A tensor whose bytes are all the same, and that byte.
type Tensor = (Allocation<u8>, u8);

/// A net whose activations are new in each step, and need three times the budget with its weights.
struct Net {
    stream: Stream,
    /// Adds a byte of its first operand to all of its second.
    add: Kernel,
    weights: Vec<Tensor>,
}

impl Net {
    fn new(device: &Device, seed: u64) -> Self {
        let add = |grid: &Grid, from: *const u8, to: *mut u8| {
            // SAFETY: each launch gives `to` a byte for each work-item, and `from` is not empty.
            let (amount, bytes) =
                unsafe { (*from, std::slice::from_raw_parts_mut(to, grid.items())) };
            bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_add(amount));
        };
        let (stream, mut random) = (device.stream().unwrap(), Rng::with_seed(seed));
        let weights =
            |byte| (stream.upload(&vec![byte; random.usize(KIB..250 * KIB)]).unwrap(), byte);
        Self {
            weights: (1..25).map(weights).collect(),
            add: device.host_kernel("add", add).unwrap(),
            stream,
        }
    }

    fn add(&self, from: &Tensor, to: &mut Tensor) -> Result<()> {
        // SAFETY: the grid has a work-item for each byte of `to`.
        unsafe { self.stream.launch(&self.add, to.0.len(), (&from.0, &to.0)) }?;
        to.1 = to.1.wrapping_add(from.1);
        Ok(())
    }

    /// `between` runs after each layer of the forward pass.
    fn step(&mut self, mut between: impl FnMut(&Self, &Tensor)) -> Result<()> {
        let mut activations = Vec::new();
        for weights in &self.weights {
            let mut output = (self.stream.allocate(weights.0.len())?, 3);
            self.stream.fill(&output.0, 3, output.0.len())?;
            self.add(activations.last().unwrap_or(weights), &mut output)?;
            between(self, &output);
            activations.push(output);
        }
        let mut all = std::mem::take(&mut self.weights);
        let updated = all
            .iter_mut()
            .rev()
            .try_for_each(|weights| self.add(&activations.pop().unwrap(), weights));
        self.weights = all;
        updated.and_then(|()| self.stream.sync())
    }

    /// A plan gives the device one block here. Its search takes real time.
    fn run_until_planned(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while self.stream.device().report().blocks.len() > 1 {
            assert!(Instant::now() < deadline, "the loop got no plan");
            self.step(|_, _| {}).unwrap();
        }
        (0..2).for_each(|_| self.step(|_, _| {}).unwrap());
    }

    #[track_caller]
    fn assert_holds(&self, (memory, byte): &Tensor) {
        assert!(self.stream.read_vec(memory, memory.len()).unwrap() == vec![*byte; memory.len()]);
    }
}

fn with_planned_net(seed: u64, body: impl FnOnce(&Sim, &mut Net)) {
    let sim = Sim::new();
    let mut net = Net::new(&sim.open(&format!("spill=on,budget={BUDGET}")).unwrap(), seed);
    net.run_until_planned();
    body(&sim, &mut net);
    net.weights.iter().for_each(|weights| net.assert_holds(weights));
    let device = net.stream.device().clone();
    drop(net);
    device.trim().unwrap();
    let stats = device.stats();
    assert!(stats.peak_reserved_bytes <= BUDGET as u64);
    assert_eq!((stats.reserved_bytes, stats.host_bytes), (0, 0));
    drop(device);
    assert_clean(&sim);
}

#[test]
fn a_warm_loop_creates_no_buffers_and_a_checkpoint_does_not_disturb_it() {
    with_planned_net(1, |_, net| {
        let before = net.stream.device().stats();
        for _ in 0..4 {
            net.step(Net::assert_holds).unwrap();
            net.weights.iter().for_each(|weights| net.assert_holds(weights));
        }
        let after = net.stream.device().stats();
        assert_eq!(
            (after.driver_allocations, after.moved_bytes),
            (before.driver_allocations, before.moved_bytes)
        );
        assert!(after.prefetch_hits > before.prefetch_hits);
    });
}

#[test]
fn strays_pins_and_other_threads_lose_nothing() {
    with_planned_net(2, |_, net| {
        let (other, mut random) = (net.stream.device().stream().unwrap(), Rng::with_seed(2));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for byte in 0..crate::rounds(60) as u8 {
                    let own = other.upload(&vec![byte; 3 * KIB]).unwrap();
                    other.set(&own, 1).unwrap();
                    assert_eq!(other.read_vec(&own, 2).unwrap(), [1, byte]);
                }
            });
            let mut pins = Vec::new();
            for _ in 0..crate::rounds(30) {
                let disturb = |net: &Net, output: &Tensor| match random.u8(..40) {
                    0 => pins = vec![net.stream.pin(&output.0, 1, Access::Read).unwrap()],
                    1 => pins.clear(),
                    2 => drop(net.stream.upload(&vec![0u8; random.usize(..300 * KIB)]).unwrap()),
                    3 => net.stream.prefetch(&net.weights[random.usize(..24)].0).unwrap(),
                    4 => net.assert_holds(output),
                    _ => {}
                };
                net.step(disturb).unwrap();
            }
        });
    });
}

#[test]
fn a_failed_call_anywhere_in_a_planned_step_loses_nothing() {
    with_planned_net(3, |sim, net| {
        let calls = sim.calls();
        net.step(|_, _| {}).unwrap();
        for call in (0..sim.calls() - calls).step_by(17 * 200 / crate::rounds(200)) {
            sim.fail_call(call, ErrorKind::Driver);
            drop(net.step(|_, _| {}));
            sim.cancel_failure();
            net.weights.iter().for_each(|weights| net.assert_holds(weights));
            net.step(|_, _| {}).unwrap();
        }
    });
}

#[test]
fn a_plan_makes_way_for_a_large_request_and_a_lower_budget() {
    with_planned_net(4, |_, net| {
        drop(net.stream.allocate::<u8>(BUDGET).unwrap());
        net.step(|_, _| {}).unwrap();
        net.stream.device().set_budget(BUDGET as u64 / 2).unwrap();
        net.step(|_, _| {}).unwrap();
        net.run_until_planned();
        assert_eq!(net.stream.device().stats().reserved_bytes, BUDGET as u64 / 2);
    });
}

#[test]
fn a_plan_shrinks_to_what_the_driver_and_lasting_pins_leave() {
    let sim = Sim::new();
    sim.limit_memory(BUDGET as u64);
    let mut net = Net::new(&sim.open("spill=on").unwrap(), 5);
    let held = net.stream.allocate::<u8>(200 * KIB).unwrap();
    let _pinned = net.stream.pin(&held, 1, Access::Read).unwrap();
    let deadline = Instant::now() + Duration::from_secs(120);
    while net.stream.device().report().blocks.len() > 2 {
        assert!(Instant::now() < deadline, "the loop got no plan");
        net.step(|_, _| {}).unwrap();
    }
    net.weights.iter().for_each(|weights| net.assert_holds(weights));
}

/// A cycle on the timed device, whose kernels take as long as the bytes that they name.
struct Cycle(Timed, Stream, Vec<Allocation<u8>>);

impl Cycle {
    const LEN: usize = 128 * KIB;

    fn new(count: usize, resident: usize) -> Self {
        let timed = Timed::new(1.0);
        let stream =
            timed.open(&format!("spill=on,budget={}", resident * Self::LEN)).stream().unwrap();
        let all = (0..count).map(|_| stream.allocate(Self::LEN).unwrap()).collect();
        Self(timed, stream, all)
    }

    /// Writes some bytes of each of the first 100 tensors. Returns the time over the kernels', and the tensors that came back.
    fn pass(&self, len_of: impl Fn(usize) -> usize) -> (f64, u64) {
        let Self(timed, stream, all) = self;
        let (start, before) = (timed.now(), stream.device().stats().restored_bytes);
        (0..100).for_each(|index| stream.fill(&all[index], 1, len_of(index)).unwrap());
        stream.sync().unwrap();
        let restored_bytes = stream.device().stats().restored_bytes - before;
        (
            (timed.now() - start) / (0..100).map(len_of).sum::<usize>() as f64,
            restored_bytes / Self::LEN as u64,
        )
    }
}

#[test]
fn a_loop_that_changes_is_learned_anew() {
    let (mut cycle, mut random) = (Cycle::new(150, 90), Rng::with_seed(1));
    for _ in 0..4 {
        random.shuffle(&mut cycle.2);
        let restored = [(); 5].map(|()| cycle.pass(|_| Cycle::LEN - 1).1);
        assert!(restored[3..].iter().all(|&tensors| tensors <= 15), "{restored:?}");
    }
}

#[test]
fn a_loop_whose_times_change_is_planned_again() {
    let cycle = Cycle::new(100, 80);
    for slow in [0..50, 50..100] {
        let len_of = |index| if slow.contains(&index) { Cycle::LEN - 1 } else { KIB };
        let slowdowns = [(); 24].map(|()| cycle.pass(len_of).0);
        assert!(slowdowns[23] < 1.05, "{slowdowns:?}");
        assert!(
            slow.start == 0 || slowdowns[0] > 1.1,
            "the old plan should not suit: {slowdowns:?}"
        );
    }
}
