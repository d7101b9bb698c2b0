//! Opens the devices that the command line names.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Context;
use vaddr::{Device, DeviceSpec};
use vaddr_caffe::FileUses;

use crate::usage::usage_or_failure;

pub fn open(spec: &DeviceSpec) -> anyhow::Result<Device> {
    vaddr_rpc::open(&spec.to_string()).map_err(usage_or_failure)
}

/// Claims the files that opening the devices would write. `VADDR_OPTIONS` may still name a log that is now an input.
pub fn claim_files(specs: &[DeviceSpec], uses: &mut FileUses<'_>) -> anyhow::Result<()> {
    let specs = specs.iter().map(|spec| spec.clone().with_environment().map_err(usage_or_failure));
    let mut specs = specs.collect::<anyhow::Result<Vec<_>>>()?;
    for option in ["log", "trace", "report"] {
        // Devices may share a path.
        for path in BTreeSet::from_iter(specs.iter_mut().filter_map(|it| it.take_option(option))) {
            uses.claim(Path::new(&path))
                .with_context(|| format!("`{option}=` in --device or VADDR_OPTIONS"))?;
        }
    }
    Ok(())
}

/// Gives a CPU device that has no budget one of the machine's memory divided by `divisor`. Linux
/// overcommits, so without a budget the process would be killed instead of getting an error.
pub fn within_host_memory(spec: &DeviceSpec, divisor: u64) -> DeviceSpec {
    let bounded = || {
        let full = spec.clone().with_environment().ok();
        let mut full = full.filter(|spec| spec.kind() == "cpu")?;
        if full.take_option("budget").is_some() {
            return None;
        }
        let sizes = std::fs::read_to_string("/proc/meminfo").ok()?;
        let kibibytes =
            |name| sizes.split_once(name)?.1.split_whitespace().next()?.parse::<u64>().ok();
        let total = kibibytes("MemTotal:")? + kibibytes("SwapTotal:")?;
        format!("{spec},budget={}KiB", total / divisor).parse().ok()
    };
    bounded().unwrap_or_else(|| spec.clone())
}
