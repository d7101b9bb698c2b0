//! Groups that span processes, for which threads stand here. `scripts/test-mpi` runs real ones.

use std::sync::Barrier;
use std::thread;

use vaddr::{Allocation, Device, ErrorKind, Group, Reduce, Reducible, Stream, VAddr, bf16, f16};
use vaddr_testkit::{Mailbox, Sim, Stall};

use crate::common::assert_refused;
use crate::common::groups::ptrs;

/// The floats that fill a slice.
const SLICE: usize = 1 << 19;

fn in_processes<T: Send>(size: usize, process: impl Fn(usize, Mailbox) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let (process, mailboxes) = (&process, Mailbox::connect(size).into_iter().enumerate());
        let threads =
            Vec::from_iter(mailboxes.map(|(rank, it)| scope.spawn(move || process(rank, it))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs each process on one simulated device.
fn on_simulated(size: usize, process: impl Fn(usize, &Sim, &Stream, Group) + Sync) {
    in_processes(size, |rank, mailbox| {
        let sim = Sim::new();
        let stream = sim.open("").unwrap().stream().unwrap();
        process(
            rank,
            &sim,
            &stream,
            Group::with_transport(std::slice::from_ref(&stream), mailbox).unwrap(),
        );
        drop(stream);
        crate::assert_clean(&sim);
    });
}

fn cpu_streams(count: usize) -> Vec<Stream> {
    (0..count).map(|_| Device::open("cpu").unwrap().stream().unwrap()).collect()
}

fn assert_sums(group: &Group, stream: &Stream, len: usize) {
    let x = stream.upload(&vec![1; len]).unwrap();
    group.all_reduce(&[&x], len, Reduce::Sum).unwrap();
    assert!(stream.read_vec(&x, len).unwrap() == vec![group.size() as i32; len]);
}

/// Members differ in kind, some share a device, and some buffers have gaps or are larger than their device.
#[test]
fn random_collectives_follow_plain_arrays() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let counts = Vec::from_iter((0..random.usize(1..=4)).map(|_| random.usize(1..=3)));
        let lens = [0, 1, 5, 1000, 70_001, SLICE - 1, SLICE + 1, 5 * SLICE + 3];
        let (size, len) = (counts.iter().sum::<usize>(), lens[seed as usize % lens.len()]);
        let written = Vec::from_iter((0..size).map(|_| random.usize(len / 2..=len + 1)));
        let initial = |rank: usize, at: usize| {
            if at < written[rank] {
                (at as u32).wrapping_mul(2_654_435_761) ^ (rank as u32 * 977)
            } else {
                0
            }
        };
        let (root, kinds) =
            (random.usize(..size), Vec::from_iter((0..size).map(|_| random.u8(..5))));
        let sums = Vec::from_iter(
            (1..=len)
                .map(|at| (0..size).fold(0u32, |sum, rank| sum.wrapping_add(initial(rank, at)))),
        );
        in_processes(counts.len(), |process, mailbox| {
            let first: usize = counts[..process].iter().sum();
            let (ranks, mut sims, mut streams) =
                (first..first + counts[process], Vec::new(), Vec::<Stream>::new());
            for rank in ranks.clone() {
                let sim = Sim::new();
                let device = match (kinds[rank], streams.last()) {
                    (0, _) => Device::open("cpu").unwrap(),
                    (1, Some(last)) => last.device().clone(),
                    (2, _) => sim.open("budget=1MiB,spill=on").unwrap(),
                    _ => sim.open("").unwrap(),
                };
                streams.push(device.stream().unwrap());
                sims.push(sim);
            }
            let group = Group::with_transport(&streams, mailbox).unwrap();
            assert_eq!((group.size(), group.local_ranks()), (size, ranks.clone()));
            for pattern in 0..4 {
                let buffer = |(rank, stream): (usize, &Stream)| {
                    let (device, is_reserved) =
                        (stream.device(), kinds[rank] % 2 == 1 || seed % 2 == 1);
                    let buffer: Allocation<u32> = if is_reserved {
                        device.reserve(len + 2)
                    } else {
                        device.allocate(len + 2)
                    }
                    .unwrap();
                    let values = (0..if is_reserved { written[rank] } else { len + 2 })
                        .map(|at| initial(rank, at));
                    stream.write(&buffer, &Vec::from_iter(values)).map(|()| buffer).unwrap()
                };
                let buffers = Vec::from_iter(ranks.clone().zip(&streams).map(buffer));
                let at = Vec::from_iter(buffers.iter().map(|buffer| buffer + 1));
                let shares = (0..size)
                    .flat_map(|rank| group.share(rank, len).map(move |at| initial(rank, at + 1)));
                let (queued, expected) = match pattern {
                    0 => (group.all_reduce(&at, len, Reduce::Sum), sums.clone()),
                    1 => (
                        group
                            .reduce_scatter(&at, len, Reduce::Sum)
                            .and_then(|()| group.all_gather(&at, len)),
                        sums.clone(),
                    ),
                    2 => (group.all_gather(&at, len), shares.collect()),
                    _ => (
                        group.broadcast(&at, len, root),
                        (1..=len).map(|at| initial(root, at)).collect(),
                    ),
                };
                queued.unwrap();
                for ((rank, stream), buffer) in ranks.clone().zip(&streams).zip(&buffers) {
                    let found =
                        stream.device().stream().unwrap().read_vec(buffer, len + 2).unwrap();
                    assert!(
                        found[1..=len] == expected,
                        "seed {seed}, pattern {pattern}, member {rank}"
                    );
                    assert_eq!([found[0], found[len + 1]], [initial(rank, 0), 0]);
                    stream.sync().unwrap();
                }
            }
            sims.iter().for_each(|sim| assert_eq!(sim.violations(), [""; 0]));
        });
    }
}

/// Returns each member's result.
fn reduced<T: Reducible + Send>(
    counts: &[usize],
    len: usize,
    op: Reduce,
    value: impl Fn(usize, usize) -> T + Sync,
) -> Vec<Vec<T>> {
    let results = in_processes(counts.len(), |process, mailbox| {
        let streams = cpu_streams(counts[process]);
        let group = Group::with_transport(&streams, mailbox).unwrap();
        let upload = |(rank, stream): (usize, &Stream)| {
            stream.upload(&Vec::from_iter((0..len).map(|at| value(rank, at)))).unwrap()
        };
        let all = Vec::from_iter(group.local_ranks().zip(&streams).map(upload));
        group
            .reduce_scatter(&ptrs(&all), len, op)
            .and_then(|()| group.all_gather(&ptrs(&all), len))
            .unwrap();
        Vec::from_iter(
            streams.iter().zip(&all).map(|(stream, it)| stream.read_vec(it, len).unwrap()),
        )
    });
    results.concat()
}

#[test]
fn sixteen_bits_are_rounded_once_however_the_members_are_spread() {
    // In 16 bits, any two of the first would overflow, and each small one of the second would be lost.
    for (counts, len) in
        [(&[1, 1, 1, 1][..], 999), (&[2, 2], 999), (&[1, 2, 1], 999), (&[3, 1], 2 * SLICE - 1)]
    {
        let halves = reduced(counts, len, Reduce::Avg, |rank, _| {
            f16::from_f32(60_000.0 - 64.0 * rank as f32)
        });
        assert!(halves == vec![vec![f16::from_f32(59_904.0); len]; 4], "{counts:?}");
        let bfloats = reduced(counts, len, Reduce::Sum, |rank, at| {
            bf16::from_f32(if rank == at % 4 { 256.0 } else { 0.75 })
        });
        assert!(bfloats == vec![vec![bf16::from_f32(258.0); len]; 4], "{counts:?}");
    }
}

#[test]
fn every_operation_counts_every_member_once_and_rounds_alike_on_each_run() {
    let of = |rank: usize, at: usize| [7, -20, 4, 1, 30][(rank + at) % 5];
    for (op, expected) in
        [(Reduce::Sum, 22), (Reduce::Max, 30), (Reduce::Min, -20), (Reduce::Avg, 4)]
    {
        assert_eq!(reduced::<i64>(&[2, 1, 2], 11, op, of), vec![vec![expected; 11]; 5]);
    }
    let run = || {
        reduced(&[1, 2, 1], 5000, Reduce::Avg, |rank, at| {
            fastrand::Rng::with_seed((rank << 20 | at) as u64).f32() * 1e4
        })
    };
    let results = [run(), run()].concat();
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn a_call_waits_for_no_device_and_no_process_and_takes_bounded_memory() {
    let (has_called, len) = (Barrier::new(2), 10 * SLICE);
    on_simulated(2, |rank, _, stream, group| {
        let (x, y) = (stream.upload(&vec![1; len]).unwrap(), stream.upload(&[5]).unwrap());
        let (before, stall) = (stream.device().stats().staging_bytes, Stall::new(stream).unwrap());
        if rank == 1 {
            has_called.wait();
        }
        group.all_reduce(&[&x], len, Reduce::Sum).unwrap();
        assert_eq!(stream.device().stream().unwrap().get(&y).unwrap(), 5);
        assert!(stream.device().stats().staging_bytes == before && before < 14 << 20);
        drop(group);
        if rank == 0 {
            has_called.wait();
        }
        drop(stall);
        assert!(stream.read_vec(&x, len).unwrap() == vec![2; len]);
    });
}

#[test]
fn processes_that_disagree_all_get_an_error_and_keep_their_data() {
    on_simulated(3, |rank, _, stream, group| {
        let (is_odd, len) = (rank == 1, 2 * SLICE + 1);
        let x = stream.upload(&vec![1i32; len]).unwrap();
        let check = |queued: vaddr::Result<()>, cause: &str| {
            assert_refused(queued.and_then(|()| stream.sync()), ErrorKind::InvalidInput, cause);
            assert!(stream.device().stream().unwrap().read_vec(&x, len).unwrap() == vec![1; len]);
        };
        check(group.all_reduce(&[&x], if is_odd { 0 } else { len }, Reduce::Sum), "of 0 i32");
        check(group.all_reduce(&[&x], 9, if is_odd { Reduce::Max } else { Reduce::Sum }), "Max");
        let floats = || group.all_reduce(&[x.ptr().cast::<f32>()], len, Reduce::Sum);
        check(if is_odd { floats() } else { group.all_reduce(&[&x], len, Reduce::Sum) }, "f32");
        check(
            if is_odd {
                group.reduce_scatter(&[&x], 9, Reduce::Sum)
            } else {
                group.all_reduce(&[&x], 9, Reduce::Sum)
            },
            "reduce-scatter",
        );
        check(group.broadcast(&[&x], len, rank), "from member 1");
        group.all_reduce(&[&x], len, Reduce::Sum).unwrap();
        assert!(stream.read_vec(&x, len).unwrap() == vec![3; len]);
    });
}

#[test]
fn results_that_rest_on_a_refused_collective_stay_damaged() {
    on_simulated(2, |rank, _, stream, group| {
        let (x, y) = (stream.upload(&[1, 1]).unwrap(), stream.upload(&[0]).unwrap());
        group.all_reduce(&[&x], 1 + rank, Reduce::Sum).unwrap();
        stream.copy(&y, &x, 1).unwrap();
        assert_refused(stream.sync(), ErrorKind::InvalidInput, "asks for");
        let other = stream.device().stream().unwrap();
        assert_eq!(other.get(&x).unwrap(), 1);
        assert_refused(other.get(&y), ErrorKind::InvalidInput, "failed work on another stream");
    });
}

#[test]
fn a_refusal_in_one_process_reaches_the_others() {
    on_simulated(2, |rank, _, stream, group| {
        let x = stream.upload(&[1; 4][rank..]).unwrap();
        let queued = group.all_reduce(&[&x], 4, Reduce::Sum);
        if rank == 0 {
            assert_refused(
                queued.and_then(|()| stream.get(&x)),
                ErrorKind::Execution,
                "process 1 has failed: an all-reduce (Sum) of 4 i32: member 1",
            );
        } else {
            assert_refused(queued, ErrorKind::OutOfBounds, "member 1");
        }
        assert_sums(&group, stream, 4);
    });
    in_processes(3, |rank, mailbox| {
        let kind = if rank == 2 { ErrorKind::InvalidInput } else { ErrorKind::Execution };
        assert_refused(
            Group::with_transport(&cpu_streams(2 - rank), mailbox),
            kind,
            "at least one stream",
        );
    });
}

#[test]
fn failed_work_in_one_process_damages_the_result_in_all() {
    for (len, failed) in [(4, 0), (3 * SLICE, 2 * SLICE)] {
        on_simulated(2, |rank, sim, stream, group| {
            let x = stream.upload(&vec![1; len]).unwrap();
            if rank == 1 {
                sim.fail_next_command_later();
                stream.fill(&x + failed, 2, 1).unwrap();
            }
            group.all_reduce(&[&x], len, Reduce::Sum).unwrap();
            let other = stream.device().stream().unwrap();
            assert_eq!(other.get(&x + failed).unwrap_err().kind(), ErrorKind::Execution);
            assert_eq!(stream.sync().unwrap_err().kind(), ErrorKind::Execution);
            assert_sums(&group, stream, len);
        });
    }
}

#[test]
fn whichever_driver_call_fails_no_process_hangs_or_reads_a_wrong_result() {
    for len in [4, SLICE + 1] {
        let fails_at = |skipped: u64| {
            let outcomes = in_processes(2, |rank, mailbox| {
                let sim = Sim::new();
                let stream = sim.open("").unwrap().stream().unwrap();
                let group = Group::with_transport(std::slice::from_ref(&stream), mailbox).unwrap();
                let x = stream.upload(&vec![1; len]).unwrap();
                if rank == 1 {
                    sim.fail_call(skipped, ErrorKind::Driver);
                }
                let queued = group.all_reduce(&[&x], len, Reduce::Sum);
                if let Ok(found) = queued.and_then(|()| stream.read_vec(&x, len)) {
                    assert!(found == vec![2; len], "call {skipped}");
                }
                let was_reached = rank == 1 && !sim.cancel_failure();
                let _ = stream.sync();
                assert_sums(&group, &stream, len);
                assert_eq!(sim.violations(), [""; 0]);
                was_reached
            });
            outcomes[1]
        };
        assert!((0..).take_while(|&skipped| fails_at(skipped)).count() > 2);
    }
}

#[test]
fn a_process_that_leaves_ends_the_calls_of_the_others() {
    on_simulated(3, |rank, _, stream, group| {
        assert_sums(&group, stream, 4);
        for _ in 0..if rank == 1 { 0 } else { 2 } {
            let outcome = group.broadcast(&[VAddr::NULL], 0, 0).and_then(|()| stream.sync());
            assert_refused(outcome, ErrorKind::Execution, "process 1 has left");
        }
    });
}

#[test]
fn members_on_threads_span_processes_and_one_that_is_dropped_ends_the_group() {
    let has_ended = Barrier::new(2);
    in_processes(2, |_, mailbox| {
        let group = Group::with_transport(&cpu_streams(2), mailbox).unwrap();
        thread::scope(|scope| {
            for mut member in group.members() {
                scope.spawn(move || {
                    let (stream, rank) = (member.stream().clone(), member.rank());
                    let x = stream.upload(&[1 << rank]).unwrap();
                    let mut add =
                        |len| member.all_reduce(&x, len, Reduce::Sum).and_then(|()| stream.get(&x));
                    assert!(
                        add(usize::from(rank != 3))
                            .unwrap_err()
                            .to_string()
                            .contains("member 3 for")
                    );
                    assert_eq!(add(1).unwrap(), 15);
                    if rank != 3 {
                        assert_eq!(add(1).unwrap_err().kind(), ErrorKind::Execution);
                    }
                });
            }
        });
        has_ended.wait();
    });
}
