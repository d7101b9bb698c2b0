//! The simulated device's buffers and kernels.

use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};
use vaddr::backend::{Backend, Buffer, Capabilities, Function, HostMemory, Queue, Sharing};
use vaddr::{
    Addressing, CpuBackend, Device, Error, ErrorKind, HostFunction, KernelSupport, Param,
    Properties, RawHandle, Result,
};

use super::driver::{Object, Sim};
use super::queue::{SimFunction, SimQueue};

const ALIGNMENT: u64 = 128;

impl Sim {
    /// Opens a device with the options of a device spec, which may be empty.
    ///
    /// # Errors
    ///
    /// As [`Device::with_backend`].
    pub fn open(&self, options: &str) -> Result<Device> {
        Device::with_backend(
            &format!("sim,{options}").parse()?,
            Box::new(SimBackend(self.clone(), CpuBackend::default())),
        )
    }
}

struct SimBackend(Sim, CpuBackend);

struct SimBuffer(Object);

struct SimSubBuffer(Object);

struct SimHostMemory {
    memory: MmapRaw,
    _counted: Object,
}

fn map(len_bytes: u64) -> Result<MmapRaw> {
    let len = usize::try_from(len_bytes).unwrap_or(usize::MAX);
    let mapped = MmapOptions::new().len(len).no_reserve_swap().map_anon();
    mapped.map(MmapRaw::from).map_err(|error| Error::new(ErrorKind::OutOfMemory, error.to_string()))
}

// SAFETY: commands are checked against their buffers and then run by the CPU backend. A wait that
// is made to fail has waited all the same. Mappings start zeroed, and stay until they are dropped.
unsafe impl Backend for SimBackend {
    fn properties(&self) -> Properties {
        let mut properties = Properties::new("simulated device", Addressing::Pseudo);
        properties.kernels = KernelSupport::Host;
        properties.alignment = ALIGNMENT;
        properties
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.sharing = Sharing::SubBuffers;
        (capabilities.numbered_submissions, capabilities.foreign_fences) = (true, true);
        (capabilities.callbacks, capabilities.grid_offsets) = (true, true);
        capabilities
    }

    unsafe fn create_sub_buffer(
        &self,
        buffer: RawHandle,
        bytes: Range<u64>,
    ) -> Result<Box<dyn Buffer>> {
        self.0.call("create_sub_buffer")?;
        let (object, mut state) = (self.0.new_object(), self.0.0.lock());
        let fits =
            state.buffers.get(&buffer.0).is_some_and(|memory| bytes.end <= memory.len() as u64);
        if !fits || bytes.is_empty() || !bytes.start.is_multiple_of(ALIGNMENT) {
            state
                .hazards
                .found
                .push("broken rule: a sub-buffer is an aligned part of a whole buffer".into());
        }
        state.sub_buffers.insert(object.id, (buffer.0, bytes));
        Ok(Box::new(SimSubBuffer(object)))
    }

    fn create_buffer(&self, len_bytes: u64) -> Result<Box<dyn Buffer>> {
        self.0.call("create_buffer")?;
        let (memory, object) = (map(len_bytes)?, self.0.new_object());
        let mut state = self.0.0.lock();
        if state.memory_bytes.is_some_and(|limit| state.buffer_bytes + len_bytes > limit) {
            return Err(Error::driver(ErrorKind::OutOfMemory, "create_buffer", -4, "no memory"));
        }
        state.buffer_bytes += len_bytes;
        state.buffers.insert(object.id, memory);
        state.hazards.create(object.id);
        Ok(Box::new(SimBuffer(object)))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        self.0.call("create_queue")?;
        Ok(Box::new(SimQueue::new(self.1.create_queue()?, self.0.new_object())))
    }

    fn create_host_memory(&self, len_bytes: usize) -> Result<Option<Box<dyn HostMemory>>> {
        self.0.call("create_host_memory")?;
        let mut state = self.0.0.lock();
        let left_bytes = state.lockable_bytes.map(|it| it.checked_sub(len_bytes as u64));
        if left_bytes == Some(None) {
            state.refused_locks += 1;
            return Err(Error::driver(
                ErrorKind::OutOfMemory,
                "create_host_memory",
                -6,
                "no memory",
            ));
        }
        state.lockable_bytes = left_bytes.flatten();
        drop(state);
        Ok(Some(Box::new(SimHostMemory {
            memory: map(len_bytes as u64)?,
            _counted: self.0.new_object(),
        })))
    }

    fn host_function(&self, params: Vec<Param>, run: HostFunction) -> Result<Box<dyn Function>> {
        self.0.call("host_function")?;
        let inner = self.1.host_function(params, run)?;
        Ok(Box::new(SimFunction { inner, _counted: self.0.new_object() }))
    }
}

impl Buffer for SimBuffer {
    fn handle(&self) -> RawHandle {
        RawHandle(self.0.id)
    }
}

impl Drop for SimBuffer {
    fn drop(&mut self) {
        let mut state = self.0.sim.0.lock();
        let memory = state.buffers.remove(&self.0.id).expect("it was entered when it was created");
        state.buffer_bytes -= memory.len() as u64;
        state.hazards.release(self.0.id);
    }
}

impl Buffer for SimSubBuffer {
    fn handle(&self) -> RawHandle {
        RawHandle(self.0.id)
    }
}

impl Drop for SimSubBuffer {
    fn drop(&mut self) {
        let mut state = self.0.sim.0.lock();
        let (buffer, _) =
            state.sub_buffers.remove(&self.0.id).expect("it was entered when it was created");
        if !state.buffers.contains_key(&buffer) {
            state.hazards.found.push(format!("buffer {buffer} was released before its sub-buffer"));
        }
    }
}

impl HostMemory for SimHostMemory {
    fn as_mut_ptr(&self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }
}

#[cfg(test)]
mod tests {
    use vaddr::backend::Place;

    use super::*;

    #[test]
    fn only_disjoint_sub_buffers_may_be_written_from_two_queues() {
        let (whole, low, high, straddling) = (None, Some(0..256), Some(256..512), Some(128..384));
        for (first, second, is_allowed) in [
            (&low, &high, true),
            (&low, &low, false),
            (&low, &straddling, false),
            (&whole, &high, false),
            (&whole, &whole, false),
        ] {
            let backend = SimBackend(Sim::new(), CpuBackend::default());
            let (buffer, queues) = (
                backend.create_buffer(512).unwrap(),
                [(); 2].map(|()| backend.create_queue().unwrap()),
            );
            for ((bytes, queue), offset) in [first, second].into_iter().zip(&queues).zip([0, 200]) {
                // SAFETY: each sub-buffer is an aligned part of the buffer, and the two fills touch other bytes.
                unsafe {
                    let part = bytes
                        .clone()
                        .map(|bytes| backend.create_sub_buffer(buffer.handle(), bytes).unwrap());
                    queue
                        .fill(
                            Place { buffer: part.as_ref().unwrap_or(&buffer).handle(), offset },
                            &[1],
                            1,
                        )
                        .unwrap();
                }
            }
            queues.iter().for_each(|queue| queue.finish().unwrap());
            assert_eq!(backend.0.violations().is_empty(), is_allowed, "{first:?} and {second:?}");
        }
    }
}
