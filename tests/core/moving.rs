//! Compaction and spilling, on the simulated device.

use vaddr::{Access, Allocation, BufferId, Device, ErrorKind, Grid, Request, Stream};
use vaddr_testkit::{Sim, Stall};

use crate::assert_clean;
use crate::common::{assert_refused, bring_back};

const KIB: usize = 1 << 10;

fn with_stream(options: &str, body: impl FnOnce(&Sim, &Device, &Stream)) {
    let sim = Sim::new();
    let stream = sim.open(options).unwrap().stream().unwrap();
    body(&sim, stream.device(), &stream);
    assert!(stream.device().stats().peak_reserved_bytes <= stream.device().stats().budget_bytes);
    drop(stream);
    assert_clean(&sim);
}

/// An allocation whose every byte is its tag.
struct Tagged(Allocation<u8>, u8);

fn tagged(stream: &Stream, len: usize, tags: std::ops::Range<u8>) -> Vec<Tagged> {
    tags.map(|tag| Tagged(stream.upload(&vec![tag; len]).unwrap(), tag)).collect()
}

#[track_caller]
fn assert_intact(stream: &Stream, all: &[Tagged]) {
    for Tagged(memory, tag) in all {
        assert!(
            stream.read_vec(memory, memory.len()).unwrap() == vec![*tag; memory.len()],
            "{tag}"
        );
    }
}

/// Fills a budget of 1 MiB, and frees every other allocation.
fn riddled(stream: &Stream) -> Vec<Tagged> {
    tagged(stream, 16 * KIB, 0..64).into_iter().step_by(2).collect()
}

fn spilled(device: &Device, all: &[Tagged]) -> Vec<u8> {
    let is_spilled = |it: &&Tagged| device.resolve(&it.0).unwrap().buffer == BufferId::SPILLED;
    all.iter().filter(is_spilled).map(|it| it.1).collect()
}

#[test]
fn compaction_frees_the_budget_to_its_last_byte() {
    with_stream("budget=1MiB", |_, device, stream| {
        let all = riddled(stream);
        assert_refused(
            device.allocate::<u8>(512 * KIB + 1),
            ErrorKind::OutOfMemory,
            "1 bytes too many",
        );
        assert_eq!(device.stats().moved_bytes, 0, "a hopeless request moves nothing");
        let _rest = device.allocate::<u8>(512 * KIB).unwrap();
        assert_intact(stream, &all);
        let stats = device.stats();
        assert_eq!((stats.moved_bytes, stats.spilled_bytes, stats.host_bytes), (256 << 10, 0, 0));
    });
}

#[test]
fn one_block_that_is_the_whole_budget_is_compacted_around_its_pin() {
    with_stream("budget=1MiB", |_, device, stream| {
        drop(stream.allocate::<u8>(1024 * KIB).unwrap());
        // A smaller allocation would not start on the empty block.
        let [_, back] = [(); 2].map(|()| stream.allocate::<u8>(512 * KIB).unwrap());
        let first = stream.allocate::<u8>(128 * KIB).unwrap();
        drop(back);
        let all: Vec<_> = tagged(stream, 64 * KIB, 0..14).into_iter().step_by(2).collect();
        let (_pinned, place) =
            (stream.pin(&all[1].0, 1, Access::Read).unwrap(), device.resolve(&all[1].0).unwrap());
        assert_refused(
            device.allocate::<u8>(385 * KIB),
            ErrorKind::OutOfMemory,
            "65536 of them pinned",
        );
        drop(device.allocate::<u8>(384 * KIB).unwrap());
        assert_eq!(
            (device.resolve(&all[1].0).unwrap(), device.stats().driver_allocations),
            (place, 1)
        );
        assert_intact(stream, &all);
        drop(first);
    });
}

#[test]
fn compaction_on_request_keeps_its_limit_and_each_alignment() {
    with_stream("budget=1MiB", |_, device, stream| {
        let (all, request) = (riddled(stream), Request::bytes(100).aligned(4096));
        let _odd = stream.allocate::<u8>(1).unwrap();
        let aligned = stream.allocate_raw(request).unwrap();
        assert_eq!(device.compact(0).unwrap(), 0);
        assert!((1..=70 << 10).contains(&device.compact(70 << 10).unwrap()));
        assert!(device.stats().reserved_bytes > 800 << 10);
        device.compact(u64::MAX).unwrap();
        assert!(device.stats().reserved_bytes < 560 << 10, "{:?}", device.stats());
        assert_eq!(device.resolve(aligned).unwrap().offset % 4096, 0);
        assert_intact(stream, &all);
    });
}

#[test]
fn a_driver_that_has_less_than_the_budget_is_made_room_in_too() {
    with_stream("spill=on", |sim, device, stream| {
        sim.limit_memory(8 << 20);
        let all = tagged(stream, 3 << 20, 0..5);
        assert_intact(stream, &all);
        assert_refused(device.allocate::<u8>(9 << 20), ErrorKind::OutOfMemory, "create_buffer");
        assert_intact(stream, &all);
    });
}

#[test]
fn an_empty_allocation_that_a_failed_compaction_left_on_the_host_comes_back() {
    with_stream("", |sim, device, stream| {
        let empty = device.allocate::<u8>(0).unwrap();
        sim.limit_memory(0);
        assert_refused(device.compact(u64::MAX), ErrorKind::OutOfMemory, "waits on the host");
        assert_eq!(device.resolve(&empty).unwrap().buffer, BufferId::SPILLED);
        sim.limit_memory(u64::MAX);
        drop(stream.pin(&empty, 0, Access::Read).unwrap());
        assert_ne!(device.resolve(&empty).unwrap().buffer, BufferId::SPILLED);
    });
}

#[test]
fn the_least_recently_used_is_spilled_and_only_changes_are_copied_again() {
    for options in ["budget=1MiB,spill=on", "budget=1MiB,spill=on,pool=off"] {
        with_stream(options, |_, device, stream| {
            let mut all = tagged(stream, 256 * KIB, 0..4);
            stream.get(&all[0].0 + 5).unwrap();
            all.extend(tagged(stream, 256 * KIB, 4..6));
            assert_eq!(spilled(device, &all), [1, 2]);
            stream.prefetch(&all[1].0 + 9).and_then(|()| stream.sync()).unwrap();
            assert_eq!(spilled(device, &all), [2, 3]);

            let use_all = |all: &[Tagged]| all.iter().for_each(|it| bring_back(stream, &it.0));
            use_all(&all);
            use_all(&all);
            assert_eq!(device.stats().spilled_bytes, 6 * (256 << 10));
            all[0].1 = 77;
            stream.write(&all[0].0, &[77; 256 * KIB]).unwrap();
            drop(stream.allocate::<u8>(1 << 20).unwrap());
            assert_intact(stream, &all);
            assert_eq!(device.stats().spilled_bytes, 7 * (256 << 10));
            drop(all);
            device.trim().unwrap();
            assert_eq!((device.stats().host_bytes, device.stats().absent_bytes), (0, 0));
        });
    }
}

#[test]
fn operands_that_cannot_be_resident_together_are_refused_by_how_much() {
    with_stream("budget=1MiB,spill=on", |_, device, stream| {
        let all = tagged(stream, 600 * KIB, 0..2);
        let both = device.host_kernel("both", |_: &Grid, _: *const u8, _: *const u8| {}).unwrap();
        // SAFETY: the kernel touches nothing.
        let launched = unsafe { stream.launch(&both, 1, (all[0].0.addr(), all[1].0.addr())) };
        assert_refused(launched, ErrorKind::OutOfMemory, "180224 bytes too many");
        let pinned = stream.pin(&all[1].0, 1, Access::Read).unwrap();
        let whole = stream.pin(&all[0].0, all[0].0.len(), Access::Read);
        assert_refused(whole, ErrorKind::OutOfMemory, "614400 of them pinned");
        stream.prefetch(&all[0].0).and_then(|()| stream.sync()).unwrap();
        assert_eq!(spilled(device, &all), [0]);
        drop(pinned);
        assert_intact(stream, &all);
    });
}

#[test]
fn the_host_budget_holds_and_leaves_all_memory_in_reach() {
    with_stream("budget=1MiB,spill=on,host-budget=512KiB", |_, device, stream| {
        let all = tagged(stream, 256 * KIB, 0..6);
        assert_refused(device.allocate::<u8>(1), ErrorKind::OutOfMemory, "host-budget is 524288");
        for one in all.chunks(1).cycle().take(14) {
            assert_intact(stream, one);
            assert!(device.stats().host_bytes <= 512 << 10);
        }
    });
}

#[test]
fn a_small_old_allocation_does_not_keep_a_large_one_off_the_host() {
    with_stream("budget=704KiB,spill=on,host-budget=640KiB", |_, device, stream| {
        let mut all = tagged(stream, 192 * KIB, 0..1);
        all.extend(tagged(stream, 512 * KIB, 1..3));
        assert_eq!(spilled(device, &all), [1]);

        let nothing = crate::common::add_kernel(device).unwrap();
        stream.fill(&all[1].0, 0, 0).and(stream.write(&all[1].0, &[])).unwrap();
        // SAFETY: the grid is empty.
        unsafe { stream.launch(&nothing, 0, (1u8, &all[1].0)) }.unwrap();
        assert_eq!(spilled(device, &all), [1], "an empty call brings nothing back");
    });
}

#[test]
fn any_request_fits_that_the_live_bytes_leave_room_for() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let budget = random.usize(40..200);
        with_stream(&format!("budget={budget}KiB"), |_, device, stream| {
            let mut all: Vec<Tagged> = Vec::new();
            for tag in 0..120 {
                let len = KIB
                    * if tag % 4 == 0 { random.usize(1..budget / 2) } else { random.usize(1..6) };
                while device.stats().live_bytes as usize + len > budget * KIB {
                    all.swap_remove(random.usize(..all.len()));
                }
                all.extend(tagged(stream, len, tag..tag + 1));
            }
            assert_intact(stream, &all);
        });
    }
}

#[test]
fn real_pointers_refuse_to_spill() {
    assert_refused(Device::open("cpu,spill=on"), ErrorKind::Unsupported, "real pointers");
}

#[test]
fn a_failure_of_any_call_in_a_move_loses_nothing() {
    for (options, len) in [("budget=1MiB", 500 * KIB), ("budget=1MiB,spill=on", 900 * KIB)] {
        for kind in [ErrorKind::Driver, ErrorKind::OutOfMemory] {
            let mut is_over = false;
            for call in 0.. {
                with_stream(options, |sim, device, stream| {
                    // Each block keeps more than a gap holds, so the moves go through the host.
                    let pair = |tag| {
                        (
                            tagged(stream, 33 * KIB, tag..tag + 1),
                            stream.allocate::<u8>(31 * KIB).unwrap(),
                        )
                    };
                    let (all, spacers): (Vec<_>, Vec<_>) = (0..15).map(pair).unzip();
                    let (all, ballast) = (
                        all.into_iter().flatten().collect::<Vec<_>>(),
                        stream.allocate::<u8>(64 * KIB),
                    );
                    drop((spacers, ballast));
                    sim.fail_call(call, kind);
                    let first_try = device.allocate::<u8>(len);
                    is_over = sim.cancel_failure();
                    let _large = first_try.or_else(|_| device.allocate::<u8>(len)).unwrap();
                    assert_intact(stream, &all);
                });
                if is_over {
                    assert!(call > 20, "{call}");
                    break;
                }
            }
        }
    }
}

#[test]
fn a_move_that_fails_after_it_was_queued_loses_nothing() {
    with_stream("budget=1MiB", |sim, device, stream| {
        let all = riddled(stream);
        sim.fail_next_command_later();
        assert_refused(device.compact(u64::MAX), ErrorKind::Execution, "cannot move memory");
        assert_intact(stream, &all);
    });
}

#[test]
fn a_move_waits_for_queued_work_and_holds_up_no_free_or_submission_meanwhile() {
    with_stream("budget=1MiB", |_, device, stream| {
        let (mut all, other) = (riddled(stream), device.stream().unwrap());
        let stall = Stall::new(stream).unwrap();
        for Tagged(memory, tag) in &mut all {
            *tag += 100;
            stream.fill(&*memory, *tag, memory.len()).unwrap();
        }
        std::thread::scope(|scope| {
            let large = scope.spawn(|| device.allocate::<u8>(512 * KIB).map(drop));
            std::thread::sleep(std::time::Duration::from_millis(50));
            all.pop();
            other.fill(&all[0].0, all[0].1, 1).unwrap();
            assert!(!large.is_finished());
            drop(stall);
            large.join().unwrap().unwrap();
        });
        assert_intact(stream, &all);
    });
}
