//! How much memory one call can use at once.

use super::device::Device;
use crate::pool::Limits;

/// The limits on the memory that one call uses at once. A library that finds a call too large can divide it by these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Room {
    /// The most that all of a call's windows can add up to. Pinned memory may leave less.
    pub total_bytes: u64,
    /// The largest single window, which must lie in one buffer.
    pub window_bytes: u64,
    /// A good total for each part of a divided call, which leaves room to move the next part meanwhile.
    pub part_bytes: u64,
    /// Whether parts of that size are sure to find room: memory is spilled with no limit or to a disk with ample space, and little
    /// is pinned.
    #[doc(hidden)]
    pub is_assured: bool,
}

impl Room {
    #[inline]
    pub(super) fn of(limits: &Limits) -> Self {
        let mut room = Self {
            total_bytes: u64::MAX,
            window_bytes: u64::MAX,
            part_bytes: u64::MAX,
            is_assured: false,
        };
        if !limits.has_real_pointers {
            room.window_bytes = limits.largest_bytes().saturating_sub(2 * limits.alignment);
            room.part_bytes = room.window_bytes / 2;
        }
        if limits.spills {
            let padding_bytes = PADDED_WINDOWS * limits.padded(2 * limits.alignment, 1);
            room.total_bytes = limits.budget_bytes();
            room.take(padding_bytes.min(limits.budget_bytes() / 8));
        }
        room
    }

    /// Leaves out bytes that cannot make way.
    pub(super) fn take(&mut self, len_bytes: u64) {
        self.total_bytes = self.total_bytes.saturating_sub(len_bytes);
        self.part_bytes = (self.total_bytes / 4).min(self.window_bytes);
    }

    /// Whether windows of these sizes can be on the device together.
    pub fn holds(&self, windows: impl IntoIterator<Item = u64>) -> bool {
        let add = |sum: u64, len_bytes| {
            (len_bytes <= self.window_bytes).then(|| sum.saturating_add(len_bytes))
        };
        windows.into_iter().try_fold(0, add).is_some_and(|sum| sum <= self.total_bytes)
    }
}

impl Device {
    /// Whether the device has `spill=on`.
    pub fn spills(&self) -> bool {
        self.0.heap.limits.spills
    }

    /// The limits on the memory that one call uses at once. They allow for the alignment of each window.
    ///
    /// ```
    /// let room = vaddr::Device::open("opencl,budget=8MiB,spill=on")?.room();
    /// assert!(room.holds([3 << 20, 4 << 20]) && !room.holds([4 << 20, 5 << 20]));
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    pub fn room(&self) -> Room {
        let heap = &self.0.heap;
        let mut room = Room::of(heap.limits());
        if heap.limits().spills {
            let state = heap.lock();
            let (folder, live_bytes) =
                (state.residency.folder.clone(), state.live_bytes + state.unstored_bytes);
            let is_unlimited = state.residency.host_budget_bytes == u64::MAX
                && state.pinned_bytes <= room.part_bytes / 4;
            drop(state);
            room.is_assured =
                is_unlimited && folder.is_none_or(|it| it.room_bytes() / 2 >= live_bytes);
        }
        room
    }
}

/// The number of windows whose padding [`Room::total_bytes`] allows for.
const PADDED_WINDOWS: u64 = 8;
