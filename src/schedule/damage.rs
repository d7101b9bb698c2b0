//! The addresses whose contents are wrong, because the work that was to write them failed.
//!
//! A command that reads damaged memory damages the memory that it writes, unless its stream had already reported that
//! failure, so that the program went on knowingly. Any other write repairs the bytes that it covers.

use std::num::NonZeroU64;
use std::ops::{Range, RangeInclusive};
use std::sync::OnceLock;

use parking_lot::Mutex;
use rangemap::RangeMap;

use super::uses::Index;
use crate::backend::Rows;
use crate::error::Error;
use crate::kernel::Access;
use crate::sync::Arc;

/// Tells a timeline from the earlier ones that had its id.
pub(super) type Serial = Index;

const NO_STREAM: Serial = Serial::MAX;

/// A failure of work that no queue runs, such as an exchange between processes.
#[derive(Clone)]
pub(crate) struct Fault {
    pub error: Error,
    /// Whether the work has left its memory as it was. Once that has been reported, the memory no longer counts as damaged.
    pub is_harmless: bool,
}

/// The outcome of such work, which is known before any submission that waits for it ends.
pub(crate) type Verdict = Arc<OnceLock<Option<Fault>>>;

/// One failure, shared by all that it has reached. Clones are equal.
#[derive(Clone)]
pub(super) struct Failure(Arc<Shared>);

struct Shared {
    error: Error,
    /// The submission that has failed without changing its memory. Those that depend on it do real damage.
    harmless: Option<Index>,
    origin: Serial,
    /// The timelines that have reported it, and when. Only used under the schedule lock.
    reports: Mutex<Vec<(Serial, Index)>>,
}

impl Failure {
    pub fn new(error: Error, origin: Serial) -> Self {
        Self(Arc::new(Shared { error, harmless: None, origin, reports: Mutex::default() }))
    }

    pub fn of(Fault { error, is_harmless }: Fault, origin: Serial, submission: Index) -> Self {
        let harmless = is_harmless.then_some(submission);
        Self(Arc::new(Shared { error, harmless, origin, reports: Mutex::default() }))
    }

    pub fn is_from(&self, timeline: Serial) -> bool {
        self.0.origin == timeline
    }

    /// The error as `timeline` reports it.
    pub fn error_on(&self, timeline: Serial) -> Error {
        let error = self.0.error.clone();
        if self.is_from(timeline) || self.is_from(NO_STREAM) {
            error
        } else {
            error.context("the data comes from failed work on another stream")
        }
    }

    pub fn note_reported(&self, timeline: Serial, now: Index) {
        self.0.reports.lock().push((timeline, now));
    }

    pub fn was_reported_before(&self, timeline: Serial, index: Index) -> bool {
        self.0.reports.lock().iter().any(|&(reporter, when)| reporter == timeline && when < index)
    }
}

impl PartialEq for Failure {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Failure {}

/// The rows that a two-dimensional command touches within an operand.
#[derive(Clone, Copy)]
pub(crate) struct Stride {
    width_bytes: u64,
    pitch_bytes: NonZeroU64,
}

impl Stride {
    /// The strides of the destination and of the source, which have several rows that are not empty.
    pub fn of(rows: &Rows) -> [Self; 2] {
        [rows.dst_pitch_bytes, rows.src_pitch_bytes].map(|pitch_bytes| Self {
            width_bytes: rows.width_bytes,
            pitch_bytes: NonZeroU64::new(pitch_bytes).expect("a pitch is at least the width"),
        })
    }
}

/// One operand of a submission whose outcome is not known yet.
#[derive(Clone)]
pub(super) struct Entry {
    pub index: Index,
    pub addresses: Range<u64>,
    /// The allocation's generation, since real pointers recur.
    pub generation: u32,
    pub access: Access,
    /// Whether the command only makes new storage hold the zeros that its addresses had already. That repairs nothing.
    pub is_zeroing: bool,
    pub stride: Option<Stride>,
}

impl Entry {
    #[inline]
    pub fn new(index: Index, addresses: Range<u64>, generation: u32, access: Access) -> Self {
        Self { index, addresses, generation, access, is_zeroing: false, stride: None }
    }

    /// The runs of addresses that the command touches.
    fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = self.addresses;
        let (width_bytes, pitch_bytes) = match self.stride {
            Some(Stride { width_bytes, pitch_bytes }) => (width_bytes, pitch_bytes.get()),
            None => (end - start, end - start),
        };
        let starts =
            (0..(end - start).div_ceil(pitch_bytes)).map(move |row| start + row * pitch_bytes);
        starts.map(move |start| start..start + width_bytes)
    }
}

/// An allocation that failed to arrive. The submissions that used it before that was known have found other bytes
/// there, and their writes there are gone.
pub(super) struct Lost {
    pub addresses: Range<u64>,
    pub submissions: RangeInclusive<Index>,
    pub error: Error,
}

impl Lost {
    pub fn spoils(&self, entry: &Entry) -> bool {
        self.submissions.contains(&entry.index) && self.addresses.contains(&entry.addresses.start)
    }
}

#[derive(Clone, PartialEq, Eq)]
struct Mark {
    generation: u32,
    failure: Failure,
    is_harmless: bool,
}

#[derive(Default)]
pub(super) struct Damage(RangeMap<u64, Mark>);

impl Damage {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The failures whose damage an operand reads.
    pub fn read_by<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a Failure> {
        let marks = entry.runs().flat_map(|run| self.0.overlapping(run)).map(|(_, mark)| mark);
        let is_over = |Mark { failure, is_harmless, .. }: &Mark| {
            *is_harmless && failure.was_reported_before(failure.0.origin, entry.index)
        };
        marks
            .filter(move |mark| {
                entry.access != Access::Write
                    && mark.generation == entry.generation
                    && !is_over(mark)
            })
            .map(|mark| &mark.failure)
    }

    /// Applies an operand of a submission that succeeded, or else had this failure.
    pub fn apply(&mut self, entry: &Entry, failure: Option<&Failure>) {
        if !entry.access.writes() {
            return;
        }
        let mark =
            |failure, is_harmless| Mark { generation: entry.generation, failure, is_harmless };
        match failure {
            // The bytes are another allocation's. No stream has asked for them, so none may go on to read them.
            Some(failure) if entry.is_zeroing => {
                let error = failure.0.error.clone().context("new storage was not zeroed");
                self.0.insert(entry.addresses.clone(), mark(Failure::new(error, NO_STREAM), false));
            }
            None if entry.is_zeroing => {}
            Some(failure) if failure.0.harmless == Some(entry.index) => {
                let real = self
                    .0
                    .overlapping(&entry.addresses)
                    .filter(|(_, it)| !it.is_harmless && it.generation == entry.generation);
                let real = Vec::from_iter(real.map(|(run, mark)| (run.clone(), mark.clone())));
                self.0.insert(entry.addresses.clone(), mark(failure.clone(), true));
                self.0.extend(real);
            }
            Some(failure) => {
                entry.runs().for_each(|run| self.0.insert(run, mark(failure.clone(), false)))
            }
            None => entry.runs().for_each(|run| self.0.remove(run)),
        }
    }

    /// Keeps the damage of the allocations that still exist.
    pub fn retain(&mut self, is_live: impl Fn(u64, u32) -> bool) {
        let all = std::mem::take(&mut self.0).into_iter();
        self.0 =
            all.filter(|(addresses, mark)| is_live(addresses.start, mark.generation)).collect();
    }
}
