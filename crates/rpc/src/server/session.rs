//! All that one client owns, and the protocol's own requests.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use vaddr::{Error, Result, Stream, VAddr};

use super::args::Args;
use super::devices::Served;
use super::functions::{self, Global};
use super::kernels::{ClientKernel, Source};
use super::memory::{Block, Charge, Memory, Quota, len_bytes, within_limit};
use super::{Config, Shared};

use crate::wire::{Syscall, Tensor, Value, index};

const MAX_HANDLES: usize = 1 << 18;
const MAX_STREAMS: usize = 16;

/// A client may queue this much work before the server waits for it. A command counts as at least a thousandth.
const MAX_BACKLOG_BYTES: u64 = 256 << 20;

/// What a client releases with `FreeHandle`.
#[derive(Clone)]
pub enum Handle {
    Global(Global),
    Kernel(Rc<ClientKernel>),
    Module(Rc<Source>),
    /// The owner of a tensor that a function returned.
    View(Rc<Block>),
}

#[derive(Clone, Default)]
struct DeviceState {
    /// Made at its first use.
    default_stream: Option<Stream>,
    current_stream: u64,
}

pub struct Session<'a> {
    pub shared: &'a Shared,
    pub memory: Memory,
    /// For uploads and source text, which no device's budget bounds.
    pub texts: Quota,
    /// Uploads. They stay in memory, so a name is only a key.
    pub files: BTreeMap<String, (Vec<u8>, Charge)>,
    pub current_device: Option<usize>,
    /// Each of the client's kernels holds a clone, which counts them.
    pub kernel_token: Rc<()>,
    handles: HashMap<u64, Handle>,
    streams: HashMap<u64, (usize, Stream)>,
    /// For handles and streams. None is given out twice.
    last_id: u64,
    devices: Vec<DeviceState>,
    backlog_bytes: u64,
}

impl<'a> Session<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self {
            shared,
            memory: Memory::new(shared.config.client_memory_bytes),
            texts: Quota::new(
                shared.config.max_packet_bytes.saturating_mul(4),
                "uploads and source text",
            ),
            files: BTreeMap::new(),
            current_device: None,
            kernel_token: Rc::new(()),
            handles: HashMap::new(),
            streams: HashMap::new(),
            last_id: 0,
            backlog_bytes: 0,
            devices: vec![DeviceState::default(); shared.devices.0.len()],
        }
    }

    pub fn config(&self) -> &'a Config {
        &self.shared.config
    }

    pub fn served(&self, device: usize) -> &'a Served {
        &self.shared.devices.0[device]
    }

    pub fn device(&self, args: &mut Args) -> Result<usize> {
        self.shared.devices.find(args.device()?)
    }

    pub fn locate(&self, tensor: &Tensor, len_bytes: u64) -> Result<(usize, VAddr)> {
        self.locate_block(tensor, len_bytes).map(|(block, addr)| (block.device, addr))
    }

    pub fn locate_block(&self, tensor: &Tensor, len_bytes: u64) -> Result<(&Rc<Block>, VAddr)> {
        let device = self.shared.devices.find(tensor.device)?;
        self.memory.locate(device, tensor.data, tensor.byte_offset, len_bytes)
    }

    /// The stream `id` of `device`; for 0, its current one.
    pub fn stream(&mut self, device: usize, id: u64) -> Result<Stream> {
        let (served, state) = (self.served(device), &mut self.devices[device]);
        match (if id == 0 { state.current_stream } else { id }, &state.default_stream) {
            (0, Some(stream)) => Ok(stream.clone()),
            (0, None) => Ok(state.default_stream.insert(served.device.stream()?).clone()),
            (id, _) => match self.streams.get(&id) {
                Some((owner, stream)) if *owner == device => Ok(stream.clone()),
                _ => Err(Error::invalid(format!(
                    "{id:#x} is no stream of this client on that device"
                ))),
            },
        }
    }

    /// Queued commands take host memory, so a client that never syncs is made to wait now and then.
    pub fn note_queued(&mut self, len_bytes: u64) -> Result<()> {
        self.backlog_bytes =
            self.backlog_bytes.saturating_add(len_bytes.max(MAX_BACKLOG_BYTES >> 10));
        if self.backlog_bytes < MAX_BACKLOG_BYTES {
            return Ok(());
        }
        self.backlog_bytes = 0;
        // Unlike a sync, an event leaves a failure for the client's own.
        self.all_streams().try_for_each(|stream| stream.record()?.wait())
    }

    fn all_streams(&self) -> impl Iterator<Item = &Stream> {
        let defaults = self.devices.iter().filter_map(|state| state.default_stream.as_ref());
        defaults.chain(self.streams.values().map(|(_, stream)| stream))
    }

    pub fn add_handle(&mut self, handle: Handle) -> Result<u64> {
        within_limit(self.handles.len(), MAX_HANDLES, "handles")?;
        self.last_id += 1;
        self.handles.insert(self.last_id, handle);
        Ok(self.last_id)
    }

    pub fn handle(&self, id: u64) -> Result<Handle> {
        let handle = self.handles.get(&id).cloned();
        handle.ok_or_else(|| Error::invalid(format!("{id:#x} is no handle of this client")))
    }

    /// Returns the values of a `CallFunc`'s reply: the result's type index, and then the result.
    pub fn call(&mut self, function: u64, args: Vec<Value>) -> Result<Vec<Value>> {
        let mut args = Args::new(args);
        let result = match self.handle(function)? {
            Handle::Global((name, run)) => {
                run(self, &mut args).map_err(|error| error.context(name))?
            }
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
                self.handle(id)?;
                if let Some(Handle::View(block)) = self.handles.remove(&id) {
                    self.memory.let_go(block);
                }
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
                within_limit(self.streams.len(), MAX_STREAMS, "streams")?;
                self.last_id += 1;
                self.streams.insert(self.last_id, (device, self.served(device).device.stream()?));
                return Ok(Value::Handle(self.last_id));
            }
            Syscall::DevFreeStream => {
                let (device, id, ()) = (self.device(args)?, args.handle()?, args.end()?);
                // Waiting keeps a client from piling up streams that are only closing.
                let ended = self.stream(device, id)?.sync();
                self.streams.remove(&id);
                if self.devices[device].current_stream == id {
                    self.devices[device].current_stream = 0;
                }
                ended?;
            }
            Syscall::DevSetStream => {
                let (device, id, ()) = (self.device(args)?, args.handle()?, args.end()?);
                self.stream(device, id)?;
                self.devices[device].current_stream = id;
            }
            Syscall::DevGetCurrentStream => {
                let (device, ()) = (self.device(args)?, args.end()?);
                return Ok(Value::Handle(self.devices[device].current_stream));
            }
        }
        Ok(Value::None)
    }

    fn allocate(&mut self, device: usize, len_bytes: u64, alignment: u64) -> Result<Value> {
        let stream = self.stream(device, 0)?;
        let data = self.memory.allocate(device, &stream, len_bytes, alignment)?;
        self.note_queued(len_bytes).map(|()| Value::Handle(data))
    }

    fn copy(&mut self, from: &Tensor, to: &Tensor, stream_id: u64) -> Result<()> {
        let (len, room) = (len_bytes(from)?, len_bytes(to)?);
        if len != room {
            return Err(Error::invalid(format!(
                "the source has {len} bytes, and the destination {room}"
            )));
        }
        let (source, src) = self.locate(from, len).map_err(|error| error.context("source"))?;
        let (destination, dst) =
            self.locate(to, len).map_err(|error| error.context("destination"))?;
        // Between two devices, the stream may be of either.
        let is_sources =
            self.streams.get(&stream_id).is_some_and(|(owner, _)| *owner != destination);
        let (reading, writing) = if is_sources { (stream_id, 0) } else { (0, stream_id) };
        let (reader, writer) = (self.stream(source, reading)?, self.stream(destination, writing)?);
        // Between two devices a copy is staged in host memory.
        let piece_bytes = if source == destination { len.max(1) } else { 16 << 20 };
        (0..len).step_by(piece_bytes as usize).try_for_each(|done| {
            let step = piece_bytes.min(len - done);
            writer.copy_from(dst + done, &reader, src + done, step as usize)?;
            self.note_queued(step)
        })
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.handles.clear();
        self.memory = Memory::new(0);
        for stream in self.all_streams() {
            // Nobody is left to hear of a failure.
            let _ = stream.sync();
            stream.device().trim_idle();
        }
    }
}
