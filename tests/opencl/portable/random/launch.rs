//! The inputs of a generated kernel, the records that its twin makes of a launch, and their check against the analysis.

use std::ops::Range;

use fastrand::Rng;
use vaddr_clc::{Analysis, Argument, Grid, Report};

/// The kernel's pointers, in order.
pub const POINTERS: [&str; 4] = ["a", "b", "out", "in"];
pub const OUT: usize = 2;
pub const IN: usize = 3;

/// The value that `in` has at an offset in elements.
pub fn input_at(offset: i64) -> i32 {
    ((offset * 37) & 63) as i32 - 20
}

/// The trace of one work-item: whether it did something undefined, its turns of loops, and the start and the end of the
/// elements that it touched through each pointer.
pub type Record = [i64; 10];

pub const BLANK: Record = {
    let (start, end) = (i64::MAX, i64::MIN);
    [0, 0, start, end, start, end, start, end, start, end]
};

pub fn is_undefined(record: &Record) -> bool {
    record[0] != 0
}

/// The elements from the first to the last that some work-items touched through a pointer.
pub fn span<'a>(
    records: impl IntoIterator<Item = &'a Record>,
    pointer: usize,
) -> Option<Range<i64>> {
    let spans = records.into_iter().map(|it| it[2 + 2 * pointer]..it[3 + 2 * pointer]);
    spans.filter(|it| !it.is_empty()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

/// A grid of 8 to 12 work-groups, and of at most 48 work-items.
pub fn grid(rng: &mut Rng, dimensions: usize) -> Grid {
    let (local, groups) = match dimensions {
        1 => ([rng.u64(2..5), 1, 1], [rng.u64(8..13), 1, 1]),
        2 => ([rng.u64(1..3), 2, 1], [rng.u64(3..5), 3, 1]),
        _ => ([2, 1, rng.u64(1..3)], [2, rng.u64(2..4), 2]),
    };
    let global = std::array::from_fn(|it| local[it] * groups[it]);
    let offset = std::array::from_fn(|it| if it < dimensions { rng.u64(..7) } else { 0 });
    Grid { dimensions, global, offset, local: Some(local), part: global.map(|it| 0..it) }
}

/// The arguments that follow the pointers.
#[derive(Debug)]
pub struct Scalars {
    pub which: i32,
    pub probe: i32,
    pub stride: i32,
    pub n: i32,
    pub m: u32,
    pub c: i8,
    pub w: u64,
    /// The bytes of a `Shape`. Both bytes of its first word are the tag, so that the byte order does not matter.
    pub shape: [u8; 12],
}

impl Scalars {
    pub fn new(rng: &mut Rng, which: usize, probe: usize, stride: i32) -> Self {
        let mut shape = vec![rng.u8(..12); 2];
        shape.extend((0..3).flat_map(|_| rng.i16(-4..14).to_ne_bytes()));
        shape.extend(rng.i32(1..30).to_ne_bytes());
        // Some values lie at the end of their type, so that a small sum wraps.
        let [m, w] =
            [36, 10].map(|end| if rng.u32(..8) == 0 { !rng.u64(..8) } else { rng.u64(..end) });
        let (n, m, c) = (rng.i32(-5..20), m as u32, rng.i8(-12..12));
        let (which, probe) = (which as i32, probe as i32);
        Self { which, probe, stride, n, m, c, w, shape: shape.try_into().unwrap() }
    }

    pub fn analyse(&self, analysis: &Analysis, grid: &Grid) -> Report {
        let values: [&[u8]; 8] = [
            &self.which.to_ne_bytes(),
            &self.probe.to_ne_bytes(),
            &self.stride.to_ne_bytes(),
            &self.n.to_ne_bytes(),
            &self.m.to_ne_bytes(),
            &self.c.to_ne_bytes(),
            &self.w.to_ne_bytes(),
            &self.shape,
        ];
        let pointers = POINTERS.map(|_| Argument::Pointer);
        analysis.launch(grid, &[&pointers[..], &values.map(Argument::Value)].concat())
    }
}

/// Some work-groups of a grid, or some work-items of it with the local size left to the driver.
pub fn part_of(rng: &mut Rng, whole: &Grid) -> Grid {
    let local = if rng.u32(..3) == 0 { None } else { whole.local };
    let part = std::array::from_fn(|dimension| {
        let unit = local.map_or(1, |it| it[dimension]);
        let units = whole.global[dimension] / unit;
        let first = rng.u64(..units);
        let last = if rng.bool() { first } else { rng.u64(first..units) };
        first * unit..(last + 1) * unit
    });
    Grid { local, part, ..whole.clone() }
}

/// Counts the footprints of pointers that were really used.
#[derive(Debug, Default)]
pub struct Precision {
    pub used: usize,
    /// Those that exceed the truth by less than 4 KiB.
    pub bounded: usize,
    pub exact: usize,
}

impl Precision {
    /// Checks that a report covers all that the work-items in `grid.part` have touched.
    pub fn check(
        &mut self,
        report: &Report,
        grid: &Grid,
        records: &[Record],
    ) -> Result<(), String> {
        let [width, height, _] = grid.global;
        let is_in_part = |item: u64| {
            let ids = [item % width, item / width % height, item / width / height];
            grid.part.iter().zip(ids).all(|(part, id)| part.contains(&id))
        };
        let records = Vec::from_iter((0..).zip(records).filter(|(item, _)| is_in_part(*item)));
        for (pointer, (name, found)) in POINTERS.iter().zip(&report.footprints).enumerate() {
            let Some(span) = span(records.iter().map(|it| it.1), pointer) else { continue };
            let (truth, bytes) = (4 * span.start..4 * span.end, &found.bytes);
            let has_access = (pointer == OUT || found.reads) && (pointer == IN || found.writes);
            if truth.start < bytes.start || bytes.end < truth.end || !has_access {
                return Err(format!("`{name}` touches {truth:?}, but has {found:?}, in {grid:?}"));
            }
            self.used += 1;
            self.bounded +=
                usize::from(truth.start - 2048 < bytes.start && bytes.end < truth.end + 2048);
            self.exact += usize::from(truth == *bytes);
        }
        Ok(())
    }
}
