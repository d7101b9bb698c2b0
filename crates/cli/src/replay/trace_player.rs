//! Repeats the allocations and the uses of one device of a trace.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use vaddr::{Access, Device, Pinned, Request, Stream, VAddr, bytemuck};

use super::totals::Totals;
use super::toucher::{Touch, Toucher};
use crate::trace::{Address, Args, Event, Use};
use crate::units::printable;

/// Picks the events that a replay needs.
pub struct Selection {
    /// The traced device. Unless the user has chosen one, it is the first that gets memory.
    pub device: Option<u64>,
    /// All that get memory.
    pub devices: BTreeSet<u64>,
}

impl Selection {
    pub fn admits(&mut self, event: &Event) -> bool {
        if event.cat == "memory" {
            self.devices.insert(event.pid);
            self.device.get_or_insert(event.pid);
        }
        let is_needed = matches!(
            (&*event.cat, &*event.name),
            ("memory" | "launch" | "call", _) | ("wait", "sync") | ("", "bytes")
        );
        is_needed && self.device == Some(event.pid)
    }
}

/// How many events lead up to the first peak of live bytes.
pub fn events_to_peak(events: &[Event]) -> usize {
    let counts = events.iter().enumerate().rev().max_by_key(|(_, event)| event.args.live);
    counts.map_or(0, |(index, _)| index + 1)
}

pub struct TracePlayer<'a> {
    device: &'a Device,
    /// The replay's address and the size of each allocation, by its address in the trace.
    live: BTreeMap<u64, (VAddr, u64)>,
    streams: HashMap<u64, Stream>,
    /// By stream, and by address in the trace.
    pins: HashMap<(u64, u64), Vec<Pinned>>,
    toucher: Toucher,
    totals: Totals,
}

impl<'a> TracePlayer<'a> {
    pub fn new(device: &'a Device) -> Self {
        let (live, streams, pins, toucher) = Default::default();
        Self {
            device,
            live,
            streams,
            pins,
            toucher,
            totals: Totals { calls: Some(0), ..Totals::default() },
        }
    }

    pub fn play(&mut self, event: &Event) -> Result<()> {
        let Event { number, cat, name, args, .. } = event;
        let played = match (&**cat, args.stream) {
            ("memory", _) => self.change_memory(name, args),
            ("launch" | "call", _) => self.call(event),
            ("wait", Some(stream)) => self.stream(stream).and_then(|stream| Ok(stream.sync()?)),
            ("wait", None) => Ok(self.device.sync()?),
            _ => Ok(()),
        };
        played.with_context(|| format!("event {number} (`{}`)", printable(name)))
    }

    pub fn finish(&mut self) -> Result<Totals> {
        self.device.sync()?;
        Ok(Totals { live_at_end: self.live.len(), ..std::mem::take(&mut self.totals) })
    }

    fn stream(&mut self, number: u64) -> Result<Stream> {
        Ok(match self.streams.entry(number) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(self.device.stream()?).clone(),
        })
    }

    /// `None` for memory that the program had adopted, which takes none of a budget.
    fn translate(&self, Address(traced): Address) -> Option<VAddr> {
        let (base, &(addr, len_bytes)) = self.live.range(..=traced).next_back()?;
        (traced - base < len_bytes.max(1)).then(|| addr + (traced - base))
    }

    fn change_memory(&mut self, name: &str, args: &Args) -> Result<()> {
        let traced = args.address.context("it has no address")?;
        let (label, len_bytes) = (args.label.as_deref(), args.bytes.context("it has no size"));
        match (name, self.translate(traced)) {
            ("allocate" | "reserve", known) => {
                ensure!(known.is_none(), "{:#x} is allocated already", traced.0);
                let len_bytes = len_bytes?;
                let request = Request::bytes(len_bytes).aligned(args.alignment.unwrap_or(1));
                let request = label.map_or(request, |label| request.labelled(label));
                let addr = match args.stream {
                    _ if name == "reserve" => self.device.reserve_raw(len_bytes)?,
                    Some(stream) => self.stream(stream)?.allocate_raw(request)?,
                    None => self.device.allocate_raw(request)?,
                };
                self.live.insert(traced.0, (addr, len_bytes));
                self.totals.add_allocation(len_bytes);
            }
            ("free", Some(addr)) => {
                self.device.free(addr)?;
                self.live.remove(&traced.0);
                self.totals.frees += 1;
            }
            ("free", None) => self.totals.unmatched_frees += 1,
            ("label", Some(addr)) => {
                self.device.set_label(addr, label.context("it has no label")?)?
            }
            ("region", Some(addr)) => {
                self.device.set_region(addr, len_bytes?.try_into()?, label)?
            }
            _ => {}
        }
        Ok(())
    }

    fn call(&mut self, Event { cat, name, args, .. }: &Event) -> Result<()> {
        let number = args.stream.context("it has no stream")?;
        let (stream, call) = (self.stream(number)?, if cat == "call" { &**name } else { "launch" });
        self.totals.calls = self.totals.calls.map(|calls| calls + 1);
        let translate = |&Use(access, traced, len_bytes): &Use| {
            Some((self.translate(traced)?, len_bytes, access))
        };
        let mut touches: Vec<Touch> = args.uses.iter().filter_map(translate).collect();
        touches.iter().try_for_each(|&(addr, len_bytes, _)| {
            anyhow::Ok(self.device.check_range(addr, len_bytes.try_into()?)?)
        })?;
        let key = || (number, args.uses[0].1.0);
        match (call, &touches[..]) {
            ("unpin", _) if !args.uses.is_empty() => {
                if let Entry::Occupied(mut pins) = self.pins.entry(key()) {
                    pins.get_mut().pop();
                    if pins.get().is_empty() {
                        pins.remove();
                    }
                }
            }
            ("pin", &[(addr, len, access)]) => {
                self.pins.entry(key()).or_default().push(stream.pin(addr, len as usize, access)?)
            }
            ("prefetch", &[(addr, ..)]) => stream.prefetch(addr)?,
            ("discard", &[(addr, len, _)]) => stream.discard(addr, len as usize)?,
            ("fill", &[(addr, len, Access::Write)]) => stream.fill(addr, 1, len as usize)?,
            ("read", &[(addr, len, Access::Read)]) => drop(stream.read_vec(addr, len as usize)?),
            ("write", &[(addr, len, Access::Write)]) => {
                let zeros = bytemuck::try_zeroed_vec(len as usize).ok();
                stream.write(
                    addr,
                    &zeros.with_context(|| format!("the host has no room for {len} bytes"))?,
                )?;
            }
            ("copy", &[(dst, len, Access::Write), (src, same, Access::Read)]) if len == same => {
                stream.copy(dst, src, len as usize)?
            }
            _ => {
                touches.retain(|touch| touch.1 > 0);
                self.toucher.touch(
                    &stream,
                    &touches,
                    args.divisible || matches!(call, "read" | "write" | "copy"),
                )?;
            }
        }
        Ok(())
    }
}
