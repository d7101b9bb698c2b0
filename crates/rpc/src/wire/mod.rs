//! The protocol's bytes: little-endian, with no padding. This module needs only `std`, so that the fuzz
//! target and the tests can include it.

mod read;
mod write;

pub use read::{ReadError, Reader, read_greeting};
pub use write::greeting;

pub const MAGIC: i32 = 0xff271;
pub const KEY_TAKEN: i32 = MAGIC + 1;
pub const KEY_MISMATCH: i32 = MAGIC + 2;
pub const VERSION: &str = "0.8.0";

pub const MAX_GREETING_BYTES: usize = 1024;
pub const MAX_VALUES: usize = 256;
pub const MAX_RANK: usize = 64;

/// The type indices of values.
pub mod index {
    pub const NONE: i32 = 0;
    pub const INT: i32 = 1;
    pub const BOOL: i32 = 2;
    pub const FLOAT: i32 = 3;
    pub const HANDLE: i32 = 4;
    pub const DATA_TYPE: i32 = 5;
    pub const DEVICE: i32 = 6;
    pub const TENSOR: i32 = 7;
    pub const TEXT: i32 = 8;
    pub const BYTES: i32 = 9;
    pub const SHORT_TEXT: i32 = 11;
    pub const SHORT_BYTES: i32 = 12;
    pub const TEXT_OBJECT: i32 = 65;
    pub const BYTES_OBJECT: i32 = 66;
    pub const FUNCTION: i32 = 68;
    pub const TENSOR_OBJECT: i32 = 70;
    pub const MODULE: i32 = 73;
    pub const OBJECT: i32 = 115;
}

/// The codes of the packets that are no [`Syscall`].
mod code {
    pub const SHUTDOWN: i32 = 1;
    pub const INIT: i32 = 2;
    pub const CALL: i32 = 3;
    pub const RETURN: i32 = 4;
    pub const EXCEPTION: i32 = 5;
    pub const COPY_FROM: i32 = 6;
    pub const COPY_TO: i32 = 7;
    pub const COPY_ACK: i32 = 8;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

impl DataType {
    pub const BYTE: Self = Self { code: 1, bits: 8, lanes: 1 };
}

/// DLPack's device type, and a number within that type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceRef {
    pub kind: i32,
    pub id: i32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub data: u64,
    pub device: DeviceRef,
    pub data_type: DataType,
    pub shape: Vec<i64>,
    pub byte_offset: u64,
}

impl Tensor {
    pub fn of_bytes(device: DeviceRef, data: u64, byte_offset: u64, len_bytes: u64) -> Self {
        Self { data, device, data_type: DataType::BYTE, shape: vec![len_bytes as i64], byte_offset }
    }

    /// `None` if an extent is negative, or the size exceeds 64 bits.
    pub fn len_bits(&self) -> Option<u64> {
        let extents = self.shape.iter().map(|&extent| u64::try_from(extent).ok());
        let element = u64::from(self.data_type.bits) * u64::from(self.data_type.lanes);
        let start = if self.shape.contains(&0) { 0 } else { element };
        extents.into_iter().try_fold(start, |bits, extent| bits.checked_mul(extent?))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    None,
    Int(i64),
    Bool(bool),
    Float(f64),
    Handle(u64),
    DataType(DataType),
    Device(DeviceRef),
    Tensor(Tensor),
    Text(String),
    Bytes(Vec<u8>),
    Function(u64),
    Module(u64),
    Object(u64),
}

impl Value {
    pub fn type_index(&self) -> i32 {
        match self {
            Self::None => index::NONE,
            Self::Int(_) => index::INT,
            Self::Bool(_) => index::BOOL,
            Self::Float(_) => index::FLOAT,
            Self::Handle(_) => index::HANDLE,
            Self::DataType(_) => index::DATA_TYPE,
            Self::Device(_) => index::DEVICE,
            Self::Tensor(_) => index::TENSOR,
            Self::Text(_) => index::TEXT,
            Self::Bytes(_) => index::BYTES,
            Self::Function(_) => index::FUNCTION,
            Self::Module(_) => index::MODULE,
            Self::Object(_) => index::OBJECT,
        }
    }
}

/// The requests whose body is only a list of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syscall {
    GetGlobalFunc = 9,
    FreeHandle,
    DevSetDevice,
    DevGetAttr,
    DevAllocData,
    DevFreeData,
    DevStreamSync,
    CopyAmongRemote,
    DevAllocDataWithScope,
    DevCreateStream,
    DevFreeStream,
    DevSetStream,
    DevGetCurrentStream,
}

impl Syscall {
    pub const ALL: [Self; 13] = [
        Self::GetGlobalFunc,
        Self::FreeHandle,
        Self::DevSetDevice,
        Self::DevGetAttr,
        Self::DevAllocData,
        Self::DevFreeData,
        Self::DevStreamSync,
        Self::CopyAmongRemote,
        Self::DevAllocDataWithScope,
        Self::DevCreateStream,
        Self::DevFreeStream,
        Self::DevSetStream,
        Self::DevGetCurrentStream,
    ];
}

/// A packet, without the data that follows `CopyTo` and `CopyAck`.
#[derive(Clone, Debug, PartialEq)]
pub enum Packet {
    /// A size of 0, which gets no reply.
    Empty,
    Shutdown,
    Init {
        version: String,
        args: Vec<Value>,
    },
    Call {
        function: u64,
        args: Vec<Value>,
    },
    Return(Vec<Value>),
    Exception(String),
    CopyFrom {
        tensor: Tensor,
        len_bytes: u64,
    },
    CopyTo {
        tensor: Tensor,
        len_bytes: u64,
    },
    CopyAck {
        len_bytes: u64,
    },
    System(Syscall, Vec<Value>),
}
