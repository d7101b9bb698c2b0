//! The process's open devices, to say whose a foreign address is. A good decode never comes here.

use std::any::Any;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;

use crate::addr::VAddr;
use crate::error::{DeviceId, DeviceName};
use crate::space::{closed_issuer, zone_of};
use crate::sync::Weak;

/// A device's heap. The heap holds its own entry here, so this module does not name its type.
pub(crate) type Listed = Weak<dyn Any + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Zone(usize),
    RealPointers(DeviceId),
}

static OPEN: LazyLock<DashMap<Key, (DeviceName, Listed)>> = LazyLock::new(DashMap::new);

pub(crate) fn name_device(spec: String) -> DeviceName {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    // Relaxed: the ids only have to differ.
    DeviceName::new(DeviceId(NEXT_ID.fetch_add(1, Ordering::Relaxed)), spec)
}

/// A device's entry, removed on drop.
pub(crate) struct Listing(Key, DeviceId);

impl Listing {
    pub fn new(device: &DeviceName, zone: Option<usize>, heap: Listed) -> Self {
        let key = zone.map_or(Key::RealPointers(device.id()), Key::Zone);
        OPEN.insert(key, (device.clone(), heap));
        Self(key, device.id())
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        // The zone may have its next device already.
        OPEN.remove_if(&self.0, |_, (device, _)| device.id() == self.1);
        // Valgrind reports a hash table that is left at exit as possibly lost.
        OPEN.shrink_to_fit();
    }
}

/// The device that has or had the zone of a pseudo-pointer: its name while that is known, and its heap
/// while it is listed.
pub(crate) fn issuer_of(addr: VAddr) -> Option<(Option<DeviceName>, Option<Listed>)> {
    let listed = OPEN.get(&Key::Zone(zone_of(addr.get())?)).map(|entry| entry.clone());
    match listed {
        Some((name, heap)) => Some((Some(name), Some(heap))),
        None => closed_issuer(addr.get()).map(|name| (name, None)),
    }
}

/// The heaps with real pointers, except the asker's. They are copied out, because dropping the last
/// reference to a heap locks the directory again.
pub(crate) fn real_pointer_devices(asker: DeviceId) -> Vec<Listed> {
    let is_other = |key: &Key| matches!(*key, Key::RealPointers(id) if id != asker);
    OPEN.iter().filter(|entry| is_other(entry.key())).map(|entry| entry.1.clone()).collect()
}
