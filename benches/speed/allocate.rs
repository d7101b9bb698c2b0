//! Warm allocate + free: a random one of the live allocations is replaced by one of another size.

use offset_allocator::Allocator;
use parking_lot::Mutex;
use vaddr::{Device, Request};

use crate::table::{Peer, Table, Target, timed};
use crate::{mixed_size, open};

const LIVE: usize = 10_000;
const PAIRS: usize = 1 << 17;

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
    let peers =
        &mut [Peer("`Mutex<offset_allocator::Allocator>`", target, &mut || timed(&mut theirs))];
    table.compare(name, PAIRS, &mut || timed(&mut ours), peers);
    let after = device.stats();
    assert_eq!(
        (after.driver_allocations, after.driver_frees),
        (warm.driver_allocations, warm.driver_frees),
        "a warm pool called the driver"
    );
}

fn resident_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("this measure needs Linux");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// The device's memory is never touched, so resident memory can grow only by metadata.
fn endurance(script: &Script) -> String {
    let device = open("opencl");
    let mut run = owned(&device, script);
    let mut cycles = |count: usize| (0..count.div_ceil(PAIRS)).for_each(|_| run());
    cycles(1_000_000);
    let (before, warm) = (resident_kib(), device.stats().driver_allocations);
    let time = timed(|| cycles(100_000_000));
    let (growth, calls) =
        (resident_kib() as i64 - before as i64, device.stats().driver_allocations - warm);
    assert!(growth < 256, "metadata grew by {growth} KiB");
    format!("{time:.1?}; resident memory grew by {growth} KiB, with {calls} driver allocations")
}

pub fn run(table: &mut Table) {
    let script = &script();
    let device = &open("opencl");
    compare(
        table,
        "allocate + free",
        device,
        script,
        owned(device, script),
        Target::TimeAtMost(1.5),
    );

    let device = &open("opencl");
    let allocate = |size: u32| device.allocate_raw(Request::bytes(size.into())).unwrap();
    let raw = churn(script, allocate, |addr| device.free(addr).unwrap());
    compare(table, "allocate + free by address", device, script, raw, Target::TimeAtMost(1.5));

    let device = &open("cpu");
    compare(
        table,
        "allocate + free on the CPU",
        device,
        script,
        owned(device, script),
        Target::Report,
    );

    table.once("allocate + free, 100 million cycles", || endurance(script));
}
