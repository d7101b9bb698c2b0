//! The kernels that combine two chunks.

use bytemuck::Pod;

use crate::api::device::Device;
use crate::api::kernel::Kernel;
use crate::backend::KernelSupport;
use crate::error::Result;
use crate::kernel::Grid;

/// A CPU core wants one long loop, and a GPU one element for each work-item.
const SOURCE: &str = "
#ifdef DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
kernel void combine(uint len, global const T *restrict theirs, global T *restrict ours) {
    size_t first = get_global_id(0) * RUN, end = first + RUN < len ? first + RUN : len;
    for (size_t i = first; i < end; i++) {
        T a = theirs[i], b = ours[i];
        ours[i] = OP == 0 ? (T)((WRAPPING)a + (WRAPPING)b) : a != a || (OP == 1 ? a > b : a < b) ? a : b;
    }
}";

const CPU_RUN: usize = 16 << 10;

/// How a [`Group`](crate::Group) combines its members' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// Integers wrap.
    Sum,
    /// A NaN beats any number.
    Max,
    /// A NaN beats any number.
    Min,
}

mod sealed {
    pub trait Sealed: PartialOrd {
        const OPTIONS: &str;

        fn plus(self, other: Self) -> Self;
    }
}

/// The element types that a [`Group`](crate::Group) can combine: `f32`, `f64`, and integers of 32 and 64 bits.
pub trait Reducible: Pod + sealed::Sealed {}

macro_rules! reducible {
    ($($type:ty: $plus:path, $options:literal;)*) => {$(
        impl Reducible for $type {}

        impl sealed::Sealed for $type {
            const OPTIONS: &str = $options;

            #[inline]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
        }
    )*};
}

reducible! {
    f32: std::ops::Add::add, "-DT=float -DWRAPPING=float";
    f64: std::ops::Add::add, "-DT=double -DWRAPPING=double -DDOUBLE";
    i32: i32::wrapping_add, "-DT=int -DWRAPPING=uint";
    u32: u32::wrapping_add, "-DT=uint -DWRAPPING=uint";
    i64: i64::wrapping_add, "-DT=long -DWRAPPING=ulong";
    u64: u64::wrapping_add, "-DT=ulong -DWRAPPING=ulong";
}

/// A kernel `(len: u32, theirs, ours)`, whose two ranges must not overlap.
pub(super) fn kernel<T: Reducible>(device: &Device, op: Reduce) -> Result<Kernel> {
    if device.properties().kernels != KernelSupport::Host {
        let run = if device.properties().is_cpu { CPU_RUN } else { 1 };
        return device.compile(
            SOURCE,
            &format!("{} -DOP={} -DRUN={run}", T::OPTIONS, op as u8),
            "combine",
        );
    }
    device.host_kernel("combine", move |_: &Grid, len: u32, theirs: *const T, ours: *mut T| {
        // SAFETY: only `Rank::combine` launches it, with `len` elements behind each pointer, in different allocations.
        let (theirs, ours) = unsafe {
            (
                std::slice::from_raw_parts(theirs, len as usize),
                std::slice::from_raw_parts_mut(ours, len as usize),
            )
        };
        let (pairs, is_nan) = (theirs.iter().zip(ours), |a: T| a.partial_cmp(&a).is_none());
        match op {
            Reduce::Sum => pairs.for_each(|(&a, b)| *b = a.plus(*b)),
            Reduce::Max => pairs.for_each(|(&a, b)| *b = if is_nan(a) || a > *b { a } else { *b }),
            Reduce::Min => pairs.for_each(|(&a, b)| *b = if is_nan(a) || a < *b { a } else { *b }),
        }
    })
}

pub(super) fn grid(kernel: &Kernel, len: usize) -> Grid {
    if kernel.device().properties().is_cpu {
        Grid::new(len.div_ceil(CPU_RUN)).with_local(1)
    } else {
        let group = kernel.max_group_items().unwrap_or(256).min(256) as usize;
        Grid::new(len.next_multiple_of(group)).with_local(group)
    }
}
