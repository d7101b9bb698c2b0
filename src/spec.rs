//! The device spec: `KIND[:INDEX[.SUB]][,option=value]...`.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// A parsed device spec, such as `opencl:0.1,budget=2GiB`.
///
/// [`Device::open`](crate::Device::open) parses one for you. A backend from another crate parses
/// it, takes its own options out, and hands the rest to
/// [`Device::with_backend`](crate::Device::with_backend).
///
/// ```
/// let mut spec: vaddr::DeviceSpec = "remote:1,port=9090,budget=1GiB".parse()?;
/// assert_eq!((spec.kind(), spec.index()), ("remote", 1));
/// assert_eq!(spec.take_option("port").as_deref(), Some("9090"));
/// # Ok::<(), vaddr::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceSpec {
    kind: String,
    index: usize,
    sub_device: Option<usize>,
    options: Vec<(String, String)>,
}

/// The options that every kind of device has.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Options {
    pub budget_bytes: Option<u64>,
    pub max_buffer_bytes: Option<u64>,
    pub pool: bool,
}

impl DeviceSpec {
    /// The kind, in lower case.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// Which device of its kind; 0 if the spec gives none.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The number after the dot, if there is one.
    pub fn sub_device(&self) -> Option<usize> {
        self.sub_device
    }

    /// Removes an option and returns its value.
    pub fn take_option(&mut self, name: &str) -> Option<String> {
        let position = self.options.iter().position(|(key, _)| key == name)?;
        Some(self.options.remove(position).1)
    }

    /// The spec without its options.
    pub(crate) fn target(&self) -> String {
        match self.sub_device {
            Some(sub_device) => format!("{}:{}.{sub_device}", self.kind, self.index),
            None => format!("{}:{}", self.kind, self.index),
        }
    }

    pub(crate) fn options(&self) -> Result<Options> {
        let mut options = Options { budget_bytes: None, max_buffer_bytes: None, pool: true };
        for (name, value) in &self.options {
            let applied = match name.as_str() {
                "budget" => parse_size(value).map(|size| options.budget_bytes = Some(size)),
                "max-buffer" => match parse_size(value) {
                    Ok(0) => Err(Error::invalid("must be at least 1 byte")),
                    size => size.map(|size| options.max_buffer_bytes = Some(size)),
                },
                "pool" => parse_switch(value).map(|on| options.pool = on),
                "spill" => match parse_switch(value) {
                    Ok(true) => Err(Error::unsupported("this version cannot spill to the host")),
                    off => off.map(drop),
                },
                _ => Err(Error::invalid(
                    "unknown option; there are budget, max-buffer, pool and spill",
                )),
            };
            applied.map_err(|error| error.context(format_args!("`{name}={value}` in `{self}`")))?;
        }
        Ok(options)
    }

    fn parse(text: &str) -> Result<Self> {
        let mut parts = text.split(',').map(str::trim);
        let target = parts.next().unwrap_or_default();
        let (kind, numbers) = target.split_once(':').unwrap_or((target, "0"));
        let kind = kind.trim().to_ascii_lowercase();
        if kind.is_empty() || !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            return Err(Error::invalid("expected KIND[:INDEX][,option=value]..., as in opencl:0"));
        }
        let (index, sub_device) = match numbers.split_once('.') {
            Some((index, sub_device)) => (parse_index(index)?, Some(parse_index(sub_device)?)),
            None => (parse_index(numbers)?, None),
        };
        let mut options: Vec<(String, String)> = Vec::new();
        for part in parts.filter(|part| !part.is_empty()) {
            let Some((name, value)) = part.split_once('=') else {
                return Err(Error::invalid(format!("expected option=value, found `{part}`")));
            };
            let name = name.trim().to_ascii_lowercase();
            if options.iter().any(|(earlier, _)| *earlier == name) {
                return Err(Error::invalid(format!("option `{name}` is given twice")));
            }
            options.push((name, value.trim().to_owned()));
        }
        Ok(Self { kind, index, sub_device, options })
    }
}

impl FromStr for DeviceSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).map_err(|error| error.context(format_args!("device spec {text:?}")))
    }
}

impl fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.target())?;
        self.options.iter().try_for_each(|(name, value)| write!(f, ",{name}={value}"))
    }
}

fn parse_index(text: &str) -> Result<usize> {
    text.trim().parse().map_err(|_| Error::invalid(format!("`{text}` is not a device index")))
}

fn parse_switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "on" => Ok(true),
        "off" => Ok(false),
        _ => Err(Error::invalid("expected on or off")),
    }
}

/// Bytes, or a number with a binary unit. `MB` is refused, since people mean two things by it.
fn parse_size(text: &str) -> Result<u64> {
    let malformed = || Error::invalid("expected bytes, or a number with KiB, MiB, GiB or TiB");
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" if !number.contains('.') => 0,
        "kib" => 10,
        "mib" => 20,
        "gib" => 30,
        "tib" => 40,
        _ => return Err(malformed()),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled: u128 = format!("{whole}{fraction}").parse().map_err(|_| malformed())?;
    let scale = u32::try_from(fraction.len()).ok().and_then(|places| 10u128.checked_pow(places));
    let bytes = scaled.checked_mul(1 << shift).zip(scale).map(|(scaled, scale)| scaled / scale);
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| Error::invalid("exceeds 64 bits"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(text: &str) -> Result<Options> {
        text.parse::<DeviceSpec>()?.options()
    }

    #[test]
    fn spacing_and_case_do_not_matter() {
        let spec: DeviceSpec = " OpenCL:2.1 , Budget = 1.5 gib, pool=OFF,".parse().unwrap();
        assert_eq!(spec.target(), "opencl:2.1");
        let expected = Options { budget_bytes: Some(3 << 29), max_buffer_bytes: None, pool: false };
        assert_eq!(spec.options().unwrap(), expected);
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
            ("cpu,spill=on", "cannot spill"),
            ("cpu,bugdet=1", "`bugdet=1` in `cpu:0,bugdet=1`: unknown option"),
        ] {
            let message = options(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
