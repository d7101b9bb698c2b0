//! The address types, which are plain integers: every check happens where an address is used.

use std::cmp::Ordering;
use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{Add, AddAssign, Sub, SubAssign};

use bytemuck::Pod;

/// A byte address in device memory.
///
/// By default its value is the real pointer on CUDA and the CPU. On OpenCL it is a pseudo-pointer that the host
/// cannot dereference. Operators step by bytes, wrap, and never panic.
///
/// ```
/// let addr = vaddr::VAddr::new(0x1000);
/// assert_eq!((addr + 28 - 8).get(), 0x1014);
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct VAddr(u64);

impl VAddr {
    /// Zero, on every device.
    pub const NULL: Self = Self(0);

    /// Wraps any integer. An address that points to no memory is refused where it is used.
    #[inline]
    pub const fn new(value: u64) -> Self {
        Self(value)
    }

    /// The address as an integer.
    #[inline]
    pub const fn get(self) -> u64 {
        self.0
    }

    /// Whether this is [`VAddr::NULL`].
    #[inline]
    pub const fn is_null(self) -> bool {
        self.0 == 0
    }

    /// Whether the value has the form of a pseudo-pointer, which no real pointer has.
    #[inline]
    pub const fn is_pseudo(self) -> bool {
        self.0 & PSEUDO_MASK == PSEUDO_BITS
    }

    /// The same byte address, as a pointer to `T`.
    #[inline]
    pub const fn cast<T>(self) -> VPtr<T> {
        VPtr(self, PhantomData)
    }

    /// `self + bytes`, or `None` where that would wrap.
    pub fn checked_add(self, bytes: u64) -> Option<Self> {
        self.0.checked_add(bytes).map(Self)
    }

    /// `self - bytes`, or `None` where that would wrap.
    pub fn checked_sub(self, bytes: u64) -> Option<Self> {
        self.0.checked_sub(bytes).map(Self)
    }
}

/// Bit 63 set and bit 62 clear is non-canonical on x86-64, and never a user address with linear
/// address masking. Bit 56 covers AMD's upper-address-ignore. Bit 55 selects the kernel's half on
/// AArch64, whatever the ignored top byte holds.
pub(crate) const PSEUDO_BITS: u64 = 1 << 63 | 1 << 56 | 1 << 55;
const PSEUDO_MASK: u64 = PSEUDO_BITS | 1 << 62;

/// A [`VAddr`] that steps by elements, as `T*` does in C.
///
/// Operators take only `usize`, so that a literal is never narrowed to `i32`. Go back with `p - n`, or by a signed
/// number with [`VPtr::offset`].
///
/// ```
/// let p = vaddr::VAddr::new(0x1000).cast::<f32>();
/// assert_eq!((p + 3).addr().get(), 0x100c);
/// assert_eq!((p + 3).offset_from(p), 3);
/// ```
#[repr(transparent)]
pub struct VPtr<T>(VAddr, PhantomData<fn(T) -> T>);

impl<T> VPtr<T> {
    /// Zero, on every device.
    pub const NULL: Self = VAddr::NULL.cast();

    const STRIDE: u64 = size_of::<T>() as u64;

    /// The byte address.
    #[inline]
    pub const fn addr(self) -> VAddr {
        self.0
    }

    /// Whether this is [`VPtr::NULL`].
    #[inline]
    pub const fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// The same byte address, as a pointer to `U`.
    #[inline]
    pub const fn cast<U>(self) -> VPtr<U> {
        self.0.cast()
    }

    /// Steps by a signed number of elements, wrapping.
    #[inline]
    pub fn offset(self, elements: i64) -> Self {
        (self.0 + (elements as u64).wrapping_mul(Self::STRIDE)).cast()
    }

    /// The whole elements from `origin` to `self`; 0 where `T` has no size.
    pub fn offset_from(self, origin: Self) -> i64 {
        let bytes = self.0.0.wrapping_sub(origin.0.0) as i64;
        bytes.checked_div(Self::STRIDE as i64).unwrap_or(0)
    }

    /// `self + elements`, or `None` where that would wrap.
    pub fn checked_add(self, elements: usize) -> Option<Self> {
        let bytes = (elements as u64).checked_mul(Self::STRIDE)?;
        self.0.checked_add(bytes).map(VAddr::cast)
    }

    /// `self - elements`, or `None` where that would wrap.
    pub fn checked_sub(self, elements: usize) -> Option<Self> {
        let bytes = (elements as u64).checked_mul(Self::STRIDE)?;
        self.0.checked_sub(bytes).map(VAddr::cast)
    }
}

/// The size of `count` elements. The product saturates, so that an overflow fails the next bounds check.
#[inline]
pub(crate) fn bytes_of<T>(count: usize) -> u64 {
    (count as u64).saturating_mul(size_of::<T>() as u64)
}

/// A value that points into device memory: a [`VPtr`], an [`&Allocation`](crate::Allocation), or a [`VAddr`], which
/// counts in bytes. Implement it for your own tensor or blob type.
#[diagnostic::on_unimplemented(
    note = "pass `&allocation`, a `VPtr` or a `VAddr`; a launch also takes numbers, and `Arg`s"
)]
pub trait AsVPtr {
    /// The type that the pointer points at.
    type Element: Pod;

    /// The typed address.
    fn as_vptr(&self) -> VPtr<Self::Element>;
}

impl<T: Pod> AsVPtr for VPtr<T> {
    type Element = T;

    #[inline]
    fn as_vptr(&self) -> Self {
        *self
    }
}

impl AsVPtr for VAddr {
    type Element = u8;

    #[inline]
    fn as_vptr(&self) -> VPtr<u8> {
        self.cast()
    }
}

// One operand type each: with several, `p + (5 << 30)` would fall back to `i32` and lose bits.
macro_rules! step_operators {
    ($op:ident $method:ident, $assign_op:ident $assign:ident, $wrapping:ident) => {
        impl $op<u64> for VAddr {
            type Output = Self;

            #[inline]
            fn $method(self, bytes: u64) -> Self {
                Self(self.0.$wrapping(bytes))
            }
        }

        impl $assign_op<u64> for VAddr {
            #[inline]
            fn $assign(&mut self, bytes: u64) {
                *self = self.$method(bytes);
            }
        }

        impl<T> $op<usize> for VPtr<T> {
            type Output = Self;

            #[inline]
            fn $method(self, elements: usize) -> Self {
                let bytes = (elements as u64).wrapping_mul(Self::STRIDE);
                self.0.$method(bytes).cast()
            }
        }

        impl<T> $assign_op<usize> for VPtr<T> {
            #[inline]
            fn $assign(&mut self, elements: usize) {
                *self = self.$method(elements);
            }
        }
    };
}

step_operators!(Add add, AddAssign add_assign, wrapping_add);
step_operators!(Sub sub, SubAssign sub_assign, wrapping_sub);

impl<T> From<VPtr<T>> for VAddr {
    #[inline]
    fn from(ptr: VPtr<T>) -> Self {
        ptr.0
    }
}

impl From<VAddr> for u64 {
    #[inline]
    fn from(addr: VAddr) -> Self {
        addr.0
    }
}

impl fmt::LowerHex for VAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::LowerHex::fmt(&self.0, f)
    }
}

impl fmt::Display for VAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for VAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VAddr({self})")
    }
}

// Written out because deriving would demand each trait of `T` too.
impl<T> Clone for VPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for VPtr<T> {}

impl<T> Default for VPtr<T> {
    fn default() -> Self {
        Self::NULL
    }
}

impl<T> PartialEq for VPtr<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for VPtr<T> {}

impl<T> PartialOrd for VPtr<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for VPtr<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl<T> Hash for VPtr<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<T> fmt::Display for VPtr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T> fmt::Debug for VPtr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VPtr<{}>({})", std::any::type_name::<T>(), self.0)
    }
}

/// A driver's own name for an object: a `cl_mem`, a real pointer, a file descriptor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RawHandle(pub u64);

impl RawHandle {
    /// The handle for a pointer or for a driver's pointer-like type.
    pub fn from_ptr<T>(ptr: *mut T) -> Self {
        Self(ptr.expose_provenance() as u64)
    }

    /// The handle as the pointer that OpenCL's types are.
    pub fn as_ptr(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0 as usize)
    }
}
