//! The large nets beside real Caffe and PyTorch, on one core each: the time of a step, and the peak of resident memory.
//! The nets read a database of random images. `scripts/bench --bench imagenet` installs both peers.

#[path = "../../caffe/benches/common/nets.rs"]
mod nets;

use std::path::Path;
use std::process::Command;

const VADDR: &str = env!("CARGO_BIN_EXE_vaddr");
const WITH_CAFFE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/with-caffe");
const ROUNDS: usize = 3;

/// Runs a command, and returns its peak in MiB, and the milliseconds between the lines of its log that have `marker`.
fn run(folder: &Path, words: &[&str], marker: &str) -> (f64, Vec<f64>) {
    let measured = ["taskset", "-c", "0", "time", "-f", "%M"];
    let output =
        Command::new(WITH_CAFFE).args(measured).args(words).current_dir(folder).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains("= nan"), "{words:?}: {log}");
    let ms_of = |line: &str| {
        let clock = line.split(' ').nth(1).unwrap().split(':');
        1e3 * clock.fold(0.0, |total, part| 60.0 * total + part.parse::<f64>().unwrap())
    };
    let times: Vec<f64> = log
        .lines()
        .filter(|line| line.starts_with('I') && line.contains(marker))
        .map(ms_of)
        .collect();
    (
        log.lines().last().unwrap().parse::<f64>().unwrap() / 1024.0,
        times.windows(2).map(|pair| pair[1] - pair[0]).collect(),
    )
}

/// The milliseconds of a step of the folder's net in PyTorch.
fn in_torch(folder: &Path, batch: usize, side: usize) -> f64 {
    let output = Command::new("../../scripts/with-torch")
        .args(["taskset", "-c", "0", "python3", "benches/in_torch.py"])
        .arg(folder.join("net"))
        .args([batch, side].map(|it| it.to_string()))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().parse().unwrap()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

fn make_database(folder: &Path) {
    let (mut random, mut list) = (fastrand::Rng::with_seed(1), String::new());
    for image in 0..32 {
        let pixels = std::iter::repeat_with(|| random.u8(..)).take(256 * 256 * 3);
        std::fs::write(
            folder.join(format!("{image}.ppm")),
            Vec::from_iter(b"P6 256 256 255\n".iter().copied().chain(pixels)),
        )
        .unwrap();
        list += &format!("{image}.ppm {}\n", random.u16(..1000));
    }
    std::fs::write(folder.join("list"), list).unwrap();
    run(folder, &[VADDR, "convert", ".", "list", "db"], "");
}

fn main() {
    let (filter, folder) = (
        std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default(),
        tempfile::tempdir().unwrap(),
    );
    let folder = folder.path();
    make_database(folder);
    println!(
        "| Net | Batch | Caffe, ms | On the CPU | On PoCL | Caffe's peak, MiB | Peak on the CPU | PyTorch, ms | On the CPU, over PyTorch |\n|---|---|---|---|---|---|---|---|---|"
    );
    for (name, net, batch, side, targets) in [
        ("AlexNet", nets::alexnet(), 8, 227, [0.85, 1.0]),
        ("GoogLeNet", nets::googlenet(), 8, 224, [0.85, 1.0]),
        ("VGG-16", nets::vgg_16(), 2, 224, [0.85, 1.0]),
        ("ResNet-50", nets::resnet_50(), 4, 224, [0.85, 1.0]),
        ("MobileNet", nets::mobilenet(), 8, 224, [0.5, 0.7]),
        ("CaffeNet, inference", nets::caffenet(), 1, 227, [1.0, 1.1]),
    ] {
        if !format!("imagenet {name}").contains(&filter) {
            continue;
        }
        let data = format!(
            "layer {{ name: 'data' type: 'Data' top: 'data' top: 'label' data_param {{ source: 'db' backend: LMDB batch_size: {batch} }}
                transform_param {{ crop_size: {side} mirror: true mean_value: 128 scale: 0.01 }} }}"
        );
        let (infers, settings) = (
            batch == 1,
            "base_lr: 1e-5 lr_policy: 'fixed' momentum: 0.9 weight_decay: 5e-4 display: 1",
        );
        let length = if infers {
            "max_iter: 1 snapshot_prefix: 'run'"
        } else {
            "max_iter: 5 snapshot_after_train: false"
        };
        std::fs::write(folder.join("net"), data + &net).unwrap();
        std::fs::write(
            folder.join("solver"),
            format!("net: 'net' solver_mode: CPU random_seed: 1 {settings} {length}"),
        )
        .unwrap();
        let (mut command, mut marker) = ("train -solver solver", ", lr = ");
        if infers {
            run(folder, &[VADDR, "train", "-solver", "solver"], "");
            (command, marker) =
                ("test -model net -weights run_iter_1.caffemodel -iterations 40", "] Batch ");
        }
        let measure = |(program, device): (&str, &[&str])| {
            let (peak, steps) = run(
                folder,
                &[&[program][..], &Vec::from_iter(command.split(' ')), device].concat(),
                marker,
            );
            // The first step may compile kernels.
            [median(steps.into_iter().skip(1)), peak]
        };
        let contenders = [
            ("caffe", &[][..]),
            (VADDR, &["--device", "cpu"]),
            (VADDR, &["--device", "opencl:0.0"]),
        ];
        let (rounds, torch): (Vec<_>, Vec<_>) =
            (0..ROUNDS).map(|_| (contenders.map(measure), in_torch(folder, batch, side))).unzip();
        let over_caffe = |who: usize, what: usize, most: f64| {
            let ratio = median(rounds.iter().map(|round| round[who][what] / round[0][what]));
            format!("{ratio:.2}× ({most}: {})", if ratio <= most { "met" } else { "MISSED" })
        };
        let [ms, peak] = [0, 1].map(|what| median(rounds.iter().map(|round| round[0][what])));
        let (cpu, pocl, memory) =
            (over_caffe(1, 0, targets[0]), over_caffe(2, 0, targets[1]), over_caffe(1, 1, 1.0));
        let over_torch = median(rounds.iter().zip(&torch).map(|(round, ms)| round[1][0] / ms));
        let torch = median(torch.into_iter());
        println!(
            "| {name} | {batch} | {ms:.0} | {cpu} | {pocl} | {peak:.0} | {memory} | {torch:.0} | {over_torch:.2}× |"
        );
    }
}
