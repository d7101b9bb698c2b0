//! `--html`: one page with no script and no other file. It draws memory over time, and a report's blocks.

use std::collections::HashMap;
use std::fmt::{self, Display, Write};

use vaddr::{AllocationReport, BlockReport, BufferId, Device, Report, SegmentReport, Stats};

use crate::units::size;

const WIDTH: f64 = 960.0;
const PLOT_HEIGHT: f64 = 240.0;
const MARGIN: f64 = 90.0;

/// These keep the page of a huge log small.
const MAX_POINTS: usize = 1000;
const MAX_BLOCKS: usize = 400;
const MAX_LABELS: usize = 12;

const STYLE: &str = "
body { font: 15px system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; color: #1c2430; background: #fff }
h1 { font-size: 1.4em; overflow-wrap: anywhere } h2 { font-size: 1.1em; margin: 1.6em 0 .3em } p { margin: .4em 0 }
svg { width: 100%; font-size: 12px } svg text { fill: #556 } 
td, th { padding: .15em 1.5em .15em 0; text-align: left; overflow-wrap: anywhere } td + td { white-space: nowrap }
.reserved { fill: #cfd6e0; background: #cfd6e0 } .live { fill: #2f6fb5; background: #2f6fb5 }
.host { fill: #e8a33d; background: #e8a33d } .other { fill: #6ea3dc } .key { display: inline-block; width: .8em; height: .8em }
.failure { color: #a01818; overflow-wrap: anywhere }";

/// Reserved, on the device, and live in all.
type Sample = [u64; 3];

/// Collects a page's contents while the replay runs.
pub struct Drawing<'a> {
    device: &'a Device,
    samples: Vec<Sample>,
    events_to_peak: usize,
    at_peak: Option<Report>,
    has_uses: bool,
}

impl<'a> Drawing<'a> {
    pub fn new(device: &'a Device, events_to_peak: usize, has_uses: bool) -> Self {
        Self { device, samples: Vec::new(), events_to_peak, at_peak: None, has_uses }
    }

    /// Call it after each event.
    pub fn sample(&mut self) {
        let stats = self.device.stats();
        self.samples.push([
            stats.reserved_bytes,
            stats.live_bytes - stats.absent_bytes,
            stats.live_bytes,
        ]);
        if self.samples.len() == self.events_to_peak {
            self.at_peak = Some(self.device.report());
        }
    }

    pub fn finish(self, title: &str, failure: Option<String>) -> String {
        let (last, samples) = (&self.device.report(), &self.samples);
        let moment = match &self.at_peak {
            Some(report) if failure.is_none() => (report, self.events_to_peak),
            _ => (last, samples.len()),
        };
        Page { title, samples, last, moment, failure, has_uses: self.has_uses }.to_string()
    }
}

struct Page<'a> {
    title: &'a str,
    /// One for each event.
    samples: &'a [Sample],
    last: &'a Report,
    /// The report, and the number of events before it.
    moment: (&'a Report, usize),
    failure: Option<String>,
    has_uses: bool,
}

/// An allocation or a segment in a block.
struct Tenant<'a> {
    offset: u64,
    len_bytes: u64,
    label: Option<&'a str>,
}

/// The tenants of each block, in order.
fn tenants_of(report: &Report) -> HashMap<BufferId, Vec<Tenant<'_>>> {
    let mut tenants = HashMap::<_, Vec<_>>::new();
    for allocation @ &AllocationReport { buffer, offset, len_bytes, .. } in &report.allocations {
        let label = allocation.label.as_deref();
        if !allocation.is_reserved {
            tenants.entry(buffer).or_default().push(Tenant { offset, len_bytes, label });
        }
        for &SegmentReport { base, buffer, offset, len_bytes, .. } in &allocation.segments {
            let region = allocation
                .regions
                .iter()
                .find(|it| (it.base..it.base + it.len_bytes).contains(&base));
            let label = region.and_then(|it| it.label.as_deref()).or(label);
            tenants.entry(buffer).or_default().push(Tenant { offset, len_bytes, label });
        }
    }
    tenants.values_mut().for_each(|all| all.sort_by_key(|it| it.offset));
    tenants
}

/// Displays text with HTML's special characters escaped.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|letter| match letter {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", letter as u32),
            _ if letter.is_control() => f.write_char('\u{fffd}'),
            _ => f.write_char(letter),
        })
    }
}

fn name(label: Option<&str>) -> Escaped<'_> {
    Escaped(label.unwrap_or("unlabelled"))
}

fn key(class: &str, meaning: &str) -> String {
    format!("<span class='key {class}'></span> {meaning} &nbsp; ")
}

impl Display for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (totals, title, report) = (self.last.stats, Escaped(self.title), self.moment.0);
        writeln!(
            f,
            "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>"
        )?;
        writeln!(
            f,
            "<title>{title}</title><style>{STYLE}</style><h1>{title} on {}</h1>",
            Escaped(&report.device)
        )?;
        if let Some(failure) = &self.failure {
            writeln!(f, "<p class=failure>The replay failed: {}", Escaped(failure))?;
        }
        let [live, reserved, moved] =
            [totals.peak_live_bytes, totals.peak_reserved_bytes, totals.moved_bytes].map(size);
        let budget = if totals.budget_bytes == u64::MAX {
            "no budget".into()
        } else {
            format!("a budget of {}", size(totals.budget_bytes))
        };
        writeln!(
            f,
            "<p>Peak live {live}, peak reserved {reserved}, with {budget}. Compaction and merges moved {moved}."
        )?;
        self.paging(f)?;
        self.timeline(f)?;
        self.blocks(f)?;
        writeln!(
            f,
            "<h2>The largest holders then</h2><table><tr><th>Label<th>Allocations<th>Live<th>Of that, on the host"
        )?;
        report.labels.iter().take(MAX_LABELS).try_for_each(|group| {
            let (label, live, absent) =
                (name(group.label.as_deref()), size(group.live_bytes), size(group.absent_bytes));
            writeln!(f, "<tr><td>{label}<td>{}<td>{live}<td>{absent}", group.allocations)
        })?;
        writeln!(f, "</table>")
    }
}

impl Page<'_> {
    fn paging(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Stats { spilled_bytes, restored_bytes, demand_misses, prefetch_hits, .. } =
            self.last.stats;
        if !self.has_uses {
            writeln!(
                f,
                "<p>A log has no uses, so it cannot show what the program would spill. For that, record it with <code>trace=FILE</code>."
            )?;
            if spilled_bytes == 0 {
                return Ok(());
            }
        }
        let [spilled, restored] = [spilled_bytes, restored_bytes].map(size);
        writeln!(
            f,
            "<p>The replay spilled {spilled} and brought back {restored}, with {demand_misses} demand misses and {prefetch_hits} prefetch hits."
        )?;
        if self.last.traffic.is_empty() {
            return Ok(());
        }
        writeln!(
            f,
            "<h2>The labels that moved the most</h2><table><tr><th>Label<th>Spilled<th>Brought back"
        )?;
        for it in self.last.traffic.iter().take(MAX_LABELS) {
            writeln!(
                f,
                "<tr><td>{}<td>{}<td>{}",
                name(it.label.as_deref()),
                size(it.spilled_bytes),
                size(it.restored_bytes)
            )?;
        }
        writeln!(f, "</table>")
    }

    fn timeline(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let events = self.samples.len().max(1);
        let (step, top) = (
            events.div_ceil(MAX_POINTS),
            self.samples.iter().flatten().copied().max().unwrap_or(0).max(1),
        );
        let x = |event: usize| MARGIN + (WIDTH - MARGIN) * event.min(events) as f64 / events as f64;
        let y = |bytes: u64| 10.0 + PLOT_HEIGHT * (1.0 - bytes as f64 / top as f64);
        let host = if self.samples.iter().any(|[_, resident, live]| resident < live) {
            key("host", "live on the host")
        } else {
            String::new()
        };
        writeln!(
            f,
            "<h2>Over time</h2><p>{}{}{host}",
            key("live", "live on the device"),
            key("reserved", "reserved")
        )?;
        writeln!(
            f,
            "<svg viewBox='0 0 {WIDTH} {}' role=img aria-label='Resident, spilled and reserved bytes by event'>",
            PLOT_HEIGHT + 32.0
        )?;
        for (series, class) in [(0, "reserved"), (2, "host"), (1, "live")] {
            write!(f, "<path class={class} d='M{MARGIN} {}", y(0))?;
            for (index, samples) in self.samples.chunks(step).enumerate() {
                let highest = samples.iter().map(|sample| sample[series]).max().unwrap_or(0);
                write!(f, "V{:.1}H{:.1}", y(highest), x((index + 1) * step))?;
            }
            writeln!(f, "V{}Z'/>", y(0))?;
        }
        for quarter in 0..=4 {
            let (bytes, event, anchor) = (
                top / 4 * quarter,
                events * quarter as usize / 4,
                if quarter == 4 { "end" } else { "middle" },
            );
            writeln!(
                f,
                "<text x={} y={:.1} text-anchor=end>{}</text>",
                MARGIN - 6.0,
                y(bytes) + 4.0,
                size(bytes)
            )?;
            writeln!(
                f,
                "<text x={:.1} y={} text-anchor={anchor}>event {event}</text>",
                x(event),
                y(0) + 17.0
            )?;
        }
        writeln!(
            f,
            "<path d='M{:.1} 0V{}' stroke='#1c2430' stroke-dasharray='4 3'/></svg>",
            x(self.moment.1),
            y(0)
        )
    }

    fn blocks(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((report, event), moment) =
            (self.moment, if self.failure.is_some() { "failure" } else { "peak" });
        let tenants = tenants_of(report);
        // On the CPU a block can be mostly addresses with no memory, and those after its last allocation are left out.
        let drawn_bytes = |block: &BlockReport| {
            let ends =
                tenants.get(&block.buffer).into_iter().flatten().map(|it| it.offset + it.len_bytes);
            ends.fold(block.reserved_bytes.max(1), u64::max)
        };
        let mut blocks: Vec<_> = report.blocks.iter().map(|it| (it, drawn_bytes(it))).collect();
        blocks.sort_by_key(|&(_, drawn_bytes)| std::cmp::Reverse(drawn_bytes));
        let (count, gap) = (blocks.len(), size(report.largest_gap_bytes));
        let shown = if count > MAX_BLOCKS {
            format!(", of which the {MAX_BLOCKS} largest are drawn")
        } else {
            String::new()
        };
        writeln!(f, "<h2>Blocks at the {moment}, after event {event}</h2>")?;
        writeln!(
            f,
            "<p>{count} blocks{shown}, to one scale. The largest gap is {gap}. Point at a part to see what it is."
        )?;
        writeln!(f, "<p>{}{}", key("live", "allocations"), key("reserved", "free"))?;

        blocks.truncate(MAX_BLOCKS);
        let total_bytes: u64 = blocks.iter().map(|block| block.1).sum();
        let row_bytes = blocks.first().map_or(1, |block| block.1).max(total_bytes / 10);
        let (scale, mut left, mut top, mut shapes) =
            (WIDTH / row_bytes as f64, 0.0, 0.0, String::new());
        for (block, drawn_bytes) in blocks {
            let width = (drawn_bytes as f64 * scale).max(1.0);
            if left > 0.0 && left + width > WIDTH {
                (left, top) = (0.0, top + 26.0);
            }
            let mut rectangle = |class, x: f64, width: f64, title: &dyn Display| {
                writeln!(
                    shapes,
                    "<rect class={class} x={x:.2} y={top} width={width:.2} height=20><title>{title}</title></rect>"
                )
            };
            let mut title = format!("a block of {}", size(block.len_bytes));
            if block.reserved_bytes < block.len_bytes {
                title += &format!(", of which {} has memory", size(block.reserved_bytes));
            }
            rectangle("reserved", left, width, &title)?;
            // Those narrower than a pixel are drawn together.
            let place = |allocation: &Tenant<'_>| (allocation.offset as f64 * scale) as u64;
            let all = tenants.get(&block.buffer).map_or(&[][..], Vec::as_slice);
            let is_thin = |allocation: &Tenant<'_>| allocation.len_bytes as f64 * scale < 1.0;
            for (index, run) in all.chunk_by(|a, b| place(a) == place(b) && is_thin(b)).enumerate()
            {
                let (bytes, class) =
                    (run.iter().map(|it| it.len_bytes).sum(), ["live", "other"][index % 2]);
                let what = match run {
                    [one] => name(one.label).to_string(),
                    _ => format!("{} small allocations", run.len()),
                };
                rectangle(
                    class,
                    left + run[0].offset as f64 * scale,
                    bytes as f64 * scale,
                    &format_args!("{what}: {}", size(bytes)),
                )?;
            }
            left += width + 4.0;
        }
        writeln!(
            f,
            "<svg viewBox='0 0 {WIDTH} {}' role=img aria-label='Blocks and their allocations'>\n{shapes}</svg>",
            top + 20.0
        )
    }
}
