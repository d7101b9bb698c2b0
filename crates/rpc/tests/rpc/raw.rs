//! A client that sends arbitrary packets.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use vaddr_rpc::Server;

use crate::wire::{
    DataType, DeviceRef, Packet, Reader, Syscall, Tensor, VERSION, Value, greeting, read_greeting,
};

pub const CPU: DeviceRef = DeviceRef { kind: 1, id: 0 };
pub const OPENCL: DeviceRef = DeviceRef { kind: 4, id: 0 };

/// The error side is an exception's text.
pub type Reply<T> = Result<T, String>;

pub struct Raw(pub Reader<TcpStream>);

pub fn encoded(packet: &Packet) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.encode(&mut bytes);
    bytes
}

pub fn text(text: &str) -> Value {
    Value::Text(text.into())
}

impl Raw {
    pub fn dial(server: &Server) -> Self {
        let socket = TcpStream::connect(server.local_addr()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(Reader::new(socket))
    }

    pub fn greet(server: &Server, key_text: &str) -> Result<Self, i32> {
        let mut raw = Self::dial(server);
        raw.send(&greeting(key_text));
        read_greeting(&mut raw.0.input).unwrap().map(|_| raw)
    }

    pub fn connect(server: &Server) -> Self {
        let mut raw = Self::greet(server, "client:").unwrap();
        raw.init().unwrap();
        raw
    }

    pub fn init(&mut self) -> Reply<Vec<Value>> {
        self.ask(&Packet::Init { version: VERSION.into(), args: Vec::new() })
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.0.input.write_all(bytes).unwrap();
    }

    /// A copy's data comes as one value.
    pub fn reply(&mut self) -> Reply<Vec<Value>> {
        match self.0.packet(u64::MAX).unwrap() {
            Packet::Return(values) => Ok(values),
            Packet::Exception(text) => Err(text),
            Packet::CopyAck { len_bytes } => {
                let mut bytes = vec![0; len_bytes as usize];
                self.0.data(&mut bytes).unwrap();
                Ok(vec![Value::Bytes(bytes)])
            }
            other => panic!("{other:?} is no reply"),
        }
    }

    /// Everything up to the end of the connection.
    pub fn rest(mut self) -> String {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut self.0.input, &mut bytes).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn ask(&mut self, packet: &Packet) -> Reply<Vec<Value>> {
        self.send(&encoded(packet));
        self.reply()
    }

    pub fn syscall(&mut self, call: Syscall, args: &[Value]) -> Reply<Value> {
        Ok(self.ask(&Packet::System(call, args.to_vec()))?.remove(0))
    }

    pub fn handle(&mut self, call: Syscall, args: &[Value]) -> Reply<u64> {
        match self.syscall(call, args)? {
            Value::Handle(handle) => Ok(handle),
            other => panic!("{other:?} is no handle"),
        }
    }

    pub fn call(&mut self, name: &str, args: &[Value]) -> Reply<Vec<Value>> {
        let function = self.handle(Syscall::GetGlobalFunc, &[text(name)])?;
        self.ask(&Packet::Call { function, args: args.to_vec() })
    }

    pub fn allocate(&mut self, device: DeviceRef, len_bytes: u64) -> Reply<Tensor> {
        let size = Value::Int(len_bytes as i64);
        let args = [Value::Device(device), size, Value::Int(64), Value::DataType(DataType::BYTE)];
        Ok(Tensor::of_bytes(device, self.handle(Syscall::DevAllocData, &args)?, 0, len_bytes))
    }

    pub fn free(&mut self, tensor: &Tensor) -> Reply<Value> {
        self.syscall(
            Syscall::DevFreeData,
            &[Value::Device(tensor.device), Value::Handle(tensor.data)],
        )
    }

    pub fn write(&mut self, tensor: &Tensor, bytes: &[u8]) -> Reply<()> {
        let packet = Packet::CopyTo { tensor: tensor.clone(), len_bytes: bytes.len() as u64 };
        self.send(&[&encoded(&packet), bytes].concat());
        self.reply().map(drop)
    }

    pub fn read(&mut self, tensor: &Tensor, len_bytes: u64) -> Reply<Vec<u8>> {
        match self.ask(&Packet::CopyFrom { tensor: tensor.clone(), len_bytes })?.remove(0) {
            Value::Bytes(bytes) => Ok(bytes),
            other => panic!("{other:?} is no data"),
        }
    }
}
