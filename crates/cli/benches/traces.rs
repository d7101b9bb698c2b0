//! Each recorded trace with `--verify`: the bytes that the pool reserves when it may grow, on the first OpenCL device
//! and on the CPU, and the bytes that it moves and spills on OpenCL when it may not.

use std::process::Command;
use std::time::Instant;

/// Each with its target for reserved over live, and its largest allocation.
const TRACES: [(&str, f64, u64); 3] = [
    ("resnet18-train", 1.05, 26_214_400),
    ("gpt2-train-ragged", 1.05, 77_056_000),
    ("gpt2-decode", 1.10, 16_384_000),
];

const MIB: f64 = (1 << 20) as f64;

/// A function from the report's keys to their values, and the seconds taken.
fn replay(name: &str, spec: &str) -> (impl Fn(&str) -> f64 + use<>, f64) {
    let trace = format!("{}/../../traces/{name}.csv.gz", env!("CARGO_MANIFEST_DIR"));
    let arguments = ["replay", &trace, "--device", spec, "--verify", "--json"];
    let start = Instant::now();
    let output = Command::new(env!("CARGO_BIN_EXE_vaddr")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    (move |key: &str| report[key].as_f64().unwrap(), start.elapsed().as_secs_f64())
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

fn main() {
    let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    let (mut free_rows, mut tight_rows) = (String::new(), String::new());
    for (name, most, largest) in
        TRACES.into_iter().filter(|trace| format!("traces {}", trace.0).contains(&filter))
    {
        let [(live, free_seconds), _] = ["opencl", "cpu"].map(|spec| {
            let (free, seconds) = replay(name, spec);
            let (live, calls, allocations) =
                (free("peak_live_bytes"), free("driver_allocations"), free("allocations"));
            let (ratio, percent) = (free("peak_reserved_bytes") / live, 100.0 * calls / allocations);
            free_rows += &format!(
                "| {name} | {spec} | {:.1} | {ratio:.3} | {calls} of {allocations} ({percent:.1}%) | {most:.2} and 5%: {} | {seconds:.1} |\n",
                live / MIB,
                verdict(ratio <= most && percent < 5.0)
            );
            (live, seconds)
        });
        for (share, spill) in [(1.05, "off"), (0.5, "on")] {
            let budget = (live * share) as u64;
            let halved = (largest <= budget / 2).then(|| format!("max-buffer={}", budget / 2));
            for limit in [String::new()].into_iter().chain(halved) {
                let (tight, seconds) =
                    replay(name, &format!("opencl,budget={budget},spill={spill},{limit}"));
                assert!(tight("peak_reserved_bytes") <= budget as f64);
                let [moved, spilled] = ["moved_bytes", "spilled_bytes"].map(&tight);
                let part = 100.0 * moved / tight("allocated_bytes");
                let target = if spill == "off" {
                    format!("under 25%: {}", verdict(part < 25.0))
                } else {
                    "none".into()
                };
                tight_rows += &format!(
                    "| {name} | {share}× | {spill} | {} | {:.0} ({part:.1}%) | {target} | {:.0} | {:.2}× |\n",
                    if limit.is_empty() { "no" } else { "yes" },
                    moved / MIB,
                    spilled / MIB,
                    seconds / free_seconds
                );
            }
        }
    }
    println!(
        "| Trace | Device | Peak live, MiB | Peak reserved over live | Driver allocations | Targets | Seconds |"
    );
    println!("|---|---|---|---|---|---|---|\n{free_rows}");
    println!(
        "| Trace | Budget over peak live | Spill | `max-buffer` at half | Moved, MiB (of all allocated) | Target | Spilled, MiB | Time over no budget |"
    );
    println!("|---|---|---|---|---|---|---|---|\n{tight_rows}");
}
