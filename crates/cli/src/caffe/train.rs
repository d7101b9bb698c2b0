//! `vaddr train`, alone or under `mpirun`.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use vaddr_caffe::{Join, Solver, TrainOptions};

use super::devices::DeviceArgs;
use super::signals::{Effect, Requests};
use super::{NetArgs, listed_files};
use crate::logging;

#[derive(Args)]
pub struct TrainArgs {
    /// The solver's prototxt
    #[arg(long, value_name = "FILE")]
    solver: PathBuf,
    /// The .caffemodel files to start from, separated by commas
    #[arg(long, value_name = "FILE")]
    weights: Vec<PathBuf>,
    /// The .solverstate to resume from
    #[arg(long, value_name = "FILE", visible_alias = "resume", conflicts_with = "weights")]
    snapshot: Option<PathBuf>,
    /// Write the final parameters as DIR/<layer>.<i>.npy
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
    #[command(flatten)]
    devices: DeviceArgs,
    #[command(flatten)]
    net: NetArgs,
    /// The effect of Ctrl-C
    #[arg(long, alias = "sigint_effect", value_name = "EFFECT", default_value = "stop")]
    sigint_effect: Effect,
    /// The effect of SIGHUP
    #[arg(long, alias = "sighup_effect", value_name = "EFFECT", default_value = "snapshot")]
    sighup_effect: Effect,
}

/// Whether Open MPI's or MPICH's launcher, or Slurm with either, started several processes.
fn is_one_of_many() -> bool {
    let size =
        ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].into_iter().find_map(|name| std::env::var(name).ok());
    size.map_or(std::env::var_os("PMIX_RANK").is_some(), |size| size != "1")
}

pub fn train(out: &mut impl Write, args: TrainArgs) -> anyhow::Result<()> {
    logging::start();
    if is_one_of_many() { under_mpi(out, args) } else { run(out, args, true, None) }
}

#[cfg(feature = "mpi")]
fn under_mpi(out: &mut impl Write, args: TrainArgs) -> anyhow::Result<()> {
    use vaddr::mpi::traits::Communicator;
    let (universe, _) = vaddr::mpi::initialize_with_threading(vaddr::mpi::Threading::Multiple)
        .expect("only this starts MPI");
    let world = universe.world();
    let join = |streams: &[vaddr::Stream]| vaddr::Group::with_mpi(streams, &world);
    if let Err(error) = run(out, args, world.rank() == 0, Some(&join)) {
        eprintln!("vaddr: rank {}: {}", world.rank(), crate::message::of(&error));
        world.abort(1);
    }
    Ok(())
}

#[cfg(not(feature = "mpi"))]
fn under_mpi(_: &mut impl Write, _: TrainArgs) -> anyhow::Result<()> {
    anyhow::bail!("this build cannot join an MPI job; build it with `--features mpi`")
}

fn run(
    out: &mut impl Write,
    args: TrainArgs,
    is_root: bool,
    join: Option<Join<'_>>,
) -> anyhow::Result<()> {
    let requests = Requests::listen(args.sigint_effect, args.sighup_effect)?;
    let solver = Solver::open(&args.solver)?;
    let mut options = TrainOptions::default();
    (options.net, options.weights) = (args.net.into_options(), listed_files(args.weights));
    (options.resume, options.dump, options.join) = (args.snapshot, args.dump, join);
    let devices = args.devices.open(solver.gpu(), &mut solver.inputs(&options))?;

    let bar = logging::Bar::new();
    let trained = solver.train(&devices, options, |progress| {
        if is_root {
            bar.show(progress.iteration, progress.iterations, progress.loss);
        }
        requests.take()
    })?;
    drop(bar);
    trained.test_outputs.iter().try_for_each(|output| writeln!(out, "{output}"))?;
    if let Some(path) = trained.snapshot {
        // Scripts pass this name on, so its bytes must stay as they are.
        out.write_all(&[b"weights: ", path.as_os_str().as_encoded_bytes(), b"\n"].concat())?;
    }
    Ok(())
}
