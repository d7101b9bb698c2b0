//! The CUDA backend. Each test starts itself again behind the stand-in driver, with the real NVRTC.
//! On a GPU, `scripts/gpu-check` runs those in `any_driver` on the real one.

#![cfg(feature = "cuda")]

#[path = "../common/mod.rs"]
mod common;
#[path = "../kernel_forms/cpp.rs"]
mod cpp_forms;
#[path = "../kernel_forms/mod.rs"]
mod kernel_forms;

mod any_driver;
mod nvrtc;
mod repository;
mod stand_in;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use vaddr::{Device, Stream};

/// Set to `stand-in` in a child process, or to `hardware` by the GPU bundle.
const DRIVER: &str = "VADDR_TEST_CUDA";

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn is_on_hardware() -> bool {
    std::env::var(DRIVER).is_ok_and(|driver| driver == "hardware")
}

/// A file of the wheels that `scripts/cuda-stand-in` has unpacked. Only a child process knows it.
fn wheels(path: &str) -> PathBuf {
    Path::new(&std::env::var_os("VADDR_STAND_IN").unwrap()).with_file_name("wheels").join(path)
}

/// Runs the calling test again, behind the stand-in and these words of a command.
fn start_again(prefix: &[&str]) -> Output {
    let test = std::thread::current().name().expect("tests run on named threads").to_owned();
    let mut child = Command::new(format!("{ROOT}/scripts/cuda-stand-in"));
    child.args(prefix).arg(std::env::current_exe().unwrap()).args([
        &test,
        "--exact",
        "--nocapture",
    ]);
    child.env(DRIVER, "stand-in").output().unwrap()
}

/// Runs `body` in a process that has a driver. `prefix` is as for [`start_again`].
fn with_driver_behind(prefix: &[&str], body: impl FnOnce()) {
    if std::env::var_os(DRIVER).is_some() {
        return body();
    }
    let Output { status, stdout, stderr } = start_again(prefix);
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert!(status.success() && stdout.contains(" 1 passed"), "{status}\n{stdout}\n{stderr}");
    assert!(!stderr.contains("NVRTC warned"), "{stderr}");
}

fn with_driver(body: impl FnOnce()) {
    with_driver_behind(&[], body);
}

fn try_open(options: &str) -> vaddr::Result<Device> {
    Device::open(&format!("cuda,{options}"))
}

fn open() -> (Device, Stream) {
    let stream = try_open("").unwrap().stream().unwrap();
    (stream.device().clone(), stream)
}
