//! Adds up one device's events.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use crate::trace::Event;

/// The spans that share a name. Times are in microseconds.
#[derive(Clone, Default, Serialize)]
pub struct Total {
    pub name: String,
    pub count: u64,
    pub micros: f64,
    pub longest_micros: f64,
}

#[derive(Default, Serialize)]
pub struct Traffic {
    pub label: Option<String>,
    pub spilled_bytes: u64,
    pub restored_bytes: u64,
}

/// Each list has its largest item first.
#[derive(Serialize)]
pub struct Summary {
    pub device: String,
    pub model: String,
    pub budget_bytes: Option<u64>,
    pub has_device_times: bool,
    /// From the first command on a stream to the last. The device is busy while any stream runs a command.
    pub micros: f64,
    pub busy_micros: f64,
    pub idle_for_memory_micros: f64,
    pub spilled_bytes: u64,
    pub restored_bytes: u64,
    pub kernels: Vec<Total>,
    pub transfers: Vec<Total>,
    pub moves: Vec<Total>,
    pub files: Vec<Total>,
    pub spans: Vec<Total>,
    pub waits: Vec<Total>,
    pub labels: Vec<Traffic>,
}

#[derive(Default)]
struct Totals(BTreeMap<String, Total>);

#[derive(Default)]
pub struct Tally {
    device: String,
    model: String,
    budget_bytes: Option<u64>,
    has_host_times: bool,
    busy: Vec<Range<f64>>,
    stalls: Vec<Range<f64>>,
    kernels: Totals,
    transfers: Totals,
    moves: Totals,
    files: Totals,
    spans: Totals,
    /// The outermost waits of each thread, in order.
    waits: BTreeMap<u64, Vec<(Range<f64>, String)>>,
    labels: BTreeMap<Option<String>, Traffic>,
}

impl Totals {
    fn add(&mut self, name: String, micros: f64) {
        let total = self.0.entry(name).or_default();
        total.count += 1;
        total.micros += micros;
        total.longest_micros = total.longest_micros.max(micros);
    }

    fn sorted(self) -> Vec<Total> {
        let mut totals =
            Vec::from_iter(self.0.into_iter().map(|(name, total)| Total { name, ..total }));
        totals.sort_by(|a, b| b.micros.total_cmp(&a.micros));
        totals
    }
}

/// The time that some intervals cover, and the time from the first to the last.
fn coverage(intervals: &mut [Range<f64>]) -> (f64, f64) {
    intervals.sort_by(|a, b| a.start.total_cmp(&b.start));
    let first = intervals.first().map_or(0.0, |it| it.start);
    let (mut covered, mut end) = (0.0, first);
    for interval in intervals {
        covered += (interval.end - interval.start.max(end)).max(0.0);
        end = end.max(interval.end);
    }
    (covered, end - first)
}

impl Tally {
    pub fn add(&mut self, Event { cat, name, tid, ts, dur, args, .. }: Event) {
        self.has_host_times |= args.clock.is_some();
        let times = ts..ts + dur;
        match (&*cat, &*name) {
            ("", "process_name") => self.device = args.name,
            ("device", "open") => {
                (self.model, self.budget_bytes) =
                    (args.name, args.budget_bytes.filter(|&it| it != u64::MAX));
            }
            ("kernel" | "transfer", _) => {
                self.busy.push(times);
                if cat == "kernel" { &mut self.kernels } else { &mut self.transfers }
                    .add(name, dur);
            }
            ("idle", _) => self.stalls.push(times),
            ("file", _) => self.files.add(name, dur),
            ("span", _) => self.spans.add(name, dur),
            ("move", _) => {
                for operand in
                    args.operands.into_iter().filter(|_| name == "spill" || name == "restore")
                {
                    let Traffic { spilled_bytes, restored_bytes, .. } =
                        self.labels.entry(operand.label).or_default();
                    let count = if name == "spill" { spilled_bytes } else { restored_bytes };
                    *count = count.saturating_add(operand.bytes);
                }
                self.moves.add(name, dur);
            }
            ("wait", _) => {
                // A wait is written as it ends, and so after those within it.
                let waits = self.waits.entry(tid).or_default();
                while waits.pop_if(|inner| inner.0.start >= ts).is_some() {}
                waits.push((times, name));
            }
            _ => {}
        }
    }

    pub fn finish(mut self) -> Summary {
        let busy_micros = coverage(&mut self.busy).0;
        let (busy_or_stalled_micros, micros) = coverage(&mut [self.busy, self.stalls].concat());
        let mut waits = Totals::default();
        self.waits
            .into_values()
            .flatten()
            .for_each(|(times, cause)| waits.add(cause, times.end - times.start));
        let mut labels =
            Vec::from_iter(self.labels.into_iter().map(|(label, it)| Traffic { label, ..it }));
        labels.sort_by_key(|it| {
            std::cmp::Reverse(it.spilled_bytes.saturating_add(it.restored_bytes))
        });
        let sum = |of: fn(&Traffic) -> u64| labels.iter().map(of).fold(0, u64::saturating_add);
        Summary {
            device: self.device,
            model: self.model,
            budget_bytes: self.budget_bytes,
            has_device_times: !self.has_host_times,
            micros,
            busy_micros,
            idle_for_memory_micros: (busy_or_stalled_micros - busy_micros).max(0.0),
            spilled_bytes: sum(|it| it.spilled_bytes),
            restored_bytes: sum(|it| it.restored_bytes),
            kernels: self.kernels.sorted(),
            transfers: self.transfers.sorted(),
            moves: self.moves.sorted(),
            files: self.files.sorted(),
            spans: self.spans.sorted(),
            waits: waits.sorted(),
            labels,
        }
    }
}
