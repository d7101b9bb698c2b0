//! The host's work on one slice: it combines the members' slots, exchanges the pieces, and leaves the result in every slot.
//!
//! Each piece goes straight to the process that combines it, and from there to all. So a process sends 2(n-1)/n of a slice in two
//! rounds, and each element is computed once, in an order that depends only on the call and the members.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::slices::{Roster, Run, Slice};
use super::wire::Wire;
use crate::api::group::call::{Call, Pattern};
use crate::api::group::reduce::{Combiner, Step};
use crate::api::staging::{SLOT_BYTES, Staging, StagingCount};
use crate::backend::Fence;
use crate::error::{Error, Result};
use crate::schedule::{Fault, Receipt, Scheduler, Verdict};
use crate::sync::Arc;

/// A member's slot, on its way to the host.
pub(super) struct Delivery {
    pub memory: Arc<Staging>,
    /// Once these have ended, no command uses the slot until the exchange has.
    pub fences: Vec<Arc<dyn Fence>>,
    /// The outcomes of the reads, which `scheduler` works out.
    pub receipts: Vec<Receipt>,
    pub scheduler: Arc<Scheduler>,
    /// The parts of the slot that stand for a range's gaps, and so are to be zero.
    pub gaps: Vec<Range<usize>>,
    pub inputs: Vec<Run>,
    pub outputs: Vec<Run>,
}

/// The slice that this process offers.
pub(super) struct Offer {
    pub call: Call,
    pub slice: Slice,
    pub deliveries: Vec<Delivery>,
}

pub(super) struct Exchange {
    /// Or why this process gives the call up.
    pub offer: Result<Offer>,
    pub is_first: bool,
    /// For the call's last exchange.
    pub verdict: Option<Verdict>,
}

/// All that an exchange needs for itself alone.
pub(super) struct Host {
    pub wire: Wire,
    roster: Arc<Roster>,
    /// Where the other processes' parts of our piece arrive.
    inbox: Staging,
    inbox_bytes: usize,
    /// Results so far in single precision, for a slice of 16-bit floats.
    partial: Staging,
    /// Why the current call has been abandoned. Its later exchanges send nothing, in any process.
    fault: Option<Fault>,
}

const PARTIAL_BYTES: u64 = 2 * SLOT_BYTES;

impl Delivery {
    /// Waits for the slot, and says whether it holds the member's true input.
    fn arrive(&self) -> Result<()> {
        let waited = self.fences.iter().map(|fence| fence.wait()).fold(Ok(()), Result::and);
        let read = self.receipts.iter().try_for_each(|it| self.scheduler.outcome_of(it));
        waited.and(read).map_err(|error| error.context(self.scheduler.device()))
    }
}

impl Host {
    /// Leaves the group if it fails, so that the others do not wait.
    pub fn new(wire: Wire, roster: Arc<Roster>, count: &StagingCount) -> Result<Self> {
        let widening = if roster.members() > wire.size { 2 } else { 1 };
        let inbox_bytes = (wire.size as u64 - 1) * roster.most_piece_bytes(wire.rank) * widening;
        let (inbox, partial) =
            (Staging::new(count, inbox_bytes)?, Staging::new(count, PARTIAL_BYTES)?);
        Ok(Self { wire, roster, inbox, inbox_bytes: inbox_bytes as usize, partial, fault: None })
    }

    pub fn run(&mut self, Exchange { offer, is_first, verdict }: Exchange) {
        if is_first {
            self.fault = None;
        }
        let arrived = offer.and_then(|offer| {
            let arrivals = offer.deliveries.iter().map(Delivery::arrive).fold(Ok(()), Result::and);
            let call = offer.call;
            arrivals.map(|()| offer).map_err(|error| error.context(call))
        });
        let mut slots = arrived.as_ref().map_or(Vec::new(), |offer| slots_of(offer));
        if let Some(fault) = &mut self.fault {
            fault.is_harmless &= arrived.is_ok();
        } else {
            let terms = arrived.as_ref().map(|offer| offer.call.terms()).map_err(Error::clone);
            if let Err(error) = self.wire.agree(terms.as_deref().map_err(Error::clone)) {
                // The members of a reduction then write back what they have read.
                let is_harmless =
                    is_first && arrived.as_ref().is_ok_and(|it| it.call.combiner.is_some());
                self.fault = Some(Fault { error, is_harmless });
            } else if let Ok(offer) = &arrived
                && let Err(error) = self.exchange(offer, &mut slots)
            {
                self.fault = Some(Fault { error, is_harmless: false });
            }
        }
        if let Some(verdict) = verdict {
            verdict.get_or_init(|| self.fault.clone());
        }
    }

    fn exchange(&mut self, offer: &Offer, slots: &mut [&mut [u8]]) -> Result<()> {
        let Offer { call, slice, deliveries } = offer;
        let (ours, others) = slots.split_first_mut().expect("a process has a member");
        match call.combiner {
            Some(combiner) => {
                self.reduce(combiner, call.element_bytes as usize, slice, ours, others)?
            }
            None => {
                for (slot, delivery) in others.iter().zip(&deliveries[1..]) {
                    copy_runs(&delivery.inputs, slot, ours);
                }
            }
        }
        let (rank, mut pieces) = (self.wire.rank, slice.pieces_in(ours, 1));
        match call.pattern {
            Pattern::ReduceScatter(_) => {}
            Pattern::AllReduce(_) | Pattern::AllGather => {
                let own = &*std::mem::take(&mut pieces[rank]);
                self.wire
                    .round((0..pieces.len()).map(|to| (to, own)), pieces.into_iter().enumerate())?;
            }
            Pattern::Broadcast { root } => self.broadcast(self.roster.process_of(root), pieces)?,
        }
        for (slot, delivery) in others.iter_mut().zip(&deliveries[1..]) {
            copy_runs(&delivery.outputs, ours, slot);
        }
        Ok(())
    }

    /// The root deals the pieces out and the others pass them on, so that no process sends more than two slices.
    fn broadcast(&mut self, root: usize, mut pieces: Vec<&mut [u8]>) -> Result<()> {
        let (own, size) = (std::mem::take(&mut pieces[self.wire.rank]), pieces.len());
        if self.wire.rank == root {
            self.wire.round(pieces.iter().map(|piece| &**piece).enumerate(), [])?;
            pieces.clear();
        } else {
            self.wire.round([], [(root, &mut *own)])?;
        }
        let sends = (0..size).filter(|&to| to != root).map(|to| (to, &*own));
        self.wire.round(sends, pieces.into_iter().enumerate())
    }

    /// Leaves this process's piece of `ours` with the combination of all members'.
    fn reduce(
        &mut self,
        combiner: Combiner,
        element_bytes: usize,
        slice: &Slice,
        ours: &mut [u8],
        others: &[&mut [u8]],
    ) -> Result<()> {
        // SAFETY: both are initialised memory of these lengths, which only the host uses.
        let (inbox, partial) = unsafe {
            (
                std::slice::from_raw_parts_mut(self.inbox.as_mut_ptr(), self.inbox_bytes),
                std::slice::from_raw_parts_mut(self.partial.as_mut_ptr(), PARTIAL_BYTES as usize),
            )
        };
        let (partial, members) = (cast_slice_mut::<u8, f32>(partial), self.roster.members());
        // A sum within a process must not be rounded, so 16-bit floats then travel in single precision.
        let Some(narrow) = combiner.narrow.filter(|_| members > self.wire.size) else {
            others.iter().for_each(|slot| combiner.apply(Step::MIDDLE, slot, ours, &mut []));
            return self.scatter(combiner, slice.pieces_in(ours, 1), inbox, partial);
        };
        let sums = &mut partial[..ours.len() / element_bytes];
        (narrow.widen)(ours, sums);
        others.iter().for_each(|slot| combiner.apply(Step::MIDDLE, slot, ours, sums));
        let pieces = slice.pieces_in(sums, element_bytes).into_iter().map(cast_slice_mut).collect();
        self.scatter(Combiner::of::<f32>(combiner.op), pieces, inbox, &mut [])?;
        let rank = self.wire.rank;
        (narrow.round)(slice.pieces_in(sums, element_bytes)[rank], slice.pieces_in(ours, 1)[rank]);
        Ok(())
    }

    /// Sends each piece to its process, and combines those that arrive into ours.
    fn scatter(
        &mut self,
        combiner: Combiner,
        mut pieces: Vec<&mut [u8]>,
        inbox: &mut [u8],
        partial: &mut [f32],
    ) -> Result<()> {
        let (Wire { rank, size, .. }, members) = (&self.wire, self.roster.members());
        let (rank, size, own) = (*rank, *size, std::mem::take(&mut pieces[*rank]));
        let (inbox, len_bytes) = (&mut inbox[..(size - 1) * own.len()], own.len().max(1));
        let senders = (1..size).map(|hops| (rank + hops) % size);
        let sends = pieces.iter().map(|piece| &**piece).enumerate();
        self.wire.round(sends, senders.zip(inbox.chunks_mut(len_bytes)))?;
        let partial = partial.get_mut(..own.len() / 2).unwrap_or_default();
        // The steps within the processes have come first.
        for (theirs, index) in inbox.chunks(len_bytes).zip(members - size..) {
            combiner.apply(
                Step { index: index as u32, members: members as u32 },
                theirs,
                own,
                partial,
            );
        }
        Ok(())
    }
}

/// The slots of an offer that has arrived, with their gaps zeroed.
#[expect(clippy::mut_from_ref, reason = "the slots are shared with commands, which have ended")]
fn slots_of(offer: &Offer) -> Vec<&mut [u8]> {
    let slot_of = |delivery: &Delivery| {
        // SAFETY: a slice fits the slot, which is initialised. The slot's earlier commands have ended, and later ones wait for this exchange.
        let slot = unsafe {
            std::slice::from_raw_parts_mut(delivery.memory.as_mut_ptr(), offer.slice.len_bytes())
        };
        delivery.gaps.iter().for_each(|gap| slot[gap.clone()].fill(0));
        slot
    };
    offer.deliveries.iter().map(slot_of).collect()
}

fn copy_runs(runs: &[Run], from: &[u8], to: &mut [u8]) {
    runs.iter().for_each(|run| to[run.in_slot()].copy_from_slice(&from[run.in_slot()]));
}
