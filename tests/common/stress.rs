//! Real threads on one device: the counterpart of the loom models.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use vaddr::{Access, Arg, Device, ErrorKind, Request, VAddr};

use super::{add_kernel, items};

const WORKERS: usize = 4;
const COUNTER_LEN: usize = 64;

/// Each worker checks its own memory, adds to a shared counter on its own stream, and races the
/// others to use and free addresses that they have posted. One more thread only decodes.
pub fn run(device: &Device, rounds: usize) {
    run_keeping(device, rounds, 0);
}

/// Each worker also keeps the memory of its last `kept` rounds, and then checks it again. So memory is short even if the
/// workers happen to run one after the other.
pub fn run_keeping(device: &Device, rounds: usize, kept: usize) {
    let add = add_kernel(device).unwrap();
    let counter = device.stream().unwrap().upload(&[0u8; COUNTER_LEN]).unwrap();
    let posted: [AtomicU64; 4] = Default::default();
    let (finished, frees) = (AtomicBool::new(false), AtomicU64::new(0));
    // Real pointers are reused at once, so a stale one may name another worker's private memory.
    let races = counter.addr().is_pseudo();
    let posted_len = |addr: VAddr| device.resolve(addr).map(|found| found.len_bytes);

    let work = |worker: usize| {
        let mut random = fastrand::Rng::with_seed(worker as u64);
        let mut stream = device.stream().unwrap();
        let (mut all_posted, mut earlier) = (Vec::new(), VecDeque::new());
        for round in 0..rounds {
            let (len, value) = (random.usize(1..3000), random.u8(..200));
            let own =
                if round % 2 == 0 { device.allocate(len) } else { stream.allocate(len) }.unwrap();
            stream.fill(&own, value, len).unwrap();
            // SAFETY: each pointer has a byte for each work-item.
            unsafe {
                stream.launch(&add, items(len), (1u8, &own)).unwrap();
                stream.launch(&add, items(COUNTER_LEN), (1u8, &counter)).unwrap();
            }
            if races {
                let fresh = device.allocate_raw(Request::bytes(1000)).unwrap();
                all_posted.push(fresh);
                let theirs = VAddr::new(posted[random.usize(..4)].load(Relaxed));
                posted[random.usize(..4)].store(fresh.get(), Relaxed);
                // SAFETY: the launch checks the extent.
                let launched =
                    unsafe { stream.launch(&add, items(1000), (9u8, Arg::writes(theirs, 1000))) };
                let pinned = stream.pin(theirs, 1000, Access::Write).map(drop);
                for error in [launched, pinned].into_iter().filter_map(Result::err) {
                    assert!(matches!(error.kind(), ErrorKind::Freed | ErrorKind::Null), "{error}");
                }
                frees.fetch_add(
                    u64::from(!theirs.is_null() && device.free(theirs).is_ok()),
                    Relaxed,
                );
                if let Some(&old) = all_posted.iter().nth_back(8) {
                    frees.fetch_add(u64::from(device.free(old).is_ok()), Relaxed);
                }
            }
            assert!(
                stream.read_vec(&own, len).unwrap() == vec![value + 1; len],
                "memory was corrupted"
            );
            if kept > 0 {
                earlier.push_back((own, value + 1));
            }
            if earlier.len() > kept {
                let (old, value) = earlier.pop_front().unwrap();
                // SAFETY: it has a byte for each work-item.
                unsafe { stream.launch(&add, items(old.len()), (1u8, &old)) }.unwrap();
                assert!(
                    stream.read_vec(&old, old.len()).unwrap() == vec![value + 1; old.len()],
                    "kept memory was corrupted"
                );
            }
            match random.u8(..40) {
                0 => device.trim().unwrap(),
                1 => stream = device.stream().unwrap(),
                _ => {}
            }
        }
        let left = all_posted.iter().filter(|&&addr| device.free(addr).is_ok()).count();
        frees.fetch_add(left as u64, Relaxed);
    };

    thread::scope(|scope| {
        scope.spawn(|| {
            while !finished.load(Relaxed) {
                assert_eq!(posted_len(counter.addr() + 5).unwrap(), COUNTER_LEN as u64);
                let lens = posted
                    .iter()
                    .filter_map(|addr| posted_len(VAddr::new(addr.load(Relaxed))).ok());
                lens.for_each(|len| assert_eq!(len, 1000, "a decode mixed two allocations"));
                thread::yield_now();
            }
        });
        let workers: Vec<_> =
            (0..WORKERS).map(|worker| scope.spawn(move || work(worker))).collect();
        let outcomes: Vec<_> = workers.into_iter().map(|worker| worker.join()).collect();
        finished.store(true, Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });

    let total = device.stream().unwrap().read_vec(&counter, COUNTER_LEN).unwrap();
    assert_eq!(total, [(WORKERS * rounds) as u8; COUNTER_LEN], "an update was lost");
    assert_eq!(
        frees.into_inner(),
        if races { (WORKERS * rounds) as u64 } else { 0 },
        "each is freed once"
    );
    assert_eq!(device.stats().live_allocations, 1);
}
