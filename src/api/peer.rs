//! Copies between two devices.

use super::stream::{Stream, blame_side};
use super::submit::Operand;
use super::transfer::Host;
use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::backend::HostMemory;
use crate::backend::host_block::HostBlock;
use crate::error::Result;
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
        self.check(dst, len_bytes).map_err(|error| blame_side(0, error))?;
        src_stream.check(src, len_bytes).map_err(|error| blame_side(1, error))?;
        if len_bytes > 0 && self.device().backend().is_peer(src_stream.device().backend()) {
            return self.copy_from_peer(dst, src_stream, src, len_bytes);
        }
        let staging = HostBlock::new(len_bytes, 1)?;
        let host = Host::Destination(staging.as_mut_ptr());
        // SAFETY: the block is this long, and is not touched until `complete` has waited.
        if let Some(read) = unsafe { src_stream.start_blocking(src, host, len_bytes as usize) }? {
            src_stream.complete(&read)?;
        }
        self.write_staged(dst, staging, len_bytes)
    }

    /// The copy runs on this stream. `source` stands still meanwhile, so that its own device can
    /// order the copy as a read of that stream's.
    fn copy_from_peer(&self, dst: VAddr, source: &Self, src: VAddr, len_bytes: u64) -> Result<()> {
        let write = || self.submit(&[Operand::new(dst, len_bytes, Access::Write)]);
        let read = || source.submit(&[Operand::new(src, len_bytes, Access::Read)]);
        let (mut ours, mut theirs) = match self.device().id() < source.device().id() {
            true => (write()?, read()?),
            false => read().and_then(|theirs| Ok((write()?, theirs)))?,
        };
        let copied = theirs.enqueue(|source_queue, from| {
            let ready = source_queue.mark()?;
            ours.enqueue(|queue, to| {
                queue.wait_for(&ready)?;
                // SAFETY: each submission checked its range, and this queue now waits for all that conflicts
                // with either.
                unsafe {
                    queue.copy_from_peer(to[0], source.device().backend(), from[0], len_bytes)
                }?;
                if queue.mark().and_then(|copied| source_queue.wait_for(&copied)).is_err() {
                    // The copy is queued, so the call cannot fail now. Waiting orders it too.
                    let _ = queue.finish();
                }
                Ok(())
            })
        });
        copied.map(drop)
    }
}
