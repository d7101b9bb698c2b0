//! Ordering between streams and devices. Calls take many locks, so these have a bound of two preemptions.

use std::sync::Arc;

use vaddr::{ErrorKind, External, Request, Stream, VAddr};

use crate::driver::{EXTERNAL, KERNEL, Kind};
use crate::{Rig, model_of};

fn each_kind(kinds: &[Kind], options: &'static str, body: fn(&Arc<Rig>)) {
    kinds.iter().for_each(|&kind| model_of(kind, options, Some(2), body));
}

const ALL: &[Kind] = &[Kind::Plain, Kind::OpenCl, Kind::Cuda];
const SHARING: &[Kind] = &[Kind::OpenCl, Kind::Cuda];

/// Fails if a command names the whole buffer, or claims it.
#[test]
fn neighbours_are_written_at_once_without_a_hazard() {
    each_kind(SHARING, "", |rig| {
        let [x, y] = [(); 2].map(|()| rig.allocate(10));
        rig.race(
            move |rig| rig.launch(x).unwrap(),
            move |rig| rig.streams[1].fill(y, 1, 10).unwrap(),
        );
        assert_eq!(rig.driver.waits(), 0);
    });
}

/// Fails if a write replaces nothing in the hazards. The budget leaves the next owner no other space.
#[test]
fn launch_racing_free_and_reuse_on_another_stream_is_ordered() {
    each_kind(ALL, "budget=64", |rig| {
        let old = rig.allocate(10);
        let reuse = move |rig: &Rig| rig.streams[1].fill(rig.replace(old, 10), 1, 10).unwrap();
        // A stale real pointer names the next owner.
        if rig.race(reuse, move |rig| rig.launch(old)).1.is_ok() && old.is_pseudo() {
            assert!(rig.driver.was_overwritten(KERNEL) && !rig.driver.was_overwritten(1));
        }
    });
}

/// Fails if busy space is reused although there is other.
#[test]
fn launch_racing_free_makes_the_next_allocation_wait_for_nothing() {
    each_kind(&[Kind::OpenCl], "", |rig| {
        let old = rig.allocate(10);
        let reuse = move |rig: &Rig| rig.streams[1].fill(rig.replace(old, 10), 1, 10).unwrap();
        rig.race(reuse, move |rig| drop(rig.launch(old)));
        assert_eq!(rig.driver.waits(), 0);
    });
}

/// Fails if the end of a submission says nothing of what it waited for.
#[test]
fn a_read_racing_a_failed_write_never_succeeds_after_it() {
    each_kind(ALL, "", |rig| {
        let x = rig.allocate(10);
        rig.driver.complete_when_polled();
        rig.driver.fail_next_write();
        let write =
            move |rig: &Rig| rig.streams[0].fill(x, 1, 10).and_then(|()| rig.streams[0].sync());
        let (written, read) = rig.race(write, move |rig| rig.streams[1].get(x));
        assert_eq!(written.unwrap_err().kind(), ErrorKind::Execution);
        assert_eq!(read.is_ok(), rig.driver.first_to_run() == rig.streams[1].raw_queue());
    });
}

/// Fails if a receipt takes no outcome: the other thread's sync then takes the only report.
#[test]
fn a_blocking_write_reports_its_failure_whoever_syncs() {
    each_kind(&[Kind::OpenCl], "", |rig| {
        let x = rig.allocate(10);
        rig.driver.fail_next_write();
        let written =
            rig.race(move |rig| rig.streams[0].write(x, &[1]), |rig| rig.streams[0].sync()).0;
        assert_eq!(written.unwrap_err().kind(), ErrorKind::Execution);
    });
}

/// Fails if a call is admitted beside a lease that it conflicts with.
#[test]
fn a_transfer_outside_the_lock_is_ordered_with_a_racing_fill() {
    each_kind(&[Kind::Cuda], "", |rig| {
        let x = rig.allocate(10);
        rig.race(
            move |rig| rig.streams[0].write(x, &[1; 10]).unwrap(),
            move |rig| rig.streams[1].fill(x, 2, 10).unwrap(),
        );
        assert_ne!(rig.streams[1].get(x).unwrap(), 0);
    });
}

/// Fails if a mover does not wait for leases, whose memory it would find pinned.
#[test]
fn a_lease_is_no_shortage_to_a_mover() {
    each_kind(&[Kind::OpenCl], "budget=2KiB,spill=on", |rig| {
        // There is no space for a temporary, so the copy takes a lease.
        let x = rig.allocate(2048);
        rig.race(move |rig| rig.streams[0].copy(x + 1, x, 2000).unwrap(), |rig| rig.allocate(2048));
    });
}

/// Fails if a dropped stream's queue is released, or its id reused, before its work has ended.
#[test]
fn a_stream_dropped_with_work_in_flight_is_still_waited_for() {
    for body in [
        |rig: &Arc<Rig>| drop_stream(rig),
        |rig: &Arc<Rig>| {
            rig.driver.complete_when_polled();
            drop_stream(rig)
        },
    ] {
        each_kind(ALL, "", body);
    }
}

fn drop_stream(rig: &Arc<Rig>) {
    let x = rig.allocate(10);
    let brief =
        move |byte| move |rig: &Rig| rig.device.stream().unwrap().fill(x, byte, 10).unwrap();
    rig.race(brief(1), brief(2));
    assert_ne!(rig.streams[0].get(x).unwrap(), 0);
}

/// Fails if closing does not wait for the queues.
#[test]
fn a_device_closed_by_either_thread_waits_for_its_work() {
    each_kind(SHARING, "", |rig| {
        let device = rig.driver.open("");
        let x = device.allocate_raw(Request::bytes(10)).unwrap();
        let [first, second] = [(); 2].map(|()| device.stream().unwrap());
        drop(device);
        rig.race(move |_| first.fill(x, 1, 10).unwrap(), move |_| second.fill(x, 2, 10).unwrap());
    });
}

/// Fails if memory that is adopted again forgets the work on its earlier address.
#[test]
fn launch_racing_free_and_a_new_adoption_is_ordered() {
    each_kind(&[Kind::OpenCl], "", |rig| {
        // SAFETY: the model's driver ignores the handle.
        let adopt = |rig: &Rig| unsafe { rig.device.adopt(External::ClMem(EXTERNAL)) }.unwrap();
        let old = adopt(rig);
        let again = move |rig: &Rig| {
            rig.device.free(old).unwrap();
            rig.streams[1].fill(adopt(rig), 1, 10).unwrap();
        };
        rig.race(again, move |rig| drop(rig.launch(old)));
        assert!(!rig.driver.was_overwritten(1));
    });
}

/// A stream and sixteen bytes of `byte` on a second device. That is two turns of the ring.
fn elsewhere(rig: &Rig, byte: u8) -> (Stream, VAddr) {
    let stream = rig.driver.open("").stream().unwrap();
    let addr = stream.allocate_raw(Request::bytes(16)).unwrap();
    stream.fill(addr, byte, 16).unwrap();
    (stream, addr)
}

/// Fails if the two leases are taken in any order, or if a slot of the ring is used out of turn.
#[test]
fn two_devices_that_copy_to_each_other_swap_nothing_and_never_deadlock() {
    each_kind(ALL, "", |rig| {
        let ((there, y), x) = (elsewhere(rig, 2), rig.allocate(16));
        rig.streams[0].fill(x, 1, 16).unwrap();
        let (other, last) = (there.clone(), there.clone());
        rig.race(
            move |rig| rig.streams[0].copy_from_async(x, &there, y, 16).unwrap(),
            move |rig| other.copy_from_async(y, &rig.streams[1], x, 16).unwrap(),
        );
        assert_eq!(rig.streams[1].get(x).unwrap(), last.get(y).unwrap());
    });
}

/// Fails if a copy is settled before its source is.
#[test]
fn a_failure_crosses_to_another_device_whoever_settles_first() {
    each_kind(SHARING, "", |rig| {
        rig.driver.fail_next_write();
        let ((there, y), x) = (elsewhere(rig, 2), rig.allocate(16));
        rig.streams[0].copy_from_async(x, &there, y, 16).unwrap();
        let read = rig.race(move |rig| rig.streams[1].get(x), move |_| drop(there)).0;
        assert_eq!(read.unwrap_err().kind(), ErrorKind::Execution);
    });
}
