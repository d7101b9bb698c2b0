//! One device of a server, and the connection that reaches it.

use std::sync::Arc;

use vaddr::backend::Place;

use super::link::Link;
use crate::wire::{DeviceRef, Tensor};

pub struct Remote {
    pub link: Arc<Link>,
    pub device: DeviceRef,
}

impl Remote {
    /// TVM's own data handles are opaque, so the offset is sent in the tensor's `byte_offset`.
    pub fn tensor(&self, place: Place, skipped_bytes: u64, len_bytes: u64) -> Tensor {
        Tensor::of_bytes(self.device, place.buffer.0, place.offset + skipped_bytes, len_bytes)
    }
}
