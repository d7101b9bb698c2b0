//! Checks a collective, and queues it as chunks that travel round a ring of the members.
//!
//! Each member's share of the buffer goes round once to be combined, and once more to be copied. So a member sends
//! 2(n-1)/n of the buffer, and each element of the result is computed on one device, in an order that depends only on the call.
//! Partial sums of 16-bit floats are twice as large, so there each member sends its part of a share straight to the owner.
//! All waits point at commands that were queued earlier, so the devices cannot deadlock.

use std::cell::Cell;
use std::ops::Range;

use super::call::{Call, Pattern, share};
use super::rank::{Rank, StepStreams};
use super::reduce::Step;
use crate::addr::VAddr;
use crate::api::allocation::Allocation;
use crate::api::kernel::Kernel;
use crate::api::operand::Operand;
use crate::api::staging::SLOT_BYTES;
use crate::api::stream::Stream;
use crate::api::submit::Resident;
use crate::backend::Rows;
use crate::error::{Error, ErrorKind, Result};

/// The chunks that a member has under way: one leaves, one arrives, one is added, and one absorbs the jitter.
const WAVE: u64 = 4;

/// Smaller chunks cost more in commands than their overlap gains, so only a shortage makes them.
const SMALL_BYTES: u64 = 64 << 10;
const LEAST_CHUNK_BYTES: u64 = 1 << 10;

/// The members in this process.
pub(super) struct Ring {
    ranks: Vec<Rank>,
    /// The number of members in the processes before this one.
    pub first_rank: usize,
}

/// A member during one call.
struct Participant<'a> {
    stream: &'a Stream,
    addr: VAddr,
    streams: StepStreams,
    kernel: Option<Kernel>,
    /// Where the chunks of a wave arrive before they are added.
    inbox: Vec<Allocation<u8>>,
    /// For each chunk of the inbox, its results so far in single precision, if the plan is direct.
    partials: Vec<Allocation<f32>>,
    /// Where a chunk of a reserved range is added if it cannot come to the device.
    scratch: Option<Allocation<u8>>,
    /// On a device that spills: all those, and the buffer unless it is a range. So no step can find them out of reach.
    resident: Option<Resident<'a>>,
}

struct Plan<'a> {
    call: &'a Call,
    participants: Vec<Participant<'a>>,
    /// Each member's, in bytes.
    shares: Vec<Range<u64>>,
    chunk_bytes: u64,
    /// Whether the chunks that are to be combined go straight to their owner, in several steps.
    is_direct: bool,
    /// Whether a write to any member's buffer has been queued.
    has_written: Cell<bool>,
}

pub(super) fn blame(rank: usize, stream: &Stream) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("member {rank} on {}", stream.device()))
}

impl Ring {
    pub fn new(streams: &[Stream]) -> Result<Self> {
        if streams.is_empty() {
            return Err(Error::invalid("a group needs at least one stream"));
        }
        let member = |(rank, stream)| Rank::new(stream).map_err(blame(rank, stream));
        Ok(Self {
            ranks: streams.iter().enumerate().map(member).collect::<Result<_>>()?,
            first_rank: 0,
        })
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn rank(&self, index: usize) -> &Rank {
        &self.ranks[index]
    }

    pub fn stream(&self, rank: usize) -> &Stream {
        &self.ranks[rank].stream
    }

    pub fn run(&self, call: &Call, addrs: &[VAddr]) -> Result<()> {
        let queued = self.check(call, addrs, self.size()).and_then(|()| {
            let kernel = |(rank, member): (usize, &Rank)| {
                member.kernel(call).map_err(blame(rank, &member.stream))
            };
            let kernels = self.ranks.iter().enumerate().map(kernel).collect::<Result<_>>()?;
            if self.size() > 1 && call.len_bytes() > 0 {
                self.queue(&self.plan(call, addrs, kernels)?)
            } else {
                Ok(())
            }
        });
        queued.map_err(|error| error.context(call))
    }

    /// `members` counts those of all processes.
    pub fn check(&self, call: &Call, addrs: &[VAddr], members: usize) -> Result<()> {
        let (size, place) =
            (self.size(), if members > self.size() { " in this process" } else { "" });
        if addrs.len() != size {
            return Err(Error::invalid(format!(
                "the group has {size} members{place}, and got {} addresses",
                addrs.len()
            )));
        } else if matches!(call.pattern, Pattern::Broadcast { root } if root >= members) {
            return Err(Error::invalid(format!("the group has only {members} members")));
        }
        let check = |index: usize| {
            let shares_bytes = |other: &usize| {
                self.stream(*other).device() == self.stream(index).device()
                    && addrs[*other].get().abs_diff(addrs[index].get()) < call.len_bytes()
            };
            self.ranks[index].check(call, addrs[index])?;
            match (0..index).find(shares_bytes).map(|other| self.first_rank + other) {
                Some(other) => {
                    Err(Error::invalid(format!("its range overlaps that of member {other}")))
                }
                None => Ok(()),
            }
        };
        (0..size).try_for_each(|index| {
            check(index).map_err(blame(self.first_rank + index, self.stream(index)))
        })
    }

    /// Gets all the memory that the call needs, so that a shortage refuses it whole.
    fn plan<'a>(
        &'a self,
        call: &'a Call,
        addrs: &[VAddr],
        kernels: Vec<Option<Kernel>>,
    ) -> Result<Plan<'a>> {
        let (size, len_bytes, unit_bytes) = (self.size(), call.len_bytes(), call.element_bytes);
        // Each share costs a command on every member, so a small all-reduce has fewer shares. The last members own them.
        let owners = match call.pattern {
            Pattern::AllReduce(_) => len_bytes.div_ceil(SMALL_BYTES).min(size as u64) as usize,
            _ => size,
        };
        let is_small = len_bytes <= SMALL_BYTES && (size == 2 || owners == 1);
        let share_of = |rank: usize| match call.pattern {
            _ if rank + owners < size => 0..0,
            Pattern::Broadcast { root } => 0..if rank == root { len_bytes } else { 0 },
            _ => {
                let Range { start, end } = share(rank + owners - size, owners, call.len);
                start as u64 * unit_bytes..end as u64 * unit_bytes
            }
        };
        // A stream that has reported a failure reads its damage without complaint, and so would pass it on unnoticed.
        let overlaps = !is_small
            || self.ranks.iter().any(|member| member.stream.shared().scheduler.has_damage());
        let participant = |((member, &addr), kernel): ((&'a Rank, _), _)| Participant {
            stream: &member.stream,
            addr,
            streams: member.streams(overlaps),
            kernel,
            inbox: Vec::new(),
            partials: Vec::new(),
            scratch: None,
            resident: None,
        };
        let participants = self.ranks.iter().zip(addrs).zip(kernels).map(participant).collect();
        let mut plan = Plan {
            call,
            participants,
            shares: (0..size).map(share_of).collect(),
            chunk_bytes: 0,
            is_direct: call.combiner.is_some() && unit_bytes == 2 && size > 2,
            has_written: Cell::new(false),
        };

        let limits = self.ranks.iter().map(|member| member.stream.shared().heap.limits());
        let most_bytes = limits
            .map(|it| it.max_buffer_bytes.min(it.budget_bytes() / WAVE) / 4)
            .fold(SLOT_BYTES, u64::min);
        let mut chunk_bytes = plan.longest_share().div_ceil(WAVE).max(SMALL_BYTES).min(most_bytes);
        loop {
            plan.chunk_bytes = chunk_bytes.next_multiple_of(unit_bytes).max(unit_bytes);
            match plan.allocate_inboxes() {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && chunk_bytes > LEAST_CHUNK_BYTES =>
                {
                    chunk_bytes /= 4
                }
                allocated => break allocated?,
            }
        }
        for (rank, participant) in plan.participants.iter().enumerate() {
            if call.pattern != (Pattern::Broadcast { root: rank }) {
                participant
                    .streams
                    .receiving
                    .secure(participant.addr, &Rows::single(len_bytes), true)
                    .map_err(blame(rank, self.stream(rank)))?;
            }
        }
        Ok(plan)
    }

    fn queue(&self, plan: &Plan<'_>) -> Result<()> {
        let members = || self.ranks.iter().zip(&plan.participants).enumerate();
        // Within one device the receiver does the copying, so the sender's stream deals with the receiver's step
        // streams too.
        let neighbours_of = |rank: usize| {
            let others = (1..if plan.is_direct { self.size() } else { 2 })
                .map(move |hops| (rank + hops) % self.size());
            let streams = others.map(|other| &plan.participants[other].streams);
            streams.filter(move |it| it.receiving.device() == self.stream(rank).device())
        };
        for (rank, (member, participant)) in members() {
            let mut all = neighbours_of(rank).chain([&participant.streams]);
            all.try_for_each(|streams| member.fork(streams))
                .map_err(blame(rank, &member.stream))?;
        }
        let mut outcome = plan.queue_waves();
        // Every stream must wait for the queued steps, even after a failure.
        for (rank, (member, participant)) in members() {
            let joined = neighbours_of(rank)
                .map(|streams| member.join(streams, &[]))
                .fold(Ok(()), Result::and);
            outcome = outcome.and(
                joined
                    .and(member.join(&participant.streams, &[plan.result_of(rank)]))
                    .map_err(blame(rank, &member.stream)),
            );
        }
        if let Err(error) = &outcome
            && plan.has_written.get()
        {
            for (rank, (member, _)) in
                members().filter(|&(rank, _)| !plan.result_of(rank).is_empty())
            {
                // If this fails too, the memory has been freed.
                let _ = member.stream.break_off(&[plan.result_of(rank)], "a collective", error);
            }
        }
        outcome
    }
}

impl Participant<'_> {
    /// Allocates an inbox of `slots` chunks, if the member adds.
    fn prepare(&mut self, slots: u64, chunk_bytes: usize, is_direct: bool) -> Result<()> {
        let (stream, allocate) = (self.stream, || self.streams.receiving.allocate(chunk_bytes));
        let (spills, is_range) =
            (stream.shared().heap.limits().spills, stream.is_reserved(self.addr));
        if self.kernel.is_some() {
            self.inbox = (0..slots).map(|_| allocate()).collect::<Result<_>>()?;
            if is_direct {
                self.partials = (0..slots)
                    .map(|_| self.streams.adding.allocate(chunk_bytes / 2))
                    .collect::<Result<_>>()?;
            }
            self.scratch = (spills && is_range).then(allocate).transpose()?;
        }
        if spills {
            let own = self.inbox.iter().chain(&self.scratch).map(Allocation::addr);
            let all = own
                .chain(self.partials.iter().map(Allocation::addr))
                .chain((!is_range).then_some(self.addr));
            let operands = Vec::from_iter(all.map(|addr| Operand::source(addr, 0)));
            self.resident = Some(stream.shared().keep_resident(stream.timeline(), &operands)?);
        }
        Ok(())
    }
}

impl Plan<'_> {
    fn longest_share(&self) -> u64 {
        self.shares.iter().map(|share| share.end - share.start).max().unwrap_or(0)
    }

    /// The addresses that a member is promised something in.
    fn result_of(&self, rank: usize) -> Range<u64> {
        let bytes = match self.call.pattern {
            Pattern::ReduceScatter(_) => self.shares[rank].clone(),
            Pattern::Broadcast { root } if root == rank => 0..0,
            _ => 0..self.call.len_bytes(),
        };
        let start = self.participants[rank].addr.get();
        start + bytes.start..start + bytes.end
    }

    fn allocate_inboxes(&mut self) -> Result<()> {
        let (chunks, len) = (
            self.longest_share().div_ceil(self.chunk_bytes),
            self.longest_share().min(self.chunk_bytes),
        );
        for participant in &mut self.participants {
            (participant.resident, participant.scratch) = (None, None);
            (participant.inbox, participant.partials) = (Vec::new(), Vec::new());
        }
        for (rank, participant) in self.participants.iter_mut().enumerate() {
            participant
                .prepare(chunks.min(WAVE), len as usize, self.is_direct)
                .map_err(blame(rank, participant.stream))?;
        }
        Ok(())
    }

    /// A wave takes a few chunks of each share all the way round, while they are still in a cache or on the device.
    fn queue_waves(&self) -> Result<()> {
        let size = self.participants.len();
        let steps = match self.call.pattern {
            Pattern::AllReduce(_) => 0..2 * (size - 1),
            Pattern::ReduceScatter(_) => 0..size - 1,
            Pattern::AllGather | Pattern::Broadcast { .. } => size - 1..2 * (size - 1),
        };
        for wave in 0..self.longest_share().div_ceil(WAVE * self.chunk_bytes) {
            for (step, slot) in
                steps.clone().flat_map(|step| (0..WAVE).map(move |slot| (step, slot)))
            {
                for (owner, share) in self.shares.iter().enumerate() {
                    let start = share.start + (wave * WAVE + slot) * self.chunk_bytes;
                    // A share starts with the member after its owner, and so is complete when it reaches the owner.
                    let from = (owner + 1 + step) % size;
                    let inbox = (step < size - 1).then_some((
                        slot as usize,
                        Step { index: step as u32, members: size as u32 },
                    ));
                    let to =
                        if self.is_direct && inbox.is_some() { owner } else { (from + 1) % size };
                    if start < share.end {
                        self.pass_on(
                            [from, to],
                            start..share.end.min(start + self.chunk_bytes),
                            inbox,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Sends some bytes to another member, which adds them if they arrive in a slot of its `inbox`.
    fn pass_on(
        &self,
        [rank, next]: [usize; 2],
        bytes: Range<u64>,
        inbox: Option<(usize, Step)>,
    ) -> Result<()> {
        let (from, to, len_bytes) =
            (&self.participants[rank], &self.participants[next], bytes.end - bytes.start);
        let ours = to.addr + bytes.start;
        let arrival = inbox.map_or(ours, |(slot, _)| to.inbox[slot].addr());
        let sent = to.streams.receiving.copy_from_async(
            arrival,
            &from.streams.sending,
            from.addr + bytes.start,
            len_bytes as usize,
        );
        let [source, target] = [from, to].map(|participant| participant.streams.sending.device());
        sent.map_err(|error| {
            error.context(format_args!(
                "from member {rank} on {source} to member {next} on {target}"
            ))
        })?;
        self.has_written.set(true);
        if let Some(kernel) = &to.kernel
            && let Some((slot, step)) = inbox
        {
            to.streams
                .combine(
                    (kernel, self.call.element_bytes),
                    step,
                    [arrival, ours],
                    len_bytes,
                    [
                        to.partials.get(slot).map(Allocation::addr),
                        to.scratch.as_ref().map(Allocation::addr),
                    ],
                )
                .map_err(blame(next, &to.streams.adding))
        } else {
            Ok(())
        }
    }
}
