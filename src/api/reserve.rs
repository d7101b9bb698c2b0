//! Reserved ranges, their regions, and giving their storage back.

use std::ops::Range;

use bytemuck::Pod;

use super::allocation::Allocation;
use super::device::Device;
use super::parts::{Rest, run_in_turn};
use super::stream::Stream;
use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Grant, Holder};
use crate::kernel::Access;
use crate::schedule::{Session, Use};
use crate::space::{MAX_LEN_BYTES, Mapping};

impl Device {
    /// Reserves addresses for `len` elements, up to 2 TiB, with no storage. They read as zero, and get storage as calls
    /// name them, so the range may be larger than the device.
    ///
    /// Transfers, fills and copies can have any size. A launch, a pin or a job needs what it names on the device at
    /// once: a pointer's stated extent, or else its [region](Device::set_region), or else the whole range.
    ///
    /// ```
    /// let stream = vaddr::Device::open("opencl,budget=1MiB")?.stream()?;
    /// let flat = stream.device().reserve::<f32>(1 << 28)?;
    /// stream.write(&flat + 200_000_000, &[1.0, 2.0])?;
    /// assert_eq!(stream.read_vec(&flat + 199_999_999, 3)?, [0.0, 1.0, 2.0]);
    /// assert_eq!(stream.device().stats().live_bytes, 8);
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `TooLarge` above 2 TiB, `OutOfMemory` if the device has no addresses left, and `Unsupported` for a backend with
    /// real pointers that has no [sparse buffers](crate::backend::Backend::create_sparse_buffer).
    pub fn reserve<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        Ok(Allocation::new(self, self.reserve_for(Holder::Handle, bytes_of::<T>(len))?, len))
    }

    /// Like [`Device::reserve`], for a range that stays until [`Device::free`], or until the device closes.
    ///
    /// # Errors
    ///
    /// As [`Device::reserve`].
    pub fn reserve_raw(&self, len_bytes: u64) -> Result<VAddr> {
        Ok(self.reserve_for(Holder::Raw, len_bytes)?.base)
    }

    fn reserve_for(&self, holder: Holder, len_bytes: u64) -> Result<Grant> {
        self.check_process()?;
        let reserved = match len_bytes {
            ..=MAX_LEN_BYTES => self.0.pager.reserve(len_bytes, holder),
            _ => Err(Error::new(
                ErrorKind::TooLarge,
                format!("a range has at most {MAX_LEN_BYTES} bytes"),
            )),
        };
        reserved.map_err(|error| {
            error.context(format_args!("cannot reserve {len_bytes} bytes on {self}"))
        })
    }

    /// Declares `len` elements of a reserved range to be one region, for as long as the range lives. A kernel's pointer
    /// into it that states no extent then names just the region, and errors and reports use its label.
    ///
    /// # Errors
    ///
    /// A bad range, and `InvalidInput` if it is empty, overlaps another region, or is not from [`Device::reserve`].
    pub fn set_region<P: AsVPtr>(&self, ptr: P, len: usize, label: Option<&str>) -> Result<()> {
        self.0.heap.set_region(ptr.as_vptr().addr(), bytes_of::<P::Element>(len), label)
    }
}

impl Stream {
    /// Releases the storage of `len` elements of a reserved range, which then read as zero again. It is ordered as a
    /// write is, so work that is already queued is not affected.
    ///
    /// With real pointers it waits for that work, and releases whole pages only. Pinned bytes keep their storage, and
    /// are zeroed.
    ///
    /// # Errors
    ///
    /// A bad range, `InvalidInput` if it is not from [`Device::reserve`], or a driver failure.
    pub fn discard<P: AsVPtr>(&self, ptr: P, len: usize) -> Result<()> {
        let (addr, len_bytes) = (ptr.as_vptr().addr(), bytes_of::<P::Element>(len));
        if len_bytes == 0 {
            return self.check(addr, 0);
        }
        let (shared, addresses) = (self.shared(), addr.get()..addr.get().wrapping_add(len_bytes));
        let range = shared.heap.decode_reserved(addr, len_bytes, "`discard`")?;
        let discarded = match addr.is_pseudo() {
            true => self.discard_segments(&range, &addresses),
            false => shared.pager.release_pages(&range, &addresses, |session, kept| {
                session.clear();
                kept.iter().for_each(|kept| session.add_use(Use::of_zeroing(range, kept)));
                session.add_written(
                    range.buffer,
                    addresses.start - range.base..addresses.end - range.base,
                );
                self.zero_uses(session, &range, &addresses)
            }),
        };
        shared.heap.flush_log();
        discarded
    }

    fn discard_segments(&self, range: &Mapping, addresses: &Range<u64>) -> Result<()> {
        let shared = self.shared();
        let mut session = shared.scheduler.session();
        loop {
            let Some(parts) = shared.heap.plan_discard(addresses)? else {
                drop(session);
                session = shared.pager.await_rest(addresses)?;
                continue;
            };
            for part in parts.iter().filter(|part| part.is_kept) {
                session.add_use(Use::of_zeroing(part.segment, &part.addresses));
            }
            for part in parts.iter().filter(|part| !part.is_kept) {
                let [start, end] =
                    [part.addresses.start, part.addresses.end].map(|it| part.segment.offset_of(it));
                session.add_written(part.segment.buffer, start..end);
            }
            if session.is_admitted(false) {
                self.zero_uses(&mut session, range, addresses)?;
                shared.heap.commit_discard(addresses);
                return Ok(());
            }
            session.await_admission();
            session = shared.scheduler.session();
        }
    }

    /// Zeroes the session's uses, in a submission that counts as a write of all of `addresses`.
    fn zero_uses(
        &self,
        session: &mut Session<'_>,
        range: &Mapping,
        addresses: &Range<u64>,
    ) -> Result<()> {
        let lens = Vec::from_iter(session.uses().iter().map(|used| used.reach.stated_bytes()));
        let written = (std::slice::from_ref(addresses), Access::Write);
        let broken = session.submit_over(self.timeline(), range, written, |queue, places| {
            // SAFETY: each use is a resident part of a range that is not empty.
            let zero = |&(&at, len_bytes): &_| unsafe { queue.fill(at, &[0], len_bytes) };
            match run_in_turn(places.iter().zip(lens), zero) {
                Ok(()) => Ok(None),
                Err(Rest { error, has_begun: true, .. }) => Ok(Some(error)),
                Err(Rest { error, .. }) => Err(error),
            }
        })?;
        if let Some(error) = broken {
            session.break_off(self.timeline(), "a discard", &error);
        }
        Ok(())
    }
}
