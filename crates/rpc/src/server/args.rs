//! Takes a request's values one by one, and says which is wrong.

use vaddr::{Error, Result};

use crate::wire::{DataType, DeviceRef, Tensor, Value};

pub struct Args {
    values: std::vec::IntoIter<Value>,
    taken: usize,
}

pub fn type_name(value: &Value) -> &'static str {
    match value {
        Value::None => "None",
        Value::Int(_) => "an int",
        Value::Bool(_) => "a bool",
        Value::Float(_) => "a float",
        Value::Handle(_) => "a handle",
        Value::DataType(_) => "a dtype",
        Value::Device(_) => "a device",
        Value::Tensor(_) => "a tensor",
        Value::Text(_) => "a string",
        Value::Bytes(_) => "bytes",
        Value::Function(_) => "a function",
        Value::Module(_) => "a module",
        Value::Object(_) => "an object",
    }
}

macro_rules! getters {
    ($($name:ident: $type:ty, $expected:literal, $($pattern:pat => $result:expr),+;)*) => {$(
        pub fn $name(&mut self) -> Result<$type> {
            match self.any($expected)? {
                $($pattern => Ok($result),)+
                other => Err(self.mismatch($expected, type_name(&other))),
            }
        }
    )*};
}

impl Args {
    pub fn new(values: Vec<Value>) -> Self {
        Self { values: values.into_iter(), taken: 0 }
    }

    pub fn any(&mut self, expected: &str) -> Result<Value> {
        self.taken += 1;
        self.values.next().ok_or_else(|| self.mismatch(expected, "nothing"))
    }

    getters! {
        int: i64, "an int", Value::Int(number) => number, Value::Bool(truth) => truth.into();
        device: DeviceRef, "a device", Value::Device(device) => device;
        data_type: DataType, "a dtype", Value::DataType(data_type) => data_type;
        tensor: Tensor, "a tensor", Value::Tensor(tensor) => tensor;
        text: String, "a string", Value::Text(text) => text;
        bytes: Vec<u8>, "bytes", Value::Bytes(bytes) => bytes, Value::Text(text) => text.into_bytes();
        handle: u64, "a handle", Value::Handle(id) | Value::Function(id) | Value::Module(id) | Value::Object(id) => id, Value::None => 0;
    }

    pub fn size(&mut self) -> Result<u64> {
        let number = self.int()?;
        u64::try_from(number).map_err(|_| self.mismatch("a size", &number.to_string()))
    }

    /// `None` for a value that is None or left out.
    pub fn optional<T>(&mut self, take: fn(&mut Self) -> Result<T>) -> Result<Option<T>> {
        match self.values.as_slice().first() {
            None => Ok(None),
            Some(Value::None) => self.any("None").map(|_| None),
            Some(_) => take(self).map(Some),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.values.len() == 0
    }

    /// Refuses arguments that are left over. Call it before the request has any effect.
    pub fn end(&self) -> Result<()> {
        match self.values.len() {
            0 => Ok(()),
            more => Err(Error::invalid(format!(
                "expected {} arguments, found {}",
                self.taken,
                self.taken + more
            ))),
        }
    }

    /// The error for the value that was taken last.
    pub fn mismatch(&self, expected: &str, found: &str) -> Error {
        Error::invalid(format!("argument {}: expected {expected}, found {found}", self.taken - 1))
    }
}
