//! The three ioctls of Linux's DMA-BUF interface, with the layouts of its UAPI headers.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode, Setter, Updater, ioctl, opcode};

use crate::kernel::Access;

#[repr(C)]
struct HeapAllocation {
    len_bytes: u64,
    fd: u32,
    fd_flags: u32,
    heap_flags: u64,
}

#[repr(C)]
struct UdmabufCreation {
    memfd: u32,
    flags: u32,
    offset: u64,
    len_bytes: u64,
}

const HEAP_ALLOCATE: Opcode = opcode::read_write::<HeapAllocation>(b'H', 0);
const UDMABUF_CREATE: Opcode = opcode::write::<UdmabufCreation>(b'u', 0x42);
const SYNC: Opcode = opcode::write::<u64>(b'b', 0);

const UDMABUF_CLOEXEC: u32 = 1;

/// `heap` is a node under `/dev/dma_heap`.
pub(super) fn allocate_from_heap(heap: BorrowedFd<'_>, len_bytes: u64) -> Result<OwnedFd> {
    let fd_flags = (OFlags::RDWR | OFlags::CLOEXEC).bits();
    retry_on_intr(|| {
        let mut request = HeapAllocation { len_bytes, fd: 0, fd_flags, heap_flags: 0 };
        // SAFETY: this is the opcode's argument, and on success `fd` is new and ours.
        unsafe {
            ioctl(heap, Updater::<HEAP_ALLOCATE, _>::new(&mut request))?;
            Ok(OwnedFd::from_raw_fd(request.fd as i32))
        }
    })
}

// SAFETY: the pointer is to the opcode's argument, which the kernel only reads.
unsafe impl Ioctl for UdmabufCreation {
    type Output = OwnedFd;
    const IS_MUTATING: bool = false;

    fn opcode(&self) -> Opcode {
        UDMABUF_CREATE
    }

    fn as_ptr(&mut self) -> *mut c_void {
        std::ptr::from_mut(self).cast()
    }

    unsafe fn output_from_ptr(fd: IoctlOutput, _: *mut c_void) -> Result<OwnedFd> {
        // SAFETY: the call has succeeded, so it returned a new descriptor.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

/// `udmabuf` is `/dev/udmabuf`, and `memfd` is sealed against shrinking.
pub(super) fn wrap_memfd(
    udmabuf: BorrowedFd<'_>,
    memfd: BorrowedFd<'_>,
    len_bytes: u64,
) -> Result<OwnedFd> {
    let memfd = memfd.as_raw_fd() as u32;
    let request = || UdmabufCreation { memfd, flags: UDMABUF_CLOEXEC, offset: 0, len_bytes };
    // SAFETY: the node is the one that this opcode is for.
    retry_on_intr(|| unsafe { ioctl(udmabuf, request()) })
}

#[derive(Clone, Copy)]
pub(super) enum Edge {
    Start = 0,
    End = 4,
}

/// Keeps the CPU's caches coherent around an access. Other files than DMA-BUFs answer `ENOTTY`.
pub(super) fn sync(buffer: BorrowedFd<'_>, edge: Edge, access: Access) -> Result<()> {
    // A write covers only a part of the buffer and of its cache lines, so it counts as a read too.
    let flags = edge as u64 | if access.writes() { 3 } else { 1 };
    loop {
        // SAFETY: the opcode takes one `u64`, and only reads it.
        match unsafe { ioctl(buffer, Setter::<SYNC, u64>::new(flags)) } {
            Err(Errno::INTR | Errno::AGAIN) => {}
            outcome => return outcome,
        }
    }
}
