//! Answers the protocol's own requests: function calls and system calls.

use vaddr::{Error, Result};

use super::args::Args;
use super::functions;
use super::handle::Handle;
use super::memory::len_bytes;
use super::session::Session;
use crate::wire::{Syscall, Tensor, Value, index};

impl Session<'_> {
    /// Returns the values of a `CallFunc`'s reply: the result's type index, and then the result.
    pub fn call(&mut self, function: u64, args: Vec<Value>) -> Result<Vec<Value>> {
        let mut args = Args::new(args);
        let result = match self.handle(function)? {
            Handle::Global(index) => functions::call(index, self, &mut args)?,
            Handle::Kernel(kernel) => kernel.launch(self, &mut args).map(|()| Value::None)?,
            _ => return Err(Error::invalid(format!("{function:#x} is no function"))),
        };
        let (type_index, result, owner) = match result {
            Value::Text(_) => (index::TEXT_OBJECT, result, None),
            Value::Bytes(_) => (index::BYTES_OBJECT, result, None),
            Value::Function(id) | Value::Module(id) => {
                (result.type_index(), Value::Handle(id), None)
            }
            Value::Tensor(tensor) => {
                let (block, addr) = self.locate_block(&tensor, len_bytes(&tensor)?)?;
                let owner = self.add_handle(Handle::View(block.clone()))?;
                // The stock client drops a result's byte offset, so it goes into the address.
                let tensor = Tensor { data: addr.get(), byte_offset: 0, ..tensor };
                (index::TENSOR_OBJECT, Value::Tensor(tensor), Some(Value::Handle(owner)))
            }
            _ => (result.type_index(), result, None),
        };
        Ok([Value::Int(type_index.into()), result].into_iter().chain(owner).collect())
    }

    pub fn syscall(&mut self, call: Syscall, args: Vec<Value>) -> Result<Value> {
        self.dispatch(call, &mut Args::new(args))
            .map_err(|error| error.context(format_args!("{call:?}")))
    }

    fn dispatch(&mut self, call: Syscall, args: &mut Args) -> Result<Value> {
        match call {
            Syscall::GetGlobalFunc => {
                let (name, ()) = (args.text()?, args.end()?);
                let found =
                    functions::find(&name).map(|global| self.add_handle(Handle::Global(global)));
                return found.unwrap_or(Ok(0)).map(Value::Handle);
            }
            Syscall::FreeHandle => {
                let (id, ()) = (args.handle()?, args.end()?);
                self.free_handle(id)?;
            }
            Syscall::DevSetDevice => {
                self.current_device = Some((self.device(args)?, args.end()?).0)
            }
            Syscall::DevGetAttr => {
                let (device, kind, ()) = (args.device()?, args.int()?, args.end()?);
                return self.shared.devices.attribute(
                    device,
                    kind,
                    self.config(),
                    self.memory.allocated.used_bytes(),
                );
            }
            Syscall::DevAllocData => {
                let (device, len_bytes, alignment) =
                    (self.device(args)?, args.size()?, args.size()?);
                args.data_type().and_then(|_| args.end())?;
                return self.allocate(device, len_bytes, alignment);
            }
            Syscall::DevAllocDataWithScope => {
                let (tensor, scope, ()) = (args.tensor()?, args.optional(Args::text)?, args.end()?);
                if let Some(scope) = scope.filter(|scope| !matches!(scope.as_str(), "" | "global"))
                {
                    return Err(Error::unsupported(format!(
                        "the only memory scope is `global`, not `{scope}`"
                    )));
                }
                return self.allocate(
                    self.shared.devices.find(tensor.device)?,
                    len_bytes(&tensor)?,
                    1,
                );
            }
            Syscall::DevFreeData => match (self.device(args)?, args.handle()?, args.end()?) {
                (_, 0, ()) => {}
                (device, data, ()) => self.memory.free(device, data)?,
            },
            Syscall::CopyAmongRemote => {
                let (from, to, stream, ()) =
                    (args.tensor()?, args.tensor()?, args.handle()?, args.end()?);
                self.copy(&from, &to, stream)?;
            }
            Syscall::DevStreamSync => {
                let (device, id, ()) = (self.device(args)?, args.handle()?, args.end()?);
                self.stream(device, id)?.sync()?;
            }
            Syscall::DevCreateStream => {
                let (device, ()) = (self.device(args)?, args.end()?);
                return self.create_stream(device).map(Value::Handle);
            }
            Syscall::DevFreeStream => {
                let (device, id, ()) = (self.device(args)?, args.handle()?, args.end()?);
                self.free_stream(device, id)?;
            }
            Syscall::DevSetStream => {
                let (device, id, ()) = (self.device(args)?, args.handle()?, args.end()?);
                self.set_current_stream(device, id)?;
            }
            Syscall::DevGetCurrentStream => {
                let (device, ()) = (self.device(args)?, args.end()?);
                return Ok(Value::Handle(self.current_stream(device)));
            }
        }
        Ok(Value::None)
    }

    fn allocate(&mut self, device: usize, len_bytes: u64, alignment: u64) -> Result<Value> {
        let (owner, user) = (self.default_stream(device)?, self.stream(device, 0)?);
        let data = self.memory.allocate(device, [&owner, &user], len_bytes, alignment)?;
        self.throttle(len_bytes).map(|()| Value::Handle(data))
    }

    fn copy(&mut self, from: &Tensor, to: &Tensor, stream_id: u64) -> Result<()> {
        let (len, to_len) = (len_bytes(from)?, len_bytes(to)?);
        if len != to_len {
            return Err(Error::invalid(format!(
                "the source has {len} bytes, and the destination {to_len}"
            )));
        }
        let (source, src) = self.locate(from, len).map_err(|error| error.context("source"))?;
        let (destination, dst) =
            self.locate(to, len).map_err(|error| error.context("destination"))?;
        // Between two devices, the stream may be of either.
        let is_source_stream =
            self.device_of_stream(stream_id).is_some_and(|owner| owner != destination);
        let (reading, writing) = if is_source_stream { (stream_id, 0) } else { (0, stream_id) };
        let (reader, writer) = (self.stream(source, reading)?, self.stream(destination, writing)?);
        // Between two devices a copy is staged in host memory.
        let chunk_bytes = if source == destination { len.max(1) } else { 16 << 20 };
        (0..len).step_by(chunk_bytes as usize).try_for_each(|done| {
            let step = chunk_bytes.min(len - done);
            writer.copy_from(dst + done, &reader, src + done, step as usize)?;
            self.throttle(step)
        })
    }
}
