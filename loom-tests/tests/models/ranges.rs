//! Reserved ranges: a merge against a launch, a write, a free, a discard and a decode, and races for new storage. They
//! take many locks, so these have a bound of two preemptions.
//!
//! The driver follows only the first byte of each command, so every read is of a segment's first byte.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use vaddr::{Access, Arg, BufferId, ErrorKind, Result, VAddr};

use crate::driver::{KERNEL, Kind};
use crate::{Rig, bounded_model, model_of};

const OLD: u8 = 7;

/// Blocks have 128 bytes, so a window of three parts never fits where its first is.
const PART: u64 = 100;

fn model(body: fn(&Arc<Rig>)) {
    bounded_model("budget=2KiB", Some(2), body);
}

/// A range whose first and third parts have storage.
fn scattered(rig: &Rig) -> VAddr {
    let base = rig.device.reserve_raw(1 << 20).unwrap();
    for part in [0, 2] {
        rig.streams[0].fill(base + part * PART, OLD, PART as usize).unwrap();
    }
    base
}

fn merge(rig: &Rig, base: VAddr) -> Result<()> {
    rig.streams[1].pin(base, 3 * PART as usize, Access::Read).map(drop)
}

fn launch(rig: &Rig, addr: VAddr) {
    // SAFETY: the kernel never runs.
    unsafe { rig.streams[0].launch(&rig.kernel, 1, (Arg::writes(addr, 10),)) }.unwrap();
}

/// Fails if a merge does not hold the segments that it copies.
#[test]
fn a_merge_racing_a_launch_keeps_what_the_kernel_wrote() {
    model(|rig| {
        let base = scattered(rig);
        rig.race(move |rig| merge(rig, base).unwrap(), move |rig| launch(rig, base));
        assert!(rig.device.stats().moved_bytes > 0);
        assert_eq!(rig.streams[0].get(base).unwrap(), KERNEL);
    });
}

/// Fails if a segment can be extended into a gap that is being merged.
#[test]
fn a_merge_racing_a_write_to_its_gap_keeps_the_write() {
    model(|rig| {
        let base = rig.device.reserve_raw(1 << 20).unwrap();
        // The first has room in its chunk for the write, which then has no need of the mover's lock.
        [0, 2 * PART].into_iter().for_each(|at| rig.streams[0].fill(base + at, OLD, 10).unwrap());
        let gap = base + 10;
        rig.race(
            move |rig| merge(rig, gap).unwrap(),
            move |rig| rig.streams[0].fill(gap, 9, 10).unwrap(),
        );
        assert_eq!(rig.streams[0].get(gap).unwrap(), 9);
    });
}

/// Fails if a merge commits to a range that has been freed meanwhile.
#[test]
fn a_merge_racing_a_free_leaves_nothing_behind() {
    model(|rig| {
        let base = scattered(rig);
        let merged =
            rig.race(move |rig| merge(rig, base), move |rig| rig.device.free(base).unwrap()).0;
        assert!(merged.err().is_none_or(|error| error.kind() == ErrorKind::Freed));
        rig.device.trim().unwrap();
        let stats = rig.device.stats();
        assert_eq!((stats.live_allocations, stats.live_bytes, stats.reserved_bytes), (0, 0, 0));
    });
}

/// Fails if a discard does not wait for the merge that holds its segments.
#[test]
fn a_merge_racing_a_discard_does_not_bring_the_bytes_back() {
    model(|rig| {
        let base = scattered(rig);
        rig.race(
            move |rig| merge(rig, base).unwrap(),
            move |rig| rig.streams[0].discard(base, PART as usize).unwrap(),
        );
        assert_eq!(rig.streams[0].get(base).unwrap(), 0);
    });
}

/// Fails if a merge touches the range's entry in the table.
#[test]
fn a_merge_racing_a_decode_changes_nothing_that_it_sees() {
    model(|rig| {
        let base = scattered(rig);
        let found = rig
            .race(move |rig| drop(merge(rig, base)), move |rig| rig.device.resolve(base + PART))
            .1
            .unwrap();
        assert_eq!(
            (found.base, found.len_bytes, found.buffer, found.offset),
            (base, 1 << 20, BufferId::RESERVED, PART)
        );
    });
}

/// Fails if a new segment is entered without a second look at the gap.
#[test]
fn racing_first_writes_share_one_segment() {
    model(|rig| {
        let base = rig.device.reserve_raw(1 << 20).unwrap();
        rig.race(
            move |rig| rig.streams[1].fill(base, 9, 10).unwrap(),
            move |rig| launch(rig, base),
        );
        assert_eq!(rig.device.stats().live_bytes, 10);
        assert!([9, KERNEL].contains(&rig.streams[0].get(base).unwrap()));
    });
}

/// Fails if pages are released without regard to their work, or a launch does not wait for their release.
#[test]
fn a_discard_of_pages_racing_a_launch_waits_for_the_kernel() {
    model_of(Kind::Cuda, "", Some(2), |rig| {
        let base = rig.device.reserve_raw(4096).unwrap();
        rig.streams[1].fill(base, OLD, 10).and_then(|()| rig.streams[1].sync()).unwrap();
        rig.race(
            move |rig| rig.streams[1].discard(base, 1024).unwrap(),
            move |rig| launch(rig, base),
        );
        let outcome = (rig.device.stats().live_bytes, rig.streams[0].get(base).unwrap());
        assert!([(0, 0), (1024, KERNEL)].contains(&outcome), "{outcome:?}");
    });
}

/// Fails if a merge does not look again at what it was asked for.
#[test]
fn a_merge_racing_an_extension_takes_nothing_from_it() {
    model(|rig| {
        let base = rig.device.reserve_raw(1 << 20).unwrap();
        let fill = move |rig: &Rig, at: u64, len| rig.streams[0].fill(base + at, OLD, len).unwrap();
        [0, 20].into_iter().for_each(|at| fill(rig, at, 10));
        let extend = move |rig: &Rig| {
            rig.streams[0].discard(base + 20, 10).unwrap();
            fill(rig, 10, 50);
        };
        rig.race(move |rig| drop(rig.streams[1].pin(base + 5, 20, Access::Read).unwrap()), extend);
        assert_eq!(rig.device.stats().live_bytes, 60);
    });
}

/// Fails if a write on the host goes to a segment that another call has brought back since.
#[test]
fn a_write_on_the_host_racing_an_arrival_is_not_lost() {
    bounded_model("budget=128,spill=on", Some(2), |rig| {
        let base = rig.device.reserve_raw(1 << 20).unwrap();
        rig.streams[0].fill(base, OLD, 10).unwrap();
        let ballast = rig.device.allocate::<u8>(128).unwrap();
        let pinned = rig.streams[1].pin(&ballast, 128, Access::Read).unwrap();
        let bring_back = move |rig: &Rig| {
            drop(pinned);
            drop(rig.streams[1].pin(base, 10, Access::Read).unwrap());
        };
        rig.race(move |rig| rig.streams[0].write(base, &[9; 10]).unwrap(), bring_back);
        assert_eq!(rig.streams[0].get(base).unwrap(), 9);
    });
}

/// Races a launch on the first byte of `prepare`'s range with `tidy`, whose mover gives up where it would wait.
fn tidying_model(prepare: fn(&Rig) -> VAddr, tidy: fn(&Rig, VAddr)) {
    let has_moved = Arc::new(AtomicBool::new(false));
    let noted = has_moved.clone();
    bounded_model("", Some(1), move |rig| {
        let base = prepare(rig);
        rig.device.sync().unwrap();
        rig.race(move |rig| tidy(rig, base), move |rig| launch(rig, base));
        noted.fetch_or(rig.device.stats().moved_bytes > 0, Relaxed);
        assert_eq!(rig.streams[0].get(base).unwrap(), KERNEL);
    });
    assert!(has_moved.load(Relaxed), "the mover gave up in every interleaving");
}

/// Fails if a join does not hold the segments that it copies.
#[test]
fn a_join_racing_a_launch_keeps_what_the_kernel_wrote() {
    let backwards = |rig: &Rig| {
        let base = rig.device.reserve_raw(1 << 20).unwrap();
        (0..16).rev().for_each(|row| rig.streams[0].fill(base + row * 4, OLD, 4).unwrap());
        base
    };
    tidying_model(backwards, |rig, base| rig.streams[1].fill(base + 1, 9u8, 63).unwrap());
}

/// Fails if remnants are gathered without telling calls that memory moves.
#[test]
fn gathering_remnants_racing_a_launch_keeps_what_the_kernel_wrote() {
    let remnants = |rig: &Rig| {
        let bases = [(); 3].map(|()| rig.device.reserve_raw(1 << 20).unwrap());
        bases.iter().for_each(|&base| rig.streams[0].fill(base, OLD, 3000).unwrap());
        bases.iter().for_each(|&base| rig.streams[0].discard(base + 10, 2990).unwrap());
        bases[0]
    };
    tidying_model(remnants, |rig, _| rig.device.trim().unwrap());
}
