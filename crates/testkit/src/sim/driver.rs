//! The simulated driver's state, and its controls.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapRaw;
use parking_lot::Mutex;
use vaddr::{Error, ErrorKind, Result};

use super::hazards::Hazards;

/// A stand-in driver, and the controls of all devices opened on it.
///
/// The simulated device's buffers are opaque, aligned to 128 bytes, and cost host memory only where they are touched,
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
pub struct Sim(pub(super) Arc<Mutex<State>>);

#[derive(Default)]
pub(super) struct State {
    calls: u64,
    failing_call: Option<(u64, ErrorKind)>,
    pub fail_next_command: bool,
    pub memory_bytes: Option<u64>,
    last_id: u64,
    live_objects: u64,
    pub buffers: HashMap<u64, MmapRaw>,
    /// Each with its buffer, and its bytes there.
    pub sub_buffers: HashMap<u64, (u64, Range<u64>)>,
    pub link_bytes_per_second: Option<u64>,
    /// Held for the length of an upload, and of a download.
    pub link: Arc<[Mutex<()>; 2]>,
    pub buffer_bytes: u64,
    pub lockable_bytes: Option<u64>,
    pub refused_locks: u64,
    most_bytes_for_commands: Option<u64>,
    pub hazards: Hazards,
}

impl Sim {
    /// A driver with no devices open and no limits.
    pub fn new() -> Self {
        Self::default()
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

    /// Makes the driver refuse to lock host memory beyond this total, whether or not it has been released since.
    pub fn limit_locked_memory(&self, len_bytes: u64) {
        self.0.lock().lockable_bytes = Some(len_bytes);
    }

    /// How often it has done so.
    pub fn refused_locks(&self) -> u64 {
        self.0.lock().refused_locks
    }

    /// Makes the driver refuse writes, fills, copies and launches while its buffers exceed this total, as one does that needs memory
    /// for commands.
    pub fn limit_commands_to(&self, buffer_bytes: u64) {
        self.0.lock().most_bytes_for_commands = Some(buffer_bytes);
    }

    /// Makes transfers to and from the host take time. Each direction carries one at a time.
    pub fn limit_link(&self, bytes_per_second: u64) {
        self.0.lock().link_bytes_per_second = Some(bytes_per_second.max(1));
    }

    /// The driver calls so far, releases aside.
    pub fn calls(&self) -> u64 {
        self.0.lock().calls
    }

    /// The buffers, sub-buffers, queues, fences, kernels and host blocks that have not been released.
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

    pub(super) fn call(&self, name: &'static str) -> Result<()> {
        let mut state = self.0.lock();
        let number = state.calls;
        state.calls += 1;
        match state.failing_call.take_if(|(failing, _)| *failing == number) {
            Some((_, kind)) => Err(Error::driver(kind, name, -1, "an injected failure")),
            None if ["write", "fill", "copy", "launch"].contains(&name)
                && state.most_bytes_for_commands.is_some_and(|most| state.buffer_bytes > most) =>
            {
                Err(Error::driver(ErrorKind::OutOfMemory, name, -4, "no memory for the command"))
            }
            None => Ok(()),
        }
    }

    pub(super) fn new_object(&self) -> Object {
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
pub(super) struct Object {
    pub id: u64,
    pub sim: Sim,
}

impl Drop for Object {
    fn drop(&mut self) {
        self.sim.0.lock().live_objects -= 1;
    }
}
