//! The process's open devices, to say whose a foreign address is. A good decode never comes here.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;

use super::Heap;
use crate::addr::VAddr;
use crate::error::{DeviceId, DeviceName};
use crate::space::{closed_issuer, window_of};
use crate::sync::{Arc, Weak};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Window(usize),
    RealPointers(DeviceId),
}

static OPEN: LazyLock<DashMap<Key, (DeviceName, Weak<Heap>)>> = LazyLock::new(DashMap::new);

pub(crate) fn name_device(spec: String) -> DeviceName {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    // Relaxed: the ids only have to differ.
    DeviceName::new(DeviceId(NEXT_ID.fetch_add(1, Ordering::Relaxed)), spec)
}

/// A device's entry, removed on drop.
pub(super) struct Listing(Key, DeviceId);

impl Listing {
    pub fn new(device: &DeviceName, window: Option<usize>, heap: Weak<Heap>) -> Self {
        let key = window.map_or(Key::RealPointers(device.id()), Key::Window);
        OPEN.insert(key, (device.clone(), heap));
        Self(key, device.id())
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        // The window may have its next device already.
        OPEN.remove_if(&self.0, |_, (device, _)| device.id() == self.1);
        // Valgrind reports a hash table that is left at exit as possibly lost.
        OPEN.shrink_to_fit();
    }
}

pub(super) enum Owner {
    Open(Arc<Heap>),
    /// With its name, while that is known.
    Closed(Option<DeviceName>),
}

/// To a forked child, an inherited device is as good as closed.
fn own(heap: &Weak<Heap>) -> Option<Arc<Heap>> {
    heap.upgrade().filter(|heap| heap.process.is_current())
}

pub(super) fn owner_of(addr: VAddr, asker: &Heap) -> Option<Owner> {
    if let Some(window) = window_of(addr.get()) {
        let listed = OPEN.get(&Key::Window(window)).map(|entry| entry.clone());
        return match listed {
            Some((name, heap)) => Some(own(&heap).map_or(Owner::Closed(Some(name)), Owner::Open)),
            None => closed_issuer(addr.get()).map(Owner::Closed),
        };
    }
    // Copied out first: dropping the last reference to a heap would lock the map again.
    let real = OPEN
        .iter()
        .filter(|entry| matches!(*entry.key(), Key::RealPointers(id) if id != asker.device.id()));
    let candidates: Vec<Weak<Heap>> = real.map(|entry| entry.1.clone()).collect();
    candidates.iter().filter_map(own).find(|heap| heap.contains(addr)).map(Owner::Open)
}
