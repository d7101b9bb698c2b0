//! Works out the outcome of the submissions that have ended.
//!
//! A submission that has ended has waited for all that it conflicts with, so those are known to have ended
//! too. Replaying the journals in the order of submission therefore damages and repairs memory as the device
//! did. While nothing has failed, the journals are only thrown away.

use super::damage::{Entry, Failure, Fault};
use super::state::{State, is_done};
use super::track::{Import, Track, pop_if};
use super::uses::{Index, TimelineId};
use crate::addr::VAddr;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Heap;

impl State {
    /// Settles the submissions that have ended, up to `limit`. Stops before a submission whose import is not settled on
    /// its own device, and returns that import.
    pub fn settle(&mut self, mut limit: Index, heap: &Heap) -> Result<Option<Import>> {
        let (mut missing, mut has_failures) =
            (None, !self.damage.is_empty() || !self.lost.is_empty());
        for &timeline in &self.unsettled {
            let track = &mut self.tracks[timeline];
            track.collect_failures()?;
            track.take_verdicts();
            if !track.timing.steps.is_empty() {
                track.timing.finish((timeline, &*track.queue), track.done, &mut self.clocks, heap);
            }
            if let Some((index, import)) = track.take_imports().filter(|(index, _)| *index <= limit)
            {
                (limit, missing) = (index - 1, Some(import));
            }
            has_failures |= !track.failed.is_empty();
        }

        let mut entries = Vec::new();
        for &timeline in &self.unsettled {
            let track = &mut self.tracks[timeline];
            track.settled = track.settled.max(track.done.min(limit));
            let count = track.journal.partition_point(|entry| entry.index <= track.settled);
            self.journal_entries -= count;
            let ended = track.journal.drain(..count);
            if has_failures {
                entries.extend(ended.map(|entry| (timeline, entry)));
            }
        }
        for copy_queue in 0..self.copy_queues.len() {
            self.complete_transfers(self.copy_queues[copy_queue], heap);
        }
        entries.sort_by_key(|(_, entry)| entry.index);
        entries
            .chunk_by(|a, b| a.1.index == b.1.index)
            .for_each(|submission| self.replay(submission));
        if !self.lost.is_empty() {
            self.forget_lost();
        }
        if self.unbacked.len() > self.unbacked_limit || self.journal_entries == 0 {
            let all = std::mem::take(&mut self.unbacked).into_iter();
            self.unbacked = all.filter(|&(_, stamp)| !is_done(&self.tracks, stamp)).collect();
            self.unbacked_limit = 2 * self.unbacked.len();
        }
        // A journal may still hold a read of memory that has been freed, so its damage goes only once there is
        // much, or when that is cheap and safe.
        let is_quiet = self.journal_entries == 0 && self.damage.len() <= 16;
        if has_failures && (is_quiet || self.damage.len() > self.damage_limit.max(4096)) {
            self.damage.retain(|addr, generation| {
                heap.decode(VAddr::new(addr), 1).is_ok_and(|it| it.generation == generation)
            });
            self.damage_limit = 2 * self.damage.len();
        }

        self.unsettled.retain(|&timeline| {
            let track = &mut self.tracks[timeline];
            track.fill_receipts();
            track.is_unsettled = track.settled < track.done;
            if track.kind.is_none() && track.settled >= track.submitted {
                self.garbage.push(Box::new(self.tracks.remove(timeline).queue));
                return false;
            }
            track.is_unsettled
        });
        Ok(missing)
    }

    fn replay(&mut self, submission: &[(TimelineId, Entry)]) {
        let (track, index) = (&mut self.tracks[submission[0].0], submission[0].1.index);
        let read = || submission.iter().flat_map(|(_, entry)| self.damage.read_by(entry));
        let lost = self.lost.iter().find(|lost| submission.iter().any(|it| lost.spoils(&it.1)));
        if !track.failed.contains_key(&index) {
            if let Some(lost) = lost {
                track.fail(index..index + 1, Failure::new(lost.error.clone(), track.serial));
            } else if let Some(inherited) =
                read().find(|failure| !failure.was_reported_before(track.serial, index))
            {
                track.fail(index..index + 1, inherited.clone());
            } else if let Some(foreign) = read().find(|failure| !failure.is_from(track.serial)) {
                // Data from another stream's failure never reaches the host as a success.
                track.fail_receipt(index, foreign);
            }
        }
        submission.iter().for_each(|(_, entry)| self.damage.apply(entry, track.failed.get(&index)));
    }
}

impl Track {
    fn take_verdicts(&mut self) {
        while let Some((index, verdict)) = pop_if(&mut self.verdicts, |it| it.0 <= self.done) {
            // A queue that has failed may have ended without waiting.
            let early = || {
                let error =
                    Error::new(ErrorKind::Execution, "the stream did not wait for a collective");
                Some(Fault { error, is_harmless: false })
            };
            if let Some(fault) = verdict.get().cloned().unwrap_or_else(early) {
                self.fail(index..index + 1, Failure::of(fault, self.serial, index));
            }
        }
    }

    /// Takes over the failures of the imports that have ended. Returns the first that has no outcome yet.
    fn take_imports(&mut self) -> Option<(Index, Import)> {
        while let Some((index, import)) =
            self.imports.front().filter(|(index, _)| *index <= self.done).cloned()
        {
            match import.0.outcome.get() {
                None => return Some((index, import)),
                Some(None) => {}
                Some(Some((_, error))) => {
                    let error = error
                        .clone()
                        .context(format_args!("the source of a copy, on {}", import.2));
                    self.fail(index..index + 1, Failure::new(error, self.serial));
                }
            }
            self.imports.pop_front();
        }
        None
    }

    fn fail_receipt(&self, index: Index, failure: &Failure) {
        if let Ok(position) =
            self.receipts.binary_search_by_key(&index, |receipt| receipt.stamp.index)
        {
            let _ = self.receipts[position]
                .outcome
                .set(Some((failure.clone(), failure.error_on(self.serial))));
        }
    }

    fn fill_receipts(&mut self) {
        while let Some(receipt) =
            pop_if(&mut self.receipts, |receipt| receipt.stamp.index <= self.settled)
        {
            let failure = self.failed.get(&receipt.stamp.index);
            let _ = receipt
                .outcome
                .set(failure.map(|failure| (failure.clone(), failure.error_on(self.serial))));
        }
        while pop_if(&mut self.peers, |peer| peer.0 <= self.settled).is_some() {}
        if !self.failed.is_empty() {
            self.failed.remove(0..self.settled + 1);
        }
    }
}
