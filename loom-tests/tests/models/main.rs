//! Loom models of the shipped source, one race each, explored with no preemption bound.
//!
//! Each says what must be weakened for it to fail. `scripts/loom-mutants` makes those changes and
//! checks that it does. `tests/common/stress.rs` runs the same races on real threads.

extern crate loom_tests as vaddr;

mod driver;
#[path = "../../../crates/testkit/src/sim/hazards.rs"]
mod hazards;

use loom::thread;
use vaddr::backend::Place;
use vaddr::{Access, Device, ErrorKind, Grid, Kernel, Request, VAddr};

use driver::{Driver, KERNEL};

/// The distance between neighbouring slots of small allocations.
const SLOT: u64 = 2 << 20;

fn allocate(device: &Device, len_bytes: u64) -> VAddr {
    device.allocate_raw(Request::bytes(len_bytes)).unwrap()
}

fn writer(device: &Device) -> Kernel {
    device.host_kernel("writer", |_: &Grid, _: *mut u8| {}).unwrap()
}

/// Runs `there` on another thread and `here` on this one.
fn race<T: 'static, U>(
    device: &Device,
    there: impl FnOnce(&Device) -> T + 'static,
    here: impl FnOnce() -> U,
) -> (T, U) {
    let device = device.clone();
    let other = thread::spawn(move || there(&device));
    let ours = here();
    (other.join().unwrap(), ours)
}

/// Fails without either fence of the table, or without the second look at the tag.
#[test]
fn resolve_racing_free_and_reuse_never_sees_the_next_owner() {
    loom::model(|| {
        let (_, device) = Driver::open("");
        let old = allocate(&device, 10);
        let reuse = move |device: &Device| {
            device.free(old).unwrap();
            device.free(allocate(device, 20)).unwrap();
            // The table has two entries under loom, so this takes the first one's.
            assert_eq!(allocate(device, 30), old + 2 * SLOT);
        };
        match race(&device, reuse, || device.resolve(old + 5)).1 {
            Ok(found) => assert_eq!((found.base, found.len_bytes, found.offset), (old, 10, 5)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Freed),
        }
    });
}

/// Fails if the tag's store is not Release, or its first load not Acquire.
#[test]
fn resolve_of_a_guessed_address_never_sees_half_an_entry() {
    loom::model(|| {
        let (_, device) = Driver::open("");
        let first = allocate(&device, 10);
        device.free(first).unwrap();
        match race(&device, |device| allocate(device, 20), || device.resolve(first + SLOT)) {
            (base, Ok(found)) => assert_eq!((found.base, found.len_bytes), (base, 20)),
            (_, Err(error)) => assert_eq!(error.kind(), ErrorKind::Unallocated),
        }
    });
}

/// Fails if the page's swap is not Release, or its load not Acquire.
#[test]
fn resolve_racing_table_growth_always_finds_a_live_allocation() {
    loom::model(|| {
        let (_, device) = Driver::open("");
        let live = allocate(&device, 10);
        let grow_twice = |device: &Device| [20, 30].map(|len_bytes| allocate(device, len_bytes));
        let found = race(&device, grow_twice, || device.resolve(live + 10)).1.unwrap();
        assert_eq!((found.base, found.len_bytes, found.offset), (live, 10, 10));
    });
}

/// Fails without the supply lock: both threads then create a block.
#[test]
fn racing_allocations_share_one_block_and_keep_the_budget() {
    loom::model(|| {
        let (_, device) = Driver::open("budget=2KiB");
        let (theirs, ours) = race(&device, |device| allocate(device, 64), || allocate(&device, 64));
        let [theirs, ours] = [theirs, ours].map(|addr| device.resolve(addr).unwrap());
        assert!(theirs.base != ours.base && theirs.offset.abs_diff(ours.offset) >= 64);
        assert_eq!((device.stats().driver_allocations, device.stats().live_bytes), (1, 128));

        let rest = |device: &Device| device.allocate_raw(Request::bytes(1900)).is_ok();
        let (theirs, ours) = race(&device, rest, || rest(&device));
        assert!(theirs != ours && device.stats().peak_reserved_bytes <= 2048);
    });
}

/// Fails if free looks the address up before it takes the heap lock.
#[test]
fn of_two_racing_frees_exactly_one_succeeds() {
    loom::model(|| {
        let (_, device) = Driver::open("");
        let addr = allocate(&device, 10);
        let free_and_reuse = move |device: &Device| (device.free(addr), allocate(device, 20));
        let ((theirs, next), ours) = race(&device, free_and_reuse, || device.free(addr));
        assert!(theirs.is_ok() != ours.is_ok());
        assert_eq!(theirs.and(ours).unwrap_err().kind(), ErrorKind::Freed);
        assert_eq!((device.resolve(next).unwrap().len_bytes, device.stats().live_bytes), (20, 20));
    });
}

/// Fails if the order lock is let go between decode and enqueue.
#[test]
fn launch_racing_free_never_overwrites_the_next_owner() {
    loom::model(|| {
        let (driver, device) = Driver::open("");
        let (ours, theirs, kernel) =
            (device.stream().unwrap(), device.stream().unwrap(), writer(&device));
        let old = allocate(&device, 10);
        let reuse = move |device: &Device| {
            device.free(old).unwrap();
            theirs.fill(allocate(device, 10), 1, 10).unwrap();
        };
        // SAFETY: the kernel never runs.
        let launched = race(&device, reuse, || unsafe { ours.launch(&kernel, 1, (old,)) }).1;
        match launched {
            Ok(()) => assert!(driver.was_overwritten(KERNEL), "the model must reuse the storage"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Freed),
        }
        assert!(!driver.was_overwritten(1));
        driver.assert_no_hazard();
    });
}

/// Fails if a retired block is released without regard to its work.
#[test]
fn launch_racing_free_and_trim_never_loses_its_buffer() {
    loom::model(|| {
        let (driver, device) = Driver::open("");
        let (stream, kernel, old) =
            (device.stream().unwrap(), writer(&device), allocate(&device, 10));
        let release = move |device: &Device| device.free(old).and_then(|()| device.trim()).unwrap();
        // SAFETY: the kernel never runs.
        let launched = race(&device, release, || unsafe { stream.launch(&kernel, 1, (old,)) }).1;
        assert!(launched.err().is_none_or(|error| error.kind() == ErrorKind::Freed));
        assert_eq!(device.stats().reserved_bytes, 0);
        driver.assert_no_hazard();
    });
}

/// Fails if free ignores pins, or if dropping a pin leaves no trace in the block's history.
#[test]
fn pin_racing_free_keeps_its_storage_and_its_order() {
    loom::model(|| {
        let (driver, device) = Driver::open("");
        let (ours, theirs, old) =
            (device.stream().unwrap(), device.stream().unwrap(), allocate(&device, 10));
        let reuse = move |device: &Device| {
            device.free(old).unwrap();
            allocate(device, 10)
        };
        // A marker from before the foreign work must not be taken to cover it.
        let use_pinned = || {
            let pinned = ours.pin(old, 10, Access::Write).ok()?;
            ours.record().unwrap();
            driver.queue_write(
                pinned.queue(),
                Place { buffer: pinned.buffer(), offset: pinned.offset() },
                2,
            );
            Some(pinned)
        };
        let (next, pinned) = race(&device, reuse, use_pinned);
        if let Some(pinned) = pinned {
            assert_ne!(device.resolve(next).unwrap().offset, pinned.offset());
        }
        theirs.fill(next, 1, 10).unwrap();
        driver.assert_no_hazard();
    });
}

/// Fails if a stream does not wait for another's write, or a writer not for another's read.
#[test]
fn streams_that_race_on_a_block_are_ordered() {
    loom::model(|| {
        let (driver, device) = Driver::open("pool=off");
        let (ours, theirs) = (device.stream().unwrap(), device.stream().unwrap());
        let [shared, our_copy, their_copy] = [(); 3].map(|()| allocate(&device, 10));
        let there = move |_: &Device| {
            theirs.copy(their_copy, shared, 10).unwrap();
            theirs.fill(shared, 1, 10).unwrap();
        };
        let here = || {
            ours.fill(shared, 2, 10).unwrap();
            ours.copy(our_copy, shared, 10).unwrap();
        };
        race(&device, there, here);
        driver.assert_no_hazard();
    });
}

/// Fails if a sync takes work that was submitted during its wait as done.
#[test]
fn sync_racing_a_submission_does_not_hide_it() {
    loom::model(|| {
        let (driver, device) = Driver::open("");
        let (stream, other, addr) =
            (device.stream().unwrap(), device.stream().unwrap(), allocate(&device, 10));
        let same_stream = stream.clone();
        race(&device, move |_| same_stream.fill(addr, 1, 10).unwrap(), || stream.sync().unwrap());
        other.fill(addr, 2, 10).unwrap();
        driver.assert_no_hazard();
    });
}
