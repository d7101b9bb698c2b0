//! When the pool calls the driver.

use vaddr::Device;
use vaddr_testkit::Sim;

const MIB: usize = 1 << 20;

#[test]
fn a_repeated_step_stops_calling_the_driver() {
    let sim = Sim::new();
    let device = sim.open("").unwrap();
    let streams = [device.stream().unwrap(), device.stream().unwrap()];
    let step = || {
        let mut random = fastrand::Rng::with_seed(1);
        for stream in &streams {
            let mut live = Vec::new();
            for _ in 0..200 {
                live.push(
                    stream.allocate::<u8>(random.usize(..8 << 20) >> random.u8(..16)).unwrap(),
                );
                if random.u8(..3) == 0 {
                    live.swap_remove(random.usize(..live.len()));
                }
            }
        }
    };
    (0..10).for_each(|_| step());
    let warm = sim.calls();
    (0..10).for_each(|_| step());
    assert_eq!(sim.calls(), warm);
}

#[test]
fn freed_neighbours_merge() {
    let device = Sim::new().open("").unwrap();
    drop(device.allocate::<u8>(128 * MIB).unwrap());
    let sizes = [64 * MIB].into_iter().chain([2 * MIB; 32]);
    let mut parts: Vec<_> = sizes.map(|len| device.allocate::<u8>(len).unwrap()).collect();
    fastrand::Rng::with_seed(2).shuffle(&mut parts);
    drop(parts);
    drop(device.allocate::<u8>(128 * MIB).unwrap());
    assert_eq!(device.stats().driver_allocations, 1);
}

#[test]
fn without_the_pool_each_allocation_has_a_buffer_of_its_exact_size() {
    let sim = Sim::new();
    let device = sim.open("pool=off").unwrap();
    let (first, _second) = (device.allocate::<u8>(10).unwrap(), device.allocate::<u8>(33).unwrap());
    assert_eq!((device.stats().driver_allocations, sim.buffer_bytes()), (2, 43));
    drop(first);
    let _third = device.allocate::<u8>(10).unwrap();
    assert_eq!((device.stats().driver_allocations, sim.buffer_bytes()), (3, 43));
}

#[test]
fn a_stream_borrows_from_other_blocks_before_it_fails() {
    let device = Sim::new().open("budget=1MiB").unwrap();
    drop(device.allocate::<u8>(1 << 20).unwrap());
    let _holds_the_only_block = device.allocate::<u8>(600 << 10).unwrap();
    device.stream().unwrap().allocate::<u8>(400 << 10).unwrap();
    assert_eq!(device.stats().driver_allocations, 1);
}

#[test]
fn a_dropped_streams_blocks_are_given_back() {
    let device = Sim::new().open("").unwrap();
    drop(device.stream().unwrap().allocate::<u8>(8 << 20).unwrap());
    let _later = device.allocate::<u8>(8 << 20).unwrap();
    assert_eq!(device.stats().peak_reserved_bytes, 8 << 20);
}

#[test]
fn small_allocations_do_not_strand_the_budget() {
    let device = Sim::new().open("budget=64MiB").unwrap();
    drop(device.allocate::<u8>(40 << 20).unwrap());
    let streams: Vec<_> = (0..40).map(|_| device.stream().unwrap()).collect();
    let _tiny = device.allocate::<u8>(16).unwrap();
    let _one_each: Vec<_> =
        streams.iter().map(|stream| stream.allocate::<u8>(1).unwrap()).collect();
    device.allocate::<u8>(40 << 20).unwrap();
}

fn sim_and_cpu(options: &str) -> [Device; 2] {
    [Sim::new().open(options).unwrap(), Device::open(&format!("cpu,{options}")).unwrap()]
}

fn waste(device: &Device) -> f64 {
    let stats = device.stats();
    stats.peak_reserved_bytes as f64 / stats.peak_live_bytes as f64
}

#[test]
fn common_sizes_fill_the_budget_without_moves() {
    for bit in [14, 16, 17, 20, 21, 24] {
        for len in [1 << bit, (1 << bit) + 1, (1 << bit) + 4096] {
            for device in sim_and_cpu("budget=256MiB") {
                let mut live = Vec::new();
                while let Ok(allocation) = device.allocate::<u8>(len)
                    && device.stats().moved_bytes == 0
                {
                    live.push(allocation);
                }
                let unused = (256 * MIB) - live.len() * len;
                assert!(unused <= len + 8 * MIB, "{} of {len} bytes on {device}", live.len());
            }
        }
    }
}

#[test]
fn small_survivors_keep_no_large_block() {
    for device in sim_and_cpu("") {
        let mut survivors = Vec::new();
        for round in 0..200 {
            let _temporary = device.allocate::<u8>(MIB + round * 4096).unwrap();
            survivors.push(device.allocate::<u8>(4).unwrap());
        }
        device.trim().unwrap();
        assert!(device.stats().reserved_bytes <= 2 << 20, "{device}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn the_cpu_gives_back_the_pages_between_live_allocations() {
    let device = Device::open("cpu,budget=64MiB").unwrap();
    let stream = device.stream().unwrap();
    // No size is a whole number of pages, so that neighbours share one.
    let len = 60_000;
    let mut live: Vec<_> = (0..1000).map(|_| stream.upload(&vec![7u8; len]).unwrap()).collect();
    live = live.into_iter().step_by(8).collect();
    // The large allocation fits only if the gaps take no memory.
    let large = device.allocate::<u8>(50 * MIB).unwrap();
    stream.fill(&large, 1, large.len()).unwrap();
    assert!(live.iter().all(|kept| stream.read_vec(kept, len).unwrap() == vec![7; len]));
    assert!(device.stats().peak_reserved_bytes <= 64 << 20);
}

#[test]
fn streams_that_take_turns_share_their_memory() {
    for len in [16 * MIB, MIB, 4096] {
        for device in sim_and_cpu("") {
            let streams: Vec<_> = (0..32).map(|_| device.stream().unwrap()).collect();
            for stream in streams.iter().cycle().take(96) {
                let all: Vec<_> =
                    (0..16 * MIB / len).map(|_| stream.allocate::<u8>(len).unwrap()).collect();
                stream.fill(&all[0], 1, len).and_then(|()| stream.sync()).unwrap();
            }
            assert!(waste(&device) <= 1.5, "{} with {len} bytes on {device}", waste(&device));
        }
    }
}

#[test]
fn sizes_that_keep_growing_leave_no_blocks_behind() {
    for device in sim_and_cpu("budget=1GiB") {
        let mut live = Vec::new();
        // A request that is refused earns no slack.
        let _kept = device.allocate::<u8>(MIB).unwrap();
        assert!(device.allocate::<u8>(1024 * MIB).is_err());
        for round in 0..400 {
            live.push(device.allocate::<u8>(8 * MIB + round * 65536).unwrap());
            live.drain(..live.len().saturating_sub(4));
        }
        assert!(waste(&device) <= 1.1, "{} on {device}", waste(&device));
    }
}

#[test]
fn a_program_whose_phases_need_other_blocks_settles_too() {
    let device = Sim::new().open("").unwrap();
    let step = || {
        for (count, len) in [(40, 3 * MIB), (5, 24 * MIB), (17, 7 * MIB)] {
            drop(Vec::from_iter((0..count).map(|_| device.allocate::<u8>(len).unwrap())));
        }
    };
    (0..30).for_each(|_| step());
    let warm = device.stats().driver_allocations;
    (0..10).for_each(|_| step());
    assert_eq!(device.stats().driver_allocations, warm);
    assert!(waste(&device) <= 1.3, "{}", waste(&device));
}
