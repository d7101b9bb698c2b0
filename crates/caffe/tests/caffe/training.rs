//! Several devices, snapshots, and failures.

use vaddr::{Device, ErrorKind};
use vaddr_caffe::{Action, Solver, TrainOptions, Trained};
use vaddr_testkit::Sim;

use crate::data::{convert, idx};
use crate::{Arrays, Folder, assert_close, assert_refused, specs, train, values};

const NET: &str = "
    layer { type: 'Data' top: 'x' top: 'label' transform_param { scale: 0.01 mean_value: 80 crop_size: 7 mirror: true }
        data_param { source: '@/db' backend: LMDB batch_size: BATCH } }
    layer { name: 'conv' type: 'Convolution' bottom: 'x' top: 'c'
        convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: 'xavier' } } }
    layer { type: 'Pooling' bottom: 'c' top: 'p' pooling_param { pool: AVE kernel_size: 2 } }
    layer { type: 'Dropout' bottom: 'p' top: 'p' }
    layer { name: 'ip' type: 'InnerProduct' bottom: 'p' top: 'scores'
        inner_product_param { num_output: 3 weight_filler { type: 'xavier' } } }
    layer { type: 'Accuracy' bottom: 'scores' bottom: 'label' top: 'accuracy' include { phase: TEST } }
    layer { type: 'SoftmaxWithLoss' bottom: 'scores' bottom: 'label' top: 'loss' }";

const SETTINGS: &str = "base_lr: 0.1 momentum: 0.9 weight_decay: 0.01 lr_policy: 'multistep' stepvalue: [4, 30] gamma: 0.5
    clip_gradients: 0.8 display: 2 test_iter: 2 test_interval: 4 snapshot_prefix: '@/run'";

/// 101 images, which are brighter in higher classes.
pub fn data_set() -> Folder {
    let (folder, mut random) = (Folder::new(), fastrand::Rng::with_seed(3));
    let labels: Vec<u8> = (0..101).map(|_| random.u8(..3)).collect();
    let pixels: Vec<u8> = (0..101 * 64).map(|i| 50 * labels[i / 64] + random.u8(..60)).collect();
    convert(&folder, &idx(&[101, 8, 8], &pixels), &idx(&[101], &labels)).unwrap();
    folder
}

pub fn solver(folder: &Folder, batch: u32, settings: &str) -> Solver {
    folder
        .solver(&NET.replace("BATCH", &batch.to_string()), &format!("{SETTINGS} {settings}"))
        .unwrap()
}

pub fn parameters(trained: vaddr::Result<Trained>) -> Arrays {
    values(trained.unwrap().net.parameters())
}

#[test]
fn a_net_learns_and_its_test_net_sees_that() {
    let folder = data_set();
    let trained = train(
        &solver(&folder, 32, "max_iter: 100 random_seed: 1"),
        &["cpu"],
        TrainOptions::default(),
    )
    .unwrap();
    let [accuracy, loss] = &trained.test_outputs[..] else { panic!("{trained:?}") };
    assert!(
        accuracy.name == "accuracy" && accuracy.value > 0.95 && loss.value < 0.3,
        "{trained:?}"
    );
    assert_eq!(trained.snapshot, Some(folder.path("run_iter_100.caffemodel")));
}

#[test]
fn two_devices_at_batch_32_match_one_at_64() {
    let (folder, specs) = (data_set(), specs());
    let run = |batch, settings: &str, specs: &[&str]| {
        let solver = solver(&folder, batch, &format!("max_iter: 8 random_seed: 5 {settings}"));
        parameters(train(&solver, specs, TrainOptions::default()))
    };
    let (expected, other) = (run(64, "", &["cpu"]), specs.last().unwrap().as_str());
    for found in [
        run(32, "", &["cpu", "cpu"]),
        run(32, "", &[other, other]),
        run(16, "", &["cpu", other, other, "cpu"]),
    ] {
        found
            .iter()
            .zip(&expected)
            .for_each(|((name, found), (_, expected))| assert_close(name, found, expected));
    }
    assert_ne!(run(32, "", &["cpu"]), expected);
}

#[test]
fn a_resumed_run_ends_with_the_same_bits() {
    let last = specs().pop().unwrap();
    for specs in [&["cpu"][..], &[&last], &[&last, "cpu"]] {
        let (folder, mut resume) = (data_set(), TrainOptions::default());
        // With no random_seed, the snapshot must carry the one that was drawn.
        let solver = solver(&folder, 5, "max_iter: 12 snapshot: 3 iter_size: 2");
        let unbroken = train(&solver, specs, TrainOptions::default()).unwrap();
        resume.resume = Some(folder.path("run_iter_3.solverstate"));

        let devices: Vec<Device> = specs.iter().map(|spec| Device::open(spec).unwrap()).collect();
        let stop = |progress: &vaddr_caffe::Progress| {
            if progress.iteration == 7 { Action::Stop } else { Action::Continue }
        };
        assert_eq!(solver.train(&devices, resume.clone(), stop).unwrap().iteration, 7);
        resume.resume = Some(folder.path("run_iter_7.solverstate"));
        let resumed = train(&solver, specs, resume).unwrap();
        assert_eq!(resumed.test_outputs, unbroken.test_outputs);
        assert_eq!(parameters(Ok(resumed)), parameters(Ok(unbroken)));
    }
}

#[test]
fn a_broken_state_or_a_folder_that_cannot_take_snapshots_is_refused_at_once() {
    let folder = data_set();
    let solver = solver(&folder, 4, "max_iter: 1");
    train(&solver, &["cpu"], TrainOptions::default()).unwrap();
    let whole = std::fs::read(folder.path("run_iter_1.solverstate")).unwrap();
    for len in (0..whole.len()).step_by(7).chain(whole.len() - 4..whole.len()) {
        let mut options = TrainOptions::default();
        options.resume = Some(folder.write("cut", &whole[..len]));
        assert_refused(train(&solver, &["cpu"], options), ErrorKind::InvalidInput, &["/cut: "]);
    }
    let mut options = TrainOptions::default();
    options.resume = Some(folder.path("run_iter_1.solverstate"));
    std::fs::copy(crate::case("lenet/weights.caffemodel"), folder.path("run_iter_1.caffemodel"))
        .unwrap();
    assert_refused(
        train(&solver, &["cpu"], options),
        ErrorKind::InvalidInput,
        &["no weights for layer \"conv\""],
    );
    let lost = folder.solver(
        &NET.replace("BATCH", "1"),
        "lr_policy: 'fixed' max_iter: 999999999 snapshot_prefix: '@/no/run'",
    );
    assert_refused(
        train(&lost.unwrap(), &["cpu"], TrainOptions::default()),
        ErrorKind::Io,
        &["snapshot_prefix", "/no"],
    );
}

#[test]
fn a_bad_label_ends_the_run_before_a_snapshot() {
    let folder = Folder::new();
    convert(&folder, &idx(&[2, 8, 8], &[0; 128]), &idx(&[2], &[0, 3])).unwrap();
    let ran = train(
        &solver(&folder, 1, "max_iter: 2 test_initialization: false"),
        &["cpu"],
        TrainOptions::default(),
    );
    assert_refused(ran, ErrorKind::InvalidInput, &["SoftmaxWithLoss", "label 3"]);
    assert!(!folder.path("run_iter_2.caffemodel").exists());
}

#[test]
fn training_in_less_memory_gives_the_same_bits() {
    let folder = data_set();
    let solver = solver(&folder, 64, "max_iter: 6 random_seed: 1");
    let run = |options: &str| {
        let device = Device::open(&format!("opencl,{options}")).unwrap();
        let trained = solver
            .train(std::slice::from_ref(&device), TrainOptions::default(), |_| Action::Continue);
        (parameters(trained), device.stats())
    };
    let (expected, free) = run("");
    let (found, tight) = run(&format!("spill=on,budget={}", free.peak_live_bytes * 6 / 10));
    assert!(found == expected && tight.spilled_bytes > 0, "{tight:?}");
    assert!(run("guard=on").0 == expected);
}

#[test]
fn a_net_trains_in_less_memory_than_its_largest_layer() {
    let (folder, mut net) = (
        Folder::new(),
        String::from(
            "layer { type: 'Input' top: 'x0' top: 'label' input_param { shape { dim: [1, 1024] } shape { dim: 1 } } }",
        ),
    );
    for top in 1..=4 {
        let (fillers, bottom) =
            ("weight_filler { type: 'xavier' } bias_filler { value: 0.1 }", top - 1);
        net += &format!(
            "layer {{ name: 'ip{top}' type: 'InnerProduct' bottom: 'x{bottom}' top: 'x{top}'
                inner_product_param {{ num_output: 1024 {fillers} }} }}"
        );
    }
    net += "layer { type: 'SoftmaxWithLoss' bottom: 'x4' bottom: 'label' top: 'loss' }";
    let settings = "base_lr: 0.01 lr_policy: 'fixed' momentum: 0.9 clip_gradients: 1 max_iter: 3 random_seed: 1
        snapshot_prefix: '@/run'";
    let solver = folder.solver(&net, settings).unwrap();
    let run = |spec: &str| {
        let trained = train(&solver, &[spec], TrainOptions::default());
        trained.map(|trained| std::fs::read(trained.snapshot.unwrap()).unwrap())
    };
    // Each layer has 4 MiB of weights, and the net 48 MiB with their gradients and momentum.
    let expected = run("opencl").unwrap();
    for options in [
        "max-buffer=4100KiB",
        "budget=16MiB,spill=on",
        "budget=4200KiB,spill=on",
        "budget=3MiB,spill=on",
    ] {
        assert!(run(&format!("opencl,{options}")).unwrap() == expected, "{options}");
    }
    assert_refused(
        run("opencl,budget=4000KiB,spill=on,host-budget=2MiB"),
        ErrorKind::OutOfMemory,
        &["gradients of ip1.0", "4096000"],
    );
}

#[test]
fn a_device_that_fails_at_any_call_ends_the_run_with_its_error() {
    let folder = data_set();
    let solver =
        solver(&folder, 2, "max_iter: 2 snapshot_after_train: false test_initialization: false");
    for position in [0, 1] {
        let mut failures = 0;
        for call in 0.. {
            let (sim, mut devices) = (Sim::new(), vec![Device::open("cpu").unwrap(); 2]);
            devices.insert(position, sim.open("").unwrap());
            sim.fail_call(call, ErrorKind::Driver);
            let ran =
                solver.train(&devices, TrainOptions::default(), |_| Action::Continue).map(drop);
            if sim.cancel_failure() {
                ran.unwrap();
                break;
            }
            // The library can do without some calls, such as one that asks whether work is done.
            if let Err(error) = &ran {
                // Clearing the gradients is a command for each parameter, so it can fail halfway.
                let has_begun = error.to_string().contains("broke off");
                let kind = if has_begun { ErrorKind::Execution } else { ErrorKind::Driver };
                assert_refused(ran, kind, &["(sim", "an injected failure"]);
                failures += 1;
            }
            drop(devices);
            assert_eq!((sim.live_objects(), sim.violations()), (0, vec![]));
        }
        assert!(failures > 100, "{failures}");
    }
}

#[test]
fn a_steady_step_makes_no_driver_allocation_and_no_detaching_copy() {
    let (folder, mut seen) = (data_set(), Vec::new());
    let devices: Vec<Device> = specs().iter().map(|spec| Device::open(spec).unwrap()).collect();
    let trained =
        solver(&folder, 8, "max_iter: 20").train(&devices, TrainOptions::default(), |progress| {
            if progress.iteration >= 1 {
                seen.push(
                    devices
                        .iter()
                        .map(|device| device.stats().driver_allocations)
                        .collect::<Vec<_>>(),
                );
            }
            Action::Continue
        });
    assert!(seen.len() >= 20 && seen.iter().all(|counts| *counts == seen[0]), "{seen:?}");
    assert_eq!(trained.unwrap().net.parameters().unwrap()[0].1.context().detaching_copies(), 0);
}
