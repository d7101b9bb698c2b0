//! A kernel that has been read, and can be asked about its launches.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::cause::{At, Cause};
use super::ir::{Dialect, Program};
use super::lower::lower;
use super::report::{Argument, Follow, Footprint, Grid, Misfit, Report};
use super::run::{run, run_item};
use crate::declarations::is_record_keyword;
use crate::lex::{is_name, words};
use crate::macros::Obstacle;
use crate::unit::Unit;
use crate::variables::Variables;

/// The parser recurses, so it runs on a thread of its own. Only the pages that it touches take memory.
const STACK_BYTES: usize = 128 << 20;

/// The analysis of one kernel.
///
/// ```
/// use std::sync::Arc;
/// use vaddr_clc::{Analysis, Argument, Dialect, Grid, Unit};
///
/// let source = "kernel void k(global float *p, int n) { int i = get_global_id(0); if (i < n) p[i + 1] = 0; }";
/// let dialect = Dialect { address_bits: 64, is_cuda: false };
/// let analysis = Analysis::new(Arc::new(Unit::new(source, "", &[])?), "k", dialect)?;
///
/// let (global, part) = ([256, 1, 1], [0..256, 0..1, 0..1]);
/// let grid = Grid { dimensions: 1, global, offset: [0; 3], local: None, part };
/// let report = analysis.launch(&grid, &[Argument::Pointer, Argument::Value(&100i32.to_ne_bytes())]);
/// assert_eq!(report.footprints[0].bytes, 4..404);
/// # Ok::<(), vaddr_clc::Obstacle>(())
/// ```
#[derive(Debug)]
pub struct Analysis {
    unit: Arc<Unit>,
    name: String,
    program: Program,
    any_launch: Report,
    /// The members of structs to which some kernel of the source assigns one of its own pointers. They are looked for only
    /// if this kernel follows a member.
    filled: Vec<String>,
    /// Each takes a pass over the source, and launches ask for them.
    sees_whole_grid: OnceLock<bool>,
    variables: OnceLock<Variables>,
}

fn read(unit: &Unit, name: &str, dialect: Dialect) -> Result<(Program, Report), Cause> {
    let (tree, text) = unit.parse(name)?;
    let mut program = lower(&tree, &text, name, dialect)?;
    program.allows_uneven_groups = unit.allows_uneven_groups;
    let any_launch = run(&program, None, &[])?;
    Ok((program, any_launch))
}

impl Analysis {
    /// Reads the kernel `name`.
    ///
    /// # Errors
    /// The reason why nothing is known about the kernel, with its line.
    pub fn new(unit: Arc<Unit>, name: &str, dialect: Dialect) -> Result<Self, Obstacle> {
        unit.check_complete()?;
        unit.definition(name)?;
        let analyse = || {
            let (program, any_launch) = read(&unit, name, dialect)?;
            let mut filled = Vec::new();
            if any_launch.follows.iter().any(|it| it.member.is_some()) {
                let reports =
                    unit.kernels().into_iter().flat_map(|it| read(&unit, &it.name, dialect));
                filled.extend(reports.flat_map(|(_, report)| report.fills));
            }
            Ok((program, any_launch, filled))
        };
        let analysed = std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, analyse);
            let thread =
                thread.map_err(|error| format!("no thread could start to read it: {error}"))?;
            let result = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            result.map_err(|cause| unit.explain(cause))
        });
        let (program, mut any_launch, filled) = analysed?;
        drop_own_pointers(&mut any_launch, &filled);
        Ok(Self {
            unit,
            name: name.to_owned(),
            program,
            any_launch,
            filled,
            sees_whole_grid: OnceLock::new(),
            variables: OnceLock::new(),
        })
    }

    /// The effects that some launch may have. Its intervals hold for any grid, and so say little.
    pub fn any_launch(&self) -> &Report {
        &self.any_launch
    }

    /// The effects of one launch, or of a part of it. The call takes a limited time, whatever the source.
    pub fn launch(&self, grid: &Grid, args: &[Argument<'_>]) -> Report {
        let mut report = run(&self.program, Some(grid), args).unwrap_or_else(|cause| {
            let mut report = Report { shows_grouping: true, ..self.any_launch.clone() };
            for footprint in report.footprints.iter_mut().filter(|it| !it.bytes.is_empty()) {
                (footprint.bytes, footprint.unknown) = (Footprint::EVERYTHING, Some(cause));
            }
            report
        });
        drop_own_pointers(&mut report, &self.filled);
        report
    }

    /// Looks for a work-item that reaches outside the first `len_bytes` of a parameter, and returns its position in the grid.
    /// A footprint may be larger than the truth, so it is no proof of that. The search is limited, and may miss one.
    pub fn find_overrun(
        &self,
        grid: &Grid,
        args: &[Argument<'_>],
        param: usize,
        len_bytes: u64,
    ) -> Option<[u64; 3]> {
        const MOST_SEARCHED: usize = 200;
        const MOST_TRIED: usize = 2;
        let (mut grids, mut tried) = (vec![grid.clone()], 0);
        for _ in 0..MOST_SEARCHED {
            let grid = grids.pop()?;
            if !self.launch(&grid, args).footprints[param].exceeds(len_bytes) {
                continue;
            }
            if let Some(dimension) = (0..3).find(|&it| grid.part[it].end - grid.part[it].start > 1)
            {
                let Range { start, end } = grid.part[dimension];
                for half in [start..start.midpoint(end), start.midpoint(end)..end] {
                    let mut grid = grid.clone();
                    grid.part[dimension] = half;
                    grids.push(grid);
                }
            } else if run_item(&self.program, &grid, args)[param].exceeds(len_bytes) {
                return Some(grid.part.map(|items| items.start));
            } else if tried + 1 == MOST_TRIED {
                break;
            } else {
                tried += 1;
            }
        }
        None
    }

    /// A cause as a clause, such as "line 3 loads an index from memory".
    pub fn explain(&self, cause: Cause) -> String {
        self.unit.explain(cause)
    }

    /// A followed pointer as a clause.
    pub fn explain_follow(&self, Follow { member, at, .. }: &Follow) -> String {
        let location = self.unit.location_of(*at);
        match member {
            Some(member) => {
                format!("its member `{member}` is a pointer, which {location} may follow")
            }
            None => format!("it holds pointers, and {location} may follow one"),
        }
    }

    /// A misaligned access as a clause.
    pub fn explain_misfit(&self, Misfit { alignment, at }: Misfit) -> String {
        format!(
            "{} accesses it as a type that is aligned to {alignment} bytes",
            self.unit.location_of(at)
        )
    }

    /// Checks that the work-groups of a launch with this report can run in pieces, one after another.
    ///
    /// # Errors
    /// The reason why they cannot.
    pub fn check_divisible(&self, report: &Report) -> Result<(), Obstacle> {
        let location = |at| self.unit.location_of(at);
        if let Some(at) = report.polls {
            Err(format!(
                "{} loops on an atomic or volatile value, and so may wait for another work-group",
                location(at)
            ))
        } else if let Some(at) = self.program.unknown_query {
            Err(format!(
                "{} uses a name that vaddr does not know, which may depend on the grid",
                location(at)
            ))
        } else if report.shows_grouping {
            Err("its result may depend on the local size, which the launch leaves to the driver"
                .into())
        } else if self.sees_whole_grid()
            && *self.variables.get_or_init(|| self.unit.variables()) == Variables::Mutable
        {
            Err("its pieces would need a build of their own, with other program-scope variables"
                .into())
        } else {
            Ok(())
        }
    }

    /// Whether a piece needs [`Self::source_for_pieces`]. If not, a global offset is enough.
    pub fn sees_whole_grid(&self) -> bool {
        *self.sees_whole_grid.get_or_init(|| self.unit.sees_whole_grid(&self.name))
    }

    /// Gives each kernel a [`WholeGrid`](super::WholeGrid) as its last parameter, which the work-item functions answer from.
    /// `source` is the text that the unit was made from.
    ///
    /// # Errors
    /// If a macro that would have to be edited cannot be.
    pub fn source_for_pieces(&self, source: &str) -> Result<String, Obstacle> {
        self.unit.for_pieces(source)
    }
}

/// A kernel's own pointers are real ones, so a member that gets one is safe to follow.
fn drop_own_pointers(report: &mut Report, filled: &[String]) {
    report.follows.retain(|it| it.member.as_ref().is_none_or(|member| !filled.contains(member)));
}

impl Unit {
    fn location_of(&self, at: At) -> String {
        self.location(at as usize).to_string()
    }

    fn explain(&self, cause: Cause) -> String {
        format!("{} {}", self.location_of(cause.at), cause.reason)
    }

    /// Whether a type may be a struct with a pointer in it, by its words alone. This serves kernels that cannot be read.
    pub fn may_hold_pointers(&self, type_name: &str) -> bool {
        let (mut names, mut next) = (words(type_name), 0);
        while let Some(name) = names.get(next).cloned() {
            next += 1;
            for record in (0..self.expansion.words.len()).filter_map(|at| self.record_at(at)) {
                let after = (record.end..).take_while(|&at| !matches!(self.word(at), ";" | ""));
                if !record.tag.into_iter().chain(after).any(|at| self.word(at) == name) {
                    continue;
                }
                for member in self.members(record).into_iter().flatten() {
                    if member.declarators.iter().any(|it| it.stars > 0) {
                        return true;
                    }
                    let types = member.specifiers.map(|at| self.word(at));
                    for word in types.filter(|it| is_name(it) && !is_record_keyword(it)) {
                        names.extend((!names.iter().any(|it| it == word)).then(|| word.to_owned()));
                    }
                }
            }
            let is_pointer_typedef = |at: usize| {
                self.word(at) == name && self.word(at + 1) == ";" && self.word(at - 1) == "*"
            };
            if next > 1 && (1..self.expansion.words.len()).any(is_pointer_typedef) {
                return true;
            }
        }
        false
    }
}
