//! A report as JSON.

use std::io::{self, Write};

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::ser::{CharEscape, CompactFormatter, Formatter};

use super::report::{
    AllocationReport, BlockReport, LabelReport, LabelTraffic, RegionReport, Report, SegmentReport,
};
use crate::space::BufferId;

impl Report {
    /// An object with the names of these fields, and with those of `stats` at its top. Addresses are
    /// hexadecimal strings. No budget, no label and no single buffer are null. Only a reserved range has `segments`
    /// and `regions`.
    pub fn to_json(&self) -> String {
        let mut bytes = Vec::new();
        let mut writer = serde_json::Serializer::with_formatter(&mut bytes, Indenter::default());
        Json(self).serialize(&mut writer).expect("the keys are strings, and a vector never fails");
        String::from_utf8(bytes).expect("JSON is UTF-8") + "\n"
    }
}

/// Carries the `Serialize` impls, which would make serde a part of the API if the public types had them.
struct Json<'a, T>(&'a T);

fn list<T>(items: &[T]) -> Vec<Json<'_, T>> {
    items.iter().map(Json).collect()
}

fn single_buffer(buffer: BufferId) -> Option<u32> {
    (buffer != BufferId::SPILLED && buffer != BufferId::RESERVED).then_some(buffer.0)
}

impl Serialize for Json<'_, Report> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("device", &self.0.device)?;
        let gap = ("largest_gap_bytes", self.0.largest_gap_bytes);
        for (name, count) in self.0.stats.named().chain([gap]) {
            // The largest number stands for no limit.
            object.serialize_entry(name, &(count != u64::MAX).then_some(count))?;
        }
        object.serialize_entry("labels", &list(&self.0.labels))?;
        object.serialize_entry("traffic", &list(&self.0.traffic))?;
        object.serialize_entry("leaks", &list(&self.0.leaks))?;
        object.serialize_entry("blocks", &list(&self.0.blocks))?;
        object.serialize_entry("allocations", &list(&self.0.allocations))?;
        object.end()
    }
}

impl Serialize for Json<'_, LabelReport> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("label", &self.0.label)?;
        object.serialize_entry("allocations", &self.0.allocations)?;
        object.serialize_entry("live_bytes", &self.0.live_bytes)?;
        object.serialize_entry("absent_bytes", &self.0.absent_bytes)?;
        object.serialize_entry("largest_bytes", &self.0.largest_bytes)?;
        object.end()
    }
}

impl Serialize for Json<'_, LabelTraffic> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("label", &self.0.label)?;
        object.serialize_entry("spilled_bytes", &self.0.spilled_bytes)?;
        object.serialize_entry("restored_bytes", &self.0.restored_bytes)?;
        object.end()
    }
}

impl Serialize for Json<'_, BlockReport> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("buffer", &self.0.buffer.0)?;
        object.serialize_entry("len_bytes", &self.0.len_bytes)?;
        object.serialize_entry("reserved_bytes", &self.0.reserved_bytes)?;
        object.end()
    }
}

impl Serialize for Json<'_, AllocationReport> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("base", &self.0.base.to_string())?;
        object.serialize_entry("len_bytes", &self.0.len_bytes)?;
        object.serialize_entry("label", &self.0.label)?;
        object.serialize_entry("buffer", &single_buffer(self.0.buffer))?;
        object.serialize_entry("offset", &self.0.offset)?;
        object.serialize_entry("is_pinned", &self.0.is_pinned)?;
        object.serialize_entry("is_adopted", &self.0.is_adopted)?;
        object.serialize_entry("is_reserved", &self.0.is_reserved)?;
        if self.0.is_reserved {
            object.serialize_entry("segments", &list(&self.0.segments))?;
            object.serialize_entry("regions", &list(&self.0.regions))?;
        }
        object.end()
    }
}

impl Serialize for Json<'_, SegmentReport> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("base", &self.0.base.to_string())?;
        object.serialize_entry("len_bytes", &self.0.len_bytes)?;
        object.serialize_entry("buffer", &single_buffer(self.0.buffer))?;
        object.serialize_entry("offset", &self.0.offset)?;
        object.end()
    }
}

impl Serialize for Json<'_, RegionReport> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("base", &self.0.base.to_string())?;
        object.serialize_entry("len_bytes", &self.0.len_bytes)?;
        object.serialize_entry("label", &self.0.label)?;
        object.end()
    }
}

/// Gives a line to each field of the report and to each item of its lists, so that `grep` finds whole allocations.
#[derive(Default)]
struct Indenter {
    depth: usize,
    is_empty: bool,
}

impl Indenter {
    /// Values that nest more deeply stay on their parent's line.
    const DEPTH: usize = 2;

    fn open<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth += 1;
        self.is_empty = true;
        out.write_all(bracket)
    }

    fn separate<W: Write + ?Sized>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.is_empty = false;
        if self.depth > Self::DEPTH {
            return out.write_all(if is_first { b"" } else { b", " });
        }
        out.write_all(if is_first { b"" } else { b"," })?;
        self.start_line(out)
    }

    fn close<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if self.depth < Self::DEPTH && !self.is_empty {
            self.start_line(out)?;
        }
        self.is_empty = false;
        out.write_all(bracket)
    }

    fn start_line<W: Write + ?Sized>(&self, out: &mut W) -> io::Result<()> {
        write!(out, "\n{}", "  ".repeat(self.depth))
    }
}

impl Formatter for Indenter {
    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.separate(out, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.separate(out, first)
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    /// Spells every control character by its number, also those for which JSON has a letter.
    fn write_char_escape<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        escape: CharEscape,
    ) -> io::Result<()> {
        let escape = match escape {
            CharEscape::Backspace => CharEscape::AsciiControl(0x08),
            CharEscape::Tab => CharEscape::AsciiControl(b'\t'),
            CharEscape::LineFeed => CharEscape::AsciiControl(b'\n'),
            CharEscape::FormFeed => CharEscape::AsciiControl(0x0c),
            CharEscape::CarriageReturn => CharEscape::AsciiControl(b'\r'),
            other => other,
        };
        CompactFormatter.write_char_escape(out, escape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, VAddr};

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
  "folder_bytes": 0,
  "mapped_bytes": 0,
  "disk_bytes": 0,
  "file_written_bytes": 0,
  "file_read_bytes": 0,
  "host_bytes": 0,
  "staging_bytes": 0,
  "demand_misses": 0,
  "prefetch_hits": 0,
  "wait_nanos": 0,
  "idle_nanos": 0,
  "largest_gap_bytes": 7,
  "labels": [
    {"label": "\u0000\u0008\u0009\u000a\u000c\u000d\u001f \"\\/é", "allocations": 1, "live_bytes": 2, "absent_bytes": 3, "largest_bytes": 4},
    {"label": null, "allocations": 0, "live_bytes": 0, "absent_bytes": 0, "largest_bytes": 0}
  ],
  "traffic": [
    {"label": "a", "spilled_bytes": 8, "restored_bytes": 9}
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
            traffic: vec![LabelTraffic {
                label: Some("a".into()),
                spilled_bytes: 8,
                restored_bytes: 9,
            }],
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
