//! Follows queued moves until their outcome is known, and fails the work that has relied on one that failed.

use super::damage::Lost;
use super::state::State;
use super::track::{Completion, Deferred, pop_if};
use super::uses::{Stamp, TimelineId};
use crate::heap::{Direction, Heap, Transfer};

impl State {
    /// Keeps a transfer, which is its timeline's latest submission, until it completes.
    pub fn add_transfer(&mut self, transfer: Transfer, completion: Completion) {
        let stamp @ Stamp { timeline, index } = completion.receipt.stamp;
        let track = &mut self.tracks[timeline];
        track.markers.push_back((index, completion.fence.clone()));
        track.transfers.push_back((transfer, completion));
        if !self.copy_queues.contains(&timeline) {
            self.copy_queues.push(timeline);
        }
        // This has the timeline polled.
        self.defer(stamp, Deferred::Drop(Box::new(())));
    }

    pub fn transfers(&self) -> impl Iterator<Item = &(Transfer, Completion)> {
        self.copy_queues.iter().flat_map(|&id| &self.tracks[id].transfers)
    }

    /// Tells the heap of a timeline's transfers that have been settled.
    pub fn complete_transfers(&mut self, timeline: TimelineId, heap: &Heap) {
        let track = &mut self.tracks[timeline];
        let settled = track.settled;
        while let Some((transfer, completion)) =
            pop_if(&mut track.transfers, |it| it.1.receipt.stamp.index <= settled)
        {
            let index = completion.receipt.stamp.index;
            let failure = track.failed.get(&index);
            heap.lock().complete_transfer(&heap.table, &transfer, failure.is_some());
            if let Some(failure) = failure
                && transfer.direction == Direction::ToDevice
            {
                let error = failure.error_on(track.serial);
                self.lost.push(Lost {
                    addresses: transfer.mapping.base
                        ..transfer.mapping.base + transfer.mapping.len_bytes,
                    submissions: index..=self.now,
                    error: error.context(format_args!("cannot move memory on {}", heap.device())),
                });
            }
            self.garbage.push(Box::new((transfer, completion)));
        }
    }

    /// Forgets the losses that no unsettled submission can have met.
    pub fn forget_lost(&mut self) {
        let journals = self.tracks.iter().filter_map(|(_, track)| track.journal.front());
        let oldest = journals.map(|entry| entry.index).min();
        self.lost.retain(|lost| oldest.is_some_and(|oldest| oldest <= *lost.submissions.end()));
    }
}
