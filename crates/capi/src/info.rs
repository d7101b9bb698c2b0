//! The list of devices, and all that is known of one.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use vaddr::{DeviceListing, Error, ErrorKind, Properties};

use crate::device::{Texts, addressing_of, kernels_of, vaddr_device};
use crate::status::{produce, required};

/// All the fixed facts of a device. A number that is not known is 0.
#[repr(C)]
pub struct vaddr_device_info {
    /// The spec to pass to vaddr_device_open, or "" for an adopted context.
    pub spec: *const c_char,
    pub name: *const c_char,
    /// The driver or platform, with its version.
    pub driver: *const c_char,
    /// One of VADDR_ADDRESSING_*.
    pub addressing: u32,
    /// One of VADDR_KERNELS_*.
    pub kernels: u32,
    /// 1 if kernels run on CPU cores.
    pub is_cpu: u32,
    /// In the list, how many one-core parts it has. Their specs are its own with ".0", ".1" and so on.
    pub sub_devices: u32,
    /// Cores or multiprocessors.
    pub compute_units: u64,
    /// The most work-items of a group, in all and in each dimension. A kernel may allow fewer.
    pub max_group_items: u64,
    pub max_group_sizes: [u64; 3],
    /// The local or shared memory of a group.
    pub local_memory_bytes: u64,
    pub memory_bytes: u64,
    /// The largest allocation that is not reserved.
    pub max_buffer_bytes: u64,
    /// The alignment of every allocation.
    pub alignment: u64,
    pub reserved: [u64; 8],
}

impl vaddr_device_info {
    fn new(texts: &Texts, properties: &Properties, sub_devices: usize) -> Self {
        Self {
            spec: texts.spec.as_ptr(),
            name: texts.name.as_ptr(),
            driver: texts.driver.as_ptr(),
            addressing: addressing_of(properties),
            kernels: kernels_of(properties),
            is_cpu: properties.is_cpu.into(),
            sub_devices: sub_devices as u32,
            compute_units: properties.compute_units.unwrap_or(0),
            max_group_items: properties.max_group_items.unwrap_or(0),
            max_group_sizes: properties.max_group_sizes.unwrap_or_default(),
            local_memory_bytes: properties.local_memory_bytes.unwrap_or(0),
            memory_bytes: properties.memory_bytes.unwrap_or(0),
            max_buffer_bytes: properties.max_buffer_bytes,
            alignment: properties.alignment,
            reserved: [0; 8],
        }
    }
}

fn listed() -> &'static [(Texts, DeviceListing)] {
    static LISTED: OnceLock<Vec<(Texts, DeviceListing)>> = OnceLock::new();
    LISTED.get_or_init(|| {
        let all = vaddr::devices().into_iter().flat_map(|kind| kind.devices).flatten();
        all.map(|device| (Texts::new(&device.spec, &device.properties), device)).collect()
    })
}

/// The number of devices of all kinds that could be opened. The list is made once. To learn why a kind is
/// absent, open it.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_count(out: Option<&mut MaybeUninit<u32>>) -> c_int {
    produce(out, || Ok(listed().len() as u32))
}

/// The facts of a device in that list, without opening it. The strings stay valid for good.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_info_at(
    index: u32,
    out: Option<&mut MaybeUninit<vaddr_device_info>>,
) -> c_int {
    produce(out, || {
        let absent = || {
            Error::new(
                ErrorKind::NoDevice,
                format!("the list has {} devices, and so no index {index}", listed().len()),
            )
        };
        let (texts, device) = listed().get(index as usize).ok_or_else(absent)?;
        Ok(vaddr_device_info::new(texts, &device.properties, device.sub_devices))
    })
}

/// The facts of an open device, with the effect of its options. The strings are valid until the handle is closed.
#[unsafe(no_mangle)]
pub extern "C" fn vaddr_device_info_of(
    device: Option<&vaddr_device>,
    out: Option<&mut MaybeUninit<vaddr_device_info>>,
) -> c_int {
    produce(out, || {
        let vaddr_device { device, texts } = required(device, "device")?;
        Ok(vaddr_device_info::new(texts, device.properties(), 0))
    })
}
