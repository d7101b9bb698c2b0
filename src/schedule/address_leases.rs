//! Lets a call that runs in pieces keep its addresses to itself, while their storage comes and goes.

use std::ops::Range;

use super::scheduler::Scheduler;
use super::uses::{LeasedAddresses, is_taken};
use crate::sync::current_thread;

/// Until this is dropped, other threads' calls that conflict with its addresses are not admitted. A thread takes one at
/// a time, with no other lease, and then waits for no other thread's, so no two can wait for each other.
pub(crate) struct AddressLease<'a>(&'a Scheduler);

impl Scheduler {
    /// Waits until all of `wanted` are free, and takes them together.
    pub fn lease_addresses(&self, wanted: &[(Range<u64>, bool)]) -> AddressLease<'_> {
        let mut state = self.state.lock();
        while wanted
            .iter()
            .any(|(addresses, writes)| is_taken(&state.leased_addresses, addresses, *writes))
        {
            state = self.admitted.wait(state);
        }
        let thread = current_thread();
        let leased = wanted.iter().cloned().map(|(addresses, writes)| LeasedAddresses {
            thread,
            addresses,
            writes,
        });
        state.leased_addresses.extend(leased);
        AddressLease(self)
    }
}

impl Drop for AddressLease<'_> {
    fn drop(&mut self) {
        let thread = current_thread();
        self.0.state.lock().leased_addresses.retain(|it| it.thread != thread);
        self.0.admitted.notify_all();
    }
}
