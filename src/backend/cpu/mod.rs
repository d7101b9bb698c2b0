//! The CPU as a device: real pointers, a thread for each stream, and host functions as kernels.

mod batch;
mod queue;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use crate::addr::VAddr;
use crate::backend::host_block::{HostBlock, no_host_memory, release_host_pages};
use crate::backend::{
    Addressing, Adopted, Backend, Buffer, Capabilities, External, Function, KernelSupport,
    Properties, Queue, RawHandle, Sharing, Sparse,
};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{HostFunction, Param};
use crate::pages::{self, Pages};
use crate::spec::DeviceSpec;

#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) use batch::{Pointer, fill};
use queue::CpuFunction;
pub(crate) use queue::{CpuQueue, Workers};

/// A cache line, and the widest vector register.
const ALIGNMENT: usize = 64;

/// Buffers from this size on are mapped, so that their pages take no memory until they are touched.
const MAPPED_BYTES: u64 = 1 << 20;

/// The capabilities of every backend whose queues are [`CpuQueue`]s.
pub(crate) fn queue_capabilities() -> Capabilities {
    Capabilities {
        sharing: Sharing::Bytes,
        numbered_submissions: true,
        foreign_fences: true,
        callbacks: true,
        overlapping_copies: true,
        ..Capabilities::default()
    }
}

/// The backend of `cpu` devices, for a backend of your own to build on.
#[derive(Default)]
pub struct CpuBackend {
    workers: Arc<Workers>,
}

impl std::fmt::Debug for CpuBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CpuBackend").finish_non_exhaustive()
    }
}

pub(crate) fn list() -> Result<Vec<(Properties, usize)>> {
    Ok(vec![(CpuBackend::default().properties(), 0)])
}

pub(crate) fn open(spec: &DeviceSpec) -> Result<Box<dyn Backend>> {
    match (spec.index(), spec.sub_device()) {
        (0, None) => Ok(Box::new(CpuBackend::default())),
        _ => Err(Error::no_device("the only CPU device is cpu:0")),
    }
}

impl Buffer for Pages {
    fn handle(&self) -> RawHandle {
        RawHandle::from_ptr(self.start())
    }

    unsafe fn release_pages(&self, addresses: Range<u64>) -> Result<()> {
        // SAFETY: the caller vouches that they are unused pages of this private mapping.
        unsafe { release_host_pages(addresses) }
    }
}

/// The mapping of a reserved range, whose pages must read as zero even where the system cannot release them.
struct SparsePages(Pages);

impl Buffer for SparsePages {
    fn handle(&self) -> RawHandle {
        self.0.handle()
    }

    unsafe fn release_pages(&self, addresses: Range<u64>) -> Result<()> {
        let Range { start, end } = addresses;
        // SAFETY: the caller vouches that they are unused pages of this private mapping.
        unsafe {
            if self.0.release_pages(addresses).is_err() {
                RawHandle(start).as_ptr().cast::<u8>().write_bytes(0, (end - start) as usize);
            }
        }
        Ok(())
    }
}

// SAFETY: buffers are zeroed, aligned, and own the gap after their end. One thread runs each
// queue in order, and counts a command as done only after it has returned.
unsafe impl Backend for CpuBackend {
    fn properties(&self) -> Properties {
        Properties {
            driver: format!("vaddr {}", env!("CARGO_PKG_VERSION")),
            kernels: KernelSupport::Host,
            is_cpu: true,
            alignment: ALIGNMENT as u64,
            max_buffer_bytes: isize::MAX as u64,
            ..Properties::new(format!("{} host", std::env::consts::ARCH), Addressing::Real)
        }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { page_bytes: pages::page_bytes(), grid_offsets: true, ..queue_capabilities() }
    }

    fn shares_memory_with(&self, other: &dyn Backend) -> bool {
        (other as &dyn Any).is::<Self>()
    }

    fn create_buffer(&self, len_bytes: u64) -> Result<Box<dyn Buffer>> {
        if len_bytes < MAPPED_BYTES {
            return Ok(Box::new(HostBlock::new(len_bytes, ALIGNMENT)?));
        }
        let with_gap = usize::try_from(len_bytes).ok().and_then(|len| len.checked_add(ALIGNMENT));
        Ok(Box::new(with_gap.and_then(Pages::new).ok_or_else(|| no_host_memory(len_bytes))?))
    }

    fn create_sparse_buffer(&self, len_bytes: u64) -> Result<Sparse> {
        let pages =
            Pages::sparse(usize::try_from(len_bytes).unwrap_or(usize::MAX)).map_err(|error| {
                Error::new(
                    ErrorKind::OutOfMemory,
                    format!("the host has no such addresses to spare: {error}"),
                )
            })?;
        // Every system's pages are a multiple of 4 KiB.
        let page_bytes = pages::page_bytes().unwrap_or(4096);
        Ok(Sparse { buffer: Box::new(SparsePages(pages)), page_bytes, is_readable: true })
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CpuQueue::start(&self.workers)?))
    }

    unsafe fn adopt_buffer(&self, memory: External) -> Result<Adopted> {
        let External::Host { start, len_bytes } = memory else {
            return Err(Error::unsupported("the CPU adopts only host memory"));
        };
        let (end, start) = (start.addr().checked_add(len_bytes), RawHandle::from_ptr(start));
        match end {
            Some(end) if start.0 != 0 && len_bytes > 0 && !VAddr::new(start.0).is_pseudo() => {
                Ok(Adopted::borrowed(start.0..end as u64))
            }
            _ => Err(Error::invalid(format!(
                "{len_bytes} bytes at {:#x} are no host memory",
                start.0
            ))),
        }
    }

    fn host_function(&self, params: Vec<Param>, run: HostFunction) -> Result<Box<dyn Function>> {
        Ok(Box::new(CpuFunction { params, run }))
    }
}
