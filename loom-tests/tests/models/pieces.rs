//! Launches in pieces, allocations that become ranges, and pointers that a kernel stores. These calls take many locks, so
//! the models have a bound of one or two preemptions. `tests/opencl/pieces.rs` has the races on real threads.
//!
//! The driver follows only the first byte of each command, so every read is of a segment's first byte. A decode with no lock
//! may see any mixture of an entry's old and new words, so only one entry changes in each race.

use std::sync::{Arc, LazyLock};

use vaddr::backend::{Analysis, Place};
use vaddr::job::{Job, JobBuilder, Profile};
use vaddr::{
    Access, BufferId, ErrorKind, Grid, Kernel, Param, ParamKind, Result, Stream, VAddr, ValueClass,
};

use crate::driver::KERNEL;
use crate::{Rig, bounded_model};

const OLD: u8 = 7;

/// The distance between the bytes of two work-items, which is more than the device holds.
const STRIDE: u64 = 4096;

const POINTER: ParamKind = ParamKind::Pointer { alignment: 1, access: Access::ReadWrite };

static ADD: LazyLock<Analysis> = LazyLock::new(|| {
    let source = "kernel void k(ulong stride, global const uchar *src, global uchar *dst) {
        dst[get_global_id(0) * stride] += src[get_global_id(0) * stride];
    }";
    let stride = ParamKind::Value { len_bytes: Some(8), class: ValueClass::Integer };
    Analysis::new(source, "", "k", &[stride, POINTER, POINTER].map(|kind| Param::new("", kind)))
});

static KEEP: LazyLock<Analysis> = LazyLock::new(|| {
    let source = "typedef struct { global void *next; } Link;
        kernel void k(global Link *link) { link->next = link; }";
    Analysis::new(source, "", "k", &[Param::new("", POINTER)])
});

fn model(preemptions: usize, body: fn(&Arc<Rig>)) {
    // An analysis starts a real thread, so it is made outside loom's.
    LazyLock::force(&ADD);
    LazyLock::force(&KEEP);
    bounded_model("budget=2KiB,spill=on", Some(preemptions), body);
}

fn adder(rig: &Rig) -> Kernel {
    rig.driver.analyse_next_kernel(&ADD);
    rig.device.host_kernel("add", |_: &Grid, _: u64, _: *const u8, _: *mut u8| {}).unwrap()
}

/// Adds two bytes of `src` to those of `dst`, in a piece for each.
fn add(rig: &Rig, stream: usize, kernel: &Kernel, dst: VAddr, src: VAddr) -> Result<()> {
    // SAFETY: the kernel never runs.
    unsafe { rig.streams[stream].launch(kernel, 2, (STRIDE, src, dst)) }
}

/// Two ranges whose bytes are 1 and 2. They are on the host, so each piece needs a mover.
fn ones_and_twos(rig: &Rig) -> [VAddr; 2] {
    let ranges = [1, 2].map(|byte| {
        let base = rig.device.reserve_raw(1 << 20).unwrap();
        [0, STRIDE].into_iter().for_each(|at| rig.streams[0].set(base + at, byte).unwrap());
        base
    });
    rig.device.free(rig.allocate(2048)).unwrap();
    assert_eq!(rig.device.stats().absent_bytes, 4);
    ranges
}

fn both_bytes(rig: &Rig, base: VAddr) -> [u8; 2] {
    [0, STRIDE].map(|at| rig.streams[0].get(base + at).unwrap())
}

/// Runs a job that reads some runs of bytes.
fn lower(stream: &Stream, runs: &[(VAddr, usize)]) -> Result<()> {
    let mut builder = JobBuilder::new(Profile::UNLIMITED);
    builder.regions(runs.iter().copied(), Access::Read);
    builder.lower(stream).map(Job::finish)
}

/// Races a launch with a `call` on the byte that its second piece writes.
fn assert_waits(rig: &Arc<Rig>, call: fn(&Rig, VAddr)) {
    let (kernel, [ones, twos]) = (adder(rig), ones_and_twos(rig));
    let other = move |rig: &Rig| {
        let has_begun = rig.driver.writes_of(3) > 0;
        call(rig, twos + STRIDE);
        assert!(!has_begun || rig.driver.writes_of(3) == 2, "a call came between two pieces");
    };
    rig.race(move |rig| add(rig, 0, &kernel, twos, ones).unwrap(), other);
}

/// Fails if a call is admitted to addresses that a launch has leased.
#[test]
fn another_call_waits_for_the_last_piece() {
    model(1, |rig| assert_waits(rig, |rig, addr| rig.streams[1].set(addr, OLD).unwrap()));
}

/// Fails if these calls, which claim bytes of blocks and have no uses, do not look at the leased addresses.
#[test]
fn a_job_or_a_discard_waits_for_the_last_piece() {
    model(1, |rig| assert_waits(rig, |rig, addr| lower(&rig.streams[1], &[(addr, 1)]).unwrap()));
    model(1, |rig| assert_waits(rig, |rig, addr| rig.streams[1].discard(addr, 1).unwrap()));
}

/// Fails if a launch takes addresses that another has leased.
#[test]
fn launches_in_pieces_that_conflict_run_one_after_the_other() {
    model(1, |rig| {
        let (first, [x, y]) = (adder(rig), ones_and_twos(rig));
        let second = first.clone();
        rig.race(
            move |rig| add(rig, 0, &first, y, x).unwrap(),
            move |rig| add(rig, 1, &second, x, y).unwrap(),
        );
        let found = (both_bytes(rig, x), both_bytes(rig, y));
        assert!([([4; 2], [3; 2]), ([3; 2], [5; 2])].contains(&found), "{found:?}");
    });
}

/// Deadlocks if the zeros for new storage, which one lease's holder queues, wait for the other's lease.
#[test]
fn launches_in_pieces_that_read_the_same_new_bytes_both_finish() {
    model(1, |rig| {
        let [zeros, x, y] = [(); 3].map(|()| rig.device.reserve_raw(1 << 20).unwrap());
        let first = adder(rig);
        let second = first.clone();
        rig.race(
            move |rig| add(rig, 0, &first, x, zeros).unwrap(),
            move |rig| add(rig, 1, &second, y, zeros).unwrap(),
        );
        assert_eq!(rig.device.stats().live_bytes, 6);
    });
}

/// Fails if a launch is refused after a piece has run, or if it breaks off in silence.
#[test]
fn a_launch_in_pieces_racing_free_is_refused_whole_or_breaks_off() {
    model(1, |rig| {
        let (kernel, [ones, twos]) = (adder(rig), ones_and_twos(rig));
        let launch = move |rig: &Rig| add(rig, 0, &kernel, twos, ones);
        let launched = rig.race(launch, move |rig| rig.device.free(twos).unwrap()).0;
        let outcome = launched.and_then(|()| rig.streams[0].sync()).map_err(|error| error.kind());
        let expected = [Err(ErrorKind::Freed), Err(ErrorKind::Execution), Ok(())];
        assert_eq!(outcome, expected[rig.driver.writes_of(3)]);
        assert_eq!(rig.device.stats().live_bytes, 2);
    });
}

/// A race whose sides first take the heap lock, and so see the entries as they are then. Otherwise each schedule would be
/// multiplied by all the stale words that a decode can see, which the models of decoding cover.
fn race_in_step<A: Send + 'static, B: Send + 'static>(
    rig: &Arc<Rig>,
    first: impl FnOnce(&Rig) -> A + Send + 'static,
    second: impl FnOnce(&Rig) -> B + Send + 'static,
) -> (A, B) {
    fn in_step<R>(side: impl FnOnce(&Rig) -> R) -> impl FnOnce(&Rig) -> R {
        |rig| {
            let _ = rig.device.stats();
            side(rig)
        }
    }
    rig.race(in_step(first), in_step(second))
}

/// The sizes of an ordinary allocation and of another's bytes, which do not fit the device together.
const LARGE: usize = 128 << 10;
const OTHER: usize = 96 << 10;

fn large_model(body: fn(&Arc<Rig>)) {
    bounded_model("budget=192KiB,spill=on", Some(1), body);
}

/// An ordinary allocation, which has made way for a range.
fn large_and_other(rig: &Rig, contents: Option<u8>) -> [VAddr; 2] {
    let (large, other) = (rig.allocate(LARGE as u64), rig.device.reserve_raw(1 << 20).unwrap());
    contents.into_iter().for_each(|byte| rig.streams[0].fill(large, byte, LARGE).unwrap());
    drop(rig.streams[0].pin(other, OTHER, Access::Read).unwrap());
    assert_eq!(rig.device.resolve(large).unwrap().buffer, BufferId::SPILLED);
    [large, other]
}

/// Uses a byte of the allocation together with the range, which makes a range of it.
fn convert(rig: &Rig, [large, other]: [VAddr; 2]) -> Result<()> {
    lower(&rig.streams[0], &[(large, 1), (other, OTHER)])
}

/// Checks that a range has been made, and that its bytes are counted until it is freed.
fn free_both(rig: &Rig, both: [VAddr; 2]) {
    let allocations = rig.device.report().allocations;
    assert!(allocations.iter().any(|it| it.base == both[0] && !it.segments.is_empty()));
    assert_eq!(rig.device.stats().live_bytes, (LARGE + OTHER) as u64);
    both.into_iter().for_each(|addr| rig.device.free(addr).unwrap());
    assert_nothing_is_left(rig);
}

fn assert_nothing_is_left(rig: &Rig) {
    rig.device.trim().unwrap();
    let stats = rig.device.stats();
    let counts = [stats.live_bytes, stats.reserved_bytes, stats.host_bytes, stats.absent_bytes];
    assert_eq!(counts, [0; 4]);
}

/// Fails if a call gives up because another thread has made its range first.
#[test]
fn becoming_a_range_for_a_read_and_a_write_serves_both() {
    large_model(|rig| {
        let both @ [large, other] = large_and_other(rig, Some(OLD));
        let pinned = rig.streams[0].pin(other, OTHER, Access::Read).unwrap();
        let write = move |rig: &Rig| rig.streams[0].set(large, 9).unwrap();
        let read = race_in_step(rig, write, move |rig| rig.streams[1].get(large).unwrap()).1;
        assert!([OLD, 9].contains(&read));
        assert_eq!(rig.streams[0].get(large).unwrap(), 9);
        drop(pinned);
        free_both(rig, both);
    });
}

/// Fails if a pinned allocation can become a range.
#[test]
fn becoming_a_range_racing_a_pin_keeps_what_foreign_code_wrote() {
    large_model(|rig| {
        let both @ [large, _] = large_and_other(rig, Some(OLD));
        // Whichever pins its memory first may leave the other no room.
        let pin = move |rig: &Rig| rig.streams[1].pin(large, LARGE, Access::Write).ok();
        let pinned = race_in_step(rig, move |rig| drop(convert(rig, both)), pin).1;
        let written = pinned.map(|pinned| {
            assert_eq!(convert(rig, both).unwrap_err().kind(), ErrorKind::OutOfMemory);
            let place = Place { buffer: pinned.buffer(), offset: pinned.offset() };
            rig.driver.queue_write(pinned.queue(), place, 9);
            9
        });
        convert(rig, both).unwrap();
        assert_eq!(rig.streams[0].get(large).unwrap(), written.unwrap_or(OLD));
        free_both(rig, both);
    });
}

/// Fails if a job does not start again when it meets a range that is new, whose bytes have yet to be zeroed.
#[test]
fn becoming_a_range_racing_a_job_does_not_refuse_it() {
    large_model(|rig| {
        let both @ [large, _] = large_and_other(rig, None);
        let job = move |rig: &Rig| lower(&rig.streams[1], &[(large + 1024, 1)]).unwrap();
        let converted = race_in_step(rig, move |rig| convert(rig, both), job).0;
        // The other job may have held the whole allocation.
        if let Err(error) = converted {
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            convert(rig, both).unwrap();
        }
        free_both(rig, both);
    });
}

/// Fails if an allocation becomes a range before its arrival is known to have succeeded.
#[test]
fn becoming_a_range_racing_a_failed_arrival_loses_nothing() {
    large_model(|rig| {
        let both @ [large, _] = large_and_other(rig, Some(OLD));
        rig.driver.fail_next_write();
        // Either call may be the one whose copy from the host fails.
        let read = move |rig: &Rig| rig.streams[1].get(large).ok();
        let read = race_in_step(rig, move |rig| drop(convert(rig, both)), read).1;
        assert!(read.is_none_or(|byte| byte == OLD));
        drop(rig.streams[0].sync());
        convert(rig, both).unwrap();
        assert_eq!(rig.streams[0].get(large).unwrap(), OLD);
        free_both(rig, both);
    });
}

/// Returns a launch that stores the pointer which it is given.
fn keeper(rig: &Rig) -> impl FnOnce(&Rig, VAddr) -> Result<()> + use<> {
    rig.driver.analyse_next_kernel(&KEEP);
    let kernel = rig.device.host_kernel("keep", |_: &Grid, _: *mut u8| {}).unwrap();
    // SAFETY: the kernel never runs.
    move |rig, link| unsafe { rig.streams[0].launch(&kernel, 1, (link,)) }
}

/// Fails if an allocation is anchored after it has been freed.
#[test]
fn anchoring_racing_free_leaves_no_pin() {
    model(2, |rig| {
        let (keep, link) = (keeper(rig), rig.allocate(64));
        let free = move |rig: &Rig| rig.device.free(link).unwrap();
        let kept = rig.race(move |rig| keep(rig, link), free).0;
        assert!(kept.err().is_none_or(|error| error.kind() == ErrorKind::Freed));
        assert_nothing_is_left(rig);
    });
}

/// Fails if the memory is not pinned from before the launch until it is freed.
#[test]
fn anchoring_racing_a_move_keeps_the_memory_where_the_kernel_saw_it() {
    model(1, |rig| {
        let (keep, link) = (keeper(rig), rig.allocate(64));
        let displace = |rig: &Rig| drop(rig.device.allocate::<u8>(2048));
        race_in_step(rig, move |rig| keep(rig, link).unwrap(), displace);
        displace(rig);
        assert_ne!(rig.device.resolve(link).unwrap().buffer, BufferId::SPILLED);
        // A move would have written the kernel's byte again.
        assert_eq!((rig.streams[0].get(link).unwrap(), rig.driver.writes_of(KERNEL)), (KERNEL, 1));
        rig.device.free(link).unwrap();
        assert_nothing_is_left(rig);
    });
}
