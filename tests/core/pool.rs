//! When the pool calls the driver.

use vaddr_testkit::Sim;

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
    drop(device.allocate::<u8>(8 << 20).unwrap());
    let sizes = [4 << 20].into_iter().chain([128 << 10; 32]);
    let mut parts: Vec<_> = sizes.map(|len| device.allocate::<u8>(len).unwrap()).collect();
    fastrand::Rng::with_seed(2).shuffle(&mut parts);
    drop(parts);
    drop(device.allocate::<u8>(8 << 20).unwrap());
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
