//! The commands of a `dmabuf` stream. The commands run on a CPU queue, each inside its buffers' brackets.

use std::sync::Arc;

use super::mapping::{Mapped, Mappings};
use crate::backend::cpu::{CpuQueue, Pointer, fill};
use crate::backend::{Callback, Fence, Place, Queue};
use crate::error::{Error, Result};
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
        self.run([Some(buffer.clone()), also_read.clone()], len_bytes, move || {
            buffer.bracket(access, || match also_read {
                Some(source) => source.bracket(Access::Read, copy),
                None => copy(),
            })
        });
    }

    /// Queues `work`, which opens brackets on `buffers`. Opening one can discard the CPU's cache of the whole buffer,
    /// and with it the bytes that another stream is writing there, so a buffer has one bracket at a time.
    fn run(
        &self,
        mut buffers: [Option<Arc<Mapped>>; 2],
        len_bytes: usize,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        buffers.sort_by_key(|buffer| buffer.as_ref().map(|buffer| buffer.handle().0));
        // Short work runs on the calling thread, which must not wait for another stream.
        let is_contended = buffers.iter().flatten().any(|buffer| buffer.is_in_use());
        self.cpu.run(if is_contended { usize::MAX } else { len_bytes }, move || {
            let _turns =
                buffers.each_ref().map(|buffer| buffer.as_ref().map(|buffer| buffer.take_turn()));
            work()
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
        self.run([Some(buffer.clone()), None], len_bytes, move || {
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

    fn call(&self, callback: &Callback) -> Result<()> {
        self.cpu.call(callback)
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.cpu.wait_for(fence)
    }

    fn wait_for_foreign(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.cpu.wait_for_foreign(fence)
    }

    fn begin_submission(&self, number: u64) {
        self.cpu.begin_submission(number);
    }

    fn time_submission(&self) -> bool {
        self.cpu.time_submission()
    }

    fn take_times(&self, report: &mut dyn FnMut(u64, std::ops::Range<u64>)) {
        self.cpu.take_times(report);
    }

    fn fence_after(&self, number: u64) -> Result<Option<Arc<dyn Fence>>> {
        self.cpu.fence_after(number)
    }

    fn take_failures(&self, report: &mut dyn FnMut(Option<u64>, Error)) -> Result<()> {
        self.cpu.take_failures(report)
    }

    fn finish(&self) -> Result<()> {
        self.cpu.finish()
    }
}
