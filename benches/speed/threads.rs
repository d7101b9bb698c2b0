//! Runs work on two threads at once.

use std::hint::spin_loop;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::table::timed;

/// Both threads spin until the other is running, since waking from a barrier takes too long.
pub fn meet(arrived: &AtomicUsize) {
    arrived.fetch_add(1, SeqCst);
    while arrived.load(SeqCst) < 2 {
        spin_loop();
    }
}

/// Half the time until both threads have done their work.
pub fn on_two_threads(first: impl FnOnce(), second: impl FnOnce() + Send) -> Duration {
    let arrived = AtomicUsize::new(0);
    thread::scope(|scope| {
        let other = scope.spawn(|| {
            meet(&arrived);
            timed(second)
        });
        meet(&arrived);
        timed(first).max(other.join().unwrap()) / 2
    })
}
