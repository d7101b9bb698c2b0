//! What a backend allows beyond the rules that every backend may rely on.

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

/// The freedoms that let a backend's streams overlap. By default it has none.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Concurrency {
    /// How queues may share a buffer.
    pub sharing: Sharing,
    /// Whether queues implement [`begin_submission`](super::Queue::begin_submission),
    /// [`fence_after`](super::Queue::fence_after) and [`take_failures`](super::Queue::take_failures). If not,
    /// a device with several streams makes a marker after each command.
    pub numbered_submissions: bool,
    /// Whether a read or write may be submitted while another thread submits too. The library then keeps
    /// [blocking transfers](super::Properties::blocking_transfers) outside its locks. It needs
    /// [`Sharing::Bytes`], and counts only without `numbered_submissions`, since such a transfer has no number.
    pub parallel_transfers: bool,
    /// Whether queues implement [`wait_for_foreign`](super::Queue::wait_for_foreign).
    pub foreign_fences: bool,
}
