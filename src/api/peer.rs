//! Copies between two devices.

use super::Stream;
use super::transfer::Host;
use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::backend::HostMemory;
use crate::device::Device;
use crate::error::Result;
use crate::host_block::HostBlock;
use crate::kernel::Access;

impl Stream {
    /// Copies `len` elements from the device of `src_stream` to this stream's device.
    ///
    /// Between CUDA devices it is queued here, and ordered on `src_stream` as a read. Between other
    /// devices the whole range goes through host memory: the call waits for the read on
    /// `src_stream`, and queues the write. On one device it is [`Stream::copy`].
    ///
    /// # Errors
    ///
    /// A bad range on either side, a driver failure, or a failure of earlier work on `src_stream`.
    pub fn copy_from<D, S>(&self, dst: D, src_stream: &Stream, src: S, len: usize) -> Result<()>
    where
        D: AsVPtr,
        S: AsVPtr<Element = D::Element>,
    {
        if src_stream.device() == self.device() {
            return self.copy(dst, src, len);
        }
        let (dst, src) = (dst.as_vptr().addr(), src.as_vptr().addr());
        let len_bytes = bytes_of::<D::Element>(len);
        if self.is_peer_of(src_stream.device()) {
            return self.copy_from_peer(dst, src_stream, src, len_bytes);
        }
        self.check(dst, len_bytes).map_err(|error| error.context("destination"))?;
        src_stream.check(src, len_bytes).map_err(|error| error.context("source"))?;
        let staging = HostBlock::new(len_bytes, 1)?;
        let host = Host::Destination(staging.as_mut_ptr());
        // SAFETY: the block is this long, and is not touched until `complete` has waited.
        if let Some(read) = unsafe { src_stream.start_blocking(src, host, len_bytes as usize) }? {
            src_stream.complete(&read)?;
        }
        self.write_staged(dst, staging, len_bytes)
    }

    pub(super) fn is_peer_of(&self, other: &Device) -> bool {
        self.device().0.backend.is_peer(&*other.0.backend)
    }

    /// The copy runs on this stream. `source` stands still meanwhile, so that its own device can
    /// order the copy as a read of that stream's.
    fn copy_from_peer(&self, dst: VAddr, source: &Self, src: VAddr, len_bytes: u64) -> Result<()> {
        let (mut ours, mut theirs);
        let (written, read) = ([(dst, Access::Write)], [(src, Access::Read)]);
        if self.device().id() < source.device().id() {
            (ours, theirs) =
                (self.order_for(len_bytes, written)?, source.order_for(len_bytes, read)?);
        } else {
            (theirs, ours) =
                (source.order_for(len_bytes, read)?, self.order_for(len_bytes, written)?);
        }
        let to =
            self.decode(&ours, dst, len_bytes).map_err(|error| error.context("destination"))?;
        let from =
            source.decode(&theirs, src, len_bytes).map_err(|error| error.context("source"))?;
        let Some((to, from)) = to.zip(from) else { return Ok(()) };
        let (queue, peer) = (&self.0.queue, &*source.device().0.backend);
        theirs.submit(source.0.lane, &[(from.block, Access::Read)], || {
            let ready = source.0.queue.mark()?;
            ours.submit(self.0.lane, &[(to.block, Access::Write)], || {
                queue.wait_for(&ready)?;
                // SAFETY: each range was decoded under its device's lock (O1), and this queue now
                // waits for all that conflicts with either.
                unsafe { queue.copy_from_peer(to.place, peer, from.place, len_bytes) }
            })?;
            if queue.mark().and_then(|copied| source.0.queue.wait_for(&copied)).is_err() {
                // The copy is queued, so the call cannot fail now. Waiting orders it too.
                let _ = queue.finish();
            }
            Ok(())
        })
    }
}
