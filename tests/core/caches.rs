//! Guarantees that must still hold once a stream has made enough small allocations to cache them.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

use vaddr::{Allocation, Device, ErrorKind, Request, Stream, VAddr};
use vaddr_testkit::{Sim, Stall};

use crate::common::assert_refused;
use crate::ordering::on_both;
use crate::overlap::beside;

fn small_len(random: &mut fastrand::Rng) -> usize {
    random.usize(..=1 << 16) >> random.u8(..12)
}

fn warm_up(stream: &Stream) {
    let mut random = fastrand::Rng::with_seed(1);
    (0..5000).for_each(|_| drop(stream.allocate::<u8>(small_len(&mut random)).unwrap()));
}

enum Held {
    Handle(Allocation<u8>),
    Raw(VAddr, usize),
}

impl Held {
    fn range(&self) -> (VAddr, u64) {
        match self {
            Self::Handle(handle) => (handle.addr(), handle.len() as u64),
            Self::Raw(addr, len) => (*addr, *len as u64),
        }
    }
}

fn assert_apart(device: &Device, live: &[Held]) {
    let place = |held: &Held| {
        let (base, len_bytes) = held.range();
        let found = device.resolve(base + len_bytes).unwrap();
        assert_eq!((found.base, found.len_bytes), (base, len_bytes));
        (found.buffer, found.offset - len_bytes, found.offset)
    };
    let mut places: Vec<_> = live.iter().map(place).collect();
    places.sort_unstable();
    assert!(places.windows(2).all(|pair| pair[0].0 != pair[1].0 || pair[0].2 <= pair[1].1));
}

/// Counts and errors close the caches, so this asks for them only now and then.
#[test]
fn counts_peaks_and_errors_stay_exact() {
    on_both("", |device, first, second| {
        let (mut random, mut live) = (fastrand::Rng::with_seed(2), Vec::<Held>::new());
        let (mut live_bytes, mut peak_bytes, mut seen) = (0, 0, HashSet::new());
        for step in 0..300_000 {
            let wanted = [300, 5000, 20][step / 20_000 % 3];
            let is_checked = random.u32(..3000) == 0;
            if random.usize(..2 * wanted) >= live.len() {
                let (stream, len) = ([&first, &second][step % 2], small_len(&mut random));
                let request = Request::bytes(len as u64);
                let held = match random.u8(..4) {
                    0 => Held::Handle(device.allocate(len).unwrap()),
                    1 => Held::Handle(stream.allocate(len).unwrap()),
                    2 => Held::Raw(device.allocate_raw(request).unwrap(), len),
                    _ => Held::Raw(stream.allocate_raw(request).unwrap(), len),
                };
                let addr = held.range().0;
                assert!(!addr.is_pseudo() || seen.insert(addr), "{addr} came back");
                live.push(held);
                live_bytes += len as u64;
                peak_bytes = peak_bytes.max(live_bytes);
            } else {
                let held = live.swap_remove(random.usize(..live.len()));
                let (addr, len_bytes) = held.range();
                match (held, random.u8(..50)) {
                    (Held::Handle(handle), 0) => device.free(handle.into_raw()).unwrap(),
                    (Held::Handle(handle), 1) => drop(handle.labelled("late")),
                    (Held::Handle(_), 2) => assert_refused(device.free(addr), ErrorKind::Owned, ""),
                    (Held::Handle(handle), _) => drop(handle),
                    (Held::Raw(..), 0) => {
                        drop(Allocation::from_raw(device, addr.cast::<u8>()).unwrap())
                    }
                    (Held::Raw(_, 1..), 1) => {
                        assert_refused(device.free(addr + 1), ErrorKind::Interior, "");
                        device.free(addr).unwrap();
                    }
                    (Held::Raw(..), _) => device.free(addr).unwrap(),
                }
                live_bytes -= len_bytes;
                if is_checked {
                    assert_refused(device.resolve(addr), ErrorKind::Freed, "");
                    assert_refused(device.free(addr), ErrorKind::Freed, "");
                }
            }
            if is_checked {
                let stats = device.stats();
                assert_eq!(
                    (stats.live_allocations, stats.live_bytes, stats.peak_live_bytes),
                    (live.len() as u64, live_bytes, peak_bytes)
                );
                assert_eq!(device.report().allocations.len(), live.len());
                assert_apart(device, &live);
            }
        }
        for held in live {
            if let Held::Raw(addr, _) = held {
                device.free(addr).unwrap();
            }
        }
        device.trim().unwrap();
        assert_eq!(device.stats().reserved_bytes, 0);
    });
}

#[test]
fn spare_chunks_and_rounded_sizes_are_given_up_for_a_request_that_needs_them() {
    const BUDGET: usize = 32 << 20;
    let device = Sim::new().open("budget=32MiB").unwrap();
    let (stream, mut random) = (device.stream().unwrap(), fastrand::Rng::with_seed(3));
    warm_up(&stream);
    let mut fill = |value: u8| {
        let allocation = stream.allocate::<u8>(small_len(&mut random)).unwrap();
        stream.fill(&allocation, value, allocation.len()).unwrap();
        (allocation, value)
    };
    let mut live: Vec<_> = (0..1000).map(|index| fill(index as u8)).collect();
    (0..5000).for_each(|index| live[index * 7 % 1000] = fill(index as u8));
    live.truncate(700);
    let used: usize = live.iter().map(|(it, _)| it.len().max(1).next_multiple_of(128)).sum();
    let _all_the_rest = device.allocate::<u8>(BUDGET - used).unwrap();
    for (allocation, value) in &live {
        assert!(
            stream.read_vec(allocation, allocation.len()).unwrap().iter().all(|it| it == value)
        );
    }
}

#[test]
fn a_chunk_that_another_stream_works_on_is_not_handed_out_again() {
    on_both("", |_, first, second| {
        warm_up(&first);
        let (lent, stall) = (first.allocate::<u8>(256).unwrap(), Stall::new(&second).unwrap());
        second.fill(&lent, 1, 256).unwrap();
        drop(lent);
        beside(stall, || {
            let next = first.allocate::<u8>(256).unwrap();
            first.fill(&next, 2, 256).and_then(|()| first.sync()).unwrap();
        });
    });
}

#[test]
fn cached_allocations_keep_the_device_open_until_the_last_is_dropped() {
    let (device, closed) = (Sim::new().open("").unwrap(), Arc::new(AtomicUsize::new(0)));
    let (stream, count) = (device.stream().unwrap(), closed.clone());
    device.on_close(move |_| _ = count.fetch_add(1, Relaxed));
    warm_up(&stream);
    let mut live: Vec<_> = (0..100).map(|len| stream.allocate::<u8>(len).unwrap()).collect();
    drop((device, stream));
    while let Some(allocation) = live.pop() {
        assert_eq!(allocation.device().stats().live_allocations, live.len() as u64 + 1);
        assert_eq!(closed.load(Relaxed), 0);
    }
    assert_eq!(closed.load(Relaxed), 1);
}

/// The counterpart of the loom models. The host writes through the pointers, so an overlap shows.
#[test]
fn threads_that_free_each_others_memory_never_share_a_byte() {
    for device in [Device::open("cpu").unwrap(), Sim::new().open("").unwrap()] {
        let posted = [const { Mutex::new(None) }; 64];
        let words = |allocation: &Allocation<u64>| {
            let len = if allocation.addr().is_pseudo() { 0 } else { allocation.len() };
            std::ptr::slice_from_raw_parts_mut(allocation.addr().get() as *mut u64, len)
        };
        let work = |seed| {
            let (stream, mut random) = (device.stream().unwrap(), fastrand::Rng::with_seed(seed));
            for _ in 0..crate::rounds(200_000) {
                let (own, mark) = (stream.allocate(random.usize(1..64)).unwrap(), random.u64(..));
                // SAFETY: the slice is empty, or CPU memory that only this handle's holder touches.
                unsafe { &mut *words(&own) }.fill(mark);
                let old = posted[random.usize(..64)].lock().unwrap().replace((own, mark));
                if let Some((theirs, mark)) = old {
                    // SAFETY: as above.
                    assert!(unsafe { &*words(&theirs) }.iter().all(|&word| word == mark));
                    let len_bytes = device.resolve(&theirs).unwrap().len_bytes;
                    assert_eq!(len_bytes, 8 * theirs.len() as u64);
                }
                match random.u32(..20_000) {
                    0 => device.trim().unwrap(),
                    1..20 => assert!(device.stats().live_allocations <= 64 + 4),
                    _ => {}
                }
            }
        };
        thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        drop(posted);
        device.trim().unwrap();
        let stats = device.stats();
        assert_eq!((stats.live_allocations, stats.live_bytes, stats.reserved_bytes), (0, 0, 0));
    }
}

/// The cursor may pass eight slots for each allocation before addresses would recur too soon.
#[test]
fn streams_that_seldom_allocate_waste_no_addresses() {
    let device = Sim::new().open("").unwrap();
    let streams: Vec<_> = (0..120).map(|_| device.stream().unwrap()).collect();
    let _kept: Vec<_> = streams.iter().map(|stream| stream.allocate::<u8>(1).unwrap()).collect();
    // This size is not cached, and its address shows the cursor's position modulo 2^16.
    let position = || device.allocate::<u8>(1 << 17).unwrap().addr().get() >> 21;
    let (mut last, mut passed, mut allocations) = (position(), 0, 0);
    for _ in 0..100 {
        let turns = [(&streams[0], 1030)].into_iter().chain(streams.iter().map(|it| (it, 16)));
        for (stream, count) in turns {
            (0..count).for_each(|_| drop(stream.allocate::<u8>(1).unwrap()));
            let now = position();
            passed += now.wrapping_sub(std::mem::replace(&mut last, now)) % (1 << 16);
            allocations += count + 1;
        }
        device.trim_idle();
    }
    assert!(passed <= 2 * allocations, "{passed} slots for {allocations} allocations");
}

#[test]
fn freed_addresses_stay_freed_when_the_table_shrinks() {
    let device = Sim::new().open("").unwrap();
    let allocate = |count| Vec::from_iter((0..count).map(|_| device.allocate::<u8>(1).unwrap()));
    let _kept = allocate(50);
    let freed: Vec<_> = allocate(20_000).iter().map(Allocation::addr).collect();
    device.trim().unwrap();
    freed.iter().for_each(|&addr| assert_refused(device.resolve(addr), ErrorKind::Freed, ""));
}
