//! Queues a launch whose arguments have been checked.

use std::ops::Range;

use smallvec::SmallVec;
use vaddr_clc::Argument;

use super::kernel::Kernel;
use super::operand::{Operand, narrowed, reach_of};
use super::stream::Stream;
use super::submit::Submission;
use crate::addr::VAddr;
use crate::backend::{BoundArg, Place};
use crate::error::{Error, Result};
use crate::kernel::{Arg, Given, Grid, Param, ParamKind, ValueClass};
use crate::schedule::{Launch, Operation, Reach};

/// A launch with more arguments than this allocates.
pub(super) const INLINE_ARGS: usize = 64;

/// One for each pointer that is bound, and then for each indirect argument that is present.
pub(super) type Operands = SmallVec<[Operand; INLINE_ARGS]>;

/// A launch whose arguments fit its kernel. Whoever makes one vouches for it, as the caller of [`Stream::launch`] does.
pub(super) struct BoundLaunch<'a, 'b> {
    pub stream: &'a Stream,
    pub kernel: &'a Kernel,
    pub grid: &'a Grid,
    /// The kernel's own arguments, and then the indirect ones.
    pub args: &'a [Arg<'b>],
    /// One for each of the kernel's own. A pointer gets its place when the launch is queued.
    pub bound: &'a mut [BoundArg<'b>],
}

/// A table of stored pointers may have a null among them.
pub(super) fn is_absent(indirect: &Arg<'_>) -> bool {
    matches!(indirect.0, Given::Indirect { addr: VAddr::NULL, extent_bytes: None | Some(0), .. })
}

impl Kernel {
    /// An argument as errors name it.
    pub(super) fn argument_name(&self, index: usize) -> String {
        match self.params().and_then(|params| params.get(index)) {
            Some(param) => format!("argument {index} (`{}`)", param.declaration),
            None => format!("argument {index}"),
        }
    }
}

impl<'b> BoundLaunch<'_, 'b> {
    /// The positions of the pointers among the arguments, in the order of their operands.
    #[inline]
    pub fn pointers(&self) -> impl Iterator<Item = usize> {
        (0..self.bound.len()).filter(|&index| matches!(self.bound[index], BoundArg::Pointer { .. }))
    }

    /// The position of an operand among the arguments.
    pub fn index_of(&self, position: usize) -> usize {
        let indirect = (self.bound.len()..self.args.len()).filter(|&it| !is_absent(&self.args[it]));
        self.pointers().chain(indirect).nth(position).unwrap_or(self.bound.len())
    }

    pub fn blame(&self, position: usize, error: Error) -> Error {
        error.context(self.kernel.argument_name(self.index_of(position)))
    }

    /// The arguments as the analysis takes them. Floats are left out, so that a new rate needs no new analysis.
    #[inline]
    pub fn arguments(&self) -> SmallVec<[Argument<'b>; INLINE_ARGS]> {
        let params = self.kernel.params().unwrap_or_default();
        let argument = |(bound, param): (&BoundArg<'b>, &Param)| match (*bound, param.kind) {
            (_, ParamKind::Value { class: ValueClass::Float | ValueClass::BFloat, .. }) => {
                Argument::Unknown
            }
            (BoundArg::Value(bytes), _) => Argument::Value(bytes),
            (BoundArg::Null, _) => Argument::Null,
            (BoundArg::Pointer { .. } | BoundArg::Unknown(_), _) => Argument::Pointer,
            (BoundArg::Local(_) | BoundArg::Handle(_), _) => Argument::Unknown,
        };
        self.bound.iter().zip(params).map(argument).collect()
    }

    /// Queues the launch as one command.
    #[inline]
    pub fn queue(&mut self, operands: &[Operand]) -> Result<()> {
        let (stream, name) = (self.stream, self.kernel.name());
        let traced = stream.shared().heap.trace.as_ref().and_then(|_| self.footprints_of(operands));
        let (footprints, is_divisible) =
            traced.as_ref().map_or((&[][..], false), |it| (&it.0, it.1));
        let launch = &Launch { name, footprints, is_divisible };
        if stream.shared().heap.limits().guard_bytes > 0 {
            let lease = stream
                .lease_with_guards(operands, |position, error| self.blame(position, error))?;
            return stream
                .launch_guarded(lease, operands.len(), name, |it| self.enqueue(it, launch));
        }
        let mut most_bytes = u64::MAX;
        loop {
            let blame = |position, error| self.blame(position, error);
            let mut submission = stream.shared().submit(stream.timeline(), operands, blame)?;
            let Err(error) = self.enqueue(&mut submission, launch) else { return Ok(()) };
            drop(submission);
            stream.shared().yield_to_driver(error, operands, &mut most_bytes)?;
        }
    }

    /// The addresses that the kernel touches through each pointer, and whether it could run in pieces. A replay needs them,
    /// since an allocation that is whole here may be paged by parts on a smaller device.
    #[cold]
    fn footprints_of(&self, operands: &[Operand]) -> Option<(Vec<Range<u64>>, bool)> {
        let analysis = self.kernel.function.analysis()?;
        let report = analysis.report(self.grid, &self.arguments())?;
        let touched = |(index, operand): (usize, &Operand)| {
            let mapping = self.stream.shared().decode(operand).ok()?;
            let narrow = || narrowed(operand, &mapping, &report.footprints[index].bytes);
            Some(reach_of(
                &if operand.reach == Reach::Allocation { narrow() } else { *operand },
                &mapping,
            ))
        };
        let footprints = self.pointers().zip(operands).map(touched).collect::<Option<_>>()?;
        Some((footprints, analysis.read.as_ref().ok()?.check_divisible(&report).is_ok()))
    }

    /// Completes the pointers from the submission's operands, and queues the launch.
    #[inline]
    fn enqueue(&mut self, submission: &mut Submission<'_>, launch: &Launch<'_>) -> Result<()> {
        let mut uses = submission.uses().iter();
        for (bound, arg) in self.bound.iter_mut().zip(self.args) {
            if let BoundArg::Pointer { place, behind_bytes, len_bytes, shift_bytes, access } = bound
                && let (Given::Pointer { addr, .. }, Some(used)) = (&arg.0, uses.next())
            {
                let window = used.addresses();
                let nearest = addr.get().clamp(window.start, window.end);
                (*behind_bytes, *len_bytes) = (nearest - window.start, window.end - nearest);
                (*shift_bytes, *access) = (addr.get().wrapping_sub(nearest) as i64, used.access);
                place.offset = nearest - used.addr;
            }
        }
        submission.enqueue(Operation::Launch(launch), |queue, places| {
            let mut places = places.iter();
            for bound in self.bound.iter_mut() {
                if let BoundArg::Pointer { place, .. } = bound
                    && let Some(&found) = places.next()
                {
                    *place = Place { offset: found.offset + place.offset, ..found };
                }
            }
            // SAFETY: the submission checked the pointers, the kernel is this device's, its arguments fit its signature, and
            // the maker of `self` vouches for the kernel's use of them.
            unsafe { queue.launch(&**self.kernel.function, self.grid, self.bound) }
        })
    }
}
