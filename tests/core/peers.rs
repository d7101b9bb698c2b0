//! Copies between devices.

use std::thread;

use vaddr::{Device, ErrorKind, Stream};
use vaddr_testkit::{Sim, Stall};

use crate::assert_clean;
use crate::common::assert_refused;
use crate::overlap::beside;

const MIB: usize = 1 << 20;

/// Runs a test for each way of copying: directly, and through the ring in both directions.
fn each_pair(test: impl Fn(Stream, Stream)) {
    let (sim, other_sim) = (Sim::new(), Sim::new());
    let cpu = || Device::open("cpu").unwrap();
    let pairs = [
        (cpu(), cpu()),
        (cpu(), sim.open("").unwrap()),
        (sim.open("").unwrap(), other_sim.open("").unwrap()),
    ];
    pairs.into_iter().for_each(|(to, from)| test(to.stream().unwrap(), from.stream().unwrap()));
    assert_clean(&sim);
    assert_clean(&other_sim);
}

#[test]
fn queued_copies_return_at_once_keep_their_order_and_take_bounded_memory() {
    const LEN: usize = 5 * MIB / 4 + 3;
    for stalls_source in [false, true] {
        each_pair(|to, from| {
            let ramp: Vec<u32> = (0..LEN as u32 + 9).collect();
            let (x, y) =
                (from.upload(&ramp).unwrap(), to.upload(&vec![0u32; 8 * LEN + 1]).unwrap());
            let overwriter = from.device().stream().unwrap();
            beside(Stall::new(if stalls_source { &from } else { &to }).unwrap(), || {
                (0..8).for_each(|part| {
                    to.copy_from_async(&y + part * LEN, &from, &x + part, LEN).unwrap()
                });
                overwriter.fill(&x, 0, x.len()).unwrap();
                assert!(to.device().stats().host_bytes <= 8 << 20);
            });
            let found = to.device().stream().unwrap().read_vec(&y, y.len()).unwrap();
            assert!((0..8).all(|part| found[part * LEN..][..LEN] == ramp[part..][..LEN]));
            assert_eq!(found[8 * LEN], 0);
        });
    }
}

#[test]
fn the_waiting_copy_shows_its_host_memory_in_the_counts() {
    each_pair(|to, from| {
        let (x, y) = (from.upload(&vec![1u8; MIB]).unwrap(), to.allocate::<u8>(MIB).unwrap());
        beside(Stall::new(&to).unwrap(), || {
            (0..40).for_each(|_| to.copy_from(&y, &from, &x, MIB).unwrap());
            let stats = to.device().stats();
            assert_eq!((stats.staging_bytes, stats.host_bytes), (40 << 20, 40 << 20));
        });
        to.sync().unwrap();
        assert_eq!(to.device().stats().host_bytes, 0);
    });
}

#[test]
fn two_threads_copy_back_and_forth_and_each_copy_is_whole() {
    const LEN: usize = 2 * MIB + 1;
    each_pair(|first, second| {
        let (x, y) =
            (first.upload(&vec![1u8; LEN]).unwrap(), second.upload(&vec![2u8; LEN]).unwrap());
        thread::scope(|scope| {
            for (to, dst, from, src) in [(&first, &x, &second, &y), (&second, &y, &first, &x)] {
                scope.spawn(move || {
                    for round in 0..50 {
                        from.fill(src, round, LEN)
                            .and(to.copy_from_async(dst, from, src, LEN))
                            .unwrap();
                        let found = to.read_vec(dst, LEN).unwrap();
                        assert_eq!(found[0], found[LEN - 1]);
                    }
                });
            }
        });
    });
}

#[test]
fn a_bad_range_queues_nothing_and_a_driver_failure_is_never_lost() {
    each_pair(|to, from| {
        let (x, y) = (from.upload(&[1u8; 8]).unwrap(), to.upload(&[2u8; 8]).unwrap());
        assert_refused(
            to.copy_from_async(&y + 1, &from, &x, 8),
            ErrorKind::OutOfBounds,
            "destination",
        );
        assert_refused(to.copy_from_async(&y, &from, &y, 8), ErrorKind::Foreign, "source");
        assert_eq!(to.read_vec(&y, 8).unwrap(), [2; 8]);
    });
    for call in 0.. {
        let sim = Sim::new();
        let [to, from] = [(); 2].map(|()| sim.open("").unwrap().stream().unwrap());
        let (x, y) =
            (from.upload(&vec![1u8; 5 * MIB]).unwrap(), to.upload(&vec![2u8; 5 * MIB]).unwrap());
        sim.fail_call(call, ErrorKind::Driver);
        let queued = to.copy_from_async(&y, &from, &x, y.len());
        let is_over = sim.cancel_failure();
        match (queued, to.read_vec(&y, y.len())) {
            (Ok(()), Ok(found)) => assert!(found.iter().all(|&byte| byte == 1)),
            (Err(_), Ok(found)) => assert!(found.iter().all(|&byte| byte == 2)),
            (_, Err(error)) => assert!(error.to_string().contains("injected"), "{error}"),
        }
        drop((to, from, x, y));
        assert_clean(&sim);
        if is_over {
            assert!(call > 10, "{call}");
            break;
        }
    }
}

#[test]
fn a_queue_that_fails_in_a_wait_names_the_other_device() {
    let (sim, from) = (Sim::new(), Device::open("cpu").unwrap().stream().unwrap());
    let to = sim.open("").unwrap().stream().unwrap();
    let (x, y) = (from.upload(&[1u8; 8]).unwrap(), to.allocate::<u8>(8).unwrap());
    sim.fail_next_command_later();
    to.copy_from_async(&y, &from, &x, 8).unwrap();
    assert_refused(to.sync(), ErrorKind::Execution, &format!("waiting for {}", from.device()));
    sim.fail_next_command_later();
    to.fill(&y, 0, 8).unwrap();
    assert!(!to.sync().unwrap_err().to_string().contains("waiting"));
}

#[test]
fn a_ring_goes_with_its_stream_though_the_source_is_never_waited_for() {
    each_pair(|to, from| {
        let (x, y) = (from.upload(&[1u8; 8]).unwrap(), to.allocate::<u8>(8).unwrap());
        let brief = to.device().stream().unwrap();
        brief.copy_from_async(&y, &from, &x, 8).and_then(|()| brief.sync()).unwrap();
        drop(brief);
        assert_eq!(to.device().stats().staging_bytes, 0);
    });
}

#[test]
fn a_kernel_can_hold_the_last_handle_of_a_device_that_waits_for_it() {
    let (from, to) = (
        Device::open("cpu").unwrap().stream().unwrap(),
        Sim::new().open("").unwrap().stream().unwrap(),
    );
    let (x, y) = (from.upload(&[1u8; 8]).unwrap(), to.allocate::<u8>(8).unwrap());
    let (dst, stall) = (y.ptr(), Stall::new(&from).unwrap());
    let holder = from.device().host_kernel("holder", move |_: &vaddr::Grid| _ = y.len()).unwrap();
    // SAFETY: the kernel touches no memory.
    unsafe { from.launch(&holder, 1, ()) }.unwrap();
    to.copy_from_async(dst, &from, &x, 8).unwrap();
    drop((holder, to, stall));
    let (sender, receiver) = std::sync::mpsc::channel();
    thread::spawn(move || sender.send(from.sync()));
    receiver
        .recv_timeout(std::time::Duration::from_secs(30))
        .expect("the thread waited for itself")
        .unwrap();
}
