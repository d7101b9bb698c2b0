//! A move against a launch, a pin, a free and a decode. A move takes many locks, so these have a bound of
//! two preemptions.

use std::sync::Arc;

use vaddr::backend::Place;
use vaddr::{Access, BufferId, ErrorKind, VAddr};

use crate::driver::KERNEL;
use crate::{Rig, bounded_model};

const OLD: u8 = 7;

/// Blocks have 128 bytes. The first makes compaction copy, and the second makes `displace` spill.
const BUDGETS: [&str; 2] = ["budget=2KiB", "budget=2KiB,spill=on"];

fn each_move(body: fn(&Arc<Rig>)) {
    BUDGETS.into_iter().for_each(|options| bounded_model(options, Some(2), body));
}

/// The second half of a block whose first half is free.
fn survivor(rig: &Rig) -> VAddr {
    let [first, second] = [64, 64].map(|len_bytes| rig.allocate(len_bytes));
    rig.device.free(first).unwrap();
    rig.streams[0].fill(second, OLD, 64).unwrap();
    second
}

/// Moves the survivor if it can, and leaves a mark in whatever space that gave.
fn displace(rig: &Rig) {
    let len = if rig.options == BUDGETS[0] { 2048 - 64 } else { 2048 };
    let marked =
        rig.device.allocate::<u8>(len).and_then(|large| rig.streams[1].fill(&large, 1, len));
    // A pin on the survivor leaves no space.
    assert!(marked.err().is_none_or(|error| error.kind() == ErrorKind::OutOfMemory));
}

/// Fails if a launch does not check that its operands are resident, or that none is being moved.
#[test]
fn move_racing_launch_keeps_what_the_kernel_wrote() {
    each_move(|rig| {
        let addr = survivor(rig);
        rig.race(displace, move |rig| rig.launch(addr).unwrap());
        assert!(rig.device.stats().moved_bytes + rig.device.stats().spilled_bytes > 0);
        assert_eq!(rig.streams[0].get(addr).unwrap(), KERNEL);
    });
}

/// Fails if a pinned allocation can be moved.
#[test]
fn move_racing_pin_keeps_what_foreign_code_wrote() {
    each_move(|rig| {
        let addr = survivor(rig);
        rig.race(displace, move |rig| {
            let pinned = rig.streams[0].pin(addr, 64, Access::Write).unwrap();
            let place = Place { buffer: pinned.buffer(), offset: pinned.offset() };
            rig.driver.queue_write(pinned.queue(), place, 9);
        });
        assert_eq!(rig.streams[0].get(addr).unwrap(), 9);
    });
}

/// Fails if a move commits an allocation that has been freed meanwhile.
#[test]
fn move_racing_free_leaves_nothing_behind() {
    each_move(|rig| {
        let addr = survivor(rig);
        rig.race(displace, move |rig| rig.device.free(addr).unwrap());
        rig.device.trim().unwrap();
        let stats = rig.device.stats();
        assert_eq!((stats.reserved_bytes, stats.host_bytes, stats.absent_bytes), (0, 0, 0));
        assert!(rig.device.resolve(addr).is_err());
    });
}

/// Fails if a move keeps the entry's tag.
#[test]
fn move_racing_resolve_gives_one_place_or_the_other() {
    bounded_model(BUDGETS[1], Some(2), |rig| {
        let addr = survivor(rig);
        let before = rig.device.resolve(addr).unwrap();
        let found = rig.race(displace, move |rig| rig.device.resolve(addr).unwrap()).1;
        assert!(
            found == before || (found.buffer, found.offset) == (BufferId::SPILLED, 0),
            "{found:?}"
        );
    });
}

/// Fails if a lease does not pin its operands.
#[test]
fn guarded_launch_racing_free_and_trim_never_loses_its_buffer() {
    bounded_model("guard=on", Some(2), |rig| {
        let addr = rig.allocate(64);
        let free = move |rig: &Rig| rig.device.free(addr).and_then(|()| rig.device.trim()).unwrap();
        rig.race(free, move |rig| drop(rig.launch(addr)));
    });
}

/// Fails if a mover takes an allocation for absent that another thread has overwritten and pinned meanwhile.
#[test]
fn a_read_racing_an_overwrite_never_spills_what_is_then_pinned() {
    bounded_model(BUDGETS[1], Some(2), |rig| {
        let addr = survivor(rig);
        displace(rig);
        // The bad source leaves it with a chunk, and with its bytes still on the host.
        assert!(rig.streams[0].copy(addr, addr + 4096, 64).is_err());
        let overwrite_and_pin = move |rig: &Rig| {
            rig.streams[1].fill(addr, 9, 64).unwrap();
            let pinned = rig.streams[1].pin(addr, 64, Access::Write).unwrap();
            // A mover that met unfinished work would start again.
            rig.streams[1].sync().unwrap();
            pinned
        };
        let read = move |rig: &Rig| rig.get_on_device(0, addr);
        let (read, _pinned) = rig.race(read, overwrite_and_pin);
        assert!([OLD, 9].contains(&read));
        // Spilling starts with a copy to the host, which the pin's holder would then outdate.
        rig.device.trim().unwrap();
        assert_eq!(rig.device.stats().host_bytes, 0);
        assert_eq!(rig.streams[0].get(addr).unwrap(), 9);
    });
}

/// An allocation that is on the host, with room to come back.
fn spilled(rig: &Rig) -> VAddr {
    let addr = survivor(rig);
    displace(rig);
    rig.streams[1].sync().unwrap();
    addr
}

/// Starts an arrival, and waits until it has completed.
fn prefetch_and_wait(rig: &Rig, addr: VAddr) {
    // A free makes this an error.
    let _ = rig.streams[1].prefetch(addr);
    rig.device.trim().unwrap();
}

/// Fails if the work behind a failed arrival counts as done, or if the allocation is not sent back.
#[test]
fn a_failed_arrival_racing_a_launch_is_reported_or_made_good() {
    bounded_model(BUDGETS[1], Some(1), |rig| {
        let addr = spilled(rig);
        rig.driver.fail_next_write();
        let launch = move |rig: &Rig| rig.launch(addr).and_then(|()| rig.streams[0].sync());
        let launched = rig.race(move |rig| prefetch_and_wait(rig, addr), launch).1;
        assert_eq!(rig.streams[0].get(addr).unwrap(), if launched.is_ok() { KERNEL } else { OLD });
    });
}

/// Fails if a pin does not wait for its allocation's arrival.
#[test]
fn a_failed_arrival_racing_a_pin_never_takes_what_foreign_code_wrote() {
    bounded_model(BUDGETS[1], Some(1), |rig| {
        let addr = spilled(rig);
        rig.driver.fail_next_write();
        let write = move |rig: &Rig| {
            let pinned = rig.streams[0].pin(addr, 64, Access::Write).ok()?;
            let place = Place { buffer: pinned.buffer(), offset: pinned.offset() };
            rig.driver.queue_write(pinned.queue(), place, 9);
            Some(9)
        };
        let written = rig.race(move |rig| prefetch_and_wait(rig, addr), write).1;
        assert_eq!(rig.streams[0].get(addr).unwrap(), written.unwrap_or(OLD));
    });
}

/// Fails if a copy that is in transfer when its allocation is freed outlasts its record.
#[test]
fn an_arrival_racing_free_leaves_nothing_behind() {
    bounded_model(BUDGETS[1], Some(2), |rig| {
        let addr = spilled(rig);
        rig.driver.fail_next_write();
        rig.race(
            move |rig| prefetch_and_wait(rig, addr),
            move |rig| rig.device.free(addr).unwrap(),
        );
        rig.device.trim().unwrap();
        let stats = rig.device.stats();
        assert_eq!((stats.reserved_bytes, stats.host_bytes, stats.absent_bytes), (0, 0, 0));
    });
}

/// Fails if a victim is spilled although another thread has seen its departure fail.
#[test]
fn a_failed_departure_racing_a_sync_loses_nothing() {
    bounded_model(BUDGETS[1], Some(1), |rig| {
        let addr = survivor(rig);
        rig.driver.fail_next_read();
        rig.driver.complete_when_polled();
        rig.race(|rig| drop(rig.device.allocate::<u8>(2048)), |rig| rig.streams[1].sync().unwrap());
        assert_eq!(rig.streams[0].get(addr).unwrap(), OLD);
    });
}

/// Fails if closing a device does not wait for its copy queues.
#[test]
fn a_device_closed_with_a_move_in_flight_waits_for_it() {
    bounded_model(BUDGETS[1], Some(1), |rig| {
        let addr = spilled(rig);
        rig.race(
            move |rig| drop(rig.streams[1].prefetch(addr)),
            move |rig| rig.device.free(addr).unwrap(),
        );
    });
}

/// Fails if an allocation that has failed to arrive comes back without waiting for the work on its lost place.
#[test]
fn a_read_racing_a_failed_arrival_never_passes_the_kernel_behind_it() {
    bounded_model("budget=2KiB,spill=on,pool=off", Some(1), |rig| {
        let addr = spilled(rig);
        rig.driver.fail_next_write();
        rig.launch(addr).unwrap();
        // A pin waits for the arrival, and not for the kernel.
        let complete = move |rig: &Rig| drop(rig.streams[1].pin(addr, 64, Access::Read));
        assert!(rig.race(complete, move |rig| rig.streams[1].get(addr)).1.is_err());
    });
}
