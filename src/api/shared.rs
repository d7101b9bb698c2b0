//! The parts of an open device, which all its handles share.

use dashmap::DashMap;

use super::outputs::Outputs;
use super::report::Report;
use super::staging::StagingCount;
use crate::backend::{Backend, Function, Program, Properties, Sharing};
use crate::heap::Heap;
use crate::paging::Pager;
use crate::schedule::{Scheduler, Timeline};
use crate::sync::{Arc, Mutex};

/// Aligned so that decoding, which reads `heap`, shares no cache line with the reference counts.
#[repr(align(128))]
pub(super) struct Shared {
    pub heap: Arc<Heap>,
    pub outputs: Arc<Outputs>,
    pub scheduler: Arc<Scheduler>,
    /// With `max_buffer_bytes` lowered to the limit of the options and of the space.
    pub properties: Properties,
    /// Whether pseudo-pointers stand in for a backend's real ones.
    pub hides_real_pointers: bool,
    /// With `guard=on`, the timeline that poisons new memory.
    pub poison_timeline: Option<Timeline>,
    /// By source and options.
    pub programs: DashMap<(String, String), Arc<Compiled>>,
    pub on_close: Mutex<Vec<OnClose>>,
    pub staging: StagingCount,
    pub pager: Pager,
    pub backend: Arc<dyn Backend>,
}

pub(super) struct Compiled {
    pub program: Box<dyn Program>,
    pub functions: DashMap<String, Arc<dyn Function>>,
}

type OnClose = Box<dyn FnOnce(&Report) + Send>;

impl Shared {
    /// Whether the driver may wait in a transfer's call, and allows that call outside the schedule lock.
    pub fn transfers_outside_lock(&self) -> bool {
        let capabilities = self.scheduler.capabilities;
        capabilities.blocking_transfers
            && capabilities.parallel_transfers
            && !capabilities.numbered_submissions
            && capabilities.sharing == Sharing::Bytes
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.outputs.write_report();
        let receivers = std::mem::take(&mut *self.on_close.lock());
        if !receivers.is_empty() {
            let report = self.outputs.last_report();
            receivers.into_iter().for_each(|receive| receive(&report));
        }
        self.scheduler.shut_down();
    }
}
