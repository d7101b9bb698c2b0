//! Footprints and pieces against a real driver, on random kernels.
//!
//! Each launch runs first as a twin that records the accesses of every work-item, and the footprints must cover them. If
//! the twin shows that the launch is safe, the kernel itself runs: whole between canaries, and then in a tight budget.
//!
//! `PROPTEST_CASES` sets the number of kernels, and `PROPTEST_RNG_SEED` chooses others.

mod expressions;
mod generator;
mod launch;

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use proptest::test_runner::RngSeed;
use vaddr::{Allocation, Arg, ErrorKind, Grid, Kernel, Stream};
use vaddr_clc::{Analysis, Dialect, Report, Unit};

use self::generator::{PROBES, Program};
use self::launch::{BLANK, IN, OUT, POINTERS, Precision, Record, Scalars, input_at, span};
use crate::common::seeded;
use crate::open;

const CASES_IN_A_KERNEL: usize = 12;
const PARTS_OF_A_LAUNCH: usize = 8;

const BUDGET_BYTES: i64 = 64 << 10;
/// The elements over which a launch spreads its work-items. They exceed the budget.
const SPREAD: i64 = 18 << 10;
/// The offsets from each pointer that have memory.
const MEMORY: Range<i64> = -1024..SPREAD + 1024;
const LEN: usize = (MEMORY.end - MEMORY.start) as usize;
const CANARY: i32 = 0x5a5a_5a5a;

type Contents = [Vec<i32>; 4];

fn args<'a>(pointers: impl IntoIterator<Item = Arg<'a>>, scalars: &'a Scalars) -> Vec<Arg<'a>> {
    let Scalars { which, probe, stride, n, m, c, w, ref shape } = *scalars;
    let numbers =
        [which.into(), probe.into(), stride.into(), n.into(), m.into(), c.into(), w.into()];
    pointers.into_iter().chain(numbers).chain([Arg::value(shape)]).collect()
}

fn grid_for_launch(grid: &vaddr_clc::Grid) -> Grid {
    let sizes =
        |all: [u64; 3]| Vec::from_iter(all[..grid.dimensions].iter().map(|it| *it as usize));
    let unstated = Grid::new(&sizes(grid.global)).with_offset(&sizes(grid.offset));
    grid.local.map_or(unstated, |local| unstated.with_local(&sizes(local)))
}

/// Whether the kernel itself would stay within its memory, with no two work-items storing to one element.
fn is_safe(records: &[Record]) -> bool {
    let mut spans = (0..POINTERS.len()).filter_map(|pointer| span(records, pointer));
    let mut stores = Vec::from_iter(records.iter().filter_map(|it| span([it], OUT)));
    stores.sort_by_key(|it| it.start);
    spans.all(|it| MEMORY.start <= it.start && it.end <= MEMORY.end)
        && stores.windows(2).all(|pair| pair[0].end <= pair[1].start)
}

/// A stream with the memory for the kernel's pointers.
struct Bench {
    stream: Stream,
    memory: [Allocation<i32>; 4],
}

impl Bench {
    fn ordinary() -> Self {
        let stream = open("").stream().unwrap();
        Self { memory: POINTERS.map(|_| stream.allocate(LEN).unwrap()), stream }
    }

    fn tight() -> Self {
        let stream = open(&format!("budget={BUDGET_BYTES},spill=on")).stream().unwrap();
        Self { memory: POINTERS.map(|_| stream.device().reserve(LEN).unwrap()), stream }
    }

    fn compile(&self, source: &str, options: &str) -> Kernel {
        let compiled = self.stream.device().compile(source, options, "k");
        compiled.unwrap_or_else(|error| panic!("{error}\n{source}"))
    }

    fn trace(&self, twin: &Kernel, grid: &vaddr_clc::Grid, scalars: &Scalars) -> Vec<Record> {
        let items = grid.global.iter().product::<u64>() as usize;
        let records = self.stream.upload(&vec![BLANK; items]).unwrap();
        let args = args([records.addr().into()], scalars);
        // SAFETY: each work-item of the twin touches only its own record, and avoids undefined operations.
        unsafe { self.stream.launch(twin, grid_for_launch(grid), &args[..]) }.unwrap();
        self.stream.read_vec(&records, items).unwrap()
    }

    /// # Safety
    ///
    /// The twin must have shown the launch to be defined and [safe](is_safe).
    unsafe fn run(
        &self,
        kernel: &Kernel,
        grid: Grid,
        scalars: &Scalars,
        before: &Contents,
    ) -> vaddr::Result<Contents> {
        for (memory, contents) in self.memory.iter().zip(before) {
            self.stream.write(memory, contents).unwrap();
        }
        let pointers = self.memory.iter().map(|it| Arg::from(it + -MEMORY.start as usize));
        // SAFETY: the caller has checked the launch.
        unsafe { self.stream.launch(kernel, grid, &args(pointers, scalars)[..]) }?;
        Ok(self.memory.each_ref().map(|it| self.stream.read_vec(it, LEN).unwrap()))
    }
}

/// Checks that each element that has changed lies in its footprint. The twin must have seen it too, or else the twin
/// would be no evidence for the reads.
fn check_canaries(
    [before, after]: [&Contents; 2],
    report: &Report,
    records: &[Record],
) -> Result<(), String> {
    for (pointer, (name, found)) in POINTERS.iter().zip(&report.footprints).enumerate() {
        let traced = span(records, pointer).unwrap_or_default();
        let elements = MEMORY.zip(before[pointer].iter().zip(&after[pointer]));
        for (at, _) in elements.filter(|(_, (before, after))| before != after) {
            if !(found.writes && found.bytes.contains(&(4 * at)) && traced.contains(&at)) {
                return Err(format!(
                    "`{name}[{at}]` changed, with {found:?} and a trace of {traced:?}"
                ));
            }
        }
    }
    Ok(())
}

#[derive(Debug, Default)]
struct Tally {
    cases: usize,
    /// The cases whose kernel ran whole.
    whole: usize,
    /// Those of them that ran in the budget too, although their accesses span more.
    in_pieces: usize,
    footprints: Precision,
}

/// One kernel, with all that its checks need.
struct Subject<'a> {
    ordinary: &'a Bench,
    tight: &'a Bench,
    before: &'a Contents,
    analysis: Analysis,
    twin: Kernel,
    whole: Kernel,
    divided: Kernel,
    /// The twin always states its local size. Any size is one that a driver could choose.
    twin_grid: vaddr_clc::Grid,
    grid: vaddr_clc::Grid,
}

impl Subject<'_> {
    fn check_case(&self, rng: &mut Rng, which: usize, tally: &mut Tally) -> Result<(), String> {
        let items = self.grid.global.iter().product::<u64>() as i64;
        let mut has_run = false;
        tally.cases += 1;
        for probe in 0..PROBES {
            // A wide stride would leave only the first and the last work-item at the ends of a footprint.
            let stride = if has_run { rng.i32(-1..2) } else { (SPREAD / items) as i32 };
            let scalars = Scalars::new(rng, which, probe, stride);
            let records = self.ordinary.trace(&self.twin, &self.twin_grid, &scalars);
            if records.iter().any(launch::is_undefined) {
                continue;
            }
            let explain = |fault| format!("{fault}\n{scalars:?}");
            let parts = (0..PARTS_OF_A_LAUNCH).map(|_| launch::part_of(rng, &self.twin_grid));
            for grid in parts.chain([self.grid.clone()]) {
                let report = scalars.analyse(&self.analysis, &grid);
                tally.footprints.check(&report, &grid, &records).map_err(explain)?;
            }
            if !has_run && is_safe(&records) {
                has_run = true;
                // SAFETY: the records show nothing undefined, and are safe.
                unsafe { self.check_kernel(&scalars, &records, tally) }.map_err(explain)?;
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Bench::run`].
    unsafe fn check_kernel(
        &self,
        scalars: &Scalars,
        records: &[Record],
        tally: &mut Tally,
    ) -> Result<(), String> {
        let (grid, report) =
            (grid_for_launch(&self.grid), scalars.analyse(&self.analysis, &self.grid));
        // SAFETY: the caller has checked the launch.
        let whole = unsafe { self.ordinary.run(&self.whole, grid, scalars, self.before) }.unwrap();
        check_canaries([self.before, &whole], &report, records)?;
        tally.whole += 1;

        let spans = (0..POINTERS.len()).filter_map(|pointer| span(records, pointer));
        let needed_bytes: i64 = spans.map(|it| 4 * (it.end - it.start)).sum();
        // SAFETY: the launch is the same.
        match unsafe { self.tight.run(&self.divided, grid, scalars, self.before) } {
            Ok(divided) if divided == whole => {
                tally.in_pieces += usize::from(needed_bytes > BUDGET_BYTES);
                Ok(())
            }
            Ok(_) => Err(format!("the budget changes the result, in {:?}", self.grid)),
            // A footprint that is unknown or loose cannot fit. The tally limits how often that may happen.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(()),
            Err(error) => Err(error.to_string()),
        }
    }
}

#[test]
fn footprints_cover_the_accesses_and_pieces_change_no_result() {
    let (config, mut tally) = (seeded(4), Tally::default());
    let RngSeed::Fixed(seed) = config.rng_seed else { unreachable!("`seeded` fixes the seed") };
    let (ordinary, tight, mut rng) = (&Bench::ordinary(), &Bench::tight(), Rng::with_seed(seed));
    let mut before = POINTERS.map(|_| vec![CANARY; LEN]);
    before[IN] = MEMORY.map(input_at).collect();

    for number in 0..config.cases as usize {
        let (dimensions, states_local) = (1 + number % 3, number % 4 != 3);
        let program = Program::new(&mut rng, CASES_IN_A_KERNEL, dimensions, states_local);
        let (source, twin_grid) = (program.plain(), launch::grid(&mut rng, dimensions));
        let unit = Arc::new(Unit::new(&source, "", &[]).unwrap());
        let analysis = Analysis::new(unit, "k", Dialect { address_bits: 64, is_cuda: false });
        let local = if states_local { twin_grid.local } else { None };
        let subject = Subject {
            ordinary,
            tight,
            before: &before,
            analysis: analysis.unwrap_or_else(|obstacle| panic!("{obstacle}\n{source}")),
            // Optimizing the twin would take longer than running it.
            twin: ordinary.compile(&program.twin(), "-cl-opt-disable"),
            whole: ordinary.compile(&source, ""),
            divided: tight.compile(&source, ""),
            grid: vaddr_clc::Grid { local, ..twin_grid.clone() },
            twin_grid,
        };
        for (which, case) in program.cases.iter().enumerate() {
            if let Err(fault) = subject.check_case(&mut rng, which, &mut tally) {
                panic!("kernel {number} of seed {seed}: {fault}\n{}{}", case.helpers, case.body);
            }
        }
    }

    println!("{tally:?}");
    let Tally { cases, whole, in_pieces, footprints: Precision { used, bounded, exact } } = tally;
    assert!(2 * whole > cases && 3 * in_pieces > cases, "too few launches ran: {tally:?}");
    assert!(4 * bounded > 3 * used && 2 * exact > used, "too few footprints are tight: {tally:?}");
}
