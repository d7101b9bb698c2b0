//! `spill-dir`: which bytes go to the folder, its file, and a disk that is full.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};
use vaddr::{Allocation, Arg, Device, ErrorKind, Result, Stream};
use vaddr_testkit::Sim;

use crate::common::files::Files;
use crate::common::{add_kernel, assert_refused, bring_back, items};

const LEN: usize = 128 << 10;

/// Each has room for four tensors, and the host for three more beside its ring.
fn streams(files: &Files) -> [Stream; 2] {
    streams_with(files, "512KiB")
}

fn streams_with(files: &Files, host_budget: &str) -> [Stream; 2] {
    let options = format!("budget=512KiB,spill=on,host-budget={host_budget},spill-dir=FOLDER");
    let options = files.options(&options);
    let devices =
        [Device::open(&format!("cpu,pointers=pseudo,{options}")), Sim::new().open(&options)];
    devices.map(|device| device.unwrap().stream().unwrap())
}

fn tensor(stream: &Stream, value: u8) -> Result<Allocation<u8>> {
    stream.upload(&vec![value; LEN])
}

fn assert_values(stream: &Stream, tensors: &[Allocation<u8>]) {
    for (value, x) in tensors.iter().enumerate() {
        assert!(stream.read_vec(x, LEN).unwrap() == vec![value as u8; LEN], "tensor {value}");
    }
}

/// Runs the calling test again in a process of its own, and returns what that wrote to its standard error. `None` there.
fn in_own_process() -> Option<String> {
    if std::env::var_os("VADDR_TEST_CHILD").is_some() {
        return None;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args([std::thread::current().name().unwrap(), "--exact"]).env("VADDR_TEST_CHILD", "1");
    let output = child.output().unwrap();
    let [printed, warned] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(printed.contains(" 1 passed"), "{}\n{printed}\n{warned}", output.status);
    Some(warned)
}

#[test]
fn a_folder_that_cannot_be_used_is_refused_at_open() {
    let files = Files::new();
    let open = |options: &str| Sim::new().open(&files.options(options));
    files.create("plain", b"");
    fs::create_dir(files.path().join("locked")).unwrap();
    fs::set_permissions(files.path().join("locked"), Permissions::from_mode(0o555)).unwrap();
    for (name, cause) in
        [("gone", "No such file"), ("plain", "Not a directory"), ("locked", "it is read-only")]
    {
        let refused = open(&format!("spill=on,spill-dir=FOLDER/{name}"));
        assert_refused(refused, ErrorKind::Io, &files.options(&format!("FOLDER/{name}: {cause}")));
    }
    assert_refused(open("spill-dir=FOLDER"), ErrorKind::InvalidInput, "needs spill=on");
}

#[test]
fn a_folder_in_memory_gets_a_warning() {
    match in_own_process() {
        Some(warned) => assert!(warned.contains("spill-dir /dev/shm lies in memory"), "{warned}"),
        None => drop(Sim::new().open("spill=on,spill-dir=/dev/shm").unwrap()),
    }
}

#[test]
fn the_file_is_private_has_no_name_and_reuses_its_space() {
    let files = Files::new();
    for (index, stream) in streams(&files).iter().enumerate() {
        for _ in 0..20 {
            let tensors = Vec::from_iter((0..16).map(|value| tensor(stream, value).unwrap()));
            tensors.iter().for_each(|x| bring_back(stream, x));
            assert_values(stream, &tensors);
            let stats = stream.device().stats();
            assert!(
                stats.host_bytes <= 512 << 10 && stats.folder_bytes >= 9 * LEN as u64,
                "{stats:?}"
            );
        }
        let sizes = || {
            let all = files.open_files().into_iter().map(|link| link.metadata().unwrap());
            let private = all.inspect(|it| assert_eq!((it.mode() & 0o777, it.nlink()), (0o600, 0)));
            Vec::from_iter(private.map(|it| it.len()))
        };
        let disk_bytes = stream.device().stats().disk_bytes;
        assert!(sizes().contains(&disk_bytes) && disk_bytes <= 17 * LEN as u64, "device {index}");
        stream.device().trim().unwrap();
        assert_eq!((sizes(), fs::read_dir(files.path()).unwrap().count()), (vec![0, 0], 0));
    }
    assert!(files.open_files().is_empty());
}

#[test]
fn nothing_is_written_while_the_host_has_room() {
    for stream in streams_with(&Files::new(), "2MiB") {
        let tensors = Vec::from_iter((0..6).map(|value| tensor(&stream, value).unwrap()));
        (0..30).for_each(|turn| bring_back(&stream, &tensors[turn % 6]));
        let stats = stream.device().stats();
        assert_eq!(
            (stats.disk_bytes, stats.file_written_bytes, stats.restored_bytes > 0),
            (0, 0, true)
        );
    }
}

#[test]
fn memory_that_is_only_read_is_written_once() {
    for stream in streams(&Files::new()) {
        let tensors = Vec::from_iter((0..16).map(|value| tensor(&stream, value).unwrap()));
        (0..50 * 16).for_each(|turn| bring_back(&stream, &tensors[turn % 16]));
        assert!(stream.device().stats().file_written_bytes <= 16 * LEN as u64);
        assert_values(&stream, &tensors);
    }
}

#[test]
fn the_host_keeps_what_is_needed_soonest() {
    let files = Files::new();
    for stream in streams_with(&files, "1MiB") {
        let (device, add) = (stream.device(), add_kernel(stream.device()).unwrap());
        let tensors = Vec::from_iter((0..26).map(|value| tensor(&stream, value).unwrap()));
        // Six tensors take turns, and one of the others is used after each five rounds.
        let round = |cold: usize| {
            for index in (0..30).map(|turn| turn % 6).chain([6 + cold % 20]) {
                // SAFETY: there is a byte for each work-item.
                unsafe { stream.launch(&add, items(1), (0u8, &tensors[index])) }.unwrap();
            }
        };
        (0..60).for_each(round);
        let before = device.stats();
        (0..40).for_each(round);
        let [from_file, restored] = [
            device.stats().file_read_bytes - before.file_read_bytes,
            device.stats().restored_bytes - before.restored_bytes,
        ]
        .map(|it| it / LEN as u64);
        assert!(from_file <= 2 * 40 && restored >= 8 * 40, "{from_file} of {restored} on {device}");
        assert_values(&stream, &tensors);
    }
}

#[test]
fn a_full_disk_is_a_shortage_that_names_the_folder_and_loses_nothing() {
    if in_own_process().is_some() {
        return;
    }
    // SIGXFSZ would end the process if the library passed this limit.
    let limit = |current| setrlimit(Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    let files = Files::new();
    let name = files.options("spill-dir FOLDER");
    for stream in streams(&files) {
        limit(Some(8 * LEN as u64));
        let mut tensors = Vec::new();
        let refused = loop {
            match tensor(&stream, tensors.len() as u8) {
                Ok(x) => tensors.push(x),
                refused => break refused,
            }
        };
        assert_refused(refused, ErrorKind::OutOfMemory, &name);
        assert!((14..=15).contains(&tensors.len()), "{} tensors", tensors.len());
        assert_values(&stream, &tensors);

        // A write of several commands is refused before its first.
        let flat = stream.device().reserve::<u8>(8 * LEN).unwrap();
        assert_refused(stream.fill(&flat, 1, 8 * LEN), ErrorKind::OutOfMemory, &name);
        assert!(stream.read_vec(&flat, 8 * LEN).unwrap() == vec![0; 8 * LEN]);

        tensors.truncate(12);
        tensors.iter().chain(&tensors).for_each(|x| bring_back(&stream, x));
        limit(None);
        stream.fill(&flat, 1, 8 * LEN).unwrap();
        let add = add_kernel(stream.device()).unwrap();
        // SAFETY: there is a byte for each work-item.
        unsafe { stream.launch(&add, items(1), (1u8, Arg::writes(&flat, 1))) }.unwrap();
        assert_eq!(stream.read_vec(&flat, 2).unwrap(), [2, 1]);
        assert_values(&stream, &tensors);
    }
}

#[test]
fn a_long_write_asks_the_disk_for_just_the_space_that_it_lacks() {
    if in_own_process().is_some() {
        return;
    }
    let limit = |current| setrlimit(Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    let files = Files::new();
    for stream in streams_with(&files, "0") {
        limit(Some(18 * LEN as u64));
        // A fill of spilled memory is only remembered, so its space in the folder goes to the next allocation.
        let x = stream.device().reserve::<u8>(16 * LEN).unwrap();
        stream.write(&x, &vec![1; 16 * LEN]).and_then(|()| stream.fill(&x, 2, 16 * LEN)).unwrap();
        let _others = Vec::from_iter((0..12).map(|value| tensor(&stream, value).unwrap()));
        assert_refused(stream.write(&x, &vec![3; 16 * LEN]), ErrorKind::OutOfMemory, "spill-dir");
        assert!(stream.read_vec(&x, 16 * LEN).unwrap() == vec![2; 16 * LEN]);
    }
    limit(Some(0));
    for stream in streams_with(&files, "512KiB") {
        stream.write(&stream.device().reserve::<u8>(3 * LEN).unwrap(), &vec![1; 3 * LEN]).unwrap();
    }
    limit(None);
}

#[test]
fn a_trace_shows_the_files() {
    let files = Files::new();
    let options = "cpu,pointers=pseudo,budget=512KiB,spill=on,host-budget=0,spill-dir=FOLDER,trace=FOLDER/trace";
    let stream = Device::open(&files.options(options)).unwrap().stream().unwrap();
    let mapped =
        stream.device().map_file::<u8>(files.create("a \"b\"", &[7; LEN]), 0, LEN).unwrap();
    let tensors = Vec::from_iter((0..6).map(|value| tensor(&stream, value).unwrap()));
    tensors.iter().chain([&mapped]).for_each(|x| bring_back(&stream, x));
    let stats = stream.device().stats();
    drop((tensors, mapped, stream));

    let text = fs::read_to_string(files.path().join("trace")).unwrap();
    let trace: serde_json::Value = serde_json::from_str(&text).unwrap();
    let events = trace.get("traceEvents").unwrap_or(&trace).as_array().unwrap();
    let values = |name: &'static str, key: &'static str| {
        events
            .iter()
            .filter(move |it| it["name"] == name)
            .map(move |it| it["args"][key].as_u64().unwrap())
    };
    let [written, read, read_mapped] = ["write folder", "read folder", "read mapped file"]
        .map(|name| values(name, "bytes").sum::<u64>());
    assert_eq!((written, read + read_mapped), (stats.file_written_bytes, stats.file_read_bytes));
    assert_eq!((read_mapped, values("bytes", "mapped").max()), (LEN as u64, Some(LEN as u64)));
    assert!(read > 0 && values("bytes", "in_folder").max() >= Some(2 * LEN as u64));
}
