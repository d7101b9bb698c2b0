//! The simulated device's queues: each command is counted, checked, and passed to a CPU queue.

use std::any::Any;
use std::sync::Arc;

use vaddr::backend::{Backend, BoundArg, Fence, Function, Place, Queue};
use vaddr::{CpuBackend, Error, ErrorKind, Grid, HostFunction, RawHandle, Result};

use super::hazards::Clock;
use super::{Object, Sim, SimFunction};

pub(super) struct SimQueue {
    inner: Box<dyn Queue>,
    object: Object,
}

struct SimFence {
    inner: Arc<dyn Fence>,
    clock: Clock,
    object: Object,
}

/// A place, the bytes used there, and whether they are written.
type Range = (Place, u64, bool);

impl SimQueue {
    pub fn new(inner: Box<dyn Queue>, object: Object) -> Self {
        Self { inner, object }
    }

    fn sim(&self) -> &Sim {
        &self.object.sim
    }

    fn require(&self, holds: bool, rule: &str) -> Result<()> {
        if !holds {
            self.sim().0.lock().hazards.found.push(format!("broken rule: {rule}"));
            return Err(Error::new(ErrorKind::Driver, rule));
        }
        Ok(())
    }

    /// Accepts a command, and returns its ranges as places of the CPU backend.
    fn accept(&self, name: &'static str, ranges: &[Range]) -> Result<Vec<Place>> {
        self.sim().call(name)?;
        let mut state = self.sim().0.lock();
        let on_host = |&(place, len_bytes, _): &Range| {
            let memory = state.buffers.get(&place.buffer.0)?;
            let fits = place.offset.checked_add(len_bytes)? <= memory.len() as u64;
            fits.then(|| Place { buffer: RawHandle::from_ptr(memory.as_mut_ptr()), ..place })
        };
        let places: Option<Vec<Place>> = ranges.iter().map(on_host).collect();
        let buffers: Vec<_> =
            ranges.iter().map(|&(place, _, writes)| (place.buffer.0, writes)).collect();
        state.hazards.command(self.object.id, &buffers);
        drop(state);
        self.require(places.is_some(), "a range lies within a live buffer")?;
        Ok(places.unwrap_or_default())
    }

    /// Runs `command`, or queues a failure in its place if one was asked for.
    fn unless_doomed(&self, command: impl FnOnce() -> Result<()>) -> Result<()> {
        if !std::mem::take(&mut self.sim().0.lock().fail_next_command) {
            return command();
        }
        let fail =
            HostFunction::new(|_, _| Err(Error::new(ErrorKind::Execution, "an injected failure")));
        let kernel = CpuBackend::default().host_function(Vec::new(), fail)?;
        // SAFETY: the kernel takes no arguments and touches no memory.
        unsafe { self.inner.launch(&*kernel, &1.into(), &[]) }
    }

    fn fence(&self, inner: Arc<dyn Fence>) -> Arc<dyn Fence> {
        let clock = self.sim().0.lock().hazards.mark(self.object.id);
        Arc::new(SimFence { inner, clock, object: self.sim().new_object() })
    }
}

impl Queue for SimQueue {
    fn handle(&self) -> RawHandle {
        RawHandle(self.object.id)
    }

    unsafe fn write(&self, dst: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        self.require(len_bytes > 0, "a write is not empty")?;
        let places = self.accept("write", &[(dst, len_bytes as u64, true)])?;
        // SAFETY: `accept` checked the device's range, and the caller vouches for the host's.
        self.unless_doomed(|| unsafe { self.inner.write(places[0], src, len_bytes) }.map(drop))?;
        Ok(self.fence(self.inner.mark()?))
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        self.require(len_bytes > 0, "a read is not empty")?;
        let places = self.accept("read", &[(src, len_bytes as u64, false)])?;
        // SAFETY: `accept` checked the device's range, and the caller vouches for the host's.
        self.unless_doomed(|| unsafe { self.inner.read(dst, places[0], len_bytes) }.map(drop))?;
        Ok(self.fence(self.inner.mark()?))
    }

    unsafe fn fill(&self, dst: Place, pattern: &[u8], len_bytes: u64) -> Result<()> {
        let period = pattern.len() as u64;
        self.require(
            period.is_power_of_two() && period <= 128,
            "a pattern has a size that OpenCL allows",
        )?;
        self.require(
            len_bytes > 0 && (dst.offset | len_bytes).is_multiple_of(period),
            "a pattern divides its range",
        )?;
        let places = self.accept("fill", &[(dst, len_bytes, true)])?;
        // SAFETY: the range and the pattern were checked above.
        self.unless_doomed(|| unsafe { self.inner.fill(places[0], pattern, len_bytes) })
    }

    unsafe fn copy(&self, dst: Place, src: Place, len_bytes: u64) -> Result<()> {
        let disjoint = dst.buffer != src.buffer || dst.offset.abs_diff(src.offset) >= len_bytes;
        self.require(len_bytes > 0 && disjoint, "a copy is not empty and does not overlap")?;
        let places = self.accept("copy", &[(dst, len_bytes, true), (src, len_bytes, false)])?;
        // SAFETY: `accept` checked both ranges.
        self.unless_doomed(|| unsafe { self.inner.copy(places[0], places[1], len_bytes) })
    }

    unsafe fn launch(
        &self,
        kernel: &dyn Function,
        grid: &Grid,
        args: &[BoundArg<'_>],
    ) -> Result<()> {
        self.require(grid.items() > 0, "a grid is not empty")?;
        let kernel: &SimFunction =
            (kernel as &dyn Any).downcast_ref().expect("a kernel of this backend");
        let range = |arg: &BoundArg<'_>| match *arg {
            BoundArg::Pointer { place, len_bytes, access, .. } => {
                Some((place, len_bytes, access.writes()))
            }
            _ => None,
        };
        let ranges: Vec<Range> = args.iter().filter_map(range).collect();
        let mut places = self.accept("launch", &ranges)?.into_iter();
        let mut args = args.to_vec();
        for arg in &mut args {
            if let BoundArg::Pointer { place, .. } = arg {
                *place = places.next().expect("one for each pointer");
            }
        }
        // SAFETY: `accept` checked the ranges, and the caller vouches for the kernel.
        self.unless_doomed(|| unsafe { self.inner.launch(&*kernel.inner, grid, &args) })
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        self.sim().call("mark")?;
        Ok(self.fence(self.inner.mark()?))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.sim().call("wait_for")?;
        let fence: &SimFence =
            (&**fence as &dyn Any).downcast_ref().expect("a fence of this backend");
        self.sim().0.lock().hazards.queue_waits(self.object.id, &fence.clock);
        self.inner.wait_for(&fence.inner)
    }

    fn finish(&self) -> Result<()> {
        let clock = self.sim().0.lock().hazards.mark(self.object.id);
        self.inner.finish()?;
        self.sim().0.lock().hazards.host_saw(&clock);
        self.sim().call("finish")
    }

    fn take_failure(&self) -> Result<()> {
        self.sim().call("take_failure")?;
        self.inner.take_failure()
    }

    fn runs_on_this_thread(&self) -> bool {
        self.inner.runs_on_this_thread()
    }
}

impl Fence for SimFence {
    fn is_done(&self) -> Result<bool> {
        self.object.sim.call("is_done")?;
        let done = self.inner.is_done()?;
        if done {
            self.object.sim.0.lock().hazards.host_saw(&self.clock);
        }
        Ok(done)
    }

    fn wait(&self) -> Result<()> {
        self.inner.wait()?;
        self.object.sim.0.lock().hazards.host_saw(&self.clock);
        self.object.sim.call("wait")
    }
}
