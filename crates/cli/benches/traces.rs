//! What the pool reserves for each recorded trace on the first OpenCL device. Nothing is timed.

use std::process::Command;

fn main() {
    println!(
        "| Trace | Peak live, MiB | Peak reserved over live | Driver allocations | Targets |\n|---|---|---|---|---|"
    );
    for (name, most) in
        [("resnet18-train", 1.15), ("gpt2-train-ragged", 1.15), ("gpt2-decode", 1.30)]
    {
        let trace = format!("{}/../../traces/{name}.csv.gz", env!("CARGO_MANIFEST_DIR"));
        let arguments = ["replay", &trace, "--device", "opencl", "--json"];
        let output = Command::new(env!("CARGO_BIN_EXE_vaddr")).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        let [live, reserved, calls, allocations] =
            ["peak_live_bytes", "peak_reserved_bytes", "driver_allocations", "allocations"]
                .map(|key| report[key].as_f64().unwrap());
        let (ratio, percent) = (reserved / live, 100.0 * calls / allocations);
        let verdict = if ratio <= most && percent < 5.0 { "met" } else { "MISSED" };
        println!(
            "| {name} | {:.1} | {ratio:.3} | {calls} of {allocations} ({percent:.1}%) | {most:.2} and 5%: {verdict} |",
            live / f64::from(1 << 20)
        );
    }
}
