//! Chooses the devices that tests run on. The Caffe runtime's tests use this too.

use std::process::Command;

use vaddr::{ErrorKind, Result};
use vaddr_tensor::Context;

/// Names the one device to test, in a child process or in the GPU bundle.
const DEVICE: &str = "VADDR_TEST_DEVICE";

pub fn specs() -> Vec<String> {
    std::env::var(DEVICE).map_or(vec!["cpu".into(), "opencl".into()], |spec| vec![spec])
}

pub fn contexts() -> impl Iterator<Item = Context> {
    specs().into_iter().map(|spec| Context::open(&spec).unwrap())
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, naming: &[&str]) {
    let Err(error) = result else { panic!("expected {kind:?}, but it succeeded") };
    assert_eq!(error.kind(), kind, "{error}");
    naming
        .iter()
        .for_each(|name| assert!(error.to_string().contains(name), "`{error}` lacks `{name}`"));
}

/// Runs the tests that match `filters` again on `spec`, behind the command `prefix`. Returns stderr.
fn run_again(prefix: &[&str], spec: &str, filters: &[&str]) -> String {
    let mut child = Command::new(prefix[0]);
    child
        .args(&prefix[1..])
        .arg(std::env::current_exe().unwrap())
        .args(filters)
        .arg("--test-threads=1");
    let output = child.env(DEVICE, spec).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success() && !stdout.contains(" 0 passed"), "{stdout}\n{stderr}");
    stderr
}

pub fn run_on_stand_in_cuda(spec: &str, filters: &[&str]) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/cuda-stand-in");
    run_again(&[script], spec, filters);
}

/// Fails if Oclgrind reports anything.
pub fn run_on_oclgrind(filters: &[&str]) {
    let library =
        std::env::var("OCLGRIND_ICD").unwrap_or("/usr/lib/oclgrind/liboclgrind-rt-icd.so".into());
    let prefix = ["env", &format!("OCL_ICD_VENDORS={library}"), "OCLGRIND_DATA_RACES=1"];
    let reports = run_again(&prefix, "opencl,pool=off", filters);
    assert_eq!(
        reports.lines().filter(|line| !line.ends_with(" generated.")).collect::<Vec<_>>(),
        [""; 0]
    );
}
