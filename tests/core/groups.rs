//! Collectives on the CPU and on simulated devices.

use std::thread;

use vaddr::{Allocation, Device, ErrorKind, Group, Reduce, Stream, f16};
use vaddr_testkit::{Sim, Stall};

use crate::common::assert_refused;
use crate::common::groups::{assert_every_reduction, ptrs};
use crate::timed::Timed;

fn simulated(size: usize, options: &str) -> (Vec<Sim>, Vec<Stream>) {
    let sims = Vec::from_iter((0..size).map(|_| Sim::new()));
    let streams = sims.iter().map(|sim| sim.open(options).unwrap().stream().unwrap()).collect();
    (sims, streams)
}

fn filled(streams: &[Stream], len: usize) -> Vec<Allocation<u32>> {
    streams
        .iter()
        .zip(1..)
        .map(|(stream, value)| stream.upload(&vec![value; len]).unwrap())
        .collect()
}

fn assert_no_violations(sims: &[Sim]) {
    sims.iter().for_each(|sim| assert_eq!(sim.violations(), [""; 0]));
}

#[test]
fn every_reduction_of_every_type() {
    let (sims, mut streams) = simulated(2, "");
    streams.push(Device::open("cpu").unwrap().stream().unwrap());
    assert_every_reduction(&streams);
    assert_no_violations(&sims);
}

/// Some members share a device, some buffers are reserved with regions and gaps, and some are larger than their device.
#[test]
fn random_collectives_follow_plain_arrays() {
    let mut random = fastrand::Rng::with_seed(21);
    for round in 0..60 {
        let (size, len) =
            (random.usize(1..=5), random.choice([0, 1, 3, 1000, 70_001, 300_000]).unwrap());
        let (mut sims, mut streams, mut memory, mut model) =
            (Vec::new(), Vec::<Stream>::new(), Vec::new(), Vec::new());
        for _ in 0..size {
            let kind = random.u8(..5);
            sims.push(Sim::new());
            let device = match (kind, streams.last()) {
                (0, _) => Device::open("cpu").unwrap(),
                (1, Some(last)) => last.device().clone(),
                (2, _) => sims[sims.len() - 1].open("budget=512KiB,spill=on").unwrap(),
                _ => sims[sims.len() - 1].open("").unwrap(),
            };
            let (stream, is_reserved) = (device.stream().unwrap(), kind != 4);
            let buffer: Allocation<u32> =
                if is_reserved { device.reserve(len + 9) } else { device.allocate(len + 9) }
                    .unwrap();
            let mut values = Vec::from_iter((0..len + 9).map(|_| random.u32(..)));
            let written = if is_reserved { random.usize(1..len + 9) } else { len + 9 };
            if is_reserved {
                device.set_region(&buffer, written.div_ceil(2), None).unwrap();
            }
            stream.write(&buffer, &values[..written]).unwrap();
            values[written..].fill(0);
            memory.push(buffer);
            model.push(values);
            streams.push(stream);
        }
        let group = Group::new(&streams).unwrap();
        for _ in 0..3 {
            let offsets = Vec::from_iter((0..size).map(|_| random.usize(..9)));
            let at = Vec::from_iter(
                memory.iter().zip(&offsets).map(|(buffer, &offset)| buffer + offset),
            );
            let of = |rank: usize, index: usize| model[rank][offsets[rank] + index];
            let sums = || {
                Vec::from_iter((0..len).map(|index| {
                    (0..size).fold(0u32, |sum, rank| sum.wrapping_add(of(rank, index)))
                }))
            };
            let (root, shares) = (
                random.usize(..size),
                (0..size).flat_map(|rank| group.share(rank, len).map(move |it| (rank, it))),
            );
            let (queued, result) = match random.u8(..4) {
                0 => (group.all_reduce(&at, len, Reduce::Sum), sums()),
                1 => (
                    group
                        .reduce_scatter(&at, len, Reduce::Sum)
                        .and_then(|()| group.all_gather(&at, len)),
                    sums(),
                ),
                2 => (
                    group.all_gather(&at, len),
                    shares.map(|(rank, index)| of(rank, index)).collect(),
                ),
                _ => (
                    group.broadcast(&at, len, root),
                    (0..len).map(|index| of(root, index)).collect(),
                ),
            };
            queued.unwrap();
            model
                .iter_mut()
                .zip(offsets)
                .for_each(|(values, offset)| values[offset..][..len].copy_from_slice(&result));
        }
        drop(group);
        for (rank, stream) in streams.iter().enumerate() {
            let other = stream.device().stream().unwrap();
            assert!(
                other.read_vec(&memory[rank], len + 9).unwrap() == model[rank],
                "round {round}, member {rank}"
            );
        }
        assert_no_violations(&sims);
    }
}

#[test]
fn rounding_is_the_same_on_every_member_and_run() {
    let run = || {
        let ((_, streams), mut random) = (simulated(5, ""), fastrand::Rng::with_seed(3));
        let mut upload = |stream: &Stream| {
            stream.upload(&Vec::from_iter((0..200_000).map(|_| random.f32() * 1e4 - 5e3))).unwrap()
        };
        let all = Vec::from_iter(streams.iter().map(&mut upload));
        Group::new(&streams).unwrap().all_reduce(&ptrs(&all), 200_000, Reduce::Sum).unwrap();
        Vec::from_iter(
            streams
                .iter()
                .zip(&all)
                .map(|(stream, it)| stream.read_vec(it.ptr().cast::<u32>(), 200_000).unwrap()),
        )
    };
    let results = [run(), run()].concat();
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn a_collective_is_queued_and_each_stream_waits_for_it() {
    for len in [5, 1 << 20] {
        let (_, streams) = simulated(2, "");
        let (group, all, stall) = (
            Group::new(&streams).unwrap(),
            filled(&streams, len),
            Stall::new(&streams[0]).unwrap(),
        );
        group.all_reduce(&ptrs(&all), len, Reduce::Sum).unwrap();
        let end = streams[1].record().unwrap();
        assert!(!end.is_done().unwrap());
        drop((stall, group));
        assert_eq!(streams[1].read_vec(&all[1], len).unwrap(), vec![3; len]);
    }
}

#[test]
fn a_bad_call_queues_nothing() {
    use ErrorKind::*;
    let ((sims, streams), len) = (simulated(3, "budget=400KiB"), 100 << 10);
    let (group, all) = (Group::new(&streams).unwrap(), filled(&streams, len));
    let (at, sum) = (ptrs(&all), Reduce::Sum);
    let calls = || sims.iter().map(Sim::calls).sum::<u64>();
    group.all_reduce(&at, 0, sum).unwrap();
    assert_refused(group.all_reduce(&at, len, sum), OutOfMemory, "member 0");
    let before = calls();
    assert_refused(group.all_reduce(&[at[0], at[1], at[2] + 1], len, sum), OutOfBounds, "member 2");
    assert_refused(group.all_gather(&[at[0], at[2], at[1]], 1), Foreign, "member 1");
    assert_refused(
        group.all_reduce(&[at[0], (at[1].addr() + 2).cast(), at[2]], 1, sum),
        Misaligned,
        "member 1",
    );
    assert_refused(group.all_gather(&at, usize::MAX), OutOfBounds, "member 0");
    assert_refused(group.all_gather(&at[..2], 1), InvalidInput, "2 addresses");
    assert_refused(group.broadcast(&at, 1, 3), InvalidInput, "only 3 members");
    assert_eq!(calls(), before);
    let twice = Group::new(&[streams[0].clone(), streams[0].clone()]).unwrap();
    assert_refused(
        twice.all_gather(&[at[0], at[0] + 9], 10),
        InvalidInput,
        "overlaps that of member 0",
    );
    assert_refused(Group::new(&[]), InvalidInput, "at least one");
    for ((stream, memory), value) in streams.iter().zip(&all).zip(1..) {
        assert_eq!(stream.read_vec(memory, len).unwrap(), vec![value; len]);
    }
}

#[test]
fn memory_stays_bounded_whatever_the_size() {
    let ((_, streams), len) = (simulated(3, ""), 16 << 20);
    let (group, all) = (Group::new(&streams).unwrap(), filled(&streams, len));
    let stall = Stall::new(&streams[1]).unwrap();
    (0..3).for_each(|_| group.all_reduce(&ptrs(&all), len, Reduce::Sum).unwrap());
    for stats in streams.iter().map(|stream| stream.device().stats()) {
        assert!(
            stats.staging_bytes <= 8 << 20 && stats.peak_live_bytes <= (64 + 8) << 20,
            "{stats:?}"
        );
    }
    drop(stall);
    assert_eq!(streams[0].get(&all[0] + (len - 1)).unwrap(), 54);
}

#[test]
fn failed_work_on_one_member_reaches_all_and_the_group_goes_on() {
    for (size, len, is_before) in
        [(2, 5, true), (2, 5, false), (3, 100_000, true), (3, 100_000, false)]
    {
        let (sims, streams) = simulated(size, "");
        let (group, all) = (Group::new(&streams).unwrap(), filled(&streams, len));
        sims[1].fail_next_command_later();
        if is_before {
            streams[1].fill(&all[1], 2, 1).unwrap();
        }
        group.all_reduce(&ptrs(&all), len, Reduce::Sum).unwrap();
        streams
            .iter()
            .for_each(|stream| assert_refused(stream.sync(), ErrorKind::Execution, "injected"));
        streams.iter().zip(&all).for_each(|(stream, memory)| stream.fill(memory, 4, len).unwrap());
        group.all_reduce(&ptrs(&all), len, Reduce::Sum).unwrap();
        for (stream, memory) in streams.iter().zip(&all) {
            stream.device().sync().unwrap();
            assert_eq!(stream.read_vec(memory, len).unwrap(), vec![4 * size as u32; len]);
        }
    }
}

#[test]
fn damage_that_was_reported_still_reaches_the_others() {
    for len in [5, 100_000] {
        let (sims, streams) = simulated(2, "");
        let (group, all) = (Group::new(&streams).unwrap(), filled(&streams, len));
        sims[0].fail_next_command_later();
        assert_refused(
            streams[0].fill(&all[0], 2, len).and_then(|()| streams[0].sync()),
            ErrorKind::Execution,
            "injected",
        );
        group.all_reduce(&ptrs(&all), len, Reduce::Sum).unwrap();
        assert_refused(streams[1].read_vec(&all[1], len), ErrorKind::Execution, "injected");
    }
}

#[test]
fn a_shortage_at_the_first_chunk_damages_nothing() {
    let device = Sim::new().open("budget=1MiB,spill=on").unwrap();
    let (streams, len) = ([(); 2].map(|()| device.stream().unwrap()), 200_000);
    let all = filled(&streams, len);
    assert_refused(
        Group::new(&streams).unwrap().all_gather(&ptrs(&all), len),
        ErrorKind::OutOfMemory,
        "member",
    );
    assert_eq!(streams[1].read_vec(&all[1], len).unwrap(), vec![2; len]);
}

#[test]
fn whichever_driver_call_fails_no_member_reads_a_wrong_result() {
    let (len, mut failures) = (40_000, 0);
    for skipped in 0.. {
        let (sims, streams) = simulated(3, "");
        let (group, all) = (Group::new(&streams).unwrap(), filled(&streams, len));
        sims[1].fail_call(skipped, ErrorKind::Driver);
        let queued = group.all_reduce(&ptrs(&all), len, Reduce::Sum);
        let is_over = sims[1].cancel_failure();
        for ((stream, memory), own) in streams.iter().zip(&all).zip(1..) {
            match stream.read_vec(memory, len) {
                Ok(found) => assert!(
                    found == vec![if queued.is_ok() { 6 } else { own }; len],
                    "call {skipped}"
                ),
                Err(_) => failures += 1,
            }
        }
        assert_no_violations(&sims);
        if is_over {
            return assert!(
                skipped > 20 && failures > 20,
                "{skipped} calls and {failures} failures"
            );
        }
    }
}

#[test]
fn members_on_threads_meet_disagree_and_leave() {
    let (sims, streams) = simulated(3, "");
    let members = Group::new(&streams).unwrap().members();
    thread::scope(|scope| {
        for mut member in members {
            scope.spawn(move || {
                let (rank, x) = (member.rank(), member.stream().upload(&[1u32; 50]).unwrap());
                for round in 0..200 {
                    member.stream().fill(&x, round + rank as u32, 50).unwrap();
                    member.all_reduce(&x, 50, Reduce::Sum).unwrap();
                    assert_eq!(member.stream().get(&x + 49).unwrap(), 3 * round + 3);
                }
                let shorter = member.all_reduce(&x, 50 - rank / 2, Reduce::Sum);
                assert_refused(
                    shorter,
                    ErrorKind::InvalidInput,
                    "member 2 for an all-reduce (Sum) of 49 u32",
                );
                let of_floats = match rank {
                    1 => member.all_reduce(x.ptr().cast::<f32>(), 50, Reduce::Sum),
                    _ => member.all_reduce(&x, 50, Reduce::Sum),
                };
                assert_refused(of_floats, ErrorKind::InvalidInput, "50 f32");
                assert_refused(
                    member.all_gather(&x + rank % 2, 50),
                    ErrorKind::OutOfBounds,
                    "member 1",
                );
                member.broadcast(&x, 50, 2).unwrap();
                if rank == 1 {
                    return;
                }
                for _ in 0..2 {
                    assert_refused(
                        member.all_gather(&x, 50),
                        ErrorKind::Execution,
                        "member 1 of the group has been dropped",
                    );
                }
            });
        }
    });
    assert_no_violations(&sims);
}

/// In virtual time, where adding takes half as long as sending. Without overlap it would take 2.25 times the link's time.
#[test]
fn each_member_sends_the_least_possible_and_keeps_its_link_busy() {
    for (size, len) in
        [(2, 16 << 20), (3, (16 << 20) + 1), (5, 1 << 20), (8, 16 << 20), (16, 16 << 20)]
    {
        let first = Timed::new(4.0);
        let devices = Vec::from_iter((0..size).map(|_| first.another()));
        let streams =
            Vec::from_iter(devices.iter().map(|device| device.open("").stream().unwrap()));
        let all = Vec::from_iter(streams.iter().map(|stream| stream.allocate::<f32>(len).unwrap()));
        let group = Group::new(&streams).unwrap();
        // The first call also locks its staging memory.
        let [start, end] = [(); 2].map(|()| {
            group.all_reduce(&ptrs(&all), len, Reduce::Sum).unwrap();
            streams.iter().for_each(|stream| stream.sync().unwrap());
            first.now()
        });
        let least_bytes = (2 * (size - 1) * 4 * len) as f64 / size as f64;
        assert!(devices.iter().all(|device| device.sent_bytes() as f64 <= 2.002 * least_bytes));
        let busy = (end - start) / (4.0 * least_bytes);
        assert!(busy < 1.3, "{size} devices take {busy} times their links' time");
    }
}

/// Each sum would be 2048 if a partial one were rounded to a half.
#[test]
fn halves_add_in_single_precision_on_shared_spilling_and_divided_buffers() {
    let (sims, mut streams) = simulated(2, "budget=512KiB,spill=on");
    let cpu = Device::open("cpu").unwrap();
    streams.insert(0, cpu.stream().unwrap());
    streams.extend([streams[1].device().stream().unwrap(), cpu.stream().unwrap()]);
    let (group, len) = (Group::new(&streams).unwrap(), 400_003);
    let upload = |(rank, stream): (usize, &Stream)| {
        let (device, values) = (
            stream.device(),
            (0..len).map(|at| f16::from_f32(if at % 5 == rank { 2048.0 } else { 0.5 })),
        );
        let range = device.reserve(len).unwrap();
        device.set_region(&range, 1001 + 70_000 * rank, None).unwrap();
        stream.write(&range, &Vec::from_iter(values)).unwrap();
        range
    };
    let all = Vec::from_iter(streams.iter().enumerate().map(upload));
    group.all_reduce(&ptrs(&all), len, Reduce::Sum).unwrap();
    for (stream, range) in streams.iter().zip(&all) {
        assert!(stream.read_vec(range, len).unwrap() == vec![f16::from_f32(2050.0); len]);
    }
    assert_no_violations(&sims);
}
