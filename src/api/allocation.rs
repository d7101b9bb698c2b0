//! Requests for memory, and the handle that owns it.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Add;

use bytemuck::Pod;

use super::device::Device;
use super::shared::Shared;
use super::stream::Stream;
use crate::addr::{AsVPtr, VAddr, VPtr, bytes_of};
use crate::alloc::{Allocator, DEVICE_ARENA, Exit, Miss, PoolRequest, RESERVE_HINT, arena_of};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Grant, Holder, State};
use crate::pool::Arena;
use crate::ranges::{allocate_range, page_new_by_parts};
use crate::space::{MAX_ALIGNMENT, MAX_LEN_BYTES, Origin, RecordId};

/// The parameters of [`Device::allocate_with`] and [`Device::allocate_raw`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a> {
    len_bytes: u64,
    alignment: u64,
    label: Option<&'a str>,
}

impl<'a> Request<'a> {
    /// `len_bytes` at the device's alignment.
    #[inline]
    pub fn bytes(len_bytes: u64) -> Self {
        Self { len_bytes, alignment: 1, label: None }
    }

    /// `len` elements at the device's alignment, or at the type's if that is larger.
    #[inline]
    pub fn array<T>(len: usize) -> Self {
        Self::bytes(bytes_of::<T>(len)).aligned(align_of::<T>() as u64)
    }

    /// Aligns the address, and its offset in an opaque buffer, to a power of two up to 512 KiB.
    #[inline]
    pub fn aligned(self, alignment: u64) -> Self {
        Self { alignment, ..self }
    }

    /// Labels the allocation, for errors and reports.
    pub fn labelled(self, label: &'a str) -> Self {
        Self { label: Some(label), ..self }
    }

    /// The same request aligned for `T`, and its number of elements.
    fn typed<T>(self) -> Result<(Self, usize)> {
        let Self { len_bytes, alignment, .. } = self;
        let len = len_bytes.checked_div(size_of::<T>() as u64).unwrap_or(0);
        // `u64::MAX` stands for a size that has overflowed, which is refused as too large.
        let len = usize::try_from(len)
            .ok()
            .filter(|&len| bytes_of::<T>(len) == len_bytes || len_bytes == u64::MAX);
        let len = len.ok_or_else(|| {
            Error::invalid(format!(
                "{len_bytes} bytes are no array of {}",
                std::any::type_name::<T>()
            ))
        })?;
        let least = if alignment.is_power_of_two() { align_of::<T>() as u64 } else { 0 };
        Ok((self.aligned(alignment.max(least)), len))
    }
}

/// Device memory that is freed on drop. `&allocation + n` is a pointer to its element `n`.
///
/// Dropping does not wait, unless that [closes the device](Device). Queued work is not affected.
pub struct Allocation<T> {
    /// One reference stands for all the handles that a cache has issued (C4),
    /// since counting each would take a quarter of the time and make threads share a line.
    device: ManuallyDrop<Device>,
    ptr: VPtr<T>,
    len: usize,
    record: RecordId,
    origin: Origin,
}

impl Shared {
    #[inline(always)]
    fn allocate(&self, request: Request<'_>, arena: Arena, holder: Holder) -> Result<Grant> {
        self.heap.check_process()?;
        let cached = if request.label.is_none() && request.alignment.is_power_of_two() {
            self.pager.allocator.allocate_cached(
                arena,
                (request.len_bytes, request.alignment),
                holder,
            )
        } else {
            Err(Origin::HEAP)
        };
        match cached {
            Ok(grant) => Ok(grant),
            Err(origin) => {
                // Taken apart, so that the usual case stays in registers.
                let Grant { base, record, origin, is_alone } =
                    self.allocate_in_pool(request, (arena, origin), holder)?;
                Ok(Grant { base, record, origin, is_alone })
            }
        }
    }

    #[inline(never)]
    fn allocate_in_pool(
        &self,
        Request { len_bytes, alignment, label }: Request<'_>,
        (arena, origin): (Arena, Origin),
        holder: Holder,
    ) -> Result<Grant> {
        let limits = self.heap.limits();
        let class_bytes = u64::from(origin.units()) * limits.alignment;
        let padded_bytes = limits.padded(len_bytes, alignment.min(MAX_ALIGNMENT)).max(class_bytes);
        let request =
            PoolRequest { len_bytes, alignment, padded_bytes, arena, holder, label, origin };
        let aligns = alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT;
        if aligns
            && alignment <= limits.alignment
            && len_bytes <= MAX_LEN_BYTES
            && limits.is_paged_by_parts(len_bytes)
        {
            return self.allocate_by_parts(&request);
        } else if !aligns || padded_bytes > self.properties.max_buffer_bytes {
            return Err(self.refuse(&request, aligns));
        }
        self.allocate_whole(&request)
    }

    #[cold]
    fn allocate_by_parts(&self, request: &PoolRequest<'_>) -> Result<Grant> {
        let PoolRequest { len_bytes, holder, label, .. } = *request;
        if len_bytes > self.heap.limits.largest_bytes() {
            return allocate_range(&self.pager, len_bytes, holder, label);
        }
        self.allocate_whole(request)
            .inspect(|grant| page_new_by_parts(&self.pager, grant.base.get()))
    }

    #[inline(always)]
    fn allocate_whole(&self, request: &PoolRequest<'_>) -> Result<Grant> {
        let grant = match &self.poison_timeline {
            Some(timeline) => self.allocate_poisoned(timeline, request),
            None => match self.pager.allocator.allocate_at_once(request) {
                Ok(grant) => {
                    self.heap.flush_outputs();
                    return Ok(grant);
                }
                Err(Miss::Full) => self.pager.allocate_beyond(request, &State::grant),
                Err(Miss::Other) => self.pager.allocate(request, &State::grant),
            },
        };
        self.heap.flush_outputs();
        grant
    }

    #[cold]
    fn refuse(&self, request: &PoolRequest<'_>, aligns: bool) -> Error {
        let PoolRequest { len_bytes, alignment, padded_bytes, .. } = *request;
        if !aligns {
            let limit = MAX_ALIGNMENT;
            return Error::invalid(format!(
                "alignment {alignment} is no power of two up to {limit}"
            ));
        }
        let size = match len_bytes {
            u64::MAX => format!("{len_bytes} bytes or more"),
            _ if self.heap.limits().guard_bytes > 0 => format!("{len_bytes} bytes between guards"),
            _ if padded_bytes > len_bytes => format!("{len_bytes} bytes aligned to {alignment}"),
            _ => format!("{len_bytes} bytes"),
        };
        let (device, limit) = (self.heap.device(), self.properties.max_buffer_bytes);
        let message = format!(
            "{size} is too large for {device}, whose largest buffer is {limit} bytes; {RESERVE_HINT}"
        );
        Error::too_large(padded_bytes, limit, message)
    }
}

impl Stream {
    /// Like [`Device::allocate`], for memory that this stream will use first. The call can then reuse at once memory
    /// that the stream has freed, even while work on that memory is queued. Threads with a stream each allocate and
    /// free small sizes without waiting for each other.
    ///
    /// # Errors
    ///
    /// As [`Device::allocate`].
    #[inline]
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        let arena = arena_of(self.timeline().id());
        let grant = self.shared().allocate(Request::array::<T>(len), arena, Holder::Handle)?;
        Ok(Allocation::new(self.device(), grant, len))
    }

    /// Like [`Device::allocate_with`], from the blocks that [`Stream::allocate`] uses.
    ///
    /// # Errors
    ///
    /// As [`Device::allocate_with`].
    pub fn allocate_with<T: Pod>(&self, request: Request<'_>) -> Result<Allocation<T>> {
        self.device().allocate_typed(request, arena_of(self.timeline().id()))
    }

    /// Memory that a call writes before it reads it. `None` if there is no space without waiting.
    pub(super) fn allocate_temporary(&self, len_bytes: u64) -> Result<Option<Allocation<u8>>> {
        let Shared { heap, pager, .. } = self.shared();
        heap.check_process()?;
        let Ok(len) = usize::try_from(len_bytes) else { return Ok(None) };
        let request = PoolRequest::plain(len_bytes, arena_of(self.timeline().id()), &heap.limits);
        let grant = pager.allocate_without_waiting(&request);
        heap.flush_outputs();
        match grant {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            grant => Ok(grant?.map(|grant| Allocation::new(self.device(), grant, len))),
        }
    }

    /// Like [`Device::allocate_raw`], from the blocks that [`Stream::allocate`] uses.
    ///
    /// # Errors
    ///
    /// As [`Device::allocate_raw`].
    #[inline]
    pub fn allocate_raw(&self, request: Request<'_>) -> Result<VAddr> {
        let arena = arena_of(self.timeline().id());
        Ok(self.device().0.allocate(request, arena, Holder::Raw)?.base)
    }
}

impl Device {
    /// Allocates `len` elements, whose contents are unspecified. A length of 0 gets an address too. With `spill=on` a large
    /// allocation is paged by parts, and so may exceed the device.
    ///
    /// # Errors
    ///
    /// `TooLarge` above the device's largest buffer, or with `spill=on` above 2 TiB. `OutOfMemory` if there is no room even after
    /// releasing empty blocks, compacting and spilling. For those it may wait for queued work.
    #[inline]
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        let request = Request::array::<T>(len);
        let grant = self.0.allocate(request, DEVICE_ARENA, Holder::Handle)?;
        Ok(Allocation::new(self, grant, len))
    }

    /// Like [`Device::allocate`], with an alignment or a label.
    ///
    /// # Errors
    ///
    /// As [`Device::allocate`], and `InvalidInput` for a bad alignment, or a size that is no whole number of elements.
    /// Memory that is aligned beyond the device's alignment is never paged by parts, and so must fit the largest buffer.
    ///
    /// ```
    /// # use vaddr::{Device, Request};
    /// let device = Device::open("cpu")?;
    /// let page = device.allocate_with::<f32>(Request::array::<f32>(100).aligned(4096).labelled("page"))?;
    /// assert_eq!((page.addr().get() % 4096, page.len()), (0, 100));
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    pub fn allocate_with<T: Pod>(&self, request: Request<'_>) -> Result<Allocation<T>> {
        self.allocate_typed(request, DEVICE_ARENA)
    }

    fn allocate_typed<T>(&self, request: Request<'_>, arena: Arena) -> Result<Allocation<T>> {
        let (request, len) = request.typed::<T>()?;
        Ok(Allocation::new(self, self.0.allocate(request, arena, Holder::Handle)?, len))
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
        Ok(self.0.allocate(request, DEVICE_ARENA, Holder::Raw)?.base)
    }
}

impl<T> Allocation<T> {
    #[inline]
    pub(super) fn new(
        device: &Device,
        Grant { base, record, origin, is_alone }: Grant,
        len: usize,
    ) -> Self {
        let device = ManuallyDrop::new(if is_alone {
            device.clone()
        } else {
            // SAFETY: the copy is dropped only in place of the clone that the cache's first handle made (C4).
            unsafe { std::ptr::read(device) }
        });
        Self { device, ptr: base.cast(), len, record, origin }
    }

    /// Ends the handle with `end`. A forked child leaves everything as it is.
    ///
    /// # Safety
    ///
    /// The handle is not used or dropped afterwards.
    #[inline]
    unsafe fn end(&mut self, end: impl FnOnce(&Allocator, VAddr, RecordId, Origin) -> Exit<'_>) {
        let allocator = &self.device.0.pager.allocator;
        if !allocator.heap.is_inherited()
            && end(allocator, self.addr(), self.record, self.origin).leave()
        {
            // SAFETY: the reference is this handle's own, or the one that it was the last to share.
            unsafe { ManuallyDrop::drop(&mut self.device) };
        }
    }

    /// Takes ownership of memory from [`Device::allocate_raw`] or [`Allocation::into_raw`].
    ///
    /// # Errors
    ///
    /// The errors of [`Device::free`], and `InvalidInput` if the size is no whole number of elements.
    pub fn from_raw(device: &Device, ptr: VPtr<T>) -> Result<Self> {
        let (grant, len_bytes) = device.0.pager.allocator.take_ownership(ptr.addr())?;
        let len = len_bytes.checked_div(size_of::<T>() as u64).unwrap_or(0);
        match usize::try_from(len) {
            Ok(len) if bytes_of::<T>(len) == len_bytes => Ok(Self::new(device, grant, len)),
            _ => {
                device.0.pager.allocator.give_up_ownership(grant.base, grant.record, grant.origin);
                let element = std::any::type_name::<T>();
                Err(Error::invalid(format!("{len_bytes} bytes at {ptr} are no array of {element}")))
            }
        }
    }

    /// Gives up ownership. The memory stays until [`Device::free`], or until the device closes.
    #[must_use = "nothing else can free this memory"]
    pub fn into_raw(self) -> VPtr<T> {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, and only its pointer is read.
        unsafe { this.end(Allocator::give_up_ownership) };
        this.ptr
    }

    /// Labels the allocation, for errors and reports.
    #[must_use]
    pub fn labelled(self, label: &str) -> Self {
        // An owned allocation is live, so this fails only in a forked child.
        let _ = self.device().set_label(self.addr(), label);
        self
    }

    /// The first element.
    #[inline]
    pub fn ptr(&self) -> VPtr<T> {
        self.ptr
    }

    /// The first byte.
    #[inline]
    pub fn addr(&self) -> VAddr {
        self.ptr.addr()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds the memory.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl<T> Drop for Allocation<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the drop.
        unsafe { self.end(Allocator::free_owned) };
    }
}

impl<T> Add<usize> for &Allocation<T> {
    type Output = VPtr<T>;

    #[inline]
    fn add(self, elements: usize) -> VPtr<T> {
        self.ptr + elements
    }
}

// Only for the reference: passing an allocation by value would free it.
impl<T: Pod> AsVPtr for &Allocation<T> {
    type Element = T;

    #[inline]
    fn as_vptr(&self) -> VPtr<T> {
        self.ptr
    }
}

impl<T: Pod> AsVPtr for &mut Allocation<T> {
    type Element = T;

    #[inline]
    fn as_vptr(&self) -> VPtr<T> {
        self.ptr
    }
}

impl<T> From<&Allocation<T>> for VPtr<T> {
    #[inline]
    fn from(allocation: &Allocation<T>) -> Self {
        allocation.ptr
    }
}

impl<T> fmt::Debug for Allocation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ptr, len, .. } = self;
        f.debug_struct("Allocation")
            .field("ptr", ptr)
            .field("len", len)
            .field("device", self.device())
            .finish()
    }
}
