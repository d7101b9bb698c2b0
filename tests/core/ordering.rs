//! P7 with streams that are truly stalled. A call that wrongly waits hangs its test.

use std::thread;
use std::time::Duration;

use vaddr::{Access, Arg, Device, Stream};
use vaddr_testkit::{Sim, Stall};

use crate::common::{add_kernel, items};

/// Runs a test on the simulated device, which must find no hazard, and on the CPU.
pub fn on_both(options: &str, test: impl Fn(&Device, Stream, Stream)) {
    let sim = Sim::new();
    for device in [sim.open(options).unwrap(), Device::open(&format!("cpu,{options}")).unwrap()] {
        test(&device, device.stream().unwrap(), device.stream().unwrap());
    }
    crate::assert_clean(&sim);
}

/// Whether the stream is held up. Given time, a stream that is not would get through.
pub fn is_blocked(stream: &Stream) -> bool {
    let event = stream.record().unwrap();
    thread::sleep(Duration::from_millis(20));
    !event.is_done().unwrap()
}

#[test]
fn a_stalled_read_sees_the_old_data_after_free_and_reuse() {
    // With no other space in the budget, the busy space is reused.
    on_both("budget=512", |device, first, second| {
        let old = device.allocate::<u32>(100).unwrap();
        first.fill(&old, 1, 100).unwrap();
        let (storage, stall) = (device.resolve(&old).unwrap(), Stall::new(&first).unwrap());
        let read = first.read_async(device.host_buffer(100).unwrap(), &old).unwrap();
        drop(old);
        let new = device.allocate::<u32>(100).unwrap();
        let reused = device.resolve(&new).unwrap();
        assert_eq!((reused.buffer, reused.offset), (storage.buffer, storage.offset));
        second.fill(&new, 2, 100).unwrap();
        assert!(is_blocked(&second));
        drop(stall);
        assert_eq!(*read.wait().unwrap(), [1; 100]);
        assert_eq!(second.read_vec(&new, 100).unwrap(), [2; 100]);
    });
}

#[test]
fn streams_with_their_own_memory_do_not_wait_for_each_other() {
    on_both("", |_, first, second| {
        let (ours, _stall) = (first.allocate::<u8>(64).unwrap(), Stall::new(&first).unwrap());
        first.fill(&ours, 1, 64).unwrap();
        assert_eq!(second.get(&second.upload(&[2u8]).unwrap()).unwrap(), 2);
    });
}

#[test]
fn readers_do_not_wait_for_each_other_and_unknown_access_is_a_write() {
    on_both("", |device, first, second| {
        let x = first.upload(&[3u8; 64]).unwrap();
        let reader = device.host_kernel("reader", |_: &vaddr::Grid, _: *const u8| {}).unwrap();
        let add = add_kernel(device).unwrap();
        let _stall = Stall::new(&first).unwrap();
        // SAFETY: the first two launches touch nothing, and the last has its one byte.
        unsafe {
            first.launch(&reader, 1, (&x,)).unwrap();
            second.launch(&reader, 1, (Arg::reads(&x, 64),)).unwrap();
            assert_eq!(second.get(&x).unwrap(), 3);
            second.launch(&add, items(1), (1u8, &x)).unwrap();
        }
        assert!(is_blocked(&second));
    });
}

#[test]
fn a_single_stream_makes_one_driver_call_for_each_command() {
    let sim = Sim::new();
    let stream = sim.open("").unwrap().stream().unwrap();
    stream.fill(&stream.allocate::<u8>(64).unwrap(), 1, 64).unwrap();
    let before = sim.calls();
    for _ in 0..100 {
        stream.fill(&stream.allocate::<u8>(64).unwrap(), 1, 64).unwrap();
    }
    assert_eq!(sim.calls() - before, 100);
}

#[test]
fn a_busy_block_counts_as_reserved_and_only_allocate_waits_for_it() {
    on_both("budget=4MiB", |device, first, _| {
        let halves = [(); 2].map(|()| device.allocate::<u8>(2 << 20).unwrap());
        let stall = Stall::new(&first).unwrap();
        halves.iter().for_each(|half| first.fill(half, 1, half.len()).unwrap());
        drop(halves);
        thread::scope(|scope| {
            let waiting = scope.spawn(|| device.allocate::<u8>(3 << 20).map(drop));
            thread::sleep(Duration::from_millis(20));
            assert!(!waiting.is_finished());
            assert_eq!(device.stats().reserved_bytes, 4 << 20);
            drop(stall);
            waiting.join().unwrap().unwrap();
        });
        assert_eq!(device.stats().peak_reserved_bytes, 4 << 20);
    });
}

#[test]
fn free_goes_on_while_other_threads_wait_for_the_device() {
    on_both("", |device, first, _| {
        let (kept, busy) = (device.allocate::<u8>(8).unwrap(), first.allocate::<u8>(8).unwrap());
        thread::scope(|scope| {
            let _stall = Stall::new(&first).unwrap();
            first.fill(&busy, 1, 8).unwrap();
            drop(busy);
            scope.spawn(|| device.trim().unwrap());
            scope.spawn(|| first.sync().unwrap());
            thread::sleep(Duration::from_millis(20));
            drop(kept);
            drop(device.allocate::<u8>(8 << 20).unwrap());
            assert_eq!(device.stats().live_bytes, 0);
        });
    });
}

#[test]
fn a_pin_keeps_freed_storage_until_it_is_dropped() {
    on_both("", |device, first, _| {
        let x = device.allocate::<u8>(64).unwrap();
        let (addr, storage) = (x.addr(), device.resolve(&x).unwrap().offset);
        let pinned = first.pin(&x + 5, 8, Access::Write).unwrap();
        drop(x);
        assert!(device.resolve(addr).is_err());
        device.trim().unwrap();
        assert_ne!(device.resolve(&device.allocate::<u8>(64).unwrap()).unwrap().offset, storage);
        assert_eq!((pinned.offset(), device.stats().driver_frees), (storage + 5, 0));
        drop(pinned);
        device.trim().unwrap();
        assert_eq!(device.stats().reserved_bytes, 0);
    });
}

/// A stall stands in for foreign work on the pinned queue.
#[test]
fn foreign_work_under_a_pin_is_ordered_both_ways() {
    on_both("", |device, pinning, other| {
        let x = device.allocate::<u8>(64).unwrap();
        let pinned = pinning.pin(&x, 64, Access::Write).unwrap();
        other.set(&x, 1).unwrap();
        let foreign = Stall::new(&pinning).unwrap();
        other.set(&x, 2).unwrap();
        assert!(is_blocked(&other), "it overtook foreign work while the pin was held");
        drop(foreign);

        let stall = Stall::new(&other).unwrap();
        other.set(&x, 3).unwrap();
        assert!(is_blocked(&pinning), "later foreign work could overtake it");
        drop(stall);

        let _foreign = Stall::new(&pinning).unwrap();
        drop(pinned);
        other.set(&x, 4).unwrap();
        assert!(is_blocked(&other), "it overtook foreign work after the pin was dropped");
    });
}

#[test]
fn trim_is_not_starved_by_a_stream_that_never_runs_dry() {
    for options in ["", "pool=off"] {
        on_both(options, |device, busy, _| {
            let mut stall = Stall::new(&busy).unwrap();
            busy.fill(&device.allocate::<u8>(4 << 20).unwrap(), 1, 8).unwrap();
            thread::scope(|scope| {
                let trim = scope.spawn(|| device.trim().unwrap());
                let finished = (0..5000).any(|_| {
                    // The next stall is queued before the last one ends.
                    let next = Stall::new(&busy).unwrap();
                    busy.fill(&busy.allocate::<u8>(8).unwrap(), 1, 8).unwrap();
                    busy.record().unwrap();
                    drop(std::mem::replace(&mut stall, next));
                    thread::sleep(Duration::from_millis(2));
                    trim.is_finished()
                });
                drop(stall);
                assert!(finished, "trim returned only when the stream stopped");
            });
        });
    }
}

#[test]
fn staged_writes_behind_a_stall_cost_a_constant_number_of_driver_calls() {
    let sim = Sim::new();
    let stream = sim.open("").unwrap().stream().unwrap();
    let (x, _stall) = (stream.allocate::<[f32; 3]>(1).unwrap(), Stall::new(&stream).unwrap());
    stream.set(&x, [0.0; 3]).unwrap();
    let before = sim.calls();
    (0..1000).for_each(|_| stream.set(&x, [1.0, 2.0, 3.0]).unwrap());
    assert!(sim.calls() - before <= 2000);
}
