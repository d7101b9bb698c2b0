//! A stream of the `tvm` device. All of a device's streams share one stream on the server.

use std::any::Any;
use std::sync::Arc;

use vaddr::backend::{BoundArg, Fence, Function, Place, Queue};
use vaddr::{Error, Grid, Result};

use super::kernels::TvmFunction;
use super::link::{FailureSlot, Link};
use super::remote::Remote;
use crate::extension;
use crate::wire::{Packet, Syscall, Value};

/// If the server has no fill, this much of the pattern is uploaded, and copies on the server then double it.
const SEED_BYTES: u64 = 16 << 10;

pub struct TvmQueue {
    remote: Arc<Remote>,
    failure: Arc<FailureSlot>,
}

struct TvmFence {
    link: Arc<Link>,
    commands: u64,
}

impl TvmQueue {
    pub fn new(remote: Arc<Remote>) -> Self {
        Self { remote, failure: Arc::default() }
    }

    fn link(&self) -> &Link {
        &self.remote.link
    }

    /// Waits for all queued commands. A transfer does this first, so that it is not blamed for their failures.
    fn drain(&self) {
        self.link().poll_or_wait(self.link().queued(), true);
    }

    fn enqueue(&self, packet: &Packet) -> Result<()> {
        self.link().enqueue(packet, self.remote.device, &self.failure)
    }

    fn send(&self, dst: Place, bytes: &[u8]) -> Result<()> {
        let chunk_bytes = self.link().chunk_bytes();
        bytes.chunks(chunk_bytes).enumerate().try_for_each(|(index, chunk)| {
            let len_bytes = chunk.len() as u64;
            let tensor = self.remote.tensor(dst, (index * chunk_bytes) as u64, len_bytes);
            self.link().request(&Packet::CopyTo { tensor, len_bytes }, chunk, &mut []).map(drop)
        })
    }

    fn copy_within(
        &self,
        dst: Place,
        skipped_bytes: u64,
        src: Place,
        len_bytes: u64,
    ) -> Result<()> {
        let from = Value::Tensor(self.remote.tensor(src, 0, len_bytes));
        let to = Value::Tensor(self.remote.tensor(dst, skipped_bytes, len_bytes));
        self.enqueue(&Packet::System(Syscall::CopyAmongRemote, vec![from, to, Value::Handle(0)]))
    }
}

impl Queue for TvmQueue {
    unsafe fn write(&self, dst: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        self.drain();
        // SAFETY: the caller vouches for the range.
        self.send(dst, unsafe { std::slice::from_raw_parts(src, len_bytes) })?;
        self.mark()
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        self.drain();
        // SAFETY: the caller vouches for the range, and the library reads only into initialised memory.
        let into = unsafe { std::slice::from_raw_parts_mut(dst, len_bytes) };
        let chunk_bytes = self.link().chunk_bytes();
        for (index, chunk) in into.chunks_mut(chunk_bytes).enumerate() {
            let len_bytes = chunk.len() as u64;
            let tensor = self.remote.tensor(src, (index * chunk_bytes) as u64, len_bytes);
            self.link().request(&Packet::CopyFrom { tensor, len_bytes }, &[], chunk)?;
        }
        self.mark()
    }

    unsafe fn fill(&self, dst: Place, pattern: &[u8], len_bytes: u64) -> Result<()> {
        // Our server's handles are addresses, and it repeats a pattern only at a multiple of its size.
        if self.link().is_ours() && dst.buffer.0.is_multiple_of(pattern.len() as u64) {
            let args = vec![
                Value::Tensor(self.remote.tensor(dst, 0, len_bytes)),
                Value::Bytes(pattern.into()),
            ];
            return self
                .enqueue(&Packet::Call { function: self.link().global(extension::FILL)?, args });
        }
        let mut filled = len_bytes.min(SEED_BYTES);
        self.send(dst, &pattern.repeat(filled as usize / pattern.len()))?;
        while filled < len_bytes {
            let step = filled.min(len_bytes - filled);
            self.copy_within(dst, filled, dst, step)?;
            filled += step;
        }
        Ok(())
    }

    unsafe fn copy(&self, dst: Place, src: Place, len_bytes: u64) -> Result<()> {
        self.copy_within(dst, 0, src, len_bytes)
    }

    unsafe fn launch(
        &self,
        kernel: &dyn Function,
        grid: &Grid,
        args: &[BoundArg<'_>],
    ) -> Result<()> {
        let kernel: &TvmFunction =
            (kernel as &dyn Any).downcast_ref().expect("a kernel of this backend");
        self.enqueue(&kernel.launch_packet(grid, args)?)
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(TvmFence { link: self.remote.link.clone(), commands: self.link().queued() }))
    }

    fn wait_for(&self, _: &Arc<dyn Fence>) -> Result<()> {
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        self.drain();
        self.link().check()
    }

    fn take_failures(&self, report: &mut dyn FnMut(Option<u64>, Error)) -> Result<()> {
        self.failure.lock().take().into_iter().for_each(|error| report(None, error));
        Ok(())
    }
}

impl Fence for TvmFence {
    fn is_done(&self) -> Result<bool> {
        Ok(self.link.poll_or_wait(self.commands, false))
    }

    fn wait(&self) -> Result<()> {
        self.link.poll_or_wait(self.commands, true);
        Ok(())
    }
}
