//! `vaddr time`.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use log::info;
use vaddr::Device;
use vaddr_caffe::{Model, Phase, time_exchange};
use vaddr_tensor::Context;

use super::devices::DeviceArgs;
use super::{DEFAULT_ITERATIONS, NetArgs, inputs_of, listed_files};
use crate::logging;

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "UPPER")]
enum PhaseName {
    Train,
    Test,
}

#[derive(Args)]
pub struct TimeArgs {
    /// The net's prototxt
    #[arg(long, value_name = "FILE")]
    model: PathBuf,
    /// The .caffemodel files, separated by commas [default: the net's fillers]
    #[arg(long, value_name = "FILE")]
    weights: Vec<PathBuf>,
    /// How many passes to time
    #[arg(long, default_value_t = DEFAULT_ITERATIONS, value_parser = clap::value_parser!(u32).range(1..))]
    iterations: u32,
    /// The phase of the net
    #[arg(long, default_value = "TRAIN", ignore_case = true)]
    phase: PhaseName,
    #[command(flatten)]
    devices: DeviceArgs,
    #[command(flatten)]
    net: NetArgs,
}

pub fn time(out: &mut impl Write, args: TimeArgs) -> anyhow::Result<()> {
    let phase = if matches!(args.phase, PhaseName::Train) { Phase::Train } else { Phase::Test };
    logging::start();
    let (options, weights) = (args.net.into_options(), listed_files(args.weights));
    let model = Model::open(&args.model)?;
    let devices = args.devices.open(None, &mut inputs_of(&model, &options, &weights))?;
    let build =
        |device: &Device| model.build(phase, &options, &Context::new(&device.stream()?)?, &weights);
    let mut nets = devices.iter().map(build).collect::<Result<Vec<_>, _>>()?;
    info!("Testing for {} iterations.", args.iterations);
    let layers = nets[0].time(args.iterations)?;
    let ms = |time: Duration| format!("{:.3} ms.", time.as_secs_f64() * 1e3);
    writeln!(out, "Average time per layer: ")?;
    for layer in &layers {
        writeln!(
            out,
            "{:>10}\tforward: {}",
            layer.name.escape_debug().to_string(),
            ms(layer.forward)
        )?;
        writeln!(
            out,
            "{:>10}\tbackward: {}",
            layer.name.escape_debug().to_string(),
            ms(layer.backward)
        )?;
    }
    let forward: Duration = layers.iter().map(|layer| layer.forward).sum();
    let backward: Duration = layers.iter().map(|layer| layer.backward).sum();
    writeln!(out, "Average Forward pass: {}", ms(forward))?;
    writeln!(out, "Average Backward pass: {}", ms(backward))?;
    writeln!(out, "Average Forward-Backward: {}", ms(forward + backward))?;
    writeln!(out, "Total Time: {}", ms((forward + backward) * args.iterations))?;
    if nets.len() > 1 {
        let step = time_exchange(&mut nets, args.iterations)?;
        writeln!(out, "Average step on {} devices:", nets.len())?;
        writeln!(out, "Computing: {}", ms(step.computing))?;
        writeln!(out, "Exchanging: {}", ms(step.exchanging))?;
        writeln!(out, "Exchange not hidden: {}", ms(step.not_hidden))?;
    }
    Ok(())
}
