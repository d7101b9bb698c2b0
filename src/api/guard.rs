//! `guard=on`: poisons new memory, and finds a kernel's writes just outside its operands.
//!
//! The canaries are written before each launch and read after it. So they need not survive a move, and
//! the damage of one kernel is never blamed on the next.

use super::operand::Operand;
use super::shared::Shared;
use super::stream::Stream;
use super::submit::{Lease, Submission};
use super::transfer::Host;
use crate::alloc::PoolRequest;
use crate::backend::host_block::HostBlock;
use crate::backend::{HostMemory, Place, Queue};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Grant, Holder, State};
use crate::kernel::Access;
use crate::schedule::{Operation, Reach, Timeline, Use};
use crate::space::Mapping;

/// NaN as a float, and -1 as an integer.
const POISON: u8 = 0xff;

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

impl Shared {
    /// The call waits for the poison, since the host may write through a real pointer at once.
    #[cold]
    pub(super) fn allocate_poisoned(
        &self,
        timeline: &Timeline,
        request: &PoolRequest<'_>,
    ) -> Result<Grant> {
        // The allocation is held as by a handle meanwhile, so that no thread that guesses the address can free it.
        let grant = self
            .pager
            .allocate(&PoolRequest { holder: Holder::Handle, ..*request }, &State::grant)?;
        let (Grant { base, record, origin, .. }, len_bytes) = (grant, request.len_bytes);
        let poison = || {
            let operand = Operand::new(base, len_bytes, Access::Write);
            // SAFETY: the submission checked the range, which is not empty.
            let fill = |queue: &dyn Queue, at: &[Place]| unsafe {
                queue.fill(at[0], &[POISON], len_bytes)
            };
            // The timeline is shared, so it must not be made to wait for the memory's last owner.
            self.await_conflicts(timeline, &[operand])?;
            let mut submission = self.submit(timeline, &[operand], |_, error| error)?;
            submission.enqueue(Operation::Guard, fill)?;
            submission.complete_alone()
        };
        if len_bytes > 0 {
            poison().inspect_err(|_| _ = self.pager.allocator.free_owned(base, record, origin))?;
        }
        if request.holder == Holder::Raw {
            self.pager.allocator.give_up_ownership(base, record, origin);
        }
        Ok(grant)
    }
}

impl Stream {
    /// Leases a launch's operands, and after them each one's allocation with its guards.
    #[cold]
    pub(super) fn lease_with_guards(
        &self,
        operands: &[Operand],
        blame: impl Fn(usize, Error) -> Error,
    ) -> Result<Lease<'_>> {
        let guards = operands.iter().map(|&it| Operand {
            reach: Reach::Guards,
            access: Access::ReadWrite,
            ..it
        });
        let all: Vec<Operand> = operands.iter().copied().chain(guards).collect();
        self.shared()
            .lease(self.timeline(), &all, |position, error| blame(position % operands.len(), error))
    }

    /// Runs `launch` on the lease's first `operands`, between a write and a read of their canaries, and waits.
    #[cold]
    pub(super) fn launch_guarded(
        &self,
        lease: Lease<'_>,
        operands: usize,
        kernel: &str,
        launch: impl FnOnce(&mut Submission<'_>) -> Result<()>,
    ) -> Result<()> {
        let Shared { heap, scheduler, .. } = self.shared();
        let guard_bytes = heap.limits().guard_bytes;
        let (half, mut watches, mut guards) =
            (guard_bytes as usize, Vec::<Watch>::new(), Vec::new());
        for &used in &lease.uses()[operands..] {
            let mapping = used.mapping;
            if heap.is_guarded(mapping.base)
                && watches.iter().all(|it| it.mapping.base != mapping.base)
            {
                let (expected, found) =
                    (canary(mapping.base, 2 * half), HostBlock::new(2 * guard_bytes, 1)?);
                watches.push(Watch { mapping, expected, found });
                guards.push(Use { addr: mapping.base, ..used });
            }
        }
        // `host` gives the host's side of a canary, from its start in the watch's own memory.
        let transfer_canaries = |host: fn(&Watch, usize) -> Host| {
            let submission = lease.transfer(Operation::Guard, &guards, |queue, starts| {
                for (watch, &start) in watches.iter().zip(starts) {
                    let (before, after) =
                        (start.offset - guard_bytes, start.offset + watch.mapping.len_bytes);
                    for (offset, at) in [(before, 0), (after, half)] {
                        // SAFETY: the pool left `guard_bytes` on each side of the leased allocation. The host
                        // memory outlives the wait below, which every path reaches.
                        unsafe { host(watch, at).enqueue(queue, Place { offset, ..start }, half) }?;
                    }
                }
                Ok(())
            });
            submission.map(|mut submission| submission.receipt())
        };
        let written = transfer_canaries(|watch, at| Host::Source(watch.expected[at..].as_ptr()));
        let launched = written.and_then(|written| {
            // The kernel claims the guards too, since it may overrun into them.
            launch(&mut lease.submit(lease.uses()))?;
            let found =
                |watch: &Watch, at| Host::Destination(watch.found.as_mut_ptr().wrapping_add(at));
            Ok((written, transfer_canaries(found)))
        });
        drop(lease);
        let finished = scheduler.drain(self.timeline());
        let (written, read) = launched?;
        // The kernel has run, so the call cannot fail now. Canaries whose transfer failed prove nothing.
        let checked = finished.and(read).and_then(|read| {
            if written.has_failed() || read.has_failed() {
                Ok(())
            } else {
                watches
                    .iter()
                    .try_for_each(|watch| self.check_canaries(watch))
                    .map_err(|error| error.context(format_args!("kernel `{kernel}`")))
            }
        });
        checked.unwrap_or_else(|error| scheduler.report_later(self.timeline(), error));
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
}
