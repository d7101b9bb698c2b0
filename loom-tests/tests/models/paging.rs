//! Recycled host memory, calls that stay on the host, the plan of a loop, and a change of budget. These take many locks, so the
//! models have a bound of one or two preemptions.

use std::sync::Arc;

use vaddr::backend::Place;
use vaddr::{Access, BufferId, VAddr};

use crate::driver::KERNEL;
use crate::{Rig, bounded_model};

const OLD: u8 = 7;

fn model(preemptions: usize, body: fn(&Arc<Rig>)) {
    bounded_model("budget=2KiB,spill=on", Some(preemptions), body);
}

fn filled(rig: &Rig, byte: u8, len: usize) -> VAddr {
    let addr = rig.allocate(len as u64);
    rig.streams[0].fill(addr, byte, len).unwrap();
    addr
}

fn spill_all(rig: &Rig) {
    rig.device.free(rig.allocate(2048)).unwrap();
}

fn spilled(rig: &Rig) -> VAddr {
    let addr = filled(rig, OLD, 64);
    spill_all(rig);
    addr
}

/// Fails if a free gives the pool a copy that a transfer still reads.
#[test]
fn host_memory_is_not_used_again_under_a_transfer() {
    model(1, |rig| {
        let (old, next) = (spilled(rig), filled(rig, 9, 64));
        // In a block of its own, so that nothing else orders the two moves.
        let ballast = rig.allocate(1024);
        let leave = move |rig: &Rig| {
            rig.streams[1].prefetch(old).and_then(|()| rig.device.free(old)).unwrap()
        };
        rig.race(leave, move |rig| drop((rig.device.free(ballast), rig.device.set_budget(0))));
        assert_eq!(rig.streams[0].get(next).unwrap(), 9);
    });
}

/// Fails if a read takes the host's word for memory that another call has brought back since.
#[test]
fn a_read_on_the_host_racing_a_launch_sees_before_or_after() {
    model(2, |rig| {
        let addr = spilled(rig);
        let read = move |rig: &Rig| rig.streams[1].get(addr).unwrap();
        let read = rig.race(move |rig| rig.launch(addr).unwrap(), read).1;
        assert!([OLD, KERNEL].contains(&read));
    });
}

/// Fails if a fill is remembered for memory that has come back.
#[test]
fn a_remembered_fill_racing_an_arrival_is_not_lost() {
    model(1, |rig| {
        let addr = spilled(rig);
        let pin = move |rig: &Rig| drop(rig.streams[1].pin(addr, 64, Access::Read).unwrap());
        rig.race(move |rig| rig.streams[0].fill(addr, 9, 64).unwrap(), pin);
        pin(rig);
        assert_eq!(rig.streams[1].get(addr).unwrap(), 9);
        rig.device.free(addr).and_then(|()| rig.device.trim()).unwrap();
        assert_eq!((rig.device.stats().reserved_bytes, rig.device.stats().host_bytes), (0, 0));
    });
}

/// Fails if a plan's move spills pinned memory that lies in its way.
#[test]
fn a_planned_move_racing_a_pin_keeps_what_foreign_code_wrote() {
    model(1, |rig| {
        let all = [1, 2, 3].map(|byte| filled(rig, byte, 1024));
        let pass = move |rig: &Rig| all.into_iter().for_each(|addr| rig.launch(addr).unwrap());
        while rig.device.report().blocks.len() > 1 {
            pass(rig);
            rig.streams[0].sync().unwrap();
        }
        pass(rig);
        // The plan keeps one of the three for good, and the other two take turns in one place.
        let is_spilled = |addr| rig.device.resolve(addr).unwrap().buffer == BufferId::SPILLED;
        let mut all = all;
        all.sort_by_key(|&addr| is_spilled(addr));
        let pin = move |rig: &Rig| {
            let pinned = rig.streams[1].pin(all[2], 1024, Access::Write).unwrap();
            let place = Place { buffer: pinned.buffer(), offset: pinned.offset() };
            rig.driver.queue_write(pinned.queue(), place, 9);
            pinned
        };
        let go_on = move |rig: &Rig| all[..2].iter().for_each(|&addr| rig.launch(addr).unwrap());
        let pinned = rig.race(go_on, pin).1;
        rig.launch(all[0]).and_then(|()| rig.launch(all[1])).unwrap();
        assert_ne!(rig.device.resolve(all[2]).unwrap().buffer, BufferId::SPILLED);
        drop(pinned);
        assert_eq!(all.map(|addr| rig.streams[0].get(addr).unwrap()), [KERNEL, KERNEL, 9]);
    });
}

/// Fails if a block can be added while the budget is being lowered.
#[test]
fn a_lower_budget_racing_an_allocation_is_kept() {
    bounded_model("budget=2KiB", Some(2), |rig| {
        let allocate = |rig: &Rig| rig.device.allocate::<u8>(1500);
        let (lowered, allocated) = rig.race(|rig| rig.device.set_budget(1024), allocate);
        assert!(lowered.is_ok() != allocated.is_ok());
        assert!(rig.device.stats().reserved_bytes <= rig.device.stats().budget_bytes);
    });
}
