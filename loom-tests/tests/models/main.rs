//! Loom models of the shipped source, one race each, with no preemption bound unless one is stated.
//!
//! Each says what must be weakened for it to fail. `scripts/loom-mutants` makes those changes and
//! checks that it does. `tests/common/stress.rs` runs the same races on real threads.

extern crate loom_tests as vaddr;

mod caches;
mod driver;
mod files;
mod groups;
#[path = "../../../crates/testkit/src/sim/hazards.rs"]
mod hazards;
mod moves;
mod paging;
mod pieces;
mod processes;
mod ranges;
mod spilled;
mod streams;
mod tables;

use std::sync::Arc;

use loom::thread;
use vaddr::backend::Place;
use vaddr::job::{JobBuilder, Profile};
use vaddr::{Access, Device, ErrorKind, Grid, Kernel, Request, Result, Stream, VAddr};

use driver::{Driver, KERNEL, Kind};

/// The address of a fresh device's small allocation `number`, given that of its first.
fn nth_address(first: VAddr, number: u64) -> VAddr {
    let displacement = number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 53 << 16;
    first + ((number + displacement) << 21)
}

struct Rig {
    driver: Driver,
    device: Device,
    streams: [Stream; 2],
    kernel: Kernel,
    options: &'static str,
    swapped: bool,
}

trait Body: Fn(&Arc<Rig>) + Clone + Send + Sync + 'static {}
impl<T: Fn(&Arc<Rig>) + Clone + Send + Sync + 'static> Body for T {}

/// Explores a model twice, with either side of its race on the main thread. Loom remembers only the
/// last access to an atomic, so a writer that loads before it stores hides an earlier reader.
fn model(options: &'static str, body: fn(&Arc<Rig>)) {
    bounded_model(options, None, body);
}

fn bounded_model(options: &'static str, preemptions: Option<usize>, body: impl Body) {
    model_of(Kind::OpenCl, options, preemptions, body);
}

fn model_of(kind: Kind, options: &'static str, preemptions: Option<usize>, body: impl Body) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (preemptions, 30_000);
    for swapped in [false, true] {
        let body = body.clone();
        let run = move || {
            let driver = Driver::new(kind);
            let device = driver.open(options);
            let streams = [(); 2].map(|()| device.stream().unwrap());
            let kernel = device.host_kernel("writer", |_: &Grid, _: *mut u8| {}).unwrap();
            let rig = Arc::new(Rig { driver, device, streams, kernel, options, swapped });
            body(&rig);
            let driver = rig.driver.clone();
            drop(rig);
            driver.assert_no_hazard();
        };
        builder.check(move || spawn(run.clone()).join().unwrap());
    }
}

/// Loom's own stacks are too small for a launch that moves memory, in a debug build.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
}

impl Rig {
    fn race<A: Send + 'static, B: Send + 'static>(
        self: &Arc<Self>,
        first: impl FnOnce(&Self) -> A + Send + 'static,
        second: impl FnOnce(&Self) -> B + Send + 'static,
    ) -> (A, B) {
        let rig = self.clone();
        if self.swapped {
            let (other, own) = (spawn(move || second(&rig)), first(self));
            (own, other.join().unwrap())
        } else {
            let (other, own) = (spawn(move || first(&rig)), second(self));
            (other.join().unwrap(), own)
        }
    }

    fn allocate(&self, len_bytes: u64) -> VAddr {
        self.device.allocate_raw(Request::bytes(len_bytes)).unwrap()
    }

    /// Frees `old`, and allocates `len_bytes` in its place.
    fn replace(&self, old: VAddr, len_bytes: u64) -> VAddr {
        self.device.free(old).unwrap();
        self.allocate(len_bytes)
    }

    /// A read alone would leave spilled memory on the host.
    fn get_on_device(&self, stream: usize, addr: VAddr) -> u8 {
        drop(self.streams[stream].pin(addr, 1, Access::Read).unwrap());
        self.streams[stream].get(addr).unwrap()
    }

    fn launch(&self, addr: VAddr) -> Result<()> {
        // SAFETY: the kernel never runs.
        unsafe { self.streams[0].launch(&self.kernel, 1, (addr,)) }
    }
}

/// Fails without either fence of the table, or without the second look at the tag.
#[test]
fn resolve_racing_free_and_reuse_never_sees_the_next_owner() {
    model("", |rig| {
        let old = rig.allocate(10);
        // The table has two entries under loom, so the third allocation takes the first one's.
        let reuse =
            move |rig: &Rig| assert_eq!(rig.replace(rig.replace(old, 20), 30), nth_address(old, 2));
        match rig.race(reuse, move |rig| rig.device.resolve(old + 5)).1 {
            Ok(found) => assert_eq!((found.base, found.len_bytes, found.offset), (old, 10, 5)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Freed),
        }
    });
}

/// Fails if the tag's store is not Release, or its first load not Acquire.
#[test]
fn resolve_of_a_guessed_address_never_sees_half_an_entry() {
    model("", |rig| {
        let first = rig.allocate(10);
        rig.device.free(first).unwrap();
        let guess = nth_address(first, 1);
        match rig.race(|rig| rig.allocate(20), move |rig| rig.device.resolve(guess)) {
            (base, Ok(found)) => assert_eq!((found.base, found.len_bytes), (base, 20)),
            (base, Err(error)) => assert_eq!((base, error.kind()), (guess, ErrorKind::Unallocated)),
        }
    });
}

/// Fails if the page's load is not Acquire.
#[test]
fn resolve_racing_table_growth_always_finds_a_live_allocation() {
    model("", |rig| {
        let live = rig.allocate(10);
        let grow_twice = |rig: &Rig| [20, 30].map(|len_bytes| rig.allocate(len_bytes));
        let found = rig.race(grow_twice, move |rig| rig.device.resolve(live + 10)).1.unwrap();
        assert_eq!((found.base, found.len_bytes, found.offset), (live, 10, 10));
    });
}

/// Fails without the growth lock: both threads then create a block.
#[test]
fn racing_allocations_share_one_block() {
    model("budget=2KiB", |rig| {
        let both: [VAddr; 2] = rig.race(|rig| rig.allocate(64), |rig| rig.allocate(64)).into();
        let [first, second] = both.map(|addr| rig.device.resolve(addr).unwrap());
        assert!(first.base != second.base && first.offset.abs_diff(second.offset) >= 64);
        let stats = rig.device.stats();
        assert_eq!((stats.driver_allocations, stats.live_bytes), (1, 128));
    });
}

/// Fails without the growth lock too.
#[test]
fn racing_allocations_keep_the_budget() {
    model("budget=2KiB", |rig| {
        let most = |rig: &Rig| rig.device.allocate_raw(Request::bytes(1900)).is_ok();
        let (first, second) = rig.race(most, most);
        assert!(first != second && rig.device.stats().peak_reserved_bytes <= 2048);
    });
}

/// Fails if the heap lock is let go between finding the allocation and freeing it.
#[test]
fn of_two_racing_frees_exactly_one_succeeds() {
    model("", |rig| {
        let addr = rig.allocate(10);
        let free_and_reuse = move |rig: &Rig| (rig.device.free(addr), rig.allocate(20));
        let ((first, next), second) = rig.race(free_and_reuse, move |rig| rig.device.free(addr));
        assert!(first.is_ok() != second.is_ok());
        assert_eq!(first.and(second).unwrap_err().kind(), ErrorKind::Freed);
        assert_eq!(
            (rig.device.resolve(next).unwrap().len_bytes, rig.device.stats().live_bytes),
            (20, 20)
        );
    });
}

/// Fails if the schedule lock is let go between decode and enqueue. The budget leaves no other space.
#[test]
fn launch_racing_free_never_overwrites_the_next_owner() {
    model("budget=64", |rig| {
        let old = rig.allocate(10);
        let reuse = move |rig: &Rig| rig.streams[1].fill(rig.replace(old, 10), 1, 10).unwrap();
        match rig.race(reuse, move |rig| rig.launch(old)).1 {
            Ok(()) => assert!(rig.driver.was_overwritten(KERNEL)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Freed),
        }
        assert!(!rig.driver.was_overwritten(1));
    });
}

/// Fails if a retired block is released without regard to its work.
#[test]
fn launch_racing_free_and_trim_never_loses_its_buffer() {
    model("", |rig| {
        let old = rig.allocate(10);
        let release =
            move |rig: &Rig| rig.device.free(old).and_then(|()| rig.device.trim()).unwrap();
        let launched = rig.race(release, move |rig| rig.launch(old)).1;
        assert!(launched.err().is_none_or(|error| error.kind() == ErrorKind::Freed));
        assert_eq!(rig.device.stats().reserved_bytes, 0);
    });
}

/// Fails if free ignores pins, or if dropping a pin leaves no trace in the block's hazards.
#[test]
fn pin_racing_free_keeps_its_storage_and_its_order() {
    // On this kind freed space is reused at once, even while it is busy.
    model_of(Kind::Plain, "", None, |rig| {
        let old = rig.allocate(10);
        let use_pinned = move |rig: &Rig| {
            let pinned = rig.streams[0].pin(old, 10, Access::Write).ok()?;
            // A marker from before the foreign work must not be taken to cover it.
            rig.streams[0].record().unwrap();
            let place = Place { buffer: pinned.buffer(), offset: pinned.offset() };
            rig.driver.queue_write(pinned.queue(), place, 2);
            Some(pinned)
        };
        let (next, pinned) = rig.race(move |rig| rig.replace(old, 10), use_pinned);
        if let Some(pinned) = pinned {
            assert_ne!(rig.device.resolve(next).unwrap().offset, pinned.offset());
        }
        rig.streams[1].fill(next, 1, 10).unwrap();
    });
}

/// Fails if a range is pinned without being decoded again under the heap lock.
#[test]
fn lowering_racing_free_keeps_its_storage() {
    model_of(Kind::Plain, "", None, |rig| {
        let old = rig.allocate(10);
        let lower = move |rig: &Rig| {
            let mut builder = JobBuilder::new(Profile::UNLIMITED);
            builder.range(old, 10, Access::Write);
            builder.lower(&rig.streams[0]).ok()
        };
        if let (next, Some(job)) = rig.race(move |rig| rig.replace(old, 10), lower) {
            assert_ne!(rig.device.resolve(next).unwrap().offset, job.locations()[0].offset);
        }
    });
}

/// Fails if a stream does not wait for another's write, or a writer not for another's read.
#[test]
fn streams_that_race_on_a_block_are_ordered() {
    model("pool=off", |rig| {
        let [shared, first_copy, second_copy] = [(); 3].map(|()| rig.allocate(10));
        let read_then_write = move |rig: &Rig| {
            rig.streams[0].copy(first_copy, shared, 10).unwrap();
            rig.streams[0].fill(shared, 1, 10).unwrap();
        };
        let write_then_read = move |rig: &Rig| {
            rig.streams[1].fill(shared, 2, 10).unwrap();
            rig.streams[1].copy(second_copy, shared, 10).unwrap();
        };
        rig.race(read_then_write, write_then_read);
    });
}

/// Fails if a sync takes work that was submitted during its wait as done.
#[test]
fn sync_racing_a_submission_does_not_hide_it() {
    model("", |rig| {
        let addr = rig.allocate(10);
        rig.race(
            move |rig| rig.streams[0].fill(addr, 1, 10).unwrap(),
            |rig| rig.streams[0].sync().unwrap(),
        );
        rig.streams[1].fill(addr, 2, 10).unwrap();
    });
}
