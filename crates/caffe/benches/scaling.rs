//! Training on several devices, over one: AlexNet on two OpenCL sub-devices and on two ranks of MPI, and ResNet-50 on eight simulated devices.

#[path = "common/nets.rs"]
mod nets;
#[path = "../../../tests/common/timed.rs"]
mod timed;

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use vaddr::mpi::traits::Communicator;
use vaddr::{Device, Group, Result, Stream, mpi};
use vaddr_caffe::{Action, Join, Net, NetOptions, Phase, Solver, TrainOptions};
use vaddr_tensor::Context;

use timed::Timed;

const BATCH: usize = 8;
const ROUNDS: usize = 5;

fn write_solver(folder: &Path, net: String, last: u64) -> Result<()> {
    let settings = "base_lr: 1e-4 lr_policy: 'fixed' momentum: 0.9 weight_decay: 5e-4 snapshot_after_train: false";
    std::fs::write(folder.join("net"), net)?;
    Ok(std::fs::write(
        folder.join("solver"),
        format!("{settings} max_iter: {last} net: {:?}", folder.join("net")),
    )?)
}

/// The mean time of the steps from 2 on.
fn step_time(
    folder: &Path,
    devices: &[Device],
    join: Option<Join<'_>>,
    now: impl Fn() -> f64,
) -> Result<f64> {
    let (mut seen, mut options) = (Vec::new(), TrainOptions::default());
    options.join = join;
    Solver::open(folder.join("solver"))?.train(devices, options, |_| {
        seen.push(now());
        Action::Continue
    })?;
    Ok((seen[seen.len() - 1] - seen[2]) / (seen.len() - 3) as f64)
}

fn verdict(speedup: f64, least: f64) -> String {
    format!(
        "{speedup:.2}× the images a second; at least {least}: {}",
        if speedup >= least { "met" } else { "MISSED" }
    )
}

fn sub_devices(folder: &Path) -> Result<()> {
    let (devices, start) =
        ([Device::open("opencl:0.0")?, Device::open("opencl:0.1")?], Instant::now());
    let time = |count| step_time(folder, &devices[..count], None, || start.elapsed().as_secs_f64());
    alexnet(folder, "two sub-devices", BATCH, 1.85, time)
}

/// Each rank has one processor, and PoCL one thread there.
fn ranks(folder: &Path) -> Result<()> {
    for (spec, batch) in
        [("cpu", BATCH), ("opencl", BATCH), ("cpu", 4 * BATCH), ("opencl", 4 * BATCH)]
    {
        let time = |count: usize| {
            let mut mpirun =
                Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/mpirun-alone"));
            mpirun.args([
                "--use-hwthread-cpus",
                "--bind-to",
                "hwthread",
                "--mca",
                "btl",
                "self,vader",
                "-n",
                &count.to_string(),
            ]);
            mpirun.arg(std::env::current_exe()?).args(["--rank", spec]).arg(folder);
            let ran = mpirun.env("POCL_MAX_PTHREAD_COUNT", "1").output()?;
            assert!(ran.status.success(), "{ran:?}");
            Ok(String::from_utf8_lossy(&ran.stdout).parse().unwrap())
        };
        alexnet(folder, &format!("two ranks of {spec}"), batch, 1.8, time)?;
    }
    Ok(())
}

fn as_rank(spec: &str, folder: &Path) -> Result<()> {
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
    let (world, start) = (universe.world(), Instant::now());
    let join: Join<'_> = &|streams: &[Stream]| Group::with_mpi(streams, &world);
    let join = (world.size() > 1).then_some(join);
    let seconds =
        step_time(folder, &[Device::open(spec)?], join, || start.elapsed().as_secs_f64())?;
    if world.rank() == 0 {
        print!("{seconds}");
    }
    Ok(())
}

/// `time` gives a step's time on so many devices.
fn alexnet(
    folder: &Path,
    place: &str,
    batch: usize,
    least: f64,
    time: impl Fn(usize) -> Result<f64>,
) -> Result<()> {
    write_solver(folder, nets::input(batch, 227) + &nets::alexnet(), 6)?;
    let mut rounds = (0..ROUNDS).map(|_| Ok([time(1)?, time(2)?])).collect::<Result<Vec<_>>>()?;
    let speedup = |[one, two]: [f64; 2]| 2.0 * one / two;
    rounds.sort_by(|a, b| speedup(*a).total_cmp(&speedup(*b)));
    let ([one, two], [low, high]) =
        (rounds[ROUNDS / 2], [0, ROUNDS - 1].map(|round| speedup(rounds[round])));
    println!(
        "AlexNet on {place}, {batch} images each: a step takes {two:.3} s against {one:.3}, {} ({low:.2} to {high:.2})",
        verdict(speedup([one, two]), least)
    );
    Ok(())
}

fn simulated(folder: &Path) -> Result<()> {
    const DEVICES: usize = 8;
    write_solver(folder, nets::input(BATCH, 224) + &nets::resnet_50(), 5)?;
    let clock = Timed::new(0.0);
    let context = Context::new(&clock.open("").stream()?)?;
    let mut net = Net::open(folder.join("net"), Phase::Train, &NetOptions::default(), &context)?;
    let start = net.forward().and_then(|_| context.stream().sync()).map(|()| clock.now())?;
    let backward =
        net.backward().and_then(|()| context.stream().sync()).map(|()| clock.now() - start)?;
    let len: usize = net
        .gradients()?
        .iter()
        .map(|(_, gradient)| gradient.shape().iter().product::<usize>())
        .sum();
    let sent_bytes = (2 * (DEVICES - 1) * len * size_of::<f32>() / DEVICES) as f64;

    let [one, all] = [1, DEVICES].map(|count| {
        let clock = Timed::new(backward / 2.0 / sent_bytes);
        let devices = Vec::from_iter((0..count).map(|_| clock.another().open("")));
        step_time(folder, &devices, None, || clock.now())
    });
    println!(
        "ResNet-50 on eight simulated devices: {}",
        verdict(DEVICES as f64 * one? / all?, 7.4)
    );
    Ok(())
}

fn main() -> Result<()> {
    if let [_, flag, spec, folder] = &Vec::from_iter(std::env::args())[..]
        && flag == "--rank"
    {
        return as_rank(spec, folder.as_ref());
    }
    let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    for (name, measure) in [
        ("scaling on sub-devices", sub_devices as fn(&Path) -> Result<()>),
        ("scaling on ranks", ranks),
        ("scaling, simulated", simulated),
    ] {
        if name.contains(&filter) {
            measure(tempfile::tempdir()?.path())?;
        }
    }
    Ok(())
}
