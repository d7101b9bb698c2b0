//! A simulated device. It has OpenCL's restrictions, and runs its commands on the CPU backend.

mod hazards;
mod queue;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;
use vaddr::backend::{Backend, Buffer, Function, HostMemory, Queue};
use vaddr::{
    Addressing, CpuBackend, Device, Error, ErrorKind, HostFunction, KernelSupport, Param,
    Properties, RawHandle, Result,
};

use hazards::Hazards;

/// A stand-in driver, and the controls of all devices opened on it.
///
/// Its buffers are opaque, aligned to 128 bytes, and cost host memory only where they are touched,
/// so terabytes work. Kernels are host functions.
///
/// ```
/// let sim = vaddr_testkit::Sim::new();
/// let device = sim.open("budget=1GiB")?;
/// sim.fail_call(0, vaddr::ErrorKind::Driver);
/// assert!(device.allocate::<u8>(16).is_err());
/// drop(device);
/// assert_eq!((sim.live_objects(), sim.violations().len()), (0, 0));
/// # Ok::<(), vaddr::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Sim(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    calls: u64,
    failing_call: Option<(u64, ErrorKind)>,
    fail_next_command: bool,
    memory_bytes: Option<u64>,
    last_id: u64,
    live_objects: u64,
    buffers: HashMap<u64, MmapRaw>,
    buffer_bytes: u64,
    hazards: Hazards,
}

impl Sim {
    /// A driver with no devices open and no limits.
    pub fn new() -> Self {
        Self::default()
    }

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

    /// Makes one driver call fail with `kind`, after `skipped` more have succeeded.
    pub fn fail_call(&self, skipped: u64, kind: ErrorKind) {
        let mut state = self.0.lock();
        state.failing_call = Some((state.calls + skipped, kind));
    }

    /// Withdraws a failure that [`Sim::fail_call`] set up, and says whether it was still to come.
    pub fn cancel_failure(&self) -> bool {
        self.0.lock().failing_call.take().is_some()
    }

    /// Makes the next transfer, fill, copy or launch be accepted, and then fail instead of running.
    pub fn fail_next_command_later(&self) {
        self.0.lock().fail_next_command = true;
    }

    /// Makes the driver refuse buffers beyond this total, without telling the device's budget.
    pub fn limit_memory(&self, memory_bytes: u64) {
        self.0.lock().memory_bytes = Some(memory_bytes);
    }

    /// The driver calls so far, releases aside.
    pub fn calls(&self) -> u64 {
        self.0.lock().calls
    }

    /// The buffers, queues, fences, kernels and host blocks that have not been released.
    pub fn live_objects(&self) -> u64 {
        self.0.lock().live_objects
    }

    /// The total size of the buffers that have not been released.
    pub fn buffer_bytes(&self) -> u64 {
        self.0.lock().buffer_bytes
    }

    /// Every breach of a backend's rules so far: unordered queues, early releases, bad ranges.
    pub fn violations(&self) -> Vec<String> {
        self.0.lock().hazards.found.clone()
    }

    fn call(&self, name: &'static str) -> Result<()> {
        let mut state = self.0.lock();
        let number = state.calls;
        state.calls += 1;
        match state.failing_call.take_if(|(failing, _)| *failing == number) {
            Some((_, kind)) => Err(Error::driver(kind, name, -1, "an injected failure")),
            None => Ok(()),
        }
    }

    fn new_object(&self) -> Object {
        let mut state = self.0.lock();
        state.live_objects += 1;
        state.last_id += 1;
        Object { id: state.last_id, sim: self.clone() }
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim").field("calls", &self.calls()).finish_non_exhaustive()
    }
}

/// Counts a driver object for as long as it lives.
struct Object {
    id: u64,
    sim: Sim,
}

impl Drop for Object {
    fn drop(&mut self) {
        self.sim.0.lock().live_objects -= 1;
    }
}

struct SimBackend(Sim, CpuBackend);

struct SimBuffer(Object);

struct SimHostMemory {
    memory: MmapRaw,
    _counted: Object,
}

struct SimFunction {
    inner: Box<dyn Function>,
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
        properties.alignment = 128;
        properties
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
        Ok(Box::new(queue::SimQueue::new(self.1.create_queue()?, self.0.new_object())))
    }

    fn create_host_memory(&self, len_bytes: usize) -> Result<Option<Box<dyn HostMemory>>> {
        self.0.call("create_host_memory")?;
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

impl HostMemory for SimHostMemory {
    fn as_mut_ptr(&self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }
}

impl Function for SimFunction {
    fn params(&self) -> Option<&[Param]> {
        self.inner.params()
    }
}
