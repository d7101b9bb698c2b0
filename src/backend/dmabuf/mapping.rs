//! A descriptor with its mapping, and the bracket around the CPU's use of it.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{self, FileType};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::errno::failed;
use super::ioctl::{self, Edge};
use crate::backend::RawHandle;
use crate::error::{Error, Result};
use crate::kernel::Access;

/// A device's buffers, by descriptor.
pub(super) type Mappings = Mutex<HashMap<RawHandle, Arc<Mapped>>>;

pub(super) struct Mapped {
    fd: OwnedFd,
    /// The same for every descriptor of one buffer.
    pub identity: RawHandle,
    pub len_bytes: u64,
    is_dmabuf: bool,
    /// The mapping's first byte, or why the exporter would not map it.
    start: Result<NonNull<u8>>,
    is_writable: bool,
    /// Held for the length of a bracket.
    turn: Mutex<()>,
}

// SAFETY: a `Mapped` owns its mapping, and hands out only raw pointers.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl Mapped {
    /// Maps as much as `fd` allows: a camera's frame may be read-only, or closed to the CPU.
    pub fn new(fd: OwnedFd) -> Result<Self> {
        const DMA_BUF_MAGIC: u32 = 0x444d_4142;
        let stat = fs::fstat(&fd).map_err(failed("fstat"))?;
        let is_dmabuf = fs::fstatfs(&fd).map_err(failed("fstatfs"))?.f_type as u32 == DMA_BUF_MAGIC;
        if !is_dmabuf && FileType::from_raw_mode(stat.st_mode as _) != FileType::RegularFile {
            return Err(Error::invalid("the descriptor is neither a DMA-BUF nor a file"));
        }
        let len_bytes = stat.st_size as u64;
        if len_bytes == 0 {
            return Err(Error::invalid("the descriptor's buffer is empty"));
        }
        let map = |protection| {
            let len = usize::try_from(len_bytes).map_err(|_| Errno::NOMEM)?;
            // SAFETY: the kernel chooses the place, so nothing is replaced.
            unsafe { mm::mmap(std::ptr::null_mut(), len, protection, MapFlags::SHARED, &fd, 0) }
        };
        let writable = map(ProtFlags::READ | ProtFlags::WRITE);
        if writable == Err(Errno::NOMEM) {
            return Err(failed("mmap")(Errno::NOMEM));
        }
        let start = writable.or_else(|_| map(ProtFlags::READ)).map_err(failed("mmap"));
        #[allow(clippy::unnecessary_cast, reason = "the types differ between targets")]
        let identity = RawHandle(stat.st_ino as u64 ^ (stat.st_dev as u64).rotate_left(40));
        let start = start.map(|start| NonNull::new(start.cast()).expect("a mapping is not at 0"));
        Ok(Self {
            fd,
            identity,
            len_bytes,
            is_dmabuf,
            start,
            is_writable: writable.is_ok(),
            turn: Mutex::new(()),
        })
    }

    pub fn handle(&self) -> RawHandle {
        RawHandle(self.fd.as_raw_fd() as u64)
    }

    /// The byte at `offset`, if the CPU may use the buffer in this way.
    pub fn pointer(&self, offset: u64, access: Access) -> Result<*mut u8> {
        let start = self.start.clone().map_err(|error| error.context("the CPU cannot reach it"))?;
        if access.writes() && !self.is_writable {
            return Err(Error::unsupported("the memory was adopted from a read-only descriptor"));
        }
        Ok(start.as_ptr().wrapping_add(offset as usize))
    }

    /// Waits until no other thread has a bracket open. A plain file needs no brackets, and so no turns.
    pub fn take_turn(&self) -> Option<MutexGuard<'_, ()>> {
        self.is_dmabuf.then(|| self.turn.lock())
    }

    pub fn is_in_use(&self) -> bool {
        self.turn.is_locked()
    }

    /// Runs `work` between the two sync calls that the CPU's access needs.
    pub fn bracket(&self, access: Access, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let sync = |edge| {
            if self.is_dmabuf {
                ioctl::sync(self.fd.as_fd(), edge, access).map_err(failed("DMA_BUF_IOCTL_SYNC"))
            } else {
                Ok(())
            }
        };
        sync(Edge::Start)?;
        work().and(sync(Edge::End))
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if let Ok(start) = self.start {
            // SAFETY: this is the whole mapping of `new`, and each command holds `self` while it runs.
            let _ = unsafe { mm::munmap(start.as_ptr().cast(), self.len_bytes as usize) };
        }
    }
}
