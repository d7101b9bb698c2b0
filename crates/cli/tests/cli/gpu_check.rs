//! The steps, the limits and the summary of the GPU bundle's `run`. The list of devices and the loader are real, and small
//! scripts stand in for the tests.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts");
const POCL_ICD: &str = "/etc/OpenCL/vendors/pocl.icd";
const PASS: &str = "echo 'test result: ok. 1 passed; 0 failed'";

/// The output of `tensor-tests` when the vendor's library does not start.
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
        ["tensor", "caffe", "cuda", "opencl"]
            .iter()
            .for_each(|it| bundle.program(&format!("{it}-tests"), PASS));
        ["cuda", "link", "net"].iter().for_each(|it| bundle.program(&format!("{it}-bench"), PASS));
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

    fn command(&self, prefix: &str) -> Command {
        let mut run = Command::new(prefix);
        run.arg(self.path("run")).env_remove("OCL_ICD_VENDORS");
        run.env("OPENCL_VENDOR_PATH", self.path("vendors"))
            .env("LD_LIBRARY_PATH", self.path("system"));
        run
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("gpu-check.log")).unwrap_or_default()
    }

    /// Runs it behind `prefix`.
    #[track_caller]
    fn assert_summary(&self, prefix: &str, code: i32, lines: &[(&str, &str)]) -> String {
        self.assert_output(self.command(prefix).output().unwrap(), code, lines)
    }

    /// Each of `lines` is the start of a line of the summary, and a later part.
    #[track_caller]
    fn assert_output(&self, output: Output, code: i32, lines: &[(&str, &str)]) -> String {
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        assert_eq!(self.log(), stdout);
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
        ("passed   CLBlast on opencl:0", ""),
        ("passed", "replay resnet18-train.csv.gz --device opencl:0,spill=on"),
        ("passed", "spill-dir="),
        ("passed   SVM on opencl:0", ""),
        ("passed", "link-bench opencl:0"),
        ("passed", "net-bench opencl:0"),
        ("NOT RUN  anything on cuda", "libcuda.so.1"),
        ("15 passed, 0 failed", "not run"),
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
        ("NOT RUN  CLBlast on opencl:0", "it is not installed"),
        ("NOT RUN  cuBLAS on cuda:0", "it is not installed"),
        ("NOT RUN  cuBLAS on cuda:1", "it is not installed"),
        ("NOT RUN  OpenCL on NVIDIA's GPU", "libnvidia-opencl.so.1"),
        ("NOT RUN  the long steps on cuda:1", "the same model as cuda:0"),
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
        ("FAILED   CLBlast on opencl:0", "status 139"),
        ("NOT RUN  part of", "no doubles"),
        ("NOT RUN  part of", "b is ignored, too slow"),
        ("FAILED", "no test matches"),
    ];
    bundle.assert_summary("env", 1, &lines);
    bundle.program("caffe-tests", "exit 101");
    bundle.assert_summary("env", 1, &[("FAILED", "caffe-tests")]);
}

#[test]
fn a_device_without_svm_is_listed_and_one_whose_svm_is_wrong_fails() {
    let (bundle, vaddr) = (Bundle::new(), env!("CARGO_BIN_EXE_vaddr"));
    let oclgrind =
        std::env::var("OCLGRIND_ICD").unwrap_or("/usr/lib/oclgrind/liboclgrind-rt-icd.so".into());
    fs::write(bundle.path("vendors/oclgrind.icd"), oclgrind).unwrap();
    bundle.program("vaddr", &format!("case $* in devices | *real) exec '{vaddr}' $*; esac"));
    bundle.assert_summary("env", 0, &[("NOT RUN  SVM on opencl:0", "needs shared virtual memory")]);
    bundle
        .program("vaddr", &format!("case $* in devices) exec '{vaddr}' $*;; *real) exit 1; esac"));
    bundle.assert_summary("env", 1, &[("FAILED   SVM on opencl:0", "status 1")]);
}

/// Runs it on the stand-in, with every limit scaled to this many seconds in all.
fn run_on_cuda(bundle: &Bundle, seconds: u64) -> Output {
    let mut run = bundle.command(&format!("{SCRIPTS}/cuda-stand-in"));
    run.args(["--seconds", &seconds.to_string()]).output().unwrap()
}

#[test]
fn a_step_that_hangs_is_stopped_and_the_rest_still_run() {
    let bundle = Bundle::with_pocl();
    bundle.program("link-bench", "[ $1 = cuda:0 ] || exit 0; trap '' TERM; echo so far; sleep 600");
    let lines = [
        ("FAILED   bin/link-bench cuda:0", "stopped after 5 s"),
        ("passed", "cuda-bench"),
        ("passed", "net-bench opencl:0"),
    ];
    let summary = bundle.assert_output(run_on_cuda(&bundle, 120), 1, &lines);
    assert!(summary.contains(" 1 failed") && bundle.log().contains("so far"), "{summary}");
}

#[test]
fn an_opencl_driver_that_hangs_costs_no_result_of_cuda() {
    let bundle = Bundle::new();
    let hangs = "int sleep(int); __attribute__((constructor)) void start(void) { sleep(600); }";
    fs::write(bundle.path("hangs.c"), hangs).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(&bundle.0).args(["-shared", "-fPIC", "hangs.c", "-o", "system/libhangs.so"]);
    assert!(cc.status().unwrap().success());
    fs::write(bundle.path("vendors/hangs.icd"), "libhangs.so").unwrap();
    let lines = [("passed", "net-bench cuda:0"), ("FAILED   bin/vaddr devices", "stopped after")];
    bundle.assert_output(run_on_cuda(&bundle, 96), 1, &lines);
}

#[test]
fn the_run_ends_in_time_when_every_step_hangs() {
    let bundle = Bundle::with_pocl();
    let lists = "[ $1 = devices ] || exec sleep 600; echo 'cuda:0 a'; echo 'opencl:0 b'";
    bundle.program("vaddr", lists);
    for name in ["link-bench", "net-bench", "tensor-tests", "caffe-tests", "opencl-tests"] {
        bundle.program(name, "exec sleep 600");
    }
    let start = Instant::now();
    let output = bundle.command("env").args(["--seconds", "10"]).output().unwrap();
    assert!(start.elapsed() < Duration::from_secs(14), "{:?}", start.elapsed());
    let lines = [
        ("FAILED", "caffe-tests"),
        ("FAILED   bin/cuda-bench --bench", "no time was left"),
        ("FAILED   bin/vaddr check --device opencl:0", "stopped after"),
    ];
    bundle.assert_output(output, 1, &lines);
}

#[test]
fn the_log_is_written_as_it_goes_and_an_interrupted_run_has_its_summary() {
    let bundle = Bundle::with_pocl();
    bundle.program("link-bench", "echo half way; exec sleep 600");
    let mut run = bundle.command("env").stdout(Stdio::piped()).spawn().unwrap();
    while !bundle.log().contains("half way") {
        assert!(run.try_wait().unwrap().is_none(), "{}", bundle.log());
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(
        Command::new("sh").args(["-c", &format!("kill {}", run.id())]).status().unwrap().success()
    );
    let lines = [("passed", "check --device opencl:0"), ("FAILED", "interrupted")];
    bundle.assert_output(run.wait_with_output().unwrap(), 1, &lines);
}

#[test]
fn nvrtc_and_cublas_are_found_in_a_toolkit_and_among_pythons_packages() {
    let bundle = Bundle::with_pocl();
    for (folder, name) in [
        ("toolkit/lib64", "libnvrtc.so.99"),
        ("toolkit/lib64", "libother.so.99"),
        ("site/nvidia/cu99/lib", "libnvrtc.so.99"),
        ("site/nvidia/cublas/lib", "libcublas.so.99"),
        ("site/nvidia/cublas/lib", "libcublasLt.so.99"),
    ] {
        fs::create_dir_all(bundle.path(folder)).unwrap();
        fs::write(bundle.path(folder).join(name), format!("{folder}/{name}\n")).unwrap();
    }
    bundle.program(
        "net-bench",
        "IFS=:; for folder in $LD_LIBRARY_PATH; do sed s/^/loads:/ $folder/*.99; done; true",
    );
    let mut run = bundle.command("env");
    run.env("CUDA_HOME", bundle.path("toolkit")).env("PYTHONPATH", bundle.path("site"));
    bundle.assert_output(run.output().unwrap(), 0, &[]);
    let log = bundle.log();
    let mut loaded = Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix("loads:")));
    loaded.sort();
    let expected = [
        "site/nvidia/cublas/lib/libcublas.so.99",
        "site/nvidia/cublas/lib/libcublasLt.so.99",
        "toolkit/lib64/libnvrtc.so.99",
    ];
    assert_eq!(loaded, expected);
}
