//! AlexNet, VGG-16 and GoogLeNet on the first OpenCL device, with no limit and in little memory. Each trains on random
//! images, and must end with the same bits. With the argument `sweep`, it prints the points for `scripts/plot-budget`.

#[path = "common/nets.rs"]
mod nets;

use std::path::Path;
use std::time::Instant;

use vaddr::{Device, ErrorKind, Result, Stats};
use vaddr_caffe::{Action, Solver, TrainOptions};
use vaddr_tensor::{Context, Tensor};

/// The steps after the first `LEARNING` are measured.
const STEPS: usize = 7;
const LEARNING: usize = 4;
const BATCH: usize = 2;

/// The sweep takes the best of this many runs of each budget, since a busy machine only adds time.
const ROUNDS: usize = 2;

fn prepare(folder: &Path, net: &str, side: usize) -> Result<Solver> {
    let (cpu, mut random) = (Context::open("cpu")?, fastrand::Rng::with_seed(1));
    let pixels = Vec::from_iter((0..BATCH * 3 * side * side).map(|_| random.f32() - 0.5));
    let labels = [(); BATCH].map(|()| f32::from(random.u16(..1000)));
    for (name, shape, values) in
        [("data", &[BATCH, 3, side, side][..], &pixels[..]), ("label", &[BATCH], &labels)]
    {
        Tensor::from_allocation(&cpu, shape, cpu.stream().upload(values)?)?
            .write_npy(folder.join(format!("{name}.npy")))?;
    }
    let settings =
        "base_lr: 0.0001 lr_policy: 'fixed' momentum: 0.9 weight_decay: 0.0005 random_seed: 1";
    let net = nets::input(BATCH, side) + net;
    let solver =
        format!("{settings} max_iter: {STEPS} snapshot_after_train: false net_param {{ {net} }}");
    std::fs::write(folder.join("solver"), solver)?;
    Solver::open(folder.join("solver"))
}

/// The time and the counts before each step, and after the last.
type Seen = Vec<(Instant, Stats)>;

/// Also returns the weights.
fn train(folder: &Path, solver: &Solver, options: &str) -> Result<(Vec<u8>, Seen)> {
    let (device, mut seen, mut with_input) =
        (Device::open(&format!("opencl,{options}"))?, Vec::new(), TrainOptions::default());
    with_input.net.input = Some(folder.to_owned());
    let trained = solver.train(std::slice::from_ref(&device), with_input, |progress| {
        assert!(progress.loss.is_none_or(f32::is_finite), "equal bits would show nothing");
        // The update is still queued here, and how much of it is left depends on the budget.
        device.sync().expect("the step works");
        seen.push((Instant::now(), device.stats()));
        Action::Continue
    })?;
    trained.net.save_weights(folder.join("weights"))?;
    Ok((std::fs::read(folder.join("weights"))?, seen))
}

fn step_seconds(seen: &Seen) -> f64 {
    (seen[STEPS].0 - seen[LEARNING].0).as_secs_f64() / (STEPS - LEARNING) as f64
}

fn sweep() -> Result<()> {
    for (name, net, side, least) in [
        ("AlexNet", nets::alexnet(), 227, 25),
        ("ResNet-50", nets::resnet_50(), 224, 10),
        ("GoogLeNet", nets::googlenet(), 224, 10),
    ] {
        let folder = tempfile::tempdir()?;
        let solver = prepare(folder.path(), &net, side)?;
        let train = |options: &str| train(folder.path(), &solver, options);
        // A process's first run is slower, and is not timed.
        let (expected, first) = train("")?;
        let percents = [100, 85, 70, 55, 40, 25, 10].into_iter().filter(|&it| it >= least);
        let mut points = Vec::from_iter(percents.map(|percent| (percent, f64::INFINITY)));
        let mut free_seconds = f64::INFINITY;
        for _ in 0..ROUNDS {
            free_seconds = free_seconds.min(step_seconds(&train("")?.1));
            for (percent, seconds) in &mut points {
                let budget = first[STEPS].1.peak_live_bytes * *percent / 100;
                let (found, seen) = train(&format!("spill=on,budget={budget}"))?;
                assert!(found == expected, "{name} has other bits in {percent}%");
                *seconds = seconds.min(step_seconds(&seen));
            }
        }
        println!("percent {name}");
        for (percent, seconds) in points {
            println!("{percent} {:.2}", seconds / free_seconds);
        }
        println!("\n");
    }
    Ok(())
}

fn main() -> Result<()> {
    let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    if filter == "sweep" {
        return sweep();
    }
    println!(
        "| Net | Peak live, MiB | Limit | Step, s | Over no limit | Out and back in a step, MiB | Moved on the device, MiB |"
    );
    println!("|---|---|---|---|---|---|---|");
    // The last number is the least budget in MiB, which is checked.
    for (name, net, side, limits, least) in [
        (
            "AlexNet",
            nets::alexnet(),
            227,
            &["max-buffer=192MiB", "budget=480MiB,spill=on"][..],
            145,
        ),
        ("VGG-16", nets::vgg_16(), 224, &[], 393),
        ("GoogLeNet", nets::googlenet(), 224, &[], 21),
    ] {
        if !name.contains(&filter) {
            continue;
        }
        let folder = tempfile::tempdir()?;
        let solver = prepare(folder.path(), &net, side)?;
        let train = |options: &str| train(folder.path(), &solver, options);
        let (expected, free) = train("")?;
        let [less, least] = [least - 1, least].map(|budget| format!("budget={budget}MiB,spill=on"));
        for options in limits.iter().chain([&&*least]) {
            let (found, seen) = train(options)?;
            assert!(found == expected, "{name} has other bits with {options}");
            let (first, last, seconds) = (seen[LEARNING].1, seen[STEPS].1, step_seconds(&seen));
            let each = |count: fn(Stats) -> u64| {
                ((count(last) - count(first)) / (STEPS - LEARNING) as u64) >> 20
            };
            println!(
                "| {name} | {} | `{options}` | {seconds:.2} | {:.2}× | {} and {} | {} |",
                free[STEPS].1.peak_live_bytes >> 20,
                seconds / step_seconds(&free),
                each(|it| it.spilled_bytes),
                each(|it| it.restored_bytes),
                each(|it| it.moved_bytes),
            );
        }
        assert!(
            train(&less).is_err_and(|error| error.kind() == ErrorKind::OutOfMemory),
            "{name} trains with {less}"
        );
    }
    Ok(())
}
