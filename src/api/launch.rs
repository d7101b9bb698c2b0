//! Checks a launch's arguments against the kernel's signature, and chooses how it runs.

use smallvec::SmallVec;
use vaddr_clc::Footprint;

use super::bound_launch::{BoundLaunch, INLINE_ARGS, Operands, is_absent};
use super::kernel::Kernel;
use super::operand::{Operand, narrowed};
use super::piece_plan::joined;
use super::pieces::window_of;
use super::room::Room;
use super::stream::Stream;
use crate::addr::VAddr;
use crate::backend::{BoundArg, Place, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::len_of;
use crate::kernel::{Access, Arg, Args, Given, Grid, ParamKind, ValueClass};
use crate::schedule::Reach;
use crate::space::{Mapping, is_in_any_buffer};

impl Stream {
    /// Queues a kernel. Pointer arguments may point anywhere inside an allocation, or be null.
    ///
    /// `args` is a tuple, such as `(n, 2.0f32, &x + 3, &y + 7)`, or a list of [`Arg`]. An empty
    /// grid is checked like any other, and then makes no driver call.
    ///
    /// On CUDA, a pointer that no open device knows is passed on as it is, unless it has a stated
    /// extent. Nothing checks or orders its use.
    ///
    /// In memory that is paged by parts, a pointer's window is its stated extent, or else the bytes that the kernel's source
    /// shows it to touch, or else the whole range. A launch whose windows do not fit runs in pieces, with the same results.
    ///
    /// With `guard=on` the call waits for the kernel, and the stream's next sync or read reports an overrun.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a bad grid or the wrong number, kind or size of arguments; `Misaligned`;
    /// the errors of [`Device::resolve`](crate::Device::resolve); `Foreign` for another device's
    /// kernel; `OutOfMemory` or `TooLarge` if its windows do not fit; or a driver failure. Nothing is queued then.
    ///
    /// # Safety
    ///
    /// The kernel must have no undefined behaviour of its own. The kernel must stay within each pointer's stated
    /// extent, or else its allocation. Unless it is in OpenCL C, it must not write through a pointer that is `const`. It must
    /// not write through one that was passed as a read. Handles must be valid objects of the device's context. Memory behind
    /// unknown pointers, and behind stored ones unless it is [declared](Arg::indirect), must stay valid and free of
    /// conflicting use until the kernel has ended.
    #[inline]
    pub unsafe fn launch<'a>(
        &self,
        kernel: &Kernel,
        grid: impl Into<Grid>,
        args: impl Args<'a>,
    ) -> Result<()> {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.launch_args(kernel, &grid.into(), args.into_args().as_ref()) }
    }

    /// # Safety
    ///
    /// As [`Stream::launch`].
    unsafe fn launch_args(&self, kernel: &Kernel, grid: &Grid, all_args: &[Arg<'_>]) -> Result<()> {
        let name = kernel.name();
        let in_kernel = |error: Error| error.context(format_args!("kernel `{name}`"));
        self.device().check_owns(kernel.device(), format_args!("kernel `{name}`"))?;
        grid.validate().map_err(in_kernel)?;
        if grid.has_offset() && !self.device().capabilities().grid_offsets {
            return Err(in_kernel(Grid::offset_refusal()));
        }
        let own = all_args.iter().rposition(|arg| !matches!(arg.0, Given::Indirect { .. }));
        let ((args, indirect), params) =
            (all_args.split_at(own.map_or(0, |last| last + 1)), kernel.params());
        let has_trailing_local = |declared: usize| {
            matches!(args.get(declared..), Some([Arg(Given::Local(_))]))
                && kernel.function.takes_trailing_local()
        };
        if let Some(params) =
            params.filter(|params| params.len() != args.len() && !has_trailing_local(params.len()))
        {
            let declared: Vec<&str> = params.iter().map(|param| &*param.declaration).collect();
            let (expected, declared, found) = (params.len(), declared.join(", "), args.len());
            let message = format!("expected {expected} arguments ({declared}), found {found}");
            return Err(in_kernel(Error::invalid(message)));
        }

        // The list is filled in place, since moving each result in would stall on its fresh stores.
        let mut bound: SmallVec<[BoundArg<'_>; INLINE_ARGS]> = SmallVec::new();
        bound.resize(args.len(), BoundArg::Null);
        let mut operands = Operands::new();
        for (index, arg) in args.iter().enumerate() {
            let param = params.and_then(|params| params.get(index));
            let kind = param.map_or_else(|| arg.natural_kind(), |param| param.kind);
            check_pointee(arg, param.and_then(|param| param.pointee))
                .and_then(|()| self.bind(arg, kind, &mut bound[index], &mut operands))
                .map_err(|error| in_kernel(error.context(kernel.argument_name(index))))?;
        }
        if !indirect.is_empty() {
            self.add_indirect(indirect, &mut operands).map_err(in_kernel)?;
        }
        let mut launch =
            BoundLaunch { stream: self, kernel, grid, args: all_args, bound: &mut bound };
        launch.run(&mut operands).map_err(in_kernel)
    }

    #[inline(never)]
    fn add_indirect(&self, indirect: &[Arg<'_>], operands: &mut Operands) -> Result<()> {
        if !self.shared().heap.limits.has_real_pointers {
            return Err(Error::unsupported(format!(
                "it cannot reach memory indirectly on {}, whose pseudo-pointers are not decoded in memory; \
                 OpenCL has real ones with `pointers=real`",
                self.device()
            )));
        }
        for arg in indirect {
            if let Given::Indirect { addr, extent_bytes, access } = arg.0
                && !is_absent(arg)
            {
                let reach = extent_bytes.map_or(Reach::Allocation, Reach::Bytes);
                operands.push(Operand { reach, ..Operand::new(addr, 0, access) });
            }
        }
        Ok(())
    }

    /// Passes on a pointer that no device knows, where kernels take those. `None` if this device knows it.
    fn bind_unknown(
        &self,
        &Operand { addr, reach, alignment, .. }: &Operand,
    ) -> Result<Option<BoundArg<'static>>> {
        let is_unchecked = reach == Reach::Allocation;
        // Only an error needs the heaps, for its words.
        if !is_unchecked || addr.is_pseudo() || is_in_any_buffer(addr.get()) {
            let Err(error) = self.shared().heap.decode(addr, reach.stated_bytes()) else {
                return Ok(None);
            };
            if addr.is_pseudo() {
                return Err(error.context("the device cannot decode a pseudo-pointer"));
            } else if error.kind() != ErrorKind::Unallocated {
                return Err(error);
            } else if !is_unchecked {
                // Safe wrappers rest on stated extents.
                return Err(
                    error.context("an extent can be checked only in allocated or adopted memory")
                );
            }
        }
        if !addr.get().is_multiple_of(alignment) {
            return Err(Error::new(
                ErrorKind::Misaligned,
                format!("{addr} is not aligned to {alignment} bytes"),
            ));
        }
        Ok(Some(BoundArg::Unknown(addr)))
    }

    /// Checks an argument against its parameter. A pointer is added to `operands`, and gets its place later.
    #[inline]
    fn bind<'a>(
        &self,
        arg: &'a Arg<'_>,
        kind: ParamKind,
        bound: &mut BoundArg<'a>,
        operands: &mut Operands,
    ) -> Result<()> {
        *bound = match (&arg.0, kind) {
            (
                Given::Pointer { addr: VAddr::NULL, extent_bytes: None | Some(0), .. },
                ParamKind::Pointer { .. },
            ) => BoundArg::Null,
            (
                &Given::Pointer { addr, extent_bytes, access, is_overwritten, .. },
                ParamKind::Pointer { alignment, access: declared },
            ) => {
                let access: Access = access.unwrap_or(declared);
                let reach = extent_bytes.map_or(Reach::Allocation, Reach::Bytes);
                let operand = || Operand {
                    reach,
                    alignment,
                    is_overwritten,
                    ..Operand::new(addr, 0, access)
                };
                if self.device().capabilities().unknown_pointers
                    && self.shared().heap.decode_lock_free(addr).is_none()
                    && let Some(unknown) = self.bind_unknown(&operand())?
                {
                    unknown
                } else {
                    operands.push(operand());
                    let place = Place { buffer: RawHandle(0), offset: 0 };
                    BoundArg::Pointer {
                        place,
                        behind_bytes: 0,
                        len_bytes: 0,
                        shift_bytes: 0,
                        access,
                    }
                }
            }
            (Given::Number { bytes, len_bytes, class }, _)
                if kind.accepts((*len_bytes).into(), *class) =>
            {
                BoundArg::Value(&bytes[..usize::from(*len_bytes)])
            }
            (Given::Size(bytes), ParamKind::Value { len_bytes, class: ValueClass::Integer }) => {
                BoundArg::Value(shortened(bytes, len_bytes)?)
            }
            (Given::Bytes(bytes), _) if kind.accepts(bytes.len(), ValueClass::Other) => {
                BoundArg::Value(bytes)
            }
            (Given::Indirect { .. }, _) => {
                return Err(Error::invalid(
                    "indirect memory must follow the kernel's own arguments",
                ));
            }
            (Given::Local(0), ParamKind::Local) => {
                return Err(Error::invalid("local memory cannot be empty"));
            }
            (&Given::Local(len_bytes), ParamKind::Local) => BoundArg::Local(len_bytes),
            (&Given::Handle(handle), ParamKind::Handle) => BoundArg::Handle(handle),
            _ => {
                return Err(Error::invalid(format!(
                    "expected {kind}, found {}",
                    arg.natural_kind()
                )));
            }
        };
        Ok(())
    }
}

impl BoundLaunch<'_, '_> {
    #[inline]
    fn run(&mut self, operands: &mut [Operand]) -> Result<()> {
        let shared = self.stream.shared();
        if self.grid.items() == 0 {
            shared.heap.check_process()?;
            let check = |(position, operand)| {
                shared.decode(operand).map(drop).map_err(|error| self.blame(position, error))
            };
            return operands.iter().enumerate().try_for_each(check);
        }
        let needs_check =
            self.kernel.function.analysis().is_some_and(|it| self.apply_uses(it, operands));
        let is_range =
            |it: &Operand| shared.heap.decode_lock_free(it.addr).is_none_or(|it| it.is_reserved());
        if needs_check || shared.heap.may_have_ranges() && operands.iter().any(is_range) {
            return self.run_with_windows(operands, needs_check, None);
        }
        match self.queue(operands) {
            Err(error) if error.is_shortage() => {
                self.run_with_windows(operands, false, Some(error))
            }
            queued => queued,
        }
    }

    /// Runs a launch whose footprints may matter. `shortage` is its error if it has been tried whole.
    #[inline(never)]
    fn run_with_windows(
        &mut self,
        operands: &mut [Operand],
        needs_check: bool,
        mut shortage: Option<Error>,
    ) -> Result<()> {
        let (shared, analysis) = (self.stream.shared(), self.kernel.function.analysis());
        let (limits, mut mappings) = (shared.heap.limits(), SmallVec::<[Mapping; 16]>::new());
        shared.heap.check_process()?;
        for (position, operand) in operands.iter().enumerate() {
            let mapping =
                shared.decode_lock_free(operand).map_or_else(|| shared.decode(operand), Ok);
            mappings.push(mapping.map_err(|error| self.blame(position, error))?);
        }
        let lacks_extent = |(operand, mapping): (&Operand, &Mapping)| {
            operand.reach == Reach::Allocation && mapping.is_reserved()
        };
        let find_report = |this: &Self| analysis?.report(this.grid, &this.arguments());
        let needs_report = needs_check || operands.iter().zip(&mappings).any(lacks_extent);
        let mut report = if needs_report { find_report(self) } else { None };
        let mut escaping = Vec::new();
        if needs_check && let Some(analysis) = analysis {
            self.check(analysis, report.as_deref(), operands, &mappings)?;
            if !limits.has_real_pointers
                && let Some(report) = &report
            {
                escaping = self.pin_escaping(report, operands, &mappings)?;
            }
        }

        let mut windows = SmallVec::<[Operand; 16]>::from_slice(operands);
        // Where a page that was not committed keeps a stray write or faults, an unknown footprint commits only its region.
        // SVM would take the write, and zero the page later.
        let commits_regions =
            limits.has_real_pointers && !self.stream.device().capabilities().whole_buffer_handles;
        for (position, index) in self.pointers().enumerate() {
            let (operand, mapping) = (&operands[position], &mappings[position]);
            let footprint = report.as_ref().map(|report| &report.footprints[index]);
            let is_known = footprint.is_some_and(|it| it.unknown.is_none());
            if lacks_extent((operand, mapping)) && (is_known || !commits_regions) {
                let bytes = footprint.map_or(&Footprint::EVERYTHING, |it| &it.bytes);
                windows[position] = narrowed(operand, mapping, bytes);
            }
        }
        if shortage.is_none() && fits(&Room::of(limits), &windows, &mappings) {
            match self.queue(&windows) {
                Err(error) if error.is_shortage() => shortage = Some(error),
                queued => return queued.map(|()| shared.anchor(escaping)),
            }
        }

        report = report.or_else(|| find_report(self));
        let may_divide = limits.spills || shortage.is_none();
        let (queued, obstacle) = match analysis.zip(report.as_deref()) {
            Some((analysis, report)) if may_divide => {
                match self.plan_pieces(analysis, report, operands, &mappings) {
                    Ok(plan) => (Some(self.queue_pieces(analysis, plan, &mappings)), None),
                    Err(obstacle) => (None, Some(obstacle)),
                }
            }
            _ => (None, None),
        };
        // The room leaves a margin, so a launch that it does not hold may yet fit.
        match queued.or(shortage.map(Err)).unwrap_or_else(|| self.queue(&windows)) {
            Err(error) if error.is_shortage() => Err(self.explain_shortage(
                error,
                (report.as_deref(), obstacle),
                operands,
                &mappings,
            )),
            queued => queued.map(|()| shared.anchor(escaping)),
        }
    }
}

#[inline]
fn fits(room: &Room, operands: &[Operand], mappings: &[Mapping]) -> bool {
    let windows = || {
        operands.iter().zip(mappings).map(|(operand, it)| window_of(operand, it, it.is_reserved()))
    };
    let total_bytes = windows().fold(0u64, |sum, it| sum.saturating_add(len_of(&it)));
    room.holds([total_bytes]) || room.holds(joined(&Vec::from_iter(windows())))
}

#[inline]
fn check_pointee(arg: &Arg<'_>, pointee: Option<ParamKind>) -> Result<()> {
    let (Given::Pointer { element, .. }, Some(expected)) = (arg.0, pointee) else { return Ok(()) };
    let (len_bytes, class) = (element.len_bytes.into(), element.class);
    if len_bytes <= 1 || expected.accepts(len_bytes, class) {
        return Ok(());
    }
    let found = ParamKind::Value { len_bytes: Some(len_bytes), class };
    Err(Error::invalid(format!(
        "expected a pointer to {expected}, found one to {found}; `cast` it if that is meant"
    )))
}

/// A `u64` as an integer of `len_bytes`. The parameter may be signed, so the top bit must stay clear.
fn shortened(bytes: &[u8; 8], len_bytes: Option<usize>) -> Result<&[u8]> {
    let size = u64::from_ne_bytes(*bytes);
    match len_bytes {
        Some(len @ 1..=8) if size >> (8 * len - 1) == 0 => {
            Ok(if cfg!(target_endian = "little") { &bytes[..len] } else { &bytes[8 - len..] })
        }
        _ => {
            let kind = ParamKind::Value { len_bytes, class: ValueClass::Integer };
            Err(Error::invalid(format!(
                "the usize {size} may not fit {kind}; pass the parameter's own type"
            )))
        }
    }
}
