//! Compiling and launching kernels.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use smallvec::SmallVec;
use vaddr::{
    Access, Arg, Error, Grid, Kernel, Param, ParamKind, RawHandle, Result, VAddr, ValueClass,
};

use crate::device::{device_of, vaddr_device};
use crate::status::{array, guard, optional_text, produce, release, required, text};
use crate::stream::{stream_of, vaddr_stream};

/// A kernel of one device.
pub struct vaddr_kernel(pub(crate) Kernel);

/// The kind that the kernel's signature declares.
pub const VADDR_ARG_AUTO: u32 = 0;
/// A value, of which only the size is checked.
pub const VADDR_ARG_SCALAR: u32 = 1;
/// __local memory; after the arguments of a CUDA C or PTX kernel, its dynamic shared memory.
pub const VADDR_ARG_LOCAL: u32 = 2;
/// A pointer that the kernel only reads through.
pub const VADDR_ARG_READ: u32 = 3;
/// A pointer that the kernel only writes through.
pub const VADDR_ARG_WRITE: u32 = 4;
/// A pointer that the kernel reads and writes through.
pub const VADDR_ARG_READ_WRITE: u32 = 5;
/// A pointer, whose access follows from the source of OpenCL C. In other kernels it is a read if it is const.
pub const VADDR_ARG_POINTER: u32 = 6;
/// An image or a sampler; `value` points at its handle.
pub const VADDR_ARG_HANDLE: u32 = 7;
/// An integer, which is refused for a floating-point parameter.
pub const VADDR_ARG_INTEGER: u32 = 8;
/// A float or a double, which is refused for an integer parameter.
pub const VADDR_ARG_FLOAT: u32 = 9;
/// A pointer through which the kernel writes all of `extent`, which must be stated, and reads nothing that it has not
/// written. If that is all of a spilled allocation, its old contents need not come back.
pub const VADDR_ARG_OVERWRITE: u32 = 10;

/// A pointer to 16-bit integers. Add one VADDR_POINTEE_* to a pointer's kind with `|`, and a launch
/// refuses the pointer if the kernel declares one to numbers of another size or class. Signedness
/// does not count, and pointers to bytes, vectors and structs fit all.
pub const VADDR_POINTEE_I16: u32 = 0x100;
/// A pointer to 32-bit integers.
pub const VADDR_POINTEE_I32: u32 = 0x200;
/// A pointer to 64-bit integers.
pub const VADDR_POINTEE_I64: u32 = 0x300;
/// A pointer to floats.
pub const VADDR_POINTEE_F32: u32 = 0x400;
/// A pointer to doubles.
pub const VADDR_POINTEE_F64: u32 = 0x500;
/// A pointer to halves. It also passes for one to 16-bit integers, and the reverse.
pub const VADDR_POINTEE_F16: u32 = 0x600;
/// A pointer to bfloat16s, likewise.
pub const VADDR_POINTEE_BF16: u32 = 0x700;

/// Add it with `|` to the kind of a pointer after the kernel's own arguments. That pointer is not passed: it declares
/// memory that the kernel reaches through a stored pointer, to order the launch by it. The flag needs real pointers.
pub const VADDR_ARG_INDIRECT: u32 = 0x10000;

/// One kernel argument.
#[repr(C)]
pub struct vaddr_arg {
    /// Points at a vaddr_t or at a scalar's bytes, or is NULL for __local memory.
    pub value: *const c_void,
    /// The size of the data that `value` points at, or of the __local memory.
    pub size: usize,
    /// One of VADDR_ARG_*. A pointer's kind, other than AUTO, may include a VADDR_POINTEE_*.
    pub kind: u32,
    /// The bytes used behind a pointer, which are then checked; or 0 if not stated.
    pub extent: u64,
}

pub(crate) fn access_of(kind: u32) -> Option<Access> {
    match kind {
        VADDR_ARG_READ => Some(Access::Read),
        VADDR_ARG_WRITE => Some(Access::Write),
        VADDR_ARG_READ_WRITE => Some(Access::ReadWrite),
        _ => None,
    }
}

pub(crate) fn access_mode(kind: u32) -> Result<Access> {
    access_of(kind).ok_or_else(|| Error::invalid(format!("{kind} is no access mode")))
}

/// Splits a `kind` field into its VADDR_ARG_* and the number that its VADDR_POINTEE_* names.
/// Any other value comes back whole, for the caller to refuse.
pub(crate) fn split_kind(kind: u32) -> (u32, Option<ParamKind>) {
    let base @ (VADDR_ARG_READ..=VADDR_ARG_POINTER | VADDR_ARG_OVERWRITE) = kind & 0xff else {
        return (kind, None);
    };
    let (class, len_bytes) = match kind - base {
        VADDR_POINTEE_I16 => (ValueClass::Integer, 2),
        VADDR_POINTEE_I32 => (ValueClass::Integer, 4),
        VADDR_POINTEE_I64 => (ValueClass::Integer, 8),
        VADDR_POINTEE_F32 => (ValueClass::Float, 4),
        VADDR_POINTEE_F64 => (ValueClass::Float, 8),
        VADDR_POINTEE_F16 => (ValueClass::Float, 2),
        VADDR_POINTEE_BF16 => (ValueClass::BFloat, 2),
        _ => return (kind, None),
    };
    (base, Some(ParamKind::Value { len_bytes: Some(len_bytes), class }))
}

fn exactly<const LEN: usize>(bytes: &[u8], what: &str) -> Result<[u8; LEN]> {
    bytes.try_into().map_err(|_| {
        Error::invalid(format!("expected {what} of {LEN} bytes, found {} bytes", bytes.len()))
    })
}

impl vaddr_arg {
    /// # Safety
    ///
    /// `value` is null, or has `size` bytes.
    unsafe fn convert(&self, signature: Option<&[Param]>, index: usize) -> Result<Arg<'_>> {
        if self.is_indirect() {
            let kind @ VADDR_ARG_READ..=VADDR_ARG_POINTER =
                split_kind(self.kind - VADDR_ARG_INDIRECT).0
            else {
                return Err(Error::invalid("indirect memory needs the kind of a pointer"));
            };
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.with_kind(kind) }.map(Arg::indirect);
        }
        let param = signature.and_then(|params| params.get(index));
        let (kind, pointee) = split_kind(self.kind);
        // An `Arg` takes its pointee from a Rust type, so the launch cannot make this check for us.
        if let Some((expected, found)) = param.and_then(|param| param.pointee).zip(pointee)
            && let ParamKind::Value { len_bytes: Some(len_bytes), class } = found
            && !expected.accepts(len_bytes, class)
        {
            return Err(Error::invalid(format!(
                "expected a pointer to {expected}, found one to {found}; `cast` it if that is meant"
            )));
        }
        // An argument after the last parameter is dynamic shared memory.
        let declared = signature.map(|_| param.map_or(ParamKind::Local, |param| param.kind));
        let kind = match (kind, declared) {
            (VADDR_ARG_AUTO, None) => {
                return Err(Error::invalid("the signature is unknown, so state the kind"));
            }
            (VADDR_ARG_AUTO, Some(ParamKind::Pointer { .. })) => VADDR_ARG_POINTER,
            (VADDR_ARG_AUTO, Some(ParamKind::Local)) => VADDR_ARG_LOCAL,
            (VADDR_ARG_AUTO, Some(ParamKind::Handle)) => VADDR_ARG_HANDLE,
            (VADDR_ARG_AUTO, Some(_)) => VADDR_ARG_SCALAR,
            (kind, _) => kind,
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.with_kind(kind) }
    }

    fn is_indirect(&self) -> bool {
        self.kind & VADDR_ARG_INDIRECT != 0
    }

    /// # Safety
    ///
    /// As [`Self::convert`].
    #[inline]
    unsafe fn with_kind(&self, kind: u32) -> Result<Arg<'_>> {
        if kind == VADDR_ARG_LOCAL {
            let local = self.value.is_null().then(|| Arg::local::<u8>(self.size));
            return local.ok_or_else(|| Error::invalid("`value` must be NULL for local memory"));
        }
        // SAFETY: the caller vouches for the bytes.
        let bytes = unsafe { &*array(self.value.cast::<u8>(), self.size as u64, "value")? };
        Ok(match (kind, bytes.len()) {
            (VADDR_ARG_READ..=VADDR_ARG_POINTER, _) => {
                let addr = VAddr::new(u64::from_ne_bytes(exactly(bytes, "a vaddr_t")?));
                Arg::pointer(addr, (self.extent > 0).then_some(self.extent), access_of(kind))
            }
            (VADDR_ARG_OVERWRITE, _) => {
                let addr = VAddr::new(u64::from_ne_bytes(exactly(bytes, "a vaddr_t")?));
                if self.extent == 0 && !addr.is_null() {
                    return Err(Error::invalid("a pointer that is overwritten needs an extent"));
                }
                Arg::overwrites(addr, usize::try_from(self.extent).unwrap_or(usize::MAX))
            }
            (VADDR_ARG_HANDLE, _) => {
                Arg::handle(RawHandle(usize::from_ne_bytes(exactly(bytes, "a handle")?) as u64))
            }
            (VADDR_ARG_INTEGER, 1) => bytes[0].into(),
            (VADDR_ARG_INTEGER, 2) => u16::from_ne_bytes(exactly(bytes, "an integer")?).into(),
            (VADDR_ARG_INTEGER, 4) => u32::from_ne_bytes(exactly(bytes, "an integer")?).into(),
            (VADDR_ARG_INTEGER, _) => u64::from_ne_bytes(exactly(bytes, "an integer")?).into(),
            (VADDR_ARG_FLOAT, 4) => f32::from_ne_bytes(exactly(bytes, "a float")?).into(),
            (VADDR_ARG_FLOAT, _) => f64::from_ne_bytes(exactly(bytes, "a float")?).into(),
            (VADDR_ARG_SCALAR, _) => Arg::bytes(bytes),
            _ => return Err(Error::invalid(format!("{kind} is no kind of argument"))),
        })
    }
}

/// Compiles the kernel `name` from unmodified OpenCL C; on CUDA, from a subset of that, CUDA C or
/// PTX. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_kernel_create(
    device: Option<&vaddr_device>,
    source: *const c_char,
    options: *const c_char,
    name: *const c_char,
    out: Option<&mut MaybeUninit<Box<vaddr_kernel>>>,
) -> c_int {
    produce(out, || {
        // SAFETY: the caller vouches for the strings.
        let (source, options, name) =
            unsafe { (text(source, "source")?, optional_text(options), text(name, "name")?) };
        Ok(Box::new(vaddr_kernel(device_of(device)?.compile(
            &source,
            &options.unwrap_or_default(),
            &name,
        )?)))
    })
}

/// The most work-items in one of its groups, which can be fewer than the device allows, or 0 if it has no known limit.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_kernel_max_group_items(
    kernel: Option<&vaddr_kernel>,
    out: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    produce(out, || Ok(required(kernel, "kernel")?.0.max_group_items().unwrap_or(0)))
}

/// Releases the kernel. Launches that are already queued still run.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_kernel_destroy(kernel: Option<Box<vaddr_kernel>>) -> c_int {
    release(kernel)
}

/// Queues a kernel over `dims` (1 to 3) dimensions. `local` may be NULL, and so may `args` if `argc`
/// is 0. The arguments are checked and copied; the kernel itself must keep within its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_launch(
    stream: Option<&vaddr_stream>,
    kernel: Option<&vaddr_kernel>,
    dims: u32,
    global: *const usize,
    local: *const usize,
    argc: u32,
    args: *const vaddr_arg,
) -> c_int {
    // SAFETY: the caller's promises are passed on.
    unsafe {
        vaddr_launch_offset(stream, kernel, dims, std::ptr::null(), global, local, argc, args)
    }
}

/// As vaddr_launch, with the first work-item's global id in `offset`, which may be NULL. CUDA C and PTX have no
/// such thing, and a host function gets it from vaddr_grid_offset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_launch_offset(
    stream: Option<&vaddr_stream>,
    kernel: Option<&vaddr_kernel>,
    dims: u32,
    offset: *const usize,
    global: *const usize,
    local: *const usize,
    argc: u32,
    args: *const vaddr_arg,
) -> c_int {
    guard(|| {
        let (stream, kernel) = (stream_of(stream)?, &required(kernel, "kernel")?.0);
        let (name, params) = (kernel.name(), kernel.params());
        if !(1..=3).contains(&dims) {
            return Err(Error::invalid(format!(
                "kernel `{name}`: a grid has 1 to 3 dimensions, not {dims}"
            )));
        }
        // Dynamic shared memory and indirect memory may follow. Whether the kernel takes those is for the launch to say.
        let fits = |count| {
            // SAFETY: the caller vouches for `argc` arguments.
            let may_follow = |at| unsafe {
                (*args.add(at)).is_indirect() || at == count && (*args.add(at)).value.is_null()
            };
            argc as usize == count
                || (argc as usize > count
                    && !args.is_null()
                    && (count..argc as usize).all(may_follow))
        };
        if let Some(expected) = params.map(<[_]>::len).filter(|&count| !fits(count)) {
            return Err(Error::invalid(format!(
                "kernel `{name}`: expected {expected} arguments, found {argc}"
            )));
        }
        // SAFETY: the caller vouches for the arrays, for the arguments' values, and for the kernel.
        unsafe {
            let mut grid = Grid::new(&*array(global, dims.into(), "global")?);
            if !local.is_null() {
                grid = grid.with_local(&*array(local, dims.into(), "local")?);
            }
            if !offset.is_null() {
                grid = grid.with_offset(&*array(offset, dims.into(), "offset")?);
            }
            let mut converted: SmallVec<[Arg<'_>; 64]> = SmallVec::new();
            let args = &*array(args, argc.into(), "args")?;
            for (index, arg) in args.iter().enumerate() {
                converted.push(arg.convert(params, index).map_err(|error| {
                    let declaration = params
                        .and_then(|params| params.get(index))
                        .map_or(String::new(), |param| format!(" (`{}`)", param.declaration));
                    error.context(format_args!("kernel `{name}`: argument {index}{declaration}"))
                })?);
            }
            stream.launch(kernel, grid, &converted[..])
        }
    })
}
