//! `vaddr train`, `test`, `time` and `convert`.

mod convert;
mod devices;
mod signals;
mod time;
mod train;

use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use bstr::ByteSlice;
use clap::Args;
use log::info;
use vaddr_caffe::{FileUses, Model, NetOptions, Phase, array_paths, write_arrays};
use vaddr_tensor::Context;

use crate::interrupt::clean_up_on_signals;
use crate::logging;
pub use convert::{ConvertArgs, convert};
use devices::DeviceArgs;
pub use time::{TimeArgs, time};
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
    let split = |list: PathBuf| {
        if list.exists() {
            return vec![list];
        }
        let names = list.as_os_str().as_encoded_bytes().split_str(",");
        names.map(|name| name.to_path_lossy().into_owned()).collect()
    };
    lists.into_iter().flat_map(split).collect()
}

/// The files that `test` and `time` read.
fn inputs_of(model: &Model, options: &NetOptions, weights: &[PathBuf]) -> FileUses<'static> {
    let mut uses = FileUses::default();
    model.add_inputs(options, &mut uses);
    uses.read(weights);
    uses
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
    logging::start();
    clean_up_on_signals()?;
    let (options, weights) = (args.net.into_options(), listed_files(args.weights));
    let model = Model::open(&args.model)?;
    let mut uses = inputs_of(&model, &options, &weights);
    let context = Context::new(&args.devices.open_one(&mut uses)?.stream()?)?;
    let mut net = model.build(Phase::Test, &options, &context, &weights)?;
    if let Some(folder) = &args.dump {
        uses.write(array_paths(folder, net.blob_names()))?;
    }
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
