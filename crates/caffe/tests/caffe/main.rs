//! The runtime on the CPU, on PoCL, on Oclgrind and on the stand-in CUDA driver.

mod data;
mod files;
mod formats;
mod gradients;
mod images;
mod launch_shapes;
mod reference;
mod snapshots;
mod teams;
mod training;

#[path = "../../../tensor/tests/tensor/devices.rs"]
mod devices;

use std::path::{Path, PathBuf};

use tempfile::TempDir;
use vaddr::{Device, Result};
use vaddr_caffe::{Action, Net, NetOptions, Phase, Solver, TrainOptions, Trained};
use vaddr_tensor::{Context, Tensor};

use devices::{assert_refused, contexts, specs};

type Arrays = Vec<(String, Vec<f32>)>;

fn cpu() -> Context {
    Context::open("cpu").unwrap()
}

fn values(arrays: Result<Vec<(String, Tensor<f32>)>>) -> Arrays {
    arrays.unwrap().into_iter().map(|(name, array)| (name, array.to_vec().unwrap())).collect()
}

fn blob(net: &Net, name: &str) -> Vec<f32> {
    values(net.blobs()).into_iter().find(|(known, _)| known == name).unwrap().1
}

#[track_caller]
fn assert_close(name: &str, found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len(), "{name}");
    for (i, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= 2e-5 + 1e-4 * expected.abs(),
            "{name}[{i}] is {found}, not {expected}"
        );
    }
}

/// A folder for a test's files. In their text, `@` stands for the folder.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    fn text(&self, name: &str, text: &str) -> PathBuf {
        self.write(name, text.replace('@', self.0.path().to_str().unwrap()))
    }

    fn net(&self, text: &str, phase: Phase, context: &Context) -> Result<Net> {
        let mut options = NetOptions::default();
        options.seed = Some(1);
        Net::open(self.text("net.prototxt", text), phase, &options, context)
    }

    fn solver(&self, net: &str, settings: &str) -> Result<Solver> {
        self.text("net.prototxt", net);
        Solver::open(self.text("solver.prototxt", &format!("net: '@/net.prototxt' {settings}")))
    }
}

fn train(solver: &Solver, specs: &[&str], options: TrainOptions<'_>) -> Result<Trained> {
    let devices: Vec<Device> = specs.iter().map(|spec| Device::open(spec).unwrap()).collect();
    solver.train(&devices, options, |_| Action::Continue)
}

fn case(name: &str) -> PathBuf {
    Path::new("tests/cases").join(name)
}

#[test]
fn the_stand_in_cuda_driver_passes_too() {
    devices::run_on_stand_in_cuda("cuda", &["reference::", "training::a_resumed", "data::dropout"]);
}

#[test]
fn oclgrind_finds_no_overrun_and_no_race() {
    devices::run_on_oclgrind(&["reference::groups", "gradients::depthwise_and_normalised"]);
}
