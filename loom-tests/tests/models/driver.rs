//! A driver with no threads, for loom. It records what is queued, and checks that for hazards.

use std::any::Any;
use std::sync::Arc;

use loom::sync::Mutex;
use vaddr::backend::{Backend, BoundArg, Buffer, Fence, Function, Place, Queue};
use vaddr::{Addressing, Device, Grid, HostFunction, Param, Properties, RawHandle, Result};

use crate::hazards::{Clock, Hazards};

/// Its lock is loom's, so that other threads can run at every driver call.
#[derive(Clone)]
pub struct Driver(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    last_id: u64,
    hazards: Hazards,
    /// Each write in the order queued: the fill's byte, or [`KERNEL`].
    writes: Vec<(Place, u8)>,
}

/// What a launch writes.
pub const KERNEL: u8 = 0xff;

impl Driver {
    pub fn open(options: &str) -> (Self, Device) {
        let driver = Self(Arc::new(Mutex::new(State::default())));
        let spec = format!("model,{options}").parse().unwrap();
        (driver.clone(), Device::with_backend(&spec, Box::new(driver)).unwrap())
    }

    fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        action(&mut self.0.lock().unwrap())
    }

    fn object(&self) -> Object {
        let id = self.with(|state| {
            state.last_id += 1;
            state.last_id
        });
        Object { id, driver: self.clone() }
    }

    /// Queues a write, as the library or as foreign code under a pin.
    pub fn queue_write(&self, queue: RawHandle, place: Place, byte: u8) {
        self.with(|state| {
            state.hazards.command(queue.0, &[(place.buffer.0, true)]);
            state.writes.push((place, byte));
        });
    }

    /// A range holds one byte: the last that was written at its start.
    pub fn byte_at(&self, place: Place) -> u8 {
        self.with(|state| {
            state.writes.iter().rfind(|write| write.0 == place).map_or(0, |write| write.1)
        })
    }

    /// Whether something else was written where `byte` was, after it.
    pub fn was_overwritten(&self, byte: u8) -> bool {
        self.with(|state| {
            let position = state.writes.iter().position(|write| write.1 == byte).unwrap();
            state.writes[position + 1..].iter().any(|later| later.0 == state.writes[position].0)
        })
    }

    pub fn assert_no_hazard(&self) {
        assert_eq!(self.with(|state| state.hazards.found.clone()), [""; 0]);
    }
}

struct Object {
    id: u64,
    driver: Driver,
}

struct ModelBuffer(Object);

struct ModelKernel(Vec<Param>);

struct ModelFence(Clock, Driver);

// SAFETY: a transfer touches only its first byte, before it returns, and kernels never run.
unsafe impl Backend for Driver {
    fn properties(&self) -> Properties {
        Properties::new("model", Addressing::Pseudo)
    }

    fn create_buffer(&self, _: u64) -> Result<Box<dyn Buffer>> {
        let object = self.object();
        self.with(|state| state.hazards.create(object.id));
        Ok(Box::new(ModelBuffer(object)))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(self.object()))
    }

    fn host_function(&self, params: Vec<Param>, _: HostFunction) -> Result<Box<dyn Function>> {
        Ok(Box::new(ModelKernel(params)))
    }
}

impl Buffer for ModelBuffer {
    fn handle(&self) -> RawHandle {
        RawHandle(self.0.id)
    }
}

impl Drop for ModelBuffer {
    fn drop(&mut self) {
        self.0.driver.with(|state| state.hazards.release(self.0.id));
    }
}

impl Function for ModelKernel {
    fn params(&self) -> Option<&[Param]> {
        Some(&self.0)
    }
}

/// Work ends only when it is waited for, which is the hardest case.
impl Fence for ModelFence {
    fn is_done(&self) -> Result<bool> {
        Ok(false)
    }

    fn wait(&self) -> Result<()> {
        self.1.with(|state| state.hazards.host_saw(&self.0));
        Ok(())
    }
}

impl Queue for Object {
    fn handle(&self) -> RawHandle {
        RawHandle(self.id)
    }

    unsafe fn write(&self, dst: Place, src: *const u8, _: usize) -> Result<Arc<dyn Fence>> {
        // SAFETY: no range is empty.
        self.driver.queue_write(self.handle(), dst, unsafe { *src });
        self.mark()
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, _: usize) -> Result<Arc<dyn Fence>> {
        self.driver.with(|state| state.hazards.command(self.id, &[(src.buffer.0, false)]));
        // SAFETY: no range is empty.
        unsafe { *dst = self.driver.byte_at(src) };
        self.mark()
    }

    unsafe fn fill(&self, dst: Place, pattern: &[u8], _: u64) -> Result<()> {
        self.driver.queue_write(self.handle(), dst, pattern[0]);
        Ok(())
    }

    unsafe fn copy(&self, dst: Place, src: Place, _: u64) -> Result<()> {
        let buffers = [(dst.buffer.0, true), (src.buffer.0, false)];
        let byte = self.driver.byte_at(src);
        self.driver.with(|state| {
            state.hazards.command(self.id, &buffers);
            state.writes.push((dst, byte));
        });
        Ok(())
    }

    unsafe fn launch(&self, _: &dyn Function, _: &Grid, args: &[BoundArg<'_>]) -> Result<()> {
        let [BoundArg::Pointer { place, .. }] = args else {
            unreachable!("kernels take one pointer")
        };
        self.driver.queue_write(self.handle(), *place, KERNEL);
        Ok(())
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        let clock = self.driver.with(|state| state.hazards.mark(self.id));
        Ok(Arc::new(ModelFence(clock, self.driver.clone())))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        let ModelFence(clock, _) = (&**fence as &dyn Any).downcast_ref().unwrap();
        self.driver.with(|state| state.hazards.queue_waits(self.id, clock));
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        self.mark()?.wait()
    }

    fn take_failure(&self) -> Result<()> {
        Ok(())
    }
}
