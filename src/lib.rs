//! Pointer arithmetic on device memory, with one address type for OpenCL and the CPU.

pub mod backend;

mod addr;
mod cpu;
mod device;
mod error;
mod heap;
mod host_block;
mod kernel;
mod opencl;
mod order;
mod pool;
mod space;
mod spec;
mod stream;
mod sync;

pub use addr::{AsVPtr, VAddr, VPtr};
pub use backend::{Addressing, KernelSupport, Properties, RawHandle};
pub use cpu::CpuBackend;
pub use device::{
    Allocation, Device, DeviceListing, Kernel, KindListing, Request, Resolved, Stats, devices,
};
pub use error::{DeviceId, Error, ErrorKind, Result};
pub use kernel::{
    Access, Arg, Args, ByValue, Grid, HostFunction, HostKernel, HostParam, LocalBytes, Param,
    ParamKind, ValueClass,
};
pub use space::BufferId;
pub use spec::DeviceSpec;
pub use stream::{Event, HostBuffer, Pinned, Stream, Transfer, TransferError};
