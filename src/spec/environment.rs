//! `VADDR_OPTIONS`, which adds options to the specs of a program that is already built, and the placeholders in paths.

use super::options::Options;
use super::syntax::DeviceSpec;
use crate::error::{Error, Result};

const VARIABLE: &str = "VADDR_OPTIONS";

/// The variables in which launchers give a process its rank: torchrun, Open MPI, MVAPICH, MPICH and Intel MPI, any with
/// PMIx, Cray's PALS, Flux, and Slurm. A launcher comes before those that it usually runs under.
const RANK_VARIABLES: [&str; 8] = [
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "PALS_RANKID",
    "FLUX_TASK_RANK",
    "SLURM_PROCID",
];

/// A process that no launcher has started has rank 0.
fn rank() -> u64 {
    RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok()).unwrap_or(0)
}

impl DeviceSpec {
    /// Adds the options of `VADDR_OPTIONS` that this spec does not set, as opening a device does.
    ///
    /// The variable holds groups separated by `;`. A group may start with a kind or a device, and is then
    /// only for that: `guard=on;opencl,spill=on,budget=1GiB`. A later group wins over an earlier one.
    ///
    /// Also replaces `{pid}` and `{rank}` in the paths of `log`, `trace` and `report`.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the variable is malformed.
    pub fn with_environment(self) -> Result<Self> {
        let groups = std::env::var_os(VARIABLE).unwrap_or_default();
        let groups = groups.into_string().map_err(|_| Error::invalid("it is not UTF-8"));
        let spec = groups.and_then(|groups| self.with_groups(&groups));
        spec.map(Self::with_placeholders_replaced).map_err(|error| error.context(VARIABLE))
    }

    fn with_placeholders_replaced(mut self) -> Self {
        for (name, path) in &mut self.options {
            if ["log", "trace", "report"].contains(&name.as_str()) {
                *path = path
                    .replace("{pid}", &std::process::id().to_string())
                    .replace("{rank}", &rank().to_string());
            }
        }
        self
    }

    fn with_groups(mut self, groups: &str) -> Result<Self> {
        for group in groups.rsplit(';') {
            let target =
                group.split(',').next().filter(|first| !first.contains('=')).unwrap_or("").trim();
            if !target.is_empty() && !group.contains('=') {
                return Err(Error::invalid(format!("expected option=value, found `{target}`")));
            }
            let given = Self::parse(&if target.is_empty() {
                format!("{},{group}", self.kind)
            } else {
                group.to_owned()
            })?;
            let is_this_one = given.index == self.index
                && (given.sub_device.is_none() || given.sub_device == self.sub_device);
            if given.kind == self.kind && (is_this_one || !target.contains(':')) {
                Options::of(&given)?;
                for option in given.options {
                    if self.options.iter().all(|(name, _)| *name != option.0) {
                        self.options.push(option);
                    }
                }
            }
        }
        Ok(self)
    }
}

impl Options {
    /// The options that a device of this spec opens with.
    pub fn with_environment(spec: &DeviceSpec) -> Result<Self> {
        Self::of(&spec.clone().with_environment()?)
    }
}

#[test]
fn the_environment_adds_to_the_devices_that_it_names() {
    let added = |spec: &str| {
        let groups = " guard=on, budget=1 ;OpenCL, spill=on; opencl:1,pool=off,spill=off;";
        spec.parse::<DeviceSpec>().unwrap().with_groups(groups).unwrap().to_string()
    };
    assert_eq!(added("cpu,budget=2"), "cpu:0,budget=2,guard=on");
    assert_eq!(added("opencl:0.1"), "opencl:0.1,spill=on,guard=on,budget=1");
    assert_eq!(added("opencl:1"), "opencl:1,pool=off,spill=off,guard=on,budget=1");
}
