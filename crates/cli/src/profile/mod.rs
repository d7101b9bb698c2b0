//! `vaddr profile`: prints where the time went in a trace.

mod summary;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::input::Input;
use crate::trace;
use crate::units::{printable, size, time};
use summary::{Summary, Tally, Total};

#[derive(Args)]
pub struct ProfileArgs {
    /// The file of the option trace=FILE, or - for standard input
    trace: PathBuf,
    /// The most rows in each table
    #[arg(long, value_name = "ROWS", default_value_t = 10)]
    top: usize,
    /// Print JSON, with every row
    #[arg(long)]
    json: bool,
}

pub fn run(out: &mut impl Write, args: ProfileArgs) -> Result<()> {
    let (file, mut devices) = (args.trace.display().to_string(), BTreeMap::<u64, Tally>::new());
    let read = Input::open(&args.trace).and_then(|input| {
        ensure!(
            input.is_trace,
            "it is not a trace; the option `trace=FILE` writes one, and a log has no times"
        );
        trace::read(input.text, |event| {
            devices.entry(event.pid).or_default().add(event);
            Ok(())
        })
    });
    if let Some(warning) = read.context(file.clone())? {
        eprintln!("vaddr: warning: {file}: {warning}");
    }
    let summaries = Vec::from_iter(devices.into_values().map(Tally::finish));
    if args.json {
        return Ok(writeln!(out, "{:#}", serde_json::json!({ "devices": summaries }))?);
    }
    for (index, summary) in summaries.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        print(out, summary, args.top)?;
    }
    Ok(())
}

fn print(out: &mut impl Write, summary: &Summary, top: usize) -> io::Result<()> {
    let Summary { micros, busy_micros, idle_for_memory_micros, .. } = *summary;
    let budget =
        summary.budget_bytes.map_or(String::new(), |it| format!(", with a budget of {}", size(it)));
    writeln!(out, "{}: {}{budget}", printable(&summary.device), printable(&summary.model))?;
    if micros == 0.0 {
        return writeln!(out, "  no command has a time");
    }
    if !summary.has_device_times {
        writeln!(
            out,
            "  Some commands had no device clock, so their times are those of the calls."
        )?;
    }
    let rows = [
        ("first command to last", micros),
        ("busy", busy_micros),
        ("idle, waiting for memory", idle_for_memory_micros),
        ("idle for other reasons", (micros - busy_micros - idle_for_memory_micros).max(0.0)),
    ];
    for (name, part) in rows {
        writeln!(out, "  {name:<26}{:>10}{:>6.0}%", time(part), 100.0 * part / micros)?;
    }
    let tables = [
        ("your spans", &summary.spans),
        ("slowest kernels", &summary.kernels),
        ("transfers", &summary.transfers),
        ("moves", &summary.moves),
        ("reads and writes of files", &summary.files),
        ("the host's waits", &summary.waits),
    ];
    for (title, totals) in tables.into_iter().filter(|table| !table.1.is_empty()) {
        writeln!(out, "\n{:>12}{:>9}{:>11}{:>11}  {title}", "total", "count", "mean", "longest")?;
        for Total { name, count, micros, longest_micros } in totals.iter().take(top) {
            let [total, mean, longest] =
                [*micros, micros / *count as f64, *longest_micros].map(time);
            writeln!(out, "{total:>12}{count:>9}{mean:>11}{longest:>11}  {}", printable(name))?;
        }
    }
    if summary.labels.is_empty() {
        return Ok(());
    }
    writeln!(out, "\n{:>12}{:>14}  labels that moved the most", "spilled", "brought back")?;
    for row in summary.labels.iter().take(top) {
        let label = printable(row.label.as_deref().unwrap_or("(unlabelled)"));
        writeln!(out, "{:>12}{:>14}  {label}", size(row.spilled_bytes), size(row.restored_bytes))?;
    }
    writeln!(out, "{:>12}{:>14}  in all", size(summary.spilled_bytes), size(summary.restored_bytes))
}
