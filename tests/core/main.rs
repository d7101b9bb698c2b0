//! The library on the CPU and on the simulated device. These need no driver.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/timed.rs"]
mod timed;

mod adoption;
mod caches;
mod damage;
mod failures;
mod groups;
mod host_kernels;
mod jobs;
mod limits;
mod mapped_files;
mod moving;
mod ordering;
mod overlap;
mod paging;
mod parts;
mod peers;
mod plain_backend;
mod plans;
mod pool;
mod processes;
mod proportion;
mod pseudo_pointers;
mod queued_transfers;
mod range_faults;
mod ranges;
mod requests;
mod spill_dir;
mod tiers;
mod traces;
mod traffic;
mod watching;

use common::{add_kernel, assert_conforms, merged, model, seeded, stress};
use proptest::prelude::*;
use vaddr::Device;
use vaddr_testkit::Sim;

#[track_caller]
fn assert_clean(sim: &Sim) {
    assert_eq!((sim.violations(), sim.live_objects()), (Vec::new(), 0));
}

/// The rounds of a stress test. `scripts/test-races` divides them, since each takes far longer under its sanitizer.
fn rounds(usual: usize) -> usize {
    let divisor = std::env::var("VADDR_TEST_ROUNDS_DIVISOR");
    usual.div_ceil(divisor.map_or(1, |text| text.parse().unwrap()))
}

#[test]
fn cpu_conforms() {
    for base in ["", "pool=off"] {
        assert_conforms(&|options| Device::open(&format!("cpu,{}", merged(base, options))), 2);
    }
}

#[test]
fn simulated_device_conforms() {
    for base in ["", "pool=off", "max-buffer=3MiB,budget=16MiB", "guard=on,spill=on,budget=16MiB"] {
        let sim = Sim::new();
        assert_conforms(&|options| sim.open(&merged(base, options)), 1);
        assert_clean(&sim);
    }
}

fn options() -> impl Strategy<Value = &'static str> {
    let limits = [
        "",
        "pool=off",
        "budget=200KiB",
        "budget=100001,max-buffer=33333",
        "budget=64KiB,pool=off",
    ];
    prop::sample::select(limits.to_vec())
}

/// With spilling, any two allocations of the model fit together.
fn tight_options() -> impl Strategy<Value = &'static str> {
    prop::sample::select(vec![
        "budget=150KiB",
        "budget=300001",
        "budget=280001,spill=on",
        "budget=280KiB,spill=on,pool=off",
        "budget=280KiB,spill=on,guard=on",
        "budget=70KiB,spill=on,max-buffer=33333",
    ])
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn simulated_device_follows_the_model(options in options(), steps in model::steps(150)) {
        let sim = Sim::new();
        let device = sim.open(options).unwrap();
        model::run(&device, &add_kernel(&device).unwrap(), steps);
        drop(device);
        assert_clean(&sim);
    }

    #[test]
    fn moves_spills_and_failures_follow_the_model(options in tight_options(), steps in model::steps(250)) {
        let sim = Sim::new();
        let device = sim.open(options).unwrap();
        model::run_with_failures(&device, &add_kernel(&device).unwrap(), steps, Some(&failures::Failing(sim.clone(), vaddr::ErrorKind::Driver)));
        drop(device);
        assert_clean(&sim);
    }

    #[test]
    fn cpu_follows_the_model(options in options(), steps in model::steps(150)) {
        let device = Device::open(&format!("cpu,{options}")).unwrap();
        model::run(&device, &add_kernel(&device).unwrap(), steps);
    }
}

#[test]
fn threads_share_a_simulated_device() {
    for options in ["", "budget=256KiB", "pool=off"] {
        let sim = Sim::new();
        stress::run(&sim.open(options).unwrap(), rounds(1500));
        assert_clean(&sim);
    }
}

#[test]
fn threads_share_a_tight_budget() {
    for (options, spills) in [("budget=64KiB", false), ("budget=12KiB,spill=on", true)] {
        let sim = Sim::new();
        let device = sim.open(options).unwrap();

        std::thread::scope(|scope| {
            let workers = scope.spawn(|| stress::run(&device, rounds(700)));
            while !workers.is_finished() {
                device.compact(8 << 10).unwrap();
                std::thread::sleep(std::time::Duration::from_micros(300));
            }
        });
        let stats = device.stats();
        assert!(stats.moved_bytes > 0 && (stats.spilled_bytes > 0) == spills, "{stats:?}");
        assert!(stats.peak_reserved_bytes <= stats.budget_bytes);
        drop(device);
        assert_clean(&sim);
    }
}

#[test]
fn threads_share_the_cpu() {
    stress::run(&Device::open("cpu,budget=256KiB").unwrap(), rounds(3000));
}
