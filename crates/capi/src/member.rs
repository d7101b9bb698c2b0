//! A group's calls, for a thread that drives one device.

use std::ffi::c_int;

use vaddr::{Member, Result, VAddr};

use crate::group::{reduce_of, vaddr_group, with_size, with_type};
use crate::status::{array, guard, release, required};
use crate::stream::count as length;
use crate::vaddr_t;

/// One member of a group, for one thread at a time. A call returns once every member in this process has made its own and the collective is
/// queued, and all get the same outcome. Calls that differ in kind, count, type or operation fail.
pub struct vaddr_member(Member);

/// Fills `out` with a member for each of the group's streams in this process, in the order of the ranks. A member works only with the
/// others from the same call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_group_members(
    group: Option<&vaddr_group>,
    out: *mut *mut vaddr_member,
) -> c_int {
    guard(|| {
        let members = required(group, "group")?.0.members();
        array(out, members.len() as u64, "out")?;
        for (rank, member) in members.into_iter().enumerate() {
            // SAFETY: the caller vouches for a place for each stream.
            unsafe { out.add(rank).write(Box::into_raw(Box::new(vaddr_member(member)))) };
        }
        Ok(())
    })
}

/// The calls of the other members then fail, also those that are waiting. So a thread that gives up must destroy its member.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_member_destroy(member: Option<Box<vaddr_member>>) -> c_int {
    release(member)
}

/// Runs a collective through a function whose outer error is a refusal of the arguments, which the other members then get too.
fn collective(
    member: Option<&mut vaddr_member>,
    prepare_and_run: impl FnOnce(&mut Member) -> Result<Result<()>>,
) -> c_int {
    guard(|| {
        let vaddr_member(member) = required(member, "member")?;
        prepare_and_run(member).inspect_err(|refusal| member.decline(refusal))?
    })
}

/// As vaddr_all_reduce.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_member_all_reduce(
    member: Option<&mut vaddr_member>,
    addr: vaddr_t,
    count: u64,
    r#type: u32,
    op: u32,
) -> c_int {
    collective(member, |member| {
        let (len, op) = (length(count)?, reduce_of(op)?);
        with_type!(r#type, T => Ok(member.all_reduce(VAddr::new(addr).cast::<T>(), len, op)))
    })
}

/// As vaddr_reduce_scatter.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_member_reduce_scatter(
    member: Option<&mut vaddr_member>,
    addr: vaddr_t,
    count: u64,
    r#type: u32,
    op: u32,
) -> c_int {
    collective(member, |member| {
        let (len, op) = (length(count)?, reduce_of(op)?);
        with_type!(r#type, T => Ok(member.reduce_scatter(VAddr::new(addr).cast::<T>(), len, op)))
    })
}

/// As vaddr_all_gather.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_member_all_gather(
    member: Option<&mut vaddr_member>,
    addr: vaddr_t,
    count: u64,
    element_bytes: u64,
) -> c_int {
    collective(
        member,
        |member| with_size!(element_bytes, T => Ok(member.all_gather(VAddr::new(addr).cast::<T>(), length(count)?))),
    )
}

/// As vaddr_broadcast.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_member_broadcast(
    member: Option<&mut vaddr_member>,
    addr: vaddr_t,
    bytes: u64,
    root: u32,
) -> c_int {
    collective(member, |member| {
        Ok(member.broadcast(VAddr::new(addr).cast::<u8>(), length(bytes)?, root as usize))
    })
}
