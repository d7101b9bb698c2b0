//! Logs that were cut off, and logs that vaddr wrote.

use std::collections::HashSet;

use crate::{LOG, assert_fails, gzip, replay, report, vaddr};

/// The number of events that were replayed, and the text on stderr.
fn events_and_warning(log: impl AsRef<[u8]>) -> (u64, String) {
    let output = replay(log, "cpu");
    let warning = String::from_utf8(output.stderr.clone()).unwrap();
    (report(output)["events"].as_u64().unwrap(), warning)
}

#[test]
fn a_last_row_that_is_cut_in_any_column_gives_a_warning() {
    for (row, whole_row_events) in [
        ("12,00:00:00.000006,allocate,0x3c00,2048,0x0", 5),
        ("12,00:00:00.000006,free,0x2b00,\"1,000\",0x0", 5),
        ("12,00:00:00.000006,allocate failure,(nil),2048,0x0", 4),
    ] {
        for len in 1..row.len() {
            let (events, warning) = events_and_warning(format!("{LOG}{}", &row[..len]));
            // A cut inside the stream's number loses nothing that a replay uses.
            let expected = if len > row.len() - "0x0".len() { whole_row_events } else { 4 };
            assert_eq!(events, expected, "{}", &row[..len]);
            assert!(warning.contains("line 8: ") && warning.contains("cut off"), "{}", &row[..len]);
        }
        assert_eq!(events_and_warning(format!("{LOG}{row}")), (whole_row_events, String::new()));
    }
}

#[test]
fn a_cut_is_noticed_in_utf_16_and_in_a_last_column_of_sizes() {
    let text = format!("\u{feff}{LOG}1,t,free,0x2b00");
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let sizes_last = "Action,Pointer,Size\nallocate,0x1,10\nallocate,0x2,10";
    for (log, expected, naming) in [
        (&utf16[..utf16.len() - 1], 4, "line 8: the last row is cut off"),
        (sizes_last.as_bytes(), 2, "line 3: the last row has no line ending"),
    ] {
        let (events, warning) = events_and_warning(log);
        assert!(events == expected && warning.contains(naming), "{events}: {warning}");
    }
}

#[test]
fn a_wrong_last_row_does_not_pass_for_a_cut_one() {
    for (row, cause) in [
        ("1,t,alocate,0x5,8,0x0", "the action"),
        ("1,t,alocate", "the action"),
        ("1,t,allocate,0xZ,8", "the pointer"),
        ("1,t,allocate,0x5,-8", "the size"),
        ("1,t,allocate,0x5,1,000,0x0", "the row has 7 fields"),
    ] {
        assert_fails(replay(format!("{LOG}{row}"), "cpu"), 1, &format!("line 8: {cause}"));
    }
}

#[test]
fn a_cut_gzip_replays_its_whole_rows() {
    let rows: String = (1..=3000).map(|i| format!("1,t,allocate,{i:#x},{i},0x0\n")).collect();
    let packed = gzip(&format!("Thread,Time,Action,Pointer,Size,Stream\n{rows}"));
    let len = packed.len();
    // The last eight bytes are a checksum and a length.
    for (kept, expected) in [(len / 10, 100..600), (len / 2, 1000..2000), (len - 3, 3000..3001)] {
        let output = replay(&packed[..kept], "cpu");
        let warning = String::from_utf8(output.stderr.clone()).unwrap();
        let report = report(output);
        let events = report["events"].as_u64().unwrap();
        assert!(expected.contains(&events), "{events}");
        assert_eq!(report["allocated_bytes"], events * (events + 1) / 2);
        assert!(warning.contains(&format!("line {}: the compressed data is cut off", events + 2)));
    }
    assert_fails(replay(&packed[..12], "cpu"), 1, "line 1: the compressed data is cut off");
}

fn log_of_sizes(sizes: &str) -> String {
    let rows = (1..).zip(sizes.split(' ')).map(|(at, size)| format!("allocate;{at:#x};{size}\n"));
    format!("Action;Pointer;Size\n{}", String::from_iter(rows))
}

#[test]
fn the_other_sizes_decide_whether_three_zeros_are_decimals() {
    for (sizes, expected) in [
        ("8192000.000 512.000", 8_192_512),
        ("512.000 64.000 8192000.000", 8_192_576),
        ("512,000 8192000,000", 8_192_512),
        ("512.000 8,192,000.000", 8_192_512),
        ("512,000 1.024,000", 1536),
        ("512.000 0.000", 512),
        ("512.000 1.024", 513_024),
        ("512.000 8.192.000", 8_704_000),
        ("512,000 7.0", 512_007),
        ("512.000 64", 512_064),
        ("1,000 1048576", 1_049_576),
    ] {
        assert_eq!(
            report(replay(log_of_sizes(sizes), "cpu"))["allocated_bytes"],
            expected,
            "{sizes}"
        );
    }
    for (sizes, cause) in [
        ("512.000 64.000", "line 2: the size \"512.000\" could be 512 or 512000 bytes"),
        ("8192000 512.000", "line 3: the size \"512.000\" could be"),
        ("7.0 1.048.576 512.000", "line 4: the size \"512.000\" could be"),
        ("1.500 8192000.000", "line 2: the size is not a whole number"),
        ("1,024.500", "line 2: the size \"1,024.500\" is not a whole number"),
    ] {
        assert_fails(replay(log_of_sizes(sizes), "cpu"), 1, cause);
    }
}

/// Release 0.1.0 wrote the fixture on an OpenCL device, with addresses that have bit 63 set.
#[test]
fn a_released_log_replays_and_is_recorded_again_with_addresses_that_fit_a_signed_integer() {
    let released = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/log-0.1.0.csv");
    let recorded = tempfile::NamedTempFile::new().unwrap();
    let device = format!("opencl,log={}", recorded.path().display());
    let report = report(vaddr(&["replay", released, "--device", &device, "--json"], &[]));
    let counts = ["allocations", "peak_live_bytes", "live_at_end", "skipped_failures"];
    assert_eq!(counts.map(|key| report[key].as_u64().unwrap()), [4, 3_001_100, 0, 1]);

    let log = std::fs::read_to_string(recorded).unwrap();
    let pointer = |row: &str| i64::from_str_radix(&row.split(',').nth(3).unwrap()[2..], 16);
    let pointers: HashSet<_> = log.lines().skip(1).map(|row| pointer(row).unwrap()).collect();
    assert_eq!(pointers.len(), 4);
}
