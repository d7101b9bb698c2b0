//! The library on real OpenCL drivers. A missing driver is a failure; `scripts/test` installs them.

#[path = "../common/mod.rs"]
mod common;
#[path = "../kernel_forms/mod.rs"]
mod kernel_forms;

mod builds;
mod faults;
mod loading;
mod pieces;
mod pocl;
mod portable;
mod svm;

use std::ffi::OsStr;
use std::process::{Command, Output};

use vaddr::Device;

const POCL: &str = "Portable Computing Language";

/// Set in a child process, to the driver that it must find.
const CHILD_DRIVER: &str = "VADDR_TEST_DRIVER";

fn is_child() -> bool {
    std::env::var_os(CHILD_DRIVER).is_some()
}

/// The specs of the driver under test, whatever other drivers the machine has.
fn specs() -> Vec<String> {
    let driver = std::env::var(CHILD_DRIVER).unwrap_or(POCL.to_owned());
    let listing = vaddr::devices().into_iter().find(|listing| listing.kind == "opencl").unwrap();
    let all = listing.devices.expect("these tests need OpenCL; run scripts/test");
    let ours = all.into_iter().filter(|device| device.properties.driver.starts_with(&driver));
    let specs: Vec<String> = ours.map(|device| device.spec).collect();
    assert!(!specs.is_empty(), "there is no device of {driver}; run scripts/test");
    specs
}

/// The GPU bundle names the device.
fn try_open(options: &str) -> vaddr::Result<Device> {
    let spec = std::env::var("VADDR_TEST_DEVICE").unwrap_or_else(|_| specs().remove(0));
    Device::open(&format!("{spec},{options}"))
}

fn open(options: &str) -> Device {
    try_open(options).unwrap()
}

/// Runs the tests that match `filter` in a new process, since drivers read their settings once.
fn run_child(filter: &str, driver: &str, env: &[(&str, &OsStr)]) -> Output {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args([filter, "--test-threads=1"]).env(CHILD_DRIVER, driver).envs(env.iter().copied());
    let output = child.output().unwrap();
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{}\n{stdout}\n{stderr}", output.status);
    assert!(!stdout.contains("running 0 tests"), "no test matches {filter}");
    output
}

/// Runs the calling test's `body` in a new process, on PoCL with these settings.
fn in_child(env: &[(&str, &OsStr)], body: impl FnOnce()) {
    if is_child() {
        return body();
    }
    run_child(std::thread::current().name().expect("tests run on named threads"), POCL, env);
}

/// Runs tests on Oclgrind, and returns its reports. Oclgrind prints them, and lets the calls succeed.
fn on_oclgrind(filter: &str) -> String {
    let library = std::env::var_os("OCLGRIND_ICD")
        .unwrap_or("/usr/lib/oclgrind/liboclgrind-rt-icd.so".into());
    let env = [("OCL_ICD_VENDORS", &*library), ("OCLGRIND_DATA_RACES", "1".as_ref())];
    let output = run_child(filter, "Oclgrind", &env);
    // Not `OCLGRIND_LOG`: each new context would empty that file.
    let stderr = String::from_utf8_lossy(&output.stderr);
    // The compiler's "2 warnings generated." is about a test's own odd source.
    stderr.lines().filter(|line| !line.ends_with(" generated.")).collect::<Vec<_>>().join("\n")
}

#[test]
fn oclgrind_passes_the_same_tests_and_reports_nothing() {
    assert_eq!(on_oclgrind("portable::"), "");
}

#[test]
fn oclgrind_sees_an_overrun_with_the_pool_off() {
    if !is_child() {
        let log = on_oclgrind("oclgrind_sees_an_overrun");
        return assert!(log.contains("Invalid write of size 1"), "{log}");
    }
    let device = open("pool=off");
    let (stream, add) = (device.stream().unwrap(), common::add_kernel(&device).unwrap());
    let x = device.allocate::<u8>(10).unwrap();
    // SAFETY: Oclgrind only simulates the kernel, and stops the write that is out of bounds.
    unsafe { stream.launch(&add, 8, (1u8, &x + 3)) }.unwrap();
    stream.sync().unwrap();
}

#[test]
fn oclgrind_has_no_real_pointers_and_says_why() {
    if !is_child() {
        return assert_eq!(on_oclgrind("oclgrind_has_no_real_pointers"), "");
    }
    common::assert_refused(
        try_open("pointers=real"),
        vaddr::ErrorKind::Unsupported,
        "shared virtual memory",
    );
}
