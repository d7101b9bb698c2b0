//! Queued transfers: the calls that need not wait for them, and the effects of a failed one.

use std::time::Duration;

use vaddr::{Access, Allocation, BufferId, ErrorKind, Stream};
use vaddr_testkit::{Sim, Stall};

use crate::assert_clean;
use crate::common::{add_kernel, assert_refused, items};

const LEN: usize = 256 << 10;

/// A stream of a device with room for `resident` tensors, and `count` tensors whose every byte is their number. Only the
/// last ones are resident.
fn with_tensors(resident: usize, count: u8, body: impl FnOnce(&Sim, &Stream, Vec<Allocation<u8>>)) {
    let sim = Sim::new();
    let stream =
        sim.open(&format!("spill=on,budget={}", resident * LEN)).unwrap().stream().unwrap();
    let all = (0..count).map(|number| stream.upload(&vec![number; LEN]).unwrap()).collect();
    body(&sim, &stream, all);
    drop(stream);
    assert_clean(&sim);
}

#[track_caller]
fn assert_holds(stream: &Stream, tensor: &Allocation<u8>, byte: u8) {
    assert!(stream.read_vec(tensor, LEN).unwrap() == vec![byte; LEN], "it does not hold {byte}");
}

fn is_spilled(tensor: &Allocation<u8>) -> bool {
    tensor.device().resolve(tensor).unwrap().buffer == BufferId::SPILLED
}

/// Brings `tensor` back, which leaves it with a copy on the host.
fn settle_on(stream: &Stream, tensor: &Allocation<u8>) {
    read_on_device(stream, tensor).and_then(|()| stream.sync()).unwrap();
}

fn read_on_device(stream: &Stream, tensor: &Allocation<u8>) -> vaddr::Result<()> {
    let kernel = stream.device().host_kernel("read", |_: &vaddr::Grid, _: *const u8| {})?;
    // SAFETY: the kernel touches nothing.
    unsafe { stream.launch(&kernel, 1, (tensor,)) }
}

fn add_one(stream: &Stream, tensor: &Allocation<u8>) -> vaddr::Result<()> {
    // SAFETY: there is a byte for each work-item.
    unsafe { stream.launch(&add_kernel(stream.device())?, items(LEN), (1u8, tensor)) }
}

#[test]
fn a_launch_is_queued_behind_an_arrival_that_waits_for_other_work() {
    with_tensors(1, 2, |_, stream, all| {
        settle_on(stream, &all[0]);
        let stall = Stall::new(stream).unwrap();
        let read = stream.read_async(stream.device().host_buffer(LEN).unwrap(), &all[0]).unwrap();
        add_one(stream, &all[1]).unwrap();
        assert!(is_spilled(&all[0]) && !read.is_done().unwrap());
        drop(stall);
        assert!(*read.wait().unwrap() == *vec![0; LEN]);
        assert_holds(stream, &all[1], 2);
    });
}

#[test]
fn a_prefetch_does_not_wait_for_its_victim_and_a_sync_finishes_it() {
    with_tensors(1, 2, |_, stream, all| {
        let stall = Stall::new(stream).unwrap();
        add_one(stream, &all[1]).unwrap();
        stream.prefetch(&all[0] + 7).unwrap();
        assert!(is_spilled(&all[0]));
        drop(stall);
        stream.sync().unwrap();
        assert!(!is_spilled(&all[0]));
        settle_on(stream, &all[0]);
        assert_holds(stream, &all[0], 0);
        let stats = stream.device().stats();
        assert_eq!((stats.prefetch_hits, stats.demand_misses), (1, 0));
        settle_on(stream, &all[1]);
        assert_holds(stream, &all[1], 2);
        assert_eq!(stream.device().stats().demand_misses, 1);
    });
}

#[test]
fn a_write_after_a_write_out_is_not_lost() {
    with_tensors(1, 2, |_, stream, all| {
        let stall = Stall::new(stream).unwrap();
        add_one(stream, &all[1]).unwrap();
        stream.prefetch(&all[0]).unwrap();
        assert_eq!(stream.device().stats().host_bytes, 2 * LEN as u64, "a copy in transfer counts");
        add_one(stream, &all[1]).unwrap();
        drop(stall);
        assert_holds(stream, &all[0], 0);
        assert_holds(stream, &all[1], 3);
    });
}

#[test]
fn a_move_that_waits_for_one_stream_is_not_in_the_way_of_another() {
    with_tensors(2, 4, |_, stream, mut all| {
        let (other, stall) = (stream.device().stream().unwrap(), Stall::new(stream).unwrap());
        add_one(stream, &all[2]).unwrap();
        add_one(&other, &all[3]).unwrap();
        stream.prefetch(&all[0]).unwrap();
        assert_eq!(stream.device().stats().spilled_bytes, 3 * LEN as u64);
        // The stalled tensor is on its way out. Using it again makes the other one the victim.
        drop(all.remove(0));
        add_one(stream, &all[1]).unwrap();
        settle_on(&other, &all[0]);
        assert_holds(&other, &all[0], 1);
        drop(stall);
        assert_holds(stream, &all[1], 4);
        assert_holds(stream, &all[2], 4);
    });
}

#[test]
fn a_loop_is_fetched_ahead_and_the_time_spent_waiting_is_counted() {
    with_tensors(30, 40, |sim, stream, all| {
        let pass = || {
            let before = stream.device().stats();
            all.iter().for_each(|tensor| settle_on(stream, tensor));
            (before, stream.device().stats())
        };
        // The pass in which the loop gets its plan fetches everything.
        while stream.device().report().blocks.len() > 1 {
            pass();
        }
        let (before, after) = [(); 3].map(|()| pass())[2];
        all.iter().zip(0..).for_each(|(tensor, number)| assert_holds(stream, tensor, number));
        assert!(after.prefetch_hits - before.prefetch_hits >= 9, "{before:?} {after:?}");
        assert!(after.demand_misses - before.demand_misses <= 1, "{before:?} {after:?}");

        sim.limit_link(50 * LEN as u64);
        all.iter().filter(|it| !is_spilled(it)).for_each(|it| stream.set(it, 0).unwrap());
        let _room = stream.allocate::<u8>(8 * LEN).unwrap();
        let waited = Duration::from_nanos(stream.device().stats().wait_nanos - after.wait_nanos);
        assert!(waited >= Duration::from_millis(20), "{waited:?}");
    });
}

#[test]
fn a_failed_arrival_fails_the_work_behind_it_and_loses_nothing() {
    type Call = fn(&Stream, &Allocation<u8>) -> vaddr::Result<()>;
    let calls: [Call; 4] = [
        |stream, tensor| add_one(stream, tensor).and_then(|()| stream.sync()),
        |stream, tensor| stream.write(tensor + 1, &[9]),
        |stream, tensor| read_on_device(stream, tensor).and_then(|()| stream.get(tensor)).map(drop),
        |stream, tensor| stream.pin(tensor, 1, Access::Write).map(drop),
    ];
    for call in calls {
        with_tensors(1, 3, |sim, stream, all| {
            settle_on(stream, &all[0]);
            sim.fail_next_command_later();
            assert_refused(call(stream, &all[1]), ErrorKind::Execution, "cannot move memory");
            assert_holds(stream, &all[1], 1);
            call(stream, &all[1]).unwrap();
        });
    }
}

#[test]
fn what_was_computed_from_a_failed_arrival_is_damaged() {
    with_tensors(2, 3, |sim, stream, all| {
        // The other two are then unchanged, so the next command is an arrival.
        [0, 2, 1, 2].into_iter().for_each(|at| settle_on(stream, &all[at]));
        stream.set(&all[2], 2).unwrap();
        let (absent, other) =
            (all.iter().find(|it| is_spilled(it)).unwrap(), stream.device().stream().unwrap());
        stream.sync().unwrap();
        sim.fail_next_command_later();
        stream.copy(&all[2], absent, 10).unwrap();
        assert_refused(other.get(&all[2]), ErrorKind::Execution, "failed work on another stream");
        assert_eq!(other.get(&all[2] + 10).unwrap(), 2);
        assert!(other.get(absent).is_ok(), "what was only read is whole");
    });
}

#[test]
fn a_failed_prefetch_is_no_error() {
    with_tensors(1, 3, |sim, stream, all| {
        settle_on(stream, &all[0]);
        sim.fail_next_command_later();
        stream.prefetch(&all[1]).and_then(|()| stream.device().trim()).unwrap();
        assert!(is_spilled(&all[1]));
        assert_holds(stream, &all[1], 1);
    });
}

#[test]
fn a_failed_departure_leaves_its_victim_resident() {
    with_tensors(1, 2, |sim, stream, all| {
        sim.fail_next_command_later();
        assert_refused(read_on_device(stream, &all[0]), ErrorKind::Execution, "cannot move memory");
        assert!(!is_spilled(&all[1]));
        assert_holds(stream, &all[0], 0);
        assert_holds(stream, &all[1], 1);
    });
}

#[test]
fn memory_can_be_freed_and_its_device_closed_while_it_moves() {
    for trims in [false, true] {
        with_tensors(1, 2, |sim, stream, all| {
            settle_on(stream, &all[0]);
            sim.limit_link(20 * LEN as u64);
            stream.prefetch(&all[1]).unwrap();
            drop(all);
            assert_eq!(
                stream.device().stats().host_bytes,
                2 * LEN as u64,
                "it is kept until a trim"
            );
            let next = stream.allocate::<u8>(LEN).unwrap();
            stream.fill(&next, 5, LEN).unwrap();
            if trims {
                stream.device().trim().unwrap();
                assert_eq!(stream.device().stats().host_bytes, 0);
                assert_holds(stream, &next, 5);
            }
        });
    }
}

#[test]
fn a_compaction_through_the_host_obeys_its_budget() {
    for (host_budget, fits) in [("1KiB", false), ("64KiB", true)] {
        let device = Sim::new().open(&format!("budget=1MiB,host-budget={host_budget}")).unwrap();
        let stream = device.stream().unwrap();
        // Each block keeps more than a gap holds.
        let pair = |_| {
            (stream.upload(&[7u8; 33 << 10]).unwrap(), stream.allocate::<u8>(31 << 10).unwrap())
        };
        let (all, spacers): (Vec<_>, Vec<_>) = (0..16).map(pair).unzip();
        drop(spacers);
        match device.allocate::<u8>(400 << 10) {
            large if fits => drop(large.unwrap()),
            large => assert_refused(large, ErrorKind::OutOfMemory, "host-budget is 1024"),
        }
        all.iter().for_each(|it| assert_eq!(stream.get(it + 1000).unwrap(), 7));
        assert_eq!(device.stats().host_bytes, 0);
    }
}

/// Whether `call` returns while the stall lasts, and its result. A call that must wait gets `timeout` to show that.
fn ends_during<R: Send>(
    stall: Stall,
    timeout: Duration,
    call: impl FnOnce() -> R + Send,
) -> (bool, R) {
    std::thread::scope(|scope| {
        let (sender, receiver) = std::sync::mpsc::channel();
        let caller = scope.spawn(move || (call(), sender.send(())).0);
        let has_ended = receiver.recv_timeout(timeout).is_ok();
        drop(stall);
        (has_ended, caller.join().unwrap())
    })
}

#[test]
fn another_stream_does_not_pass_the_work_behind_a_failed_arrival() {
    for overwrites in [false, true] {
        with_tensors(3, 4, |sim, stream, mut all| {
            all.truncate(1);
            let (other, stall) = (stream.device().stream().unwrap(), Stall::new(stream).unwrap());
            sim.fail_next_command_later();
            add_one(stream, &all[0]).unwrap();
            while !is_spilled(&all[0]) {
                other.sync().unwrap();
            }
            // One of them takes the place where it was to arrive.
            let _others = [(); 2].map(|()| stream.allocate::<u8>(LEN).unwrap());
            let (has_passed, result) = ends_during(stall, Duration::from_millis(50), || {
                if overwrites {
                    other.write(&all[0], &vec![7; LEN]).and_then(|()| other.get(&all[0]))
                } else {
                    other.get(&all[0])
                }
            });
            assert_refused(stream.sync(), ErrorKind::Execution, "cannot move memory");
            assert_eq!((has_passed, result.ok()), (false, overwrites.then_some(7)));
        });
    }
}

#[test]
fn a_move_behind_a_pin_holds_up_neither_a_prefetch_nor_another_move() {
    let device = Sim::new().open("spill=on,budget=1MiB").unwrap();
    let [stream, other] = [(); 2].map(|()| device.stream().unwrap());
    let (small, large) =
        (stream.upload(&[1u8; 8 << 10]).unwrap(), other.upload(&vec![3u8; LEN]).unwrap());
    drop(device.allocate::<u8>(1 << 20).unwrap());
    device.trim().unwrap();
    let neighbour = device.allocate::<u8>(8 << 10).unwrap();
    let _pinned = stream.pin(&neighbour, 1, Access::Read).unwrap();
    let calls = || {
        stream
            .prefetch(&small)
            .and_then(|()| read_on_device(&other, &large))
            .and_then(|()| other.get(&large))
            .unwrap()
    };
    assert_eq!(
        ends_during(Stall::new(&stream).unwrap(), Duration::from_secs(20), calls),
        (true, 3)
    );
}

#[test]
fn a_prefetch_leaves_a_compaction_to_the_next_sync() {
    let device = Sim::new().open("spill=on,budget=1MiB").unwrap();
    let stream = device.stream().unwrap();
    let wanted = stream.upload(&[1u8; 16 << 10]).unwrap();
    drop(device.allocate::<u8>(1 << 20).unwrap());
    device.trim().unwrap();
    let all = Vec::from_iter((0..128).map(|_| stream.upload(&[2u8; 8 << 10]).unwrap()));
    let _kept = Vec::from_iter(all.into_iter().step_by(2));
    stream.prefetch(&wanted).unwrap();
    assert!(is_spilled(&wanted) && device.stats().moved_bytes == 0);
    stream.sync().unwrap();
    assert!(!is_spilled(&wanted) && device.stats().moved_bytes > 0);
}

#[test]
fn a_victim_that_fails_to_arrive_is_no_error() {
    with_tensors(1, 2, |sim, stream, all| {
        settle_on(stream, &all[0]);
        sim.limit_link(20 * LEN as u64);
        sim.fail_next_command_later();
        stream.prefetch(&all[1]).unwrap();
        drop(stream.allocate::<u8>(LEN).unwrap());
        assert_holds(stream, &all[1], 1);
    });
}
