//! Checks a launch's arguments against the kernel's signature, and decodes its pointers.

use smallvec::SmallVec;

use super::kernel::Kernel;
use super::operand::Operand;
use super::stream::Stream;
use super::submit::Submission;
use crate::addr::VAddr;
use crate::backend::{BoundArg, Place, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{Access, Arg, Args, Given, Grid, ParamKind, ValueClass};
use crate::schedule::Reach;

/// A launch with more arguments than this allocates.
const INLINE_ARGS: usize = 64;

type Operands = SmallVec<[Operand; INLINE_ARGS]>;

impl Stream {
    /// Queues a kernel. Pointer arguments may point anywhere inside an allocation, or be null.
    ///
    /// `args` is a tuple, such as `(n, 2.0f32, &x + 3, &y + 7)`, or a list of [`Arg`]. An empty
    /// grid is checked like any other, and then makes no driver call.
    ///
    /// On CUDA, a pointer that no open device knows is passed on as it is, unless it has a stated
    /// extent. Nothing checks or orders its use.
    ///
    /// With `guard=on` the call waits for the kernel, and the stream's next sync or read reports an overrun.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a bad grid or the wrong number, kind or size of arguments; `Misaligned`;
    /// the errors of [`Device::resolve`](crate::Device::resolve); `Foreign` for another device's
    /// kernel; or a driver failure. Nothing is queued then.
    ///
    /// # Safety
    ///
    /// The kernel must have no undefined behaviour of its own. The kernel must stay within each pointer's stated
    /// extent, or else its [region](crate::Device::set_region) or allocation, and must not write through a pointer that
    /// is `const` or was passed as a read. Handles must be valid objects of the device's context. Memory behind unknown
    /// pointers, and behind stored ones unless it is [declared](Arg::indirect), must stay valid and free of conflicting
    /// use until the kernel has ended.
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
    unsafe fn launch_args(&self, kernel: &Kernel, grid: &Grid, args: &[Arg<'_>]) -> Result<()> {
        let name = kernel.name();
        let in_kernel = |error: Error| error.context(format_args!("kernel `{name}`"));
        self.device().check_owns(kernel.device(), format_args!("kernel `{name}`"))?;
        grid.validate().map_err(in_kernel)?;
        if grid.has_offset() && !self.device().capabilities().grid_offsets {
            return Err(in_kernel(Grid::offset_refusal()));
        }
        let own = args.iter().rposition(|arg| !matches!(arg.0, Given::Indirect { .. }));
        let ((args, indirect), params) =
            (args.split_at(own.map_or(0, |last| last + 1)), kernel.params());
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

        let in_argument =
            |index: usize, error: Error| match params.and_then(|params| params.get(index)) {
                Some(param) => {
                    error.context(format_args!("argument {index} (`{}`)", param.declaration))
                }
                None => error.context(format_args!("argument {index}")),
            };
        // The list is filled in place, since moving each result in would stall on its fresh stores.
        let mut bound: SmallVec<[BoundArg<'_>; INLINE_ARGS]> = SmallVec::new();
        bound.resize(args.len(), BoundArg::Null);
        let mut operands = Operands::new();
        for (index, arg) in args.iter().enumerate() {
            let param = params.and_then(|params| params.get(index));
            let kind = param.map_or_else(|| arg.natural_kind(), |param| param.kind);
            check_pointee(arg, param.and_then(|param| param.pointee))
                .and_then(|()| self.bind(arg, kind, &mut bound[index], &mut operands))
                .map_err(|error| in_kernel(in_argument(index, error)))?;
        }
        if !indirect.is_empty() {
            self.add_indirect(indirect, &mut operands).map_err(in_kernel)?;
        }
        let blame = |position: usize, error: Error| {
            let pointers =
                (0..bound.len()).filter(|&index| matches!(bound[index], BoundArg::Pointer { .. }));
            let reached = (0..indirect.len())
                .filter(|&index| !is_absent(&indirect[index]))
                .map(|index| args.len() + index);
            in_argument(pointers.chain(reached).nth(position).unwrap_or(args.len()), error)
        };
        if grid.items() == 0 {
            self.device().check_process()?;
            let check = |(position, operand)| {
                self.shared().decode(operand).map(drop).map_err(|error| blame(position, error))
            };
            return operands.iter().enumerate().try_for_each(check).map_err(in_kernel);
        }

        if self.shared().heap.limits().guard_bytes > 0 {
            let lease = self.lease_with_guards(&operands, blame).map_err(in_kernel)?;
            // SAFETY: as below.
            let launch = |submission: &mut Submission<'_>| unsafe {
                enqueue(submission, &operands, kernel, grid, &mut bound)
            };
            return self.launch_guarded(lease, operands.len(), name, launch).map_err(in_kernel);
        }
        let mut submission =
            self.shared().submit(self.timeline(), &operands, blame).map_err(in_kernel)?;
        // SAFETY: the kernel is this device's, its arguments fit its signature, and the caller vouches for the kernel's
        // use of them.
        unsafe { enqueue(&mut submission, &operands, kernel, grid, &mut bound) }.map_err(in_kernel)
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
                &Given::Pointer { addr, extent_bytes, access, .. },
                ParamKind::Pointer { alignment, access: declared },
            ) => {
                let access: Access = access.unwrap_or(declared);
                let reach = extent_bytes.map_or(Reach::Allocation, Reach::Bytes);
                let operand = || Operand { reach, alignment, ..Operand::new(addr, 0, access) };
                if self.device().capabilities().unknown_pointers
                    && let Err(error) = self.shared().heap.decode(addr, extent_bytes.unwrap_or(0))
                {
                    bind_unknown(error, &operand())?
                } else {
                    operands.push(operand());
                    let (place, len_bytes) =
                        (Place { buffer: RawHandle(0), offset: 0 }, extent_bytes.unwrap_or(0));
                    BoundArg::Pointer { place, behind_bytes: 0, len_bytes, access }
                }
            }
            (Given::Number { bytes, len_bytes, class }, _)
                if accepts(kind, (*len_bytes).into(), *class) =>
            {
                BoundArg::Value(&bytes[..usize::from(*len_bytes)])
            }
            (Given::Size(bytes), ParamKind::Value { len_bytes, class: ValueClass::Integer }) => {
                BoundArg::Value(narrowed(bytes, len_bytes)?)
            }
            (Given::Bytes(bytes), _) if accepts(kind, bytes.len(), ValueClass::Other) => {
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

/// Completes the pointers among `args` from the submission's operands, and queues the launch.
///
/// # Safety
///
/// As [`Queue::launch`](crate::backend::Queue::launch), for all but the pointers' places.
#[inline]
unsafe fn enqueue(
    submission: &mut Submission<'_>,
    operands: &[Operand],
    kernel: &Kernel,
    grid: &Grid,
    args: &mut [BoundArg<'_>],
) -> Result<()> {
    let is_pointer = |arg: &&mut BoundArg<'_>| matches!(arg, BoundArg::Pointer { .. });
    for (arg, (operand, used)) in
        args.iter_mut().filter(is_pointer).zip(operands.iter().zip(submission.uses()))
    {
        if let (BoundArg::Pointer { place, behind_bytes, len_bytes, .. }, Reach::Allocation) =
            (arg, operand.reach)
        {
            let (addr, reached) = (operand.addr.get(), used.addresses());
            (*behind_bytes, *len_bytes) = (addr - reached.start, reached.end - addr);
            // The use of a region starts before the pointer.
            place.offset = addr - used.addr;
        }
    }
    submission.enqueue(|queue, places| {
        for (arg, &found) in args.iter_mut().filter(is_pointer).zip(places) {
            if let BoundArg::Pointer { place, .. } = arg {
                *place = Place { offset: found.offset + place.offset, ..found };
            }
        }
        // SAFETY: the submission checked the pointers, and the caller vouches for the rest.
        unsafe { queue.launch(&**kernel.function, grid, args) }
    })
}

/// Passes on a pointer that no device knows, where kernels take those. `error` says why it did not decode.
fn bind_unknown(error: Error, operand: &Operand) -> Result<BoundArg<'static>> {
    let Operand { addr, reach, alignment, .. } = *operand;
    if addr.is_pseudo() {
        Err(error.context("the device cannot decode a pseudo-pointer"))
    } else if error.kind() != ErrorKind::Unallocated {
        Err(error)
    } else if reach != Reach::Allocation {
        // Safe wrappers rest on stated extents.
        Err(error.context("an extent can be checked only in allocated or adopted memory"))
    } else if !addr.get().is_multiple_of(alignment) {
        Err(Error::new(
            ErrorKind::Misaligned,
            format!("{addr} is not aligned to {alignment} bytes"),
        ))
    } else {
        Ok(BoundArg::Unknown(addr))
    }
}

#[inline]
fn check_pointee(arg: &Arg<'_>, pointee: Option<ParamKind>) -> Result<()> {
    let (Given::Pointer { element, .. }, Some(expected)) = (arg.0, pointee) else { return Ok(()) };
    let (len_bytes, class) = (element.len_bytes.into(), element.class);
    if len_bytes <= 1 || accepts(expected, len_bytes, class) {
        return Ok(());
    }
    let found = ParamKind::Value { len_bytes: Some(len_bytes), class };
    Err(Error::invalid(format!(
        "expected a pointer to {expected}, found one to {found}; `cast` it if that is meant"
    )))
}

/// A `u64` as an integer of `len_bytes`. The parameter may be signed, so the top bit must stay clear.
fn narrowed(bytes: &[u8; 8], len_bytes: Option<usize>) -> Result<&[u8]> {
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

#[inline]
fn accepts(kind: ParamKind, given_bytes: usize, given: ValueClass) -> bool {
    let ParamKind::Value { len_bytes, class } = kind else {
        return false;
    };
    let unknown = class == ValueClass::Other || given == ValueClass::Other;
    len_bytes.is_none_or(|len_bytes| len_bytes == given_bytes) && (unknown || class == given)
}

/// A table of stored pointers may have a null among them.
fn is_absent(indirect: &Arg<'_>) -> bool {
    matches!(indirect.0, Given::Indirect { addr: VAddr::NULL, extent_bytes: None | Some(0), .. })
}
