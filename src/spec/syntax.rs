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
    pub(super) kind: String,
    pub(super) index: usize,
    pub(super) sub_device: Option<usize>,
    pub(super) options: Vec<(String, String)>,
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

    /// Reads a size as options spell it: bytes, or a number with KiB, MiB, GiB or TiB.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for anything else, and beyond 64 bits.
    pub fn parse_size(text: &str) -> Result<u64> {
        super::values::parse_size(text)
    }

    /// The spec without its options.
    pub(crate) fn target(&self) -> String {
        match self.sub_device {
            Some(sub_device) => format!("{}:{}.{sub_device}", self.kind, self.index),
            None => format!("{}:{}", self.kind, self.index),
        }
    }

    pub(crate) fn options(&self) -> impl Iterator<Item = (&str, &str)> {
        self.options.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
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
