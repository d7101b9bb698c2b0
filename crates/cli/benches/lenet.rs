//! LeNet on Fashion-MNIST beside real Caffe: the time of an iteration, the peak of resident memory, and the accuracy.
//! `scripts/bench --bench lenet` installs both.

use std::path::Path;
use std::process::Command;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const VADDR: &str = env!("CARGO_BIN_EXE_vaddr");
const CAFFE: [&str; 2] = ["scripts/with-caffe", "caffe"];
const ONE_CORE: [&str; 3] = ["taskset", "-c", "0"];
const ROUNDS: usize = 5;

/// Returns all that the command printed.
fn run(words: &[&[&str]]) -> String {
    let words = words.concat();
    let output = Command::new("env").args(&words).current_dir(ROOT).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    assert!(output.status.success(), "{words:?}: {text}");
    text
}

/// The number after the last `label`.
fn number(text: &str, label: &str) -> f64 {
    let rest = text.rsplit_once(label).unwrap_or_else(|| panic!("no `{label}` in {text}")).1;
    rest.split(|letter: char| !letter.is_ascii_digit() && letter != '.')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// The example's solver, with some settings changed.
fn solver(folder: &Path, changes: &[(&str, &str)]) -> String {
    let text = std::fs::read_to_string(format!("{ROOT}/examples/lenet/solver.prototxt")).unwrap();
    let text = changes.iter().fold(text, |text, (old, new)| text.replace(old, new));
    let text = text.replace("examples/lenet/lenet", folder.join("lenet").to_str().unwrap());
    std::fs::write(folder.join("solver"), text + "solver_mode: CPU random_seed: 1").unwrap();
    folder.join("solver").to_str().unwrap().to_owned()
}

/// The lowest, the median and the highest.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    [sorted[0], sorted[sorted.len() / 2], sorted[sorted.len() - 1]]
}

fn speed(folder: &Path) {
    let solver =
        solver(folder, &[("max_iter: 2000", "max_iter: 101"), ("display: 100", "display: 50")]);
    let train = ["train", "-solver", &solver];
    let on = |device| ["--device", device];
    let contenders: [&[&[&str]]; 5] = [
        &[&ONE_CORE, &CAFFE, &train],
        &[&ONE_CORE, &[VADDR], &train, &on("cpu")],
        &[&ONE_CORE, &[VADDR], &train, &on("opencl:0.0")],
        &[&[VADDR], &train, &on("opencl:0.0")],
        &[&[VADDR], &train, &on("opencl:0.0"), &on("opencl:0.1")],
    ];
    // Iterations 50 to 100, so that nothing is being compiled.
    let round = |_| contenders.map(|words| 1e3 / number(&run(words), "Iteration 100 ("));
    let rounds: Vec<[f64; 5]> = (0..ROUNDS).map(round).collect();
    println!(
        "| Measure | vaddr, ms | Peer | Peer, ms | Ratio (lowest to highest) | Target |\n|---|---|---|---|---|---|"
    );
    for (name, ours, peer, theirs, bound) in [
        ("an iteration on the CPU", 1, "Caffe", 0, 0.85),
        ("an iteration on PoCL", 2, "Caffe", 0, 0.9),
        ("an iteration on two PoCL sub-devices", 4, "one, with half the images", 3, 1.6),
    ] {
        let [own, other] =
            [ours, theirs].map(|column| spread(rounds.iter().map(|round| round[column]))[1]);
        let is_scaling = theirs != 0;
        let ratio = |round: &[f64; 5]| {
            if is_scaling { 2.0 * round[theirs] / round[ours] } else { round[ours] / round[theirs] }
        };
        let [low, ratio, high] = spread(rounds.iter().map(ratio));
        let (unit, side, is_met) = if is_scaling {
            ("the images a second", "least", ratio >= bound)
        } else {
            ("the time", "most", ratio <= bound)
        };
        let verdict = if is_met { "met" } else { "MISSED" };
        println!(
            "| {name} | {own:.1} | {peer} | {other:.1} | {ratio:.2}× {unit} ({low:.2} to {high:.2}) | at {side} {bound}: {verdict} |"
        );
    }
}

fn memory(folder: &Path) {
    let solver = solver(folder, &[("max_iter: 2000", "max_iter: 101")]);
    let (measured, train) = (["time", "-f", "KiB at the peak: %M"], ["train", "-solver", &solver]);
    let [ours, caffes] = [&[VADDR][..], &CAFFE]
        .map(|program| number(&run(&[&measured, program, &train]), "KiB at the peak: ") / 1024.0);
    let verdict = if ours <= caffes { "met" } else { "MISSED" };
    println!(
        "\nThe peak on the CPU is {ours:.0} MiB against Caffe's {caffes:.0}, {:.2}×. At most 1: {verdict}",
        ours / caffes
    );
}

fn accuracy(folder: &Path) {
    let log = run(&[&[VADDR, "train", "--device", "opencl", "-solver", &solver(folder, &[])]]);
    let weights = folder.join("lenet_iter_2000.caffemodel");
    let test = ["test", "-model", "examples/lenet/net.prototxt", "-iterations", "100", "-weights"];
    let scored = run(&[&CAFFE, &test, &[weights.to_str().unwrap()]]);
    let [ours, caffes] = [log, scored].map(|text| number(&text, "accuracy = "));
    let verdict = if ours >= 0.87 && (ours - caffes).abs() < 1.5e-4 { "met" } else { "MISSED" };
    println!(
        "\nAccuracy after 2,000 iterations on OpenCL: {ours}. Caffe scores the snapshot {caffes}. At least 0.87: {verdict}"
    );
}

/// Training with spilling, in 60% of the bytes that are live at the peak. There is no test net, which
/// would only lie idle on the host.
fn spilling(folder: &Path) {
    let solver = solver(
        folder,
        &[
            ("max_iter: 2000", "max_iter: 101"),
            ("display: 100", "display: 50"),
            ("test_iter: 100", ""),
        ],
    );
    let report = folder.join("report.json");
    let train = |options: &str| {
        let device = format!("opencl,report={},{options}", report.display());
        let log = run(&[&[VADDR, "train", "-solver", &solver, "--device", &device]]);
        let weights = std::fs::read(folder.join("lenet_iter_101.caffemodel")).unwrap();
        (1e3 / number(&log, "Iteration 100 ("), weights, std::fs::read_to_string(&report).unwrap())
    };
    let round = |_| {
        let (free_ms, expected, counts) = train("");
        let peak = number(&counts, "\"peak_live_bytes\": ");
        let (ms, weights, _) = train(&format!("spill=on,budget={}", (0.6 * peak) as u64));
        assert!(weights == expected, "spilling changed the result");
        [ms / free_ms, ms, free_ms, peak / f64::from(1 << 20)]
    };
    let rounds: Vec<[f64; 4]> = (0..3).map(round).collect();
    let [[low, ratio, high], [_, ms, _], [_, free_ms, _], [_, peak, _]] =
        [0, 1, 2, 3].map(|column| spread(rounds.iter().map(|round| round[column])));
    println!(
        "\nIn 60% of its {peak:.1} MiB, with the same bits: {ms:.1} ms an iteration against {free_ms:.1}, {ratio:.2}× ({low:.2} to {high:.2})"
    );
}

/// The cost of a trace, and how closely its replay repeats the run's traffic.
fn tracing(folder: &Path) {
    let solver = solver(folder, &[("max_iter: 2000", "max_iter: 201"), ("test_iter: 100", "")]);
    let [trace, report] =
        ["trace.json", "report.json"].map(|name| folder.join(name).display().to_string());
    let train = |device: &str| {
        // Otherwise each run would copy the last one's trace aside.
        let _ = std::fs::remove_file(&trace);
        let device = format!("{device},report={report}");
        let log = run(&[&[VADDR, "train", "-solver", &solver, "--device", &device]]);
        (1e3 / number(&log, "Iteration 200 ("), std::fs::read_to_string(&report).unwrap())
    };
    println!();
    for device in ["opencl", "cpu"] {
        let round = |_| train(&format!("{device},trace={trace}")).0 / train(device).0;
        let [low, ratio, high] = spread((0..3 * ROUNDS).map(round));
        let verdict = if ratio <= 1.05 { "met" } else { "MISSED" };
        println!(
            "A step on {device} with a trace, over none: {ratio:.3}× ({low:.2} to {high:.2}). At most 1.05: {verdict}"
        );
    }
    let peak = number(&train("opencl").1, "\"peak_live_bytes\": ");
    let restored =
        |json: &str| number(json.split_once("\"demand_misses").unwrap().0, "\"restored_bytes\": ");
    for share in [0.8, 0.6, 0.4] {
        let device = format!("opencl,spill=on,budget={}", (share * peak) as u64);
        let replay =
            || restored(&run(&[&[VADDR, "replay", &trace, "--json", "--device", &device]]));
        let own = restored(&train(&format!("{device},trace={trace}")).1);
        let ratio = replay() / own;
        train(&format!("opencl,trace={trace}"));
        let verdict = if (0.9..=1.1).contains(&ratio) { "met" } else { "MISSED" };
        println!(
            "In {share} of its memory, a replay brings back {ratio:.2}× the run's bytes. 0.9 to 1.1: {verdict}. From a trace with no budget: {:.2}×",
            replay() / own
        );
    }
}

fn main() {
    let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    for (name, measure) in [
        ("speed", speed as fn(&Path)),
        ("memory", memory),
        ("accuracy", accuracy),
        ("spilling", spilling),
        ("tracing", tracing),
    ] {
        if format!("lenet {name}").contains(&filter) {
            run(&[&["scripts/fashion-mnist"]]);
            measure(tempfile::tempdir().unwrap().path());
        }
    }
}
