//! Groups that span processes, over the caller's transport.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use vaddr::{Error, ErrorKind, Group, Result, Transport};

use crate::group::{streams_of, vaddr_group};
use crate::status::{guard, optional_text, produce, required, text};
use crate::stream::vaddr_stream;

/// Carries messages between the processes of a group, as MPI_Isend, MPI_Irecv and MPI_Testall do. <vaddr/mpi.h> has one for MPI.
///
/// The group calls its functions from various threads, one at a time, and each returns 0 for success. Messages between two
/// processes must arrive in order. Each has the length that its receiver expects, which is from 1 byte to 16 MiB. A function that
/// fails must leave no message under way, and should end the job, since the other processes would wait for ever.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct vaddr_transport {
    /// The first argument of each function.
    pub context: *mut c_void,
    /// This process's number, from 0.
    pub rank: u32,
    /// The number of processes.
    pub size: u32,
    /// Null, or why the transport cannot serve a group. The creating thread then uses it only to tell the other processes.
    pub refusal: *const c_char,
    /// Starts to send.
    pub send: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            to: u32,
            bytes: *const c_void,
            len_bytes: u64,
        ) -> c_int,
    >,
    /// Starts to receive.
    pub receive: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            from: u32,
            bytes: *mut c_void,
            len_bytes: u64,
        ) -> c_int,
    >,
    /// Sets `is_done` to whether every message that was started has ended. The group polls, and pauses between its calls.
    pub test: Option<unsafe extern "C" fn(context: *mut c_void, is_done: *mut c_int) -> c_int>,
    /// The last call, or null. It should not wait. A last message to and from each process may be under way, in static memory,
    /// and those that were sent must still arrive.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

struct Foreign {
    functions: vaddr_transport,
    refusal: Option<Error>,
}

// SAFETY: the header says that the functions are called from various threads.
unsafe impl Send for Foreign {}

fn outcome(function: &str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Execution, format!("the transport's `{function}` returned {status}")))
}

impl Transport for Foreign {
    fn rank(&self) -> usize {
        self.functions.rank as usize
    }

    fn size(&self) -> usize {
        self.functions.size as usize
    }

    fn check(&self) -> Result<()> {
        self.refusal.clone().map_or(Ok(()), Err)
    }

    unsafe fn send(&mut self, to: usize, bytes: *const [u8]) -> Result<()> {
        let (send, context) = (required(self.functions.send, "send")?, self.functions.context);
        // SAFETY: the caller vouches for the bytes, and the user for the function.
        outcome("send", unsafe { send(context, to as u32, bytes.cast(), bytes.len() as u64) })
    }

    unsafe fn receive(&mut self, from: usize, bytes: *mut [u8]) -> Result<()> {
        let (receive, context) =
            (required(self.functions.receive, "receive")?, self.functions.context);
        // SAFETY: as above.
        outcome("receive", unsafe {
            receive(context, from as u32, bytes.cast(), bytes.len() as u64)
        })
    }

    fn is_done(&mut self) -> Result<bool> {
        let (test, mut is_done) = (required(self.functions.test, "test")?, 0);
        // SAFETY: the user vouches for the function.
        outcome("test", unsafe { test(self.functions.context, &mut is_done) })
            .map(|()| is_done != 0)
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: the user vouches for the function, and nothing uses the context after it.
        self.functions
            .release
            .iter()
            .for_each(|release| unsafe { release(self.functions.context) });
    }
}

/// Makes a group of the streams of several processes, each of which must call this, and waits for them. If one fails, all do.
/// Ranks count by process, and then by stream. The group takes the transport over, also if this fails.
///
/// All processes must make the same collectives in the same order, each with the addresses of its own streams. If another process
/// refuses one, asks for a different one, fails or has left, each stream reports that at its next sync or read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_group_create_with_transport(
    count: u32,
    streams: *const *mut vaddr_stream,
    transport: Option<&vaddr_transport>,
    out: Option<&mut MaybeUninit<Box<vaddr_group>>>,
) -> c_int {
    guard(|| {
        let functions = *required(transport, "transport")?;
        // SAFETY: the caller vouches for the array and for the text.
        let (streams, refusal) =
            unsafe { (streams_of(count, streams), optional_text(functions.refusal)) };
        let out = required(out, "out");
        let is_whole = required(functions.send, "send")
            .and(required(functions.receive, "receive"))
            .and(required(functions.test, "test"));
        // The other processes must hear of a bad argument too.
        let refusal = refusal.map(Error::unsupported).or(streams
            .as_ref()
            .err()
            .or(out.as_ref().err())
            .cloned());
        let transport = Foreign { functions, refusal };
        is_whole?;
        let group = Group::with_transport(&streams.unwrap_or_default(), transport)?;
        out?.write(Box::new(vaddr_group(group)));
        Ok(())
    })
}

/// The number of members, in all processes.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_group_size(
    group: Option<&vaddr_group>,
    out: Option<&mut MaybeUninit<u32>>,
) -> c_int {
    produce(out, || Ok(required(group, "group")?.0.size() as u32))
}

/// The rank of this process's first stream.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_group_first_rank(
    group: Option<&vaddr_group>,
    out: Option<&mut MaybeUninit<u32>>,
) -> c_int {
    produce(out, || Ok(required(group, "group")?.0.local_ranks().start as u32))
}

/// Stands in for a collective that this process cannot make, so that the other processes get `reason` as its error and do not wait.
/// The collectives do this themselves when they refuse their arguments.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vaddr_group_decline(
    group: Option<&vaddr_group>,
    reason: *const c_char,
) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the text.
        let reason = unsafe { text(reason, "reason") }?;
        required(group, "group").map(|group| group.0.decline(&Error::invalid(reason)))
    })
}

/// Leaves every group that spans processes, after waiting for its queued collectives, and releases its transport. Later
/// collectives of those groups fail. <vaddr/mpi.h> has MPI_Finalize call this.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_group_leave_all() -> c_int {
    guard(|| {
        Group::leave_all();
        Ok(())
    })
}
