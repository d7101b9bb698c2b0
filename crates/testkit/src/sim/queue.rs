//! The simulated device's queues: each command is counted, checked, and passed to a CPU queue.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use vaddr::backend::{Backend, BoundArg, Callback, Fence, Function, Place, Queue};
use vaddr::{CpuBackend, Error, ErrorKind, Grid, HostFunction, Param, RawHandle, Result};

use super::driver::{Object, Sim};
use super::hazards::Clock;

pub(super) struct SimFunction {
    pub inner: Box<dyn Function>,
    pub _counted: Object,
}

impl Function for SimFunction {
    fn params(&self) -> Option<&[Param]> {
        self.inner.params()
    }
}

pub(super) struct SimQueue {
    inner: Box<dyn Queue>,
    /// For each submission that the host has not seen end, the clock at the end of the submission before it.
    starts: Mutex<VecDeque<(u64, Clock)>>,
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
        Self { inner, starts: Mutex::default(), object }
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
        let locate = |&(place, len_bytes, writes): &Range| {
            let whole =
                || Some((place.buffer.0, 0..state.buffers.get(&place.buffer.0)?.len() as u64));
            let (buffer, bytes) = state.sub_buffers.get(&place.buffer.0).cloned().or_else(whole)?;
            let (memory, offset) =
                (state.buffers.get(&buffer)?, bytes.start.checked_add(place.offset)?);
            let on_host = Place { buffer: RawHandle::from_ptr(memory.as_mut_ptr()), offset };
            (offset.checked_add(len_bytes)? <= bytes.end)
                .then_some((on_host, (buffer, bytes, writes)))
        };
        let located: Option<(Vec<Place>, Vec<_>)> = ranges.iter().map(locate).collect();
        let (places, operands) = located.unzip();
        state.hazards.command(self.object.id, &operands.unwrap_or_default());
        drop(state);
        self.require(places.is_some(), "a range lies within a live buffer")?;
        Ok(places.unwrap_or_default())
    }

    /// Runs `command`, or queues a failure in its place if one was asked for.
    fn unless_doomed(&self, command: impl FnOnce() -> Result<()>) -> Result<()> {
        if !std::mem::take(&mut self.sim().0.lock().fail_next_command) {
            return command();
        }
        self.run(HostFunction::new(|_, _| {
            Err(Error::new(ErrorKind::Execution, "an injected failure"))
        }))
    }

    fn run(&self, function: HostFunction) -> Result<()> {
        let kernel = CpuBackend::default().host_function(Vec::new(), function)?;
        // SAFETY: the kernel takes no arguments and touches no memory.
        unsafe { self.inner.launch(&*kernel, &1.into(), &[]) }
    }

    /// Queues the time that a transfer spends on the link.
    fn occupy_link(&self, direction: usize, len_bytes: usize) -> Result<()> {
        let state = self.sim().0.lock();
        let (Some(rate), link) = (state.link_bytes_per_second, state.link.clone()) else {
            return Ok(());
        };
        drop(state);
        self.run(HostFunction::new(move |_, _| {
            let _turn = link[direction].lock();
            std::thread::sleep(Duration::from_secs_f64(len_bytes as f64 / rate as f64));
            Ok(())
        }))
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
        self.occupy_link(0, len_bytes)?;
        // SAFETY: `accept` checked the device's range, and the caller vouches for the host's.
        self.unless_doomed(|| unsafe { self.inner.write(places[0], src, len_bytes) }.map(drop))?;
        Ok(self.fence(self.inner.mark()?))
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        self.require(len_bytes > 0, "a read is not empty")?;
        let places = self.accept("read", &[(src, len_bytes as u64, false)])?;
        self.occupy_link(1, len_bytes)?;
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

    fn call(&self, callback: &Callback) -> Result<()> {
        self.sim().call("call")?;
        self.inner.call(callback)
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.sim().call("wait_for")?;
        let fence: &SimFence =
            (&**fence as &dyn Any).downcast_ref().expect("a fence of this backend");
        self.sim().0.lock().hazards.queue_waits(self.object.id, &fence.clock);
        self.inner.wait_for(&fence.inner)
    }

    fn wait_for_foreign(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.sim().call("wait_for_foreign")?;
        let simulated = (&**fence as &dyn Any).downcast_ref::<SimFence>();
        if let Some(own) = simulated.filter(|fence| Arc::ptr_eq(&fence.object.sim.0, &self.sim().0))
        {
            self.sim().0.lock().hazards.queue_waits(self.object.id, &own.clock);
            return self.inner.wait_for(&own.inner);
        }
        self.inner.wait_for(fence)
    }

    fn begin_submission(&self, number: u64) {
        let (mut starts, hazards) = (self.starts.lock(), &self.sim().0.lock().hazards);
        while starts.get(1).is_some_and(|(_, clock)| hazards.has_ended(clock)) {
            starts.pop_front();
        }
        starts.push_back((number, hazards.mark(self.object.id)));
        self.inner.begin_submission(number);
    }

    fn time_submission(&self) -> bool {
        self.inner.time_submission()
    }

    fn take_times(&self, report: &mut dyn FnMut(u64, std::ops::Range<u64>)) {
        self.inner.take_times(report);
    }

    fn fence_after(&self, number: u64) -> Result<Option<Arc<dyn Fence>>> {
        let starts = self.starts.lock();
        let next = starts.get(starts.partition_point(|start| start.0 <= number));
        let clock = next.map_or_else(
            || self.sim().0.lock().hazards.mark(self.object.id),
            |next| next.1.clone(),
        );
        let fence =
            |inner| Arc::new(SimFence { inner, clock, object: self.sim().new_object() }) as _;
        Ok(self.inner.fence_after(number)?.map(fence))
    }

    fn take_failures(&self, report: &mut dyn FnMut(Option<u64>, Error)) -> Result<()> {
        self.sim().call("take_failures")?;
        self.inner.take_failures(report)
    }

    fn finish(&self) -> Result<()> {
        let clock = self.sim().0.lock().hazards.mark(self.object.id);
        self.inner.finish()?;
        self.sim().0.lock().hazards.host_saw(&clock);
        self.sim().call("finish")
    }

    fn runs_on_this_thread(&self) -> bool {
        self.inner.runs_on_this_thread()
    }
}

impl Drop for SimQueue {
    fn drop(&mut self) {
        self.sim().0.lock().hazards.release_queue(self.object.id);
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
