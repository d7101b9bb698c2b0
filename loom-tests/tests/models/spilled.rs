//! Segments of a reserved range that are only on the host: their return to the device against a cut, a merge and a
//! discard. These calls take many locks, so the models have a bound of one or two preemptions.
//!
//! The driver follows only the first byte of each command, so every read is of a part's first byte.

use std::sync::Arc;

use vaddr::{Access, Arg, VAddr};

use crate::driver::KERNEL;
use crate::{Rig, bounded_model};

const OLD: u8 = 7;

/// Three parts fit in the smallest chunk, so a merge extends a resident first part where it lies.
const PART: u64 = 20;

fn model(preemptions: usize, body: fn(&Arc<Rig>)) {
    bounded_model("budget=2KiB,spill=on", Some(preemptions), body);
}

/// A range in which each of `parts` is a spilled segment. The device has room for them all.
fn spilled(rig: &Rig, parts: &[u64]) -> VAddr {
    let base = rig.device.reserve_raw(1 << 20).unwrap();
    for part in parts {
        rig.streams[0].fill(base + part * PART, OLD, PART as usize).unwrap();
    }
    rig.device.free(rig.allocate(2048)).unwrap();
    assert_eq!(rig.device.stats().absent_bytes, PART * parts.len() as u64);
    base
}

/// Pins the first segment, which copies it to the device. That copy may fail.
fn restore(rig: &Rig, base: VAddr) {
    drop(rig.streams[0].pin(base, PART as usize, Access::Read));
}

/// Fails if a segment can be cut while another thread copies it to the device.
#[test]
fn a_cut_of_a_spilled_segment_racing_a_launch_keeps_what_the_kernel_wrote() {
    model(2, |rig| {
        let base = spilled(rig, &[0]);
        let launch = move |rig: &Rig| {
            // SAFETY: the kernel never runs.
            unsafe { rig.streams[0].launch(&rig.kernel, 1, (Arg::writes(base, PART as usize),)) }
        };
        // Using one byte cuts it out of the segment, so that the rest can stay on the host.
        let (launched, read) = rig.race(launch, move |rig| rig.get_on_device(1, base));
        launched.unwrap();
        assert!([OLD, KERNEL].contains(&read));
        assert_eq!(rig.streams[0].get(base).unwrap(), KERNEL);
        let stats = rig.device.stats();
        assert_eq!((stats.live_bytes, stats.absent_bytes), (PART, 0));
    });
}

/// Fails if a merge drops the host's copies although its own copy to the device has failed.
#[test]
fn a_merge_of_spilled_segments_racing_a_failed_copy_loses_nothing() {
    model(1, |rig| {
        let base = spilled(rig, &[0, 2]);
        rig.driver.fail_next_write();
        // The merge fails if its own copy is the first.
        let merge =
            move |rig: &Rig| drop(rig.streams[1].pin(base, 3 * PART as usize, Access::Read));
        rig.race(move |rig| restore(rig, base), merge);
        for part in [0, 2] {
            assert_eq!(rig.streams[1].get(base + part * PART).unwrap(), OLD);
        }
    });
}

/// Fails if a discard shortens a segment before it knows that the segment has arrived.
#[test]
fn a_discard_in_a_spilled_segment_racing_a_failed_copy_keeps_the_rest() {
    model(1, |rig| {
        let base = spilled(rig, &[0]);
        rig.driver.fail_next_write();
        let discard = move |rig: &Rig| rig.streams[1].discard(base + 8, PART as usize - 8).unwrap();
        rig.race(move |rig| restore(rig, base), discard);
        drop(rig.streams[1].pin(base, 8, Access::Read).unwrap());
        assert_eq!(rig.streams[1].get(base).unwrap(), OLD);
        let stats = rig.device.stats();
        assert_eq!((stats.live_bytes, stats.absent_bytes), (8, 0));
    });
}
