//! Checks a caller's own OpenCL objects, and takes a reference to each.

use std::sync::Arc;

use super::cl::{self, CL_CONTEXT_DEVICES, get_context_info, retain_context};
use super::context::Context;
use super::discover;
use super::memory::{buffer_info, root_of};
use super::raw::{ClContext, ClDevice, ClMem, ClQueue, DriverResult};
use super::svm_block::SvmBlock;
use crate::backend::{Adopted, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::spec::Options;

fn not_null(handle: RawHandle, what: &str) -> Result<*mut std::ffi::c_void> {
    (handle.0 != 0)
        .then(|| handle.as_ptr())
        .ok_or_else(|| Error::invalid(format!("the {what} is null")))
}

fn foreign(what: &str) -> Error {
    Error::new(
        ErrorKind::Foreign,
        format!("the {what} belongs to another OpenCL context or device"),
    )
}

/// # Safety
///
/// Each handle is null, or a live OpenCL object of its kind.
pub(super) unsafe fn context(
    options: &Options,
    context: RawHandle,
    device: RawHandle,
) -> Result<Context> {
    let (context, device) = (not_null(context, "cl_context")?, not_null(device, "cl_device_id")?);
    super::loader::load()?;
    let members: Vec<isize> =
        get_context_info(context, CL_CONTEXT_DEVICES).called("clGetContextInfo")?;
    // PoCL lists a sub-device's parent in its place.
    let mut family = std::iter::successors(Some(device as isize), |&child| {
        let parent = cl::get_device_info(child as _, cl::CL_DEVICE_PARENT_DEVICE);
        parent.ok().filter(|&parent| parent != 0)
    });
    if !family.any(|member| members.contains(&member)) {
        return Err(Error::invalid("the cl_device_id is not in the cl_context"));
    }
    let facts = discover::describe(device)?;
    // SAFETY: the caller vouches for both, and each reference goes straight to its owner.
    let (device, context) = unsafe {
        let device =
            cl::retain_device(device).map(|()| ClDevice(device)).called("clRetainDevice")?;
        (device, retain_context(context).map(|()| ClContext(context)).called("clRetainContext")?)
    };
    Context::new(Arc::new(context), facts, options, Some(device))
}

impl Context {
    /// # Safety
    ///
    /// `queue` is null or a live command queue.
    pub unsafe fn adopt_queue(&self, queue: RawHandle) -> Result<ClQueue> {
        let queue = not_null(queue, "cl_command_queue")?;
        const CALL: &str = "clGetCommandQueueInfo";
        let owner = |what| cl::get_command_queue_info::<isize>(queue, what).called(CALL);
        let owners = [owner(cl::CL_QUEUE_CONTEXT)?, owner(cl::CL_QUEUE_DEVICE)?];
        if owners != [self.handle.0 as isize, self.facts.device.0 as isize] {
            return Err(foreign("cl_command_queue"));
        }
        let properties: u64 =
            cl::get_command_queue_info(queue, cl::CL_QUEUE_PROPERTIES).called(CALL)?;
        if properties & cl::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            return Err(Error::unsupported(
                "the queue is out-of-order, and a stream needs an in-order one",
            ));
        }
        // SAFETY: the caller vouches for the queue.
        unsafe { cl::retain_command_queue(queue) }
            .map(|()| ClQueue(queue))
            .called("clRetainCommandQueue")
    }

    /// # Safety
    ///
    /// `buffer` is null or a live memory object.
    pub unsafe fn adopt_buffer(self: &Arc<Self>, buffer: RawHandle) -> Result<Adopted> {
        let handle = not_null(buffer, "cl_mem")?;
        if buffer_info::<isize>(buffer, cl::CL_MEM_CONTEXT)? != self.handle.0 as isize {
            return Err(foreign("cl_mem"));
        }
        if buffer_info::<u32>(buffer, cl::CL_MEM_TYPE)? != cl::CL_MEM_OBJECT_BUFFER {
            return Err(Error::invalid(
                "the cl_mem is no buffer; pass an image to a kernel as a handle",
            ));
        }
        let (root, start) = root_of(buffer)?;
        let end = start + buffer_info::<usize>(buffer, cl::CL_MEM_SIZE)? as u64;
        // SAFETY: the caller vouches for the buffer.
        unsafe { cl::retain_mem_object(handle) }.called("clRetainMemObject")?;
        if self.svm.is_some() {
            return SvmBlock::adopt(self, ClMem(handle), end - start);
        }
        Ok(Adopted::new(Box::new(ClMem(handle)), root, start..end))
    }
}
