//! `train`, `test`, `time` and `convert`.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;
use vaddr_tensor::{Context, Tensor};

use crate::{assert_fails, stdout};

const LENET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../caffe/tests/cases/lenet");

/// A folder with the case, and a solver with these settings.
pub fn job(settings: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    assert!(
        Command::new("cp")
            .args(["-r", &format!("{LENET}/.")])
            .arg(folder.path())
            .status()
            .unwrap()
            .success()
    );
    let solver = format!(
        "net: 'net.prototxt' base_lr: 0.01 lr_policy: 'inv' gamma: 1e-4 power: 0.75 solver_mode: CPU {settings}"
    );
    std::fs::write(folder.path().join("long.prototxt"), solver).unwrap();
    folder
}

pub fn command(job: &TempDir, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vaddr"));
    command.current_dir(job).args(words.split(' '));
    command
}

pub fn run(job: &TempDir, words: &str) -> Output {
    command(job, words).output().unwrap()
}

fn log_of(output: &Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[track_caller]
fn assert_dumped(job: &TempDir, expected: &str) {
    let context = Context::open("cpu").unwrap();
    for file in job.path().join(expected).read_dir().unwrap().map(Result::unwrap) {
        let [theirs, ours] = [file.path(), job.path().join("out/dump").join(file.file_name())]
            .map(|path| Tensor::<f32>::read_npy(&context, path).unwrap().to_ndarray().unwrap());
        assert!(
            ours.shape() == theirs.shape()
                && (ours - theirs).iter().all(|error| error.abs() < 1e-4),
            "{file:?}"
        );
    }
}

#[test]
fn test_and_train_dump_what_caffe_computes_in_either_spelling() {
    let job = job("");
    let scores = stdout(run(
        &job,
        "test --model net.prototxt --weights weights.caffemodel --input input --dump out/dump",
    ));
    assert!(
        scores.starts_with("accuracy = 0.5\nloss = ") && scores.contains(" (* 1 = "),
        "{scores}"
    );
    assert_dumped(&job, "forward");
    let log = log_of(&run(
        &job,
        "train -solver=solver.prototxt -weights weights.caffemodel -gpu 0,1 -input input -dump out/dump",
    ));
    assert!(log.contains("Using opencl:0.1") && log.contains("Devices: 2"), "{log}");
    assert_dumped(&job, "step3");
}

#[test]
fn the_log_has_caffes_lines_and_no_progress_bar() {
    let job =
        job("max_iter: 101 display: 100 test_iter: 1 test_interval: 100 snapshot_prefix: 'run'");
    let output = run(&job, "train --solver long.prototxt --input input");
    let log = log_of(&output);
    assert!(log.lines().all(|line| line.starts_with('I') && line.contains(" vaddr] ")), "{log}");
    for part in [
        "] Solving NarrowLeNet\n",
        "] Iteration 100, Testing net (#0)\n",
        "]     Test net output #0: accuracy = 1\n",
        "] Iteration 100 (",
        " iter/s, ",
        "s/100 iters), loss = 0.0",
        "]     Train net output #0: loss = 0.0",
        "] Iteration 100, lr = 0.00992565\n",
        "] Optimization Done.\n",
    ] {
        assert!(log.contains(part), "no `{part}` in {log}");
    }
    assert!(stdout(output).ends_with("weights: run_iter_101.caffemodel\n"));
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let job = job("max_iter: 300");
    let words =
        format!("{} train --solver long.prototxt --input input", env!("CARGO_BIN_EXE_vaddr"));
    let mut terminal = Command::new("script");
    terminal
        .args(["-qec", &words, "/dev/null"])
        .current_dir(&job)
        .env("TERM", "xterm")
        .env_remove("NO_COLOR");
    assert!(stdout(terminal.output().unwrap()).contains("/300, "));
}

#[test]
fn ctrl_c_takes_a_snapshot_that_resumes_to_the_same_bits() {
    let job = job("max_iter: 100000000 display: 1 momentum: 0.9 snapshot_after_train: false");
    let start =
        "train -solver long.prototxt -input input --device opencl -weights weights.caffemodel";
    let mut child =
        command(&job, start).stderr(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("Iteration 3,")));
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -INT {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(log.filter(|line| line.ends_with("stopped early.")).count(), 1);
    let said = stdout(child.wait_with_output().unwrap());
    let stopped: u32 = said.trim_matches(|letter: char| !letter.is_ascii_digit()).parse().unwrap();

    let solver = job.path().join("long.prototxt");
    let shorter =
        std::fs::read_to_string(&solver).unwrap().replace("100000000", &(stopped + 5).to_string());
    std::fs::write(solver, shorter).unwrap();
    let resume = start.replace(
        "-weights weights.caffemodel",
        &format!("-snapshot long_iter_{stopped}.solverstate"),
    );
    let [unbroken, resumed] = [start, &resume].map(|words| {
        log_of(&run(&job, &format!("{words} --dump out")));
        std::fs::read(job.path().join("out/conv1.0.npy")).unwrap()
    });
    assert_eq!(unbroken, resumed);
}

#[test]
fn weights_that_match_no_layer_get_a_warning() {
    let (job, net) = (job(""), std::fs::read_to_string(format!("{LENET}/net.prototxt")).unwrap());
    std::fs::write(job.path().join("other"), net.replace("name: \"ip2\"", "name: \"head\""))
        .unwrap();
    let log = log_of(&run(&job, "test -model other -weights weights.caffemodel"));
    let warnings: Vec<_> = log.lines().filter(|line| line.starts_with('W')).collect();
    assert!(
        matches!(warnings[..], [a, b, c] if a.contains("\"ip2\"") && b.contains("\"head\"") && c.contains("zeros")),
        "{log}"
    );
}

#[test]
fn time_lists_each_layer_and_convert_counts_records() {
    let job = job("");
    let times = stdout(run(&job, "time -model net.prototxt -iterations 2 -phase TEST"));
    assert!(
        times.contains("  accuracy\tforward: ") && times.contains("\nAverage Forward-Backward: "),
        "{times}"
    );
    std::fs::write(
        job.path().join("images"),
        [0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 1, 5, 6],
    )
    .unwrap();
    std::fs::write(job.path().join("labels"), [0, 0, 8, 1, 0, 0, 0, 2, 0, 1]).unwrap();
    assert_eq!(stdout(run(&job, "convert images labels data/db")), "data/db: 2 records\n");
}

#[test]
fn doubts_are_the_last_lines_of_the_log() {
    let (job, net) = (
        job("max_iter: 9 display: 1 momentum: 1e30"),
        std::fs::read_to_string(format!("{LENET}/net.prototxt")).unwrap(),
    );
    std::fs::write(job.path().join("other"), net.replace("name: \"", "name: \"new ")).unwrap();
    for (words, doubt) in [
        (
            "test -model other -weights weights.caffemodel",
            "weights.caffemodel matches no layer at all",
        ),
        (
            "train -solver long.prototxt -input input -weights weights.caffemodel",
            "The loss is nan in iteration ",
        ),
    ] {
        let log = log_of(&run(&job, words));
        assert!(
            log.lines().last().unwrap().contains(doubt) && log.matches(doubt).count() == 2,
            "{log}"
        );
    }
}

#[test]
fn time_shows_the_exchange_between_several_devices() {
    let times = stdout(run(
        &job(""),
        "time -model net.prototxt -iterations 2 --device cpu --device opencl",
    ));
    let labels =
        Vec::from_iter(times.lines().rev().take(4).map(|line| line.split(':').next().unwrap()));
    assert_eq!(
        labels,
        ["Exchange not hidden", "Exchanging", "Computing", "Average step on 2 devices"]
    );
}

#[test]
fn convert_takes_a_folder_with_caffes_flags() {
    let job = job("");
    std::fs::write(job.path().join("input/a.pgm"), "P2 1 1 255 7\n").unwrap();
    std::fs::write(job.path().join("list"), "a.pgm 1\na.pgm 0\n").unwrap();
    let words =
        "convert -resize_height=3 --resize_width 2 -shuffle -gray --mean mean input/ list db";
    assert_eq!(stdout(run(&job, words)), "db: 2 records\n");
    assert!(
        std::fs::read(job.path().join("mean")).unwrap().ends_with(&7f32.to_le_bytes().repeat(6))
    );
    assert_fails(run(&job, "convert --gray list list other"), 2, "for a folder of images");
}

#[test]
fn wrong_usage_and_failures_have_their_exit_codes() {
    let job = job("");
    assert_fails(run(&job, "train"), 2, "--solver");
    assert_fails(run(&job, "train -solver solver.prototxt -gpu x"), 2, "0,1");
    assert_fails(
        run(&job, "train -solver solver.prototxt -weights a -snapshot b"),
        2,
        "--snapshot",
    );
    assert_fails(
        run(&job, "test -model net.prototxt -weights weights.caffemodel --device cpu --device cpu"),
        2,
        "one --device",
    );
    assert_fails(run(&job, "train -solver solver.prototxt -gpu 9999"), 1, "no GPU 9999");
    assert_fails(run(&job, "train -solver missing"), 1, "missing: No such file");
    assert_fails(
        run(&job, "train -solver solver.prototxt --dump net.prototxt"),
        1,
        "cannot write in",
    );
    assert_fails(
        run(&job, "test -model weights.caffemodel -weights net.prototxt"),
        1,
        "binary file",
    );
    assert_fails(run(&job, "test -model net.prototxt -weights net.prototxt"), 1, "no .caffemodel");
    assert_fails(
        run(&job, "test -model net.prototxt -weights weights.caffemodel -input grad"),
        1,
        "grad/data.npy",
    );
}
