//! A device in virtual time. It holds no bytes, and only works out when each command would end.
//!
//! The device has one engine for kernels and a link in each direction, and each does one command at a time. The host takes no
//! time except to wait. Creating a buffer takes none either. Several devices can share one clock.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use vaddr::backend::{
    Backend, BoundArg, Buffer, Capabilities, Fence, Function, Place, Queue, Sharing,
};
use vaddr::{
    Addressing, Device, Error, Grid, HostFunction, KernelSupport, Param, Properties, RawHandle,
    Result,
};

/// How many times as fast as its link the device copies. It does so on the engine for kernels.
const COPY_SPEED: f64 = 16.0;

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

    fn handle(&self) -> Result<Box<dyn Buffer>> {
        let mut state = self.lock();
        state.handles += 1;
        Ok(Box::new(Handle(state.handles)))
    }
}

struct Handle(u64);

struct Signature(Vec<Param>);

struct End(Timed, usize);

struct TimedQueue {
    device: Timed,
    number: usize,
    submission: Mutex<u64>,
    /// Each command's submission and id.
    queued: Mutex<Vec<(u64, usize)>>,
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
        self.handle()
    }

    unsafe fn create_sub_buffer(&self, _: RawHandle, _: Range<u64>) -> Result<Box<dyn Buffer>> {
        self.handle()
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        let waiting = &mut self.lock().waiting;
        waiting.push(VecDeque::new());
        let (submission, queued) = Default::default();
        Ok(Box::new(TimedQueue {
            device: self.clone(),
            number: waiting.len() - 1,
            submission,
            queued,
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
        len_bytes: u64,
        awaited: Option<usize>,
    ) -> Arc<dyn Fence> {
        let (mut state, mut queued) = (self.device.lock(), self.queued.lock().unwrap());
        let is_link = matches!(engine, Some(Engine::ToDevice | Engine::ToHost));
        let duration = len_bytes as f64 * if is_link { state.link_time_per_byte } else { 1.0 };
        let (id, queued_at) = (state.commands.len(), state.host_time);
        let after = [queued.last().map(|last| last.1), awaited];
        let engine = engine.map(|engine| self.device.1 + engine as usize);
        engine.iter().for_each(|&engine| state.engine_bytes[engine] += len_bytes);
        state.commands.push(Command { engine, duration, queued_at, after, end: None });
        state.waiting[self.number].push_back(id);
        queued.push((*self.submission.lock().unwrap(), id));
        Arc::new(End(self.device.clone(), id))
    }

    fn run(&self, len_bytes: u64) -> Result<()> {
        self.push(Some(Engine::Kernels), len_bytes, None);
        Ok(())
    }
}

impl Queue for TimedQueue {
    unsafe fn write(&self, _: Place, _: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        Ok(self.push(Some(Engine::ToDevice), len_bytes as u64, None))
    }

    unsafe fn read(&self, _: *mut u8, _: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        Ok(self.push(Some(Engine::ToHost), len_bytes as u64, None))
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
        Ok(self.push(None, 0, None))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        let End(_, id) = (&**fence as &dyn Any).downcast_ref().unwrap();
        self.push(None, 0, Some(*id));
        Ok(())
    }

    fn wait_for_foreign(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.wait_for(fence)
    }

    fn begin_submission(&self, number: u64) {
        *self.submission.lock().unwrap() = number;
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
