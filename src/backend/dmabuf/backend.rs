//! The `dmabuf` kind: its options, and buffers whose handles are file descriptors.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::errno::failed;
use super::mapping::{Mapped, Mappings};
use super::queue::DmabufQueue;
use super::source::{Source, Supplier};
use crate::backend::cpu::{CpuQueue, Workers, queue_capabilities};
use crate::backend::profile::Profile;
use crate::backend::{
    Addressing, Adopted, Backend, Buffer, Capabilities, External, Properties, Queue, RawHandle,
};
use crate::error::{Error, Result};
use crate::kernel::Access;
use crate::spec::{DeviceSpec, parse_switch};

pub(crate) const OPTIONS: &[&str] = &["source", "heap", "contiguous", "profile"];

pub(crate) struct DmabufBackend {
    supplier: Supplier,
    profile: Option<Profile>,
    mappings: Arc<Mappings>,
    workers: Arc<Workers>,
}

struct DmabufBuffer {
    mapped: Arc<Mapped>,
    mappings: Arc<Mappings>,
}

pub(crate) fn list() -> Result<Vec<(Properties, usize)>> {
    Ok(vec![(open(&"dmabuf".parse()?)?.properties(), 0)])
}

pub(crate) fn open(spec: &DeviceSpec) -> Result<Box<dyn Backend>> {
    let mut spec = spec.clone();
    let profile = spec.take_option("profile").map(|name| Profile::named(&name)).transpose()?;
    let contiguous = spec.take_option("contiguous").map(|switch| parse_switch(&switch));
    let contiguous = contiguous.transpose().map_err(|error| error.context("`contiguous`"))?;
    let candidates = candidates(spec.take_option("source"), spec.take_option("heap"))?;
    if (spec.index(), spec.sub_device()) != (0, None) {
        return Err(Error::no_device(
            "the only DMA-BUF device is dmabuf:0; `heap=NAME` chooses a heap",
        ));
    }
    let supplier = first_to_open(candidates, contiguous.unwrap_or(profile.is_some()))?;
    let (mappings, workers) = Default::default();
    Ok(Box::new(DmabufBackend { supplier, profile, mappings, workers }))
}

fn candidates(source: Option<String>, heap: Option<String>) -> Result<Vec<Source>> {
    let is_heap = |source: &Source| matches!(source, Source::Heap(_));
    Ok(match (source.map(|source| source.to_ascii_lowercase()).as_deref(), heap) {
        (None | Some("heap"), Some(name)) if name.is_empty() || name.contains('/') => {
            return Err(Error::invalid(format!("`heap={name}`: expected a name in /dev/dma_heap")));
        }
        // A comma would end the option.
        (None | Some("heap"), Some(name)) => vec![Source::Heap(name.replace("%2C", ","))],
        (Some(_), Some(_)) => {
            return Err(Error::invalid("`heap` needs `source=heap`, or no source"));
        }
        (None, None) => Source::ranked().collect(),
        (Some("heap"), None) => Source::ranked().filter(is_heap).collect(),
        (Some("udmabuf"), None) => vec![Source::Udmabuf],
        (Some("memfd"), None) => vec![Source::Memfd],
        (Some(other), None) => {
            return Err(Error::invalid(format!(
                "`source={other}`: expected heap, udmabuf or memfd"
            )));
        }
    })
}

fn first_to_open(mut candidates: Vec<Source>, contiguous: bool) -> Result<Supplier> {
    let mut reasons = Vec::new();
    if contiguous {
        reasons.push("contiguous memory is required, which only a CMA heap gives".to_owned());
        if let [only] = &candidates[..]
            && !only.is_contiguous()
        {
            reasons.push(format!("{only} is not known to be one, and `contiguous=off` accepts it"));
        }
        candidates.retain(Source::is_contiguous);
    }
    let mut opened = candidates.into_iter().map(Supplier::open);
    let first = opened.find_map(|tried| tried.map_err(|why| reasons.push(why.to_string())).ok());
    first.ok_or_else(|| Error::no_device(reasons.join("; ")))
}

impl DmabufBackend {
    pub fn source(&self) -> &Source {
        &self.supplier.source
    }

    /// A zeroed buffer that is the caller's own.
    pub fn create_descriptor(&self, len_bytes: u64) -> Result<OwnedFd> {
        self.supplier.create(len_bytes)
    }

    fn enter(&self, mapped: Mapped) -> Box<dyn Buffer> {
        let mapped = Arc::new(mapped);
        self.mappings.lock().insert(mapped.handle(), mapped.clone());
        Box::new(DmabufBuffer { mapped, mappings: self.mappings.clone() })
    }
}

// SAFETY: the kernel zeroes new buffers, and ours cannot shrink. Commands run in order on a CPU queue,
// and touch only their ranges.
unsafe impl Backend for DmabufBackend {
    fn properties(&self) -> Properties {
        let machine_bytes = crate::pages::host_memory_bytes().unwrap_or(u64::MAX);
        // Pages are committed at once, and Linux would kill a process sooner than refuse it the rest.
        let memory_bytes = machine_bytes / 2;
        let reach_bytes = self.profile.map_or(u64::MAX, |profile| profile.max_offset + 1);
        let mappable_bytes = memory_bytes.min(isize::MAX as u64);
        Properties {
            driver: format!("Linux {}", rustix::system::uname().release().to_string_lossy()),
            // The longest cache line on Arm: two allocations that shared one would corrupt each other.
            alignment: 128,
            max_buffer_bytes: self.supplier.max_buffer_bytes().min(mappable_bytes).min(reach_bytes),
            memory_bytes: Some(memory_bytes),
            // Descriptors and the entries of a job's table are both scarce.
            block_bytes: 8 << 20,
            power_of_two_buffers: self.profile.is_some(),
            descriptor_handles: true,
            ..Properties::new(self.supplier.source.to_string(), Addressing::Pseudo)
        }
    }

    fn capabilities(&self) -> Capabilities {
        queue_capabilities()
    }

    fn create_buffer(&self, len_bytes: u64) -> Result<Box<dyn Buffer>> {
        let mapped = Mapped::new(self.supplier.create(len_bytes)?)?;
        mapped.pointer(0, Access::Write)?;
        Ok(self.enter(mapped))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        let cpu = CpuQueue::start(&self.workers)?;
        Ok(Box::new(DmabufQueue { cpu, mappings: self.mappings.clone() }))
    }

    unsafe fn adopt_buffer(&self, memory: External) -> Result<Adopted> {
        let fd = match memory {
            // SAFETY: the caller vouches that it is open.
            External::Descriptor(fd @ 0..) => unsafe { BorrowedFd::borrow_raw(fd) },
            External::Descriptor(fd) => {
                return Err(Error::invalid(format!("{fd} is no descriptor")));
            }
            _ => return Err(Error::unsupported("a dmabuf device adopts only descriptors")),
        };
        let own = rustix::io::fcntl_dupfd_cloexec(fd, 0).map_err(failed("F_DUPFD_CLOEXEC"))?;
        let mapped = Mapped::new(own)?;
        let (root, range) = (mapped.identity, 0..mapped.len_bytes);
        Ok(Adopted::new(self.enter(mapped), root, range))
    }
}

impl Buffer for DmabufBuffer {
    fn handle(&self) -> RawHandle {
        self.mapped.handle()
    }

    fn root(&self) -> RawHandle {
        self.mapped.identity
    }
}

impl Drop for DmabufBuffer {
    fn drop(&mut self) {
        // The descriptor closes only after this, so its number cannot have been given out again.
        self.mappings.lock().remove(&self.handle());
    }
}
