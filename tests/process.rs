//! Forked children, and hosts that run out of memory. A fork copies only its own thread, so this program
//! has one test, and each case runs in a child of it.
#![cfg(target_os = "linux")]

use std::ffi::{c_int, c_uint};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use vaddr::job::{JobBuilder, Profile};
use vaddr::{Access, Device, ErrorKind, Grid, Request, Result};

unsafe extern "C" {
    fn fork() -> c_int;
    safe fn alarm(seconds: c_uint) -> c_uint;
    safe fn _exit(status: c_int) -> !;
}

/// Whether `body` returned in a forked child, and did not panic, abort or hang.
fn passes_in_child(body: impl FnOnce()) -> bool {
    // SAFETY: glibc keeps `malloc` and thread creation usable in a child, which ends without unwinding.
    let child = unsafe { fork() };
    if child == 0 {
        alarm(120);
        _exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
    }
    let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
    status.exit_status() == Some(0)
}

#[track_caller]
fn assert_names_fork<T>(result: Result<T>) {
    let error = result.err().expect("the call must fail");
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("fork"),
        "{error}"
    );
}

fn an_inherited_device_is_refused_and_never_released(spec: &str) {
    let device = Device::open(spec).unwrap();
    let stream = device.stream().unwrap();
    let x = stream.upload(&vec![7u8; 1 << 20]).unwrap();
    let raw = device.allocate_raw(Request::bytes(8)).unwrap();
    let kernel = device.compile("kernel void k() {}", "", "k");
    let kernel = kernel.or_else(|_| device.host_kernel("k", |_: &Grid| {})).ok();
    let (event, pinned) = (stream.record().unwrap(), stream.pin(&x, 1, Access::Read).unwrap());
    let transfer = stream.read_async(device.host_buffer(1 << 20).unwrap(), &x).unwrap();
    let mut builder = JobBuilder::new(Profile::UNLIMITED);
    builder.range(raw, 8, Access::Read);
    let (job, buffer) = (builder.lower(&stream).ok(), device.host_buffer::<u8>(8).unwrap());
    let mut handles = Some((device, stream, x, kernel, event, pinned, transfer, job, buffer));

    let in_child = || {
        let (device, stream, x, kernel, event, _pinned, transfer, _job, buffer) =
            handles.take().unwrap();
        assert_names_fork(stream.read_vec(&x, 1 << 20));
        assert_names_fork(stream.write(&x, &[1]));
        assert_names_fork(stream.fill(&x, 1, 1 << 20));
        assert_names_fork(stream.copy(&x, &x + 1, 100));
        assert_names_fork(stream.pin(&x, 1, Access::Read));
        assert_names_fork(stream.prefetch(&x));
        assert_names_fork(stream.write_async(&x, buffer).map_err(Into::into));
        // SAFETY: the kernel touches no memory.
        kernel.inspect(|kernel| assert_names_fork(unsafe { stream.launch(kernel, 1, ()) }));
        assert_names_fork(stream.sync());
        assert_names_fork(stream.record());
        assert_names_fork(stream.wait_for(&event));
        assert_names_fork(event.wait());
        assert_names_fork(event.is_done());
        assert_names_fork(transfer.is_done());
        assert_names_fork(transfer.wait().map_err(Into::into));
        assert_names_fork(device.allocate::<u8>(1));
        assert_names_fork(device.free(raw));
        assert_names_fork(device.set_label(raw, "raw"));
        assert_names_fork(device.stream());
        assert_names_fork(device.host_buffer::<u8>(1));
        assert_names_fork(device.compile("kernel void k() {}", "", "k"));
        assert_names_fork(device.trim());
        assert_names_fork(device.compact(1));
        device.trim_idle();
        assert_eq!((device.stats().live_bytes, device.report().allocations.len()), (0, 0));

        let own = Device::open("cpu").unwrap().stream().unwrap();
        let y = own.upload(&vec![3u8; 1 << 20]).unwrap();
        assert_names_fork(own.copy_from(&y, &stream, &x, 8));
        assert_eq!(own.read_vec(&y, 1 << 20).unwrap()[9], 3);
        if spec == "opencl" {
            assert_names_fork(Device::open(spec));
        }
    };
    assert!(passes_in_child(in_child), "{spec}");
    let (_, stream, x, ..) = handles.unwrap();
    assert_eq!(stream.get(&x + 5).unwrap(), 7);
}

/// Lets the process map only `more_bytes` beyond its current size.
fn limit_address_space(more_bytes: u64) {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
    let limit = Some(pages * rustix::param::page_size() as u64 + more_bytes);
    setrlimit(Resource::As, Rlimit { current: limit, maximum: limit }).unwrap();
}

fn a_host_without_memory_gives_an_error(spec: &str, more_bytes: u64) {
    let allocations = || {
        let device = Device::open(spec).unwrap();
        let mut kept = Vec::with_capacity(1 << 22);
        limit_address_space(more_bytes);
        let error = loop {
            match device.allocate_raw(Request::bytes(64).labelled("small")) {
                Ok(addr) => kept.push(addr),
                Err(error) => break error,
            }
        };
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        assert_eq!(device.stats().live_allocations, kept.len() as u64);
        kept.iter().for_each(|&addr| device.free(addr).unwrap());
        device.trim().and_then(|()| device.allocate::<u8>(64)).unwrap();
    };
    assert!(passes_in_child(allocations), "allocations on {spec} in {more_bytes} bytes");
    let streams = || {
        let (device, mut kept) = (Device::open(spec).unwrap(), Vec::with_capacity(1 << 16));
        limit_address_space(more_bytes);
        let error = loop {
            match device.stream() {
                Ok(stream) => kept.push(stream),
                Err(error) => break error,
            }
        };
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    };
    assert!(passes_in_child(streams), "streams on {spec} in {more_bytes} bytes");
}

/// Another thread keeps adding and removing buffers, which every device with real pointers lists in one place.
fn a_child_can_grow_while_its_parent_does() {
    let device = Device::open("cpu,pool=off").unwrap();
    let grow = |device: &Device| drop(device.allocate::<u8>(64).unwrap());
    std::thread::scope(|scope| {
        let forks = scope
            .spawn(|| (0..200).all(|_| passes_in_child(|| grow(&Device::open("cpu").unwrap()))));
        while !forks.is_finished() {
            grow(&device);
        }
        assert!(forks.join().unwrap());
    });
}

#[test]
fn forks_and_shortages_of_host_memory_are_errors() {
    // First, while this process has not started a driver that its children would inherit.
    for spec in ["cpu", "cpu,pool=off", "opencl", "opencl,pool=off"] {
        for mebibytes in [11, 40, 70] {
            a_host_without_memory_gives_an_error(spec, mebibytes << 20);
        }
    }
    a_child_can_grow_while_its_parent_does();
    // Where the parent's threads are at the fork differs from run to run.
    for spec in ["cpu", "dmabuf"].repeat(20).into_iter().chain(["opencl"]) {
        an_inherited_device_is_refused_and_never_released(spec);
    }
}
