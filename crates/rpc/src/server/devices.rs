//! The served devices, under TVM's names.

use vaddr::{Device, Error, ErrorKind, KernelSupport, Result};

use super::config::Config;
use crate::extension::{CPU, CUDA, DeviceDescription, EXT_DEV, OPENCL, attribute, device_name};
use crate::wire::{DeviceRef, Value};

#[derive(Debug)]
pub struct ServedDevice {
    pub device: Device,
    pub name: DeviceRef,
}

/// Elsewhere in the server, a device is an index into this.
#[derive(Debug)]
pub struct Devices(pub Vec<ServedDevice>);

impl Devices {
    pub fn new(devices: Vec<Device>) -> Self {
        let mut all: Vec<ServedDevice> = Vec::new();
        for device in devices {
            let kind = match device.properties().kernels {
                KernelSupport::Host => CPU,
                KernelSupport::Cuda => CUDA,
                KernelSupport::OpenClC => OPENCL,
                _ => EXT_DEV,
            };
            let id = all.iter().filter(|earlier| earlier.name.kind == kind).count() as i32;
            all.push(ServedDevice { device, name: DeviceRef { kind, id } });
        }
        Self(all)
    }

    pub fn find(&self, name: DeviceRef) -> Result<usize> {
        self.0.iter().position(|served| served.name == name).ok_or_else(|| {
            let served: Vec<_> = self.0.iter().map(|served| device_name(served.name)).collect();
            let message =
                format!("the server has no {}; it has {}", device_name(name), served.join(", "));
            Error::new(ErrorKind::NoDevice, message)
        })
    }

    /// Answers `DevGetAttr` for a client that holds `held_bytes`.
    pub fn attribute(
        &self,
        name: DeviceRef,
        kind: i64,
        config: &Config,
        held_bytes: u64,
    ) -> Result<Value> {
        let found = self.find(name);
        if kind == attribute::EXISTS {
            return Ok(Value::Int(found.is_ok().into()));
        }
        let served = &self.0[found?];
        let (properties, memory_bytes) = (served.device.properties(), served.memory_bytes(config));
        let number =
            |known: Option<u64>| known.map_or(Value::None, |number| Value::Int(number as i64));
        Ok(match kind {
            attribute::NAME => Value::Text(properties.name.clone()),
            attribute::DRIVER => Value::Text(properties.driver.clone()),
            attribute::COMPUTE_UNITS => number(properties.compute_units),
            attribute::LOCAL_MEMORY => number(properties.local_memory_bytes),
            attribute::GROUP_ITEMS => number(properties.max_group_items),
            attribute::GROUP_SIZES => properties
                .max_group_sizes
                .map_or(Value::None, |sizes| Value::Text(format!("{sizes:?}"))),
            // OpenCL promises no lockstep.
            attribute::WARP_SIZE => {
                number(served.compiles().then_some(if name.kind == CUDA { 32 } else { 1 }))
            }
            attribute::TOTAL_MEMORY => number(Some(memory_bytes)),
            attribute::FREE_MEMORY => {
                let stats = served.device.stats();
                let on_device = stats.budget_bytes.saturating_sub(stats.live_bytes);
                number(Some(
                    on_device.min(config.client_memory_bytes - held_bytes).min(memory_bytes),
                ))
            }
            _ => Value::None,
        })
    }
}

impl ServedDevice {
    pub fn compiles(&self) -> bool {
        matches!(self.name.kind, CUDA | OPENCL)
    }

    /// The most that one client can get here.
    pub fn memory_bytes(&self, config: &Config) -> u64 {
        self.device.stats().budget_bytes.min(config.client_memory_bytes).min(i64::MAX as u64)
    }

    pub fn describe(&self, config: &Config) -> DeviceDescription {
        let properties = self.device.properties();
        DeviceDescription {
            device_type: self.name.kind,
            device_id: self.name.id,
            name: properties.name.clone(),
            driver: properties.driver.clone(),
            is_cpu: properties.is_cpu,
            kernels: config.allow_kernels && self.compiles(),
            compute_units: properties.compute_units,
            max_group_items: properties.max_group_items,
            max_group_sizes: properties.max_group_sizes,
            local_memory_bytes: properties.local_memory_bytes,
            alignment: properties.alignment,
            max_buffer_bytes: properties.max_buffer_bytes,
            memory_bytes: self.memory_bytes(config),
        }
    }
}
