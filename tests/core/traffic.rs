//! The copies that `spill=on` avoids, the host memory that it keeps, and the budget that it gives back.

use vaddr::{Access, Allocation, Arg, Device, ErrorKind, Grid, Rows, Stream};
use vaddr_testkit::{Sim, Stall};

use crate::assert_clean;
use crate::common::{add_kernel, assert_refused, bring_back, items};
use crate::overlap::beside;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn with_stream(options: &str, body: impl FnOnce(&Sim, &Stream)) {
    let sim = Sim::new();
    let stream = sim.open(&format!("spill=on,{options}")).unwrap().stream().unwrap();
    body(&sim, &stream);
    drop(stream);
    assert_clean(&sim);
}

fn spill_all(stream: &Stream) {
    let (device, budget_bytes) = (stream.device(), stream.device().stats().budget_bytes);
    device.set_budget(0).and_then(|()| device.set_budget(budget_bytes)).unwrap();
}

/// The bytes that `call` moves to the host, and back.
fn traffic(device: &Device, call: impl FnOnce()) -> [usize; 2] {
    let before = device.stats();
    call();
    let after = device.stats();
    [after.spilled_bytes - before.spilled_bytes, after.restored_bytes - before.restored_bytes]
        .map(|it| it as usize)
}

fn ramp(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

#[test]
fn every_kind_of_read_takes_spilled_memory_from_the_host() {
    with_stream("budget=1MiB", |_, stream| {
        let (device, values) = (stream.device(), ramp(200 * KIB));
        let (x, range) = (stream.upload(&values).unwrap(), device.reserve::<u8>(4 * MIB).unwrap());
        stream.write(&range + 1000, &values).unwrap();
        spill_all(stream);
        let _resident = stream.upload(&vec![1u8; MIB]).unwrap();
        let read = || {
            for start in [x.ptr(), &range + 1000] {
                assert!(stream.read_vec(start, values.len()).unwrap() == values);
                let transfer =
                    stream.read_async(device.host_buffer(9).unwrap(), start + 7).unwrap();
                assert_eq!(*transfer.wait().unwrap(), values[7..16]);
                let rows =
                    Rows { width_bytes: 2, height: 2, dst_pitch_bytes: 2, src_pitch_bytes: 100 };
                let mut corners = [0; 4];
                stream.read_2d(&mut corners, start, rows).unwrap();
                assert_eq!(corners, [0, 1, 100, 101]);
            }
            assert_eq!(stream.read_vec(&range + 998, 4).unwrap(), [0, 0, 0, 1]);
        };
        assert_eq!(traffic(device, read), [0, 0]);
    });
}

#[test]
fn a_read_on_the_host_still_reports_damage() {
    with_stream("budget=1MiB", |sim, stream| {
        let x = stream.upload(&[1u8; 1000]).unwrap();
        sim.fail_next_command_later();
        stream.set(&x, 2).unwrap();
        spill_all(stream);
        let other = stream.device().stream().unwrap();
        assert_refused(other.get(&x), ErrorKind::Execution, "failed work on another stream");
        stream.fill(&x, 3, 1000).unwrap();
        assert_eq!(other.get(&x).unwrap(), 3);
    });
}

#[test]
fn a_fill_of_spilled_memory_is_remembered_at_any_phase() {
    const LEN: usize = 40_000;
    let pattern = [1u8, 2, 3, 4, 5, 6, 7, 8];
    let expected = pattern.repeat(LEN / 8);
    for is_range in [false, true] {
        with_stream("budget=1MiB", |_, stream| {
            let device = stream.device();
            let x = if is_range { device.reserve(LEN) } else { device.allocate(LEN) }.unwrap();
            stream.write(&x, &ramp(LEN)).unwrap();
            spill_all(stream);
            let fill_and_use = || {
                stream.fill_bytes(x.addr(), &pattern, LEN as u64).unwrap();
                assert_eq!(device.stats().reserved_bytes, 0);
                assert_eq!(stream.read_vec(&x + 3, 9000).unwrap(), expected[3..9003]);
                // In a range this cuts the segment within a pattern, and the next call merges the parts.
                drop(stream.pin(&x + 5003, 4099, Access::Read).unwrap());
                assert_eq!(stream.read_vec(&x + 5003, 4099).unwrap(), expected[5003..9102]);
                drop(stream.pin(&x, LEN, Access::Read).unwrap());
                assert!(stream.read_vec(&x, LEN).unwrap() == expected);
            };
            assert_eq!(traffic(device, fill_and_use), [0, 0]);
            spill_all(stream);
            stream.fill(&x, 9, LEN).and_then(|()| stream.write(&x + 1, &[7])).unwrap();
            assert_eq!(stream.read_vec(&x, 3).unwrap(), [9, 7, 9]);
        });
    }
}

#[test]
fn an_argument_that_is_overwritten_does_not_come_back() {
    with_stream("budget=1MiB", |_, stream| {
        let copy = |grid: &Grid, from: *const u8, to: *mut u8| {
            // SAFETY: both have a byte for each work-item, and they are the same or apart.
            unsafe { to.copy_from(from, grid.items()) }
        };
        let copy = stream.device().host_kernel("copy", copy).unwrap();
        let [x, y] = [1u8, 2].map(|value| stream.upload(&[value; 1000]).unwrap());
        let restored_by = |from: &Allocation<u8>, len| {
            stream.fill(&y, 2, 1000).and_then(|()| stream.write(&y + 1, &[2])).unwrap();
            spill_all(stream);
            // SAFETY: both extents have a byte for each work-item.
            let launch =
                || unsafe { stream.launch(&copy, len, (from, Arg::overwrites(&y, len))) }.unwrap();
            let [_, restored_bytes] = traffic(stream.device(), launch);
            spill_all(stream);
            (restored_bytes, [0, 999].map(|at| stream.get(&y + at).unwrap()))
        };
        assert_eq!(restored_by(&x, 1000), (1000, [1, 1]));
        assert_eq!(restored_by(&x, 999), (2000, [1, 2]));
        assert_eq!(restored_by(&y, 1000), (1000, [2, 2]), "another argument reads it");
    });
}

#[test]
fn only_the_tail_of_a_large_tensor_makes_way() {
    with_stream("budget=20MiB", |_, stream| {
        let (device, values) = (stream.device(), ramp(16 * MIB));
        let large = stream.upload(&values).unwrap();
        let mut small = None;
        assert_eq!(
            traffic(device, || small = stream.upload(&vec![5u8; 6 * MIB]).ok()),
            [6 * MIB, 0]
        );
        let small = small.unwrap();
        for _ in 0..8 {
            let in_turn = || [&large, &small].into_iter().for_each(|it| bring_back(stream, it));
            assert_eq!(traffic(device, in_turn)[1], 12 * MIB);
        }
        assert!(stream.read_vec(&large, values.len()).unwrap() == values);
        assert_eq!(stream.get(&small + 9).unwrap(), 5);
    });
}

#[test]
fn an_idle_victim_goes_before_a_busy_one() {
    with_stream("budget=1MiB", |_, stream| {
        let slow = stream.device().stream().unwrap();
        let all = [1u8, 2, 3, 4].map(|value| stream.upload(&vec![value; 256 * KIB]).unwrap());
        let stall = Stall::new(&slow).unwrap();
        slow.set(&all[0], 9).unwrap();
        all[1..].iter().for_each(|it| stream.set(it, 9).and_then(|()| stream.sync()).unwrap());
        beside(stall, || drop(stream.upload(&vec![5u8; 256 * KIB]).unwrap()));
    });
}

#[test]
fn host_memory_is_recycled_and_never_passes_its_budget() {
    with_stream("budget=1MiB,host-budget=2MiB", |_, stream| {
        let (mut random, mut all) =
            (fastrand::Rng::with_seed(1), Vec::<(Allocation<u8>, u8)>::new());
        for round in 0..crate::rounds(600) {
            let len = random.usize(1..120 * KIB);
            while all.iter().map(|it| it.0.len()).sum::<usize>() + len > 2700 * KIB {
                let (memory, byte) = all.swap_remove(random.usize(..all.len()));
                assert!(
                    stream.read_vec(&memory, memory.len()).unwrap() == vec![byte; memory.len()]
                );
            }
            all.push((stream.upload(&vec![round as u8; len]).unwrap(), round as u8));
            bring_back(stream, &all[random.usize(..all.len())].0);
            assert!(stream.device().stats().host_bytes <= 2 << 20, "in round {round}");
        }
        drop(all);
        stream.device().trim().unwrap();
        assert_eq!(stream.device().stats().host_bytes, 0);
    });
}

#[test]
fn a_driver_that_locks_no_more_memory_is_asked_once_and_stops_nothing() {
    with_stream("budget=12MiB", |sim, stream| {
        sim.limit_locked_memory(10 << 20);
        let all = [9, 10, 11].map(|len| (stream.upload(&ramp(len * MIB)).unwrap(), len * MIB));
        for (memory, len) in all.iter().chain(&all) {
            bring_back(stream, memory);
            assert!(stream.read_vec(memory, *len).unwrap() == ramp(*len));
        }
        assert_eq!(sim.refused_locks(), 1);
    });
}

#[test]
fn a_shortage_at_any_enqueue_gives_memory_back_and_tries_again() {
    type Call = fn(&Stream, &Allocation<u8>) -> vaddr::Result<()>;
    let calls: [Call; 4] = [
        |stream, x| stream.set(x, 2),
        |stream, x| stream.write(x, &[2]),
        |stream, x| stream.copy(x, x + 1, 1),
        // SAFETY: there is a byte for the work-item.
        |stream, x| unsafe { stream.launch(&add_kernel(stream.device())?, items(1), (1u8, x)) },
    ];
    for call in calls {
        with_stream("budget=1MiB", |sim, stream| {
            let all = [(); 4]
                .map(|()| stream.upload(&[vec![1u8], vec![2; 256 * KIB - 1]].concat()).unwrap());
            sim.limit_commands_to(600 << 10);
            call(stream, &all[0]).unwrap();
            assert_eq!(
                (stream.get(&all[0]).unwrap(), stream.device().stats().reserved_bytes),
                (2, 512 << 10)
            );
            sim.limit_commands_to(0);
            assert_refused(call(stream, &all[0]), ErrorKind::OutOfMemory, "");
            assert!(all[1..].iter().all(|it| stream.get(it).unwrap() == 1));
        });
    }
}

#[test]
fn an_allocation_that_a_lower_budget_cannot_hold_is_paged_by_parts() {
    with_stream("budget=16MiB", |_, stream| {
        let (x, values) = (stream.allocate::<u8>(2 * MIB).unwrap(), ramp(2 * MIB));
        stream.device().set_budget(1 << 20).unwrap();
        stream.write(&x, &values).and_then(|()| stream.fill(&x, 7, 2 * MIB - 9)).unwrap();
        assert_eq!(stream.read_vec(&x + (2 * MIB - 10), 2).unwrap(), [7, values[2 * MIB - 9]]);
    });
}

#[test]
fn a_lower_budget_compacts_and_spills_or_else_changes_nothing() {
    let sim = Sim::new();
    let open = |spec: &str| {
        if spec == "cpu" {
            Device::open("cpu,budget=4MiB")
        } else {
            sim.open(&format!("budget=4MiB,{spec}"))
        }
    };
    for (spec, least_bytes) in [("spill=on", 64 << 10), ("spill=off", 1 << 20), ("cpu", 3 << 20)] {
        let stream = open(spec).unwrap().stream().unwrap();
        let device = stream.device();
        let all =
            Vec::from_iter((0..128).map(|byte| stream.upload(&[byte as u8; 16 * KIB]).unwrap()));
        let kept = Vec::from_iter(all.into_iter().step_by(2));
        device.set_budget(least_bytes).unwrap();
        assert!(device.stats().reserved_bytes <= least_bytes, "{spec}");
        let pinned = stream.pin(&kept[0], 1, Access::Read).unwrap();
        assert_refused(device.set_budget(1000), ErrorKind::OutOfMemory, "a budget of 1000 bytes");
        assert_eq!(device.stats().budget_bytes, least_bytes);
        drop(pinned);
        device.set_budget(16 << 20).unwrap();
        drop(stream.upload(&vec![0u8; 12 * MIB]).unwrap());
        assert!(
            kept.iter().zip((0..).step_by(2)).all(|(it, byte)| stream.get(it + 9).unwrap() == byte)
        );
    }
    assert_clean(&sim);
}
