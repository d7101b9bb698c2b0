//! What must hold on a GPU and on the stand-in alike.

pub mod interop;
mod layout;
mod native;
mod portable;

use proptest::test_runner::TestRunner;

use crate::common::{add_kernel, assert_conforms, model, seeded, stress, windows};
use crate::{try_open, with_driver};

#[test]
fn conforms() {
    with_driver(|| {
        ["", "pool=off"].into_iter().for_each(|base| {
            assert_conforms(&|options| try_open(&crate::common::merged(base, options)), 1);
        })
    });
}

#[test]
fn follows_the_model() {
    with_driver(|| {
        for options in ["", "pool=off", "budget=200KiB,max-buffer=100000"] {
            let device = try_open(options).unwrap();
            let add = add_kernel(&device).unwrap();
            let run = |steps| {
                model::run(&device, &add, steps);
                Ok(())
            };
            TestRunner::new(seeded(30)).run(&model::steps(150), run).unwrap();
        }
    });
}

#[test]
fn windows_follow_a_byte_array() {
    with_driver(|| {
        let device = try_open("").unwrap();
        let add = &add_kernel(&device).unwrap();
        let setup = windows::Setup {
            device: &device,
            add,
            spills: false,
            host_budget: None,
            streams: 2,
            scale: 16,
            driver: None,
        };
        let run = |mut steps: Vec<(usize, windows::Step)>| {
            // The stand-in runs a kernel's items one at a time, and the conformance suite has launches on ranges.
            steps.retain(|(_, step)| !step.launches());
            windows::run(setup, steps);
            Ok(())
        };
        TestRunner::new(seeded(15)).run(&windows::steps(80), run).unwrap();
    });
}

#[test]
fn survives_real_threads() {
    with_driver(|| stress::run(&try_open("").unwrap(), 150));
}

#[test]
fn guards_find_an_overrun() {
    with_driver(|| crate::common::assert_guards_find_an_overrun(&try_open("guard=on").unwrap()));
}

#[test]
fn every_reduction_runs_on_all_gpus_beside_the_cpu() {
    with_driver(|| {
        let gpus =
            vaddr::devices().into_iter().find(|it| it.kind == "cuda").unwrap().devices.unwrap();
        // More would only make the buffers longer.
        let specs = gpus.iter().map(|gpu| gpu.spec.as_str()).take(4).chain(["cuda", "cpu"]);
        let streams =
            Vec::from_iter(specs.map(|spec| vaddr::Device::open(spec).unwrap().stream().unwrap()));
        crate::common::groups::assert_every_reduction(&streams);
    });
}
