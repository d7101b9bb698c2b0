//! Builds a device spec from typed values.

use std::path::Path;

use super::syntax::DeviceSpec;
use crate::error::{Error, Result};

/// Each `with_` method sets one option, and replaces an earlier value. [`Device::open`](crate::Device::open) describes
/// the options. A path may hold commas here, but must be UTF-8, or the method fails with `InvalidInput`.
///
/// ```
/// use vaddr::{Device, DeviceSpec};
///
/// let device = Device::open_spec(&DeviceSpec::opencl(0).with_budget(64 << 20).with_spill(true))?;
/// assert_eq!((device.stats().budget_bytes, device.spills()), (64 << 20, true));
/// # Ok::<(), vaddr::Error>(())
/// ```
impl DeviceSpec {
    fn of_kind(kind: &str, index: usize) -> Self {
        Self { kind: kind.into(), index, sub_device: None, options: Vec::new() }
    }

    /// The host.
    pub fn cpu() -> Self {
        Self::of_kind("cpu", 0)
    }

    /// An OpenCL device, counted across platforms.
    pub fn opencl(index: usize) -> Self {
        Self::of_kind("opencl", index)
    }

    /// A CUDA device.
    pub fn cuda(index: usize) -> Self {
        Self::of_kind("cuda", index)
    }

    /// A part of the device that has one compute unit.
    #[must_use]
    pub fn with_sub_device(self, index: usize) -> Self {
        Self { sub_device: Some(index), ..self }
    }

    fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.take_option(name);
        self.options.push((name.into(), value.to_string()));
        self
    }

    fn with_switch(self, name: &str, on: bool) -> Self {
        self.with(name, if on { "on" } else { "off" })
    }

    fn with_path(self, name: &str, path: &Path) -> Result<Self> {
        let refusal = || Error::invalid(format!("the path of `{name}` is not UTF-8: {path:?}"));
        Ok(self.with(name, path.to_str().ok_or_else(refusal)?))
    }

    /// The most to hold from the driver.
    #[must_use]
    pub fn with_budget(self, len_bytes: u64) -> Self {
        self.with("budget", len_bytes)
    }

    /// The largest driver buffer.
    #[must_use]
    pub fn with_max_buffer(self, len_bytes: u64) -> Self {
        self.with("max-buffer", len_bytes)
    }

    /// The most that spilling keeps in the host's memory.
    #[must_use]
    pub fn with_host_budget(self, len_bytes: u64) -> Self {
        self.with("host-budget", len_bytes)
    }

    /// The most that the kernel cache keeps on disk.
    #[must_use]
    pub fn with_cache_size(self, len_bytes: u64) -> Self {
        self.with("cache-size", len_bytes)
    }

    /// Whether allocations share driver buffers.
    #[must_use]
    pub fn with_pool(self, on: bool) -> Self {
        self.with_switch("pool", on)
    }

    /// Whether memory goes to the host when room runs out.
    #[must_use]
    pub fn with_spill(self, on: bool) -> Self {
        self.with_switch("spill", on)
    }

    /// Whether to poison new memory and find overruns.
    #[must_use]
    pub fn with_guard(self, on: bool) -> Self {
        self.with_switch("guard", on)
    }

    /// Whether compiled kernels are kept in the usual folder, or not at all.
    #[must_use]
    pub fn with_cache(self, on: bool) -> Self {
        self.with_switch("cache", on)
    }

    /// Whether addresses are real pointers or pseudo-pointers.
    #[must_use]
    pub fn with_real_pointers(self, are_real: bool) -> Self {
        self.with("pointers", if are_real { "real" } else { "pseudo" })
    }

    /// The folder that keeps compiled kernels.
    pub fn with_cache_dir(self, folder: impl AsRef<Path>) -> Result<Self> {
        // A folder that is named `off` must not read as the switch.
        self.with_path("cache", &Path::new(".").join(folder))
    }

    /// The folder for spilled bytes that pass the host's budget.
    pub fn with_spill_dir(self, path: impl AsRef<Path>) -> Result<Self> {
        self.with_path("spill-dir", path.as_ref())
    }

    /// The file that records allocations and frees.
    pub fn with_log(self, path: impl AsRef<Path>) -> Result<Self> {
        self.with_path("log", path.as_ref())
    }

    /// The file for the timeline.
    pub fn with_trace(self, path: impl AsRef<Path>) -> Result<Self> {
        self.with_path("trace", path.as_ref())
    }

    /// The file for the report at close.
    pub fn with_report(self, path: impl AsRef<Path>) -> Result<Self> {
        self.with_path("report", path.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::{CacheFolder, Options};

    #[test]
    fn each_method_sets_its_option() -> Result<()> {
        let sizes = DeviceSpec::opencl(2)
            .with_sub_device(1)
            .with_budget(9)
            .with_budget(1)
            .with_max_buffer(2)
            .with_host_budget(3)
            .with_cache_size(4);
        let switches = sizes
            .with_pool(false)
            .with_spill(true)
            .with_guard(true)
            .with_cache(false)
            .with_real_pointers(false);
        let built =
            switches.with_spill_dir("a")?.with_log("b")?.with_trace("c")?.with_report("d")?;
        let text = "opencl:2.1,budget=1,max-buffer=2,host-budget=3,cache-size=4,pool=off,spill=on,guard=on,cache=off,pointers=pseudo,\
                    spill-dir=a,log=b,trace=c,report=d";
        assert_eq!(built, text.parse()?);
        assert_eq!([DeviceSpec::cpu(), DeviceSpec::cuda(1)], ["cpu".parse()?, "cuda:1".parse()?]);
        Ok(())
    }

    #[test]
    fn a_path_stays_a_path() -> Result<()> {
        let options =
            Options::of(&DeviceSpec::cpu().with_log(" a,pool=off")?.with_cache_dir("off")?)?;
        assert_eq!((options.log, options.pool), (Some(" a,pool=off".into()), true));
        assert_eq!(options.cache, CacheFolder::At("./off".into()));
        #[cfg(unix)]
        {
            let path = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(b"\xff");
            assert!(
                DeviceSpec::cpu().with_log(path).unwrap_err().to_string().contains("not UTF-8")
            );
        }
        Ok(())
    }
}
