//! `vaddr replay`: repeats a trace or a log on a device, and reports the cost.

mod log;
mod log_player;
mod page;
mod size;
mod text;
mod totals;
mod toucher;
mod trace_player;
mod verify;

use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use vaddr::{Device, DeviceSpec, Report};
use vaddr_caffe::{FileUses, Outputs};

use crate::input::Input;
use crate::trace;
use crate::usage::WrongUsage;
use log::Log;
use log_player::LogPlayer;
use page::Drawing;
use text::Lines;
use totals::Totals;
use trace_player::{Selection, TracePlayer};

#[derive(Args)]
pub struct ReplayArgs {
    /// The trace or the log, plain or gzipped, or - for standard input
    file: PathBuf,
    /// The device to allocate on
    #[arg(long, value_name = "SPEC")]
    device: DeviceSpec,
    /// Which of a trace's devices to replay, by its number there [default: the first that allocates]
    #[arg(long, value_name = "NUMBER")]
    traced_device: Option<u64>,
    /// Write a pattern into each allocation of a log with a kernel, and check it before the free
    #[arg(long)]
    verify: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Draw resident, spilled and reserved bytes over time, and the blocks at the peak, in one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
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
    let Input { text, is_trace } = Input::open(&args.file).with_context(|| args.file_name())?;
    ensure!(
        !(is_trace && args.verify),
        WrongUsage("--verify takes a log: its patterns would add to a trace's traffic".into())
    );
    ensure!(
        is_trace || args.traced_device.is_none(),
        WrongUsage("--traced-device takes a trace: a log has one device".into())
    );
    let (device, start) = (crate::opening::open(&args.device)?, Instant::now());
    let (totals, report) = if is_trace {
        replay_trace(&args, &device, text)
    } else {
        replay_log(&args, &device, text)
    }?;
    if args.json {
        totals.print_json(out, &report)
    } else {
        eprintln!("replayed in {:.2} s", start.elapsed().as_secs_f64());
        totals.print_text(out, &report)
    }
}

fn replay_log(
    args: &ReplayArgs,
    device: &Device,
    text: Box<dyn BufRead>,
) -> Result<(Totals, Report)> {
    let (mut log, mut player) = (Log::new(Lines::new(text)), LogPlayer::new(device, args.verify)?);
    let mut drawing = None;
    let played = if args.html.is_some() {
        let events = log.by_ref().collect::<Result<Vec<_>>>().with_context(|| args.file_name())?;
        let drawing =
            drawing.insert(Drawing::new(device, log_player::events_to_peak(&events), false));
        events.iter().try_for_each(|event| player.play(event).map(|()| drawing.sample()))
    } else {
        log.by_ref().try_for_each(|event| player.play(&event?))
    };
    let totals = args.conclude(played.and_then(|()| player.finish()), drawing)?;
    log.warning().into_iter().for_each(|warning| args.warn(&warning));
    Ok((totals, device.report()))
}

fn replay_trace(
    args: &ReplayArgs,
    device: &Device,
    text: Box<dyn BufRead>,
) -> Result<(Totals, Report)> {
    let mut selection = Selection { device: args.traced_device, devices: Default::default() };
    let (mut player, mut events, mut drawing) = (TracePlayer::new(device), Vec::new(), None);
    let read = trace::read(text, |event| {
        if !selection.admits(&event) {
            Ok(())
        } else if args.html.is_some() {
            events.push(event);
            Ok(())
        } else {
            player.play(&event)
        }
    });
    read.with_context(|| args.file_name())?.into_iter().for_each(|warning| args.warn(&warning));
    let Selection { device: chosen, devices } = selection;
    if let Some(chosen) = chosen {
        ensure!(
            devices.contains(&chosen),
            WrongUsage(format!(
                "the trace has memory on the devices {devices:?}, and not on {chosen}"
            ))
        );
        if devices.len() > 1 && args.traced_device.is_none() {
            args.warn(&format!(
                "device {chosen} of {devices:?} is replayed; --traced-device chooses another"
            ));
        }
    }
    let mut played = Ok(());
    if args.html.is_some() {
        let drawing =
            drawing.insert(Drawing::new(device, trace_player::events_to_peak(&events), true));
        played = events.iter().try_for_each(|event| player.play(event).map(|()| drawing.sample()));
    }
    Ok((args.conclude(played.and_then(|()| player.finish()), drawing)?, device.report()))
}

impl ReplayArgs {
    fn file_name(&self) -> String {
        self.file.display().to_string()
    }

    fn warn(&self, warning: &str) {
        eprintln!("vaddr: warning: {}: {warning}", self.file_name());
    }

    /// Writes the page, which a replay that has failed gets too.
    fn conclude(&self, played: Result<Totals>, drawing: Option<Drawing<'_>>) -> Result<Totals> {
        if let Some((path, drawing)) = self.html.as_ref().zip(drawing) {
            let title = self.file.file_name().unwrap_or_default().to_string_lossy();
            let failure = played.as_ref().err().map(crate::message::of);
            let mut outputs = Outputs::default();
            outputs.write(path, drawing.finish(&title, failure).as_bytes())?;
            outputs.commit()?;
        }
        played.with_context(|| self.file_name())
    }
}
