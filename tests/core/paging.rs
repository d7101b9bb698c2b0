//! The access patterns that `spill=on` learns, and the copies that it avoids.

#[path = "../common/loops.rs"]
mod loops;
#[path = "../common/play.rs"]
mod play;

use loops::Workload;
use play::Syncs;
use vaddr::{Access, Allocation, BufferId, Device, ErrorKind, Stream};
use vaddr_testkit::Sim;

use crate::common::{add_kernel, assert_refused, items};
use crate::timed;

const KIB: usize = 1 << 10;

fn open(sim: &Sim, budget_bytes: u64) -> Device {
    sim.open(&format!("spill=on,budget={budget_bytes}")).unwrap()
}

/// Plays it on a link that Belady's traffic would keep 80% busy, and checks the bytes. Returns the time over the kernels'.
#[track_caller]
fn slowdown(workload: &Workload, share: f64, syncs: Syncs) -> f64 {
    let (budget, compute_time) = (workload.budget(share), workload.compute_time());
    let belady = workload.belady(budget);
    let cost = workload.play(budget, belady.link_for(0.8 * compute_time), syncs);
    let (name, ours, best) = (workload.name, cost.restored_bytes, belady.restored_bytes);
    // Belady's cache has no gaps, and keeps no room for moves that are under way.
    let most_bytes = best * 6 / 5 + 3 * workload.largest_bytes() * loops::MEASURED as u64;
    assert!(ours <= most_bytes, "{name} at {share}: {ours} for {best}");
    assert!(cost.moved_bytes <= best, "{name} at {share} compacts {}", cost.moved_bytes);
    cost.time / compute_time
}

#[test]
fn a_loop_brings_back_little_more_than_belady() {
    for (workload, share) in Workload::loops().iter().zip([0.9, 0.5, 0.25].into_iter().cycle()) {
        slowdown(workload, share, Syncs::EachPass);
    }
}

#[test]
fn a_warm_loop_that_repeats_exactly_creates_no_buffers() {
    for workload in &Workload::held_out()[..3] {
        let cost = workload.play(workload.budget(0.5), 0.5, Syncs::EachPass);
        assert_eq!((cost.new_buffers, cost.moved_bytes), (0, 0), "{}", workload.name);
    }
}

#[test]
fn fetching_ahead_costs_a_short_loop_no_more() {
    for (count, share) in
        [12, 30, 100].into_iter().flat_map(|it| [0.99, 0.9, 0.5].map(|share| (it, share)))
    {
        let (sizes, cycle) = (loops::sizes(count, false), Vec::from_iter(0..count));
        let to_and_fro = Vec::from_iter((0..count).chain((0..count).rev()).chain(0..count / 2));
        for (name, order) in [("a cycle", cycle), ("to and fro", to_and_fro)] {
            slowdown(&Workload::in_order(name, &sizes, &order), share, Syncs::EachCall);
        }
    }
}

/// The time is virtual.
#[test]
fn moves_hide_behind_the_kernels_of_a_cycle() {
    let [cycle, mixed, ..] = &Workload::loops()[..] else { unreachable!() };
    assert!(slowdown(mixed, 0.5, Syncs::EachPass) <= 1.1);
    for (share, syncs) in
        [0.9, 0.5, 0.25].into_iter().flat_map(|it| [(it, Syncs::EachPass), (it, Syncs::EachCall)])
    {
        let slowdown = slowdown(cycle, share, syncs);
        assert!((1.0 - 1e-9..=1.1).contains(&slowdown), "{slowdown} at {share}");
    }
}

#[test]
fn random_use_brings_back_little_more_than_recency() {
    for workload in &Workload::random() {
        let budget = workload.budget(0.5);
        let ours = workload.play(budget, 1.0, Syncs::EachPass).restored_bytes;
        let recency = workload.least_recently_used(budget).restored_bytes;
        assert!(ours <= recency + recency / 10, "{}: {ours} for {recency}", workload.name);
    }
}

fn is_spilled(allocation: &Allocation<u8>) -> bool {
    allocation.device().resolve(allocation).unwrap().buffer == BufferId::SPILLED
}

/// Spills everything, with an allocation that is never written.
fn spill_all(stream: &Stream) {
    drop(stream.allocate::<u8>(stream.device().stats().budget_bytes as usize).unwrap());
}

#[test]
fn what_was_never_written_is_not_copied_and_takes_nothing_of_the_host() {
    let device = Sim::new().open("spill=on,budget=1MiB,host-budget=0").unwrap();
    let stream = device.stream().unwrap();
    let all = [(); 5].map(|()| stream.allocate::<u8>(600 * KIB).unwrap());
    all.iter().for_each(|tensor| _ = stream.get(tensor).unwrap());
    stream.set(&all[0], 1).unwrap();
    let stats = device.stats();
    assert_eq!((stats.spilled_bytes, stats.restored_bytes, stats.host_bytes), (0, 0, 0));
    assert_eq!(stats.absent_bytes, 4 * 600 * KIB as u64);
    assert_refused(
        stream.pin(&all[1], 600 * KIB, Access::Read),
        ErrorKind::OutOfMemory,
        "host-budget is 0",
    );
}

#[test]
fn only_what_is_wholly_overwritten_stays_on_the_host() {
    let device = open(&Sim::new(), 1 << 20);
    let (stream, add) = (device.stream().unwrap(), add_kernel(&device).unwrap());
    let [x, y] = [1u8, 2].map(|value| stream.upload(&[value; 1000]).unwrap());
    let restored_by = |call: &dyn Fn() -> vaddr::Result<()>, expected: [u8; 2]| {
        spill_all(&stream);
        let before = device.stats().restored_bytes;
        call().unwrap();
        let restored_bytes = device.stats().restored_bytes - before;
        spill_all(&stream);
        assert_eq!([0, 999].map(|at| stream.get(&x + at).unwrap()), expected);
        restored_bytes
    };
    assert_eq!(restored_by(&|| stream.fill(&x, 3, 1000), [3, 3]), 0);
    assert_eq!(restored_by(&|| stream.write(&x, &[4; 1000]), [4, 4]), 0);
    assert_eq!(restored_by(&|| stream.copy(&x, &y, 1000), [2, 2]), 1000);
    assert_eq!(restored_by(&|| stream.fill(&x, 5, 999), [5, 2]), 1000);
    assert_eq!(restored_by(&|| stream.fill(&x + 1, 6, 999), [5, 6]), 1000);
    // SAFETY: there is a byte for the work-item.
    let launch = || unsafe { stream.launch(&add, items(1), (1u8, vaddr::Arg::writes(&x, 1000))) };
    assert_eq!(restored_by(&launch, [6, 6]), 1000);
}

#[test]
fn an_overwrite_that_fails_loses_nothing() {
    let sim = Sim::new();
    let stream = open(&sim, 1 << 20).stream().unwrap();
    let (x, freed) =
        (stream.upload(&[1u8; 1000]).unwrap(), stream.allocate::<u8>(1000).unwrap().ptr());
    for then in
        [|_: &Stream| {}, spill_all, |stream: &Stream| _ = stream.device().compact(u64::MAX)]
    {
        spill_all(&stream);
        assert_refused(stream.copy(&x, freed, 1000), ErrorKind::Freed, "source");
        then(&stream);
        assert_eq!(stream.read_vec(&x, 1000).unwrap(), [1; 1000]);
        for call in 0.. {
            spill_all(&stream);
            sim.fail_call(call, ErrorKind::Driver);
            let filled = stream.fill(&x, 2, 1000);
            let is_over = sim.cancel_failure();
            then(&stream);
            assert_eq!(stream.read_vec(&x, 1000).unwrap(), [1 + u8::from(filled.is_ok()); 1000]);
            stream.fill(&x, 1, 1000).unwrap();
            if is_over {
                break;
            }
        }
    }
}

#[test]
fn a_small_request_spares_a_large_allocation_but_not_for_ever() {
    let stream = open(&Sim::new(), 64 << 20).stream().unwrap();
    let upload = |mebibytes: usize| stream.upload(&vec![0u8; mebibytes << 20]).unwrap();
    let (large, mut small) = (upload(40), Vec::from_iter((0..13).map(|_| upload(2))));
    assert_eq!(stream.device().stats().spilled_bytes, 2 << 20);
    small.extend((0..12).map(|_| upload(2)));
    let last = stream.device().resolve(&large + (large.len() - 1)).unwrap();
    assert!(last.buffer == BufferId::SPILLED && !is_spilled(&large), "its tail alone has left");
}

#[test]
fn a_copy_between_spilled_allocations_needs_no_more_of_the_host_than_a_swap() {
    let stream =
        Sim::new().open("spill=on,budget=3MiB,host-budget=2MiB").unwrap().stream().unwrap();
    let [a, b] = [1u8, 2].map(|value| stream.upload(&vec![value; 1 << 20]).unwrap());
    spill_all(&stream);
    let _large = stream.upload(&vec![3u8; 2 << 20]).unwrap();
    stream.copy(&a, &b, a.len()).unwrap();
    assert_eq!(stream.get(&a + 5).unwrap(), 2);
    assert!(stream.device().stats().host_bytes <= 2 << 20);
}

#[test]
fn records_that_only_pins_keep_do_not_confuse_the_forecast() {
    for count in (700..1100).step_by(17) {
        let stream = open(&Sim::new(), 64 << 20).stream().unwrap();
        let small = |_| stream.allocate::<u8>(1).unwrap();
        let pin = |index| stream.pin(&small(index), 1, vaddr::Access::Read).unwrap();
        let mut live = Vec::from_iter((0..count).map(small));
        drop(Vec::from_iter((0..300).map(pin)));
        live.extend((0..600).map(small));
        assert_eq!(stream.device().stats().live_allocations, count + 600);
    }
}
