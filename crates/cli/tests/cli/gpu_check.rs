//! The summary of the GPU bundle's `run`. The list of devices and the loader are real, and small
//! scripts stand in for the tests.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts");
const POCL_ICD: &str = "/etc/OpenCL/vendors/pocl.icd";
const PASS: &str = "echo 'test result: ok. 1 passed; 0 failed'";

/// What `tensor-tests` prints when the vendor's library does not start.
const NO_LIBRARY: &str = "case $1 in --exact)
    echo 'ClBlast cannot start on device 1 (opencl:0): it is not installed'
    exit 101
esac";

struct Bundle(TempDir);

fn system_library(name: &str) -> PathBuf {
    let found = Command::new("cc").arg(format!("-print-file-name={name}")).output().unwrap();
    String::from_utf8(found.stdout).unwrap().trim().into()
}

impl Bundle {
    /// Every test passes, and no driver is registered.
    fn new() -> Self {
        let bundle = Self(TempDir::new().unwrap());
        for folder in ["bin", "lib/loader", "vendors", "system"] {
            fs::create_dir_all(bundle.path(folder)).unwrap();
        }
        symlink(Path::new(SCRIPTS).join("gpu-check-run"), bundle.path("run")).unwrap();
        symlink(system_library("libOpenCL.so.1"), bundle.path("lib/loader/libOpenCL.so.1"))
            .unwrap();
        let vaddr = env!("CARGO_BIN_EXE_vaddr");
        bundle.program("vaddr", &format!("[ $1 != devices ] || exec '{vaddr}' devices"));
        for name in ["tensor-tests", "caffe-tests", "cuda-tests", "cuda-bench"] {
            bundle.program(name, PASS);
        }
        // This machine's own NVIDIA drivers, if it has any, are hidden behind files that do not load.
        for name in ["libcuda.so", "libcuda.so.1", "libnvidia-opencl.so.1"] {
            fs::write(bundle.path("system").join(name), "").unwrap();
        }
        bundle
    }

    fn with_pocl() -> Self {
        let bundle = Self::new();
        fs::copy(POCL_ICD, bundle.path("vendors/pocl.icd")).unwrap();
        bundle
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A shell writes it, since a file that another test's child holds open cannot be run.
    fn program(&self, name: &str, script: &str) {
        let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
        let mut shell = Command::new("sh");
        shell.args(["-c", write]).arg(self.path("bin").join(name)).arg(script);
        assert!(shell.status().unwrap().success());
    }

    /// An empty library that depends on PoCL offers PoCL's functions under NVIDIA's name.
    fn add_unregistered_nvidia_driver(&self) {
        let pocl = system_library(fs::read_to_string(POCL_ICD).unwrap().trim());
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-Wl,--no-as-needed"]).arg(pocl);
        cc.arg("-o").arg(self.path("system/libnvidia-opencl.so.1"));
        assert!(cc.status().unwrap().success());
    }

    /// Runs it behind `prefix`. Each of `lines` is the start of a line of the summary, and a later part.
    #[track_caller]
    fn assert_summary(&self, prefix: &str, code: i32, lines: &[(&str, &str)]) -> String {
        let mut run = Command::new(prefix);
        run.arg(self.path("run")).env_remove("OCL_ICD_VENDORS");
        run.env("OPENCL_VENDOR_PATH", self.path("vendors"));
        let output = run.env("LD_LIBRARY_PATH", self.path("system")).output().unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        let summary = stdout.split_once("\nSummary\n").unwrap().1;
        for (start, part) in lines {
            let is_it = |line: &str| line.starts_with(start) && line.contains(part);
            assert!(summary.lines().any(is_it), "no `{start}` with `{part}` in:\n{summary}");
        }
        summary.to_owned()
    }
}

#[test]
fn a_working_driver_passes_and_the_absent_kinds_are_listed() {
    let lines = [
        ("device   opencl:0", "Portable Computing Language"),
        ("passed   CLBlast starts on opencl:0", ""),
        ("NOT RUN  anything on cuda", "libcuda.so.1"),
        ("6 passed, 0 failed", "not run"),
    ];
    let summary = Bundle::with_pocl().assert_summary("env", 0, &lines);
    assert!(!summary.contains("NOT RUN  anything on opencl") && !summary.contains("NVIDIA"));
}

#[test]
fn a_machine_without_a_device_fails() {
    let lines = [
        ("NOT RUN  anything on opencl", "no OpenCL driver is installed"),
        ("FAILED", "no CUDA or OpenCL device"),
    ];
    Bundle::new().assert_summary("env", 1, &lines);
}

#[test]
fn a_driver_that_does_not_load_is_listed_alone_or_beside_another() {
    for (bundle, code) in [(Bundle::new(), 1), (Bundle::with_pocl(), 0)] {
        fs::write(bundle.path("vendors/gpu.icd"), "libremoved.so\n").unwrap();
        bundle.assert_summary("env", code, &[("NOT RUN", "gpu.icd failed to load: libremoved.so")]);
    }
}

#[test]
fn the_bundles_loader_replaces_one_that_does_not_load() {
    let bundle = Bundle::with_pocl();
    for name in ["system/libOpenCL.so.1", "system/libOpenCL.so"] {
        fs::write(bundle.path(name), "").unwrap();
    }
    bundle.assert_summary("env", 0, &[("passed", "--device opencl:0")]);
}

#[test]
fn nvidias_driver_is_found_without_an_icd_file() {
    let bundle = Bundle::new();
    bundle.add_unregistered_nvidia_driver();
    bundle.assert_summary("env", 0, &[("passed", "--device opencl:0")]);
}

#[test]
fn a_vendor_library_that_does_not_start_is_listed_for_each_device() {
    let bundle = Bundle::with_pocl();
    bundle.program("tensor-tests", NO_LIBRARY);
    let lines = [
        ("NOT RUN  CLBlast on opencl:0: it is not installed", ""),
        ("NOT RUN  cuBLAS on cuda:0: it is not installed", ""),
        ("NOT RUN  cuBLAS on cuda:1: it is not installed", ""),
        ("NOT RUN  OpenCL on NVIDIA's GPU", "libnvidia-opencl.so.1"),
        ("passed", "cuda-bench"),
    ];
    bundle.assert_summary(&format!("{SCRIPTS}/cuda-stand-in"), 0, &lines);
}

#[test]
fn crashes_empty_filters_and_parts_that_were_left_out_are_listed() {
    let bundle = Bundle::with_pocl();
    let leaves_out = "echo 'test a ... NOT RUN: no doubles'; echo 'test b ... ignored, too slow'";
    bundle.program("tensor-tests", &format!("[ $1 != --exact ] || exit 139; {leaves_out}"));
    bundle.program("caffe-tests", "echo 'running 0 tests'");
    let lines = [
        ("FAILED   CLBlast on opencl:0", "the_vendor_library_starts"),
        ("NOT RUN  part of", "no doubles"),
        ("NOT RUN  part of", "b is ignored, too slow"),
        ("FAILED", "no test matches"),
    ];
    bundle.assert_summary("env", 1, &lines);
    bundle.program("caffe-tests", "exit 101");
    bundle.assert_summary("env", 1, &[("FAILED", "caffe-tests")]);
}
