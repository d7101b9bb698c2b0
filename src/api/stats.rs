//! A device's counts.

use crate::heap::Counts;

macro_rules! stats {
    ($counts:ident, $staging:ident; $($(#[$doc:meta])* $name:ident = $value:expr,)*) => {
        /// A device's counts at one moment.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Stats {
            pub(super) fn of($counts: &Counts, $staging: u64) -> Self {
                Self { $($name: $value,)* }
            }

            /// Each count with its field's name.
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name),)*].into_iter()
            }
        }
    };
}

stats! {
    counts, staging_bytes;
    /// Allocations that have not been freed.
    live_allocations = counts.live_allocations,
    /// The sizes of the live allocations, as requested, wherever their bytes are. A reserved range counts with the
    /// storage that it has.
    live_bytes = counts.live_bytes + counts.unstored_bytes,
    /// The most that `live_bytes` has been, since the device opened or [`reset_peaks`](crate::Device::reset_peaks) was called.
    peak_live_bytes = counts.peak_live_bytes,
    /// The sizes of the driver buffers, including those that only wait for their work to end. On the CPU,
    /// pages that are unused or have been released do not count.
    reserved_bytes = counts.reserved_bytes,
    /// The most that `reserved_bytes` has been, since the device opened or [`reset_peaks`](crate::Device::reset_peaks) was called.
    peak_reserved_bytes = counts.peak_reserved_bytes,
    /// The limit on `reserved_bytes`.
    budget_bytes = counts.budget_bytes,
    /// The sizes of adopted memory, which the other counts leave out.
    adopted_bytes = counts.adopted_bytes,
    /// Driver buffers created so far.
    driver_allocations = counts.blocks_added,
    /// Driver buffers released so far.
    driver_frees = counts.blocks_released,
    /// Bytes that compaction and merges have moved so far. A move through the host counts once.
    moved_bytes = counts.traffic.moved_bytes,
    /// Bytes that spilling has copied to the host or its folder so far, or has queued for that.
    spilled_bytes = counts.traffic.spilled_bytes,
    /// Bytes that have been copied back from the host or from files so far.
    restored_bytes = counts.traffic.restored_bytes,
    /// The part of `live_bytes` that is not on the device now, but in the host's memory or in a file.
    absent_bytes = counts.absent_bytes + counts.unstored_bytes,
    /// The part of `absent_bytes` that lies in `spill-dir`.
    folder_bytes = counts.folder_bytes,
    /// The part of `absent_bytes` that lies in mapped files.
    mapped_bytes = counts.mapped_bytes,
    /// The space that the device holds in `spill-dir`, used or not. A trim gives back the unused part.
    disk_bytes = counts.disk_bytes,
    /// Bytes that have been written to `spill-dir` so far.
    file_written_bytes = counts.traffic.file_written_bytes,
    /// Bytes that have been read from `spill-dir` and from mapped files so far.
    file_read_bytes = counts.traffic.file_read_bytes,
    /// The host memory that the device holds: the copies of memory that is spilled, resident and unchanged, or being transferred,
    /// the memory that is kept for later copies until a trim, and `staging_bytes`.
    host_bytes = counts.host_bytes + staging_bytes,
    /// The host memory through which queued copies and fills reach this device.
    staging_bytes = staging_bytes,
    /// How often a call has used spilled memory that was not yet on its way back.
    demand_misses = counts.traffic.demand_misses,
    /// How often a call has used memory that was brought back in advance.
    prefetch_hits = counts.prefetch_hits,
    /// How long calls have been blocked while room was made or memory moved, in nanoseconds. This includes the kernels that a
    /// move had to wait for, so it is not the time that paging costs.
    wait_nanos = counts.traffic.wait_nanos,
    /// How long streams have stood idle, waiting for memory, in nanoseconds. It is measured only with `trace=`, and counts
    /// work that a sync or a read has seen end.
    idle_nanos = counts.traffic.idle_nanos,
}
