//! Checks a launch's arguments against the kernel's signature, and decodes its pointers.

use smallvec::SmallVec;

use super::{Stream, position};
use crate::addr::VAddr;
use crate::backend::{BoundArg, Place, RawHandle};
use crate::device::Kernel;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{Access, Arg, Args, Given, Grid, ParamKind, ValueClass};
use crate::order::{Order, Touch};
use crate::space::BufferId;

/// A launch with more arguments than this allocates.
const INLINE_ARGS: usize = 64;

type Touches = SmallVec<[Touch; INLINE_ARGS]>;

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
    /// The kernel must have no undefined behaviour of its own. It must stay within each pointer's
    /// stated extent, or else its allocation, and must not write through a pointer that is `const`
    /// or was passed as a read. Handles must be valid objects of the device's context, and unknown
    /// pointers must stay valid until the kernel has ended.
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
        let params = kernel.params();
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

        let mut bound: SmallVec<[BoundArg<'_>; INLINE_ARGS]> = SmallVec::new();
        let mut touches = Touches::new();
        let operands = || {
            args.iter().enumerate().filter_map(|(index, arg)| {
                let (Given::Pointer { addr, access, .. }, 1..) = (arg.0, grid.items()) else {
                    return None;
                };
                let declared =
                    match params.and_then(|params| params.get(index)).map(|param| param.kind) {
                        Some(ParamKind::Pointer { access, .. }) => access,
                        _ => Access::ReadWrite,
                    };
                Some((addr, access.unwrap_or(declared)))
            })
        };
        let mut order = self.device().0.order_with(operands).map_err(in_kernel)?;
        for (index, arg) in args.iter().enumerate() {
            let param = params.and_then(|params| params.get(index));
            let kind = param.map_or_else(|| arg.natural_kind(), |param| param.kind);
            let checked = check_pointee(arg, param.and_then(|param| param.pointee));
            bound.push(checked.and_then(|()| self.bind(&order, arg, kind, &mut touches)).map_err(
                |error| {
                    in_kernel(match param {
                        Some(param) => error
                            .context(format_args!("argument {index} (`{}`)", param.declaration)),
                        None => error.context(format_args!("argument {index}")),
                    })
                },
            )?);
        }
        if grid.items() == 0 {
            return Ok(());
        }
        // SAFETY: the kernel is this backend's, its arguments were checked and decoded under this
        // lock (O1), and the caller vouches for what it does with them.
        let launch = || unsafe { self.0.queue.launch(&**kernel.function, grid, &bound) };
        if self.device().0.limits.guard_bytes > 0 {
            return self
                .launch_guarded(order, name, &touches, operands().map(|(addr, _)| addr), launch)
                .map_err(in_kernel);
        }
        order.submit(self.0.lane, &touches, launch).map_err(in_kernel)
    }

    #[inline]
    fn bind<'a>(
        &self,
        order: &Order,
        arg: &'a Arg<'_>,
        kind: ParamKind,
        touches: &mut Touches,
    ) -> Result<BoundArg<'a>> {
        match (&arg.0, kind) {
            (
                Given::Pointer { addr: VAddr::NULL, extent_bytes: None | Some(0), .. },
                ParamKind::Pointer { .. },
            ) => Ok(BoundArg::Null),
            (
                &Given::Pointer { addr, extent_bytes, access, .. },
                ParamKind::Pointer { alignment, access: declared },
            ) => self.bind_pointer(
                order,
                addr,
                extent_bytes,
                alignment,
                access.unwrap_or(declared),
                touches,
            ),
            (Given::Number { bytes, len_bytes, class }, _)
                if accepts(kind, (*len_bytes).into(), *class) =>
            {
                Ok(BoundArg::Value(&bytes[..usize::from(*len_bytes)]))
            }
            (Given::Size(bytes), ParamKind::Value { len_bytes, class: ValueClass::Integer }) => {
                narrowed(bytes, len_bytes).map(BoundArg::Value)
            }
            (Given::Bytes(bytes), _) if accepts(kind, bytes.len(), ValueClass::Other) => {
                Ok(BoundArg::Value(bytes))
            }
            (Given::Local(0), ParamKind::Local) => {
                Err(Error::invalid("local memory cannot be empty"))
            }
            (&Given::Local(len_bytes), ParamKind::Local) => Ok(BoundArg::Local(len_bytes)),
            (&Given::Handle(handle), ParamKind::Handle) => Ok(BoundArg::Handle(handle)),
            _ => Err(Error::invalid(format!("expected {kind}, found {}", arg.natural_kind()))),
        }
    }

    #[inline]
    fn bind_pointer(
        &self,
        order: &Order,
        addr: VAddr,
        extent_bytes: Option<u64>,
        alignment: u64,
        access: Access,
        touches: &mut Touches,
    ) -> Result<BoundArg<'static>> {
        let mapping = match self.device().0.heap.decode(addr, extent_bytes.unwrap_or(0)) {
            Ok(mapping) => mapping,
            Err(error) => return self.bind_unknown(error, addr, extent_bytes, alignment),
        };
        let inset = addr.get() - mapping.base;
        let place = match mapping.buffer {
            // Only with an empty grid, which launches nothing.
            BufferId::SPILLED => Place { buffer: RawHandle(0), offset: inset },
            buffer => order.place(buffer, mapping.offset_of(addr.get())),
        };
        if position(addr, place) & (alignment - 1) != 0 {
            let base = VAddr::new(mapping.base);
            let message =
                format!("{addr} ({base} + {inset} bytes) is not aligned to {alignment} bytes");
            return Err(Error::new(ErrorKind::Misaligned, message));
        }
        touches.push((mapping.buffer, access));
        let (behind_bytes, len_bytes) = match extent_bytes {
            Some(extent_bytes) => (0, extent_bytes),
            None => (inset, mapping.len_bytes - inset),
        };
        Ok(BoundArg::Pointer { place, behind_bytes, len_bytes, access })
    }

    /// `error` says why `addr` did not decode.
    fn bind_unknown(
        &self,
        error: Error,
        addr: VAddr,
        extent_bytes: Option<u64>,
        alignment: u64,
    ) -> Result<BoundArg<'static>> {
        if !self.device().properties().unknown_pointers {
            Err(error)
        } else if addr.is_pseudo() {
            Err(error.context("the device cannot decode a pseudo-pointer"))
        } else if error.kind() != ErrorKind::Unallocated {
            Err(error)
        } else if extent_bytes.is_some() {
            // Safe wrappers rest on stated extents.
            Err(error.context("an extent can be checked only in allocated or adopted memory"))
        } else if !addr.get().is_multiple_of(alignment) {
            let message = format!("{addr} is not aligned to {alignment} bytes");
            Err(Error::new(ErrorKind::Misaligned, message))
        } else {
            Ok(BoundArg::Unknown(addr))
        }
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
