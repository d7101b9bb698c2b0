//! A server's device as a backend. Each block of the local pool is one allocation there.

use std::sync::Arc;

use vaddr::backend::{Backend, Buffer, Capabilities, Program, Queue};
use vaddr::{Error, ErrorKind, KernelSupport, Properties, RawHandle, Result};

use super::kernels::TvmProgram;
use super::queue::TvmQueue;
use super::remote::Remote;
use crate::wire::{DataType, Syscall, Value};

pub struct TvmBackend {
    pub remote: Arc<Remote>,
    pub properties: Properties,
}

struct TvmBuffer {
    remote: Arc<Remote>,
    data: u64,
}

// SAFETY: host memory is touched only within `write` and `read`, which end before they return. `read` stores
// only bytes from the socket. The pointers are pseudo-pointers, and no host memory is offered.
unsafe impl Backend for TvmBackend {
    fn properties(&self) -> Properties {
        self.properties.clone()
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.blocking_transfers = true;
        capabilities.overlapping_copies = self.remote.link.is_ours();
        capabilities
    }

    fn create_buffer(&self, len_bytes: u64) -> Result<Box<dyn Buffer>> {
        let Remote { link, device } = &*self.remote;
        let [size, alignment] =
            [len_bytes, self.properties.alignment].map(|bytes| Value::Int(bytes as i64));
        let args = vec![Value::Device(*device), size, alignment, Value::DataType(DataType::BYTE)];
        match link.syscall(Syscall::DevAllocData, args) {
            Ok(Value::Handle(data @ 1..)) => {
                Ok(Box::new(TvmBuffer { remote: self.remote.clone(), data }))
            }
            Ok(_) => Err(link.unexpected()),
            // TVM's exceptions have no kinds, and this request can hardly fail otherwise.
            Err(error) if !link.is_ours() && link.is_alive() => {
                Err(Error::new(ErrorKind::OutOfMemory, error.to_string()))
            }
            Err(error) => Err(error),
        }
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(TvmQueue::new(self.remote.clone())))
    }

    fn compile(&self, source: &str, options: &str) -> Result<Box<dyn Program>> {
        if self.properties.kernels == KernelSupport::None {
            return Err(Error::unsupported(
                "kernels need an OpenCL or CUDA device of `vaddr serve --allow-kernels`",
            ));
        }
        Ok(Box::new(TvmProgram {
            remote: self.remote.clone(),
            source: source.into(),
            options: options.into(),
        }))
    }
}

impl Buffer for TvmBuffer {
    fn handle(&self) -> RawHandle {
        RawHandle(self.data)
    }
}

impl Drop for TvmBuffer {
    fn drop(&mut self) {
        let args = vec![Value::Device(self.remote.device), Value::Handle(self.data)];
        // If the connection is lost, the server has reclaimed it.
        let _ = self.remote.link.syscall(Syscall::DevFreeData, args);
    }
}
