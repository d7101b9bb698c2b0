//! The number types that tensors hold.

use std::fmt::{Debug, Display};

use bytemuck::Pod;
use vaddr::{Arg, HostParam};

pub(crate) mod sealed {
    pub trait Arithmetic: ndarray_npy::WritableElement {
        /// Defines `T`, and for an integer `WRAPPING`, an unsigned type that is at least as wide.
        const OPTIONS: &str;
        const ZERO: Self;
        const ONE: Self;

        fn into_arg(self) -> vaddr::Arg<'static>;
        fn plus(self, other: Self) -> Self;
        fn minus(self, other: Self) -> Self;
        fn times(self, other: Self) -> Self;
        fn over(self, other: Self) -> Self;
        fn magnitude(self) -> Self;
        fn is_nan(&self) -> bool;
        /// `None` if an integer type cannot hold the value. A float type rounds it.
        fn from_integer(value: i128) -> Option<Self>;
        fn from_float(value: f64) -> Option<Self>;
    }
}

/// An integer of up to 64 bits, `f32` or `f64`.
///
/// Integer arithmetic wraps, and division by zero gives zero. A maximum or minimum with NaN is NaN.
pub trait Element:
    sealed::Arithmetic + Pod + PartialOrd + Debug + Display + Send + Sync + HostParam
{
}

/// `f32` or `f64`, the types of BLAS.
pub trait Real: Element {}

macro_rules! integers {
    ($($type:ty: $options:literal,)*) => {$(
        impl Element for $type {}

        impl sealed::Arithmetic for $type {
            const OPTIONS: &str = $options;
            const ZERO: Self = 0;
            const ONE: Self = 1;

            fn into_arg(self) -> Arg<'static> { self.into() }
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            fn minus(self, other: Self) -> Self { self.wrapping_sub(other) }
            fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            fn over(self, other: Self) -> Self { if other == 0 { 0 } else { self.wrapping_div(other) } }
            fn magnitude(self) -> Self { self.abs_diff(0) as Self }
            fn is_nan(&self) -> bool { false }
            fn from_integer(value: i128) -> Option<Self> { value.try_into().ok() }
            fn from_float(value: f64) -> Option<Self> {
                if value.fract() == 0.0 { Self::from_integer(value as i128) } else { None }
            }
        }
    )*};
}

integers! {
    u8: "-DT=uchar -DWRAPPING=uint",
    i8: "-DT=char -DWRAPPING=uint",
    u16: "-DT=ushort -DWRAPPING=uint",
    i16: "-DT=short -DWRAPPING=uint",
    u32: "-DT=uint -DWRAPPING=uint",
    i32: "-DT=int -DWRAPPING=uint",
    u64: "-DT=ulong -DWRAPPING=ulong",
    i64: "-DT=long -DWRAPPING=ulong",
}

macro_rules! reals {
    ($($type:ty: $options:literal,)*) => {$(
        impl Element for $type {}
        impl Real for $type {}

        impl sealed::Arithmetic for $type {
            const OPTIONS: &str = $options;
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;

            fn into_arg(self) -> Arg<'static> { self.into() }
            fn plus(self, other: Self) -> Self { self + other }
            fn minus(self, other: Self) -> Self { self - other }
            fn times(self, other: Self) -> Self { self * other }
            fn over(self, other: Self) -> Self { self / other }
            fn magnitude(self) -> Self { self.abs() }
            fn is_nan(&self) -> bool { <$type>::is_nan(*self) }
            fn from_integer(value: i128) -> Option<Self> { Some(value as Self) }
            fn from_float(value: f64) -> Option<Self> { Some(value as Self) }
        }
    )*};
}

reals! {
    f32: "-DT=float",
    f64: "-DT=double -DDOUBLE",
}
