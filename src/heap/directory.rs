//! The process's devices, to say whose a foreign address is. A successful decode never comes here.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;

use super::Heap;
use crate::addr::VAddr;
use crate::error::{DeviceId, DeviceName};
use crate::space::window_of;
use crate::sync::{Arc, Weak};

/// The latest device of each window. A closed one stays until its window is reused.
static BY_WINDOW: LazyLock<DashMap<usize, (DeviceName, Weak<Heap>)>> = LazyLock::new(DashMap::new);

static WITH_REAL_POINTERS: LazyLock<DashMap<DeviceId, Weak<Heap>>> = LazyLock::new(DashMap::new);

pub(crate) fn name_device(spec: String) -> DeviceName {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    // Relaxed: the ids only have to differ.
    DeviceName::new(DeviceId(NEXT_ID.fetch_add(1, Ordering::Relaxed)), spec)
}

pub(super) fn register(heap: &Arc<Heap>, window: Option<usize>) {
    let weak = Arc::downgrade(heap);
    match window {
        Some(window) => drop(BY_WINDOW.insert(window, (heap.device.clone(), weak))),
        None => drop(WITH_REAL_POINTERS.insert(heap.device.id(), weak)),
    }
}

pub(super) fn unregister(heap: &Heap) {
    if heap.real_pointers {
        WITH_REAL_POINTERS.remove(&heap.device.id());
    }
}

/// The device that `addr` belongs to, and its heap if it is still open.
pub(super) fn owner_of(addr: VAddr, asker: &Heap) -> Option<(DeviceName, Option<Arc<Heap>>)> {
    if let Some(window) = window_of(addr.get()) {
        let (name, heap) = BY_WINDOW.get(&window)?.clone();
        return Some((name, heap.upgrade()));
    }
    // Copied out first: dropping the last reference to a heap would lock the map again.
    let candidates: Vec<Weak<Heap>> = WITH_REAL_POINTERS.iter().map(|heap| heap.clone()).collect();
    let mut others =
        candidates.iter().filter_map(Weak::upgrade).filter(|h| h.device != asker.device);
    others.find(|heap| heap.contains(addr)).map(|heap| (heap.device.clone(), Some(heap)))
}
