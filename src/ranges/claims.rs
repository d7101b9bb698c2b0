//! Gives commands a sub-buffer of just the bytes that they use, so that streams on one segment do not wait for each other.

use std::ops::Range;

use super::windows::Window;
use crate::backend::Sharing;
use crate::heap::overlap;
use crate::paging::Pager;
use crate::space::Mapping;

/// Whether claims are narrowed. A device with one stream is spared the sub-buffers.
#[inline]
pub(crate) fn narrows_claims(Pager { heap, scheduler, .. }: &Pager) -> bool {
    scheduler.has_independent_streams()
        && scheduler.capabilities.sharing == Sharing::SubBuffers
        && heap.limits.guard_bytes == 0
}

/// The part of a segment that a command on `addresses` has to itself.
pub(super) fn claimed_part(pager: &Pager, segment: Mapping, addresses: &Range<u64>) -> Mapping {
    if !narrows_claims(pager) || segment.is_reserved() {
        return segment;
    }
    let limits = &pager.heap.limits;
    let aligned = addresses.start - limits.padding(addresses.start)
        ..addresses.end.next_multiple_of(limits.alignment);
    segment.part(&overlap(&aligned, &segment.addresses()))
}

/// Narrows the windows' storage to the parts that the command claims. Its sub-buffers are then the same or apart.
#[inline]
pub(super) fn narrow_claims(pager: &Pager, windows: &mut [Window]) {
    if !narrows_claims(pager) {
        return;
    }
    for window in windows.iter_mut() {
        if let Some(storage) = window.storage {
            window.run = claimed_part(pager, storage, &window.run).addresses();
        }
    }
    Window::join_runs(windows);
    for window in windows {
        window.storage = window.storage.map(|it| it.part(&window.run));
    }
}
