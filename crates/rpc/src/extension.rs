//! What our client and our server agree on beyond TVM's protocol.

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
    pub const NAME: i64 = 5;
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

/// An element of what `vaddr.devices` returns.
#[derive(Debug, Deserialize, Serialize)]
pub struct DeviceDescription {
    pub device_type: i32,
    pub device_id: i32,
    pub name: String,
    pub driver: String,
    pub is_cpu: bool,
    pub kernels: bool,
    pub alignment: u64,
    pub max_buffer_bytes: u64,
    pub memory_bytes: u64,
}

/// An element of what `vaddr.signature` returns.
#[derive(Debug, Deserialize, Serialize)]
pub struct ParamDescription {
    declaration: String,
    #[serde(flatten)]
    kind: KindDescription,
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

impl ParamDescription {
    pub fn of(param: &Param) -> Self {
        let kind = match param.kind {
            ParamKind::Pointer { alignment, access } => {
                KindDescription::Pointer { alignment, writes: access.writes() }
            }
            ParamKind::Value { len_bytes: bytes, class: ValueClass::Integer } => {
                KindDescription::Integer { bytes }
            }
            ParamKind::Value { len_bytes: bytes, class: ValueClass::Float } => {
                KindDescription::Float { bytes }
            }
            ParamKind::Value { len_bytes: bytes, .. } => KindDescription::Value { bytes },
            ParamKind::Local => KindDescription::Local,
            _ => KindDescription::Handle,
        };
        Self { declaration: param.declaration.clone(), kind }
    }

    pub fn into_param(self) -> Param {
        let value = |len_bytes, class| ParamKind::Value { len_bytes, class };
        let kind = match self.kind {
            KindDescription::Pointer { alignment, writes } => ParamKind::Pointer {
                alignment: alignment.checked_next_power_of_two().unwrap_or(1),
                access: if writes { Access::ReadWrite } else { Access::Read },
            },
            KindDescription::Integer { bytes } => value(bytes, ValueClass::Integer),
            KindDescription::Float { bytes } => value(bytes, ValueClass::Float),
            KindDescription::Value { bytes } => value(bytes, ValueClass::Other),
            KindDescription::Local => ParamKind::Local,
            KindDescription::Handle => ParamKind::Handle,
        };
        Param::new(self.declaration, kind)
    }
}

/// An exception's text starts with the error's kind, so that our client can restore it.
pub fn exception_of(error: &Error) -> String {
    const MAX_BYTES: usize = 32 << 10;
    let mut text = format!("{:?}: {error}", error.kind());
    // It may quote what the client sent.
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
        OutOfBounds,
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
