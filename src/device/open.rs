//! Lists and opens devices. This is the one place in the core that names the built-in backends.

use super::{Device, OwnLine, Shared};
use crate::backend::{Addressing, Backend, Properties};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Heap, name_device};
use crate::pool::Limits;
use crate::space::MAX_LEN_BYTES;
use crate::spec::DeviceSpec;
use crate::sync::{Arc, Mutex};
use crate::{cpu, opencl};

/// A device that could be opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceListing {
    /// What to pass to [`Device::open`].
    pub spec: String,
    /// Its name and limits. There is no raw context before it is opened.
    pub properties: Properties,
    /// How many one-compute-unit sub-devices it has; `SPEC.0` is the first.
    pub sub_devices: usize,
}

/// The devices of one kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KindListing {
    /// The kind, as a spec spells it.
    pub kind: &'static str,
    /// At least one device, or the reason why there is none.
    pub devices: Result<Vec<DeviceListing>>,
}

struct Kind {
    name: &'static str,
    /// Each device's properties and number of sub-devices.
    list: fn() -> Result<Vec<(Properties, usize)>>,
    open: fn(&DeviceSpec) -> Result<Box<dyn Backend>>,
}

const KINDS: [Kind; 4] = [
    Kind { name: "cpu", list: cpu::list, open: cpu::open },
    Kind { name: "opencl", list: opencl::list, open: opencl::open },
    #[cfg(feature = "cuda")]
    Kind { name: "cuda", list: crate::cuda::list, open: crate::cuda::open },
    #[cfg(not(feature = "cuda"))]
    Kind { name: "cuda", list: || Err(no_backend("CUDA")), open: |_| Err(no_backend("CUDA")) },
    Kind {
        name: "dmabuf",
        list: || Err(no_backend("DMA-BUF")),
        open: |_| Err(no_backend("DMA-BUF")),
    },
];

fn no_backend(name: &str) -> Error {
    Error::new(ErrorKind::NoDevice, format!("this build of vaddr has no {name} backend"))
}

/// Every kind of device, with its devices or the reason for their absence.
///
/// ```
/// let cpu = &vaddr::devices()[0];
/// assert_eq!(cpu.devices.as_ref().unwrap()[0].spec, "cpu:0");
/// ```
pub fn devices() -> Vec<KindListing> {
    let list = |kind: &Kind| {
        let listing = |(index, (properties, sub_devices))| DeviceListing {
            spec: format!("{}:{index}", kind.name),
            properties,
            sub_devices,
        };
        (kind.list)().map(|found| found.into_iter().enumerate().map(listing).collect())
    };
    KINDS.iter().map(|kind| KindListing { kind: kind.name, devices: list(kind) }).collect()
}

impl Device {
    /// Opens `KIND[:INDEX][,option=value]...`, such as `cpu` or `opencl:0,budget=2GiB`. Opening a
    /// spec twice gives two independent devices.
    ///
    /// | Option | Meaning | Default |
    /// |---|---|---|
    /// | `budget=SIZE` | the most to hold from the driver | the device's memory |
    /// | `max-buffer=SIZE` | lowers the largest driver buffer | the driver's limit |
    /// | `pool=off` | one driver buffer for each allocation | `on` |
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a malformed spec, `NoDevice` if the driver or the device is absent.
    pub fn open(spec: &str) -> Result<Self> {
        let spec: DeviceSpec = spec.parse()?;
        let Some(kind) = KINDS.iter().find(|kind| kind.name == spec.kind()) else {
            let kinds = KINDS.map(|kind| kind.name).join(", ");
            return Err(Error::invalid(format!(
                "unknown device kind `{}`; there are {kinds}",
                spec.kind()
            )));
        };
        spec.options()?;
        let context = |error: Error| error.context(format_args!("cannot open {}", spec.target()));
        Self::with_backend(&spec, (kind.open)(&spec).map_err(context)?)
    }

    /// Opens a device on your own [`Backend`]. `spec` gives its name and the options of
    /// [`Device::open`].
    ///
    /// # Errors
    ///
    /// `InvalidInput` for an unknown option or a bad alignment, `Unsupported` if 512 devices with
    /// pseudo-pointers are open already.
    pub fn with_backend(spec: &DeviceSpec, backend: Box<dyn Backend>) -> Result<Self> {
        let options = spec.options()?;
        let mut properties = backend.properties();
        let alignment = properties.alignment;
        if !alignment.is_power_of_two() || alignment > 64 << 10 {
            return Err(Error::invalid(format!("a backend cannot have alignment {alignment}")));
        }
        let max_buffer_bytes = properties
            .max_buffer_bytes
            .min(options.max_buffer_bytes.unwrap_or(u64::MAX))
            .min(MAX_LEN_BYTES);
        properties.max_buffer_bytes = max_buffer_bytes;
        let real_pointers = properties.addressing == Addressing::Real;
        let limits = Limits {
            alignment,
            gap: real_pointers,
            block_bytes: properties.block_bytes,
            max_buffer_bytes,
            budget_bytes: options.budget_bytes.or(properties.memory_bytes).unwrap_or(u64::MAX),
            share_blocks: options.pool,
        };
        Ok(Self(Arc::new(Shared {
            heap: Heap::open(name_device(spec.target()), limits, real_pointers)?,
            properties,
            backend: backend.into(),
            programs: Default::default(),
            order: OwnLine(Mutex::new(Default::default())),
            supply: OwnLine(Mutex::new(())),
        })))
    }
}
