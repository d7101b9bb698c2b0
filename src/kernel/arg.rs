//! The arguments of a launch.

use bytemuck::Pod;

use super::{Access, ParamKind, ValueClass};
use crate::addr::{AsVPtr, RawHandle, VAddr, bytes_of};

/// One kernel argument. Pointers and numbers convert by themselves; the constructors cover the rest.
///
/// A number must have the size and the class of its parameter, so write `0.25f32`, since `0.25` is an `f64`. Only
/// a `usize` adapts. A typed pointer to numbers is checked likewise, and a [`VAddr`] is not.
///
/// ```
/// # use vaddr::{Arg, VPtr};
/// # let (x, y) = (VPtr::<f32>::NULL, VPtr::<f32>::NULL);
/// // The launch will check that 100 elements lie behind each pointer.
/// let args = (100u32, Arg::reads(x + 3, 100), Arg::writes(y + 7, 100), Arg::local::<f32>(64));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Arg<'a>(pub(crate) Given<'a>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Given<'a> {
    Pointer {
        addr: VAddr,
        extent_bytes: Option<u64>,
        access: Option<Access>,
        element: Element,
        is_overwritten: bool,
    },
    /// Memory that is ordered like an argument's, and is not passed.
    Indirect {
        addr: VAddr,
        extent_bytes: Option<u64>,
        access: Access,
    },
    /// A `usize`, which takes the width of its parameter. The bytes are those of a `u64`.
    Size([u8; 8]),
    Number {
        bytes: [u8; 8],
        len_bytes: u8,
        class: ValueClass,
    },
    Bytes(&'a [u8]),
    Local(usize),
    Handle(RawHandle),
}

/// The type that a typed pointer points at. The size is that of a plain number, and else 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Element {
    pub class: ValueClass,
    pub len_bytes: u8,
}

impl Element {
    #[inline]
    fn of<T: 'static>() -> Self {
        let class = ValueClass::of::<T>();
        Self { class, len_bytes: if class == ValueClass::Other { 0 } else { size_of::<T>() as u8 } }
    }
}

impl<'a> Arg<'a> {
    /// A pointer. An extent is checked against the allocation. Without an access, the source of a kernel in
    /// OpenCL C decides. In other kernels a `const` pointer is a read, and any other a write.
    #[inline]
    pub fn pointer(addr: VAddr, extent_bytes: Option<u64>, access: Option<Access>) -> Self {
        Self::typed(addr, extent_bytes, access)
    }

    #[inline]
    fn typed<P: AsVPtr>(ptr: P, extent_bytes: Option<u64>, access: Option<Access>) -> Self {
        let (addr, element) = (ptr.as_vptr().addr(), Element::of::<P::Element>());
        Self(Given::Pointer { addr, extent_bytes, access, element, is_overwritten: false })
    }

    /// A pointer through which the kernel uses at most `len` elements, in the way that its source or its signature shows.
    #[inline]
    pub fn within<P: AsVPtr>(ptr: P, len: usize) -> Self {
        Self::typed(ptr, Some(bytes_of::<P::Element>(len)), None)
    }

    /// A pointer through which the kernel only reads, and at most `len` elements.
    #[inline]
    pub fn reads(ptr: impl AsVPtr, len: usize) -> Self {
        Self::range(ptr, len, Access::Read)
    }

    /// A pointer through which the kernel writes, and may read, at most `len` elements.
    #[inline]
    pub fn writes(ptr: impl AsVPtr, len: usize) -> Self {
        Self::range(ptr, len, Access::ReadWrite)
    }

    /// A pointer through which the kernel writes all of `len` elements, and reads none that it has not written. If they are all of
    /// an allocation that is spilled, its old contents need not come back. A byte that the kernel leaves out is then unspecified.
    #[inline]
    pub fn overwrites(ptr: impl AsVPtr, len: usize) -> Self {
        let mut arg = Self::range(ptr, len, Access::Write);
        if let Given::Pointer { is_overwritten, .. } = &mut arg.0 {
            *is_overwritten = true;
        }
        arg
    }

    #[inline]
    fn range<P: AsVPtr>(ptr: P, len: usize, access: Access) -> Self {
        Self::typed(ptr, Some(bytes_of::<P::Element>(len)), Some(access))
    }

    /// Turns a pointer into a statement that the kernel reaches that memory through a stored pointer, so that the launch
    /// is ordered by it. Any number may follow the kernel's own arguments, on a device with real pointers. Without an
    /// access it counts as written. Anything but a pointer stays as it is.
    #[must_use]
    pub fn indirect(self) -> Self {
        let Given::Pointer { addr, extent_bytes, access, .. } = self.0 else { return self };
        Self(Given::Indirect { addr, extent_bytes, access: access.unwrap_or(Access::ReadWrite) })
    }

    /// A struct or vector by value. Addresses inside it are not decoded.
    #[inline]
    pub fn value<T: Pod>(value: &'a T) -> Self {
        Self::bytes(bytemuck::bytes_of(value))
    }

    /// A value as its bytes.
    #[inline]
    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self(Given::Bytes(bytes))
    }

    /// `len` elements of `__local` memory for each work-group. After the arguments of a CUDA C or
    /// PTX kernel, it is the dynamic shared memory.
    #[inline]
    pub fn local<T>(len: usize) -> Self {
        Self(Given::Local(len.saturating_mul(size_of::<T>())))
    }

    /// An image or a sampler of the device's context. The library neither keeps nor orders it.
    #[inline]
    pub fn handle(handle: RawHandle) -> Self {
        Self(Given::Handle(handle))
    }

    /// The parameter that this would fit exactly.
    #[inline]
    pub(crate) fn natural_kind(&self) -> ParamKind {
        match self.0 {
            Given::Pointer { .. } | Given::Indirect { .. } => {
                ParamKind::Pointer { alignment: 1, access: Access::ReadWrite }
            }
            Given::Number { len_bytes, class, .. } => {
                ParamKind::Value { len_bytes: Some(len_bytes.into()), class }
            }
            Given::Bytes(bytes) => {
                ParamKind::Value { len_bytes: Some(bytes.len()), class: ValueClass::Other }
            }
            Given::Size(_) => ParamKind::Value { len_bytes: None, class: ValueClass::Integer },
            Given::Local(_) => ParamKind::Local,
            Given::Handle(_) => ParamKind::Handle,
        }
    }
}

impl<P: AsVPtr> From<P> for Arg<'_> {
    #[inline]
    fn from(ptr: P) -> Self {
        Self::typed(ptr, None, None)
    }
}

macro_rules! number_args {
    ($class:ident: $($number:ty)*) => {$(
        impl From<$number> for Arg<'_> {
            #[inline]
            fn from(number: $number) -> Self {
                const LEN: usize = size_of::<$number>();
                let mut bytes = [0; 8];
                bytes[..LEN].copy_from_slice(&number.to_ne_bytes());
                Self(Given::Number { bytes, len_bytes: LEN as u8, class: ValueClass::$class })
            }
        }
    )*};
}

/// A `usize` fits an integer parameter of any width that holds it with a sign.
impl From<usize> for Arg<'_> {
    #[inline]
    fn from(size: usize) -> Self {
        Self(Given::Size((size as u64).to_ne_bytes()))
    }
}

number_args!(Integer: u8 i8 u16 i16 u32 i32 u64 i64);
number_args!(Float: half::f16 f32 f64);
number_args!(BFloat: half::bf16);

/// All the arguments of a launch: a tuple of up to 16 things that convert to [`Arg`], or a list of those.
pub trait Args<'a> {
    /// The arguments in order.
    fn into_args(self) -> impl AsRef<[Arg<'a>]>;
}

macro_rules! list_args {
    ($([$($generics:tt)*] $list:ty,)*) => {$(
        impl<'a, $($generics)*> Args<'a> for $list {
            #[inline]
            fn into_args(self) -> impl AsRef<[Arg<'a>]> {
                self
            }
        }
    )*};
}

list_args! {
    [] &[Arg<'a>],
    [] Vec<Arg<'a>>,
    [] &Vec<Arg<'a>>,
    [const LEN: usize] [Arg<'a>; LEN],
    [const LEN: usize] &[Arg<'a>; LEN],
}

macro_rules! tuple_args {
    ($($arg:ident: $type:ident),*) => {
        impl<'a, $($type: Into<Arg<'a>>),*> Args<'a> for ($($type,)*) {
            #[inline]
            fn into_args(self) -> impl AsRef<[Arg<'a>]> {
                let ($($arg,)*) = self;
                [$(Into::<Arg<'a>>::into($arg)),*]
            }
        }
    };
}

for_each_arity!(tuple_args);
