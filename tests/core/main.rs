//! The library on the CPU and on the simulated device. These need no driver.

#[path = "../common/mod.rs"]
mod common;

mod adoption;
mod failures;
mod host_kernels;
mod limits;
mod ordering;
mod pool;

use common::{add_kernel, assert_conforms, merged, model, seeded, stress};
use proptest::prelude::*;
use vaddr::Device;
use vaddr_testkit::Sim;

#[track_caller]
fn assert_clean(sim: &Sim) {
    assert_eq!((sim.violations(), sim.live_objects()), (Vec::new(), 0));
}

#[test]
fn cpu_conforms() {
    for base in ["", "pool=off"] {
        assert_conforms(&|options| Device::open(&format!("cpu,{}", merged(base, options))), 2);
    }
}

#[test]
fn simulated_device_conforms() {
    for base in ["", "pool=off", "max-buffer=3MiB,budget=16MiB"] {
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
    fn cpu_follows_the_model(options in options(), steps in model::steps(150)) {
        let device = Device::open(&format!("cpu,{options}")).unwrap();
        model::run(&device, &add_kernel(&device).unwrap(), steps);
    }
}

#[test]
fn threads_share_a_simulated_device() {
    for options in ["", "budget=256KiB", "pool=off"] {
        let sim = Sim::new();
        stress::run(&sim.open(options).unwrap(), 1500);
        assert_clean(&sim);
    }
}

#[test]
fn threads_share_the_cpu() {
    stress::run(&Device::open("cpu,budget=256KiB").unwrap(), 3000);
}
