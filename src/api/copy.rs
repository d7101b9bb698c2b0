//! Fills and copies. Only the last command of a part changes the destination, so a part that fails leaves it as it was.

use super::allocation::Allocation;
use super::operand::Operand;
use super::parts::{Part, Route};
use super::staging::Staging;
use super::stream::{Stream, blame_side};
use super::transfer::Host;
use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::backend::{Place, Queue, Rows};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Access;
use crate::ranges::page_by_parts;
use crate::schedule::Operation;

/// The longest pattern that drivers repeat.
const MAX_PATTERN_BYTES: usize = 128;

impl Stream {
    /// Queues setting `len` elements to `value`.
    ///
    /// Drivers repeat patterns of 1, 2, 4 ... 128 bytes at a multiple of that size. Any other fill
    /// is built in host memory and written.
    ///
    /// # Errors
    ///
    /// A bad range, or a driver failure.
    pub fn fill<P: AsVPtr>(&self, dst: P, value: P::Element, len: usize) -> Result<()> {
        let len_bytes = bytes_of::<P::Element>(len);
        self.fill_bytes(dst.as_vptr().addr(), bytemuck::bytes_of(&value), len_bytes)
    }

    /// Like [`Stream::fill`], for a pattern whose size is known only at run time.
    ///
    /// # Errors
    ///
    /// Also `InvalidInput` unless the pattern divides `len_bytes`.
    pub fn fill_bytes(&self, dst: VAddr, pattern: &[u8], len_bytes: u64) -> Result<()> {
        if len_bytes == 0 || !len_bytes.is_multiple_of(pattern.len() as u64) {
            self.check(dst, len_bytes)?;
            let message =
                format!("a pattern of {} bytes does not divide {len_bytes} bytes", pattern.len());
            return if len_bytes == 0 { Ok(()) } else { Err(Error::invalid(message)) };
        }
        let pattern = shortest_period(pattern);
        if self.needs_parts(dst, len_bytes) {
            self.fill_by_parts(dst, pattern, len_bytes)
        } else {
            self.fill_piece(dst, pattern, len_bytes)
        }
    }

    fn fill_by_parts(&self, dst: VAddr, pattern: &[u8], len_bytes: u64) -> Result<()> {
        self.check(dst, len_bytes)?;
        let period = pattern.len() as u64;
        // A part can begin or end within a pattern, and a command repeats only whole ones.
        let thirds = |Part { dst: start, len_bytes, .. }| {
            let first = start.next_multiple_of(period).min(start + len_bytes);
            let last = ((start + len_bytes) / period * period).max(first);
            let thirds = [start..first, first..last, last..start + len_bytes];
            thirds.into_iter().filter(|bytes| !bytes.is_empty()).map(Part::of)
        };
        let parts = self.parts_to_write(dst, None, Rows::single(len_bytes))?.flat_map(thirds);
        let route = Route::new([(self, dst)]);
        let fill = |part: &Part| {
            let pattern = &pattern[(part.dst % period) as usize..];
            let pattern = &pattern[..part.len_bytes.min(period) as usize];
            self.fill_part(&route, dst + part.dst, pattern, part.len_bytes)
        };
        self.write_parts(dst, parts, fill).map(drop)
    }

    fn fill_part(&self, route: &Route, dst: VAddr, pattern: &[u8], len_bytes: u64) -> Result<()> {
        let in_place = || {
            let staging = self.staged_pattern(pattern, len_bytes)?;
            // SAFETY: the staging memory is this long, and is this call's own.
            unsafe { self.transfer_in_place(dst, Host::Source(staging.as_mut_ptr()), len_bytes) }
        };
        route.run(|| self.fill_piece(dst, pattern, len_bytes), in_place)
    }

    fn fill_piece(&self, dst: VAddr, pattern: &[u8], len_bytes: u64) -> Result<()> {
        let period = pattern.len();
        if period.is_power_of_two()
            && period <= MAX_PATTERN_BYTES
            && dst.get().is_multiple_of(period as u64)
        {
            let operand =
                Operand { alignment: period as u64, ..Operand::destination(dst, len_bytes) };
            if self.fill_on_host(dst, pattern, len_bytes)? {
                return Ok(());
            }
            // SAFETY: the submission checked the range and its alignment for the pattern.
            let fill =
                |queue: &dyn Queue, at: &[Place]| unsafe { queue.fill(at[0], pattern, len_bytes) };
            let call = (self.timeline(), &[operand][..]);
            match self.shared().run(call, |_, error| error, |it| it.enqueue(Operation::Fill, fill))
            {
                // The address is aligned, but its offset in the buffer is not.
                Err(error) if error.kind() == ErrorKind::Misaligned => {}
                filled => return filled,
            }
        }
        self.check(dst, len_bytes)?;
        self.write_staged(dst, self.staged_pattern(pattern, len_bytes)?, len_bytes)
    }

    fn staged_pattern(&self, pattern: &[u8], len_bytes: u64) -> Result<Staging> {
        let staging = Staging::new(&self.shared().staging, len_bytes)?;
        // SAFETY: the block is new, zeroed and this long.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(staging.as_mut_ptr(), len_bytes as usize) };
        bytes.chunks_exact_mut(pattern.len()).for_each(|element| element.copy_from_slice(pattern));
        Ok(staging)
    }

    /// Queues a copy of `len` elements within the device. The ranges may overlap, as for `memmove`.
    /// Between two devices, use [`Stream::copy_from`].
    ///
    /// Where the driver cannot overlap them, the copy goes through a temporary allocation. If the
    /// device has no room for one it goes through the host, and then the call waits for the stream.
    ///
    /// # Errors
    ///
    /// A bad range, or a driver failure.
    pub fn copy<D, S>(&self, dst: D, src: S, len: usize) -> Result<()>
    where
        D: AsVPtr,
        S: AsVPtr<Element = D::Element>,
    {
        self.copy_bytes(dst.as_vptr().addr(), src.as_vptr().addr(), bytes_of::<D::Element>(len))
    }

    pub(super) fn copy_bytes(&self, dst: VAddr, src: VAddr, len_bytes: u64) -> Result<()> {
        if len_bytes == 0
            || dst == src
            || !(self.needs_parts(dst, len_bytes) || self.needs_parts(src, len_bytes))
        {
            match self.copy_piece(dst, src, len_bytes) {
                Err(error) if error.is_shortage() => {
                    // The attempt itself, or another thread, may have made a range already.
                    page_by_parts(&self.shared().pager, &[dst.get(), src.get()])?;
                    if !(self.is_reserved(dst) || self.is_reserved(src)) {
                        return Err(error);
                    }
                }
                copied => return copied,
            }
        }
        self.check(dst, len_bytes).map_err(|error| blame_side(0, error))?;
        self.check(src, len_bytes).map_err(|error| blame_side(1, error))?;
        self.copy_rows_by_parts(dst, src, Rows::single(len_bytes))
    }

    pub(super) fn copy_rows_by_parts(&self, dst: VAddr, src: VAddr, rows: Rows) -> Result<()> {
        self.copy_by_parts(dst, (self, src), rows, |dst, src, len_bytes| {
            self.copy_piece(dst, src, len_bytes)
        })
    }

    /// Runs `copy` for each part of a checked copy from the device of `from`. The sides overlap only if there is one row.
    pub(super) fn copy_by_parts(
        &self,
        dst: VAddr,
        (from, src): (&Stream, VAddr),
        rows: Rows,
        copy: impl Fn(VAddr, VAddr, u64) -> Result<()>,
    ) -> Result<()> {
        let parts = self.parts_to_write(dst, Some((from, src)), rows)?;
        let route = Route::new([(self, dst), (from, src)]);
        let write = |part: &Part| {
            let (dst, src, len_bytes) = (dst + part.dst, src + part.src, part.len_bytes);
            if part.is_zero {
                from.check_undamaged(src, len_bytes)?;
                return self.fill_part(&route, dst, &[0], len_bytes);
            }
            let in_place = || self.copy_in_place(dst, (from, src), len_bytes);
            route.run(|| copy(dst, src, len_bytes), in_place)
        };
        // Rising parts would overwrite the source before it is read.
        if from.device() == self.device() && src < dst && dst < src + rows.width_bytes {
            self.write_parts(dst, parts.rev(), write).map(drop)
        } else {
            self.write_parts(dst, parts, write).map(drop)
        }
    }

    fn copy_piece(&self, dst: VAddr, src: VAddr, len_bytes: u64) -> Result<()> {
        let operands = [Operand::destination(dst, len_bytes), Operand::source(src, len_bytes)];
        let overlaps = dst.get().abs_diff(src.get()) < len_bytes;
        if len_bytes == 0
            || dst == src
            || overlaps && !self.device().capabilities().overlapping_copies
        {
            self.check(dst, len_bytes).map_err(|error| blame_side(0, error))?;
            self.check(src, len_bytes).map_err(|error| blame_side(1, error))?;
            return if overlaps && dst != src {
                self.copy_overlapping(operands, len_bytes)
            } else {
                Ok(())
            };
        }
        // SAFETY: the submission checked both ranges, which overlap only where the driver allows that.
        let copy = |queue: &dyn Queue, at: &[Place]| unsafe { queue.copy(at[0], at[1], len_bytes) };
        self.shared()
            .run((self.timeline(), &operands), blame_side, |it| it.enqueue(Operation::Copy, copy))
    }

    #[cold]
    fn copy_overlapping(&self, [dst, src]: [Operand; 2], len_bytes: u64) -> Result<()> {
        let len = usize::try_from(len_bytes).unwrap_or(usize::MAX);
        let through = |temporary: Allocation<u8>| {
            let via = Operand::new(temporary.addr(), len_bytes, Access::Write);
            let mut submission =
                self.shared().submit(self.timeline(), &[dst, src, via], blame_side)?;
            // SAFETY: the submission checked all three ranges. The temporary was live before that, so it
            // overlaps neither of the others.
            submission.enqueue(Operation::Copy, |queue, at| unsafe {
                queue.copy(at[2], at[1], len_bytes)?;
                queue.copy(at[0], at[2], len_bytes)
            })
        };
        match self.allocate_temporary(len_bytes)?.map(through) {
            Some(copied) if !copied.as_ref().is_err_and(Error::is_shortage) => copied,
            _ => self.copy_through_host([dst, src], len),
        }
    }

    fn copy_through_host(&self, operands: [Operand; 2], len: usize) -> Result<()> {
        let shared = self.shared();
        let staging = Staging::new(&shared.staging, len as u64)?;
        // Calls on this memory wait for the lease, so the lease is taken only once the copy can start.
        self.await_turn(&operands)?;
        let lease = shared.lease(self.timeline(), &operands, blame_side)?;
        // SAFETY: the range is leased, and the staging memory outlives the wait below.
        let read = |queue: &dyn Queue, at: &[Place]| unsafe {
            queue.read(staging.as_mut_ptr(), at[0], len).map(drop)
        };
        let receipt =
            lease.transfer(Operation::Read, &[lease.uses()[1].without_data()], read)?.receipt();
        // A driver may take a write's bytes at once, so the read must have ended first.
        shared.scheduler.drain(self.timeline())?;
        // SAFETY: the range is leased, and the staging memory is kept until the write is done (O2).
        let write = |queue: &dyn Queue, at: &[Place]| unsafe {
            queue.write(at[0], staging.as_mut_ptr(), len).map(drop)
        };
        if receipt.has_failed() {
            return shared.scheduler.take_own_failure(&receipt);
        }
        lease.transfer(Operation::Copy, lease.uses(), write)?.keep(staging);
        Ok(())
    }
}

/// The shortest power-of-two prefix that repeats to `element`, or else all of it. Zeros so become
/// one byte, which a driver can repeat anywhere.
fn shortest_period(element: &[u8]) -> &[u8] {
    let periods = (0..=MAX_PATTERN_BYTES.ilog2()).map(|bit| 1 << bit);
    let mut divisors =
        periods.filter(|period| *period < element.len() && element.len().is_multiple_of(*period));
    let period = divisors.find(|&period| element[period..] == element[..element.len() - period]);
    &element[..period.unwrap_or(element.len())]
}
