//! Opens the devices that the command line names.

use vaddr::{Device, DeviceSpec};

use crate::usage::usage_or_failure;

pub fn open(spec: &DeviceSpec) -> anyhow::Result<Device> {
    vaddr_rpc::open(&spec.to_string()).map_err(usage_or_failure)
}

/// Gives a CPU device that has no budget one of the machine's memory divided by `divisor`. Linux
/// overcommits, so without a budget the process would be killed instead of getting an error.
pub fn within_host_memory(spec: &DeviceSpec, divisor: u64) -> DeviceSpec {
    let bounded = || {
        let full = spec.clone().with_environment().ok();
        let mut full = full.filter(|spec| spec.kind() == "cpu")?;
        let sizes = std::fs::read_to_string("/proc/meminfo")
            .ok()
            .filter(|_| full.take_option("budget").is_none())?;
        let kibibytes =
            |name| sizes.split_once(name)?.1.split_whitespace().next()?.parse::<u64>().ok();
        let total = kibibytes("MemTotal:")? + kibibytes("SwapTotal:")?;
        format!("{spec},budget={}KiB", total / divisor).parse().ok()
    };
    bounded().unwrap_or_else(|| spec.clone())
}
