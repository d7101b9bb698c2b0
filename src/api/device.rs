//! An open device: its memory, and the source of its streams and kernels.

mod adopt;
mod allocation;
mod kernel;
mod mover;
mod open;
mod report;
mod room;
mod stats;
mod supply;

use std::fmt;

use bytemuck::Pod;

use crate::addr::{AsVPtr, VAddr, bytes_of};
use crate::backend::{Backend, Properties};
use crate::error::{DeviceId, DeviceName, Error, ErrorKind, Result};
use crate::fork::ProcessBound;
use crate::heap::{Heap, Holder};
use crate::order::Order;
use crate::pool::Limits;
use crate::space::{BufferId, Mapping};
use crate::sync::{Arc, Mutex};

pub use allocation::{Allocation, Request};
pub use kernel::Kernel;
pub use open::{DeviceListing, KindListing, devices};
pub use report::{AllocationReport, BlockReport, LabelReport, Report};
pub use stats::Stats;
pub(crate) use supply::{DEVICE_ARENA, Patience, arena_of};

/// A device with its own address space and pool. Clones share it.
///
/// It closes when the last handle made from it is dropped: clones, streams, kernels, events and
/// allocations. Closing waits for queued work, and frees what is still allocated.
///
/// ```
/// let device = vaddr::Device::open("cpu,budget=64MiB")?;
/// let weights = device.allocate::<f32>(1000)?;
/// let resolved = device.resolve(&weights + 10)?;
/// assert_eq!((resolved.base, resolved.len_bytes), (weights.addr(), 4000));
/// # Ok::<(), vaddr::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(pub(crate) Arc<ProcessBound<Shared>>);

/// Aligned so that decoding, which reads `heap`, shares no cache line with the reference counts.
#[repr(align(128))]
pub(crate) struct Shared {
    pub heap: Arc<Heap>,
    /// With `max_buffer_bytes` lowered to what the options and the space allow.
    pub properties: Properties,
    pub backend: Arc<dyn Backend>,
    /// The pool's, which never change.
    pub limits: Limits,
    programs: kernel::ProgramCache,
    on_close: Mutex<Vec<OnClose>>,
    pub order: OwnLine<Mutex<Order>>,
    supply: OwnLine<Mutex<()>>,
}

type OnClose = Box<dyn FnOnce(&Report) + Send>;

/// Keeps a value that is written often away from its neighbours' cache lines.
#[repr(align(128))]
pub(crate) struct OwnLine<T>(T);

impl<T> std::ops::Deref for OwnLine<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// What an address names. Only a [pin](crate::Stream::pin) keeps that true, and yields a `cl_mem`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resolved {
    /// The start of the allocation.
    pub base: VAddr,
    /// The size of the whole allocation.
    pub len_bytes: u64,
    /// The driver buffer that holds it, or [`BufferId::SPILLED`].
    pub buffer: BufferId,
    /// The byte offset of the address itself in that buffer.
    pub offset: u64,
}

impl Resolved {
    #[inline]
    fn new(addr: VAddr, mapping: Mapping) -> Self {
        let Mapping { base, len_bytes, buffer, .. } = mapping;
        Self { base: VAddr::new(base), len_bytes, buffer, offset: mapping.offset_of(addr.get()) }
    }
}

impl Device {
    /// Tells this device from all others, and appears in its error messages.
    pub fn id(&self) -> DeviceId {
        self.name().id()
    }

    /// The device's name, limits and raw handles.
    pub fn properties(&self) -> &Properties {
        &self.0.properties
    }

    /// Allocates `len` elements, whose contents are unspecified. A length of 0 gets an address too.
    ///
    /// # Errors
    ///
    /// `TooLarge` above the device's largest buffer, `OutOfMemory` if there is no room even after
    /// giving back empty blocks, compacting and spilling. For those it may wait for queued work.
    #[inline]
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        self.allocate_in(DEVICE_ARENA, len, Patience::Wait)
    }

    /// Allocates memory that stays until [`Device::free`], or until the device closes.
    ///
    /// # Errors
    ///
    /// As [`Device::allocate`], and `InvalidInput` for a bad alignment.
    ///
    /// ```
    /// # use vaddr::{Device, Request};
    /// let device = Device::open("cpu")?;
    /// let addr = device.allocate_raw(Request::bytes(100).aligned(4096).labelled("page"))?;
    /// assert_eq!(addr.get() % 4096, 0);
    /// device.free(addr)?;
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    #[inline]
    pub fn allocate_raw(&self, request: Request<'_>) -> Result<VAddr> {
        Ok(self.0.allocate(request, DEVICE_ARENA, Holder::Raw, Patience::Wait)?.base)
    }

    /// Frees raw or adopted memory. It never waits, and work that is already queued is not affected. Freeing
    /// null does nothing.
    ///
    /// # Errors
    ///
    /// `Interior` unless `ptr` is an allocation's start, `Owned` if an [`Allocation`] holds it, and
    /// those of [`Device::resolve`].
    #[inline]
    pub fn free(&self, ptr: impl AsVPtr) -> Result<()> {
        let addr = ptr.as_vptr().addr();
        // Only an adopted buffer has a reference to drop, and releasing CUDA memory would wait.
        if !addr.is_null() && self.0.heap.free_raw(addr)? && addr.is_pseudo() {
            self.0.release_spent_blocks();
        }
        Ok(())
    }

    /// Decodes an address inside an allocation, or at its end. For a good pseudo-pointer this takes
    /// no lock and writes no shared memory.
    ///
    /// # Errors
    ///
    /// `Null`, `Freed`, `Foreign`, `OutOfBounds` or `Unallocated`.
    #[inline]
    pub fn resolve(&self, ptr: impl AsVPtr) -> Result<Resolved> {
        let addr = ptr.as_vptr().addr();
        match self.0.heap.decode_lock_free(addr) {
            Some(mapping) => Ok(Resolved::new(addr, mapping)),
            None => Ok(Resolved::new(addr, self.0.heap.decode_locked(addr, 0)?)),
        }
    }

    /// Checks that `len` elements at `ptr` lie in one live allocation.
    ///
    /// # Errors
    ///
    /// Those of [`Device::resolve`].
    pub fn check_range<P: AsVPtr>(&self, ptr: P, len: usize) -> Result<()> {
        self.0.heap.decode(ptr.as_vptr().addr(), bytes_of::<P::Element>(len)).map(drop)
    }

    /// Names the allocation that holds `ptr`, for errors and reports.
    ///
    /// # Errors
    ///
    /// Those of [`Device::resolve`].
    pub fn set_label(&self, ptr: impl AsVPtr, label: &str) -> Result<()> {
        self.0.heap.set_label(ptr.as_vptr().addr(), label)
    }

    /// Gives every empty block back to the driver, waiting for its queued work.
    ///
    /// # Errors
    ///
    /// If the driver fails to wait. The blocks are then released later.
    pub fn trim(&self) -> Result<()> {
        self.0.trim()
    }

    /// Like [`Device::trim`], without waiting for queued work. A block that has some is released by a later sync.
    pub fn trim_idle(&self) {
        self.0.trim_idle();
    }

    /// The current counts. In a forked child they are all 0.
    pub fn stats(&self) -> Stats {
        self.check_process().map_or(Stats::NONE, |()| Stats::of(&self.0.heap.lock()))
    }

    /// Checks that this process opened the device. A forked child cannot use a device that it inherited:
    /// calls fail as this one does, and dropping a handle releases nothing.
    ///
    /// # Errors
    ///
    /// `Unsupported` in a forked child.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        ProcessBound::maker(&self.0).check(self)
    }

    pub(crate) fn name(&self) -> &DeviceName {
        &self.0.heap.device
    }

    /// Refuses a handle, described by `what`, that was made on another device.
    #[inline]
    pub(crate) fn check_owns(&self, owner: &Self, what: impl fmt::Display) -> Result<()> {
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
        self.name().fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.report_at_close();
        let order = std::mem::take(&mut *self.order.lock());
        if order.runs_on_this_thread() {
            // A host kernel dropped the last handle, and its thread cannot wait for itself. If no
            // thread can be started, the memory must leak rather than be freed under queued work.
            let closing = std::mem::ManuallyDrop::new((order, self.backend.clone()));
            let close = move || drop(std::mem::ManuallyDrop::into_inner(closing));
            let _ = std::thread::Builder::new().name("vaddr-close".into()).spawn(close);
        }
    }
}
