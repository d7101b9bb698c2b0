//! A device and its context.

use opencl3::command_queue::create_command_queue;
use parking_lot::Mutex;

use super::discover::Facts;
use super::raw::{ClContext, ClDevice, ClQueue, DriverResult};
use crate::error::Result;

/// One device, and the context that it works in.
pub(super) struct Context {
    /// For the backend's own commands, which must not wait behind a stream's. Locked for each
    /// enqueue, since PoCL's `basic` device hangs if threads share a queue.
    pub service: Mutex<ClQueue>,
    pub handle: ClContext,
    pub facts: Facts,
    /// A caller's sub-device lives only while it is referred to.
    _adopted_device: Option<ClDevice>,
}

impl Context {
    pub fn new(handle: ClContext, facts: Facts, _adopted_device: Option<ClDevice>) -> Result<Self> {
        let service = Mutex::new(create_queue(&handle, &facts)?);
        Ok(Self { service, handle, facts, _adopted_device })
    }
}

pub(super) fn create_queue(context: &ClContext, facts: &Facts) -> Result<ClQueue> {
    // SAFETY: the context was made for this device.
    let queue = unsafe { create_command_queue(context.0, facts.device.0, 0) };
    queue.map(ClQueue).called("clCreateCommandQueue")
}
