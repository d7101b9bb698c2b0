//! The caller's side: the counterpart of an ioctl and a poll on a real accelerator's node.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::pipe::{PipeFlags, pipe_with};
use vaddr::job::Job;

use crate::{Result, stand_in};

/// The stand-in's process. Dropping it stops it, as a reset stops hardware.
pub struct Accelerator {
    process: Child,
    socket: OwnedFd,
}

/// Readable once the job is done, and closed if the accelerator dies.
pub struct Done(OwnedFd);

impl Accelerator {
    pub fn spawn(fault: &str) -> Result<Self> {
        let (kind, flags) = (net::SocketType::SEQPACKET, net::SocketFlags::CLOEXEC);
        let (socket, theirs) = net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
        let mut command = Command::new(std::env::current_exe()?);
        Ok(Self { process: command.args([stand_in::FLAG, fault]).stdin(theirs).spawn()?, socket })
    }

    /// Sends the table and the addresses, with the table's descriptors and one to signal on.
    pub fn start(&mut self, job: &Job) -> Result<Done> {
        let (done, signal) = pipe_with(PipeFlags::CLOEXEC)?;
        let (encoded, mut descriptors) = (job.encode()?, vaddr::dmabuf::descriptors(job)?);
        descriptors.push(signal.as_fd());
        let mut space = [MaybeUninit::uninit(); stand_in::CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)), "the profile fits");
        let parts = [&encoded.table[..], bytemuck::cast_slice(&encoded.addresses)];
        net::sendmsg(
            &self.socket,
            &parts.map(IoSlice::new),
            &mut control,
            net::SendFlags::NOSIGNAL,
        )?;
        Ok(Done(done))
    }
}

impl Drop for Accelerator {
    fn drop(&mut self) {
        // The process may have ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Done {
    pub fn wait(self, time_out: Duration) -> Result<()> {
        let (mut polled, limit) = ([PollFd::new(&self.0, PollFlags::IN)], time_out.try_into()?);
        match retry_on_intr(|| poll(&mut polled, Some(&limit)))? {
            0 => Err(format!("the job timed out after {time_out:?}").into()),
            _ if polled[0].revents().contains(PollFlags::IN) => Ok(()),
            _ => Err("the accelerator died in mid-job".into()),
        }
    }
}
