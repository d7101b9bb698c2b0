//! Follows queued moves until their outcome is known, and fails the work that has relied on one that failed.

use super::damage::Lost;
use super::state::State;
use super::track::{Deferred, Landing, pop_if};
use super::uses::{Stamp, TimelineId};
use crate::heap::Heap;
use crate::paging::{Direction, Flight};

impl State {
    /// Keeps a flight, which is its timeline's latest submission, until it lands.
    pub fn add_flight(&mut self, flight: Flight, landing: Landing) {
        let stamp @ Stamp { timeline, index } = landing.receipt.stamp;
        let track = &mut self.tracks[timeline];
        track.markers.push_back((index, landing.fence.clone()));
        track.flights.push_back((flight, landing));
        if !self.lanes.contains(&timeline) {
            self.lanes.push(timeline);
        }
        // This has the timeline polled.
        self.defer(stamp, Deferred::Drop(Box::new(())));
    }

    pub fn flights(&self) -> impl Iterator<Item = &(Flight, Landing)> {
        self.lanes.iter().flat_map(|&lane| &self.tracks[lane].flights)
    }

    /// Tells the heap of a timeline's flights that have been settled.
    pub fn land(&mut self, timeline: TimelineId, heap: &Heap) {
        let track = &mut self.tracks[timeline];
        let settled = track.settled;
        while let Some((flight, landing)) =
            pop_if(&mut track.flights, |it| it.1.receipt.stamp.index <= settled)
        {
            let index = landing.receipt.stamp.index;
            let failure = track.failed.get(&index);
            heap.note_landed(&flight, failure.is_some());
            if let Some(failure) = failure.filter(|_| flight.direction == Direction::ToDevice) {
                let error = failure.error_on(track.serial);
                self.lost.push(Lost {
                    addresses: flight.mapping.base..flight.mapping.base + flight.mapping.len_bytes,
                    submissions: index..=self.now,
                    error: error.context(format_args!("cannot move memory on {}", heap.device())),
                });
            }
            self.garbage.push(Box::new((flight, landing)));
        }
    }

    /// Forgets the losses that no unsettled submission can have met.
    pub fn forget_lost(&mut self) {
        let journals = self.tracks.iter().filter_map(|(_, track)| track.journal.front());
        let oldest = journals.map(|entry| entry.index).min();
        self.lost.retain(|lost| oldest.is_some_and(|oldest| oldest <= *lost.submissions.end()));
    }
}
