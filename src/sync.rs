//! Every primitive that the loom models must see, switched on `cfg(loom)`.
//!
//! Locks are taken in this order, and no code of the user's runs under any of them:
//!
//! 1. `supply`: one thread at a time creates or releases a device's blocks, or moves memory.
//! 2. `order`: held from decode to enqueue. A peer copy takes two, the older device's first.
//! 3. `heap`: records, space and pool. It is the only lock that `free` waits for, so nothing may wait
//!    for a device or call a driver under it. Two devices' heaps are never held together.

// Loom's `Arc` has no `Weak` and no unsized coercion, and no ordering here rests on its counts.
pub(crate) use std::sync::{Arc, Weak};

#[cfg(not(loom))]
pub(crate) use {
    parking_lot::{Mutex, MutexGuard},
    std::sync::atomic::{AtomicPtr, AtomicU64, Ordering, fence},
};

#[cfg(loom)]
pub(crate) use loom::sync::{
    MutexGuard,
    atomic::{AtomicPtr, AtomicU64, Ordering, fence},
};

/// Loom's mutex with `parking_lot`'s signature.
#[cfg(loom)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(loom)]
impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().expect("a model panicked under this lock")
    }
}
