//! Tests that must pass on a GPU and on the stand-in alike.

pub mod interop;
mod layout;
mod native;
mod portable;

use proptest::test_runner::TestRunner;

use crate::common::files::Files;
use crate::common::{add_kernel, assert_conforms, model, seeded, stress, windows};
use crate::{try_open, with_driver};

#[test]
fn conforms() {
    with_driver(|| {
        [("", 1), ("pool=off", 1), ("pointers=pseudo,spill=on", 0)].into_iter().for_each(
            |(base, left_out)| {
                assert_conforms(
                    &|options| try_open(&crate::common::merged(base, options)),
                    left_out,
                );
            },
        )
    });
}

#[test]
fn a_trace_has_the_times_of_commands() {
    with_driver(|| crate::common::traces::assert_traces_commands(try_open));
}

#[test]
fn follows_the_model() {
    with_driver(|| {
        let files = Files::new();
        for options in [
            "",
            "pool=off",
            "budget=200KiB,max-buffer=100000",
            "pointers=pseudo,budget=200KiB",
            "pointers=pseudo,budget=280KiB,spill=on,host-budget=100KiB,spill-dir=FOLDER",
        ] {
            let device = try_open(&files.options(options)).unwrap();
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

/// Copies both ways, from pages that were committed before the other device was opened, and after the first copy.
pub fn assert_ranges_are_copied(first: &str, second: &str) {
    const PAGE: usize = 2 << 20;
    let start = |spec, byte| {
        let stream = vaddr::Device::open(spec).unwrap().stream().unwrap();
        let range = stream.device().reserve::<u8>(1 << 30).unwrap();
        stream.write(&range + (PAGE - 1), &[byte, byte + 1]).unwrap();
        (stream, range)
    };
    let ((a, on_a), (b, on_b)) = (start(first, 1), start(second, 3));
    b.copy_from(&on_b, &a, &on_a + (PAGE - 1), 2).unwrap();
    a.copy_from(&on_a, &b, &on_b + (PAGE - 1), 2).unwrap();
    a.write(&on_a + 9 * PAGE, &[5]).unwrap();
    b.copy_from(&on_b + 2, &a, &on_a + 9 * PAGE, 1).unwrap();
    assert_eq!(a.read_vec(&on_a, 3).unwrap(), [3, 4, 0]);
    assert_eq!(b.read_vec(&on_b, 3).unwrap(), [1, 2, 5]);
}

#[test]
fn ranges_are_copied_between_the_first_and_the_last_gpu() {
    with_driver(|| assert_ranges_are_copied("cuda:0", &gpus().pop().unwrap().spec));
}

fn gpus() -> Vec<vaddr::DeviceListing> {
    vaddr::devices().into_iter().find(|it| it.kind == "cuda").unwrap().devices.unwrap()
}

#[test]
fn every_reduction_runs_on_all_gpus_beside_the_cpu() {
    with_driver(|| {
        let gpus = gpus();
        // More would only make the buffers longer.
        let specs = gpus.iter().map(|gpu| gpu.spec.as_str()).take(4).chain(["cuda", "cpu"]);
        let streams =
            Vec::from_iter(specs.map(|spec| vaddr::Device::open(spec).unwrap().stream().unwrap()));
        crate::common::groups::assert_every_reduction(&streams);
    });
}
