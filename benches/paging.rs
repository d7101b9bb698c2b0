//! The bytes that `spill=on` brings back, beside ideal caches. It counts on the simulated device, and times nothing.

#[path = "../tests/common/loops.rs"]
mod loops;

use loops::{MEASURED, Workload};
use vaddr_testkit::Sim;

const MIB: f64 = (1 << 20) as f64;

fn main() {
    let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    println!(
        "| Uses | Budget | Back, MiB a pass | Over Belady | Over LRU | Compacted, MiB a pass | Target |"
    );
    println!("|---|---|---|---|---|---|---|");
    let all = [(Workload::loops(), true), (Workload::random(), false)];
    for (workloads, repeats) in &all {
        for workload in
            workloads.iter().filter(|it| format!("paging {}", it.name).contains(&filter))
        {
            for share in [0.9, 0.5, 0.25] {
                let budget = workload.budget(share);
                let device = Sim::new().open(&format!("spill=on,budget={budget}")).unwrap();
                let [ours, moved] = workload.play(&device).map(|bytes| bytes as f64);
                let [belady, recency] =
                    [workload.belady(budget), workload.least_recently_used(budget)]
                        .map(|it| it as f64);
                let three_tensors = (3 * workload.largest_bytes()) as f64;
                let (target, most) = match repeats {
                    true => (
                        "1.2× Belady and three tensors",
                        1.2 * belady + three_tensors * MEASURED as f64,
                    ),
                    false => ("1.1× LRU", 1.1 * recency),
                };
                let [each, moved] = [ours, moved].map(|bytes| bytes / MIB / MEASURED as f64);
                println!(
                    "| {} | {share} | {each:.1} | {:.2}× | {:.2}× | {moved:.1} | {target}: {} |",
                    workload.name,
                    ours / belady,
                    ours / recency,
                    if ours <= most { "met" } else { "MISSED" }
                );
            }
        }
    }
}
