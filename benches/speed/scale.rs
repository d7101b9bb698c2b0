//! Costs that grow with the number of allocations: pauses, refusals, the tables' memory, and fragmentation.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use vaddr::{Device, Request, VAddr};

use crate::table::{Table, timed};
use crate::{open, resident_kib};

const FEW: usize = 100_000;
const MANY: usize = 10_000_000;

/// The machine pauses a thread now and then for longer than any allocation takes. A pause of the library's comes at
/// the same allocation in every run, so each allocation counts with its best time in this many.
const RUNS: usize = 3;

fn verdict(ratio: f64, most: f64) -> String {
    format!("{ratio:.2}× (at most {most}: {})", if ratio <= most { "met" } else { "MISSED" })
}

fn small(device: &Device) -> VAddr {
    device.allocate_raw(Request::bytes(16)).unwrap()
}

fn slowest_allocate(spec: &str) -> String {
    let (mut best, mut worst) = (vec![Duration::MAX; MANY], Duration::ZERO);
    for _ in 0..RUNS {
        let device = open(spec);
        for best in &mut best {
            let start = Instant::now();
            small(&device);
            let time = start.elapsed();
            (*best, worst) = (time.min(*best), time.max(worst));
        }
    }
    let [few, many] = [FEW, MANY].map(|count| *best[..count].iter().max().unwrap());
    let ratio = verdict(many.div_duration_f64(few), 3.0);
    format!("{many:.1?} up to {MANY} live, {few:.1?} up to {FEW}, {ratio}; {worst:.1?} in any run")
}

fn refusal(spec: &str) -> String {
    let [few, many] = [1000, 1_000_000].map(|count| {
        let device = open(&format!("{spec},budget=1GiB"));
        (0..count).for_each(|_| _ = small(&device));
        let _most = device.allocate::<u8>(600 << 20).unwrap();
        let refuse = || assert!(device.allocate::<u8>(600 << 20).is_err());
        timed(|| (0..100).for_each(|_| refuse())) / 100
    });
    format!("{few:.1?} with 1000 live, {many:.1?} with a million")
}

/// The device's memory is never touched, so only the tables can stay resident.
fn left_after_trim(spec: &str) -> String {
    let (device, mut live) = (open(spec), vec![VAddr::new(1); MANY]);
    let before = resident_kib();
    let each = || (resident_kib() - before) as f64 * 1024.0 / MANY as f64;
    live.fill_with(|| small(&device));
    let while_live = each();
    live.iter().for_each(|&addr| device.free(addr).unwrap());
    device.trim().unwrap();
    format!("{while_live:.1} bytes for each of {MANY} while live, {:.2} afterwards", each())
}

/// Peak reserved over peak live bytes, where one allocation in twenty is small and lives long, and the others are
/// temporaries of 1 KiB to 32 MiB.
fn survivors(spec: &str, seed: u64) -> f64 {
    let (device, mut random, mut live) =
        (open(spec), fastrand::Rng::with_seed(seed), BTreeMap::new());
    for step in 0..100_000 {
        live = live.split_off(&(step + 1, 0));
        let (len, lifetime) = match random.u32(..20) {
            0 => (64 << random.u32(..11), 50_000),
            _ => ((10.0 + 15.0 * random.f64()).exp2() as usize, random.u32(1..=40)),
        };
        live.insert((step + lifetime, step), device.allocate::<u8>(len).unwrap());
    }
    let stats = device.stats();
    stats.peak_reserved_bytes as f64 / stats.peak_live_bytes as f64
}

pub fn run(table: &mut Table) {
    for spec in ["opencl", "cpu"] {
        table.once(&format!("scale: slowest allocate, {spec}"), || slowest_allocate(spec));
        table.once(&format!("scale: a refused allocate, {spec}"), || refusal(spec));
        table.once(&format!("scale: resident tables, {spec}"), || left_after_trim(spec));
        table.once(&format!("scale: reserved over live with 5% small survivors, {spec}"), || {
            let mut ratios: Vec<f64> = (0..11).map(|seed| survivors(spec, seed)).collect();
            ratios.sort_by(f64::total_cmp);
            let [median, worst] = [ratios[5], ratios[10]].map(|ratio| verdict(ratio, 1.25));
            format!("the median of 11 seeds is {median}, and the worst {worst}")
        });
    }
}
