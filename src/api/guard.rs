//! `guard=on`: finds a kernel's writes just outside its operands.
//!
//! The canaries are written before each launch and read after it. So they need not survive a move, and
//! the damage of one kernel is never blamed on the next.

use super::Stream;
use crate::addr::VAddr;
use crate::backend::HostMemory;
use crate::error::{Error, ErrorKind, Result};
use crate::host_block::HostBlock;
use crate::kernel::Access;
use crate::order::{Order, Touch};
use crate::space::Mapping;
use crate::sync::MutexGuard;

/// The canaries before and after one allocation.
struct Watch {
    mapping: Mapping,
    expected: Vec<u8>,
    /// As long as both canaries.
    found: HostBlock,
}

/// Each allocation has its own, or a kernel that copies past two ends would go unseen. As floats they
/// are small and negative, so that adding, scaling or clamping changes them. No byte is 0 or 255.
fn canary(base: u64, len_bytes: usize) -> Vec<u8> {
    let salt = (base.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize;
    let byte = |at: usize| match at % 4 {
        3 => 0xb0 + (salt % 8) as u8,
        within => 1 + ((salt >> (8 * within)) + at / 4) as u8 % 254,
    };
    (0..len_bytes).map(byte).collect()
}

impl Stream {
    /// Runs `launch` between a write and a read of the canaries of `operands`, and waits for it.
    #[cold]
    pub(super) fn launch_guarded(
        &self,
        mut order: MutexGuard<'_, Order>,
        kernel: &str,
        touches: &[Touch],
        operands: impl Iterator<Item = VAddr>,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (heap, queue, guard_bytes) =
            (&self.device().0.heap, &self.0.queue, self.device().0.limits.guard_bytes);
        let (half, mut watches) = (guard_bytes as usize, Vec::<Watch>::new());
        // The launch's own are kept, since an operand that has been freed meanwhile no longer decodes.
        let mut touches: Vec<Touch> =
            touches.iter().map(|&(block, _)| (block, Access::ReadWrite)).collect();
        for mapping in operands.filter_map(|addr| heap.decode(addr, 0).ok()) {
            touches.push((mapping.buffer, Access::ReadWrite));
            if heap.is_guarded(mapping.base)
                && watches.iter().all(|watch| watch.mapping.base != mapping.base)
            {
                let expected = canary(mapping.base, 2 * half);
                watches.push(Watch {
                    mapping,
                    expected,
                    found: HostBlock::new(2 * guard_bytes, 1)?,
                });
            }
        }
        let sides: Vec<_> = (watches.iter())
            .flat_map(|watch| {
                let Mapping { buffer, offset, len_bytes, .. } = watch.mapping;
                [(offset - guard_bytes, 0), (offset + len_bytes, half)]
                    .map(|(at, start)| (watch, order.place(buffer, at), start))
            })
            .collect();

        let mut read = Ok(());
        // SAFETY: the pool left `guard_bytes` on each side of these allocations, which were decoded under
        // this lock (O1). The host memory outlives the `finish` below, which every path reaches.
        let launched = order.submit(self.0.lane, &touches, || unsafe {
            for &(watch, place, start) in &sides {
                queue.write(place, watch.expected.as_ptr().add(start), half)?;
            }
            launch()?;
            read = sides.iter().try_for_each(|&(watch, place, start)| {
                queue.read(watch.found.as_mut_ptr().add(start), place, half).map(drop)
            });
            Ok(())
        });
        let submitted = order.now();
        drop(order);
        let finished = self.await_work(submitted, || queue.finish());
        launched?;
        // The kernel has run, so the call cannot fail now.
        let overrun = || watches.iter().try_for_each(|watch| self.check_canaries(watch));
        let named = |error: Error| error.context(format_args!("kernel `{kernel}`"));
        if let Err(error) =
            queue.take_failure().and(read).and(finished).and_then(|()| overrun().map_err(named))
        {
            self.0.held_failure.lock().get_or_insert(error);
        }
        Ok(())
    }

    fn check_canaries(&self, Watch { mapping, expected, found }: &Watch) -> Result<()> {
        // SAFETY: the block is this long, and the reads into it have ended.
        let found = unsafe { std::slice::from_raw_parts(found.as_mut_ptr(), expected.len()) };
        let (half, is_changed) = (expected.len() / 2, |at: &usize| found[*at] != expected[*at]);
        let (side, reach) = match ((0..half).find(is_changed), (half..2 * half).rfind(is_changed)) {
            (_, Some(last)) => ("past the end", last + 1 - half),
            (Some(first), None) => ("before the start", half - first),
            (None, None) => return Ok(()),
        };
        let (device, or_more) = (self.device(), if reach == half { " or more" } else { "" });
        let allocation = device.0.heap.name_of(mapping);
        let message =
            format!("it wrote as far as {reach} bytes{or_more} {side} of {allocation} on {device}");
        Err(Error::new(ErrorKind::OutOfBounds, message))
    }

    /// The first failure of work that has ended, which is then forgotten.
    pub(super) fn take_failure(&self) -> Result<()> {
        let queued = self.0.queue.take_failure();
        self.0.held_failure.lock().take().map_or(queued, Err)
    }
}
