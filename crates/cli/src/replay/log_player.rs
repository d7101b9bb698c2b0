//! Makes a log's allocations and frees.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use vaddr::{Allocation, Device, Request};

use super::log::{Action, Event};
use super::totals::Totals;
use super::verify::Verifier;

/// An allocation of the log, and the line that made it.
struct Live {
    memory: Allocation<u8>,
    line: u64,
}

pub struct LogPlayer<'a> {
    device: &'a Device,
    verifier: Option<Verifier>,
    live: HashMap<u64, Live>,
    totals: Totals,
}

/// How many events lead up to the first peak of live bytes.
pub fn events_to_peak(events: &[Event]) -> usize {
    let (mut sizes, mut live_bytes, mut peak) = (HashMap::new(), 0u128, (0, 0));
    for (index, event) in events.iter().enumerate() {
        match event.action {
            Action::Allocate { pointer, len_bytes, .. } => {
                sizes.insert(pointer, len_bytes);
                live_bytes += u128::from(len_bytes);
            }
            Action::Free { pointer } => {
                live_bytes -= u128::from(sizes.remove(&pointer).unwrap_or(0))
            }
            Action::Failure => {}
        }
        if live_bytes > peak.0 {
            peak = (live_bytes, index + 1);
        }
    }
    peak.1
}

impl<'a> LogPlayer<'a> {
    pub fn new(device: &'a Device, verifies: bool) -> Result<Self> {
        let verifier = verifies.then(|| Verifier::new(device)).transpose()?;
        Ok(Self {
            device,
            verifier,
            live: HashMap::new(),
            totals: Totals { is_verified: verifies, ..Totals::default() },
        })
    }

    pub fn play(&mut self, event: &Event) -> Result<()> {
        self.apply(event).with_context(|| format!("line {}", event.line))
    }

    pub fn finish(&mut self) -> Result<Totals> {
        let mut left: Vec<&Live> = self.live.values().collect();
        left.sort_by_key(|live| live.line);
        left.into_iter().try_for_each(|live| self.verify(live)).context("at the end of the log")?;
        Ok(Totals { live_at_end: self.live.len(), ..std::mem::take(&mut self.totals) })
    }

    fn apply(&mut self, &Event { line, ref action }: &Event) -> Result<()> {
        match *action {
            // RMM logs a null pointer for each empty allocation, so those cannot be paired.
            Action::Allocate { pointer: 0, len_bytes: 0, .. } => self.totals.allocations += 1,
            Action::Free { pointer: 0 } if !self.live.contains_key(&0) => self.totals.frees += 1,
            Action::Allocate { pointer, len_bytes, ref label } => {
                if let Some(earlier) = self.live.get(&pointer) {
                    bail!(
                        "{pointer:#x} is allocated again, but line {} allocated it and nothing freed it",
                        earlier.line
                    );
                }
                let label = label.clone().unwrap_or_else(|| format!("line {line}"));
                let addr = self.device.allocate_raw(Request::bytes(len_bytes).labelled(&label))?;
                let memory = Allocation::from_raw(self.device, addr.cast())?;
                if let Some(verifier) = &self.verifier {
                    verifier.write(&memory, line)?;
                }
                self.live.insert(pointer, Live { memory, line });
                self.totals.add_allocation(len_bytes);
            }
            Action::Free { pointer } => match self.live.remove(&pointer) {
                Some(live) => {
                    self.verify(&live)?;
                    self.totals.frees += 1;
                }
                // The memory was allocated before logging began.
                None => self.totals.unmatched_frees += 1,
            },
            Action::Failure => self.totals.skipped_failures += 1,
        }
        Ok(())
    }

    fn verify(&self, Live { memory, line }: &Live) -> Result<()> {
        let checked =
            self.verifier.as_ref().map_or(Ok(()), |verifier| verifier.check(memory, *line));
        checked.with_context(|| format!("the allocation of line {line}"))
    }
}
