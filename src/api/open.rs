//! Lists and opens devices. This is the one place in the core that names the built-in backends.

use std::io::{self, Write};
use std::path::Path;
use std::sync::OnceLock;

use super::device::Device;
use super::outputs::Outputs;
use super::shared::Shared;
use super::staging::StagingCount;
use crate::backend::opencl;
use crate::backend::{Addressing, Backend, Properties, cpu};
use crate::error::{Error, Result};
use crate::files::Folder;
use crate::fork::{Process, ProcessBound};
use crate::heap::{Heap, Log, Residency, name_device};
use crate::paging::Pager;
use crate::pool::Limits;
use crate::schedule::{Scheduler, TimelineKind};
use crate::space::MAX_LEN_BYTES;
use crate::spec::{CacheFolder, DeviceSpec, Options, Output};
use crate::sync::{Arc, LockRank, Mutex};
use crate::trace::{Quoted, Trace};

/// The least size of each canary with `guard=on`.
const GUARD_BYTES: u64 = 1024;

/// A device that could be opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceListing {
    /// The spec to pass to [`Device::open`].
    pub spec: String,
    /// The device's name and limits. There is no raw context before the device is opened.
    pub properties: Properties,
    /// How many one-compute-unit sub-devices the device has; `SPEC.0` is the first.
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
    /// The options of this kind, beside those of every device.
    options: &'static [&'static str],
    /// Each device's properties and number of sub-devices.
    list: fn() -> Result<Vec<(Properties, usize)>>,
    open: fn(&DeviceSpec) -> Result<Box<dyn Backend>>,
}

impl Kind {
    /// Runs a call that starts this kind's driver, unless a parent process has started it. The OpenCL and
    /// CUDA drivers start once for each process, and their threads do not follow a fork.
    fn with_driver<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        static STARTERS: [OnceLock<Process>; 2] = [const { OnceLock::new() }; 2];
        let Some(index) = ["opencl", "cuda"].iter().position(|&name| name == self.name) else {
            return call();
        };
        if let Some(starter) = STARTERS[index].get() {
            starter.check(&format_args!("the {} driver", self.name))?;
        }
        call().inspect(|_| _ = STARTERS[index].set(Process::current()))
    }
}

const KINDS: [Kind; 4] = [
    Kind { name: "cpu", options: &[], list: cpu::list, open: cpu::open },
    Kind { name: "opencl", options: &[], list: opencl::list, open: opencl::open },
    #[cfg(feature = "cuda")]
    Kind {
        name: "cuda",
        options: &[],
        list: crate::backend::cuda::list,
        open: crate::backend::cuda::open,
    },
    #[cfg(not(feature = "cuda"))]
    Kind { name: "cuda", ..NOT_BUILT },
    #[cfg(any(target_os = "linux", target_os = "android"))]
    Kind {
        name: "dmabuf",
        options: crate::backend::dmabuf::OPTIONS,
        list: crate::backend::dmabuf::list,
        open: crate::backend::dmabuf::open,
    },
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    Kind { name: "dmabuf", ..NOT_BUILT },
];

#[allow(dead_code, reason = "most builds have every kind")]
const NOT_BUILT: Kind = {
    fn absent<T>() -> Result<T> {
        Err(Error::no_device("this build of vaddr has no backend for it"))
    }
    Kind { name: "", options: &[], list: absent, open: |_| absent() }
};

/// A GPU's driver and other programs take some of its memory, and a driver may hide a shortage by handing out the host's. So a
/// device that spills does not wait to be refused.
fn default_budget(properties: &Properties, spills: bool) -> Option<u64> {
    if !spills || properties.is_cpu {
        return properties.memory_bytes;
    }
    properties.free_memory_bytes.or(properties.memory_bytes.map(|len_bytes| len_bytes / 20 * 17))
}

fn open_folder(path: &Path, spills: bool) -> Result<Arc<Folder>> {
    let (folder, name) = (Folder::open(path)?, path.display());
    if !spills {
        return Err(Error::invalid(format!("spill-dir={name} needs spill=on")));
    }
    if folder.is_in_memory() {
        let _ = writeln!(
            io::stderr(),
            "vaddr: spill-dir {name} lies in memory (tmpfs or ramfs), so spilling there frees none without swap"
        );
    }
    Ok(Arc::new(folder))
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
        kind.with_driver(kind.list)
            .map(|found| found.into_iter().enumerate().map(listing).collect())
    };
    KINDS.iter().map(|kind| KindListing { kind: kind.name, devices: list(kind) }).collect()
}

impl Device {
    /// Opens `KIND[:INDEX][,option=value]...`, such as `cpu` or `opencl:0,budget=2GiB`. Opening a
    /// spec twice gives two independent devices, and `opencl:0.1` is the second one-core part of `opencl:0`.
    ///
    /// | Option | Meaning | Default |
    /// |---|---|---|
    /// | `budget=SIZE` | the most to hold from the driver | the device's memory; on a GPU with `spill=on`, its free memory or 85% |
    /// | `max-buffer=SIZE` | lowers the largest driver buffer | the driver's limit |
    /// | `pool=off` | one driver buffer for each allocation | `on` |
    /// | `spill=on` | the memory that is needed last goes to the host when room runs out | `off` |
    /// | `host-budget=SIZE` | the most that spilling keeps in the host's memory | no limit; with `spill-dir`, half of the host's memory |
    /// | `spill-dir=FOLDER` | where spilled bytes go that pass `host-budget` | |
    /// | `guard=on` | poisons new memory, and finds kernels that write just out of bounds | `off` |
    /// | `log=FILE` | records allocations and frees in RMM's format | |
    /// | `trace=FILE` | writes a timeline of kernels, moves and waits, which Perfetto opens | |
    /// | `report=FILE` | writes a [`Report`](crate::Report) with the leaks at close or exit, as JSON | |
    /// | `pointers=real` | on OpenCL, real addresses in shared virtual memory, which kernels can store and follow | |
    /// | `pointers=pseudo` | on CUDA and the CPU, checked addresses whose memory can move, as `spill=on` needs | |
    /// | `cache=FOLDER`, `cache=off` | where compiled kernels are kept | `vaddr` in the user's cache folder |
    /// | `cache-size=SIZE` | the most that is kept there | 256 MiB |
    ///
    /// A `FILE` may hold `{pid}` and `{rank}`. [`VADDR_OPTIONS`](DeviceSpec::with_environment) adds to these options.
    /// A `dmabuf` device has more.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a malformed spec, `Unsupported` for `spill=on` with real pointers or for `pointers=real`
    /// without SVM, `NoDevice` if the driver or the device is missing, `Io` if an option's file cannot be created
    /// or its folder cannot be written.
    pub fn open(spec: &str) -> Result<Self> {
        Self::open_spec(&spec.parse()?)
    }

    /// Like [`Device::open`], for a spec that was built from typed values.
    ///
    /// # Errors
    ///
    /// As [`Device::open`].
    pub fn open_spec(spec: &DeviceSpec) -> Result<Self> {
        let Some(kind) = KINDS.iter().find(|kind| kind.name == spec.kind()) else {
            let kinds = KINDS.map(|kind| kind.name).join(", ");
            return Err(Error::invalid(format!(
                "unknown device kind `{}`; there are {kinds}, and tvm through vaddr-rpc",
                spec.kind()
            )));
        };
        let mut common = spec.clone();
        kind.options.iter().for_each(|name| drop(common.take_option(name)));
        Options::of(&common).map_err(|error| match kind.options.join(", ") {
            own if own.is_empty() => error,
            own => Error::invalid(format!("{error} ({} also has {own})", kind.name)),
        })?;
        let context = |error: Error| error.context(format_args!("cannot open {}", spec.target()));
        Self::with_backend(&common, kind.with_driver(|| (kind.open)(spec)).map_err(context)?)
    }

    /// Opens a device on your own [`Backend`]. `spec` gives its name and the options of
    /// [`Device::open`].
    ///
    /// # Errors
    ///
    /// `InvalidInput` for an unknown option or a bad alignment, `Unsupported` if 512 devices with
    /// pseudo-pointers are open already.
    pub fn with_backend(spec: &DeviceSpec, backend: Box<dyn Backend>) -> Result<Self> {
        let options = Options::with_environment(spec)?;
        if !cfg!(feature = "disk-cache") && matches!(options.cache, CacheFolder::At(_)) {
            return Err(Error::unsupported(
                "cache=FOLDER needs a build of vaddr with the feature `disk-cache`",
            ));
        }
        let mut properties = backend.properties();
        let alignment = properties.alignment;
        if !alignment.is_power_of_two() || alignment > 64 << 10 {
            return Err(Error::invalid(format!("a backend cannot have alignment {alignment}")));
        }
        let page_bytes = backend.capabilities().page_bytes;
        if let Some(page_bytes) = page_bytes.filter(|it| !it.is_power_of_two() || *it > 1 << 30) {
            return Err(Error::invalid(format!(
                "a backend cannot have pages of {page_bytes} bytes"
            )));
        }
        let mut max_buffer_bytes = properties
            .max_buffer_bytes
            .min(options.max_buffer_bytes.unwrap_or(u64::MAX))
            .min(MAX_LEN_BYTES);
        if properties.power_of_two_buffers {
            max_buffer_bytes = 1 << max_buffer_bytes.max(1).ilog2();
        }
        properties.max_buffer_bytes = max_buffer_bytes;
        let has_real_buffers = properties.addressing == Addressing::Real;
        let real_pointers = options.real_pointers.unwrap_or(has_real_buffers);
        if real_pointers && !has_real_buffers {
            return Err(Error::unsupported(format!("{} has only pseudo-pointers", spec.target())));
        }
        if real_pointers && options.spill {
            return Err(Error::unsupported(format!(
                "{} cannot have spill=on: its addresses are real pointers, so their memory cannot move; \
                 add pointers=pseudo if the program never dereferences them",
                spec.target()
            )));
        }
        if !real_pointers {
            properties.addressing = Addressing::Pseudo;
        }
        let folder = options.spill_dir.as_deref().map(|path| open_folder(path, options.spill));
        let folder = folder.transpose()?;
        let budget_bytes =
            options.budget_bytes.or(default_budget(&properties, options.spill)).unwrap_or(u64::MAX);
        let limits = Limits {
            alignment,
            has_real_pointers: real_pointers,
            block_bytes: properties.block_bytes,
            power_of_two_blocks: properties.power_of_two_buffers,
            max_buffer_bytes,
            budget: Arc::new(budget_bytes.into()),
            share_blocks: options.pool,
            page_bytes: if real_pointers { page_bytes } else { None },
            spills: options.spill,
            guard_bytes: if options.guard { GUARD_BYTES.max(alignment) } else { 0 },
        };
        let residency = Residency::new(
            &limits,
            (options.host_budget_bytes, folder),
            &properties,
            backend.capabilities().sharing,
        );
        let name = name_device(spec.target());
        let create = |path| Output::create(path, name.id());
        let log = options.log.map(create).transpose()?.map(|output| Arc::new(Log::new(output)));
        let report = options.report.map(create).transpose()?;
        let trace = options.trace.map(|path| {
            let (model, spills) = (Quoted(&*properties.name), options.spill);
            Trace::open(
                path,
                &name,
                format_args!(r#""name":{model},"budget_bytes":{budget_bytes},"spill":{spills}"#),
            )
        });
        let heap =
            Heap::open(name, limits, residency, log.clone(), trace.transpose()?.map(Arc::new))?;
        let backend = Arc::<dyn Backend>::from(backend);
        let scheduler = Arc::new(Scheduler::new(heap.clone(), backend.clone(), options.spill));
        let poison_timeline = options
            .guard
            .then(|| scheduler.open(TimelineKind::Internal, || scheduler.create_queue()));
        let staging = StagingCount::default();
        Ok(Self(Arc::new(ProcessBound::new(Shared {
            pager: Pager::new(heap.clone(), scheduler.clone()),
            poison_timeline: poison_timeline.transpose()?,
            outputs: Outputs::new(heap.clone(), staging.clone(), log, report),
            heap,
            scheduler,
            properties,
            hides_real_pointers: has_real_buffers && !real_pointers,
            backend,
            staging,
            programs: Default::default(),
            on_close: Mutex::new(LockRank::Leaf, Vec::new()),
        }))))
    }
}
