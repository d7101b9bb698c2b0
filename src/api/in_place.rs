//! Reads and writes bytes wherever they are now, on the device or on the host.
//!
//! A read or a fill of spilled memory always stays on the host. A call that runs by parts goes on in this way once a part finds no room on the device, because pins are in the way
//! or because the host cannot take the victims. This path moves no other memory, so it cannot run short.

use super::staging::Staging;
use super::stream::Stream;
use super::submit::Submission;
use super::transfer::Host;
use crate::addr::VAddr;
use crate::error::Result;
use crate::heap::MOST_PATTERN_BYTES;
use crate::kernel::Access;
use crate::paging::HostAccess;

impl Stream {
    /// Reads bytes that are spilled. `None` if they are not. A caller that `will_wait` may share `dst` with earlier transfers.
    ///
    /// # Safety
    ///
    /// `dst` has `len_bytes`, which only this call uses, or with `will_wait` also the stream's earlier work.
    #[inline]
    pub(super) unsafe fn read_on_host(
        &self,
        (dst, len_bytes): (*mut u8, usize),
        src: VAddr,
        will_wait: bool,
    ) -> Result<Option<Submission<'_>>> {
        if !self.shared().is_spilled(src) {
            return Ok(None);
        }
        if will_wait {
            self.shared().scheduler.drain(self.timeline())?;
        }
        // SAFETY: the caller vouches for the memory, and no work uses it now.
        let bytes = unsafe { std::slice::from_raw_parts_mut(dst, len_bytes) };
        self.shared().access_on_host(self.timeline(), src, HostAccess::Read(bytes))
    }

    /// Has a spilled allocation or segment remember a fill of all its bytes, and returns whether it does. `dst` is a multiple of
    /// the pattern's length, which is a power of two.
    #[inline]
    pub(super) fn fill_on_host(&self, dst: VAddr, pattern: &[u8], len_bytes: u64) -> Result<bool> {
        let shared = self.shared();
        let most_bytes = MOST_PATTERN_BYTES.min(shared.heap.limits.alignment as usize);
        if pattern.len() > most_bytes || !shared.is_spilled(dst) {
            return Ok(false);
        }
        shared.pager.follow_plan();
        Ok(shared
            .access_on_host(self.timeline(), dst, HostAccess::Fill(pattern, len_bytes))?
            .is_some())
    }

    /// Carries out a checked transfer, and waits for it.
    ///
    /// # Safety
    ///
    /// `host` has `len_bytes`, which only this call and the stream's earlier work use.
    pub(super) unsafe fn transfer_in_place(
        &self,
        addr: VAddr,
        host: Host,
        len_bytes: u64,
    ) -> Result<()> {
        // An earlier transfer may still be filling or reading the same host memory.
        self.shared().scheduler.drain(self.timeline())?;
        let (mut start, access) = (0, host.operand(addr, 0).access);
        for piece in self.pieces(addr, len_bytes, access) {
            let (addr, host, len) = (addr + start, host.after(start), piece.len_bytes as usize);
            start += piece.len_bytes;
            // SAFETY: the piece lies in the memory that the caller vouches for, and the stream is idle.
            let bytes = unsafe {
                match host {
                    Host::Source(src) => HostAccess::Write(std::slice::from_raw_parts(src, len)),
                    Host::Destination(dst) => {
                        HostAccess::Read(std::slice::from_raw_parts_mut(dst, len))
                    }
                }
            };
            match self.shared().access_on_host(self.timeline(), addr, bytes)? {
                Some(submission) if access == Access::Read => submission.complete_alone()?,
                Some(_) => {}
                // SAFETY: as above, and the transfer ends here.
                None => self.complete_alone(&unsafe { self.start_one(addr, host, len, true) }?)?,
            }
        }
        Ok(())
    }

    /// Carries out a checked copy from the device of `from`, through the host.
    pub(super) fn copy_in_place(
        &self,
        dst: VAddr,
        (from, src): (&Stream, VAddr),
        len_bytes: u64,
    ) -> Result<()> {
        let staging = Staging::new(&self.shared().staging, len_bytes)?;
        // SAFETY: the staging memory is this long, and is this call's own.
        unsafe {
            from.transfer_in_place(src, Host::Destination(staging.as_mut_ptr()), len_bytes)?;
            self.transfer_in_place(dst, Host::Source(staging.as_mut_ptr()), len_bytes)
        }
    }
}
