//! A driver with no threads, for loom. It records what is queued, and checks that for hazards.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use loom::sync::Mutex;
use vaddr::backend::{
    Adopted, Analysis, Backend, BoundArg, Buffer, Capabilities, Fence, Function, HostMemory, Place,
    Queue, Sharing, Sparse,
};
use vaddr::{
    Addressing, Device, Error, ErrorKind, External, Grid, HostFunction, Param, Properties,
    RawHandle, Result,
};

use crate::hazards::{Clock, Hazards};

/// The kinds of backend that the library orders in different ways.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Pseudo-pointers, and none of the optional calls.
    Plain,
    /// Pseudo-pointers, sub-buffers and numbered submissions.
    OpenCl,
    /// Real pointers, transfers outside the lock, and direct copies between devices.
    Cuda,
    /// Real pointers, and pages that can be released.
    Cpu,
}

impl Kind {
    fn is_real(self) -> bool {
        matches!(self, Self::Cuda | Self::Cpu)
    }
}

/// Its lock is loom's, so that other threads can run at every driver call.
#[derive(Clone)]
pub struct Driver(Arc<Mutex<State>>, Kind);

/// A byte of a whole buffer.
type Byte = (u64, u64);

#[derive(Default)]
struct State {
    last_id: u64,
    hazards: Hazards,
    /// The whole buffer and the bytes that each handle stands for.
    buffers: HashMap<u64, (u64, Range<u64>)>,
    /// Each write in the order queued: the fill's byte, or [`KERNEL`].
    writes: Vec<(Byte, u8)>,
    /// Each command's queue and submission, and what has ended once it has.
    commands: Vec<(u64, u64, Clock)>,
    failed: Vec<(u64, u64, Clock)>,
    fails_next_write: bool,
    fails_next_read: bool,
    completes: bool,
    spills: bool,
    waits: usize,
    /// The fences that queues wait for and that are not the driver's.
    foreign_fences: Vec<Arc<dyn Fence>>,
    next_analysis: Option<&'static Analysis>,
}

const PAGE_BYTES: u64 = 1024;

/// The byte that a launch writes.
pub const KERNEL: u8 = 0xff;

/// A handle of the caller's own buffer.
pub const EXTERNAL: RawHandle = RawHandle(1 << 40);

impl Driver {
    pub fn new(kind: Kind) -> Self {
        Self(Arc::new(Mutex::new(State::default())), kind)
    }

    pub fn open(&self, options: &str) -> Device {
        self.with(|state| state.spills |= options.contains("spill=on"));
        Device::with_backend(&format!("model,{options}").parse().unwrap(), Box::new(self.clone()))
            .unwrap()
    }

    fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        action(&mut self.0.lock().unwrap())
    }

    /// Makes work end as soon as it is asked about. Otherwise it ends only when it is waited for.
    pub fn complete_when_polled(&self) {
        self.with(|state| state.completes = true);
    }

    /// Makes the next write be accepted, and then fail instead of running.
    pub fn fail_next_write(&self) {
        self.with(|state| state.fails_next_write = true);
    }

    /// The same for the next copy to the host.
    pub fn fail_next_read(&self) {
        self.with(|state| state.fails_next_read = true);
    }

    /// Gives the next host kernel an analysis, as if it had been compiled from that source.
    pub fn analyse_next_kernel(&self, analysis: &'static Analysis) {
        self.with(|state| state.next_analysis = Some(analysis));
    }

    /// Queues a write of ten bytes, as foreign code does under a pin.
    pub fn queue_write(&self, queue: RawHandle, place: Place, byte: u8) {
        self.command((queue.0, u64::MAX), None, Some(place), 10, Some(byte));
    }

    /// Copies a range's byte, or with `byte` writes that, and returns it. A range holds one byte: the last that
    /// was written at its start.
    fn command(
        &self,
        (queue, submission): (u64, u64),
        src: Option<Place>,
        dst: Option<Place>,
        len_bytes: u64,
        byte: Option<u8>,
    ) -> u8 {
        self.with(|state| {
            let locate = |place: Place| {
                // A buffer that has been released is left for `hazards` to report.
                let (buffer, bytes) =
                    state.buffers.get(&place.buffer.0).cloned().unwrap_or((0, 0..0));
                let start = bytes.start + place.offset;
                ((buffer, start), if self.1.is_real() { start..start + len_bytes } else { bytes })
            };
            let (src, dst) = (src.map(locate), dst.map(locate));
            let operands = [(src.clone(), false), (dst.clone(), true)];
            let operands = operands
                .into_iter()
                .filter_map(|(it, writes)| it.map(|(at, bytes)| (at.0, bytes, writes)));
            state.hazards.command(queue, &operands.collect::<Vec<_>>());
            let command = (queue, submission, state.hazards.mark(queue));
            let mut found = src
                .and_then(|(at, _)| state.writes.iter().rfind(|write| write.0 == at))
                .map_or(0, |write| write.1);
            match dst {
                Some(_) if std::mem::take(&mut state.fails_next_write) => {
                    state.failed.push(command.clone())
                }
                None if std::mem::take(&mut state.fails_next_read) => {
                    state.failed.push(command.clone());
                    found = 0;
                }
                _ => state.writes.extend(dst.map(|(at, _)| (at, byte.unwrap_or(found)))),
            }
            state.commands.push(command);
            found
        })
    }

    /// Whether something else was written where `byte` was, after it.
    pub fn was_overwritten(&self, byte: u8) -> bool {
        self.with(|state| {
            let position = state.writes.iter().position(|write| write.1 == byte).unwrap();
            state.writes[position + 1..].iter().any(|later| later.0 == state.writes[position].0)
        })
    }

    /// How many commands have written `byte`.
    pub fn writes_of(&self, byte: u8) -> usize {
        self.with(|state| state.writes.iter().filter(|write| write.1 == byte).count())
    }

    /// The queue of the first command.
    pub fn first_to_run(&self) -> RawHandle {
        self.with(|state| RawHandle(state.commands[0].0))
    }

    /// How often a queue has been made to wait for another.
    pub fn waits(&self) -> usize {
        self.with(|state| state.waits)
    }

    /// The queues have no threads, so a model waits for these in their place.
    pub fn take_foreign_fences(&self) -> Vec<Arc<dyn Fence>> {
        self.with(|state| std::mem::take(&mut state.foreign_fences))
    }

    pub fn assert_no_hazard(&self) {
        assert_eq!(self.with(|state| state.hazards.found.clone()), [""; 0]);
    }

    /// A whole buffer, or these bytes of another. The handles are far apart, so that they serve as real pointers.
    fn buffer(&self, parent: Option<u64>, bytes: Range<u64>) -> ModelBuffer {
        let id = self.with(|state| {
            state.last_id += 1 << 20;
            state.buffers.insert(state.last_id, (parent.unwrap_or(state.last_id), bytes));
            state.hazards.create(state.last_id);
            state.last_id
        });
        ModelBuffer(id, self.clone())
    }

    fn fence(&self, clock: Clock) -> Arc<dyn Fence> {
        Arc::new(ModelFence(clock, self.clone()))
    }
}

struct ModelBuffer(u64, Driver);

/// A buffer stands for it, so that transfers through it are checked too.
struct ModelHostMemory(Box<[std::sync::atomic::AtomicU8]>, ModelBuffer);

struct ModelKernel(Vec<Param>, Option<&'static Analysis>);

struct ModelFence(Clock, Driver);

struct ModelQueue {
    id: u64,
    submission: AtomicU64,
    driver: Driver,
}

// SAFETY: a transfer touches only its first byte, before it returns, and kernels never run.
unsafe impl Backend for Driver {
    fn properties(&self) -> Properties {
        let mut properties = Properties::new(
            "model",
            if self.1.is_real() { Addressing::Real } else { Addressing::Pseudo },
        );
        properties.block_bytes = 4096;
        properties.kernels = vaddr::KernelSupport::Host;
        properties
    }

    fn capabilities(&self) -> Capabilities {
        let mut allowed = Capabilities::default();
        allowed.grid_offsets = true;
        match self.1 {
            Kind::Plain => {}
            Kind::Cpu => (allowed.sharing, allowed.page_bytes) = (Sharing::Bytes, Some(PAGE_BYTES)),
            Kind::OpenCl => {
                (allowed.sharing, allowed.numbered_submissions, allowed.foreign_fences) =
                    (Sharing::SubBuffers, true, true)
            }
            Kind::Cuda => {
                (allowed.sharing, allowed.parallel_transfers) = (Sharing::Bytes, true);
                (allowed.blocking_transfers, allowed.queued_peer_calls) = (true, true);
            }
        }
        allowed
    }

    fn create_buffer(&self, len_bytes: u64) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(self.buffer(None, 0..len_bytes)))
    }

    fn create_sparse_buffer(&self, len_bytes: u64) -> Result<Sparse> {
        let buffer = Box::new(SparseBuffer(self.buffer(None, 0..len_bytes)));
        Ok(Sparse { buffer, page_bytes: PAGE_BYTES, is_readable: false })
    }

    unsafe fn create_sub_buffer(
        &self,
        buffer: RawHandle,
        bytes: Range<u64>,
    ) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(self.buffer(Some(buffer.0), bytes)))
    }

    unsafe fn adopt_buffer(&self, _: External) -> Result<Adopted> {
        self.with(|state| {
            if state.buffers.insert(EXTERNAL.0, (EXTERNAL.0, 0..10)).is_none() {
                state.hazards.create(EXTERNAL.0);
            }
        });
        Ok(Adopted::new(Box::new(self.buffer(Some(EXTERNAL.0), 0..10)), EXTERNAL, 0..10))
    }

    fn create_host_memory(&self, len_bytes: usize) -> Result<Option<Box<dyn HostMemory>>> {
        let memory =
            ModelHostMemory((0..len_bytes).map(|_| 0.into()).collect(), self.buffer(None, 0..1));
        self.with(|state| {
            state.buffers.insert(memory.as_mut_ptr().addr() as u64, (memory.1.0, 0..1))
        });
        Ok(Some(Box::new(memory)))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        let id = self.with(|state| {
            state.last_id += 1 << 20;
            state.last_id
        });
        Ok(Box::new(ModelQueue { id, submission: AtomicU64::new(0), driver: self.clone() }))
    }

    fn host_function(&self, params: Vec<Param>, _: HostFunction) -> Result<Box<dyn Function>> {
        Ok(Box::new(ModelKernel(params, self.with(|state| state.next_analysis.take()))))
    }

    fn shares_memory_with(&self, _: &dyn Backend) -> bool {
        self.1 == Kind::Cuda
    }
}

impl Buffer for ModelBuffer {
    fn handle(&self) -> RawHandle {
        RawHandle(self.0)
    }

    /// A release counts as a write by the host, which ends at once.
    unsafe fn release_pages(&self, addresses: Range<u64>) -> Result<()> {
        self.1.with(|State { hazards, .. }| {
            hazards.command(0, &[(self.0, addresses.start - self.0..addresses.end - self.0, true)]);
            hazards.host_saw(&hazards.mark(0));
        });
        Ok(())
    }
}

impl Drop for ModelBuffer {
    fn drop(&mut self) {
        self.1.with(|state| {
            state.buffers.retain(|&handle, (buffer, _)| handle != self.0 && *buffer != self.0);
            state.hazards.release(self.0);
        });
    }
}

impl HostMemory for ModelHostMemory {
    fn as_mut_ptr(&self) -> *mut u8 {
        self.0.as_ptr().cast_mut().cast()
    }
}

impl Function for ModelKernel {
    fn params(&self) -> Option<&[Param]> {
        Some(&self.0)
    }

    fn analysis(&self) -> Option<&Analysis> {
        self.1
    }
}

impl Fence for ModelFence {
    fn is_done(&self) -> Result<bool> {
        Ok(self.1.with(|state| state.completes.then(|| state.hazards.host_saw(&self.0)).is_some()))
    }

    fn wait(&self) -> Result<()> {
        self.1.with(|state| state.hazards.host_saw(&self.0));
        Ok(())
    }
}

impl ModelQueue {
    fn run(&self, src: Option<Place>, dst: Option<Place>, len_bytes: u64, byte: Option<u8>) -> u8 {
        self.driver.command((self.id, self.submission.load(Relaxed)), src, dst, len_bytes, byte)
    }

    /// The buffer that stands for host memory of this driver's.
    fn staging(&self, host: *const u8) -> Option<Place> {
        let buffer = RawHandle(host.addr() as u64);
        self.driver
            .with(|state| state.buffers.contains_key(&buffer.0))
            .then_some(Place { buffer, offset: 0 })
    }
}

impl Queue for ModelQueue {
    fn handle(&self) -> RawHandle {
        RawHandle(self.id)
    }

    unsafe fn write(&self, dst: Place, src: *const u8, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        // SAFETY: no range is empty.
        self.run(self.staging(src), Some(dst), len_bytes as u64, Some(unsafe { *src }));
        self.mark()
    }

    unsafe fn read(&self, dst: *mut u8, src: Place, len_bytes: usize) -> Result<Arc<dyn Fence>> {
        // A spill counts as a read where a failure is due, although it writes page-locked memory.
        let is_plain =
            self.driver.with(|it| it.spills && (it.fails_next_read || it.fails_next_write));
        let staging = self.staging(dst).filter(|_| !is_plain);
        // SAFETY: no range is empty.
        unsafe { *dst = self.run(Some(src), staging, len_bytes as u64, None) };
        self.mark()
    }

    unsafe fn fill(&self, dst: Place, pattern: &[u8], len_bytes: u64) -> Result<()> {
        self.run(None, Some(dst), len_bytes, Some(pattern[0]));
        Ok(())
    }

    unsafe fn copy(&self, dst: Place, src: Place, len_bytes: u64) -> Result<()> {
        self.run(Some(src), Some(dst), len_bytes, None);
        Ok(())
    }

    unsafe fn copy_from_peer(
        &self,
        dst: Place,
        _: &dyn Backend,
        src: Place,
        len_bytes: u64,
    ) -> Result<()> {
        self.run(Some(src), Some(dst), len_bytes, None);
        Ok(())
    }

    unsafe fn launch(&self, _: &dyn Function, _: &Grid, args: &[BoundArg<'_>]) -> Result<()> {
        // A collective's kernel starts with two more numbers, and ends with partial results that no model has.
        let args = if args.len() == 6 { &args[2..5] } else { args };
        let [rest @ .., BoundArg::Pointer { place, len_bytes, .. }] = args else {
            unreachable!("kernels write through their last argument")
        };
        let read = |src| self.run(Some(src), None, *len_bytes, None);
        let byte = match rest {
            // A collective's kernel adds.
            [_, BoundArg::Pointer { place: addend, .. }] => read(*addend) + read(*place),
            _ => KERNEL,
        };
        self.run(None, Some(*place), *len_bytes, Some(byte));
        Ok(())
    }

    fn mark(&self) -> Result<Arc<dyn Fence>> {
        Ok(self.driver.fence(self.driver.with(|state| state.hazards.mark(self.id))))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        let ModelFence(clock, _) = (&**fence as &dyn Any).downcast_ref().unwrap();
        self.driver.with(|state| {
            state.hazards.queue_waits(self.id, clock);
            state.commands.push((
                self.id,
                self.submission.load(Relaxed),
                state.hazards.mark(self.id),
            ));
            state.waits += 1;
        });
        Ok(())
    }

    fn wait_for_foreign(&self, fence: &Arc<dyn Fence>) -> Result<()> {
        if (&**fence as &dyn Any).is::<ModelFence>() {
            return self.wait_for(fence);
        }
        self.driver.with(|state| state.foreign_fences.push(fence.clone()));
        Ok(())
    }

    fn begin_submission(&self, number: u64) {
        self.submission.store(number, Relaxed);
    }

    fn fence_after(&self, number: u64) -> Result<Option<Arc<dyn Fence>>> {
        let last = |state: &mut State| {
            state.commands.iter().rfind(|it| (it.0, it.1) == (self.id, number)).cloned()
        };
        let last = (self.driver.1 == Kind::OpenCl).then(|| self.driver.with(last)).flatten();
        Ok(last.map(|command| self.driver.fence(command.2)))
    }

    fn finish(&self) -> Result<()> {
        self.mark()?.wait()
    }

    fn take_failures(&self, report: &mut dyn FnMut(Option<u64>, Error)) -> Result<()> {
        self.driver.with(|State { failed, hazards, .. }| {
            for (_, submission, _) in
                failed.extract_if(.., |it| it.0 == self.id && hazards.has_ended(&it.2))
            {
                report(
                    (self.driver.1 == Kind::OpenCl).then_some(submission),
                    Error::new(ErrorKind::Execution, "failed"),
                );
            }
        });
        Ok(())
    }
}

impl Drop for ModelQueue {
    fn drop(&mut self) {
        self.driver.with(|state| state.hazards.release_queue(self.id));
    }
}

/// A page that gains or loses its memory counts as zeroed by the host.
struct SparseBuffer(ModelBuffer);

impl Buffer for SparseBuffer {
    fn handle(&self) -> RawHandle {
        self.0.handle()
    }

    unsafe fn commit_pages(&self, addresses: Range<u64>) -> Result<()> {
        // SAFETY: the caller vouches for the pages.
        unsafe { self.release_pages(addresses) }
    }

    unsafe fn release_pages(&self, addresses: Range<u64>) -> Result<()> {
        let ModelBuffer(id, driver) = &self.0;
        driver.with(|state| state.writes.push(((*id, addresses.start - id), 0)));
        // SAFETY: the caller vouches for the pages.
        unsafe { self.0.release_pages(addresses) }
    }
}
