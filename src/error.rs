//! The one error type, and the names that its messages use.

use std::panic::AssertUnwindSafe;
use std::{fmt, io};

use crate::addr::VAddr;
use crate::sync::Arc;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of failure, for programs. [`Error`]'s `Display` gives the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A spec, grid, kernel argument or other input is malformed or does not fit.
    InvalidInput,
    /// The driver or the device is missing.
    NoDevice,
    /// The device cannot do this, or cannot do it correctly.
    Unsupported,
    /// The budget, the device or the host has no room.
    OutOfMemory,
    /// The request exceeds the device's largest buffer or a job's profile; freeing memory will not help.
    TooLarge,
    /// The address is null.
    Null,
    /// The address was never handed out.
    Unallocated,
    /// The address belongs to an allocation that has been freed.
    Freed,
    /// The address or handle belongs to another device, open or closed.
    Foreign,
    /// The range starts before its allocation or ends after it.
    OutOfBounds,
    /// The call needs the start of an allocation, and got an address inside it.
    Interior,
    /// An [`Allocation`](crate::Allocation), a pin or another holder owns this memory.
    Owned,
    /// A pointer argument is not aligned for the type that the kernel reads through it.
    Misaligned,
    /// The kernel source did not compile, or has no kernel of that name.
    Build,
    /// Work that was already queued failed.
    Execution,
    /// A driver call failed, or the connection to a remote device.
    Driver,
    /// A file could not be opened, read or written.
    Io,
}

/// A failed call. The message names the cause, with the address, allocation and device if known.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    notes: Option<Box<Notes>>,
    detail: Detail,
}

/// The parts that few errors have. They are boxed, since every result has room for an error.
#[derive(Clone, Default)]
struct Notes {
    context: Option<Box<str>>,
    shortage: Option<Shortage>,
    source: Option<std::sync::Arc<AssertUnwindSafe<io::Error>>>,
}

/// The numbers of a call that needed more than a device's budget or its largest buffer. [`Error::shortage`] gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// The least that was lacking. It is 0 if the bytes would fit, but gaps, pins or the driver were in the way.
    pub short_bytes: u64,
    /// The largest buffer for `TooLarge`, and the budget for `OutOfMemory`.
    pub limit_bytes: u64,
    /// The live bytes that had storage, on the device or elsewhere. This count and the next two are 0 for `TooLarge`, where they do not matter.
    pub live_bytes: u64,
    /// The part of `live_bytes` that could not move.
    pub pinned_bytes: u64,
    /// The bytes that were held from the driver.
    pub reserved_bytes: u64,
}

#[derive(Clone)]
enum Detail {
    Message(Box<str>),
    Driver { call: &'static str, code: i32, meaning: Box<str> },
    Address(AddressFault),
}

/// The facts of a bad address. Building one allocates nothing.
#[derive(Clone)]
pub(crate) struct AddressFault {
    pub addr: VAddr,
    pub len_bytes: u64,
    pub device: DeviceName,
    pub owner: Option<DeviceName>,
    pub owner_closed: bool,
    pub allocation: Option<AllocationName>,
}

/// A device as messages name it, such as `device 2 (opencl:0)`.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct DeviceName(Arc<(DeviceId, String)>);

/// Tells devices apart, also two that were opened from one spec. Never reused in a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId(pub(crate) u64);

#[derive(Clone)]
pub(crate) struct AllocationName {
    pub base: VAddr,
    pub len_bytes: u64,
    pub label: Option<Arc<str>>,
}

impl Error {
    /// An error with a message of your own, for backends and libraries built on this one.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, notes: None, detail: Detail::Message(message.into().into()) }
    }

    /// A failed driver call, with the driver's `code` and its name for that code.
    pub fn driver(kind: ErrorKind, call: &'static str, code: i32, meaning: &str) -> Self {
        Self { kind, notes: None, detail: Detail::Driver { call, code, meaning: meaning.into() } }
    }

    /// An error of the kind `InvalidInput`.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An error of the kind `Unsupported`.
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub(crate) fn no_device(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NoDevice, message)
    }

    pub(crate) fn no_such_kernel<'a>(names: impl Iterator<Item = &'a String>) -> Self {
        let names: Vec<&str> = names.map(String::as_str).collect();
        let found = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        Self::new(
            ErrorKind::Build,
            format!("the source has no kernel of that name; it has {found}"),
        )
    }

    pub(crate) fn at_address(kind: ErrorKind, fault: AddressFault) -> Self {
        Self { kind, notes: None, detail: Detail::Address(fault) }
    }

    /// Puts `context` and a colon before the message, and keeps the kind.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        let notes = self.notes.get_or_insert_default();
        notes.context = Some(match &notes.context {
            Some(inner) => format!("{context}: {inner}").into(),
            None => context.to_string().into(),
        });
        self
    }

    /// Drops all context, for a library that describes the failed call in its own terms.
    #[must_use]
    #[doc(hidden)]
    pub fn without_context(mut self) -> Self {
        // The context of a driver's error says what the driver was asked for.
        let is_driver = matches!(self.detail, Detail::Driver { .. });
        if let Some(notes) = self.notes.as_mut().filter(|_| !is_driver) {
            notes.context = None;
        }
        self
    }

    /// Whether the call needed more memory than the device or one buffer has.
    pub fn is_shortage(&self) -> bool {
        matches!(self.kind, ErrorKind::OutOfMemory | ErrorKind::TooLarge)
    }

    /// The numbers of a shortage on the device. There are none if the host or the disk had no room, or for queued work.
    pub fn shortage(&self) -> Option<Shortage> {
        self.notes.as_ref()?.shortage
    }

    pub(crate) fn with_shortage(mut self, shortage: Shortage) -> Self {
        self.notes.get_or_insert_default().shortage = Some(shortage);
        self
    }

    /// `needed_bytes` were wanted in one buffer, which can have `limit_bytes`.
    pub(crate) fn too_large(needed_bytes: u64, limit_bytes: u64, message: String) -> Self {
        Self::new(ErrorKind::TooLarge, message).with_shortage(Shortage {
            short_bytes: needed_bytes.saturating_sub(limit_bytes),
            limit_bytes,
            live_bytes: 0,
            pinned_bytes: 0,
            reserved_bytes: 0,
        })
    }

    /// A failure of the system, whose message is `subject`, if there is one, and then the system's own.
    pub(crate) fn system(kind: ErrorKind, subject: Option<String>, source: io::Error) -> Self {
        let subject = subject.map_or(String::new(), |subject| subject + ": ");
        let mut error = Self::new(kind, format!("{subject}{source}"));
        error.notes.get_or_insert_default().source = Some(AssertUnwindSafe(source).into());
        error
    }

    pub(crate) fn while_waiting_for(self, device: impl fmt::Display) -> Self {
        self.context(format_args!("waiting for {device}"))
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The address at fault, if one is.
    pub fn addr(&self) -> Option<VAddr> {
        match &self.detail {
            Detail::Address(fault) => Some(fault.addr),
            _ => None,
        }
    }

    /// The driver function that failed and the code that it returned, if one did.
    pub fn driver_call(&self) -> Option<(&'static str, i32)> {
        match self.detail {
            Detail::Driver { call, code, .. } => Some((call, code)),
            _ => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(context) = self.notes.as_ref().and_then(|notes| notes.context.as_ref()) {
            write!(f, "{context}: ")?;
        }
        match &self.detail {
            Detail::Message(message) => f.write_str(message),
            Detail::Driver { call, code, meaning } => {
                write!(f, "{call} failed with {meaning} ({code})")
            }
            Detail::Address(fault) => fault.describe(self.kind, f),
        }
    }
}

// `main` and `unwrap` print with `Debug`, so it carries the whole message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

/// The source is the system's [`io::Error`], where a file has failed. The message includes it, since C and Python see only that.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.notes.as_ref()?.source.as_ref()?.0)
    }
}

/// `Io`, unless the fault is in the data.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
        let is_data = matches!(error.kind(), InvalidData | InvalidInput | UnexpectedEof);
        Self::system(if is_data { ErrorKind::InvalidInput } else { ErrorKind::Io }, None, error)
    }
}

impl From<vaddr_clc::Error> for Error {
    fn from(error: vaddr_clc::Error) -> Self {
        match error {
            vaddr_clc::Error::Malformed(message) => Self::new(ErrorKind::Build, message),
            vaddr_clc::Error::Unsupported(message) => Self::unsupported(message),
        }
    }
}

impl AddressFault {
    fn describe(&self, kind: ErrorKind, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { addr, len_bytes, device, .. } = self;
        let allocation: &dyn fmt::Display = match &self.allocation {
            Some(allocation) => allocation,
            None => &"an allocation",
        };
        match kind {
            ErrorKind::Null => write!(f, "null address used on {device}"),
            ErrorKind::Freed => write!(f, "{addr} is in {allocation} that was freed on {device}"),
            ErrorKind::Foreign => {
                write!(f, "{addr} was used on {device} but belongs to ")?;
                if self.allocation.is_some() {
                    write!(f, "{allocation} on ")?;
                }
                match (&self.owner, self.owner_closed) {
                    (Some(owner), false) => write!(f, "{owner}"),
                    (Some(owner), true) => write!(f, "{owner}, which is closed"),
                    (None, _) => f.write_str("a device that is closed"),
                }
            }
            ErrorKind::OutOfBounds => match len_bytes {
                _ if self.allocation.as_ref().is_some_and(|allocation| *addr < allocation.base) => {
                    write!(f, "{addr} is before {allocation} on {device}")
                }
                0 => write!(f, "{addr} is outside {allocation} on {device}"),
                _ => write!(f, "{len_bytes} bytes at {addr} overrun {allocation} on {device}"),
            },
            ErrorKind::Interior => {
                write!(f, "{addr} is not the start of {allocation} on {device}")
            }
            ErrorKind::Owned => write!(
                f,
                "{allocation} on {device} belongs to an `Allocation`; drop that, or call `into_raw`"
            ),
            _ if addr.is_pseudo() => write!(f, "{addr} was never allocated on {device}"),
            _ => write!(f, "{addr} is not in the memory of {device}, or of any open device"),
        }
    }
}

impl DeviceName {
    pub fn new(id: DeviceId, spec: String) -> Self {
        Self(Arc::new((id, spec)))
    }

    pub fn id(&self) -> DeviceId {
        self.0.0
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.0.0, self.0.1)
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {}", self.0)
    }
}

impl AllocationName {
    /// The same name for a region of a reserved range.
    pub fn as_region(&self) -> String {
        let label = self.label.as_ref().map_or(String::new(), |label| format!("{label:?} "));
        format!("the region {label}({})", self.extent())
    }

    fn extent(&self) -> String {
        format!("{}..{}, {} bytes", self.base, self.base + self.len_bytes, self.len_bytes)
    }
}

impl fmt::Display for AllocationName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.label {
            Some(label) => write!(f, "{label:?} ({})", self.extent()),
            None => write!(f, "the allocation ({})", self.extent()),
        }
    }
}
