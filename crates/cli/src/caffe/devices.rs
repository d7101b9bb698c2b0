//! Which devices a Caffe command runs on.

use anyhow::{Context, bail};
use clap::Args;
use log::{info, warn};
use vaddr::{Device, DeviceSpec};
use vaddr_caffe::FileUses;

use crate::opening::{claim_files, open, within_host_memory};
use crate::usage::WrongUsage;

#[derive(Args)]
pub struct DeviceArgs {
    /// The device to run on; `train` and `time` take several [default: cpu, or the solver's solver_mode]
    #[arg(long, value_name = "SPEC")]
    device: Vec<DeviceSpec>,
    /// Caffe's way to name devices: numbers such as 0,1, or `all`. They count CUDA's devices, or else OpenCL's
    #[arg(long, value_name = "LIST", conflicts_with = "device", value_parser = parse_gpus)]
    gpu: Option<Gpus>,
}

/// The GPU numbers of `--gpu`, or `None` for `all`.
#[derive(Clone)]
struct Gpus(Option<Vec<usize>>);

fn parse_gpus(list: &str) -> Result<Gpus, String> {
    let numbers = || list.split(',').map(|number| number.trim().parse()).collect::<Result<_, _>>();
    let numbers = (list != "all").then(numbers).transpose();
    numbers.map(Gpus).map_err(|_| "it takes numbers such as 0,1, or `all`".to_owned())
}

/// The devices that GPU numbers refer to. If the only OpenCL device is a CPU and several are needed, they are
/// its sub-devices.
fn numbered_devices(highest: usize) -> Vec<String> {
    let kinds = vaddr::devices();
    let of_kind = |kind| kinds.iter().find(|listing| listing.kind == kind)?.devices.as_ref().ok();
    let mut found: Vec<_> =
        ["cuda", "opencl"].into_iter().find_map(of_kind).into_iter().flatten().collect();
    if found.iter().any(|device| !device.properties.is_cpu) {
        found.retain(|device| !device.properties.is_cpu);
    }
    match found[..] {
        [only] if highest > 0 && only.properties.is_cpu && only.sub_devices > 0 => {
            (0..only.sub_devices).map(|sub| format!("{}.{sub}", only.spec)).collect()
        }
        _ => found.iter().map(|device| device.spec.clone()).collect(),
    }
}

fn gpu_specs(numbers: Option<&[usize]>) -> anyhow::Result<Vec<DeviceSpec>> {
    let known = numbered_devices(numbers.into_iter().flatten().copied().max().unwrap_or(0));
    if known.is_empty() {
        bail!("there is no CUDA or OpenCL device; `vaddr devices` says why");
    }
    let spec = |number: usize| {
        let missing =
            || format!("there is no GPU {number}; the numbers count {}", known.join(", "));
        Ok(known.get(number).with_context(missing)?.parse()?)
    };
    numbers.map_or((0..known.len()).collect(), <[usize]>::to_vec).into_iter().map(spec).collect()
}

impl DeviceArgs {
    /// `solver_gpu` is the GPU that the solver file asks for, which the command line overrides.
    pub fn open(
        self,
        solver_gpu: Option<usize>,
        uses: &mut FileUses<'_>,
    ) -> anyhow::Result<Vec<Device>> {
        let specs = match (self.gpu, solver_gpu) {
            _ if !self.device.is_empty() => self.device,
            (Some(Gpus(numbers)), _) => gpu_specs(numbers.as_deref())?,
            (None, Some(number)) if !numbered_devices(0).is_empty() => gpu_specs(Some(&[number]))?,
            (None, gpu) => {
                if gpu.is_some() {
                    warn!("solver_mode is GPU, but there is no CUDA or OpenCL device");
                }
                vec!["cpu".parse()?]
            }
        };
        claim_files(&specs, uses)?;
        let open = |spec| {
            open(&within_host_memory(spec, 1))
                .inspect(|device| info!("Using {spec}: {}", device.properties().name))
        };
        specs.iter().map(open).collect()
    }

    pub fn open_one(mut self, uses: &mut FileUses<'_>) -> anyhow::Result<Device> {
        if self.device.len() > 1 {
            bail!(WrongUsage("this command takes one --device".into()));
        }
        // As in Caffe, the first of a list is taken.
        if let Some(Gpus(numbers)) = &mut self.gpu {
            numbers.get_or_insert(vec![0]).truncate(1);
        }
        Ok(self.open(None, uses)?.swap_remove(0))
    }
}
