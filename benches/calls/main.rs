//! Times each call through Rust, C and Python beside raw OpenCL. `scripts/bench-calls` builds the others' programs, and runs this.
//!
//! Each contender is asked for `NAME BYTES CROWD REPEATS`, and answers with the nanoseconds of that many calls and a sync, or with
//! `-` if it has no such call. Its device also has `CROWD` idle streams, a range of 100 times as many segments, and as many other
//! allocations as segments.

mod rust;

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

const CALLS: [&str; 23] = [
    "launch",
    "launch_in_range",
    "fill",
    "fill_in_range",
    "copy",
    "copy_2d",
    "write",
    "read",
    "write_2d",
    "read_2d",
    "write_async",
    "read_async",
    "record",
    "wait_for",
    "sync",
    "pin",
    "axpy",
    "scal",
    "dot",
    "allocate",
    "discard",
    "prefetch",
    "stats",
];

/// The bytes, the crowd, and the calls in a batch.
const SETTINGS: [[usize; 3]; 3] = [[256, 4, 500], [256, 40, 500], [16 << 20, 4, 4]];
const TURNS: usize = 21;

type Contender = Box<dyn FnMut(&str, [usize; 3]) -> Option<f64>>;

/// A program whose command line is in an environment variable.
fn program(variable: &str) -> Contender {
    let line = std::env::var(variable).expect("run scripts/bench-calls");
    let mut command = Command::new("sh");
    #[expect(clippy::zombie_processes, reason = "it ends with its input, when this process does")]
    let child =
        command.args(["-c", &line]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut answers) =
        (child.stdin.unwrap(), BufReader::new(child.stdout.unwrap()).lines());
    Box::new(move |call, [bytes, crowd, repeats]| {
        writeln!(input, "{call} {bytes} {crowd} {repeats}").unwrap();
        answers.next().expect("the program has failed").unwrap().parse().ok()
    })
}

fn median(values: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect::<Option<_>>()?;
    values.sort_by(f64::total_cmp);
    Some(values[values.len() / 2])
}

fn main() {
    let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    let mut contenders = [
        program("RAW_CALLS"),
        Box::new(rust::contender()),
        program("C_CALLS"),
        program("PYTHON_CALLS"),
    ];
    for setting @ [bytes, crowd, repeats] in SETTINGS {
        println!(
            "\n| {bytes} bytes, {crowd} streams, {} allocations and segments | Raw, µs | Rust | C | Python |\n|---|---|---|---|---|",
            100 * crowd
        );
        for call in CALLS.into_iter().filter(|call| call.contains(&filter)) {
            // The first batch of each turn refills the caches that the previous contender used.
            let mut turn = || {
                contenders
                    .each_mut()
                    .map(|time| time(call, setting).and_then(|_| time(call, setting)))
            };
            let turns = Vec::from_iter((0..TURNS).map(|_| turn()));
            let micros = |column: usize| {
                median(turns.iter().map(|turn| turn[column]))
                    .map(|nanos| nanos / 1e3 / repeats as f64)
            };
            let cell = |column: usize| match median(
                turns.iter().map(|turn| Some(turn[column]? / turn[0]?)),
            ) {
                Some(ratio) if column > 0 => format!("{ratio:.2}×"),
                _ => micros(column).map_or(String::new(), |it| format!("{it:.2} µs")),
            };
            println!("| {call} | {} |", [0, 1, 2, 3].map(cell).join(" | "));
        }
    }
}
