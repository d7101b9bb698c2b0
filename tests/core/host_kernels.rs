//! Rust functions as kernels.

use std::sync::mpsc;
use std::time::Duration;

use vaddr::{Arg, ByValue, Device, ErrorKind, Grid, LocalBytes};
use vaddr_testkit::Stall;

use crate::common::assert_refused;

#[test]
fn every_kind_of_parameter_arrives() {
    let device = Device::open("cpu").unwrap();
    let (stream, (sender, received)) = (device.stream().unwrap(), mpsc::channel());
    let run = move |_: &Grid,
                    a: i8,
                    b: ByValue<[u16; 9]>,
                    c: f64,
                    d: LocalBytes,
                    e: *const u32,
                    f: u64| {
        sender.send((a, b.0, c, d.0, e.addr() as u64, f)).unwrap();
    };
    let (kernel, x) =
        (device.host_kernel("report", run).unwrap(), device.allocate::<u32>(9).unwrap());
    let args = (-3i8, Arg::value(&[7u16; 9]), 0.5f64, Arg::local::<f32>(6), &x + 5, u64::MAX);
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(&kernel, 1, args) }.unwrap();
    assert_eq!(received.recv().unwrap(), (-3, [7; 9], 0.5, 24, (&x + 5).addr().get(), u64::MAX));
}

#[test]
fn a_panic_is_reported_by_the_next_sync_and_the_stream_goes_on() {
    let stream = Device::open("cpu").unwrap().stream().unwrap();
    let kernel =
        stream.device().host_kernel("faulty", |_: &Grid, code: u32| panic!("code {code}")).unwrap();
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(&kernel, 1, (7u32,)) }.unwrap();
    assert_refused(stream.sync(), ErrorKind::Execution, "code 7");
    assert_eq!(stream.get(&stream.upload(&[4]).unwrap()).unwrap(), 4);
}

#[test]
fn a_kernel_can_hold_the_last_handle_of_its_device() {
    let device = Device::open("cpu").unwrap();
    let (stream, (sender, received)) = (device.stream().unwrap(), mpsc::channel());
    let (held, x) = (stream.clone(), device.allocate::<u8>(1 << 20).unwrap());
    let stall = Stall::new(&stream).unwrap();
    let holder = device.host_kernel("holder", move |_: &Grid| drop(held.clone())).unwrap();
    let later = device.host_kernel("later", move |_: &Grid| sender.send(()).unwrap()).unwrap();
    // SAFETY: the kernels touch no memory.
    unsafe {
        stream.launch(&holder, 1, ()).unwrap();
        stream.fill(&x, 1, x.len()).unwrap();
        stream.launch(&later, 1, ()).unwrap();
    }
    drop((device, stream, holder, later, x));
    drop(stall);
    received.recv_timeout(Duration::from_secs(60)).expect("the stream's thread waited for itself");
}

#[test]
fn a_kernels_thread_local_may_hold_a_stream() {
    thread_local!(static KEPT: std::cell::Cell<Option<vaddr::Stream>> = const { std::cell::Cell::new(None) });
    let device = Device::open("cpu").unwrap();
    let (stream, kept) = (device.stream().unwrap(), std::sync::Mutex::new(device.stream().ok()));
    let stash =
        device.host_kernel("stash", move |_: &Grid| KEPT.set(kept.lock().unwrap().take())).unwrap();
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(&stash, 1, ()) }.unwrap();
    stream.sync().unwrap();
    drop(stream);
    assert_eq!(device.stream().unwrap().read_vec(vaddr::VAddr::NULL, 0).unwrap(), [0u8; 0]);
}
