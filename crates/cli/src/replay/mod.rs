//! `vaddr replay`: makes a log's allocations and frees on a device, and reports their cost.

mod log;
mod page;
mod size;
mod text;
mod verify;

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use clap::Args;
use serde_json::json;
use vaddr::{Allocation, Device, DeviceSpec, Request};
use vaddr_caffe::{FileUses, Outputs};

use crate::units::size;
use log::{Action, Event, Log};
use page::Page;
use verify::Verifier;

#[derive(Args)]
pub struct ReplayArgs {
    /// The log, or - for standard input
    file: PathBuf,
    /// The device to allocate on
    #[arg(long, value_name = "SPEC")]
    device: DeviceSpec,
    /// Write a pattern into each allocation with a kernel, and check it before the free
    #[arg(long)]
    verify: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Draw resident, spilled and reserved bytes over time, and the blocks at the peak, in one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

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
    allocated_bytes: u64,
    frees: u64,
    unmatched_frees: u64,
    skipped_failures: u64,
}

fn check_outputs(args: &ReplayArgs) -> Result<()> {
    let mut uses = FileUses::default();
    // The shell may have redirected a file to standard input.
    uses.read([if args.file == Path::new("-") { Path::new("/dev/stdin") } else { &args.file }]);
    crate::opening::claim_files(std::slice::from_ref(&args.device), &mut uses)?;
    uses.write(&args.html).context("--html")
}

pub fn run(out: &mut impl Write, args: ReplayArgs) -> Result<()> {
    crate::interrupt::clean_up_on_signals()?;
    check_outputs(&args)?;
    let in_file = || args.file.display().to_string();
    let mut log = Log::new(text::open(&args.file).with_context(in_file)?);
    let (device, verify, as_json) = (&crate::opening::open(&args.device)?, args.verify, args.json);
    let verifier = verify.then(|| Verifier::new(device)).transpose()?;
    let (allocations, frees, unmatched_frees, skipped_failures) = (0, 0, 0, 0);
    let mut replay = Replay {
        device,
        verifier,
        live: HashMap::new(),
        allocations,
        allocated_bytes: 0,
        frees,
        unmatched_frees,
        skipped_failures,
    };
    let start = Instant::now();
    match &args.html {
        None => replay.play(&mut log, |_| {}).with_context(in_file)?,
        Some(path) => {
            let events = log.by_ref().collect::<Result<_>>().with_context(in_file)?;
            let title = args.file.file_name().unwrap_or_default().to_string_lossy();
            replay.play_and_draw(events, &title, path)?.with_context(in_file)?;
        }
    }
    if let Some(warning) = log.warning() {
        eprintln!("vaddr: warning: {}: {warning}", in_file());
    }
    if as_json {
        replay.print_json(out)
    } else {
        eprintln!("replayed in {:.2} s", start.elapsed().as_secs_f64());
        replay.print_text(out)
    }
}

/// How many events lead up to the first peak of live bytes.
fn events_to_peak(events: &[Event]) -> usize {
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

impl Replay<'_> {
    /// A replay that fails gets its page too. The inner result is the replay's.
    fn play_and_draw(
        &mut self,
        events: Vec<Event>,
        title: &str,
        path: &Path,
    ) -> Result<Result<()>> {
        let (peak, mut samples, mut at_peak) = (events_to_peak(&events), Vec::new(), None);
        let played = self.play(events.into_iter().map(Ok), |device| {
            samples.push(page::sample(&device.stats()));
            if samples.len() == peak {
                at_peak = Some((device.report(), peak));
            }
        });
        let failure = played.as_ref().err().map(|error| format!("{error:#}"));
        let (report, event) = if failure.is_none()
            && let Some(at_peak) = at_peak
        {
            at_peak
        } else {
            (self.device.report(), samples.len())
        };
        let page = Page {
            title,
            samples: &samples,
            totals: self.device.stats(),
            moment: (&report, event),
            failure,
        };
        let mut outputs = Outputs::default();
        outputs.write(path, page.to_string().as_bytes())?;
        outputs.commit()?;
        Ok(played)
    }

    fn play(
        &mut self,
        log: impl Iterator<Item = Result<Event>>,
        mut after_each: impl FnMut(&Device),
    ) -> Result<()> {
        for event in log {
            let event = event?;
            self.apply(&event).with_context(|| format!("line {}", event.line))?;
            after_each(self.device);
        }
        let mut left: Vec<&Live> = self.live.values().collect();
        left.sort_by_key(|live| live.line);
        left.into_iter().try_for_each(|live| self.verify(live)).context("at the end of the log")
    }

    fn apply(&mut self, &Event { line, ref action }: &Event) -> Result<()> {
        match *action {
            // RMM logs a null pointer for each empty allocation, so those cannot be paired.
            Action::Allocate { pointer: 0, len_bytes: 0, .. } => self.allocations += 1,
            Action::Free { pointer: 0 } if !self.live.contains_key(&0) => self.frees += 1,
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
                self.allocations += 1;
                self.allocated_bytes = self.allocated_bytes.saturating_add(len_bytes);
            }
            Action::Free { pointer } => match self.live.remove(&pointer) {
                Some(live) => {
                    self.verify(&live)?;
                    self.frees += 1;
                }
                // The memory was allocated before logging began.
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
            "allocated_bytes": self.allocated_bytes,
            "peak_live_bytes": stats.peak_live_bytes,
            "peak_reserved_bytes": stats.peak_reserved_bytes,
            "driver_allocations": stats.driver_allocations,
            "moved_bytes": stats.moved_bytes, "spilled_bytes": stats.spilled_bytes,
            "restored_bytes": stats.restored_bytes,
            "demand_misses": stats.demand_misses, "prefetch_hits": stats.prefetch_hits,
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
        for (name, bytes) in [("moved", stats.moved_bytes), ("spilled", stats.spilled_bytes)] {
            if bytes > 0 {
                writeln!(out, "{name:<19} {}", size(bytes))?;
            }
        }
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
