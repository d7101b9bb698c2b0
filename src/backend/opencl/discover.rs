//! Finds the OpenCL devices, once: PoCL's first query is not thread-safe.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::cl::{self, cl_device_id, cl_platform_id};
use super::raw::{ClContext, DeviceHandle, DriverResult, driver_error};
use super::{icd, loader};
use crate::backend::{Addressing, KernelSupport, Properties, RawHandle};
use crate::error::{Error, ErrorKind, Result};

/// The facts that the backend needs about a device.
#[derive(Clone)]
pub(super) struct Facts {
    pub device: DeviceHandle,
    pub platform: usize,
    pub properties: Properties,
    pub has_32_bit_addresses: bool,
    pub max_constant_bytes: u64,
    pub local_memory_bytes: u64,
    pub sub_devices: usize,
    pub has_svm: bool,
    /// The macros that its compiler is likely to have, as options.
    pub likely_macros: String,
    pub version: String,
}

pub(super) struct Found {
    pub facts: Facts,
    /// Made on first use and kept, so that each `opencl:N.M` is the same compute unit every time.
    partition: Mutex<Partition>,
}

#[derive(Default)]
struct Partition {
    devices: Vec<DeviceHandle>,
    /// Open devices share this context, and so copy to each other directly.
    context: Weak<ClContext>,
}

/// Every device of every platform, in the driver's order. The list is never empty.
pub(super) fn all() -> Result<&'static [Found]> {
    static FOUND: OnceLock<Vec<Found>> = OnceLock::new();
    static SEARCHING: Mutex<()> = Mutex::new(());
    let _searching = SEARCHING.lock();
    match FOUND.get() {
        Some(found) => Ok(found),
        // A failure is not kept, since it may pass.
        None => search().map(|found| FOUND.get_or_init(|| found).as_slice()),
    }
}

fn search() -> Result<Vec<Found>> {
    loader::load()?;
    let platforms = match cl::get_platform_ids() {
        Err(cl::CL_PLATFORM_NOT_FOUND_KHR) => Vec::new(),
        other => other.called("clGetPlatformIDs")?,
    };
    if platforms.is_empty() {
        return Err(Error::no_device(explain_no_platform()));
    }
    let (mut found, mut failure) = (Vec::new(), None);
    // One broken driver must not hide the devices of the others.
    for platform in platforms {
        match devices_of(platform) {
            Ok(devices) => found.extend(devices),
            Err(error) => failure = Some(error),
        }
    }
    if found.is_empty() {
        return Err(failure.unwrap_or_else(|| absent("the OpenCL drivers report no device".into())));
    }
    Ok(found)
}

fn explain_no_platform() -> String {
    let explain = |driver: &icd::Registered| {
        driver.describe_failure().unwrap_or_else(|| {
            format!("the OpenCL driver of {} loads, but offers no platform", driver.source)
        })
    };
    let reasons: Vec<String> = icd::registered().iter().map(explain).collect();
    if reasons.is_empty() {
        return "no OpenCL driver is installed; PoCL is one that runs on any CPU".into();
    }
    reasons.join("; ")
}

/// The device that the user wants may belong to a driver that failed to load, so those are named too.
fn absent(reason: String) -> Error {
    let mut reasons = vec![reason];
    reasons.extend(icd::registered().iter().filter_map(icd::Registered::describe_failure));
    Error::no_device(reasons.join("; "))
}

fn devices_of(platform: cl_platform_id) -> Result<Vec<Found>> {
    let ids = match cl::get_device_ids(platform) {
        Err(cl::CL_DEVICE_NOT_FOUND) => Vec::new(),
        other => other.called("clGetDeviceIDs")?,
    };
    let found = |id| Ok(Found { facts: Facts::query(id, platform)?, partition: Mutex::default() });
    ids.into_iter().map(found).collect()
}

fn info<T: cl::Info>(device: cl_device_id, what: u32) -> Result<T> {
    cl::get_device_info(device, what).called("clGetDeviceInfo")
}

/// The facts of a caller's device.
pub(super) fn describe(device: cl_device_id) -> Result<Facts> {
    let facts = Facts::query(device, info::<isize>(device, cl::CL_DEVICE_PLATFORM)? as _)?;
    facts.check_version().map(|()| facts)
}

impl Facts {
    /// The major version, if the driver is PoCL.
    pub fn pocl_version(&self) -> Option<u32> {
        self.properties
            .driver
            .strip_prefix("Portable Computing Language ")?
            .split('.')
            .next()?
            .parse()
            .ok()
    }

    /// Only AMD's drivers tell. The first figure is the total, in KiB.
    pub fn free_memory_bytes(&self) -> Option<u64> {
        self.likely_macros.contains("cl_amd_device_attribute_query").then_some(())?;
        let free = info::<Vec<usize>>(self.device.0, cl::CL_DEVICE_GLOBAL_FREE_MEMORY_AMD).ok()?;
        free.first().map(|&kibibytes| (kibibytes as u64) << 10).filter(|&len_bytes| len_bytes > 0)
    }

    fn check_version(&self) -> Result<()> {
        if is_too_old(&self.version) {
            return Err(Error::unsupported(format!(
                "it has {}, and vaddr needs 1.2",
                self.version
            )));
        }
        Ok(())
    }

    fn query(device: cl_device_id, platform: cl_platform_id) -> Result<Self> {
        let driver: String =
            cl::get_platform_info(platform, cl::CL_PLATFORM_NAME).called("clGetPlatformInfo")?;
        let text = |what| info::<String>(device, what);
        let uint = |what| info::<u32>(device, what);
        let ulong = |what| info::<u64>(device, what);
        let address_bits = uint(cl::CL_DEVICE_ADDRESS_BITS)?;
        let has_32_bit_addresses = address_bits <= 32;
        let addressable = if has_32_bit_addresses { u32::MAX.into() } else { usize::MAX as u64 };
        let local_memory_bytes = ulong(cl::CL_DEVICE_LOCAL_MEM_SIZE)?;
        let extensions = text(cl::CL_DEVICE_EXTENSIONS)?;
        let properties = Properties {
            extensions: extensions.split_whitespace().map(str::to_owned).collect(),
            driver: format!("{driver} {}", text(cl::CL_DRIVER_VERSION)?),
            kernels: KernelSupport::OpenClC,
            is_cpu: ulong(cl::CL_DEVICE_TYPE)? & !cl::CL_DEVICE_TYPE_DEFAULT
                == cl::CL_DEVICE_TYPE_CPU,
            // At least a `long16`, the widest built-in type and fill pattern.
            alignment: u64::from(uint(cl::CL_DEVICE_MEM_BASE_ADDR_ALIGN)? / 8)
                .max(128)
                .next_power_of_two(),
            max_buffer_bytes: ulong(cl::CL_DEVICE_MAX_MEM_ALLOC_SIZE)?.min(addressable),
            memory_bytes: Some(ulong(cl::CL_DEVICE_GLOBAL_MEM_SIZE)?),
            compute_units: Some(uint(cl::CL_DEVICE_MAX_COMPUTE_UNITS)?.into()),
            max_group_items: Some(info::<usize>(device, cl::CL_DEVICE_MAX_WORK_GROUP_SIZE)? as u64),
            max_group_sizes: info::<Vec<usize>>(device, cl::CL_DEVICE_MAX_WORK_ITEM_SIZES)?
                .first_chunk()
                .map(|sizes| sizes.map(|size| size as u64)),
            local_memory_bytes: Some(local_memory_bytes),
            raw_device: RawHandle::from_ptr(device),
            ..Properties::new(text(cl::CL_DEVICE_NAME)?, Addressing::Pseudo)
        };
        let version = text(cl::CL_DEVICE_VERSION)?;
        // A device older than 1.2 does not know these queries.
        let splits = !is_too_old(&version)
            && info::<Vec<isize>>(device, cl::CL_DEVICE_PARTITION_PROPERTIES)?
                .contains(&cl::CL_DEVICE_PARTITION_EQUALLY);
        let sub_devices = if splits { uint(cl::CL_DEVICE_PARTITION_MAX_SUB_DEVICES)? } else { 0 };
        let svm = if version.starts_with("OpenCL 1.") {
            0
        } else {
            ulong(cl::CL_DEVICE_SVM_CAPABILITIES)?
        };
        Ok(Self {
            device: DeviceHandle(device),
            platform: platform.addr(),
            properties,
            // A 32-bit device could not hold the host's pointers.
            has_svm: svm & cl::CL_DEVICE_SVM_COARSE_GRAIN_BUFFER != 0
                && address_bits == usize::BITS,
            likely_macros: likely_macros(&extensions, &version),
            has_32_bit_addresses,
            max_constant_bytes: ulong(cl::CL_DEVICE_MAX_CONSTANT_BUFFER_SIZE)?,
            local_memory_bytes,
            sub_devices: sub_devices as usize,
            version,
        })
    }
}

fn likely_macros(extensions: &str, version: &str) -> String {
    let number: String = version.chars().filter(char::is_ascii_digit).take(2).collect();
    let versions = ["1_0=100", "1_1=110", "1_2=120", "2_0=200", "3_0=300"]
        .map(|it| format!("-DCL_VERSION_{it}"));
    let flags = extensions
        .split_whitespace()
        .chain(["__clang__", "__ENDIAN_LITTLE__"])
        .map(|name| format!("-D{name}"));
    let all: Vec<String> = flags.chain(versions).collect();
    format!("-D__OPENCL_VERSION__={number}0 -D__OPENCL_C_VERSION__=120 {}", all.join(" "))
}

fn is_too_old(version: &str) -> bool {
    ["OpenCL 1.0", "OpenCL 1.1"].iter().any(|old| version.starts_with(old))
}

fn context_of(devices: &[DeviceHandle], platform: usize) -> Result<Arc<ClContext>> {
    let devices = Vec::from_iter(devices.iter().map(|it| it.0));
    let handle = cl::create_context(platform as isize, &devices);
    Ok(Arc::new(ClContext(handle.called("clCreateContext")?)))
}

/// Finds a device, and a context for it.
pub(super) fn open(index: usize, sub_device: Option<usize>) -> Result<(Facts, Arc<ClContext>)> {
    let all = all()?;
    let Some(Found { facts, partition }) = all.get(index) else {
        let (last, parts) = (all.len() - 1, all[all.len() - 1].facts.sub_devices);
        let hint = if parts > 1 {
            format!("; its parts are opencl:{last}.0 to opencl:{last}.{}", parts - 1)
        } else {
            String::new()
        };
        return Err(absent(format!("the last OpenCL device is opencl:{last}{hint}")));
    };
    facts.check_version()?;
    let Some(sub_device) = sub_device else {
        return Ok((facts.clone(), context_of(&[facts.device], facts.platform)?));
    };
    let mut partition = partition.lock();
    if partition.devices.is_empty() && sub_device < facts.sub_devices {
        let ids = cl::create_sub_devices(facts.device.0);
        let ids =
            ids.map_err(|code| driver_error("clCreateSubDevices", code, ErrorKind::NoDevice))?;
        partition.devices.extend(ids.into_iter().map(DeviceHandle));
    }
    let Some(&device) = partition.devices.get(sub_device) else {
        return Err(Error::no_device(format!(
            "opencl:{index} has {} sub-devices",
            facts.sub_devices
        )));
    };
    let properties = Properties {
        raw_device: RawHandle::from_ptr(device.0),
        compute_units: Some(1),
        ..facts.properties.clone()
    };
    let context = partition
        .context
        .upgrade()
        .map_or_else(|| context_of(&partition.devices, facts.platform), Ok)?;
    partition.context = Arc::downgrade(&context);
    Ok((Facts { device, properties, sub_devices: 0, ..facts.clone() }, context))
}
