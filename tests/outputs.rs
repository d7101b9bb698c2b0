//! The files of `log=`, `trace=` and `report=`, when processes share a path or exit with a device open. Each test starts itself
//! again as the program.
#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, waitpid};
use tempfile::TempDir;
use vaddr::{Allocation, Device, Request};

unsafe extern "C" {
    fn fork() -> c_int;
    fn signal(number: c_int, handler: extern "C" fn(c_int)) -> usize;
    safe fn raise(number: c_int) -> c_int;
    safe fn atexit(handler: extern "C" fn()) -> c_int;
    safe fn exit(status: c_int) -> !;
}

const BOTH: &str = "log=run.csv,report=run.json";

/// The word that a child process was started with. The test itself has none.
fn role() -> Option<String> {
    std::env::var("VADDR_TEST_ROLE").ok()
}

/// The calling test as a program in `folder`, which inherits no rank.
fn program(folder: &TempDir, options: &str, role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env_clear().env("VADDR_OPTIONS", options).env("VADDR_TEST_ROLE", role);
    command.current_dir(folder).stdin(Stdio::null()).stdout(Stdio::null());
    command
}

#[track_caller]
fn run(command: &mut Command) -> u32 {
    let mut child = command.spawn().unwrap();
    assert!(child.wait().unwrap().success());
    child.id()
}

/// Opens a device, and loses an allocation whose size tells the writer.
fn leak(len_bytes: u64) -> Device {
    let device = Device::open("cpu").unwrap();
    device.allocate_raw(Request::bytes(len_bytes)).unwrap();
    device
}

/// The sizes that a whole report lists as leaks, or that a log of whole rows allocates.
fn sizes_in(path: &Path) -> Vec<u64> {
    let text = fs::read_to_string(path).unwrap();
    if path.extension().unwrap() == "json" {
        let report: serde_json::Value = serde_json::from_str(&text).unwrap();
        let leaks = report["leaks"].as_array().unwrap();
        return leaks.iter().map(|leak| leak["len_bytes"].as_u64().unwrap()).collect();
    }
    let rows = text.strip_prefix("Thread,Time,Action,Pointer,Size,Stream\n").unwrap();
    assert!(rows.split_inclusive('\n').all(|row| row.ends_with(",0x0\n")));
    let allocations = rows.lines().filter(|row| row.contains(",allocate,"));
    allocations.map(|row| row.split(',').nth(4).unwrap().parse().unwrap()).collect()
}

fn files(folder: &TempDir) -> BTreeMap<String, Vec<u64>> {
    let entries = folder.path().read_dir().unwrap().map(Result::unwrap);
    entries.map(|it| (it.file_name().into_string().unwrap(), sizes_in(&it.path()))).collect()
}

/// The folder has a log and a report for each stem, with that one size, and nothing else.
#[track_caller]
fn assert_files(folder: &TempDir, stems: &[(&str, u64)]) {
    let both = |&(stem, size): &(&str, u64)| {
        ["csv", "json"].map(|extension| (format!("{stem}.{extension}"), vec![size]))
    };
    assert_eq!(files(folder), stems.iter().flat_map(both).collect());
}

/// Leaks the role's number of bytes, and keeps the device until its input ends.
fn leak_and_wait(role: &str) {
    let _device = leak(role.parse().unwrap());
    println!("is open");
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

fn start_waiting(folder: &TempDir, len_bytes: u64) -> Child {
    let mut command = program(folder, BOTH, &len_bytes.to_string());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}

fn wait_until_open(child: &mut Child) {
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("is open")));
}

#[test]
fn a_process_beside_another_adds_its_id_and_a_later_one_keeps_what_was_there() {
    if let Some(role) = role() {
        return leak_and_wait(&role);
    }
    let folder = TempDir::new().unwrap();
    let mut first = start_waiting(&folder, 1);
    wait_until_open(&mut first);
    let beside = format!("run.pid{}", run(&mut program(&folder, BOTH, "2")));
    assert!(first.wait().unwrap().success());
    assert_files(&folder, &[("run", 1), (&beside, 2)]);

    for role in ["3", "4"] {
        run(&mut program(&folder, BOTH, role));
    }
    assert_files(&folder, &[("run", 4), ("run.old1", 1), ("run.old2", 3), (&beside, 2)]);
}

#[test]
fn processes_that_start_and_end_in_any_order_lose_nothing() {
    if let Some(role) = role() {
        return leak_and_wait(&role);
    }
    let folder = TempDir::new().unwrap();
    let start = |size: u64| program(&folder, BOTH, &size.to_string()).spawn().unwrap();
    for mut child in Vec::from_iter((1..=24).map(start)) {
        assert!(child.wait().unwrap().success());
    }
    let mut sizes = Vec::from_iter(files(&folder).into_values());
    sizes.sort();
    assert_eq!(sizes, Vec::from_iter((1..=24).flat_map(|size| [[size]; 2])));
}

#[test]
fn paths_take_the_process_id_and_the_rank_of_the_innermost_launcher() {
    if role().is_some() {
        return drop(leak(9));
    }
    for (variables, rank) in [
        (&[][..], 0),
        (&[("SLURM_PROCID", "12")], 12),
        (&[("PMI_RANK", "3")], 3),
        (&[("PMIX_RANK", "4"), ("RANK", "../high")], 4),
        (&[("SLURM_PROCID", "0"), ("OMPI_COMM_WORLD_RANK", "5")], 5),
        (&[("SLURM_PROCID", "1"), ("PMIX_RANK", "1"), ("RANK", "6")], 6),
    ] {
        let folder = TempDir::new().unwrap();
        let options = "log={rank}-{pid}-{rank}{x}.csv,report={rank}-{pid}-{rank}{x}.json";
        let id = run(program(&folder, options, "").envs(variables.iter().copied()));
        assert_files(&folder, &[(&format!("{rank}-{id}-{rank}{{x}}"), 9)]);
    }
}

#[test]
fn a_link_is_written_through_and_a_descriptor_is_added_to() {
    if let Some(role) = role() {
        return drop(leak(role.parse().unwrap()));
    }
    let (folder, elsewhere) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let [target, errors] = ["target.csv", "errors"].map(|name| elsewhere.path().join(name));
    std::os::unix::fs::symlink(&target, folder.path().join("run.csv")).unwrap();
    for role in ["1", "2"] {
        let errors = fs::File::options().append(true).create(true).open(&errors).unwrap();
        run(program(&folder, "log=run.csv,report=/dev/stderr", role).stderr(errors));
    }
    assert_eq!(
        files(&folder),
        [("run.csv".into(), vec![2]), ("run.old1.csv".into(), vec![1])].into()
    );
    assert_eq!(sizes_in(&target), [2]);
    assert_eq!(fs::read_to_string(errors).unwrap().matches("\"leaks\"").count(), 2);
}

#[test]
fn every_way_to_exit_writes_the_report_of_each_open_device() {
    if let Some(role) = role() {
        static KEPT: Mutex<Option<Device>> = Mutex::new(None);
        *KEPT.lock().unwrap() = Some(leak(1));
        std::mem::forget(leak(2));
        drop(leak(3));
        match &*role {
            "return" => return,
            "rust" => std::process::exit(7),
            "c" => exit(7),
            _ => panic!("the test fails, and its program returns from main"),
        }
    }
    for (role, code) in [("return", 0), ("rust", 7), ("c", 7), ("panic", 101)] {
        let folder = TempDir::new().unwrap();
        let status = program(&folder, BOTH, role).stderr(Stdio::null()).status().unwrap();
        assert_eq!(status.code(), Some(code));
        assert_files(&folder, &[("run", 1), ("run.dev2", 2), ("run.dev3", 3)]);
    }
}

#[test]
fn memory_that_an_exit_handler_frees_is_no_leak() {
    if role().is_some() {
        static FREED: Mutex<Option<Allocation<u8>>> = Mutex::new(None);
        extern "C" fn free() {
            FREED.lock().unwrap().take();
        }
        // Handlers run newest first, so this one would follow any that opening the device adds.
        assert_eq!(atexit(free), 0);
        let device = leak(1);
        *FREED.lock().unwrap() = Some(device.allocate(2).unwrap());
        return std::mem::forget(device);
    }
    let folder = TempDir::new().unwrap();
    run(&mut program(&folder, BOTH, ""));
    assert_eq!(
        files(&folder),
        [("run.csv".into(), vec![1, 2]), ("run.json".into(), vec![1])].into()
    );
}

#[test]
fn a_forked_child_writes_its_own_files_and_leaves_its_parents() {
    if role().is_some() {
        let device = Device::open("cpu").unwrap();
        // SAFETY: the only other thread waits for this test, and holds no lock.
        let child = unsafe { fork() };
        if child == 0 {
            let _own = leak(2);
            exit(0);
        }
        waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap();
        device.allocate_raw(Request::bytes(1)).unwrap();
        eprint!("{child}");
        exit(0);
    }
    let folder = TempDir::new().unwrap();
    let child = String::from_utf8(program(&folder, BOTH, "").output().unwrap().stderr).unwrap();
    assert_files(&folder, &[("run", 1), (&format!("run.pid{child}"), 2)]);
}

#[test]
fn threads_that_allocate_or_close_during_exit_leave_whole_files() {
    const LAST: u64 = 1000;
    if role().is_some() {
        let (device, closing) = (leak(1), leak(2));
        for _ in 0..3 {
            let stream = device.stream().unwrap();
            std::thread::spawn(move || {
                loop {
                    drop(stream.allocate::<u8>(64).unwrap());
                }
            });
        }
        std::thread::sleep(Duration::from_millis(10));
        device.allocate_raw(Request::bytes(LAST)).unwrap();
        std::thread::spawn(|| drop(closing));
        exit(0);
    }
    for options in [BOTH, "report=run.json"].repeat(10) {
        let folder = TempDir::new().unwrap();
        run(&mut program(&folder, options, ""));
        let files = files(&folder);
        assert_eq!(files.len(), 2 * options.split(',').count());
        for (name, mut sizes) in files {
            sizes.retain(|&size| size != 64);
            sizes.sort();
            assert_eq!(sizes, if name.contains("dev2") { &[2][..] } else { &[1, LAST] }, "{name}");
        }
    }
}

/// The host's allocator, which can raise a signal from inside a call of the library.
struct Interrupting;

thread_local! {
    /// The number of allocations that this thread makes before the signal.
    static COUNTDOWN: std::cell::Cell<Option<u32>> = const { std::cell::Cell::new(None) };
}

const SIGINT: c_int = 2;

// SAFETY: all memory is the system allocator's.
unsafe impl std::alloc::GlobalAlloc for Interrupting {
    unsafe fn alloc(&self, layout: std::alloc::Layout) -> *mut u8 {
        if COUNTDOWN.replace(COUNTDOWN.get().and_then(|left| left.checked_sub(1))) == Some(0) {
            raise(SIGINT);
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { std::alloc::System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: std::alloc::Layout) {
        // SAFETY: as above.
        unsafe { std::alloc::System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Interrupting = Interrupting;

#[test]
fn exit_from_a_signal_handler_under_the_heap_lock_does_not_hang() {
    if role().is_some() {
        extern "C" fn on_signal(_: c_int) {
            exit(7)
        }
        // SAFETY: the signal comes only from `Interrupting`, outside the C library.
        unsafe { signal(SIGINT, on_signal) };
        let device = leak(1);
        // A report's first allocation is made under the lock.
        COUNTDOWN.set(Some(0));
        device.report();
        return;
    }
    let output = program(&TempDir::new().unwrap(), "report=run.json", "").output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("in the middle of a call"),
        "{output:?}"
    );
}

#[test]
fn a_trace_is_valid_however_the_process_ends() {
    if let Some(role) = role() {
        let stream = leak(5).stream().unwrap();
        let x = stream.upload(&[1u8; 3]).unwrap();
        stream.fill(&x, 2, 3).unwrap();
        // SIGKILL.
        _ = if role == "killed" { raise(9) } else { exit(0) };
    }
    for (role, path) in
        [("killed", "run-{rank}.json"), ("exit", "run-{rank}.json"), ("exit", "/dev/stderr")]
    {
        let folder = TempDir::new().unwrap();
        let piped = program(&folder, &format!("trace={path}"), role).output().unwrap().stderr;
        let text = if path == "/dev/stderr" {
            piped
        } else {
            fs::read(folder.path().join("run-0.json")).unwrap()
        };
        let events: Vec<serde_json::Value> = serde_json::from_slice(&text).unwrap();
        let has = |category: &str, name: &str| {
            events.iter().any(|it| it["cat"] == category && it["name"] == name)
        };
        assert!(has("transfer", "write") && has("call", "fill"), "{role}: {events:?}");
        assert_eq!(has("device", "close"), role == "exit");
    }
}
