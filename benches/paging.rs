//! The bytes that `spill=on` restores beside ideal caches, and the time of a step on a device in virtual time.
//! Nothing here depends on the machine.

#[path = "../tests/common/loops.rs"]
mod loops;
#[path = "../tests/common/play.rs"]
mod play;
#[path = "../tests/common/timed.rs"]
mod timed;

use loops::Workload;
use play::{Cost, Syncs};

/// The share of the kernels' time that Belady's traffic would take in its busier direction, and how the host waits.
const RUNS: [(f64, Syncs); 4] = [
    (0.8, Syncs::EachPass),
    (0.8, Syncs::EachCall),
    (0.4, Syncs::EachPass),
    (0.4, Syncs::EachCall),
];

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

/// Also returns the kernels' time.
fn costs(workload: &Workload, budget_bytes: u64) -> ([Cost; 4], f64) {
    let (belady, compute_time) = (workload.belady(budget_bytes), workload.compute_time());
    let play =
        |(load, syncs)| workload.play(budget_bytes, belady.link_for(load * compute_time), syncs);
    (RUNS.map(play), compute_time)
}

fn most(costs: &[Cost], bytes: impl Fn(&Cost) -> u64) -> u64 {
    costs.iter().map(bytes).max().unwrap()
}

fn loop_row(workload: &Workload, budget_bytes: u64) -> String {
    let ((costs, compute_time), belady) =
        (costs(workload, budget_bytes), workload.belady(budget_bytes));
    let restored_bytes = most(&costs, |cost| cost.restored_bytes);
    let [back, moved] = [restored_bytes, most(&costs, |cost| cost.moved_bytes)]
        .map(|bytes| bytes as f64 / belady.restored_bytes as f64);
    let times = costs
        .map(|cost| cost.time / compute_time)
        .map(|it| format!("{it:.2}× {}", verdict(it <= 1.1)));
    let buffers = most(&costs, |cost| cost.new_buffers);
    format!("{back:.2}× | {moved:.2}× | {buffers} | {}", times.join(" | "))
}

fn random_row(workload: &Workload, budget_bytes: u64) -> String {
    let restored_bytes = most(&costs(workload, budget_bytes).0, |cost| cost.restored_bytes);
    let back =
        restored_bytes as f64 / workload.least_recently_used(budget_bytes).restored_bytes as f64;
    format!("{back:.2}× {}", verdict(back <= 1.1))
}

fn table(columns: &[&str], workloads: Vec<Workload>, row: fn(&Workload, u64) -> String) {
    let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    println!(
        "\n| Uses | Budget | {} |\n|{}",
        columns.join(" | "),
        "---|".repeat(2 + columns.len())
    );
    for workload in workloads.iter().filter(|it| format!("paging {}", it.name).contains(&filter)) {
        for share in [0.9, 0.5, 0.25] {
            println!("| {} | {share} | {} |", workload.name, row(workload, workload.budget(share)));
        }
    }
}

fn main() {
    let columns = [
        "Back over Belady",
        "Compacted over that",
        "New buffers",
        "Time at 80% (at most 1.10×)",
        "with a sync after each call",
        "Time at 40%",
        "with a sync after each call",
    ];
    table(&columns, Workload::loops(), loop_row);
    table(&columns, Workload::held_out(), loop_row);
    table(&["Back over LRU (at most 1.1×)"], Workload::random(), random_row);
}
