//! Decodes packets from an untrusted peer. Memory is set aside only for bytes that have arrived.

use std::io::{self, Read};

use super::{
    DataType, DeviceRef, MAGIC, MAX_GREETING_BYTES, MAX_RANK, MAX_VALUES, Packet, Syscall, Tensor,
    Value, code, index,
};

#[derive(Debug)]
pub enum ReadError {
    /// Nothing more can be read.
    Io(io::Error),
    /// The next packet can be read after [`Reader::skip_rest`].
    Malformed(String),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

type Result<T, E = ReadError> = std::result::Result<T, E>;

fn malformed<T>(message: impl Into<String>) -> Result<T> {
    Err(ReadError::Malformed(message.into()))
}

fn read_array<const LEN: usize>(input: &mut impl Read) -> io::Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    input.read_exact(&mut bytes).map(|()| bytes)
}

/// The peer's key text, or the word that it sent in place of the magic number.
pub fn read_greeting(input: &mut impl Read) -> io::Result<Result<String, i32>> {
    let magic = i32::from_le_bytes(read_array(input)?);
    if magic != MAGIC {
        return Ok(Err(magic));
    }
    let len = u32::from_le_bytes(read_array(input)?) as usize;
    let mut buffer = [0; MAX_GREETING_BYTES];
    let text = buffer.get_mut(..len).ok_or_else(|| {
        io::Error::other(format!("a key of {len} bytes exceeds the limit of {MAX_GREETING_BYTES}"))
    })?;
    input.read_exact(text)?;
    Ok(Ok(String::from_utf8_lossy(text).into_owned()))
}

#[derive(Debug)]
pub struct Reader<R> {
    pub input: R,
    /// The unread bytes of the current packet.
    left_bytes: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { input, left_bytes: 0 }
    }

    pub fn left_bytes(&self) -> u64 {
        self.left_bytes
    }

    /// Reads the next packet, up to a copy's data. Only that data may pass `max_bytes`.
    pub fn packet(&mut self, max_bytes: u64) -> Result<Packet> {
        let size = u64::from_le_bytes(read_array(&mut self.input)?);
        self.left_bytes = size;
        if size == 0 {
            return Ok(Packet::Empty);
        }
        let packet = match self.i32()? {
            code::COPY_ACK => return Ok(Packet::CopyAck { len_bytes: self.left_bytes }),
            code::COPY_TO => {
                let (tensor, len_bytes, left) = (self.tensor()?, self.u64()?, self.left_bytes);
                if len_bytes != left {
                    return malformed(format!("a copy of {len_bytes} bytes carries {left}"));
                }
                return Ok(Packet::CopyTo { tensor, len_bytes });
            }
            _ if size > max_bytes => {
                return malformed(format!(
                    "a packet of {size} bytes exceeds the limit of {max_bytes}"
                ));
            }
            code::SHUTDOWN => Packet::Shutdown,
            code::INIT => Packet::Init { version: self.text()?, args: self.values()? },
            code::CALL => Packet::Call { function: self.u64()?, args: self.values()? },
            code::RETURN => Packet::Return(self.values()?),
            code::EXCEPTION => match self.values()?.as_mut_slice() {
                [Value::Text(text)] => Packet::Exception(std::mem::take(text)),
                _ => return malformed("an exception is not one string"),
            },
            code::COPY_FROM => Packet::CopyFrom { tensor: self.tensor()?, len_bytes: self.u64()? },
            other => match Syscall::ALL.into_iter().find(|&call| call as i32 == other) {
                Some(call) => Packet::System(call, self.values()?),
                None => return malformed(format!("unknown packet code {other}")),
            },
        };
        match self.left_bytes {
            0 => Ok(packet),
            left => malformed(format!("{left} bytes are left over at the end of a packet")),
        }
    }

    /// Reads the next part of a copy's data, which must have that much left.
    pub fn data(&mut self, into: &mut [u8]) -> io::Result<()> {
        self.left_bytes = self.left_bytes.checked_sub(into.len() as u64).expect("it is that long");
        self.input.read_exact(into)
    }

    pub fn skip_rest(&mut self) -> io::Result<()> {
        let left_bytes = std::mem::take(&mut self.left_bytes);
        let skipped = io::copy(&mut (&mut self.input).take(left_bytes), &mut io::sink())?;
        if skipped == left_bytes { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    fn claim(&mut self, len_bytes: u64) -> Result<()> {
        let Some(left_bytes) = self.left_bytes.checked_sub(len_bytes) else {
            let left = self.left_bytes;
            return malformed(format!(
                "a field of {len_bytes} bytes overruns its packet, which has {left} left"
            ));
        };
        self.left_bytes = left_bytes;
        Ok(())
    }

    fn array<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        self.claim(LEN as u64)?;
        Ok(read_array(&mut self.input)?)
    }

    fn i32(&mut self) -> Result<i32> {
        self.array().map(i32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, most: usize) -> Result<usize> {
        let count = self.i32()?;
        match usize::try_from(count) {
            Ok(count) if count <= most => Ok(count),
            _ => malformed(format!("{what} {count} is outside the limit of 0 to {most}")),
        }
    }

    fn blob(&mut self) -> Result<Vec<u8>> {
        let (len_bytes, mut bytes) = (self.u64()?, Vec::new());
        self.claim(len_bytes)?;
        if (&mut self.input).take(len_bytes).read_to_end(&mut bytes)? as u64 != len_bytes {
            return Err(ReadError::Io(io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(bytes)
    }

    fn text(&mut self) -> Result<String> {
        String::from_utf8(self.blob()?).or_else(|_| malformed("a string is not UTF-8"))
    }

    fn device(&mut self) -> Result<DeviceRef> {
        Ok(DeviceRef { kind: self.i32()?, id: self.i32()? })
    }

    fn data_type(&mut self) -> Result<DataType> {
        let [code, bits, low, high] = self.array()?;
        Ok(DataType { code, bits, lanes: u16::from_le_bytes([low, high]) })
    }

    fn tensor(&mut self) -> Result<Tensor> {
        let (data, device) = (self.u64()?, self.device()?);
        let (rank, data_type) = (self.count("the rank", MAX_RANK)?, self.data_type()?);
        let shape =
            (0..rank).map(|_| self.array().map(i64::from_le_bytes)).collect::<Result<_>>()?;
        Ok(Tensor { data, device, data_type, shape, byte_offset: self.u64()? })
    }

    fn values(&mut self) -> Result<Vec<Value>> {
        (0..self.count("the argument count", MAX_VALUES)?).map(|_| self.value()).collect()
    }

    fn value(&mut self) -> Result<Value> {
        Ok(match self.i32()? {
            index::NONE => Value::None,
            index::INT => Value::Int(self.u64()? as i64),
            index::BOOL => Value::Bool(self.u64()? != 0),
            index::FLOAT => Value::Float(f64::from_bits(self.u64()?)),
            index::HANDLE => Value::Handle(self.u64()?),
            index::DATA_TYPE => Value::DataType((self.data_type()?, self.i32()?).0),
            index::DEVICE => Value::Device(self.device()?),
            index::TENSOR => Value::Tensor(self.tensor()?),
            index::TEXT => Value::Text(self.text()?),
            index::BYTES => Value::Bytes(self.blob()?),
            index::FUNCTION => Value::Function(self.u64()?),
            index::MODULE => Value::Module(self.u64()?),
            // Objects repeat their index, in its long form.
            outer @ (index::SHORT_TEXT
            | index::SHORT_BYTES
            | index::TEXT_OBJECT
            | index::BYTES_OBJECT
            | index::OBJECT) => match self.i32()? {
                index::TEXT_OBJECT => Value::Text(self.text()?),
                index::BYTES_OBJECT => Value::Bytes(self.blob()?),
                index::OBJECT => Value::Object(self.u64()?),
                inner => {
                    return malformed(format!("a value of type {outer} holds one of type {inner}"));
                }
            },
            other => return malformed(format!("unknown value type {other}")),
        })
    }
}
