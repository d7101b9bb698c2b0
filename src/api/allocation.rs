//! Requests for memory, and the handle that owns it.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Add;

use bytemuck::Pod;

use super::{Device, Patience};
use crate::addr::{AsVPtr, VAddr, VPtr, bytes_of};
use crate::error::{Error, Result};
use crate::heap::Holder;
use crate::pool::Arena;
use crate::space::RecordId;

/// What [`Device::allocate_raw`] is asked for.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a> {
    pub(super) len_bytes: u64,
    pub(super) alignment: u64,
    pub(super) label: Option<&'a str>,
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

impl Device {
    #[inline]
    pub(crate) fn allocate_in<T: Pod>(
        &self,
        arena: Arena,
        len: usize,
        patience: Patience,
    ) -> Result<Allocation<T>> {
        let request = Request::bytes(bytes_of::<T>(len)).aligned(align_of::<T>() as u64);
        let granted = self.0.allocate(request, arena, Holder::Owner, patience)?;
        Ok(Allocation {
            device: self.clone(),
            ptr: granted.base.cast(),
            len,
            record: granted.record,
        })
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
        self.device.0.heap.free_owned(self.record, self.addr(), bytes_of::<T>(self.len));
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
