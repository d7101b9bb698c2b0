//! Opens OpenCL devices, and makes their buffers, queues and programs.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::cl::CL_QUEUE_PROFILING_ENABLE;
use super::commands::OpenClQueue;
use super::context::{Context, create_queue};
use super::svm::PAGE_BYTES;
use super::svm_block::SvmBlock;
use super::{discover, memory, program};
use crate::backend::{
    Adopted, Backend, Buffer, Capabilities, External, HostMemory, Place, Program, Properties,
    Queue, RawHandle, Sharing, Sparse,
};
use crate::error::{Error, Result};
use crate::spec::{DeviceSpec, Options};

struct OpenClBackend(Arc<Context>);

pub(crate) fn list() -> Result<Vec<(Properties, usize)>> {
    let found = discover::all()?.iter();
    Ok(found.map(|found| (found.facts.properties.clone(), found.facts.sub_devices)).collect())
}

pub(crate) fn open(spec: &DeviceSpec) -> Result<Box<dyn Backend>> {
    let (facts, handle) = discover::open(spec.index(), spec.sub_device())?;
    Ok(Box::new(OpenClBackend(Arc::new(Context::new(
        handle,
        facts,
        &Options::with_environment(spec)?,
        None,
    )?))))
}

/// # Safety
///
/// Each handle is null, or a live OpenCL object of its kind.
pub(crate) unsafe fn adopt(
    spec: &DeviceSpec,
    context: RawHandle,
    device: RawHandle,
) -> Result<Box<dyn Backend>> {
    let options = Options::with_environment(spec)?;
    // SAFETY: the caller's promises are passed on.
    Ok(Box::new(OpenClBackend(Arc::new(unsafe {
        super::adopt::context(&options, context, device)
    }?))))
}

// SAFETY: queues are in order, and the driver keeps commands to their ranges. Waits fall back on other means until the
// work has ended or the driver no longer knows the device. The bytes that the driver writes to host memory are
// initialised as far as Rust can tell. Host memory holds its context, and so does a block of SVM, which is aligned and
// allocated with its gap.
unsafe impl Backend for OpenClBackend {
    fn properties(&self) -> Properties {
        let raw_context = RawHandle::from_ptr(self.0.handle.0);
        let free_memory_bytes = self.0.facts.free_memory_bytes();
        Properties { raw_context, free_memory_bytes, ..self.0.facts.properties.clone() }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            sharing: if self.0.svm.is_some() { Sharing::Bytes } else { Sharing::SubBuffers },
            numbered_submissions: true,
            foreign_fences: true,
            timed_fences: true,
            callbacks: true,
            grid_offsets: true,
            whole_buffer_handles: self.0.svm.is_some(),
            ..Capabilities::default()
        }
    }

    unsafe fn create_sub_buffer(
        &self,
        buffer: RawHandle,
        bytes: Range<u64>,
    ) -> Result<Box<dyn Buffer>> {
        // SAFETY: the caller's promises are passed on.
        Ok(Box::new(unsafe { memory::sub_buffer(buffer, bytes) }?))
    }

    fn shares_memory_with(&self, other: &dyn Backend) -> bool {
        (other as &dyn Any).downcast_ref::<Self>().is_some_and(|other| {
            other.0.handle.0 == self.0.handle.0 && other.0.svm.is_some() == self.0.svm.is_some()
        })
    }

    fn create_buffer(&self, len_bytes: u64) -> Result<Box<dyn Buffer>> {
        Ok(match self.0.svm {
            Some(_) => Box::new(SvmBlock::new(&self.0, len_bytes)?),
            None => Box::new(self.0.create_committed_buffer(len_bytes as usize)?),
        })
    }

    fn create_sparse_buffer(&self, len_bytes: u64) -> Result<Sparse> {
        let buffer = Box::new(SvmBlock::sparse(&self.0, len_bytes)?);
        Ok(Sparse { buffer, page_bytes: PAGE_BYTES, is_readable: false })
    }

    fn lend(&self, place: Place) -> Place {
        self.0.in_buffer(place)
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        let handle = create_queue(&self.0.handle, &self.0.facts, 0)?;
        Ok(Box::new(OpenClQueue::new(self.0.clone(), handle, false)))
    }

    fn create_timed_queue(&self) -> Result<Box<dyn Queue>> {
        let handle = create_queue(&self.0.handle, &self.0.facts, CL_QUEUE_PROFILING_ENABLE)?;
        let mut queue = OpenClQueue::new(self.0.clone(), handle, false);
        queue.has_profiling = true;
        Ok(Box::new(queue))
    }

    fn create_host_memory(&self, len_bytes: usize) -> Result<Option<Box<dyn HostMemory>>> {
        if len_bytes as u64 > self.0.facts.properties.max_buffer_bytes {
            return Ok(None);
        }
        Ok(Some(Box::new(memory::Mapped::new(self.0.clone(), len_bytes)?)))
    }

    unsafe fn adopt_buffer(&self, memory: External) -> Result<Adopted> {
        match memory {
            // SAFETY: the caller's promises are passed on.
            External::ClMem(buffer) => unsafe { self.0.adopt_buffer(buffer) },
            _ => Err(Error::unsupported(
                "an OpenCL device adopts a cl_mem; host memory needs the cpu device",
            )),
        }
    }

    unsafe fn adopt_queue(&self, queue: RawHandle) -> Result<Box<dyn Queue>> {
        // SAFETY: the caller's promises are passed on.
        let handle = unsafe { self.0.adopt_queue(queue) }?;
        Ok(Box::new(OpenClQueue::new(self.0.clone(), handle, true)))
    }

    fn compile(&self, source: &str, options: &str) -> Result<Box<dyn Program>> {
        program::compile(self.0.clone(), source, options)
    }
}
