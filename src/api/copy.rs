//! Fills and copies. Only the last command of each call changes the destination, so a call that
//! fails leaves it as it was.

use super::transfer::Host;
use super::{Decoded, Stream, position};
use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::backend::HostMemory;
use crate::device::{Allocation, Patience, arena_of};
use crate::error::{Error, ErrorKind, Result};
use crate::host_block::HostBlock;
use crate::kernel::Access;
use crate::order::Order;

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
        let mut order = self.order_for(len_bytes, [(dst, Access::Write)])?;
        let Some(Decoded { block, place }) = self.decode(&order, dst, len_bytes)? else {
            return Ok(());
        };
        if !len_bytes.is_multiple_of(pattern.len() as u64) {
            return Err(Error::invalid(format!(
                "a pattern of {} bytes does not divide {len_bytes} bytes",
                pattern.len()
            )));
        }
        let pattern = shortest_period(pattern);
        let period = pattern.len();
        if period.is_power_of_two()
            && period <= MAX_PATTERN_BYTES
            && position(dst, place).is_multiple_of(period as u64)
        {
            // SAFETY: the range was decoded under this lock (O1), and the pattern was just checked.
            let fill = || unsafe { self.0.queue.fill(place, pattern, len_bytes) };
            return order.submit(self.0.lane, &[(block, Access::Write)], fill);
        }
        drop(order);
        let staging = HostBlock::new(len_bytes, 1)?;
        // SAFETY: the block is new, zeroed and this long.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(staging.as_mut_ptr(), len_bytes as usize) };
        bytes.chunks_exact_mut(period).for_each(|element| element.copy_from_slice(pattern));
        self.write_staged(dst, staging, len_bytes)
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

    fn copy_bytes(&self, dst: VAddr, src: VAddr, len_bytes: u64) -> Result<()> {
        let mut order = self.order_for(len_bytes, [(dst, Access::Write), (src, Access::Read)])?;
        let Some((to, from)) = self.decode_pair(&order, dst, src, len_bytes)? else {
            return Ok(());
        };
        let overlaps =
            to.block == from.block && to.place.offset.abs_diff(from.place.offset) < len_bytes;
        if overlaps && !self.device().properties().overlapping_copies {
            drop(order);
            return self.copy_overlapping(dst, src, len_bytes);
        }
        // SAFETY: both ranges were decoded under this lock (O1), and overlap only where allowed.
        let copy = || unsafe { self.0.queue.copy(to.place, from.place, len_bytes) };
        order.submit(self.0.lane, &[(from.block, Access::Read), (to.block, Access::Write)], copy)
    }

    /// `None` if there is nothing to copy.
    fn decode_pair(
        &self,
        order: &Order,
        dst: VAddr,
        src: VAddr,
        len_bytes: u64,
    ) -> Result<Option<(Decoded, Decoded)>> {
        let to =
            self.decode(order, dst, len_bytes).map_err(|error| error.context("destination"))?;
        let from = self.decode(order, src, len_bytes).map_err(|error| error.context("source"))?;
        Ok(to.zip(from).filter(|_| dst != src))
    }

    #[cold]
    fn copy_overlapping(&self, dst: VAddr, src: VAddr, len_bytes: u64) -> Result<()> {
        let (queue, lane) = (&self.0.queue, self.0.lane);
        let len = usize::try_from(len_bytes).unwrap_or(usize::MAX);
        let temporary = match self.device().allocate_in::<u8>(arena_of(lane), len, Patience::Fail) {
            Ok(temporary) => Some(temporary),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => None,
            Err(error) => return Err(error),
        };
        let via = temporary.as_ref().map_or(VAddr::NULL, Allocation::addr);
        let mut order = self.order_for(
            len_bytes,
            [(dst, Access::Write), (src, Access::Read), (via, Access::Write)],
        )?;
        let Some((to, from)) = self.decode_pair(&order, dst, src, len_bytes)? else {
            return Ok(());
        };
        let mut touches = vec![(from.block, Access::Read), (to.block, Access::Write)];
        if let Some(temporary) = &temporary {
            let via = self.decode(&order, temporary.addr(), len_bytes)?.expect("it is not empty");
            touches.push((via.block, Access::ReadWrite));
            // SAFETY: all three were decoded under this lock (O1), and the temporary was live
            // before that, so it overlaps neither of the others.
            return order.submit(lane, &touches, || unsafe {
                queue.copy(via.place, from.place, len_bytes)?;
                queue.copy(to.place, via.place, len_bytes)
            });
        }
        let staging = HostBlock::new(len_bytes, 1)?;
        // SAFETY: both ranges were decoded under this lock (O1). The read is waited for, and the
        // staging memory is parked behind the write (O2).
        let written = order.submit(lane, &touches, || unsafe {
            // A driver may take a write's bytes at once. The lock is kept, so the copy stays whole.
            queue.read(staging.as_mut_ptr(), from.place, len)?.wait()?;
            queue.write(to.place, staging.as_mut_ptr(), len)
        })?;
        order.park(lane, written, Box::new(staging));
        Ok(())
    }

    /// Queues a write from a block that was made with `len_bytes`.
    pub(super) fn write_staged(
        &self,
        dst: VAddr,
        staging: HostBlock,
        len_bytes: u64,
    ) -> Result<()> {
        let host = Host::Source(staging.as_mut_ptr());
        // SAFETY: the block is this long, and is parked until the write is done (O2).
        if let Some(write) = unsafe { self.start(dst, host, len_bytes as usize) }? {
            self.order().park(self.0.lane, (*write.fence).clone(), Box::new(staging));
        }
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
