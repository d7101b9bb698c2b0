//! Applies a kernel's analysis to a launch: finds its windows, and checks the accesses that the signature does not show.

use std::ops::Range;

use vaddr_clc::{Footprint, Report};

use super::bound_launch::BoundLaunch;
use super::operand::{Operand, reach_of};
use super::submit::Resident;
use crate::addr::VAddr;
use crate::backend::BoundArg;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{Access, Analysis, Arg, Given};
use crate::schedule::Reach;
use crate::space::Mapping;

fn stated_access(arg: &Arg<'_>) -> Option<Access> {
    if let Given::Pointer { access, .. } = arg.0 { access } else { None }
}

impl<'a> BoundLaunch<'a, '_> {
    /// Gives each pointer the access that the source shows. Returns whether the launch's own values must be looked at.
    #[inline]
    pub fn apply_uses(&self, analysis: &Analysis, operands: &mut [Operand]) -> bool {
        let limits = self.stream.shared().heap.limits();
        let mut needs_check =
            limits.guard_bytes > 0 || analysis.handles_pointers && !limits.has_real_pointers;
        for (index, operand) in self.pointers().zip(operands) {
            let used = &analysis.uses[index];
            match stated_access(&self.args[index]) {
                None => operand.access = used.access,
                Some(access) => needs_check |= used.shows_write && !access.writes(),
            }
            needs_check |=
                used.cast_alignment > 1 && !self.is_aligned(operand, used.cast_alignment);
        }
        needs_check
    }

    fn is_aligned(&self, operand: &Operand, alignment: u64) -> bool {
        self.stream.shared().decode_lock_free(&Operand { alignment, ..*operand }).is_some()
    }

    /// Refuses a launch that would go wrong, and corrects a stated read of memory that the kernel writes.
    #[cold]
    pub fn check(
        &self,
        analysis: &Analysis,
        report: Option<&Report>,
        operands: &mut [Operand],
        mappings: &[Mapping],
    ) -> Result<()> {
        let limits = self.stream.shared().heap.limits();
        if !limits.has_real_pointers {
            self.refuse_stored_pointers(analysis, report)?;
        }
        let (Ok(read), Some(report)) = (&analysis.read, report) else { return Ok(()) };
        for (position, index) in self.pointers().enumerate() {
            let (operand, footprint) = (&mut operands[position], &report.footprints[index]);
            if footprint.writes && !operand.access.writes() {
                operand.access = Access::ReadWrite;
            }
            if let Some(misfit) = footprint.misfit(operand.position_in(&mappings[position])) {
                let (base, cause) =
                    (VAddr::new(mappings[position].base), read.explain_misfit(misfit));
                let distance = operand.addr.get() - base.get();
                let message = format!(
                    "{cause}, which {} ({base} + {distance} bytes) does not suit; `vload` and `vstore` take any element",
                    operand.addr
                );
                return Err(self.blame(position, Error::new(ErrorKind::Misaligned, message)));
            }
            if limits.guard_bytes > 0
                && let Reach::Bytes(len_bytes) = operand.reach
            {
                self.check_extent(analysis, index, len_bytes, footprint)
                    .map_err(|error| self.blame(position, error))?;
            }
        }
        Ok(())
    }

    /// A null pointer leads to no stored ones, so it passes.
    fn refuse_stored_pointers(&self, analysis: &Analysis, report: Option<&Report>) -> Result<()> {
        let is_given = |index: usize| !matches!(self.bound[index], BoundArg::Null);
        let found = match (&analysis.read, report) {
            (Ok(read), Some(report)) => {
                let follow = report.follows.iter().find(|it| it.param.is_none_or(is_given));
                follow.map(|it| (it.param, read.explain_follow(it)))
            }
            (read, _) => {
                let index = (0..analysis.uses.len())
                    .find(|&it| analysis.uses[it].may_hold_pointers && is_given(it));
                index.zip(read.as_ref().err()).map(|(index, obstacle)| {
                    (
                        Some(index),
                        format!("it holds pointers, whose uses cannot be checked since {obstacle}"),
                    )
                })
            }
        };
        let Some((index, hazard)) = found else { return Ok(()) };
        let error = Error::unsupported(format!(
            "{hazard}, but a pseudo-pointer that is stored in memory or passed as a number is not decoded; open the device \
             with `pointers=real`, pass each target as a pointer, or keep the targets in one allocation, pass that, and \
             store offsets into it"
        ));
        Err(index
            .into_iter()
            .fold(error, |error, index| error.context(self.kernel.argument_name(index))))
    }

    fn check_extent(
        &self,
        analysis: &Analysis,
        index: usize,
        len_bytes: u64,
        whole: &Footprint,
    ) -> Result<()> {
        let find = || analysis.find_overrun(self.grid, &self.arguments(), index, len_bytes);
        let Some(item) = whole.exceeds(len_bytes).then(find).flatten() else { return Ok(()) };
        let (Range { start, end }, item) = (&whole.bytes, &item[..self.grid.global().len()]);
        let message = format!(
            "its stated extent is {len_bytes} bytes, but its footprint is bytes {start} to {end}, and work-item {item:?} \
             reaches outside the extent"
        );
        Err(Error::new(ErrorKind::OutOfBounds, message))
    }

    /// Pins the memory whose pointers the kernel may store, unless an earlier launch has.
    #[cold]
    pub fn pin_escaping(
        &self,
        report: &Report,
        operands: &[Operand],
        mappings: &[Mapping],
    ) -> Result<Vec<(Mapping, Resident<'a>)>> {
        let (shared, mut pinned) = (self.stream.shared(), Vec::new());
        for (position, index) in self.pointers().enumerate() {
            let (mapping, addresses) =
                (mappings[position], reach_of(&operands[position], &mappings[position]));
            if report.footprints[index].escapes && !shared.heap.is_anchored(&mapping, &addresses) {
                let operand = Operand::new(
                    VAddr::new(addresses.start),
                    addresses.end - addresses.start,
                    Access::ReadWrite,
                );
                let resident = shared.keep_resident(self.stream.timeline(), &[operand]).map_err(|error| {
                    self.blame(position, error.context("the kernel stores this pointer, so its memory must stay on the device"))
                })?;
                pinned.push((mapping, resident));
            }
        }
        Ok(pinned)
    }
}
