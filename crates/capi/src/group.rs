//! Collectives over the streams of several devices.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use vaddr::{Error, Group, Reduce, Result, Stream, VAddr, VPtr};

use crate::status::{array, guard, produce, release, required};
use crate::stream::{count as length, stream_of, vaddr_stream};
use crate::vaddr_t;

/// Streams on any mix of devices, which combine and spread buffers together. A collective works in place on
/// `count` elements, with one address for each of this process's streams, and is queued on them all. Every member gets the same bits.
pub struct vaddr_group(pub(crate) Group);

/// float
pub const VADDR_TYPE_F32: u32 = 0;
/// double
pub const VADDR_TYPE_F64: u32 = 1;
/// int32_t
pub const VADDR_TYPE_I32: u32 = 2;
/// int64_t
pub const VADDR_TYPE_I64: u32 = 3;
/// uint32_t
pub const VADDR_TYPE_U32: u32 = 4;
/// uint64_t
pub const VADDR_TYPE_U64: u32 = 5;
/// IEEE's half. It is combined in single precision and rounded once, on any device.
pub const VADDR_TYPE_F16: u32 = 6;
/// bfloat16, likewise.
pub const VADDR_TYPE_BF16: u32 = 7;

/// Integers wrap.
pub const VADDR_REDUCE_SUM: u32 = 0;
/// A NaN beats any number.
pub const VADDR_REDUCE_MAX: u32 = 1;
/// A NaN beats any number.
pub const VADDR_REDUCE_MIN: u32 = 2;
/// The sum over the number of members. For integers the sum wraps, and the quotient is rounded toward zero.
pub const VADDR_REDUCE_AVG: u32 = 3;

pub(crate) fn reduce_of(op: u32) -> Result<Reduce> {
    match op {
        VADDR_REDUCE_SUM => Ok(Reduce::Sum),
        VADDR_REDUCE_MAX => Ok(Reduce::Max),
        VADDR_REDUCE_MIN => Ok(Reduce::Min),
        VADDR_REDUCE_AVG => Ok(Reduce::Avg),
        _ => Err(Error::invalid(format!("{op} is no VADDR_REDUCE_*"))),
    }
}

fn typed<T>(addrs: &[vaddr_t]) -> Vec<VPtr<T>> {
    addrs.iter().map(|&addr| VAddr::new(addr).cast()).collect()
}

/// Runs a collective through a function whose outer error is a refusal of the arguments. The other processes hear of that,
/// as they do of the library's refusals.
///
/// # Safety
///
/// `addrs` has an address for each stream.
unsafe fn collective(
    group: Option<&vaddr_group>,
    addrs: *const vaddr_t,
    prepare_and_run: impl FnOnce(&Group, &[vaddr_t]) -> Result<Result<()>>,
) -> c_int {
    guard(|| {
        let vaddr_group(group) = required(group, "group")?;
        let addrs = array(addrs, group.local_ranks().len() as u64, "addrs");
        // SAFETY: the caller promises an address for each stream.
        let outcome = addrs.and_then(|addrs| prepare_and_run(group, unsafe { &*addrs }));
        outcome.inspect_err(|refusal| group.decline(refusal))?
    })
}

/// # Safety
///
/// `streams` has `count` handles, each of which is null or live.
pub(crate) unsafe fn streams_of(
    count: u32,
    streams: *const *mut vaddr_stream,
) -> Result<Vec<Stream>> {
    // SAFETY: the caller's promises are passed on.
    unsafe {
        (*array(streams, count.into(), "streams")?)
            .iter()
            .map(|stream| stream_of(stream.as_ref()).cloned())
            .collect()
    }
}

/// Evaluates `$body` with `$element` as the type that a VADDR_TYPE_* names.
macro_rules! with_type {
    ($code:expr, $element:ident => $body:expr) => {
        with_type!($code, $element => $body;
            VADDR_TYPE_F32 f32, VADDR_TYPE_F64 f64, VADDR_TYPE_I32 i32, VADDR_TYPE_I64 i64,
            VADDR_TYPE_U32 u32, VADDR_TYPE_U64 u64, VADDR_TYPE_F16 vaddr::f16, VADDR_TYPE_BF16 vaddr::bf16)
    };
    ($code:expr, $element:ident => $body:expr; $($name:ident $type:ty),*) => {
        match $code {
            $($crate::group::$name => { type $element = $type; $body })*
            other => Err(vaddr::Error::invalid(format!("{other} is no VADDR_TYPE_*"))),
        }
    };
}

/// Evaluates `$body` with `$element` as a type of that size.
macro_rules! with_size {
    ($bytes:expr, $element:ident => $body:expr) => {
        with_size!($bytes, $element => $body; 1 u8, 2 u16, 4 u32, 8 u64, 16 u128)
    };
    ($bytes:expr, $element:ident => $body:expr; $($size:literal $type:ty),*) => {
        match $bytes {
            $($size => { type $element = $type; $body })*
            other => Err(vaddr::Error::invalid(format!("an element has 1, 2, 4, 8 or 16 bytes, and not {other}"))),
        }
    };
}

pub(crate) use {with_size, with_type};

/// A member's rank is its place in `streams`. The group keeps them alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_group_create(
    count: u32,
    streams: *const *mut vaddr_stream,
    out: Option<&mut MaybeUninit<Box<vaddr_group>>>,
) -> c_int {
    produce(out, || {
        // SAFETY: the caller vouches for the array.
        Ok(Box::new(vaddr_group(Group::new(&unsafe { streams_of(count, streams) }?)?)))
    })
}

/// Releases the group without waiting. Queued work still runs, and the process then leaves the group.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_group_destroy(group: Option<Box<vaddr_group>>) -> c_int {
    release(group)
}

/// Leaves every buffer with the combination of all. `type` is a VADDR_TYPE_*, and `op` a VADDR_REDUCE_*.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_all_reduce(
    group: Option<&vaddr_group>,
    addrs: *const vaddr_t,
    count: u64,
    r#type: u32,
    op: u32,
) -> c_int {
    let run = |group: &Group, addrs: &[vaddr_t]| {
        let (len, op) = (length(count)?, reduce_of(op)?);
        with_type!(r#type, T => Ok(group.all_reduce(&typed::<T>(addrs), len, op)))
    };
    // SAFETY: the caller vouches for an address for each stream.
    unsafe { collective(group, addrs, run) }
}

/// Leaves each member's share with the combination of all, and partial results in the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_reduce_scatter(
    group: Option<&vaddr_group>,
    addrs: *const vaddr_t,
    count: u64,
    r#type: u32,
    op: u32,
) -> c_int {
    let run = |group: &Group, addrs: &[vaddr_t]| {
        let (len, op) = (length(count)?, reduce_of(op)?);
        with_type!(r#type, T => Ok(group.reduce_scatter(&typed::<T>(addrs), len, op)))
    };
    // SAFETY: the caller vouches for an address for each stream.
    unsafe { collective(group, addrs, run) }
}

/// The first of the `count` elements that are a member's share. A share ends where the next rank's starts, and the rank
/// after the last starts at `count`.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_group_share(
    group: Option<&vaddr_group>,
    rank: u32,
    count: u64,
    out: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    produce(out, || {
        Ok(required(group, "group")?.0.share(rank as usize, length(count)?).start as u64)
    })
}

/// Copies each member's share to the same place in all other buffers. An element has 1, 2, 4, 8 or 16 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_all_gather(
    group: Option<&vaddr_group>,
    addrs: *const vaddr_t,
    count: u64,
    element_bytes: u64,
) -> c_int {
    let run = |group: &Group, addrs: &[vaddr_t]| with_size!(element_bytes, T => Ok(group.all_gather(&typed::<T>(addrs), length(count)?)));
    // SAFETY: the caller vouches for an address for each stream.
    unsafe { collective(group, addrs, run) }
}

/// Copies the buffer of the member `root` to all others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_broadcast(
    group: Option<&vaddr_group>,
    addrs: *const vaddr_t,
    bytes: u64,
    root: u32,
) -> c_int {
    let run = |group: &Group, addrs: &[vaddr_t]| {
        Ok(group.broadcast(&typed::<u8>(addrs), length(bytes)?, root as usize))
    };
    // SAFETY: the caller vouches for an address for each stream.
    unsafe { collective(group, addrs, run) }
}
