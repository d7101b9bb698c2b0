//! The extensions of TVM's protocol that our client and our server share.

use serde::{Deserialize, Serialize};
use vaddr::{Access, Error, ErrorKind, Param, ParamKind, ValueClass};

use crate::wire::DeviceRef;

pub const MAX_PACKET: &str = "tvm.rpc.server.GetCRTMaxPacketSize";
pub const DEVICES: &str = "vaddr.devices";
pub const FILL: &str = "vaddr.fill";
pub const COMPILE: &str = "vaddr.compile";
pub const SIGNATURE: &str = "vaddr.signature";

/// The attribute kinds of `DevGetAttr`.
pub mod attribute {
    pub const EXISTS: i64 = 0;
    pub const GROUP_ITEMS: i64 = 1;
    pub const WARP_SIZE: i64 = 2;
    pub const LOCAL_MEMORY: i64 = 3;
    pub const NAME: i64 = 5;
    pub const COMPUTE_UNITS: i64 = 7;
    pub const GROUP_SIZES: i64 = 8;
    pub const DRIVER: i64 = 12;
    pub const TOTAL_MEMORY: i64 = 14;
    pub const FREE_MEMORY: i64 = 15;
}

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const OPENCL: i32 = 4;
pub const EXT_DEV: i32 = 12;

/// DLPack's device types, as TVM names them.
pub const KINDS: [(&str, i32); 7] = [
    ("cpu", CPU),
    ("cuda", CUDA),
    ("opencl", OPENCL),
    ("vulkan", 7),
    ("metal", 8),
    ("rocm", 10),
    ("ext_dev", EXT_DEV),
];

/// As in `opencl:0`.
pub fn device_name(DeviceRef { kind, id }: DeviceRef) -> String {
    match KINDS.iter().find(|known| known.1 == kind) {
        Some((name, _)) => format!("{name}:{id}"),
        None => format!("device {id} of type {kind}"),
    }
}

/// An element of the list that `vaddr.devices` returns.
#[derive(Debug, Deserialize, Serialize)]
pub struct DeviceDescription {
    pub device_type: i32,
    pub device_id: i32,
    pub name: String,
    pub driver: String,
    pub is_cpu: bool,
    pub kernels: bool,
    pub compute_units: Option<u64>,
    pub max_group_items: Option<u64>,
    pub max_group_sizes: Option<[u64; 3]>,
    pub local_memory_bytes: Option<u64>,
    pub alignment: u64,
    pub max_buffer_bytes: u64,
    pub memory_bytes: u64,
}

/// An element of the list that `vaddr.signature` returns.
#[derive(Debug, Deserialize, Serialize)]
pub struct ParamDescription {
    declaration: String,
    #[serde(flatten)]
    kind: KindDescription,
    pointee: Option<KindDescription>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum KindDescription {
    Pointer {
        alignment: u64,
        writes: bool,
    },
    Integer {
        bytes: Option<usize>,
    },
    Float {
        bytes: Option<usize>,
    },
    Value {
        bytes: Option<usize>,
    },
    Local,
    #[serde(other)]
    Handle,
}

impl KindDescription {
    fn of(kind: ParamKind) -> Self {
        match kind {
            ParamKind::Pointer { alignment, access } => {
                Self::Pointer { alignment, writes: access.writes() }
            }
            ParamKind::Value { len_bytes: bytes, class: ValueClass::Integer } => {
                Self::Integer { bytes }
            }
            ParamKind::Value { len_bytes: bytes, class: ValueClass::Float } => {
                Self::Float { bytes }
            }
            ParamKind::Value { len_bytes: bytes, .. } => Self::Value { bytes },
            ParamKind::Local => Self::Local,
            _ => Self::Handle,
        }
    }

    fn into_kind(self) -> ParamKind {
        let value = |len_bytes, class| ParamKind::Value { len_bytes, class };
        match self {
            Self::Pointer { alignment, writes } => ParamKind::Pointer {
                alignment: alignment.checked_next_power_of_two().unwrap_or(1),
                access: if writes { Access::ReadWrite } else { Access::Read },
            },
            Self::Integer { bytes } => value(bytes, ValueClass::Integer),
            Self::Float { bytes } => value(bytes, ValueClass::Float),
            Self::Value { bytes } => value(bytes, ValueClass::Other),
            Self::Local => ParamKind::Local,
            Self::Handle => ParamKind::Handle,
        }
    }
}

impl ParamDescription {
    pub fn of(param: &Param) -> Self {
        let (kind, pointee) =
            (KindDescription::of(param.kind), param.pointee.map(KindDescription::of));
        Self { declaration: param.declaration.clone(), kind, pointee }
    }

    pub fn into_param(self) -> Param {
        let mut param = Param::new(self.declaration, self.kind.into_kind());
        param.pointee = self.pointee.map(KindDescription::into_kind);
        param
    }
}

/// An exception's text starts with the error's kind, so that our client can restore it.
pub fn exception_of(error: &Error) -> String {
    const MAX_BYTES: usize = 32 << 10;
    let mut text = format!("{:?}: {error}", error.kind());
    // The message may quote the client's input.
    if let Some(end) = (MAX_BYTES..text.len()).find(|&end| text.is_char_boundary(end)) {
        text.replace_range(end.., "...");
    }
    text
}

pub fn error_of(exception: &str) -> Error {
    use ErrorKind::*;
    let kinds = [
        InvalidInput,
        NoDevice,
        Unsupported,
        OutOfMemory,
        TooLarge,
        Unallocated,
        Freed,
        OutOfBounds,
        Interior,
        Misaligned,
        Build,
        Execution,
        Driver,
    ];
    let restored = kinds
        .into_iter()
        .find_map(|kind| Some(Error::new(kind, exception.strip_prefix(&format!("{kind:?}: "))?)));
    restored.unwrap_or_else(|| Error::new(Driver, exception.trim()))
}
