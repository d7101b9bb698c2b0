//! A training step of ResNet-50 with no limit, and in 100%, 60% and 25% of the memory that it needs. The argument is a
//! device, and the default is `opencl`. `scripts/gpu-check` takes it to a GPU.

#[path = "common/nets.rs"]
mod nets;
#[path = "common/training.rs"]
mod training;

use vaddr::{Device, ErrorKind, Result};
use vaddr_tensor::Context;

use training::{Run, Training};

fn main() -> Result<()> {
    let spec = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    let spec = spec.as_deref().unwrap_or("opencl");
    let device = Device::open(spec)?;
    let (properties, engine) = (device.properties(), Context::new(&device.stream()?)?.engine());
    // A small device gets a small batch, so that every device ends in about a minute.
    let batch = (properties.compute_units.unwrap_or(1) as usize / 4).clamp(1, 16);
    println!(
        "ResNet-50, batch {batch}, {engine:?}, on {} ({})",
        properties.name, properties.driver
    );

    let training = Training::new(&nets::resnet_50(), batch, 224)?;
    let free = training.run(spec)?;
    println!(
        "\n| Budget | MiB | Step, ms | Over no limit | Out and back in a step, MiB |\n|---|---|---|---|---|"
    );
    let print = |budget: &str, bytes: u64, run: &Run| {
        println!(
            "| {budget} | {} | {:.1} | {:.2}× | {} and {} |",
            bytes >> 20,
            run.step_seconds() * 1e3,
            run.step_seconds() / free.step_seconds(),
            run.step_mebibytes(|it| it.spilled_bytes),
            run.step_mebibytes(|it| it.restored_bytes),
        );
    };
    print("no limit", free.peak_live_bytes(), &free);
    for percent in [100, 60, 25] {
        let budget = free.peak_live_bytes() * percent / 100;
        let limited = format!("{spec},spill=on,budget={budget}");
        if let Err(error) = Device::open(&limited)
            && error.kind() == ErrorKind::Unsupported
        {
            println!("NOT RUN: the net under a budget: {error}");
            break;
        }
        let run = training.run(&limited)?;
        print(&format!("{percent}%"), budget, &run);
        assert!(run.weights == free.weights, "the net has other bits in {percent}%");
    }
    Ok(())
}
