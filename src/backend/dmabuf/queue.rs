//! The commands of a `dmabuf` stream. They run on a CPU queue, each inside its buffers' brackets.

use std::sync::Arc;

use super::mapping::{Mapped, Mappings};
use crate::backend::cpu::{CpuQueue, Pointer, fill};
use crate::backend::{Fence, Place, Queue};
use crate::error::Result;
use crate::kernel::Access;

pub(super) struct DmabufQueue {
    pub cpu: CpuQueue,
    pub mappings: Arc<Mappings>,
}

impl DmabufQueue {
    fn locate(&self, place: Place, access: Access) -> Result<(Arc<Mapped>, Pointer)> {
        let buffer = self.mappings.lock()[&place.buffer].clone();
        let pointer = Pointer(buffer.pointer(place.offset, access)?);
        Ok((buffer, pointer))
    }

    /// # Safety
    ///
    /// Both ranges are as [`Pointer`] describes, and those in device memory lie in `buffers`.
    unsafe fn transfer(
        &self,
        buffers: (Arc<Mapped>, Access, Option<Arc<Mapped>>),
        (dst, src): (Pointer, Pointer),
        len_bytes: usize,
    ) {
        let (buffer, access, also_read) = buffers;
        let copy = move || {
            // SAFETY: the caller vouches for both ranges, and `copy_from` lets them overlap.
            unsafe { dst.get().copy_from(src.get(), len_bytes) };
            Ok(())
        };
        self.cpu.run(len_bytes, move || {
            buffer.bracket(access, || match also_read {
                Some(source) => source.bracket(Access::Read, copy),
                None => copy(),
            })
        });
    }
}

impl Queue for DmabufQueue {
    unsafe fn write(&self, dst: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        let (buffer, dst) = self.locate(dst, Access::Write)?;
        let src = Pointer(src.cast_mut());
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.transfer((buffer, Access::Write, None), (dst, src), len_bytes) };
        self.mark()
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        let (buffer, src) = self.locate(src, Access::Read)?;
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.transfer((buffer, Access::Read, None), (Pointer(dst), src), len_bytes) };
        self.mark()
    }

    unsafe fn fill(&self, dst: Place, pattern: &[u8], len_bytes: u64) -> Result<()> {
        let (buffer, dst) = self.locate(dst, Access::Write)?;
        let (pattern, len_bytes) = (pattern.to_vec(), len_bytes as usize);
        self.cpu.run(len_bytes, move || {
            buffer.bracket(Access::Write, || {
                // SAFETY: the caller vouches for the range.
                unsafe { fill(dst.get(), len_bytes, &pattern) };
                Ok(())
            })
        });
        Ok(())
    }

    unsafe fn copy(&self, dst: Place, src: Place, len_bytes: u64) -> Result<()> {
        let (to, dst) = self.locate(dst, Access::Write)?;
        let (from, src) = self.locate(src, Access::Read)?;
        let other = Some(from).filter(|from| !Arc::ptr_eq(from, &to));
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.transfer((to, Access::Write, other), (dst, src), len_bytes as usize) };
        Ok(())
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        self.cpu.mark()
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.cpu.wait_for(fence)
    }

    fn finish(&self) -> Result<()> {
        self.cpu.finish()
    }

    fn take_failure(&self) -> Result<()> {
        self.cpu.take_failure()
    }
}
