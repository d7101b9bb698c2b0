//! Every primitive that the loom models must see, switched on `cfg(loom)`, and the order of the locks.

use std::ops::{Deref, DerefMut};

// Loom's `Arc` has no `Weak` and no unsized coercion, and no ordering here rests on its counts.
pub(crate) use std::sync::{Arc, Weak};

#[cfg(not(loom))]
pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering, fence};

#[cfg(loom)]
pub(crate) use loom::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering, fence};

#[cfg(not(loom))]
use std::thread;

#[cfg(loom)]
use loom::thread;

pub(crate) type ThreadId = thread::ThreadId;

pub(crate) fn current_thread() -> ThreadId {
    thread::current().id()
}

#[cfg(not(loom))]
use parking_lot as raw;

#[cfg(loom)]
use loom::sync as raw;

/// A thread takes locks only in this order, which debug builds assert. No code of the user's runs under any.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LockRank {
    /// A stream's ring of staging memory, for the length of one copy from another device.
    Ring,
    /// One thread at a time creates or releases a device's blocks, or moves its memory. Only calls that need
    /// one of those wait for it.
    Growth,
    /// Held from decoding a command's operands until it is queued. Nothing waits under it or a later lock.
    Schedule,
    /// The records, the space and the pool. `free` may wait for it, so no driver is called under it.
    Heap,
    /// One stream's cache of small chunks.
    Cache,
    /// A lock around a single value, under which nothing else is locked.
    Leaf,
}

pub(crate) struct Mutex<T> {
    raw: raw::Mutex<T>,
    rank: LockRank,
}

pub(crate) type MutexGuard<'a, T> = Guard<raw::MutexGuard<'a, T>>;

pub(crate) struct Guard<G> {
    raw: G,
    _held: held::Held,
}

impl<T> Mutex<T> {
    pub fn new(rank: LockRank, value: T) -> Self {
        Self { raw: raw::Mutex::new(value), rank }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let (_held, raw) = (held::Held::new(self.rank), self.raw.lock());
        #[cfg(loom)]
        let raw = raw.expect("a model panicked under this lock");
        MutexGuard { raw, _held }
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let raw = self.raw.try_lock();
        #[cfg(loom)]
        let raw = raw.ok();
        raw.map(|raw| MutexGuard { raw, _held: held::Held::new(self.rank) })
    }
}

impl<G: Deref> Deref for Guard<G> {
    type Target = G::Target;

    #[inline]
    fn deref(&self) -> &G::Target {
        &self.raw
    }
}

impl<G: DerefMut> DerefMut for Guard<G> {
    #[inline]
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.raw
    }
}

pub(crate) use brief::{BriefGuard, BriefMutex};

#[cfg(loom)]
mod brief {
    pub(crate) use super::{Mutex as BriefMutex, MutexGuard as BriefGuard};
}

/// A lock for a few instructions that one thread mostly has to itself. Nobody needs waking, so unlocking is a plain
/// store, which saves a fifth of a cached allocation's time.
#[cfg(not(loom))]
mod brief {
    use std::time::Duration;

    use spin::mutex::{SpinMutex, SpinMutexGuard};

    use super::LockRank;
    use super::held::Held;

    pub(crate) struct BriefMutex<T>(SpinMutex<T>, LockRank);

    pub(crate) type BriefGuard<'a, T> = super::Guard<SpinMutexGuard<'a, T>>;

    impl<T> BriefMutex<T> {
        pub fn new(rank: LockRank, value: T) -> Self {
            Self(SpinMutex::new(value), rank)
        }

        #[inline]
        pub fn lock(&self) -> BriefGuard<'_, T> {
            let _held = Held::new(self.1);
            BriefGuard { raw: self.0.try_lock().unwrap_or_else(|| self.wait()), _held }
        }

        /// The wait ends by sleeping, so that a holder of lower priority gets to run.
        #[cold]
        fn wait(&self) -> SpinMutexGuard<'_, T> {
            let mut tries = 0_u32;
            loop {
                match tries {
                    0..6 => (0..2 << tries).for_each(|_| std::hint::spin_loop()),
                    6..32 => std::thread::yield_now(),
                    _ => std::thread::sleep(Duration::from_micros(20)),
                }
                if let Some(guard) = self.0.try_lock() {
                    return guard;
                }
                tries = tries.saturating_add(1);
            }
        }
    }
}

pub(crate) struct Condvar(raw::Condvar);

impl Condvar {
    pub fn new() -> Self {
        Self(raw::Condvar::new())
    }

    pub fn wait<'a, T>(&self, mut guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        #[cfg(not(loom))]
        self.0.wait(&mut guard.raw);
        #[cfg(loom)]
        {
            guard.raw = self.0.wait(guard.raw).expect("a model panicked under this lock");
        }
        guard
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Keeps a value that is written often away from its neighbours' cache lines.
#[repr(align(128))]
pub(crate) struct CachePadded<T>(pub T);

pub(crate) use held::{assert_may_wait, without_waiting};

/// Tracks the locks of each thread in debug builds. Loom's threads share their thread-local values.
mod held {
    use std::cell::Cell;

    use super::LockRank;

    const IS_CHECKED: bool = cfg!(all(debug_assertions, not(loom)));

    thread_local! {
        /// A bit for each rank.
        static RANKS: Cell<u8> = const { Cell::new(0) };
    }

    /// In debug builds, panics if this thread holds a lock that every call on a device needs. Any code that may wait
    /// for a device or a file calls this first.
    #[inline]
    #[track_caller]
    pub fn assert_may_wait() {
        assert!(
            !IS_CHECKED || RANKS.get() < 1 << LockRank::Schedule as u8,
            "a wait under a device-wide lock"
        );
    }

    /// Runs a transfer that a driver cannot tell from one that waits. The caller knows that it does not, since its host memory is
    /// page-locked or its bytes are idle.
    #[inline]
    pub fn without_waiting<R>(transfer: impl FnOnce() -> R) -> R {
        if !IS_CHECKED {
            return transfer();
        }
        let (held, result) = (RANKS.replace(0), transfer());
        RANKS.set(held);
        result
    }

    /// The bit that this guard set.
    pub struct Held(u8);

    impl Held {
        #[inline]
        pub fn new(rank: LockRank) -> Self {
            if !IS_CHECKED {
                return Self(0);
            }
            let (held, bit) = (RANKS.get(), 1 << rank as u8);
            assert!(held < bit, "the {rank:?} lock was taken out of order");
            RANKS.set(held | bit);
            Self(bit)
        }
    }

    impl Drop for Held {
        #[inline]
        fn drop(&mut self) {
            if IS_CHECKED {
                RANKS.set(RANKS.get() & !self.0);
            }
        }
    }
}

#[cfg(all(debug_assertions, not(loom)))]
#[test]
#[should_panic(expected = "the Growth lock was taken out of order")]
fn a_lock_out_of_order_is_noticed() {
    let (heap, growth) = (Mutex::new(LockRank::Heap, ()), Mutex::new(LockRank::Growth, ()));
    let _both = (heap.lock(), growth.lock());
}

#[cfg(all(debug_assertions, not(loom)))]
#[test]
#[should_panic(expected = "a wait under a device-wide lock")]
fn a_wait_under_a_lock_is_noticed() {
    let schedule = Mutex::new(LockRank::Schedule, ());
    let _held = schedule.lock();
    assert_may_wait();
}
