//! A few steps of training on random images, with the time and the counts of each.

use std::path::Path;
use std::time::Instant;

use tempfile::TempDir;
use vaddr::{Device, Result, Stats};
use vaddr_caffe::{Action, Solver, TrainOptions};
use vaddr_tensor::{Context, Tensor};

use crate::nets;

/// The steps after the first `LEARNING` are measured.
const STEPS: usize = 7;
const LEARNING: usize = 4;

/// A solver with its input.
pub struct Training {
    folder: TempDir,
    solver: Solver,
}

pub struct Run {
    pub weights: Vec<u8>,
    /// The time and the counts before each step, and after the last.
    seen: Vec<(Instant, Stats)>,
}

fn write_input(folder: &Path, batch: usize, side: usize) -> Result<()> {
    let (cpu, mut random) = (Context::open("cpu")?, fastrand::Rng::with_seed(1));
    let pixels = Vec::from_iter((0..batch * 3 * side * side).map(|_| random.f32() - 0.5));
    let labels = Vec::from_iter((0..batch).map(|_| f32::from(random.u16(..1000))));
    for (name, shape, values) in
        [("data", &[batch, 3, side, side][..], &pixels), ("label", &[batch], &labels)]
    {
        Tensor::from_allocation(&cpu, shape, cpu.stream().upload(values)?)?
            .write_npy(folder.join(format!("{name}.npy")))?;
    }
    Ok(())
}

impl Training {
    pub fn new(net: &str, batch: usize, side: usize) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        write_input(folder.path(), batch, side)?;
        let settings =
            "base_lr: 0.0001 lr_policy: 'fixed' momentum: 0.9 weight_decay: 0.0005 random_seed: 1";
        let net = nets::input(batch, side) + net;
        let solver = format!(
            "{settings} max_iter: {STEPS} snapshot_after_train: false net_param {{ {net} }}"
        );
        std::fs::write(folder.path().join("solver"), solver)?;
        Ok(Self { solver: Solver::open(folder.path().join("solver"))?, folder })
    }

    pub fn run(&self, spec: &str) -> Result<Run> {
        let (device, folder) = (Device::open(spec)?, self.folder.path());
        let (mut seen, mut with_input) = (Vec::new(), TrainOptions::default());
        with_input.net.input = Some(folder.to_owned());
        let trained = self.solver.train(std::slice::from_ref(&device), with_input, |progress| {
            assert!(progress.loss.is_none_or(f32::is_finite), "equal bits would show nothing");
            // The update is still queued here, and how much of it is left depends on the budget.
            device.sync().expect("the step works");
            seen.push((Instant::now(), device.stats()));
            Action::Continue
        })?;
        trained.net.save_weights(folder.join("weights"))?;
        Ok(Run { weights: std::fs::read(folder.join("weights"))?, seen })
    }
}

impl Run {
    pub fn peak_live_bytes(&self) -> u64 {
        self.seen[STEPS].1.peak_live_bytes
    }

    pub fn step_seconds(&self) -> f64 {
        (self.seen[STEPS].0 - self.seen[LEARNING].0).as_secs_f64() / (STEPS - LEARNING) as f64
    }

    /// The growth of a count of bytes in one step, in MiB.
    pub fn step_mebibytes(&self, count: fn(Stats) -> u64) -> u64 {
        ((count(self.seen[STEPS].1) - count(self.seen[LEARNING].1)) / (STEPS - LEARNING) as u64)
            >> 20
    }
}
