//! Lends the raw buffer, offset and queue to foreign code.

use std::fmt;

use super::operand::Operand;
use super::stream::Stream;
use super::submit::Pin;
use crate::addr::{AsVPtr, bytes_of};
use crate::backend::{Capabilities, Place, RawHandle, Sharing};
use crate::error::Result;
use crate::kernel::Access;

/// A range that foreign code may use on the stream's queue, such as a CLBlast operand.
///
/// The storage stays in place until this is dropped, even if the allocation is freed. Work that is queued on
/// [`Pinned::queue`] meanwhile is ordered like the library's own calls. The exception is foreign work on two streams
/// that both hold a pin: order that with an event.
#[must_use = "the handles are good only while the pin is held"]
pub struct Pinned {
    place: Place,
    pin: Pin,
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
        let operand = Operand::new(ptr.as_vptr().addr(), bytes_of::<P::Element>(len), access);
        // Foreign code gets no sub-buffer, since it may want to make its own, and they cannot nest.
        let Capabilities { sharing, whole_buffer_handles, .. } = *self.device().capabilities();
        let claims_block = sharing != Sharing::Bytes || whole_buffer_handles;
        let (place, pin) =
            self.shared().pin(self.timeline(), Operand { claims_block, ..operand })?;
        Ok(Pinned { place: self.device().backend().lend(place), pin, stream: self.clone() })
    }
}

impl Pinned {
    /// The `cl_mem`; on CUDA and the CPU, the start of the block.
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
        self.stream.shared().unpin(self.stream.timeline(), &self.pin);
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned").field("place", &self.place).field("stream", &self.stream).finish()
    }
}
