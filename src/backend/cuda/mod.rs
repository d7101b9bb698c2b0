//! The CUDA backend. An address is the `CUdeviceptr` itself, and the driver is loaded at run time.

#[macro_use]
mod functions;
#[macro_use]
mod driver;
#[macro_use]
mod nvrtc_loader;

mod callbacks;
mod context;
mod geometry;
mod launch;
mod memory;
mod module;
mod nvrtc;
mod portable;
mod program;
mod ptx;
mod queue;
mod signature;
mod sparse;

use std::sync::Arc;

use crate::backend::disk_cache::DiskCache;
use crate::backend::{
    Adopted, Backend, Buffer, Capabilities, External, HostMemory, Program, Properties, Queue,
    RawHandle, Sharing, Sparse,
};
use crate::error::{Error, Result};
use crate::spec::{DeviceSpec, Options};
use context::{Context, CudaBackend, Facts};
use queue::CudaQueue;

/// Creates no context, since that takes memory on each GPU.
pub(crate) fn list() -> Result<Vec<(Properties, usize)>> {
    (0..driver::load()?.devices).map(|index| Ok((Facts::query(index)?.properties, 0))).collect()
}

pub(crate) fn open(spec: &DeviceSpec) -> Result<Box<dyn Backend>> {
    let last = driver::load()?.devices - 1;
    let absent = |reason: String| Err(Error::no_device(reason));
    match (i32::try_from(spec.index()), spec.sub_device()) {
        (_, Some(_)) => absent("a CUDA device has no sub-devices".into()),
        (Ok(index), None) if index <= last => {
            let cache = DiskCache::new(&Options::with_environment(spec)?);
            Ok(Box::new(CudaBackend(Arc::new(Context::retain(Facts::query(index)?, cache)?))))
        }
        _ => absent(format!("the last CUDA device is cuda:{last}")),
    }
}

// SAFETY: streams are in order, and the driver keeps commands to their ranges. A wait that fails falls back on waiting
// for the whole context. Buffers are aligned by the driver, and are allocated with their gap. The bytes that the driver
// writes to host memory are initialised as far as Rust can tell, and host memory holds its context.
unsafe impl Backend for CudaBackend {
    fn properties(&self) -> Properties {
        let raw_context = RawHandle::from_ptr(self.0.handle);
        Properties { raw_context, ..self.0.facts.properties.clone() }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            sharing: Sharing::Bytes,
            parallel_transfers: true,
            timed_fences: true,
            callbacks: callbacks::are_available(),
            queued_peer_calls: true,
            grid_offsets: true,
            blocking_transfers: true,
            unknown_pointers: true,
            ..Capabilities::default()
        }
    }

    fn create_buffer(&self, len_bytes: u64) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(memory::DeviceMemory::new(self.0.clone(), len_bytes)?))
    }

    fn create_sparse_buffer(&self, len_bytes: u64) -> Result<Sparse> {
        let memory = sparse::SparseMemory::new(self.0.clone(), len_bytes)?;
        Ok(Sparse { page_bytes: memory.page_bytes, buffer: Box::new(memory), is_readable: false })
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::create(self.0.clone())?))
    }

    fn create_host_memory(&self, len_bytes: usize) -> Result<Option<Box<dyn HostMemory>>> {
        Ok(Some(Box::new(memory::PageLocked::new(self.0.clone(), len_bytes)?)))
    }

    unsafe fn adopt_buffer(&self, memory: External) -> Result<Adopted> {
        match memory {
            External::Cuda { start, len_bytes } => memory::adopt(&self.0, start, len_bytes),
            _ => Err(Error::unsupported("a CUDA device adopts only device pointers")),
        }
    }

    unsafe fn adopt_queue(&self, queue: RawHandle) -> Result<Box<dyn Queue>> {
        // SAFETY: the caller's promises are passed on.
        Ok(Box::new(unsafe { CudaQueue::adopt(self.0.clone(), queue) }?))
    }

    fn compile(&self, source: &str, options: &str) -> Result<Box<dyn Program>> {
        program::compile(self.0.clone(), source, options)
    }

    fn shares_memory_with(&self, other: &dyn Backend) -> bool {
        Self::of(other).is_some()
    }
}
