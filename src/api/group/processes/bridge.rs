//! Joins the processes, and queues the slices of a collective.

use std::collections::VecDeque;

use super::exchange::{Exchange, Host, Offer};
use super::link::Link;
use super::port::{Port, await_exchange};
use super::slices::{Roster, Slice, Slices};
use super::transport::Transport;
use super::wire::Wire;
use crate::addr::VAddr;
use crate::api::group::call::Call;
use crate::api::group::ring::{Ring, blame};
use crate::api::staging::{SLOTS, Slot};
use crate::api::stream::Stream;
use crate::backend::Fence;
use crate::error::{Error, Result};
use crate::schedule::Verdict;
use crate::sync::{Arc, LockRank, Mutex};

/// The processes must run the same protocol, and read each other's numbers.
const DIALECT: &str = concat!("vaddr ", env!("CARGO_PKG_VERSION"));

/// More would leave a slice's pieces no room for their rounding.
const MOST_PROCESSES: usize = 1 << 16;

pub(in crate::api::group) struct Bridge {
    roster: Arc<Roster>,
    process: usize,
    link: Arc<Link>,
    /// Locked for a whole call, so that the calls of several threads do not mingle.
    slots: Mutex<Slots>,
}

struct Slots {
    /// [`SLOTS`] for each member, which the slices take in turn.
    of_members: Vec<Vec<Slot>>,
    next: usize,
}

/// A call that is being queued.
struct Passage<'a> {
    bridge: &'a Bridge,
    ring: &'a Ring,
    call: &'a Call,
    slices: Slices<'a>,
    ports: Vec<Port>,
    verdict: Verdict,
    /// How many slices have been posted, and the latest one's exchange.
    posted: usize,
    latest: Option<Arc<dyn Fence>>,
    has_written: bool,
}

fn slots_for(stream: &Stream) -> Result<Vec<Slot>> {
    (0..SLOTS).map(|_| Slot::new(&stream.shared().staging, &[stream.device().backend()])).collect()
}

impl Bridge {
    /// Waits for all processes, and fails in all if one cannot take part. A process that is alone needs no bridge.
    pub fn join(streams: &[Stream], transport: Box<dyn Transport>) -> Result<(Ring, Option<Self>)> {
        let usable = transport.check();
        let mut wire = Wire::new(transport)?;
        if wire.size == 1 {
            return usable.and_then(|()| Ok((Ring::new(streams)?, None)));
        } else if wire.size > MOST_PROCESSES {
            return Err(Error::unsupported(format!(
                "a group spans at most {MOST_PROCESSES} processes"
            )));
        }
        let prepared = usable.and_then(|()| {
            Ok((Ring::new(streams)?, streams.iter().map(slots_for).collect::<Result<Vec<_>>>()?))
        });
        let order = if cfg!(target_endian = "big") { "big" } else { "little" };
        let dialect = format!("{DIALECT}, {order}-endian");
        wire.agree(prepared.as_ref().map(|_| &*dialect).map_err(Error::clone))?;
        let (mut ring, of_members) = prepared?;
        let counts = wire.poll(Ok(&streams.len().to_string()))?;
        let count = |text: &String| {
            text.parse().map_err(|_| Error::invalid("the transport garbles messages"))
        };
        let counts = counts.iter().map(count).collect::<Result<Vec<usize>>>()?;
        let (roster, process) = (Arc::new(Roster::new(counts.into_iter())), wire.rank);
        let link = Link::new(Host::new(wire, roster.clone(), &streams[0].shared().staging)?);
        ring.first_rank = roster.ranks_of(process).start;
        let slots = Mutex::new(LockRank::Ring, Slots { of_members, next: 0 });
        Ok((ring, Some(Self { roster, process, link, slots })))
    }

    pub fn members(&self) -> usize {
        self.roster.members()
    }

    pub fn leave(&self) {
        self.link.leave();
    }

    /// Takes this process's turn in a collective, and makes that fail in the others.
    pub fn decline(&self, ring: &Ring, reason: &Error) {
        let _slots = self.slots.lock();
        self.post_refusal(ring, reason);
    }

    fn post_refusal(&self, ring: &Ring, reason: &Error) {
        let refusal =
            self.link.post(Exchange { offer: Err(reason.clone()), is_first: true, verdict: None });
        if await_exchange(&ring.rank(0).streams(true).receiving, &refusal).is_err() {
            let _ = refusal.wait();
        }
    }

    pub fn run(&self, ring: &Ring, call: &Call, addrs: &[VAddr]) -> Result<()> {
        let mut slots = self.slots.lock();
        let prepared = self.prepare(ring, call, addrs).map_err(|error| error.context(call));
        let mut passage = prepared.inspect_err(|error| self.post_refusal(ring, error))?;
        let queued = passage.queue(&mut slots).and_then(|()| passage.join());
        queued
            .map_err(|error| error.context(call))
            .inspect_err(|error| passage.break_off(&mut slots, error))
    }

    /// Does all that can refuse the call before any data moves.
    fn prepare<'a>(
        &'a self,
        ring: &'a Ring,
        call: &'a Call,
        addrs: &[VAddr],
    ) -> Result<Passage<'a>> {
        ring.check(call, addrs, self.members())?;
        let slices = Slices::new(call, &self.roster);
        let port = |(rank, &addr): (usize, &VAddr)| {
            let member = ring.rank(rank - ring.first_rank);
            // A stream that has reported a failure reads its own damage without complaint.
            let overlaps = slices.count > 1 || member.stream.shared().scheduler.has_damage();
            let (input, outputs) = (slices.input_of(rank), slices.outputs_of(rank));
            let port = Port { addr, streams: member.streams(overlaps), input, outputs };
            let ready = port.secure().and_then(|()| member.fork(&port.streams));
            ready.map(|()| port).map_err(blame(rank, &member.stream))
        };
        let ports =
            self.roster.ranks_of(self.process).zip(addrs).map(port).collect::<Result<_>>()?;
        Ok(Passage {
            bridge: self,
            ring,
            call,
            slices,
            ports,
            verdict: Verdict::default(),
            posted: 0,
            latest: None,
            has_written: false,
        })
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Passage<'_> {
    fn blame(&self, member: usize) -> impl Fn(Error) -> Error {
        blame(self.ring.first_rank + member, self.ring.stream(member))
    }

    /// The reads run ahead by all the slots, so that they overlap the exchanges even where this thread waits for those.
    fn queue(&mut self, slots: &mut Slots) -> Result<()> {
        let mut under_way = VecDeque::<(Slice, usize, Arc<dyn Fence>)>::new();
        loop {
            if self.posted < self.slices.count && under_way.len() < SLOTS {
                let (slice, turn) = (self.slices.get(self.posted), slots.next);
                slots.next = if turn + 1 < SLOTS { turn + 1 } else { 0 };
                let read = |(member, (port, own)): (usize, (&Port, &mut Vec<Slot>))| {
                    port.read(&slice, &mut own[turn]).map_err(self.blame(member))
                };
                let members = self.ports.iter().zip(&mut slots.of_members).enumerate();
                let deliveries = members.map(read).collect::<Result<_>>()?;
                let offer = Offer { call: *self.call, slice: slice.clone(), deliveries };
                under_way.push_back((slice, turn, self.post(Ok(offer))));
            } else if let Some((slice, turn, exchange)) = under_way.pop_front() {
                self.has_written = true;
                for (member, (port, own)) in
                    self.ports.iter().zip(&mut slots.of_members).enumerate()
                {
                    port.write(&slice, &mut own[turn], &exchange).map_err(self.blame(member))?;
                }
            } else {
                return Ok(());
            }
        }
    }

    fn post(&mut self, offer: Result<Offer>) -> Arc<dyn Fence> {
        let is_first = self.posted == 0;
        self.posted += 1;
        let verdict = (self.posted == self.slices.count).then(|| self.verdict.clone());
        self.latest.insert(self.bridge.link.post(Exchange { offer, is_first, verdict })).clone()
    }

    /// Has each member's stream wait for the slices, and report their outcome.
    fn join(&self) -> Result<()> {
        self.ports.iter().enumerate().try_for_each(|(index, port)| {
            let (member, results) = (self.ring.rank(index), port.results());
            let joined = member.join(&port.streams, &results);
            joined
                .and_then(|()| member.stream.await_verdict(&results, &self.verdict))
                .map_err(self.blame(index))
        })
    }

    /// Ends the call in all processes after a driver has refused a command. This waits, since queues cannot be relied on now.
    fn break_off(&mut self, slots: &mut Slots, error: &Error) {
        if self.posted < self.slices.count {
            self.post(Err(error.clone()));
        }
        self.latest.iter().for_each(|exchange| _ = exchange.wait());
        for (index, (port, own)) in self.ports.iter().zip(&mut slots.of_members).enumerate() {
            for stream in [&port.streams.sending, &port.streams.receiving] {
                // The work has ended even if the wait fails.
                let _ = stream.shared().scheduler.drain(stream.timeline());
            }
            own.iter_mut().for_each(|slot| slot.last_use = None);
            let results = port.results();
            if self.has_written && !results.is_empty() {
                // If this fails too, the memory has been freed.
                let _ = self.ring.stream(index).break_off(&results, "a collective", error);
            }
        }
    }
}
