//! `vaddr replay`: makes a log's allocations and frees on a device, and reports what they cost.

mod log;
mod text;
mod verify;

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde_json::json;
use vaddr::{Allocation, Device, Request};

use crate::units::size;
use log::{Action, Event, Log};
use verify::Verifier;

/// An allocation of the log, and the line that made it.
struct Live {
    memory: Allocation<u8>,
    line: u64,
}

struct Replay<'a> {
    device: &'a Device,
    verifier: Option<Verifier>,
    live: HashMap<u64, Live>,
    allocations: u64,
    frees: u64,
    unmatched_frees: u64,
    skipped_failures: u64,
}

pub fn run(
    out: &mut impl Write,
    file: &Path,
    device: &Device,
    verify: bool,
    as_json: bool,
) -> Result<()> {
    let in_file = || file.display().to_string();
    let log = Log::new(text::open(file).with_context(in_file)?);
    let verifier = verify.then(|| Verifier::new(device)).transpose()?;
    let (allocations, frees, unmatched_frees, skipped_failures) = (0, 0, 0, 0);
    let mut replay = Replay {
        device,
        verifier,
        live: HashMap::new(),
        allocations,
        frees,
        unmatched_frees,
        skipped_failures,
    };
    let start = Instant::now();
    replay.play(log).with_context(in_file)?;
    if as_json {
        replay.print_json(out)
    } else {
        eprintln!("replayed in {:.2} s", start.elapsed().as_secs_f64());
        replay.print_text(out)
    }
}

impl Replay<'_> {
    fn play(&mut self, log: impl Iterator<Item = Result<Event>>) -> Result<()> {
        for event in log {
            let event = event?;
            self.apply(&event).with_context(|| format!("line {}", event.line))?;
        }
        let mut left: Vec<&Live> = self.live.values().collect();
        left.sort_by_key(|live| live.line);
        left.into_iter().try_for_each(|live| self.verify(live)).context("at the end of the log")
    }

    fn apply(&mut self, &Event { line, ref action }: &Event) -> Result<()> {
        match *action {
            // RMM logs a null pointer for each empty allocation, so those cannot be paired.
            Action::Allocate { pointer: 0, len_bytes: 0 } => self.allocations += 1,
            Action::Free { pointer: 0 } if !self.live.contains_key(&0) => self.frees += 1,
            Action::Allocate { pointer, len_bytes } => {
                if let Some(earlier) = self.live.get(&pointer) {
                    bail!(
                        "{pointer:#x} is allocated again, but line {} allocated it and nothing freed it",
                        earlier.line
                    );
                }
                let addr = self.device.allocate_raw(Request::bytes(len_bytes))?;
                let memory = Allocation::from_raw(self.device, addr.cast())?;
                if let Some(verifier) = &self.verifier {
                    verifier.write(&memory, line)?;
                }
                self.live.insert(pointer, Live { memory, line });
                self.allocations += 1;
            }
            Action::Free { pointer } => match self.live.remove(&pointer) {
                Some(live) => {
                    self.verify(&live)?;
                    self.frees += 1;
                }
                // It was allocated before logging began.
                None => self.unmatched_frees += 1,
            },
            Action::Failure => self.skipped_failures += 1,
        }
        Ok(())
    }

    fn verify(&self, Live { memory, line }: &Live) -> Result<()> {
        let checked =
            self.verifier.as_ref().map_or(Ok(()), |verifier| verifier.check(memory, *line));
        checked.with_context(|| format!("the allocation of line {line}"))
    }

    fn print_json(&self, out: &mut impl Write) -> Result<()> {
        let stats = self.device.stats();
        let report = json!({
            "events": self.allocations + self.frees,
            "allocations": self.allocations,
            "peak_live_bytes": stats.peak_live_bytes,
            "peak_reserved_bytes": stats.peak_reserved_bytes,
            "driver_allocations": stats.driver_allocations,
            "moved_bytes": stats.moved_bytes, "spilled_bytes": stats.spilled_bytes,
            "live_at_end": self.live.len(),
            "unmatched_frees": self.unmatched_frees,
            "skipped_failures": self.skipped_failures,
            "verified": self.verifier.is_some(),
        });
        Ok(writeln!(out, "{report:#}")?)
    }

    fn print_text(&self, out: &mut impl Write) -> Result<()> {
        let Self { allocations, frees, .. } = self;
        let stats = self.device.stats();
        let (live, reserved) = (stats.peak_live_bytes, stats.peak_reserved_bytes);
        writeln!(
            out,
            "events              {} ({allocations} allocations, {frees} frees)",
            allocations + frees
        )?;
        writeln!(out, "peak live           {}", size(live))?;
        let ratio =
            (live > 0).then(|| format!(" ({:.3} of peak live)", reserved as f64 / live as f64));
        writeln!(out, "peak reserved       {}{}", size(reserved), ratio.unwrap_or_default())?;
        writeln!(out, "driver allocations  {}", stats.driver_allocations)?;
        let remarks = [
            ("live at the end", self.live.len() as u64, ""),
            ("unmatched frees", self.unmatched_frees, " (skipped)"),
            ("failures in the log", self.skipped_failures, " (skipped)"),
        ];
        for (name, count, note) in remarks.into_iter().filter(|remark| remark.1 > 0) {
            writeln!(out, "{name:<19} {count}{note}")?;
        }
        if self.verifier.is_some() {
            writeln!(out, "verified            every byte of every allocation")?;
        }
        Ok(())
    }
}
