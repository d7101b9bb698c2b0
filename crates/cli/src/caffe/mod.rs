//! `vaddr train`, `test`, `time` and `convert`.

mod devices;

mod signals;
mod train;

use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum};
use log::info;
use vaddr_caffe::{Net, NetOptions, Phase, write_arrays};
use vaddr_tensor::Context;

use crate::logging;
use devices::DeviceArgs;
pub use train::{TrainArgs, train};

/// As in Caffe.
const DEFAULT_ITERATIONS: u32 = 50;

/// Caffe writes its long options with one dash.
pub fn with_double_dashes(mut args: Vec<OsString>, commands: &clap::Command) -> Vec<OsString> {
    let Some(command) = args.get(1).and_then(|name| commands.find_subcommand(name)) else {
        return args;
    };
    for arg in args.iter_mut().skip(2).take_while(|arg| *arg != "--") {
        let text = arg.to_string_lossy();
        let name = text.strip_prefix('-').and_then(|rest| rest.split('=').next());
        let is_known = |option: &clap::Arg| {
            option.get_long() == name
                || option.get_all_aliases().unwrap_or_default().contains(&name.unwrap_or(""))
        };
        if name.is_some() && (name == Some("help") || command.get_arguments().any(is_known)) {
            *arg = [OsString::from("-"), arg.clone()].into_iter().collect();
        }
    }
    args
}

#[derive(Args)]
struct NetArgs {
    /// Feed Input layers from DIR/<blob>.npy, which holds one batch or several
    #[arg(long, value_name = "DIR")]
    input: Option<PathBuf>,
    /// The level that the net's include and exclude rules see
    #[arg(long, allow_negative_numbers = true)]
    level: Option<i32>,
    /// The stages that those rules see, separated by commas
    #[arg(long, value_delimiter = ',')]
    stage: Vec<String>,
}

impl NetArgs {
    fn into_options(self) -> NetOptions {
        let mut options = NetOptions::default();
        (options.input, options.level, options.stages) = (self.input, self.level, self.stage);
        options
    }
}

/// Commas separate files, unless they are part of one's name.
fn listed_files(lists: Vec<PathBuf>) -> Vec<PathBuf> {
    let split = |list: PathBuf| match list.to_str() {
        Some(text) if !list.exists() => text.split(',').map(PathBuf::from).collect(),
        _ => vec![list],
    };
    lists.into_iter().flat_map(split).collect()
}

/// Checks the output folder first, so that a long run cannot fail at its end for want of one.
fn prepare_dump(folder: Option<&Path>) -> anyhow::Result<()> {
    let Some(folder) = folder else { return Ok(()) };
    let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe
        .map(drop)
        .map_err(|error| anyhow::anyhow!("cannot write in {}: {error}", folder.display()))
}

fn open_net(model: &Path, phase: Phase, net: NetArgs, devices: DeviceArgs) -> anyhow::Result<Net> {
    logging::start();
    let context = Context::new(&devices.open_one()?.stream()?)?;
    Ok(Net::open(model, phase, &net.into_options(), &context)?)
}

#[derive(Args)]
pub struct TestArgs {
    /// The net's prototxt
    #[arg(long, value_name = "FILE")]
    model: PathBuf,
    /// The .caffemodel files, separated by commas
    #[arg(long, value_name = "FILE", required = true)]
    weights: Vec<PathBuf>,
    /// How many batches to score [default: 50 from a database, else all of the input]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// Write every named blob of the last batch as DIR/<blob>.npy
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
    #[command(flatten)]
    devices: DeviceArgs,
    #[command(flatten)]
    net: NetArgs,
}

pub fn test(out: &mut impl Write, args: TestArgs) -> anyhow::Result<()> {
    let mut net = open_net(&args.model, Phase::Test, args.net, args.devices)?;
    listed_files(args.weights).iter().try_for_each(|path| net.load_weights(path))?;

    prepare_dump(args.dump.as_deref())?;
    let batches = args.iterations.or(net.input_batches()).unwrap_or(DEFAULT_ITERATIONS.into());
    info!("Running for {batches} iterations.");
    let (progress, mut batch) = (logging::Bar::new(), 0);
    let tested = net.test(batches, |outputs| {
        for mut output in outputs.iter().cloned() {
            // Caffe prints these without their weights.
            output.loss_weight = 0.0;
            info!("Batch {batch}, {output}");
        }
        batch += 1;
        progress.show(batch, batches, None);
        true
    })?;
    drop(progress);
    let vaddr_caffe::Tested { loss, outputs, .. } = tested.expect("nothing interrupts it");
    info!("Loss: {loss}");
    if !std::io::stdout().is_terminal() {
        outputs.iter().for_each(|output| info!("{output}"));
    }
    if let Some(folder) = &args.dump {
        write_arrays(folder, &net.blobs()?)?;
    }
    Ok(outputs.iter().try_for_each(|output| writeln!(out, "{output}"))?)
}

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
    let mut net = open_net(&args.model, phase, args.net, args.devices)?;
    listed_files(args.weights).iter().try_for_each(|path| net.load_weights(path))?;
    info!("Testing for {} iterations.", args.iterations);
    let layers = net.time(args.iterations)?;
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
    Ok(writeln!(out, "Total Time: {}", ms((forward + backward) * args.iterations))?)
}

#[derive(Args)]
pub struct ConvertArgs {
    /// An IDX file of grey images, plain or gzipped
    images: PathBuf,
    /// An IDX file of their labels, plain or gzipped
    labels: PathBuf,
    /// The folder to create
    database: PathBuf,
}

pub fn convert(out: &mut impl Write, args: ConvertArgs) -> anyhow::Result<()> {
    let count = vaddr_caffe::convert_idx(&args.images, &args.labels, &args.database)?;
    Ok(writeln!(out, "{}: {count} records", args.database.display())?)
}
