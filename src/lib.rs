//! Pointer arithmetic on device memory, with one address type for OpenCL, CUDA and the CPU.
//!
//! A [`Device`] hands out addresses ([`VAddr`], or the typed [`VPtr`]) that you may offset freely.
//! By default they are real pointers on CUDA and the CPU. On OpenCL they are pseudo-pointers, which a [`Stream`]
//! decodes to a `cl_mem` and an offset when it moves memory or launches a [`Kernel`].
//!
//! ```
//! let device = vaddr::Device::open("opencl")?;
//! let source = "kernel void twice(global float *p) { p[get_global_id(0)] *= 2; }";
//! let (twice, stream) = (device.compile(source, "", "twice")?, device.stream()?);
//!
//! let a = stream.upload(&[1.0f32; 6])?;
//! // SAFETY: there are two elements at `a + 3`.
//! unsafe { stream.launch(&twice, 2, (&a + 3,)) }?;
//! assert_eq!(stream.read_vec(&a, 6)?, [1.0, 1.0, 1.0, 2.0, 2.0, 1.0]);
//! # Ok::<(), vaddr::Error>(())
//! ```
//!
//! Every call checks its addresses, so safe code cannot reach outside the device's live allocations, whatever it forges
//! or races. A stale pseudo-pointer is an error. A stale real pointer is one only until its memory is reused, and from
//! then on it points to the new allocation.
//!
//! To add a kind of device, see [`backend`].

pub mod backend;

mod addr;
mod alloc;
mod api;
mod error;
mod files;
mod forecast;
mod fork;
mod headroom;
mod heap;
mod kernel;
mod pages;
mod paging;
mod plan;
mod pool;
mod ranges;
mod schedule;
mod space;
mod spec;
mod stable_slab;
mod sync;
mod trace;

pub use addr::{AsVPtr, VAddr, VPtr};
#[cfg(any(target_os = "linux", target_os = "android"))]
pub use api::dmabuf;
pub use api::{
    Allocation, AllocationReport, BlockReport, Device, DeviceListing, Event, Group, HostBuffer,
    Kernel, KindListing, LabelReport, LabelTraffic, Member, Pinned, Reduce, Reducible,
    RegionReport, Report, Request, Resolved, Room, SegmentReport, Span, Stats, Stream, Transfer,
    TransferError, Transport, devices, job,
};
pub use backend::cpu::CpuBackend;
pub use backend::{Addressing, External, KernelSupport, Properties, RawHandle, Rows};
/// Elements are its `Pod` types.
pub use bytemuck;
pub use error::{DeviceId, Error, ErrorKind, Result, Shortage};
/// The 16-bit floats, which a launch tells from other elements and a group can combine.
pub use half::{bf16, f16};
pub use kernel::{
    Access, Arg, Args, ByValue, Grid, HostFunction, HostKernel, HostParam, LocalBytes, Param,
    ParamKind, Sizes, ValueClass,
};
/// The bindings whose communicators [`Group::with_mpi`] takes.
#[cfg(feature = "mpi")]
pub use mpi;
pub use space::BufferId;
pub use spec::DeviceSpec;

/// Runs the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/tutorial.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/moving.md")]
#[doc = include_str!("../docs/ranges.md")]
#[doc = include_str!("../docs/files.md")]
#[doc = include_str!("../docs/streams.md")]
#[doc = include_str!("../docs/kernels.md")]
#[doc = include_str!("../docs/footprints.md")]
#[doc = include_str!("../docs/collectives.md")]
#[doc = include_str!("../docs/timeline.md")]
#[doc = include_str!("../docs/dmabuf.md")]
#[doc = include_str!("../docs/debugging.md")]
struct Manual;
