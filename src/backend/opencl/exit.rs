//! Lets a CPU driver's work end before the process tears that driver down.
//!
//! PoCL compiles a kernel on its own threads at the first launch, and crashes if `exit` destroys
//! the compiler's statics meanwhile. `exit` destroys its own thread's variables before any static,
//! so the main thread gets one that waits. For `exit` on another thread there is only an exit
//! handler. Those run newest first, and the compiler adds its own as it goes, so that one is added
//! again after each of the first builds.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Weak;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::raw::ClQueue;
use crate::backend::{Fence, RawHandle};

/// A stalled queue must not keep the process for good.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// The compiler has made its statics long before this many builds.
const MAX_HANDLERS: u32 = 16;

/// Each watched queue with the process that made it, since a forked child has no driver threads. A queue can
/// be adopted twice, so each watch has a number.
static QUEUES: Mutex<BTreeMap<u64, (RawHandle, u32)>> = Mutex::new(BTreeMap::new());

/// Each with the process that added it.
static LAST_TASKS: Mutex<Vec<(Weak<dyn LastTask>, u32)>> = Mutex::new(Vec::new());

/// Relaxed: it is set and read on the thread that ends the process.
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

/// Work that needs the driver's compiler, and so must be done before that is torn down or not at all.
pub(super) trait LastTask: Send + Sync {
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux watches exit"))]
    fn run(&self);
}

/// Runs `task` if it is still there when the main thread ends the process.
pub(super) fn do_last(task: Weak<dyn LastTask>) {
    let mut tasks = LAST_TASKS.lock();
    tasks.retain(|(task, _)| task.strong_count() > 0);
    tasks.push((task, std::process::id()));
}

/// Whether the compiler may have been torn down.
pub(super) fn has_begun() -> bool {
    HAS_BEGUN.load(Ordering::Relaxed)
}

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Runs when the library is loaded, since the main thread may never call it.
#[cfg(target_os = "linux")]
#[used]
// SAFETY: the section holds function pointers, and this one needs nothing that `main` sets up.
#[unsafe(link_section = ".init_array")]
static WATCH_MAIN_THREAD: extern "C" fn() = {
    struct DrainOnDrop;
    impl Drop for DrainOnDrop {
        fn drop(&mut self) {
            drain();
            // A forked child may have inherited the lock while it was held.
            let tasks = LAST_TASKS.try_lock().map(|mut tasks| std::mem::take(&mut *tasks));
            let own = tasks.into_iter().flatten().filter(|task| task.1 == std::process::id());
            own.filter_map(|task| task.0.upgrade()).for_each(|task| task.run());
        }
    }
    thread_local!(static GUARD: DrainOnDrop = const { DrainOnDrop });
    unsafe extern "C" {
        safe fn gettid() -> c_int;
    }
    extern "C" fn watch() {
        if gettid() as u32 == std::process::id() {
            GUARD.with(|_| {});
        }
    }
    watch
};

/// Has `exit` wait for a queue. The watch must be dropped before the queue is.
pub(super) struct Watch(u64);

impl Watch {
    pub fn new(queue: &ClQueue) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        // Relaxed: the numbers only have to differ.
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        QUEUES.lock().insert(number, (RawHandle::from_ptr(queue.0), std::process::id()));
        Self(number)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        QUEUES.lock().remove(&self.0);
    }
}

pub(super) fn note_build() {
    static HANDLERS: AtomicU32 = AtomicU32::new(0);
    let one_more = |count| (count < MAX_HANDLERS).then_some(count + 1);
    // Relaxed: it only counts. If the handler cannot be added, exit is as it is without vaddr.
    if HANDLERS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok() {
        atexit(drain);
    }
}

extern "C" fn drain() {
    HAS_BEGUN.store(true, Ordering::Relaxed);
    let deadline = Instant::now() + MAX_WAIT;
    // A forked child may have inherited the lock while it was held.
    let Some(mut queues) = QUEUES.try_lock_for(Duration::from_secs(1)) else { return };
    // Taking them all leaves nothing for the older handlers to wait for again.
    for (queue, _) in std::mem::take(&mut *queues)
        .into_values()
        .filter(|&(_, process)| process == std::process::id())
    {
        // SAFETY: the queue's `Watch` has not been dropped, and cannot be while the lock is held.
        let Ok(marker) = (unsafe { super::event::mark(queue.as_ptr()) }) else { continue };
        while matches!(marker.is_done(), Ok(false)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
