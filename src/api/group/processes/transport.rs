//! The interface through which a group reaches other processes.

use crate::error::Result;

/// Carries messages between the processes of a [`Group`](crate::Group), as `MPI_Isend`, `MPI_Irecv` and `MPI_Testall` do.
///
/// The group calls it from various threads, one at a time. Messages between two processes must arrive in order. Each has the
/// length that its receiver expects, and none is empty.
///
/// Before the group drops its transport, it starts a last message to and from each process, in static memory, and does not wait for
/// those. The ones that it sends must still arrive.
///
/// An error or a panic ends the group in this process, and must leave no message under way. A transport should then end the job or
/// fail in the other processes too, since they would wait for ever. The same goes for a process that dies.
pub trait Transport: Send + 'static {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// The number of processes.
    fn size(&self) -> usize;

    /// Says why the transport cannot serve a group. The thread that creates the group then still uses it to tell the
    /// other processes.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Starts to send `bytes` to another process.
    ///
    /// # Safety
    ///
    /// `bytes` stay valid and unchanged until [`Transport::is_done`] says yes, or a call fails.
    unsafe fn send(&mut self, to: usize, bytes: *const [u8]) -> Result<()>;

    /// Starts to receive `bytes` from another process.
    ///
    /// # Safety
    ///
    /// `bytes` stay valid and unused until [`Transport::is_done`] says yes, or a call fails.
    unsafe fn receive(&mut self, from: usize, bytes: *mut [u8]) -> Result<()>;

    /// Whether every message that was started has ended. The group polls, and pauses between its calls.
    fn is_done(&mut self) -> Result<bool>;
}
