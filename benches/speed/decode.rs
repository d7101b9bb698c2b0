//! Decoding of random interior addresses.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use parking_lot::RwLock;
use rangemap::RangeMap;
use vaddr::{Allocation, BufferId, Device, VAddr};

use crate::table::{Peer, Table, Target, timed};
use crate::threads::{meet, on_two_threads};
use crate::{mixed_size, open};

const ADDRESSES: usize = 1 << 19;

struct Workload {
    device: Device,
    live: Vec<Allocation<u8>>,
    /// An allocation's index and an offset in it, and the same as an address.
    picks: Vec<(u32, u32)>,
    addresses: Vec<VAddr>,
}

impl Workload {
    fn new(spec: &str, count: usize) -> Self {
        let (device, mut random) = (open(spec), fastrand::Rng::with_seed(1));
        let allocate = |random: &mut _| device.allocate::<u8>(mixed_size(random, 12)).unwrap();
        let mut live: Vec<_> = (0..count).map(|_| allocate(&mut random)).collect();
        // A program's table is not as tidy as a fresh one.
        for _ in 0..2 * count {
            let victim = random.usize(..count);
            live[victim] = allocate(&mut random);
        }
        let pick = |_| {
            let index = random.usize(..count);
            (index as u32, random.usize(..live[index].len()) as u32)
        };
        let picks: Vec<(u32, u32)> = (0..ADDRESSES).map(pick).collect();
        let addresses = picks
            .iter()
            .map(|&(index, inset)| live[index as usize].addr() + inset.into())
            .collect();
        Self { device, live, picks, addresses }
    }

    fn decode_all(&self) {
        for &addr in &self.addresses {
            let found = self.device.resolve(addr).unwrap();
            black_box((found.buffer, found.offset));
        }
    }

    /// Each allocation's base, buffer and offset.
    fn placements(&self) -> Vec<(u64, BufferId, u64)> {
        let resolved = self.live.iter().map(|allocation| self.device.resolve(allocation).unwrap());
        resolved.map(|found| (found.base.get(), found.buffer, found.offset)).collect()
    }
}

fn against_peers(table: &mut Table, name: &str, work: &Workload, target: Target) {
    let placements = work.placements();
    let ranges = placements
        .iter()
        .zip(&work.live)
        .map(|(place, live)| (place.0..place.0 + live.len() as u64, *place));
    let map = RwLock::new(ranges.collect::<RangeMap<_, _>>());
    let locked_map = || {
        for addr in &work.addresses {
            let (base, buffer, offset) = *map.read().get(&addr.get()).unwrap();
            black_box((buffer, offset + (addr.get() - base)));
        }
    };
    let array = || {
        for &(index, inset) in &work.picks {
            let (_, buffer, offset) = placements[index as usize];
            black_box((buffer, offset + u64::from(inset)));
        }
    };
    table.compare(
        name,
        ADDRESSES,
        &mut || timed(|| work.decode_all()),
        &mut [
            Peer("`RwLock<RangeMap>`", target, &mut || timed(locked_map)),
            Peer("array index", Target::Report, &mut || timed(array)),
        ],
    );
}

/// Enough passes that starting a thread does not count.
const PASSES: usize = 8;

fn decode_passes(work: &Workload) {
    (0..PASSES).for_each(|_| work.decode_all());
}

fn decode_on_two_threads(first: &Workload, second: &Workload) -> Duration {
    on_two_threads(|| decode_passes(first), || decode_passes(second))
}

fn beside_an_allocator(work: &Workload) -> Duration {
    let (arrived, finished) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(2);
            meet(&arrived);
            while !finished.load(SeqCst) {
                drop(work.device.allocate::<u8>(mixed_size(&mut random, 12)).unwrap());
            }
        });
        meet(&arrived);
        let time = timed(|| decode_passes(work));
        finished.store(true, SeqCst);
        time
    })
}

pub fn run(table: &mut Table) {
    for (count, least) in [(100, 8.0), (10_000, 12.0), (1_000_000, 8.0)] {
        let work = Workload::new("opencl", count);
        against_peers(table, &format!("decode, {count} live"), &work, Target::FasterBy(least));
    }
    against_peers(
        table,
        "decode on the CPU, 10000 live",
        &Workload::new("cpu", 10_000),
        Target::FasterBy(8.0),
    );

    for count in [10_000, 1] {
        let [work, twin] = &[(); 2].map(|()| Workload::new("opencl", count));
        let (alone, apart) =
            (&mut || timed(|| decode_passes(work)), &mut || decode_on_two_threads(work, twin));
        // Two devices share nothing, so they show the best that the machine's two threads can do.
        let peers = &mut [
            Peer("one thread alone", Target::FasterBy(1.7), alone),
            Peer("a device for each thread", Target::Report, apart),
        ];
        let name = format!("decode on two threads, {count} live");
        table.compare(&name, PASSES * ADDRESSES, &mut || decode_on_two_threads(work, work), peers);
    }

    let work = &Workload::new("opencl", 10_000);
    let alone = &mut || timed(|| decode_passes(work));
    let (name, peer) = (
        "decode beside an allocating thread, 10000 live",
        Peer("one thread alone", Target::FasterBy(0.8), alone),
    );
    table.compare(name, PASSES * ADDRESSES, &mut || beside_an_allocator(work), &mut [peer]);
}
