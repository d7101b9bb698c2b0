//! A report as JSON.
//!
//! It is written by hand because `serde_json` implements `PartialEq<Value>` for the numbers. As a dependency it
//! would stop `assert_eq!(bytes, [])` from compiling in every program that uses this library.

use std::fmt::{self, Write};

use super::report::{AllocationReport, LabelReport, RegionReport, Report, SegmentReport};
use crate::space::BufferId;

/// A JSON string, or null.
struct Text<'a>(Option<&'a str>);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(text) = self.0 else { return f.write_str("null") };
        f.write_char('"')?;
        text.chars().try_for_each(|letter| match letter {
            '"' | '\\' => write!(f, "\\{letter}"),
            '\0'..' ' => write!(f, "\\u{:04x}", letter as u32),
            _ => f.write_char(letter),
        })?;
        f.write_char('"')
    }
}

impl Report {
    /// An object with the names of these fields, and with those of `stats` at its top. Addresses are
    /// hexadecimal strings. No budget, no label and no single buffer are null. Only a reserved range has `segments`
    /// and `regions`.
    pub fn to_json(&self) -> String {
        fn list<T>(name: &str, items: &[T], fields: impl Fn(&T) -> String) -> String {
            let rows: Vec<String> =
                items.iter().map(|item| format!("\n    {{{}}}", fields(item))).collect();
            format!("\"{name}\": [{}{}]", rows.join(","), if rows.is_empty() { "" } else { "\n  " })
        }
        let number = |value: u64, none: u64| {
            if value == none { "null".to_owned() } else { value.to_string() }
        };
        let buffer = |it: BufferId| {
            number(it.0.min(BufferId::RESERVED.0).into(), BufferId::RESERVED.0.into())
        };
        let segment = |it: &SegmentReport| {
            let (SegmentReport { base, len_bytes, offset, .. }, buffer) = (it, buffer(it.buffer));
            format!(
                r#"{{"base": "{base}", "len_bytes": {len_bytes}, "buffer": {buffer}, "offset": {offset}}}"#
            )
        };
        let region = |it: &RegionReport| {
            let (RegionReport { base, len_bytes, .. }, label) = (it, Text(it.label.as_deref()));
            format!(r#"{{"base": "{base}", "len_bytes": {len_bytes}, "label": {label}}}"#)
        };
        let allocation = |it: &AllocationReport| {
            let (label, buffer) = (Text(it.label.as_deref()), buffer(it.buffer));
            let AllocationReport {
                base,
                len_bytes,
                offset,
                is_pinned,
                is_adopted,
                is_reserved,
                ..
            } = it;
            let parts = is_reserved.then(|| {
                let segments = Vec::from_iter(it.segments.iter().map(segment)).join(", ");
                let regions = Vec::from_iter(it.regions.iter().map(region)).join(", ");
                format!(r#", "segments": [{segments}], "regions": [{regions}]"#)
            });
            let parts = parts.unwrap_or_default();
            format!(
                r#""base": "{base}", "len_bytes": {len_bytes}, "label": {label}, "buffer": {buffer}, "offset": {offset}, "is_pinned": {is_pinned}, "is_adopted": {is_adopted}, "is_reserved": {is_reserved}{parts}"#
            )
        };
        let label = |LabelReport {
                         label,
                         allocations,
                         live_bytes,
                         absent_bytes,
                         largest_bytes,
                     }: &LabelReport| {
            let label = Text(label.as_deref());
            format!(
                r#""label": {label}, "allocations": {allocations}, "live_bytes": {live_bytes}, "absent_bytes": {absent_bytes}, "largest_bytes": {largest_bytes}"#
            )
        };
        let counts = self.stats.named().chain([("largest_gap_bytes", self.largest_gap_bytes)]);
        let mut fields = vec![format!("\"device\": {}", Text(Some(&self.device)))];
        fields
            .extend(counts.map(|(name, count)| format!("\"{name}\": {}", number(count, u64::MAX))));
        fields.extend([
            list("labels", &self.labels, label),
            list("leaks", &self.leaks, allocation),
            list("blocks", &self.blocks, |it| {
                format!(
                    r#""buffer": {}, "len_bytes": {}, "reserved_bytes": {}"#,
                    it.buffer.0, it.len_bytes, it.reserved_bytes
                )
            }),
            list("allocations", &self.allocations, allocation),
        ]);
        format!("{{\n  {}\n}}\n", fields.join(",\n  "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BlockReport, Device, VAddr};

    const EXPECTED: &str = r#"{
  "device": "device 1 (\"cpu\")",
  "live_allocations": 0,
  "live_bytes": 0,
  "peak_live_bytes": 18446744073709551614,
  "reserved_bytes": 0,
  "peak_reserved_bytes": 0,
  "budget_bytes": null,
  "adopted_bytes": 0,
  "driver_allocations": 0,
  "driver_frees": 0,
  "moved_bytes": 0,
  "spilled_bytes": 0,
  "restored_bytes": 0,
  "absent_bytes": 0,
  "host_bytes": 0,
  "staging_bytes": 0,
  "demand_misses": 0,
  "prefetch_hits": 0,
  "wait_nanos": 0,
  "largest_gap_bytes": 7,
  "labels": [
    {"label": "\u0000\u0008\u0009\u000a\u000c\u000d\u001f \"\\/é", "allocations": 1, "live_bytes": 2, "absent_bytes": 3, "largest_bytes": 4},
    {"label": null, "allocations": 0, "live_bytes": 0, "absent_bytes": 0, "largest_bytes": 0}
  ],
  "leaks": [],
  "blocks": [
    {"buffer": 5, "len_bytes": 4096, "reserved_bytes": 1024}
  ],
  "allocations": [
    {"base": "0x1a0", "len_bytes": 16, "label": "a", "buffer": 5, "offset": 32, "is_pinned": true, "is_adopted": false, "is_reserved": false},
    {"base": "0x1a0", "len_bytes": 16, "label": null, "buffer": null, "offset": 32, "is_pinned": false, "is_adopted": true, "is_reserved": false},
    {"base": "0x1a0", "len_bytes": 16, "label": null, "buffer": null, "offset": 32, "is_pinned": false, "is_adopted": false, "is_reserved": true, "segments": [], "regions": []},
    {"base": "0x1a0", "len_bytes": 16, "label": null, "buffer": null, "offset": 32, "is_pinned": false, "is_adopted": false, "is_reserved": true, "segments": [{"base": "0x1a0", "len_bytes": 8, "buffer": 5, "offset": 64}, {"base": "0x1a0", "len_bytes": 8, "buffer": null, "offset": 64}], "regions": [{"base": "0x1a0", "len_bytes": 4, "label": "r"}, {"base": "0x1a0", "len_bytes": 4, "label": null}]}
  ]
}
"#;

    #[test]
    fn the_text_stays_the_same_to_the_byte() {
        let (base, buffer) = (VAddr::new(0x1a0), BufferId(5));
        let plain = AllocationReport {
            base,
            len_bytes: 16,
            label: None,
            buffer,
            offset: 32,
            is_pinned: false,
            is_adopted: false,
            is_reserved: false,
            segments: Vec::new(),
            regions: Vec::new(),
        };
        let range =
            AllocationReport { buffer: BufferId::RESERVED, is_reserved: true, ..plain.clone() };
        let segment = |buffer| SegmentReport { base, len_bytes: 8, buffer, offset: 64 };
        let region = |label| RegionReport { base, len_bytes: 4, label };
        let escaped = LabelReport {
            label: Some("\0\x08\t\n\x0c\r\x1f \"\\/é".into()),
            allocations: 1,
            live_bytes: 2,
            absent_bytes: 3,
            largest_bytes: 4,
        };
        let mut stats = Device::open("cpu").unwrap().stats();
        (stats.peak_live_bytes, stats.budget_bytes) = (u64::MAX - 1, u64::MAX);
        let report = Report {
            device: "device 1 (\"cpu\")".into(),
            stats,
            largest_gap_bytes: 7,
            labels: vec![escaped, LabelReport::default()],
            blocks: vec![BlockReport { buffer, len_bytes: 4096, reserved_bytes: 1024 }],
            allocations: vec![
                AllocationReport { label: Some("a".into()), is_pinned: true, ..plain.clone() },
                AllocationReport { buffer: BufferId::SPILLED, is_adopted: true, ..plain },
                range.clone(),
                AllocationReport {
                    segments: vec![segment(buffer), segment(BufferId::SPILLED)],
                    regions: vec![region(Some("r".into())), region(None)],
                    ..range
                },
            ],
            leaks: Vec::new(),
        };
        assert_eq!(report.to_json(), EXPECTED);
    }
}
