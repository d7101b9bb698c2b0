//! The footprints of kernels, with no driver.

mod forms;
mod limits;
mod traps;

use std::ops::Range;
use std::sync::Arc;

use vaddr_clc::{Analysis, Argument, Dialect, Footprint, Grid, Report, Unit, likely_branches};

const DIALECT: Dialect = Dialect { address_bits: 64, is_cuda: false };

/// The footprint of a pointer that is not used.
const UNTOUCHED: Range<i64> = 0..0;

fn read(source: &str, dialect: Dialect) -> Result<Analysis, String> {
    let unit = Unit::new(source, "", &likely_branches(source, "", ""))?;
    Analysis::new(Arc::new(unit), "k", dialect)
}

/// The kernel `k(global float *p, global int *q, int n)`. Any text before a `@` goes in front of it.
fn source_of(text: &str) -> String {
    let (before, body) = text.split_once('@').unwrap_or(("", text));
    format!("{before} kernel void k(global float *p, global int *q, int n) {{\n{body}\n}}")
}

fn kernel(text: &str) -> Analysis {
    read(&source_of(text), DIALECT).unwrap_or_else(|obstacle| panic!("{text}: {obstacle}"))
}

/// Some of 256 work-items.
fn grid(local: Option<u64>, part: Range<u64>) -> Grid {
    let local = local.map(|local| [local, 1, 1]);
    Grid { dimensions: 1, global: [256, 1, 1], offset: [0; 3], local, part: [part, 0..1, 0..1] }
}

fn launch(analysis: &Analysis, grid: &Grid, n: i32) -> Report {
    analysis
        .launch(grid, &[Argument::Pointer, Argument::Pointer, Argument::Value(&n.to_ne_bytes())])
}

/// The effects on 256 work-items in groups of 64.
fn report(text: &str, n: i32) -> Report {
    launch(&kernel(text), &grid(Some(64), 0..256), n)
}

fn footprint(text: &str, n: i32) -> Footprint {
    report(text, n).footprints.swap_remove(0)
}

#[track_caller]
fn assert_exact(text: &str, n: i32, bytes: Range<i64>) {
    let found = footprint(text, n);
    assert_eq!((found.bytes, found.unknown), (bytes, None), "{text}");
}

#[track_caller]
fn assert_covers(found: &Footprint, bytes: Range<i64>) {
    assert!(
        found.bytes.start <= bytes.start && bytes.end <= found.bytes.end,
        "{found:?} misses {bytes:?}"
    );
}

/// Checks that the footprint of `p` is unknown, and that the explanation has `words`.
#[track_caller]
fn assert_unknown(text: &str, n: i32, words: &str) {
    let found = footprint(text, n);
    let explanation =
        kernel(text).explain(found.unknown.unwrap_or_else(|| panic!("{text}: {found:?}")));
    assert!(explanation.contains(words), "{text}: {explanation}");
}
