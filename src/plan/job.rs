//! Runs the search for a plan on a thread of its own, so that no call waits for it. The thread shares nothing with the device
//! but a channel and two flags, so loom's builds search in place.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use super::round::{Machine, Round};
use super::search::{Plan, plan};

/// How often a waiting thread asks whether its work has ended, while a search runs.
const POLL: Duration = Duration::from_micros(50);

/// Whether a device's search is running. It ends with a release, after the plan has been sent.
#[derive(Clone, Default)]
pub(crate) struct Activity(Arc<AtomicBool>);

impl Activity {
    #[inline]
    pub fn is_running(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    /// Waits until the search or the caller's work has ended. A driver may spin in its own wait, on a core that the search needs,
    /// and a simulated one skips the time that the search would have had.
    pub fn wait_unless(&self, is_done: impl Fn() -> bool) {
        while self.is_running() && !is_done() {
            std::thread::sleep(POLL);
        }
    }
}

/// Ends the activity, also after a panic.
struct Running(Activity);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.0.store(false, Ordering::Release);
    }
}

pub(super) struct Job {
    plan: Receiver<Option<Plan>>,
    /// Relaxed: it only shortens the search.
    is_wanted: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Job {
    /// `old` is the plan in use, if the round's times have changed. No other search may be running. `None` if the system has no
    /// thread to give.
    pub fn start(
        activity: &Activity,
        round: Round,
        machine: Machine,
        old: Option<Plan>,
    ) -> Option<Self> {
        let ((sender, receiver), is_wanted) = (channel(), Arc::new(AtomicBool::new(true)));
        activity.0.store(true, Ordering::Relaxed);
        let (running, goes_on) = (Running(activity.clone()), is_wanted.clone());
        let search = move || {
            let new = plan(&round, &machine, || goes_on.load(Ordering::Relaxed));
            let _ = sender.send(match old {
                Some(old) => Some(old.retimed_or(new, &round, &machine)),
                None => new,
            });
            drop(running);
        };
        let thread = if cfg!(loom) {
            search();
            None
        } else {
            Some(std::thread::Builder::new().name("vaddr-plan".into()).spawn(search).ok()?)
        };
        Some(Self { plan: receiver, is_wanted, thread })
    }

    /// The outcome, once there is one.
    pub fn outcome(&self) -> Option<Option<Plan>> {
        let received = self.plan.try_recv();
        debug_assert!(!matches!(received, Err(TryRecvError::Disconnected)), "the search panicked");
        received.map_or_else(|error| (error != TryRecvError::Empty).then_some(None), Some)
    }

    pub fn cancel(&self) {
        self.is_wanted.store(false, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        !self.is_wanted.load(Ordering::Relaxed)
    }
}

impl Drop for Job {
    /// The library may be unloaded once its devices have closed, so the thread must not outlive them.
    fn drop(&mut self) {
        self.cancel();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
