//! vaddr beside its peers, through the public API, on the first OpenCL device.
//!
//! Criterion times vaddr. Each of its samples also runs the peers, so that a ratio compares
//! neighbouring moments on a noisy machine. The table of ratios comes last.

mod allocate;
mod decode;
mod launch;
mod table;

use std::time::Duration;

use criterion::Criterion;

use table::Table;

/// Sizes from 16 bytes to `1 << top_bit`, with each power of two equally likely.
fn mixed_size(random: &mut fastrand::Rng, top_bit: u32) -> usize {
    let bit = random.u32(4..top_bit);
    random.usize(1 << bit..2 << bit)
}

fn open(spec: &str) -> vaddr::Device {
    vaddr::Device::open(spec).expect("the benchmarks need OpenCL; run scripts/demo once")
}

fn main() {
    let criterion = Criterion::default()
        .sample_size(40)
        .warm_up_time(Duration::from_secs(1))
        .measurement_time(Duration::from_secs(4))
        .configure_from_args();
    let mut table = Table::new(criterion);
    decode::run(&mut table);
    allocate::run(&mut table);
    launch::run(&mut table);
    table.print();
}
