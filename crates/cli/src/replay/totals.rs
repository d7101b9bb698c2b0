//! The cost of a replay, as text or JSON.

use std::io::Write;

use anyhow::Result;
use serde_json::json;
use vaddr::{LabelTraffic, Report};

use crate::units::{printable, size};

/// How many labels the text lists.
const TOP_LABELS: usize = 5;

#[derive(Default)]
pub struct Totals {
    pub allocations: u64,
    pub allocated_bytes: u64,
    pub frees: u64,
    /// The calls that use memory. A log has none.
    pub calls: Option<u64>,
    pub live_at_end: usize,
    pub unmatched_frees: u64,
    pub skipped_failures: u64,
    pub is_verified: bool,
}

impl Totals {
    pub fn add_allocation(&mut self, len_bytes: u64) {
        self.allocations += 1;
        self.allocated_bytes = self.allocated_bytes.saturating_add(len_bytes);
    }

    fn events(&self) -> u64 {
        self.allocations + self.frees + self.calls.unwrap_or(0)
    }

    pub fn print_json(
        &self,
        out: &mut impl Write,
        Report { stats, traffic, .. }: &Report,
    ) -> Result<()> {
        let label = |it: &LabelTraffic| json!({ "label": it.label, "spilled_bytes": it.spilled_bytes, "restored_bytes": it.restored_bytes });
        let report = json!({
            "events": self.events(),
            "allocations": self.allocations,
            "allocated_bytes": self.allocated_bytes,
            "calls": self.calls,
            "peak_live_bytes": stats.peak_live_bytes,
            "peak_reserved_bytes": stats.peak_reserved_bytes,
            "driver_allocations": stats.driver_allocations,
            "moved_bytes": stats.moved_bytes, "spilled_bytes": stats.spilled_bytes,
            "restored_bytes": stats.restored_bytes,
            "demand_misses": stats.demand_misses, "prefetch_hits": stats.prefetch_hits,
            "traffic": Vec::from_iter(traffic.iter().map(label)),
            "live_at_end": self.live_at_end,
            "unmatched_frees": self.unmatched_frees,
            "skipped_failures": self.skipped_failures,
            "verified": self.is_verified,
        });
        Ok(writeln!(out, "{report:#}")?)
    }

    pub fn print_text(
        &self,
        out: &mut impl Write,
        Report { stats, traffic, .. }: &Report,
    ) -> Result<()> {
        let Self { allocations, frees, .. } = self;
        let calls = self.calls.map(|calls| format!(", {calls} calls")).unwrap_or_default();
        let (live, reserved) = (stats.peak_live_bytes, stats.peak_reserved_bytes);
        writeln!(
            out,
            "events              {} ({allocations} allocations, {frees} frees{calls})",
            self.events()
        )?;
        writeln!(out, "peak live           {}", size(live))?;
        let ratio =
            (live > 0).then(|| format!(" ({:.3} of peak live)", reserved as f64 / live as f64));
        writeln!(out, "peak reserved       {}{}", size(reserved), ratio.unwrap_or_default())?;
        writeln!(out, "driver allocations  {}", stats.driver_allocations)?;
        for (name, bytes) in [
            ("moved", stats.moved_bytes),
            ("spilled", stats.spilled_bytes),
            ("brought back", stats.restored_bytes),
        ] {
            if bytes > 0 {
                writeln!(out, "{name:<19} {}", size(bytes))?;
            }
        }
        for it in traffic.iter().take(TOP_LABELS).filter(|_| self.calls.is_some()) {
            let (label, spilled) =
                (printable(it.label.as_deref().unwrap_or("(unlabelled)")), size(it.spilled_bytes));
            writeln!(
                out,
                "  {spilled} spilled and {} brought back of {label}",
                size(it.restored_bytes)
            )?;
        }
        let remarks = [
            ("live at the end", self.live_at_end as u64, ""),
            ("unmatched frees", self.unmatched_frees, " (skipped)"),
            ("failures in the log", self.skipped_failures, " (skipped)"),
        ];
        for (name, count, note) in remarks.into_iter().filter(|remark| remark.1 > 0) {
            writeln!(out, "{name:<19} {count}{note}")?;
        }
        if self.is_verified {
            writeln!(out, "verified            every byte of every allocation")?;
        }
        Ok(())
    }
}
