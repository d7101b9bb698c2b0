//! Runs a group's exchanges one at a time, in the order in which they were posted.
//!
//! The link has no thread. Whoever waits for an exchange runs it and those before it, unless another thread is at that already.
//! So a small collective saves two wake-ups, and every exchange needs a waiter. An exchange waits only for commands that were
//! queued before it was posted, and its waiters come after that, so a queue's thread never waits for itself.

use std::collections::VecDeque;
use std::sync::PoisonError;

use super::exchange::{Exchange, Host};
use crate::backend::Fence;
use crate::error::Result;
use crate::fork::Process;
use crate::sync::{Arc, Condvar, LockRank, Mutex, Weak, assert_may_wait};

/// Every link, for [`leave_all`].
static LINKS: std::sync::Mutex<Vec<(Process, Weak<Link>)>> = std::sync::Mutex::new(Vec::new());

pub(super) struct Link {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    pending: VecDeque<Job>,
    posted: u64,
    completed: u64,
    /// `None` while a thread runs a job.
    host: Option<Box<Host>>,
}

enum Job {
    Exchange(Box<Exchange>),
    /// Needs no waiter: whoever runs the job before it goes on.
    Leave,
}

/// Ends with the job of this number, counted from 1.
struct Turn(Arc<Link>, u64);

impl Link {
    pub fn new(host: Host) -> Arc<Self> {
        let state =
            State { pending: VecDeque::new(), posted: 0, completed: 0, host: Some(Box::new(host)) };
        let link =
            Arc::new(Self { state: Mutex::new(LockRank::Leaf, state), changed: Condvar::new() });
        let mut links = LINKS.lock().unwrap_or_else(PoisonError::into_inner);
        links.retain(|(_, link)| link.strong_count() > 0);
        links.push((Process::current(), Arc::downgrade(&link)));
        link
    }

    /// The caller must wait for the fence, or have a queue do so.
    pub fn post(self: &Arc<Self>, exchange: Exchange) -> Arc<dyn Fence> {
        Arc::new(Turn(self.clone(), self.push(Job::Exchange(Box::new(exchange)))))
    }

    /// Leaves the group after the exchanges that have been posted, without waiting for them.
    pub fn leave(&self) {
        self.push(Job::Leave);
        self.run_through(0);
    }

    fn push(&self, job: Job) -> u64 {
        let mut state = self.state.lock();
        state.pending.push_back(job);
        state.posted += 1;
        state.posted
    }

    fn run_through(&self, number: u64) {
        let mut state = self.state.lock();
        loop {
            let is_due =
                state.completed < number || matches!(state.pending.front(), Some(Job::Leave));
            if is_due && let Some(mut host) = state.host.take() {
                let job = state.pending.pop_front().expect("a job that is due is pending");
                drop(state);
                match job {
                    Job::Exchange(exchange) => host.run(*exchange),
                    Job::Leave => host.wire.leave(),
                }
                state = self.state.lock();
                state.host = Some(host);
                state.completed += 1;
                self.changed.notify_all();
            } else if state.completed < number {
                state = self.changed.wait(state);
            } else {
                return;
            }
        }
    }
}

/// Leaves every group of this process, and waits for that.
pub(in crate::api::group) fn leave_all() {
    let links = LINKS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let own = links.iter().filter(|(maker, _)| maker.is_current());
    // All leave before any is waited for, since another process may wait in any of them.
    let leave = |link: Arc<Link>| {
        link.leave();
        link
    };
    for link in Vec::from_iter(own.filter_map(|(_, link)| link.upgrade()).map(leave)) {
        let posted = link.state.lock().posted;
        link.run_through(posted);
    }
}

impl Fence for Turn {
    fn is_done(&self) -> Result<bool> {
        Ok(self.0.state.lock().completed >= self.1)
    }

    fn wait(&self) -> Result<()> {
        assert_may_wait();
        self.0.run_through(self.1);
        Ok(())
    }
}
