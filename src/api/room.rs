//! How much memory one call can use at once.

use super::device::Device;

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
}

impl Room {
    /// Whether windows of these sizes can be on the device together.
    pub fn holds(&self, windows: impl IntoIterator<Item = u64>) -> bool {
        let add = |sum: u64, len_bytes| {
            (len_bytes <= self.window_bytes).then(|| sum.saturating_add(len_bytes))
        };
        windows.into_iter().try_fold(0, add).is_some_and(|sum| sum <= self.total_bytes)
    }
}

impl Device {
    /// The limits on the memory that one call uses at once. They allow for the alignment of each window.
    ///
    /// ```
    /// let room = vaddr::Device::open("opencl,budget=8MiB,spill=on")?.room();
    /// assert!(room.holds([3 << 20, 4 << 20]) && !room.holds([4 << 20, 5 << 20]));
    /// # Ok::<(), vaddr::Error>(())
    /// ```
    pub fn room(&self) -> Room {
        let limits = self.0.heap.limits();
        if limits.has_real_pointers {
            return Room { total_bytes: u64::MAX, window_bytes: u64::MAX, part_bytes: u64::MAX };
        }
        let padding_bytes = limits.padded(2 * limits.alignment, 1);
        let window_bytes = limits.largest_bytes().saturating_sub(2 * limits.alignment);
        if !limits.spills {
            return Room { total_bytes: u64::MAX, window_bytes, part_bytes: window_bytes / 2 };
        }
        let budget_bytes = limits.budget_bytes;
        let total_bytes = budget_bytes - (PADDED_WINDOWS * padding_bytes).min(budget_bytes / 8);
        Room { total_bytes, window_bytes, part_bytes: (total_bytes / 4).min(window_bytes) }
    }
}

/// The number of windows whose padding [`Room::total_bytes`] allows for.
const PADDED_WINDOWS: u64 = 8;
