//! AlexNet, VGG-16, GoogLeNet and ResNet-50 on the first OpenCL device, with no limit and in little memory. Each trains on random
//! images, and must end with the same bits. With the argument `sweep`, it prints the points for `scripts/plot-budget`.

#[path = "common/nets.rs"]
mod nets;
#[path = "common/training.rs"]
mod training;

use vaddr::Result;

use training::Training;

const BATCH: usize = 2;

/// The sweep takes the best of this many runs of each budget, since a busy machine only adds time.
const ROUNDS: usize = 2;

fn sweep() -> Result<()> {
    for (name, net, side, least) in [
        ("AlexNet", nets::alexnet(), 227, 25),
        ("ResNet-50", nets::resnet_50(), 224, 10),
        ("GoogLeNet", nets::googlenet(), 224, 10),
    ] {
        let training = Training::new(&net, BATCH, side)?;
        let train = |options: &str| training.run(&format!("opencl,{options}"));
        // A process's first run is slower, and is not timed.
        let first = train("")?;
        let percents = [100, 85, 70, 55, 40, 25, 10].into_iter().filter(|&it| it >= least);
        let mut points = Vec::from_iter(percents.map(|percent| (percent, f64::INFINITY)));
        let mut free_seconds = f64::INFINITY;
        for _ in 0..ROUNDS {
            free_seconds = free_seconds.min(train("")?.step_seconds());
            for (percent, seconds) in &mut points {
                let budget = first.peak_live_bytes() * *percent / 100;
                let run = train(&format!("spill=on,budget={budget}"))?;
                assert!(run.weights == first.weights, "{name} has other bits in {percent}%");
                *seconds = seconds.min(run.step_seconds());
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
    for (name, net, side, limits) in [
        (
            "AlexNet",
            nets::alexnet(),
            227,
            &[
                "max-buffer=192MiB",
                "budget=480MiB,spill=on",
                "budget=145MiB,spill=on",
                "budget=48MiB,spill=on",
            ][..],
        ),
        ("VGG-16", nets::vgg_16(), 224, &["budget=393MiB,spill=on"]),
        ("GoogLeNet", nets::googlenet(), 224, &["budget=21MiB,spill=on"]),
        ("ResNet-50", nets::resnet_50(), 224, &["budget=189MiB,spill=on"]),
    ] {
        if !name.contains(&filter) {
            continue;
        }
        let training = Training::new(&net, BATCH, side)?;
        let train = |options: &str| training.run(&format!("opencl,{options}"));
        let free = train("")?;
        for options in limits {
            let run = train(options)?;
            assert!(run.weights == free.weights, "{name} has other bits with {options}");
            let seconds = run.step_seconds();
            println!(
                "| {name} | {} | `{options}` | {seconds:.2} | {:.2}× | {} and {} | {} |",
                free.peak_live_bytes() >> 20,
                seconds / free.step_seconds(),
                run.step_mebibytes(|it| it.spilled_bytes),
                run.step_mebibytes(|it| it.restored_bytes),
                run.step_mebibytes(|it| it.moved_bytes),
            );
        }
    }
    Ok(())
}
