//! Collectives over the streams of several devices.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use vaddr::{Error, Group, Reduce, Result, VAddr, VPtr};

use crate::status::{array, guard, produce, release, required};
use crate::stream::{count as length, stream_of, vaddr_stream};
use crate::vaddr_t;

/// Streams on any mix of devices, which combine and spread buffers together. A collective works in place on
/// `count` elements, with one address for each stream, and is queued on them all. Every member gets the same bits.
pub struct vaddr_group(Group);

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

/// Integers wrap.
pub const VADDR_REDUCE_SUM: u32 = 0;
/// A NaN beats any number.
pub const VADDR_REDUCE_MAX: u32 = 1;
/// A NaN beats any number.
pub const VADDR_REDUCE_MIN: u32 = 2;

fn reduce_of(op: u32) -> Result<Reduce> {
    match op {
        VADDR_REDUCE_SUM => Ok(Reduce::Sum),
        VADDR_REDUCE_MAX => Ok(Reduce::Max),
        VADDR_REDUCE_MIN => Ok(Reduce::Min),
        _ => Err(Error::invalid(format!("{op} is no VADDR_REDUCE_*"))),
    }
}

fn typed<T>(addrs: &[vaddr_t]) -> Vec<VPtr<T>> {
    addrs.iter().map(|&addr| VAddr::new(addr).cast()).collect()
}

/// # Safety
///
/// `addrs` has an address for each stream.
unsafe fn members_of(
    group: Option<&vaddr_group>,
    addrs: *const vaddr_t,
) -> Result<(&Group, &[vaddr_t])> {
    let vaddr_group(group) = required(group, "group")?;
    // SAFETY: the caller promises an address for each stream.
    Ok((group, unsafe { &*array(addrs, group.size() as u64, "addrs")? }))
}

/// Calls a method of the group that combines elements. The caller vouches for `addrs`.
macro_rules! combine {
    ($group:ident.$method:ident($addrs:ident, $count:ident, $op:ident) as $type:ident) => {
        guard(|| {
            // SAFETY: the caller vouches for an address for each stream.
            let (group, addrs) = unsafe { members_of($group, $addrs) }?;
            let (len, op) = (length($count)?, reduce_of($op)?);
            match $type {
                VADDR_TYPE_F32 => group.$method(&typed::<f32>(addrs), len, op),
                VADDR_TYPE_F64 => group.$method(&typed::<f64>(addrs), len, op),
                VADDR_TYPE_I32 => group.$method(&typed::<i32>(addrs), len, op),
                VADDR_TYPE_I64 => group.$method(&typed::<i64>(addrs), len, op),
                VADDR_TYPE_U32 => group.$method(&typed::<u32>(addrs), len, op),
                VADDR_TYPE_U64 => group.$method(&typed::<u64>(addrs), len, op),
                other => Err(Error::invalid(format!("{other} is no VADDR_TYPE_*"))),
            }
        })
    };
}

/// A member's rank is its place in `streams`. The group keeps them alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_group_create(
    count: u32,
    streams: *const *mut vaddr_stream,
    out: Option<&mut MaybeUninit<Box<vaddr_group>>>,
) -> c_int {
    produce(out, || {
        // SAFETY: the caller vouches for the array, and each handle in it is null or live.
        let streams: Result<Vec<_>> = unsafe {
            (*array(streams, count.into(), "streams")?)
                .iter()
                .map(|stream| stream_of(stream.as_ref()).cloned())
                .collect()
        };
        Ok(Box::new(vaddr_group(Group::new(&streams?)?)))
    })
}

/// Releases the group without waiting. Queued work still runs.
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
    combine!(group.all_reduce(addrs, count, op) as r#type)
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
    combine!(group.reduce_scatter(addrs, count, op) as r#type)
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
    guard(|| {
        // SAFETY: the caller vouches for an address for each stream.
        let ((group, addrs), len) = (unsafe { members_of(group, addrs) }?, length(count)?);
        match element_bytes {
            1 => group.all_gather(&typed::<u8>(addrs), len),
            2 => group.all_gather(&typed::<u16>(addrs), len),
            4 => group.all_gather(&typed::<u32>(addrs), len),
            8 => group.all_gather(&typed::<u64>(addrs), len),
            16 => group.all_gather(&typed::<u128>(addrs), len),
            other => Err(Error::invalid(format!(
                "an element has 1, 2, 4, 8 or 16 bytes, and not {other}"
            ))),
        }
    })
}

/// Copies the buffer of the member `root` to all others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_broadcast(
    group: Option<&vaddr_group>,
    addrs: *const vaddr_t,
    bytes: u64,
    root: u32,
) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for an address for each stream.
        let (group, addrs) = unsafe { members_of(group, addrs) }?;
        group.broadcast(&typed::<u8>(addrs), length(bytes)?, root as usize)
    })
}
