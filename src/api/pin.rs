//! Lends the raw buffer, offset and queue to foreign code.

use std::fmt;

use super::Stream;
use crate::addr::{AsVPtr, bytes_of};
use crate::backend::{Place, RawHandle};
use crate::error::Result;
use crate::kernel::Access;
use crate::order::Touch;
use crate::space::RecordId;

/// A range that foreign code may use on the stream's queue, such as a CLBlast operand.
///
/// The storage stays in place until this is dropped, even if the allocation is freed. What is
/// queued on [`Pinned::queue`] meanwhile is ordered like the library's own calls. The exception is
/// foreign work on two streams that both hold a pin: order that with an event.
#[must_use = "the handles are good only while the pin is held"]
pub struct Pinned {
    place: Place,
    touch: Touch,
    record: RecordId,
    stream: Stream,
}

impl Stream {
    /// Pins `len` elements, and makes this stream wait for all earlier work that conflicts with
    /// `access`. The host does not wait: [sync](Stream::sync) before you dereference a CPU pointer.
    ///
    /// ```
    /// # use vaddr::{Access, Device};
    /// let stream = Device::open("cpu")?.stream()?;
    /// let x = stream.upload(&[1.0f32, 2.0, 3.0])?;
    /// let pinned = stream.pin(&x + 1, 2, Access::Read)?;
    /// // On OpenCL these are a `cl_mem` and a byte offset.
    /// assert_eq!(pinned.buffer().0 + pinned.offset(), (&x + 1).addr().get());
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// A bad range, null even for a length of 0, or a driver failure.
    pub fn pin<P: AsVPtr>(&self, ptr: P, len: usize, access: Access) -> Result<Pinned> {
        let (addr, heap) = (ptr.as_vptr().addr(), &self.device().0.heap);
        let mut order = self.order_for(1, [(addr, access)])?;
        let mapping = heap.pin(addr, bytes_of::<P::Element>(len))?;
        let touch = (mapping.buffer, access);
        order.pin(self.0.lane, touch).inspect_err(|_| heap.unpin(mapping.record))?;
        let place = order.place(mapping.buffer, mapping.offset_of(addr.get()));
        Ok(Pinned { place, touch, record: mapping.record, stream: self.clone() })
    }
}

impl Pinned {
    /// The `cl_mem`; with real pointers, the start of the block.
    pub fn buffer(&self) -> RawHandle {
        self.place.buffer
    }

    /// The byte offset of the pinned address in [`Pinned::buffer`].
    pub fn offset(&self) -> u64 {
        self.place.offset
    }

    /// The stream's `cl_command_queue` or `CUstream`; 0 on the CPU.
    pub fn queue(&self) -> RawHandle {
        self.stream.raw_queue()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.stream.device().check_process().is_err() {
            return;
        }
        // The foreign work enters the block's history before the storage can be reused.
        self.stream.order().unpin(self.stream.0.lane, self.touch);
        self.stream.device().0.heap.unpin(self.record);
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned").field("place", &self.place).field("stream", &self.stream).finish()
    }
}
