//! Encodes packets.

use super::{DataType, DeviceRef, MAGIC, Packet, Tensor, Value, code, index};

/// The first bytes of either side.
pub fn greeting(text: &str) -> Vec<u8> {
    [&MAGIC.to_le_bytes(), &(text.len() as i32).to_le_bytes(), text.as_bytes()].concat()
}

struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    fn i32(&mut self, number: i32) -> &mut Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    fn u64(&mut self, number: u64) -> &mut Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    fn blob(&mut self, bytes: &[u8]) -> &mut Self {
        self.u64(bytes.len() as u64).0.extend_from_slice(bytes);
        self
    }

    fn device(&mut self, device: DeviceRef) -> &mut Self {
        self.i32(device.kind).i32(device.id)
    }

    fn data_type(&mut self, DataType { code, bits, lanes }: DataType) -> &mut Self {
        self.0.extend([code, bits].into_iter().chain(lanes.to_le_bytes()));
        self
    }

    fn tensor(&mut self, tensor: &Tensor) -> &mut Self {
        self.u64(tensor.data).device(tensor.device).i32(tensor.shape.len() as i32);
        self.data_type(tensor.data_type);
        for &extent in &tensor.shape {
            self.u64(extent as u64);
        }
        self.u64(tensor.byte_offset)
    }

    fn values(&mut self, values: &[Value]) -> &mut Self {
        self.i32(values.len() as i32);
        for value in values {
            self.i32(value.type_index());
            match value {
                Value::None => continue,
                &Value::Int(number) => self.u64(number as u64),
                &Value::Bool(truth) => self.u64(truth.into()),
                &Value::Float(number) => self.u64(number.to_bits()),
                &(Value::Handle(id) | Value::Function(id) | Value::Module(id)) => self.u64(id),
                &Value::Object(id) => self.i32(index::OBJECT).u64(id),
                &Value::DataType(data_type) => self.data_type(data_type).i32(0),
                &Value::Device(device) => self.device(device),
                Value::Tensor(tensor) => self.tensor(tensor),
                Value::Text(text) => self.blob(text.as_bytes()),
                Value::Bytes(bytes) => self.blob(bytes),
            };
        }
        self
    }
}

impl Packet {
    /// Replaces the contents of `out`. The size counts the data that is to follow a copy.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.clear();
        let (mut writer, mut data_bytes) = (Writer(out), 0);
        writer.u64(0);
        match self {
            Self::Empty => return,
            Self::Shutdown => writer.i32(code::SHUTDOWN),
            Self::Init { version, args } => {
                writer.i32(code::INIT).blob(version.as_bytes()).values(args)
            }
            Self::Call { function, args } => writer.i32(code::CALL).u64(*function).values(args),
            Self::Return(values) => writer.i32(code::RETURN).values(values),
            Self::Exception(text) => {
                writer.i32(code::EXCEPTION).values(&[Value::Text(text.clone())])
            }
            Self::CopyFrom { tensor, len_bytes } => {
                writer.i32(code::COPY_FROM).tensor(tensor).u64(*len_bytes)
            }
            Self::CopyTo { tensor, len_bytes } => {
                data_bytes = *len_bytes;
                writer.i32(code::COPY_TO).tensor(tensor).u64(*len_bytes)
            }
            Self::CopyAck { len_bytes } => {
                data_bytes = *len_bytes;
                writer.i32(code::COPY_ACK)
            }
            Self::System(call, args) => writer.i32(*call as i32).values(args),
        };
        let size = (out.len() as u64 - 8).saturating_add(data_bytes);
        out[..8].copy_from_slice(&size.to_le_bytes());
    }
}
