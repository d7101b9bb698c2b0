//! A device's counts.

use crate::heap::HeapState;

macro_rules! stats {
    ($heap:ident; $($(#[$doc:meta])* $name:ident = $value:expr,)*) => {
        /// A device's counts at one moment.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Stats {
            pub(super) const NONE: Self = Self { $($name: 0,)* };

            pub(super) fn of($heap: &HeapState) -> Self {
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
    heap;
    /// Allocations that have not been freed.
    live_allocations = heap.live_allocations,
    /// Their sizes, as requested, wherever their bytes are.
    live_bytes = heap.live_bytes,
    /// The most that `live_bytes` has been.
    peak_live_bytes = heap.peak_live_bytes,
    /// The sizes of the driver buffers, including those that only wait for their work to end.
    reserved_bytes = heap.pool.reserved_bytes,
    /// The most that `reserved_bytes` has been.
    peak_reserved_bytes = heap.pool.peak_reserved_bytes,
    /// The limit on `reserved_bytes`.
    budget_bytes = heap.pool.limits.budget_bytes,
    /// The sizes of adopted memory, which the other counts leave out.
    adopted_bytes = heap.adopted_bytes,
    /// Driver buffers created so far.
    driver_allocations = heap.pool.blocks_added,
    /// Driver buffers released so far.
    driver_frees = heap.pool.blocks_released,
    /// Bytes that compaction has moved so far. A move through the host counts once.
    moved_bytes = heap.residency.moved_bytes,
    /// Bytes that spilling has copied to the host so far.
    spilled_bytes = heap.residency.spilled_bytes,
    /// Bytes brought back from the host so far.
    restored_bytes = heap.residency.restored_bytes,
    /// The part of `live_bytes` that is spilled now, and so only on the host.
    absent_bytes = heap.residency.absent_bytes,
    /// The host memory in use: `absent_bytes`, and the copies of what came back and is unchanged.
    host_bytes = heap.residency.host_bytes,
}
