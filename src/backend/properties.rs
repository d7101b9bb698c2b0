//! The fixed facts of a device.

use crate::addr::RawHandle;

/// How a device's memory is addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Addressing {
    /// Buffers are opaque, and the library hands out pseudo-pointers.
    Pseudo,
    /// A buffer's handle is the address of its first byte, and addresses are real pointers.
    Real,
}

/// The kind of code that a device's kernels are made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelSupport {
    /// The device only holds and moves memory.
    None,
    /// OpenCL C, through [`Device::compile`](crate::Device::compile).
    OpenClC,
    /// Host functions, through [`Device::host_kernel`](crate::Device::host_kernel).
    Host,
    /// The portable subset of OpenCL C, CUDA C and PTX, through
    /// [`Device::compile`](crate::Device::compile).
    Cuda,
}

/// The fixed facts of a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Properties {
    /// The name that the driver gives the device.
    pub name: String,
    /// The driver or platform, with its version.
    pub driver: String,
    /// The driver's extensions, such as `cl_khr_fp64`. Only OpenCL has any.
    pub extensions: Vec<String>,
    /// Real pointers or pseudo-pointers.
    pub addressing: Addressing,
    /// The kind of code that kernels are made from.
    pub kernels: KernelSupport,
    /// Whether kernels run on CPU cores, which want other kernels than a GPU does.
    pub is_cpu: bool,
    /// The number of cores or multiprocessors, if known.
    pub compute_units: Option<u64>,
    /// The most work-items of a group, if known. A kernel may allow fewer.
    pub max_group_items: Option<u64>,
    /// The same for each dimension.
    pub max_group_sizes: Option<[u64; 3]>,
    /// The local or shared memory of a group, if known.
    pub local_memory_bytes: Option<u64>,
    /// The alignment of buffers, and so of allocations too. A power of two, up to 64 KiB.
    pub alignment: u64,
    /// The largest buffer. Only a [reserved range](crate::Device::reserve), or an allocation with `spill=on`, can be larger.
    pub max_buffer_bytes: u64,
    /// The device's memory, if known. This is the default budget.
    pub memory_bytes: Option<u64>,
    /// The memory that was free when the device was opened, if the driver tells. With `spill=on` a GPU's default budget is this, or
    /// else 85% of its memory.
    pub free_memory_bytes: Option<u64>,
    /// The size of the buffers that small allocations share, unless the budget is small.
    pub block_bytes: u64,
    /// Whether the size of every buffer must be a power of two.
    pub power_of_two_buffers: bool,
    /// Whether the handles of buffers are file descriptors.
    pub descriptor_handles: bool,
    /// The driver's context (`cl_context`, `CUcontext`); 0 if there is none.
    pub raw_context: RawHandle,
    /// The driver's device (`cl_device_id`, `CUdevice`); 0 if there is none.
    pub raw_device: RawHandle,
}

impl Properties {
    /// A device with no kernels, no limits and 64-byte alignment. Set the fields that differ.
    pub fn new(name: impl Into<String>, addressing: Addressing) -> Self {
        Self {
            name: name.into(),
            driver: String::new(),
            extensions: Vec::new(),
            addressing,
            kernels: KernelSupport::None,
            is_cpu: false,
            compute_units: None,
            max_group_items: None,
            max_group_sizes: None,
            local_memory_bytes: None,
            alignment: 64,
            max_buffer_bytes: u64::MAX,
            memory_bytes: None,
            free_memory_bytes: None,
            // Smaller blocks mean more driver calls; larger ones strand more behind small survivors.
            block_bytes: 2 << 20,
            power_of_two_buffers: false,
            descriptor_handles: false,
            raw_context: RawHandle(0),
            raw_device: RawHandle(0),
        }
    }
}
