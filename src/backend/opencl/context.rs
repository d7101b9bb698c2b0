//! A device and its context.

use std::sync::Arc;

use parking_lot::Mutex;

use super::cl::create_command_queue;
use super::discover::Facts;
use super::raw::{ClContext, ClDevice, ClQueue, DriverResult};
use super::svm::{SLACK_BYTES, Svm};
use crate::backend::disk_cache::DiskCache;
use crate::backend::{Addressing, Place};
use crate::error::{Error, Result};
use crate::spec::Options;

/// One device, and the context that it works in.
pub(super) struct Context {
    /// For the backend's own commands, which must not wait behind a stream's. Locked for each
    /// enqueue, since PoCL's `basic` device hangs if threads share a queue.
    pub service: Mutex<ClQueue>,
    pub handle: Arc<ClContext>,
    pub facts: Facts,
    /// With `pointers=real`.
    pub svm: Option<Svm>,
    pub cache: Option<DiskCache>,
    /// A caller's sub-device lives only while it is referred to.
    _adopted_device: Option<ClDevice>,
}

impl Context {
    pub fn new(
        handle: Arc<ClContext>,
        mut facts: Facts,
        options: &Options,
        _adopted_device: Option<ClDevice>,
    ) -> Result<Self> {
        let svm = (options.real_pointers == Some(true)).then(Svm::default);
        if svm.is_some() {
            let properties = &mut facts.properties;
            if !facts.has_svm {
                return Err(Error::unsupported(format!(
                    "`pointers=real` needs shared virtual memory (SVM), which {} does not have with {}",
                    properties.name, properties.driver
                )));
            }
            properties.addressing = Addressing::Real;
            properties.max_buffer_bytes = properties.max_buffer_bytes.saturating_sub(SLACK_BYTES);
        }
        let service = Mutex::new(create_queue(&handle, &facts, 0)?);
        Ok(Self { service, handle, facts, svm, cache: DiskCache::new(options), _adopted_device })
    }

    /// The same byte in a `cl_mem`.
    pub fn in_buffer(&self, place: Place) -> Place {
        self.svm.as_ref().map_or(place, |svm| svm.in_buffer(place))
    }
}

pub(super) fn create_queue(context: &ClContext, facts: &Facts, properties: u64) -> Result<ClQueue> {
    // SAFETY: the context was made for this device.
    let queue = unsafe { create_command_queue(context.0, facts.device.0, properties) };
    queue.map(ClQueue).called("clCreateCommandQueue")
}
