//! P12 and P14, with streams that are truly stalled. A call that wrongly waits fails its test after a while.

use std::io::Read;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use vaddr::{Access, Allocation, Arg, Device, Request, Stream};
use vaddr_testkit::{Sim, Stall};

use crate::assert_clean;
use crate::common::{add_kernel, bring_back, items};
use crate::ordering::{is_blocked, on_both};

const MIB: usize = 1 << 20;

/// Runs `work`, which must return while the stall lasts, and then ends the stall.
#[track_caller]
pub fn beside(stall: impl Sized, work: impl FnOnce() + Send) {
    let (sender, receiver) = mpsc::channel();
    let has_returned = thread::scope(|scope| {
        scope.spawn(move || (work(), sender.send(())));
        let has_returned = receiver.recv_timeout(Duration::from_secs(30)).is_ok();
        drop(stall);
        has_returned
    });
    assert!(has_returned, "it waited for the stalled stream");
}

/// Gives a thread that was just started the time to reach its wait.
fn let_it_block() {
    thread::sleep(Duration::from_millis(50));
}

fn use_fresh_memory(stream: &Stream) {
    let x = stream.device().allocate::<u8>(256).unwrap();
    stream.fill(&x, 5, 256).and(stream.sync()).unwrap();
    assert_eq!(stream.device().stream().unwrap().get(&x + 255).unwrap(), 5);
}

#[test]
fn a_stream_that_is_made_later_does_not_wait_for_a_neighbours_work() {
    let sim = Sim::new();
    for device in [sim.open("").unwrap(), Device::open("cpu").unwrap()] {
        let (first, add) = (device.stream().unwrap(), add_kernel(&device).unwrap());
        let [x, y, z] = [1u8, 2, 3].map(|value| first.upload(&[value; 100]).unwrap());
        // SAFETY: each pointer has a byte for each work-item.
        let add_to =
            |stream: &Stream, p| unsafe { stream.launch(&add, items(100), (10u8, p)) }.unwrap();
        add_to(&first, &z);
        let stall = Stall::new(&first).unwrap();
        add_to(&first, &x);
        beside(stall, || {
            let second = device.stream().unwrap();
            add_to(&second, &y);
            assert_eq!([&y, &z].map(|p| second.get(p + 99).unwrap()), [12, 13]);
        });
    }
    assert_clean(&sim);
}

#[test]
fn stated_extents_of_one_allocation_are_independent_with_real_pointers() {
    let device = Device::open("cpu").unwrap();
    let ([first, second], add) =
        ([(); 2].map(|()| device.stream().unwrap()), add_kernel(&device).unwrap());
    let (x, stall) = (first.upload(&[0u8; 100]).unwrap(), Stall::new(&first).unwrap());
    let add_to = |stream: &Stream, start, len| {
        let args = (1u8, Arg::writes(&x + start, len));
        // SAFETY: the extent has a byte for each work-item.
        unsafe { stream.launch(&add, items(len), args) }.unwrap()
    };
    add_to(&first, 10, 33);
    let _pinned = first.pin(&x + 90, 10, Access::Write).unwrap();
    beside(stall, || {
        add_to(&second, 0, 10);
        add_to(&second, 43, 47);
        second.sync().unwrap();
        add_to(&second, 42, 2);
        assert!(is_blocked(&second), "one byte is shared");
    });
    assert_eq!(second.read_vec(&x + 41, 4).unwrap(), [1, 2, 2, 1]);
}

#[test]
fn busy_freed_space_is_passed_over_up_to_a_limit_and_comes_back() {
    on_both("", |device, first, second| {
        let (large, stall) =
            (device.allocate::<u8>(100 * MIB).unwrap(), Stall::new(&first).unwrap());
        first.fill(&large, 1, 8).and(first.fill(&large + 8, 1, large.len() - 8)).unwrap();
        drop(large);
        beside(stall, || {
            use_fresh_memory(&second);
            // A host that runs ahead must not take new memory for every temporary.
            (0..100).for_each(|_| first.fill(&device.allocate::<u8>(MIB).unwrap(), 1, 1).unwrap());
            assert!(device.stats().reserved_bytes <= 104 << 20);
        });
        first.sync().unwrap();
        drop(device.allocate::<u8>(100 * MIB).unwrap());
        assert!(device.stats().peak_reserved_bytes <= 104 << 20);
    });
}

#[test]
fn an_overlapping_copy_without_a_temporary_holds_up_only_its_own_thread() {
    let sim = Sim::new();
    let device = sim.open("budget=16MiB").unwrap();
    let [first, second] = [(); 2].map(|()| device.stream().unwrap());
    let ramp: Vec<u32> = (0..10 * MIB as u32 / 4).collect();
    let x = first.upload(&ramp).unwrap();
    thread::scope(|scope| {
        let stall = Stall::new(&first).unwrap();
        scope.spawn(|| first.copy(&x + 1, &x, 2 * MIB).unwrap());
        let_it_block();
        beside(stall, || {
            use_fresh_memory(&second);
            drop(device.allocate::<u8>(3 * MIB).unwrap());
        });
    });
    assert!(second.read_vec(&x + 1, 2 * MIB).unwrap() == ramp[..2 * MIB]);
    drop((device, first, second, x));
    assert_clean(&sim);
}

#[test]
fn guards_hold_up_only_the_thread_that_launches() {
    on_both("guard=on", |device, first, second| {
        let (x, add) = (device.allocate::<u8>(256).unwrap(), add_kernel(device).unwrap());
        let (sender, receiver) = mpsc::channel::<()>();
        let receiver = std::sync::Mutex::new(receiver);
        let slow = move |_: &vaddr::Grid, _: *mut u8| _ = receiver.lock().unwrap().recv();
        let slow = device.host_kernel("slow", slow).unwrap();
        thread::scope(|scope| {
            // SAFETY: the kernel touches no memory.
            scope.spawn(|| unsafe { first.launch(&slow, 1, (&x,)) }.unwrap());
            let_it_block();
            beside(sender, || {
                let y = device.allocate::<u8>(256).unwrap();
                // SAFETY: there is a byte for each work-item.
                unsafe { second.launch(&add, items(256), (2u8, &y)) }.unwrap();
                assert_eq!(second.get(&y).unwrap(), 1);
            });
        });
    });
}

#[test]
fn a_move_waits_only_for_the_work_on_what_moves() {
    let sim = Sim::new();
    let device = sim.open("budget=16MiB,spill=on").unwrap();
    let [first, second] = [(); 2].map(|()| device.stream().unwrap());
    let [old, older] = [1u8, 2].map(|value| second.upload(&vec![value; 10 * MIB]).unwrap());
    let (busy, stall) = (first.allocate::<u8>(256).unwrap(), Stall::new(&first).unwrap());
    first.fill(&busy, 3, 256).unwrap();
    let last = |all: &Allocation<u8>| {
        bring_back(&second, all);
        second.read_vec(all, all.len()).unwrap().pop()
    };
    beside(stall, || assert_eq!(last(&old), Some(1)));

    // Now the victim is busy, and only the thread that needs its space waits.
    let stall = Stall::new(&first).unwrap();
    first.fill(&old, 4, 8).unwrap();
    thread::scope(|scope| {
        let restoring = scope.spawn(|| assert_eq!(last(&older), Some(2)));
        let_it_block();
        beside(stall, || {
            use_fresh_memory(&device.stream().unwrap());
            assert!(!restoring.is_finished());
        });
    });
    assert_eq!(second.get(&old).unwrap(), 4);
    drop((device, first, second, old, older, busy));
    assert_clean(&sim);
}

#[test]
#[cfg(target_os = "linux")]
fn a_slow_log_holds_up_one_thread_and_loses_no_row() {
    const ROUNDS: usize = 20_000;
    let (mut reader, writer) = std::io::pipe().unwrap();
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&writer));
    let device = Device::open(&format!("cpu,log={path}")).unwrap();
    let (stream, (release, released)) = (device.stream().unwrap(), mpsc::channel::<()>());
    let log = thread::spawn(move || {
        let (_, mut text) = (released.recv(), String::new());
        reader.read_to_string(&mut text).map(|_| text).unwrap()
    });
    thread::scope(|scope| {
        let churn = || {
            (0..ROUNDS)
                .for_each(|_| device.free(device.allocate_raw(Request::bytes(1)).unwrap()).unwrap())
        };
        let stuck = scope.spawn(churn);
        // The pipe is full once the thread stops getting on.
        while rustix::io::ioctl_fionread(&writer).unwrap() < 60_000 {
            let_it_block();
        }
        (0..4).for_each(|_| let_it_block());
        beside(release, || {
            use_fresh_memory(&stream);
            assert!(!stuck.is_finished());
        });
    });
    drop((device, stream, writer));
    assert_eq!(log.join().unwrap().lines().count(), 1 + 2 * ROUNDS + 2);
}

#[test]
fn the_driver_calls_of_a_call_do_not_grow_with_what_is_queued() {
    let calls_with = |count: usize| {
        let sim = Sim::new();
        let device = sim.open("pool=off").unwrap();
        let (slow, idle) = (device.stream().unwrap(), device.stream().unwrap());
        let ([x, y], _stall) =
            ([(); 2].map(|()| device.allocate::<u8>(4).unwrap()), Stall::new(&slow).unwrap());
        slow.fill(&x, 1, 4).unwrap();
        let round = || {
            device.stream().unwrap().copy(&y, &x, 4).unwrap();
            slow.fill(&device.allocate::<u8>(4).unwrap(), 1, 4).unwrap();
            idle.sync().unwrap();
        };
        (0..count).for_each(|_| round());
        let before = sim.calls();
        round();
        sim.calls() - before
    };
    assert_eq!(calls_with(200), calls_with(10));
}

#[test]
fn a_stream_that_is_never_waited_for_releases_what_it_no_longer_needs() {
    let sim = Sim::new();
    let stream = sim.open("").unwrap().stream().unwrap();
    let all: Vec<_> = (0..1000).map(|_| stream.allocate::<u8>(1).unwrap()).collect();
    for x in all.iter().cycle().take(20_000) {
        stream.set(x, 1).and_then(|()| stream.record()?.wait()).unwrap();
    }
    // The stream is polled once in 4,096 submissions.
    assert!(sim.live_objects() < 4096, "{} driver objects", sim.live_objects());
}
