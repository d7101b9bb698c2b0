//! A kernel's signature.

use std::fmt;

/// A command's access to the memory that it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// The command only reads, so it can run beside other readers.
    Read,
    /// The command writes, and does not read the old contents.
    Write,
    /// The command does both, or its access is unknown.
    ReadWrite,
}

impl Access {
    /// Whether the memory can change.
    #[inline]
    pub fn writes(self) -> bool {
        self != Self::Read
    }
}

/// How a value's bytes are read. Signedness is left out, as C converts it freely.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ValueClass {
    /// An integer.
    Integer,
    /// A floating-point number.
    Float,
    /// A bfloat16.
    BFloat,
    /// A struct, a vector, or unknown. Only its size is checked.
    Other,
}

impl ValueClass {
    #[inline]
    pub(crate) fn of<T: 'static>() -> Self {
        use std::any::TypeId;
        macro_rules! is_any_of {
            ($($type:ty)*) => { $(TypeId::of::<T>() == TypeId::of::<$type>())||* };
        }
        if is_any_of!(half::f16 f32 f64) {
            Self::Float
        } else if is_any_of!(half::bf16) {
            Self::BFloat
        } else if is_any_of!(u8 i8 u16 i16 u32 i32 u64 i64 usize isize) {
            Self::Integer
        } else {
            Self::Other
        }
    }
}

/// The kind of argument that a parameter accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParamKind {
    /// An address in device memory, or null.
    Pointer {
        /// The address must be a multiple of this power of two.
        alignment: u64,
        /// The kernel's access through the pointer, unless the argument says otherwise.
        access: Access,
    },
    /// A value that is copied at the launch.
    Value {
        /// The value's size, if known.
        len_bytes: Option<usize>,
        /// How it is read.
        class: ValueClass,
    },
    /// A size of local memory.
    Local,
    /// An image or a sampler.
    Handle,
}

/// One parameter of a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Param {
    /// The parameter's type and name, for messages: `float* x`.
    pub declaration: String,
    /// The kind of argument that the parameter accepts.
    pub kind: ParamKind,
    /// For a pointer to a plain number, that number as a [`ParamKind::Value`]. A typed pointer to a number of
    /// another size or class is refused, unless one of the two is a byte.
    pub pointee: Option<ParamKind>,
}

impl Param {
    /// A parameter that messages will call `declaration`.
    pub fn new(declaration: impl Into<String>, kind: ParamKind) -> Self {
        Self { declaration: declaration.into(), kind, pointee: None }
    }

    /// Sets the type that a pointer points at. Anything but a plain number leaves [`Param::pointee`] empty.
    #[must_use]
    pub fn pointing_at(self, class: ValueClass, len_bytes: usize) -> Self {
        let is_number = class != ValueClass::Other && len_bytes > 1;
        Self {
            pointee: is_number.then_some(ParamKind::Value { len_bytes: Some(len_bytes), class }),
            ..self
        }
    }
}

impl ParamKind {
    /// Whether a value of this size and class passes for this kind. A 16-bit integer passes for a 16-bit float and the
    /// reverse, since many languages and devices can hold those only as bits.
    #[inline]
    #[doc(hidden)]
    pub fn accepts(self, given_bytes: usize, given: ValueClass) -> bool {
        let Self::Value { len_bytes, class } = self else { return false };
        let is_either = |it| class == it || given == it;
        len_bytes.is_none_or(|len_bytes| len_bytes == given_bytes)
            && (class == given
                || is_either(ValueClass::Other)
                || given_bytes == 2 && is_either(ValueClass::Integer))
    }
}

impl fmt::Display for ParamKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Pointer { .. } => f.write_str("a pointer"),
            Self::Local => f.write_str("a size of local memory"),
            Self::Handle => f.write_str("an image or sampler handle"),
            Self::Value { len_bytes, class } => {
                f.write_str(match class {
                    ValueClass::Integer => "an integer",
                    ValueClass::Float => "a float",
                    ValueClass::BFloat => "a bfloat",
                    ValueClass::Other => "a value",
                })?;
                len_bytes.map_or(Ok(()), |len_bytes| write!(f, " of {len_bytes} bytes"))
            }
        }
    }
}
