//! A group, as each device's own thread uses it.

use std::fmt;

use super::call::{Call, Pattern};
use super::reduce::{Reduce, Reducible};
use super::rendezvous::Rendezvous;
use super::team::Team;
use crate::addr::{AsVPtr, VAddr};
use crate::api::stream::Stream;
use crate::error::{Error, ErrorKind, Result};
use crate::fork::ProcessBound;
use crate::sync::Arc;

/// A member's call, or why it makes none.
pub(super) type Offer = Result<(Call, VAddr)>;

/// One member of a [`Group`](crate::Group), with the group's calls for its own buffer.
///
/// A call returns once every member in this process has made its own, and the collective is queued. The call does not wait for the
/// devices. All members get the same outcome.
///
/// ```
/// use vaddr::{Device, Group, Reduce};
///
/// let streams = [Device::open("cpu")?.stream()?, Device::open("cpu")?.stream()?];
/// let threads = Group::new(&streams)?.members().into_iter().map(|mut member| {
///     std::thread::spawn(move || {
///         let x = member.stream().upload(&[member.rank() as i32 + 1])?;
///         member.all_reduce(&x, 1, Reduce::Sum)?;
///         member.stream().get(&x)
///     })
/// });
/// for thread in Vec::from_iter(threads) {
///     assert_eq!(thread.join().unwrap()?, 3);
/// }
/// # Ok::<(), vaddr::Error>(())
/// ```
///
/// # Errors
///
/// The errors of the group, and `InvalidInput` if the members' calls differ. Once a member has been dropped, the
/// calls of the others fail with `Execution`, also those that are waiting. So a thread that gives up must drop its
/// member. Other processes learn of that at the next call of a member here, or when the group has been dropped too.
pub struct Member {
    /// Its place among the members in this process.
    index: usize,
    team: Arc<Team>,
    rendezvous: ProcessBound<Arc<Rendezvous<Offer>>>,
}

impl Member {
    pub(super) fn new(index: usize, team: Arc<Team>, rendezvous: Arc<Rendezvous<Offer>>) -> Self {
        Self { index, team, rendezvous: ProcessBound::new(rendezvous) }
    }

    /// The member's place in the group.
    pub fn rank(&self) -> usize {
        self.team.local_ranks().start + self.index
    }

    /// The stream that it was made with.
    pub fn stream(&self) -> &Stream {
        self.team.ring.stream(self.index)
    }

    /// As [`Group::all_reduce`](crate::Group::all_reduce).
    pub fn all_reduce<T: Reducible>(
        &mut self,
        ptr: impl AsVPtr<Element = T>,
        len: usize,
        op: Reduce,
    ) -> Result<()> {
        self.meet(Call::reducing::<T>(Pattern::AllReduce, op, len), ptr)
    }

    /// As [`Group::reduce_scatter`](crate::Group::reduce_scatter).
    pub fn reduce_scatter<T: Reducible>(
        &mut self,
        ptr: impl AsVPtr<Element = T>,
        len: usize,
        op: Reduce,
    ) -> Result<()> {
        self.meet(Call::reducing::<T>(Pattern::ReduceScatter, op, len), ptr)
    }

    /// As [`Group::all_gather`](crate::Group::all_gather).
    pub fn all_gather<P: AsVPtr>(&mut self, ptr: P, len: usize) -> Result<()> {
        self.meet(Call::moving::<P::Element>(Pattern::AllGather, len), ptr)
    }

    /// As [`Group::broadcast`](crate::Group::broadcast).
    pub fn broadcast<P: AsVPtr>(&mut self, ptr: P, len: usize, root: usize) -> Result<()> {
        self.meet(Call::moving::<P::Element>(Pattern::Broadcast { root }, len), ptr)
    }

    /// As [`Group::decline`](crate::Group::decline), and the other members in this process get the error too.
    pub fn decline(&mut self, reason: &Error) {
        let reason = reason.clone().context(format_args!("member {}", self.rank()));
        // The outcome is an error, which the caller has already.
        let _ = self.attend(Err(reason));
    }

    fn meet(&mut self, call: Call, ptr: impl AsVPtr) -> Result<()> {
        self.attend(Ok((call, ptr.as_vptr().addr())))
    }

    /// The call that all offers make, and their addresses.
    fn agreed(&self, offers: Vec<Offer>) -> Result<(Call, Vec<VAddr>)> {
        let (calls, addrs): (Vec<Call>, _) = offers.into_iter().collect::<Result<_>>()?;
        let first = self.team.local_ranks().start;
        match calls.iter().position(|call| !call.agrees_with(&calls[0])) {
            Some(index) => Err(Error::invalid(format!(
                "member {first} asks for {}, and member {} for {}",
                calls[0],
                first + index,
                calls[index]
            ))),
            None => Ok((calls[0], addrs)),
        }
    }

    fn attend(&mut self, offer: Offer) -> Result<()> {
        self.stream().device().check_process()?;
        let outcome = self.rendezvous.attend(self.index, offer, |offers| {
            let (call, addrs) =
                self.agreed(offers).inspect_err(|error| self.team.decline(error))?;
            self.team.run(&call, &addrs)
        });
        outcome.unwrap_or_else(|absent| {
            // The other processes would wait for this one for ever.
            self.team.leave();
            let rank = self.team.local_ranks().start + absent;
            Err(Error::new(
                ErrorKind::Execution,
                format!("member {rank} of the group has been dropped"),
            ))
        })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.stream().device().check_process().is_ok() {
            self.rendezvous.leave(self.index);
        }
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Member").field("rank", &self.rank()).field("stream", self.stream()).finish()
    }
}
