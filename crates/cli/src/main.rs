//! The `vaddr` command. Results go to stdout and the rest to stderr. The exit status is 0 on success, 1
//! on failure and 2 on wrong usage.

mod caffe;
mod check;
mod devices;
mod input;
mod interrupt;
mod logging;
mod message;
mod opening;
mod profile;
mod replay;
mod serve;
mod trace;
mod units;
mod usage;

use std::io::{self, Write};

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use vaddr::DeviceSpec;

use usage::WrongUsage;

/// Pointer arithmetic on device memory
#[derive(Parser)]
#[command(name = "vaddr", version, after_help = SPEC_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const SPEC_HELP: &str = "\
A device SPEC is KIND[:INDEX][,option=value]..., such as cpu, cuda:1, opencl:0.1, dmabuf,
opencl:0,budget=2GiB or tvm,host=H,port=P.
Options: budget=SIZE, max-buffer=SIZE, pool=on|off, spill=on|off, host-budget=SIZE,
spill-dir=FOLDER, guard=on|off, log=FILE, trace=FILE, report=FILE, pointers=pseudo|real,
cache=FOLDER|off, cache-size=SIZE.
The variable VADDR_OPTIONS sets options for every device.";

#[derive(Subcommand)]
enum Command {
    /// List every device with its spec, and say why a kind is absent
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Run offset kernels and copies on your drivers, and compare every value
    #[command(after_help = SPEC_HELP)]
    Check {
        /// The device to check; may be repeated [default: every device]
        #[arg(long, value_name = "SPEC")]
        device: Vec<DeviceSpec>,
    },
    /// Replay a trace, or an allocation log in RMM's format, on any device and budget
    #[command(after_help = SPEC_HELP)]
    Replay(replay::ReplayArgs),
    /// Print where the time went in a trace
    Profile(profile::ProfileArgs),
    /// Serve devices over TVM's RPC protocol
    #[command(after_help = SPEC_HELP)]
    Serve(serve::ServeArgs),
    /// Train a Caffe net on one device or several
    #[command(after_help = SPEC_HELP)]
    Train(caffe::TrainArgs),
    /// Score a Caffe net in its TEST phase
    #[command(after_help = SPEC_HELP)]
    Test(caffe::TestArgs),
    /// Time each layer of a Caffe net
    #[command(after_help = SPEC_HELP)]
    Time(caffe::TimeArgs),
    /// Make an LMDB database for Data layers from a folder of images, or from IDX files such as MNIST's
    Convert(caffe::ConvertArgs),
}

fn main() -> ExitCode {
    let out = &mut io::stdout();
    let args = caffe::with_double_dashes(std::env::args_os().collect(), &Cli::command());
    let outcome = match Cli::parse_from(args).command {
        Command::Train(args) => caffe::train(out, args),
        Command::Test(args) => caffe::test(out, args),
        Command::Time(args) => caffe::time(out, args),
        Command::Convert(args) => caffe::convert(out, args),
        Command::Devices { json } => devices::print(out, json),
        Command::Check { device } => check::run(out, device),
        Command::Serve(args) => serve::run(out, args),
        Command::Replay(args) => replay::run(out, args),
        Command::Profile(args) => profile::run(out, args),
    };
    logging::repeat_doubts();
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    // A broken pipe means that a reader such as `head` has exited, which needs no message.
    if error
        .downcast_ref::<io::Error>()
        .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
    {
        let _ = writeln!(io::stderr(), "vaddr: {}", message::of(&error));
    }
    ExitCode::from(if error.is::<WrongUsage>() { 2 } else { 1 })
}
