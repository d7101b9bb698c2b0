//! Makes a device's kernels, and caches the compiled ones.

use std::fmt;

use dashmap::DashMap;

use super::device::Device;
use super::shared::Compiled;
use crate::backend::Function;
use crate::error::{Error, Result};
use crate::fork::ProcessBound;
use crate::kernel::{HostFunction, HostKernel, Param, ParamKind};
use crate::sync::Arc;
use crate::trace::Cause;

/// Beyond this many programs the cache starts afresh, so that generated source cannot fill memory. A program with
/// variables stays, since a new build would have its own.
const CACHED_PROGRAMS: usize = 256;

/// Longer source is built anew each time, for the same reason.
const CACHED_SOURCE_BYTES: usize = 1 << 20;

/// A kernel of one device. Clones share it, and any thread may launch it on any of its streams.
#[derive(Clone)]
pub struct Kernel {
    pub(super) function: ProcessBound<Arc<dyn Function>>,
    name: Arc<str>,
    device: Device,
}

impl Device {
    /// Compiles the kernel `name` from unmodified OpenCL C, with the driver's build `options`. On
    /// CUDA the source is a subset of OpenCL C, or CUDA C, or PTX.
    ///
    /// An open device remembers the result for as long as the source's headers stay the same, so the kernels of one source
    /// and options cost one build, and share its program-scope variables.
    ///
    /// # Errors
    ///
    /// `Build` with the driver's log, or if there is no such kernel. `Unsupported` if the device
    /// compiles nothing, or if the kernel could not run correctly.
    pub fn compile(&self, source: &str, options: &str, name: &str) -> Result<Kernel> {
        self.check_process()?;
        let function = self.cached_function(source, options, name);
        self.kernel(name, function)
    }

    /// Makes a kernel of a Rust function, for the CPU. Each launch calls it once, with the whole grid, on the stream's
    /// thread. The function must not wait for its own device. A panic is reported by the stream's next sync or read.
    ///
    /// ```
    /// # use vaddr::{Device, Grid};
    /// let device = Device::open("cpu")?;
    /// let scale = device.host_kernel("scale", |grid: &Grid, by: f32, x: *mut f32| {
    ///     // SAFETY: whoever launches this gives it an element for each work-item.
    ///     let x = unsafe { std::slice::from_raw_parts_mut(x, grid.items()) };
    ///     x.iter_mut().for_each(|x| *x *= by);
    /// })?;
    ///
    /// let stream = device.stream()?;
    /// let x = stream.upload(&[1.0f32, 2.0, 3.0])?;
    /// // SAFETY: there are two elements at `x + 1`.
    /// unsafe { stream.launch(&scale, 2, (10.0f32, &x + 1)) }?;
    /// assert_eq!(stream.read_vec(&x, 3)?, [1.0, 20.0, 30.0]);
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Unsupported` if the device does not run host functions.
    pub fn host_kernel<Params>(&self, name: &str, run: impl HostKernel<Params>) -> Result<Kernel> {
        let (params, run) = run.into_parts();
        self.host_kernel_untyped(name, params, run)
    }

    /// Like [`Device::host_kernel`], for a signature that is known only at run time.
    ///
    /// # Errors
    ///
    /// Also `InvalidInput` if a pointer's alignment is no power of two.
    pub fn host_kernel_untyped(
        &self,
        name: &str,
        params: Vec<Param>,
        run: HostFunction,
    ) -> Result<Kernel> {
        self.check_process()?;
        for Param { declaration, kind, .. } in &params {
            if matches!(kind, ParamKind::Pointer { alignment, .. } if !alignment.is_power_of_two())
            {
                return Err(Error::invalid(format!(
                    "the alignment of `{declaration}` is no power of two"
                )));
            }
        }
        self.kernel(name, self.0.backend.host_function(params, run).map(Arc::from))
    }

    fn kernel(&self, name: &str, function: Result<Arc<dyn Function>>) -> Result<Kernel> {
        let function =
            function.map_err(|error| error.context(format_args!("kernel `{name}` on {self}")))?;
        Ok(Kernel {
            function: ProcessBound::new(function),
            name: name.into(),
            device: self.clone(),
        })
    }

    /// No map is locked during a build. Two threads that race both build, and one result is kept.
    fn cached_function(
        &self,
        source: &str,
        options: &str,
        name: &str,
    ) -> Result<Arc<dyn Function>> {
        let (programs, key) = (&self.0.programs, (source.to_owned(), options.to_owned()));
        let cached = programs.get(&key).map(|compiled| compiled.clone());
        let compiled = match cached {
            Some(compiled) if compiled.program.is_current() => compiled,
            outdated => {
                if let Some(outdated) = outdated {
                    programs.remove_if(&key, |_, compiled| Arc::ptr_eq(compiled, &outdated));
                }
                let _wait = self.0.heap.wait(Cause::Compiling);
                let program = self.0.backend.compile(source, options)?;
                if source.len() + options.len() > CACHED_SOURCE_BYTES && !program.has_variables() {
                    return program.function(name).map(Arc::from);
                }
                if programs.iter().filter(|it| !it.program.has_variables()).count()
                    >= CACHED_PROGRAMS
                {
                    programs.retain(|_, compiled| compiled.program.has_variables());
                }
                let compiled = Arc::new(Compiled { program, functions: DashMap::new() });
                programs.entry(key).or_insert(compiled).clone()
            }
        };
        if let Some(function) = compiled.functions.get(name) {
            return Ok(function.clone());
        }
        let function = compiled.program.function(name)?.into();
        Ok(compiled.functions.entry(name.to_owned()).or_insert(function).clone())
    }
}

impl Kernel {
    /// The name that it was made with.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The parameters as the source declares them, if the driver knows them.
    pub fn params(&self) -> Option<&[Param]> {
        self.function.params()
    }

    /// The most work-items in one of its groups, which can be fewer than the device allows. `None` if there is no limit, as
    /// for a host function, or it is not known.
    pub fn max_group_items(&self) -> Option<u64> {
        self.function.max_group_items()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("name", &self.name).field("device", &self.device).finish()
    }
}
