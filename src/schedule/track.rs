//! The scheduler's state for one timeline.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::OnceLock;

use rangemap::RangeMap;

use super::damage::{Entry, Failure, Serial, Verdict};
use super::timing::Timing;
use super::uses::{Index, Stamp, TimelineId};
use crate::backend::{Fence, Queue};
use crate::error::{DeviceName, Error, Result};
use crate::heap::Transfer;
use crate::space::BufferId;
use crate::sync::{Arc, Weak};

/// A sync reports only the first failure. A few more are kept, since a blocking write takes out its own.
const UNREPORTED_KEPT: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TimelineKind {
    Stream,
    /// A stream on a queue of the caller's, who may use that queue unseen.
    AdoptedStream,
    /// A group's own stream, which works on chunks. The member's stream reports its failures.
    Collective,
    /// The library's own, for moves and poison.
    Internal,
}

/// A fence that ends with a submission.
#[derive(Clone)]
pub(crate) struct Marker {
    pub(super) stamp: Stamp,
    pub(super) fence: Arc<dyn Fence>,
}

/// The scheduler that issued a receipt, as another device needs it.
pub(super) trait Issuer: Send + Sync {
    /// Works out the outcome of a submission that is known to have ended.
    fn settle_through(&self, stamp: Stamp) -> Result<()>;
}

/// Gets the outcome of one submission, once that has ended.
#[derive(Clone)]
pub(crate) struct Receipt {
    pub(super) stamp: Stamp,
    pub(super) outcome: Arc<OnceLock<Option<(Failure, Error)>>>,
}

impl Marker {
    pub fn index(&self) -> Index {
        self.stamp.index
    }

    pub fn is_done(&self) -> Result<bool> {
        self.fence.is_done()
    }

    pub fn timeline(&self) -> TimelineId {
        self.stamp.timeline
    }
}

impl Receipt {
    pub fn timeline(&self) -> TimelineId {
        self.stamp.timeline
    }

    pub fn is_settled(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub fn has_failed(&self) -> bool {
        self.outcome.get().is_some_and(Option::is_some)
    }
}

/// The handle for waiting until a transfer has completed.
#[derive(Clone)]
pub(crate) struct Completion {
    pub receipt: Receipt,
    pub fence: Arc<dyn Fence>,
}

/// A submission of another device, whose data a submission of this one takes.
pub(super) type Import = (Receipt, Weak<dyn Issuer>, DeviceName);

/// An action that waits for a submission to end.
pub(super) enum Deferred {
    Drop(Box<dyn Send>),
    RetiredBlock(BufferId),
}

/// A new track starts with all earlier indexes done. So its id can be reused while stamps still name the
/// track before it.
pub(super) struct Track {
    pub queue: Arc<dyn Queue>,
    /// `None` once it has been closed.
    pub kind: Option<TimelineKind>,
    pub serial: Serial,
    /// The timeline's latest submission, the latest that is known to have ended, and the latest whose outcome is known.
    pub submitted: Index,
    pub done: Index,
    pub settled: Index,

    /// Fences of submissions after `done`, oldest first.
    pub markers: VecDeque<(Index, Arc<dyn Fence>)>,
    /// The stamps that the submissions after `done` wait for, oldest first.
    pub waits: VecDeque<(Index, Stamp)>,
    /// For each other timeline, the latest submission that this one already waits for.
    pub awaited: BTreeMap<TimelineId, Index>,
    pub deferred: BTreeMap<Index, Vec<Deferred>>,
    pub is_polled: bool,
    /// The submission that is asked about to keep these lists short, and how many have come since it last was.
    pub checkpoint: Index,
    pub since_checkpoint: u32,

    /// The operands, receipts, imports, verdicts and transfers of submissions after `settled`, oldest first.
    pub journal: VecDeque<Entry>,
    pub receipts: VecDeque<Receipt>,
    pub imports: VecDeque<(Index, Import)>,
    pub verdicts: VecDeque<(Index, Verdict)>,
    pub transfers: VecDeque<(Transfer, Completion)>,
    /// The submissions after `settled` that wait for another device, oldest first.
    pub peers: VecDeque<(Index, DeviceName)>,
    /// The submissions after `settled` that are known to have failed.
    pub failed: RangeMap<Index, Failure>,
    pub unreported: Vec<Failure>,
    pub is_unsettled: bool,
    pub timing: Timing,
}

impl Track {
    pub fn new(queue: Arc<dyn Queue>, kind: TimelineKind, now: Index) -> Self {
        Self {
            queue,
            kind: Some(kind),
            serial: now,
            submitted: now,
            done: now,
            settled: now,
            markers: VecDeque::new(),
            waits: VecDeque::new(),
            awaited: BTreeMap::new(),
            deferred: BTreeMap::new(),
            is_polled: false,
            checkpoint: now,
            since_checkpoint: 0,
            journal: VecDeque::new(),
            receipts: VecDeque::new(),
            imports: VecDeque::new(),
            verdicts: VecDeque::new(),
            transfers: VecDeque::new(),
            peers: VecDeque::new(),
            failed: RangeMap::new(),
            unreported: Vec::new(),
            is_unsettled: false,
            timing: Timing::default(),
        }
    }

    /// A fence after all that the queue holds now.
    pub fn mark(&mut self) -> Result<Arc<dyn Fence>> {
        let fence = self.queue.mark()?;
        self.markers.push_back((self.submitted, fence.clone()));
        Ok(fence)
    }

    /// The nearest fence at or after a submission that is not known to have ended, and the index of the submission that
    /// the fence ends with.
    pub fn fence_after(&mut self, index: Index) -> Result<(Index, Arc<dyn Fence>)> {
        let nearest = self.markers.get(self.markers.partition_point(|marker| marker.0 < index));
        if nearest.is_none_or(|marker| marker.0 > index)
            && let Some(fence) = self.queue.fence_after(index)?
        {
            return Ok((index, fence));
        }
        nearest.cloned().map_or_else(|| Ok((self.submitted, self.mark()?)), Ok)
    }

    /// Asks the queue which commands have failed.
    pub fn collect_failures(&mut self) -> Result<()> {
        let mut found = Vec::new();
        let asked = self.queue.take_failures(&mut |index, error| found.push((index, error)));
        for (index, mut error) in found {
            // If the queue does not say which it was, any of them may be wrong.
            let indexes =
                index.map_or(self.settled + 1..self.submitted + 1, |index| index..index + 1);
            let later = self.peers.partition_point(|peer| peer.0 < indexes.start);
            if let Some((_, peer)) = self.peers.get(later).filter(|peer| peer.0 < indexes.end) {
                error = error.while_waiting_for(peer);
            }
            self.fail(indexes, Failure::new(error, self.serial));
        }
        asked
    }

    pub fn fail(&mut self, indexes: Range<Index>, failure: Failure) {
        let is_known = self.unreported.contains(&failure)
            || failure.was_reported_before(self.serial, Index::MAX);
        if !is_known && self.unreported.len() < UNREPORTED_KEPT {
            self.unreported.push(failure.clone());
        }
        if !indexes.is_empty() {
            self.failed.insert(indexes, failure);
        }
    }

    /// The first failure that has not been reported. The others count as reported with it.
    pub fn report(&mut self, now: Index) -> Result<()> {
        let first = self.unreported.first().map(|failure| failure.error_on(self.serial));
        self.unreported.drain(..).for_each(|failure| failure.note_reported(self.serial, now));
        first.map_or(Ok(()), Err)
    }
}

/// Removes the first item, if `condition` holds for it.
#[inline]
pub(super) fn pop_if<T>(queue: &mut VecDeque<T>, condition: impl FnOnce(&T) -> bool) -> Option<T> {
    queue.front().is_some_and(condition).then(|| queue.pop_front())?
}
