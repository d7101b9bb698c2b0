//! A device in virtual time. It holds no bytes, and only works out when each command would end.
//!
//! The device has one engine for kernels and a link in each direction, and each does one command at a time. The host takes
//! time to wait, to create and release buffers, to lock pages, and to transfer ordinary memory. Several devices can share one clock.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use vaddr::backend::{
    Backend, BoundArg, Buffer, Capabilities, Fence, Function, HostMemory, Place, Queue, Sharing,
};
use vaddr::{
    Addressing, Device, Error, Grid, HostFunction, KernelSupport, Param, Properties, RawHandle,
    Result,
};

/// How many times as fast as its link the device copies. It does so on the engine for kernels.
const COPY_SPEED: f64 = 16.0;

/// How many times as long as its transfer it takes to lock memory, and to transfer it if it is not locked. The caller waits for both.
const LOCKING_COST: f64 = 4.0;
const ORDINARY_COST: f64 = 2.2;

/// Creating or releasing a buffer takes as long as a transfer of this many bytes. The tensors here are small, and so is this.
const BUFFER_BYTES: f64 = 32_768.0;

/// A kernel or a fill takes one unit of time for each byte that it names.
#[derive(Clone)]
pub struct Timed(Arc<Mutex<State>>, usize);

#[derive(Clone, Copy)]
enum Engine {
    Kernels,
    ToDevice,
    ToHost,
}

struct Command {
    /// Counted through all devices.
    engine: Option<usize>,
    duration: f64,
    queued_at: f64,
    /// The command before it in its queue, and one that it waits for.
    after: [Option<usize>; 2],
    end: Option<f64>,
}

#[derive(Default)]
struct State {
    link_time_per_byte: f64,
    host_time: f64,
    commands: Vec<Command>,
    /// Each queue's commands that have not started.
    waiting: Vec<VecDeque<usize>>,
    engines_free_at: Vec<f64>,
    /// The commands that each engine has been given.
    engine_bytes: Vec<u64>,
    handles: u64,
    locked: rangemap::RangeSet<usize>,
}

impl State {
    /// Starts the command that can start first, unless that is after `limit`.
    fn start_next(&mut self, limit: f64) -> Option<()> {
        let start_of = |command: &Command| {
            let free_at = command.engine.map_or(0.0, |it| self.engines_free_at[it]);
            let mut earlier = command.after.iter().flatten();
            let ready_at = earlier
                .try_fold(command.queued_at, |time, &id| Some(time.max(self.commands[id].end?)))?;
            Some((ready_at.max(free_at), ready_at))
        };
        let heads = self.waiting.iter().enumerate();
        let starts = heads
            .filter_map(|(queue, ids)| Some((start_of(&self.commands[*ids.front()?])?, queue)));
        let ((start, _), queue) = starts.min_by(|a, b| a.partial_cmp(b).unwrap())?;
        (start <= limit).then(|| {
            let command = &mut self.commands[self.waiting[queue].pop_front().unwrap()];
            command.end = Some(start + command.duration);
            if let Some(engine) = command.engine {
                self.engines_free_at[engine] = start + command.duration;
            }
        })
    }
}

impl Timed {
    pub fn new(link_time_per_byte: f64) -> Self {
        Self(Arc::new(Mutex::new(State { link_time_per_byte, ..State::default() })), 0).another()
    }

    /// A device with engines of its own, on the same clock.
    pub fn another(&self) -> Self {
        let mut state = self.lock();
        state.engines_free_at.extend([0.0; 3]);
        state.engine_bytes.extend([0; 3]);
        Self(self.0.clone(), state.engine_bytes.len() - 3)
    }

    #[allow(dead_code, reason = "only collectives need it")]
    pub fn sent_bytes(&self) -> u64 {
        self.lock().engine_bytes[self.1 + Engine::ToHost as usize]
    }

    pub fn open(&self, options: &str) -> Device {
        Device::with_backend(&format!("timed,{options}").parse().unwrap(), Box::new(self.clone()))
            .unwrap()
    }

    pub fn now(&self) -> f64 {
        self.lock().host_time
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Has the host spend as long as the link would on `len_bytes`.
    fn spend(&self, len_bytes: f64) {
        let mut state = self.lock();
        state.host_time += len_bytes * state.link_time_per_byte;
    }

    /// A buffer that costs as much as `cost_bytes` to create, and again to release.
    fn handle(&self, cost_bytes: f64) -> Result<Box<dyn Buffer>> {
        self.spend(cost_bytes);
        let mut state = self.lock();
        state.handles += 1;
        Ok(Box::new(Handle(state.handles, self.clone(), cost_bytes)))
    }
}

struct Handle(u64, Timed, f64);

struct Locked(Timed, memmap2::MmapRaw);

struct Signature(Vec<Param>);

struct End(Timed, usize);

struct TimedQueue {
    device: Timed,
    number: usize,
    submission: Mutex<u64>,
    /// Each command's submission and id.
    queued: Mutex<Vec<(u64, usize)>>,
    /// The submission that is being timed, and those commands whose times have not been taken.
    timed: Mutex<(u64, VecDeque<(u64, usize)>)>,
}

// SAFETY: no command touches memory.
unsafe impl Backend for Timed {
    fn properties(&self) -> Properties {
        let mut properties = Properties::new("timed", Addressing::Pseudo);
        properties.kernels = KernelSupport::Host;
        properties
    }

    fn capabilities(&self) -> Capabilities {
        let mut allowed = Capabilities::default();
        (allowed.sharing, allowed.numbered_submissions) = (Sharing::SubBuffers, true);
        allowed.foreign_fences = true;
        allowed
    }

    fn create_buffer(&self, _: u64) -> Result<Box<dyn Buffer>> {
        self.handle(BUFFER_BYTES)
    }

    fn create_host_memory(&self, len_bytes: usize) -> Result<Option<Box<dyn HostMemory>>> {
        self.spend(BUFFER_BYTES + len_bytes as f64 * LOCKING_COST);
        let locked = Locked(self.clone(), memmap2::MmapMut::map_anon(len_bytes).unwrap().into());
        self.lock().locked.insert(locked.addresses());
        Ok(Some(Box::new(locked)))
    }

    unsafe fn create_sub_buffer(&self, _: RawHandle, _: Range<u64>) -> Result<Box<dyn Buffer>> {
        self.handle(0.0)
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        let waiting = &mut self.lock().waiting;
        waiting.push(VecDeque::new());
        let (submission, queued, timed) = Default::default();
        Ok(Box::new(TimedQueue {
            device: self.clone(),
            number: waiting.len() - 1,
            submission,
            queued,
            timed,
        }))
    }

    fn host_function(&self, params: Vec<Param>, _: HostFunction) -> Result<Box<dyn Function>> {
        Ok(Box::new(Signature(params)))
    }
}

impl Buffer for Handle {
    fn handle(&self) -> RawHandle {
        RawHandle(self.0)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.1.spend(self.2);
    }
}

impl Locked {
    fn addresses(&self) -> Range<usize> {
        self.1.as_ptr().addr()..self.1.as_ptr().addr() + self.1.len()
    }
}

impl HostMemory for Locked {
    fn as_mut_ptr(&self) -> *mut u8 {
        self.1.as_mut_ptr()
    }

    fn is_initialised(&self) -> bool {
        true
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        self.0.spend(BUFFER_BYTES);
        self.0.lock().locked.remove(self.addresses());
    }
}

impl Function for Signature {
    fn params(&self) -> Option<&[Param]> {
        Some(&self.0)
    }
}

impl Fence for End {
    fn is_done(&self) -> Result<bool> {
        let mut state = self.0.lock();
        let now = state.host_time;
        while state.start_next(now).is_some() {}
        Ok(state.commands[self.1].end.is_some_and(|end| end <= now))
    }

    fn wait(&self) -> Result<()> {
        let mut state = self.0.lock();
        loop {
            if let Some(end) = state.commands[self.1].end {
                state.host_time = state.host_time.max(end);
                return Ok(());
            }
            state.start_next(f64::INFINITY).expect("the queues wait for each other");
        }
    }
}

impl TimedQueue {
    fn push(
        &self,
        engine: Option<Engine>,
        (len_bytes, cost): (u64, f64),
        awaited: Option<usize>,
    ) -> Arc<dyn Fence> {
        let (mut state, mut queued) = (self.device.lock(), self.queued.lock().unwrap());
        let is_link = matches!(engine, Some(Engine::ToDevice | Engine::ToHost));
        let duration =
            cost * len_bytes as f64 * if is_link { state.link_time_per_byte } else { 1.0 };
        let (id, queued_at) = (state.commands.len(), state.host_time);
        let after = [queued.last().map(|last| last.1), awaited];
        let engine = engine.map(|engine| self.device.1 + engine as usize);
        engine.iter().for_each(|&engine| state.engine_bytes[engine] += len_bytes);
        state.commands.push(Command { engine, duration, queued_at, after, end: None });
        state.waiting[self.number].push_back(id);
        let (submission, mut timed) =
            (*self.submission.lock().unwrap(), self.timed.lock().unwrap());
        queued.push((submission, id));
        if timed.0 == submission && engine.is_some() {
            timed.1.push_back((submission, id));
        }
        Arc::new(End(self.device.clone(), id))
    }

    fn run(&self, len_bytes: u64) -> Result<()> {
        self.push(Some(Engine::Kernels), (len_bytes, 1.0), None);
        Ok(())
    }

    fn transfer(
        &self,
        engine: Engine,
        host: *const u8,
        len_bytes: usize,
    ) -> Result<Arc<dyn Fence>> {
        if self.device.lock().locked.contains(&host.addr()) {
            return Ok(self.push(Some(engine), (len_bytes as u64, 1.0), None));
        }
        let fence = self.push(Some(engine), (len_bytes as u64, ORDINARY_COST), None);
        fence.wait().map(|()| fence)
    }
}

impl Queue for TimedQueue {
    unsafe fn write(&self, _: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        self.transfer(Engine::ToDevice, src, len_bytes)
    }

    unsafe fn read(&self, dst: *mut u8, _: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        self.transfer(Engine::ToHost, dst, len_bytes)
    }

    unsafe fn fill(&self, _: Place, _: &[u8], len_bytes: u64) -> Result<()> {
        self.run(len_bytes)
    }

    unsafe fn copy(&self, _: Place, _: Place, len_bytes: u64) -> Result<()> {
        let time_per_byte = self.device.lock().link_time_per_byte / COPY_SPEED;
        self.run((len_bytes as f64 * time_per_byte) as u64)
    }

    unsafe fn launch(&self, _: &dyn Function, _: &Grid, args: &[BoundArg<'_>]) -> Result<()> {
        let named = |arg: &BoundArg<'_>| match arg {
            BoundArg::Pointer { len_bytes, .. } => *len_bytes,
            _ => 0,
        };
        self.run(args.iter().map(named).sum())
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        Ok(self.push(None, (0, 1.0), None))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        let End(_, id) = (&**fence as &dyn Any).downcast_ref().unwrap();
        self.push(None, (0, 1.0), Some(*id));
        Ok(())
    }

    fn wait_for_foreign(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.wait_for(fence)
    }

    fn begin_submission(&self, number: u64) {
        *self.submission.lock().unwrap() = number;
    }

    fn time_submission(&self) -> bool {
        self.timed.lock().unwrap().0 = *self.submission.lock().unwrap();
        true
    }

    fn take_times(&self, report: &mut dyn FnMut(u64, Range<u64>)) {
        let (state, mut timed) = (self.device.lock(), self.timed.lock().unwrap());
        while let Some(&(submission, id)) = timed.1.front()
            && let Command { duration, end: Some(end), .. } = state.commands[id]
            && end <= state.host_time
        {
            report(submission, (end - duration) as u64..end as u64);
            timed.1.pop_front();
        }
    }

    fn fence_after(&self, number: u64) -> Result<Option<Arc<dyn Fence>>> {
        let queued = self.queued.lock().unwrap();
        let last = queued[..queued.partition_point(|it| it.0 <= number)].last();
        Ok(last.map(|last| Arc::new(End(self.device.clone(), last.1)) as _))
    }

    fn take_failures(&self, _: &mut dyn FnMut(Option<u64>, Error)) -> Result<()> {
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        self.mark()?.wait()
    }
}
