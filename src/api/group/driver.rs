//! A group, as one thread drives it.

use std::fmt;
use std::ops::Range;

use super::call::{Call, Pattern, share};
use super::member::Member;
use super::reduce::{Reduce, Reducible};
use super::rendezvous::Rendezvous;
use super::ring::Ring;
use crate::addr::AsVPtr;
use crate::api::stream::Stream;
use crate::error::Result;
use crate::sync::Arc;

/// Streams on any mix of devices, which combine and spread buffers together. Clones share it.
///
/// Each collective works in place on `len` elements, with one pointer for each stream. The collective is queued on all
/// the streams, and is ordered with other calls by the memory that it uses. Every member gets the same bits, and the
/// same on every run.
///
/// ```
/// use vaddr::{Device, Group, Reduce};
///
/// let streams = [Device::open("cpu")?.stream()?, Device::open("opencl")?.stream()?];
/// let (x, y) = (streams[0].upload(&[1.0f32, 2.0])?, streams[1].upload(&[10.0f32, 20.0])?);
/// Group::new(&streams)?.all_reduce(&[&x, &y], 2, Reduce::Sum)?;
/// assert_eq!(streams[1].read_vec(&y, 2)?, [11.0, 22.0]);
/// # Ok::<(), vaddr::Error>(())
/// ```
///
/// # Errors
///
/// A bad range on any member, ranges that overlap, a device that cannot combine the type, and a shortage of memory are refused
/// before anything is queued. After any other error the results count as the output of failed work.
#[derive(Clone)]
pub struct Group(Arc<Ring>);

impl Group {
    /// A member's rank is its place in `streams`. The group keeps up to three streams of its own on each device.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for no streams, or if a driver cannot create a queue.
    pub fn new(streams: &[Stream]) -> Result<Self> {
        Ring::new(streams).map(|ring| Self(Arc::new(ring)))
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// The elements of `len` that belong to a member in a reduce-scatter or an all-gather. The shares follow each other in
    /// the order of the ranks, and differ by at most one element. That of a rank beyond the last is empty.
    pub fn share(&self, rank: usize, len: usize) -> Range<usize> {
        share(rank, self.size(), len)
    }

    /// Leaves every buffer with the combination of all.
    pub fn all_reduce<T: Reducible>(
        &self,
        ptrs: &[impl AsVPtr<Element = T>],
        len: usize,
        op: Reduce,
    ) -> Result<()> {
        self.run(Call::reducing::<T>(Pattern::AllReduce, op, len), ptrs)
    }

    /// Leaves each member's [share](Group::share) with the combination of all. The rest of its buffer holds partial results.
    pub fn reduce_scatter<T: Reducible>(
        &self,
        ptrs: &[impl AsVPtr<Element = T>],
        len: usize,
        op: Reduce,
    ) -> Result<()> {
        self.run(Call::reducing::<T>(Pattern::ReduceScatter, op, len), ptrs)
    }

    /// Copies each member's [share](Group::share) to the same place in all other buffers.
    pub fn all_gather<P: AsVPtr>(&self, ptrs: &[P], len: usize) -> Result<()> {
        self.run(Call::moving::<P::Element>(Pattern::AllGather, len), ptrs)
    }

    /// Copies the buffer of the member `root` to all others.
    pub fn broadcast<P: AsVPtr>(&self, ptrs: &[P], len: usize, root: usize) -> Result<()> {
        self.run(Call::moving::<P::Element>(Pattern::Broadcast { root }, len), ptrs)
    }

    /// A handle for each member, in the order of the ranks, so that each device's thread can call for itself. A handle
    /// works only with the others from the same call of this method.
    pub fn members(&self) -> Vec<Member> {
        let rendezvous = Arc::new(Rendezvous::new(self.size()));
        (0..self.size()).map(|rank| Member::new(rank, self.0.clone(), rendezvous.clone())).collect()
    }

    fn run(&self, call: Call, ptrs: &[impl AsVPtr]) -> Result<()> {
        self.0.run(&call, &Vec::from_iter(ptrs.iter().map(|ptr| ptr.as_vptr().addr())))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group")
            .field(&Vec::from_iter((0..self.size()).map(|rank| self.0.stream(rank).device())))
            .finish()
    }
}
