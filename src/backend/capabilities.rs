//! The optional features of a backend, and the rules that it does not need.

/// How two queues may use one buffer at the same time, when at least one of them writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// Not at all. Streams wait for each other whenever their allocations share a buffer.
    #[default]
    WholeBuffers,
    /// Through disjoint [sub-buffers](super::Backend::create_sub_buffer), as in OpenCL. A buffer and its
    /// sub-buffers, or two that overlap, are in use together only if all are just read.
    SubBuffers,
    /// On disjoint bytes.
    Bytes,
}

/// The optional features of a backend. By default it has none, and its streams overlap only on separate buffers.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Capabilities {
    /// How queues may share a buffer.
    pub sharing: Sharing,
    /// Whether queues implement [`begin_submission`](super::Queue::begin_submission),
    /// [`fence_after`](super::Queue::fence_after) and [`take_failures`](super::Queue::take_failures). If not,
    /// a device with several streams makes a marker after each command.
    pub numbered_submissions: bool,
    /// Whether a read or write may be submitted while another thread submits too. The library then keeps [blocking
    /// transfers](Self::blocking_transfers) outside its locks. This capability needs [`Sharing::Bytes`], and counts
    /// only without `numbered_submissions`, since such a transfer has no number.
    pub parallel_transfers: bool,
    /// Whether queues implement [`wait_for_foreign`](super::Queue::wait_for_foreign).
    pub foreign_fences: bool,
    /// Whether queues implement [`mark_timed`](super::Queue::mark_timed). If not, the library reads the host's clock in a
    /// callback.
    pub timed_fences: bool,
    /// Whether queues implement [`call`](super::Queue::call). If not, the library waits for the queue and runs the
    /// callback itself.
    pub callbacks: bool,
    /// Whether [`write`](super::Queue::write) and [`read`](super::Queue::read) may wait for the queue, given ordinary host
    /// memory.
    pub blocking_transfers: bool,
    /// Whether [`Stream::wait_for`](crate::Stream::wait_for) and [`Stream::copy_from`](crate::Stream::copy_from) are queued
    /// between backends that [share memory](super::Backend::shares_memory_with). If not, the caller waits in them.
    pub queued_peer_calls: bool,
    /// Whether launches honour [`Grid::offset`](crate::Grid::offset), or refuse it for a kernel that cannot. If not, the
    /// library refuses a grid that has one.
    pub grid_offsets: bool,
    /// Whether [`copy`](super::Queue::copy) accepts overlapping ranges.
    pub overlapping_copies: bool,
    /// Whether kernels take real pointers that no device knows, as [`BoundArg::Unknown`](super::BoundArg::Unknown).
    pub unknown_pointers: bool,
    /// Whether pins and [`copy_2d`](super::Queue::copy_2d) reach real pointers through a handle of the whole buffer, as
    /// with OpenCL's SVM. Such calls are then ordered against all work on that buffer.
    pub whole_buffer_handles: bool,
    /// The size of the pages that [`Buffer::release_pages`](super::Buffer::release_pages) takes of an ordinary buffer:
    /// a power of two up to 1 GiB. The value counts only with real pointers, and means that a page takes no memory
    /// until it is touched. The library then creates buffers far larger than it needs, and counts only the pages that
    /// it uses.
    pub page_bytes: Option<u64>,
}
