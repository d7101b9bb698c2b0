//! Bytes on their way to the folder or from a mapped file, against calls on the same memory. The models have a bound of one or
//! two preemptions. The driver follows only the first byte of each command, so the other bytes of a copy are zero.

use std::sync::Arc;

use vaddr::{Access, Arg};

use crate::driver::KERNEL;
use crate::{Rig, bounded_model};

const OLD: u8 = 7;

fn model(host_budget: u64, preemptions: usize, body: fn(&Arc<Rig>)) {
    let folder = env!("CARGO_TARGET_TMPDIR");
    let options = format!("budget=2KiB,spill=on,host-budget={host_budget},spill-dir={folder}");
    bounded_model(options.leak(), Some(preemptions), body);
}

fn spill_all(rig: &Rig) -> vaddr::Result<()> {
    rig.device.free(rig.device.allocate_raw(vaddr::Request::bytes(2048))?)
}

/// Fails if a copy that has been written to the folder replaces one that a cut has changed meanwhile.
#[test]
fn a_copy_going_to_the_folder_racing_a_discard_keeps_the_rest_in_place() {
    model(8, 2, |rig| {
        let (base, other) = (rig.device.reserve_raw(1 << 20).unwrap(), rig.allocate(8));
        rig.streams[0].fill(base, OLD, 8).unwrap();
        spill_all(rig).unwrap();
        // The second victim is the more recent, so the first makes way for it.
        rig.device.free(other).unwrap();
        let other = rig.allocate(8);
        rig.streams[0].fill(other, 1, 8).unwrap();
        rig.race(
            |rig| spill_all(rig).unwrap(),
            move |rig| rig.streams[1].discard(base, 2).unwrap(),
        );
        assert_eq!(rig.streams[0].read_vec(base, 3).unwrap(), [0; 3]);
        assert_eq!(rig.streams[0].get(other).unwrap(), 1);
        assert_eq!(rig.device.stats().folder_bytes, 6);
    });
}

/// Fails if a slice is written to the folder although its copy from the device has failed.
#[test]
fn a_failed_move_to_the_folder_racing_a_launch_loses_nothing() {
    model(0, 1, |rig| {
        let addr = rig.allocate(8);
        rig.streams[0].fill(addr, OLD, 8).unwrap();
        rig.driver.fail_next_read();
        let (spilled, launched) = rig.race(spill_all, move |rig| rig.launch(addr));
        assert!(spilled.is_err() && launched.is_ok());
        spill_all(rig).unwrap();
        assert_eq!(rig.streams[1].get(addr).unwrap(), KERNEL);
    });
}

/// Fails if a merge takes parts for a mapped file's although a kernel has written one.
#[test]
fn a_merge_of_mapped_parts_racing_a_launch_keeps_what_the_kernel_wrote() {
    model(0, 1, |rig| {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
        let base = rig.device.map_file_raw(path, 0, 8).unwrap();
        drop(rig.streams[0].pin(base, 4, Access::Read).unwrap());
        // SAFETY: the kernel never runs.
        let launch = move |rig: &Rig| unsafe {
            rig.streams[0].launch(&rig.kernel, 1, (Arg::writes(base + 4, 4),)).unwrap()
        };
        rig.race(launch, move |rig| drop(rig.streams[1].pin(base, 8, Access::Read).unwrap()));
        spill_all(rig).unwrap();
        assert_eq!(rig.streams[1].get(base + 4).unwrap(), KERNEL);
    });
}
