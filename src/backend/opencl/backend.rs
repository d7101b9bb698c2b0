//! The OpenCL backend, for version 1.2 and later. The driver is loaded at run time.

mod adopt;
mod build;
mod discover;
mod exit;
mod icd;
mod launch;
mod layout;
mod loader;
mod memory;
mod program;
mod queue;
mod raw;
mod signature;

use std::ptr;
use std::sync::Arc;

use opencl3::command_queue::create_command_queue;
use opencl3::context::context::{CL_CONTEXT_PLATFORM, create_context};
use parking_lot::Mutex;

use crate::backend::{
    Adopted, Backend, Buffer, External, HostMemory, Program, Properties, Queue, RawHandle,
};
use crate::error::{Error, Result};
use crate::spec::DeviceSpec;
use discover::Facts;
use raw::{ClContext, ClDevice, ClQueue, DriverResult};

pub(crate) use adopt::adopt;

/// One device, and the context that it works in.
struct Context {
    /// For the backend's own commands, which must not wait behind a stream's. Locked for each
    /// enqueue, since PoCL's `basic` device hangs if threads share a queue.
    service: Mutex<ClQueue>,
    handle: ClContext,
    facts: Facts,
    /// A caller's sub-device lives only while it is referred to.
    _adopted_device: Option<ClDevice>,
}

impl Context {
    fn new(handle: ClContext, facts: Facts, _adopted_device: Option<ClDevice>) -> Result<Self> {
        let service = Mutex::new(create_queue(&handle, &facts)?);
        Ok(Self { service, handle, facts, _adopted_device })
    }
}

struct OpenClBackend(Arc<Context>);

pub(crate) fn list() -> Result<Vec<(Properties, usize)>> {
    let found = discover::all()?.iter();
    Ok(found.map(|found| (found.facts.properties.clone(), found.facts.sub_devices)).collect())
}

pub(crate) fn open(spec: &DeviceSpec) -> Result<Box<dyn Backend>> {
    let facts = discover::find(spec.index(), spec.sub_device())?;
    let properties = [CL_CONTEXT_PLATFORM, facts.platform as isize, 0];
    let handle = create_context(&[facts.device.0], properties.as_ptr(), None, ptr::null_mut());
    let handle = ClContext(handle.called("clCreateContext")?);
    Ok(Box::new(OpenClBackend(Arc::new(Context::new(handle, facts, None)?))))
}

fn create_queue(context: &ClContext, facts: &Facts) -> Result<ClQueue> {
    // SAFETY: the context was made for this device.
    let queue = unsafe { create_command_queue(context.0, facts.device.0, 0) };
    queue.map(ClQueue).called("clCreateCommandQueue")
}

// SAFETY: queues are in order, and the driver keeps commands to their ranges. Waits fall back on
// other means until the work has ended or the driver no longer knows the device. What the driver
// writes to host memory is initialised as far as Rust can tell. Host memory holds its context.
unsafe impl Backend for OpenClBackend {
    fn properties(&self) -> Properties {
        let raw_context = RawHandle::from_ptr(self.0.handle.0);
        Properties { raw_context, ..self.0.facts.properties.clone() }
    }

    fn create_buffer(&self, len_bytes: u64) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(self.0.create_committed_buffer(len_bytes as usize)?))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        let handle = create_queue(&self.0.handle, &self.0.facts)?;
        Ok(Box::new(queue::OpenClQueue::new(self.0.clone(), handle)))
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
        Ok(Box::new(queue::OpenClQueue::new(self.0.clone(), handle)))
    }

    fn compile(&self, source: &str, options: &str) -> Result<Box<dyn Program>> {
        Ok(Box::new(program::OpenClProgram::new(self.0.clone(), source, options)?))
    }
}
