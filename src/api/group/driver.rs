//! A group, as one thread drives it.

use std::fmt;
use std::ops::Range;

use super::call::{Call, Pattern, share};
use super::member::Member;
use super::processes::{self, Transport};
use super::reduce::{Reduce, Reducible};
use super::rendezvous::Rendezvous;
use super::team::Team;
use crate::addr::AsVPtr;
use crate::api::stream::Stream;
use crate::error::{Error, Result};
use crate::sync::Arc;

/// Streams on any mix of devices, which combine and spread buffers together. Clones share it.
///
/// Each collective works in place on `len` elements, with one pointer for each stream in this process. The collective is queued on all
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
///
/// If another process refuses a collective, asks for a different one, fails or leaves, each member's stream reports that at its
/// next sync or read.
#[derive(Clone)]
pub struct Group(Arc<Team>);

impl Group {
    /// A member's rank is its place in `streams`. The group keeps up to three streams of its own on each device.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for no streams, or if a driver cannot create a queue.
    pub fn new(streams: &[Stream]) -> Result<Self> {
        Team::new(streams).map(|team| Self(Arc::new(team)))
    }

    /// Makes a group of the streams of several processes, each of which must call this, and waits for them. Ranks count by process, and
    /// then by stream. All processes must then make the same collectives in the same order.
    ///
    /// A process leaves the group when it drops its last handle, once its queued collectives have ended.
    ///
    /// # Errors
    ///
    /// As [`Group::new`], and the errors of the transport. If one process fails, all do.
    pub fn with_transport(streams: &[Stream], transport: impl Transport) -> Result<Self> {
        Team::join(streams, Box::new(transport)).map(|team| Self(Arc::new(team)))
    }

    /// [`Group::with_transport`] on a duplicate of an MPI communicator. The process also leaves the group when it finalises MPI.
    ///
    /// # Errors
    ///
    /// `Unsupported` unless MPI was started with `Threading::Multiple`, and `InvalidInput` for an intercommunicator.
    #[cfg(feature = "mpi")]
    pub fn with_mpi(
        streams: &[Stream],
        communicator: &impl mpi::traits::Communicator,
    ) -> Result<Self> {
        if communicator.test_inter() {
            return Err(crate::Error::invalid(
                "a group cannot span an intercommunicator; merge it first",
            ));
        }
        Self::with_transport(streams, processes::Mpi::new(communicator))
    }

    /// Leaves every group that spans processes, after waiting for its queued collectives, and drops its transport. Call this before
    /// you shut down whatever your own [`Transport`] rests on. Later collectives of those groups fail.
    pub fn leave_all() {
        processes::leave_all();
    }

    /// Stands in for a collective that this process cannot make, so that the other processes get `reason` as its error and do not
    /// wait. The collectives do this themselves when they refuse their arguments. Within one process it does nothing.
    pub fn decline(&self, reason: &Error) {
        self.0.decline(reason);
    }

    /// The ranks of this process's members.
    pub fn local_ranks(&self) -> Range<usize> {
        self.0.local_ranks()
    }

    /// The number of members, in all processes.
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

    /// A handle for each member in this process, in the order of the ranks, so that each device's thread can call for itself. A handle
    /// works only with the others from the same call of this method.
    pub fn members(&self) -> Vec<Member> {
        let rendezvous = Arc::new(Rendezvous::new(self.0.ring.size()));
        (0..self.0.ring.size())
            .map(|index| Member::new(index, self.0.clone(), rendezvous.clone()))
            .collect()
    }

    fn run(&self, call: Call, ptrs: &[impl AsVPtr]) -> Result<()> {
        self.0.run(&call, &Vec::from_iter(ptrs.iter().map(|ptr| ptr.as_vptr().addr())))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group")
            .field(&Vec::from_iter(
                (0..self.0.ring.size()).map(|index| self.0.ring.stream(index).device()),
            ))
            .finish()
    }
}
