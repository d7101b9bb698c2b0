//! The served devices, under TVM's names.

use vaddr::{Device, Error, ErrorKind, KernelSupport, Result};

use super::Config;
use crate::extension::{CPU, CUDA, DeviceDescription, EXT_DEV, OPENCL, device_name};
use crate::wire::DeviceRef;

#[derive(Debug)]
pub struct Served {
    pub device: Device,
    pub name: DeviceRef,
}

/// Elsewhere in the server, a device is an index into this.
#[derive(Debug)]
pub struct Devices(pub Vec<Served>);

impl Devices {
    pub fn new(devices: Vec<Device>) -> Self {
        let mut all: Vec<Served> = Vec::new();
        for device in devices {
            let kind = match device.properties().kernels {
                KernelSupport::Host => CPU,
                KernelSupport::Cuda => CUDA,
                KernelSupport::OpenClC => OPENCL,
                _ => EXT_DEV,
            };
            let id = all.iter().filter(|earlier| earlier.name.kind == kind).count() as i32;
            all.push(Served { device, name: DeviceRef { kind, id } });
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
}

impl Served {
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
            alignment: properties.alignment,
            max_buffer_bytes: properties.max_buffer_bytes,
            memory_bytes: self.memory_bytes(config),
        }
    }
}
