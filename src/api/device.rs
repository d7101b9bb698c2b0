//! An open device: its memory, and the source of its streams and kernels.

use std::fmt;

use super::report::Report;
use super::shared::Shared;
use super::stats::Stats;
use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::backend::{Backend, Capabilities, Properties};
use crate::error::{DeviceId, Error, ErrorKind, Result};
use crate::fork::ProcessBound;
use crate::heap::Heap;
use crate::ranges::{page_large_by_parts, place_in};
use crate::space::{BufferId, Mapping, Origin};
use crate::sync::Arc;

/// A device with its own address space and pool. Clones share it.
///
/// The device closes when the last handle made from it is dropped: a clone, or a stream, an allocation or the like.
/// Closing waits for queued work, and frees the remaining allocations.
///
/// ```
/// let device = vaddr::Device::open("cpu,budget=64MiB")?;
/// let weights = device.allocate::<f32>(1000)?;
/// let resolved = device.resolve(&weights + 10)?;
/// assert_eq!((resolved.base, resolved.len_bytes), (weights.addr(), 4000));
/// # Ok::<(), vaddr::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(pub(super) Arc<ProcessBound<Shared>>);

/// The allocation and storage behind an address. Only a [pin](crate::Stream::pin) keeps the answer true, and yields a
/// `cl_mem`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resolved {
    /// The start of the allocation.
    pub base: VAddr,
    /// The size of the whole allocation.
    pub len_bytes: u64,
    /// The driver buffer that holds it, or [`BufferId::SPILLED`] or [`BufferId::RESERVED`].
    pub buffer: BufferId,
    /// The byte offset of the address itself in that buffer, or in its reserved range. It means nothing for spilled memory.
    pub offset: u64,
}

impl Resolved {
    #[inline]
    fn new(heap: &Heap, addr: VAddr, mapping: Mapping) -> Self {
        let Mapping { base, len_bytes, buffer, .. } = mapping;
        let (buffer, offset) = match mapping.origin {
            Origin::BY_PARTS => place_in(heap, mapping, addr.get()),
            _ => (buffer, mapping.offset_of(addr.get())),
        };
        Self { base: VAddr::new(base), len_bytes, buffer, offset }
    }
}

impl Device {
    /// Tells this device from all others, and appears in its error messages.
    pub fn id(&self) -> DeviceId {
        self.0.heap.device().id()
    }

    /// The device's name, limits and raw handles.
    pub fn properties(&self) -> &Properties {
        &self.0.properties
    }

    /// The capabilities of its backend, which decide among other things how far its streams can overlap.
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.scheduler.capabilities
    }

    /// See [`Capabilities::queued_peer_calls`].
    pub(super) fn queues_calls_with(&self, other: &Self) -> bool {
        self.capabilities().queued_peer_calls && self.backend().shares_memory_with(other.backend())
    }

    /// Frees raw or adopted memory. The call never waits, and work that is already queued is not affected. Freeing null
    /// does nothing.
    ///
    /// # Errors
    ///
    /// `Interior` unless `ptr` is an allocation's start, `Owned` if an [`Allocation`](crate::Allocation)
    /// holds it, and those of [`Device::resolve`].
    #[inline]
    pub fn free(&self, ptr: impl AsVPtr) -> Result<()> {
        let addr = ptr.as_vptr().addr();
        // Only an adopted buffer has a reference to drop, and releasing CUDA memory would wait.
        if !addr.is_null()
            && self.0.pager.allocator.free_raw(addr)?
            && !(self.0.heap.limits.has_real_pointers || self.0.hides_real_pointers)
        {
            self.0.pager.allocator.release_spent_blocks();
        }
        Ok(())
    }

    /// Decodes an address inside an allocation, or at its end. For a good address this takes
    /// no lock and writes no shared memory, unless the allocation is large and is paged by parts.
    ///
    /// # Errors
    ///
    /// `Null`, `Freed`, `Foreign`, `OutOfBounds` or `Unallocated`.
    #[inline]
    pub fn resolve(&self, ptr: impl AsVPtr) -> Result<Resolved> {
        let addr = ptr.as_vptr().addr();
        match self.0.heap.decode_lock_free(addr) {
            Some(mapping) => Ok(Resolved::new(&self.0.heap, addr, mapping)),
            None => Ok(Resolved::new(&self.0.heap, addr, self.0.heap.decode_locked(addr, 0)?)),
        }
    }

    /// Checks that `len` elements at `ptr` lie in one live allocation.
    ///
    /// # Errors
    ///
    /// The errors of [`Device::resolve`].
    pub fn check_range<P: AsVPtr>(&self, ptr: P, len: usize) -> Result<()> {
        self.0.heap.decode(ptr.as_vptr().addr(), bytes_of::<P::Element>(len)).map(drop)
    }

    /// The elements from `origin` to `ptr`, as `ptr - origin` in C. Plain subtraction gives a meaningless number for two
    /// allocations, and this refuses them.
    ///
    /// # Errors
    ///
    /// `OutOfBounds` for two allocations, `Misaligned` unless they are a whole number of elements apart, and those of
    /// [`Device::resolve`].
    pub fn offset_from<P: AsVPtr>(
        &self,
        ptr: P,
        origin: impl AsVPtr<Element = P::Element>,
    ) -> Result<i64> {
        let (addr, origin, heap) = (ptr.as_vptr().addr(), origin.as_vptr().addr(), &self.0.heap);
        let (ours, theirs) = (heap.decode(addr, 0)?, heap.decode(origin, 0)?);
        if ours.base != theirs.base {
            let [ours, theirs] = [ours, theirs].map(|it| heap.name_of(&it));
            let message = format!(
                "{addr} is in {ours} and {origin} is in {theirs}, so they have no difference"
            );
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let (bytes, step) =
            (addr.get().wrapping_sub(origin.get()) as i64, size_of::<P::Element>().max(1) as i64);
        if bytes % step != 0 {
            let message =
                format!("{addr} and {origin} are no whole number of {step}-byte elements apart");
            return Err(Error::new(ErrorKind::Misaligned, message));
        }
        Ok(bytes / step)
    }

    /// Waits for all the work that has been submitted to any of its streams, dropped ones too.
    ///
    /// # Errors
    ///
    /// The error that [`Stream::sync`](crate::Stream::sync) would report, for one stream. Other streams keep their
    /// failures for the next call.
    pub fn sync(&self) -> Result<()> {
        self.check_process()?;
        self.0.pager.follow_plan();
        let synced = self.0.scheduler.sync_all();
        self.0.pager.allocator.release_spent_blocks();
        self.0.heap.flush_outputs();
        synced
    }

    /// Labels the allocation that holds `ptr`, for errors and reports.
    ///
    /// # Errors
    ///
    /// The errors of [`Device::resolve`].
    pub fn set_label(&self, ptr: impl AsVPtr, label: &str) -> Result<()> {
        self.0.pager.allocator.set_label(ptr.as_vptr().addr(), label)
    }

    /// Releases every empty block to the driver, and on the CPU every free page, waiting for their queued work. Also
    /// empties the streams' caches, and shrinks the library's own tables. If small parts of ranges hold blocks that are mostly free,
    /// it first moves those parts together.
    ///
    /// # Errors
    ///
    /// If the driver fails to wait. The blocks are then released later.
    pub fn trim(&self) -> Result<()> {
        self.check_process()?;
        self.0.pager.trim()
    }

    /// Like [`Device::trim`], without waiting for queued work. A block that has some is released by a later sync.
    pub fn trim_idle(&self) {
        if self.check_process().is_ok() {
            self.0.pager.trim_idle();
        }
    }

    /// The current counts. In a forked child they are all 0.
    pub fn stats(&self) -> Stats {
        let counts = self.check_process().map(|()| (self.0.heap.counts(), self.0.staging.get()));
        let (counts, staging_bytes) = counts.unwrap_or_default();
        Stats::of(&counts, staging_bytes)
    }

    /// Sets the peaks in [`Stats`] to the current counts, so that you can measure one phase of a program. The pool still keeps as
    /// much memory as it would have.
    pub fn reset_peaks(&self) {
        if self.check_process().is_ok() {
            self.0.heap.reset_peaks();
        }
    }

    /// Checks that this process opened the device. A forked child cannot use a device that it inherited:
    /// calls fail as this one does, and dropping a handle releases nothing.
    ///
    /// # Errors
    ///
    /// `Unsupported` in a forked child.
    #[inline]
    #[doc(hidden)]
    pub fn check_process(&self) -> Result<()> {
        ProcessBound::maker(&self.0).check(self)
    }

    /// Moves allocations out of sparse blocks and gives those back, with all empty ones. Moves at most `most_bytes`,
    /// and returns the number of bytes moved. Addresses stay valid.
    ///
    /// Pinned and adopted memory stays put, and so do real pointers, for which this is [`Device::trim`]. The call waits
    /// for the queued work on the blocks that it empties or releases.
    ///
    /// ```
    /// let device = vaddr::Device::open("opencl")?;
    /// let mut all: Vec<_> = (0..64).map(|_| device.allocate::<u8>(1 << 17)).collect::<Result<_, _>>()?;
    /// all = all.into_iter().step_by(4).collect();
    /// assert!(device.compact(u64::MAX)? > 0);
    /// assert_eq!(device.stats().reserved_bytes, 16 << 17);
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// A driver failure, or `OutOfMemory` if the host has no room to stage a block. No data is lost.
    pub fn compact(&self, most_bytes: u64) -> Result<u64> {
        self.check_process()?;
        self.0.pager.compact(most_bytes)
    }

    /// Changes the most that the device holds from the driver, so that a program can give memory back while it runs, and take it
    /// again later. For a lower budget the call releases idle memory, compacts and, with `spill=on`, spills.
    ///
    /// ```
    /// let device = vaddr::Device::open("opencl,budget=4MiB,spill=on")?;
    /// let stream = device.stream()?;
    /// let all = [1u8, 2, 3].map(|value| stream.upload(&vec![value; 1 << 20]));
    /// device.set_budget(1 << 20)?;
    /// assert_eq!((device.stats().reserved_bytes, device.stats().absent_bytes), (1 << 20, 2 << 20));
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `OutOfMemory` if the memory that cannot leave does not fit, or a driver failure. No data is lost, and after `OutOfMemory` the old
    /// budget stays.
    pub fn set_budget(&self, budget_bytes: u64) -> Result<()> {
        self.check_process()?;
        let pager = &self.0.pager;
        let set = pager.set_budget(budget_bytes).and_then(|()| page_large_by_parts(pager));
        self.0.heap.flush_outputs();
        set
    }

    /// Lists the device's memory, in time proportional to the live allocations.
    ///
    /// ```
    /// let device = vaddr::Device::open("cpu")?;
    /// let _weights = device.allocate::<f32>(1000)?.labelled("weights");
    /// let report = device.report();
    /// assert_eq!(report.labels[0].live_bytes, 4000);
    /// assert!(report.to_json().contains(r#""label": "weights""#));
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    pub fn report(&self) -> Report {
        let found = self.check_process().map(|()| (self.0.heap.inventory(), self.0.staging.get()));
        let (inventory, staging_bytes) = found.unwrap_or_default();
        Report::new(self.0.heap.device(), inventory, staging_bytes)
    }

    /// Calls `receive` with a last report, which lists the leaks, on the thread that closes the device.
    /// A handle of this device inside `receive` would keep it open for ever.
    pub fn on_close(&self, receive: impl FnOnce(&Report) + Send + 'static) {
        if self.check_process().is_ok() {
            self.0.on_close.lock().push(Box::new(receive));
        }
    }

    pub(super) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// Refuses a handle, described by `what`, that was made on another device.
    #[inline]
    pub(super) fn check_owns(&self, owner: &Self, what: impl fmt::Display) -> Result<()> {
        if self == owner {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Foreign,
            format!("{what} was used on {self} but belongs to {owner}"),
        ))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

/// As in error messages: `device 2 (opencl:0)`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.heap.device().fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
