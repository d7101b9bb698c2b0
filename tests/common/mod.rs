//! Helpers that the test programs share.

pub mod faults;
#[allow(dead_code, reason = "not every test program has files")]
pub mod files;
pub mod groups;
pub mod model;
pub mod stress;
pub mod traces;
pub mod windows;

use proptest::test_runner::{Config, RngSeed};
use vaddr::{Access, Allocation, Device, ErrorKind, Grid, Kernel, KernelSupport, Result, Stream};
use vaddr_testkit::conformance::{self, Open, Outcome};

/// `PROPTEST_RNG_SEED` and `PROPTEST_CASES` override these for a longer search.
pub fn seeded(cases: u32) -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0x5eed);
    }
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    config
}

/// Runs the conformance suite. Exactly `not_applicable` of its checks may be left out.
pub fn assert_conforms(open: Open<'_>, not_applicable: usize) {
    let outcomes = conformance::run(open).unwrap().filter(|(_, outcome)| *outcome != Outcome::Held);
    let (failed, left_out): (Vec<_>, Vec<_>) =
        outcomes.partition(|(_, o)| matches!(o, Outcome::Failed(_)));
    assert!(failed.is_empty(), "{failed:#?}");
    assert_eq!(left_out.len(), not_applicable, "{left_out:#?}");
}

/// Joins two option lists; the second wins.
pub fn merged(base: &str, extra: &str) -> String {
    let name = |option: &str| option.split('=').next().map(str::to_owned);
    let kept =
        base.split(',').filter(|option| extra.split(',').all(|other| name(other) != name(option)));
    kept.chain([extra]).collect::<Vec<_>>().join(",")
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, naming: &str) {
    let Err(error) = result else { panic!("expected {kind:?}, but it succeeded") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(naming), "`{error}` does not name `{naming}`");
}

/// A kernel `(amount: u8, bytes)` that adds to one byte for each work-item, wrapping.
pub fn add_kernel(device: &Device) -> Result<Kernel> {
    if device.properties().kernels != KernelSupport::Host {
        let source =
            "kernel void add(uchar amount, global uchar *p) { p[get_global_id(0)] += amount; }";
        return device.compile(source, "", "add");
    }
    device.host_kernel("add", |grid: &Grid, amount: u8, bytes: *mut u8| {
        // SAFETY: every launch of this gives it a byte for each work-item.
        let bytes = unsafe { std::slice::from_raw_parts_mut(bytes, grid.items()) };
        bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_add(amount));
    })
}

/// Uses all of an allocation on the device, and changes nothing. A read would leave spilled memory on the host.
#[allow(dead_code, reason = "not every test program pages")]
#[track_caller]
pub fn bring_back<T: bytemuck::Pod>(stream: &Stream, memory: &Allocation<T>) {
    drop(stream.pin(memory, memory.len(), Access::Read).unwrap());
}

/// One work-item a group, since PoCL compiles again for each new group size.
pub fn items(count: usize) -> Grid {
    Grid::new([count]).with_local([1])
}

/// The device needs `guard=on`.
pub fn assert_guards_find_an_overrun(device: &Device) {
    let (stream, add) = (device.stream().unwrap(), add_kernel(device).unwrap());
    let y = stream.allocate::<u8>(100).unwrap().labelled("y");
    // SAFETY: the three bytes beyond `y` are its guard's, and so the pool's own.
    let add_to = |len| unsafe { stream.launch(&add, items(len), (1u8, &y)) };
    add_to(103).unwrap();
    assert_refused(
        stream.sync(),
        ErrorKind::OutOfBounds,
        "`add`: it wrote as far as 3 bytes past the end of \"y\"",
    );
    add_to(100).unwrap();
    assert_eq!(
        stream.read_vec(&y, 100).unwrap(),
        [1; 100],
        "poison, and no blame for a later kernel"
    );
}
