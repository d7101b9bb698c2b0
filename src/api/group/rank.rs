//! One member's streams, and its part in the steps of a collective.

use std::ops::Range;

use dashmap::DashMap;

use super::call::Call;
use super::reduce::{self, Reduce, Step};
use crate::addr::VAddr;
use crate::api::kernel::Kernel;
use crate::api::stream::Stream;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{Access, Arg};
use crate::schedule::TimelineKind;

pub(super) struct Rank {
    pub stream: Stream,
    /// The group's own, so that sending, receiving and adding overlap. Memory orders them.
    own: StepStreams,
    kernels: DashMap<(&'static str, Reduce), Kernel>,
}

/// The streams that a member's steps run on.
#[derive(Clone)]
pub(super) struct StepStreams {
    pub sending: Stream,
    pub receiving: Stream,
    pub adding: Stream,
}

impl Rank {
    pub fn new(stream: &Stream) -> Result<Self> {
        let device = stream.device();
        let open =
            || device.stream_on(TimelineKind::Collective, || device.0.scheduler.create_queue());
        let (sending, receiving) = (open()?, open()?);
        // A CPU does its own copying, and a chunk that it has just copied is still in its cache.
        let adding = if device.properties().is_cpu { receiving.clone() } else { open()? };
        Ok(Self {
            stream: stream.clone(),
            own: StepStreams { sending, receiving, adding },
            kernels: DashMap::new(),
        })
    }

    pub fn check(&self, call: &Call, addr: VAddr) -> Result<()> {
        self.stream.check(addr, call.len_bytes())?;
        if call.combiner.is_some() && call.len > 0 && !addr.get().is_multiple_of(call.element_bytes)
        {
            return Err(Error::new(
                ErrorKind::Misaligned,
                format!("{addr} is not aligned to {} bytes", call.element_bytes),
            ));
        }
        Ok(())
    }

    /// The kernel that a call needs, if any.
    pub fn kernel(&self, call: &Call) -> Result<Option<Kernel>> {
        let Some(combiner) = call.combiner.filter(|_| call.len > 0) else { return Ok(None) };
        let key = (call.element, combiner.op);
        if let Some(kernel) = self.kernels.get(&key) {
            return Ok(Some(kernel.clone()));
        }
        let kernel = combiner.kernel(self.stream.device())?;
        Ok(Some(self.kernels.entry(key).or_insert(kernel).clone()))
    }

    /// Without `overlap` everything runs on the member's stream, which saves a small call the hops between streams.
    pub fn streams(&self, overlap: bool) -> StepStreams {
        let own = || self.stream.clone();
        if overlap {
            self.own.clone()
        } else {
            StepStreams { sending: own(), receiving: own(), adding: own() }
        }
    }

    /// Orders the step streams after the member's stream.
    pub fn fork(&self, streams: &StepStreams) -> Result<()> {
        let mut session = self.stream.shared().scheduler.session();
        streams.all().iter().try_for_each(|step_stream| {
            session.follow(step_stream.timeline(), &[self.stream.timeline()])
        })
    }

    /// Orders the member's stream after the step streams. The join counts as a read of `results`, so the member's stream
    /// reports any damage there.
    pub fn join(&self, streams: &StepStreams, results: &[Range<u64>]) -> Result<()> {
        self.stream
            .shared()
            .scheduler
            .session()
            .follow(self.stream.timeline(), &streams.all().map(Stream::timeline))?;
        if results.iter().all(Range::is_empty) {
            return Ok(());
        }
        self.stream.read_over(results).map(drop)
    }
}

impl StepStreams {
    fn all(&self) -> [&Stream; 3] {
        [&self.sending, &self.receiving, &self.adding]
    }

    /// Combines `theirs`, which is a whole allocation, into `ours`. A reserved range is combined piece by piece, so
    /// that its segments need not be merged. A piece that finds no room on the device passes through `scratch`.
    /// If there are `partial` results, they take the place of `ours` between the first step and the last.
    pub fn combine(
        &self,
        (kernel, element_bytes): (&Kernel, u64),
        step: Step,
        [theirs, ours]: [VAddr; 2],
        len_bytes: u64,
        [partial, scratch]: [Option<VAddr>; 2],
    ) -> Result<()> {
        let (mut start, mut pieces_end) = (0, 0);
        for piece in self.adding.pieces(ours, len_bytes, Access::Read) {
            pieces_end += piece.len_bytes;
            let part_bytes = (pieces_end - start) / element_bytes * element_bytes;
            let add_to = |sum: VAddr| {
                let len = part_bytes / element_bytes;
                let part = |addr, access| Arg::pointer(addr, Some(part_bytes), Some(access));
                let partial = partial.map_or(VAddr::NULL.into(), |it| {
                    Arg::writes(it.cast::<f32>() + (start / element_bytes) as usize, len as usize)
                });
                let (theirs, sum) =
                    (part(theirs + start, Access::Read), part(sum, Access::ReadWrite));
                let args = (len as u32, step.index, step.members, theirs, sum, partial);
                // SAFETY: the kernel keeps to `len` elements of each extent, and they are in different allocations.
                unsafe { self.adding.launch(kernel, reduce::grid(kernel, len as usize), args) }
            };
            match (add_to(ours + start), scratch) {
                (Err(error), Some(scratch)) if error.kind() == ErrorKind::OutOfMemory => {
                    self.adding.copy_bytes(scratch, ours + start, part_bytes)?;
                    add_to(scratch)?;
                    self.adding.copy_bytes(ours + start, scratch, part_bytes)?;
                }
                (added, _) => added?,
            }
            start += part_bytes;
        }
        Ok(())
    }
}
