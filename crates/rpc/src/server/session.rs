//! All that one client owns: memory, files, handles and streams.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use vaddr::{Error, Result, Stream, VAddr};

use super::args::Args;
use super::config::Config;
use super::devices::ServedDevice;
use super::handle::Handle;
use super::memory::{Block, Charge, Memory, Quota, within_limit};
use super::shared::Shared;
use crate::wire::Tensor;

const MAX_HANDLES: usize = 1 << 18;
const MAX_STREAMS: usize = 16;

/// A client may queue this much work before the server waits for it. A command counts as at least a thousandth.
const MAX_BACKLOG_BYTES: u64 = 256 << 20;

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
    /// The last id given to a handle or a stream. Ids are never reused.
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

    pub fn served(&self, device: usize) -> &'a ServedDevice {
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
        match if id == 0 { self.devices[device].current_stream } else { id } {
            0 => self.default_stream(device),
            id => match self.streams.get(&id) {
                Some((owner, stream)) if *owner == device => Ok(stream.clone()),
                _ => Err(Error::invalid(format!(
                    "{id:#x} is no stream of this client on that device"
                ))),
            },
        }
    }

    pub fn default_stream(&mut self, device: usize) -> Result<Stream> {
        let (served, state) = (self.served(device), &mut self.devices[device]);
        match &state.default_stream {
            Some(stream) => Ok(stream.clone()),
            None => Ok(state.default_stream.insert(served.device.stream()?).clone()),
        }
    }

    pub fn create_stream(&mut self, device: usize) -> Result<u64> {
        within_limit(self.streams.len(), MAX_STREAMS, "streams")?;
        self.last_id += 1;
        self.streams.insert(self.last_id, (device, self.served(device).device.stream()?));
        Ok(self.last_id)
    }

    pub fn free_stream(&mut self, device: usize, id: u64) -> Result<()> {
        // Without this wait, a client could exceed its limit with streams that still have queued work.
        let ended = self.stream(device, id)?.sync();
        self.streams.remove(&id);
        if self.devices[device].current_stream == id {
            self.devices[device].current_stream = 0;
        }
        ended
    }

    pub fn set_current_stream(&mut self, device: usize, id: u64) -> Result<()> {
        self.stream(device, id)?;
        self.devices[device].current_stream = id;
        Ok(())
    }

    pub fn current_stream(&self, device: usize) -> u64 {
        self.devices[device].current_stream
    }

    pub fn device_of_stream(&self, id: u64) -> Option<usize> {
        self.streams.get(&id).map(|&(device, _)| device)
    }

    /// Queued commands take host memory, so a client that never syncs is made to wait now and then.
    pub fn throttle(&mut self, len_bytes: u64) -> Result<()> {
        self.backlog_bytes =
            self.backlog_bytes.saturating_add(len_bytes.max(MAX_BACKLOG_BYTES >> 10));
        if self.backlog_bytes < MAX_BACKLOG_BYTES {
            return Ok(());
        }
        self.backlog_bytes = 0;
        // A sync would consume a queued failure. Waiting for an event leaves it for the client's own sync.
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

    pub fn free_handle(&mut self, id: u64) -> Result<()> {
        self.handle(id)?;
        if let Some(Handle::View(block)) = self.handles.remove(&id) {
            self.memory.release(block);
        }
        Ok(())
    }

    /// Takes the one argument, a file's name, and returns that with the contents.
    pub fn named_file(&self, args: &mut Args) -> Result<(String, &[u8])> {
        let (name, ()) = (args.text()?, args.end()?);
        match self.files.get(&name) {
            Some((bytes, _)) => Ok((name, bytes)),
            None => Err(Error::invalid(format!("this client has uploaded no file {name:?}"))),
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.handles.clear();
        self.memory = Memory::new(0);
        for stream in self.all_streams() {
            // The client has gone, so a failure cannot be reported.
            let _ = stream.sync();
            stream.device().trim_idle();
        }
    }
}
