//! The options that every kind of device has, from its spec and from `VADDR_OPTIONS`.

use std::path::PathBuf;

use super::syntax::DeviceSpec;
use super::values::{parse_size, parse_switch};
use crate::error::{Error, Result};

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Options {
    pub budget_bytes: Option<u64>,
    pub max_buffer_bytes: Option<u64>,
    pub host_budget_bytes: Option<u64>,
    pub spill_dir: Option<PathBuf>,
    pub pool: bool,
    pub spill: bool,
    pub guard: bool,
    pub log: Option<PathBuf>,
    pub trace: Option<PathBuf>,
    pub report: Option<PathBuf>,
    pub real_pointers: Option<bool>,
    pub cache: CacheFolder,
    pub cache_bytes: Option<u64>,
}

/// Where compiled kernels are kept.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) enum CacheFolder {
    #[default]
    Usual,
    None,
    At(PathBuf),
}

impl Options {
    pub fn of(spec: &DeviceSpec) -> Result<Self> {
        let mut options = Self { pool: true, ..Self::default() };
        for (name, value) in spec.options() {
            let file = || match value {
                "" => Err(Error::invalid("expected the path of a file")),
                path => Ok(Some(PathBuf::from(path))),
            };
            let applied = match name {
                "budget" => parse_size(value).map(|size| options.budget_bytes = Some(size)),
                "max-buffer" => match parse_size(value) {
                    Ok(0) => Err(Error::invalid("must be at least 1 byte")),
                    size => size.map(|size| options.max_buffer_bytes = Some(size)),
                },
                "host-budget" => {
                    parse_size(value).map(|size| options.host_budget_bytes = Some(size))
                }
                "pool" => parse_switch(value).map(|on| options.pool = on),
                "spill" => parse_switch(value).map(|on| options.spill = on),
                "spill-dir" if value.is_empty() => {
                    Err(Error::invalid("expected the path of a folder"))
                }
                "spill-dir" => file().map(|path| options.spill_dir = path),
                "guard" => parse_switch(value).map(|on| options.guard = on),
                "log" => file().map(|path| options.log = path),
                "trace" => file().map(|path| options.trace = path),
                "report" => file().map(|path| options.report = path),
                "pointers" => match &*value.to_ascii_lowercase() {
                    "real" => Ok(true),
                    "pseudo" => Ok(false),
                    _ => Err(Error::invalid("expected pseudo or real")),
                }
                .map(|is_real| options.real_pointers = Some(is_real)),
                "cache" => match parse_switch(value) {
                    Ok(on) => Ok(if on { CacheFolder::Usual } else { CacheFolder::None }),
                    Err(_) if value.is_empty() => {
                        Err(Error::invalid("expected on, off or the path of a folder"))
                    }
                    Err(_) => Ok(CacheFolder::At(value.into())),
                }
                .map(|folder| options.cache = folder),
                "cache-size" => parse_size(value).map(|size| options.cache_bytes = Some(size)),
                _ => Err(Error::invalid(
                    "unknown option; there are budget, max-buffer, pool, spill, host-budget, spill-dir, guard, log, trace, \
                     report, pointers, cache and cache-size",
                )),
            };
            applied.map_err(|error| error.context(format_args!("`{name}={value}` in `{spec}`")))?;
        }
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(text: &str) -> Result<Options> {
        Options::of(&text.parse()?)
    }

    #[test]
    fn spacing_and_case_do_not_matter() {
        let spec: DeviceSpec = " OpenCL:2.1 , Budget = 1.5 gib, pool=OFF,".parse().unwrap();
        assert_eq!(spec.target(), "opencl:2.1");
        let expected = Options { budget_bytes: Some(3 << 29), ..Options::default() };
        assert_eq!(Options::of(&spec).unwrap(), expected);
        assert_eq!(spec.to_string().parse::<DeviceSpec>().unwrap(), spec);
    }

    #[test]
    fn sizes_are_exact() {
        assert_eq!(parse_size("18446744073709551615").unwrap(), u64::MAX);
        assert_eq!(parse_size("3KiB").unwrap(), 3072);
        assert_eq!(parse_size("0.25MiB").unwrap(), 1 << 18);
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, cause) in [
            ("", "expected KIND"),
            ("opencl:x", "`x` is not a device index"),
            ("opencl:-1", "`-1` is not a device index"),
            ("opencl:0.1.2", "`1.2` is not a device index"),
            ("cpu,budget", "expected option=value"),
            ("cpu,budget=1,budget=2", "given twice"),
            ("cpu,budget=4GB", "KiB, MiB"),
            ("cpu,budget=", "KiB, MiB"),
            ("cpu,budget=1.5", "KiB, MiB"),
            ("cpu,budget=1.2.3MiB", "KiB, MiB"),
            ("cpu,budget=99999999999TiB", "exceeds 64 bits"),
            ("cpu,max-buffer=0", "at least 1 byte"),
            ("cpu,pool=maybe", "on or off"),
            ("cpu,pointers=svm", "pseudo or real"),
            ("cpu,cache=", "path of a folder"),
            ("cpu,spill-dir=", "path of a folder"),
            ("cpu,log=", "path of a file"),
            ("cpu,bugdet=1", "`bugdet=1` in `cpu:0,bugdet=1`: unknown option"),
        ] {
            let message = options(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
