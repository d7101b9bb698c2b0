//! vaddr beside its peers, through the public API, on the first OpenCL device.
//!
//! Criterion times vaddr. Each of its samples also runs the peers, so that a ratio compares
//! neighbouring moments on a noisy machine. The table of ratios comes last.

mod allocate;
mod collectives;
mod compile;
mod decode;
mod files;
mod footprints;
mod launch;
mod lower;
mod overlap;
mod ranges;
mod scale;
#[expect(dead_code, reason = "the other benchmarks use the rest")]
mod table;
mod threads;

use table::Table;

/// Sizes from 16 bytes to `1 << top_bit`, with each power of two equally likely.
fn mixed_size(random: &mut fastrand::Rng, top_bit: u32) -> usize {
    let bit = random.u32(4..top_bit);
    random.usize(1 << bit..2 << bit)
}

fn open(spec: &str) -> vaddr::Device {
    vaddr::Device::open(spec).expect("the benchmarks need OpenCL; run scripts/demo once")
}

fn resident_kib() -> i64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("this measure needs Linux");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

fn main() {
    let mut table = Table::from_args();
    decode::run(&mut table);
    allocate::run(&mut table);
    scale::run(&mut table);
    launch::run(&mut table);
    launch::with_spill(&mut table);
    launch::with_real_pointers(&mut table);
    launch::with_pseudo_pointers(&mut table);
    compile::run(&mut table);
    ranges::run(&mut table);
    files::run(&mut table);
    footprints::run(&mut table);
    lower::run(&mut table);
    overlap::run(&mut table);
    collectives::run(&mut table);
    table.print();
}
