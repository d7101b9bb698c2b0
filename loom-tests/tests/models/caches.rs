//! A stream's cache against everything that takes the heap lock. Warming one up takes long, so these have a
//! bound of three preemptions.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use vaddr::{Access, Allocation, Device, ErrorKind, Request, Stream, VAddr};

use crate::driver::Kind;
use crate::{Rig, model_of};

fn each_kind(body: fn(&Arc<Rig>)) {
    [Kind::Plain, Kind::Cuda].into_iter().for_each(|kind| model_of(kind, "", Some(3), body));
}

fn allocate(stream: &Stream, len_bytes: u64) -> VAddr {
    stream.allocate_raw(Request::bytes(len_bytes)).unwrap()
}

/// Leaves the stream's cache open, with one spare chunk of 64 bytes and the credit for it.
fn warm_up(stream: &Stream) {
    (0..12).for_each(|_| stream.device().free(allocate(stream, 64)).unwrap());
}

fn live(device: &Device) -> (u64, u64) {
    let stats = device.stats();
    (stats.live_allocations, stats.live_bytes)
}

/// Fails if the heap changes what it has not taken over.
#[test]
fn of_a_free_into_a_cache_and_a_new_owner_exactly_one_succeeds() {
    each_kind(|rig| {
        warm_up(&rig.streams[0]);
        let addr = allocate(&rig.streams[0], 10);
        let own = move |rig: &Rig| Allocation::<u8>::from_raw(&rig.device, addr.cast());
        match rig.race(own, move |rig| rig.device.free(addr)) {
            (Ok(owned), freed) => {
                assert_eq!((owned.len(), freed.unwrap_err().kind()), (10, ErrorKind::Owned))
            }
            (Err(error), freed) => {
                assert_eq!((error.kind(), freed.is_ok()), (ErrorKind::Freed, true))
            }
        }
        assert_eq!(live(&rig.device), (0, 0));
    });
}

/// Fails if the heap pins what it has not taken over.
#[test]
fn a_pin_racing_a_free_into_a_cache_keeps_its_storage() {
    model_of(Kind::Plain, "", Some(3), |rig| {
        warm_up(&rig.streams[0]);
        let old = allocate(&rig.streams[0], 10);
        let replace = move |rig: &Rig| {
            rig.device.free(old).unwrap();
            allocate(&rig.streams[0], 10)
        };
        let pin = move |rig: &Rig| rig.streams[0].pin(old, 10, Access::Write).ok();
        if let (next, Some(pinned)) = rig.race(replace, pin) {
            assert_ne!(rig.device.resolve(next).unwrap().offset, pinned.offset());
        }
    });
}

/// Fails if the counts are read while a cache is open.
#[test]
fn counts_racing_a_cache_are_those_of_one_moment() {
    each_kind(|rig| {
        warm_up(&rig.streams[0]);
        let replace = |rig: &Rig| {
            rig.device.free(allocate(&rig.streams[0], 10)).unwrap();
            allocate(&rig.streams[0], 20)
        };
        let seen = rig.race(replace, |rig| live(&rig.device)).1;
        assert!([(0, 0), (1, 10), (1, 20)].contains(&seen), "{seen:?}");
        assert_eq!(live(&rig.device), (1, 20));
    });
}

/// Fails if the heap raises the peak while a cache holds credit.
#[test]
fn credit_never_raises_the_peak() {
    each_kind(|rig| {
        warm_up(&rig.streams[0]);
        rig.race(|rig| allocate(&rig.streams[0], 10), |rig| rig.allocate(50));
        assert_eq!(rig.device.stats().peak_live_bytes, 64);
        rig.race(|rig| allocate(&rig.streams[0], 3), |rig| rig.allocate(3));
        assert_eq!(rig.device.stats().peak_live_bytes, 66);
    });
}

/// Fails if the table grows while a cache is open.
#[test]
fn a_cache_racing_table_growth_loses_no_allocation() {
    model_of(Kind::Plain, "", Some(2), |rig| {
        // With a high peak, only the growth closes the cache.
        rig.device.free(rig.allocate(4000)).unwrap();
        warm_up(&rig.streams[0]);
        let grow = |rig: &Rig| {
            let labelled = Request::bytes(20).labelled("not cached");
            [(); 8].map(|()| rig.device.allocate_raw(labelled).unwrap())
        };
        let replace = |rig: &Rig| {
            let freed = allocate(&rig.streams[0], 30);
            rig.device.free(freed).unwrap();
            (freed, allocate(&rig.streams[0], 10))
        };
        let (others, (freed, own)) = rig.race(grow, replace);
        let len_of = |addr| rig.device.resolve(addr).map(|it| it.len_bytes).map_err(|it| it.kind());
        assert_eq!([len_of(freed), len_of(own)], [Err(ErrorKind::Freed), Ok(10)]);
        assert_eq!(others.map(len_of), [Ok(20); 8]);
    });
}

/// Fails if the last of a cache's handles keeps their reference.
#[test]
fn the_last_handle_of_a_cache_closes_the_device_on_either_thread() {
    model_of(Kind::Plain, "", Some(3), |rig| {
        let (device, closed) = (rig.driver.open(""), Arc::new(AtomicUsize::new(0)));
        let count = closed.clone();
        device.on_close(move |_| _ = count.fetch_add(1, Relaxed));
        let stream = device.stream().unwrap();
        warm_up(&stream);
        let [first, second] = [(); 2].map(|()| stream.allocate::<u8>(64).unwrap());
        drop((device, stream));
        let seen = closed.clone();
        let drop_while_open = move |_: &Rig| {
            assert_eq!(seen.load(Relaxed), 0);
            drop(first);
        };
        rig.race(drop_while_open, move |_| _ = second.into_raw());
        assert_eq!(closed.load(Relaxed), 1);
    });
}
