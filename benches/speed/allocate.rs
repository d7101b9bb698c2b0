//! Warm allocate + free: a random one of the live allocations is replaced by one of another size.

use libmimalloc_sys::{mi_free, mi_malloc};
use offset_allocator::Allocator;
use parking_lot::Mutex;
use vaddr::{Device, Request, Stream};

use crate::table::{Peer, Table, Target, timed};
use crate::threads::on_two_threads;
use crate::{mixed_size, open, resident_kib};

const LIVE: usize = 10_000;
const PAIRS: usize = 1 << 17;

/// Enough runs of the script that starting a thread does not count.
const PASSES: usize = 4;

/// Which allocation to replace, and the new size.
type Script = Vec<(u32, u32)>;

fn script() -> Script {
    let mut random = fastrand::Rng::with_seed(3);
    (0..PAIRS).map(|_| (random.u32(..LIVE as u32), mixed_size(&mut random, 16) as u32)).collect()
}

/// Fills the live set, and returns a function that runs the script once.
fn churn<T>(script: &Script, allocate: impl Fn(u32) -> T, free: impl Fn(T)) -> impl FnMut() {
    let mut live: Vec<Option<T>> =
        script[..LIVE].iter().map(|&(_, size)| Some(allocate(size))).collect();
    move || {
        for &(victim, size) in script {
            let slot = &mut live[victim as usize];
            free(slot.take().unwrap());
            *slot = Some(allocate(size));
        }
    }
}

fn owned(device: &Device, script: &Script) -> impl FnMut() {
    churn(script, |size| device.allocate::<u8>(size as usize).unwrap(), drop)
}

fn through(stream: &Stream, script: &Script) -> impl FnMut() {
    churn(script, |size| stream.allocate::<u8>(size as usize).unwrap(), drop)
}

/// Memory from a host allocator that checks nothing.
struct Mimalloc(*mut std::ffi::c_void);

impl Mimalloc {
    fn new(size: u32) -> Self {
        // SAFETY: any size may be asked for.
        Self(unsafe { mi_malloc(size as usize) })
    }
}

impl Drop for Mimalloc {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `mi_malloc`, and is freed only here.
        unsafe { mi_free(self.0) }
    }
}

fn compare(
    table: &mut Table,
    name: &str,
    device: &Device,
    script: &Script,
    mut ours: impl FnMut(),
    target: Target,
) {
    let peer = Mutex::new(Allocator::<u32>::new(1 << 30));
    let mut theirs =
        churn(script, |size| peer.lock().allocate(size).unwrap(), |old| peer.lock().free(old));
    // Warm means that the pool has seen its peak. Fragmentation wanders, so the peak gets a margin.
    let margin: Vec<_> = script[..LIVE / 20]
        .iter()
        .map(|&(_, size)| device.allocate::<u8>(size as usize).unwrap())
        .collect();
    (0..10).for_each(|_| ours());
    drop(margin);
    let warm = device.stats();
    let mut unchecked = churn(script, Mimalloc::new, drop);
    let peers = &mut [
        Peer("`Mutex<offset_allocator::Allocator>`", target, &mut || timed(&mut theirs)),
        Peer("mimalloc", Target::Report, &mut || timed(&mut unchecked)),
    ];
    table.compare(name, PAIRS, &mut || timed(&mut ours), peers);
    let after = device.stats();
    assert_eq!(
        (after.driver_allocations, after.driver_frees),
        (warm.driver_allocations, warm.driver_frees),
        "a warm pool called the driver"
    );
}

/// The device's memory is never touched, so resident memory can grow only by metadata.
fn endurance(script: &Script) -> String {
    let device = open("opencl");
    let mut run = owned(&device, script);
    let mut cycles = |count: usize| (0..count.div_ceil(PAIRS)).for_each(|_| run());
    cycles(1_000_000);
    let (before, warm) = (resident_kib(), device.stats().driver_allocations);
    let time = timed(|| cycles(100_000_000));
    let (growth, calls) = (resident_kib() - before, device.stats().driver_allocations - warm);
    assert!(growth < 256, "metadata grew by {growth} KiB");
    format!("{time:.1?}; resident memory grew by {growth} KiB, with {calls} driver allocations")
}

/// Each thread fills its own live set, at the same time as the other, as a program's threads would.
fn two_streams(table: &mut Table, name: &str, spec: &str, script: &Script) {
    let [device, twin] = &[(); 2].map(|()| open(spec));
    let streams = &[device, device, twin].map(|device| device.stream().unwrap());
    let mut runs = [None, None];
    let [first, second] = &mut runs;
    on_two_threads(
        || *first = Some(through(&streams[0], script)),
        || *second = Some(through(&streams[1], script)),
    );
    let [first, second] = runs.map(|run| Mutex::new(run.unwrap()));
    let apart = Mutex::new(through(&streams[2], script));
    let passes = |run: &Mutex<_>| {
        let run: &mut dyn FnMut() = &mut *run.lock();
        (0..PASSES).for_each(|_| run());
    };
    let alone = &mut || timed(|| passes(&first));
    // Two devices share nothing, so they show the best that the machine's two threads can do.
    let unshared = &mut || on_two_threads(|| passes(&first), || passes(&apart));
    let peers = &mut [
        Peer("one thread alone", Target::FasterBy(1.8), alone),
        Peer("a device for each thread", Target::Report, unshared),
    ];
    let ours = &mut || on_two_threads(|| passes(&first), || passes(&second));
    table.compare(name, PASSES * PAIRS, ours, peers);
}

/// Tensors of 1 to 64 MiB, which no cache holds, in turn on each stream of a device. The pool has seen its peak.
fn tensors(table: &mut Table, place: &str, spec: &str, streams: usize) {
    const TENSORS: usize = 16;
    let name = format!("allocate + free of 1 to 64 MiB on {streams} streams{place}");
    if !table.wants(&name) {
        return;
    }
    let (device, mut random) = (open(spec), fastrand::Rng::with_seed(4));
    let streams = Vec::from_iter((0..streams).map(|_| device.stream().unwrap()));
    let sizes = Vec::from_iter((0..TENSORS).map(|_| random.u32(1 << 20..64 << 20)));
    // A step of a net frees each tensor, and asks for its size again.
    let script = Vec::from_iter((0..4096).map(|_| random.usize(..TENSORS)));
    let allocate = |index: usize| {
        streams[index % streams.len()].allocate::<u8>(sizes[index] as usize).unwrap()
    };
    let mut live = Vec::from_iter((0..TENSORS).map(|index| Some(allocate(index))));
    for (index, tensor) in live.iter().flatten().enumerate() {
        streams[index % streams.len()].fill(tensor, 0, 1).unwrap();
    }
    device.sync().unwrap();
    let mut ours = || {
        for &index in &script {
            live[index] = None;
            live[index] = Some(allocate(index));
        }
    };
    let peer = Mutex::new(Allocator::<u32>::new(u32::MAX));
    let mut held = Vec::from_iter(sizes.iter().map(|&size| peer.lock().allocate(size).unwrap()));
    let mut theirs = || {
        for &index in &script {
            peer.lock().free(held[index]);
            held[index] = peer.lock().allocate(sizes[index]).unwrap();
        }
    };
    let peers =
        &mut [Peer("`Mutex<offset_allocator::Allocator>`", Target::TimeAtMost(2.0), &mut || {
            timed(&mut theirs)
        })];
    table.compare(&name, script.len(), &mut || timed(&mut ours), peers);
}

pub fn run(table: &mut Table) {
    let script = &script();
    // First, since the kernel may give mimalloc huge pages at any time after it has run.
    table.once("allocate + free, 100 million cycles", || endurance(script));
    for (spec, place, most) in [("opencl", "", 0.8), ("cpu", " on the CPU", 1.0)] {
        let name = |how: &str| format!("allocate + free {how}{place}");
        let device = &open(spec);
        let stream = &device.stream().unwrap();
        let (ours, target) = (through(stream, script), Target::TimeAtMost(most));
        compare(table, &name("through a stream"), device, script, ours, target);

        let device = &open(spec);
        let (ours, target) = (owned(device, script), Target::TimeAtMost(1.5));
        compare(table, &name("through the device"), device, script, ours, target);

        let device = &open(spec);
        let allocate = |size: u32| device.allocate_raw(Request::bytes(size.into())).unwrap();
        let raw = churn(script, allocate, |addr| device.free(addr).unwrap());
        compare(table, &name("by address"), device, script, raw, Target::TimeAtMost(1.5));

        two_streams(table, &name("on two threads"), spec, script);
        tensors(table, place, spec, 2);
    }
    tensors(table, "", "opencl", 16);
    tensors(table, " with `spill=on`", "opencl,spill=on", 2);
}
