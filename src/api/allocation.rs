//! Requests for memory, and the handle that owns it.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Add;

use bytemuck::Pod;

use super::device::Device;
use super::shared::Shared;
use super::stream::Stream;
use crate::addr::{AsVPtr, VAddr, VPtr, bytes_of};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Grant, Holder, PoolRequest};
use crate::paging::{DEVICE_ARENA, WaitPolicy, arena_of};
use crate::pool::Arena;
use crate::space::{MAX_ALIGNMENT, RecordId};

/// What [`Device::allocate_raw`] is asked for.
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

    /// Aligns the address, and its offset in an opaque buffer, to a power of two up to 512 KiB.
    #[inline]
    pub fn aligned(self, alignment: u64) -> Self {
        Self { alignment, ..self }
    }

    /// Names the allocation, for errors and reports.
    pub fn labelled(self, label: &'a str) -> Self {
        Self { label: Some(label), ..self }
    }
}

/// Device memory that is freed on drop. `&allocation + n` is a pointer to its element `n`.
///
/// Dropping does not wait, unless that [closes the device](Device). Queued work is not affected.
pub struct Allocation<T> {
    device: Device,
    ptr: VPtr<T>,
    len: usize,
    record: RecordId,
}

impl Shared {
    #[inline]
    fn allocate(
        &self,
        request: Request<'_>,
        arena: Arena,
        holder: Holder,
        policy: WaitPolicy,
    ) -> Result<Grant> {
        self.heap.check_process()?;
        let Request { len_bytes, alignment, label } = request;
        let padded_bytes = self.heap.limits().padded(len_bytes, alignment.min(MAX_ALIGNMENT));
        let request = PoolRequest {
            len_bytes,
            alignment,
            padded_bytes,
            arena,
            holder,
            label,
            adopted: false,
        };
        let aligns = alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT;
        if !aligns || padded_bytes > self.properties.max_buffer_bytes {
            return Err(self.refuse(&request, aligns));
        }
        if self.poison_timeline.is_none()
            && let Some(grant) = self.pager.allocate_at_once(&request)
        {
            self.heap.flush_log();
            return Ok(grant);
        }
        let grant = match &self.poison_timeline {
            Some(timeline) => self.allocate_poisoned(timeline, &request, policy),
            None => self.pager.allocate(&request, policy),
        };
        self.heap.flush_log();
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
        let message =
            format!("{size} is too large for {device}, whose largest buffer is {limit} bytes");
        Error::new(ErrorKind::TooLarge, message)
    }
}

impl Stream {
    /// Like [`Device::allocate`], for memory that this stream will use first. It can then reuse at once what
    /// the stream has freed, even while work on that is queued.
    ///
    /// # Errors
    ///
    /// As [`Device::allocate`].
    #[inline]
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        self.device().allocate_in(arena_of(self.timeline().id()), len, WaitPolicy::MayWait)
    }

    /// Like [`Device::allocate_raw`], from the blocks that [`Stream::allocate`] uses.
    ///
    /// # Errors
    ///
    /// As [`Device::allocate_raw`].
    pub fn allocate_raw(&self, request: Request<'_>) -> Result<VAddr> {
        let arena = arena_of(self.timeline().id());
        Ok(self.device().0.allocate(request, arena, Holder::Raw, WaitPolicy::MayWait)?.base)
    }
}

impl Device {
    /// Allocates `len` elements, whose contents are unspecified. A length of 0 gets an address too.
    ///
    /// # Errors
    ///
    /// `TooLarge` above the device's largest buffer, `OutOfMemory` if there is no room even after
    /// releasing empty blocks, compacting and spilling. For those it may wait for queued work.
    #[inline]
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Allocation<T>> {
        self.allocate_in(DEVICE_ARENA, len, WaitPolicy::MayWait)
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
        Ok(self.0.allocate(request, DEVICE_ARENA, Holder::Raw, WaitPolicy::MayWait)?.base)
    }

    #[inline]
    pub(super) fn allocate_in<T: Pod>(
        &self,
        arena: Arena,
        len: usize,
        policy: WaitPolicy,
    ) -> Result<Allocation<T>> {
        let request = Request::bytes(bytes_of::<T>(len)).aligned(align_of::<T>() as u64);
        let grant = self.0.allocate(request, arena, Holder::Handle, policy)?;
        Ok(Allocation { device: self.clone(), ptr: grant.base.cast(), len, record: grant.record })
    }
}

impl<T> Allocation<T> {
    /// Takes ownership of memory from [`Device::allocate_raw`] or [`Allocation::into_raw`].
    ///
    /// # Errors
    ///
    /// Those of [`Device::free`], and `InvalidInput` if the size is no whole number of elements.
    pub fn from_raw(device: &Device, ptr: VPtr<T>) -> Result<Self> {
        let mapping = device.0.heap.take_ownership(ptr.addr())?;
        let len = mapping.len_bytes.checked_div(size_of::<T>() as u64).unwrap_or(0);
        match usize::try_from(len) {
            Ok(len) if bytes_of::<T>(len) == mapping.len_bytes => {
                Ok(Self { device: device.clone(), ptr, len, record: mapping.record })
            }
            _ => {
                device.0.heap.give_up_ownership(mapping.record);
                let (len_bytes, element) = (mapping.len_bytes, std::any::type_name::<T>());
                Err(Error::invalid(format!("{len_bytes} bytes at {ptr} are no array of {element}")))
            }
        }
    }

    /// Gives up ownership. The memory stays until [`Device::free`], or until the device closes.
    #[must_use = "nothing else can free this memory"]
    pub fn into_raw(self) -> VPtr<T> {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again, so its device is moved out exactly once.
        let device = unsafe { std::ptr::read(&this.device) };
        device.0.heap.give_up_ownership(this.record);
        this.ptr
    }

    /// Names the allocation, for errors and reports.
    #[must_use]
    pub fn labelled(self, label: &str) -> Self {
        // An owned allocation is live, so this fails only in a forked child.
        let _ = self.device.set_label(self.addr(), label);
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
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl<T> Drop for Allocation<T> {
    #[inline]
    fn drop(&mut self) {
        self.device.0.heap.free_owned(self.record, self.addr());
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
        let Self { ptr, len, device, .. } = self;
        f.debug_struct("Allocation")
            .field("ptr", ptr)
            .field("len", len)
            .field("device", device)
            .finish()
    }
}
