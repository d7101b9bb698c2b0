//! The process's zones of pseudo-addresses. A good decode never comes here.

use std::collections::VecDeque;

use rangemap::RangeMap;

use super::layout::{CLASSES, ZONES, unscattered};
use super::span::Cursor;
use crate::error::{DeviceName, Error, Result};

/// The state that a zone keeps from one device to the next.
#[derive(Default)]
pub(super) struct Zone {
    pub index: usize,
    pub cursors: [Cursor; CLASSES],
    /// Who handed out which [`unscattered`] addresses; `None` stands for a device that closed long ago.
    pub issued: RangeMap<u64, Option<DeviceName>>,
}

struct Vacant {
    never_used_from: usize,
    /// Oldest first.
    closed: VecDeque<Zone>,
}

// Not from `crate::sync`: loom's mutex cannot be a static, and nothing that loom sees runs under it.
static VACANT: parking_lot::Mutex<Vacant> =
    parking_lot::Mutex::new(Vacant { never_used_from: 0, closed: VecDeque::new() });

/// Who handed out `addr`, if its zone has no device now and it ever was handed out.
pub(crate) fn closed_issuer(addr: u64) -> Option<Option<DeviceName>> {
    VACANT.lock().closed.iter().find_map(|zone| zone.issued.get(&unscattered(addr))).cloned()
}

impl Zone {
    /// Takes the zone that has been out of use for longest.
    pub fn claim() -> Result<Self> {
        let mut vacant = VACANT.lock();
        if vacant.never_used_from < ZONES {
            vacant.never_used_from += 1;
            return Ok(Self { index: vacant.never_used_from - 1, ..Self::default() });
        }
        vacant.closed.pop_front().ok_or_else(|| {
            Error::unsupported(format!("at most {ZONES} devices with pseudo-pointers can be open"))
        })
    }

    pub fn release(mut self, last_user: &DeviceName) {
        // Forgetting the earlier names lets their ranges merge, which keeps the map small.
        let forget = |name: Option<DeviceName>| name.filter(|name| name == last_user);
        self.issued = self.issued.into_iter().map(|(range, name)| (range, forget(name))).collect();
        if cfg!(loom) {
            // Loom replays a model many times, and every run must take the same steps.
            self = Self { index: self.index, ..Self::default() };
        }
        VACANT.lock().closed.push_back(self);
    }
}
