//! Runs a launch that is too large for the device in pieces, each on some of its work-groups.
//!
//! The pieces are planned and their storage is secured first, so a shortage refuses the launch before anything has changed.
//! If a later piece fails all the same, the launch breaks off as a transfer does; see `parts.rs`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;
use vaddr_clc::{Obstacle, Report, WholeGrid};

use super::bound_launch::BoundLaunch;
use super::kernel::Kernel;
use super::operand::{Operand, narrowed, reach_of};
use super::piece_plan::{Piece, joined, plan};
use super::room::Room;
use super::windows::WINDOWS_NAMED;
use crate::alloc::arena_of;
use crate::backend::BoundArg;
use crate::error::{Error, Result};
use crate::heap::len_of;
use crate::kernel::{Analysis, Grid, Items};
use crate::ranges::{
    can_page_by_parts, page_by_parts, release_unwritten, seams_in, secure_windows,
};
use crate::schedule::{Reach, Rest, broke_off, run_in_turn};
use crate::space::{Mapping, Origin};

/// The largest work-group that is chosen for a launch that states none.
const CHOSEN_GROUP: u64 = 256;

pub(super) struct Plan {
    grid: vaddr_clc::Grid,
    pieces: Vec<Piece>,
}

/// The addresses that must be on the device for an operand. Adopted memory takes no room.
pub(super) fn window_of(operand: &Operand, mapping: &Mapping, is_divisible: bool) -> Range<u64> {
    match mapping.origin {
        Origin::ADOPTED => 0..0,
        _ if is_divisible => reach_of(operand, mapping),
        _ => mapping.addresses(),
    }
}

impl BoundLaunch<'_, '_> {
    /// Finds pieces that fit, which may be one.
    pub fn plan_pieces(
        &self,
        analysis: &Analysis,
        report: &Report,
        operands: &[Operand],
        mappings: &[Mapping],
    ) -> Result<Plan, Obstacle> {
        let (read, heap) =
            (analysis.read.as_ref().map_err(Clone::clone)?, &self.stream.shared().heap);
        let mut room = Room::of(heap.limits());
        room.take(heap.counts().pinned_bytes);
        let is_divisible =
            Vec::from_iter(mappings.iter().map(|it| can_page_by_parts(heap, it.base)));
        let is_pinned = Vec::from_iter(mappings.iter().map(|it| heap.is_pinned(it)));
        let (args, pointers) = (self.arguments(), Vec::from_iter(self.pointers()));
        let grid = analysis.grid_of(self.grid);
        let all = grid.part.clone();
        let piece = |items: Items, report: &Report| {
            let (mut operands, mut windows) = (operands.to_vec(), Vec::new());
            for (position, operand) in operands.iter_mut().enumerate() {
                operand.is_overwritten &= items == all;
                // A stated extent is the whole launch's window, and only a piece may need less.
                if is_divisible[position]
                    && (operand.reach == Reach::Allocation || items != all)
                    && let Some(&index) = pointers.get(position)
                {
                    *operand =
                        narrowed(operand, &mappings[position], &report.footprints[index].bytes);
                    operand.is_piece = true;
                }
                // The room leaves out pinned memory already.
                if !is_pinned[position] {
                    windows.push(window_of(operand, &mappings[position], is_divisible[position]));
                }
            }
            Piece { items, operands, windows }
        };
        if let Err(obstacle) = read.check_divisible(report) {
            let whole = piece(grid.part.clone(), report);
            let fits = room.holds(joined(&whole.windows));
            return if fits { Ok(Plan { grid, pieces: vec![whole] }) } else { Err(obstacle) };
        }
        let plan_for = |grid: vaddr_clc::Grid| {
            let measure = |part: Items| {
                piece(part.clone(), &read.launch(&vaddr_clc::Grid { part, ..grid.clone() }, &args))
            };
            let pieces = plan(
                piece(grid.part.clone(), report),
                (grid.local.unwrap_or([1; 3]), &room),
                |window| seams_in(heap, window),
                measure,
            )?;
            Ok(Plan { grid, pieces })
        };
        if grid.local.is_some() || !read.sees_whole_grid() {
            return plan_for(grid);
        }
        // The result does not depend on the local size, but the pieces must agree on it.
        let most = self.kernel.max_group_items().unwrap_or(1).min(CHOSEN_GROUP);
        let divisor = (1..=most).rfind(|it| grid.global[0].is_multiple_of(*it)).unwrap_or(1);
        let in_groups_of =
            |len| plan_for(vaddr_clc::Grid { local: Some([len, 1, 1]), ..grid.clone() });
        in_groups_of(divisor).or_else(|_| in_groups_of(1))
    }

    /// Queues the pieces of a plan as one call.
    pub fn queue_pieces(
        &mut self,
        analysis: &Analysis,
        Plan { grid, pieces }: Plan,
        mappings: &[Mapping],
    ) -> Result<()> {
        let (stream, shared) = (self.stream, self.stream.shared());
        page_by_parts(&shared.pager, &Vec::from_iter(mappings.iter().map(|it| it.base)))?;
        if let [only] = &pieces[..] {
            return self.queue(&only.operands);
        }
        let variant = self.kernel_for_pieces(analysis)?;
        let all = reached(&pieces, mappings, |_| true);
        let written = reached(&pieces, mappings, |operand| operand.access.writes());
        let claims = |runs: &BTreeMap<u64, Vec<Range<u64>>>, writes| {
            Vec::from_iter(runs.values().flatten().map(|it| (it.clone(), writes)))
        };
        let _lease = shared
            .scheduler
            .lease_addresses(&[claims(&all, false), claims(&written, true)].concat());
        secure_windows(&shared.pager, [&all, &written], arena_of(stream.timeline().id()))?;

        let queue = |piece: &Piece| self.queue_piece(variant.as_ref(), &grid, piece);
        let Some(Rest { error, parts, has_begun }) = run_in_turn(pieces.into_iter(), queue) else {
            return Ok(());
        };
        release_unwritten(&shared.pager, &Vec::from_iter(all.into_values().flatten()));
        let unwritten = reached(&parts, mappings, |operand| operand.access.writes());
        if !has_begun || written.is_empty() {
            return Err(error);
        }
        // Memory that has been freed takes no damage, but the launch has had its effects, and can no longer be refused.
        let call = format!("kernel `{}`", self.kernel.name());
        let damaged =
            unwritten.values().filter(|runs| stream.break_off(runs, &call, &error).is_ok());
        if damaged.count() == 0 {
            shared.scheduler.report_later(stream.timeline(), broke_off(&call, &error));
        }
        Ok(())
    }

    /// A build of the kernel that answers the work-item functions for the whole grid. `None` if it asks none.
    fn kernel_for_pieces(&self, analysis: &Analysis) -> Result<Option<Kernel>> {
        let Some(read) = analysis.read.as_ref().ok().filter(|read| read.sees_whole_grid()) else {
            return Ok(None);
        };
        let source = read.source_for_pieces(&analysis.source).map_err(Error::unsupported);
        let built = source.and_then(|source| {
            self.kernel.device().compile(&source, &analysis.options, self.kernel.name())
        });
        built
            .map(Some)
            .map_err(|error| error.context("it is too large, and cannot be built to run in pieces"))
    }

    fn queue_piece(
        &self,
        variant: Option<&Kernel>,
        whole: &vaddr_clc::Grid,
        Piece { items, operands, .. }: &Piece,
    ) -> Result<()> {
        let sizes = |of: &dyn Fn(usize) -> u64| {
            Vec::from_iter((0..whole.dimensions).map(|it| of(it) as usize))
        };
        let mut grid = Grid::new(&sizes(&|it| len_of(&items[it])))
            .with_offset(&sizes(&|it| whole.offset[it] + items[it].start));
        if let Some(local) = whole.local {
            grid = grid.with_local(&sizes(&|it| local[it]));
        }
        let local = whole.local.unwrap_or([1; 3]);
        let first_group = std::array::from_fn(|it| items[it].start / local[it]);
        let groups = std::array::from_fn(|it| whole.global[it].div_ceil(local[it]));
        let described: WholeGrid = [first_group, groups, whole.global, whole.offset];
        let mut bound = self.bound.to_vec();
        bound.extend(variant.map(|_| BoundArg::Value(bytemuck::bytes_of(&described))));
        let kernel = variant.unwrap_or(self.kernel);
        BoundLaunch { stream: self.stream, kernel, grid: &grid, args: self.args, bound: &mut bound }
            .queue(operands)
    }

    /// Adds the largest windows to a shortage, with the reason why each is so large, and why there are no pieces.
    #[cold]
    pub fn explain_shortage(
        &self,
        error: Error,
        (report, obstacle): (Option<&Report>, Option<Obstacle>),
        operands: &[Operand],
        mappings: &[Mapping],
    ) -> Error {
        let (heap, analysis) = (&self.stream.shared().heap, self.kernel.function.analysis());
        let describe = |(position, (operand, mapping)): (usize, (&Operand, &Mapping))| {
            let (index, is_divisible) =
                (self.index_of(position), can_page_by_parts(heap, mapping.base));
            let footprint = report.and_then(|report| report.footprints.get(index));
            let cause = match (analysis.map(|it| &it.read), footprint) {
                _ if operand.reach != Reach::Allocation || !is_divisible => None,
                (Some(Ok(read)), Some(footprint)) => {
                    footprint.unknown.map(|cause| read.explain(cause))
                }
                (Some(Err(obstacle)), _) => Some(obstacle.clone()),
                _ => Some("the kernel is not in OpenCL C".to_owned()),
            };
            let operand = match footprint {
                Some(footprint) if operand.reach == Reach::Allocation => {
                    narrowed(operand, mapping, &footprint.bytes)
                }
                _ => *operand,
            };
            let (name, len_bytes) = (
                self.kernel.argument_name(index),
                len_of(&window_of(&operand, mapping, is_divisible)),
            );
            let reason = cause.map(|cause| {
                format!(", because its footprint is unknown ({cause}), so state an extent")
            });
            (
                Reverse(len_bytes),
                format!("{name} needs {len_bytes} bytes{}", reason.unwrap_or_default()),
            )
        };
        let mut windows = Vec::from_iter(operands.iter().zip(mappings).enumerate().map(describe));
        windows.sort_by_key(|(len_bytes, _)| *len_bytes);
        let mut clauses =
            Vec::from_iter(windows.into_iter().take(WINDOWS_NAMED).map(|(_, text)| text));
        clauses
            .extend(obstacle.map(|obstacle| format!("it cannot run in pieces, since {obstacle}")));
        if clauses.is_empty() { error } else { error.context(clauses.join("; ")) }
    }
}

/// The addresses of the operands that `counts`, in order, by the base of their allocation.
fn reached(
    pieces: &[Piece],
    mappings: &[Mapping],
    counts: impl Fn(&Operand) -> bool,
) -> BTreeMap<u64, Vec<Range<u64>>> {
    let mut runs = BTreeMap::<u64, RangeSet<u64>>::new();
    for (operand, mapping) in pieces.iter().flat_map(|piece| piece.operands.iter().zip(mappings)) {
        let addresses = reach_of(operand, mapping);
        if counts(operand) && !addresses.is_empty() {
            runs.entry(mapping.base).or_default().insert(addresses);
        }
    }
    runs.into_iter().map(|(base, runs)| (base, Vec::from_iter(runs))).collect()
}
