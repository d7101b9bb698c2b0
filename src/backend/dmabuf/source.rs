//! Where descriptors come from: a DMA heap, udmabuf or a plain memfd.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::retry_on_intr;

use super::errno::failed;
use super::ioctl;
use crate::error::{Error, ErrorKind, Result};

/// The names that kernels and device trees give the default CMA heap.
const CMA_HEAPS: [&str; 4] = ["default_cma_region", "linux,cma", "reserved", "default-pool"];

/// Where a `dmabuf` device gets its memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The DMA heap of this name under `/dev/dma_heap`.
    Heap(String),
    /// Ordinary pages that `/dev/udmabuf` wraps as a DMA-BUF.
    Udmabuf,
    /// A plain memfd. Other processes can map it, but no driver can import it.
    Memfd,
}

impl Source {
    /// Whether each buffer is known to be physically contiguous, as those of a CMA heap are.
    pub fn is_contiguous(&self) -> bool {
        let Self::Heap(name) = self else { return false };
        CMA_HEAPS.contains(&name.as_str()) || Path::new("/sys/kernel/mm/cma").join(name).is_dir()
    }

    /// The sources to try when none is named, best first.
    pub(super) fn ranked() -> impl Iterator<Item = Self> {
        let heaps = CMA_HEAPS.into_iter().chain(["system"]).map(|name| Self::Heap(name.into()));
        heaps.chain([Self::Udmabuf, Self::Memfd])
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Heap(name) => write!(f, "DMA heap {name}"),
            Self::Udmabuf => f.write_str("udmabuf"),
            Self::Memfd => f.write_str("memfd"),
        }
    }
}

/// An open source.
pub(super) struct Supplier {
    pub source: Source,
    node: Option<OwnedFd>,
}

impl Supplier {
    /// Makes one page too, since a node may open and still refuse.
    pub fn open(source: Source) -> Result<Self> {
        let path = match &source {
            Source::Heap(name) => Some(format!("/dev/dma_heap/{name}")),
            Source::Udmabuf => Some("/dev/udmabuf".to_owned()),
            Source::Memfd => None,
        };
        let open = |path: String| {
            fs::open(&path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
                .map_err(|errno| Error::no_device(format!("{path}: {errno}")))
        };
        let supplier = Self { source, node: path.map(open).transpose()? };
        match supplier.create(1) {
            // A heap that is full now is still the right one.
            Err(error) if error.kind() != ErrorKind::OutOfMemory => {
                Err(Error::no_device(format!("{}: {error}", supplier.source)))
            }
            _ => Ok(supplier),
        }
    }

    /// The largest buffer that the source itself allows.
    pub fn max_buffer_bytes(&self) -> u64 {
        if self.source != Source::Udmabuf {
            return u64::MAX;
        }
        let limit = std::fs::read_to_string("/sys/module/udmabuf/parameters/size_limit_mb").ok();
        limit.and_then(|text| text.trim().parse::<u32>().ok()).map_or(64, u64::from) << 20
    }

    /// A zeroed buffer of whole pages, committed now. `len_bytes` is within the device's limit.
    pub fn create(&self, len_bytes: u64) -> Result<OwnedFd> {
        let len_bytes = len_bytes.next_multiple_of(rustix::param::page_size() as u64);
        match (&self.source, &self.node) {
            (Source::Heap(_), Some(heap)) => ioctl::allocate_from_heap(heap.as_fd(), len_bytes)
                .map_err(failed("DMA_HEAP_IOCTL_ALLOC")),
            (_, Some(udmabuf)) => {
                ioctl::wrap_memfd(udmabuf.as_fd(), sealed_memfd(len_bytes)?.as_fd(), len_bytes)
                    .map_err(failed("UDMABUF_CREATE"))
            }
            (_, None) => sealed_memfd(len_bytes),
        }
    }
}

/// Sealed, so that whoever is lent the descriptor cannot make our mapping fault.
fn sealed_memfd(len_bytes: u64) -> Result<OwnedFd> {
    let memfd = fs::memfd_create("vaddr", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .map_err(failed("memfd_create"))?;
    // A signal undoes the whole call, so a long one might never end under a profiler's timer.
    const STEP_BYTES: u64 = 8 << 20;
    for start in (0..len_bytes).step_by(STEP_BYTES as usize) {
        let step_bytes = STEP_BYTES.min(len_bytes - start);
        retry_on_intr(|| fs::fallocate(&memfd, FallocateFlags::empty(), start, step_bytes))
            .map_err(failed("fallocate"))?;
    }
    fs::fcntl_add_seals(&memfd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .map_err(failed("F_ADD_SEALS"))?;
    Ok(memfd)
}
