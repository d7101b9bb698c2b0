//! The kernels that combine two chunks.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::api::device::Device;
use crate::api::kernel::Kernel;
use crate::backend::KernelSupport;
use crate::error::Result;
use crate::kernel::Grid;

const CPU_RUN: usize = 16 << 10;

/// The host widens this many 16-bit floats at a time.
const BLOCK: usize = 512;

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
    /// The sum over the number of members. For integers the sum wraps, and the quotient is rounded toward zero.
    Avg,
}

mod sealed {
    /// One of the `members - 1` steps that combine a chunk.
    #[derive(Clone, Copy, Debug)]
    pub struct Step {
        pub index: u32,
        pub members: u32,
    }

    /// Converts the bytes of 16-bit floats.
    #[derive(Clone, Copy, Debug)]
    pub struct Narrow {
        pub widen: fn(&[u8], &mut [f32]),
        pub round: fn(&[f32], &mut [u8]),
    }

    pub trait Sealed: PartialOrd + Sized {
        const OPTIONS: &str;
        const NARROW: Option<Narrow> = None;

        /// The host's form of `combine.cl`.
        fn combine(
            op: super::Reduce,
            step: Step,
            theirs: &[Self],
            ours: &mut [Self],
            partial: &mut [f32],
        );
    }
}

pub(super) use sealed::Step;
use sealed::{Narrow, Sealed};

impl Step {
    /// A step that is neither the first nor the last.
    pub const MIDDLE: Self = Self { index: 1, members: u32::MAX };

    fn is_last(self) -> bool {
        self.index + 2 == self.members
    }
}

/// The element types that a [`Group`](crate::Group) can combine: `f32`, `f64`, integers of 32 and 64 bits, and
/// [`f16`](struct@f16) and [`bf16`]. The last two are combined as `f32`, and rounded once.
pub trait Reducible: Pod + Sealed {}

macro_rules! wide {
    ($($type:ty: $plus:path, $options:literal;)*) => {$(
        impl Reducible for $type {}

        impl Sealed for $type {
            const OPTIONS: &str = $options;

            fn combine(op: Reduce, step: Step, theirs: &[Self], ours: &mut [Self], _: &mut [f32]) {
                let (pairs, is_nan) = (theirs.iter().zip(ours), |a: Self| a.partial_cmp(&a).is_none());
                match op {
                    Reduce::Avg if step.is_last() => pairs.for_each(|(&a, b)| *b = $plus(a, *b) / step.members as Self),
                    Reduce::Sum | Reduce::Avg => pairs.for_each(|(&a, b)| *b = $plus(a, *b)),
                    Reduce::Max => pairs.for_each(|(&a, b)| *b = if is_nan(a) || a > *b { a } else { *b }),
                    Reduce::Min => pairs.for_each(|(&a, b)| *b = if is_nan(a) || a < *b { a } else { *b }),
                }
            }
        }
    )*};
}

wide! {
    f32: std::ops::Add::add, "-DT=float -DWIDE=float -DWRAPPING=float";
    f64: std::ops::Add::add, "-DT=double -DWIDE=double -DWRAPPING=double -DDOUBLE";
    i32: i32::wrapping_add, "-DT=int -DWIDE=int -DWRAPPING=uint";
    u32: u32::wrapping_add, "-DT=uint -DWIDE=uint -DWRAPPING=uint";
    i64: i64::wrapping_add, "-DT=long -DWIDE=long -DWRAPPING=ulong";
    u64: u64::wrapping_add, "-DT=ulong -DWIDE=ulong -DWRAPPING=ulong";
}

macro_rules! narrow {
    ($($type:ty: $macro:literal;)*) => {$(
        impl Reducible for $type {}

        impl Sealed for $type {
            const OPTIONS: &str = concat!("-DT=ushort -DWIDE=float -DWRAPPING=float -D", $macro);
            const NARROW: Option<Narrow> = Some(Narrow {
                widen: |bytes, wide| cast_slice::<u8, Self>(bytes).convert_to_f32_slice(wide),
                round: |wide, bytes| cast_slice_mut::<u8, Self>(bytes).convert_from_f32_slice(wide),
            });

            fn combine(op: Reduce, step: Step, theirs: &[Self], ours: &mut [Self], partial: &mut [f32]) {
                let (mut partials, mut widened, mut own) = (partial.chunks_mut(BLOCK), [0.0; BLOCK], [0.0; BLOCK]);
                for (theirs, ours) in theirs.chunks(BLOCK).zip(ours.chunks_mut(BLOCK)) {
                    let (widened, result) = (&mut widened[..ours.len()], partials.next().unwrap_or(&mut own[..ours.len()]));
                    theirs.convert_to_f32_slice(widened);
                    if step.index == 0 {
                        ours.convert_to_f32_slice(result);
                    }
                    f32::combine(op, step, widened, result, &mut []);
                    if step.is_last() {
                        ours.convert_from_f32_slice(result);
                    }
                }
            }
        }
    )*};
}

narrow! {
    f16: "HALF";
    bf16: "BFLOAT";
}

/// An operation on one type of element, for a device or for the host.
#[derive(Clone, Copy)]
pub(super) struct Combiner {
    pub op: Reduce,
    pub narrow: Option<Narrow>,
    kernel: fn(&Device, Reduce) -> Result<Kernel>,
    combine: CombineBytes,
}

type CombineBytes = fn(Reduce, Step, &[u8], &mut [u8], &mut [f32]);

impl Combiner {
    pub fn of<T: Reducible>(op: Reduce) -> Self {
        let combine: CombineBytes = |op, step, theirs, ours, partial| {
            T::combine(op, step, cast_slice(theirs), cast_slice_mut(ours), partial)
        };
        Self { op, narrow: T::NARROW, kernel: kernel::<T>, combine }
    }

    pub fn kernel(&self, device: &Device) -> Result<Kernel> {
        (self.kernel)(device, self.op)
    }

    /// Takes a step on the host, as the kernel would. The bytes are aligned for the elements.
    pub fn apply(&self, step: Step, theirs: &[u8], ours: &mut [u8], partial: &mut [f32]) {
        (self.combine)(self.op, step, theirs, ours, partial);
    }
}

/// A kernel `(len: u32, step: u32, members: u32, theirs, ours, partial)`, whose ranges must not overlap. `partial` has `len`
/// floats if 16-bit elements take several steps, and else is null.
fn kernel<T: Reducible>(device: &Device, op: Reduce) -> Result<Kernel> {
    if device.properties().kernels != KernelSupport::Host {
        let run = if device.properties().is_cpu { CPU_RUN } else { 1 };
        let operation = match op {
            Reduce::Sum => "SUM",
            Reduce::Max => "MAXIMUM",
            Reduce::Min => "MINIMUM",
            Reduce::Avg => "AVERAGE",
        };
        let options = format!("{} -D{operation} -DRUN={run}", T::OPTIONS);
        return device.compile(include_str!("combine.cl"), &options, "combine");
    }
    let combine = move |_: &Grid,
                        len: u32,
                        index: u32,
                        members: u32,
                        theirs: *const T,
                        ours: *mut T,
                        partial: *mut f32| {
        use std::slice::{from_raw_parts, from_raw_parts_mut};
        let len = len as usize;
        // SAFETY: only `StepStreams::combine` launches it, with `len` elements behind each pointer that is not null, in different allocations.
        let (theirs, ours, partial) = unsafe {
            let partial =
                if partial.is_null() { &mut [][..] } else { from_raw_parts_mut(partial, len) };
            (from_raw_parts(theirs, len), from_raw_parts_mut(ours, len), partial)
        };
        T::combine(op, Step { index, members }, theirs, ours, partial);
    };
    device.host_kernel("combine", combine)
}

pub(super) fn grid(kernel: &Kernel, len: usize) -> Grid {
    if kernel.device().properties().is_cpu {
        Grid::new(len.div_ceil(CPU_RUN)).with_local(1)
    } else {
        let group = kernel.max_group_items().unwrap_or(256).min(256) as usize;
        Grid::new(len.next_multiple_of(group)).with_local(group)
    }
}
